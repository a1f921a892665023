"""Draws one hop of one edge type on a device: the very edges, in the very order, that the host's kernels draw.

The host has three algorithms, and so has this. Floyd's, for small fan-outs, is one operation that never waits for the
device. Large fan-outs and hidden edges take the other two, which scan whole rows, and wait to learn how long those are.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from raygnn.device_ops.hashing import high_bits, mix
from raygnn.device_ops.with_torch import Drawn, TorchOps
from raygnn.graph.compiled import bounded_spans, offsets
from raygnn.planning.memory.workload import EDGES_IN_A_SCAN
from raygnn.sampling import constrained, kernels
from raygnn.training.data.device.edges import Adjacency
from raygnn.training.data.device.ragged import entries, starts, true_positions
from raygnn.training.data.staging import to_host

_ALL = 2**62


def pieces(sizes: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield as many rows of these `sizes` as one scan takes at a time, with their `entries`."""
    indptr = offsets(to_host(sizes))
    for span in bounded_spans(indptr, EDGES_IN_A_SCAN):
        yield span, *entries(sizes[span], int(indptr[span.stop] - indptr[span.start]))


@dataclass(frozen=True)
class Drawing:
    """How one shard samples one edge type."""

    ops: TorchOps
    adjacency: Adjacency
    input_ids: Tensor
    """Those of the target type."""
    sources: int
    """The number of nodes of the source type."""
    key: int
    is_constrained: bool
    """Whether the host would use the kernel of `sampling.constrained`, as it does with an `EdgeQuery`."""
    hidden: Tensor | None
    """As `EdgeQuery.hidden`."""

    def draw(self, nodes: Tensor, fan_out: int) -> Drawn:
        """Draw up to `fan_out` in-edges of each node, or all if that is negative."""
        fan_out = (_ALL if fan_out < 0 else fan_out) if len(self.adjacency.source) else 0
        if fan_out <= kernels.ALWAYS_FLOYD:
            drawn = self._floyd(nodes, fan_out)
            if self.hidden is None:
                return drawn
            first = torch.arange(len(nodes), device=nodes.device) * fan_out
        else:
            drawn, first = self._draw_many(nodes, fan_out)
        self._hide(nodes, fan_out, drawn, first)
        return drawn

    def _hide(self, nodes: Tensor, fan_out: int, drawn: Drawn, first: Tensor) -> None:
        """Redraw the rows that have hidden edges, and correct their degrees."""
        if self.hidden is not None:
            lowest = nodes.long() * self.sources
            low, high = (torch.searchsorted(self.hidden, each) for each in (lowest, lowest + self.sources))
            self._take_cheapest(nodes, true_positions(low < high), fan_out, drawn, first)

    def _is_hidden(self, target: Tensor, edge: Tensor) -> Tensor:
        assert self.hidden is not None
        pair = target.long() * self.sources + self.adjacency.source.index_select(0, edge)
        nearest = torch.searchsorted(self.hidden, pair).clamp_(max=len(self.hidden) - 1)
        return self.hidden.index_select(0, nearest) == pair

    @staticmethod
    def _first_edges(start: Tensor, size: Tensor, fan_out: int) -> tuple[Drawn, Tensor]:
        """Take the first `fan_out` edges of each row, with no spare slots. Also return where each row's slots start."""
        sizes = size.clamp(max=fan_out)
        row, place = entries(sizes, int(to_host(sizes.sum())))
        return Drawn(start.index_select(0, row) + place, sizes.int(), size.float()), starts(sizes)

    def _floyd(self, nodes: Tensor, fan_out: int) -> Drawn:
        return self.ops.draw(self.adjacency.indptr, self.input_ids, nodes, fan_out, self.key, self.is_constrained)

    def _draw_many(self, nodes: Tensor, fan_out: int) -> tuple[Drawn, Tensor]:
        """Draw with only as many slots as each row fills. Also return where each row's slots start."""
        start, size = self._extent(nodes)
        drawn, first = self._first_edges(start, size, fan_out)
        if fan_out == _ALL:
            return drawn, first
        if self.is_constrained:
            by_floyd = torch.full_like(size, fan_out <= constrained.MAX_FLOYD_FAN_OUT, dtype=torch.bool)
        else:
            by_floyd = size >= min(_ALL, -(-fan_out * fan_out // kernels.FLOYD_SPEED_UP))
        if len(rows := true_positions((size > fan_out) & by_floyd)):
            slots = first.index_select(0, rows)[:, None] + torch.arange(fan_out, device=nodes.device)
            drawn.position.index_copy_(0, slots.view(-1), self._floyd(nodes.index_select(0, rows), fan_out).position)
        scan = self._take_cheapest if self.is_constrained else self._select
        scan(nodes, true_positions((size > fan_out) & ~by_floyd), fan_out, drawn, first)
        return drawn, first

    def _select(self, nodes: Tensor, chosen: Tensor, fan_out: int, drawn: Drawn, first: Tensor) -> None:
        """Redraw the rows `chosen` by selection sampling. Each round finds every row's next edge."""
        for rows, start, size, row, place, bits in self._scans(nodes, chosen):
            odds = high_bits(bits, 53).double() * 2.0**-53 * (size.index_select(0, row) - place)
            last, slot = torch.full_like(size, -1), first.index_select(0, rows)
            for taken in range(fan_out):
                passes = (place > last.index_select(0, row)) & (odds < fan_out - taken)
                last = size.scatter_reduce(0, row, torch.where(passes, place, _ALL), "amin")
                drawn.position.index_copy_(0, slot + taken, start + last)

    def _take_cheapest(self, nodes: Tensor, chosen: Tensor, fan_out: int, drawn: Drawn, first: Tensor) -> None:
        """Redraw the rows `chosen`: of the edges that are not hidden, take those of least random cost.

        The host's cost is `-log(u)`. That orders edges as the bits of `u` do, and these need no rounding.
        """
        for rows, start, size, row, place, bits in self._scans(nodes, chosen):
            edge, degree = start.index_select(0, row) + place, size
            cost = torch.where(size.index_select(0, row) > fan_out, -high_bits(bits, 52), 0)
            if self.hidden is not None:
                is_hidden = self._is_hidden(nodes.index_select(0, rows).index_select(0, row), edge)
                cost, degree = cost.masked_fill_(is_hidden, 1), size.index_add(0, row, -is_hidden.long())
            order = cost.argsort(stable=True)
            order = order.index_select(0, row.index_select(0, order).argsort(stable=True))
            position = torch.where(place < degree.index_select(0, row), edge.index_select(0, order), -1)
            slot, kept = first.index_select(0, rows).index_select(0, row) + place, true_positions(place < fan_out)
            drawn.position.index_copy_(0, slot.index_select(0, kept), position.index_select(0, kept))
            drawn.sizes.index_copy_(0, rows, degree.clamp(max=fan_out).int())
            drawn.degree.index_copy_(0, rows, degree.float())

    def _scans(self, nodes: Tensor, chosen: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Yield some of the rows `chosen` at a time, with their first edges and sizes.

        After those come three values for each of their edges: its row among them, its place, and its random number.
        """
        if not len(chosen):
            return
        nodes = nodes.index_select(0, chosen)
        (start, size), stream = self._extent(nodes), mix(self.key, self.input_ids.index_select(0, nodes))
        for span, row, place in pieces(size):
            yield chosen[span], start[span], size[span], row, place, mix(stream[span].index_select(0, row), place)

    def _extent(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        start = self.adjacency.indptr.index_select(0, nodes)
        return start, self.adjacency.indptr[1:].index_select(0, nodes) - start
