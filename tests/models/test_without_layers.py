"""`model.layers: 0`: matrix factorisation and MLPs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import raygnn
from raygnn.models.building import build_network
from raygnn.models.ops.dropout import dropout_mask
from raygnn.sampling.kernels import derive_key
from raygnn.sampling.schedule.steps import Step
from tests.support.graphs import make_store, untidy_graph
from tests.support.ranks import Partitions, setup_for
from tests.support.shops import BUYS, LINKS, shop

LOCAL = {"executor": "local", "device": "cpu"}
TRAINING = {"epochs": 20, "batch_size": 13, "lr": 0.02}


def pairs():
    return {"edge_index": np.random.default_rng(0).integers(30, size=(2, 100)), "num_nodes": 30}


@pytest.fixture(scope="module")
def links(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("links"), pairs(), 3, task={"name": "link_prediction"})


@pytest.mark.parametrize("sparse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_with_features_it_is_an_mlp_that_reads_no_edges(tmp_path, sparse):
    np.savez(tmp_path / "graph.npz", **(graph := untidy_graph(sparse=sparse)))
    job = {"graph": {"arrays": tmp_path / "graph.npz"}, "model": {"layers": 0}, "training": {"epochs": 2}}
    assert raygnn.plan(job, resources=LOCAL).fits
    run = raygnn.train(job, resources=LOCAL, output=tmp_path / "run")
    expected = raygnn.load_run(run.path).model(torch.as_tensor(graph["x"])).softmax(dim=1).detach()
    for predictions in (run.predictions, raygnn.predict(run.path, output=tmp_path / "again", embeddings=True)):
        np.testing.assert_allclose(np.stack(predictions.to_pandas()["scores"]), expected, atol=1e-5)
    sample = raygnn.sample(job, seeds=5)
    assert (sample.num_nodes, sample.num_edges) == (5, 0)


def test_with_embeddings_alone_it_is_matrix_factorisation(ranks, links):
    keys = {
        "task": {"name": "link_prediction", "decoder": "dot"},
        "model": {"layers": 0, "embeddings": 4, "dropout": 0.2},
        "training": TRAINING | {"shards": 2},
    }
    ours, setup = ranks.train(links, 2, **keys), setup_for(links, **keys)
    table = torch.tensor(Partitions(links.path, setup).tables(0)[0], requires_grad=True)
    optimizer, sampler, losses = torch.optim.SparseAdam([table], 0.02), links.sampler(setup.schedule), []
    for step in (step for epoch in range(20) for step in setup.schedule.steps("train", epoch)):
        shards = [sampler.shard(step, index) for index in setup.schedule.shards_of(step, 0, 1)]
        assert all(shard.subgraph.edges == [] for shard in shards)
        ends = np.hstack([[each.seeds.node, each.seeds.target, each.seeds.negative[:, 0]] for each in shards])
        h = table * dropout_mask(torch.arange(30), 4, 0.2, derive_key(shards[0].key, "nodes", 0, 0))
        source, target, other = h[links.input_id(0)[ends]]
        loss = (F.softplus(-(source * target).sum(1)) + F.softplus((source * other).sum(1))).mean() / 2
        loss.backward()
        table.grad = table.grad.to_sparse(1)  # A row whose whole gradient is dropped out takes no step.
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert len(losses) >= 100
    np.testing.assert_allclose(ours.losses, losses, atol=1e-4)
    np.testing.assert_array_equal(ours.embeddings[0], ours.learned[0])


def test_a_model_without_weights_resumes_and_predicts(tmp_path):
    np.savez(tmp_path / "graph.npz", **pairs())
    job = {
        "graph": {"arrays": tmp_path / "graph.npz"},
        "task": "link_prediction",
        "model": {"layers": 0, "embeddings": 4},
        "training": TRAINING | {"epochs": 3},
        "resources": LOCAL,
    }
    run = raygnn.train(job, output=tmp_path / "run")
    assert not list(run.model.parameters()) and run.model.dropout.p == 0
    again = raygnn.predict(run.path, output=tmp_path / "again")
    np.testing.assert_array_equal(again.to_pandas()["score"], run.predictions.to_pandas()["score"])


def test_a_type_with_features_is_brought_to_the_width_of_the_others_embeddings(tmp_path):
    data = shop()
    store = make_store(tmp_path, None, 1, data=data, task=LINKS)
    setup = setup_for(store, task=LINKS, model={"layers": 0, "embeddings": 5, "hidden": 7})
    network, shard = build_network(setup.model_config, setup.dims, 0), Step("train", 0, 0)
    out = network(network.trial_graph(torch.device("cpu")).whole(0))
    assert [each.shape[1] for each in out.values()] == [5, 5]
    assert (network.module.node_types, list(network.module.inputs)) == ([BUYS[0], BUYS[2]], ["1"])
    assert store.sampler(setup.schedule).shard(shard, 0).usage.counts["edges"] == 0


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("training.num_neighbors", [5]),
        ("training.sampling", "labor"),
        ("training.mode", "full_graph"),
        ("task.inference", "layerwise"),
        ("resources.graph_on", "device"),
        ("model.heads", 2),
    ],
)
def test_keys_for_message_passing_are_refused(key, value):
    with pytest.raises(raygnn.InputError, match=f"{key}: is for message passing"):
        raygnn.plan({"graph": {"synthetic": {}}, "model": {"name": "gat", "layers": 0}}, overrides={key: value})


def test_a_hidden_width_that_embeddings_would_ignore_is_refused(links):
    with pytest.raises(raygnn.InputError, match=r"model\.hidden: .* set the width with model\.embeddings"):
        setup_for(links, task={"name": "link_prediction"}, model={"layers": 0, "hidden": 128, "embeddings": 32})
