"""`Additions`: read the new nodes and edges of one call, and look up the ids that it names."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from raygnn.graph.dataflow.adjacency import both_ways
from raygnn.graph.dataflow.shuffle import Columns
from raygnn.graph.format.chunks import FeatureChunk
from raygnn.graph.format.schema import EdgeName, FeatureGroup, find_edge_types, find_node_type
from raygnn.sampling.view import GraphView
from raygnn.scoring.graph import ScoredGraph
from raygnn.scoring.ids import id_text
from raygnn.scoring.overlay import NewEdges, Overlay
from raygnn.scoring.rows import Rows, encode_features, encode_times, encode_weights
from raygnn.sources.database.expansion import edge_name
from raygnn.sources.tables.columns.implied import EVENT_TIME, TIME
from raygnn.sources.tables.columns.splits import snake_case
from raygnn.spec.database import DatabaseTable
from raygnn.spec.errors import InputError, excerpt, listing
from raygnn.spec.tables import Files


class Additions:
    """`nodes` and `edges` are lists of rows, or dicts of such lists by type. They never change the store."""

    def __init__(self, graph: ScoredGraph, nodes: Any, edges: Any) -> None:
        self._graph, self._manifest = graph, graph.manifest
        self.new_ids = defaultdict[int, dict[str, Any]](dict)
        """By node type, the new ids by their text, in order."""
        self._x, self._times = dict[int, FeatureChunk](), defaultdict[int, dict[int, float]](dict)
        self.edges = defaultdict[int, list[Columns]](list)
        """By edge type, the new edges with their reverses."""
        self._merging = set[int]()
        if nodes is None and edges is None:
            return
        manifest, names = graph.manifest, [each.name for each in graph.manifest.node_types]
        self._places = {
            name: (at, value) for at, own in enumerate(manifest.relation_names) for value, name in enumerate(own)
        }
        node_rows = {
            find_node_type(name, names, "nodes"): Rows.of(rows, field)
            for name, rows, field in _by_type(nodes, "nodes", names[manifest.targets.node_type :][:1])
        }
        for node_type, rows in node_rows.items():
            self._add_nodes(node_type, rows)
        reverses = {name.reversed() for name in self._places}
        tables = list(dict.fromkeys(name.table or name.relation for name in self._places if name not in reverses))
        given = [
            (name, Rows.of(rows, field, ("source", "target"))) for name, rows, field in _by_type(edges, "edges", tables)
        ]
        self._given = {name for name, _ in given}
        for node_type, rows in node_rows.items():
            self._add_foreign_keys(node_type, rows)
        for name, rows in given:
            self._add_edges(name, rows)

    def view(self) -> GraphView:
        """Return the graph with the additions."""
        if not (self._x or self.edges):
            return self._graph.view
        sums = self._graph.conventions.get("merge_repeats", "sum") == "sum"
        edges = {
            at: NewEdges(
                {name: np.concatenate([part[name] for part in parts]) for name in parts[0]},
                at in self._merging,
                ("weight", "edge_attr") * sums,
            )
            for at, parts in self.edges.items()
        }
        return Overlay(self._graph.view, self._graph.source_ids, self._x, edges)

    def find(
        self, node_type: int, ids: Sequence[Any], fields: Sequence[str], *, adds_bare: bool = False
    ) -> tuple[np.ndarray, list[Any]]:
        """Return the global ids of stored or new nodes, and their ids as the graph has them.

        With `adds_bare`, an unknown id becomes a node without features.
        """
        kind, new = self._manifest.node_types[node_type], self.new_ids[node_type]
        texts = list(map(id_text, ids, fields))
        nodes, found = self._graph.ids(node_type).find(texts)
        places = {text: at for at, text in enumerate(new)}
        for at in np.flatnonzero(nodes < 0).tolist():
            if texts[at] not in new and not adds_bare:
                raise InputError(
                    f"{fields[at]}: the graph has no {kind.name} {excerpt(texts[at])!r}. If it is new, give its "
                    "row in nodes"
                )
            if texts[at] not in new:
                places[texts[at]], new[texts[at]] = len(new), ids[at]
                self._x[node_type] = np.empty((len(new), 0), np.float32)
            nodes[at], found[at] = kind.count + places[texts[at]], new[texts[at]]
        return nodes, found

    def times_of(self, node_type: int, nodes: np.ndarray) -> np.ndarray:
        """Return the times of new nodes and of stored seeds, with NaN where that is not known."""
        targets, times = (
            self._manifest.targets,
            np.array([self._times[node_type].get(x, np.nan) for x in nodes.tolist()]),
        )
        if node_type == targets.node_type and targets.edges is None and (stored := self._graph.seeds[1]) is not None:
            times[nodes < len(stored)] = stored[nodes[nodes < len(stored)]]
        return times

    def _add_nodes(self, node_type: int, rows: Rows) -> None:
        kind, spec, new = (
            self._manifest.node_types[node_type],
            self._graph.node_table(node_type),
            self.new_ids[node_type],
        )
        if not len(rows):
            return
        name = spec.id or "id"
        if spec.id or not isinstance(spec, DatabaseTable):
            ids = rows.column(name, "id")
        else:  # A table without a key numbers its rows.
            ids = [row.get("id", kind.count + at + 1) for at, row in enumerate(rows.values)]
        texts = [id_text(value, f"{field}.{name}") for value, field in zip(ids, rows.fields, strict=True)]
        for field, text, value, node in zip(
            rows.fields, texts, ids, self._graph.ids(node_type).find(texts)[0], strict=True
        ):
            if node >= 0 or text in new:
                raise InputError(f"{field}.{name}: there is a {kind.name} {excerpt(text)!r} already. Give it a new id")
            new[text] = value
        self._x[node_type] = encode_features(rows, kind.features.groups, spec)
        time_kind = next(
            filter(None, [self._manifest.targets.time, *(x.columns.time for x in self._manifest.edge_types)]), None
        )
        if time_kind and (column := spec.time or _named_as_time(rows, TIME, kind.features.groups, spec)):
            times = encode_times(rows, [column], time_kind, spec)
            self._times[node_type] = dict(enumerate(times.tolist(), kind.count))

    def _add_foreign_keys(self, node_type: int, rows: Rows) -> None:
        """Add the edges of a database's new rows."""
        spec, table = self._graph.node_table(node_type), self._manifest.node_types[node_type].name
        ids = list(self.new_ids[node_type].values())
        for column, parent in (getattr(spec, "foreign_keys", None) or {}).items() if len(rows) else ():
            name = edge_name(table, column)
            if parent not in (each.name for each in self._manifest.node_types):
                if name not in self._given:
                    raise InputError(f"edges.{name}: is missing. {column} refers to no key, so list these edges by ids")
                continue
            values = rows.column(column)
            filled = [at for at, value in enumerate(values) if value is not None and value == value and value != ""]
            edges = [{"source": ids[at], "target": values[at]} for at in filled]
            self._add_edges(name, Rows(edges, [f"{rows.fields[at]}.{column}" for at in filled]), names_ends=False)

    def _add_edges(self, wanted: str, rows: Rows, *, names_ends: bool = True) -> None:
        every = list(self._places)
        names = [every[at] for at in find_edge_types(wanted, every, "edges")]
        by_name = defaultdict[EdgeName, list[int]](list)
        column = self._graph.edge_table(self._places[names[0]][0]).relation
        for at, relation in enumerate(relations_of(rows, names, column)):
            by_name[names[relation]].append(at)
        for name, places in by_name.items():
            index, value = self._places[name]
            columns, has_times = self._edge_columns(index, rows.select(places), names_ends)
            if self._manifest.edge_types[index].reverse == index:
                is_loop = np.repeat(columns["source"] == columns["target"], 2) & (np.arange(2 * len(places)) % 2 == 1)
                columns = {key: values[~(is_loop & has_times)] for key, values in both_ways(columns).items()}
                self._merging |= set() if has_times else {index}
            self._keep(index, value, columns, rows.fields[places[0]])
            if (back := name.reversed()) in self._places and not {back.relation, back.table, str(back)} & self._given:
                turned = columns | {"source": columns["target"], "target": columns["source"]}
                self._keep(*self._places[back], turned, rows.fields[places[0]])

    def _edge_columns(self, edge_type: int, rows: Rows, names_ends: bool) -> tuple[Columns, bool]:
        """Return the edges' arrays, with NaN for a time that is not given, and whether any is."""
        kind, spec, columns = self._manifest.edge_types[edge_type], self._graph.edge_table(edge_type), Columns()
        for end, node_type in (("source", kind.source_type), ("target", kind.target_type)):
            fields = [field + f".{end}" * names_ends for field in rows.fields]
            columns[end] = self.find(node_type, rows.column(end, getattr(spec, end)), fields)[0].astype(np.int64)
        if kind.columns.weight:
            columns["weight"] = encode_weights(rows, [spec.weight, "weight"], spec)
        if kind.columns.width:
            columns["edge_attr"] = self._edge_features(edge_type, rows, spec)
        time = spec.time or _named_as_time(rows, EVENT_TIME, (), spec)
        if kind.columns.time and time:
            columns["time"] = encode_times(rows, [time, "time"], kind.columns.time, spec)
        elif kind.columns.time:
            columns["time"] = np.full(len(rows), np.nan)
        return columns, bool(kind.columns.time and time)

    def _edge_features(self, edge_type: int, rows: Rows, spec: Files) -> np.ndarray:
        """Columns that give an edge's label away are zeros on all edges, unless those have times."""
        columns, seeds = self._manifest.edge_types[edge_type].columns, self._manifest.targets.edges
        is_labelled = seeds is not None and edge_type in seeds.types and not self._manifest.targets.holds_out_edges
        shown = seeds.features if seeds and is_labelled and not columns.time else columns.features
        is_shown = np.repeat([x in shown for x in columns.features], [x.width for x in columns.features])
        x = np.zeros((len(rows), columns.width), np.float32)
        x[:, is_shown] = dense(encode_features(rows, shown, spec))
        return x

    def _keep(self, edge_type: int, relation: int, columns: Columns, field: str) -> None:
        """An edge is no earlier than its source. Without a time of its own, a foreign key's has that of its row."""
        kind, columns = self._manifest.edge_types[edge_type], dict(columns)
        if kind.columns.relations:
            columns["relation"] = np.full(len(columns["source"]), relation)
        if kind.columns.time:
            own = columns.get("time", np.full(len(columns["source"]), np.nan))
            source, target = (
                self.times_of(kind.source_type, columns["source"]),
                self.times_of(kind.target_type, columns["target"]),
            )
            is_stored = columns["source"] < self._manifest.node_types[kind.source_type].count
            has_node_times = self._graph.node_table(kind.source_type).time or np.isnan(own).all()
            time = np.fmax(own, np.where(is_stored & (not has_node_times), np.nan, source))
            if "database" in self._graph.conventions and kind.name.startswith("rev_"):
                time = np.fmax(time, np.where(np.isnan(own), target, np.nan))
            columns["time"] = np.where(np.isnan(time), target, time)
            if np.isnan(columns["time"]).any():
                raise InputError(f"{field}.time: is missing. The model's edges have times, so add it")
        self.edges[edge_type].append(columns)


