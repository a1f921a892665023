"""`raygnn.loader`, beside PyG's own neighbourhoods."""

import numpy as np
import pytest
import torch
from torch_geometric.data import HeteroData
from torch_geometric.utils import k_hop_subgraph

import raygnn
from tests.support.graphs import untidy_graph


def test_batches_are_pygs_neighbourhoods(job):
    graph = untidy_graph()
    with raygnn.loader(job, training={"num_neighbors": [-1, -1], "batch_size": 4}) as loader:
        first, second = list(loader.batches()), list(loader.batches())
        for batch in first:
            ids, seeds = batch.n_id.numpy(), batch.n_id[: batch.batch_size]
            edges = k_hop_subgraph(seeds, 2, torch.from_numpy(graph["edge_index"]), directed=True, num_nodes=90)[1]
            assert sorted(ids[batch.edge_index].T.tolist()) == sorted(edges.T.tolist())
            assert (batch.x.numpy() == graph["x"][ids]).all() and (batch.y.numpy() == graph["y"][seeds]).all()
        orders = [[seed for batch in epoch for seed in batch.seed_id] for epoch in (first, second)]
        assert orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1]) == sorted(graph["train_idx"])
        assert (loader.in_channels, loader.classes) == (6, [0, 1, 2])

        assert [batch.n_id.tolist() for batch in loader.batches(epoch=0)] == [batch.n_id.tolist() for batch in first]
    with pytest.raises(raygnn.InputError, match="is closed"):
        next(loader.batches("val"))


def test_links_between_types():
    data, buys = HeteroData(), ("user", "buys", "item")
    data["user"].x, data["item"].num_nodes = torch.eye(40), 30
    data[buys].edge_index = torch.from_numpy(np.random.default_rng(0).integers(30, size=(2, 300)))
    links = set(map(tuple, data[buys].edge_index.T.tolist()))
    task = {"name": "link_prediction", "negatives": 2}
    with raygnn.loader(data, task=task, training={"batch_size": 50}, resources={"executor": "local"}) as loader:
        batch = next(loader.batches())
        assert loader.in_channels == {"user": 40, "item": 0}

    def pairs(index):
        return set(zip(batch["user"].n_id[index[0]].tolist(), batch["item"].n_id[index[1]].tolist(), strict=True))

    wanted = pairs(batch[buys].edge_label_index[:, :50])
    assert batch[buys].edge_label.tolist() == [1] * 50 + [0] * 100
    assert len(wanted) == 50 and wanted <= links and not wanted & pairs(batch[buys].edge_index)
