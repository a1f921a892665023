"""Whole steps on the GPU's path, with CPU tensors: what they launch and wait for, and how they fall back."""

import weakref

import numpy as np
import pytest
import torch

from raygnn import RunError
from raygnn.device_ops.with_torch import TorchOps
from raygnn.sampling.schedule.steps import Step
from raygnn.spec.errors import Fault
from raygnn.training.data import device_graph
from raygnn.training.data.device.features import HotRows, WholeRows
from raygnn.training.loop.trainer import Trainer
from tests.support.graphs import make_store, untidy_graph
from tests.support.on_device import CPU, BothLoaders, assert_same_batch, compute_as_on_a_gpu, generation, triton_ops
from tests.support.ranks import setup_for

SMALL = {"model": {"hidden": 8, "dropout": 0.3}, "training": {"batch_size": 41, "num_neighbors": [3, 2], "epochs": 9}}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("store"), untidy_graph(), 2, feature_dtype="fp16")


def epoch(trainer, number):
    report = trainer.learn(Step("train", 0, number))
    trainer.evaluate(Step("val", 0))
    return report


def train(store, held, epochs=3, **keys):
    trainer = Trainer(setup := setup_for(store, **SMALL | keys), CPU, "127.0.0.1")
    with generation(trainer, store, setup, held):
        reports = [epoch(trainer, number) for number in range(epochs)]
    return [each.metric_states[0].mean_loss for each in reports], [each.usage.counts for each in reports]


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_the_gpus_path_gives_the_cpus_losses(store, monkeypatch, kernels):
    expected, _ = train(store, "nothing")
    ops = compute_as_on_a_gpu(monkeypatch, triton := triton_ops() if kernels == "triton" else None)
    losses, counts = train(store, "all")
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    assert [each["device_shards"] for each in counts] == [1, 1, 1]
    assert (ops.unchecked is triton) == ("triton_launches" in counts[-1]) == (kernels == "triton")


def test_a_lone_trainer_that_skips_ddps_buckets_gets_the_gradients_that_they_would_hold(store, monkeypatch):
    """An unused parameter has zeros, and a gradient that autograd gives to two parameters is clipped once."""
    model, training = {"import": "tests.support.models:Stacked"}, SMALL["training"] | {"clip_grad_norm": 0.01}
    setup, found = setup_for(store, model=model, training=training), []
    for _ in range(2):
        with generation(trainer := Trainer(setup, CPU, "127.0.0.1"), store, setup, "all"):
            epoch(trainer, 0)
        found.append([each.grad for each in trainer.network.parameters()])
        compute_as_on_a_gpu(monkeypatch, None)
    torch.testing.assert_close(*found, atol=1e-7, rtol=1e-4)


@pytest.mark.parametrize("model", ["sage", "gcn"])
def test_with_a_captured_sampler_the_trainers_own_thread_loads_the_same_batches(store, monkeypatch, model):
    """A CPU has a budget, and so captures, only with `device_memory`."""
    keys = {"model": SMALL["model"] | {"name": model}, "training": SMALL["training"] | {"shards": 2}}
    compute_as_on_a_gpu(monkeypatch, None)
    expected = train(store, "all", **keys)
    monkeypatch.setattr("raygnn.training.loop.sampled.Feeder", lambda *_: pytest.fail("A thread was started"))
    losses, counts = train(store, "all", **keys, resources={"device_memory": "1GB"})
    np.testing.assert_allclose(losses, expected[0], rtol=1e-5)
    for name in ("device_shards", "seeds", "nodes", "edges"):
        assert [each[name] for each in counts] == [each[name] for each in expected[1]]


@pytest.mark.slow
def test_a_step_of_the_reference_model_makes_at_most_150_launches_and_4_waits(tmp_path):
    """The counts depend on the model and the hops, and not on the size of the graph or the batch."""
    from tests.support.launches import steady_step

    store = make_store(tmp_path, synthetic={"nodes": 400, "features": 100, "degree": 25, "classes": 47})
    launches, waits = steady_step(store, batch_size=4)
    assert launches["triton draw"] == 3 and launches["triton layer_inputs_gradient"] == 2
    assert launches.total() <= 150 and waits.total() <= 4, (launches, waits)


