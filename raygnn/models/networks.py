"""`Network` runs a plain PyG module on a sampled `Batch`. The two here are for built-in models.

They use the module's parameters with fused aggregations, and each layer computes only the rows that the next needs.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raygnn.graph.compiled import compile_once
from raygnn.models.batch import Batch, Features
from raygnn.models.builtin.base import BuiltInModel
from raygnn.models.dims import ModelDims
from raygnn.models.ops.block import Block
from raygnn.models.ops.dropout import dropout_mask
from raygnn.models.ops.products import project
from raygnn.models.trial_graph import TrialGraph
from raygnn.sampling.kernels import derive_key

Encoded = dict[int, Tensor]
"""A network's outputs: for each node type, a row for each of the batch's seeds."""


class Network(nn.Module):
    """The interface that a trainer calls, whatever the model. `module` is the PyG module whose weights are saved."""

    needs_degrees = False
    """Whether batches must have `EdgeBatch.plain_degree`."""

    def __init__(self, module: nn.Module, dims: ModelDims) -> None:
        super().__init__()
        self.module: Any = module
        self.dims = dims

    @property
    def plain(self) -> nn.Module:
        """The module, wrapped to take `forward(x, edge_index)` if it needs no more than that."""
        return self.module

    @property
    def takes_indexed_rows(self) -> bool:
        """Whether batches may have `NodeBatch.x_index`."""
        return False

    def trial_graph(self, device: torch.device) -> TrialGraph:
        return TrialGraph(self.dims, device)

    def compile_kernels(self) -> None:
        """Compile the kernels that this network uses on a CPU, so that its first step does not."""

    def forward(self, batch: Batch) -> Encoded:
        return self.with_embeddings(batch)[0]

    def with_embeddings(self, batch: Batch) -> tuple[Encoded, Tensor]:
        """Return the outputs, and for the seeds of a task on nodes the inputs of the last layer."""
        raise NotImplementedError

    def _drop(self, key: int, x: Tensor, ids: Tensor) -> Tensor:
        p = self.module.dropout.p
        return x * dropout_mask(ids, x.shape[1], p, key).to(x.dtype) if self.training and p else x


class HomogeneousNetwork(Network):
    """Runs a built-in model's PyG class, such as `GraphSAGE`."""

    def __init__(self, model: BuiltInModel, module: nn.Module, dims: ModelDims) -> None:
        super().__init__(module, dims)
        model.prepare(module)
        self._model, self.needs_degrees = model, model.needs_degrees

    @property
    def takes_indexed_rows(self) -> bool:
        return self.dims.widths == self.dims.features

    def compile_kernels(self) -> None:
        compile_once(self._model.compile_kernels)

    def forward(self, batch: Batch) -> Encoded:
        x, out = batch.nodes[0].x, None
        if isinstance(x, Tensor) and not x.requires_grad:
            out = self._model.fused_forward(self.module, batch, self.module.dropout.p if self.training else 0.0)
        return {0: self._layer_by_layer(batch)[0] if out is None else out}

    def with_embeddings(self, batch: Batch) -> tuple[Encoded, Tensor]:
        out, x = self._layer_by_layer(batch)
        return {0: out}, (x if isinstance(x, Tensor) else x.to_dense())[: len(out)]

    def _layer_by_layer(self, batch: Batch) -> tuple[Tensor, Features]:
        x = batch.nodes[0].features
        for depth, conv in enumerate(self.module.convs):
            hops_left = len(self.module.convs) - 1 - depth
            block = Block.within(hops_left, batch)
            out = self._model.sampled_layer(conv, x, block, partial(self._drop, derive_key(batch.key, "edges", depth)))
            if hops_left:
                x = self._drop(derive_key(batch.key, "nodes", depth), out.relu_(), block.input_id)
        return out, x


class HeterogeneousNetwork(Network):
    """Runs `TypedGNN`."""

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
        roots, aggregate = layer.convolution.sampled_roots(layer, len(x)), layer.convolution.sampled_terms(layer)
        out = [
            project(h, weight, bias, nodes.hop_ends[hops_left])
            for h, (weight, bias), nodes in zip(x, roots, batch.nodes, strict=True)
        ]
        for at, edges in enumerate(batch.edges):
            block, source, target = Block.within(hops_left, batch, at), edges.source_type, edges.target_type
            if block.edges == 0:
                continue
            term = aggregate(at, x[source], x[target], block)
            if edges.attr is not None:
                # The mean of a linear layer is that layer of the mean. The column of ones leaves out the bias where a
                # target has no edges.
                linear, shares = layer.edge_linears[str(at)], F.pad(edges.attr[: block.edges], (0, 1), value=1)
                mean = shares.new_zeros(block.targets, shares.shape[1])
                mean.index_add_(0, block.target, shares * block.mean_weight[:, None])
                term = term + F.linear(mean[:, :-1], linear.weight) + mean[:, -1:] * linear.bias
            out[target] = out[target] + term
        return out
