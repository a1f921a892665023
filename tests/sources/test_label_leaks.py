"""No seed sees its own label: in a range, a file, an array, or the columns of an edge."""

import re

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import ToUndirected

import raygnn
from raygnn import InputError
from tests.support.graphs import make_store
from tests.support.noise import as_files, noise_tables, store_of
from tests.support.tables import notes

NODES, EDGES = noise_tables()
LINKS, LABELS = EDGES[["source", "target"]], NODES[["id", "label"]]
TWINS = NODES.assign(name=np.where(NODES.label, "cat", "dog"))[["id", "a", "name", "b", "label"]]
RATED = EDGES.assign(rating=np.where(EDGES.label, 1, 3) + EDGES.index % 2, t=EDGES.index)
PAIRS = torch.tensor(LINKS.to_numpy().T)
BY_NAME, BY_VALUE = "the label 'label' cannot also be a feature", "the label is also among the features, as"


def names(groups):
    return [group.name for group in groups]


@pytest.mark.parametrize(
    ("nodes", "labels", "message"),
    [
        ({"path": NODES, "features": "a.."}, LABELS, BY_NAME),
        ({"path": NODES, "features": [1, 3], "header": True}, LABELS, BY_NAME),
        ({"path": LABELS, "features": {"path": NODES, "columns": "a.."}}, None, BY_NAME),
        ({"path": NODES, "features": "a.."}, {"path": LABELS.assign(z=1 - LABELS.label), "label": "label..z"}, BY_NAME),
        (
            {"path": NODES, "features": "a.."},
            {"path": LABELS.add_suffix("_"), "id": "id_", "label": "label_"},
            BY_VALUE,
        ),
        ({"path": TWINS, "features": "a..b"}, None, f"{BY_VALUE} 'name'"),
        ({"path": LABELS, "features": {"path": TWINS}}, None, f"{BY_VALUE} 'name'"),
    ],
)
def test_a_label_among_the_features_of_nodes_is_refused(tmp_path, nodes, labels, message):
    with pytest.raises(InputError, match=re.escape(message)):
        store_of(tmp_path, nodes=nodes, edges=LINKS, task={"labels": labels})


@pytest.mark.parametrize(
    ("nodes", "kept"),
    [
        ({"path": TWINS, "features": ["a", "name"]}, ["a", "name"]),
        ({"path": TWINS, "features": {"column": "a..name", "withhold": False}}, ["a", "name"]),
        ({"path": NODES.assign(label=(NODES.a > 0) * 1), "features": "a..b"}, ["a", "b"]),
        ({"path": LABELS, "label": 1, "header": True, "features": {"path": NODES}}, ["a", "b"]),
    ],
)
def test_features_of_nodes_that_are_used(tmp_path, nodes, kept):
    assert names(store_of(tmp_path, nodes=nodes, edges=LINKS).manifest.node_types[0].features.groups) == kept


def test_a_feature_may_share_the_name_of_timed_labels_if_the_checks_are_off(tmp_path):
    labels = {"path": LABELS.assign(t=LABELS.id, a=LABELS.label), "time": "t", "label": "a"}
    keys = {"nodes": {"path": NODES, "features": "a"}, "edges": LINKS, "task": {"labels": labels}}
    with pytest.raises(InputError, match="the label 'a' cannot also be a feature"):
        store_of(tmp_path, **keys)
    assert names(store_of(tmp_path, withhold=False, **keys).manifest.node_types[0].features.groups) == ["a"]


@pytest.mark.parametrize("layout", [torch.Tensor.to_dense, torch.Tensor.to_sparse])
def test_one_hot_labels_of_the_training_nodes_in_x_are_refused(tmp_path, layout):
    y, is_training = torch.arange(120) % 3, torch.arange(120) < 60
    x = torch.cat([torch.tensor(NODES[["a", "b"]].to_numpy()), torch.eye(3)[y] * is_training[:, None]], dim=1)
    data = Data(layout(x), PAIRS, y=y, train_mask=is_training, test_mask=~is_training)
    with pytest.raises(InputError, match=r"as column 2 of 'x', column 3 of 'x', column 4 of 'x'.*graph.withhold"):
        make_store(tmp_path, data=data)
    np.testing.assert_allclose(make_store(tmp_path, data=data, withhold=False).x(), x, rtol=1e-6)


def rated_store(folder, table=RATED, **keys):
    return store_of(folder, edges={"path": table, "scale": "none"} | keys, task="edge_classification")


def test_a_column_that_determines_an_edges_label_is_history_for_later_seeds(tmp_path):
    store = rated_store(tmp_path, time="t", features=["label", "rating", "size"])
    assert names(store.manifest.targets.edges.features) == ["size"] and "away: 'rating'" in notes(store)
    np.testing.assert_allclose(store.seeds("test", "x")[:, 0], RATED["size"][store.seeds("test", "row")], rtol=1e-6)
    assert [x[1] for *_, x in store.edges(0, "edge_attr")] == RATED.rating.tolist()


