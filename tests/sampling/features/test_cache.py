"""Feature caches change what is fetched, but never what a batch contains."""

from collections import deque

import numpy as np
import pytest
import torch

from raygnn.graph.format.schema import FeatureGroup, Features
from raygnn.models.cpu.pointers import RowPointers
from raygnn.sampling.features.cache import LONGEST_WINDOW, RowCache
from raygnn.sampling.features.reader import FeatureReader
from raygnn.sampling.partition import Partition
from raygnn.sampling.rows import copy_rows
from raygnn.sampling.schedule.steps import Schedule, Step
from raygnn.telemetry.metering import Meter
from raygnn.training.data.device_rows import DeviceRows
from raygnn.training.data.loading import Loader
from raygnn.training.data.staging import Staging
from tests.support.graphs import make_store, untidy_graph

NODES = 2000


def misses(shards, capacity, window, limit_at=None):
    """Run shards through a cache and count its misses. Each row holds its node's id, so a wrong row is detected."""
    cache = RowCache(NODES, NODES, Features([FeatureGroup("x", 1)], "float32", "dense", NODES), 4 * capacity)
    unannounced, counts = deque(shards), []
    for number, nodes in enumerate(shards):
        while unannounced and len(shards) - len(unannounced) <= number + window:
            cache.slots.announce(unannounced.popleft())
        cache.slots.arrive()
        if number == limit_at:
            cache.limit(2 * capacity)
        out = np.full((len(nodes), 1), -1, np.float32)
        missing = cache.read(nodes, out, np.arange(len(nodes)))
        out[missing, 0] = nodes[missing]
        assert (out[:, 0] == nodes).all() and cache.slots.filled <= capacity
        cache.offer(nodes[missing], out[missing])
        counts.append(len(missing))
    return counts


def skewed_shards(random, count, size):
    weight = random.permutation(1 / np.arange(20, NODES + 20))
    return [random.choice(NODES, size, replace=False, p=weight / weight.sum()) for _ in range(count)], weight


@pytest.mark.parametrize("seed", range(20))
def test_rows_are_right_whatever_the_size_and_the_window(seed):
    random = np.random.default_rng(seed)
    shards, _ = skewed_shards(random, 30, random.integers(1, 900))
    capacity = int(random.choice([0, 1, 50, 700, NODES]))
    counts = misses(shards, capacity, random.integers(LONGEST_WINDOW + 1), limit_at=random.integers(60))
    assert counts[0] == len(shards[0])


def test_a_cache_with_room_fetches_each_row_once():
    shards, _ = skewed_shards(np.random.default_rng(0), 30, 400)
    assert sum(misses(shards, NODES, 0)) == len(np.unique(shards))


def test_a_small_cache_learns_the_hot_rows_and_gains_from_looking_ahead():
    shards, weight = skewed_shards(np.random.default_rng(0), 200, 300)
    hottest = np.argsort(-weight)[:400]
    best_fixed = np.mean([len(np.setdiff1d(nodes, hottest)) for nodes in shards[100:]])
    by_uses, by_window = (np.mean(misses(shards, 400, window)[100:]) for window in (0, 4))
    assert by_uses < 1.05 * best_fixed
    assert by_window < 0.8 * best_fixed


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_finite_16_bit_number_is_widened_exactly(dtype):
    bits = np.arange(2**16, dtype=np.uint16).reshape(-1, 64)
    expected, out = torch.from_numpy(bits).view(getattr(torch, dtype)).float().numpy(), np.empty(bits.shape, np.float32)
    copy_rows(bits, np.arange(len(bits)), out, np.arange(len(bits)), dtype)
    finite = np.isfinite(expected)
    assert (out[finite].view(np.uint32) == expected[finite].view(np.uint32)).all()


