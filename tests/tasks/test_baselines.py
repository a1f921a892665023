"""The baselines of a store, against brute force."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from raygnn.graph.format.manifest import SPLITS
from raygnn.sampling.schedule.seeds import Seeds
from raygnn.sampling.schedule.steps import Step
from raygnn.spec.task import Task
from raygnn.tasks.baselines import link_ranks
from raygnn.tasks.baselines import popularity as popularity_module
from raygnn.tasks.metrics import Evaluator
from tests.support.graphs import make_store, untidy_graph
from tests.support.ranking import ranking_metrics
from tests.support.ranks import setup_for
from tests.support.shops import LINKS, shop
from tests.tasks.test_metrics import sklearn_areas

GRAPH = untidy_graph()
OWN = {
    "my:first": lambda y, scores: scores.flat[0],
    "my:slope": lambda y, scores: 1 / int(np.ptp(scores, axis=0).max()),
}


def of(store, task):
    evaluator = Evaluator.of(Task.model_validate(task), store.manifest.targets, OWN.get)
    return evaluator.baselines(store.manifest, store.files, setup_for(store, task=task | {"metric": []}).schedule)


@pytest.mark.parametrize("kind", ["classes", "two classes", "several labels", "numbers"])
def test_a_constant_is_fitted_on_the_training_rows_alone(tmp_path, kind):
    x, train, task = GRAPH["x"], GRAPH["train_idx"], {"metric": list(OWN)}
    is_train = np.isin(np.arange(len(x)), train)
    y = {
        "classes": np.where(is_train & (x[:, 0] > -0.5), 2, GRAPH["y"]),
        "two classes": (x[:, 0] > np.where(is_train, 0.6, -0.3)).astype(int),
        "several labels": (x[:, :2] > [-0.6, 0.6]).astype(int),
        "numbers": np.exp(x[:, 0] + is_train),
    }[kind]
    task |= {"name": "node_regression", "transform": "log"} if kind == "numbers" else {}
    store = make_store(tmp_path, GRAPH | {"y": y}, 2, task=task | {"metric": []})
    for split, found in of(store, task).items():
        own = y[GRAPH[f"{split}_idx"]]
        if kind == "classes":
            expected = {"accuracy": np.mean(own == 2), "my:first": np.mean(y[train] == 0)}
        elif kind == "two classes":
            expected = {"accuracy": 1 - own.mean(), "roc_auc": 0.5, "average_precision": own.mean(), "recall": 0}
            expected["my:first"] = y[train].mean()
        elif kind == "several labels":
            expected = {"micro_f1": 2 * own[:, 0].sum() / (len(own) + own.sum()), "average_precision": own.mean()}
        else:
            error = np.log(own) - np.log(y[train]).mean()
            expected = {"rmse": np.sqrt(np.mean(error**2)), "r2": 1 - np.mean(error**2) / np.log(own).var()}
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)
        assert not {"my:slope", "loss"} & found.keys()


@pytest.mark.parametrize("rank", ["targets", "both"])
@pytest.mark.parametrize("kind", ["directed", "undirected", "relations", "two types"])
def test_popularity_is_ranked_as_a_model_is(tmp_path, monkeypatch, kind, rank):
    monkeypatch.setattr(link_ranks, "_AT_ONCE", 7)
    monkeypatch.setattr(link_ranks, "_AT_ONCE", 7)
    monkeypatch.setattr(popularity_module, "_COUNTED_AT_ONCE", 7)
    random, task = np.random.default_rng(0), {"name": "link_prediction", "k": [1, 5], "rank": rank}
    split = {"val": 0.2, "test": 0.2}
    if kind == "two types":
        store = make_store(tmp_path, None, 3, data=shop(), task=(task := task | LINKS), undirected=True, split=split)
    else:
        rows = {"source": random.integers(30, size=200), "target": (30 * random.random(200) ** 3).astype(int)}
        edges = {"path": pd.DataFrame(rows)}
        if kind == "relations":
            edges = {"path": pd.DataFrame(rows | {"kind": random.choice(list("abc"), 200)}), "relation": "kind"}
        store = make_store(tmp_path, None, 3, task=task, edges=edges, undirected=kind == "undirected", split=split)
    target_type = store.manifest.targets.edges.target_type
    seeds = Seeds(store.manifest, store.files, setup_for(store, task=task).schedule, store.view().known_links)
    links = {each: list(zip(store.seeds(each, "relation"), store.links(each), strict=True)) for each in SPLITS}

    def both_ways(some):
        return {*some, *((relation, ends[::-1]) for relation, ends in some if kind == "undirected")}

    popularity = Counter((relation, target) for relation, (_, target) in both_ways(links["train"]))
    of_sources = Counter((relation, source) for relation, (source, _) in both_ways(links["train"]))
    nodes = [store.input_id(each) for each in store.manifest.targets.node_types]
    tuples = {name: [(source, relation, target, 0) for relation, (source, target) in links[name]] for name in links}

    def score(node, relation, other, heads):
        return (of_sources if heads else popularity)[relation, other]

    for split, found in of(store, task).items():
        negative, scores = seeds.for_step(Step(split, 0), np.arange(len(links[split]))).negative[:, 0], []
        for (relation, (_, target)), other in zip(links[split], negative, strict=True):
            scores += [(1, popularity[relation, target])]
            scores += [(0, popularity[relation, store.input_id(target_type)[other]])] * int(other >= 0)
        expected = ranking_metrics(
            score, tuples, split, nodes, [1, 5], both=rank == "both", undirected=kind == "undirected"
        )
        expected["roc_auc"], expected["average_precision"] = sklearn_areas(*np.array(scores).T)
        assert found == pytest.approx({name: expected[name] for name in found})
        assert ("ndcg@5" in found) == (rank == "both" or kind != "undirected") and ("hits@1" in found) == (
            rank == "both"
        )
