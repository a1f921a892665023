"""`NewNodes`: the nodes that one call adds to the graph, and the lookup of ids among those and the stored ones."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from raygnn.graph.format.chunks import FeatureChunk
from raygnn.scoring.graph import ScoredGraph
from raygnn.scoring.ids import id_text
from raygnn.scoring.rows import Rows, encode_features, encode_times
from raygnn.sources.tables.columns.implied import EVENT_TIME
from raygnn.spec.database import NONE, DatabaseTable
from raygnn.spec.errors import InputError, excerpt
from raygnn.spec.tables import NodeTable


class NewNodes:
    """A type's new nodes get the global ids that follow the stored ones."""

    def __init__(self, graph: ScoredGraph) -> None:
        self._graph, self._types = graph, graph.manifest.node_types
        self._ids = defaultdict[int, dict[str, Any]](dict)
        self._times = dict[int, np.ndarray]()
        self.x = dict[int, FeatureChunk]()
        """The features of each type that has new nodes."""

    def ids(self, node_type: int) -> list[Any]:
        return list(self._ids[node_type].values())

    def add(self, node_type: int, rows: Rows) -> None:
        """Add all of a type's rows."""
        graph, kind, spec = self._graph, self._types[node_type], self._graph.node_table(node_type)
        name = spec.id or "id"
        if spec.id == NONE:  # A database's table without a key numbers its rows.
            ids = [row.get(name, f"new {at}") for at, row in enumerate(rows.values)]
        else:
            ids = rows.column(name, "id")
        fields = [f"{field}.{name}" for field in rows.fields]
        texts = list(map(id_text, ids, fields))
        for field, text, value, node in zip(fields, texts, ids, graph.ids(node_type).find(texts)[0], strict=True):
            if node >= 0 or text in self._ids[node_type]:
                raise InputError(f"{field}: there is a {kind.name} {excerpt(text)!r} already. Give it a new id")
            self._ids[node_type][text] = value
        self.x[node_type] = encode_features(rows, kind.features.groups, spec)
        if graph.has_node_times(node_type):
            self._times[node_type] = encode_times(rows, _time_names(spec, rows), graph.time_kind, spec)

    def find(
        self, node_type: int, ids: Sequence[Any], fields: Sequence[str], *, adds_bare: bool = False
    ) -> tuple[np.ndarray, list[Any]]:
        """Return the global ids of stored or new nodes, and their ids as the graph has them.

        With `adds_bare`, an unknown id becomes a node without features.
        """
        kind, new, texts = self._types[node_type], self._ids[node_type], list(map(id_text, ids, fields))
        nodes, found = self._graph.ids(node_type).find(texts)
        places = {text: at for at, text in enumerate(new)}
        for at in np.flatnonzero(nodes < 0).tolist():
            if (text := texts[at]) not in new:
                if not adds_bare:
                    raise InputError(
                        f"{fields[at]}: the graph has no {kind.name} {excerpt(text)!r}. If it is new, give its row in "
                        "nodes"
                    )
                places[text], new[text] = len(new), ids[at]
                self.x[node_type] = np.empty((len(new), 0), np.float32)
            nodes[at], found[at] = kind.count + places[text], new[text]
        return nodes, found

    def times_of(self, node_type: int, nodes: np.ndarray, stored: np.ndarray | None) -> np.ndarray:
        """Return the times of new nodes, and those in `stored` of the others, with NaN where there is none."""
        count, new = self._types[node_type].count, self._times.get(node_type, np.empty(0))
        times, is_new = np.full(len(nodes), np.nan), (count <= nodes) & (nodes < count + len(new))
        times[is_new] = new[nodes[is_new] - count]
        if stored is not None:
            times[nodes < count] = stored[nodes[nodes < count]]
        return times


def _time_names(spec: NodeTable | DatabaseTable, rows: Rows) -> list[str]:
    """Return the names that a row's time may have. One that comes from another table is given as `time`."""
    keys, way = getattr(spec, "foreign_keys", None) or {}, (spec.time or "").partition(".")[0].lower()
    if way in map(str.lower, keys):
        return ["time"]
    if way in (parent.partition(".")[0].lower() for parent in keys.values()):
        return ["time", str(spec.time)]
    return [spec.time or rows.named_like(EVENT_TIME) or "time"]
