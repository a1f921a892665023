"""Scaling and missing values, which are fitted on the training rows and kept for other graphs."""

import datetime

import numpy as np
import pyarrow as pa
import pytest

from raygnn import InputError
from raygnn.graph.format import chunks
from raygnn.sources.stores.request import StoreRequest
from raygnn.sources.trained import TrainedGraph
from raygnn.spec.loading.loader import load_spec
from raygnn.spec.task import Task
from tests.support.graphs import StoreContents, make_store
from tests.support.tables import NO_EDGES, build, notes, write


@pytest.mark.parametrize("scale", ["none", "standard", "minmax", "log"])
@pytest.mark.parametrize("missing", ["mean", -1])
def test_scaling_is_fitted_only_on_training_rows(tmp_path, monkeypatch, scale, missing):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    random = np.random.default_rng(0)
    is_train = random.random(900) < 0.5
    values = np.where(random.random(900) < 0.1, np.nan, random.normal(np.where(is_train, 5, 50), 3))
    nodes = pa.table(
        {"id": range(900), "age": values, "kind": ["a"] * 900, "fold": np.where(is_train, "train", "test")}
    )
    store = build(tmp_path, nodes, NO_EDGES, scale=scale, missing=missing)

    warp = (lambda x: np.sign(x) * np.log1p(np.abs(x))) if scale == "log" else (lambda x: x)
    seen = warp(values[is_train & ~np.isnan(values)])
    shift, spread = {"none": (0, 1), "minmax": (seen.min(), np.ptp(seen))}.get(scale, (seen.mean(), seen.std()))
    filled = np.where(np.isnan(values), seen.mean() if missing == "mean" else warp(missing), warp(values))
    np.testing.assert_allclose(store.x()[:, 0], (filled - shift) / spread, atol=1e-4)


def by_default(folder, is_train, **columns):
    rows = {"id": range(len(is_train)), "kind": ["a"] * len(is_train), "fold": np.where(is_train, "train", "test")}
    return build(folder, pa.table(rows | columns), NO_EDGES, list(columns), scale=None)


def test_columns_are_standardised_by_default_and_keep_small_differences(tmp_path):
    random, is_train = np.random.default_rng(0), np.arange(200) < 120
    seconds = random.integers(0, 50, 200)
    columns = {
        "age": random.normal(np.where(is_train, 40, 4000), 9),
        "at": 1_700_000_000 + seconds,
        "text": [f"{1e9 + each / 100:.2f}" for each in seconds],
        "day": np.datetime64("2024-01-31") + seconds.astype("m8[s]"),
        "pair": np.column_stack([seconds, 1000 * seconds]).tolist(),
    }
    store = by_default(tmp_path, is_train, **columns)
    values = np.column_stack([columns["age"], *[seconds] * 5])
    expected = (values - values[is_train].mean(axis=0)) / values[is_train].std(axis=0)
    np.testing.assert_allclose(store.x(), expected, atol=1e-4)
    assert "Standardised: age, at, text, pair." in notes(store)


def test_edge_features_are_standardised_for_messages_and_for_seeds(tmp_path):
    at = np.random.default_rng(0).integers(0, 9, 40)
    write(
        tmp_path,
        {"edges": pa.table({"source": range(40), "target": range(1, 41), "paid": at + 10**9, "y": [0, 1] * 20})},
    )
    edges = {"path": tmp_path / "edges", "features": "paid", "label": "y"}
    store = make_store(tmp_path, edges=edges, task="edge_classification", split={"train": 1}, undirected=False)
    expected = (at - at.mean()) / at.std()
    np.testing.assert_allclose([x for *_, (x,) in store.edges(0, "edge_attr")], expected, atol=1e-6)
    np.testing.assert_allclose(store.seeds("train", "x")[:, 0], expected, atol=1e-6)


def test_flags_and_embeddings_stay_as_they_are(tmp_path):
    vectors, flags = np.random.default_rng(0).normal(0.1, 0.3, (50, 4)).astype(np.float32), np.arange(50) % 7 == 0
    store = by_default(tmp_path, np.arange(50) < 30, flag=flags, vector=vectors.tolist())
    assert (store.x() == np.column_stack([flags, vectors])).all()
    assert [group.rule for group in store.manifest.node_types[0].features.groups] == [None, None]


