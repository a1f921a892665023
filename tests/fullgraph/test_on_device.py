"""Whole-graph training with its tables on the device. On a CPU that runs the same code, over Gloo. No Ray."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from raygnn.device_ops import selection
from raygnn.fullgraph.aggregation.attention import AttentionAggregation
from raygnn.fullgraph.aggregation.base import Tables, Wave
from raygnn.fullgraph.aggregation.sums import SumAggregation
from raygnn.fullgraph.edges import Edges
from raygnn.fullgraph.exchange import Exchange
from raygnn.fullgraph.workspace import Workspace
from raygnn.spec.units import MB
from raygnn.storage.space import Space
from tests.support.fake_gpu import Indexing
from tests.support.graphs import make_store, untidy_graph
from tests.support.marks import slow_but
from tests.support.passes import Conditions, assert_same, train_whole, train_with_pyg


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    arrays = untidy_graph(nodes=150, edges=500)
    return make_store(tmp_path_factory.mktemp("graph"), arrays, 3), arrays


def job(name, **model):
    model = {"name": name, "hidden": 8, "layers": 3, "dropout": 0, "heads": 2 if "gat" in name else 1} | model
    return {"model": model, "training": {"epochs": 2, "remote_neighbors": "communicate"}}


def direct_layers(trained):
    """How many layers, of training and validation, exchange between devices. All ranks must agree."""
    (count,) = {each["device_exchanges"] for each in trained.usage}
    return count


@pytest.mark.parametrize("name", slow_but(["sage", "gat", "gatv2"], "sage"))
def test_it_equals_pyg_and_the_way_through_the_host(ranks, graph, name):
    on_device = train_whole(ranks, graph[0], 3, Conditions(chunk_bytes=20_000, device_room=MB), **job(name))
    on_host = train_whole(ranks, graph[0], 3, **job(name))
    assert_same(on_device, train_with_pyg(*graph, **job(name)))
    assert_same(on_device, on_host, 1e-5)
    assert (direct_layers(on_device), direct_layers(on_host)) == (6 if "gat" in name else 4, 0)


@pytest.mark.parametrize(("room", "layers"), [pytest.param(0, range(1), marks=pytest.mark.slow), (20_000, range(1, 4))])
def test_a_layer_goes_through_the_host_on_all_ranks_if_one_has_no_room_for_it(ranks, graph, room, layers):
    ours = train_whole(ranks, graph[0], 2, Conditions(device_room=(MB, room)), **job("sage"))
    assert_same(ours, train_with_pyg(*graph, **job("sage")))
    assert direct_layers(ours) in layers


@pytest.mark.slow
@pytest.mark.parametrize("slowness", [None, (1, 3, 1e6)], ids=["measured", "a rank without nodes"])
def test_with_costs_that_are_measured_or_unequal(ranks, graph, slowness):
    ours = train_whole(ranks, graph[0], 3, Conditions(device_room=MB, slowness=slowness), **job("gcn"))
    assert_same(ours, train_with_pyg(*graph, **job("gcn")))
    assert direct_layers(ours) == 4


FAKE = FakeTensorMode(allow_non_fake_inputs=True)


class FakeWorkspace(Workspace):
    """Only what is on the device is fake, since planning reads the host's tensors through NumPy."""

    def table(self, rows, width, resident):
        with FAKE if resident else nullcontext():
            return super().table(rows, width, resident)

    def keep(self, array, resident):
        with FAKE:
            return super().keep(array, resident)


class Devices(TorchDispatchMode):
    """Notes the device of every tensor that an operation takes or returns. Fake tensors allow copies between two."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, torch.Tensor)]
        self.seen |= {str(each.device) for each in tensors if each.dim()}
        return result


@pytest.mark.parametrize("kind", [SumAggregation, AttentionAggregation])
def test_a_layer_on_a_fake_gpu_touches_no_tensor_of_the_host(kind, monkeypatch):
    """Autograd does not run on fake GPUs, so the backward pass of attention is left out. Nor does Triton."""
    monkeypatch.setitem(selection._by_device, torch.device("cuda", 1), selection.DeviceOps(None))
    passed = []

    def start_ring(outgoing, incoming, way):
        passed.extend([*outgoing, *incoming])
        return lambda turn: None

    def echo(outgoing, incoming, way):
        incoming[0].copy_(outgoing[0])
        return lambda turn: None

    workspace, input_id = FakeWorkspace(torch.device("cuda", 1), Space(MB, None), 600, MB), torch.arange(4)
    source, place = np.array([0, 4, 5, 2, 1, 5], np.int32), np.array([1, 2, 3, 1, 1, 2], np.int32)
    edges = Edges(np.array([0, 3, 3, 4, 6]), source, place, np.ones(6, np.float32))
    waves = [Wave(edges.between(*span, workspace.space), *span, turn) for turn, span in enumerate([(0, 4), (4, 6)])]
    step = SimpleNamespace(layer=SimpleNamespace(heads=2, dropout=0.5, training=True, negative_slope=0.2))
    tables = Tables(*(workspace.table(rows, 6, True) for rows in (6, 4, 4, 6, 4)), resident=True)
    aggregation = kind(step, waves, tables, input_id, workspace, True)
    ring = SimpleNamespace(rank=0, size=2, start_ring=echo)
    exchange = Exchange(ring, [np.array([3, 0], np.int32)], [2], tables.messages, True, workspace)
    exchange = exchange.on_device(lambda: SimpleNamespace(size=2, start_ring=start_ring))
    with FAKE, Indexing(), Devices() as devices:
        exchange.start(tables.messages)(1)
        for wave in (0, 1):
            aggregation.forward(wave, key=1)
        for wave in (1, 0) if kind is SumAggregation else ():
            aggregation.backward(wave, 1, None)
        exchange.start_return(tables.message_gradient)()
    assert devices.seen == {str(each.device) for each in passed} == {"cuda:1"} and workspace.chunks >= 2
