"""The operations in plain torch, for any device. They define what the Triton kernels must compute.

None of them waits for the device: the size of every result is known beforehand. Sampling therefore works in *slots*. A
row has a slot for each neighbour that it may draw, and a slot that stays empty holds -1.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from raygnn.device_ops.hashing import LANES, dropout_threshold, high_bits, mix

UNSEEN = 2**31 - 1
"""The entry of a relabelling table for a node that is not in the subgraph. Other entries are the nodes' indices."""
RANK_BITS = 32
"""A rank counts the filled slots so far in its low bits, and above these the new nodes so far."""


class Drawn(NamedTuple):
    """The edges that were drawn for some target nodes."""

    position: Tensor
    """For each slot, row after row, an edge's position in the graph's CSR arrays."""
    sizes: Tensor
    """The number of each row's slots that are filled, in int32."""
    degree: Tensor
    """The number of edges that each row could have drawn, in float32."""


class TorchOps:
    """Sampling, relabelling, aggregation and dropout."""

    launched: frozenset[str] = frozenset()
    """The names of the Triton kernels that have run. Only the subclass has any."""

    def draw(self, indptr: Tensor, input_ids: Tensor, nodes: Tensor, fan_out: int, key: int, odd: bool) -> Drawn:
        """Draw `fan_out` in-edges of each node by Floyd's algorithm, or all of them if there are no more.

        The random fractions have 53 bits. `odd` sets the last, which gives the fractions of `sampling.constrained`
        in place of those of `sampling.kernels`.
        """
        start = indptr.index_select(0, nodes)[:, None]
        size, place = indptr[1:].index_select(0, nodes)[:, None] - start, torch.arange(fan_out, device=nodes.device)
        limit, stream = size - fan_out + place, mix(key, input_ids.index_select(0, nodes))[:, None]
        picks = ((high_bits(mix(stream, limit), 53) | int(odd)).double() * 2.0**-53 * (limit + 1)).long()
        for at in range(1, fan_out):
            repeated = (picks[:, :at] == picks[:, at : at + 1]).any(dim=1)
            picks[:, at] = torch.where(repeated, limit[:, at], picks[:, at])
        position = torch.where(place < size, start + torch.where(size > fan_out, picks, place), -1)
        return Drawn(position.flatten(), size[:, 0].clamp(max=fan_out).int(), size[:, 0].float())

    def claim(self, neighbours: Tensor, position: Tensor, table: Tensor, known: int, out: Tensor, first: int) -> None:
        """Write the drawn edges' sources to the slots of `out` from `first` on, and mark new nodes in `table`.

        A node that is not among the subgraph's `known` nodes is marked with `known` plus the first slot that has it.
        """
        filled, slots = position >= 0, torch.arange(len(position), dtype=torch.int32, device=out.device)
        source = neighbours.index_select(0, position.clamp(min=0))
        out[first : first + len(position)] = torch.where(filled, source, -1)
        table.scatter_reduce_(0, source.long(), torch.where(filled, slots + (known + first), UNSEEN), "amin")

    def rank(self, source: Tensor, table: Tensor, known: int) -> tuple[Tensor, Tensor]:
        """After `claim`, return each slot's entry in `table`, and the ranks up to and including each slot."""
        entry = torch.where(source >= 0, table.index_select(0, source.clamp(min=0)), -1)
        is_new = entry == torch.arange(known, known + len(source), device=source.device)
        return entry, ((is_new.long() << RANK_BITS) + (source >= 0)).cumsum(0)

    def relabel(
        self, source: Tensor, entry: Tensor, ranks: Tensor, table: Tensor, known: int, edges: int, added: int
    ) -> tuple[Tensor, Tensor]:
        """Return the filled slots' sources as indices in the subgraph, and the new nodes, which `table` also gets.

        `edges` and `added` are the two counts of the last rank. New nodes are numbered in the order of their slots.
        """
        slots = torch.arange(known, known + len(source), device=source.device)
        number = known - 1 + (ranks >> RANK_BITS).int()
        index = torch.where(entry < known, entry, number.index_select(0, (entry - known).clamp(min=0)))
        firsts = torch.nonzero_static(entry == slots, size=added).view(-1)
        new = source.index_select(0, firsts)
        table.index_copy_(0, new.long(), number.index_select(0, firsts))
        return index.index_select(0, torch.nonzero_static(source >= 0, size=edges).view(-1)), new

    def mean_and_own(
        self, x: Tensor, index: Tensor | None, indptr: Tensor, source: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """Return `[mean of the sources' rows, own row]` for each target. With `index`, node `i` has `x[index[i]]`."""
        x = (x if index is None else x.index_select(0, index)).float()
        mean = F.embedding_bag(source, x, indptr, mode="mean", include_last_offset=True)
        return torch.cat([mean, x[: len(mean)]], dim=1).to(dtype)

    def mean_and_own_gradient(
        self, gradient: Tensor, indptr: Tensor, source: Tensor, activation: Tensor, scale: float
    ) -> Tensor:
        """Take the gradient of `mean_and_own(activation)` back through it, and through the `relu_dropout_` before it.

        An activation is positive exactly where it passed both the ReLU and the dropout, so no mask needs to be saved.
        """
        of_mean, of_own = gradient.float().chunk(2, dim=1)
        bounds, after_target = transposed(indptr, source, len(activation))
        shares = of_mean / indptr.diff().clamp(min=1)[:, None]
        total = F.embedding_bag(after_target - 1, shares, bounds, mode="sum", include_last_offset=True)
        total[: len(of_own)] += of_own
        return torch.where(activation > 0, total * scale, 0).to(gradient.dtype)

    def dropout_mask(self, ids: Tensor, width: int, p: float, key: int) -> Tensor:
        """Return a mask with a row for each id. Each entry is 0 with probability `p`, and `1 / (1 - p)` otherwise."""
        words = torch.arange(-(-width // LANES), device=ids.device)
        lanes = mix(mix(key, ids)[:, None], words).view(torch.int16)[:, :width]
        return (lanes >= dropout_threshold(p)).float().mul_(1 / (1 - p))

    def relu_dropout_(self, x: Tensor, ids: Tensor, p: float, key: int) -> Tensor:
        """Apply a ReLU and then `dropout_mask` to `x`, in place."""
        return x.relu_().mul_(self.dropout_mask(ids, x.shape[1], p, key)) if p else x.relu_()


def transposed(indptr: Tensor, source: Tensor, sources: int) -> tuple[Tensor, Tensor]:
    """Return the same edges in CSR form by source: the `indptr`, and 1 more than each edge's target.

    A backward pass that sums along these needs no atomic adds, so it gives the same bits every time.
    """
    ordered, edge = source.sort(stable=True)
    nodes = torch.arange(sources + 1, dtype=source.dtype, device=source.device)
    return torch.searchsorted(ordered, nodes), torch.searchsorted(indptr, edge, right=True)
