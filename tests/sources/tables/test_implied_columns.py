"""Detection of the split, time and link-label columns that the job does not name."""

import re

import numpy as np
import pandas as pd
import pytest

import raygnn
from raygnn import InputError
from tests.support.noise import as_files, noise_tables, split_words, splits_by_row, store_of
from tests.support.tables import notes

NODES, EDGES = noise_tables(30, 60)
LINKS, LABELS, WORDS = EDGES[["source", "target"]], NODES[["id", "label"]], split_words(30)
MASKS = {f"{split}_mask": np.equal(WORDS, split) for split in ("train", "val", "test")}
DATES = (pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(60), "D")).astype(str)
TIMED = {"labels": {"path": LABELS.assign(time=DATES[:30]), "time": "time"}}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"split": WORDS}, WORDS),
        ({"Subset": WORDS}, WORDS),
        (MASKS, WORDS),
        ({"isTrain": (WORDS == "train") * 1}, np.where(WORDS == "train", "train", "test")),
    ],
)
def test_the_node_tables_split_is_used_and_is_not_a_feature(tmp_path, columns, expected):
    nodes = {"path": NODES[["id", "label", "a", "b"]].assign(**columns), "features": "a.."}
    store = store_of(tmp_path, nodes=nodes, edges=LINKS)
    assert splits_by_row(store) == list(expected) and store.x().shape[1] == 2 and "split is taken" in notes(store)


@pytest.mark.slow
def test_a_model_predicts_without_the_masks_that_its_range_took_in(tmp_path):
    nodes = {"path": NODES[["id", "label", "a"]].assign(**MASKS), "features": "a.."}
    job = as_files(tmp_path, {"graph": {"nodes": nodes, "edges": LINKS}})
    run = raygnn.train(job, output=tmp_path / "run", training={"epochs": 1}, resources={"executor": "local"})
    again = raygnn.predict(run, graph=job, output=tmp_path / "again")
    np.testing.assert_allclose(again.to_pandas().score, run.predictions.to_pandas().score, atol=1e-6)


def test_a_split_beside_listed_labels_or_labelled_edges_is_used(tmp_path):
    nodes, listed = NODES.drop(columns="label"), LABELS[::-1]
    for keys in (
        {"nodes": nodes.assign(**MASKS), "task": {"labels": listed}},
        {"nodes": nodes, "task": {"labels": listed.assign(split=WORDS[::-1])}},
    ):
        assert splits_by_row(store_of(tmp_path, edges=LINKS, **keys)) == list(WORDS)
    for task, table in (("edge_classification", EDGES), ("link_prediction", LINKS)):
        assert splits_by_row(store_of(tmp_path, edges=table[:30].assign(split=WORDS), task=task)) == list(WORDS)


def test_the_split_is_that_of_the_table_with_the_target_relation(tmp_path):
    tables = {"one": LINKS[30:].assign(kind="a", split="train"), "two": LINKS[:30].assign(kind="b", split=WORDS)}
    edge_types = {name: {"path": table, "relation": "kind"} for name, table in tables.items()}
    store = store_of(tmp_path, edge_types=edge_types, task={"name": "link_prediction", "target": "b"})
    assert splits_by_row(store) == list(WORDS)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"split": NODES.id % 3}, "split is '0', which is not a split"),
        ({"fold": NODES.id % 5}, "If 'fold' is not to be the split, list it under graph.ignore"),
        ({"train_mask": True, "test_mask": WORDS == "test"}, "put this row in two splits"),
        ({"split": WORDS[::-1], **MASKS}, "give different splits"),
    ],
)
def test_an_unclear_split_is_refused_as_ambiguous(tmp_path, columns, message):
    with pytest.raises(InputError, match=re.escape(message)):
        store_of(tmp_path, nodes=NODES.assign(**columns), edges=LINKS)
    assert "No split" in notes(store_of(tmp_path, nodes=NODES.assign(**columns), edges=LINKS, ignore=list(columns)))


def test_a_plain_task_on_nodes_leaves_times_and_weights_alone(tmp_path):
    nodes = NODES.assign(joined=DATES[:30], is_valid=NODES.id % 2, mode=np.where(NODES.label, "train", "bus"))
    store, plain = (
        store_of(tmp_path, nodes=nodes, edges=LINKS.assign(time=DATES, weight=2)),
        store_of(tmp_path, nodes=NODES, edges=LINKS),
    )
    assert store.manifest.checksums == plain.manifest.checksums
    assert "graph.edges.time would name it" in notes(store) and "graph.edges.weight would name it" in notes(store)


