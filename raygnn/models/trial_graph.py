"""A small random graph of a job's own types, on which a model is tried out. No two types have as many nodes."""

import numpy as np
import torch
from torch import Tensor

from raygnn.graph.compiled import offsets
from raygnn.models.batch import Batch, EdgeBatch, NodeBatch
from raygnn.models.dims import ModelDims
from raygnn.models.traits import Call

_LEAST_NODES, _MOST_DEGREE = 16, 3


class TrialGraph:
    def __init__(self, dims: ModelDims, device: torch.device, call: Call | None = None) -> None:
        """The features that `call` takes as integers are 0 or 1."""
        self._dims, self._device, random = dims, device, np.random.default_rng(0)
        self.counts = [_LEAST_NODES + index for index in range(len(dims.node_types))]

        def values(*shape: int) -> np.ndarray:
            return random.uniform(0.05, 1, shape).astype(np.float32)  # Fit for a logarithm.

        self._x = [values(count, width) for count, width in zip(self.counts, dims.widths, strict=True)]
        for node_type in call.integer_x if call else ():
            self._x[node_type] = self._x[node_type].round()
        self._edges = []
        for (source, target), width in zip(dims.ends, dims.edge_features, strict=True):
            targets = np.repeat(
                np.arange(self.counts[target]), random.integers(_MOST_DEGREE + 1, size=self.counts[target])
            )
            sources = random.integers(self.counts[source], size=len(targets))
            attr = values(len(targets), width)
            attr = attr.round() if call and call.integer_attr else attr
            self._edges.append((sources, targets, attr, values(len(targets))))

    def whole(self, hops: int) -> Batch:
        """Every node is a seed."""
        return self._batch([np.arange(count) for count in self.counts], self.counts, hops)

    def around(self, node_type: int, seeds: np.ndarray, *, with_edges: bool) -> tuple[Batch, list[np.ndarray]]:
        """Return the edges into some nodes, which are in order, and the ids of each type's rows."""
        n_ids = [seeds if index == node_type else seeds[:0] for index in range(len(self.counts))]
        counts = list(map(len, n_ids))
        for (source, target), (sources, targets, *_) in zip(self._dims.ends, self._edges, strict=True):
            reached = sources[np.isin(targets, n_ids[target][: counts[target] * with_edges])]
            n_ids[source] = np.concatenate([n_ids[source], np.setdiff1d(reached, n_ids[source])])
        return self._batch(n_ids, counts, 1, with_edges), n_ids

    def _batch(self, n_ids: list[np.ndarray], seeds: list[int], hops: int, with_edges: bool = True) -> Batch:
        def send(array: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.from_numpy(array).to(self._device, dtype, copy=True)

        nodes = [
            NodeBatch(send(x[n_id]), [count, *[len(n_id)] * hops], send(n_id, torch.int64))
            for x, n_id, count in zip(self._x, n_ids, seeds, strict=True)
        ]
        edges = []
        for at, ((source, target), (sources, targets, attr, weight)) in enumerate(
            zip(self._dims.ends, self._edges, strict=True)
        ):
            kept, index = (
                np.isin(targets, n_ids[target][: seeds[target] * with_edges]),
                np.zeros(self.counts[source], np.int64),
            )
            index[n_ids[source]] = np.arange(len(n_ids[source]))
            degree = np.bincount(targets, minlength=self.counts[target])[n_ids[target]]
            edges.append(
                EdgeBatch(
                    send(offsets(degree[: seeds[target]] * with_edges), torch.int32),
                    send(index[sources[kept]], torch.int32),
                    [int(kept.sum())] * hops,
                    send(degree),
                    source,
                    target,
                    send(attr[kept]) if attr.shape[1] else None,
                    send(weight[kept]) if self._dims.edge_weights[at] else None,
                    send(degree),
                )
            )
        return Batch(nodes, edges, None, 0, 0)
