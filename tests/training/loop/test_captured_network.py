"""Training on padded batches, as CUDA graphs replay it. On CPU tensors the network itself runs on them."""

import numpy as np
import pytest

from raygnn.training.data.device import padding
from raygnn.training.loop.trainer import Trainer
from tests.support.graphs import make_store, untidy_graph
from tests.support.marks import slow_but
from tests.support.on_device import CPU, REPLAYED, compute_as_on_a_gpu, generation, own_steps
from tests.support.ranks import setup_for

TRAINING = {"epochs": 2, "batch_size": 13, "num_neighbors": [3, 2, 2], "shards": 2}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("store"), untidy_graph(), 2)


def train(store, model, *, captures, between=lambda trainer: None, device=CPU):
    """Return each step's loss, and how many of its shards were replayed. A CPU captures only with `device_memory`."""
    resources = {"device_memory": "1GB"} if captures and device == CPU else {}
    setup, reports = setup_for(store, model=model | {"layers": 3}, training=TRAINING, resources=resources), []
    with pytest.MonkeyPatch.context() as patch:
        compute_as_on_a_gpu(patch, None)
        with generation(trainer := Trainer(setup, device, "127.0.0.1"), store, setup, "all"):
            for epoch in range(2):
                reports += map(trainer.learn, setup.schedule.steps("train", epoch))
                for step in setup.schedule.steps("val"):
                    trainer.evaluate(step)
                between(trainer)
    losses = [each.metric_states[0].mean_loss for each in reports]
    return losses, [each.usage.counts.get("replayed_shards", 0) for each in reports]


def replayed_shards(store, model, **keys):
    (expected, none), (losses, replayed) = (train(store, model, captures=each, **keys) for each in (False, True))
    np.testing.assert_allclose(losses, expected, rtol=2e-5)
    assert not any(none)
    return replayed


@pytest.mark.parametrize("model", slow_but(REPLAYED, "gcn", "residual"))
def test_padding_changes_no_loss(store, model):
    replayed = replayed_shards(store, REPLAYED[model])
    assert sum(replayed) >= 1.5 * len(replayed) and replayed[-1] == 2, "The last step of an epoch has fewer seeds"


def test_a_later_generation_pads_alike_and_so_gives_the_same_bits(store, monkeypatch):
    expected, _ = train(store, REPLAYED["sage"], captures=True)
    compute_as_on_a_gpu(monkeypatch, None)
    setup = setup_for(
        store, model=REPLAYED["sage"] | {"layers": 3}, training=TRAINING, resources={"device_memory": "1GB"}
    )
    trainer, reports = Trainer(setup, CPU, "127.0.0.1"), []
    for epoch in range(2):
        with generation(trainer, store, setup, "all", epoch):
            reports += map(trainer.learn, setup.schedule.steps("train", epoch))
    assert [each.metric_states[0].mean_loss for each in reports] == expected
    assert reports[-1].usage.counts["replayed_shards"] == 2


def test_a_batch_that_has_no_room_runs_as_it_is(store, monkeypatch):
    monkeypatch.setattr(padding, "_DEVIATIONS", 0)
    replayed = replayed_shards(store, REPLAYED["sage"])
    assert 0 < sum(replayed) < 2 * len(replayed)


def test_nothing_is_replayed_once_a_parameter_has_moved(store):
    def move(trainer):
        parameter = next(trainer.network.parameters())
        parameter.data = parameter.data.clone()

    first, second = np.split(np.array(replayed_shards(store, REPLAYED["sage"], between=move)), 2)
    assert first.any() and not second.any()


@pytest.mark.slow
def test_nor_once_the_users_model_has_changed(store):
    def change(trainer):
        trainer.network.module.dropout = 0.1

    first, second = np.split(np.array(replayed_shards(store, REPLAYED["residual"], between=change)), 2)
    assert first.any() and not second.any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [own_steps("not fused"), {"import": "tests.support.models:Stateful"}], ids=["own layer", "batch norm"]
)
def test_a_model_that_runs_the_users_code_or_mixes_nodes_is_not_replayed(store, model):
    assert not any(train(store, model, captures=True)[1])


@pytest.mark.slow
def test_nor_is_one_that_draws_from_torchs_generator(store):
    args = {"hidden_channels": 8, "num_layers": 3, "dropout": 0.3, "add_self_loops": False}
    assert not any(replayed_shards(store, {"import": "torch_geometric.nn:GAT", "args": args}))


def test_graphs_that_give_another_result_are_not_used(store, monkeypatch, caplog):
    monkeypatch.setattr(padding, "derive_key", lambda *_: 7)
    assert not any(replayed_shards(store, REPLAYED["sage"]))
    assert "runs its model without a CUDA graph" in caplog.text
