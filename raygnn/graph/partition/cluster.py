"""Cluster a level's nodes by size-capped label propagation.

A wave's tasks each propose labels for one range. Then one task accepts, in order, the proposals that fit under the cap.
So the cap holds exactly, although the proposals come from stale sizes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raygnn.graph.compiled import GOLDEN, id_dtype, kernel, mix
from raygnn.graph.dataflow.adjacency import EdgeRange
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs, Piece
from raygnn.graph.dataflow.steps import Pieces, Steps
from raygnn.graph.dataflow.tasks import task
from raygnn.graph.partition.level import Level, NodeWeights, Rows, table_slots, waves
from raygnn.graph.prefetch import AHEAD, prefetch

_STEP = "clustering the nodes"
_SWEEPS = 3
_SETTLED = 0.05  # A sweep that moves a smaller share of the nodes is the last.
_MOST_EDGES = 2**17 - 1  # A hub chooses by so many of its edges, which bounds the hash table.
_CAP = 2**29  # Sizes are integers, in units that make this the largest.


@dataclass(frozen=True)
class Clustering:
    cluster: StoredArray
    """Each node's cluster, numbered from 0."""
    count: int
    pieces: Pieces


def cluster(steps: Steps, level: Level, fewest: int) -> Clustering:
    """Cluster the nodes. No cluster has more than `1 / fewest` of the weight, unless it is a single node."""
    spans, weights = level.adjacency.ranges, level.weights
    tables, rows = level.nodes * (id_dtype(level.nodes).itemsize + 4), max(len(span.degree) for span in spans)
    state = steps.run(_STEP, [task(tables + 64 * rows, _singletons, [weights.of(span) for span in spans], fewest)])
    latest, kept = dict[int, Piece](), list[Pieces]()
    for sweep in range(_SWEEPS):
        for pieces in kept:
            steps.drop(pieces)
        moved, kept = 0, []
        for wave in waves(spans, sweep):
            tasks = [
                task(tables + _memory(span), _propose, span, weights.of(span), fewest, sweep, state[0]) for span in wave
            ]
            kept.append(proposals := steps.run(_STEP, tasks))
            latest |= {piece["start"]: piece for piece in proposals}
            stale, state = state, steps.run(_STEP, [task(tables + 16 * rows, _accept, state[0], list(proposals))])
            steps.drop(stale)
            moved += state[0]["moved"]
        if moved <= _SETTLED * level.nodes:
            break
    proposed = [latest[span.start] for span in spans]
    result = steps.run(_STEP, [task(2 * tables - 4 * level.nodes + 16 * rows, _number, state[0], proposed)])
    for pieces in (*kept, state):
        steps.drop(pieces)
    return Clustering(result[0]["cluster"], result[0]["count"], result)


def _memory(span: EdgeRange) -> int:
    return span.nbytes + 14 * table_slots(min(span.edges, _MOST_EDGES)) + 80 * len(span.degree)


def _bulk(weights: NodeWeights, fewest: int) -> np.ndarray:
    """Return each node's size: the mean of its shares of the balanced quantities."""
    nodes, edges, seeds = weights.shares().T
    return np.asarray(np.clip((nodes + edges + seeds) * (fewest * _CAP / 3), 1, _CAP), np.int32)


def _singletons(weights: Sequence[NodeWeights], fewest: int) -> Outputs:
    size, done = np.empty(sum(map(len, weights)), np.int32), 0
    for each in weights:
        size[done : (done := done + len(each))] = _bulk(each, fewest)
    return {"label": np.arange(len(size), dtype=id_dtype(len(size))), "size": size}


