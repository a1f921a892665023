"""`Network` runs a plain PyG module on a sampled `Batch`. Those here are for built-in models.

They use the module's parameters with fused aggregations, and each layer computes only the rows that the next needs.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raygnn.graph.compiled import compile_once
from raygnn.models.batch import Batch, Features, SparseFeatures
from raygnn.models.builtin.base import BuiltInModel
from raygnn.models.cpu import pointers
from raygnn.models.dims import ModelDims
from raygnn.models.linear_layer import LinearLayer
from raygnn.models.ops.block import Block
from raygnn.models.ops.convolution import inverse_root
from raygnn.models.ops.dropout import Dropout, compile_dropout, dropout_mask, relu_dropout_
from raygnn.models.ops.layers import run_layers
from raygnn.models.ops.products import project
from raygnn.models.trial_graph import TrialGraph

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
        """Whether features may stay where they lie: as `RowPointers` on a CPU, or as `IndexedRows` on a GPU."""
        return False

    def hidden_width(self, device: torch.device) -> int:
        """Return the widest output of a user's message-passing layers, or 0. Call it in evaluation mode."""
        return 0

    def replay_token(self) -> object | None:
        """Return None unless a CUDA graph of one training step can stand for others, as long as the token is the same.

        That needs a network whose rows depend only on their neighbours, and whose Python code has no effects. Call it
        in training mode, and before each step that is replayed. The token keeps alive any constants that a step reads.
        """
        return None

    def trial_graph(self, device: torch.device) -> TrialGraph:
        return TrialGraph(self.dims, device)

    def compile_kernels(self) -> None:
        """Compile the kernels that this network uses on a CPU, so that its first step does not."""
        compile_once(pointers.compile_kernels)
        compile_once(compile_dropout)

    def forward(self, batch: Batch) -> Encoded:
        return self.with_embeddings(batch)[0]

    def with_embeddings(self, batch: Batch) -> tuple[Encoded, Tensor]:
        """Return the outputs, and for the seeds of a task on nodes the inputs of the last layer."""
        raise NotImplementedError


class BuiltInNetwork(Network):
    @property
    def takes_indexed_rows(self) -> bool:
        return self.dims.widths == self.dims.features

    def _dropout(self, key: int | Tensor, ids: Tensor) -> Dropout | None:
        p = self.module.dropout.p
        return Dropout(p, key, ids) if self.training and p else None


class MlpNetwork(BuiltInNetwork):
    """Runs `NodeMLP`, on batches that have no edges."""

    def with_embeddings(self, batch: Batch) -> tuple[Encoded, Tensor]:
        module, out, hidden = self.module, {}, []
        for at, node_type in enumerate(self.dims.wanted):
            nodes, name = batch.nodes[node_type], str(at)
            dropout = self._dropout(batch.key_for("nodes", 0, node_type), nodes.input_id)
            if name in module.inputs:
                h = project(nodes.x, module.inputs[name].weight, module.inputs[name].bias).float()
                h = relu_dropout_(h, dropout)
                out[node_type] = module.outputs[name](h)
            else:
                h = nodes.dense
                out[node_type] = h * dropout.mask(slice(None), h.shape[1]) if dropout else h
            hidden.append(h)
        return out, hidden[0]


class HomogeneousNetwork(BuiltInNetwork):
    """Runs a built-in model's PyG class, such as `GraphSAGE`."""

    def __init__(self, model: BuiltInModel, module: nn.Module, dims: ModelDims) -> None:
        super().__init__(module, dims)
        model.prepare(module)
        self._model, self.needs_degrees = model, model.needs_degrees

    def compile_kernels(self) -> None:
        super().compile_kernels()
        compile_once(self._model.compile_kernels)

    def replay_token(self) -> object | None:
        return self._model

    def forward(self, batch: Batch) -> Encoded:
        return {0: self._run(batch.nodes[0].x, batch, range(len(self.module.convs)))}

    def with_embeddings(self, batch: Batch) -> tuple[Encoded, Tensor]:
        last, x = len(self.module.convs) - 1, batch.nodes[0].x
        x = self._run(x, batch, range(last)) if last else x
        out = self._run(x, batch, [last])
        return {0: out}, (x if isinstance(x, Tensor) else x.to_dense())[: len(out)]

    def _run(self, x: Any, batch: Batch, depths: Iterable[int]) -> Tensor:
        """Apply the layers at `depths`. Those that are `LinearLayer`s run together, at the end."""
        chain: list[LinearLayer] = []
        for depth in depths:
            conv, hops_left = self.module.convs[depth], len(self.module.convs) - 1 - depth
            block = Block.within(hops_left, batch)
            dropout = self._dropout(batch.key_for("nodes", depth), block.input_id)
            if (layers := self._model.linear_layers(conv, block)) is not None:
                chain += [*layers[:-1], replace(layers[-1], relu=True, dropout=dropout)] if hops_left else layers
            else:
                of_edges = partial(self._drop, batch.key_for("edges", depth)) if dropout else None
                x = self._model.sampled_layer(conv, x, block, of_edges)
                x = relu_dropout_(x, dropout) if hops_left else x
        return run_layers(x, chain) if chain else x

    def _drop(self, key: int | Tensor, x: Tensor, ids: Tensor) -> Tensor:
        return x * dropout_mask(ids, x.shape[1], self.module.dropout.p, key).to(x.dtype)


