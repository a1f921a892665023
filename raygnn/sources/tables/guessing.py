"""A `graph` section guessed from the columns of the user's tables."""

import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raygnn.sources.tables.columns import feature_columns
from raygnn.sources.tables.table import Table
from raygnn.sources.tables.values import Numbers
from raygnn.sources.tables.workbench import find_inputs, workbench
from raygnn.spec.errors import InputError
from raygnn.spec.tables import Feature, Files, NumberRules

_ROWS_SEEN, _MOST_CLASSES_AS_NUMBERS = 10_000, 50
_USUAL = {
    "id": r"(node_?)?id|node|key",
    "source": r"(source|src|from|head)(_?id)?|(id|node)_?1",
    "target": r"(target|dst|dest|to|tail)(_?id)?|(id|node)_?2",
    "label": r"labels?|class|target|y",
    "split": r"split|fold",
}


class Guess:
    def __init__(self, nodes: str | None, edges: str, label: str | None) -> None:
        self.graph: dict[str, Any] = {}
        self.task, self.notes = "link_prediction", list[str]()
        with tempfile.TemporaryDirectory() as scratch, workbench(Path(scratch)) as bench:

            def opened(path: str, key: str) -> Table:
                spec, named = Files(path=path), [label or "label", "id", "source", "target"]
                return bench.open(spec, find_inputs(spec, key), named, key, all_columns=True)

            if nodes is not None:
                self.graph["nodes"] = {"path": nodes, **self._nodes(opened(nodes, "--nodes"), label)}
            elif label is not None:
                raise InputError("--label names a column of the nodes. Give their table with --nodes")
            self.graph |= {"edges": {"path": edges, **self._edges(opened(edges, "--edges"))}, "undirected": True}

    def _edges(self, file: Table) -> dict[str, Any]:
        if len(file.names) < 2:
            raise InputError(f"--edges: {file.origin} has one column. Edges need two, of the ids at their ends")
        ends = _usual(file, "source"), _usual(file, "target")
        if ends[0] is not None and ends[1] is not None:
            return {"source": file.names[ends[0]], "target": file.names[ends[1]]}
        # A header does not stand among the ids below it.
        ids = file.load(f"SELECT c0::VARCHAR, c1::VARCHAR FROM {file.rows([0, 1])} LIMIT {_ROWS_SEEN}")
        below = {*ids.column(0).to_pylist(), *ids.column(1).to_pylist()}
        self.notes.append(f"The first two columns of {file.origin} are taken for the edges' ends.")
        if file.is_text and any(name in below or name.isdecimal() for name in file.names[:2]):
            return {"header": False} | ({"comment": file.names[0][0]} if file.names[0][:1] in ("#", "%") else {})
        return {"source": file.names[0], "target": file.names[1]}

    def _nodes(self, file: Table, label: str | None) -> dict[str, Any]:
        ids, split = _usual(file, "id") or 0, _usual(file, "split")
        labels = _usual(file, "label") if label is None else file.find(label, "--label")
        table: dict[str, Any] = {"id": file.names[ids]}
        if labels is None:
            self.notes.append(
                f"No column of {file.origin} is named like a label, so links are predicted. --label names one."
            )
        else:
            table["label"] = file.names[labels]
            self.task = "node_regression" if _is_a_quantity(file, labels) else "node_classification"
            self.graph |= {} if split is None else {"split": file.names[split]}
        features = []
        for at, name in enumerate(file.names):
            if at not in (ids, labels, split) and name.lower() not in ("", "unnamed: 0", "__index_level_0__"):
                try:
                    feature_columns(file, [(at, Feature(column=name))], NumberRules(), ())
                    features.append(name)
                except InputError as error:
                    self.notes.append(f"{name!r} is no feature, since {str(error).partition('. ')[0]}.")
        return table | ({"features": features, "scale": "standard", "missing": "mean"} if features else {})


def _usual(file: Table, role: str) -> int | None:
    return next((at for at, name in enumerate(file.names) if re.fullmatch(_USUAL[role], name.lower())), None)


def _is_a_quantity(file: Table, column: int) -> bool:
    query = f"SELECT DISTINCT c{column} FROM {file.rows([column])} WHERE c{column} IS NOT NULL LIMIT {_ROWS_SEEN}"
    values: pa.Array = file.load(query).column(0).combine_chunks()
    try:
        numbers = Numbers(file, column).read(values, np.zeros(len(values), int))
    except InputError:
        return False
    return len(values) > _MOST_CLASSES_AS_NUMBERS or bool((numbers % 1 > 0).any())
