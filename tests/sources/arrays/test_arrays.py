import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import RandomLinkSplit, ToSparseTensor, ToUndirected

import raygnn
from raygnn import InputError
from raygnn.tasks.registry import task_for
from tests.support.graphs import StoreContents, make_store, untidy_graph


def contents(store):
    return store.edges(), store.x().tolist(), [store.split(name) for name in ("train", "val", "test", "other")]


def test_npy_npz_and_data_objects_give_the_same_store(tmp_path):
    graph = untidy_graph(sparse=True)
    expected = contents(make_store(tmp_path, graph, 2))
    masks = {f"{name}_mask": np.isin(np.arange(90), graph.pop(f"{name}_idx")) for name in ("train", "val", "test")}

    odd = {"x": np.asfortranarray(graph["x"], float), "edge_index": graph["edge_index"].T.astype(">u2")}
    np.savez_compressed(tmp_path / "g.npz", **odd, **masks, y=np.where(graph["y"] < 0, np.nan, graph["y"])[:, None])
    assert (
        contents(StoreContents(raygnn.partition(graph={"arrays": tmp_path / "g.npz"}, output=tmp_path / "a").path))
        == expected
    )

    data = Data(**{name: torch.as_tensor(array) for name, array in (graph | masks).items()})
    assert contents(StoreContents(raygnn.partition(data, output=tmp_path / "b").path)) == expected
    data.x = data.x.to_sparse()
    assert contents(StoreContents(raygnn.partition(data, output=tmp_path / "c").path)) == expected


def test_fractions_are_seeded_and_take_only_labelled_nodes(tmp_path):
    graph = untidy_graph()
    one, again, other = (make_store(tmp_path, graph, split={"val": 0.2, "test": 0.4, "seed": s}) for s in (1, 1, 2))
    assert one.split("train") == again.split("train") != other.split("train")
    assert [len(one.split(name)) for name in ("train", "val", "test")] == [34, 17, 34]
    assert set(one.split("other").values()) == {None}


def test_a_pyg_data_set_with_transforms(tmp_path):
    store = make_store(
        tmp_path, pyg={"dataset": "KarateClub", "transforms": ["AddSelfLoops", {"Constant": {"value": 2}}]}
    )
    assert (store.manifest.nodes, store.manifest.edges, len(store.split("train"))) == (34, 156 + 34, 4)
    assert (store.x()[:, -1] == 2).all()


def test_the_synthetic_graph_has_hubs_and_communities(tmp_path):
    store = make_store(tmp_path, synthetic={"nodes": 5000, "degree": 10, "classes": 5}, split={"train": 1})
    _, source, target = np.array(store.edges()).T
    y = np.array(list(store.split("train").values()))
    assert 9 < len(source) / 5000 <= 10 and np.bincount(target).max() > 150
    assert (y[source] == y[target]).mean() == pytest.approx(0.85 + 0.15 / 5, abs=0.02)


def with_nan():
    x = np.ones((90, 3))
    x[7, 2] = np.nan
    return x


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": None}, "has no array y"),
        ({"x": with_nan()}, "x[7, 2] is missing or NaN"),
        ({"x": np.array([{}] * 90)}, "x.npy is cut short, or holds Python objects"),
        ({"edge_index": np.array([[0, 1, 2], [1, 90, 0]])}, "edge 1 of edge_index is 1 -> 90"),
        ({"edge_index": np.ones((2, 3))}, "must be integers of shape [2, edges]"),
        ({"y": np.zeros(89, int)}, "one class for each of the 90 rows"),
        ({"y": np.full(90, 0.5)}, "y holds 0.5, which is not a class"),
        ({"y": np.full(90, -1)}, "no node has a label"),
        ({"test_idx": np.array([90])}, "test_idx must hold integers from 0 to 89"),
        ({"test_idx": np.arange(90)}, "test_idx shares 60 nodes"),
        ({"test_mask": np.arange(90) < 3}, "test_idx and test_mask differ"),
        ({"train_idx": np.arange(6).reshape(2, 3)}, "Give the rows of one split"),
        ({"val_idx": None, "idx_val": np.arange(3)}, "idx_val looks like a split"),
        ({"time": np.arange(90), "timestamp": np.arange(420)}, "timestamp looks like times"),
        ({"edge_type": np.arange(420) / 2}, "edge_type holds 0.5"),
        ({"edge_type": np.arange(7)}, "a whole number for each of the 420 edges"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, change, message):
    graph = {name: array for name, array in (untidy_graph() | change).items() if array is not None}
    with pytest.raises(InputError, match=re.escape(message)):
        make_store(tmp_path, graph)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"graph": {"pyg": {"dataset": "Planetod"}}}, "Did you mean 'Planetoid'"),
        ({"graph": {"pyg": {"dataset": "Planetoid"}}}, "Planetoid failed with TypeError"),
        ({"graph": {"store": "/"}}, "is not a store|partitioned already"),
        (HeteroData(), "has no edge types"),
        (3, "not a int"),
    ],
    ids=range(5),
)
def test_bad_pyg_input_is_refused(tmp_path, job, message):
    with pytest.raises(InputError, match=message):
        raygnn.partition(job, output=tmp_path / "store")


