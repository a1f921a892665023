"""Measures how many hops a model looks, and whether unconnected nodes affect each other, on a graph of chains."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn import BatchNorm, DiffGroupNorm, GraphNorm, InstanceNorm, PairNorm

from raygnn.models.batch import Batch
from raygnn.models.trial_graph import TrialGraph
from raygnn.models.user.errors import ModelError
from raygnn.models.user.network import UserNetwork, count_hops
from raygnn.spec.errors import InputError

MOST_HOPS = 64
_CHAINS, _LENGTH = 4, MOST_HOPS + 2
_NOISE, _CLEAR = 1e-5, 1e-3  # as shares of the largest output
_BATCH_NORMS = nn.modules.batchnorm._NormBase, BatchNorm, DiffGroupNorm, GraphNorm, InstanceNorm, PairNorm


class Chains(TrialGraph):
    """A trial graph of a few identical directed paths. Every edge type leads from each position to the next."""

    def __init__(self, network: UserNetwork) -> None:
        super().__init__(network.dims, torch.device("cpu"), network.call)
        self._network, self.counts = network, [_CHAINS * _LENGTH] * len(self.counts)

        def repeated(values: np.ndarray, rows: int) -> np.ndarray:
            return np.concatenate([values[np.arange(rows) % len(values)]] * _CHAINS)

        targets = np.flatnonzero(np.arange(_CHAINS * _LENGTH) % _LENGTH)
        self.x = [repeated(x, _LENGTH) for x in self.x]
        self.edges = [
            (targets - 1, targets, repeated(attr, _LENGTH - 1), repeated(weight, _LENGTH - 1))
            for _, _, attr, weight in self.edges
        ]

    def with_features(self, values: dict[int | range, float]) -> Batch:
        """Return the graph in which the nodes at some indices have all their features set to a value."""
        batch = self.whole(1)
        for nodes in batch.nodes:
            for at, value in values.items():
                nodes.dense[at] = value
        return batch

    def outputs(self, batch: Batch) -> Tensor:
        """Return the model's outputs with shape (chain, position, width), with the wanted node types concatenated."""
        return torch.cat(list(self._network.run(batch).values()), dim=1).float().reshape(_CHAINS, _LENGTH, -1)


@torch.no_grad()
def measure_hops(network: UserNetwork) -> int | None:
    """Return how many hops away a change in a node's features affects the output, or None if it never does.

    NaN shows at any depth. But it spreads everywhere through statistics over all nodes, and cannot be an integer
    feature. So chains that differ in their first node are compared too. If that difference fades out gradually, the
    model's layers are counted as well.
    """
    chains, found = Chains(network.eval()), list[int]()
    with suppress(ModelError, InputError):
        has_nan = chains.outputs(chains.with_features({0: torch.nan})).isnan().any(dim=2)
        if has_nan.any() and not has_nan[1:].any():
            found.append(_last(has_nan[0]))
    with suppress(ModelError, InputError):
        heads = [0, 1, 1, 1] if network.call.integer_x else [0.05, 1, 0.4, 0.7]
        out = chains.outputs(chains.with_features({at * _LENGTH: value for at, value in enumerate(heads)}))
        change = (out[1:] - out[0]).abs().amax(dim=(0, 2)) / out.abs().max()
        if (change > _NOISE).any() and change[-1] <= _NOISE:
            last = _last(change > _NOISE)
            found.append(last if found or change[last] > _CLEAR else max(last, count_hops(network.module)))
    return min(max(found), MOST_HOPS) if found else None


@torch.no_grad()
def mixes_nodes(network: UserNetwork) -> bool:
    """Tell whether, in the mode that the model is in, one chain's outputs depend on another's features."""
    if has_batch_norm(network.module):
        return True
    chains = Chains(network)
    with suppress(ModelError, InputError):
        batches = chains.whole(1), chains.whole(1), chains.with_features({range(_LENGTH): 1})
        first, again, changed = (chains.outputs(batch)[1:].nan_to_num() for batch in batches)
        return torch.equal(first, again) and not torch.allclose(first, changed, atol=_NOISE * float(first.abs().max()))
    return False


def has_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(layer, _BATCH_NORMS) for layer in module.modules())


def _last(flags: Tensor) -> int:
    return int(flags.nonzero().max())
