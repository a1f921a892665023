"""Runs a chain of `LinearLayer`s: as fused functions where the device has kernels for them, or else in torch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raygnn.models.batch import Features, SparseFeatures
from raygnn.models.cpu.layers import run_fused
from raygnn.models.cpu.pointers import is_for_numba
from raygnn.models.linear_layer import LinearLayer, Neighbors
from raygnn.models.ops.device_layers import is_for_device, run_on_device
from raygnn.models.ops.dropout import relu_dropout_
from raygnn.models.ops.products import project, projects_first, weighted_sum


def run_layers(x: Features, layers: Sequence[LinearLayer]) -> Tensor:
    """Apply `layers` in turn. The result may be changed in place, unless the last layer has a ReLU."""
    count, run = _fusable(x, layers)
    if count:
        *hidden, last = layers[:count]
        out = run(x, [*hidden, replace(last, relu=False, dropout=None)])
        out = relu_dropout_(out, last.dropout) if last.relu else out
    else:
        out = _in_torch(x, layers[0])
    return run_layers(out, rest) if (rest := layers[max(1, count) :]) else out


def _fusable(x: Features, layers: Sequence[LinearLayer]) -> tuple[int, Callable[[Any, list[LinearLayer]], Tensor]]:
    """Return how many of the first layers one fused function can apply, and that function."""
    if is_for_device(x):
        return len(list(takewhile(lambda each: _is_fixed(each) and _reads_edges(each), layers))), run_on_device
    return len(layers) * (is_for_numba(x) and all(map(_is_fixed, layers))), run_fused


def _is_fixed(layer: LinearLayer) -> bool:
    """Tell whether a layer learns no weights of edges, and has its others in float32."""
    has_learned_edges = layer.neighbors is not None and any(each.requires_grad for each in layer.neighbors.factors)
    return not has_learned_edges and all(each.dtype == torch.float32 for each in layer.weights)


def _reads_edges(layer: LinearLayer) -> bool:
    return layer.neighbors is not None and layer.neighbors.block.neighbor_sum is None


def _in_torch(x: Features, layer: LinearLayer) -> Tensor:
    x = x if isinstance(x, Tensor | SparseFeatures) else x.to_dense()
    if layer.neighbors is None:
        assert layer.root is not None
        out = project(x, layer.root, layer.bias, layer.rows)
    elif layer.root is not None:
        out = _neighbors_in_torch(x, layer.neighbors) + project(x, layer.root, layer.bias, layer.rows)
    else:
        out = _neighbors_in_torch(x, layer.neighbors)
        out = out if layer.bias is None else out + layer.bias
    return relu_dropout_(out, layer.dropout) if layer.relu else out


def _neighbors_in_torch(x: Tensor | SparseFeatures, term: Neighbors) -> Tensor:
    """Return `A x Wᵀ`, multiplied in the cheaper order."""
    block, stored = term.block, term.block.neighbor_sum

    def propagate(h: Tensor) -> Tensor:
        if stored is not None:
            total = stored if isinstance(stored, Tensor) else stored.to_dense()
        else:
            total = weighted_sum(h, block.indptr, block.source, _edge_weight(term))
        if term.own_weight is None:
            return total
        return total.addcmul(h[: block.targets], term.own_weight.to(h.dtype).view(-1, 1))

    outputs, inputs = term.weight.shape
    if isinstance(x, SparseFeatures):
        assert stored is None
    elif stored is not None or not projects_first(len(x), block.targets, block.edges, inputs, outputs):
        return F.linear(propagate(x), term.weight)
    return propagate(project(x, term.weight))


def _edge_weight(term: Neighbors) -> Tensor | None:
    if term.scale is None:
        return term.edge_weight
    scale = term.scale.index_select(0, term.block.target)
    return scale if term.edge_weight is None else scale * term.edge_weight
