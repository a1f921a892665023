"""The small random graph on which a model is checked, warmed up and timed before it meets the real one."""

import numpy as np
import torch
from torch import Tensor

from raygnn.graph.compiled import mixed, offsets
from raygnn.models.batch import Batch, EdgeBatch, NodeBatch
from raygnn.models.dims import ModelDims
from raygnn.models.traits import Call


class TrialGraph:
    """A directed random graph with a job's node types, edge types and feature widths.

    It is the same every time, and uses no global random state. It may have self loops, parallel edges and nodes
    without in-edges.
    """

    def __init__(
        self, dims: ModelDims, device: torch.device, call: Call | None = None, *, nodes: int = 16, max_degree: int = 3
    ) -> None:
        """Generate the graph.

        Args:
            call: How a user's model is called. Features that it takes as integers are 0 or 1.
            nodes: The size of the first node type. Each further type has one more, so that the number of a tensor's
                rows tells which type it belongs to.
            max_degree: For each edge type, in-degrees are drawn uniformly from 0 up to and including this.
        """
        self._dims, self._device, self._random = dims, device, np.random.default_rng(0)
        self.counts = [nodes + index for index in range(len(dims.node_types))]
        self.x = [self.random_values(count, width) for count, width in zip(self.counts, dims.widths, strict=True)]
        for node_type in call.integer_x if call else ():
            self.x[node_type] = self.x[node_type].round()
        self.edges = []
        """For each edge type: the sources, the targets in ascending order, the features and the weights."""
        for (source, target), width in zip(dims.ends, dims.edge_features, strict=True):
            degrees = self._random.integers(max_degree + 1, size=self.counts[target])
            targets = np.repeat(np.arange(self.counts[target]), degrees)
            sources = self._random.integers(self.counts[source], size=len(targets))
            attr = self.random_values(len(targets), width)
            attr = attr.round() if call and call.integer_attr else attr
            self.edges.append((sources, targets, attr, self.random_values(len(targets))))

    def random_values(self, *shape: int) -> np.ndarray:
        """Draw feature values. They are positive, so that a model may take their logarithm."""
        return self._random.uniform(0.05, 1, shape).astype(np.float32)

    def whole(self, hops: int) -> Batch:
        """Return the whole graph as a batch in which every node is a seed."""
        return self._batch([np.arange(count) for count in self.counts], self.counts, hops)

    def around(self, node_type: int, seeds: np.ndarray, *, with_edges: bool) -> tuple[Batch, list[np.ndarray]]:
        """Return the one-hop batch of `seeds`, which must be in ascending order, and each type's node ids in it."""
        n_ids = [seeds if index == node_type else seeds[:0] for index in range(len(self.counts))]
        counts = list(map(len, n_ids))
        for (source, target), (sources, targets, *_) in zip(self._dims.ends, self.edges, strict=True):
            reached = sources[np.isin(targets, n_ids[target][: counts[target] * with_edges])]
            n_ids[source] = np.concatenate([n_ids[source], np.setdiff1d(reached, n_ids[source])])
        return self._batch(n_ids, counts, 1, with_edges), n_ids

    def _batch(self, n_ids: list[np.ndarray], seeds: list[int], hops: int, with_edges: bool = True) -> Batch:
        def send(array: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.from_numpy(array).to(self._device, dtype, copy=True)

        nodes = [
            NodeBatch(send(x[n_id]), [count, *[len(n_id)] * hops], send(n_id, torch.int64))
            for x, n_id, count in zip(self.x, n_ids, seeds, strict=True)
        ]
        edges = []
        for at, ((source, target), (sources, targets, attr, weight)) in enumerate(
            zip(self._dims.ends, self.edges, strict=True)
        ):
            kept = np.isin(targets, n_ids[target][: seeds[target] * with_edges])
            index = np.zeros(self.counts[source], np.int64)
            index[n_ids[source]] = np.arange(len(n_ids[source]))
            degree = np.bincount(targets, minlength=self.counts[target])[n_ids[target]]
            relations = self._dims.edge_relations[at]
            relation = mixed(mixed(at, sources), targets).view(np.int64) % max(1, relations)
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
                    relation=send(relation[kept], torch.int64) if relations else None,
                )
            )
        return Batch(nodes, edges, None, 0, 0)
