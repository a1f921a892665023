from collections import Counter

import numpy as np
import pytest
import torch
from torch_geometric.utils import k_hop_subgraph

from raygnn.sampling.features.reader import FeatureReader
from raygnn.sampling.schedule.steps import Schedule, Step
from raygnn.storage import npy
from raygnn.telemetry.metering import Meter
from tests.support.graphs import make_store, untidy_graph


def in_input_ids(store, subgraph):
    (nodes,), (edges,) = subgraph.nodes, subgraph.edges
    names = store.input_id()[nodes.n_id]
    target = np.repeat(np.arange(len(edges.indptr) - 1), np.diff(edges.indptr))
    return names.tolist(), list(zip(names[edges.source].tolist(), names[target].tolist(), strict=True))


@pytest.mark.parametrize("seed", range(8))
def test_subgraphs_are_valid_and_do_not_depend_on_the_partitioning(tmp_path, seed):
    random, graph = np.random.default_rng(seed), untidy_graph(seed=seed)
    fan_outs, seeds = random.choice([-1, 0, 1, 2, 4], random.integers(1, 4)).tolist(), random.permutation(90)[:9]
    results = []
    for partitions, local in ((1, None), (4, [1]), (3, [])):
        store = make_store(tmp_path, graph, partitions)
        subgraph = store.subgraph(seeds, fan_outs, seed, local=local)
        results.append(in_input_ids(store, subgraph))
    assert results[0] == results[1] == results[2]

    names, edges = results[0]
    assert names[:9] == seeds.tolist() and len(set(names)) == len(names)
    assert not Counter(edges) - Counter(map(tuple, graph["edge_index"].T.tolist()))
    degree, taken = np.bincount(graph["edge_index"][1], minlength=90), Counter(target for _, target in edges)
    ends = [0, *subgraph.nodes[0].hop_ends]
    for hop, fan_out in enumerate([*fan_outs, 0]):
        for node in names[ends[hop] : ends[hop + 1]]:
            assert taken[node] == (degree[node] if fan_out < 0 else min(degree[node], fan_out))


def test_edges_are_followed_as_in_pyg(tmp_path):
    graph = untidy_graph(edges=150)
    store = make_store(tmp_path, graph, 2)
    names, _ = in_input_ids(store, store.subgraph([3, 8], [-1, -1], local=[0]))
    edge_index = torch.as_tensor(graph["edge_index"])
    assert sorted(names) == k_hop_subgraph([3, 8], 2, edge_index, num_nodes=90)[0].tolist()
    assert sorted(names) != k_hop_subgraph([3, 8], 2, edge_index.flip(0), num_nodes=90)[0].tolist()


@pytest.mark.parametrize(("batch_size", "shards"), [(13, 3), (2, 5), (1000, 2)])
def test_an_epoch_takes_each_seed_once_in_shards_ordered_by_partition(tmp_path, batch_size, shards):
    graph = untidy_graph()
    store = make_store(tmp_path, graph, 3)
    schedule = Schedule(0, 2, batch_size, shards, {"train": 41}, [2], [2])
    sampler, orders = store.sampler(schedule), []
    for epoch in range(2):
        orders.append([])
        for step in schedule.steps("train", epoch):
            mine = [shard for rank in range(2) for shard in schedule.shards_of(step, rank, 2)]
            nodes = [sampler.shard(step, shard).subgraph.nodes[0] for shard in mine]
            seeds = [store.input_id()[each.n_id[: each.hop_ends[0]]] for each in nodes]
            assert max(map(len, seeds)) - min(map(len, seeds)) <= 1
            parts = np.concatenate([np.sort(store.part()[each]) for each in seeds])
            assert (np.diff(parts) >= 0).all()
            orders[-1] += np.concatenate(seeds).tolist()
        assert sorted(orders[-1]) == sorted(graph["train_idx"])
    assert (orders[0] != orders[1]) == (batch_size < 41)


def test_remote_bytes_are_counted_only_for_remote_partitions(tmp_path):
    store, schedule = make_store(tmp_path, untidy_graph(), 2), Schedule(0, 1, 40, 1, {"train": 41}, [2], [2])
    near, far = (store.sampler(schedule, local).shard(Step("train", 0, 0), 0) for local in ([0, 1], [0]))
    copied = store.sampler(schedule, [0], neighbours=[1]).shard(Step("train", 0, 0), 0)
    assert near.usage.remote_bytes == copied.usage.remote_bytes == 0 < far.usage.bytes["neighbours", 1]
    assert in_input_ids(store, copied.subgraph) == in_input_ids(store, far.subgraph)


def test_the_cache_saves_traffic_and_can_shrink_without_changing_rows(tmp_path):
    graph = untidy_graph(nodes=900, features=200)
    store = make_store(tmp_path, graph, 2)
    view, traffic = store.view(local=[0]), []
    reader = FeatureReader(view, cache_bytes=2**20)
    for share in (1, 1, 0.5, 0):
        if share < 1:
            reader.limit_cache(int(share * graph["x"].nbytes / 2))
        out = np.empty_like(graph["x"])
        with Meter("gather") as meter:
            reader.dense(store.global_id(), 0, out)
        assert (out == graph["x"]).all()
        traffic.append(meter.usage.remote_bytes)
        assert (meter.usage.counts["cache_misses"] == 0) == (traffic[-1] == 0)
    assert traffic[1] == 0
    assert traffic[2] == pytest.approx(traffic[0] / 2, rel=0.06)
    assert traffic[3] == traffic[0]


def resident_kb(name):
    with open("/proc/self/smaps") as file:  # noqa: PTH123
        lines = file.read().splitlines()
    starts = [index for index, line in enumerate(lines) if line.endswith(name)]
    return sum(int(next(line for line in lines[start:] if line.startswith("Rss:")).split()[1]) for start in starts)


@pytest.mark.parametrize("on_disk", [False, True])
def test_features_on_disk_leave_no_pages_mapped(tmp_path, monkeypatch, on_disk):
    monkeypatch.setattr(npy, "WINDOW_BYTES", 2**16)
    graph = untidy_graph(nodes=2000, features=256)
    store = make_store(tmp_path, graph)
    view, nodes = store.view(features_on_disk=on_disk), np.random.default_rng(0).permutation(2000)
    assert (view.local[0].dense_rows(nodes, 0) == graph["x"][nodes]).all()
    assert (resident_kb(str(store.path / "parts/0/nodes/0/x.npy")) == 0) == on_disk
