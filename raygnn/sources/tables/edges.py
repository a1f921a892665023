"""Read a table of edges, replacing its ids with the nodes' row numbers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.shuffle import Columns, Selection
from raygnn.graph.dataflow.tasks import Block, Needs, batches, spans
from raygnn.graph.format import chunks
from raygnn.graph.format.chunks import MOST_RELATIONS, EdgeChunk, EdgeSet, as_dense
from raygnn.graph.format.schema import EdgeColumns, EdgeName, FeatureGroup, TimeKind
from raygnn.sources.tables.columns.categories import folded, missing_markers
from raygnn.sources.tables.columns.features import FeatureColumn, feature_columns
from raygnn.sources.tables.columns.splits import is_left_out
from raygnn.sources.tables.columns.times import read_times, time_kind
from raygnn.sources.tables.columns.values import Numbers
from raygnn.sources.tables.features import for_text_models, model_needs, narrowed
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.ids.lookup import Grouping, IdLookup
from raygnn.sources.tables.ids.node_ids import NodeIds
from raygnn.sources.tables.parts.buckets import selection
from raygnn.sources.tables.parts.cells import joined
from raygnn.sources.tables.parts.header import Header
from raygnn.sources.tables.parts.rows import Rows
from raygnn.spec.errors import InputError, excerpt
from raygnn.spec.tables import EdgeTable


class EdgeReader:
    """Reads one edge table: as one edge type, with or without a relation column, or as a type for each relation."""

    def __init__(
        self, name: str, spec: EdgeTable, key: str, file: Table, trained: Sequence[FeatureGroup], splits: Sequence[str]
    ) -> None:
        """Find the table's columns and edge types.

        `trained` are the feature groups of an already trained model, if there is one. `splits` names the columns that
        were detected as the split, which a range of features skips.
        """
        self.spec, self.key, self.file, self._trained = spec, key, file, trained
        self.ends = [file.find_ids(getattr(spec, end), f"{key}.{end}") for end in ("source", "target")]
        self._time, self._weight = (
            None if column is None else file.find(column, f"{key}.{word}")
            for word, column in (("time", spec.time), ("weight", spec.weight))
        )
        self._items = [
            (at, item)
            for item in spec.features
            for at in file.find_all(str(item.column), f"{key}.features")
            if ".." not in str(item.column) or not is_left_out(file.names[at], splits, trained)
        ]
        self.withhold = {file.names[at]: item.withhold for at, item in self._items if item.withhold is not None}
        if self._weight is not None and pa.types.is_nested(file.types[self._weight]):
            raise InputError(f"{key}.weight: {file.origin}: column {spec.weight!r} holds lists. A weight is one number")
        self._relation = None if spec.relation is None else file.find_ids(spec.relation, f"{key}.relation")
        types = str(spec.source_type), str(spec.target_type)
        relations = [(name, "")] if self._relation is None else [(each, name) for each in self._relations()]
        self.names = [EdgeName(types[0], relation, types[1], table) for relation, table in relations]
        self.name = EdgeName(types[0], name, types[1])

    def edge_sets(self, nodes: Sequence[NodeIds], *, as_column: bool) -> list[EdgeSet]:
        """Match and encode the edges, and return their sets. `nodes` are the sources' and the targets' ids."""
        file, relation = self.file, self._relation
        grouping = None if relation is None else Grouping(relation, [name.relation for name in self.names])
        lookup = self._lookup = IdLookup(file, list(zip(self.ends, nodes, strict=True)), "edge", self.key, grouping)
        features = feature_columns(file, self._items, self.spec, self._trained) if self._items else []
        kind = None if self._time is None else time_kind(file, self._time)
        columns = EdgeColumns(kind, self._weight is not None, [column.group for column in features])
        arrays = {"source": lookup.nodes(0), "target": lookup.nodes(1)}
        arrays |= {"row": lookup.row_numbers()} if grouping else {}
        size, chunk_rows = chunks.edges_per_task(0, columns), chunks.edges_per_chunk(columns.width)
        if used := [each for each in (self._time, self._weight, *dict(self._items)) if each is not None]:
            encoder, rows = _Encoder(self._time, kind, self._weight, features), lookup.rows.cut(size)
            rows = for_text_models(rows, model_needs(columns.features))
            pieces = rows.run("encoding the edges", used, encoder.encode, row_bytes=64 + 32 * columns.width)
            for name in (name for name in ("time", "weight", "x") if name in pieces[0]):
                dtype = np.float32 if name == "weight" else np.float64
                arrays[name] = StoredArray.joined([piece[name].astype(dtype) for piece in pieces])
        if as_column:
            arrays["relation"] = lookup.groups()
            selections = (selection(arrays, first, last - first) for first, last in pairwise(lookup.cuts(chunk_rows)))
            blocks = [Block(partial(_by_relation, each), len(each), Needs(3 * each.nbytes)) for each in selections]
            return [EdgeSet(self.name, blocks, columns=replace(columns, relations=[n.relation for n in self.names]))]
        return [
            EdgeSet(name, _blocks(arrays, *lookup.spans(at), chunk_rows), columns=columns)
            for at, name in enumerate(self.names)
        ]

    def rows_of(self, names: Sequence[EdgeName]) -> tuple[Rows, Callable[[StoredArray], StoredArray]]:
        """Return the rows of some edge types, and a function that orders values for those rows type after type."""
        index = {name: at for at, name in enumerate(self.names)}
        rows, starts, stops = self._lookup.of_groups([index[name] for name in names])
        return rows, lambda values: values.select(starts, stops)

    def check_label_is_hidden(self, labels: Sequence[int]) -> None:
        """Refuse a label column that is also the relation, a feature or the weight, since that would leak it.

        It may be a feature or the weight if the edges have times, because only later seeds then see an edge's label.
        """
        if self._relation in labels:
            raise InputError(f"{self.key}.relation: the label cannot also be the relation. Remove one of the two")
        uses = {"features": dict(self._items), "weight": [self._weight]}
        for key in (key for key, used in uses.items() if set(labels) & set(used) and self._time is None):
            raise InputError(f"{self.key}.{key}: the label may be used there only if the edges have a time. Remove it")

    def _relations(self) -> list[str]:
        """Return the sorted values of the relation column. Refuse empty cells, too many values, and two spellings."""
        file, column = self.file, f"c{self._relation}::VARCHAR"
        assert self._relation is not None
        query = f"SELECT {column}, min(row) FROM part GROUP BY 1 ORDER BY 1 NULLS FIRST LIMIT {MOST_RELATIONS + 1}"
        firsts = dict[str | None, int]()
        for name, row in file.rows.query([self._relation], query):
            firsts.setdefault(name, row)
        found: list[tuple[Any, int]] = sorted(firsts.items(), key=lambda each: each[0] or "")[: MOST_RELATIONS + 1]
        empty = missing_markers([name for name, _ in found if name], self.spec)[0]
        for name, row in ((name, row) for name, row in found if name is None or name in empty):
            remedy = f", or set na_values: [] if {name!r} is one" if name else ""
            raise InputError(f"{file.place(row)}: {self.spec.relation} is empty. Give every edge a relation{remedy}")
        if not 0 < len(found) <= MOST_RELATIONS:
            problem = f"over {MOST_RELATIONS:,} different values" if found else "no values"
            raise InputError(f"{self.key}.relation: {file.origin} has {problem} in that column. Name another")
        spellings = dict[str, str]()
        for name, row in () if self.spec.match_case else found:
            if (other := spellings.setdefault(folded(name), name)) != name:
                raise InputError(
                    f"{file.place(row)}: the relation {excerpt(name)!r} is written {excerpt(other)!r} elsewhere. "
                    "Write it in one way, or give this table match_case: true if they differ"
                )
        return [name for name, _ in found]


@dataclass(frozen=True)
class _Encoder:
    """Reads what edges have besides their ends. `time` and `weight` are the indices of columns."""

    time: int | None
    kind: TimeKind | None
    weight: int | None
    features: Sequence[FeatureColumn]

    def encode(self, file: Header, batch: pa.Table) -> Columns:
        rows, result, parts = batch["row"].to_numpy(), Columns(), []

        def require(is_good: np.ndarray, column: int, what: str, remedy: str = "") -> None:
            if not is_good.all():
                place, name = file.place(int(rows[np.argmin(is_good)])), excerpt(file.names[column])
                raise InputError(f"{place}: {name} is empty, or is not {what}. Give every edge one{remedy}")

        if self.time is not None and self.kind is not None:
            result["time"] = read_times(file, batch, self.time, self.kind)
        if self.weight is not None:
            weight = result["weight"] = Numbers(file, self.weight).read(joined(batch[f"c{self.weight}"]), rows, 1)[:, 0]
            require(np.isfinite(weight) & (weight >= 0), self.weight, "a number from 0 up")
        for column in self.features:
            part = column.encode(file, batch)
            parts.append(part := as_dense(part))
            may_lack = column.group.rule is not None and column.group.rule.missing is not None
            is_good = np.isfinite(part) | (np.isnan(part) & may_lack)
            require(
                is_good.min(axis=1), column.index, "a finite number", ", or set missing" * (not np.isinf(part).any())
            )
        return result | ({"x": narrowed(np.hstack(parts))} if parts else {})


def _blocks(
    arrays: Mapping[str, StoredArray], starts: np.ndarray, counts: np.ndarray, size: int
) -> list[Block[EdgeChunk]]:
    """Return blocks of up to `size` edges, for some spans of the saved `arrays`."""
    runs = [
        (first + start, stop - start)
        for first, count in zip(starts.tolist(), counts.tolist(), strict=True)
        if count
        for start, stop in spans(count, -(-count // -(-count // size)))
    ]
    selections = (selection(arrays, *np.array(own).T) for own in batches(runs, [rows for _, rows in runs], size))
    return [Block(partial(_chunks, each), len(each), Needs(2 * each.nbytes)) for each in selections]


def _by_relation(edges: Selection) -> Iterator[EdgeChunk]:
    chunk = EdgeChunk(**(columns := edges.read()))
    yield chunk.select(np.argsort(columns["relation"], kind="stable"))


def _chunks(edges: Selection) -> Iterator[EdgeChunk]:
    yield EdgeChunk(**edges.read())