def test_a_wide_table_of_counts_stays_sparse(tmp_path):
    random = np.random.default_rng(0)
    counts = random.integers(1, 5, (100, 70)) * (random.random((100, 70)) < 0.03)
    words = {f"w{at}": each for at, each in enumerate(counts.T)}
    store = by_default(tmp_path, np.arange(100) < 20, **words, spent=counts[:, 0] * 1e5, age=np.arange(100))
    assert store.manifest.node_types[0].features.layout == "sparse" and (store.x()[:, :70] == counts).all()
    assert 0 < store.x()[:, 70].max() < 5 and abs(store.x()[:20, 71].mean()) < 1e-6


@pytest.mark.parametrize("seen", [[7.0] * 50, 7 + np.arange(50) * 1e-9, [0] * 49 + [1]])
def test_a_column_that_is_flat_in_the_training_rows_does_not_blow_up_in_the_others(tmp_path, seen):
    values = np.concatenate([seen, np.linspace(0, 1e5, 50)])
    x = by_default(tmp_path, np.arange(100) < 50, amount=values).x()[:, 0]
    np.testing.assert_allclose(x, (values - values.mean()) / values.std(), atol=1e-5)


@pytest.mark.parametrize("later", [[2021.0] * 50, [datetime.date(2021, 1, 1 + at % 9) for at in range(50)]])
def test_a_column_that_is_empty_in_the_training_rows_stays_small(tmp_path, later):
    columns = {
        "id": range(100),
        "late": [None] * 50 + later,
        "kind": [0, 1] * 50,
        "fold": ["train"] * 50 + ["test"] * 50,
    }
    store = build(tmp_path, pa.table(columns), NO_EDGES, ["late"], scale=None, missing="mean")
    assert np.abs(store.x()).max() < 3


def test_booleans_dates_and_lists_are_the_same_from_text_and_from_parquet(tmp_path):
    text = 'id,new,born,at,kind,fold\n1,True,2024-01-01,"[1, 2]",a,train\n2,false,2024-01-03,"[3, 4]",a,train\n'
    days = [datetime.date(2024, 1, 1), datetime.date(2024, 1, 3)]
    columns = {"id": [1, 2], "new": [True, False], "born": days, "at": [[1, 2], [3, 4]]}
    for nodes in (text, pa.table(columns | {"kind": ["a"] * 2, "fold": ["train"] * 2})):
        store = build(tmp_path, nodes, NO_EDGES, ["new..at"])
        assert store.x().tolist() == [[1, -1, 1, 2], [0, 1, 3, 4]]
        assert "The dates in 'born' became days since 1970, scaled" in notes(store)


def test_a_later_graph_keeps_encoders_labels_and_splits(tmp_path):
    def night(rows, trained=None):
        write(tmp_path, {"nodes.csv": "id,age,colour,kind\n" + "".join(rows), "edges.csv": NO_EDGES})
        nodes = {"path": tmp_path / "nodes.csv", "label": "kind", "features": ["age", "colour"]}
        nodes |= {"scale": "minmax", "missing": "mean"}
        graph = load_spec({"graph": {"nodes": nodes, "edges": tmp_path / "edges.csv"}}).graph
        return StoreContents(StoreRequest(graph, Task(), trained=trained).obtain(lambda _: 1, print).location)

    def in_split(store, split):
        return {store.user_ids()[node] for node in store.split(split)}

    rows = [f"n{at},{at % 2 * 10},{['red', 'blue'][at % 2]},{'bc'[at % 2]}\n" for at in range(300)]
    monday = night(rows)
    trained = TrainedGraph.of(monday.manifest)
    tuesday = night(["x,40,amber,c\n", "y,,red,c\n", *rows[::-1]], trained)
    assert TrainedGraph.of(tuesday.manifest).features == trained.features
    np.testing.assert_allclose(tuesday.x()[:2], [[4, 0, 0], [0.5, 0, 1]], atol=0.1)
    assert (tuesday.x()[:1:-1] == monday.x()).all() and "has not seen colour be 'amber'" in notes(tuesday)
    assert not in_split(monday, "train") & in_split(tuesday, "test")
    assert set(night(rows[1::2], trained).split("train").values()) == {"c"}
    with pytest.raises(InputError, match="has the labels a, and that model predicts b, c"):
        night([*rows, "z,1,red,a\n"], trained)


