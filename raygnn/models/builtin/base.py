"""`BuiltInModel`: all that raygnn knows of one `model.name`.

The planner and the driver ask a model what it accepts and how large its tables are, and they have no torch. So the
modules in this folder import torch only inside the methods that compute.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, cast

from raygnn.models.ops.convolution import Convolution
from raygnn.spec.registry import MODELS, look_up

if TYPE_CHECKING:
    from torch import Tensor

    from raygnn.models.batch import Features
    from raygnn.models.builtin.heterogeneous import HeteroConvolution
    from raygnn.models.dims import ModelDims
    from raygnn.models.linear_layer import LinearLayer
    from raygnn.models.ops.block import Block
    from raygnn.spec.model import Model

EdgeDropout = Callable[["Tensor", "Tensor"], "Tensor"]
"""Applies the model's dropout to rows of values, given an id for each row. A row's mask depends only on its id."""


@dataclass(frozen=True)
class LayerShape:
    """The widths of one layer, and its place in the model."""

    inputs: int
    outputs: int
    heads: int
    is_first: bool
    is_last: bool
    is_sparse: bool
    """Whether its inputs are sparse features."""

    @property
    def all_heads(self) -> int:
        """The width of all attention heads together. Hidden layers concatenate them, and the last averages them."""
        return self.outputs * (self.heads if self.is_last else 1)


@dataclass(frozen=True)
class LayerwiseSize:
    """What one layer takes in a pass over the whole graph, in float32 values for each node."""

    message: int
    """The width of what a node sends to its neighbours."""
    per_source: int
    """Stored for each node that sends a message."""
    per_target: int
    """Stored for each node whose output is computed."""
    per_edge: int
    """The cost of one edge: the message's width for a plain sum, and more for more work. Only `raygnn plan` uses it."""
    is_constant: bool = False
    """Whether the aggregate has no parameters, and so is computed once for all epochs."""


class BuiltInModel:
    """A model that a job can name. A subclass overrides what differs from a layer that sums its neighbours.

    The module that is trained and saved is PyG's own. `sampled_layer` and `layerwise` are faster ways to compute the
    same function from its parameters.
    """

    # What it accepts.

    pyg_class: str | None = None
    """The class in `torch_geometric.nn` for homogeneous graphs. It takes the arguments of PyG's `BasicGNN`."""
    pyg_args: Mapping[str, Any] = {}
    """Further arguments of that class, the same for every job. They are saved in model.json, so must be JSON values."""
    settings: tuple[str, ...] = ()
    """The optional keys of the job's `model` that it takes: `heads`, `bases`. They become arguments too."""
    between_layers: tuple[str, ...] = ("norm", "residual")
    """Which of these two keys it takes. With either, `raygnn.DeepGNN` stands for `pyg_class`, and holds its `convs`."""
    heterogeneous: HeteroConvolution | None = None
    """Its layer in `TypedGNN`, if it supports heterogeneous graphs and edge features."""
    has_weights = True
    """If not, its inputs are learned embeddings, whose width `model.hidden` may give, and `own_class` is its module."""
    joins_types = False
    """Whether it treats all node types and edge types as one, so that it needs no `heterogeneous`."""
    takes_relation_column = False
    """Whether it reads `EdgeBatch.relation`. If not, each relation of a table is stored as an edge type of its own."""
    uses_edge_weights = False
    """Whether `pyg_class` multiplies each message by its edge's weight."""
    needs_degrees = False
    """Whether `sampled_layer` reads `EdgeBatch.plain_degree`, which the loader must then fetch."""
    attends_to_self_loop = False
    """Whether a node's self loop is in one softmax with its neighbours, and so counts for more in a small sample."""

    first_sum: Literal["mean", "sum", "normalized"] | None = None
    """The aggregate of its neighbours' features that the first layer starts from, if that has no parameters.

    `normalized` is the sum under PyG's `gcn_norm`, with the self loop and any edge weights.
    """
    grows_with_neighbours = False
    """Whether more neighbours give a larger output, as with a maximum. It then predicts by sampling too."""

    # Its tables in a pass over the whole graph, in float32 values. The memory of a sampled step is measured.

    keeps_own_row = True
    """Whether a target needs its own input again, after its neighbours have been summed."""

    def layerwise_size(self, layer: LayerShape, *, learning: bool) -> LayerwiseSize:
        """Return what the layer takes in a pass over the whole graph. It follows from what `layerwise` returns."""
        is_constant = learning and layer.is_first and not layer.is_sparse
        width = layer.inputs if is_constant else layer.outputs if layer.is_sparse else min(layer.inputs, layer.outputs)
        own = self.keeps_own_row * width * (2 if learning and not is_constant else 1)
        varying = 0 if is_constant else width
        return LayerwiseSize(width, varying, width + own, varying, is_constant)

    # How it computes.

    def own_class(self, model: Model, layers: int, dims: ModelDims) -> tuple[str, dict[str, Any]] | None:
        """Return the import path and the arguments of its module, if that is neither `pyg_class` nor `TypedGNN`."""
        return None

    def prepare(self, module: Any) -> None:
        """Adjust the PyG module after it has been built for a trainer."""

    def compile_kernels(self) -> None:
        """Compile any Numba kernels that it uses beside those of `LinearLayer`."""

    def linear_layers(self, conv: Any, block: Block) -> list[LinearLayer] | None:
        """Describe PyG's layer `conv` as one or more `LinearLayer`s, or return None if it is not of that form.

        This takes the place of `sampled_layer`, and is faster, since all layers of the model then run as one.
        """
        return None

    def sampled_layer(self, conv: Any, x: Features, block: Block, dropout: EdgeDropout | None) -> Tensor:
        """Compute PyG's layer `conv` for the targets of `block`. With all neighbours sampled, the two are equal.

        `x` has a row for each source, and the targets are its first rows. ReLU is applied to the result in place, so
        clone a result that autograd has saved for the backward pass.
        """
        from raygnn.models.ops.layers import run_layers

        layers = self.linear_layers(conv, block)
        assert layers is not None, "A model defines linear_layers or sampled_layer"
        return run_layers(x, layers)

    def layerwise(self, conv: Any) -> Convolution | None:
        """Split a PyG layer into message, aggregation and update, or return None if it is not this model's.

        Users' models get this too, for each of their layers. A layer that no model splits is called as it is.
        """
        return None


def model_named(name: str) -> BuiltInModel:
    return cast(BuiltInModel, look_up(MODELS, name))


def all_models() -> dict[str, BuiltInModel]:
    return {name: model_named(name) for name in MODELS}


def heterogeneous_models() -> list[str]:
    """Return the names of the models that support heterogeneous graphs and edge features."""
    return [name for name, model in all_models().items() if model.heterogeneous]
