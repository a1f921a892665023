"""Heterogeneous graphs, edge attributes, every form of label, and held-out links."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.transforms import ToUndirected

import raygnn
from raygnn import InputError
from tests.support.graphs import make_store
from tests.support.shops import BUYS, LINKS, shop, shop_tables, stored_graph

PARTITIONERS = pytest.mark.parametrize("partitioner", ["mincut", "hash"])


def write(folder, **tables):
    for name, text in tables.items():
        (folder / f"{name}.csv").write_text(text.replace(" ", "\n") + "\n")
    return [folder / f"{name}.csv" for name in tables]


def rows(edge_index, *columns):
    return sorted(torch.cat([edge_index.t().float(), *columns], dim=1).tolist())


@PARTITIONERS
def test_hetero_data_is_stored_as_pygs_undirected_version_of_it(tmp_path, partitioner):
    store = make_store(tmp_path, None, 3, data=shop(columns=True), undirected=True, partitioner=partitioner)
    expected, (x, edge_index, edge_attr) = (
        ToUndirected()(shop(columns=True)),
        stored_graph(store, {0: np.ones((24, 1))}),
    )
    assert list(edge_index) == expected.edge_types and torch.equal(x["item"], expected["item"].x)
    for triple, edges in expected.edge_items():
        ours, theirs = (
            [edge_attr[triple]] if triple in edge_attr else [],
            [edges.edge_attr] if "edge_attr" in edges else [],
        )
        assert rows(edge_index[triple], *ours) == rows(edges.edge_index, *theirs)


@PARTITIONERS
def test_typed_tables_with_a_relation_column_times_and_weights(tmp_path, partitioner):
    first, second, facts = write(
        tmp_path,
        first="id,label,tags 1,x,a|b 2,y,b",
        second="Tags,ID c|a,3",
        facts="source,target,kind,when,w 2,1,saw,2024-01-02,1 007,3,got,2024-01-01T00:00:10,2 2,3,saw,2023-12-31,0",
    )
    films = {"path": [first, second], "label": "label", "features": {"column": "tags", "separator": "|"}}
    edges = {
        "path": facts,
        "source_type": "user",
        "target_type": "film",
        "relation": "kind",
        "time": "when",
        "weight": "w",
    }
    types = {"node_types": {"user": None, "film": films}, "edge_types": {"facts": edges | {"reverse": True}}}
    store, day = make_store(tmp_path, None, 2, partitioner=partitioner, **types), 1704067200
    assert [name.relation for name in store.manifest.edge_names] == ["got", "saw", "rev_got", "rev_saw"]
    assert (store.user_ids(0), store.user_ids(1)) == (["2", "007"], [1, 2, 3])
    assert store.x(1).tolist() == [[1, 1, 0], [0, 1, 0], [1, 0, 1]]
    assert store.edges(0, "time", "weight") == [(0, 1, 2, day + 10, 2)]
    assert store.edges(3, "time", "weight") == [(0, 0, 0, day + 86400, 1), (1, 2, 0, day - 86400, 0)]
    assert store.edge_array(3, "weight").tolist() == [0, 1], "a node's edges are in the order of their times"
    assert store.seeds("other", "node").tolist() == [2]


@PARTITIONERS
@pytest.mark.parametrize("reverse", ["added", "rev_buys", "sold_to", "both"])
def test_held_out_links_and_their_reverses_are_not_stored(tmp_path, reverse, partitioner):
    data = shop()
    links = set(map(tuple, data[BUYS].edge_index.t().tolist()))
    data[BUYS].edge_index = torch.cat([data[BUYS].edge_index, data[BUYS].edge_index[:, :20]], dim=1)
    if reverse != "added":
        data["item", reverse, "user"].edge_index = data[BUYS].edge_index[:, 3:].flip(0, 1)
    store = make_store(
        tmp_path, None, 2, data=data, task=LINKS, undirected=reverse in ("added", "both"), partitioner=partitioner
    )
    train, val, test = (store.links(split) for split in ("train", "val", "test"))
    assert sorted(train + val + test) == sorted(links) and len(test) == pytest.approx(len(links) / 10, abs=1)
    for index, name in enumerate(store.manifest.edge_names):
        if {name.source, name.target} == {"user", "item"}:
            assert {(a, b) if name.source == "user" else (b, a) for _, a, b in store.edges(index)} == set(train)


def test_relations_of_one_table_that_mirror_each_other_are_split_as_one(tmp_path):
    (edges,) = write(
        tmp_path, edges="source,target,kind " + " ".join(f"{n},{n + 1},parent {n + 1},{n},child" for n in range(40))
    )
    store = make_store(tmp_path, edges={"path": edges, "relation": "kind"}, task="link_prediction")
    assert len(store.links("test")) == 8 and sorted(store.links("test")) == sorted(
        (b, a) for a, b in store.links("test")
    )
    assert {(a, b) for index in (0, 1) for _, a, b in store.edges(index)} == set(store.links("train"))


def test_a_labelled_edge_that_is_listed_in_both_directions_is_in_one_split(tmp_path):
    (edges,) = write(
        tmp_path, edges="source,target,label " + " ".join(f"{n},{n + 1},1 {n + 1},{n},1" for n in range(40))
    )
    links = make_store(tmp_path, edges=edges, task="edge_regression").links("test")
    assert len(links) == 16 and sorted(links) == sorted((b, a) for a, b in links)


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("1,2,1", {"features": "label"}, "the label may be used there only if the edges have a time"),
        ("1,2,1", {"weight": "label"}, "the label may be used there only if the edges have a time"),
        ("1,2,1", {"relation": "label"}, "the label cannot also be the relation"),
        ("1,2,1|0|0 2,3,1|1", {"label_separator": "|"}, "lists of 2 to 3 zeros and ones"),
        ("1,2,[a|b]", {"label_separator": "|"}, "has the item '[a'"),
    ],
)
def test_edge_tables_that_would_mislead_are_refused(tmp_path, text, keys, message):
    (edges,) = write(tmp_path, edges=f"source,target,label {text}")
    with pytest.raises(InputError, match=re.escape(message)):
        make_store(tmp_path, edges={"path": edges} | keys, task="edge_classification")


def test_with_times_a_held_out_link_keeps_its_own_past(tmp_path):
    (edges,) = write(tmp_path, edges="source,target,t a,b,1 a,a,2 b,a,3 a,b,9 b,c,9")
    split = {"train": 0.7, "test": 0.3}
    store = make_store(
        tmp_path, edges={"path": edges, "time": "t"}, undirected=True, split=split, task="link_prediction"
    )
    assert store.seeds("test", "time").tolist() == [9, 9]
    assert [row[1:] for row in store.edges(0, "time")] == [(0, 1, 1), (1, 0, 1), (0, 0, 2), (0, 1, 3), (1, 0, 3)]


@pytest.mark.parametrize(
    ("label", "classes"),
    [
        ({"label": "words", "label_separator": "|"}, ["a", "b"]),
        ({"label": "names"}, ["a", "b"]),
        ({"label": ["a", "b"]}, ["a", "b"]),
        ({"label": "bits"}, [0, 1]),
    ],
)
def test_the_forms_of_several_labels(tmp_path, label, classes):
    columns = {
        "words": ["b|a", "b", None],
        "names": [["a", "b"], ["b"], None],
        "a": [1, 0, None],
        "b": [True, True, None],
    }
    pd.DataFrame({"id": [5, 6, 7], "bits": [[1, 1], [0, 1], None]} | columns).to_parquet(tmp_path / "nodes")
    (edges,) = write(tmp_path, edges="source,target 5,6")
    store = make_store(tmp_path, nodes={"path": tmp_path / "nodes"} | label, edges=edges, split={"train": 1})
    assert (store.manifest.targets.classes, store.seeds("train", "y").tolist()) == (classes, [[1, 1], [0, 1]])


def test_labels_in_a_table_of_their_own(tmp_path):
    edges, labels, plain = write(
        tmp_path, edges="source,target a,b", labels="id,t,label b,3,1 b,7,2 z,5,4 a,9,", plain="id,label b,1"
    )
    task = {"name": "node_regression", "labels": {"path": labels, "time": "t"}}
    store = make_store(tmp_path, edges=edges, task=task, split={"test_from": 6})
    found = [[store.seeds(split, array).tolist() for array in ("node", "time")] for split in ("train", "test", "other")]
    assert found == [[[1, 2], [3, 5]], [[1], [7]], [[0], [9]]]
    assert make_store(tmp_path, edges=edges, task={"labels": plain}).split("other") == {0: None}


def test_a_node_is_not_seen_before_its_time(tmp_path):
    nodes, edges = write(tmp_path, nodes="id,label,born a,0,5 b,1,1", edges="source,target,t a,b,2")
    store = make_store(
        tmp_path, nodes={"path": nodes, "time": "born"}, edges={"path": edges, "time": "t"}, undirected=True
    )
    assert (store.edges(0, "time"), store.split("train")) == ([(0, 0, 1, 5), (0, 1, 0, 2)], {1: 1})


def test_an_ogb_folder_of_several_types(tmp_path):
    def save(name, values, header=""):
        (tmp_path / "ogb" / name).parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(tmp_path / "ogb" / f"{name}.csv.gz", values, "%s", ",", header=header, comments="")

    save("raw/num-node-dict", [[5, 3]], "author,paper")
    save("raw/triplet-type-list", [["author", "writes", "paper"], ["paper", "cites", "paper"]])
    save("raw/relations/author___writes___paper/edge", [[0, 1], [3, 2]])
    save("raw/relations/paper___cites___paper/edge", [[0, 1]])
    save("raw/node-feat/paper/node-feat", np.eye(3))
    save("raw/node-label/paper/node-label", [1, 0, 1])
    for node, split in enumerate(("train", "valid", "test")):
        save(f"split/time/paper/{split}", [node])
    store = make_store(tmp_path, None, 2, ogb=tmp_path / "ogb", undirected=True)
    assert [(each.name, each.count, each.features.width) for each in store.manifest.node_types] == [
        ("author", 5, 0),
        ("paper", 3, 3),
    ]
    assert [store.edges(index) for index in range(3)] == [
        [(0, 0, 1), (1, 3, 2)],
        [(0, 0, 1), (0, 1, 0)],
        [(0, 1, 0), (1, 2, 3)],
    ]
    assert (store.manifest.targets.node_type, store.seeds("val", "y").tolist()) == (1, [0])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"task.target": "bought"}, "task.target: the graph has no edge type 'bought'. Choose from: buys"),
        ({"task": "node_classification"}, "say which node type node_classification is about. Choose from: user, item"),
        ({"task": {"target": "items"}}, "has no node type 'items'. Choose from: user, item"),
        (
            {"task": {"target": "item"}},
            "has no column 'label'. Choose from: a, b",
        ),
        ({"task": {"target": "user"}}, "graph.node_types.user has no table, so node_classification has no labels"),
        (
            {"graph.edge_types.buys.time": "date"},
            "buys.csv has no column 'date'. Choose from: who, what",
        ),
        ({"graph.edge_types.buys.time": "who"}, "buys.csv, line 2: who is 'u"),
        ({"graph.edge_types.buys.weight": "who"}, "buys.csv, line 2: who is 'u"),
        ({"graph.edge_types.buys.source_type": "users"}, "there is no node type 'users'. Did you mean 'user'?"),
        ({"graph.split.by": "time"}, "have no times to split by"),
        (
            {"graph.node_types.item.time": "a", "graph.node_types.item.label": "f"} | {"task": "node_regression"},
            "no column 'f'",
        ),
        ({"training.num_neighbors": {"sells": [2, 2]}}, "has no edge type 'sells'. Choose from: buys, rev_buys"),
        (
            {"training.num_neighbors": {"buys": [2], "rev_buys": [2, 2]}},
            "[2] has 1 fan-out, but the model has 2 layers",
        ),
        (
            {"training.sampling": "recent"},
            "recent needs edges with a time. Name that column for one of: buys, rev_buys",
        ),
        ({"training.mode": "full_graph"}, "full_graph does not train sage on graphs of several types"),
        ({"model.name": "gcn"}, "gcn is for graphs of one type. Choose from: sage, gat, hgt, rgcn, compgcn"),
        ({"model.embeddings": {"users": 3}}, "model.embeddings: the graph has no node type 'users'"),
        ({"task.negatives": 0}, "task.negatives: there are none to learn from"),
        ({"task.metric": "recall@0"}, "Choose from: roc_auc, average_precision, mrr, recall@10, "),
        (
            {"task.loss": "tests.support.shops:hinges"},
            "task.loss: tests.support.shops has no 'hinges'. Did you mean 'hinge'?",
        ),
        ({"task.balance": True}, "task.balance: is for node_classification and edge_classification"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(tmp_path, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        raygnn.plan({"graph": shop_tables(tmp_path), "task": LINKS}, overrides=overrides, cluster=["memory=16GB"])


def test_a_split_without_training_seeds_is_refused_with_the_times_there_are(tmp_path):
    (edges,) = write(tmp_path, edges="source,target,t a,b,5 b,c,8")
    with pytest.raises(
        InputError, match=r"no labelled link \(train 0, val 2, test 0, other 0\). Their times run from 5 to 8"
    ):
        make_store(tmp_path, edges={"path": edges, "time": "t"}, split={"val_from": 5}, task="link_prediction")


def test_a_store_is_refused_for_another_task(tmp_path):
    store = make_store(tmp_path, data=shop(), task=LINKS)
    for task, message in (
        ("node_classification", "for link_prediction, not"),
        (LINKS | {"target": "makes"}, "user__buys__item"),
    ):
        with pytest.raises(InputError, match=message):
            raygnn.plan(graph={"store": store.path}, task=task, cluster=["memory=16GB"])


def test_learned_embeddings_are_planned_in_the_partitions(tmp_path):
    def sizes(width):
        keys = {"graph": {"partitions": 2}, "task": LINKS, "model": {"embeddings": width}}
        (node,) = raygnn.plan(shop(), cluster=["memory=64GB"], **keys).nodes
        return node["peak"]

    assert sizes(60_000) - sizes(1) > 24 * 59_999 * 4 * 4
