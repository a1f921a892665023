"""A network runs a plain PyG module on a `Batch`, and returns the seeds' outputs."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import Linear, MessagePassing

from raygnn.learning import layers
from raygnn.learning.batch import Batch
from raygnn.learning.block import Block
from raygnn.learning.dropout import dropout_mask
from raygnn.learning.sage_stack import sage_stack
from raygnn.learning.user_errors import users_code
from raygnn.sampling.kernels import derive_key
from raygnn.spec.errors import InputError


class Network(nn.Module):
    needs_degrees = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module: Any = module

    def with_embeddings(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return also the seeds' inputs of the last linear or message-passing layer that the module calls."""
        seen, inside = list[Any](), 0

        def enter(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            nonlocal inside
            if not inside:
                seen[:] = [*args, *kwargs.values()][:1]
            inside += 1

        def leave(*_: object) -> None:
            nonlocal inside
            inside -= 1

        with ExitStack() as hooks:
            for layer in self.module.modules():
                if isinstance(layer, MessagePassing | Linear | nn.Linear):
                    hooks.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(layer.register_forward_hook(leave))
            out = self(batch)
        if not seen or not isinstance(seen[0], Tensor) or len(seen[0]) != batch.nodes[0].hop_ends[-1]:
            raise InputError(
                f"{type(self.module).__name__} has no embeddings to write: its last linear or message-passing layer "
                "does not take a row for each node. Predict without them"
            )
        return out, seen[0][: len(out)].flatten(1)


class BuiltIn(Network):
    """PyG's `GraphSAGE`, `GCN`, `GAT` or `GIN`, on the fused and layer-trimmed path."""

    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__(module)
        self.needs_degrees, self._is_sage = name == "gcn", name == "sage"
        self._layer = getattr(layers, name)

    def forward(self, batch: Batch) -> Tensor:
        x: Any = batch.nodes[0].x
        if self._is_sage and isinstance(x, Tensor) and x.device.type == "cpu":
            keys = [derive_key(batch.key, "nodes", depth) for depth in range(len(self.module.convs))]
            return sage_stack(self.module.convs, batch, self.module.dropout.p if self.training else 0.0, keys)
        for depth, conv in enumerate(self.module.convs):
            hops_left = len(self.module.convs) - 1 - depth
            block = Block.within(hops_left, batch)
            x = self._layer(conv, x, block, partial(self._drop, derive_key(batch.key, "edges", depth)))
            if hops_left:
                x = self._drop(derive_key(batch.key, "nodes", depth), x.relu_(), block.input_id)
        return x

    def _drop(self, key: int, x: Tensor, ids: Tensor) -> Tensor:
        p = self.module.dropout.p
        return x * dropout_mask(ids, x.shape[1], p, key).to(x.dtype) if self.training and p else x


class Users(Network):
    """Any module with `forward(x, edge_index)`. It sees the whole subgraph, as under PyG's `NeighborLoader`."""

    def __init__(self, module: nn.Module, outputs: int) -> None:
        super().__init__(module)
        self._outputs = outputs
        self._batch_norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm1d)]
        for layer in module.modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                layer.sparse = False  # Adam takes dense gradients.
            # A layer that caches its first graph would apply it to every later subgraph.
            if isinstance(layer, MessagePassing) and getattr(layer, "cached", False):
                layer.cached = False
                for name in vars(layer):
                    if name.startswith("_cached_"):
                        setattr(layer, name, None)

    def forward(self, batch: Batch) -> Tensor:
        (nodes,), (edges,) = batch.nodes, batch.edges
        x = nodes.x if isinstance(nodes.x, Tensor) else nodes.x.to_dense()
        edge_index = torch.stack([edges.source, edges.target]).long()
        seed_generators(derive_key(batch.key, "shard", batch.shard), x.device)
        # A shard may be one isolated seed, which has no batch statistics.
        resting = [layer for layer in self._batch_norms if layer.training and len(x) == 1]
        for layer in resting:
            layer.eval()
        with users_code():
            out = self.module(x, edge_index)
        for layer in resting:
            layer.train()
        if not isinstance(out, Tensor) or out.dim() != 2 or len(out) != len(x) or out.shape[1] < self._outputs:
            found = f"shape {list(out.shape)}" if isinstance(out, Tensor) else f"a {type(out).__name__}"
            raise InputError(
                f"model: {type(self.module).__name__}.forward returned {found} for {len(x)} nodes. It must "
                f"return a row for each node, with a score for each of the {self._outputs} classes"
            )
        if torch.is_grad_enabled() and not out.requires_grad:
            raise InputError(f"model: {type(self.module).__name__}'s output has no gradient. Is it detached?")
        return out[: nodes.hop_ends[0]]


def seed_generators(key: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(key)
    if device.type == "cuda":
        torch.cuda.manual_seed(key)