def later_graph(folder, first, second, task="node_classification", **graph):
    """Build a store from the table `first`, and one from `second` for a model that was trained on the first."""
    spec, trained = load_spec({"graph": graph | {"split": {"train": 1}}, "task": task}), None
    for rows in (first, second):
        write(folder, {"rows": rows, "none": NO_EDGES})
        store = StoreContents(StoreRequest(spec.graph, spec.task, trained=trained).obtain(lambda _: 1, print).location)
        trained = TrainedGraph.of(store.manifest)
    return store


@pytest.mark.parametrize(
    ("first", "second", "x"),
    [
        (["a", "b"], ["", ""], [[0, 0], [0, 0]]),
        (["a", "b"], ["b", "3"], [[0, 1], [0, 0]]),
        ([f"k{at:03}" for at in range(120)] * 2, [f"k{at:03}" for at in range(120)], np.eye(120).tolist()),
        (["[1 2]", "[3 4]"], ["", ""], [[2, 3], [2, 3]]),
        (["1", "3"], ["NULL", "5"], [[0], [3]]),
        (["1", "3"], ["NULL", "NULL"], [[0], [0]]),
    ],
)
def test_a_column_stays_what_it_was(tmp_path, first, second, x):
    files = ("id,f,label\n" + "".join(f"{at},{f},a\n" for at, f in enumerate(each)) for each in (first, second))
    nodes = {"path": tmp_path / "rows", "features": "f", "missing": "mean"}
    assert later_graph(tmp_path, *files, nodes=nodes, edges=tmp_path / "none").x().tolist() == x


@pytest.mark.parametrize(
    ("first", "second", "keys", "message"),
    [
        ("2024-01-31", "20240131", {}, "f is 1 number, and was a date"),
        ("7", "2024-01-31", {}, "f is a date, and was 1 number"),
        ("2024-01-31 09:30 CET", "", {}, "line 2: f is '2024-01-31 09:30 CET', which is not a date"),
        ("red", "", {"scale": "log"}, "'f' is a category, and scale and missing apply to numbers"),
    ],
)
def test_a_column_is_not_quietly_taken_for_something_else(tmp_path, first, second, keys, message):
    nodes = {"path": tmp_path / "rows", "features": [{"column": "f", **keys}]}
    with pytest.raises(InputError, match=message):
        later_graph(
            tmp_path, *(f"id,f,label\n1,{f},a\n" for f in (first, second)), nodes=nodes, edges=tmp_path / "none"
        )


def test_labels_stay_what_they_were_in_another_letter_case(tmp_path):
    graph = {"nodes": {"path": tmp_path / "rows", "label": ["a", "b"]}, "edges": tmp_path / "none"}
    store = later_graph(tmp_path, "id,a,b\n1,0,1\n", "id,B,A\n1,0,1\n", **graph)
    assert store.seeds("train", "y").tolist() == [[1, 0]]
    graph["nodes"]["label"] = "a"
    store = later_graph(tmp_path, pa.table({"id": [1, 2], "a": [True, False]}), "id,a\n1,true\n", **graph)
    assert store.split("train") == {0: True}


def test_a_label_column_that_is_gone_is_unknown(tmp_path):
    graph = {"nodes": {"path": tmp_path / "rows", "label": "a..c"}, "edges": tmp_path / "none"}
    store = later_graph(tmp_path, "id,a,b,c\n1,0,1,1\n", "id,a,c\n1,0,1\n", **graph)
    assert store.seeds("train", "y").tolist() == [[0, -1, 1]]


def test_edges_stay_what_they_were(tmp_path):
    edges, header = {"path": tmp_path / "rows", "time": "at", "features": "by"}, "source,target,at,by\n"
    store = later_graph(tmp_path, header + "1,2,5,web\n", header + "1,2,6,\n", "link_prediction", edges=edges)
    assert store.edges(0, "edge_attr") == [(0, 0, 1, [0])] and "is empty in every row" in notes(store)
    with pytest.raises(InputError, match=r"the model's times of the edges .* are numbers"):
        later_graph(tmp_path, header + "1,2,5,web\n", header + "1,2,2024-01-31,web\n", "link_prediction", edges=edges)


def test_a_later_graph_without_edges(tmp_path):
    write(tmp_path, {"nodes": "id,label\n1,a\n2,b\n"})
    edges, header = {"path": tmp_path / "rows", "time": "at", "features": "by"}, "source,target,at,by\n"
    assert later_graph(tmp_path, header + "1,2,5,web\n", header, nodes=tmp_path / "nodes", edges=edges).edges() == []
