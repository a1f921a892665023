"""Contract each cluster to one node of a coarser level."""

import numpy as np

from raygnn.graph.compiled import GOLDEN, id_dtype, kernel
from raygnn.graph.dataflow.adjacency import EdgeRange, EdgeRuns, edge_run, sort_edges
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import spans, task
from raygnn.graph.format import chunks
from raygnn.graph.partition.cluster import Clustering
from raygnn.graph.partition.level import QUANTITIES, Level, NodeWeights, Rows, range_edges, table_slots
from raygnn.graph.prefetch import look_up

_STEP = "contracting the clusters"
_MOST_SUMMING_TASKS = 8  # Each reads all the nodes' weights.


def contract(steps: Steps, level: Level, clustering: Clustering) -> Level:
    """Return the graph with a node for each cluster. An edge's weight is the sum of those between two clusters."""
    cluster, count, counts = clustering.cluster, clustering.count, level.weights.counts
    tasks = []
    for span in level.adjacency.ranges:
        memory = 28 * span.edges + 56 * len(span.degree) + 4 * table_slots(min(span.edges, count))
        tasks.append(task(cluster.nbytes + memory, _coarse_edges, span, cluster, count))
    runs = steps.run(_STEP, tasks)
    size = range_edges(sum(len(piece["source"]) for piece in runs))
    (adjacency,), edges = sort_edges(steps, _STEP, [EdgeRuns(runs, count, size, merges=True, summed=["weight"])])
    steps.drop(runs)

    rows = min(chunks.CHUNK_EDGES, level.nodes)
    tasks = [
        task(counts.row_bytes * (stop - start) + 56 * rows, _coarse_counts, counts, cluster, start, stop, rows)
        for start, stop in spans(count, max(chunks.nodes_per_task(), count // _MOST_SUMMING_TASKS + 1))
    ]
    sums = steps.run(_STEP, tasks)
    weights = NodeWeights(StoredArray.joined([piece["counts"] for piece in sums]), level.weights.totals)
    return Level(adjacency, weights, [edges, sums])


def _coarse_counts(counts: StoredArray, cluster: StoredArray, start: int, stop: int, rows: int) -> Outputs:
    """Sum the node weights of the clusters from `start` up to `stop`, reading `rows` nodes at a time."""
    sums = np.zeros((stop - start + 1, QUANTITIES), counts.dtype)  # The last row takes the other clusters.
    for values, own in zip(counts.chunks(rows), cluster.chunks(rows), strict=True):
        row = np.where((start <= own) & (own < stop), own - start, stop - start)
        for quantity in range(QUANTITIES):
            np.add.at(sums[:, quantity], row, values[:, quantity])
    return {"counts": sums[:-1]}


def _coarse_edges(span: EdgeRange, cluster: StoredArray, count: int) -> Outputs:
    return edge_run(_combined(Rows.read(span), cluster.whole(), count), count)


def _combined(rows: Rows, cluster: np.ndarray, count: int) -> dict[str, np.ndarray]:
    """Return a range's edges between clusters, with parallel ones combined, so that fewer are shuffled."""
    own, edges = cluster[rows.start : rows.start + len(rows.indptr) - 1].copy(), len(rows.source)
    order = np.argsort(own.astype(np.int64) * len(own) + np.arange(len(own)))
    firsts = np.flatnonzero(np.diff(own[order], prepend=-1))
    degree = np.add.reduceat(np.diff(rows.indptr)[order], firsts)
    table = np.full(table_slots(min(int(degree.max()), count)), -1, id_dtype(edges))
    out = {"source": np.empty(edges, own.dtype), "target": np.empty(edges, own.dtype), "weight": np.empty(edges, "f4")}
    groups = order, np.append(firsts, len(own)), np.minimum(degree, count)
    kept = _combine(rows.indptr, look_up(cluster, rows.source), rows.weight, own, *groups, table, *out.values())
    return {name: values[:kept] for name, values in out.items()}


@kernel
def _combine(
    indptr: np.ndarray,
    neighbour: np.ndarray,
    weight: np.ndarray,
    own: np.ndarray,
    order: np.ndarray,
    bounds: np.ndarray,
    most: np.ndarray,
    table: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    summed: np.ndarray,
) -> int:
    """Fill `source`, `target` and `summed` with the edges between clusters, and return their number.

    `own` has each row's cluster, and `neighbour` each edge's. `order` lists the rows grouped by cluster, `bounds` has
    where each group starts, and `most` limits its number of neighbours. `table` is a hash table of the output's edges
    by source. Entries of earlier groups count as empty, so it is never cleared.
    """
    kept = 0
    for group in range(len(most)):
        begin, mask, cluster = kept, np.uint64(1023), own[order[bounds[group]]]
        while mask < 2 * most[group]:
            mask += mask + np.uint64(1)
        for at in range(bounds[group], bounds[group + 1]):
            for edge in range(np.uint64(indptr[order[at]]), np.uint64(indptr[order[at] + 1])):
                other = neighbour[edge]
                if other == cluster:
                    continue
                slot = (np.uint64(other) * np.uint64(GOLDEN) >> np.uint64(32)) & mask
                while table[slot] >= begin and source[table[slot]] != other:
                    slot = (slot + np.uint64(1)) & mask
                if table[slot] < begin:
                    table[slot], source[kept], target[kept], summed[kept] = kept, other, cluster, 0
                    kept += 1
                summed[table[slot]] += weight[edge] if len(weight) else np.float32(1)
    return kept
