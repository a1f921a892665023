"""Detects what a model written for one whole graph may do, and cannot do on sampled subgraphs."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from raygnn.jobs.trials.reach import Chains
from raygnn.models.user.calling import EMBEDDINGS_ADVICE, INSTEAD, arguments, values_in
from raygnn.models.user.errors import ModelError, users_code
from raygnn.models.user.network import UserNetwork
from raygnn.spec.errors import InputError, listing

_CPU = torch.device("cpu")
_NAN_NODES = 8  # how many nodes of a chain are set to NaN, or the position of the only one
_ROUNDING = 1e-3  # as a share of the largest output


def explain_failure(network: UserNetwork, error: ModelError) -> None:
    """Raise an `InputError` with advice if the model failed for lack of something that no trainer would have either."""
    name, call, last_line = f"model: {type(network.module).__name__}.forward", network.call, error.last_line
    names = getattr(getattr(network.module.forward, "__code__", None), "co_names", ())
    for attribute, advice in INSTEAD.items() if call.in_data else ():
        is_read = f"'{attribute}'" in last_line or (attribute in names and "None" in last_line)
        if is_read and attribute not in call.in_data:
            raise InputError(f"{name} reads data.{attribute}, but data has only {', '.join(call.in_data)}. {advice}")
    for wanted in (network.dims.node_types[each] for each in network.dims.wanted if call.by_type):
        if last_line.strip() == f"KeyError: {wanted!r}":
            into = [str(each) for each in network.dims.edge_types if each[2] == wanted]
            remedy = f"Give it a layer for {listing(into, 3)}" if into else "Add edges that lead to it"
            raise InputError(f"{name} has no output for {wanted!r}, as when no message reaches that type. {remedy}")
    if _takes_dense_adjacency(network):
        raise InputError(
            f"{name} needs a dense adjacency matrix, which a large subgraph has no room for. Use layers that take an "
            "edge_index or a sparse adj_t, such as GCNConv for DenseGCNConv"
        )


@torch.no_grad()
def need_of_whole_graph(network: UserNetwork) -> str | None:
    """Return why a model that runs without error would be wrong on a subgraph, or None if no reason is found."""
    if _keeps_edges(network.eval()):
        return "keeps the edges of its first call, but every call has another subgraph. Remove that cache"
    if _uses_positions(network):
        return f"looks embeddings up by a node's position, which differs in every subgraph. {EMBEDDINGS_ADVICE}"
    if _sends_backwards(network):
        return (
            "sends messages from edge_index[1] to edge_index[0], but a subgraph has only the edges that lead to its "
            "seeds. Send them the other way, as flow='source_to_target' does, and turn a directed graph's edges round"
        )
    return None


def _uses_positions(network: UserNetwork) -> bool:
    """Tell whether the model looks parameters up by a node's row number.

    The sign is that it has a table, and repeatably gives different outputs to identical nodes without edges.
    """
    module, batch = network.module, network.trial_graph(_CPU).whole(1)
    if not [*module.parameters(recurse=False), *(each for each in module.modules() if isinstance(each, nn.Embedding))]:
        return False
    batch = batch.with_copies([torch.zeros_like(edges.source) for edges in batch.edges])
    for nodes in batch.nodes:
        nodes.dense[1:] = nodes.dense[0]
    with suppress(ModelError, InputError):
        first, second = (network.run(replace(batch, key=key)).values() for key in (0, 1))
        return any(
            torch.equal(out, again) and bool((out - out[0]).abs().max() > _ROUNDING * out.abs().max())
            for out, again in zip(first, second, strict=True)
        )
    return False


def _sends_backwards(network: UserNetwork) -> bool:
    """Tell whether NaN at one node of a chain spreads only against the direction of the edges."""
    chains = Chains(network)
    with suppress(ModelError, InputError):
        has_nan = chains.outputs(chains.with_features({_NAN_NODES: torch.nan})).isnan().any(2).flatten()
        return bool(has_nan[:_NAN_NODES].any() and not has_nan[_NAN_NODES + 1 :].any())
    return False


def _keeps_edges(network: UserNetwork) -> bool:
    """Tell whether the model caches its first call's edges: with none given, NaN still reaches some other nodes."""
    chains = Chains(network)
    batch = chains.with_features({range(_NAN_NODES): torch.nan})
    with suppress(ModelError, InputError):
        has_nan = chains.outputs(batch.with_copies([torch.zeros_like(e.source) for e in batch.edges])).isnan().any(2)
        return bool(has_nan[0, _NAN_NODES:].any() and not has_nan[1:].any())
    return False


@torch.no_grad()
def _takes_dense_adjacency(network: UserNetwork) -> bool:
    call, module = network.call, network.module
    values = values_in(network.trial_graph(_CPU).whole(1), call, network.dims)
    if call.by_type:
        return False
    args, kwargs = arguments(call, lambda p: values("adj_t").to_dense() if p in ("edge_index", "adj_t") else values(p))
    try:
        with users_code():
            module(*args, **kwargs)
    except ModelError:
        return False
    return True
