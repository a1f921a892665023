"""Tries whether a user's model gives the same on a sampled neighbourhood as on the whole one, apart from noise.

The whole neighbourhood has each sampled edge several times. That changes a sum or a degree, and not a mean.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.aggr import Aggregation

from raygnn.fullgraph.trial import agree, without_zeros
from raygnn.learning.batch import Batch, EdgeBatch
from raygnn.learning.users_network import Users

_SEEDS = 8
_COPIES = 3, 5, 8  # Edge types get different numbers, since sampling changes their proportions too.


@torch.no_grad()
def dependence_on_sample(network: Users, hops: int, is_cut: Sequence[bool]) -> str | None:
    """Say how the model's output depends on sampling, if it does. `is_cut` tells the edge types with a fan-out."""
    graph = network.eval().trial_graph(torch.device("cpu")).whole(hops)
    with without_zeros(network.module):
        with _watching_aggregations(network) as are_linear:
            plain = network.run(graph)
        copies = [_COPIES[at % len(_COPIES)] if cut else 1 for at, cut in enumerate(is_cut)]
        whole = network.run(
            _with_edges(graph, [torch.full_like(e.source, n) for e, n in zip(graph.edges, copies, strict=True)])
        )
        if not all(agree(plain[each], whole[each]) for each in plain) or (any(is_cut) and not all(are_linear)):
            return "the model's output depends on how many neighbours are sampled"
        for node_type, rows in plain.items():
            sampled = [network.run(_around(graph, node_type, seed, hops))[node_type][seed] for seed in range(_SEEDS)]
            if not agree(torch.stack(sampled), rows[:_SEEDS]):
                return "the model's output depends on edges beyond the hops that are sampled"
    return None


@contextmanager
def _watching_aggregations(network: Users) -> Iterator[list[bool]]:
    """Collect whether each is linear. Copies do not change a maximum, though it grows with the size of a sample."""
    are_linear = []

    def compare(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], out: Tensor) -> None:
        are_linear.append(agree(-layer.forward(-args[0], *args[1:], **kwargs), out))

    with ExitStack() as hooks:
        for layer in (each for each in network.module.modules() if isinstance(each, Aggregation)):
            hooks.enter_context(layer.register_forward_hook(compare, with_kwargs=True))
        yield are_linear


def _around(graph: Batch, node_type: int, seed: int, hops: int) -> Batch:
    """Return the graph with only the edges that a sampler would take for one seed."""
    reached = [torch.zeros(nodes.hop_ends[-1], dtype=torch.bool) for nodes in graph.nodes]
    reached[node_type][seed] = True
    for _ in range(hops):
        taken = [reached[edges.target_type][edges.target] for edges in graph.edges]
        for edges, kept in zip(graph.edges, taken, strict=True):
            reached[edges.source_type][edges.source[kept]] = True
    return _with_edges(graph, taken)


def _with_edges(graph: Batch, copies: Sequence[Tensor]) -> Batch:
    """Return the graph with this many copies of each edge."""

    def repeated(edges: EdgeBatch, counts: Tensor) -> EdgeBatch:
        rows, ends = torch.repeat_interleave(counts), torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        columns = {name: getattr(edges, name) for name in ("source", "attr", "weight")}
        columns = {name: values[rows] for name, values in columns.items() if values is not None}
        return replace(edges, indptr=ends[edges.indptr].int(), hop_ends=[len(rows)] * len(edges.hop_ends), **columns)

    return replace(graph, edges=[repeated(e, each.long()) for e, each in zip(graph.edges, copies, strict=True)])