class DeepNetwork(HomogeneousNetwork):
    """Runs `DeepGNN`. A skip or a norm comes between a layer and its ReLU, so the layers run one at a time."""

    def _run(self, x: Any, batch: Batch, depths: Iterable[int]) -> Tensor:
        for depth in depths:
            conv, hops_left = self.module.convs[depth], len(self.module.convs) - 1 - depth
            block = Block.within(hops_left, batch)
            dropout = self._dropout(batch.key_for("nodes", depth), block.input_id)
            of_edges = partial(self._drop, batch.key_for("edges", depth)) if dropout else None
            x = _skip_and_norm(self.module, depth, x, self._model.sampled_layer(conv, x, block, of_edges))
            x = relu_dropout_(x, dropout) if hops_left else x
        return x


class LightGcnNetwork(BuiltInNetwork):
    """Runs `LightGCN`. It normalises by the degrees in the whole graph, and scales each sample's sum up."""

    needs_degrees = True

    def with_embeddings(self, batch: Batch) -> tuple[Encoded, Tensor]:
        x, layers = [nodes.dense for nodes in batch.nodes], len(self.module.convs)
        degrees = [rows.new_zeros(len(rows)) for rows in x]
        for edges in batch.edges:
            assert edges.plain_degree is not None
            degrees[edges.target_type] += edges.plain_degree
        norms = list(map(inverse_root, degrees))
        total = {at: x[at][: batch.nodes[at].hop_ends[0]] for at in self.dims.wanted}
        for depth in range(layers):
            x = self._layer(x, norms, batch, layers - 1 - depth)
            for at, nodes in enumerate(batch.nodes):
                ids = nodes.input_id[: len(x[at])] * len(x) + at
                if dropout := self._dropout(batch.key_for("nodes", depth), ids):
                    x[at] = x[at] * dropout.mask(slice(None), x[at].shape[1])
            total = {at: rows + x[at][: len(rows)] for at, rows in total.items()}
        out = {at: rows / (layers + 1) for at, rows in total.items()}
        return out, out[self.dims.wanted[0]]

    def _layer(self, x: list[Tensor], norms: list[Tensor], batch: Batch, hops: int) -> list[Tensor]:
        """Return each type's rows for the nodes within `hops` of the seeds."""
        out = [rows.new_zeros(nodes.hop_ends[hops], rows.shape[1]) for rows, nodes in zip(x, batch.nodes, strict=True)]
        for at, edges in enumerate(batch.edges):
            block, source, target = Block.within(hops, batch, at), edges.source_type, edges.target_type
            if not block.edges:
                continue
            of_target = norms[target][: block.targets] * block.sampling_ratio
            weight = norms[source].index_select(0, block.source) * of_target.index_select(0, block.target)
            weight = weight * (block.source != block.target) if source == target else weight
            arrays = block.source.long(), x[source], block.indptr.long()
            out[target] = out[target] + F.embedding_bag(
                *arrays, mode="sum", per_sample_weights=weight, include_last_offset=True
            )
        return out


class HeterogeneousNetwork(BuiltInNetwork):
    """Runs `TypedGNN`."""

    def compile_kernels(self) -> None:
        super().compile_kernels()
        compile_once(self.module.layers[0].convolution.compile_kernels)

    def with_embeddings(self, batch: Batch) -> tuple[Encoded, Tensor]:
        module, x = self.module, list[Any](nodes.x for nodes in batch.nodes)
        for node_type, linear in enumerate(module.inputs):
            x[node_type] = project(x[node_type], linear.weight, linear.bias)
        for depth, layer in enumerate(module.layers):
            out = layer.convolution.sampled_layer(layer, x, batch, len(module.layers) - 1 - depth)
            out = [_skip_and_norm(layer, node_type, x[node_type], h) for node_type, h in enumerate(out)]
            x = [
                relu_dropout_(h, self._dropout(batch.key_for("nodes", depth, node_type), nodes.input_id))
                for node_type, (h, nodes) in enumerate(zip(out, batch.nodes, strict=True))
            ]
        outputs = zip(self.dims.wanted, module.outputs, strict=True)
        return {node_type: linear(x[node_type]) for node_type, linear in outputs}, x[self.dims.wanted[0]]


def _skip_and_norm(module: Any, at: int, x: Features, out: Tensor) -> Tensor:
    """Add `module.skips[at]` of a layer's input `x` to its output, and apply `module.norms[at]`, where they exist."""
    if module.skips:
        if isinstance(skip := module.skips[at], nn.Linear):
            own = project(x, skip.weight, rows=len(out))
        else:
            rows = (x.to_dense() if isinstance(x, SparseFeatures) else x)[: len(out)]
            own = rows if isinstance(rows, Tensor) else rows.to_dense()
        out = out.float().add_(own)
    return module.norms[at](out.float()) if at < len(module.norms) else out
