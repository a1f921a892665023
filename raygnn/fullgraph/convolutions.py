"""A PyG layer in three parts: a message for each node, an aggregation over edges, and an update of each target.

The first and the last work row by row. For the four known layers the aggregation has no parameters and can be
taken in any pieces, and a linear layer goes before it where that makes the messages narrower.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import MLP, GATConv, GCNConv, GINConv, Linear, SAGEConv

from raygnn.models.ops.block import Features, project
from raygnn.models.ops.layers import gcn_norm


@dataclass(frozen=True)
class Rows:
    """What is known of a chunk's nodes."""

    input_id: Tensor
    degree: Tensor
    degree_with_loop: Tensor
    """With exactly one self loop, and by weight where messages are weighted."""


class Convolution:
    """Any layer. It runs as it is, on some targets and all of their neighbours."""

    aggregation: Literal["sum", "attention", "opaque"] = "opaque"
    loops = False
    """Whether each node has exactly one self loop, whatever the graph says."""
    projects_first = False

    def __init__(self, layer: Any, arguments: dict[str, Any]) -> None:
        self.layer, self.arguments = layer, arguments
        self.widest = max((max(each.shape, default=1) for each in layer.parameters()), default=1)

    def message(self, x: Features, rows: Rows) -> Tensor:
        assert isinstance(x, Tensor)
        return x

    def own(self, x: Features, message: Tensor) -> Tensor:
        """What a target needs of itself, beside the aggregate."""
        return message[:, :0]

    def update(self, total: Tensor, own: Tensor, rows: Rows) -> Tensor:
        return total.clone()  # The model may go on in place.


class Summing(Convolution):
    aggregation = "sum"

    def __init__(self, layer: Any, linear: Any) -> None:
        """`linear` commutes with the sum."""
        super().__init__(layer, {})
        self.linear = linear
        self.projects_first = linear is not None and linear.weight.shape[0] < linear.weight.shape[1]

    def message(self, x: Features, rows: Rows) -> Tensor:
        return project(x, self.linear.weight) if self.projects_first else super().message(x, rows)

    def _finish(self, total: Tensor, bias: Tensor | None) -> Tensor:
        if not self.projects_first:
            return F.linear(total, self.linear.weight, bias)
        return total if bias is None else total + bias


class Gcn(Summing):
    loops = True

    def message(self, x: Features, rows: Rows) -> Tensor:
        return super().message(x, rows) * gcn_norm(rows.degree_with_loop)[:, None]

    def update(self, total: Tensor, own: Tensor, rows: Rows) -> Tensor:
        return self._finish(total * gcn_norm(rows.degree_with_loop)[:, None], self.layer.bias)


class Sage(Summing):
    def own(self, x: Features, message: Tensor) -> Tensor:
        return project(x, self.layer.lin_r.weight) if self.projects_first else message

    def update(self, total: Tensor, own: Tensor, rows: Rows) -> Tensor:
        total = total / rows.degree.clamp(min=1)[:, None] if self.layer.aggr == "mean" else total
        return self._finish(total, self.linear.bias) + (own if self.projects_first else self.layer.lin_r(own))


class Gin(Summing):
    def __init__(self, layer: Any) -> None:
        steps = list(layer.nn) if type(layer.nn) is nn.Sequential else [layer.nn]
        if type(mlp := layer.nn) is MLP and len(mlp.lins) == 2 and mlp.plain_last and mlp.act is not None:
            steps = [mlp.lins[0], mlp.act, mlp.lins[1]] if isinstance(mlp.norms[0], nn.Identity) else steps
        is_linear = type(steps[0]) in (nn.Linear, Linear)
        super().__init__(layer, steps[0] if is_linear else None)
        self._rest = steps[is_linear:]

    def own(self, x: Features, message: Tensor) -> Tensor:
        return message

    def update(self, total: Tensor, own: Tensor, rows: Rows) -> Tensor:
        x = total + (1 + self.layer.eps) * own
        x = x if self.linear is None else self._finish(x, self.linear.bias)
        for step in self._rest:
            x = step(x)
        return x


class Gat(Convolution):
    """For each head, a message ends with its score as a source, and a total with the sum of the weights."""

    aggregation, loops, projects_first = "attention", True, True

    def message(self, x: Features, rows: Rows) -> Tensor:
        h = project(x, self.layer.lin.weight).float().unflatten(1, (self.layer.heads, -1))
        return torch.cat([h, (h * self.layer.att_src).sum(-1, keepdim=True)], dim=-1).flatten(1)

    def own(self, x: Features, message: Tensor) -> Tensor:
        return (message.unflatten(1, (self.layer.heads, -1))[..., :-1] * self.layer.att_dst).sum(-1)

    def update(self, total: Tensor, own: Tensor, rows: Rows) -> Tensor:
        total = total.unflatten(1, (self.layer.heads, -1))
        out = total[..., :-1] / total[..., -1:]
        out = out.flatten(1) if self.layer.concat else out.mean(dim=1)
        return out if self.layer.bias is None else out + self.layer.bias


def convolution(layer: Any, arguments: dict[str, Any]) -> Convolution:
    """`arguments` are those of its call, beside `x` and `edge_index`."""
    kind, sums = type(layer), layer.aggr in ("add", "sum")
    has_hooks = any(each._forward_pre_hooks or each._forward_hooks for each in layer.modules())
    if all(value is None for value in arguments.values()) and layer.flow == "source_to_target" and not has_hooks:
        if kind is GCNConv and sums and layer.normalize and layer.add_self_loops and not layer.improved:
            return Gcn(layer, layer.lin)
        is_plain = kind is SAGEConv and layer.root_weight and not (layer.normalize or layer.project)
        if is_plain and (sums or layer.aggr == "mean"):
            return Sage(layer, layer.lin_l)
        if kind is GINConv and sums:
            return Gin(layer)
        is_plain = kind is GATConv and layer.add_self_loops and layer.lin is not None and not layer.residual
        if is_plain and sums and layer.att_src.requires_grad >= layer.att_dst.requires_grad:
            return Gat(layer, {})
    return Convolution(layer, arguments)
