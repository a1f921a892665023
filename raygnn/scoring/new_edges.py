"""`NewEdges`: the edges that one call adds to the graph, with the reverses, features and times that a build gives."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from raygnn.graph.dataflow.adjacency import both_ways
from raygnn.graph.dataflow.shuffle import Columns, joined
from raygnn.graph.format.chunks import as_dense
from raygnn.graph.format.schema import EdgeName, find_edge_types
from raygnn.scoring.graph import ScoredGraph
from raygnn.scoring.new_nodes import NewNodes
from raygnn.scoring.overlay import AddedEdges
from raygnn.scoring.rows import Rows, encode_features, encode_times, encode_weights
from raygnn.sources.database.expansion import edge_name
from raygnn.sources.tables.columns.implied import EVENT_TIME
from raygnn.spec.errors import InputError, excerpt, listing


class NewEdges:
    def __init__(self, graph: ScoredGraph, nodes: NewNodes, listed: Collection[str]) -> None:
        """`listed` names the types whose edges the caller gives. No reverse is added to those."""
        self._graph, self._types, self._nodes, self._listed = graph, graph.manifest.edge_types, nodes, set(listed)
        self._parts = defaultdict[int, list[Columns]](list)

    def by_type(self) -> dict[int, AddedEdges]:
        graph, summed = self._graph, ("weight", "edge_attr") * (self._graph.merge_repeats == "sum")
        return {
            at: AddedEdges(joined(parts), self._types[at].reverse == at and not graph.has_edge_times(at), summed)
            for at, parts in self._parts.items()
        }

    def add(self, wanted: str, rows: Rows) -> None:
        """Add the rows of an edge table, or of one of its relations."""
        places = self._graph.relation_places
        names = [list(places)[at] for at in find_edge_types(wanted, list(places), "edges")]
        relations = np.array(relations_of(rows, names, self._graph.edge_table(places[names[0]][0]).relation))
        for relation in np.unique(relations).tolist():
            own = rows.select(np.flatnonzero(relations == relation).tolist())
            self._keep(names[relation], self._read(places[names[relation]][0], own), own.fields[0])

    def add_foreign_keys(self, node_type: int, rows: Rows) -> None:
        """Add the edges of a database's new rows, which have those rows' times."""
        graph, types = self._graph, [each.name for each in self._graph.manifest.node_types]
        table, count = types[node_type], graph.manifest.node_types[node_type].count
        for column, parent in (getattr(graph.node_table(node_type), "foreign_keys", None) or {}).items():
            name = edge_name(table, column)
            if parent not in types:
                if name not in self._listed:
                    raise InputError(f"edges.{name}: is missing. {column} refers to no key, so list these edges by ids")
                continue
            values = rows.column(column)
            filled = [at for at, value in enumerate(values) if value not in (None, "")]
            fields = [f"{rows.fields[at]}.{column}" for at in filled]
            target, _ = self._nodes.find(types.index(parent), [values[at] for at in filled], fields)
            columns = {"source": count + np.array(filled, np.int64), "target": target.astype(np.int64)}
            if graph.has_node_times(node_type):
                columns["time"] = self._nodes.times_of(node_type, columns["source"], None)
            if filled:
                self._keep(EdgeName(table, name, parent), columns, fields[0])

    def _read(self, edge_type: int, rows: Rows) -> Columns:
        kind, spec, columns = self._types[edge_type], self._graph.edge_table(edge_type), Columns()
        for end, node_type in (("source", kind.source_type), ("target", kind.target_type)):
            ids, fields = rows.column(end, getattr(spec, end)), [f"{field}.{end}" for field in rows.fields]
            columns[end] = self._nodes.find(node_type, ids, fields)[0].astype(np.int64)
        if kind.columns.weight:
            columns["weight"] = encode_weights(rows, [spec.weight, "weight"], spec)
        if self._graph.has_edge_times(edge_type):
            names = [spec.time or rows.named_like(EVENT_TIME), "time"]
            columns["time"] = encode_times(rows, names, self._graph.time_kind, spec)
        if groups := kind.columns.features:  # What gives an edge's label away is zeros, unless edges have times.
            seeds = self._graph.manifest.targets
            is_labelled = seeds.edges is not None and edge_type in seeds.edges.types and not seeds.holds_out_edges
            shown = seeds.edges.features if seeds.edges and is_labelled and not kind.columns.time else groups
            columns["edge_attr"] = np.zeros((len(rows), kind.columns.width), np.float32)
            is_shown = np.repeat([group in shown for group in groups], [group.width for group in groups])
            columns["edge_attr"][:, is_shown] = as_dense(encode_features(rows, shown, spec))
        return columns

    def _keep(self, name: EdgeName, columns: Columns, field: str) -> None:
        """Keep some edges of one relation, and their reverses."""
        places, back = self._graph.relation_places, name.reversed()
        if self._types[edge_type := places[name][0]].reverse == edge_type:
            is_kept = np.repeat(columns["source"] != columns["target"], 2)
            is_kept[::2] = True
            is_kept |= "time" not in columns  # Merging makes one of a self loop and its reverse, and adds them up.
            columns = {key: values[is_kept] for key, values in both_ways(columns).items()}
        ways = [(places[name], columns)]
        if back in places and self._listed.isdisjoint((back.relation, back.table, str(back))):
            ways.append((places[back], columns | {"source": columns["target"], "target": columns["source"]}))
        for (at, relation), own in ways:
            stored = self._types[at].columns
            own = own | ({"relation": np.full(len(own["source"]), relation)} if stored.relations else {})
            self._parts[at].append(own | ({"time": self._times(at, own, field)} if stored.time else {}))

    def _times(self, edge_type: int, columns: Columns, field: str) -> np.ndarray:
        """Return the later of each edge's own time and its source's.

        A store has the times of nodes only where they are its seeds'. If neither is known, the target's stands in.
        """
        kind = self._types[edge_type]
        source, target = (
            self._nodes.times_of(node_type, columns[end], self._graph.node_times(node_type))
            for end, node_type in (("source", kind.source_type), ("target", kind.target_type))
        )
        times = np.fmax(columns.get("time", np.nan), source)
        if np.isnan(times := np.where(np.isnan(times), target, times)).any():
            raise InputError(f"{field}: its time would be that of a stored node, which is not kept. Build a new graph")
        return times


def relations_of(rows: Rows, names: Sequence[EdgeName], column: str | None) -> list[int]:
    """Return each row's index into `names`. It need not name its relation if there is only one."""
    if len(names) == 1 and not rows.having("relation", column):
        return [0] * len(rows)
    index = {name.relation: at for at, name in enumerate(names)}
    texts = [str(value).strip() for value in rows.column("relation", column)]
    for field, text in ((field, text) for field, text in zip(rows.fields, texts, strict=True) if text not in index):
        raise InputError(
            f"{field}.relation: the model has no relation {excerpt(text)!r}. Choose from: {listing(index)}"
        )
    return [index[text] for text in texts]