def _propose(span: EdgeRange, weights: NodeWeights, fewest: int, sweep: int, state: Piece) -> Outputs:
    bulk, rows, label = _bulk(weights, fewest), Rows.read(span), state["label"].whole()
    own, favourite = label[span.start : span.stop].copy(), np.full(len(bulk), -1, label.dtype)
    slots, growth = table_slots(min(span.edges, _MOST_EDGES)), np.zeros(table_slots(len(bulk)), np.int64)
    table = np.full(slots, -1, label.dtype), np.zeros(slots, np.float32), np.empty(slots // 2, np.uint32)
    _propagate(*rows, bulk, np.uint64(sweep), label, state["size"].whole(), own, favourite, growth, *table)
    return {"start": span.start, "label": own, "favourite": favourite, "bulk": bulk}


def _accept(state: Piece, proposals: Sequence[Piece]) -> Outputs:
    label, size, moved = state["label"].read(), state["size"].read(), 0
    for each in proposals:
        moved += _join(each["label"].read(), each["bulk"].read(), label[each["start"] :], size)
    return {"label": label, "size": size, "moved": moved}


def _number(state: Piece, proposals: Sequence[Piece]) -> Outputs:
    label, size = state["label"].read(), state["size"].read()
    if np.count_nonzero(size) > len(size) // 2:
        group = np.full(len(size) + 1, -1, label.dtype)
        for each in proposals:
            _group_singletons(each["favourite"].read(), each["bulk"].read(), label[each["start"] :], size, group)
        del group
    return {"cluster": label, "count": _renumber(label, size.astype(label.dtype, copy=False))}


@kernel
def _propagate(
    start: int,
    indptr: np.ndarray,
    source: np.ndarray,
    weight: np.ndarray,
    bulk: np.ndarray,
    key: np.uint64,
    label: np.ndarray,
    size: np.ndarray,
    own: np.ndarray,
    favourite: np.ndarray,
    growth: np.ndarray,
    keys: np.ndarray,
    pull: np.ndarray,
    used: np.ndarray,
) -> None:
    """Move each node to the cluster with room to which it has most edge weight. Ties are broken at random.

    `label` and `size` are as the wave found them. The range's new labels go to `own`, and the changes in size to
    `growth`, where clusters may share an entry. `favourite` gets each node's best cluster, full or not. `keys`, `pull`
    and `used` are a hash table of one node's neighbouring clusters, their edge weights, and the slots in use.
    """
    rows, last, wrap = np.uint64(len(own)), len(source) - 1, len(growth) - 1
    for row in range(len(own)):
        mask, count, degree = np.uint64(1023), 0, indptr[row + 1] - indptr[row]
        while mask < 2 * min(degree, _MOST_EDGES):
            mask += mask + np.uint64(1)
        for edge in range(np.uint64(indptr[row]), np.uint64(indptr[row] + min(degree, _MOST_EDGES))):
            prefetch(label, source[min(int(np.int64(edge)) + 2 * AHEAD, last)])
            local = np.uint64(source[edge] - start)
            if local == np.uint64(row):
                continue
            other = own[local] if local < rows else label[np.uint64(source[edge])]
            slot = (np.uint64(other) * np.uint64(GOLDEN) >> np.uint64(32)) & mask
            while (keys[slot] != other) & (keys[slot] >= 0):
                slot = (slot + np.uint64(1)) & mask
            used[np.uint64(count)] = slot
            count += keys[slot] < 0  # faster than a branch
            keys[slot] = other
            pull[slot] += weight[edge] if len(weight) else np.float32(1)
        current, node_key = own[row], mix(key, start + row)
        for checks_room in (False, True):  # Looking up sizes is slow, and mostly the favourite has room.
            best, best_pull = current, 0.0
            for index in range(count):
                other, strength = keys[used[index]], float(pull[used[index]])
                if strength + 1 <= best_pull:
                    continue
                strength += (mix(node_key, other) >> np.uint64(44)) / 2.0**21
                if strength > best_pull and (
                    not checks_room or other == current or size[other] + growth[other & wrap] + bulk[row] <= _CAP
                ):
                    best, best_pull = other, strength
            if count and not checks_room:
                favourite[row] = best
            if best == current or size[best] + growth[best & wrap] + bulk[row] <= _CAP:
                break
        for index in range(count):
            keys[used[index]], pull[used[index]] = -1, 0
        growth[current & wrap] -= bulk[row]
        growth[best & wrap] += bulk[row]
        own[row] = best


@kernel
def _join(wanted: np.ndarray, bulk: np.ndarray, label: np.ndarray, size: np.ndarray) -> int:
    """Make the moves that fit, and count them. No node joins an emptied cluster, so two never just swap labels."""
    moved = 0
    for row in range(len(wanted)):
        prefetch(size, wanted[min(row + AHEAD, len(wanted) - 1)])
        if wanted[row] != label[row] and 0 < size[wanted[row]] <= _CAP - bulk[row]:
            size[label[row]] -= bulk[row]
            size[wanted[row]] += bulk[row]
            label[row] = wanted[row]
            moved += 1
    return moved


@kernel
def _group_singletons(
    favourite: np.ndarray, bulk: np.ndarray, label: np.ndarray, size: np.ndarray, group: np.ndarray
) -> None:
    """Group single nodes that prefer the same full cluster, or none. Stars and isolated nodes shrink only this way.

    `group` has, for each favourite, the cluster that is being filled.
    """
    for row in range(len(favourite)):
        if size[label[row]] == bulk[row] <= _CAP // 2:
            filling = group[favourite[row]]
            if filling >= 0 and size[filling] + bulk[row] <= _CAP:
                size[label[row]] = 0
                size[filling] += bulk[row]
                label[row] = filling
            else:
                group[favourite[row]] = label[row]


@kernel
def _renumber(label: np.ndarray, size: np.ndarray) -> int:
    """Number the clusters that are not empty from 0, and count them. This overwrites `size`."""
    count = 0
    for each in range(len(size)):
        size[each], count = count, count + (size[each] > 0)
    for node in range(len(label)):
        label[node] = size[label[node]]
    return count
