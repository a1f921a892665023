"""A PyG layer in three parts, for passes over the whole graph: message, aggregation and update.

The message and the update work row by row. A sum or GAT's attention has no parameters and can be taken in any pieces,
so `fullgraph` spreads it over chunks and trainers. Importing this module does not import torch.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from raygnn.models.ops.products import project

if TYPE_CHECKING:
    from torch import Tensor

    from raygnn.models.batch import Features


@dataclass(frozen=True)
class Rows:
    """The ids and in-degrees of a chunk's nodes."""

    input_id: Tensor
    degree: Tensor
    degree_with_loop: Tensor
    """The in-degree with exactly one self loop. Edges count by their weights if messages are weighted."""


class Convolution:
    """A layer that is not split: it is called as it is, on some targets with all of their neighbours."""

    aggregation: Literal["sum", "attention", "opaque"] = "opaque"
    loops = False
    """Whether each node has exactly one self loop, whatever the graph says."""
    skips_loops = False
    """Whether the graph's self loops are left out."""
    projects_first = False
    """Whether `message` applies the layer's linear map."""

    def __init__(self, layer: Any, arguments: dict[str, Any] | None = None) -> None:
        """`arguments` are those that the model passes to `layer`, beside `x` and `edge_index`."""
        self.layer, self.arguments = layer, arguments or {}
        self.widest = max((max(each.shape, default=1) for each in layer.parameters()), default=1)

    def message(self, x: Features, rows: Rows) -> Tensor:
        """Return what each node sends along its out-edges."""
        import torch

        assert isinstance(x, torch.Tensor)
        return x

    def own(self, x: Features, message: Tensor) -> Tensor:
        """Return what `update` needs of each target itself, beside the aggregate."""
        return message[:, :0]

    def update(self, total: Tensor, own: Tensor, rows: Rows) -> Tensor:
        """Return the layer's output from the aggregated messages."""
        return total.clone()  # The model may go on in place.


class Summing(Convolution):
    """A layer that sums its messages. Its linear map goes before the sum if that makes the messages narrower."""

    aggregation = "sum"

    def __init__(self, layer: Any, linear: Any) -> None:
        """`linear` is the part of `layer` that commutes with the sum, or None."""
        super().__init__(layer)
        self.linear = linear
        self.projects_first = linear is not None and linear.weight.shape[0] < linear.weight.shape[1]

    def message(self, x: Features, rows: Rows) -> Tensor:
        return project(x, self.linear.weight) if self.projects_first else super().message(x, rows)

    def finish(self, total: Tensor, bias: Tensor | None) -> Tensor:
        """Apply the linear map, unless `message` has, and add `bias`."""
        if not self.projects_first:
            return project(total, self.linear.weight, bias)
        return total if bias is None else total + bias


def inverse_root(degree: Tensor) -> Tensor:
    """Return `1 / sqrt(degree)`, or 0 where the degree is 0."""
    return degree.rsqrt().masked_fill_(degree == 0, 0)


def sums(layer: Any) -> bool:
    """Tell whether a PyG layer aggregates by a plain sum."""
    return layer.aggr in ("add", "sum")
