"""Converts a sampled subgraph to PyG's `Data` or `HeteroData`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData

from raygnn.graph.format.manifest import Manifest
from raygnn.graph.format.times import as_numbers
from raygnn.graph.format.user_ids import UserIds
from raygnn.models.dims import ModelDims
from raygnn.sampling.neighbors.sampler import Shard
from raygnn.sampling.neighbors.subgraphs import Subgraph
from raygnn.spec.graph import EDGE_TYPE, NODE_TYPE
from raygnn.spec.model import Model


def is_plain(manifest: Manifest) -> bool:
    """Tell whether a graph is homogeneous with the default type names, so that it becomes `Data`."""
    triples = [name.triple for name in manifest.edge_names]
    return len(manifest.node_types) == 1 and triples == [(NODE_TYPE, EDGE_TYPE, NODE_TYPE)]


class PygSubgraph:
    """A subgraph as PyG `data`. `nodes` and `edges` list the objects in `data` that hold each type's attributes."""

    def __init__(self, manifest: Manifest, subgraph: Subgraph, features: Sequence[np.ndarray]) -> None:
        data = self.data = Data() if (plain := is_plain(manifest)) else HeteroData()
        self.nodes = [data if plain else data[kind.name] for kind in manifest.node_types]
        self.edges = [data if plain else data[name.triple] for name in manifest.edge_names]
        for store, nodes, x in zip(self.nodes, subgraph.nodes, features, strict=True):
            store.num_nodes, store.batch_size = len(nodes.n_id), int(nodes.hop_ends[0])
            store.x = _tensor(x) if x.shape[1] else None
        dims = ModelDims.of(manifest, Model.model_validate({}), 0)
        numbers, self._targets = np.array(dims.relations), manifest.targets.edges
        self._numbers = [numbers[span] for span in dims.relation_spans]
        for store, kind in zip(self.edges, manifest.edge_types, strict=True) if not subgraph.edges else ():
            store.edge_index = torch.empty(2, 0, dtype=torch.int64)
            if kind.columns.relations:
                store.edge_type = torch.empty(0, dtype=torch.int64)
        for store, edges, kind, own in zip(
            self.edges, subgraph.edges, manifest.edge_types, self._numbers, strict=False
        ):
            if edges.relation is not None:
                store.edge_type = torch.from_numpy(own[edges.relation])
            targets = np.repeat(np.arange(len(edges.degree)), np.diff(edges.indptr))
            store.edge_index = torch.from_numpy(np.stack([edges.source, targets]))
            for column in (each for each in ("attr", "weight") if getattr(edges, each) is not None):
                store[f"edge_{column}"] = _tensor(getattr(edges, column))
            if kind.columns.time and edges.time is not None:
                store.edge_time = _tensor(as_numbers(edges.time, kind.columns.time))

    def seed_stores(self, relation: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
        """Yield the store of each predicted edge type, with a mask of the seed edges that belong to it."""
        assert self._targets is not None
        for at, index in enumerate(self._targets.types):
            yield self.edges[index], (relation == at) | bool(self._targets.relations)

    def set_label_types(self, store: Any, relation: np.ndarray) -> None:
        """If the seeds' relations are in a column, set `edge_label_type` to their numbers, as in `edge_type`."""
        assert self._targets is not None
        if self._targets.relations:
            numbers = self._numbers[self._targets.types[0]][self._targets.relations]
            store.edge_label_type = torch.from_numpy(numbers[relation])


def as_batch(manifest: Manifest, shard: Shard, features: Sequence[np.ndarray], ids: Sequence[UserIds]) -> Any:
    """Return a shard as PyG data, laid out like a batch of PyG's `NeighborLoader` or `LinkNeighborLoader`."""
    piece, seeds, targets = PygSubgraph(manifest, shard.subgraph, features), shard.seeds, manifest.targets
    for store, nodes, known in zip(piece.nodes, shard.subgraph.nodes, ids, strict=True):
        store.n_id = torch.from_numpy(known.input_ids(nodes.n_id))
        store.seed_id = known.of_global_ids(nodes.n_id[: store.batch_size]).to_pylist()
    places = shard.ends.places(shard.subgraph.seeds)
    if targets.edges is None:
        if seeds.y is not None:
            store = piece.nodes[targets.node_type]
            y = np.empty((store.batch_size, *seeds.y.shape[1:]), seeds.y.dtype)
            y[places["node"]] = seeds.y
            store.y = as_labels(y)
        return piece.data
    assert seeds.relation is not None
    for store, own in piece.seed_stores(seeds.relation):
        pairs, relation = np.stack([places["node"][own], places["target"][own]]), seeds.relation[own]
        if targets.holds_out_edges:
            negative = places.get("negative", np.empty((len(seeds.rows), 0), np.int64))[own]
            others = np.stack([np.broadcast_to(pairs[0, :, None], negative.shape), negative])[:, negative >= 0]
            store.edge_label = torch.cat([torch.ones(pairs.shape[1]), torch.zeros(others.shape[1])])
            pairs, relation = np.hstack([pairs, others]), np.append(relation, relation.repeat((negative >= 0).sum(1)))
        elif seeds.y is not None:
            store.edge_label = as_labels(seeds.y[own])
        store.edge_label_index = torch.from_numpy(pairs)
        piece.set_label_types(store, relation)
    return piece.data


def as_labels(y: np.ndarray) -> torch.Tensor:
    return _tensor(y if y.dtype.kind == "f" else y.astype(np.int64))


def _tensor(values: np.ndarray) -> torch.Tensor:
    """Convert an array to a tensor, copying it if it is read-only, as arrays from Ray's object store are."""
    return torch.from_numpy(np.require(values, requirements="W"))
