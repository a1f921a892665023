"""Link prediction on several types with learned embeddings: the equalities, layer-wise prediction and ranking."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from raygnn.fullgraph.replayed.replay import Replay
from raygnn.models.building import build_module, build_network
from raygnn.models.ops.dropout import dropout_mask
from raygnn.models.tracing.tracer import NotLayerwise
from raygnn.models.weights import split_weights
from raygnn.sampling.kernels import derive_key
from tests.support.graphs import make_store
from tests.support.links import step_all
from tests.support.marks import slow_but
from tests.support.ranks import Partitions, setup_for
from tests.support.shops import BUYS, LINKS, shop, stored_graph

MODELS = {name: {"name": name, "hidden": 8, "dropout": 0.3, "embeddings": 4} for name in ("sage", "gat", "rgcn")}
MODELS["gat"]["heads"], MODELS["rgcn"]["bases"] = 2, 2
MODELS["hgt"] = MODELS["gat"] | {"name": "hgt", "norm": "layer"}
MODELS["deep"] = MODELS["sage"] | {"norm": "layer", "residual": True}
OWN = {
    name: {"import": f"tests.support.shops:{name}", "embeddings": {"user": 4, "item": 3}}
    for name in ("ByType", "Transformer", "converted")
}
TASK = LINKS | {"negatives": {"uniform": 2, "in_shard": True}, "decoder": "distmult", "k": [1, 5]}
SAMPLED = {"epochs": 20, "batch_size": 13, "num_neighbors": {"default": [3, 2], "makes": [1, 0]}, "lr": 0.01}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder, graph = tmp_path_factory.mktemp("stores"), {"undirected": True, "split": {"val": 0.15, "test": 0.15}}
    data = shop(columns=True)
    del data[BUYS].edge_label  # An edge that is labelled 0 would be no link.
    return {count: make_store(folder, None, count, data=data, task=LINKS, **graph) for count in (1, 3)}


def assert_same(one, other, atol=1e-4):
    np.testing.assert_allclose(one.losses, other.losses, atol=atol, rtol=0)
    for weights in other.weights:
        torch.testing.assert_close(weights, one.weights[0], atol=atol, rtol=0)
    torch.testing.assert_close(
        [one.scores, one.learned, one.embeddings], [other.scores, other.learned, other.embeddings], atol=atol, rtol=0
    )
    assert other.metrics == {split: pytest.approx(metrics, abs=1e-4) for split, metrics in one.metrics.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("model", "groups"), [("sage", 2), ("hgt", 1)])
def test_many_trainers_equal_one(ranks, stores, model, groups):
    keys = {"task": TASK, "model": MODELS[model], "training": {**SAMPLED, "shards": 3}}
    alone = ranks.train(stores[3], 1, **keys)
    assert len(alone.losses) >= 100 and np.mean(alone.losses[-20:]) < 0.98 * np.mean(alone.losses[:20])
    for held in (["nothing"] * 2, ["all", "nothing", "edges"])[:groups]:
        assert_same(alone, ranks.train(stores[3], len(held), held=held, **keys), atol=0)


@pytest.mark.parametrize("model", slow_but(["rgcn", "hgt"], "rgcn"))
def test_partitioned_equals_unpartitioned(ranks, stores, model):
    keys = {"task": TASK, "model": MODELS[model], "training": {**SAMPLED, "shards": 1}}
    assert_same(ranks.train(stores[1], **keys), ranks.train(stores[3], **keys))


class KeyedDropout(torch.nn.Module):
    """Gives the plain module the masks that raygnn draws. It is called for each type of each layer in turn."""

    def forward(self, x):
        (depth, node_type), self.calls = divmod(self.calls, 3), self.calls + 1
        return x * dropout_mask(torch.arange(len(x)), x.shape[1], 0.3, derive_key(self.key, "nodes", depth, node_type))


@pytest.mark.parametrize("model", slow_but(MODELS, "sage"))
def test_every_neighbour_equals_plain_pyg_without_the_steps_links(ranks, stores, model):
    store, training = stores[3], {"epochs": 20, "batch_size": 13, "num_neighbors": [-1, -1], "shards": 2, "lr": 0.002}
    keys = {"task": LINKS, "model": MODELS[model], "training": training}
    ours, setup = ranks.train(store, 2, held=["all", "nothing"], **keys), setup_for(store, **keys)

    plain = build_network(setup.model_config, setup.dims, 0).module
    plain.dropout, users = KeyedDropout(), torch.tensor(Partitions(store.path, setup).tables(0)[0], requires_grad=True)
    optimizers = torch.optim.Adam(plain.parameters(), 0.002), torch.optim.SparseAdam([users], 0.002)
    graph = stored_graph(store, {0: users})
    graph[0]["user"] = users
    sampler, losses = store.sampler(replace(setup.schedule, shards=1)), []
    for step in (step for epoch in range(20) for step in setup.schedule.steps("train", epoch)):
        shard = sampler.shard(step, 0)
        user, seeds = store.input_id(0)[shard.seeds.node], shard.seeds
        item, other = store.input_id(1)[[seeds.target, seeds.negative[:, 0]]]
        x, edge_index, edge_attr = (dict(each) for each in graph)
        for triple, (of_user, of_item) in ((BUYS, (0, 1)), (("item", "rev_buys", "user"), (1, 0))):
            kept = ~np.isin(edge_index[triple][of_user] * 100 + edge_index[triple][of_item], user * 100 + item)
            edge_index[triple], edge_attr[triple] = edge_index[triple][:, kept], edge_attr[triple][kept]
        plain.dropout.key, plain.dropout.calls = shard.key, 0
        h = plain(x, edge_index, edge_attr)
        scores = torch.cat([(h["user"][user] * h["item"][each]).sum(dim=1) for each in (item, other)])
        loss = F.binary_cross_entropy_with_logits(scores, (torch.arange(len(scores)) < len(user)).float())
        loss.backward()
        for parameter in plain.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        step_all(optimizers, [users])
        losses.append(loss.item())
    assert len(losses) >= 100
    np.testing.assert_allclose(ours.losses, losses, atol=1e-4)
    np.testing.assert_allclose(ours.learned[0], users.detach(), atol=1e-3)


@pytest.mark.parametrize("layerwise", [False, True], ids=["sampled", "layerwise"])
@pytest.mark.parametrize("model", slow_but([*MODELS, *OWN], "sage", "converted"))
def test_scores_and_ranks_are_those_of_the_plain_module_on_the_whole_graph(ranks, stores, model, layerwise):
    store, training = (
        stores[3],
        {"epochs": 2, "batch_size": 20, "eval_num_neighbors": [-1, -1], "shards": 3, "lr": 0.02},
    )
    keys = {"task": TASK, "model": (MODELS | OWN)[model], "training": training}
    ours, setup = ranks.train(store, 2, layerwise=layerwise, **keys), setup_for(store, **keys)

    plain, (weights, decoder) = build_module(setup.model_config).eval(), split_weights(ours.weights[0])
    x, edge_index, edge_attr = stored_graph(store, ours.learned)
    plain.load_state_dict(weights)
    with torch.no_grad():
        h = plain(x, edge_index, *[edge_attr] * (model not in ("Transformer", "converted")))
    torch.testing.assert_close(ours.embeddings, {0: h["user"].numpy(), 1: h["item"].numpy()}, atol=1e-4, rtol=1e-4)
    scores = (ours.embeddings[0] * decoder["relations"].numpy()).astype(float) @ ours.embeddings[1].T
    user, item = shop()[BUYS].edge_index.numpy()
    np.testing.assert_allclose(ours.scores[:, 0], scores[user, item], atol=1e-4)

    others = scores.copy()
    others[user, item] = -np.inf
    places = np.array([1 + (others[u] > scores[u, i]).sum() for u, i in store.links("test")])
    expected = {"mrr": np.mean(1 / places), "recall@1": np.mean(places <= 1), "recall@5": np.mean(places <= 5)}
    assert {name: ours.metrics["test"][name] for name in expected} == pytest.approx(expected)


def test_a_model_that_looks_at_all_nodes_is_not_taken_layer_by_layer(stores):
    setup = setup_for(stores[1], task=LINKS, model={"import": "tests.support.shops:Centred"})
    with pytest.raises(NotLayerwise, match="its result changes when nodes are taken a few at a time"):
        Replay(
            build_network(setup.model_config, setup.dims, 0),
            torch.device("cpu"),
            checked=True,
            embeddings=False,
        )


def test_a_stage_reads_only_what_its_layer_needs(stores):
    setup = setup_for(stores[1], task=LINKS, model=OWN["converted"])
    replay = Replay(
        build_network(setup.model_config, setup.dims, 0), torch.device("cpu"), checked=True, embeddings=False
    )
    assert [(bool(stage.inputs), bool(stage.reads)) for stage in replay.stages] == [(True, False)] * 3 + [
        (False, True)
    ] * 4


def test_ranking_can_pick_the_best_epoch_with_a_loss_and_a_metric_of_ones_own(ranks, stores):
    own = "tests.support.shops:lowest_score"
    task = LINKS | {"metric": ["mrr", own], "loss": "tests.support.shops:hinge"}
    setup = setup_for(stores[3], task=task)
    outcome = ranks.train(stores[3], 2, task=task, model=MODELS["sage"], training={"epochs": 2, "shards": 2})
    assert (setup.objective.ranks, list(outcome.metrics["val"])[:2]) == ("always", ["mrr", own])
    assert outcome.losses[0] == pytest.approx(1, abs=0.3)
