"""What every aggregation works on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from raygnn.fullgraph.edges import Edges
from raygnn.fullgraph.workspace import Workspace
from raygnn.models.ops.convolution import Convolution


@dataclass(frozen=True)
class Wave:
    """The edges from some rows of the messages: the trainer's own, or those that arrive by one turn of the ring."""

    edges: Edges
    low: int
    high: int
    turn: int


@dataclass
class Tables:
    messages: Tensor
    own: Tensor
    total: Tensor
    """In the backward pass, its gradient takes its place."""
    message_gradient: Tensor
    own_gradient: Tensor
    resident: bool


class Gradients:
    """The parameters' gradients, summed over chunks. The last entry of `flat` is the loss."""

    def __init__(self, parameters: Sequence[nn.Parameter], dtype: torch.dtype) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = torch.zeros(sum(sizes) + 1, dtype=dtype, device=parameters[0].device)
        self.parts = dict(zip(parameters, self.flat.split([*sizes, 1]), strict=False))

    def add(self, parameters: Sequence[nn.Parameter], gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None:
                self.parts[parameter].view(parameter.shape).add_(gradient)


@dataclass
class Aggregation(ABC):
    """The forward pass takes the waves in order. The backward pass takes the first one last."""

    step: Convolution
    waves: list[Wave]
    tables: Tables
    input_id: Tensor
    workspace: Workspace
    returns: bool
    """Whether the messages get gradients."""

    @abstractmethod
    def forward(self, wave: int, key: int) -> None: ...

    @abstractmethod
    def backward(self, wave: int, key: int, gradients: Gradients) -> None:
        """Fill the wave's rows of `message_gradient`."""