def dense(x: FeatureChunk) -> np.ndarray:
    return np.asarray(x.toarray() if isinstance(x, csr_array) else x)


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


def _by_type(given: Any, field: str, defaults: Sequence[str]) -> list[tuple[str, Any, str]]:
    """Return each type's name, rows and field. A plain list is of the default type, if there is just one."""
    if isinstance(given, Mapping):
        names = ["__".join(name) if isinstance(name, tuple) else str(name) for name in given]
        return [(name, rows, f"{field}.{excerpt(name)}") for name, rows in zip(names, given.values(), strict=True)]
    if given is None or (hasattr(given, "__len__") and not len(given)):
        return []
    if len(defaults) > 1:
        raise InputError(
            f"{field}: the graph has several types. Give a list for each, by its name: {listing(defaults)}"
        )
    return [(defaults[0], given, field)]


def _named_as_time(rows: Rows, pattern: str, features: Sequence[FeatureGroup], spec: Files) -> str | None:
    """Return the column that the reader of tables would take for the time, by its name."""
    taken = {group.name.lower() for group in features}
    names = (
        name for row in rows.values[:1] for name in row if name not in taken and not isinstance(spec, DatabaseTable)
    )
    return next((name for name in names if re.fullmatch(pattern, snake_case(name))), None)
