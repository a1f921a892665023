"""Checks whether a user's model gives the same output, apart from noise, on sampled and on whole neighbourhoods.

A whole neighbourhood is imitated by repeating each edge of the trial graph several times. That changes a sum or a
degree, but not a mean.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.aggr import Aggregation

from raygnn.fullgraph.traced.trial import agree, without_zeros
from raygnn.models.batch import Batch
from raygnn.models.networks import Encoded
from raygnn.models.user.network import UserNetwork

_SEEDS = 8
_COPIES = 3, 5, 8  # Edge types get different numbers, since sampling changes their proportions too.
_MANY, _MOST_CHANGE = 30, 0.1


@dataclass(frozen=True)
class _Trial:
    """The model's outputs in one run, and those of each of its aggregation modules."""

    outputs: Encoded
    aggregated: list[Tensor]
    is_linear: bool
    """Whether every aggregation is linear. Repeated edges do not change a maximum, but a larger sample would."""


@torch.no_grad()
def dependence_on_sample(network: UserNetwork, hops: int, is_cut: Sequence[bool], *, loops_matter: bool) -> str | None:
    """Say how the model's output depends on sampling, if it does.

    Args:
        is_cut: For each edge type, whether a fan-out leaves some of its edges out.
        loops_matter: Whether samples are so small that one edge more, such as a self loop, changes a mean much.
    """
    graph = network.eval().trial_graph(torch.device("cpu")).whole(hops)

    def run(copies: Sequence[int]) -> _Trial:
        counts = zip(graph.edges, cycle(copies), is_cut)
        return _run(network, graph.with_copies([torch.full_like(e.source, n if cut else 1) for e, n, cut in counts]))

    with without_zeros(network.module):
        plain, whole = run([1]), run(_COPIES)
        is_mean = all(map(agree, plain.outputs.values(), whole.outputs.values()))
        is_mean = is_mean or (not loops_matter and _settles(run([_MANY]), run([_MANY * each for each in _COPIES])))
        if not is_mean or (any(is_cut) and not plain.is_linear):
            return "the model's output depends on how many neighbours are sampled"
        for node_type, rows in plain.outputs.items():
            sampled = [network.run(_around(graph, node_type, seed, hops))[node_type][seed] for seed in range(_SEEDS)]
            if not agree(torch.stack(sampled), rows[:_SEEDS]):
                return "the model's output depends on edges beyond the hops that are sampled"
    return None


def _run(network: UserNetwork, graph: Batch) -> _Trial:
    aggregated, are_linear = list[Tensor](), list[bool]()

    def watch(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], out: Tensor) -> None:
        aggregated.append(out.clone())
        are_linear.append(bool(args) and agree(-layer.forward(-args[0], *args[1:], **kwargs), out))

    with ExitStack() as hooks:
        for layer in (each for each in network.module.modules() if isinstance(each, Aggregation)):
            hooks.enter_context(layer.register_forward_hook(watch, with_kwargs=True))
        return _Trial(network.run(graph), aggregated, all(are_linear))


def _settles(many: _Trial, more: _Trial) -> bool:
    """Tell whether the results converge as edges are repeated more often.

    Attention with a self loop tends to a mean. A sum goes on growing, even where an activation hides that.
    """
    pairs = zip([*many.aggregated, *many.outputs.values()], [*more.aggregated, *more.outputs.values()], strict=True)
    return bool(many.aggregated) and all((a - b).norm() <= _MOST_CHANGE * b.norm() for a, b in pairs)


def _around(graph: Batch, node_type: int, seed: int, hops: int) -> Batch:
    """Return the graph with only the edges that a sampler would take for one seed."""
    reached = [torch.zeros(nodes.hop_ends[-1], dtype=torch.bool) for nodes in graph.nodes]
    reached[node_type][seed] = True
    for _ in range(hops):
        taken = [reached[edges.target_type][edges.target] for edges in graph.edges]
        for edges, kept in zip(graph.edges, taken, strict=True):
            reached[edges.source_type][edges.source[kept]] = True
    return graph.with_copies(taken)
