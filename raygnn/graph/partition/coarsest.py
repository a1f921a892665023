"""Partition the coarsest level with METIS.

METIS balances only one node weight here. So tasks run it on several blends of the weights, each refines its result, and
the best is kept.
"""

import threading
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from raygnn.graph.compiled import id_dtype, mixed, offsets, read_only
from raygnn.graph.dataflow.adjacency import EdgeRange
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs, Piece
from raygnn.graph.dataflow.steps import Pieces, Steps
from raygnn.graph.dataflow.tasks import batches, task
from raygnn.graph.partition.level import IMBALANCE, QUANTITIES, Level, NodeWeights, Rows
from raygnn.graph.partition.moves import MOST_POLISHING_SWEEPS, PROHIBITIVE, Balance, move_nodes

_STEP = "cutting the coarse graph"
_BATCH_SIZE = 100_000  # A task makes as many attempts as have this many nodes and edges in all.
_FEWEST_EDGES_KEPT = 32  # for each node
_metis_lock = threading.Lock()  # METIS has one generator of random numbers for the whole process.


def cut_coarsest(steps: Steps, level: Level, balance: Balance, most: int, attempts: int) -> tuple[Pieces, Piece]:
    """Return the tasks' results and the best of them, as `Refiner` takes them.

    If the level has more than `most` nodes and edges, METIS sees only each node's heaviest edges.
    """
    spans, thinned = level.adjacency.ranges, list[Pieces]()
    if level.size > most:
        degree = max(most // (2 * level.nodes), _FEWEST_EDGES_KEPT)
        pieces = steps.run(_STEP, [task(3 * span.nbytes, _heaviest, span, degree) for span in spans])
        spans = [
            EdgeRange(span.start, span.stop, piece["degree"], {name: piece[name] for name in ("source", "weight")})
            for span, piece in zip(spans, pieces, strict=True)
        ]
        thinned.append(pieces)
    graph = steps.run(_STEP, [task(64 * (level.nodes + sum(span.edges for span in spans)), _simple_graph, spans)])
    memory = 256 * level.nodes + 96 * len(graph[0]["source"])
    groups = batches(range(attempts), [level.size] * attempts, _BATCH_SIZE)
    results = steps.run(_STEP, [task(memory, _best_of, group, graph[0], level.weights, balance) for group in groups])
    for pieces in (*thinned, graph):
        steps.drop(pieces)
    return results, min(results, key=_badness)


def _badness(result: Outputs) -> tuple[float, float]:
    return round(result["overload"], 3), result["cut"]


def _heaviest(span: EdgeRange, degree: int) -> Outputs:
    """Keep each node's `degree` heaviest edges. Ties are broken at random."""
    _, indptr, source, weight = Rows.read(span)
    weight, kept = weight if len(weight) else np.ones(len(source), np.float32), np.ones(len(source), bool)
    for row in np.flatnonzero(np.diff(indptr) > degree):
        edges = slice(indptr[row], indptr[row + 1])
        # A positive float's bits are in the order of its value. With the position, no two keys are equal.
        order = (mixed(span.start + int(row), np.arange(1)) + np.arange(len(kept[edges]), dtype=np.uint64)) * 2654435761
        keys = weight[edges].view(np.uint32).astype(np.uint64) << 32 | order & 0xFFFFFFFF
        kept[edges] = keys >= np.partition(keys, -degree)[-degree]
    return {"degree": np.minimum(np.diff(indptr), degree), "source": source[kept], "weight": weight[kept]}


def _simple_graph(spans: Sequence[EdgeRange]) -> Outputs:
    """Join the ranges into what METIS requires: a symmetric graph without self loops or parallel edges."""
    degree = StoredArray.joined([span.degree for span in spans]).read()
    source = StoredArray.joined([span.columns["source"] for span in spans]).read()
    weight = (source != np.repeat(np.arange(len(degree)), degree)).astype(np.float32)
    if "weight" in spans[0].columns:
        weight *= StoredArray.joined([span.columns["weight"] for span in spans]).read()
    graph = csr_array((weight, source, offsets(degree)), shape=(len(degree), len(degree)))
    graph = graph.T.tocsr()  # This sorts the rows in linear time.
    graph.sum_duplicates()
    graph = graph.maximum(graph.T) if "weight" in spans[0].columns else graph  # Thinning keeps edges one way.
    graph.eliminate_zeros()
    source = graph.indices.astype(id_dtype(len(degree)))
    return {"indptr": graph.indptr.astype(np.int64), "source": source, "weight": graph.data}


def _best_of(attempts: Sequence[int], graph: Piece, weights: NodeWeights, balance: Balance) -> Outputs:
    rows, shares = Rows(0, *(graph[name].read() for name in ("indptr", "source", "weight"))), weights.shares()
    return min((_attempt(rows, shares, balance, attempt) for attempt in attempts), key=_badness)


def _attempt(rows: Rows, shares: np.ndarray, balance: Balance, attempt: int) -> Outputs:
    part, gains = _metis(rows, shares, balance.parts, attempt), np.empty(len(shares), np.float32)
    load = np.stack([np.bincount(part, column, balance.parts) for column in shares.T], axis=1)
    limit, table = read_only(balance.limit), read_only(part)

    def sweep(price: float) -> int:
        return move_nodes(*rows, shares, limit, price, 0, table, part, load, gains)[0]

    for price in balance.prices:
        if balance.overload(load) == 0:
            break
        sweep(price)
    for _ in range(MOST_POLISHING_SWEEPS):
        if sweep(PROHIBITIVE) <= len(part) // 1000:
            break
    cut = rows.weight[part[rows.source] != np.repeat(part, np.diff(rows.indptr))].sum(dtype=np.float64)
    return {"part": part, "load": load, "overload": balance.overload(load), "cut": float(cut)}


def _metis(rows: Rows, shares: np.ndarray, parts: int, attempt: int) -> np.ndarray:
    # METIS prints complaints when it is left with a part that has nothing to split.
    if not len(rows.source) or len(shares) < 8 * parts:
        return (np.random.default_rng(attempt).permutation(len(shares)) % parts).astype(np.int16)
    import pymetis

    blends = np.random.default_rng(0).dirichlet(np.ones(QUANTITIES), attempt + 1)
    blends[0] = 1 / QUANTITIES
    bulk = np.minimum(shares @ blends[attempt], 1 / (8 * parts))
    with _metis_lock:
        cut = pymetis.part_graph(
            parts,
            pymetis.CSRAdjacency(rows.indptr, rows.source.astype(np.int64)),
            vweights=(bulk * 100 * len(shares)).astype(np.int64) + 1,
            eweights=rows.weight.astype(np.int64),
            options=pymetis.Options(seed=attempt, ufactor=int(1000 * IMBALANCE / 2)),
            recursive=False,
        )
    return np.asarray(cut.vertex_part).astype(np.int16)
