"""A model's ranking metrics against brute force, for any decoder, trainers and partitions."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

from raygnn.graph.format.manifest import SPLITS
from raygnn.models.weights import split_weights
from raygnn.runs.scores import describe_metrics
from raygnn.sampling.schedule.seeds import SeedRows
from raygnn.tasks.heads import load_decoder
from raygnn.tasks.ranks import RankingMetrics
from tests.support.graphs import make_store
from tests.support.ranking import ranking_metrics
from tests.support.ranks import setup_for
from tests.support.shops import LINKS, shop

CUTOFFS = [1, 4, 100]
NAMES = ("mrr", *(f"{kind}@{k}" for kind in ("hits", "recall", "source_recall", "ndcg", "map") for k in CUTOFFS))


@pytest.mark.parametrize("seed", range(20))
def test_metrics_are_the_means_over_all_orders_of_the_ties(seed):
    random = np.random.default_rng(seed)
    scores, split = random.integers(1 + seed % 6, size=(4, 9)), random.choice(4, (4, 9))
    links = {name: [(s, 0, t, 0) for s, t in np.argwhere(split == at)] for at, name in enumerate(SPLITS[:3])}

    def counts(own, others):
        return [np.sum(others > own), np.sum(others == own)]

    for at, name in ((1, "val"), (2, "test")):
        source, target = np.nonzero(split == at)
        tails, heads = (
            np.array([[counts(table[n, e], table[n][mask[n]]) for mask in (kind == 3, kind > at)] for n, e in ends])
            for table, kind, ends in (
                (scores, split, np.c_[source, target]),
                (scores.T, split.T, np.c_[target, source]),
            )
        )
        metrics = RankingMetrics(NAMES, both=True)
        found = metrics.measure(
            metrics.inputs(SeedRows(source, source, target=target, relation=0 * source), [tails, heads])
        )
        expected = ranking_metrics(
            lambda node, _, other, heads: scores[(other, node) if heads else (node, other)],
            links,
            name,
            [range(4), range(9)],
            CUTOFFS,
            both=True,
        )
        assert found == pytest.approx(expected)


def store_of(folder, kind, partitions, task):
    random, split = np.random.default_rng(0), {"val": 0.2, "test": 0.2}
    if kind == "two types":
        return make_store(folder, None, partitions, data=shop(), task=task, undirected=True, split=split)
    rows = pd.DataFrame({"source": random.integers(20, size=160), "target": (20 * random.random(160) ** 2).astype(int)})
    rows["kind"], rows["at"] = random.choice(list("abc"), 160), np.arange(160) // 8
    edges = {"path": rows[["source", "target"]]}
    if kind == "relations":
        edges = {"path": rows.drop(columns="at"), "relation": "kind"}
    elif kind in ("times", "repeats"):
        rows = rows.drop_duplicates(["source", "target"]) if kind == "times" else rows
        edges = {"path": rows.drop(columns="kind"), "time": "at"}
    return make_store(folder, None, partitions, task=task, edges=edges, undirected=kind == "undirected", split=split)


@pytest.mark.parametrize(
    ("kind", "options", "layerwise"),
    [
        ("directed", {"decoder": "cosine"}, False),
        ("undirected", {"metric": "ndcg@4"}, True),
        ("relations", {"decoder": "transe", "rank": "both"}, True),
        ("two types", LINKS | {"decoder": "complex", "rank": "both"}, False),
        ("times", {"history": "all"}, False),
        ("repeats", {"rank": "both"}, False),
    ],
)
def test_a_models_metrics_are_those_of_brute_force(tmp_path, ranks, kind, options, layerwise):
    task, results = {"name": "link_prediction", "k": CUTOFFS} | options, []
    model = {"layers": int(layerwise), "hidden": 8, "embeddings": 8, "dropout": 0}
    keys = {"task": task, "model": model, "training": {"epochs": 1, "batch_size": 23, "shards": 2, "lr": 0.05}}
    keys["training"] |= {"num_neighbors": [-1]} if layerwise else {}
    for count in (1, 2):
        store = store_of(tmp_path, kind, 2 * count - 1, task)
        ours, objective = ranks.train(store, count, layerwise=layerwise, **keys), setup_for(store, **keys).objective
        results.append({name: value for name, value in ours.metrics["test"].items() if name in NAMES})
    assert results[0] == pytest.approx(results[1]) and "map@4" in results[0]

    decoder = load_decoder(objective.task, objective.decoder, split_weights(ours.weights[0])[1]).double()
    h, links = [torch.from_numpy(ours.embeddings[each]).double() for each in store.manifest.targets.node_types], {}
    for name in SPLITS:
        relations = store.seeds(name, "relation")
        times = store.seeds(name, "time") if store.manifest.targets.time else 0 * relations
        links[name] = [(s, r, t, at) for (s, t), r, at in zip(store.links(name), relations, times, strict=True)]

    @cache
    def score(node, relation, other, heads):
        source, target = (other, node) if heads else (node, other)
        return decoder(h[0][[source]], h[-1][[target]], torch.tensor([int(relation)])).item()

    flags = {"both": "rank" in options, "undirected": kind == "undirected", "repeats": kind == "repeats"}
    for split in ("val", "test"):
        nodes, found = [range(len(each)) for each in h], ours.metrics[split]
        expected = ranking_metrics(score, links, split, nodes, CUTOFFS, by_time=kind in ("times", "repeats"), **flags)
        assert {name: found[name] for name in results[0]} == pytest.approx(
            {name: expected[name] for name in results[0]}
        )


@pytest.mark.parametrize(
    ("names", "shown"),
    [
        ("roc_auc mrr recall@10 recall@20 ndcg@10", "mrr recall@10 roc_auc"),
        ("mrr roc_auc hits@1 recall@1", "mrr hits@1"),
        ("source_recall@20 roc_auc mrr source_recall@10 ndcg@20", "source_recall@20 ndcg@20"),
    ],
)
def test_the_closing_line_leads_with_ranking(names, shown):
    line = describe_metrics({"metrics": {"test": dict.fromkeys(names.split(), 0.5)}})
    assert line == "test " + " and ".join(f"{name} 0.5000" for name in shown.split())
