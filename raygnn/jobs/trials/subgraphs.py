"""Small sampled subgraphs on which trimming is checked, and a dropout that is the same for any number of rows."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from raygnn.graph.compiled import offsets
from raygnn.models.batch import Batch, EdgeBatch, NodeBatch
from raygnn.models.dims import ModelDims
from raygnn.models.ops.dropout import Dropout
from raygnn.models.tracing.tracer import DROPOUTS
from raygnn.models.traits import Call

HOPS = 3
"""A model with more layers is checked with its neighbourhoods cut off there."""
_NEW_NODES = 4, 7, 9, 12  # in each hop


def trial_subgraph(dims: ModelDims, call: Call, number: int) -> Batch:
    """Return a random subgraph as a sampler would. Its size depends on `number`, and is different for every type.

    It has self loops, parallel edges and nodes without in-edges. Degrees and features grow from hop to hop, so that no
    maximum over the whole subgraph is that of its first rows.
    """
    random = np.random.default_rng(number)

    def values(scale: np.ndarray, width: int, *, as_integers: bool) -> Tensor:
        drawn = random.uniform(0.05, 1, (len(scale), width))
        return torch.from_numpy(drawn.round() if as_integers else drawn * scale[:, None]).float()

    nodes, hop_of = list[NodeBatch](), list[np.ndarray]()
    for at, width in enumerate(dims.widths):
        sizes = [*_NEW_NODES[:-1], _NEW_NODES[-1] + at + number]
        hop_of.append(np.repeat(np.arange(HOPS + 1), sizes))
        x = values(0.7 + 0.1 * hop_of[at], width, as_integers=at in call.integer_x)
        nodes.append(NodeBatch(x, list(accumulate(sizes)), torch.arange(sum(sizes[:-1]))))
    edges = []
    for at, (source_type, target_type) in enumerate(dims.ends):
        ends, hop = nodes[target_type].hop_ends, hop_of[target_type][: nodes[target_type].hop_ends[-2]]
        degree = 1 + (np.arange(len(hop)) + number) % (3 + hop)
        degree[[3, ends[0] + 3]] = 0
        degree[-1] += len(nodes) + at + 7 * number
        target, indptr = np.repeat(np.arange(len(hop)), degree), offsets(degree)
        source = random.integers(np.array(nodes[source_type].hop_ends)[hop[target] + 1])
        source[indptr[[1, ends[0] + 1]]] = 1, ends[0] + 1
        source[-1], scale, count = source[-2], 0.7 + 0.1 * hop[target], dims.edge_relations[at]
        edges.append(
            EdgeBatch(
                torch.from_numpy(indptr).int(),
                torch.from_numpy(source).int(),
                indptr[ends[:-1]].tolist(),
                torch.from_numpy(degree).float(),
                source_type,
                target_type,
                values(scale, width, as_integers=call.integer_attr) if (width := dims.edge_features[at]) else None,
                values(scale, 1, as_integers=False)[:, 0] if dims.edge_weights[at] else None,
                relation=torch.from_numpy(random.integers(count, size=len(target))) if count else None,
            )
        )
    return Batch(nodes, edges, None, 0, 0)


class KeepingAll(Dropout):
    """A keyed dropout that scales every value, as if none had been dropped."""

    def mask(self, rows: slice, width: int) -> Tensor:
        return torch.full((len(self.ids[rows]), width), self.scale)

    def after_relu_(self, x: Tensor) -> None:
        x.relu_().mul_(self.mask(slice(0, len(x)), x.shape[1]))


class TorchKeepingAll(TorchFunctionMode):
    """A torch mode in which torch's dropout does as `KeepingAll`."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_keep_all if func in DROPOUTS else func)(*args, **kwargs or {})


def _keep_all(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
) -> Tensor:
    if not (training and train and p):
        return input
    return (input.mul_ if inplace else input.mul)(1 / (1 - p) if p < 1 else 0)
