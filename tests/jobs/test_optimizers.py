"""Optimisers, schedules and clipping in whole jobs."""

import numpy as np
import pytest
import torch
from torch_geometric.nn import GraphSAGE

import raygnn
from raygnn.jobs.checks.settings import check_fit
from raygnn.planning.memory.model import ModelSize
from tests.support.graphs import make_store, untidy_graph
from tests.support.marks import slow_but
from tests.support.optimizers import Lion
from tests.support.ranks import job_for
from tests.support.victims import Result

OWN = "tests.support.optimizers"
CHOSEN = {"own": {"import": f"{OWN}:Lion", "args": {"beta": 0.8}}, "sgd": {"name": "sgd", "args": {"momentum": 0.9}}}
STEERED = {"lr_schedule": "cosine", "warmup_steps": 7, "clip_grad_norm": 0.1, "weight_decay": 0.01}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    graph = {name: values for name, values in untidy_graph().items() if name != "x"}
    return make_store(tmp_path_factory.mktemp("store"), graph, 2)


@pytest.fixture
def job(job, store):
    job["training"] |= STEERED
    return job | {"graph": {"store": str(store.path)}, "model": job["model"] | {"embeddings": 4}}


@pytest.mark.parametrize("name", slow_but(CHOSEN, "own"))
def test_a_run_that_is_continued_on_its_schedule_equals_one_that_was_not(job, tmp_path, capsys, name):
    job["training"]["optimizer"] = CHOSEN[name]
    whole = raygnn.train(job, output=tmp_path / "whole")
    said = "".join(capsys.readouterr())
    assert "falls along a cosine to 0 after 25 epochs" in said and "sparse Adam all the same" in said
    raygnn.train(job, overrides={"training.epochs": 9, "training.lr_schedule.epochs": 25})
    assert Result.of(raygnn.train(job).path) == Result.of(whole.path)
    with pytest.raises(raygnn.InputError, match=r"training.epochs: .* laid out for 25 epochs.* training.init_from"):
        raygnn.train(job, training={"epochs": 30})
    warm = {"init_from": whole.path, "epochs": 2, "optimizer": "adamw"}
    assert len(raygnn.train(job, training=warm, output=tmp_path / "warm").result["epochs"]) == 2


@pytest.mark.slow
def test_a_schedule_that_ends_above_zero_can_be_kept_for_more_epochs(job):
    job["training"] |= {"lr_schedule": {"name": "linear", "factor": 0.1}, "epochs": 3}
    raygnn.train(job)
    with pytest.raises(raygnn.InputError, match=r"Set training.lr_schedule.epochs=3 to keep"):
        raygnn.train(job, training={"epochs": 4})
    run = raygnn.train(job, overrides={"training.epochs": 4, "training.lr_schedule.epochs": 3})
    assert len(run.result["epochs"]) == 4


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [CHOSEN["own"], "muon"], ids=["own", "muon"])
def test_many_trainers_equal_one_to_the_last_bit(ranks, store, job, optimizer):
    keys = {"model": job["model"], "training": job["training"] | {"optimizer": optimizer, "shards": 2}}
    alone, together = (ranks.train(store, trainers, **keys) for trainers in (1, 2))
    assert alone.losses == together.losses and len(alone.losses) >= 100
    torch.testing.assert_close(together.weights, alone.weights * 2, atol=0, rtol=0)
    np.testing.assert_array_equal(together.learned[0], alone.learned[0])


