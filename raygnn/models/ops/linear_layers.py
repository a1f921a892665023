"""`LinearLayer`: a layer that is linear in a node's own row and in the sum of its neighbours' rows.

GraphSAGE, GCN and GIN are chains of these. On a CPU a chain runs as one fused function, and elsewhere in plain torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from raygnn.device_ops.selection import uses_numba
from raygnn.models.batch import Features, SparseFeatures
from raygnn.models.ops.dropout import Dropout, relu_dropout_
from raygnn.models.ops.pointers import DTYPES, RowPointers
from raygnn.models.ops.products import project, projects_first, weighted_sum

if TYPE_CHECKING:
    from raygnn.models.ops.block import Block


@dataclass(frozen=True)
class Neighbors:
    """The term `(A x) Wᵀ` of a layer. `A` has an entry for each edge of `block`, which is 1 unless it is scaled."""

    block: "Block"
    weight: Tensor
    edge_weight: Tensor | None = None
    scale: Tensor | None = None
    """A factor for all the edges of each target."""
    own_weight: Tensor | None = None
    """What is added to the diagonal of `A`: one number, or one for each target."""

    @property
    def factors(self) -> list[Tensor]:
        return [each for each in (self.edge_weight, self.scale, self.own_weight) if each is not None]


@dataclass(frozen=True)
class LinearLayer:
    """Computes `neighbors + x Rᵀ + b` for the first `rows` nodes, where `R` is `root`. Either term may be missing.

    If the block has a `neighbor_sum`, that stands for the sum over its edges, with their weights and scale.
    """

    rows: int
    neighbors: Neighbors | None = None
    root: Tensor | None = None
    bias: Tensor | None = None
    relu: bool = False
    dropout: Dropout | None = None
    """It follows the ReLU, and needs one."""

    @property
    def weights(self) -> list[Tensor]:
        return [each for each in (self.neighbors and self.neighbors.weight, self.root) if each is not None]


def run_layers(x: Features, layers: Sequence[LinearLayer]) -> Tensor:
    """Apply `layers` in turn. The result may be changed in place, unless the last layer has a ReLU."""
    from raygnn.models.ops.layers_on_cpu import run_fused

    first, *rest = layers
    if not all(_can_fuse(x, each) for each in layers):
        out = _in_torch(x, first)
        return run_layers(out, rest) if rest else out
    assert not isinstance(x, SparseFeatures)
    *hidden, last = layers
    out = run_fused(x, [*hidden, replace(last, relu=False, dropout=None)])
    return relu_dropout_(out, last.dropout) if last.relu else out


def is_for_numba(x: Features) -> bool:
    """Tell whether the CPU's kernels can read `x`."""
    if isinstance(x, Tensor):
        return x.dim() == 2 and x.dtype in DTYPES and x.layout == torch.strided and uses_numba(x.device)
    return isinstance(x, RowPointers)


def _can_fuse(x: Features, layer: LinearLayer) -> bool:
    has_learned_edges = layer.neighbors is not None and any(each.requires_grad for each in layer.neighbors.factors)
    return is_for_numba(x) and not has_learned_edges and all(each.dtype == torch.float32 for each in layer.weights)


def _in_torch(x: Features, layer: LinearLayer) -> Tensor:
    x = x.to_dense() if isinstance(x, RowPointers) else x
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
