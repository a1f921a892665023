"""The graph source for tables: combine the node, edge and label tables of a job into one `GraphInput`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from raygnn.graph.build.targets.splits import OTHER
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.chunks import EdgeChunk, GraphInput, Labels, NodeSet, with_reverses
from raygnn.graph.format.schema import EdgeName
from raygnn.sources.tables.columns.labels import LabelColumns, read_split
from raygnn.sources.tables.columns.times import read_times, time_kind
from raygnn.sources.tables.edges import EdgeReader
from raygnn.sources.tables.files.saved_table import ReadDataset
from raygnn.sources.tables.files.session import Inputs, TableSession, find_inputs, fingerprint_of, open_session
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.ids import IdLookup, NodeIds, make_keys
from raygnn.sources.tables.nodes import NodeReader, NonFeatureColumns
from raygnn.sources.tables.opening import OpenTables
from raygnn.sources.target_types import target_edge_types
from raygnn.spec.defaults.settings import settings_of
from raygnn.spec.errors import InputError, excerpt
from raygnn.spec.fields import RayDataset
from raygnn.spec.graph import Graph
from raygnn.spec.inputs import tables_of
from raygnn.spec.tables import Files, LabelTable, SplitTable
from raygnn.spec.tables import Table as TableSpec

_MEMORY_PER_NODE = 128  # bytes that each node adds to DuckDB's memory limit


class Tables:
    """A graph given as tables. The constructor finds their files, and `open` reads them for the store builder."""

    def __init__(self, graph: Graph, build_config: BuildConfig, read_dataset: ReadDataset | None = None) -> None:
        self._graph, self._build_config = graph, build_config
        self._tables = [
            (key, table)
            for key, table in tables_of(graph, build_config.task)
            if build_config.learns or ".split" not in key
        ]
        files_first = sorted(self._tables, key=lambda each: isinstance(each[1].path, RayDataset))  # They fail sooner.
        self._inputs = {id(table.path): find_inputs(table, f"{key}.path", read_dataset) for key, table in files_first}

    def fingerprint(self) -> Any:
        return [
            (
                key,
                settings_of(table, without=["path"]),
                fingerprint_of(self._inputs[id(table.path)], self._graph.ignores),
            )
            for key, table in self._tables
        ]

    @contextmanager
    def open(self, steps: Steps) -> Iterator[GraphInput]:
        with open_session(steps.scratch, None, self._graph.ignores) as session:
            reader = _GraphReader(self._graph, self._build_config, session, lambda table: self._inputs[id(table.path)])
            yield reader.graph()


class _GraphReader:
    """Reads all of a job's tables within one `TableSession`. `graph` returns the result."""

    def __init__(
        self, graph: Graph, build_config: BuildConfig, session: TableSession, inputs: Callable[[Files], Inputs]
    ) -> None:
        self._graph, self._build_config, self._task = graph, build_config, build_config.task
        self._session, self._inputs, self._notes = session, inputs, session.notes
        self._split = [graph.split.column] if graph.split and graph.split.column else []
        self._tables = tables = OpenTables(graph, build_config, self._open)
        self._nodes = {
            name: NodeReader(
                table.spec if table else spec,
                graph.node_key(name),
                table.file if table else None,
                session,
                inputs,
                self._not_features(name),
                build_config.node_features.get(name, []),
            )
            for name, spec in graph.node_tables.items()
            for table in [tables.nodes.get(name)]
        }
        self._find_edge_types()

    def _find_edge_types(self) -> None:
        trained, splits = self._build_config.edge_features, self._tables.split.names if self._tables.split else []
        self._edges = [
            EdgeReader(name, table.spec, table.key, table.file, trained.get(name, []), splits)
            for name, table in self._tables.edges.items()
        ]
        self._reader_of: dict[EdgeName, EdgeReader] = {}
        for reader in self._edges:
            for name in (name for name in reader.names if self._reader_of.setdefault(name, reader) is not reader):
                raise InputError(f"{reader.key} and {self._reader_of[name].key} both hold {name}. Make them one entry")

    def graph(self) -> GraphInput:
        """Return the graph. The task's label columns are looked up first, so that a wrong name fails early."""
        task, tables, node_type = self._task, self._tables, self._tables.node_type
        names = self._target_edges() if task.on_edges and self._build_config.learns else []
        file, columns = self._label_columns(node_type, names)
        label_ids = [file.find_ids(task.labels.id, "task.labels.id")] if file and task.labels else []
        ids = {
            name: self._ids(
                name, f"nodes_{index}", [(file, label_ids)] if file and label_ids and name == node_type else []
            )
            for index, name in enumerate(self._nodes)
        }
        nodes = {name: reader.node_set(name, ids[name]) for name, reader in self._nodes.items()}
        if task.holds_out_edges and tables.target_edges:  # Negative rows are dropped, but their nodes stay.
            table = tables.edges[tables.target_edges]
            if (is_link := table.find_links(learns=self._build_config.learns)) is not None:
                table.file.keep_only(is_link)
                self._find_edge_types()
                names = names and self._target_edges()
        edges, reverses, implied = [], [], tables.split.indices if tables.split else []
        for index, reader in enumerate(self._edges):
            ends = [ids[reader.names[0].source], ids[reader.names[0].target]]
            also = [*columns.indices, *implied] if columns and reader.file is file else []
            edges += reader.edge_sets(ends, also, f"edges_{index}")
            reverses += [reader.spec.reverse] * len(reader.names)
        if file is None or columns is None:
            node_type = node_type or next(iter(nodes))
            labels = Labels(node_type, [], None, None, "graph", time=nodes[node_type].time)
        elif node_type is None:
            labels = self._edge_labels(names, columns, ids)
        elif tables.labels is not None:
            listed = tables.labels.spec
            labels = self._listed_labels(listed, file, columns, (label_ids[0], ids[node_type]), nodes[node_type])
        else:
            read = columns.read(file.load(f"FROM {file.rows(columns.indices)}"), "node", self._notes)
            labels = Labels(node_type, *read, file.origin, time=nodes[node_type].time, columns=columns.names)
            if (split := self._node_splits(ids[node_type])) is not None:
                labels = replace(labels, split=split)
        readers = self._edges if node_type is None else [self._nodes[node_type]]
        labels = replace(labels, withhold={name: flag for each in readers for name, flag in each.withhold.items()})
        self._notes[:] = dict.fromkeys(self._notes)  # A table may have been opened twice.
        return GraphInput(
            list(nodes.values()), with_reverses(edges, reverses, bool(self._graph.undirected)), labels, self._notes
        )

    def _open(self, spec: TableSpec, key: str, more: Sequence[str] = ()) -> Table:
        return self._session.open(spec, self._inputs(spec), [*spec.named_columns, *self._split, *more], key)

    def _not_features(self, name: str) -> NonFeatureColumns:
        tables, build_config = self._tables, self._build_config
        table = tables.labels or tables.nodes.get(name)
        skipped = [*tables.labels.spec.label_columns, tables.labels.spec.time or ""] if tables.labels else []
        skipped += self._split
        if name != tables.node_type or table is None:
            return NonFeatureColumns(skipped, self._graph.ignores)
        labels = [table.file.names[at] for at in table.file.find_any(table.spec.label_columns)]
        labels = [label for label in labels if not label.isdecimal()]
        splits = tables.split.names if tables.split else []
        lacks_split = build_config.learns and not (build_config.split or tables.split)
        skipped, is_listed = [*skipped, *labels], tables.labels is not None
        # If the labels have times, a node's column with the label's name may be an earlier value, and no leak.
        is_checked = build_config.learns and (build_config.withholds or not (is_listed and table.spec.time))
        return NonFeatureColumns(skipped, self._graph.ignores, labels * is_checked, splits, is_listed, lacks_split)

    def _target_edges(self) -> list[EdgeName]:
        labelled = [name for name, each in self._reader_of.items() if each.spec.label and self._task.has_labels]
        return target_edge_types(self._task, list(self._reader_of), labelled)

    def _label_columns(self, node_type: str | None, names: list[EdgeName]) -> tuple[Table | None, LabelColumns | None]:
        """Return the table that has the labels and its label columns, or two Nones if no such table is read."""
        if (listed := self._tables.labels) is not None:
            return listed.file, LabelColumns(listed.file, listed.spec, listed.key, self._build_config)
        if not self._build_config.learns:
            return None, None
        reader = self._reader_of[names[0]] if node_type is None else self._nodes[node_type]
        if reader.file is None:
            raise InputError(
                f"{reader.key} has no table, so {self._task.name} has no labels. Give one with path, or give "
                "task.labels, or set task to link_prediction"
            )
        columns = LabelColumns(reader.file, reader.spec, reader.key, self._build_config)
        if isinstance(reader, EdgeReader):
            reader.check_label_is_hidden(columns.labels)
        elif shared := {*chain(*reader.own_features.values())} & {*columns.indices}:
            raise InputError(
                f"{reader.key}.features: {reader.file.names[min(shared)]!r} is the label or the split. Leave it out"
            )
        return reader.file, columns

    def _ids(self, name: str, table: str, labelled: list[tuple[Table, list[int]]]) -> NodeIds:
        """Return a node type's ids: from its node table, or else from the edges and the `labelled` tables."""
        reader = self._nodes[name]
        if reader.file is not None:
            column = reader.file.find_ids(reader.spec.id, f"{reader.key}.id")
            ids = NodeIds.from_node_table(table, reader.file, column, reader.spec.duplicates, reader.key)
        else:
            uses = []
            for each in self._edges:
                ends = zip(each.ends, (each.spec.source_type, each.spec.target_type), strict=True)
                uses.append((each.file, [column for column, node_type in ends if node_type == name]))
            ids = NodeIds.from_references(
                self._session.db, table, [use for use in uses if use[1]], labelled, reader.key, self._notes
            )
        self._session.raise_memory_limit(len(ids.ids) * _MEMORY_PER_NODE)
        return ids

    def _edge_labels(self, names: list[EdgeName], columns: LabelColumns, ids: dict[str, NodeIds]) -> Labels:
        reader, hard = self._reader_of[names[0]], None
        classes, y, split = list[Any](), None, None
        if columns.indices:
            classes, y, split = columns.read(reader.load(names, columns.indices), "edge", self._notes)
        if (implied := self._tables.split) and implied.file is reader.file:
            split = implied.read(reader.load(names, implied.indices))
        if (spec := self._task.negatives.hard) is not None:
            file = self._open(spec, "task.negatives.hard")
            ends = [
                (file.find_ids(getattr(spec, end), f"task.negatives.hard.{end}"), ids[getattr(names[0], end)])
                for end in ("source", "target")
            ]
            lookup = IdLookup(file, ends, "pair", "task.negatives.hard")
            hard = EdgeChunk(*lookup.nodes(file.load(lookup.query())))
        return Labels(
            names[0].source,
            classes,
            y,
            split,
            reader.file.origin,
            edges=names,
            columns=columns.names,
            hard_negatives=hard,
        )

    def _node_splits(self, nodes: NodeIds) -> np.ndarray | None:
        """Return each node's split, from `graph.split.table` or a detected column of the node table, or else None."""
        implied, listed = self._tables.split, self._tables.labels
        if implied and not (listed and implied.file is listed.file):
            return implied.read(implied.file.load(f"FROM {implied.file.rows(implied.indices)}"))
        table = self._build_config.split and self._build_config.split.table
        return self._listed_splits(table, nodes) if table else None

    def _listed_splits(self, spec: SplitTable, nodes: NodeIds) -> np.ndarray:
        """Return each node's split from `graph.split.table`. A node that is not listed there is in no split."""
        key = "graph.split.table"
        file = self._open(spec, key)
        ids, column = file.find_ids(spec.id, f"{key}.id"), file.find(self._split[0], "graph.split.column")
        make_keys("splits", file, ids, "error", "")
        lookup, split = IdLookup(file, [(ids, nodes)], "row", key), np.full(len(nodes.ids), OTHER, np.int8)
        table = file.load(lookup.query([column]))
        name, rows = file.names[column], table["row"].to_numpy()
        words = read_split(table[f"c{column}"], name, lambda at: file.place(int(rows[at])), spec.na_values or ())
        split[lookup.nodes(table)[0]] = words
        return split

    def _listed_labels(
        self, spec: LabelTable, file: Table, columns: LabelColumns, ids: tuple[int, NodeIds], nodes: NodeSet
    ) -> Labels:
        """Read `task.labels`. With times, each row is a seed, so a node may have several labels."""
        time = [] if spec.time is None else [file.find(spec.time, "task.labels.time")]
        lookup = IdLookup(file, [ids], "label", "task.labels")
        implied = self._tables.split if self._tables.split and self._tables.split.file is file else None
        used = [*columns.indices, *time, *(implied.indices if implied else ())]
        table = file.load(f"{lookup.query(used)} ORDER BY e.row")
        (node,), (classes, y, split) = lookup.nodes(table), columns.read(table, "row", self._notes)
        if implied:
            split = implied.read(table)
        elif (by_node := self._node_splits(ids[1])) is not None:
            split = by_node[node]
        labels = Labels(nodes.name, classes, y, split, file.origin, node, columns=columns.names)
        if time:
            return replace(labels, time=read_times(file, time[0], time_kind(file, time[0]), table))
        return _by_node(labels, nodes, file)


def _by_node(labels: Labels, nodes: NodeSet, file: Table) -> Labels:
    """Rearrange labels without times into one row for each node, as if they were a column of the node table."""
    assert labels.node is not None and nodes.ids is not None
    is_first = np.zeros(len(labels.node), bool)
    is_first[np.unique(labels.node, return_index=True)[1]] = True
    for row in np.flatnonzero(~is_first)[:1].tolist():
        node = nodes.id_of(int(labels.node[row]))
        raise InputError(
            f"{file.place(row)}: {excerpt(repr(node))} has a label already. Keep one row for each "
            "node, or name the column that tells them apart with task.labels.time"
        )

    def spread(values: np.ndarray | None, absent: float) -> np.ndarray | None:
        if values is None:
            return None
        everyone = np.full((nodes.count, *values.shape[1:]), absent, values.dtype)
        everyone[labels.node] = values
        return everyone

    y = spread(labels.y, np.nan if labels.y is not None and labels.y.dtype.kind == "f" else -1)
    return replace(labels, y=y, split=spread(labels.split, OTHER), node=None, time=nodes.time)