@pytest.mark.parametrize("crosses_bus", [False, True])
@pytest.mark.parametrize("on_device", [0, 30, 1000])
@pytest.mark.parametrize(
    ("setting", "dtype"), [("fp32", torch.float32), ("fp16", torch.half), ("bf16", torch.bfloat16)]
)
def test_batches_hold_the_stored_features_through_both_caches(tmp_path, setting, dtype, on_device, crosses_bus):
    """The GPU cache is plain torch, so it can be tested on the CPU."""
    graph, cpu = untidy_graph(), torch.device("cpu")
    store, row_bytes = make_store(tmp_path, graph, 3, feature_dtype=setting), 6 * dtype.itemsize
    sampler = store.sampler(Schedule(0, 9, 13, 1, {"train": 41}, [3, 2], [3, 2]))
    loader, staging = Loader(store.view([1]), 20 * row_bytes, degrees=False), Staging(cpu)
    staging.crosses_bus = crosses_bus
    loader.on_device = {0: DeviceRows(store.manifest.node_types[0], on_device, cpu)} if on_device else {}
    for epoch in range(9):
        shard = sampler.shard(Step("train", 0, epoch), 0)
        loader.announce(shard)
        x = loader.load(shard, 0, staging).batch.nodes[0].x
        assert torch.equal(
            x, torch.as_tensor(graph["x"][store.input_id()[shard.subgraph.nodes[0].n_id]]).to(dtype).float()
        )
    with Meter("gather") as meter:
        loader.load(shard, 0, staging)
    assert (meter.usage.remote_bytes == 0) == (on_device == 1000)


@pytest.mark.parametrize("threads", [2, 7])
def test_gather_threads_share_the_rows(tmp_path, monkeypatch, threads):
    store, nodes = make_store(tmp_path, untidy_graph(), 3), np.random.default_rng(0).permutation(90)[:70]
    reader, sizes, copy = FeatureReader(store.view([0, 2]), 0), [], Partition.copy_dense_rows
    expected, reader.threads = reader.as_matrix(nodes, 0), threads
    monkeypatch.setattr("raygnn.sampling.features.reader._LEAST_BYTES_FOR_A_THREAD", 1)
    monkeypatch.setattr(Partition, "copy_dense_rows", lambda *given: sizes.append(len(given[1])) or copy(*given))
    np.testing.assert_array_equal(reader.as_matrix(nodes, 0), expected)
    assert (len(sizes), sum(sizes)) == (2 * threads + 1, 70)


@pytest.mark.parametrize("cached_rows", [0, 20, 1000])
@pytest.mark.parametrize(("setting", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_rows_read_in_place_outlast_later_batches_a_smaller_cache_and_the_loader(tmp_path, setting, dtype, cached_rows):
    graph = untidy_graph()
    store = make_store(tmp_path, graph, 3, feature_dtype=setting)
    sampler = store.sampler(Schedule(0, 9, 13, 1, {"train": 41}, [3, 2], [3, 2]))
    loader, held = Loader(store.view([1]), cached_rows * 6 * dtype.itemsize, degrees=False, indexed=True), []
    for epoch in range(9):
        loader.announce(shard := sampler.shard(Step("train", 0, epoch), 0))
        x = loader.load(shard, 0, Staging(torch.device("cpu"))).batch.nodes[0].x
        held.append((x, graph["x"][store.input_id()[shard.subgraph.nodes[0].n_id]]))
        if epoch in (3, 7):
            loader.limit_cache(10 * 6 * dtype.itemsize * (epoch == 3))
    del loader, store, sampler
    for x, expected in held:
        assert isinstance(x, RowPointers)
        assert torch.equal(x.to_dense(), torch.as_tensor(expected).to(dtype).float())


def test_a_smaller_cache_frees_its_pages_once_no_batch_reads_them():
    cache, nodes = RowCache(9, 9, Features([FeatureGroup("x", 1)], "float32", "dense", 9), 36), np.arange(9)
    cache.offer(nodes, np.ones((9, 1), np.float32))
    address, loan = cache.lend(nodes)
    rows = RowPointers(address, 1, torch.float32, cache)
    cache.limit(0)
    assert rows.to_dense().all()
    del loan
    assert not rows.to_dense().any()
