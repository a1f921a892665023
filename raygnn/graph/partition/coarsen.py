"""Coarsening: cluster the nodes by size-capped label propagation, and contract each cluster to one node."""

from pathlib import Path

import numpy as np

from raygnn.graph.compiled import id_dtype, kernel, mix
from raygnn.graph.partition.adjacency import EdgeSorter
from raygnn.graph.partition.level import Level
from raygnn.graph.prefetch import AHEAD, look_up, prefetch

_SWEEPS = 3


def cluster(level: Level, cap: float) -> np.ndarray:
    """Return each node's cluster, numbered from 0. No cluster weighs more than `cap`, unless it is a single node."""
    bulk = level.weights.mean(axis=1)
    label = np.arange(level.nodes, dtype=id_dtype(level.nodes))
    favourite = np.full_like(label, -1)
    size, pull, touched = bulk.copy(), np.zeros(level.nodes, np.float32), np.empty_like(label)
    for sweep in range(_SWEEPS):
        for block in level.blocks():
            edges = block.start, block.indptr, block.source, block.value
            _propagate(*edges, bulk, cap, np.uint64(sweep), label, size, favourite, pull, touched)
    members = np.bincount(label, minlength=level.nodes)
    if np.count_nonzero(members) > level.nodes // 2:
        _merge_singletons(np.flatnonzero(members[label] == 1), favourite, bulk, cap, label)
    in_use = np.zeros(level.nodes, bool)
    in_use[label] = True
    return (np.cumsum(in_use, dtype=label.dtype) - 1)[label]


def contract(level: Level, clusters: np.ndarray, scratch: Path) -> Level:
    """Return the graph with a node for each cluster. An edge's weight is the sum of those between two clusters."""
    count = int(clusters.max()) + 1
    sorter = EdgeSorter(scratch, count, count)
    for block in level.blocks():
        source = look_up(clusters, block.source)
        target = np.repeat(clusters[block.start : block.stop], block.degree)
        between = np.flatnonzero(source != target)
        weight = block.value[between] if level.weighted else np.ones(len(between), np.int64)
        sorter.add(source[between], target[between], weight)
    return Level(sorter.finish("sum"), True, level.totals(clusters, count))


@kernel
def _propagate(
    start: int,
    indptr: np.ndarray,
    source: np.ndarray,
    weight: np.ndarray,
    bulk: np.ndarray,
    cap: float,
    key: np.uint64,
    label: np.ndarray,
    size: np.ndarray,
    favourite: np.ndarray,
    pull: np.ndarray,
    touched: np.ndarray,
) -> None:
    """Move each node to the cluster with room to which it has most edge weight. Ties are broken at random.

    `bulk` has the nodes' weights and `size` the clusters'. `favourite` gets each node's best cluster, full or not.
    `pull` and `touched` are scratch arrays.
    """
    for row in range(len(indptr) - 1):
        node, count = start + row, 0
        for edge in range(indptr[row], indptr[row + 1]):
            if edge + 2 * AHEAD < len(source):
                prefetch(label, source[edge + 2 * AHEAD])
                prefetch(pull, label[source[edge + AHEAD]])
            if source[edge] != node:
                other = label[source[edge]]
                touched[count] = other
                count += pull[other] == 0  # faster than a branch
                pull[other] += weight[edge] if len(weight) else 1
        own, node_key = label[node], mix(key, node)
        best, best_pull, hardest = own, 0.0, 0.0
        for index in range(count):
            other = touched[index]
            strength = float(pull[other])
            pull[other] = 0
            if strength + 1 <= best_pull:
                continue
            strength += (mix(node_key, other) >> np.uint64(44)) / 2.0**21
            if strength > hardest:
                hardest, favourite[node] = strength, other
            if strength > best_pull and (other == own or size[other] + bulk[node] <= cap):
                best, best_pull = other, strength
        size[own] -= bulk[node]
        size[best] += bulk[node]
        label[node] = best


def _merge_singletons(
    singletons: np.ndarray, favourite: np.ndarray, bulk: np.ndarray, cap: float, label: np.ndarray
) -> None:
    """Group single nodes that prefer the same full cluster, or none. Stars and isolated nodes shrink only this way."""
    singletons = singletons[bulk[singletons] <= cap / 2]
    singletons = singletons[np.argsort(favourite[singletons], kind="stable")]
    bins = np.cumsum(bulk[singletons]) // (cap / 2)
    opens = np.ones(len(singletons), bool)
    opens[1:] = (np.diff(favourite[singletons]) != 0) | (np.diff(bins) != 0)
    label[singletons] = label[singletons[opens]][np.cumsum(opens) - 1]
