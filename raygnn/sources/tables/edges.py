"""Read a table of edges, replacing its ids with the nodes' row numbers."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from raygnn.graph.dataflow.tasks import Block, Needs
from raygnn.graph.format import chunks
from raygnn.graph.format.chunks import MOST_RELATIONS, EdgeChunk, EdgeSet
from raygnn.graph.format.schema import EdgeColumns, EdgeName, FeatureGroup
from raygnn.sources.tables.columns.categories import folded, missing_markers
from raygnn.sources.tables.columns.features import feature_columns
from raygnn.sources.tables.columns.splits import is_left_out
from raygnn.sources.tables.columns.times import read_times, time_kind
from raygnn.sources.tables.columns.values import Numbers
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.ids import IdLookup, NodeIds
from raygnn.spec.errors import InputError, excerpt
from raygnn.spec.tables import EdgeTable


class EdgeReader:
    """Reads one edge table, as one edge type or as one type for each value of its `relation` column."""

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

    def edge_sets(self, nodes: Sequence[NodeIds], also: Sequence[int], table: str) -> list[EdgeSet]:
        """Return an `EdgeSet` for each edge type. `nodes` are the ids of the source type and the target type.

        `also` are further columns that `load` will be asked for. `table` is an unused name for a DuckDB table.
        """
        file, self._lookup = self.file, IdLookup(self.file, list(zip(self.ends, nodes, strict=True)), "edge", self.key)
        self._features = feature_columns(file, self._items, self.spec, self._trained) if self._items else []
        kind = None if self._time is None else time_kind(file, self._time)
        self._columns = EdgeColumns(kind, self._weight is not None, [column.group for column in self._features])
        self._used = [each for each in (self._time, self._weight, *dict(self._items)) if each is not None]
        self._table = table
        if self._relation is not None:  # Sort once, so that reading a relation does not scan the others' rows.
            value, query = f"c{self._relation}::VARCHAR", self._lookup.query([*self._used, *also, self._relation])
            values = f"SELECT DISTINCT {value} AS name FROM {file.rows([self._relation])}"
            numbered = f"SELECT name, row_number() OVER (ORDER BY name) - 1 AS relation FROM ({values})"
            file.execute(
                f"CREATE TABLE {table} AS FROM ({query}) JOIN ({numbered}) ON name = {value} ORDER BY relation, row"
            )
        ((rows,),) = file.execute(f"SELECT count(*) FROM {file.rows(self.ends)}")
        return [
            EdgeSet(name, [Block(partial(self._chunks, name), rows, Needs(driver=True))], columns=self._columns)
            for name in self.names
        ]

    def load(self, names: Sequence[EdgeName], columns: Sequence[int]) -> pa.Table:
        """Return `row` and `columns` for the edges of the types `names`, one type after another."""
        if self._relation is None:
            joined = f"{self._lookup.query(columns)} ORDER BY e.row"
            return self.file.load(joined if self._lookup.drops else f"FROM {self.file.rows(columns)}")
        return pa.concat_tables(self.file.load(self._query(name)) for name in names)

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
        query = f"SELECT {column}, min(row) FROM {file.rows([self._relation])} GROUP BY 1 ORDER BY 1 NULLS FIRST"
        found = file.execute(f"{query} LIMIT {MOST_RELATIONS + 1}")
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

    def _query(self, name: EdgeName) -> str:
        if self._relation is None:
            return f"{self._lookup.query(self._used)} ORDER BY e.row"
        return f"FROM {self._table} WHERE relation = {self.names.index(name)} ORDER BY row"

    def _chunks(self, name: EdgeName) -> Iterator[EdgeChunk]:
        file, kind = self.file, self._columns.time
        weights = None if self._weight is None else Numbers(file, self._weight)
        for batch in file.stream(self._query(name), chunks.edges_per_chunk(self._columns.width)):
            (source, target), rows = self._lookup.nodes(batch), batch["row"].to_numpy()
            time = weight = x = None
            if self._time is not None and kind is not None:
                time = read_times(file, self._time, kind, batch).values
            if self._weight is not None and weights is not None:
                weight = weights.read(batch[f"c{self._weight}"], rows, 1)[:, 0]
                self._require(np.isfinite(weight) & (weight >= 0), rows, self._weight, "a number from 0 up")
            if self._features:
                parts = [column.encode(batch[f"c{column.index}"], rows) for column in self._features]
                parts = [part.toarray() if isinstance(part, csr_array) else part for part in parts]
                for column, part in zip(self._features, parts, strict=True):
                    may_lack = column.group.rule is not None and column.group.rule.missing is not None
                    is_good = np.isfinite(part) | (np.isnan(part) & may_lack)
                    remedy = "" if np.isinf(part).any() else ", or set missing"
                    self._require(is_good.min(axis=1), rows, column.index, "a finite number", remedy)
                x = np.hstack(parts)
            yield EdgeChunk(source, target, time, weight, x, row=None if self._relation is None else rows)

    def _require(self, is_good: np.ndarray, rows: np.ndarray, column: int, what: str, remedy: str = "") -> None:
        if not is_good.all():
            place, name = self.file.place(int(rows[np.argmin(is_good)])), excerpt(self.file.names[column])
            raise InputError(f"{place}: {name} is empty, or is not {what}. Give every edge one{remedy}")
