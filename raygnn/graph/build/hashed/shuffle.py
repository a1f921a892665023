"""Shuffle the input's edges, in one pass, into run files that can be divided among any number of partitions.

A node's input id is hashed to one of `SLOTS` slots, and a partition is a range of slots. A *run* is one chunk of edges
sorted by their targets' slots. Its file begins with a table of where each slot starts.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from raygnn.graph.build.edges import EdgeForm, EdgeReader
from raygnn.graph.compiled import kernel, mix
from raygnn.graph.format import chunks
from raygnn.graph.format.chunks import GraphInput
from raygnn.graph.partition.adjacency import edge_record, grouped
from raygnn.storage.folders import Folder

SLOTS = 2**16
_TABLE_BYTES = 8 * (SLOTS + 1)


class PieceFolder(Protocol):
    """The folder operations that a sorting task needs. The folder may be on another machine's disk."""

    def read_range(self, name: str, start: int, size: int) -> bytes: ...

    def take(self, name: str, file: Path) -> None: ...


@dataclass(frozen=True)
class ShuffledEdges:
    """The run files of one edge type."""

    form: EdgeForm
    unmerged: int
    """The number of edges in the runs."""
    rows: int | None
    """The number of input rows, or None if merged edges are not reported to the user."""
    runs: list[str]


def hashed_parts(nodes: int, partitions: int) -> np.ndarray:
    """Return the partition of each input id."""
    part = np.empty(nodes, np.int16)
    _fill_parts(partitions, part)
    return part


def shuffle_edges(graph: GraphInput, index: int, folder: Folder) -> ShuffledEdges:
    """Write the runs of one edge type. A run is named after its input rows, so a retry keeps the complete ones."""
    reader, runs, earlier = EdgeReader(index, graph.edges, graph.nodes), [], folder.sizes()
    plain = edge_record(max(nodes.count for nodes in graph.nodes))
    record = _run_record(plain, reader.form)
    for source, target, values in reader:
        if len(source) == 0:
            continue
        edge_id = values if record == plain else values["edge_id"]
        runs.append(f"runs/{index}/{edge_id[0]}-{edge_id[-1]}")
        if earlier.get(runs[-1]) != _TABLE_BYTES + len(source) * record.itemsize:
            slot = np.empty(len(target), np.uint16)
            _fill_slots(target, slot)
            table, run = grouped(
                source, target, edge_id if record == plain else np.arange(len(slot)), slot, SLOTS, plain
            )
            if record != plain:
                run = np.rec.fromarrays([run["source"], run["target"], values[run["value"]]], dtype=record)
            folder.write(runs[-1], b"".join([table.data, run.data]))
    return ShuffledEdges(reader.form, reader.unmerged, reader.rows_to_report, runs)


def partition_edges(
    piece_folder: PieceFolder, edges: ShuffledEdges, counts: list[int], partition: int, partitions: int
) -> Iterator[np.ndarray]:
    """Yield a partition's edges, about a chunk at a time. Those with the same target are in input order."""
    first, last = (-(-each * SLOTS // partitions) for each in (partition, partition + 1))
    record, held, count = _run_record(edge_record(max(counts)), edges.form), [], 0
    for name in edges.runs:
        table = np.frombuffer(piece_folder.read_range(name, 8 * first, 8 * (last - first + 1)), np.int64)
        start, size = int(table[0]), int(table[-1] - table[0])
        if size:
            held.append(piece_folder.read_range(name, _TABLE_BYTES + start * record.itemsize, size * record.itemsize))
            count += size
        if count >= chunks.edges_per_chunk(edges.form.columns.width) or name == edges.runs[-1]:
            yield np.frombuffer(b"".join(held), record)
            held, count = [], 0


def _run_record(plain: np.dtype, form: EdgeForm) -> np.dtype:
    value = plain["value"] if form.record is None else form.record
    return np.dtype([("source", plain["source"]), ("target", plain["target"]), ("value", value)])


@kernel
def _slot(node: int) -> np.int64:
    return np.int64(mix(np.uint64(0), node) % np.uint64(SLOTS))


@kernel
def _fill_slots(nodes: np.ndarray, slot: np.ndarray) -> None:
    for index in range(len(nodes)):
        slot[index] = _slot(nodes[index])


@kernel
def _fill_parts(partitions: int, part: np.ndarray) -> None:
    for node in range(len(part)):
        part[node] = _slot(node) * partitions // SLOTS
