"""Draws one hop of LABOR on a device: the very edges, in the very order, that `sampling.labor` draws."""

from dataclasses import dataclass

import torch
from torch import Tensor

from raygnn.device_ops.hashing import high_bits, mix
from raygnn.device_ops.with_torch import Drawn
from raygnn.sampling import labor
from raygnn.training.data.device.drawing import Drawing, pieces
from raygnn.training.data.device.ragged import starts, true_positions

_LOW = 2**32 - 1


@dataclass(frozen=True)
class LaborDrawing(Drawing):
    """How one shard samples one edge type by LABOR."""

    source_ids: Tensor
    """The input ids of the source type."""
    hub_degree: int

    def draw(self, nodes: Tensor, fan_out: int) -> Drawn:
        if fan_out <= 0 or not len(self.adjacency.source):
            return super().draw(nodes, fan_out)
        start, size = self._extent(nodes)
        drawn, first = self._first_edges(start, size, fan_out)
        self._hide(nodes, fan_out, drawn, first)
        longest, candidates = labor.hub_limits(fan_out, self.hub_degree)
        is_hub = size > longest
        if self.hidden is not None:
            is_hub &= labor.MOST_HIDDEN_SHARE * (size - drawn.degree.long()) <= size
        for rows, hubs in ((true_positions((size > fan_out) & ~is_hub), False), (true_positions(is_hub), True)):
            counts = torch.full_like(rows, candidates) if hubs else size.index_select(0, rows)
            for span, row, index in pieces(counts):
                own = rows[span]
                targets = nodes.index_select(0, own)
                place, is_out = self._candidates(targets, row, index) if hubs else (index, index < 0)
                edge = start.index_select(0, own).index_select(0, row) + place
                if self.hidden is not None:
                    is_out |= self._is_hidden(targets.index_select(0, row), edge)
                kept = torch.arange(fan_out, device=nodes.device)
                best = self._by_variate(row, edge, is_out).index_select(
                    0, (starts(counts[span])[:, None] + kept).view(-1)
                )
                position = torch.where(is_out.index_select(0, best), -1, edge.index_select(0, best))
                drawn.position.index_copy_(0, (first.index_select(0, own)[:, None] + kept).view(-1), position)
                drawn.sizes.index_copy_(0, own, (position >= 0).view(-1, fan_out).sum(1, dtype=torch.int32))
        return drawn

    def _candidates(self, hubs: Tensor, row: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """Return the place of each hub's `index`-th candidate in its row, and whether it was drawn before."""
        bits = mix(mix(~self.key, self.input_ids.index_select(0, hubs)).index_select(0, row), index)
        place = ((high_bits(bits, 52).double() + 0.5) * 2.0**-52 * self._extent(hubs)[1].index_select(0, row)).long()
        return place, _earlier_equals(row << 32 | place & _LOW) > 0

    def _by_variate(self, row: Tensor, edge: Tensor, is_out: Tensor) -> Tensor:
        """Return the order of the edges by row and then by variate, with those that are out last in their row."""
        ids = self.source_ids.index_select(0, self.adjacency.source.index_select(0, edge)) & _LOW
        row = 2 * row + is_out
        variate = high_bits(mix(self.key, _earlier_equals(row << 32 | ids) << 32 | ids), labor.VARIATE_BITS)
        return (row << labor.VARIATE_BITS | variate).argsort(stable=True)


def _earlier_equals(values: Tensor) -> Tensor:
    """Return, for each value, the number of equal ones before it."""
    ordered, order = values.sort(stable=True)
    counts = torch.arange(len(values), device=values.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(counts).index_copy_(0, order, counts)