@pytest.mark.parametrize("mode", ["sampled", pytest.param("full_graph", marks=pytest.mark.slow)])
def test_every_neighbour_equals_a_plain_loop(tmp_path, mode):
    graph = untidy_graph()
    training = STEERED | {"optimizer": CHOSEN["sgd"], "lr": 0.3, "epochs": 100, "warmup_steps": 0, "mode": mode}
    run = raygnn.train(
        graph={"store": make_store(tmp_path, graph).path},
        model={"hidden": 8, "dropout": 0},
        training=training | ({"num_neighbors": [-1, -1]} if mode == "sampled" else {}),
        resources={"executor": "local", "device": "cpu"},
        output=tmp_path / "run",
    )
    x, edge_index, y, train = (torch.as_tensor(graph[name]) for name in ("x", "edge_index", "y", "train_idx"))
    torch.manual_seed(0)
    model, losses = GraphSAGE(x.shape[1], 8, 2, 3), []
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    for _ in range(100):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model(x, edge_index)[train], y[train]))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
    np.testing.assert_allclose([each["loss"] for each in run.result["epochs"]], torch.stack(losses).detach(), atol=1e-4)


def test_an_own_optimiser_gets_the_jobs_weight_decay_even_if_that_is_zero(store):
    from raygnn.training.loop.optimization import Optimization

    settings = job_for(store, training={"optimizer": f"{OWN}:Lion"}).setup(store.manifest, 1).optimization
    ours, plain = (torch.nn.Parameter(torch.ones(3)) for _ in range(2))
    ours.grad = plain.grad = torch.ones(3)
    Optimization([ours], settings).step(1)
    Lion([plain], settings.lr, weight_decay=0).step()
    assert torch.equal(ours, plain)


@pytest.mark.parametrize(
    ("training", "message"),
    [
        ({"optimizer": "torch.optim:LBFGS"}, "training.optimizer: torch.optim:LBFGS raised .*closure"),
        ({"optimizer": "torch.optim:SparseAdam"}, "training.optimizer: .* does not support dense gradients"),
        ({"optimizer": "torch.optim:Rprop", "warmup_steps": 2}, "training.optimizer: .* ignores changes"),
        ({"optimizer": f"{OWN}:Forgetful"}, "training.optimizer: .* other steps after its state"),
        ({"optimizer": f"{OWN}:Nested"}, "training.optimizer: .* state that cannot be saved"),
        ({"optimizer": f"{OWN}:no_optimizer"}, "training.optimizer: .* made a list"),
        ({"optimizer": f"{OWN}:Lyon"}, "training.optimizer: .* Did you mean 'Lion'"),
        ({"optimizer": {"import": f"{OWN}:Lion", "args": {"betas": 1}}}, "training.optimizer.args: .*'betas'"),
        ({"optimizer": f"{OWN}:plain", "weight_decay": 0.1}, "training.weight_decay: .*takes params, lr"),
        ({"lr_schedule": "cosine", "warmup_steps": 10}, "training.warmup_steps: 10 leaves no step"),
    ],
)
def test_what_would_train_wrongly_is_refused_before_training(store, training, message):
    with pytest.raises(raygnn.InputError, match=message):
        check_fit(job_for(store, training=training), store.manifest)


def test_a_model_without_weights_refuses_an_optimiser_and_weight_decay(tmp_path):
    edges = {"edge_index": untidy_graph()["edge_index"]}
    keys = {"task": {"name": "link_prediction", "decoder": "dot"}, "resources": {"executor": "local"}}
    graph = {"store": make_store(tmp_path, edges, task={"name": "link_prediction"}).path}
    with pytest.raises(raygnn.InputError, match=r"training\.optimizer: this model learns only embeddings"):
        raygnn.train(graph=graph, model={"layers": 0}, training={"optimizer": "sgd"}, output=tmp_path / "run", **keys)
    with pytest.raises(raygnn.InputError, match=r"training\.weight_decay: .* training\.embedding_weight_decay"):
        raygnn.train(graph=graph, model={"layers": 0}, training={"weight_decay": 1}, output=tmp_path / "other", **keys)


def test_the_plan_counts_the_optimisers_state(store):
    def moments(optimizer):
        return ModelSize.of(job_for(store, training={"optimizer": optimizer}).spec, store.manifest.dimensions).moments

    assert [moments(each) for each in ("sgd", CHOSEN["sgd"], "adam", {"args": {"amsgrad": True}})] == [0, 1, 2, 3]
