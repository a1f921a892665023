"""Read the node pairs that a user wants scored (`pairs`)."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raygnn.graph.format.chunks import Times
from raygnn.graph.format.manifest import Manifest, NodeType, Targets
from raygnn.graph.format.times import are_dates, convert
from raygnn.sources.listed_ids import nodes_or_new
from raygnn.sources.tables.columns.times import read_times, time_kind
from raygnn.sources.tables.files.saved_table import SavedTable
from raygnn.sources.tables.files.session import as_arrow, local_session
from raygnn.spec.errors import InputError, counted, excerpt, listing
from raygnn.spec.fields import given_location
from raygnn.spec.tables import EdgeTable, Files
from raygnn.storage.folders import Location
from raygnn.storage.inputs.files import list_files

_KEYS = ("source", "target", "relation", "time")


@dataclass(frozen=True)
class Pairs:
    """The pairs to score, with their nodes still as the user's ids."""

    texts: dict[str, pa.Array]
    """The columns `source` and `target` as text, and `relation` if the pairs have it."""
    time: Times | None

    def resolve(
        self, store: Location, manifest: Manifest, learned: Sequence[int], say: Callable[[str], None]
    ) -> dict[str, np.ndarray]:
        """Look the ids up in a store, and return the pairs as the arrays of a split.

        If the store lacks some ids, `new_ids` has them, in a row for each pair and with "" for the others. `learned`
        has the width of each node type's learned embeddings.
        """
        targets, edges = manifest.targets, manifest.targets.edges
        assert edges is not None
        ends = ("node", "source", targets.node_type), ("target", "target", edges.target_type)
        arrays, new_ids = {}, []
        for name, end, node_type in ends:
            nodes = nodes_or_new(self.texts[end], "pairs", store, manifest, node_type)
            new = np.array(self.texts[end].filter(nodes < 0).to_pylist(), str)
            if len(new):
                say(_about_new_ids(new, end, manifest.node_types[node_type], learned[node_type]))
            arrays[name] = np.maximum(nodes, 0)
            new_ids.append(np.zeros(len(nodes), new.dtype))
            new_ids[-1][nodes < 0] = new
        if any((each != "").any() for each in new_ids):
            arrays["new_ids"] = np.column_stack(new_ids)
        arrays["relation"] = np.zeros(len(arrays["node"]), np.int16)
        if "relation" in self.texts:
            index = {name.relation: at for at, name in enumerate(manifest.target_relations)}
            for unknown in set(self.texts["relation"].to_pylist()) - index.keys():
                raise InputError(
                    f"pairs: the model has no relation {excerpt(unknown)!r}. Choose from: {listing(index)}"
                )
            arrays["relation"][:] = [index[name] for name in self.texts["relation"].to_pylist()]
        if self.time is not None:
            arrays["time"] = convert(np.asarray(self.time.values), self.time.kind, targets.time or self.time.kind)
        return arrays


def _about_new_ids(ids: np.ndarray, end: str, kind: NodeType, learned: int) -> str:
    """Return a note on the ids at one `end` that the graph lacks. Raise if the model needs anything of such a node."""
    lacks = f"the graph has no {kind.name} {excerpt(ids[0])!r} ({counted(len(np.unique(ids)), 'such id')} in all)"
    if kind.features.width or learned:
        needs = "features" if kind.features.width else "learned embedding"
        other = "" if kind.features.width else ". With model.embeddings: 0, a model can score new ids"
        raise InputError(
            f"pairs: {lacks}, and the model needs each {kind.name}'s {needs}. Remove it, or give the graph that has "
            f"it{other}"
        )
    return f"Among the pairs' {end}s, {lacks}. Each is scored as a node without edges."


def read_pairs(given: Any, spec: EdgeTable, targets: Targets, say: Callable[[str], None]) -> Pairs:
    """Read pairs from a file, a DataFrame, a Ray Dataset's saved rows or a list of tuples.

    The columns are named as in the graph's edge table `spec`, or else `source`, `target`, `relation` and `time`.
    """
    assert targets.edges is not None
    needed = ["source", "target", *["relation"] * (targets.edges.relation_count > 1)]
    with local_session() as session:
        inputs = given
        if isinstance(given, str | os.PathLike):
            inputs = list_files(given_location(given, "pairs"), "pairs")
        elif not isinstance(given, SavedTable):
            inputs = _as_table(given, needed, bool(targets.time))
        file = session.open(Files(), inputs, [*_KEYS, *(getattr(spec, key) or key for key in _KEYS)], "pairs")
        have = {name.lower() for name in file.names}
        names = {key: own if (own := getattr(spec, key) or key).lower() in have else key for key in _KEYS}
        needed += ["relation"] * (len(needed) == 2 and bool(spec.relation) and names["relation"].lower() in have)
        columns = {key: file.find_ids(names[key], "pairs") for key in needed}
        time = [file.find(names["time"], "pairs")] if targets.time and names["time"].lower() in have else []
        table = file.load([*columns.values(), *time])
        if len(table) == 0:
            raise InputError("pairs: none is listed. Give at least one")
        texts = {key: table[f"c{column}"].cast(pa.large_string()).combine_chunks() for key, column in columns.items()}
        for key, values in (each for each in texts.items() if each[1].null_count):
            raise InputError(
                f"pairs: in row {np.argmax(values.is_null()) + 1} of {file.origin}, {names[key]} is empty. Fill it in"
            )
        if targets.time and not time:
            say(f"The pairs have no column {spec.time or 'time'!r}, so they are scored as of the end of the graph.")
        if time and are_dates(kind := time_kind(file, time[0])) != are_dates(targets.time):
            form = "dates" if are_dates(targets.time) else "numbers"
            raise InputError(f"pairs: the model's times are {form}. Give {names['time']} as such")
        return Pairs(texts, Times(read_times(file, table, time[0], kind), kind) if time else None)


def _as_table(given: Any, needed: list[str], is_timed: bool) -> pa.Table:
    try:
        if hasattr(given, "columns") or isinstance(given, dict):
            return as_arrow(given, "pairs: the table")
        rows = given.tolist() if hasattr(given, "tolist") else given
        if isinstance(rows, Iterable) and (rows := list(rows)) and not any(isinstance(row, str) for row in rows):
            columns = list(zip(*rows, strict=True))
            if len(needed) <= len(columns) <= len(needed) + is_timed:
                return pa.table(dict(zip([*needed, "time"], map(list, columns), strict=False)))
    except InputError:
        raise
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise InputError(f"pairs: cannot read them as a table: {excerpt(error, 200)}") from None
    raise InputError(f"pairs: give a file, a DataFrame, or a tuple of ({', '.join(needed)}) for each pair")
