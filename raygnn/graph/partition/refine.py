"""Refine a level's partition by ranges.

A wave's tasks each propose moves for one range, as if no other range moved. Then one task goes through the proposals
with the true loads, and makes those that still pay. So ranges that run at once cannot overfill a part together.
"""

from collections.abc import Sequence

import numpy as np

from raygnn.graph.compiled import read_only
from raygnn.graph.dataflow.adjacency import EdgeRange
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs, Piece
from raygnn.graph.dataflow.steps import Pieces, Steps
from raygnn.graph.dataflow.tasks import task
from raygnn.graph.format import chunks
from raygnn.graph.partition.level import Level, NodeWeights, Rows, waves
from raygnn.graph.partition.moves import MOST_POLISHING_SWEEPS, PROHIBITIVE, Balance, accept_moves, move_nodes

_STEP = "refining the cut"
_WORTHWHILE = 0.005  # A range is polished again if the last sweep saved more than this share of its cut.


class Refiner:
    """Holds a partition, and improves it level by level."""

    def __init__(self, steps: Steps, balance: Balance, pieces: Pieces, best: Piece) -> None:
        """`best`, one of `pieces`, has each node's `part`, each part's `load`, and the `overload`."""
        self._steps, self._balance, self._pieces, self._state = steps, balance, pieces, best
        self._sweeps = 0

    @property
    def part(self) -> StoredArray:
        part: StoredArray = self._state["part"]
        return part

    def project(self, cluster: StoredArray) -> None:
        """Go to the finer level whose nodes are in these clusters."""
        rows = min(chunks.CHUNK_EDGES, len(cluster))
        memory = self.part.nbytes + 2 * len(cluster) + 16 * rows
        self._replace(self._steps.run(_STEP, [task(memory, _projected, self._state, cluster, rows)]))

    def refine(self, level: Level) -> None:
        """Sweep at each of the rising prices while any part is overloaded, then make moves that add no overload."""
        spans = level.adjacency.ranges
        for price in self._balance.prices:
            if self._state["overload"] == 0:
                break
            self._sweep(spans, level.weights, price)
        for _ in range(MOST_POLISHING_SWEEPS):
            spans = self._sweep(spans, level.weights, PROHIBITIVE)

    def _sweep(self, spans: Sequence[EdgeRange], weights: NodeWeights, price: float) -> list[EdgeRange]:
        """Move each node of these ranges to its best part. Return the ranges that are worth another sweep."""
        self._sweeps += 1
        again, shared = [], (self._balance, price)
        for wave in waves(spans, self._sweeps):
            memory = [self.part.nbytes + span.nbytes + 96 * len(span.degree) for span in wave]
            tasks = [
                task(size, _propose, span, weights.of(span), self._state, *shared)
                for span, size in zip(wave, memory, strict=True)
            ]
            proposals = self._steps.run(_STEP, tasks)
            if most := max(len(piece["nodes"]) for piece in proposals):
                accepting = task(self.part.nbytes + 96 * most, _accept, list(proposals), self._state, *shared)
                self._replace(self._steps.run(_STEP, [accepting]))
                is_overloaded = self._state["overload"] > 0
                for span, piece, (moved, gain) in zip(wave, proposals, self._state["accepted"], strict=True):
                    if gain > _WORTHWHILE * piece["cut"] or (moved and is_overloaded):
                        again.append(span)
            self._steps.drop(proposals)
        return again

    def _replace(self, pieces: Pieces) -> None:
        self._steps.drop(self._pieces)
        self._pieces, self._state = pieces, pieces[0]


def _projected(state: Piece, cluster: StoredArray, rows: int) -> Outputs:
    coarse, part = state["part"].read(), np.empty(len(cluster), np.int16)
    for at, own in enumerate(cluster.chunks(rows)):
        part[at * rows : (at + 1) * rows] = coarse[own]
    return {"part": part, "load": state["load"].read(), "overload": state["overload"]}


def _propose(span: EdgeRange, weights: NodeWeights, state: Piece, balance: Balance, price: float) -> Outputs:
    part, shares, limit = state["part"].whole(), weights.shares(), read_only(balance.limit)
    own, gains = part[span.start : span.stop].copy(), np.zeros(len(shares), np.float32)
    _, cut = move_nodes(*Rows.read(span), shares, limit, price, part, own, state["load"].read(), gains)
    rows = np.flatnonzero(own != part[span.start : span.stop])
    return {"nodes": rows + span.start, "part": own[rows], "gain": gains[rows], "shares": shares[rows], "cut": cut}


def _accept(proposals: Sequence[Piece], state: Piece, balance: Balance, price: float) -> Outputs:
    part, load, accepted = state["part"].read(), state["load"].read(), []
    for each in proposals:
        moves = each["nodes"].read(), each["part"].read(), each["gain"].read(), read_only(each["shares"].read())
        accepted.append(accept_moves(*moves, read_only(balance.limit), price, part, load))
    return {"part": part, "load": load, "overload": balance.overload(load), "accepted": accepted}
