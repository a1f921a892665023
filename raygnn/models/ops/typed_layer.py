"""One layer of `TypedGNN` on a sampled batch.

An edge type with fewer edges than targets is computed edge by edge. All such types share one gather of their inputs and
one sum of their messages, so a graph with hundreds of relations costs what its edges do, not relations times nodes.
An edge type with a relation column is always one term, which its convolution computes.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raygnn.models.batch import Batch, Features, IndexedRows, SparseFeatures
from raygnn.models.ops.block import Block
from raygnn.models.ops.products import project


def typed_layer(layer: Any, x: Sequence[Features], batch: Batch, hops_left: int) -> list[Tensor]:
    """Return the outputs of the `TypedLayer` for each type's nodes within `hops_left` of the seeds."""
    roots = zip(x, layer.convolution.sampled_roots(layer, len(x)), batch.nodes, strict=True)
    out = [project(h, weight, bias, nodes.hop_ends[hops_left]).float() for h, (weight, bias), nodes in roots]
    blocks = {at: Block.within(hops_left, batch, at) for at, each in enumerate(batch.edges) if each.hop_ends[hops_left]}
    rare = {at: block for at, block in blocks.items() if _is_by_edge(block, x)}
    term = layer.convolution.sampled_terms(layer) if len(rare) < len(blocks) else None
    for at, block in blocks.items():
        source, target = block.all_edges.source_type, block.all_edges.target_type
        if term is not None and at not in rare:
            out[target].add_(term(at, x[source], x[target], block))
        if block.all_edges.attr is not None:
            out[target].add_(edge_feature_term(layer.edge_linears[str(at)], block.all_edges.attr, block))
    if rare:
        _add_by_edge(layer, x, rare, out)
    return out


def _is_by_edge(block: Block, x: Sequence[Features]) -> bool:
    ends = x[block.all_edges.source_type], x[block.all_edges.target_type]
    is_rare = block.edges < block.targets and block.all_edges.relation is None
    return is_rare and not any(isinstance(each, SparseFeatures) for each in ends)


def _add_by_edge(layer: Any, x: Sequence[Features], blocks: Mapping[int, Block], out: list[Tensor]) -> None:
    sources = _rows(x, {at: (block.all_edges.source_type, block.source) for at, block in blocks.items()})
    targets = {at: (block.all_edges.target_type, block.target) for at, block in blocks.items()}
    own = _rows(x, targets) if layer.convolution.reads_targets else {}
    messages = layer.convolution.sampled_messages(layer)
    for node_type, index in _by_node_type(targets).items():
        rows = torch.cat([messages(at, sources[at], own.get(at), blocks[at]) for at in index])
        out[node_type].index_add_(0, torch.cat(list(index.values())).long(), rows.float())


def _rows(x: Sequence[Any], wanted: Mapping[int, tuple[int, Tensor]]) -> dict[int, Tensor]:
    """For each edge type, return the rows of `x` at a node type and an index. Each node type is gathered once."""
    found: dict[int, Tensor] = {}
    for node_type, index in _by_node_type(wanted).items():
        h, joined = x[node_type], torch.cat(list(index.values()))
        if isinstance(h, Tensor):
            rows = h.index_select(0, joined.long())
        else:
            rows = (h[joined] if isinstance(h, IndexedRows) else h.select(joined.numpy())).to_dense()
        found |= zip(index, rows.split([len(each) for each in index.values()]), strict=True)
    return found


def _by_node_type(wanted: Mapping[int, tuple[int, Tensor]]) -> dict[int, dict[int, Tensor]]:
    grouped = defaultdict[int, dict[int, Tensor]](dict)
    for edge_type, (node_type, index) in wanted.items():
        grouped[node_type][edge_type] = index
    return grouped


def edge_feature_term(linear: Any, attr: Tensor, block: Block) -> Tensor:
    """Return the mean of a linear layer on each target's edges, which is that layer of their mean.

    A column of ones leaves out the bias where a target has no edges.
    """
    shares = F.pad(attr[: block.edges], (0, 1), value=1)
    mean = shares.new_zeros(block.targets, shares.shape[1])
    mean.index_add_(0, block.target, shares * block.mean_weight[:, None])
    return F.linear(mean, torch.cat([linear.weight, linear.bias[:, None]], dim=1))
