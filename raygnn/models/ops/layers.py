"""The mathematics of the built-in layers, on a `Block`, with the parameters of PyG's own layers.

With every neighbour sampled, each equals the PyG layer on the whole graph.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raygnn.models.ops.block import Block, Features, project, weighted_sum

Dropout = Callable[[Tensor, Tensor], Tensor]
"""Takes rows of values, and an id for each row."""
SLOT_BITS = 28


def sage(conv: Any, x: Features, block: Block, dropout: Dropout) -> Tensor:
    mean = block.mean_weight
    return block.convolve(x, conv.lin_l.weight, mean) + project(x, conv.lin_r.weight, conv.lin_l.bias, block.targets)


def gcn(conv: Any, x: Features, block: Block, dropout: Dropout) -> Tensor:
    """As in PyG, every node has exactly one self loop, whatever the graph says."""
    degree, stored = block.all_edges.plain_degree, block.all_edges.weight
    assert degree is not None
    is_weighted = degree.dim() == 2
    norm = gcn_norm(degree.sum(dim=1) if is_weighted else degree + 1)
    own = norm[: block.targets]
    weight = (own * block.sampling_ratio).index_select(0, block.target) * norm.index_select(0, block.source)
    weight, own_weight = weight * (block.source != block.target), own.square()
    if is_weighted:
        assert stored is not None
        weight, own_weight = weight * stored[: block.edges], own * degree[: block.targets, 1] * own
    return block.convolve(x, conv.lin.weight, weight, own_weight) + conv.bias


def gcn_norm(degree: Tensor) -> Tensor:
    """`degree` counts the self loop. It is 0 where all of a node's edges have the weight 0."""
    return degree.rsqrt().masked_fill_(degree == 0, 0)


def gin(conv: Any, x: Features, block: Block, dropout: Dropout) -> Tensor:
    first, second = conv.nn.lins
    weight = block.sampling_ratio.index_select(0, block.target)
    return second((block.convolve(x, first.weight, weight, 1 + conv.eps) + first.bias).relu_())


def gat(conv: Any, x: Features, block: Block, dropout: Dropout) -> Tensor:
    """Attention over the sampled edges and, as in PyG, exactly one self loop. It is always in float32."""
    heads, width, source, target = conv.heads, conv.out_channels, block.source, block.target
    h = project(x, conv.lin.weight).float().view(-1, heads, width)
    own = h[: block.targets]
    as_source, as_target = (h * conv.att_src).sum(-1), (own * conv.att_dst).sum(-1)
    own_score = F.leaky_relu(as_source[: block.targets] + as_target, conv.negative_slope)
    score = F.leaky_relu(as_source.index_select(0, source) + as_target.index_select(0, target), conv.negative_slope)
    score = score.masked_fill((source == target)[:, None], -torch.inf)

    spread = target.long()[:, None].expand_as(score)
    top = own_score.detach().scatter_reduce(0, spread, score.detach(), "amax")
    own_share, share = (own_score - top).exp(), (score - top.index_select(0, target)).exp()
    total = own_share.index_add(0, target, share)

    # An edge is named by its target and its place in that target's sample. Place 0 is the self loop.
    own_id = block.input_id << SLOT_BITS
    place = torch.arange(1, block.edges + 1, device=h.device) - block.indptr.index_select(0, target)
    own_share, share = dropout(own_share, own_id), dropout(share, own_id.index_select(0, target) + place)

    out = (sums_by_head(h, block, share) + own_share[..., None] * own) / total[..., None]
    return (out.flatten(1) if conv.concat else out.mean(dim=1)) + conv.bias


def gat_between_types(conv: Any, x: Features, own: Features, block: Block) -> Tensor:
    """Without self loops. `own` has the targets' type."""
    shape, target = (-1, conv.heads, conv.out_channels), block.target
    h = project(x, conv.lin_src.weight).float().view(shape)
    as_target = (project(own, conv.lin_dst.weight, rows=block.targets).float().view(shape) * conv.att_dst).sum(-1)
    score = (h * conv.att_src).sum(-1).index_select(0, block.source) + as_target.index_select(0, target)
    if block.all_edges.attr is not None:
        score = score + (conv.lin_edge(block.all_edges.attr[: block.edges]).float().view(shape) * conv.att_edge).sum(-1)
    score = F.leaky_relu(score, conv.negative_slope)
    spread, nothing = target.long()[:, None].expand_as(score), torch.zeros_like(as_target)
    top = nothing.scatter_reduce(0, spread, score.detach(), "amax", include_self=False)
    share = (score - top.index_select(0, target)).exp()
    return sums_by_head(h, block, share / nothing.index_add(0, target, share).index_select(0, target)).flatten(1)


def sums_by_head(h: Tensor, block: Block, share: Tensor) -> Tensor:
    heads, rows = h.shape[1], h.flatten(0, 1)
    sums = [
        weighted_sum(rows, block.indptr, block.source * heads + at, share[:, at].contiguous()) for at in range(heads)
    ]
    return torch.stack(sums, dim=1)
