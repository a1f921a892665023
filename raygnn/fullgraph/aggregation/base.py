"""The interface of an aggregation, and the tables that it reads and writes."""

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
    """The edges whose messages become available together: the trainer's own, or some received from other ranks.

    Their sources are the rows from `low` up to `high` of the table of messages.
    """

    edges: Edges
    low: int
    high: int
    turn: int
    """The turn of the ring exchange by which those rows have arrived. It is 0 for the trainer's own."""


@dataclass
class Tables:
    """One layer's inputs, results and gradients on one trainer."""

    messages: Tensor
    """A row for each source: first those computed here, then those received."""
    own: Tensor
    """What each target needs of itself, apart from its neighbours' messages."""
    total: Tensor
    """Each target's aggregate. The backward pass overwrites it with its gradient."""
    message_gradient: Tensor
    own_gradient: Tensor
    resident: bool
    """Whether the tables stay on the compute device. Otherwise they are in host memory or on disk."""


class Gradients:
    """The parameters' gradients, summed over chunks. The last entry of `flat` is the loss."""

    def __init__(self, parameters: Sequence[nn.Parameter], dtype: torch.dtype, device: torch.device) -> None:
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = torch.zeros(sum(sizes) + 1, dtype=dtype, device=device)
        self.parts = dict(zip(parameters, self.flat.split([*sizes, 1]), strict=False))

    def add(self, parameters: Sequence[nn.Parameter], gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None:
                self.parts[parameter].view(parameter.shape).add_(gradient)


@dataclass
class Aggregation(ABC):
    """Reduces the messages along a layer's edges into `tables.total`, wave by wave.

    The forward pass takes the waves in order. The backward pass takes the first one, the trainer's own, last.
    """

    step: Convolution
    waves: list[Wave]
    tables: Tables
    input_id: Tensor
    workspace: Workspace
    returns: bool
    """Whether the messages need gradients, which are then sent back to the ranks that computed them."""

    @abstractmethod
    def forward(self, wave: int, key: int) -> None: ...

    @abstractmethod
    def backward(self, wave: int, key: int, gradients: Gradients) -> None:
        """Fill the wave's rows of `message_gradient`."""
