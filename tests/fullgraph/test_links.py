"""Whole-graph training of links and of learned embeddings, and `lightgcn`, against plain PyG. No Ray."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.utils import remove_self_loops

import raygnn
from raygnn.models.building import build_network
from raygnn.sampling.joined_ids import JoinedIds
from tests.support.graphs import make_store, untidy_graph
from tests.support.links import train_plainly
from tests.support.marks import slow_but
from tests.support.passes import Conditions, train_under
from tests.support.ranks import Partitions, setup_for
from tests.support.shops import LINKS, shop, stored_graph

LIGHT = {"name": "lightgcn", "layers": 2, "embeddings": 4}
WHOLE = {"mode": "full_graph", "epochs": 13, "batch_size": 8, "lr": 0.01, "shards": 3}
SHARED = {"negatives": {"shared": 5, "group": 6, "uniform": 1}, "loss": "softmax"}
TASKS = {
    "shared": LINKS | SHARED | {"decoder": "cosine", "rank": "both"},
    "bpr": LINKS | {"negatives": 2, "loss": "bpr", "decoder": "distmult"},
}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("stores"), shop()
    del data["item"].x, data["item"].y, data["brand"].x
    data["item"].num_nodes, data["brand"].num_nodes = 18, 2
    data["user", "follows", "user"].edge_index = torch.tensor([[0, 1, 2, 23], [0, 5, 7, 23]])
    graph = {"undirected": True, "split": {"val": 0.1, "test": 0.1}}
    return {count: make_store(folder, None, count, data=data, task=LINKS, **graph) for count in (1, 3)}


def first_tables(store, setup):
    return [torch.tensor(each, requires_grad=True) for each in Partitions(store.path, setup).tables(0).values()]


def pygs_lightgcn(store, tables):
    """Return the outputs by node type."""
    sizes, kinds = [len(each) for each in tables], store.manifest.edge_types
    first = np.cumsum([0, *sizes])
    edges = [np.stack(store.ends(at)) + first[[[k.source_type], [k.target_type]]] for at, k in enumerate(kinds)]
    model = pyg.LightGCN(sum(sizes), 4, 2)
    del model.embedding.weight
    model.embedding.weight = torch.cat(tables)
    return dict(enumerate(model.get_embedding(remove_self_loops(torch.tensor(np.hstack(edges)))[0]).split(sizes)))


def assert_same(one, other, atol=1e-4):
    np.testing.assert_allclose(one.losses, other.losses, atol=atol, rtol=0)
    torch.testing.assert_close([one.scores, one.learned], [other.scores, other.learned], atol=10 * atol, rtol=0)


def test_joined_ids_number_each_node_once_and_keep_ranges(stores):
    manifest = stores[3].manifest
    ids = JoinedIds(manifest)
    joined = [ids.join(at, np.arange(each.count)) for at, each in enumerate(manifest.node_types)]
    assert sorted(np.concatenate(joined)) == list(range(manifest.nodes))
    for at, positions, nodes in ids.split(np.arange(manifest.nodes)):
        assert (positions.tolist(), nodes.tolist()) == (joined[at].tolist(), list(range(len(nodes))))
        bounds = range(manifest.nodes + 1)
        assert ids.bounds_of(at, bounds) == np.searchsorted(joined[at], bounds).tolist()
        assert ids.bounds_of(at, ids.offsets) == manifest.node_types[at].offsets


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_lightgcn_on_several_types_equals_pygs(ranks, stores, name):
    store, keys = stores[3], {"task": TASKS[name], "model": LIGHT, "training": WHOLE}
    ours, setup = ranks.train(store, 2, **keys), setup_for(store, **keys)
    tables = first_tables(store, setup)
    losses = train_plainly(store, setup, TASKS[name], tables, torch.nn.Module(), lambda: pygs_lightgcn(store, tables))
    assert len(losses) >= 100
    np.testing.assert_allclose(ours.losses, losses, atol=1e-4)
    with torch.no_grad():
        h = pygs_lightgcn(store, tables)
        torch.testing.assert_close(ours.embeddings, {at: h[at].numpy() for at in (0, 1)}, atol=1e-3, rtol=0)
        saved = raygnn.LightGCN(2)(*stored_graph(store, ours.learned)[:2])
    torch.testing.assert_close(saved["item"].numpy(), ours.embeddings[1])


@pytest.mark.slow
def test_trainers_partitions_strategies_chunks_and_disks_change_nothing(ranks, stores):
    keys = {"task": TASKS["shared"], "model": LIGHT | {"dropout": 0.2}, "training": WHOLE}
    alone = ranks.train(stores[1], **keys)
    assert np.mean(alone.losses[-20:]) < 0.9 * np.mean(alone.losses[:20])
    assert_same(alone, ranks.train(stores[3], 3, **keys | {"training": WHOLE | {"remote_neighbors": "cache"}}))
    keys["training"] = WHOLE | {"epochs": 2}
    alone = ranks.train(stores[1], **keys)
    for trainers, conditions in (
        (1, Conditions(chunk_bytes=2000, on_disk=True)),
        (2, Conditions(chunk_bytes=500, device_room=2**20)),
        (3, Conditions(slowness=(1, 3, 1e6))),
    ):
        assert_same(alone, train_under(conditions, ranks, stores[3], trainers, **keys))


@pytest.mark.parametrize("name", slow_but(["sage", "gcn", "gat"], "sage"))
def test_features_beside_learned_embeddings_equal_pyg(ranks, tmp_path, name):
    arrays = {key: untidy_graph(nodes=40, edges=100)[key] for key in ("x", "edge_index")}
    store, task = make_store(tmp_path, arrays, 2, task="link_prediction"), {"name": "link_prediction", **SHARED}
    model = {"name": name, "hidden": 8, "dropout": 0, "embeddings": {"node": 3}}
    keys = {"task": task, "model": model, "training": WHOLE | {"epochs": 4}}
    ours, setup = ranks.train(store, 2, **keys), setup_for(store, **keys)
    module, tables = build_network(setup.model_config, setup.dims, 0).module, first_tables(store, setup)
    x, edge_index = torch.tensor(store.x(0)), torch.tensor(np.stack(store.ends(0)))
    losses = train_plainly(
        store, setup, task, tables, module, lambda: {0: module(torch.hstack([x, *tables]), edge_index)}
    )
    np.testing.assert_allclose(ours.losses, losses, atol=1e-4)


def test_a_task_on_nodes_with_learned_embeddings_equals_sampling_every_neighbour(ranks, tmp_path):
    store = make_store(tmp_path, untidy_graph(nodes=40, edges=100), 2)
    model = {"name": "gcn", "hidden": 8, "dropout": 0.3, "embeddings": {"node": 3}}
    training = {"epochs": 20, "num_neighbors": [-1, -1], "shards": 2}
    whole = ranks.train(store, 2, model=model, training=training | {"mode": "full_graph"})
    assert_same(whole, ranks.train(store, model=model, training=training))


@pytest.mark.parametrize("layerwise", [False, True], ids=["sampled", "layerwise"])
def test_sampled_lightgcn_predicts_as_pygs(ranks, stores, layerwise):
    training = {"epochs": 2, "batch_size": 20, "num_neighbors": [3, 2], "eval_num_neighbors": [-1, -1], "lr": 0.05}
    ours = ranks.train(stores[3], layerwise=layerwise, task=TASKS["bpr"], model=LIGHT, training=training)
    h = pygs_lightgcn(stores[3], list(map(torch.tensor, ours.learned.values())))
    torch.testing.assert_close(ours.embeddings, {at: h[at].numpy() for at in (0, 1)})


@pytest.mark.slow
def test_sampled_lightgcn_depends_on_neither_trainers_nor_partitions(ranks, stores):
    training = {"epochs": 20, "batch_size": 16, "num_neighbors": [3, 2], "lr": 0.01, "shards": 3}
    keys = {"task": TASKS["shared"], "model": LIGHT | {"dropout": 0.2}, "training": training}
    alone = ranks.train(stores[3], **keys)
    assert_same(alone, ranks.train(stores[3], 3, **keys), atol=0)
    assert_same(alone, ranks.train(stores[1], **keys))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": LIGHT | {"embeddings": {"user": 3}}}, "Give them one width"),
        ({"model": LIGHT | {"hidden": 8}}, "model.hidden: .* model.embeddings"),
        ({"model": "sage"}, "full_graph does not train sage on graphs of several types"),
        ({"task": LINKS | {"negatives": {"in_shard": True}}}, "task.negatives.in_shard: .*shared"),
    ],
)
def test_what_cannot_be_trained_is_refused(stores, keys, message):
    with pytest.raises(raygnn.InputError, match=message):
        raygnn.plan(**{"graph": {"store": stores[1].path}, "task": LINKS, "model": LIGHT, "training": WHOLE} | keys)


def test_lightgcn_refuses_features_and_tasks_on_nodes(tmp_path):
    for task, message in (("link_prediction", "no weights to read features"), (None, "is for tasks on links")):
        with pytest.raises(raygnn.InputError, match=message):
            setup_for(make_store(tmp_path, untidy_graph(), task=task), task=task or {}, model="lightgcn")


def test_lightgcn_refuses_a_type_that_only_sends_messages(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).integers(20, size=(100, 2)), columns=["source", "target"])
    edge_types = {"buys": {"path": table, "source_type": "user", "target_type": "item"}}
    with pytest.raises(raygnn.InputError, match=r"no edge leads to 'user'\. Set graph\.undirected"):
        setup_for(make_store(tmp_path, task=LINKS, edge_types=edge_types, undirected=False), task=LINKS, model=LIGHT)
