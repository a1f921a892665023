"""Loads shards as a trainer does that holds the graph on its device, and compares them with the host's."""

import os
import threading
from contextlib import contextmanager
from dataclasses import fields
from functools import partial

import numpy as np
import pytest
import torch
from torch_geometric.data import HeteroData

from raygnn.device_ops import selection
from raygnn.device_ops.selection import DeviceOps
from raygnn.models.batch import IndexedRows
from raygnn.planning.placement.layout import MemoryTuning
from raygnn.sampling.schedule.seeds import Seeds
from raygnn.sampling.schedule.steps import Step, StepRange, node_split
from raygnn.training.data.device_graph import DeviceGraph
from raygnn.training.data.device_loading import DeviceLoader
from raygnn.training.data.loading import Loader
from raygnn.training.data.staging import Staging
from raygnn.training.messages import Rendezvous
from tests.support.graphs import make_store
from tests.support.ranks import HELD, pass_resources, setup_for

CPU = torch.device("cpu")
# These reach each of the host's algorithms, and both sides of each limit between them.
FAN_OUTS = [-1, 0, 1, 2, 5, 15, 32, 33, 40, 64, 65, 90]


def own_steps(kind):
    return {"import": "tests.support.trimmed_models:steps", "args": {"kind": kind}}


REPLAYED = {name: {"name": name, "hidden": 8, "dropout": 0.3} for name in ("sage", "gcn", "gin", "gat", "gatv2")}
REPLAYED["deep"] = REPLAYED["sage"] | {"norm": "layer", "residual": True}
REPLAYED["residual"] = {"import": "tests.support.trimmed_models:Residual", "args": {"dropout": 0.3}}
REPLAYED["own gcn"] = own_steps("gcn")
"""Models of three layers whose steps a GPU replays."""


def triton_ops(tile=2**14):
    """Return the kernels for Triton's interpreter. It is faster with large tiles, and takes one thread at a time."""
    if not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("Triton runs on the GPU here")
    from raygnn.device_ops.with_triton import TritonOps

    class Interpreted(TritonOps):
        lock = threading.Lock()

        def launch(self, *arguments, **constants):
            with self.lock:
                super().launch(*arguments, **constants)

    return Interpreted(tile)


def compute_as_on_a_gpu(monkeypatch, triton):
    """Make CPU tensors take the GPU's path, through these Triton operations or, given None, torch's."""
    monkeypatch.setitem(selection._by_device, CPU, ops := DeviceOps(triton))
    return ops


@contextmanager
def generation(trainer, store, setup, held, first_epoch=0):
    sampler = store.sampler(setup.schedule)
    tuning = MemoryTuning(0, 2, 1, **HELD[held])
    trainer.connect(
        store.view(), lambda *shard: partial(sampler.shard, *shard), lambda: None, tuning, pass_resources(store)
    )
    trainer.join(Rendezvous("", 1, 1, 60), 0)
    try:
        trainer.begin(StepRange(range(first_epoch, setup.schedule.epochs)))
        yield
    finally:
        trainer.leave()


class BothLoaders:
    """The host's loader, and the device's with `feature_bytes` of features. Some partitions are remote to both."""

    def __init__(self, store, setup, feature_bytes=2**30, degrees=False, device=CPU, indexed=False, captured=False):
        local, weighted = store.parts[::2], degrees and all(each.columns.weight for each in store.manifest.edge_types)
        view, self.sampler = store.view(local, schedule=setup.schedule), store.sampler(setup.schedule, local)
        self.host = Loader(view, 0, degrees=degrees, weighted=weighted)
        loader = Loader(view, 480, degrees=degrees, weighted=weighted, indexed=indexed)
        self.graph = DeviceGraph(device, needs_edges=setup.graph_on == "device")
        self.graph.load(view, lambda: None, edges=True, feature_bytes=feature_bytes, degrees=degrees and not weighted)
        loader.on_device, self.staging = self.graph.features, Staging(device)
        self.staging.crosses_bus = True
        if captured:
            self.graph.capture(setup.schedule, 2**40)
        seeds = Seeds(store.manifest, store.seed_arrays(), setup.schedule, store.view().known_links)
        self.device = DeviceLoader(loader, self.graph, setup, seeds, lambda *shard: partial(self.sampler.shard, *shard))

    def from_host(self, step, shard=0):
        return self.host.load(self.sampler.shard(step, shard), shard, Staging(CPU)).batch

    def from_device(self, step, shard=0):
        batch = self.device.load(self.device.start_sampling(step, shard)(), shard, self.staging).batch
        self.staging.join()
        return batch

    def trust_the_device(self):
        """Skip the trainer's own comparison, whose fallback would hide a difference."""
        self.graph.matched |= {False, True}
        return self


