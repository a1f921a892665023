"""Multilevel partitioning: coarsen until the graph is small, cut that with METIS, and refine level by level."""

from pathlib import Path

import numpy as np
import pymetis
from scipy.sparse import csr_array

from raygnn.graph.partition.adjacency import Adjacency
from raygnn.graph.partition.coarsen import cluster, contract
from raygnn.graph.partition.level import Level
from raygnn.graph.partition.refine import Refiner

IMBALANCE = 0.05
SMALL_GRAPH = 1_000_000  # nodes plus edges that METIS is given, at most, if the graph coarsens that far
_CLUSTERS_PER_PART = 48
_ATTEMPTS = 8


def partition(adjacency: Adjacency, counts: np.ndarray, parts: int, scratch: Path) -> np.ndarray:
    """Return each node's part. `adjacency` is symmetric, and each column of `counts` is to be balanced."""
    if adjacency.nodes <= parts:
        return np.arange(adjacency.nodes, dtype=np.int16)
    totals = np.maximum(counts.sum(axis=0), 1)
    limit = np.maximum((1 + IMBALANCE) * totals / parts, np.ceil(totals / parts)) / totals
    # At the price `edges`, an average node's worth of overload costs as much as cutting all its edges.
    prices = max(adjacency.edges, 1) * 2.0 ** np.arange(-7, 5)

    levels, groupings = [Level(adjacency, False, counts / totals)], []
    while levels[-1].nodes + levels[-1].adjacency.edges > SMALL_GRAPH:
        clusters = cluster(levels[-1], cap=1 / (parts * _CLUSTERS_PER_PART))
        if clusters.max() > 0.95 * levels[-1].nodes:
            break
        groupings.append(clusters)
        levels.append(contract(levels[-1], clusters, scratch))

    part = _cut_small_graph(levels.pop(), parts, limit, prices)
    while levels:
        refiner = Refiner(levels.pop(), part[groupings.pop()], parts, limit)
        refiner.run(prices)
        part = refiner.part
    return part


def _cut_small_graph(level: Level, parts: int, limit: np.ndarray, prices: np.ndarray) -> np.ndarray:
    """Partition the coarsest graph.

    METIS balances only one node weight here. So it is run on several blends of the weights, each result is refined, and
    the best is kept.
    """
    block = level.whole
    source, target = block.source, block.target
    weight = (block.value if level.weighted else np.ones(len(source), np.int64)) * (source != target)
    simple = csr_array((weight, (target, source)), shape=(level.nodes, level.nodes))
    simple.eliminate_zeros()
    graph = pymetis.CSRAdjacency(simple.indptr, simple.indices)
    blends = np.random.default_rng(0).dirichlet(np.ones(len(limit)), _ATTEMPTS)
    blends[0] = 1 / len(limit)

    results = []
    for attempt, blend in enumerate(blends):
        # METIS prints complaints when it is left with a part that has nothing to split.
        if simple.nnz and level.nodes >= 8 * parts:
            bulk = np.minimum(level.weights @ blend, 1 / (8 * parts))
            options = pymetis.Options(seed=attempt, ufactor=int(1000 * IMBALANCE / 2))
            vweights = (bulk * 100 * level.nodes).astype(np.int64) + 1
            cut = pymetis.part_graph(
                parts, graph, vweights=vweights, eweights=simple.data, options=options, recursive=False
            )
            part = np.asarray(cut.vertex_part).astype(np.int16)
        else:
            part = (np.random.default_rng(attempt).permutation(level.nodes) % parts).astype(np.int16)
        refiner = Refiner(level, part, parts, limit)
        refiner.run(prices)
        results.append((round(refiner.overload, 3), weight[part[source] != part[target]].sum(), part))
    return min(results, key=lambda result: result[:2])[2]