def as_data(graph):
    return Data(**{name: torch.as_tensor(array) for name, array in graph.items()})


def test_edge_type_gives_relations_unless_it_is_ignored(tmp_path):
    graph, edge_type = untidy_graph(), np.array([10, 2, 0])[np.arange(420) % 3]
    typed = graph | {"edge_type": edge_type, "edge_weight": np.arange(420), "node_type": np.arange(90) % 2}
    for store in (make_store(tmp_path, typed, 2), make_store(tmp_path, data=as_data(typed))):
        assert [name.relation for name in store.manifest.edge_names] == ["0", "2", "10"]
        assert "Not used: the arrays node_type." in store.manifest.notes
        for index, rows in enumerate(np.flatnonzero(edge_type == value) for value in (0, 2, 10)):
            expected = zip(*graph["edge_index"][:, rows].tolist(), rows.tolist(), strict=True)
            assert [row[1:] for row in store.edges(index, "weight")] == list(expected)
    ignoring = make_store(tmp_path, typed, ignore=["edge_type", "edge_weight"])
    assert ignoring.manifest.checksums == make_store(tmp_path, graph).manifest.checksums


def test_rgcn_predicts_as_its_rgcnconv_does_with_edge_type(tmp_path):
    data = as_data(untidy_graph() | {"edge_type": np.arange(420) % 3})
    keys = {"model": {"name": "rgcn", "hidden": 4, "layers": 1}, "training": {"epochs": 1, "num_neighbors": [-1]}}
    run = raygnn.train(data, output=tmp_path / "run", resources={"executor": "local"}, **keys)
    model = run.model
    hidden = model.layers[0].convs[0](model.inputs[0](data.x), data.edge_index, data.edge_type).relu()
    scores = np.stack(pd.read_parquet(run.path / "predictions")["scores"])
    np.testing.assert_allclose(scores, model.outputs[0](hidden).softmax(dim=1).detach(), atol=1e-5)


def test_labelled_edges_of_several_relations_keep_their_labels_and_their_rows(tmp_path):
    random, edge_index = np.random.default_rng(0), untidy_graph()["edge_index"]
    edge_type, label = random.integers(3, size=(2, 420))
    arrays = {"edge_index": edge_index, "edge_type": edge_type, "edge_label": label, "test_idx": np.arange(300, 420)}
    store = make_store(tmp_path, arrays, task="edge_classification")
    rows = store.seeds("test", "row")
    assert sorted(rows) == list(range(300, 420)) and store.manifest.targets.size("train") == 300
    for name, given in {"node": edge_index[0], "target": edge_index[1], "relation": edge_type, "y": label}.items():
        assert store.seeds("test", name).tolist() == given[rows].tolist()
    betraying = make_store(tmp_path, arrays | {"edge_label": edge_type % 2}, task="edge_classification")
    assert [name.relation for name in betraying.manifest.edge_names] == ["to"]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("form", ["csr", "coo", "csc", "torch_sparse", "typed"])
