"""One node type: its ids, its times, and its features from its own table and from others."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import duckdb

from raygnn.graph import chunks
from raygnn.graph.chunks import FeatureChunk, NodeSet, Times
from raygnn.sources.tables.features import FeaturePart, TableFeatures, check_one_entry_per_node, side_by_side
from raygnn.sources.tables.ids import NodeIds
from raygnn.sources.tables.json_features import JsonFeatures
from raygnn.sources.tables.labels import read_times, time_kind
from raygnn.sources.tables.table import Table
from raygnn.spec.errors import InputError, listing
from raygnn.spec.tables import Feature, NodeTable

_LEAST_ROWS_PER_CHUNK = 256


@dataclass(frozen=True)
class NodeReader:
    spec: NodeTable
    key: str
    file: Table | None
    db: duckdb.DuckDBPyConnection
    open_table: Callable[[Feature], Table]
    not_features: list[str]
    notes: list[str]

    def node_set(self, name: str, ids: NodeIds) -> NodeSet:
        parts = self._feature_parts(ids.table)
        groups = [group for part in parts for group in part.groups]
        rows = max(_LEAST_ROWS_PER_CHUNK, chunks.rows_per_chunk(sum(group.width for group in groups)))

        def features() -> Iterator[FeatureChunk]:
            for pieces in zip(*(part.chunks(rows) for part in parts), strict=True):
                yield side_by_side(list(pieces))

        def locate(node: int, column: int) -> str:
            for part in parts:
                for group in part.groups:
                    if column < group.width:
                        name = group.name if group.width == 1 else f"value {column} of {group.name}"
                        return f"{part.place(node)}: {name}"
                    column -= group.width
            raise AssertionError(column)

        return NodeSet(name, len(ids.ids), groups, features, locate, ids.ids, self._times())

    def _times(self) -> Times | None:
        if self.file is None or self.spec.time is None:
            return None
        column = self.file.find(self.spec.time, f"{self.key}.time")
        table = self.file.load(f"FROM {self.file.rows([column])}")
        return read_times(self.file, column, time_kind(self.file, column), table)

    def _feature_parts(self, nodes: str) -> list[FeaturePart]:
        key, parts = f"{self.key}.features", list[FeaturePart]()
        for _, run in itertools.groupby(self.spec.features, lambda item: item.path and id(item)):
            items, table = list(run), f"{nodes}_features_{len(parts)}"
            if items[0].path is None:
                assert self.file is not None
                columns = [(self.file.find(str(each.column), key), each) for each in items]
                parts.append(TableFeatures(self.file, columns, self.notes, nodes))
            elif items[0].is_json:
                parts.append(JsonFeatures(items[0], key, self.db, nodes, table, self.notes))
            else:
                parts.append(self._keyed_table(items[0], nodes, table))
        return parts

    def _keyed_table(self, item: Feature, nodes: str, table: str) -> FeaturePart:
        assert item.path is not None
        key, file = f"{self.key}.features", self.open_table(item)
        ids = file.find_ids(item.id or self.spec.id, f"{key}: id")
        columns = [file.find(name, f"{key}: columns") for name in item.columns or ()]
        if not columns:
            # The label, the split, the time and an index that pandas saved are no features.
            named = *self.spec.label_columns, *self.not_features, self.spec.time or ""
            skipped = (*map(str.lower, named), "__index_level_0__", "unnamed: 0", "")
            columns = [index for index, name in enumerate(file.names) if index != ids and name.lower() not in skipped]
            self.notes.append(f"Features from {item.path.name}: {listing((file.names[at] for at in columns), 8)}.")
        if not columns:
            raise InputError(f"{key}: {file.origin} has no column of features beside its ids")
        file.execute(f"CREATE TABLE {table} AS SELECT row, c{ids}::VARCHAR AS key FROM {file.rows([ids])}")
        check_one_entry_per_node(self.db, nodes, table, file.origin, self.notes)
        return TableFeatures(file, [(column, item) for column in columns], self.notes, nodes, table)
