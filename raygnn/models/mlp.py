"""`raygnn.NodeMLP`: the built-in model for `model.layers: 0`, which sees a node's own inputs and no edges."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn


class NodeMLP(nn.Module):
    """For each node type, an MLP with one hidden layer: a linear layer, ReLU, dropout and another linear layer.

    Args:
        in_channels: The input width of each node type that gets an output.
        embedding_types: The types that have no MLP. Their output is their input, a learned embedding, after dropout.
    """

    def __init__(
        self,
        in_channels: Mapping[str, int],
        hidden_channels: int,
        out_channels: int,
        dropout: float = 0.0,
        embedding_types: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.node_types = list(in_channels)
        widths = {str(at): width for at, (name, width) in enumerate(in_channels.items()) if name not in embedding_types}
        self.inputs = nn.ModuleDict({at: nn.Linear(width, hidden_channels) for at, width in widths.items()})
        self.dropout = nn.Dropout(dropout)
        self.outputs = nn.ModuleDict({at: nn.Linear(hidden_channels, out_channels) for at in widths})

    def forward(self, x_dict: Any, edge_index_dict: Any = None, edge_attr_dict: Any = None) -> Any:
        """The edges are accepted, as by the other models, and not read. For one type, a tensor may stand for a dict."""
        if isinstance(x_dict, Tensor):
            (name,) = self.node_types
            return self.forward({name: x_dict})[name]
        return {name: self._output(str(at), x_dict[name]) for at, name in enumerate(self.node_types) if name in x_dict}

    def _output(self, at: str, x: Tensor) -> Tensor:
        if at not in self.inputs:
            return self.dropout(x)
        return self.outputs[at](self.dropout(self.inputs[at](x).relu()))
