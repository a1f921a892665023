"""A trainer's side of learned embeddings: it pulls rows from the partitions just before use, and pushes gradients."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from raygnn.embeddings.partitions import LearnedPartitions
from raygnn.embeddings.settings import Gradients
from raygnn.models.batch import Batch
from raygnn.models.dims import ModelDims
from raygnn.sampling.features.reader import FeatureReader
from raygnn.sampling.neighbourhoods import StoredNeighbourhoods
from raygnn.sampling.partition import SparseRows
from raygnn.sampling.view import GraphView
from raygnn.telemetry import metering
from raygnn.training.waits import Check

Leaves = dict[int, tuple[np.ndarray, Tensor]]
"""By node type: distinct node ids, and the leaf tensor of their embeddings, whose `grad` is pushed."""


class LearnedInputs:
    """Adds learned embeddings to a batch's features, and sends their gradients back to the partitions."""

    def __init__(
        self, dims: ModelDims, view: GraphView, partitions: LearnedPartitions | None, version: Callable[[], int]
    ) -> None:
        """`version` returns the number of steps after which the embeddings are wanted, or `BEST`."""
        self._dims, self._view, self._partitions, self._version = dims, view, partitions, version

    def complete(
        self, batch: Batch, n_ids: Mapping[int, np.ndarray], only: Collection[int] | None = None
    ) -> tuple[Batch, Leaves]:
        """Append each type's embeddings to its features, and return the batch and the embeddings' leaf tensors.

        Types that are not among `only` get zeros instead. A type with neither features nor embeddings gets a constant
        1.
        """
        dims, device = self._dims, batch.nodes[0].input_id.device
        types = [at for at, width in enumerate(dims.learned) if width and (only is None or at in only)]
        distinct = {at: _distinct(n_ids[at]) for at in types}
        pulled, leaves, nodes = self.pull({at: each[0] for at, each in distinct.items()}), {}, list(batch.nodes)
        for at, each in enumerate(batch.nodes):
            if at in pulled:
                leaf = torch.from_numpy(pulled[at]).to(device).requires_grad_(torch.is_grad_enabled())
                leaves[at], places = (distinct[at][0], leaf), distinct[at][1]
                if places is not None:
                    rows = leaf.index_select(0, torch.from_numpy(places).to(device))
                else:  # A model may change its input in place, which autograd forbids for a leaf.
                    rows = leaf.clone() if leaf.requires_grad and not dims.features[at] else leaf
            elif width := dims.widths[at] - dims.features[at]:
                rows = torch.full((each.hop_ends[-1], width), float(not dims.learned[at]), device=device)
            else:
                continue
            nodes[at] = replace(each, x=torch.cat([each.dense, rows], dim=1) if dims.features[at] else rows)
        return replace(batch, nodes=nodes), leaves

    def pull(self, nodes: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        """Return the embeddings of `nodes`, by node type, as arrays that the caller may change."""
        rows = {at: np.empty((len(each), self._dims.learned[at]), np.float32) for at, each in nodes.items()}
        calls = []
        for owner, places in self._by_owner(nodes).items():
            wanted = {at: nodes[at][each] for at, each in places.items()}
            calls.append((places, self._to(owner, wanted).pull(owner, self._version(), wanted)))
        for places, wait in calls:
            for at, values in wait().items():
                if len(values) == len(rows[at]) and values.flags.writeable:
                    rows[at] = values
                else:
                    rows[at][places[at]] = values
        return rows

    def push(self, step: int, shard: int, leaves: Leaves) -> list[Callable[[], None]]:
        """Send a shard's gradients. Return functions that wait until the partitions have them."""
        found = {at: (nodes, leaf.grad.cpu().numpy()) for at, (nodes, leaf) in leaves.items() if leaf.grad is not None}
        return self.push_rows(step, shard, found)

    def push_rows(self, step: int, shard: int, found: Gradients) -> list[Callable[[], None]]:
        waits = []
        for owner, places in self._by_owner({at: nodes for at, (nodes, _) in found.items()}).items():
            nodes = {at: found[at][0][each] for at, each in places.items()}
            gradients = {at: (nodes[at], found[at][1][each]) for at, each in places.items()}
            waits.append(self._to(owner, nodes).push(owner, step, shard, gradients))
        return waits

    def _by_owner(self, nodes: Mapping[int, np.ndarray]) -> dict[int, dict[int, np.ndarray | slice]]:
        """Return the positions of each partition's nodes. Remote partitions come first, so that their calls overlap."""
        by_owner: dict[int, dict[int, np.ndarray | slice]] = {}
        for node_type, each in nodes.items():
            for owner, places in self._view.by_owner(each, node_type).items():
                is_range = places[-1] - places[0] + 1 == len(places)  # Indexing with a slice copies nothing.
                by_owner.setdefault(owner, {})[node_type] = slice(places[0], places[-1] + 1) if is_range else places
        return dict(sorted(by_owner.items(), key=lambda item: item[0] in self._view.owned))

    def _to(self, owner: int, nodes: Mapping[int, np.ndarray]) -> LearnedPartitions:
        """Count the traffic of a call that is about to be made."""
        assert self._partitions is not None
        if owner not in self._view.owned:
            size = sum(4 * len(each) * (1 + self._dims.learned[at]) for at, each in nodes.items())
            metering.count_call("embeddings", owner, size)
        return self._partitions


def _distinct(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the distinct ids, and where each of `ids` is among them, or None if they are distinct already."""
    ordered = np.sort(ids)
    return (ids, None) if (ordered[1:] != ordered[:-1]).all() else np.unique(ids, return_inverse=True)


class CompletedNeighbourhoods(StoredNeighbourhoods):
    """A stored graph whose rows are the model's whole inputs: features, then any learned embeddings."""

    def __init__(
        self,
        view: GraphView,
        dims: ModelDims,
        learned: LearnedInputs,
        batch_bytes: int,
        check: Check,
        weighted: bool = False,
        reader: FeatureReader | None = None,
    ) -> None:
        super().__init__(view, batch_bytes, check, weighted, reader)
        self._dims, self._learned, self.features = dims, learned, dims.inputs(self.features)
        self.learned_width = dims.learned[0]

    def has_rows(self, nodes: np.ndarray) -> np.ndarray:
        return self._are_in(self._view.owned, nodes) if self._dims.learned[0] else super().has_rows(nodes)

    def rows(self, nodes: np.ndarray) -> np.ndarray | SparseRows:
        dims = self._dims
        if dims.widths == dims.features:
            return super().rows(nodes)
        more = self.learned_rows(nodes) if self.learned_width else np.ones((len(nodes), 1), np.float32)
        return np.hstack([self._reader.as_matrix(nodes, 0), more]) if dims.features[0] else more

    def learned_rows(self, nodes: np.ndarray) -> np.ndarray:
        parts, rows = list(self.ids.split(nodes)), np.empty((len(nodes), self.learned_width), np.float32)
        pulled = self._learned.pull({node_type: own for node_type, _, own in parts})
        for node_type, positions, _ in parts:
            rows[positions] = pulled[node_type]
        return rows

    def push(self, step: int, shard: int, nodes: np.ndarray, gradient: Tensor) -> None:
        """Send the gradient of some nodes' learned embeddings, and wait until the partitions have it."""
        parts = {at: (own, gradient.numpy()[positions]) for at, positions, own in self.ids.split(nodes)}
        for wait in self._learned.push_rows(step, shard, parts):
            wait()
