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

    def draw(
        self, indptr: Tensor, input_ids: Tensor, nodes: Tensor, fan_out: int, key: int | Tensor, odd: bool
    ) -> Drawn:
        """Draw `fan_out` in-edges of each node by Floyd's algorithm, or all of them if there are no more. -1 has none.

        The random fractions have 53 bits. `odd` sets the last, which gives the fractions of `sampling.constrained`
        in place of those of `sampling.kernels`.
        """
        start, place = indptr.index_select(0, nodes.clamp(min=0))[:, None], torch.arange(fan_out, device=nodes.device)
        size = indptr.index_select(0, nodes + 1)[:, None] - start
        limit, stream = size - fan_out + place, mix(key, input_ids.index_select(0, nodes.clamp(min=0)))[:, None]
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

    def layer_inputs(
        self,
        x: Tensor,
        index: Tensor | None,
        indptr: Tensor,
        source: Tensor,
        edge_weight: Tensor | None,
        scale: Tensor | None,
        own_weight: Tensor | None,
        root: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        """Return each target's sum of its sources' rows and, with `root`, its own row beside that.

        With `index`, node `i` has the row `x[index[i]]`. The three factors are those of `Neighbors`.
        """
        x = _rows(x, index)
        total = _sums(x, indptr, source, edge_weight)
        if scale is not None:
            total *= scale[:, None]
        if own_weight is not None:
            total.addcmul_(x[: len(total)], own_weight[:, None])
        return (torch.cat([total, x[: len(total)]], dim=1) if root else total).to(dtype)

    def layer_inputs_gradient_(
        self,
        out: Tensor,
        gradient: Tensor,
        indptr: Tensor,
        source: Tensor,
        edge_weight: Tensor | None,
        scale: Tensor | None,
        own_weight: Tensor | None,
        activation: Tensor | None,
        factor: float,
    ) -> Tensor:
        """Take the gradient of `layer_inputs` back to its `x`, and write that to `out`.

        Given the `activation`, which is that `x`, also go back through the `relu_dropout_` that made it, whose scale is
        `factor`. An activation is positive exactly where it passed both, so no mask needs to be saved.
        """
        of_sum, *of_root = gradient.float().split(out.shape[1], dim=1)
        bounds, target, order = transposed(indptr, source, len(out))
        weight = None if edge_weight is None else edge_weight.index_select(0, order)
        total = _sums(of_sum if scale is None else of_sum * scale[:, None], bounds, target, weight)
        if own_weight is not None:
            total[: len(of_sum)].addcmul_(of_sum, own_weight[:, None])
        for each in of_root:
            total[: len(each)] += each
        return out.copy_(total if activation is None else total.mul_(factor).masked_fill_(activation <= 0, 0))

    def head_sums(self, x: Tensor, index: Tensor | None, indptr: Tensor, source: Tensor, share: Tensor) -> Tensor:
        """Return `[targets, heads, width]`: the sums of `x` over each target's edges, weighted by `[edges, heads]`.

        `x` is `[nodes, heads, width]`, or `[nodes, 1, width]` if all heads read the same values.
        """
        rows, parts = _rows(x, index).flatten(0, 1), x.shape[1]
        sums = [_sums(rows, indptr, source * parts + at % parts, each) for at, each in enumerate(share.unbind(1))]
        return torch.stack(sums, dim=1)

    def head_sums_gradient_(
        self, out: Tensor, gradient: Tensor, indptr: Tensor, source: Tensor, share: Tensor
    ) -> Tensor:
        """Take the gradient of `head_sums` back to its `x`, and write that to `out`."""
        bounds, target, order = transposed(indptr, source, len(out))
        rows, heads, total = gradient.flatten(0, 1), share.shape[1], out.float().zero_()
        for at, each in enumerate(share.index_select(0, order).unbind(1)):
            total[:, at % out.shape[1]] += _sums(rows, bounds, target * heads + at, each)
        return out.copy_(total)

    def edge_dots(self, x: Tensor, index: Tensor | None, source: Tensor, y: Tensor, target: Tensor) -> Tensor:
        """Return `[edges, heads]`: the dot products of `x[source]`, with `x` as for `head_sums`, and `y[target]`."""
        x, out = _rows(x, index), y.new_empty(len(source), y.shape[1])
        for at in range(y.shape[1]):
            for part in (slice(first, first + len(x)) for first in range(0, len(source), max(1, len(x)))):
                products = x[:, at % x.shape[1]].index_select(0, source[part])  # No larger than a head of `x`.
                out[part, at] = products.mul_(y[:, at].index_select(0, target[part])).sum(dim=1)
        return out

    def dropout_mask(self, ids: Tensor, width: int, p: float, key: int | Tensor) -> Tensor:
        """Return a mask with a row for each id. Each entry is 0 with probability `p`, and `1 / (1 - p)` otherwise."""
        words = torch.arange(-(-width // LANES), device=ids.device)
        lanes = mix(mix(key, ids)[:, None], words).view(torch.int16)[:, :width]
        return (lanes >= dropout_threshold(p)).float().mul_(1 / (1 - p))

    def relu_dropout_(self, x: Tensor, ids: Tensor, p: float, key: int | Tensor) -> Tensor:
        """Apply a ReLU and then `dropout_mask` to `x`, in place."""
        return x.relu_().mul_(self.dropout_mask(ids, x.shape[1], p, key)) if p else x.relu_()


def transposed(indptr: Tensor, source: Tensor, sources: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the same edges in CSR form by source: the `indptr`, each edge's target, and its earlier position.

    A backward pass that sums along these needs no atomic adds, so it gives the same bits every time.
    """
    ordered, order = source.sort(stable=True)
    nodes = torch.arange(sources + 1, dtype=source.dtype, device=source.device)
    return torch.searchsorted(ordered, nodes), torch.searchsorted(indptr[1:], order, right=True), order


def _rows(x: Tensor, index: Tensor | None) -> Tensor:
    return (x if index is None else x.index_select(0, index)).float()


def _sums(rows: Tensor, indptr: Tensor, source: Tensor, weight: Tensor | None) -> Tensor:
    weight = None if weight is None else weight.contiguous()
    return F.embedding_bag(source, rows, indptr, mode="sum", per_sample_weights=weight, include_last_offset=True)
