"""A `graph` section guessed from the columns of the user's tables."""

import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raygnn.sources.tables.columns import feature_columns
from raygnn.sources.tables.labels import read_split
from raygnn.sources.tables.table import Table
from raygnn.sources.tables.text_layout import BLANKS
from raygnn.sources.tables.values import Numbers
from raygnn.sources.tables.workbench import Workbench, find_inputs, workbench
from raygnn.spec.errors import InputError, excerpt
from raygnn.spec.loading import load_section
from raygnn.spec.tables import Feature, Files, NumberRules

_ROWS_SEEN, _MOST_CLASSES_AS_NUMBERS, _COLUMNS_SEEN = 10_000, 50, 8
_USUAL = {  # the likeliest first
    "id": (r"(node_?)?id", r"node|key"),
    "source": (r"(source|src|from|head)(_?id)?|(id|node)_?1",),
    "target": (r"(target|dst|dest|to|tail)(_?id)?|(id|node)_?2",),
    "label": (r"labels?", r"class", r"target", r"y"),
    "split": (r"split", r"fold"),
}
_INDEX_NAMES = ("", "unnamed: 0", "__index_level_0__")  # what pandas adds to a table


class Guess:
    def __init__(self, nodes: str | None, edges: str, label: str | None) -> None:
        if nodes is None and label is not None:
            raise InputError("--label names a column of the nodes. Give their table with --nodes")
        self.graph: dict[str, Any] = {}
        self.task, self.notes = "link_prediction", list[str]()
        self._named, self._ends = [label or "label", "id", "source", "target"], set[str | None]()
        with tempfile.TemporaryDirectory() as scratch, workbench(Path(scratch)) as bench:
            of_edges = self._edges(*self._open(bench, edges, "--edges"))
            if nodes is not None:
                self.graph["nodes"] = self._nodes(*self._open(bench, nodes, "--nodes"), label)
        self.graph |= {"edges": of_edges, "undirected": True}

    def _open(self, bench: Workbench, path: str, key: str) -> tuple[Table, dict[str, Any]]:
        """Return the table, and the keys with which it is read."""
        if re.search(r"\.(json|jsonl|ndjson)(\.gz)?$", path, re.IGNORECASE):
            raise InputError(f"{key}: {path} is JSON. Give a table, as CSV or Parquet")

        def opened() -> Table:
            spec = load_section(Files, keys, key)
            return bench.open(spec, find_inputs(spec, key), self._named, key, all_columns=True)

        keys: dict[str, Any] = {"path": path}
        if not (file := opened()).is_text:
            return file, keys
        if (mark := file.names[0][:1]) in ("#", "%") and _begins_with_a_comment(file):
            keys["comment"] = mark
            file = opened()
        # A header is not made of numbers, and does not stand among the ids below it.
        names = file.names[: 2 if key == "--edges" else 1]
        ids = self._ends.union(*(_head(file, at) for at in range(len(names))))
        if not _usual(file, "source" if key == "--edges" else "id") and any(
            name in ids or name.isdecimal() for name in names
        ):
            keys["header"] = False
            file = opened()
            self.notes.append(f"{file.origin} seems to have no header, so its columns are named 0, 1 and so on.")
        return file, keys

    def _edges(self, file: Table, keys: dict[str, Any]) -> dict[str, Any]:
        if len(file.names) < 2:
            raise InputError(f"--edges: {file.origin} has one column. Edges need two, of the ids at their ends")
        ends = _usual(file, "source")[:1] + _usual(file, "target")[:1]
        if len(ends) < 2:
            own = [at for at, name in enumerate(file.names) if name.lower() not in (*_INDEX_NAMES, "id", "edge_id")]
            ends = own[:2] if len(own) > 1 else [len(file.names) - 2, len(file.names) - 1]
            source, target = (excerpt(file.names[end]) for end in ends)
            self.notes.append(
                f"The columns {source!r} and {target!r} of {file.origin} are taken for the "
                "edges' ends, and both for ids of one type of node. Two types need graph.edge_types."
            )
        self._ends = {*_head(file, ends[0]), *_head(file, ends[1])} - {None}
        return keys if "header" in keys else keys | _naming(file, "source", ends[0]) | _naming(file, "target", ends[1])

    def _nodes(self, file: Table, keys: dict[str, Any], label: str | None) -> dict[str, Any]:
        labels = next(iter(_usual(file, "label")), None) if label is None else file.find(label, "--label")
        ids, splits = self._id_column(file, labels), [at for at in _usual(file, "split") if at != labels]
        table = keys | _naming(file, "id", ids)
        if labels is None:
            self.notes.append(
                f"No column of {file.origin} is named like a label, so links are predicted. --label names one."
            )
        else:
            table["label"] = file.names[labels]
            self.task = "node_regression" if _is_a_quantity(file, labels) else "node_classification"
            for at in splits[:1]:
                try:
                    read_split(pa.chunked_array([_head(file, at)], pa.string()), file.names[at], file.place)
                    self.graph["split"] = file.names[at]
                except InputError as error:
                    self.notes.append(f"The split is drawn at random, since {str(error).partition('. ')[0]}.")
        taken = {ids, labels, *splits}
        others = [at for at, name in enumerate(file.names) if at not in taken and name.lower() not in _INDEX_NAMES]
        features = [file.names[at] for at in self._usable(file, others)] if others else []
        return table | ({"features": features, "scale": "standard", "missing": "mean"} if features else {})

    def _id_column(self, file: Table, labels: int | None) -> int:
        """Unless it is named so, it has no value twice, and most of the ids that the edges name."""
        usual = _usual(file, "id")
        if usual and re.fullmatch(_USUAL["id"][0], file.names[usual[0]].lower()):
            return usual[0]

        def worth(at: int) -> tuple[bool, int]:
            values = _head(file, at)
            return len({*values} - {None}) == len(values), len(self._ends.intersection(values))

        first = range(min(_COLUMNS_SEEN, len(file.names)))
        return max((at for at in (*usual, *first) if at != labels), key=worth, default=0)

    def _usable(self, file: Table, columns: list[int]) -> list[int]:
        """Those whose first rows can be read as features. They are tried together, since a table may be very wide."""
        try:
            items = [(file.find(file.names[at], "--nodes"), Feature(column=file.names[at])) for at in columns]
            head = file.load(f"FROM {file.rows(columns)} LIMIT {_ROWS_SEEN}")
            for column in feature_columns(file, items, NumberRules(), ()):
                values = column.encode(head[f"c{column.index}"].combine_chunks(), np.arange(len(head)))
                if isinstance(values, np.ndarray) and (np.isinf(values).any() or np.isnan(values).all()):
                    raise InputError("it is empty, or has an infinite value")
        except InputError as error:
            if half := len(columns) // 2:
                return self._usable(file, columns[:half]) + self._usable(file, columns[half:])
            name, reason = excerpt(file.names[columns[0]]), excerpt(str(error).partition(". ")[0], 500)
            self.notes.append(f"{name!r} is no feature, since {reason}.")
            return []
        return columns


