"""The built-in models on a relation column: the equalities, final predictions and the saved model."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import raygnn
from raygnn.jobs.checks.inference import ends_layerwise
from raygnn.models.building import build_module, build_network
from raygnn.models.weights import split_weights
from tests.support.graphs import make_store
from tests.support.links import KeyedDropout, step_all
from tests.support.marks import slow_but
from tests.support.ranks import Partitions, job_for, setup_for
from tests.support.scored import LOCAL

NODES, RELATIONS = 30, 5
MODELS = {name: {"name": name, "hidden": 8, "dropout": 0.3, "embeddings": 4} for name in ("compgcn", "rgcn", "sage")}
MODELS["rgcn"]["bases"] = 2
LINKS = {"name": "link_prediction"}
SAMPLED = {"epochs": 10, "batch_size": 16, "num_neighbors": [3, 2], "lr": 0.01}


def knowledge_graph():
    codes = np.random.default_rng(0).choice(NODES * NODES * RELATIONS, 200, replace=False)
    source, target, relation = np.unravel_index(codes, (NODES, NODES, RELATIONS))
    table = pd.DataFrame({"source": source, "target": target, "kind": [f"r{each}" for each in relation]})
    return {"edges": {"path": table, "relation": "kind", "reverse": True}, "relations": "column"}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    return {count: make_store(folder, None, count, task=LINKS, **knowledge_graph()) for count in (1, 3)}


def edges_of(store):
    """Return `edge_index_dict` and `edge_type_dict` by input id. The inverse relations are numbered last."""
    assert [len(each.columns.relations) for each in store.manifest.edge_types] == [RELATIONS] * 2
    triples = list(enumerate(name.triple for name in store.manifest.edge_names))
    return (
        {triple: torch.tensor(np.stack(store.ends(at))) for at, triple in triples},
        {triple: torch.tensor(store.edge_array(at, "relation")).long() + at * RELATIONS for at, triple in triples},
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", ["compgcn", "rgcn"])
def test_every_neighbour_equals_plain_pyg_without_the_steps_links(ranks, stores, model):
    store, training = stores[3], SAMPLED | {"num_neighbors": [-1, -1], "lr": 0.002}
    keys = {"task": LINKS | {"decoder": "dot"}, "model": MODELS[model], "training": training}
    ours, setup = ranks.train(store, **keys), setup_for(store, **keys)

    plain = build_network(setup.model_config, setup.dims, 0).module
    plain.dropout, x = KeyedDropout(NODES), torch.tensor(Partitions(store.path, setup).tables(0)[0], requires_grad=True)
    optimizers = torch.optim.Adam(plain.parameters(), 0.002), torch.optim.SparseAdam([x], 0.002)
    sampler, losses = store.sampler(replace(setup.schedule, shards=1)), []
    for step in (step for epoch in range(10) for step in setup.schedule.steps("train", epoch)):
        shard = sampler.shard(step, 0)
        head, tail, other = store.input_id()[[shard.seeds.node, shard.seeds.target, shard.seeds.negative[:, 0]]]
        relation = np.array(store.manifest.targets.edges.relations)[shard.seeds.relation]
        edge_index, edge_type = edges_of(store)
        hidden = [(one * NODES + two) * RELATIONS + relation for one, two in ((head, tail), (tail, head))]
        for triple in edge_index:
            codes = (edge_index[triple][0] * NODES + edge_index[triple][1]) * RELATIONS + edge_type[triple] % RELATIONS
            kept = ~np.isin(codes, hidden)
            edge_index[triple], edge_type[triple] = edge_index[triple][:, kept], edge_type[triple][kept]
        plain.dropout.key, plain.dropout.depth = shard.key, -1
        h = plain({"node": x}, edge_index, None, edge_type)["node"]
        scores = torch.cat([(h[head] * h[each]).sum(dim=1) for each in (tail, other)])
        loss = F.binary_cross_entropy_with_logits(scores, (torch.arange(len(scores)) < len(head)).float())
        loss.backward()
        step_all(optimizers, [x])
        losses.append(loss.item())
    assert len(losses) >= 100
    np.testing.assert_allclose(ours.losses, losses, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["compgcn", "rgcn"])
def test_neither_partitions_nor_trainers_change_the_result(ranks, stores, model):
    def train(partitions, trainers, shards):
        task = LINKS | {"decoder": "transe", "loss": "softmax", "negatives": {"shared": 8, "group": 4}, "rank": "both"}
        training = SAMPLED | {"shards": shards}
        outcome = ranks.train(stores[partitions], trainers, task=task, model=MODELS[model], training=training)
        assert len(outcome.losses) >= 100
        return outcome.losses, outcome.weights[-1], outcome.learned

    torch.testing.assert_close(train(1, 1, 1), train(3, 1, 1), atol=1e-4, rtol=0)
    torch.testing.assert_close(train(3, 1, 2), train(3, 2, 2), atol=0, rtol=0)


@pytest.mark.parametrize("layerwise", [False, True], ids=["sampled", "layerwise"])
@pytest.mark.parametrize("model", slow_but(MODELS, "compgcn"))
def test_final_embeddings_are_those_of_the_plain_module_on_the_whole_graph(ranks, stores, model, layerwise):
    keys = {"task": LINKS, "model": MODELS[model], "training": SAMPLED | {"epochs": 1, "eval_num_neighbors": [-1, -1]}}
    ours = ranks.train(stores[3], layerwise=layerwise, **keys)
    plain = build_module(setup_for(stores[3], **keys).model_config).eval()
    plain.load_state_dict(split_weights(ours.weights[0])[0])
    edge_index, edge_type = edges_of(stores[3])
    h = plain({"node": torch.tensor(ours.learned[0])}, edge_index, None, edge_type)
    np.testing.assert_allclose(ours.embeddings[0], h["node"].detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("model", "fan_out", "is_layerwise"),
    [("compgcn", 3, True), ("rgcn", 3, False), ("sage", 3, False), ("rgcn", -1, True)],
)
def test_a_sum_over_a_samples_relations_is_predicted_by_sampling(stores, model, fan_out, is_layerwise):
    job, said = job_for(stores[1], task=LINKS, model=model, training={"num_neighbors": [fan_out]}), []
    assert ends_layerwise(job, stores[1].manifest, said.append) == is_layerwise
    assert ("more relations" in "".join(said)) != is_layerwise


@pytest.mark.slow
def test_interrupted_equals_uninterrupted_and_the_saved_model_loads(stores, tmp_path):
    job = {"graph": {"store": stores[3].path}, "task": LINKS, "model": MODELS["compgcn"], "training": SAMPLED}
    train = partial(raygnn.train, job, resources=LOCAL)
    whole = train(output=tmp_path / "whole")
    train(output=tmp_path / "parts", callbacks=[lambda event: event.get("step") == 37])
    resumed = train(output=tmp_path / "parts")
    assert resumed.metrics == whole.metrics
    saved = raygnn.load_run(tmp_path / "parts").model
    torch.testing.assert_close(saved.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    edge_index, edge_type = edges_of(stores[3])
    x, last = {"node": torch.ones(NODES, 4)}, list(edge_index)[-1]
    with pytest.raises(raygnn.InputError, match="Pass each edge's number"):
        saved(x, edge_index)
    with pytest.raises(raygnn.InputError, match="no relation number 0"):
        saved(x, edge_index, None, edge_type | {last: edge_type[last] * 0})
