"""Group the nodes' features and the edges by partition, and describe the store's files that hold them."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import scipy.sparse
from scipy.sparse import csr_array

from raygnn.graph.build.edges import SortedEdges
from raygnn.graph.build.features import encode
from raygnn.graph.build.files import StoreFile, npy_file
from raygnn.graph.build.numbering import Numbering
from raygnn.graph.compiled import kernel, offsets, ranges, read_only
from raygnn.graph.dataflow.adjacency import EdgeRange
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs, Piece
from raygnn.graph.dataflow.shuffle import Runs, sort_by
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Block, Needs, chunks_of, task
from raygnn.graph.format import manifest
from raygnn.graph.format.chunks import FeatureChunk, NodeSet
from raygnn.graph.format.manifest import EdgeType, NodeType
from raygnn.graph.format.schema import Features
from raygnn.graph.prefetch import look_up

_ID_BYTES = 32  # A guess, for the size of an upload's parts.


@dataclass(frozen=True)
class _Partitioned:
    """Rows of a CSR matrix, which each task has grouped by partition."""

    rows: Runs
    entries: Runs

    @classmethod
    def of(cls, pieces: Sequence[Piece], of_rows: Iterable[str], of_entries: Iterable[str]) -> "_Partitioned":
        return cls(Runs(pieces, "row_bounds", ["ends", *of_rows]), Runs(pieces, "entry_bounds", of_entries))

    def indptr(self, partition: int) -> StoredArray:
        """Join each task's `ends`, which count all its entries, into one partition's `indptr`."""
        rows, entries = self.rows.select(partition, partition + 1), self.entries.select(partition, partition + 1)
        shifts = offsets(entries.counts)[:-1] - self.entries.select(0, partition).counts
        parts = [
            rows.columns["ends"].view(start, start + count).map(partial(np.add, shift), np.int64)
            for start, count, shift in zip(rows.starts, rows.counts, shifts, strict=True)
        ]
        return StoredArray.joined([StoredArray.of(np.zeros(1, np.int64)), *parts])


def partition_edges(
    steps: Steps, edges: Sequence[SortedEdges], numbered: Sequence[Numbering]
) -> tuple[list[EdgeType], dict[str, StoreFile]]:
    """Return the manifest's edge types, and their files. An edge goes to the partition of its target."""
    partitions, tasks = len(numbered[0].input_ids), []
    for each in edges:
        sources, part = numbered[each.form.source_type], numbered[each.form.target_type].part
        is_loop = each.form.source_type == each.form.target_type
        for span in each.adjacency.ranges:
            memory = 2 * span.nbytes + 16 * span.edges + 40 * len(span.degree) + sources.global_id.nbytes
            own = part.view(span.start, span.stop)
            tasks.append(task(memory, _edges_by_partition, span, own, sources.global_id, sources.offsets, is_loop))
    left, types, files = iter(steps.run("grouping the edges by partition", tasks)), [], dict[str, StoreFile]()
    for index, each in enumerate(edges):
        pieces, names = list(islice(left, len(each.adjacency.ranges))), each.adjacency.ranges[0].columns
        grouped = _Partitioned.of(pieces, ["degree"], names)
        types.append(each.form.counted(grouped.entries.sizes.tolist(), sum(piece["cut"] for piece in pieces)))
        for at in range(partitions):
            arrays = {name: grouped.entries.select(at, at + 1).column(name) for name in names}
            arrays |= {"indptr": grouped.indptr(at), "degree": grouped.rows.select(at, at + 1).column("degree")}
            arrays["edge_id"] = arrays["edge_id"].astype(np.int64)
            files |= {manifest.edge_file(at, index, name): npy_file(array) for name, array in arrays.items()}
    return types, files


def partition_nodes(
    steps: Steps, node_sets: Sequence[NodeSet], features: Sequence[Features], numbered: Sequence[Numbering]
) -> tuple[list[NodeType], dict[str, StoreFile]]:
    """Return the manifest's node types, and the files of their ids and features."""
    partitions, tasks = len(numbered[0].input_ids), []
    for nodes, x, numbering in zip(node_sets, features, numbered, strict=True):
        row_bytes = 1 + 16 * x.entries // (nodes.count or 1) if x.layout == "sparse" else x.value_bytes * x.width
        for start, block in nodes.placed():
            memory, part = nodes.chunk_bytes(block), numbering.part.view(start, start + block.rows)
            tasks.append(block.task(memory + 2 * block.rows * row_bytes, _features_by_partition, part, partitions, x))
    left, types, files = iter(steps.run("grouping the features by partition", tasks)), [], {}
    for index, (nodes, x, numbering) in enumerate(zip(node_sets, features, numbered, strict=True)):
        types.append(NodeType(nodes.name, numbering.offsets, x, nodes.ids is not None))
        files[manifest.global_id_file(index)] = npy_file(numbering.global_id)
        if nodes.ids is not None:
            files[manifest.user_id_file(index)] = _id_file(nodes.ids)
        matrices = _feature_arrays(list(islice(left, len(nodes.blocks))), x, partitions)
        for at, (input_id, arrays) in enumerate(zip(numbering.input_ids, matrices, strict=True)):
            for name, array in (arrays | {"input_id": input_id}).items():
                files[manifest.node_file(at, index, name)] = npy_file(array)
    return types, files


