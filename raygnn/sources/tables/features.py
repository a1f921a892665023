"""Stream node features in node order, from the node table's own columns or from a table keyed by id."""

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
    """Adjacent columns of a node type's feature matrix that come from one table or file."""

    groups: list[FeatureGroup]

    def chunks(self, rows: int) -> Iterator[FeatureChunk]:
        """Yield the features of exactly `rows` nodes at a time. The last chunk may be shorter."""

    def place(self, node: int) -> str: ...


class TableFeatures:
    """A `FeaturePart` from the columns of a table."""

    def __init__(
        self,
        file: Table,
        items: Sequence[tuple[int, Feature]],
        defaults: NumberRules,
        trained: Sequence[FeatureGroup],
        nodes: str,
        keys: str | None = None,
    ) -> None:
        """Choose an encoding for each column in `items`, and prepare the query.

        `nodes` and `keys` name the DuckDB tables that hold the ids of the nodes and of `file` (see `ids.make_keys`).
        Without `keys`, `file` is the node table itself and needs no join.
        """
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
            yield concat_columns([column.encode(batch[f"c{column.index}"], in_file) for column in self._columns])

    def place(self, node: int) -> str:
        ((row,),) = self._file.execute(f"SELECT row FROM ({self._query}) WHERE node = {node}")
        return self._file.place(row)


def concat_columns(chunks: list[FeatureChunk]) -> FeatureChunk:
    """Concatenate chunks along the feature dimension. The result is sparse if any chunk is."""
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
