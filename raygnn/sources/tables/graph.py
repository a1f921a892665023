"""The graph source for tables: combine the node, edge and label tables of a job into one `GraphInput`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Block, spans
from raygnn.graph.format import chunks
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.chunks import GraphInput, Labels, NodeSet, with_reverses
from raygnn.graph.format.schema import EdgeName
from raygnn.sources.relation_layout import tables_as_columns
from raygnn.sources.tables.columns.implied import EVENT_TIME, ImpliedColumns
from raygnn.sources.tables.columns.labels import LabelColumns
from raygnn.sources.tables.columns.text import text_digests
from raygnn.sources.tables.edges import EdgeReader
from raygnn.sources.tables.files.saved_table import ReadDataset
from raygnn.sources.tables.files.session import Inputs, TableSession, find_inputs, fingerprint_of
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.ids.listed import listed_ids
from raygnn.sources.tables.ids.lookup import IdLookup
from raygnn.sources.tables.ids.node_ids import NodeIds
from raygnn.sources.tables.ids.referenced import referenced_ids
from raygnn.sources.tables.labels import SPLIT_TABLE, listed_labels, listed_splits
from raygnn.sources.tables.nodes import NodeReader, NonFeatureColumns
from raygnn.sources.tables.opening import OpenTables
from raygnn.sources.target_types import target_edge_types
from raygnn.spec.defaults.settings import settings_of
from raygnn.spec.errors import InputError
from raygnn.spec.fields import RayDataset
from raygnn.spec.graph import Graph
from raygnn.spec.inputs import tables_of
from raygnn.spec.tables import Files
from raygnn.spec.tables import Table as TableSpec


class _Found:
    """Some of a job's tables, whose files have been found."""

    def __init__(self, graph: Graph, build_config: BuildConfig, read_dataset: ReadDataset | None = None) -> None:
        self._graph, self._build_config = graph, build_config
        self._tables = [
            (key, table)
            for key, table in tables_of(graph, build_config.task)
            if self._reads(key) and (build_config.learns or ".split" not in key)
        ]
        files_first = sorted(self._tables, key=lambda each: isinstance(each[1].path, RayDataset))  # They fail sooner.
        self._inputs = {id(table.path): find_inputs(table, f"{key}.path", read_dataset) for key, table in files_first}

    def fingerprint(self) -> Any:
        return [
            (
                key,
                settings_of(table, without=["path", "model"]),
                fingerprint_of(self._inputs[id(table.path)], self._graph.ignores),
                *text_digests(getattr(table, "features", ()), self._build_config),
            )
            for key, table in self._tables
        ]

    def _reads(self, key: str) -> bool:
        return True

    def _inputs_of(self, table: Files) -> Inputs:
        return self._inputs[id(table.path)]


class Tables(_Found):
    """A graph given as tables. The constructor finds their files, and `open` reads them for the store builder."""

    @property
    def has_relations(self) -> bool:
        return any(table.relation is not None for table in self._graph.edge_tables.values())

    @contextmanager
    def open(self, steps: Steps) -> Iterator[GraphInput]:
        yield read_graph(self._graph, self._build_config, steps, self._inputs_of)


def read_graph(graph: Graph, build_config: BuildConfig, steps: Steps, inputs: Callable[[Files], Inputs]) -> GraphInput:
    """Read a graph of tables. `inputs` gives the data of each table's section."""
    return _GraphReader(graph, build_config, TableSession(steps, graph.ignores), inputs).graph()


class LabelTables(_Found):
    """Only a job's `task.labels` and `graph.split.table`, for nodes that are known already. It has one or both."""

    def _reads(self, key: str) -> bool:
        return key in ("task.labels", SPLIT_TABLE)

    def read(self, steps: Steps, nodes: NodeSet, notes: list[str]) -> Labels:
        """Match the tables to `nodes`. Without `task.labels`, the result has only `split`, with a row for each node.

        `notes` gets what the user should be told about how the tables were read.
        """
        graph, build_config, spec = self._graph, self._build_config, self._build_config.task.labels
        session, split = TableSession(steps, graph.ignores, notes), build_config.split
        blocks = nodes.ids or [
            Block(partial(_numbers, *span), span[1] - span[0]) for span in spans(nodes.count, chunks.nodes_per_task())
        ]
        ids = NodeIds.of(steps, blocks, "the store")

        def opened(table: TableSpec, key: str, more: Sequence[str] = ()) -> Table:
            named = [*table.named_columns, *([split.column] if split and split.column else []), *more]
            return session.open(table, self._inputs_of(table), named, key)

        def node_splits() -> StoredArray | None:
            if not (split and split.table and build_config.learns):
                return None
            return listed_splits(opened(split.table, SPLIT_TABLE), split.table, str(split.column), ids)

        if spec is None:
            return Labels(nodes.name, [], None, node_splits(), SPLIT_TABLE, time=nodes.time)
        table = ImpliedColumns(spec, "task.labels", graph, partial(opened, spec, "task.labels"))
        if build_config.timed is not False:
            table.take_time(EVENT_TIME)
        implied = table.take_split() if build_config.learns and split is None else None
        columns = LabelColumns(table.file, table.spec, table.key, build_config)
        labels = listed_labels(table, columns, nodes, ids, implied or node_splits)
        session.notes[:] = dict.fromkeys(session.notes)  # A table may have been opened twice.
        return labels


