"""Splits that the input gives, and tables that hold the links again."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import HeteroData

from raygnn import InputError
from tests.support.graphs import make_store

NAMES = ["train", "val", "test"]


def random_pairs(count, seed=0, nodes=60):
    """Distinct pairs, of which none is another's reverse."""
    pairs = np.column_stack(np.triu_indices(nodes, 1))
    return np.random.default_rng(seed).permutation(pairs)[:count]


def as_set(pairs):
    return set(map(tuple, np.asarray(pairs).tolist()))


def stored(store, relation):
    index = [name.relation for name in store.manifest.edge_names].index(relation)
    return as_set(np.column_stack(store.ends(index)))


def with_masks(pairs, part, **more):
    masks = {f"{name}_mask": part == code for code, name in enumerate(NAMES)}
    return {"edge_index": pairs.T, "x": np.ones(60)} | masks | more


def test_triples_stay_in_their_splits_and_in_the_graph(tmp_path):
    """`spouse` is symmetric, `child` is the inverse of `parent`, and `knows` has a few reverses."""
    a, b, c = np.split(random_pairs(90), 3)
    relations = {"spouse": [*a, *a[:, ::-1]], "parent": b, "child": b[:, ::-1], "knows": [*c, *c[:9, ::-1], *b[:5]]}
    rows = pd.DataFrame([(*pair, name) for name in relations for pair in relations[name]], columns=[*"str"])
    rows["part"] = np.random.default_rng(1).choice(NAMES, len(rows))
    edges = {"path": rows, "source": "s", "target": "t", "relation": "r", "reverse": True}
    nodes = {"path": pd.DataFrame({"id": range(60)})}
    store = make_store(tmp_path, nodes=nodes, edges=edges, split="part", task="link_prediction")
    names = np.array(sorted(relations))
    for split, given in rows.groupby("part"):
        found = zip(*zip(*store.links(split), strict=True), names[store.seeds(split, "relation")], strict=True)
        assert sorted(found) == sorted(zip(given.s, given.t, given.r, strict=True))
    for name, given in rows[rows.part == "train"].groupby("r"):
        assert stored(store, name) == as_set(given[["s", "t"]])
        assert stored(store, f"rev_{name}") == as_set(given[["t", "s"]])
    assert not any(store.manifest.targets.edges.symmetric), "or training would turn a triple into a held-out one"


@pytest.mark.parametrize("task", ["link_prediction", "edge_classification"])
def test_only_the_same_edge_of_an_undirected_graph_is_moved(tmp_path, task):
    pairs, part = random_pairs(30), np.array([0] * 20 + [1] * 5 + [2] * 5 + [0] * 30)
    arrays = with_masks(np.vstack([pairs, pairs[:, ::-1]]), part, edge_label=np.tile(np.arange(30) % 3 + 1, 2))
    moved, kept = (make_store(tmp_path, arrays, task=task, undirected=given) for given in (None, False))
    assert {tuple(sorted(link)) for link in moved.links("train")} == as_set(pairs[:20])
    assert any("10 rows moved" in note for note in moved.manifest.notes)
    assert [as_set(kept.links(name)) for name in NAMES] == [as_set(arrays["edge_index"].T[part == n]) for n in range(3)]


def test_reverses_with_labels_of_their_own_stay_in_their_splits(tmp_path):
    pairs = random_pairs(20)
    arrays = with_masks(np.vstack([pairs, pairs[:, ::-1]]), np.repeat([0, 2], 20), edge_label=np.arange(40.0))
    assert make_store(tmp_path, arrays, task="edge_regression").links("train") == list(map(tuple, pairs.tolist()))


def test_a_link_in_two_splits_is_refused_unless_it_is_two_events_or_is_to_be_merged(tmp_path):
    pairs = random_pairs(10)
    arrays = with_masks(np.vstack([pairs, pairs[:1]]), np.array([0] * 10 + [2]))
    with pytest.raises(InputError, match=f"link {pairs[0, 0]} -> {pairs[0, 1]} is in both the train and the test"):
        make_store(tmp_path, arrays, task="link_prediction")
    merged = make_store(tmp_path, arrays, task="link_prediction", merge_repeats="first")
    assert (as_set(merged.links("test")), stored(merged, "to")) == (as_set(pairs[:1]), as_set(pairs[1:]))
    events = make_store(tmp_path, arrays | {"edge_time": np.arange(11)}, task="link_prediction")
    assert (as_set(events.links("test")), stored(events, "to")) == (as_set(pairs[:1]), as_set(pairs))


def test_a_drawn_split_keeps_a_timed_edge_with_its_other_direction(tmp_path):
    pairs, twice = random_pairs(30), np.tile(np.arange(30.0), 2)
    arrays = {"edge_index": np.vstack([pairs, pairs[:, ::-1]]).T, "edge_time": twice, "edge_label": twice}
    test = as_set(
        make_store(tmp_path, arrays, task="edge_regression", split={"test": 0.5, "by": "random"}).links("test")
    )
    assert len(test) == 30 and test == {(b, a) for a, b in test}


def test_a_split_by_time_that_is_asked_for_and_empty_is_refused(tmp_path):
    arrays = {"edge_index": random_pairs(10).T, "edge_time": np.arange(10)}
    with pytest.raises(InputError, match=r"the test split is empty. The links' times run from 0 to 9"):
        make_store(tmp_path, arrays, task="link_prediction", split={"val_from": 5, "test_from": 50})


