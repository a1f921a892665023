"""A step on fake CUDA tensors, where mixing devices raises. They have no values, so a run on the CPU supplies those."""

from collections import deque
from contextlib import contextmanager
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from raygnn.device_ops import selection
from raygnn.device_ops.selection import DeviceOps
from raygnn.device_ops.with_torch import TorchOps
from raygnn.models.building import build_network
from raygnn.models.ops import device_layers
from raygnn.sampling.schedule.steps import Step
from raygnn.tasks.heads import build_head
from raygnn.training.data.embeddings import LearnedInputs
from tests.support.fake_gpu import Indexing
from tests.support.graphs import make_store, untidy_graph
from tests.support.marks import slow_but
from tests.support.on_device import CPU, BothLoaders
from tests.support.ranks import setup_for
from tests.support.shops import BUYS, shop


def with_hub():
    edge_index = np.stack([np.arange(1, 900), np.zeros(899, int)])
    return {"edge_index": np.hstack([edge_index, edge_index[::-1, :300] + 1]), "x": np.ones((901, 2), np.float32)}


CUDA, LINKS = torch.device("cuda", 0), {"name": "link_prediction", "target": BUYS[1]}
CASES = {
    "reference": (
        {"arrays": untidy_graph(), "feature_dtype": "fp16"},
        {"name": "sage", "layers": 3},
        [15, 10, 5],
        2**30,
    ),
    "hot rows": ({"arrays": untidy_graph()}, {"name": "gcn"}, [-1, 40], 400),
    "sparse": ({"arrays": untidy_graph(sparse=True)}, {"name": "gat"}, [3, 2], 2**30),
    "typed links": ({"data": shop(), "task": LINKS, "undirected": True}, {"embeddings": 0}, [3, 2], 2**30),
}
CASES["deep"] = {"arrays": untidy_graph()}, {"layers": 3, "norm": "layer", "residual": True}, [3, 2, 2], 2**30
CASES["labor"] = {"arrays": with_hub(), "task": {"name": "link_prediction"}}, {}, [3, 2], 2**30


@contextmanager
def fake_cuda(monkeypatch, values):
    """Copies to the host yield `values` in turn. There are no streams, and every operation is torch's."""

    def next_value(tensor):
        assert tensor.device == CUDA and tensor.shape == values[0].shape
        return SimpleNamespace(numpy=values.popleft().view)

    def host_buffer(tensor):
        assert tensor.device == CPU
        return np.zeros(tensor.shape, str(tensor.dtype).removeprefix("torch."))

    with monkeypatch.context() as patch, FakeTensorMode(allow_non_fake_inputs=True), Indexing():
        patch.setattr(FakeTensor, "cpu", next_value, raising=False)
        patch.setattr(FakeTensor, "numpy", host_buffer, raising=False)
        patch.setattr(torch.cuda, "synchronize", lambda device: None)
        patch.setitem(selection._by_device, CUDA, DeviceOps(None))
        yield


def moved(module, device):
    """`Module.to` swaps a parameter's data, which a real parameter cannot do for a fake one."""
    for layer in module.modules():
        for tensors in (layer._parameters, layer._buffers):
            tensors.update({name: each.detach().to(device) for name, each in tensors.items() if each is not None})
    return module


def step(store, setup, parts, feature_bytes, device):
    """Load the graph and a shard, and return the shard's loss."""
    network, head = (moved(each, device) for each in parts)
    loaders = BothLoaders(store, setup, feature_bytes, network.needs_degrees, device, network.takes_indexed_rows)
    loaders.staging._cuda = False
    batch = loaders.trust_the_device().from_device(Step("train", 0, 0))
    batch = LearnedInputs(setup.dims, store.view(), None, lambda: 0).complete(batch, {})[0]
    with torch.no_grad():
        return head.loss(head(network.train()(batch), batch.seeds), batch.seeds.y)


def run_on_fake_cuda(folder, monkeypatch, case):
    graph, model, fan_outs, feature_bytes = CASES[case]
    store, values = make_store(folder, partitions=2, **graph), deque()
    keys = {"task": graph.get("task", {}), "model": {"hidden": 8, "dropout": 0.3, **model}}
    training = {"num_neighbors": fan_outs, "batch_size": 13, "sampling": "labor" if case == "labor" else "auto"}
    setup = setup_for(store, **keys, training=training)
    parts = build_network(setup.model_config, setup.dims, 0), build_head(setup.objective, [8])
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "cpu", lambda tensor: values.append(tensor.numpy().copy()) or tensor)
        step(store, setup, deepcopy(parts), feature_bytes, CPU)
    with fake_cuda(monkeypatch, values):
        loss = step(store, setup, parts, feature_bytes, CUDA)
    assert not values
    return loss


@pytest.mark.parametrize("case", slow_but(CASES, next(iter(CASES))))
def test_a_step_mixes_no_devices(tmp_path, monkeypatch, case):
    assert run_on_fake_cuda(tmp_path, monkeypatch, case).device == CUDA


def test_nor_does_the_fused_backward_pass(tmp_path, monkeypatch):
    """Autograd does not run on fake CUDA tensors, so the function's two halves are called directly."""
    gradients = []

    def forward_and_backward(*arguments):
        context = SimpleNamespace(needs_input_grad=[False, True])
        context.save_for_backward = lambda *saved: setattr(context, "saved_tensors", saved)
        out = device_layers.Chain.forward(context, *arguments)
        gradients.extend(zip(device_layers.Chain.backward(context, out)[4:], arguments[4:], strict=True))
        return out

    monkeypatch.setattr(device_layers.Chain, "apply", forward_and_backward)
    run_on_fake_cuda(tmp_path, monkeypatch, "reference")
    assert len(gradients) == 9 and all((one.device, one.shape) == (CUDA, other.shape) for one, other in gradients)


def test_a_tensor_left_on_the_host_would_be_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(TorchOps, "dropout_mask", lambda self, ids, width, p, key: torch.ones(len(ids), width))
    with pytest.raises(RuntimeError, match=r"two different devices|same device"):
        run_on_fake_cuda(tmp_path, monkeypatch, "reference")