def test_adj_t_is_read_transposed_with_its_values_as_weights(tmp_path, form):
    edge_index, weight = torch.tensor([[0, 0, 3, 2], [1, 2, 1, 0]]), torch.tensor([1.0, 2, 3, 4])
    data = Data(edge_index=edge_index, edge_weight=weight, y=torch.arange(5) % 2, num_nodes=5)
    if form == "typed":
        data = HeteroData(a={"num_nodes": 7}, b={"y": data.y, "num_nodes": 5}, a__to__b=data.to_dict())
        del data["a", "to", "b"].y, data["a", "to", "b"].num_nodes
    data = ToSparseTensor(layout=torch.sparse_coo if form == "coo" else torch.sparse_csr)(data)
    if form == "csc":
        data.adj_t = data.adj_t.to_sparse_csc()
    if form == "torch_sparse":
        data.adj_t = SimpleNamespace(coo=lambda: (edge_index[1], edge_index[0], weight), sparse_sizes=lambda: [5, 5])
    edges = make_store(tmp_path, data=data).edges(0, "weight")
    assert sorted(row[1:] for row in edges) == [(0, 1, 1), (0, 2, 2), (2, 0, 4), (3, 1, 3)]


def test_pairs_labelled_0_are_neither_edges_nor_links(tmp_path):
    data, pairs = HeteroData(), torch.stack([torch.arange(40) // 5, torch.arange(40) % 5])
    data["user", "buys", "item"].update({"edge_index": pairs, "edge_label": (torch.arange(40) % 3 == 0).long()})
    links, keys = list(map(tuple, pairs.t()[::3].tolist())), {"task": "link_prediction", "split": {"train": 1}}
    data["user"].num_nodes, data["item"].num_nodes = 8, 5
    store = make_store(tmp_path, data=ToUndirected()(data.clone()), **keys)
    assert (
        store.links("train") == [row[1:] for row in store.edges(0)] == [row[:0:-1] for row in store.edges(1)] == links
    )
    assert len(make_store(tmp_path, data=data, ignore="edge_label", **keys).links("train")) == 40
    data["buys"].edge_label = 2 * data["buys"].edge_label - 1
    with pytest.raises(InputError, match="edge_label holds -1 and 1"):
        make_store(tmp_path, data=data, **keys)


@pytest.mark.parametrize("split_labels", [False, True])
def test_the_output_of_random_link_split_is_refused(tmp_path, split_labels):
    graphs = RandomLinkSplit(split_labels=split_labels)(as_data(untidy_graph()))
    for data in (graphs, graphs[0]):
        with pytest.raises(InputError, match="as after RandomLinkSplit"):
            make_store(tmp_path, data=data, task="link_prediction")


def test_a_column_of_the_masks_can_be_chosen(tmp_path):
    masks = np.random.default_rng(0).random((90, 3)) < 0.5
    graph = {"edge_index": untidy_graph()["edge_index"], "y": np.arange(90) % 2, "train_mask": masks}
    for column, keys in ((0, {}), (2, {"split": {"column": 2}})):
        assert list(make_store(tmp_path, graph, **keys).split("train")) == np.flatnonzero(masks[:, column]).tolist()
    with pytest.raises(InputError, match=r"no column '3'. Give a number from 0 to 2"):
        make_store(tmp_path, graph, split={"column": 3})


def test_minus_one_and_one_are_two_classes(tmp_path):
    y, keys = np.array([-1, 1, np.nan] * 30), {"split": {"train": 1}}
    labels = make_store(tmp_path, untidy_graph() | {"y": y}, **keys).split("train")
    assert labels == {node: y[node] for node in range(90) if node % 3 < 2}
    several = make_store(tmp_path, untidy_graph() | {"y": np.column_stack([y, -y])}, **keys)
    assert several.seeds("train", "y").tolist() == [[0, 1], [1, 0]] * 30


@pytest.mark.parametrize(
    ("task", "shape", "message"),
    [
        ("node_classification", 90, "every training label is 1"),
        ("node_classification", (90, 2), "all training rows have the same labels"),
        ("node_regression", 90, "every training label is the same number"),
    ],
)
def test_training_labels_that_do_not_vary_are_refused(tmp_path, task, shape, message):
    graph = untidy_graph() | {"y": np.zeros(shape, int)}
    graph["y"][graph["train_idx"]] = 1
    with pytest.raises(InputError, match=message):
        raygnn.plan(as_data(graph), task=task, cluster=["memory=16GB"])
    targets = make_store(tmp_path, graph, task=task, split={"train": 1}).manifest.targets
    task_for(targets.task, targets).check_labels()
