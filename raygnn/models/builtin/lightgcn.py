"""`model.name: lightgcn`: learned embeddings, averaged with their normalised sums over the graph (He et al., 2020)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from raygnn.models.builtin.base import BuiltInModel, LayerShape, LayerwiseSize
from raygnn.models.ops.convolution import Convolution, Rows, Summing, inverse_root, sums
from raygnn.spec.errors import InputError, listing

if TYPE_CHECKING:
    from torch import Tensor

    from raygnn.models.batch import Features
    from raygnn.models.dims import ModelDims
    from raygnn.spec.model import Model


class LayerwiseLight(Summing):
    """PyG's `LGConv`, or with `skips_loops` raygnn's `LightConv`."""

    def __init__(self, layer: Any, *, skips_loops: bool) -> None:
        super().__init__(layer, None)
        self.skips_loops = skips_loops

    def message(self, x: Features, rows: Rows) -> Tensor:
        return super().message(x, rows) * self._norm(rows)

    def update(self, total: Tensor, own: Tensor, rows: Rows) -> Tensor:
        return total * self._norm(rows)

    def _norm(self, rows: Rows) -> Tensor:
        return inverse_root(rows.degree_with_loop - 1 if self.skips_loops else rows.degree)[:, None]


class LightGcn(BuiltInModel):
    has_weights = False
    joins_types = True
    between_layers = ()
    takes_relation_column = True  # It treats all relations alike.
    needs_degrees = True

    def own_class(self, model: Model, layers: int, dims: ModelDims) -> tuple[str, dict[str, Any]]:
        if dims.outputs is not None:
            raise InputError(
                "model.name: lightgcn is for tasks on links and edges. For one on nodes, choose gcn or sage"
            )
        if typed := [name for name, width in zip(dims.node_types, dims.features, strict=True) if width]:
            raise InputError(
                f"model.name: lightgcn has no weights to read features with, and {listing(map(repr, typed))} has some. "
                "Choose sage, or leave them out of the graph"
            )
        if senders := {source for source, _, _ in dims.edge_types} - {target for _, _, target in dims.edge_types}:
            raise InputError(
                f"model.name: lightgcn divides by the in-degrees of an edge's ends, and no edge leads to "
                f"{min(senders)!r}. Set graph.undirected: true"
            )
        if len(set(dims.learned)) > 1 or not dims.learned[0]:
            raise InputError("model.embeddings: lightgcn adds up those of all node types. Give them one width, above 0")
        if model.hidden not in (None, dims.learned[0]):
            raise InputError("model.hidden: lightgcn's layers are as wide as model.embeddings says. Remove one of them")
        return "raygnn:LightGCN", {"num_layers": layers, "dropout": model.dropout or 0.0}

    def layerwise_size(self, layer: LayerShape, *, learning: bool) -> LayerwiseSize:
        """A target keeps its aggregate, and the sum of the layers before."""
        return LayerwiseSize(layer.inputs, layer.inputs, layer.inputs * (2 + learning), layer.inputs)

    def layerwise(self, conv: Any) -> Convolution | None:
        from torch_geometric.nn import LGConv

        from raygnn.models.lightgcn import LightConv

        is_plain = type(conv) in (LGConv, LightConv) and conv.normalize and sums(conv)
        return LayerwiseLight(conv, skips_loops=type(conv) is LightConv) if is_plain else None


LIGHTGCN = LightGcn()