def _usual(file: Table, role: str) -> list[int]:
    return [at for each in _USUAL[role] for at, name in enumerate(file.names) if re.fullmatch(each, name.lower())]


def _naming(file: Table, key: str, column: int) -> dict[str, Any]:
    return {key: file.names[column]} if file.names[column] else {key: column, "header": True}


def _head(file: Table, column: int) -> list[str | None]:
    query = f"SELECT c{column}::VARCHAR FROM {file.rows([column])} LIMIT {_ROWS_SEEN}"
    return list(file.load(query).column(0).to_pylist())


def _begins_with_a_comment(file: Table) -> bool:
    """The first line has a comment's mark, as a header may too."""
    with suppress(InputError):
        _head(file, 0)
        return file.delimiter == BLANKS
    return True


def _is_a_quantity(file: Table, column: int) -> bool:
    query = f"SELECT DISTINCT c{column} FROM {file.rows([column])} WHERE c{column} IS NOT NULL LIMIT {_ROWS_SEEN}"
    values: pa.Array = file.load(query).column(0).combine_chunks()
    try:
        numbers = Numbers(file, column).read(values, np.zeros(len(values), int))
    except InputError:
        return False
    return len(values) > _MOST_CLASSES_AS_NUMBERS or bool((numbers % 1 > 0).any())