BUYS, OTHERS = np.split(random_pairs(800), [200])


def beside_buys(tmp_path, others, item="item", times=None, undirected=None, **task):
    """`others` are (user, item) pairs by relation. Those that end in _by are stored from items to users."""
    data = HeteroData()
    data["user"].num_nodes = data[item].num_nodes = 60
    for name, pairs in {"buys": BUYS, **others}.items():
        is_reversed = name.endswith("_by")
        edges = data[(item, name, "user") if is_reversed else ("user", name, item)]
        edges.edge_index = torch.tensor(pairs.T).flip(0) if is_reversed else torch.tensor(pairs.T)
        if times is not None:
            edges.time = 10 * torch.arange(len(pairs)) + times * (name != "buys")
    task = {"name": "link_prediction", "target": "buys"} | task
    store = make_store(tmp_path, data=data, task=task, split={"test": 0.3}, undirected=undirected)
    return store, as_set(store.links("test"))


@pytest.mark.parametrize("item", ["item", "user"])
@pytest.mark.parametrize(
    ("pairs", "keys"),
    [
        (BUYS[::4], {}),
        (BUYS[:190], {"times": 0}),
        (np.vstack([BUYS, OTHERS]), {"times": 0}),
        (np.vstack([BUYS, OTHERS]), {"rev_edge_types": "sold_by"}),
    ],
    ids=["part", "timed part", "timed superset", "listed superset"],
)
def test_a_reversed_table_loses_the_held_out_links(tmp_path, item, pairs, keys):
    store, test = beside_buys(tmp_path, {"sold_by": pairs}, item, **keys)
    assert test & as_set(pairs) and {(b, a) for a, b in stored(store, "sold_by")} == as_set(pairs) - test


@pytest.mark.parametrize(
    ("pairs", "times"),
    [(np.vstack([BUYS, OTHERS]), None), (np.vstack([BUYS[:100], OTHERS[:100]]), None), (BUYS, -1)],
    ids=["superset", "half", "earlier"],
)
def test_a_table_that_may_be_the_links_reversed_is_asked_about(tmp_path, pairs, times):
    with pytest.raises(InputError, match=r"task.rev_edge_types: seen_by has .*links of buys, reversed"):
        beside_buys(tmp_path, {"seen_by": pairs}, times=times)
    store, _ = beside_buys(tmp_path, {"seen_by": pairs}, times=times, rev_edge_types=[])
    assert stored(store, "seen_by") == as_set(pairs[:, ::-1])


@pytest.mark.parametrize("undirected", [None, True])
def test_other_relations_between_the_same_types_stay_whole(tmp_path, undirected):
    clicks = np.vstack([BUYS, OTHERS[:300]])
    others = {"clicks": clicks, "clicked_by": clicks, "seen_by": random_pairs(300, seed=5)}
    store, _ = beside_buys(tmp_path, others, undirected=undirected)
    for name, pairs in others.items():
        assert stored(store, name) == as_set(pairs[:, ::-1] if name.endswith("_by") else pairs)


def test_a_relation_that_reverses_part_of_another_is_held_out_with_it(tmp_path):
    pairs = np.vstack([BUYS, BUYS[:80, ::-1]])
    store = make_store(tmp_path, {"edge_index": pairs.T, "edge_type": np.arange(280) // 200}, task="link_prediction")
    test, graph = as_set(store.links("test")), stored(store, "0") | stored(store, "1")
    assert any((b, a) in test for a, b in test) and not graph & {(b, a) for a, b in test}


def test_a_listed_type_must_join_the_links_node_types(tmp_path):
    with pytest.raises(InputError, match="user__buys__item is not another type between user and item"):
        beside_buys(tmp_path, {}, rev_edge_types="buys")


@pytest.mark.parametrize("task", ["link_prediction", "edge_classification"])
def test_validation_rows_can_be_drawn_from_a_given_training_split(tmp_path, task):
    pairs, part = random_pairs(120), np.array(["train"] * 100 + ["test"] * 20)
    rows = pd.DataFrame({"source": pairs[:, 0], "target": pairs[:, 1], "part": part, "y": np.arange(120) % 3})
    rows = pd.concat([rows, rows.rename(columns={"source": "target", "target": "source"})])
    edges = {"path": rows} | ({"label": "y"} if task == "edge_classification" else {})
    keys = {"nodes": {"path": pd.DataFrame({"id": range(60)})}, "edges": edges, "task": task}
    store = make_store(tmp_path, split={"column": "part", "val": 0.2}, **keys)
    train, val, test = ({tuple(sorted(link)) for link in store.links(name)} for name in NAMES)
    assert (train | val, test) == (as_set(pairs[:100]), as_set(pairs[100:]))
    assert 20 <= len(val) <= 22 and not train & val
    assert task != "link_prediction" or not val & stored(store, store.manifest.edge_names[0].relation)
    edges["path"] = rows.replace("test", "val")
    with pytest.raises(InputError, match=r"graph.split.val: .* validation (link|edge)s already"):
        make_store(tmp_path, split={"column": "part", "val": 0.2}, **keys)
