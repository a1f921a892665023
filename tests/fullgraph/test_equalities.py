"""Whole-graph training against plain PyG, and against itself under other conditions. No Ray."""

import numpy as np
import pytest

from raygnn import InputError
from tests.support.graphs import make_store, untidy_graph
from tests.support.marks import slow_but
from tests.support.passes import Conditions, assert_same, train_whole, train_with_pyg

MODELS = ["sage", "gcn", "gat", "gatv2", "gin"]


def built_in(name, **keys):
    return {"name": name, "hidden": 8, "layers": 3, "dropout": 0, "heads": 2 if "gat" in name else 1} | keys


def users(name, **args):
    return {"import": f"tests.support.stacks:{name}", "args": args}


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    arrays = untidy_graph(nodes=150, edges=500)
    return make_store(tmp_path_factory.mktemp("graph"), arrays, 3), arrays


@pytest.mark.parametrize("name", slow_but(MODELS, "sage"))
def test_every_strategy_on_any_number_of_trainers_equals_pyg(ranks, graph, name):
    keys = {"model": built_in(name), "training": {"epochs": 3}}
    expected, seen = train_with_pyg(*graph, **keys), {}
    for strategy in ("hybrid", "cache", "communicate"):
        for trainers in (1, 2, 3):
            keys["training"]["remote_neighbors"] = strategy
            assert_same(ours := train_whole(ranks, graph[0], trainers, **keys), expected)
        seen[strategy] = (np.sum(list(ours.splits[0].layers.values()), axis=0) > 0).tolist()
    assert seen == {"hybrid": [True, True], "cache": [True, False], "communicate": [False, True]}


@pytest.mark.parametrize("name", slow_but(MODELS, "gcn"))
def test_sparse_features_of_an_undirected_graph_equal_pyg(ranks, tmp_path, name):
    arrays = untidy_graph(sparse=True)
    store = make_store(tmp_path, arrays, 2, undirected=True)
    arrays["edge_index"] = np.array([edge[1:] for edge in store.edges()]).T
    assert store.manifest.node_types[0].features.layout == "sparse"
    for strategy in ("cache", "communicate"):
        keys = {"model": built_in(name, layers=2), "training": {"epochs": 3, "remote_neighbors": strategy}}
        assert_same(train_whole(ranks, store, 2, **keys), train_with_pyg(store, arrays, **keys))


@pytest.mark.parametrize("name", slow_but(["Residual", "sequential", "jumping", "NoEdges", "Tuned"], "Residual"))
def test_a_users_stack_equals_pyg(ranks, graph, name):
    keys = {"model": users(name), "training": {"epochs": 3}}
    expected = train_with_pyg(*graph, **keys)
    for strategy, trainers in (("hybrid", 3), ("cache", 2), ("communicate", 2)):
        keys["training"]["remote_neighbors"] = strategy
        assert_same(train_whole(ranks, graph[0], trainers, Conditions(chunk_bytes=40_000), **keys), expected)


WITH_DROPOUT = [*(built_in(name, dropout=0.4) for name in MODELS), users("Residual", dropout=0.3)]


@pytest.mark.parametrize("model", slow_but(WITH_DROPOUT, WITH_DROPOUT[2]))
def test_chunks_disks_and_devices_change_nothing(ranks, graph, model):
    keys = {"model": model, "training": {"epochs": 2}}
    whole = train_whole(ranks, graph[0], **keys)
    on_disk = train_whole(ranks, graph[0], 2, Conditions(chunk_bytes=3000, on_disk=True), **keys)
    on_device = train_whole(ranks, graph[0], 3, Conditions(chunk_bytes=3000, device_room=2**20), **keys)
    assert_same(on_disk, whole, 1e-5)
    assert_same(on_device, whole, 1e-5)
    assert all(each["disk_bytes"] > 0 and each["chunks"] > 2 * whole.usage[0]["chunks"] for each in on_disk.usage)


