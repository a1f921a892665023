"""Encode node features once, and save them by ranges of nodes.

They come from the node table's own columns, or from tables that are keyed by id and may be in any order.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import scipy.sparse
from scipy.sparse import csr_array

from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.tasks import Block, Needs, spans
from raygnn.graph.format import chunks
from raygnn.graph.format.chunks import FeatureChunk
from raygnn.graph.format.schema import FeatureGroup
from raygnn.sources.tables.columns.features import FeatureColumn, feature_columns
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.ids.node_ids import NodeIds
from raygnn.sources.tables.ids.repeats import Keys
from raygnn.sources.tables.parts.buckets import Bucket, Buckets, sent
from raygnn.sources.tables.parts.cells import joined
from raygnn.sources.tables.parts.header import Header
from raygnn.sources.tables.parts.index import TextIndex
from raygnn.sources.tables.parts.rows import Rows
from raygnn.sources.text.models import needs_of
from raygnn.spec.errors import InputError, counted, excerpt
from raygnn.spec.tables import Feature, NumberRules

_LEAST_ROWS_PER_CHUNK = 256
_WORDS = 32  # in a text, for the size of a block
_TEXTS_PER_TASK = 512  # A CPU core embeds about so many paragraphs in half a minute.
_SPARSE_WIDTH = 256  # Wider one-hot features count as this wide, for the size of a block.


@dataclass(frozen=True)
class Keyed:
    """How the rows of a table of features are matched to the nodes."""

    column: int
    keys: Keys
    nodes: TextIndex

    def find(self, file: Header, batch: pa.Table) -> np.ndarray:
        """Return each row's node, or -1."""
        return self.nodes.find(self.keys(file, batch))