class Shifted(TorchOps):
    """Draws with another key, as a miscompiled hash would."""

    def draw(self, indptr, input_ids, nodes, fan_out, key, odd):
        return super().draw(indptr, input_ids, nodes, fan_out, key + 1, odd)


def test_kernels_that_draw_other_edges_give_way_to_torch(store, monkeypatch, caplog):
    compute_as_on_a_gpu(monkeypatch, Shifted())
    loaders = BothLoaders(store, setup_for(store, **SMALL))
    assert_same_batch(loaders.from_device(Step("train", 0, 0)), loaders.from_host(Step("train", 0, 0)))
    assert loaders.graph.sampler is not None and "in place of Triton kernels" in caplog.text


def test_a_device_that_draws_other_edges_gives_way_to_the_host_unless_it_was_asked_for(store, monkeypatch, caplog):
    draw = TorchOps.draw
    monkeypatch.setattr(TorchOps, "draw", lambda *arguments: draw(*arguments[:5], 7, False))
    losses, counts = train(store, "all")
    assert losses == train(store, "nothing")[0] and not any("device_shards" in each for each in counts)
    assert "takes its samples from the host" in caplog.text
    with pytest.raises(RunError, match=r"graph_on is device, but a subgraph .* differs from the host's"):
        train(store, "all", resources={"graph_on": "device"})


def test_features_that_do_not_fit_are_halved(store, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(WholeRows, "__init__", too_large)
    loaders = BothLoaders(store, setup_for(store, **SMALL), feature_bytes=90 * 12)
    hot = loaders.graph.features[0]
    assert isinstance(hot, HotRows)
    out_degree = np.bincount(store.edge_array(0, "source"), minlength=90)
    is_hot = (hot._slot >= 0).numpy()
    assert is_hot.sum() == 45 and out_degree[is_hot].min() >= out_degree[~is_hot].max()
    assert_same_batch(loaders.from_device(Step("train", 0, 0)), loaders.from_host(Step("train", 0, 0)))


def test_edges_that_do_not_fit_are_left_to_the_host(store, monkeypatch):
    def too_large(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(device_graph.DeviceEdges, "load", too_large)
    assert train(store, "all")[0] == train(store, "nothing")[0]
    with pytest.raises(
        RunError, match=r"graph_on is device, but the graph's edges do not fit.* Set it to auto or host"
    ):
        train(store, "all", resources={"graph_on": "device"})


def test_a_step_that_runs_out_of_memory_frees_the_features_then_the_edges_and_is_repeated(store):
    trainer, failures = Trainer(setup := setup_for(store, **SMALL), CPU, "127.0.0.1"), []

    def fail_in_backward(_):
        if failures and failures.pop():
            raise torch.OutOfMemoryError("no room")

    trainer.network.module.convs[0].lin_l.weight.register_hook(fail_in_backward)
    reports = []
    for number, (error, said) in enumerate(
        [(Fault, "graph's features"), (Fault, "graph's edges"), (RunError, "no room")]
    ):
        with generation(trainer, store, setup, "all", number):
            reports.append(epoch(trainer, number))
            failures.append(True)
            with pytest.raises(error, match=said):
                epoch(trainer, number + 1)
    assert [each.metric_states[0].mean_loss for each in reports] == train(store, "nothing")[0]
    assert [each.usage.counts.get("device_shards") for each in reports] == [1, 1, None]


def test_a_validation_step_that_runs_out_of_memory_has_freed_the_features_when_it_is_repeated(store, monkeypatch):
    trainer = Trainer(setup := setup_for(store, **SMALL), CPU, "127.0.0.1")

    def fail(_):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    with generation(trainer, store, setup, "all"), monkeypatch.context() as patch:
        trainer.learn(Step("train", 0, 0))
        rows = weakref.ref(trainer._sampled._graph.features[0].rows)
        patch.setattr(trainer.network, "forward", fail)
        with pytest.raises(Fault, match="graph's features") as caught:
            trainer.evaluate(Step("val", 0))
    caught.value.cycle = caught.value  # as in a worker, which keeps its failure
    del caught
    with generation(trainer, store, setup, "all", 1):
        assert rows() is None
        assert epoch(trainer, 1).metric_states[0].mean_loss == train(store, "nothing")[0][1]
