"""Read a store back as the blocks of a `GraphInput`, so that new labels get the checks that any labels get."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import scipy.sparse
from scipy.sparse import csr_array

from raygnn.graph.build.numbering import Numbering
from raygnn.graph.dataflow.arrays import FileRows, StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.shared import SharedFolder, Span
from raygnn.graph.dataflow.shuffle import Columns, joined
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Block, Needs, spans, task
from raygnn.graph.format import chunks
from raygnn.graph.format.chunks import EdgeChunk, EdgeSet, FeatureChunk, Labels, NodeSet, Times
from raygnn.graph.format.manifest import SPLITS, edge_file, global_id_file, node_file, target_file, user_id_file
from raygnn.graph.format.schema import Features
from raygnn.graph.format.store_files import OpenStore
from raygnn.storage.locations import open_folder
from raygnn.storage.npy import read_header

_HEADER_BYTES = 256  # A store's arrays have plain dtypes, so their headers are no longer.


class StoredGraph:
    """An open store, by input id."""

    def __init__(self, steps: Steps, store: OpenStore) -> None:
        self._steps, self._manifest, self._folder = steps, store.manifest, open_folder(store.location)
        self._shared, self._parts = steps.share(self._folder, writes=False), range(store.manifest.partitions)
        self.numbered = [self._numbering(index) for index in range(len(store.manifest.node_types))]

    def nodes(self, index: int) -> NodeSet:
        kind, numbering = self._manifest.node_types[index], self.numbered[index]
        x, blocks = kind.features, []
        if x.width:
            names = ["x"] if x.layout == "dense" else ["x_indptr", "x_column", "x_value"]
            arrays = [[self._array(node_file(at, index, name)) for name in names] for at in self._parts]
            blocks = [
                Block(partial(_features, x, arrays, kind.offsets, numbering.global_id.view(start, stop)), stop - start)
                for start, stop in spans(kind.count, chunks.rows_per_chunk(x.width))
            ]
        place = str(self._folder)
        return NodeSet(kind.name, kind.count, x.groups, blocks, lambda *_: place, self._ids(index))

    def edges(self, index: int) -> EdgeSet:
        """Return one type's edges in the store's order. An undirected one has both directions already."""
        kind, blocks = self._manifest.edge_types[index], []
        sources = StoredArray.joined(self.numbered[kind.source_type].input_ids)
        for at in self._parts:
            names = "indptr", "source", "time", "weight", "edge_attr", "relation"
            files = {name: edge_file(at, index, name) for name in names}
            arrays = {name: self._array(file) for name, file in files.items() if file in self._manifest.files}
            indptr, targets = arrays.pop("indptr"), self.numbered[kind.target_type].input_ids[at]
            needs = Needs(sources.nbytes + indptr.nbytes + targets.nbytes)
            for start, stop in spans(kind.counts[at], chunks.edges_per_chunk(kind.columns.width)):
                columns = {name: array.view(start, stop) for name, array in arrays.items()}
                blocks.append(Block(partial(_edges, columns, start, indptr, sources, targets), stop - start, needs))
        return EdgeSet(self._manifest.edge_names[index], blocks, columns=kind.columns)

    def labels(self) -> Labels:
        """Return the labels of a store for a task on nodes, in the order of the input and without their split."""
        targets = self._manifest.targets
        names = ["row", "node", "y", *["time"] * bool(targets.time)]
        splits = [{name: self._array(target_file(split, name)) for name in names} for split in SPLITS]
        cuts, kind = spans(sum(len(each["row"]) for each in splits), chunks.nodes_per_task()), targets.node_type
        input_id, row_bytes = StoredArray.joined(self.numbered[kind].input_ids), splits[0]["y"].row_bytes + 32
        tables = input_id.nbytes + sum(each["row"].nbytes for each in splits)
        tasks = [
            task(3 * row_bytes * (stop - start) + tables, _seeds, splits, input_id, start, stop) for start, stop in cuts
        ]
        pieces = self._steps.run("reading the labels", tasks)
        read = {name: StoredArray.joined([piece[name] for piece in pieces]) for name in names[1:]}
        is_by_node = len(read["y"]) == len(input_id) and all(piece["is_by_node"] for piece in pieces)
        name, time = self._manifest.node_types[kind].name, targets.time and Times(read["time"], targets.time)
        return Labels(
            name, targets.classes, read["y"], None, str(self._folder), None if is_by_node else read["node"], time
        )

    def _array(self, name: str) -> StoredArray:
        path, size = self._manifest.path_of(name), self._manifest.files[name]
        header = io.BytesIO(self._folder.read_range(path, 0, min(size, _HEADER_BYTES)))
        (rows, *row_shape), _, dtype = read_header(header)
        row_bytes = dtype.itemsize * int(np.prod(row_shape))
        return StoredArray([FileRows(self._shared, path, header.tell(), rows, row_bytes)], dtype, row_shape)

    def _numbering(self, index: int) -> Numbering:
        global_id, offsets = self._array(global_id_file(index)), self._manifest.node_types[index].offsets
        part = global_id.map(lambda nodes: np.searchsorted(offsets[1:], nodes, "right"), np.int16)
        return Numbering(
            part, global_id, offsets, [self._array(node_file(at, index, "input_id")) for at in self._parts]
        )

    def _ids(self, index: int) -> list[Block[pa.Array]] | None:
        """Return a block for each span of the ids. Finding where the file's batches start reads it once, in a task."""
        if not self._manifest.node_types[index].has_ids:
            return None
        name = user_id_file(index)
        file, step = (
            _IdFile(self._shared, self._manifest.path_of(name), self._manifest.files[name]),
            chunks.nodes_per_task(),
        )
        (piece,) = self._steps.run("reading the ids", [task(min(file.size, 64 * step), _batch_sizes, file)])
        return [
            Block(partial(_id_batch, file, at), rows, Needs(2 * size))
            for at, (rows, size) in enumerate(piece["batches"])
            if rows
        ]


