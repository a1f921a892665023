"""`graph.partitioner: mincut`. The nodes of all types are partitioned as one undirected graph."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from raygnn.graph.compiled import id_dtype, offsets
from raygnn.graph.dataflow.adjacency import Adjacency, EdgeRange, EdgeRuns, both_ways, edge_run, sort_edges
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.shuffle import Columns
from raygnn.graph.dataflow.steps import Pieces, Steps
from raygnn.graph.dataflow.tasks import batches, spans, task
from raygnn.graph.format import chunks
from raygnn.graph.partition.incremental import EarlierStore, keep_partitions
from raygnn.graph.partition.level import QUANTITIES, Level, NodeWeights, range_edges
from raygnn.graph.partition.multilevel import partition
from raygnn.graph.partition.structure import Structure


def by_mincut(steps: Steps, graph: Structure, partitions: int, keep: EarlierStore | None = None) -> list[StoredArray]:
    """Cut few edges, and balance nodes, edges and seeds. With `keep`, old nodes stay where they were."""
    # That graph numbers the nodes type after type.
    first = offsets(np.array([nodes.count for nodes in graph.nodes])).tolist()
    adjacency, used = _undirected(steps, graph, first)
    if keep is None:
        level = Level(adjacency, *_node_weights(steps, graph, first))
        part, used = partition(steps, level, partitions), [*used, *level.pieces]
    else:
        part = keep_partitions(steps, graph, adjacency, keep)
    for pieces in used:
        steps.drop(pieces)
    return [part.view(start, stop) for start, stop in pairwise(first)]


class _TypedRange(NamedTuple):
    """A range of one edge type, and the numbers of the first nodes of its two node types."""

    span: EdgeRange
    first_source: int
    first_target: int


def _undirected(steps: Steps, graph: Structure, first: list[int]) -> tuple[Adjacency, list[Pieces]]:
    """Return all edges in both directions, with only the column `source`, and the pieces that were written for that."""
    ranges = [
        _TypedRange(replace(span, columns={"source": span.columns["source"]}), *ends)
        for each in graph.edges
        for ends in [(first[each.source_type], first[each.target_type])]
        for span in each.adjacency.ranges
    ]
    if len(graph.nodes) == len(graph.edges) == 1 and graph.edges[0].symmetric:
        return Adjacency([each.span for each in ranges]), []
    size, name = range_edges(2 * sum(each.span.edges for each in ranges)), "adding reverse edges"
    tasks = []
    for group in batches(ranges, [2 * each.span.edges for each in ranges], size) or [[]]:
        edges, rows = sum(each.span.edges for each in group), max((len(each.span.degree) for each in group), default=0)
        tasks.append(task((24 + 8 * id_dtype(first[-1]).itemsize) * edges + 16 * rows, _run, group, first[-1]))
    runs = steps.run(name, tasks)
    (adjacency,), pieces = sort_edges(steps, name, [EdgeRuns(runs, first[-1], size)])
    steps.drop(runs)
    return adjacency, [pieces]


def _run(ranges: Sequence[_TypedRange], nodes: int) -> Outputs:
    return edge_run(both_ways(_ends(ranges, id_dtype(nodes))), nodes)


def _ends(ranges: Sequence[_TypedRange], dtype: np.dtype) -> Columns:
    bounds = offsets(np.array([each.span.edges for each in ranges], np.int64))
    source, target = np.empty((2, bounds[-1]), dtype)
    for (span, first_source, first_target), (start, stop) in zip(ranges, pairwise(bounds), strict=True):
        source[start:stop] = span.columns["source"].astype(dtype).read() + first_source
        target[start:stop] = np.repeat(np.arange(span.start, span.stop, dtype=dtype) + first_target, span.degree.read())
    return {"source": source, "target": target}


def _node_weights(steps: Steps, graph: Structure, first: list[int]) -> tuple[NodeWeights, list[Pieces]]:
    seeds = graph.count_seeds()
    columns = [(1, first[each.target_type], each.adjacency.degree) for each in graph.edges]
    columns.append((2, first[graph.seed_type], seeds))
    tasks = []
    for start, stop in spans(first[-1], chunks.CHUNK_EDGES // 2):
        within = [
            (quantity, max(offset - start, 0), values.view(max(start - offset, 0), stop - offset))
            for quantity, offset, values in columns
            if offset < stop and start < offset + len(values)
        ]
        tasks.append(task(40 * (stop - start), _counts, stop - start, within))
    pieces = steps.run("weighing the nodes", tasks)
    totals = np.maximum(np.sum([piece["totals"] for piece in pieces], axis=0), 1)
    counts = StoredArray.joined([piece["counts"].astype(id_dtype(int(totals.max()))) for piece in pieces])
    return NodeWeights(counts, totals), [pieces]


def _counts(nodes: int, columns: Sequence[tuple[int, int, StoredArray]]) -> Outputs:
    """Add up some nodes' weights. Each of `columns` is a quantity, the first node that it is for, and the values."""
    counts = np.zeros((QUANTITIES, nodes), np.int64)
    counts[0] = 1
    for quantity, start, values in columns:
        counts[quantity, start : start + len(values)] += values.read()
    totals = counts.sum(axis=1)
    return {"counts": counts.T.astype(id_dtype(int(totals.max())), order="C"), "totals": totals.tolist()}
