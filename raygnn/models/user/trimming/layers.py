"""PyG's common layers on a block, with raygnn's fused kernels.

Each computes what PyG's layer does on the sampled subgraph. Unlike in the built-in models, no sum is scaled up to
estimate the whole graph's, and `GCNConv` normalises by the degrees in the subgraph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric import nn as pyg

from raygnn.graph.compiled import compile_once
from raygnn.models.batch import Features
from raygnn.models.cpu import attention_kernels
from raygnn.models.linear_layer import LinearLayer, Neighbors
from raygnn.models.ops import attention
from raygnn.models.ops.block import Block
from raygnn.models.ops.convolution import sums
from raygnn.models.ops.dropout import Dropout, relu_dropout_
from raygnn.models.ops.layers import run_layers
from raygnn.models.ops.products import project, weighted_sum
from raygnn.models.user.trimming.subgraph import dense, first_rows

LINEARS = nn.Linear, pyg.Linear


@dataclass(frozen=True)
class Deferred:
    """A result that is not computed yet, so that the operations after it can join the same fused function.

    It is `layers` applied to `x`, and then any ReLU and dropout. Without layers, those overwrite `x`.
    """

    x: Features
    layers: tuple[LinearLayer, ...] = ()
    relu: bool = False
    dropout: Dropout | None = None

    def run(self) -> Tensor:
        out = run_layers(self.x, self.layers) if self.layers else dense(self.x)
        return relu_dropout_(out, self.dropout) if self.relu else out


def computed(value: Any) -> Any:
    return value.run() if isinstance(value, Deferred) else value


def chained(x: Features | Deferred, *layers: LinearLayer) -> Deferred:
    """Return `layers` applied to `x`."""
    if not (isinstance(x, Deferred) and x.layers):
        return Deferred(computed(x), layers)
    return Deferred(x.x, (*x.layers[:-1], replace(x.layers[-1], relu=x.relu, dropout=x.dropout), *layers))


@dataclass(frozen=True)
class LayerInputs:
    """What a message-passing layer is called with."""

    source: Features | Deferred
    target: Features | None
    """The targets' inputs, or None if they are the first of the sources'."""
    block: Block
    on_edges: Tensor | None
    """The layer's `edge_weight` or `edge_attr`. It may have more rows than the block has edges."""
    wider: Callable[[], Block]
    """Returns the edges into the block's sources."""
    dropout: Callable[[float, Tensor, Tensor], Tensor]
    """Applies dropout at some rate to rows of values, given an id for each row."""

    @property
    def edge_weight(self) -> Tensor | None:
        return None if self.on_edges is None else self.on_edges[: self.block.edges].view(-1)

    def ends(self) -> tuple[Features, Features]:
        """Return the inputs of the sources and of the targets."""
        source = computed(self.source)
        return source, first_rows(source, self.block.targets) if self.target is None else self.target


def can_fuse(layer: Any, arguments: Sequence[str]) -> bool:
    """Tell whether `fused` covers a layer that is given these optional `arguments`."""
    if type(layer) not in _LAYERS or layer.flow != "source_to_target" or "forward" in vars(layer):
        return False
    has_plain_parts = all(type(part) in LINEARS for name, part in layer.named_children() if name.startswith("lin"))
    aggregates = sums(layer) or (layer.aggr == "mean" and type(layer) in (pyg.SAGEConv, pyg.GraphConv))
    if type(layer) in (pyg.GATConv, pyg.GATv2Conv) and layer.lin_edge is not None and "edge_attr" in arguments:
        return False
    return has_plain_parts and aggregates and set(arguments) <= {"edge_weight", "edge_attr"}


def reads_sources_edges(layer: Any) -> bool:
    """Tell whether a fused layer needs the weights of the edges into its sources too, for their degrees."""
    return type(layer) is pyg.GCNConv and bool(layer.normalize)


def plain_sum(layer: Any) -> str | None:
    """Return `mean` or `sum` if a fused layer without edge weights needs only that of its neighbours' inputs."""
    if type(layer) not in (pyg.SAGEConv, pyg.GraphConv, pyg.GINConv) or getattr(layer, "project", False):
        return None
    return "sum" if sums(layer) else "mean"


def compile_kernels_for(module: nn.Module) -> None:
    """Compile the kernels of attention that a module's fused layers use on a CPU."""
    for kind in {type(each) for each in module.modules()} & {pyg.GATConv, pyg.GATv2Conv}:
        compile_once(partial(attention_kernels.compile_kernels, pairs=kind is pyg.GATv2Conv))


def fused(layer: Any, inputs: LayerInputs) -> Tensor | Deferred:
    """Compute a layer for the targets of a block."""
    return _LAYERS[type(layer)](layer, inputs)


def _sum_and_root(conv: Any, inputs: LayerInputs, linear: Any, root: Any) -> Deferred:
    block, root_weight = inputs.block, None if root is None else root.weight
    total = Neighbors(block, linear.weight, inputs.edge_weight, None if sums(conv) else block.inverse_size)
    if inputs.target is None or root is None:
        return chained(inputs.source, LinearLayer(block.targets, total, root_weight, linear.bias))
    neighbors = chained(inputs.source, LinearLayer(block.targets, total, bias=linear.bias)).run()
    return Deferred(neighbors + project(inputs.target, root.weight))


def _sage(conv: Any, inputs: LayerInputs) -> Tensor | Deferred:
    if conv.project:
        source, target = inputs.ends()
        inputs = replace(inputs, source=project(source, conv.lin.weight, conv.lin.bias).relu_(), target=target)
    out = _sum_and_root(conv, inputs, conv.lin_l, conv.lin_r if conv.root_weight else None)
    return F.normalize(out.run(), dim=-1) if conv.normalize else out


