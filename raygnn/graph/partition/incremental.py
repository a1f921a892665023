"""Incremental partitioning of a graph that has grown: old nodes stay put, and new ones join their neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from raygnn.graph.compiled import kernel
from raygnn.graph.dataflow.adjacency import Adjacency, EdgeRange
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs, Piece
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Block, Needs, Task, chunks_of, task
from raygnn.graph.format.chunks import NodeSet
from raygnn.graph.format.manifest import Manifest
from raygnn.graph.format.manifest_file import read_manifest
from raygnn.graph.format.store_files import fetched
from raygnn.graph.format.user_ids import UserIds
from raygnn.graph.partition.level import IMBALANCE, Rows, waves
from raygnn.graph.partition.structure import Structure
from raygnn.spec.errors import InputError, counted
from raygnn.storage.folders import Location

_STEP = "placing the new nodes"
_MATCHING_BYTES_PER_NODE = 160  # Arrow's hash table of the old ids, and the results.


@dataclass(frozen=True)
class EarlierStore:
    """The store of an earlier run, whose assignment `graph.keep_partitions` reuses."""

    path: Location
    fingerprint: str
    partitions: int

    @cached_property
    def manifest(self) -> Manifest:
        """The earlier manifest. It is read only for a build, so a job whose store is built does not need it."""
        try:
            manifest = read_manifest(self.path)
            if (manifest.fingerprint, manifest.partitions) != (self.fingerprint, self.partitions):
                raise InputError(f"{self.path} holds another store now")
        except InputError as error:
            raise InputError(
                f"graph.keep_partitions needs the earlier run's store. Build that again, as raygnn plan does for the "
                f"earlier job, or remove the key and start a new run. {error}"
            ) from None
        return manifest

    def matching(self, nodes: NodeSet) -> Task[Outputs]:
        """Return the task that finds the `part` of each of these nodes in the earlier store, or -1 for a new node."""
        manifest, blocks = self.manifest, nodes.ids or ()
        node_type = [each.name for each in manifest.node_types].index(nodes.name)
        names, old = manifest.id_files([node_type]), manifest.node_types[node_type].offsets[-1]
        memory = _MATCHING_BYTES_PER_NODE * max(nodes.count, old) + 4 * sum(manifest.files[name] for name in names)
        files = [self.path / manifest.path_of(name) for name in names] if isinstance(self.path, Path) else []
        needs = sum((block.needs for block in blocks), Needs(files=frozenset(files)))
        needs = replace(needs, memory=memory + max((block.needs.memory for block in blocks), default=0))
        return Task(partial(_earlier_parts, self.path, manifest, node_type, nodes.count, nodes.ids), needs)


def keep_partitions(steps: Steps, graph: Structure, adjacency: Adjacency, earlier: EarlierStore) -> StoredArray:
    """Return each node's partition. `adjacency` is the undirected graph of all node types."""
    matched = steps.run("finding the earlier partitions", [earlier.matching(nodes) for nodes in graph.nodes])
    sizes = np.sum([piece["sizes"] for piece in matched], axis=0)
    old = int(sizes.sum())
    graph.notes.append(f"{counted(old, 'node')} kept their partition, and {adjacency.nodes - old:,} are new.")
    return place_new_nodes(steps, adjacency, StoredArray.joined([piece["part"] for piece in matched]), sizes)


def place_new_nodes(steps: Steps, adjacency: Adjacency, part: StoredArray, sizes: np.ndarray) -> StoredArray:
    """Assign each node whose `part` is -1 to the partition, not yet full, that has most of its neighbours.

    `sizes` counts the other nodes by partition. As in refinement, a wave's tasks propose, and then one task accepts.
    """
    most, state = int((1 + IMBALANCE) * len(part) / len(sizes)) + 1, None
    for wave in waves(adjacency.ranges, 0):
        if sizes.sum() == len(part):
            break
        tasks = [task(part.nbytes + 2 * span.nbytes, _propose, span, part, sizes, most) for span in wave]
        proposals = steps.run(_STEP, tasks)
        if rows := max(len(piece["nodes"]) for piece in proposals):
            accepting = task(part.nbytes + 10 * rows, _accept, list(proposals), part, sizes, most)
            stale, state = state, steps.run(_STEP, [accepting])
            part, sizes = state[0]["part"], np.array(state[0]["sizes"])
            if stale is not None:
                steps.drop(stale)
        steps.drop(proposals)
    return part


def _earlier_parts(
    store: Location, manifest: Manifest, node_type: int, count: int, ids: Sequence[Block[pa.Array]] | None
) -> Outputs:
    with fetched(store, manifest, manifest.id_files([node_type])) as files:
        found = UserIds(files, manifest, node_type).find(
            pa.array(np.arange(count)) if ids is None else pa.chunked_array(chunks_of(ids))
        )
    part = (np.searchsorted(manifest.node_types[node_type].offsets, found, "right") - 1).astype(np.int16)
    return {"part": part, "sizes": np.bincount(part[part >= 0], minlength=manifest.partitions).tolist()}


def _propose(span: EdgeRange, part: StoredArray, sizes: np.ndarray, most: int) -> Outputs:
    own = part.view(span.start, span.stop).read()
    if len(new := np.flatnonzero(own < 0)):
        start, indptr, source, _ = Rows.read(span)
        _vote(start, indptr, source, part.whole(), own, sizes.copy(), most)
    return {"nodes": new + span.start, "part": own[new]}


def _accept(proposals: Sequence[Piece], stale: StoredArray, sizes: np.ndarray, most: int) -> Outputs:
    part, sizes = stale.read(), sizes.copy()
    for each in proposals:
        _place(each["nodes"].read(), each["part"].read(), part, sizes, most)
    return {"part": part, "sizes": sizes.tolist()}


@kernel
def _vote(
    start: int, indptr: np.ndarray, source: np.ndarray, part: np.ndarray, own: np.ndarray, sizes: np.ndarray, most: int
) -> None:
    """Choose a partition for each new node in `own`, the range's partitions. `part` has those of the other nodes."""
    votes = np.zeros(len(sizes), np.int64)
    for row in range(len(own)):
        if own[row] < 0:
            votes[:] = 0
            for neighbour in source[indptr[row] : indptr[row + 1]]:
                other = own[neighbour - start] if 0 <= neighbour - start < len(own) else part[neighbour]
                votes[other] += other >= 0
            best = int(np.argmin(sizes))
            for each in range(len(sizes)):
                best = each if sizes[each] < most and votes[each] > votes[best] else best
            own[row] = best
            sizes[best] += 1


@kernel
def _place(nodes: np.ndarray, wanted: np.ndarray, part: np.ndarray, sizes: np.ndarray, most: int) -> None:
    """Give each node the partition that it wants, or the smallest if other ranges have filled that one."""
    for row in range(len(nodes)):
        part[nodes[row]] = wanted[row] if sizes[wanted[row]] < most else np.argmin(sizes)
        sizes[part[nodes[row]]] += 1
