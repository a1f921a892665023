"""Features from the node table's own columns, and from tables keyed by id. They stream in the nodes' order."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import duckdb
import numpy as np
import scipy.sparse

from raygnn.graph.format.chunks import FeatureChunk
from raygnn.graph.format.schema import FeatureGroup
from raygnn.sources.tables.columns.features import feature_columns
from raygnn.sources.tables.files.table import Table
from raygnn.spec.errors import InputError, counted, excerpt
from raygnn.spec.tables import Feature, NumberRules


class FeaturePart(Protocol):
    groups: list[FeatureGroup]

    def chunks(self, rows: int) -> Iterator[FeatureChunk]:
        """Yield exactly `rows` nodes at a time, and then the rest."""

    def place(self, node: int) -> str: ...


class TableFeatures:
    def __init__(
        self,
        file: Table,
        items: Sequence[tuple[int, Feature]],
        defaults: NumberRules,
        trained: Sequence[FeatureGroup],
        nodes: str,
        keys: str | None = None,
    ) -> None:
        """`nodes` and `keys` name tables of each `row` and its id, `key`. Without `keys`, `file` is the node table."""
        self._file, self._columns = file, feature_columns(file, items, defaults, trained)
        indices = [index for index, _ in items]
        self.groups = [column.group for column in self._columns]
        self._query = f"SELECT row AS node, * FROM {file.rows(indices)}"
        if keys is not None:
            self._query = (
                f"SELECT nodes.row AS node, f.* FROM {file.rows(indices)} AS f JOIN {keys} AS k USING (row) "
                f"JOIN {nodes} AS nodes USING (key) ORDER BY node"
            )

    def chunks(self, rows: int) -> Iterator[FeatureChunk]:
        for batch in self._file.stream(self._query, rows):
            in_file = batch["row"].to_numpy()
            yield side_by_side([column.encode(batch[f"c{column.index}"], in_file) for column in self._columns])

    def place(self, node: int) -> str:
        ((row,),) = self._file.execute(f"SELECT row FROM ({self._query}) WHERE node = {node}")
        return self._file.place(row)


def side_by_side(chunks: list[FeatureChunk]) -> FeatureChunk:
    if any(scipy.sparse.issparse(chunk) for chunk in chunks):
        return scipy.sparse.hstack([scipy.sparse.csr_array(chunk) for chunk in chunks], format="csr")
    return np.hstack(chunks)


def check_one_entry_per_node(
    db: duckdb.DuckDBPyConnection, nodes: str, keys: str, origin: str, notes: list[str]
) -> None:
    """Check that the column `key` of the table `keys` has each node's id exactly once."""

    def count_and_example(query: str) -> tuple[int, str]:
        ((count, example),) = db.execute(f"SELECT count(*), arg_min(key, row) FROM ({query})").fetchall()
        return count, excerpt(example)

    count, example = count_and_example(f"SELECT key, min(row) AS row FROM {keys} GROUP BY key HAVING count(*) > 1")
    if count:
        raise InputError(f"{origin} repeats {counted(count, 'id')}, such as {example!r}. Keep one entry for each")
    count, example = count_and_example(f"SELECT * FROM {nodes} ANTI JOIN {keys} USING (key)")
    if count:
        raise InputError(
            f"{origin} has no features for {counted(count, 'node')}, such as {example!r}. Add an entry for each"
        )
    count, example = count_and_example(f"SELECT key, row FROM {keys} ANTI JOIN {nodes} USING (key)")
    if count:
        notes.append(f"Not used from {origin}: {counted(count, 'id')} that no node has, such as {example!r}.")
