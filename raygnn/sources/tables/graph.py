"""The source: a node table and an edge table, with the edges' ids replaced by rows of the node table."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from raygnn.graph import chunks
from raygnn.graph.chunks import (
    EDGE_TYPE,
    NODE_TYPE,
    EdgeChunk,
    EdgeSet,
    FeatureChunk,
    GraphInput,
    Labels,
    NodeSet,
)
from raygnn.sources.source import require_file
from raygnn.sources.tables.columns import read_labels, read_split
from raygnn.sources.tables.features import FeaturePart, TableFeatures, check_one_entry_per_node, side_by_side
from raygnn.sources.tables.files import OFFLINE, TableFile
from raygnn.sources.tables.json_features import JsonFeatures
from raygnn.spec.errors import InputError, counted, listing
from raygnn.spec.graph import Feature, Graph
from raygnn.spec.units import MB
from raygnn.storage import fingerprints

# DuckDB spills to disk beyond this much memory.
_BASE_MEMORY, _MEMORY_PER_NODE, _MEMORY_PER_COLUMN = 512 * MB, 128, MB
_MOST_THREADS = 4
_LEAST_ROWS_PER_CHUNK = 256


class Tables:
    def __init__(self, graph: Graph) -> None:
        assert graph.nodes is not None and graph.edges is not None
        self._nodes, self._edges, self._graph = graph.nodes, graph.edges, graph
        self._files = [
            require_file(graph.nodes.path, "graph.nodes.path"),
            require_file(graph.edges.path, "graph.edges.path"),
            *(require_file(item.path, "graph.nodes.features") for item in graph.nodes.features if item.path),
        ]

    def fingerprint(self) -> Any:
        nodes = self._nodes.model_dump(exclude={"path": True, "features": {"__all__": {"path"}}})
        files = [(file.name, fingerprints.of_file(file)) for file in self._files]
        return [nodes, self._edges.model_dump(exclude={"path"}), files]

    @contextmanager
    def open(self, scratch: Path) -> Iterator[GraphInput]:
        config: dict[str, Any] = {
            **OFFLINE,
            "temp_directory": str(scratch / "duckdb"),
            "threads": min(_MOST_THREADS, os.cpu_count() or 1),
        }
        with duckdb.connect(config=config) as db:
            db.execute("SET enable_progress_bar = false")
            # DuckDB takes any CSV file for tiny, and would hash the edges instead of the nodes.
            db.execute("SET disabled_optimizers = 'build_side_probe_side,join_order'")
            notes: list[str] = []
            node_file, edge_file = TableFile(self._nodes.path, db), TableFile(self._edges.path, db)
            source = edge_file.find_ids(self._edges.source, "graph.edges.source")
            target = edge_file.find_ids(self._edges.target, "graph.edges.target")
            ids, labels = self._read_nodes(db, node_file, notes)
            nodes = _node_set(ids, self._feature_parts(db, node_file, len(ids), notes))
            edges = EdgeSet(
                EDGE_TYPE,
                NODE_TYPE,
                NODE_TYPE,
                lambda: self._read_edges(edge_file, source, target),
                self._graph.undirected,
            )
            yield GraphInput([nodes], [edges], labels or Labels.none(nodes), notes)

    def _read_nodes(
        self, db: duckdb.DuckDBPyConnection, file: TableFile, notes: list[str]
    ) -> tuple[pa.ChunkedArray, Labels | None]:
        """Also make the table `nodes`, of each `row` and its id as text, `key`."""
        split_name = self._graph.split.column if self._graph.split and self._graph.reads_labels else None
        id_column = file.find_ids(self._nodes.id, "graph.nodes.id")
        label = file.find(self._nodes.label, "graph.nodes.label") if self._graph.reads_labels else id_column
        split = None if split_name is None else file.find(split_name, "graph.split.column")
        wanted = [id_column, label] if split is None else [id_column, label, split]
        table = file.load(f"FROM {file.rows(wanted)}")
        ids = table[f"c{id_column}"]
        if len(table) == 0:
            raise InputError(f"{file.path} has no rows. A graph needs nodes")
        if ids.null_count:
            row = int(np.argmax(np.asarray(ids.is_null())))
            raise InputError(f"{file.place(row)}: {self._nodes.id} is empty. Give every node an id")

        db.from_arrow(table).query(
            "given", f"CREATE TABLE nodes AS SELECT row, c{id_column}::VARCHAR AS key FROM given"
        )
        repeats = db.execute(
            "SELECT count(*) OVER (), key, max(row) FROM nodes GROUP BY key HAVING count(*) > 1 ORDER BY 3 LIMIT 1"
        )
        for count, key, row in repeats.fetchall():
            raise InputError(
                f"{file.place(row)}: the id {key!r} is there already ({counted(count, 'repeated id')} in all). "
                "Keep one row for each node"
            )

        ids = _as_integers(ids) if file.is_text else ids
        if not self._graph.reads_labels:
            return ids, None
        where = f"{file.path}: column {self._nodes.label!r}"
        y, classes = read_labels(table[f"c{label}"], self._nodes.unlabelled, where, notes)
        splits = None if split is None else read_split(table[f"c{split}"], file.names[split], file.place)
        return ids, Labels(NODE_TYPE, classes, y, splits, str(file.path))

    def _feature_parts(
        self, db: duckdb.DuckDBPyConnection, node_file: TableFile, nodes: int, notes: list[str]
    ) -> list[FeaturePart]:
        key, parts = "graph.nodes.features", list[FeaturePart]()
        memory = _BASE_MEMORY + nodes * _MEMORY_PER_NODE + len(node_file.names) * _MEMORY_PER_COLUMN
        db.execute(f"SET memory_limit = '{memory}B'")
        for _, run in itertools.groupby(self._nodes.features, lambda item: item.path and id(item)):
            items, table = list(run), f"features_{len(parts)}"
            item = items[0]
            if item.path is None:
                columns = [(node_file.find(str(each.column), key), each.encoding) for each in items]
                parts.append(TableFeatures(node_file, columns, notes))
            elif item.is_json:
                parts.append(JsonFeatures(item, key, db, table, notes))
            else:
                file = TableFile(item.path, db)
                memory += len(file.names) * _MEMORY_PER_COLUMN
                db.execute(f"SET memory_limit = '{memory}B'")
                parts.append(self._keyed_table(db, file, item, table, notes))
        return parts

    def _keyed_table(
        self, db: duckdb.DuckDBPyConnection, file: TableFile, item: Feature, table: str, notes: list[str]
    ) -> FeaturePart:
        key = "graph.nodes.features"
        ids = file.find_ids(item.id or self._nodes.id, f"{key}: id")
        columns = [file.find(name, f"{key}: columns") for name in item.columns or ()]
        if not columns:
            # The label, the split and an index that pandas saved are no features.
            split = self._graph.split.column if self._graph.split else None
            skipped = (self._nodes.label.lower(), (split or "").lower(), "__index_level_0__", "unnamed: 0", "")
            columns = [index for index, name in enumerate(file.names) if index != ids and name.lower() not in skipped]
            notes.append(f"Features from {file.path.name}: {listing((file.names[index] for index in columns), 8)}.")
        if not columns:
            raise InputError(f"{key}: {file.path} has no column of features beside its ids")
        file.execute(f"CREATE TABLE {table} AS SELECT row, c{ids}::VARCHAR AS key FROM {file.rows([ids])}")
        check_one_entry_per_node(db, table, str(file.path), notes)
        return TableFeatures(file, [(column, item.encoding) for column in columns], notes, keys=table)

    def _read_edges(self, file: TableFile, source: int, target: int) -> Iterator[EdgeChunk]:
        joined = (
            f"FROM {file.rows([source, target])} AS e LEFT JOIN nodes AS s ON e.c{source}::VARCHAR = s.key "
            f"LEFT JOIN nodes AS t ON e.c{target}::VARCHAR = t.key"
        )
        for batch in file.stream(f"SELECT s.row, t.row {joined} ORDER BY e.row", chunks.CHUNK_EDGES):
            if batch.column(0).null_count or batch.column(1).null_count:
                unknown = f"(CASE WHEN s.row IS NULL THEN e.c{source}::VARCHAR ELSE e.c{target}::VARCHAR END)"
                count, row, example = file.execute(
                    f"SELECT count(*), min(e.row), arg_min_null({unknown}, e.row) {joined} "
                    "WHERE s.row IS NULL OR t.row IS NULL"
                )[0]
                problem = "an id is empty" if example is None else f"{example!r} is not an id in {self._nodes.path}"
                problem += ", and whole numbers must be written without .0" if str(example).endswith(".0") else ""
                raise InputError(
                    f"{file.place(row)}: {problem} ({counted(count, 'such edge')} in all). Add the missing "
                    "nodes, or remove these edges"
                )
            yield EdgeChunk(batch.column(0).to_numpy(), batch.column(1).to_numpy())


def _node_set(ids: pa.ChunkedArray, parts: list[FeaturePart]) -> NodeSet:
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

    return NodeSet(NODE_TYPE, len(ids), groups, features, locate, ids)


def _as_integers(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text ids become integers only if every one would be written back the same."""
    try:
        numbers = ids.cast(pa.int64())
    except pa.ArrowInvalid:
        return ids
    return numbers if numbers.cast(ids.type).equals(ids) else ids
