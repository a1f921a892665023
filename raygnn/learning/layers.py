"""The mathematics of the built-in layers, on a `Block`, with the parameters of PyG's own layers.

With every neighbour sampled, each equals the PyG layer on the whole graph.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raygnn.learning.block import Block, Features, project, weighted_sum

Dropout = Callable[[Tensor, Tensor], Tensor]
"""Takes rows of values, and an id for each row."""
SLOT_BITS = 28


def sage(conv: Any, x: Features, block: Block, dropout: Dropout) -> Tensor:
    mean = (1 / block.sample_size).index_select(0, block.target)
    return block.convolve(x, conv.lin_l.weight, mean) + project(x, conv.lin_r.weight, conv.lin_l.bias, block.targets)


def gcn(conv: Any, x: Features, block: Block, dropout: Dropout) -> Tensor:
    """As in PyG, every node has exactly one self loop, whatever the graph says."""
    assert block.all_edges.plain_degree is not None
    norm = (block.all_edges.plain_degree + 1).rsqrt()
    own = norm[: block.targets]
    weight = (own * block.sampling_ratio).index_select(0, block.target) * norm.index_select(0, block.source)
    return block.convolve(x, conv.lin.weight, weight * (block.source != block.target), own.square()) + conv.bias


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

    rows = h.view(-1, width)
    sums = [
        weighted_sum(rows, block.indptr, source * heads + head, share[:, head].contiguous()) for head in range(heads)
    ]
    out = (torch.stack(sums, dim=1) + own_share[..., None] * own) / total[..., None]
    return (out.flatten(1) if conv.concat else out.mean(dim=1)) + conv.bias