@dataclass(frozen=True)
class FeaturePart:
    """Adjacent columns of a node type's feature matrix that come from one table."""

    file: Table
    columns: Sequence[int]
    groups: list[FeatureGroup]
    encode: Callable[[Header, pa.Table], FeatureChunk]
    """Returns the features of a batch of rows, as float64 or sparse."""
    values: int
    """About how many values a row has, without the zeros of one-hot features."""
    keyed: Keyed | None
    """None for the node table itself."""
    place: Callable[[int], str]
    """Names a node's row in the user's files."""

    def save(self, block_rows: int) -> Buckets:
        """Encode all rows, and send each to the bucket of its node's block."""
        keyed, models = self.keyed, model_needs(self.groups)
        rows = self.file.rows.cut(4 * max(_LEAST_ROWS_PER_CHUNK, chunks.rows_per_task(self.values)))
        rows = for_text_models(rows, models)
        columns = [*self.columns, *([keyed.column] if keyed else [])]
        chunk_rows = max(_LEAST_ROWS_PER_CHUNK, chunks.rows_per_chunk(self.values) // 2)
        needs = {"memory": keyed.nodes.nbytes if keyed else 0, "row_bytes": 20 * self.values + 32}
        arguments = self.encode, keyed, block_rows, chunk_rows
        name = "embedding the text" if models.memory else "encoding the features"
        return Buckets(rows.run(name, columns, _encoded_by_block, *arguments, **needs))


def model_needs(groups: Sequence[FeatureGroup]) -> Needs:
    """Return what a task needs to run the groups' text models, which is nothing if they have none."""
    return sum(map(needs_of, {group.encoder for group in groups if group.encoder and group.encoder.model}), Needs())


def for_text_models(rows: Rows, models: Needs) -> Rows:
    """Return the rows in parts that are small enough to show progress, if text models run on them."""
    return replace(rows.cut(_TEXTS_PER_TASK), beside=models) if models.memory else rows


def table_features(
    file: Table,
    items: Sequence[tuple[int, Feature]],
    defaults: NumberRules,
    trained: Sequence[FeatureGroup],
    keyed: Keyed | None = None,
) -> FeaturePart:
    """Choose an encoding for each column in `items`."""
    columns = feature_columns(file, items, defaults, trained)
    groups = [column.group for column in columns]

    def place(node: int) -> str:
        if keyed is None:
            return file.place(node)
        found = file.rows.map([keyed.column], _rows_of, keyed, node, memory=keyed.nodes.nbytes)
        return file.place(next(row for rows in found for row in rows))

    values = sum(
        min(group.width, _WORDS if group.encoder else 4) if group.is_sparse else group.width for group in groups
    )
    return FeaturePart(file, [index for index, _ in items], groups, partial(_encode, columns), values, keyed, place)


def feature_blocks(parts: Sequence[FeaturePart], nodes: int) -> list[Block[FeatureChunk]]:
    """Encode a node type's features, and return blocks that read them in the nodes' order."""
    groups = [group for part in parts for group in part.groups]
    chunk_rows = max(_LEAST_ROWS_PER_CHUNK, chunks.rows_per_chunk(sum(group.width for group in groups)))
    width = sum(min(group.width, max(part.values, _SPARSE_WIDTH)) for part in parts for group in part.groups)
    block_rows = chunk_rows * max(1, chunks.rows_per_task(width) // chunk_rows)
    saved, blocks = [part.save(block_rows) for part in parts], []
    for at, (start, stop) in enumerate(spans(nodes, block_rows) if parts else ()):
        own = [each[at] for each in saved]
        memory = 3 * sum(each.nbytes for each in own) + 16 * min(chunk_rows, stop - start) * width
        read = partial(_chunks, own, chunk_rows) if nodes else partial(_no_rows, sum(each.width for each in groups))
        blocks.append(Block(read, stop - start, Needs(memory)))
    return blocks


def _no_rows(width: int) -> Iterator[FeatureChunk]:
    yield np.empty((0, width))


def check_one_entry_per_node(nodes: NodeIds, entries: NodeIds, notes: list[str]) -> None:
    """Check that every node is among `entries`, which are all different."""
    count, example = nodes.absent_from(entries)
    if count:
        raise InputError(
            f"{entries.origin} has no features for {counted(count, 'node')}, such as {excerpt(example)!r}. Add an "
            "entry for each"
        )
    if len(entries) > len(nodes):
        count, example = entries.absent_from(nodes)
        notes.append(
            f"Not used from {entries.origin}: {counted(count, 'id')} that no node has, such as {excerpt(example)!r}."
        )


def narrowed(values: np.ndarray) -> np.ndarray:
    """Return float64 values as float32 if that changes none of them, to be saved in half the room."""
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    return narrow if (is_same := narrow == values).all() or (is_same | np.isnan(narrow)).all() else values


def _encode(columns: Sequence[FeatureColumn], file: Header, batch: pa.Table) -> FeatureChunk:
    return side_by_side([column.encode(file, batch) for column in columns])


def side_by_side(parts: list[FeatureChunk]) -> FeatureChunk:
    """Concatenate chunks along the feature dimension. The result is sparse if any chunk is."""
    if any(scipy.sparse.issparse(part) for part in parts):
        return scipy.sparse.hstack([csr_array(part) for part in parts], format="csr")
    if len(parts) == 1:
        return parts[0]
    if all(part.shape[1] == 1 for part in parts):  # Whole columns are much quicker to copy, and then to transpose.
        return np.stack([part[:, 0] for part in parts]).T
    return np.hstack(parts)


def _rows_of(file: Header, batch: pa.Table, keyed: Keyed, node: int) -> list[int]:
    return list(batch["row"].filter(keyed.find(file, batch) == node).to_pylist())


def _encoded_by_block(
    file: Header,
    batch: pa.Table,
    encode: Callable[[Header, pa.Table], FeatureChunk],
    keyed: Keyed | None,
    block_rows: int,
    chunk_rows: int,
) -> Outputs:
    nodes = batch["row"].to_numpy()
    if keyed is not None:
        order = np.argsort(nodes := keyed.find(file, batch))[np.count_nonzero(nodes < 0) :]
        batch, nodes = batch.take(order), nodes[order]

    def by_block() -> Iterator[tuple[int, pa.Table]]:
        for start in range(0, len(batch), chunk_rows):
            own = nodes[start : start + chunk_rows]
            table, block = _as_table(own, encode(file, batch.slice(start, chunk_rows))), own // block_rows
            for first, last in pairwise([0, *(np.flatnonzero(np.diff(block)) + 1).tolist(), len(own)]):
                yield int(block[first]), table.slice(first, last - first)

    return sent(by_block())


def _as_table(nodes: np.ndarray, x: FeatureChunk) -> pa.Table:
    if isinstance(x, np.ndarray):
        return pa.table({"node": nodes, "x": pa.FixedSizeListArray.from_arrays(narrowed(x).ravel(), x.shape[1])})
    lists = {name: pa.LargeListArray.from_arrays(x.indptr, getattr(x, name)) for name in ("indices", "data")}
    return pa.table({"node": nodes, **lists}, metadata={"width": str(x.shape[1])})


def _as_matrix(table: pa.Table) -> FeatureChunk:
    if "x" in table.column_names:
        return np.asarray(joined(table["x"]).flatten()).reshape(len(table), -1)
    indices, data = joined(table["indices"]), joined(table["data"])
    indptr, shape = np.asarray(indices.offsets), (len(table), int(table.schema.metadata[b"width"]))
    return csr_array((np.asarray(data.flatten()), np.asarray(indices.flatten()), indptr - indptr[0]), shape)


def _in_order(bucket: Bucket) -> FeatureChunk:
    tables = list(bucket.tables())
    parts, nodes = list(map(_as_matrix, tables)), np.concatenate([table["node"].to_numpy() for table in tables])
    x = np.concatenate(parts) if isinstance(parts[0], np.ndarray) else scipy.sparse.vstack(parts, format="csr")
    return x if (np.diff(nodes) > 0).all() else x[np.argsort(nodes)]


def _chunks(buckets: Sequence[Bucket], rows: int) -> Iterator[FeatureChunk]:
    matrices = list(map(_in_order, buckets))
    for start in range(0, buckets[0].rows, rows):
        parts = [x[start : start + rows] for x in matrices]
        chunk = side_by_side([x.astype(np.float64) if isinstance(x, np.ndarray) else x for x in parts])
        yield np.ascontiguousarray(chunk) if isinstance(chunk, np.ndarray) else chunk
