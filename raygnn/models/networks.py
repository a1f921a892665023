"""A network runs a plain PyG module on a `Batch`. These are the built-in ones, on the fused and layer-trimmed path."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raygnn.models.batch import Batch
from raygnn.models.dims import ModelDims
from raygnn.models.ops import layers
from raygnn.models.ops.block import Block, Features, project
from raygnn.models.ops.dropout import dropout_mask
from raygnn.models.ops.sage_stack import sage_stack
from raygnn.models.trial_graph import TrialGraph
from raygnn.sampling.kernels import derive_key

Encoded = dict[int, Tensor]
"""By node type, a row for each of the batch's seeds."""


class Network(nn.Module):
    needs_degrees = False

    def __init__(self, module: nn.Module, dims: ModelDims) -> None:
        super().__init__()
        self.module: Any = module
        self.dims = dims

    @property
    def plain(self) -> nn.Module:
        """The module, with `forward(x, edge_index)` if it needs no more than that."""
        return self.module

    def trial_graph(self, device: torch.device) -> TrialGraph:
        return TrialGraph(self.dims, device)

    def forward(self, batch: Batch) -> Encoded:
        return self.with_embeddings(batch)[0]

    def with_embeddings(self, batch: Batch) -> tuple[Encoded, Tensor]:
        """Return also the inputs of the last layer, for the seeds of a task on nodes."""
        raise NotImplementedError

    def _drop(self, key: int, x: Tensor, ids: Tensor) -> Tensor:
        p = self.module.dropout.p
        return x * dropout_mask(ids, x.shape[1], p, key).to(x.dtype) if self.training and p else x


class BuiltIn(Network):
    """PyG's `GraphSAGE`, `GCN`, `GAT` or `GIN`."""

    def __init__(self, name: str, module: nn.Module, dims: ModelDims) -> None:
        super().__init__(module, dims)
        self.needs_degrees, self._is_sage = name == "gcn", name == "sage"
        self._layer = getattr(layers, name)

    def forward(self, batch: Batch) -> Encoded:
        x = batch.nodes[0].x
        if self._is_sage and isinstance(x, Tensor) and x.device.type == "cpu" and not x.requires_grad:
            keys = [derive_key(batch.key, "nodes", depth) for depth in range(len(self.module.convs))]
            return {0: sage_stack(self.module.convs, batch, self.module.dropout.p if self.training else 0.0, keys)}
        return {0: self._layer_by_layer(batch)[0]}

    def with_embeddings(self, batch: Batch) -> tuple[Encoded, Tensor]:
        out, x = self._layer_by_layer(batch)
        return {0: out}, (x if isinstance(x, Tensor) else x.to_dense())[: len(out)]

    def _layer_by_layer(self, batch: Batch) -> tuple[Tensor, Features]:
        x = batch.nodes[0].x
        for depth, conv in enumerate(self.module.convs):
            hops_left = len(self.module.convs) - 1 - depth
            block = Block.within(hops_left, batch)
            out = self._layer(conv, x, block, partial(self._drop, derive_key(batch.key, "edges", depth)))
            if hops_left:
                x = self._drop(derive_key(batch.key, "nodes", depth), out.relu_(), block.input_id)
        return out, x


class Typed(Network):
    """`TypedGNN`."""

    def with_embeddings(self, batch: Batch) -> tuple[Encoded, Tensor]:
        module, x = self.module, list[Any](nodes.x for nodes in batch.nodes)
        for node_type, linear in enumerate(module.inputs):
            x[node_type] = project(x[node_type], linear.weight, linear.bias)
        for depth, layer in enumerate(module.layers):
            out = self._layer(layer, x, batch, len(module.layers) - 1 - depth)
            x = [
                self._drop(derive_key(batch.key, "nodes", depth, node_type), h.relu(), nodes.input_id[: len(h)])
                for node_type, (h, nodes) in enumerate(zip(out, batch.nodes, strict=True))
            ]
        outputs = zip(self.dims.wanted, module.outputs, strict=True)
        return {node_type: linear(x[node_type]) for node_type, linear in outputs}, x[self.dims.wanted[0]]

    def _layer(self, layer: Any, x: list[Features], batch: Batch, hops_left: int) -> list[Tensor]:
        roots = [(root.weight, root.bias) for root in layer.roots]
        if layer.conv == "rgcn":
            (conv,) = layer.convs
            roots = [(conv.root.t(), conv.bias)] * len(x)
            weights = (
                conv.weight if conv.comp is None else (conv.comp @ conv.weight.flatten(1)).unflatten(1, conv.root.shape)
            )
        out = [
            project(h, *root, nodes.hop_ends[hops_left]) for h, root, nodes in zip(x, roots, batch.nodes, strict=True)
        ]
        for at, edges in enumerate(batch.edges):
            block, source, target = Block.within(hops_left, batch, at), edges.source_type, edges.target_type
            if block.edges == 0:
                continue
            if layer.conv == "gat":
                term = layers.gat_between_types(layer.convs[at], x[source], x[target], block)
            else:
                weight = weights[at].t() if layer.conv == "rgcn" else layer.convs[at].lin_l.weight
                term = block.convolve(x[source], weight, block.mean_weight)
            if edges.attr is not None:
                linear, shares = layer.edge_linears[str(at)], F.pad(edges.attr[: block.edges], (0, 1), value=1)
                mean = shares.new_zeros(block.targets, shares.shape[1])
                mean.index_add_(0, block.target, shares * block.mean_weight[:, None])
                term = term + F.linear(mean[:, :-1], linear.weight) + mean[:, -1:] * linear.bias
            out[target] = out[target] + term
        return out