def _graph_conv(conv: Any, inputs: LayerInputs) -> Deferred:
    return _sum_and_root(conv, inputs, conv.lin_rel, conv.lin_root)


def _gcn(conv: Any, inputs: LayerInputs) -> Deferred:
    block = inputs.block
    total = _normalised(conv, inputs) if conv.normalize else Neighbors(block, conv.lin.weight, inputs.edge_weight)
    return chained(inputs.source, LinearLayer(block.targets, total, bias=conv.bias))


def _normalised(conv: Any, inputs: LayerInputs) -> Neighbors:
    """Return the sum under PyG's `gcn_norm` of the whole subgraph."""
    block, wider, given = inputs.block, inputs.wider(), inputs.on_edges
    weight = torch.ones(wider.edges, device=wider.source.device) if given is None else given.view(-1).float()
    loop = weight.new_full((wider.targets,), conv.add_self_loops * (2 if conv.improved and given is not None else 1))
    if conv.add_self_loops:
        is_loop = wider.source == wider.target
        loop = loop if given is None else loop.index_put((wider.target[is_loop],), weight[is_loop])
        weight = weight.masked_fill(is_loop, 0)
    norm = loop.index_add(0, wider.target, weight).pow(-0.5)
    norm = norm.masked_fill(norm == torch.inf, 0)
    own, of_edges = norm[: block.targets], weight[: block.edges] * norm.index_select(0, block.source)
    return Neighbors(block, conv.lin.weight, of_edges, own, own * loop[: block.targets] * own)


def _gin(conv: Any, inputs: LayerInputs) -> Tensor | Deferred:
    """The sum joins the first linear layer of the layer's network, if that begins with one."""
    block, steps = inputs.block, _steps_of(conv.nn)
    if inputs.target is not None or type(steps[0]) not in LINEARS:
        (source, target), total = inputs.ends(), dense(block.neighbor_sum)
        if total is None:
            total = weighted_sum(dense(source), block.indptr, block.source, None)
        return conv.nn(total + (1 + conv.eps) * dense(target))
    neighbors = Neighbors(block, steps[0].weight, own_weight=1 + conv.eps)
    out: Any = chained(inputs.source, LinearLayer(block.targets, neighbors, bias=steps[0].bias))
    for step in steps[1:]:
        if isinstance(out, Deferred) and type(step) is nn.ReLU:
            out = replace(out, relu=True)
        elif isinstance(out, Deferred) and type(step) in LINEARS:
            out = chained(out, LinearLayer(block.targets, root=step.weight, bias=step.bias))
        else:
            out = step(computed(out))
    return out


def _steps_of(network: Any) -> list[Any]:
    """Return the modules that a network applies in turn, or else the network itself."""
    if type(network) is nn.Sequential and len(network):
        return list(network)
    is_plain = type(network) is pyg.MLP and network.plain_last and network.act and not any(network.dropout)
    if is_plain and all(type(each) is nn.Identity for each in network.norms):
        return [step for linear in network.lins for step in (linear, network.act)][:-1]
    return [network]


def _gat(conv: Any, inputs: LayerInputs) -> Tensor | Deferred:
    (source, target), block = inputs.ends(), _attended(conv, inputs)
    of_source, of_target = (conv.lin_src, conv.lin_dst) if conv.lin is None else (conv.lin, conv.lin)
    as_source = attention.node_scores(source, of_source.weight, conv.att_src)[:, 0]
    as_target = attention.node_scores(target, of_target.weight, conv.att_dst)[:, 0]
    score = F.leaky_relu(attention.additive_scores(block, as_source, as_target), conv.negative_slope)
    out = attention.projected_sum_by_head(block, source, of_source.weight, _shares(conv, inputs, block, score))
    return _finish(conv, out, target)


def _gatv2(conv: Any, inputs: LayerInputs) -> Tensor | Deferred:
    (source, target), block = inputs.ends(), _attended(conv, inputs)
    h, as_target = (
        project(x, linear.weight, linear.bias).float().unflatten(1, (conv.heads, -1))
        for x, linear in ((source, conv.lin_l), (target, conv.lin_r))
    )
    score = attention.pair_scores(block, h, as_target, conv.att, conv.negative_slope)
    return _finish(conv, attention.sum_by_head(block, h, _shares(conv, inputs, block, score)), target)


def _attended(conv: Any, inputs: LayerInputs) -> Block:
    return attention.with_self_loops(inputs.block) if conv.add_self_loops else inputs.block


def _shares(conv: Any, inputs: LayerInputs, block: Block, score: Tensor) -> Tensor:
    rate = conv.dropout * conv.training
    if not conv.add_self_loops:
        return F.dropout(attention.softmax(block, score), rate)
    return attention.softmax_with_one_loop(block, score, partial(inputs.dropout, rate) if rate else None)


def _finish(conv: Any, heads: Tensor, target: Features) -> Tensor | Deferred:
    out = attention.join_heads(heads, concat=conv.concat, bias=conv.bias)
    out = out if conv.res is None else out + conv.res(dense(target))
    return out if conv.bias is None else Deferred(out)


_LAYERS: dict[type, Callable[[Any, LayerInputs], Tensor | Deferred]] = {
    pyg.SAGEConv: _sage,
    pyg.GraphConv: _graph_conv,
    pyg.GCNConv: _gcn,
    pyg.GINConv: _gin,
    pyg.GATConv: _gat,
    pyg.GATv2Conv: _gatv2,
}