def test_without_times_no_edge_carries_such_a_column_or_weight(tmp_path):
    table = RATED.drop(columns="t").assign(word=np.where(RATED.label, "bad", "good"))
    store = rated_store(tmp_path, table, features=["rating", "word", "size"], weight="rating", reverse=True)
    assert names(store.manifest.targets.edges.features) == ["size"]
    for index, kind in enumerate(store.manifest.edge_types):
        assert not kind.columns.weight and store.edge_array(index, "edge_attr").any(axis=0).tolist() == [0, 0, 0, 1]


def test_a_feature_is_withheld_or_not_as_it_is_marked(tmp_path):
    features = [{"column": "rating", "withhold": False}, {"column": "size", "withhold": True}]
    assert names(rated_store(tmp_path, time="t", features=features).manifest.targets.edges.features) == ["rating"]
    with pytest.raises(InputError, match="link_prediction predicts no labels of these edges"):
        store_of(tmp_path, edges={"path": RATED, "features": features}, task="link_prediction")
    with pytest.raises(InputError, match="withhold: true is for the features of edges"):
        store_of(tmp_path, nodes={"path": NODES, "features": {"column": "a", "withhold": True}}, edges=LINKS)


def test_only_training_rows_decide(tmp_path):
    table = RATED.assign(hint=np.where(RATED.t < 144, RATED["size"], RATED.label))
    assert names(rated_store(tmp_path, table, time="t", features="hint").manifest.targets.edges.features) == ["hint"]


def test_a_column_of_edge_attr_is_withheld_from_the_reverse_type_too(tmp_path):
    data, edges = HeteroData(user={"num_nodes": 120}, item={"num_nodes": 120}), ("user", "rates", "item")
    data[edges].edge_index, data[edges].edge_label = PAIRS, torch.tensor(RATED.label)
    data[edges].edge_attr = torch.tensor(RATED[["size", "label"]].to_numpy())
    store = make_store(tmp_path, data=ToUndirected()(data), task="edge_classification")
    assert store.seeds("train", "x").shape[1] == 1
    assert [store.edge_array(index, "edge_attr").any(axis=0).tolist() for index in (0, 1)] == [[1, 0]] * 2


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"path": RATED, "source": "target", "target": "source", "features": "rating"}, "'rating' of the edges"),
        ({"path": RATED, "weight": "rating"}, "weight of the edges"),
        ({"path": RATED[RATED.label == 1]}, "whether the same nodes have an edge of node__other__node"),
    ],
)
def test_another_table_that_repeats_the_labels_is_refused(tmp_path, other, message):
    with pytest.raises(InputError, match=message):
        store_of(
            tmp_path, edge_types={"own": {"path": EDGES, "label": "label"}, "other": other}, task="edge_regression"
        )


def test_a_relation_that_gives_the_label_away_is_refused(tmp_path):
    with pytest.raises(InputError, match="relation gives its label away"):
        rated_store(tmp_path, time="t", relation="rating")


def test_a_label_that_comes_from_an_edge_of_its_own_moment_is_refused(tmp_path):
    def store(shift):
        labels = {"path": RATED.assign(t=RATED.t + shift), "id": "target", "time": "t"}
        return store_of(tmp_path, edges={"path": RATED, "time": "t", "features": "rating"}, task={"labels": labels})

    with pytest.raises(InputError, match="'rating' of the edges node__to__node at a label's own time"):
        store(0)
    assert store(-0.5).manifest.is_timed


def test_a_nodes_label_that_is_a_feature_of_its_edges_is_refused(tmp_path):
    edges = {"path": EDGES.assign(label=NODES.label[EDGES.target].to_numpy()), "features": "size.."}
    with pytest.raises(InputError, match="'label' of the edges node__to__node of a labelled node"):
        store_of(tmp_path, nodes=NODES, edges=edges)
    assert store_of(tmp_path, nodes=NODES, edges=edges | {"path": EDGES}).manifest.edge_types[0].columns.width == 2


@pytest.mark.slow
@pytest.mark.parametrize("source", ["table", "arrays"])
def test_a_model_predicts_with_what_was_withheld_from_it(tmp_path, source):
    edges = {"path": RATED.drop(columns="t"), "features": ["size", "rating"], "weight": "rating"}
    job = as_files(tmp_path, {"graph": {"nodes": {"path": NODES, "features": "a"}, "edges": edges}})
    if source == "arrays":
        x, columns = torch.tensor(NODES[["a"]].to_numpy()), torch.tensor(RATED[["size", "rating"]].to_numpy())
        job = Data(x, PAIRS, columns, edge_weight=columns[:, 1], edge_label=torch.tensor(RATED.label))
    keys = {"task": "edge_classification", "training": {"epochs": 1}, "resources": {"executor": "local"}}
    run = raygnn.train(job, output=tmp_path / "run", **keys)
    again = raygnn.predict(run, graph=job, output=tmp_path / "again")
    np.testing.assert_allclose(again.to_pandas().score, run.predictions.to_pandas().score, atol=1e-6)