def _numbers(start: int, stop: int) -> list[pa.Array]:
    return [pa.array(np.arange(start, stop))]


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
            name: self._ids(name, [(file, label_ids)] if file and label_ids and name == node_type else [])
            for name in self._nodes
        }
        nodes = {name: reader.node_set(name, ids[name]) for name, reader in self._nodes.items()}
        if task.holds_out_edges and tables.target_edges:  # Negative rows are dropped, but their nodes stay.
            table = tables.edges[tables.target_edges]
            if (links := table.find_links(learns=self._build_config.learns)) is not None:
                table.file.keep_only(links)
                self._find_edge_types()
                names = names and self._target_edges()
        edges, reverses = [], []
        to_reverse = [each.name for each in self._edges if each.spec.reverse or self._graph.undirected]
        as_columns = tables_as_columns({each.name: each.names for each in self._edges}, to_reverse, self._build_config)
        for reader in self._edges:
            ends = [ids[reader.name.source], ids[reader.name.target]]
            edges += (sets := reader.edge_sets(ends, as_column=reader.name in as_columns))
            reverses += [reader.spec.reverse] * len(sets)
        if file is None or columns is None:
            node_type = node_type or next(iter(nodes))
            labels = Labels(node_type, [], None, None, "graph", time=nodes[node_type].time)
        elif node_type is None:
            labels = self._edge_labels(names, columns, ids)
        elif tables.labels is not None:
            own = tables.split if tables.split and tables.split.file is file else None
            splits = own or partial(self._node_splits, ids[node_type])
            labels = listed_labels(tables.labels, columns, nodes[node_type], ids[node_type], splits)
        else:
            read = columns.read(file.rows, "node", self._notes)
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

    def _ids(self, name: str, labelled: list[tuple[Table, list[int]]]) -> NodeIds:
        """Return a node type's ids: from its node table, or else from the edges and the `labelled` tables."""
        reader = self._nodes[name]
        if reader.file is not None:
            column = reader.file.find_ids(reader.spec.id, f"{reader.key}.id")
            ids, _ = listed_ids(reader.file, column, reader.spec.duplicates, reader.key)
            if len(ids) == 0 and (self._build_config.learns or name == self._tables.node_type):
                raise InputError(f"{reader.file.origin} has no rows. A graph needs nodes")
            return ids
        uses = []
        for each in self._edges:
            ends = zip(each.ends, (each.spec.source_type, each.spec.target_type), strict=True)
            uses.append((each.file, [column for column, node_type in ends if node_type == name]))
        return referenced_ids(self._session.steps, [use for use in uses if use[1]], labelled, reader.key, self._notes)

    def _edge_labels(self, names: list[EdgeName], columns: LabelColumns, ids: dict[str, NodeIds]) -> Labels:
        reader, hard = self._reader_of[names[0]], None
        rows, in_order = reader.rows_of(names)
        classes, y, split = columns.read(rows, "edge", self._notes)
        if (implied := self._tables.split) and implied.file is reader.file:
            split = implied.read(rows, self._notes)
        y, split = (None if each is None else in_order(each) for each in (y, split))
        if (spec := self._task.negatives.hard) is not None:
            file = self._open(spec, "task.negatives.hard")
            ends = [
                (file.find_ids(getattr(spec, end), f"task.negatives.hard.{end}"), ids[getattr(names[0], end)])
                for end in ("source", "target")
            ]
            lookup = IdLookup(file, ends, "pair", "task.negatives.hard")
            hard = lookup.nodes(0), lookup.nodes(1)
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

    def _node_splits(self, nodes: NodeIds) -> StoredArray | None:
        """Return each node's split, from `graph.split.table` or a detected column of the node table, or else None."""
        implied, listed = self._tables.split, self._tables.labels
        if implied and not (listed and implied.file is listed.file):
            return implied.read(self._tables.nodes[str(self._tables.node_type)].file.rows, self._notes)
        table = self._build_config.split and self._build_config.split.table
        return listed_splits(self._open(table, SPLIT_TABLE), table, self._split[0], nodes) if table else None
