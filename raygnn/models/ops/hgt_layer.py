"""PyG's `HGTConv`, at a cost that follows the edges however many types there are.

PyG transforms every source's key and value for every edge type. Here an edge type's two matrices are applied on the
targets' side, to the query and to the weighted sum of values, and only for targets that have an edge of that type.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import softmax

from raygnn.models.batch import Batch, EdgeBatch
from raygnn.models.ops import attention
from raygnn.models.ops.block import Block
from raygnn.models.ops.products import project
from raygnn.models.ops.typed_layer import edge_feature_term

Edges = Mapping[int, tuple[Tensor, Tensor]]
"""By the index of each edge type that has edges: their sources, and their targets in ascending order."""


def hgt_layer(layer: Any, x: Sequence[Any], batch: Batch, hops_left: int) -> list[Tensor]:
    """Return the outputs of the `TypedLayer` for each type's nodes within `hops_left` of the seeds."""
    blocks = {at: Block.within(hops_left, batch, at) for at, each in enumerate(batch.edges) if each.hop_ends[hops_left]}
    edges = {at: (block.source, block.target) for at, block in blocks.items()}
    out = hgt_conv(layer.convs[0], x, [nodes.hop_ends[hops_left] for nodes in batch.nodes], edges)
    for at, block in blocks.items():
        if (attr := block.all_edges.attr) is not None:
            out[block.all_edges.target_type].add_(edge_feature_term(layer.edge_linears[str(at)], attr, block))
    return out


def hgt_conv(conv: Any, x: Sequence[Tensor], counts: Sequence[int], edges: Edges) -> list[Tensor]:
    """Compute `conv` for the first `counts` nodes of each type. A type that it has no output for keeps its input."""
    width, (keys, queries, values) = conv.out_channels, (list[Tensor]() for _ in range(3))
    for name, h, count in zip(conv.node_types, x, counts, strict=True):
        linear = conv.kqv_lin.lins[name]
        parts = zip(linear.weight.split(width), linear.bias.split(width), (None, count, None), strict=True)
        for found, (weight, bias, rows) in zip((keys, queries, values), parts, strict=True):
            found.append(project(h, weight, bias, rows).float().view(-1, conv.heads, width // conv.heads))
    with torch.autocast(x[0].device.type, enabled=False):
        totals = _attend(conv, keys, queries, values, edges).split(list(counts))
    out = []
    for name, h, total in zip(conv.node_types, x, totals, strict=True):
        own = h[: len(total)].float()
        if name in conv.dst_node_types:
            out.append(own.lerp(conv.out_lin.lins[name](F.gelu(total)).float(), conv.skip[name].sigmoid()))
        else:
            out.append(own.clone())
    return out


def _attend(conv: Any, keys: list[Tensor], queries: list[Tensor], values: list[Tensor], edges: Edges) -> Tensor:
    """Return each target's sum of messages, with one softmax over its edges of all types. Node types are joined."""
    query = _joined(queries)
    total = query.new_zeros(len(query), conv.out_channels)
    if not edges:
        return total
    first_source, first_target = (
        dict(zip(conv.node_types, accumulate(map(len, each), initial=0), strict=False)) for each in (keys, queries)
    )
    sources, pairs = [], []
    for place, (at, (source, target)) in enumerate(edges.items()):
        source_type, _, target_type = conv.edge_types[at]
        sources.append(source + first_source[source_type])
        pairs.append(target.long() + (place * len(total) + first_target[target_type]))
    # This block has a row for each pair of an edge type and a target that has edges of that type.
    source, (pair, size) = torch.cat(sources).int(), torch.cat(pairs).unique_consecutive(return_counts=True)
    target, rows_of_type = pair % len(total), (pair // len(total)).bincount().tolist()
    indptr = F.pad(size.cumsum(0), (1, 0)).int()
    block = Block(EdgeBatch(indptr, source, [len(source)], size, 0, 0), len(target), len(source), target)

    heads, width = query.shape[1:]
    used = torch.tensor(list(edges), device=query.device)
    for_keys, for_values = (
        each.weight.view(heads, -1, width, width).index_select(1, used) for each in (conv.k_rel, conv.v_rel)
    )
    prior = torch.cat([conv.p_rel["__".join(conv.edge_types[at])] for at in edges]).t() / width**0.5

    def by_edge_type(h: Tensor, weights: Tensor) -> Tensor:
        """Multiply each head of each row by the matrix of its edge type."""
        parts = zip(h.split(rows_of_type), weights.unbind(1), strict=True)
        return torch.cat([(part.transpose(0, 1) @ weight).transpose(0, 1) for part, weight in parts]).contiguous()

    query = by_edge_type(query.index_select(0, target), for_keys.mT * prior[..., None, None])
    score = attention.dot_scores(block, _joined(keys), query)
    share = softmax(score, target.index_select(0, block.target), num_nodes=len(total))
    messages = by_edge_type(attention.sum_by_head(block, _joined(values), share), for_values)
    return total.index_add_(0, target, messages.flatten(1))


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
