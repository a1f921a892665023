"""Refine a level's partition by ranges.

A wave's tasks each propose moves for one range, as if no other range moved. Then one task goes through the proposals
with the true loads, and makes those that still pay. So ranges that run at once cannot overfill a part together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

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
_BLOCKED = 0.02  # Parts are overloaded for a while if being full keeps them from saving this share of the cut.
_FIRST_PRICE = 3  # Lower prices upset the balance more than a few sweeps can repair.
_LEAP = 3  # prices, though never past the last


@dataclass
class _Sweep:
    """What a sweep found, in edges. See `move_nodes`."""

    cut: float = 0
    gain: float = 0
    forgone: float = 0
    unsettled: list[EdgeRange] = field(default_factory=list)
    """The ranges that are worth another sweep."""


class Refiner:
    """Holds a partition, and improves it level by level."""

    def __init__(self, steps: Steps, balance: Balance, pieces: Pieces, best: Piece) -> None:
        """`best`, one of `pieces`, has each node's `part`, each part's `load`, and the `overload`."""
        self._steps, self._balance, self._pieces, self._state = steps, balance, pieces, best
        self._sweeps = 0
        self._fallback: Pieces | None = None  # A state that may be returned to.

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
        """Restore the balance, and lower the cut. A graph with clear communities needs only a sweep or two."""
        if was_overloaded := self._is_overloaded:
            self._trade(level)
        cut, forgone = self._polish(level)
        if not was_overloaded and forgone > _BLOCKED * cut:
            self._fallback, state = self._pieces, self._state
            self._trade(level)
            if self._polish(level)[0] >= cut or self._is_overloaded:
                self._replace(self._fallback, state)
            if self._fallback is not self._pieces:
                self._steps.drop(self._fallback)
            self._fallback = None

    @property
    def _is_overloaded(self) -> bool:
        return bool(self._state["overload"] > 0)

    def _trade(self, level: Level) -> None:
        """Sweep at rising prices until no part is overloaded. After a sweep that changes little, the price leaps."""
        at, prices = 0, self._balance.prices[_FIRST_PRICE:]
        while at < len(prices) and (at == 0 or self._is_overloaded):
            sweep = self._sweep(level.adjacency.ranges, level.weights, prices[at])
            at += 1 if abs(sweep.gain) > _WORTHWHILE * sweep.cut else max(1, min(_LEAP, len(prices) - 1 - at))

    def _polish(self, level: Level) -> tuple[float, float]:
        """Make moves that add no overload. Return an estimate of the cut, and the gain that full parts prevented."""
        sweep = self._sweep(level.adjacency.ranges, level.weights, PROHIBITIVE)
        cut, forgone = sweep.cut, sweep.forgone
        for _ in range(MOST_POLISHING_SWEEPS - 1):
            sweep = self._sweep(sweep.unsettled, level.weights, PROHIBITIVE)
            cut -= 2 * sweep.gain  # The cut counts both directions of an edge.
        return cut, forgone

    def _sweep(self, spans: Sequence[EdgeRange], weights: NodeWeights, price: float) -> _Sweep:
        """Move each node of these ranges to its best part."""
        self._sweeps += 1
        sweep, shared = _Sweep(), (self._balance, price)
        for wave in waves(spans, self._sweeps):
            memory = [self.part.nbytes + span.nbytes + 96 * len(span.degree) for span in wave]
            tasks = [
                task(size, _propose, span, weights.of(span), (-1) ** self._sweeps, self._state, *shared)
                for span, size in zip(wave, memory, strict=True)
            ]
            proposals, accepted = self._steps.run(_STEP, tasks), [(0, 0.0)] * len(wave)
            if most := max(len(piece["nodes"]) for piece in proposals):
                accepting = task(self.part.nbytes + 96 * most, _accept, list(proposals), self._state, *shared)
                self._replace(self._steps.run(_STEP, [accepting]))
                accepted = self._state["accepted"]
            self._steps.drop(proposals)
            for span, piece, (moved, gain) in zip(wave, proposals, accepted, strict=True):
                sweep.cut, sweep.gain = sweep.cut + piece["cut"], sweep.gain + gain
                sweep.forgone += piece["forgone"]
                if gain > _WORTHWHILE * piece["cut"] or (moved and self._is_overloaded):
                    sweep.unsettled.append(span)
        return sweep

    def _replace(self, pieces: Pieces, state: Piece | None = None) -> None:
        if self._pieces is not self._fallback:
            self._steps.drop(self._pieces)
        self._pieces, self._state = pieces, state or pieces[0]


def _projected(state: Piece, cluster: StoredArray, rows: int) -> Outputs:
    coarse, part = state["part"].read(), np.empty(len(cluster), np.int16)
    for at, own in enumerate(cluster.chunks(rows)):
        part[at * rows : (at + 1) * rows] = coarse[own]
    return {"part": part, "load": state["load"].read(), "overload": state["overload"]}


def _propose(
    span: EdgeRange, weights: NodeWeights, drift: int, state: Piece, balance: Balance, price: float
) -> Outputs:
    part, shares, limit = state["part"].whole(), weights.shares(), read_only(balance.limit)
    own, gains = part[span.start : span.stop].copy(), np.zeros(len(shares), np.float32)
    _, cut, forgone = move_nodes(*Rows.read(span), shares, limit, price, drift, part, own, state["load"].read(), gains)
    rows = np.flatnonzero(own != part[span.start : span.stop])
    moves = {"nodes": rows + span.start, "part": own[rows], "gain": gains[rows], "shares": shares[rows]}
    return moves | {"cut": cut, "forgone": forgone}


def _accept(proposals: Sequence[Piece], state: Piece, balance: Balance, price: float) -> Outputs:
    part, load, accepted = state["part"].read(), state["load"].read(), []
    for each in proposals:
        moves = each["nodes"].read(), each["part"].read(), each["gain"].read(), read_only(each["shares"].read())
        accepted.append(accept_moves(*moves, read_only(balance.limit), price, part, load))
    return {"part": part, "load": load, "overload": balance.overload(load), "accepted": accepted}
