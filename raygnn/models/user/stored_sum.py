"""Gives a batch's stored sum to a user's module that runs untrimmed, as it does to return embeddings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from raygnn.models.batch import NodeBatch
from raygnn.models.user.trimming.layers import plain_sum
from raygnn.models.user.trimming.subgraph import dense
from raygnn.spec.errors import InputError


@contextmanager
def reading_stored_sum(module: nn.Module, nodes: NodeBatch, kind: str | None) -> Iterator[None]:
    """In the block, a layer that takes the `kind` of sum of the nodes' features gets `nodes.neighbor_sum` instead.

    Raise if the module did anything else with its first layer, since the batch lacks the edges that it would need.
    """
    if nodes.neighbor_sum is None:
        yield
        return
    x, were_replaced = nodes.dense, list[bool]()

    def replace_sum(layer: MessagePassing, inputs: Any, out: Tensor) -> Any:
        given = inputs[2]
        source = given["x"][0] if isinstance(given.get("x"), tuple) else given.get("x")
        if not (isinstance(source, Tensor) and torch.equal(source.float(), x)):
            return out
        were_replaced.append(plain_sum(layer) == kind and given.get("edge_weight") is None)
        return dense(nodes.neighbor_sum).to(out.dtype, copy=True) if were_replaced[-1] else out

    with ExitStack() as hooks:
        for layer in (each for each in module.modules() if isinstance(each, MessagePassing)):
            hooks.enter_context(layer.register_propagate_forward_hook(replace_sum))
        yield
    if not were_replaced or not all(were_replaced):
        raise InputError(
            f"model: {type(module).__name__} no longer starts from the {kind} of its neighbours' features, as it did "
            "when the job began, so the stored sum cannot stand for its last hop. Set training.stored_sum to false"
        )
