"""`model.norm` and `model.residual`, and `raygnn.DeepGNN`: the built-in homogeneous models with either."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch_geometric.nn
from torch import Tensor, nn

from raygnn.models.builtin.base import all_models
from raygnn.spec.errors import InputError, listing
from raygnn.spec.model import NORMS


def make_norms(norm: str, count: int, width: int) -> nn.ModuleList:
    """Return `count` layers for a value of `model.norm`. For `none` the list is empty."""
    if norm not in NORMS:
        raise InputError(f"There is no norm {norm!r}. Choose from: {listing(NORMS)}")
    return nn.ModuleList(nn.LayerNorm(width) for _ in range(count) if norm == "layer")


def make_skips(residual: bool, widths: Iterable[tuple[int, int]]) -> nn.ModuleList:
    """Return a residual connection for each pair of input and output widths. Without `residual` the list is empty."""
    return nn.ModuleList(
        nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)
        for inputs, outputs in widths
        if residual
    )


class DeepGNN(nn.Module):
    """The layers of a PyG model such as `GraphSAGE`. Each but the last is followed by `norm`, ReLU and dropout.

    Args:
        conv: The `model.name` whose layers it uses, such as `sage`.
        norm: `layer` for a `torch.nn.LayerNorm`, or `none`.
        residual: Whether each layer adds its input to its output, through a linear layer if their widths differ.
        settings: Further arguments of PyG's class, such as `heads`.
    """

    def __init__(
        self,
        conv: str,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int,
        dropout: float = 0.0,
        norm: str = "none",
        residual: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__()
        choices = {name: model for name, model in all_models().items() if model.pyg_class and model.between_layers}
        if (model := choices.get(conv)) is None:
            raise InputError(f"DeepGNN has no conv {conv!r}. Choose from: {listing(choices)}")
        plain = getattr(torch_geometric.nn, str(model.pyg_class))
        sizes = in_channels, hidden_channels, num_layers, out_channels
        self.convs = plain(*sizes, dropout=dropout, **model.pyg_args, **settings).convs
        widths = list(pairwise([in_channels, *[hidden_channels] * (num_layers - 1), out_channels]))
        self.skips = make_skips(residual, widths)
        self.norms = make_norms(norm, num_layers - 1, hidden_channels)
        self.dropout = nn.Dropout(dropout)
        self._takes_weights = model.uses_edge_weights
        # A pass over the whole graph stores what goes past a layer, so a skip that narrows its input comes first.
        self._skips_first = [residual and outputs < inputs for inputs, outputs in widths]

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        """As in PyG's models, only layers that multiply by `edge_weight` are given it."""
        for depth, conv in enumerate(self.convs):
            own = self.skips[depth](x) if self._skips_first[depth] else x
            x = conv(x, edge_index, edge_weight=edge_weight) if self._takes_weights else conv(x, edge_index)
            if self.skips:
                x = x + (own if self._skips_first[depth] else self.skips[depth](own))
            if depth < len(self.convs) - 1:
                x = self.dropout((self.norms[depth](x) if self.norms else x).relu())
        return x
