"""Multilevel partitioning: coarsen until the graph is small, cut that with METIS, and refine level by level."""

import numpy as np

from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.partition.cluster import Clustering, cluster
from raygnn.graph.partition.coarsest import cut_coarsest
from raygnn.graph.partition.contract import contract
from raygnn.graph.partition.level import Level
from raygnn.graph.partition.moves import Balance
from raygnn.graph.partition.refine import Refiner

SMALL_GRAPH = 1_000_000
"""A graph with more nodes and edges than this is coarsened before METIS gets it."""
_CLUSTERS_PER_PART = 48
_ATTEMPTS, _CHEAP = 8, 200_000  # METIS gets twice the attempts on a graph that was coarsened to this size.
_STALLED = 0.95  # Coarsening ends when a larger share of the nodes would remain.


def partition(steps: Steps, finest: Level, parts: int, small: int | None = None) -> StoredArray:
    """Return each node's part, as int16. `small` replaces `SMALL_GRAPH`. The caller drops the pieces of `finest`."""
    small = SMALL_GRAPH if small is None else small
    if finest.nodes <= parts:
        return StoredArray.of(np.arange(finest.nodes, dtype=np.int16))
    level, finer, fewest = finest, list[tuple[Level, Clustering]](), parts * _CLUSTERS_PER_PART
    while level.size > small and level.nodes > 2 * fewest:
        clustering = cluster(steps, level, fewest)
        if clustering.count > _STALLED * level.nodes:
            steps.drop(clustering.pieces)
            break
        finer.append((level, clustering))
        level = contract(steps, level, clustering)

    balance = Balance.of(finest, parts)
    attempts = 2 * _ATTEMPTS if finer and level.size <= _CHEAP else _ATTEMPTS
    refiner = Refiner(steps, balance, *cut_coarsest(steps, level, balance, small, attempts))
    if level.size > small:  # METIS has not seen all its edges.
        refiner.refine(level)
    for fine, clustering in reversed(finer):
        refiner.project(clustering.cluster)
        for pieces in (*level.pieces, clustering.pieces):
            steps.drop(pieces)
        refiner.refine(level := fine)
    return refiner.part
