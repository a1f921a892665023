import numpy as np
import pytest
import torch

from raygnn import InputError
from raygnn.models.user.errors import ModelError, users_code
from raygnn.sampling.schedule.steps import Step
from raygnn.spec.errors import StepOutOfOrder
from raygnn.spec.units import parse_size
from raygnn.training.loop.trainer import Trainer
from tests.support.graphs import make_store, untidy_graph
from tests.support.ranks import setup_for


def test_more_partitions_than_nodes_and_fewer_seeds_than_trainers(ranks, tmp_path):
    graph = {
        "edge_index": np.array([[0, 1, 1], [1, 1, 2]]),
        "x": np.eye(4, dtype=np.float32),
        "y": np.array([0, 1, 0, -1]),
        "train_idx": np.array([1]),
        "test_idx": np.array([]),
    }
    keys = {"model": {"name": "gcn", "dropout": 0}, "training": {"epochs": 12, "shards": 3, "lr": 0.02}}
    outcome = ranks.train(make_store(tmp_path, graph, 7), 3, **keys)
    assert outcome.losses == ranks.train(make_store(tmp_path, graph, 1), 1, **keys).losses
    assert outcome.scores.shape == (4, 2)
    assert outcome.scores[1, 1] > 0.9


@pytest.mark.parametrize("model", ["sage", "gcn", "gat", "gatv2", "gin"])
def test_a_graph_without_edges_trains(ranks, tmp_path, model):
    store = make_store(tmp_path, {**untidy_graph(), "edge_index": np.empty((2, 0), int)}, 2)
    losses = ranks.train(store, model=model, training={"epochs": 15, "lr": 0.02}).losses
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("model", ["sage", "gcn", "gat", "gatv2", "gin"])
def test_bf16_stays_near_fp32(ranks, tmp_path, model):
    store = make_store(tmp_path, untidy_graph(sparse=model == "sage"), 2)
    exact, rough = (
        ranks.train(store, model={"name": model, "hidden": 16}, training={"epochs": 5, "precision": precision}).losses
        for precision in ("fp32", "bf16")
    )
    assert exact != rough
    np.testing.assert_allclose(exact, rough, rtol=0.05)


def test_cached_layers_work_and_ranks_share_batch_statistics(ranks, tmp_path):
    model = {"import": "tests.support.models:Stateful"}
    outcome = ranks.train(make_store(tmp_path, untidy_graph(), 2), 2, model=model, training={"epochs": 3, "shards": 2})
    first, second = (weights["norm.module.running_mean"] for weights in outcome.weights)
    assert first.abs().sum() > 0
    assert torch.equal(first, second)


def test_batch_norm_survives_a_shard_of_one_isolated_seed(ranks, tmp_path):
    store = make_store(tmp_path, {**untidy_graph(), "edge_index": np.empty((2, 0), int)})
    outcome = ranks.train(
        store, model={"import": "tests.support.models:Stateful"}, training={"epochs": 1, "batch_size": 40}
    )
    assert len(outcome.losses) == 2 and np.isfinite(outcome.losses).all()


def test_an_error_in_the_model_shows_only_the_users_frames(ranks, tmp_path):
    with pytest.raises(ModelError) as caught:
        ranks.train(make_store(tmp_path, untidy_graph()), model={"import": "tests.support.models:Fails"})
    text = str(caught.value)
    assert text.count("File ") == 1
    assert "models.py" in text and "raise KeyError" in text


def test_no_frame_of_any_of_our_packages_is_shown():
    with pytest.raises(ModelError) as caught, users_code():
        parse_size("much")
    assert str(caught.value).count("File ") == 1 and __file__ in str(caught.value)


def test_a_model_with_the_wrong_output_is_refused(ranks, tmp_path):
    with pytest.raises(InputError, match=r"Pooled.forward returned shape \[3\].*a row for each node"):
        ranks.train(make_store(tmp_path, untidy_graph()), model={"import": "tests.support.models:Pooled"})


def test_a_trainer_refuses_to_skip_a_step(tmp_path):
    setup = setup_for(make_store(tmp_path, untidy_graph(), 1), training={"batch_size": 1000})
    with pytest.raises(StepOutOfOrder, match="A trainer was asked for step 2 after step 0"):
        Trainer(setup, torch.device("cpu"), "127.0.0.1").learn(Step("train", 0, 1))