@pytest.mark.parametrize("name", slow_but(MODELS, "gin"))
def test_with_dropout_it_equals_sampling_every_neighbour(ranks, graph, name):
    model, training = built_in(name, dropout=0.3, layers=2), {"epochs": 100, "num_neighbors": [-1, -1]}
    sampled = ranks.train(graph[0], model=model, training=training)
    whole = train_whole(ranks, graph[0], 2, model=model, training=training)
    np.testing.assert_allclose(whole.losses, sampled.losses, atol=1e-4)
    np.testing.assert_allclose(whole.scores, sampled.scores, atol=1e-4)


@pytest.mark.parametrize("name", slow_but(["gat", "sage"], "gat"))
def test_running_out_of_memory_in_the_middle_of_a_pass_changes_nothing(ranks, graph, name):
    keys = {"model": built_in(name), "training": {"epochs": 2}}
    ours = train_whole(ranks, graph[0], 2, Conditions(most_rows=12), **keys)
    assert_same(ours, train_with_pyg(*graph, **keys))
    assert all(each["halvings"] > 0 for each in ours.usage)


def test_a_faster_trainer_takes_more_and_one_without_nodes_still_takes_part(ranks, graph):
    keys = {"model": built_in("gat"), "training": {"epochs": 2}}
    ours = train_whole(ranks, graph[0], 3, Conditions(chunk_bytes=5000, slowness=(1, 3, 1e6)), **keys)
    assert_same(ours, train_with_pyg(*graph, **keys))
    assert ours.splits[0].nodes[0] > 2.5 * ours.splits[0].nodes[1] > ours.splits[0].nodes[2] == 0
    assert ours.usage[0]["chunks"] > 1.5 * ours.usage[1]["chunks"]


def test_one_layer_and_no_edges_and_no_validation(ranks, tmp_path):
    arrays = {name: each for name, each in untidy_graph().items() if name != "val_idx"}
    for edges, name in ((0, "gat"), (0, "sage"), (420, "gcn")):
        graph = arrays | {"edge_index": arrays["edge_index"][:, :edges]}
        store, keys = make_store(tmp_path, graph, 2), {"model": built_in(name, layers=1), "training": {"epochs": 2}}
        assert_same(
            train_whole(ranks, store, 2, Conditions(slowness=None), **keys), train_with_pyg(store, graph, **keys)
        )


@pytest.mark.slow
def test_a_slow_trainer_is_found_by_measuring(ranks, graph):
    keys = {"model": built_in("sage", layers=2), "training": {"epochs": 2}}
    ours = train_whole(ranks, graph[0], 2, Conditions(slowness=None, row_s=(0, 5e-4)), **keys)
    assert_same(ours, train_with_pyg(*graph, **keys))
    assert ours.splits[0].nodes[0] > 2 * ours.splits[0].nodes[1]


def test_bf16_stays_near_fp32(ranks, graph):
    for name in ("gat", "gin"):
        low, full = (
            train_whole(ranks, graph[0], model=built_in(name), training={"epochs": 3, "precision": precision}).losses
            for precision in ("bf16", "fp32")
        )
        assert low != full
        np.testing.assert_allclose(low, full, rtol=0.05)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("inner dropout", r"layer \(GATConv\) has dropout inside it"),
        ("batch norm", "normalises over all nodes"),
        ("two hops", "result changes"),
        ("degrees", "result changes"),
        ("centred", "result changes"),
        ("gated", "result changes"),
        ("aliased", "result changes"),
        ("chance", "draws random numbers"),
        ("reversed", "uses edge_index outside a message-passing layer, in flip"),
        ("edge dropout", "depends on the graph's values or size|uses edge_index"),
        ("branch", "depends on the graph's values or size"),
    ],
)
def test_any_other_model_is_refused(ranks, graph, kind, reason):
    with pytest.raises(InputError, match=f"Odd cannot be trained on the whole graph, since .*({reason}).*sampled"):
        train_whole(ranks, graph[0], model=users("Odd", kind=kind))