@dataclass(frozen=True)
class _IdFile:
    folder: SharedFolder
    name: str
    size: int

    def open(self) -> pa.ipc.RecordBatchFileReader:
        return pa.ipc.open_file(_Reader(self))


class _Reader(io.RawIOBase):
    """An `_IdFile` as a file object, for Arrow."""

    def __init__(self, file: _IdFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = self._file.size - self._position
        out = np.empty(left if size is None or size < 0 else min(size, left), np.uint8)
        self._file.folder.read([Span(self._file.name, self._position, len(out))], out)
        self._position += len(out)
        return out.tobytes()


def _batch_sizes(file: _IdFile) -> Outputs:
    reader = file.open()
    return {"batches": [(len(each), each.nbytes) for each in map(reader.get_batch, range(reader.num_record_batches))]}


def _id_batch(file: _IdFile, index: int) -> list[pa.Array]:
    return [file.open().get_batch(index)["id"]]


def _features(
    features: Features, arrays: Sequence[Sequence[StoredArray]], offsets: list[int], global_id: StoredArray
) -> Iterator[FeatureChunk]:
    """Partitions keep the input's order, so consecutive input ids are consecutive rows in each of them."""
    nodes = global_id.read()
    ordered, parts = np.sort(nodes), list[FeatureChunk]()
    for own, first, rows in zip(
        arrays, offsets, np.split(ordered, np.searchsorted(ordered, offsets[1:-1])), strict=False
    ):
        if len(rows):
            start, stop = int(rows[0]) - first, int(rows[-1]) - first + 1
            parts.append(
                own[0].view(start, stop).read() if features.layout == "dense" else _sparse(features, own, start, stop)
            )
    places = np.searchsorted(ordered, nodes)
    if features.layout == "sparse":
        yield scipy.sparse.vstack(parts, format="csr")[places]
    elif features.dtype == "bfloat16":
        yield (np.concatenate(parts)[places].astype(np.uint32) << 16).view(np.float32)
    else:
        yield np.concatenate(parts)[places].astype(np.float32, copy=False)


def _sparse(features: Features, arrays: Sequence[StoredArray], start: int, stop: int) -> csr_array:
    indptr = arrays[0].view(start, stop + 1).read()
    column, value = (array.view(indptr[0], indptr[-1]).read() for array in arrays[1:])
    return csr_array((value, column, indptr - indptr[0]), shape=(stop - start, features.width))


def _edges(
    columns: dict[str, StoredArray], first: int, indptr: StoredArray, sources: StoredArray, targets: StoredArray
) -> Iterator[EdgeChunk]:
    read = {name: array.read() for name, array in columns.items()}
    target = np.searchsorted(indptr.whole(), first + np.arange(len(read["source"])), "right") - 1
    ends = sources.whole()[read["source"]], targets.whole()[target]
    yield EdgeChunk(*ends, read.get("time"), read.get("weight"), read.get("edge_attr"), relation=read.get("relation"))


def _seeds(splits: Sequence[dict[str, StoredArray]], input_id: StoredArray, start: int, stop: int) -> Outputs:
    tables = list[Columns]()
    for arrays in splits:
        first, last = np.searchsorted(arrays["row"].whole(), [start, stop])
        tables.append({name: array.view(first, last).read() for name, array in arrays.items()})
    rows = joined(tables)
    order = np.argsort(rows.pop("row"))
    rows = {name: values[order] for name, values in rows.items()}
    rows["node"] = input_id.whole()[rows["node"]]
    return {**rows, "is_by_node": bool(np.array_equal(rows["node"], np.arange(start, stop)))}