@pytest.mark.parametrize(
    ("table", "keys"),
    [
        ("edges", {"edges": {"path": LINKS.assign(when=DATES)}, "task": TIMED}),
        ("edges", {"edges": {"path": EDGES.assign(when=range(60))}, "task": "edge_regression"}),
        ("nodes", {"nodes": {"path": NODES.assign(when=DATES[:30])}, "edges": LINKS, "task": TIMED}),
        ("labels", {"edges": LINKS, "task": {"labels": {"path": LABELS.assign(when=DATES[:30])}}}),
    ],
)
def test_a_column_named_timestamp_gives_the_store_that_naming_it_gives(tmp_path, table, keys):
    def checksums(change):
        if table == "labels":
            return store_of(tmp_path, **keys | {"task": {"labels": change(keys["task"]["labels"])}}).manifest.checksums
        return store_of(tmp_path, **keys | {table: change(keys[table])}).manifest.checksums

    unnamed = checksums(lambda given: {"path": given["path"].rename(columns={"when": "Timestamp"})})
    assert unnamed == checksums(lambda given: given | {"time": "when"})


@pytest.mark.parametrize(
    ("columns", "task", "message"),
    [
        ({"paid": DATES}, TIMED, "has 'paid', which may say when"),
        ({"date": DATES, "time": range(len(DATES))}, "link_prediction", "has 'date', 'time', which may say when"),
        ({"order_date": DATES}, "link_prediction", "has 'order_date', which may say when"),
        ({"time": [None, *DATES[1:]]}, "link_prediction", "If 'time' is not the time, list it under graph.ignore"),
    ],
)
def test_an_unclear_time_is_refused_as_ambiguous(tmp_path, columns, task, message):
    with pytest.raises(InputError, match=re.escape(message)):
        store_of(tmp_path, edges=LINKS.assign(**columns), task=task)
    assert not store_of(tmp_path, edges=LINKS.assign(**columns), task=task, ignore=list(columns)).manifest.is_timed


@pytest.mark.parametrize(("name", "label"), [("label", 2.0 * EDGES.label - 1), ("is_link", EDGES.label == 1)])
def test_rows_that_are_labelled_as_negatives_are_neither_edges_nor_seeds(tmp_path, name, label):
    table = LINKS.assign(**{name: label}, kind=np.where(EDGES.label, "b", "a"))
    store, clean = (
        store_of(tmp_path, nodes=NODES, edges={"path": each, "relation": "kind"}, task="link_prediction")
        for each in (table, table[EDGES.label == 1].drop(columns=name))
    )
    assert store.manifest.checksums == clean.manifest.checksums and "no links" in notes(store)


def test_ratings_are_links_unless_some_may_mean_none(tmp_path):
    def store(lowest, **keys):
        edges = {"path": LINKS.assign(stars=lowest + LINKS.index % 5), "label": "stars"}
        return store_of(tmp_path, edges=edges, task="link_prediction", **keys)

    assert "whatever its 'stars'" in notes(store(1)) and len(splits_by_row(store(0, ignore="stars"))) == 60
    with pytest.raises(InputError, match="not plain which rows are links"):
        store(0)


def test_predictions_for_several_relations_are_in_the_order_of_the_input(tmp_path):
    table = pd.concat([EDGES[:1].assign(source=999), EDGES]).assign(kind=lambda t: np.take(list("cab"), t.target % 3))
    edges = {"path": table, "relation": "kind", "unknown_ids": "drop"}
    job = as_files(tmp_path, {"graph": {"nodes": {"path": NODES, "features": "a"}, "edges": edges}})
    keys = {"task": "edge_classification", "training": {"epochs": 1}, "resources": {"executor": "local"}}
    run = raygnn.train(job, output=tmp_path / "run", **keys)
    own, again = run.predictions.to_pandas(), raygnn.predict(run, graph=job, output=tmp_path / "again").to_pandas()
    for found in (own, again):
        assert (
            found[["source", "target", "relation"]].values.tolist()
            == table[["source", "target", "kind"]][1:].values.tolist()
        )
    np.testing.assert_allclose(own.score, again.score, atol=1e-6)