def assert_same_batch(one, other, name="batch"):
    """Every field is equal, with its dtype."""
    one = one.to_dense() if isinstance(one, IndexedRows) else one
    if isinstance(one, torch.Tensor):
        torch.testing.assert_close(one.cpu(), other.cpu(), atol=0, rtol=0, msg=lambda text: f"{name}: {text}")
    elif isinstance(one, list):
        for at, pair in enumerate(zip(one, other, strict=True)):
            assert_same_batch(*pair, f"{name}[{at}]")
    elif hasattr(one, "__dataclass_fields__"):
        for field in fields(one):
            assert_same_batch(getattr(one, field.name), getattr(other, field.name), f"{name}.{field.name}")
    else:
        assert one == other, name


def random_graph(random, links):
    """Up to three node types and four edge types, with hubs, repeated edges, self loops, features and weights."""
    data, counts = HeteroData(), random.integers(30, 120, random.integers(1, 4))
    for at, count in enumerate(counts):
        data[f"n{at}"].num_nodes = int(count)
        if (kind := random.integers(3) if at else 1) > 0:
            x = random.standard_normal((count, 40 if kind == 2 else 5))
            data[f"n{at}"].x = torch.tensor(x * (random.random(x.shape) < (0.03 if kind == 2 else 1))).float()
    for at in range(random.integers(1, 5)):
        source, target = (random.integers(len(counts)), random.integers(len(counts)) if at else 0)
        size = int(random.choice([0, 60, 1500])) if at else 1500
        ends = random.integers(counts[source], size=size), (counts[target] * random.random(size) ** 4).astype(int)
        own = data[f"n{source}", f"e{at}", f"n{target}"]
        own.edge_index = torch.tensor(np.stack(ends))
        if size and random.random() < 0.3:
            own.edge_attr = torch.tensor(random.standard_normal((size, 2))).float()
        if size and random.random() < 0.3:
            own.edge_weight = torch.tensor(random.random(size) + 0.1).float()
    if not links:
        data["n0"].y = torch.tensor(random.integers(3, size=counts[0]))
    return data


def compare(loaders, setup, steps):
    for step in steps:
        for shard in setup.schedule.shards_of(step, 0, 1):
            assert_same_batch(loaders.from_device(step, shard), loaders.from_host(step, shard))


def compare_on_a_random_graph(folder, seed, fan_outs, device=CPU, sampling="uniform"):
    random, links = np.random.default_rng(seed), seed % 2 == 1
    task = {"name": "link_prediction", "target": "e0"} if links else {}
    graph = {"feature_dtype": str(random.choice(["fp32", "fp16", "bf16"])), "undirected": bool(random.integers(2))}
    store = make_store(folder, None, int(random.integers(1, 4)), data=random_graph(random, links), task=task, **graph)
    for _ in range(3):
        hops = random.choice(fan_outs, (3, random.integers(1, 4))).tolist()
        training = {"batch_size": 24, "shards": 2, "sampling": sampling, "eval_num_neighbors": hops[2]}
        training["num_neighbors"] = {"default": hops[0], "e0": hops[1]}
        setup = setup_for(store, task=task, training=training, seed=seed)
        loaders = BothLoaders(store, setup, int(random.choice([0, 400, 2**30])), bool(random.integers(2)), device)
        steps = [Step("train", 0, int(random.integers(9))), Step("val", 0), Step("val", 0, is_final=True)]
        compare(loaders.trust_the_device(), setup, steps + [Step(node_split(0), 1)] * links)


def compare_captured_on_a_random_graph(folder, seed, device=CPU):
    """The last step of a split has fewer seeds, and no step may leave anything behind for the next."""
    random = np.random.default_rng(seed)
    graph = {"undirected": bool(random.integers(2))}
    store = make_store(folder, None, int(random.integers(1, 4)), data=random_graph(random, False), **graph)
    hops = random.choice([0, 1, 2, 5, 15, 32], (3, random.integers(1, 4)))
    hops[1:, 0] += hops[1:, 0] == 0
    training = {"batch_size": 13, "shards": 2, "sampling": "uniform", "eval_num_neighbors": hops[2].tolist()}
    training["num_neighbors"] = {"default": hops[0].tolist(), "e0": hops[1].tolist()}
    setup = setup_for(store, training=training, seed=seed)
    loaders = BothLoaders(store, setup, degrees=bool(random.integers(2)), device=device, captured=True)
    assert set(loaders.graph.captured) == {False, True}
    last = Step("train", setup.schedule.count("train") - 1, 3)
    compare(loaders.trust_the_device(), setup, [Step("train", 0, 0), Step("val", 0), last])
