"""Repeating the past, against brute force."""

import numpy as np
import pandas as pd
import pytest

from raygnn.sampling.schedule.seeds import Seeds
from raygnn.sampling.schedule.steps import Step
from raygnn.tasks.baselines import last_label, last_link, link_ranks
from tests.support.baselines import baselines_of
from tests.support.graphs import make_store
from tests.support.ranking import ranking_metrics
from tests.support.ranks import setup_for
from tests.tasks.test_metrics import sklearn_areas

BY_TIME = {"train": 0.6, "val": 0.2, "test": 0.2, "by": "time"}
HELD_OUT = ("val", "test")


def messages(count=150):
    """Pairs recur, many links share a time, and the last sources are new."""
    random = np.random.default_rng(0)
    time = random.integers(30, size=count)
    source = random.integers(6 + time // 8)
    return pd.DataFrame({"source": source, "target": (source + random.geometric(0.35, count)) % 11, "at": time})


@pytest.mark.parametrize(
    ("history", "kind"),
    [("train", "directed"), ("all", "directed"), ("train", "undirected"), ("all", "undirected"), ("all", "relations")],
)
def test_a_sources_earlier_targets_are_ranked_by_recency(tmp_path, monkeypatch, history, kind):
    monkeypatch.setattr(link_ranks, "_AT_ONCE", 11)
    monkeypatch.setattr(last_link, "_AT_ONCE", 40)
    task = {"name": "link_prediction", "k": [1, 3], "history": history, "rank": "both"}
    edges, undirected = {"path": messages(), "time": "at"}, kind == "undirected"
    if kind == "relations":
        edges |= {"path": messages().assign(kind=list("aab") * 50), "relation": "kind"}
    store = make_store(tmp_path, None, 3, task=task, edges=edges, undirected=undirected, split=BY_TIME)
    links = {
        split: list(zip(*(store.seeds(split, a).tolist() for a in ("node", "relation", "target", "time")), strict=True))
        for split in ("train", *HELD_OUT)
    }
    seen = [link for split in links if history == "all" or split == "train" for link in links[split]]
    seen += [(target, relation, source, time) for source, relation, target, time in seen if undirected]

    def score(node, relation, other, heads, now):
        pair = (other, relation, node) if heads else (node, relation, other)
        return max((link[3] for link in seen if link[:3] == pair and link[3] < now), default=-1)

    seeds = Seeds(store.manifest, store.files, setup_for(store, task=task).schedule, store.view().known_links)
    found = baselines_of(store, task)["repeat"]
    for split in HELD_OUT:
        options = {"both": True, "undirected": undirected, "by_time": True, "repeats": True, "timed_scores": True}
        expected = ranking_metrics(score, links, split, [store.input_id().tolist()], task["k"], **options)
        negatives, scored = seeds.for_step(Step(split, 0), np.arange(len(links[split]))).negative[:, 0], []
        for (source, relation, target, now), other in zip(links[split], negatives, strict=True):
            scored += [(1, score(source, relation, target, False, now))]
            scored += [(0, score(source, relation, store.input_id()[other], False, now))] * int(other >= 0)
        expected["roc_auc"], expected["average_precision"] = sklearn_areas(*np.array(scored).T)
        assert found[split] == pytest.approx(expected)


def test_links_that_do_not_recur_have_no_past_to_repeat(tmp_path):
    edges, task = {"path": messages().drop_duplicates(["source", "target"]), "time": "at"}, {"name": "link_prediction"}
    assert baselines_of(make_store(tmp_path, task=task, edges=edges, undirected=False), task).keys() == set(HELD_OUT)


@pytest.mark.parametrize("split", [BY_TIME, BY_TIME | {"by": "random"}], ids=["by time", "at random"])
@pytest.mark.parametrize("kind", ["classes", "numbers", "edges"])
def test_a_seed_gets_its_last_label_from_strictly_before(tmp_path, monkeypatch, kind, split):
    monkeypatch.setattr(last_label, "_ROWS_AT_ONCE", 13)
    monkeypatch.setattr(last_label, "_VALUES_AT_ONCE", 20)
    random, rows = np.random.default_rng(1), messages()
    if kind == "edges":
        rows = rows.assign(y=random.random(len(rows))).drop_duplicates(["source", "target", "at"])
        task, keys = {"name": "edge_regression"}, {"edges": {"path": rows, "time": "at", "label": "y"}}
    else:
        y = random.integers(3, size=len(rows)) if kind == "classes" else random.random(len(rows))
        known = rows.assign(y=np.where(random.random(len(rows)) < 0.1, np.nan, y)).drop_duplicates(["source", "at"])
        labels = {"path": known[["source", "y", "at"]], "id": "source", "label": "y", "time": "at"}
        task = {"name": "node_classification" if kind == "classes" else "node_regression", "labels": labels}
        keys = {"edges": {"path": rows, "time": "at"}}
    store = make_store(tmp_path, None, 2, task=task, split=split, undirected=False, **keys)
    key = ["node", "target"] if kind == "edges" else ["node"]
    table = pd.concat(
        pd.DataFrame({name: store.seeds(each, name).ravel() for name in (*key, "time", "y")}).assign(split=each)
        for each in ("train", *HELD_OUT)
    ).sort_values("time")
    table = pd.merge_asof(table, table, on="time", by=key, allow_exact_matches=False, suffixes=("", "_last"))
    train = table.y[table.split == "train"]
    table["guess"] = table.y_last.fillna(train.mode()[0] if kind == "classes" else train.mean())
    for each, found in baselines_of(store, task)["repeat"].items():
        own = table[table.split == each]
        if kind == "classes":
            assert found["accuracy"] == pytest.approx(np.mean(own.guess == own.y))
        else:
            assert found["mae"] == pytest.approx(np.mean(abs(own.guess - own.y)), rel=1e-5)


def test_nodes_with_one_label_each_have_no_past_to_repeat(tmp_path):
    nodes = {"path": pd.DataFrame({"id": range(11), "label": [0, 1] * 5 + [0], "at": range(11)}), "time": "at"}
    store = make_store(tmp_path, nodes=nodes, edges=messages()[["source", "target"]], split=BY_TIME)
    assert store.manifest.targets.time and baselines_of(store).keys() == set(HELD_OUT)
