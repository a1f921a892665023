"""How the final predictions are made: as training saw the graph, and whatever the cluster."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data

import raygnn
from raygnn.jobs.checks.inference import ends_layerwise
from raygnn.jobs.job import read_job
from tests.support.scored import LOCAL, Own, own, random_job
from tests.support.shops import shop


def reason_to_sample(job, overrides=None):
    checked, said = read_job(job, overrides, {}), []
    store = checked.store_request().obtain(lambda _: 1, print)
    store.close()
    assert ends_layerwise(checked, store.manifest, said.append) == (not said)
    return "".join(said)


ALL = {"training.num_neighbors": [-1, -1]}


@pytest.mark.parametrize(
    ("model", "sampler", "overrides", "reason"),
    [
        *((name, "uniform", {}, "^$") for name in ("sage", "gcn", "gat", "gatv2", "gin", "rgcn", "mean", "attention")),
        *((name, "uniform", {}, "how many neighbours") for name in ("sum", "max")),
        ("degrees", "uniform", {}, "the model's output depends on"),
        ("self loops", "uniform", {}, "^$"),
        ("self loops", "uniform", {"training.num_neighbors": [1, 1]}, "how many neighbours"),
        ("two hops", "uniform", {}, "cannot run layer by layer"),
        ("sum", "uniform", ALL, "^$"),
        ("degrees", "uniform", ALL, "beyond the hops"),
        ("mean", "uniform", {"model.args": own("mean", depth=3)["args"]}, "beyond the hops"),
        ("sum", "uniform", {"task.inference": "layerwise"}, "^$"),
        ("sage", "weighted", {}, "by their weights"),
        ("sage", "weighted", {"training.sampling": "auto"}, "by their weights"),
        ("sage", "weighted", {"training.sampling": "uniform"}, "^$"),
        ("sage", "weighted", ALL, "^$"),
        ("sage", "weighted", {"task.inference": "layerwise"}, "^$"),
        ("sage", "recent", {}, "most recent"),
        ("sage", "uniform", {"training.num_neighbors": [4, 0]}, "fan-out of 0"),
        ("sage", "uniform", {"training.eval_num_neighbors": [1, 0]}, "^$"),
        ("sage", "weighted", {"training.eval_num_neighbors": [-1, -1]}, "by their weights"),
        ("gat", "uniform", {"training.num_neighbors": [1, 1]}, "self loop"),
    ],
)
def test_auto_goes_layer_by_layer_only_where_that_is_what_training_saw(tmp_path, model, sampler, overrides, reason):
    job, _ = random_job(tmp_path, model=model, sampler=sampler)
    assert re.search(reason, reason_to_sample(job, overrides))


def test_hgt_samples_where_fan_outs_change_the_shares_of_its_edge_types(tmp_path):
    task = {"name": "node_classification", "target": "item"}
    store = raygnn.partition(shop(), task=task, resources=LOCAL, output=tmp_path / "shop")
    job = {"graph": {"store": store.path}, "model": "hgt", "task": task, "resources": LOCAL}
    assert "all edge types at once" in reason_to_sample(job)
    assert not reason_to_sample(job, ALL)
    assert not reason_to_sample(random_job(tmp_path, model="hgt", sampler="uniform")[0])


def test_weighted_sampling_is_scored_as_it_was_validated_and_predict_keeps_the_method(tmp_path):
    """Only the few heavy edges come from a node's own class."""
    random, y = np.random.default_rng(0), np.arange(200) % 2
    target = np.repeat(np.arange(200), 30)
    is_heavy = np.arange(len(target)) % 30 < 10
    source = 2 * random.integers(100, size=len(target)) + np.where(is_heavy, y[target], 1 - y[target])
    graph = {
        "nodes": {"path": pd.DataFrame({"id": range(200), "x": y + random.normal(size=200) / 2, "label": y})},
        "edges": {"path": pd.DataFrame({"source": source, "target": target, "w": 1000.0**is_heavy}), "weight": "w"},
    }
    graph["nodes"]["features"] = ["x"]
    training = {"epochs": 10, "num_neighbors": [8], "lr": 0.05}
    run = raygnn.train(graph=graph, training=training, resources=LOCAL, output=tmp_path / "run")
    assert run.result["inference"] == "sampled" and run.metrics["test"]["accuracy"] > 0.9

    def accuracy(name, overrides):
        table = raygnn.predict(run, output=tmp_path / name, overrides=overrides).to_pandas()
        return json.loads((tmp_path / name / "_SUCCESS").read_text())["inference"], (table["prediction"] == y).mean()

    method, as_trained = accuracy("kept", {})
    assert method == "sampled" and as_trained > 0.9
    method, with_all = accuracy("told", {"task.inference": "layerwise"})
    assert method == "layerwise" and with_all < 0.7


@pytest.mark.parametrize("key", ["num_neighbors", "eval_num_neighbors"])
def test_fan_outs_that_predict_is_given_are_used(tmp_path, key):
    job, _ = random_job(tmp_path)
    run = raygnn.train(job)
    table = raygnn.predict(run, output=tmp_path / "alone", training={key: [0, 0]}).to_pandas()
    with raygnn.loader(job) as loader:
        batch = next(loader.batches("test"))
    alone = run.model(batch.x, batch.edge_index[:, :0]).softmax(dim=1)[: batch.batch_size].detach()
    assert run.result["inference"] == "layerwise"
    np.testing.assert_allclose(np.stack(table.set_index("id").loc[batch.seed_id, "scores"]), alone, atol=1e-5)


def test_a_model_that_counts_neighbours_finds_those_of_its_last_hop_as_in_training(tmp_path):
    """A batch of this small graph has every edge, so `GCNConv` was trained with the true degrees."""
    torch.manual_seed(0)
    ring = torch.stack([torch.arange(30).repeat(3), (torch.arange(30) + torch.tensor([[1], [7], [11]])).ravel() % 30])
    data = Data(torch.randn(30, 4), ring, y=torch.arange(30) % 3)
    keys = {"training": {"epochs": 1, "num_neighbors": [3, 3]}, "resources": LOCAL, "output": tmp_path / "run"}
    run = raygnn.train(data, model=Own(4, 3, "degrees"), overrides={"graph.split": {"train": 1}}, **keys)
    one = raygnn.predict(run, output=tmp_path / "one", seeds=[5]).to_pandas()
    whole = run.model(data.x, data.edge_index).softmax(dim=1).detach()
    assert run.result["inference"] == "sampled"
    np.testing.assert_allclose(one["scores"][0], whole[5], atol=1e-5)


@pytest.mark.parametrize("model", ["sage", "mean"])
def test_a_device_with_no_room_for_the_final_pass_is_refused_before_training(tmp_path, model):
    job, _ = random_job(tmp_path, model=model)
    with pytest.raises(raygnn.InputError, match=r"task\.inference=sampled") as refusal:
        raygnn.train(job, resources={"device_memory": "2MB"})
    assert not list(tmp_path.glob("run/checkpoints/*"))
    least = re.search(r"resources.device_memory=(\w+)", str(refusal.value))[1]
    assert raygnn.train(job, resources={"device_memory": least}).result["inference"] == "layerwise"
