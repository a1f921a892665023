"""Makes a random batch that has a real shard's proportions, hop by hop and type by type, at a smaller size."""

import math
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from raygnn.graph.compiled import offsets
from raygnn.jobs.trials.memory.request import TrialRequest, TrialSeeds
from raygnn.models.batch import Batch, EdgeBatch, Features, NodeBatch, SeedBatch, SparseFeatures
from raygnn.models.cpu.pointers import RowPointers
from raygnn.planning.memory.workload import TypedShape


class SmallShard:
    """A shard of `scale` times the size of `shape`. Kernels that choose by the ratios of sizes choose as for that."""

    def __init__(
        self, request: TrialRequest, shape: TypedShape, scale: float, *, in_place: bool, degrees: bool
    ) -> None:
        """With `in_place`, dense features are given by their addresses. With `degrees`, edges have `plain_degree`."""
        self._request, self._shape, self._scale = request, shape, scale
        self._in_place, self._has_degrees = in_place, degrees
        self._random = np.random.default_rng(0)
        self._hop_ends = [list(accumulate(self._by_hop(each))) for each in shape.nodes]

    def batch(self, *, learns: bool) -> Batch:
        request = self._request
        nodes = [
            NodeBatch(self._features(at, learns), ends, torch.arange(ends[-2]))
            for at, ends in enumerate(self._hop_ends)
        ]
        if request.has_stored_sum:
            nodes = [replace(each, neighbor_sum=self._dense(at)) for at, each in enumerate(nodes)]
        edges = [self._edges(at) for at in range(len(self._shape.edges))]
        return Batch(nodes, edges, self._seeds(request.seeds) if request.seeds and learns else None, 0, 0)

    def _by_hop(self, totals: list[int]) -> list[int]:
        """Scale what each hop adds to `totals`. A hop that has any keeps one."""
        return [math.ceil(self._scale * (end - start)) for start, end in pairwise([0, *totals])]

    def _values(self, *shape: int, as_integers: bool = False) -> Tensor:
        """Return values as `TrialGraph` has them: positive, and 0 or 1 where the model takes integers."""
        values = torch.from_numpy(self._random.random(shape, np.float32)).mul_(0.95).add_(0.05)
        return values.round_() if as_integers else values

    def _indices(self, below: int, *shape: int) -> Tensor:
        return torch.from_numpy(self._random.integers(max(1, below), size=shape))

    def _dense(self, node_type: int) -> Tensor | RowPointers:
        call, rows = self._request.model_config.call, self._hop_ends[node_type][-1]
        is_integer = call is not None and node_type in call.integer_x
        x = self._values(rows, self._request.dims.widths[node_type], as_integers=is_integer)
        return RowPointers.to(x) if self._in_place else x

    def _features(self, node_type: int, learns: bool) -> Features:
        dims, ends = self._request.dims, self._hop_ends[node_type]
        width, entries = dims.widths[node_type], self._request.features[node_type].sparse_entries
        if entries is None or width != dims.features[node_type]:
            x = self._dense(node_type)
            return x.requires_grad_() if isinstance(x, Tensor) and learns and dims.learned[node_type] else x
        indptr = (torch.arange(ends[-1] + 1) * entries).int()
        count, entries_in_first = int(indptr[-1]), {end: int(indptr[end]) for end in ends}
        return SparseFeatures(indptr, self._indices(width, count).int(), self._values(count), width, entries_in_first)

    def _edges(self, edge_type: int) -> EdgeBatch:
        request, dims, shape = self._request, self._request.dims, self._shape
        source_type, target_type = dims.ends[edge_type]
        source_ends, target_ends = self._hop_ends[source_type], self._hop_ends[target_type]
        sizes, sources = np.zeros(target_ends[-2], np.int64), []
        hops = zip(self._by_hop(shape.edges[edge_type]), self._by_hop(shape.reached[edge_type]), strict=True)
        for hop, (count, reached) in enumerate(hops):
            first, end = [0, *target_ends][hop], target_ends[hop]
            reached = min(reached, end - first) if source_ends[hop + 1] else 0
            rows = first + self._random.choice(end - first, reached, replace=False)
            sizes[rows] = np.diff(np.arange(reached + 1) * count // max(1, reached))
            sources.append(self._indices(source_ends[hop + 1], count * (reached > 0)).int())
        indptr, call = offsets(sizes), request.model_config.call
        count, width = int(indptr[-1]), dims.edge_features[edge_type]
        return EdgeBatch(
            torch.from_numpy(indptr).int(),
            torch.cat(sources),
            indptr[target_ends[:-1]].tolist(),
            torch.from_numpy(sizes).float(),
            source_type,
            target_type,
            self._values(count, width, as_integers=call is not None and call.integer_attr) if width else None,
            self._values(count) if dims.edge_weights[edge_type] else None,
            self._degrees(target_ends[-1]) if self._has_degrees else None,
            relation=self._indices(relations, count) if (relations := dims.edge_relations[edge_type]) else None,
        )

    def _degrees(self, nodes: int) -> Tensor:
        return torch.ones(nodes, 2) if self._request.weighted_degrees else torch.ones(nodes)

    def _seeds(self, seeds: TrialSeeds) -> SeedBatch:
        targets, count = seeds.objective.task.targets, math.ceil(self._scale * seeds.count)
        sources, groups = self._hop_ends[targets.node_type][0], -(-count // seeds.group_size)
        count = groups * -(-count // groups) if seeds.shared else count
        node = self._indices(sources, count)
        if targets.edges is None:
            return SeedBatch(node)
        candidates = self._hop_ends[targets.edges.target_type][0]
        width = sum(group.width for group in targets.edges.features)
        return SeedBatch(
            node,
            target=self._indices(candidates, count),
            relation=self._indices(targets.edges.relation_count, count),
            x=self._values(count, width) if width else None,
            negative=self._indices(candidates, count, seeds.negatives) if seeds.negatives else None,
            in_shard=torch.ones(count, count, dtype=torch.bool) if seeds.in_shard else None,
            negative_source=self._indices(sources, count, seeds.negatives) if seeds.corrupts_sources else None,
            shared=self._indices(candidates, groups, seeds.shared) if seeds.shared else None,
            shared_source=self._indices(sources, groups, seeds.shared)
            if seeds.shared and seeds.corrupts_sources
            else None,
        )
