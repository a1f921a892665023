"""The table of each node's sum over all its neighbours' features, on seeded random graphs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import scatter

from raygnn.models.cpu.pointers import RowPointers
from raygnn.sampling.features.reader import FeatureReader
from raygnn.sampling.schedule.steps import Step
from raygnn.telemetry.metering import Meter
from raygnn.training.data import stored_sum
from raygnn.training.data.loading import Loader
from raygnn.training.data.staging import Staging
from tests.support.graphs import make_store, untidy_graph
from tests.support.on_device import BothLoaders
from tests.support.ranks import setup_for

TRAINING = {"num_neighbors": [3, -1], "batch_size": 13}


def by_pyg(model, x, edge_index, weight):
    if model == "gcn":
        edge_index, weight = gcn_norm(edge_index, weight, len(x))
    messages = x[edge_index[0]] * (weight[:, None] if model == "gcn" else 1)
    return scatter(messages, edge_index[1], dim_size=len(x), reduce="mean" if model == "sage" else "sum")


@pytest.mark.parametrize(
    ("model", "dtype", "weighted"),
    [("sage", "fp32", False), ("gin", "fp16", False), ("gcn", "bf16", False), ("gcn", "fp32", True)],
)
def test_it_equals_pygs_sum_and_has_the_same_bits_however_it_is_made(tmp_path, monkeypatch, model, dtype, weighted):
    graph, random = untidy_graph(seed=len(model)), np.random.default_rng(0)
    graph["edge_index"][1, 300:] = 7  # a hub
    if weighted:
        graph["edge_weight"] = random.lognormal(size=420).astype(np.float32) * (random.random(420) < 0.8)
        graph["edge_weight"][graph["edge_index"][1] == graph["edge_index"][1, 1]] = 0
    whole, parts = (make_store(tmp_path, graph, count, feature_dtype=dtype) for count in (1, 3))
    schedule = setup_for(whole, model={"name": model}, training=TRAINING).schedule
    table = whole.stored_sum(schedule)[whole.global_id()]

    x = torch.from_numpy(FeatureReader(whole.view(), 0).as_matrix(whole.global_id(), 0))
    weight = torch.from_numpy(graph["edge_weight"]) if weighted else None
    np.testing.assert_allclose(table, by_pyg(model, x, torch.from_numpy(graph["edge_index"]), weight), atol=1e-5)

    monkeypatch.setattr(stored_sum, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(stored_sum, "_GATHERED_BYTES", 1000)
    for on_disk, cache_bytes, folder in ((False, 2**20, None), (False, 0, tmp_path), (True, 100, None)):
        made = parts.stored_sum(schedule, parts.view([1], on_disk), cache_bytes, folder)
        np.testing.assert_array_equal(made[parts.global_id()], table)


def test_no_feature_row_is_fetched_twice_while_there_is_memory_or_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_sum, "_GATHERED_BYTES", 1000)
    store, fetched = make_store(tmp_path, untidy_graph(), 3), []
    schedule = setup_for(store, training=TRAINING).schedule
    for cache_bytes, folder in ((2**20, None), (0, tmp_path), (0, None)):
        with Meter("other") as meter:
            store.stored_sum(schedule, store.view([0]), cache_bytes, folder)
        fetched.append(meter.take().counts["cache_misses"])
    assert fetched[0] == fetched[1] <= np.count_nonzero(store.part() != 0) < fetched[2]


@pytest.mark.parametrize("cache_bytes", [0, 500, 2**20])
def test_a_batch_has_its_nodes_rows_in_place_of_the_last_hop(tmp_path, cache_bytes):
    store = make_store(tmp_path, untidy_graph(), 3, feature_dtype="bf16")
    schedule = setup_for(store, training=TRAINING | {"eval_num_neighbors": [3, 2]}).schedule
    sampler, table = store.sampler(schedule), store.stored_sum(schedule)
    loader = Loader(store.view([0], schedule=schedule), cache_bytes, degrees=False, indexed=True)
    for step in (Step("train", 0, 0), Step("val", 0), Step("train", 1, 0)):
        loader.announce(shard := sampler.shard(step, 0))
        (nodes,), (edges,) = (batch := loader.load(shard, 0, Staging(torch.device("cpu"))).batch).nodes, batch.edges
        assert (edges.hop_ends[0] == edges.hop_ends[1]) == (nodes.neighbor_sum is not None) == step.learns
        if step.learns:
            assert isinstance(nodes.neighbor_sum, RowPointers)
            np.testing.assert_array_equal(nodes.neighbor_sum.to_dense(), table[shard.subgraph.nodes[0].n_id])
            every_edge = store.sampler(replace(schedule, stored_sum=None)).shard(step, 0).subgraph.nodes[0]
            assert nodes.hop_ends[:2] == every_edge.hop_ends[:2] and nodes.hop_ends[2] < every_edge.hop_ends[2]


@pytest.mark.parametrize("feature_bytes", [0, 1000, 2**20])
def test_a_device_gathers_the_hosts_rows_however_many_it_holds(tmp_path, feature_bytes):
    store = make_store(tmp_path, untidy_graph(), 3, feature_dtype="fp16")
    loaders = BothLoaders(store, setup_for(store, training=TRAINING), feature_bytes, indexed=True)
    loaders.trust_the_device()
    for step in (Step("train", 0, 0), Step("val", 0), Step("test", 0, is_final=True)):
        (ours,), (theirs,) = loaders.from_device(step).nodes, loaders.from_host(step).nodes
        assert torch.equal(ours.neighbor_sum, theirs.neighbor_sum) and torch.equal(ours.dense, theirs.dense)
