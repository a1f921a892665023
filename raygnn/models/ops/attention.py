"""Attention over a block's edges: scores, their softmax, and the weighted sums. All of it but the products is float32.

Scores and attention weights have the shape `[edges, heads]`. The steps are in `cpu.attention` and `device_attention`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from raygnn.models.batch import EdgeBatch, Features, IndexedRows, SparseFeatures
from raygnn.models.cpu import attention as on_cpu
from raygnn.models.cpu.pointers import is_for_numba
from raygnn.models.ops import device_attention as on_device
from raygnn.models.ops.block import Block
from raygnn.models.ops.device_layers import is_for_device
from raygnn.models.ops.products import project, projects_first

SLOT_BITS = 28
"""For dropout, an edge's id is its target's input id followed by this many bits for its place among the in-edges."""


def with_self_loops(block: Block) -> Block:
    """Return the block with a self loop before each target's edges. Edge features and weights are left out."""
    old, nodes = block.all_edges, torch.arange(block.targets + 1, dtype=torch.int32, device=block.indptr.device)
    indptr, count = block.indptr + nodes, block.edges + block.targets
    source = block.source.new_empty(count)
    source[indptr[:-1]] = nodes[:-1].to(source.dtype)
    source[torch.arange(1, block.edges + 1, device=source.device) + block.target] = block.source
    edges = EdgeBatch(indptr, source, [count], old.degree, old.source_type, old.target_type)
    return replace(block, all_edges=edges, edges=count)


def node_scores(x: Features, weight: Tensor, att: Tensor, rows: int | None = None) -> Tensor:
    """Return GAT's `(x Wᵀ) · att` as `[nodes, k, heads]`, without forming `x Wᵀ`. `att` is `[k, heads, width]`."""
    with torch.autocast(weight.device.type, enabled=False):
        folded = (att[..., None] * weight.unflatten(0, att.shape[1:])).sum(dim=2).flatten(0, 1)
        x = x.to(folded.dtype) if isinstance(x, Tensor) else x
        return project(x, folded, rows=rows).unflatten(1, att.shape[:2])


def additive_scores(block: Block, as_source: Tensor, as_target: Tensor) -> Tensor:
    """Return the sum of the scores of each edge's two ends."""
    if is_for_numba(as_source):
        return on_cpu.AdditiveScores.apply(as_source, as_target, block)
    return on_device.AdditiveScores.apply(as_source, as_target, block)


def pair_scores(block: Block, h: Tensor, as_target: Tensor, att: Tensor, slope: float) -> Tensor:
    """Return GATv2's `att · leaky_relu(h[source] + as_target[target])`. Both are `[nodes, heads, width]`."""
    if is_for_numba(h.flatten(1)):
        return on_cpu.PairScores.apply(h, as_target, att, block, slope)
    pairs = h.index_select(0, block.source).add_(as_target.index_select(0, block.target))
    return (F.leaky_relu_(pairs, slope) * att).sum(-1)


def dot_scores(block: Block, key: Tensor, query: Tensor) -> Tensor:
    """Return a transformer's `key[source] · query[target]`. Both are `[nodes, heads, width]`."""
    if is_for_numba(key.flatten(1)):
        return on_cpu.DotScores.apply(key, query, block)
    return (key.index_select(0, block.source) * query.index_select(0, block.target)).sum(-1)


def softmax(block: Block, score: Tensor) -> Tensor:
    """Normalise scores over each target's edges."""
    if is_for_numba(score):
        return on_cpu.Softmax.apply(score, block)
    return on_device.Softmax.apply(score, block)


def softmax_with_one_loop(
    looped: Block, score: Tensor, dropout: Callable[[Tensor, Tensor], Tensor] | None = None
) -> Tensor:
    """As `softmax` and then `dropout`, for a block `with_self_loops`. As in PyG, other self loops get no weight."""
    is_extra = (looped.source == looped.target).index_fill_(0, looped.indptr[:-1].long(), False)
    share = softmax(looped, score.masked_fill(is_extra[:, None], -torch.inf))
    if dropout is None:
        return share
    first_id = (looped.input_id << SLOT_BITS) - looped.indptr[:-1]
    return dropout(share, first_id.index_select(0, looped.target) + torch.arange(looped.edges, device=score.device))


def sum_by_head(block: Block, h: Tensor, share: Tensor) -> Tensor:
    """Return each target's weighted sum of `h`, which is `[nodes, heads, width]`."""
    if is_for_numba(h.flatten(1)):
        return on_cpu.HeadSums.apply(h.flatten(1), share, None, block)
    return on_device.head_sums(h.flatten(1), share, block, h.shape[1])


def projected_sum_by_head(block: Block, x: Features, weight: Tensor, share: Tensor) -> Tensor:
    """Return `sum_by_head` of `x Wᵀ`. Where that is cheaper, each head sums `x`, and only the targets are projected."""
    by_head = weight.unflatten(0, (share.shape[1], -1))
    sizes = block.targets, block.edges, by_head.shape[2], by_head.shape[1]
    if not isinstance(x, SparseFeatures) and not projects_first(len(x), *sizes):
        if is_for_numba(x):
            return on_cpu.HeadSums.apply(x, share, by_head, block)
        # A device keeps the sums for the backward pass, so they must not be larger than `x Wᵀ`.
        if is_for_device(x) and block.targets * by_head.shape[2] <= len(x) * by_head.shape[1]:
            sums = on_device.head_sums(cast(Tensor | IndexedRows, x), share, block, 1)
            # The backward pass of `bmm` would sum over all targets in a few thread blocks, ten times more slowly.
            return torch.stack(list(map(F.linear, sums.unbind(1), by_head)), dim=1).float()
    return sum_by_head(block, project(x, weight).float().unflatten(1, by_head.shape[:2]), share)


def join_heads(out: Tensor, *, concat: bool, bias: Tensor | None) -> Tensor:
    """Concatenate or average the heads of `[targets, heads, width]`, and add the bias."""
    out = out.flatten(1) if concat else out.mean(dim=1)
    return out if bias is None else out + bias
