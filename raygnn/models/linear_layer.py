"""`LinearLayer`: a layer that is linear in a node's own row and in the sum of its neighbours' rows.

GraphSAGE, GCN and GIN are chains of these, which `ops.layers` runs. Importing this module does not import torch.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from raygnn.models.ops.block import Block
    from raygnn.models.ops.dropout import Dropout


@dataclass(frozen=True)
class Neighbors:
    """The term `(A x) Wᵀ` of a layer. `A` has an entry for each edge of `block`, which is 1 unless it is scaled."""

    block: Block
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
        return [each for each in (self.neighbors.weight if self.neighbors else None, self.root) if each is not None]