def _feature_arrays(pieces: Sequence[Piece], features: Features, partitions: int) -> list[dict[str, StoredArray]]:
    if not features.width:
        return [{}] * partitions
    if features.layout == "dense":
        runs = Runs(pieces)
        return [{"x": runs.select(at, at + 1).column("x")} for at in range(partitions)]
    grouped = _Partitioned.of(pieces, [], names := ("x_column", "x_value"))
    return [
        {"x_indptr": grouped.indptr(at)} | {name: grouped.entries.select(at, at + 1).column(name) for name in names}
        for at in range(partitions)
    ]


def _row_order(part: np.ndarray, partitions: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows in the order of their partitions, and where each partition starts."""
    order = {"row": np.arange(len(part))}
    bounds = sort_by(part, partitions, order)
    return order["row"], bounds


def _edges_by_partition(
    span: EdgeRange, part: StoredArray, global_id: StoredArray, source_offsets: list[int], is_loop: bool
) -> Outputs:
    degree, (order, bounds) = span.degree.read(), _row_order(part.read(), len(source_offsets) - 1)
    places, indptr = ranges(offsets(degree)[order], degree[order]), offsets(degree[order])
    columns = {name: values.read().take(places, axis=0) for name, values in span.columns.items()}
    loops = np.zeros(len(order), np.int64)
    if is_loop:
        _count_loops(span.start + order, indptr, read_only(columns["source"]), loops)
    source = columns["source"] = look_up(global_id.whole(), columns["source"])
    cut = sum(
        int(np.count_nonzero((own < first) | (own >= last)))
        for own, first, last in zip(
            np.split(source, indptr[bounds[1:-1]]), source_offsets, source_offsets[1:], strict=False
        )
    )
    rows = {"ends": indptr[1:], "degree": degree[order] - loops, "row_bounds": bounds}
    return {**columns, **rows, "entry_bounds": indptr[bounds], "cut": cut}


def _features_by_partition(
    feature_chunks: Iterable[FeatureChunk], part: StoredArray, partitions: int, features: Features
) -> Outputs:
    order, bounds = _row_order(part.read(), partitions)
    if features.layout == "dense":
        x = np.concatenate([encode(chunk, features.dtype) for chunk in feature_chunks])
        assert len(x) == len(part)
        return {"x": x.take(order, axis=0), "bounds": bounds}
    sparse = scipy.sparse.vstack([csr_array(chunk) for chunk in feature_chunks], format="csr")
    sparse.sum_duplicates()
    assert sparse.shape[0] == len(part)
    sparse = sparse[order]
    indptr = sparse.indptr.astype(np.int64)
    entries = {"x_column": sparse.indices.astype(np.int32), "x_value": sparse.data.astype(np.float32)}
    return {**entries, "ends": indptr[1:], "row_bounds": bounds, "entry_bounds": indptr[bounds]}


def _id_file(blocks: Sequence[Block[pa.Array]]) -> StoreFile:
    needs = sum((block.needs for block in blocks), Needs())
    needs = Needs(max(block.needs.memory for block in blocks), needs.files, needs.driver)
    return StoreFile(partial(_arrow_blocks, blocks), _ID_BYTES * sum(block.rows for block in blocks), needs)


class _Sink(io.RawIOBase):
    """A file that keeps what is written to it in `blocks`, for the caller to take away."""

    def __init__(self) -> None:
        self.blocks: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: object) -> int:
        self.blocks.append(bytes(data))  # type: ignore[call-overload]
        return len(self.blocks[-1])

    def take(self) -> bytes:
        data, self.blocks = b"".join(self.blocks), []
        return data


def _arrow_blocks(blocks: Sequence[Block[pa.Array]]) -> Iterator[bytes]:
    sink, writer = _Sink(), None
    for ids in chunks_of(blocks):
        batch = pa.record_batch({"id": ids})
        writer = writer or pa.ipc.new_file(pa.PythonFile(sink, "w"), batch.schema)
        writer.write_batch(batch)
        yield sink.take()
    assert writer is not None
    writer.close()
    yield sink.take()


@kernel
def _count_loops(target: np.ndarray, indptr: np.ndarray, source: np.ndarray, loops: np.ndarray) -> None:
    for row in range(len(loops)):
        count = 0
        for edge in range(indptr[row], indptr[row + 1]):
            count += source[edge] == target[row]
        loops[row] = count
