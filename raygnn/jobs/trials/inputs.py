"""Finds out how a user's model uses its inputs: edge weights, edge features, and columns that are indices."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from raygnn.models.batch import Batch, EdgeBatch
from raygnn.models.traits import Lookup
from raygnn.models.user.errors import ModelError
from raygnn.models.user.network import UserNetwork
from raygnn.spec.errors import InputError

_CPU = torch.device("cpu")
_FIRST_MARK = 1001
_CASTS = Tensor.long, Tensor.int, Tensor.to, Tensor.type


def uses_weights(network: UserNetwork) -> bool:
    is_given = any(network.dims.edge_weights) and bool(network.call.parts & {"edge_weight", "adj_t"})
    return is_given and _uses(network, "weight")


def uses_edge_features(network: UserNetwork) -> bool:
    return "edge_attr" in network.call.parts and _uses(network, "attr")


def is_linear_in_weights(network: UserNetwork) -> bool:
    """Tell whether the output stays the same however two parallel edges divide a weight between them."""

    def doubled(share: float) -> Callable[[EdgeBatch], EdgeBatch]:
        def change(edges: EdgeBatch) -> EdgeBatch:
            shares = torch.tensor([share, 2 - share]).repeat(len(edges.source))
            twice = edges.with_copies(torch.full_like(edges.source, 2))
            shares = shares.where(twice.source != twice.target, 1)  # Of a node's self loops, GCN takes only the last.
            return twice if twice.weight is None else replace(twice, weight=twice.weight * shares)

        return change

    return not _differ(network, doubled(1), doubled(0.1), tolerance=1e-4)


@torch.no_grad()
def find_lookups(network: UserNetwork) -> tuple[Lookup, ...]:
    """Return the feature columns that the model uses as integers, such as indices into an `nn.Embedding`.

    Each column is filled with a number of its own, by which it is recognised when it is cast or looked up.
    """
    zeros, marked = (network.eval().trial_graph(_CPU).whole(1) for _ in range(2))
    columns: list[tuple[bool, int, int]] = []
    for (place, blank), (_, values) in zip(_features(zeros), _features(marked), strict=True):
        blank.zero_()
        values[:] = _FIRST_MARK + len(columns) + torch.arange(values.shape[1])
        columns += [(*place, column) for column in range(values.shape[1])]
    found = []
    for (rows, start), (_, indices) in zip(_indices_used(network, zeros), _indices_used(network, marked), strict=False):
        marks = (indices - start).unique().tolist() if indices.shape == start.shape else []
        found += [Lookup(rows, *columns[at]) for mark in marks if 0 <= (at := mark - _FIRST_MARK) < len(columns)]
    return tuple(found)


def _features(batch: Batch) -> list[tuple[tuple[bool, int], Tensor]]:
    of_edges = [((True, at), edges.attr) for at, edges in enumerate(batch.edges) if edges.attr is not None]
    return [((False, at), nodes.dense) for at, nodes in enumerate(batch.nodes)] + of_edges


class _IndexRecorder(TorchFunctionMode):
    """Records each tensor that is cast to integers or looked up in an embedding table, with the table's size.

    The lookup itself gets zeros for its indices, so that it cannot go out of range.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[int, Tensor]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.embedding, F.embedding_bag):
            self.seen.append((len(args[1]), args[0].long()))
            args = torch.zeros_like(args[0]), *args[1:]
        out = func(*args, **kwargs or {})
        if func in _CASTS and args[0].is_floating_point() and isinstance(out, Tensor) and not out.is_floating_point():
            self.seen.append((0, out.long()))
        return out


def _indices_used(network: UserNetwork, batch: Batch) -> list[tuple[int, Tensor]]:
    with suppress(ModelError, InputError), _IndexRecorder() as recorder:
        network.run(batch)
    return recorder.seen


def _uses(network: UserNetwork, column: str) -> bool:
    """Tell whether the output depends on a column of the edges. It is set to NaN, which shows whatever the weights."""

    def with_nan(edges: EdgeBatch) -> EdgeBatch:
        values = getattr(edges, column)
        return edges if values is None else replace(edges, **{column: values * torch.nan})

    return _differ(network, lambda edges: edges, with_nan, tolerance=0)


@torch.no_grad()
def _differ(network: UserNetwork, *changes: Callable[[EdgeBatch], EdgeBatch], tolerance: float) -> bool:
    """Tell whether two changes to the edges give different outputs. An error in the model counts as a difference."""
    outputs = []
    for change in changes:
        batch = network.eval().trial_graph(_CPU).whole(1)
        try:
            out = network.run(replace(batch, edges=list(map(change, batch.edges))))
        except (ModelError, InputError):
            return True
        outputs.append(torch.cat([each.flatten() for each in out.values()]).float())
    return not bool((outputs[0] - outputs[1]).abs().max() <= tolerance * outputs[0].abs().max())
