"""A `Scorer` gives the rows of `raygnn.predict`, and with new nodes those of `predict` on the graph that has them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric import nn as pyg

import raygnn
from raygnn import InputError
from tests.support.databases import CHURN, LOCAL, save_database, shop_frames, timed_graph, train_small
from tests.support.places import bucket, s3_server  # noqa: F401
from tests.support.scorers import KNOWN, assert_same, people, people_graph, train_people


class TwoGcnLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = pyg.GCNConv(-1, 8), pyg.GCNConv(8, 3)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


SAMPLED = {"task": {"inference": "sampled"}}
NODE_JOBS = {
    "sage": {},
    "gcn with weights": {"model": {"name": "gcn"}, "edges": {"weight": "strength"}},
    "gat, directed": {"model": {"name": "gat"}, "graph": {"undirected": False}, **SAMPLED},
    "labor": {"training": {"sampling": "labor"}, **SAMPLED},
    "drawn by weight": {"edges": {"weight": "strength"}, "graph": {"merge_repeats": "first"}},
    "edge features": {"edges": {"features": ["strength", "channel"]}},
    "relations": {
        "model": {"name": "rgcn"},
        "edges": {"relation": "channel", "reverse": True},
        "graph": {"undirected": None},
    },
    "relations as types": {"edges": {"relation": "channel"}, "graph": {"relations": "types"}},
    "sparse, with embeddings": {
        "nodes": {"features": [{"column": "bio", "encoding": "words", "width": 128}]},
        "model": {"embeddings": {"node": 4}},
    },
    "bf16 features": {"graph": {"feature_dtype": "bf16"}},
    "regression": {"nodes": {"label": "wealth"}, "task": {"name": "node_regression", "transform": "log"}},
    "times of edges": {"nodes": {"time": "since"}, "edges": {"time": "at"}, "model": {"edge_age": True}},
    "times of nodes": {"nodes": {"time": "since"}, "training": {"sampling": "recent"}},
    "no layers": {"model": {"layers": 0}, "training": {"num_neighbors": None}},
    "own model": {"module": TwoGcnLayers},
    "own model, sampled": {"module": TwoGcnLayers, **SAMPLED},
}
LINKS = {"name": "link_prediction"}
EDGE_JOBS = {
    "links": {"task": LINKS},
    "lightgcn": {"task": LINKS, "nodes": {"features": []}, "model": {"name": "lightgcn"}},
    "relations": {"task": LINKS | {"decoder": "distmult"}, "model": {"name": "rgcn"}, "edges": {"relation": "channel"}},
    "history": {"task": LINKS | {"pair_history": 5, "history": "all"}, "edges": {"time": "at"}},
}


def additions(keys):
    """Return the rows that the whole graph has beside the known ones."""
    nodes, edges = people()
    edges = edges[edges[["source", "target"]].max(axis=1) >= KNOWN]
    return {"nodes": nodes[KNOWN:], "edges": edges if "time" in keys.get("edges", {}) else edges.drop(columns="at")}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_people(tmp_path_factory.mktemp("people"))


@pytest.fixture(scope="module")
def scorer(run):
    return raygnn.Scorer(run.path)


@pytest.mark.parametrize("name", NODE_JOBS)
def test_known_and_new_nodes(tmp_path, name):
    keys = NODE_JOBS[name]
    run = train_people(tmp_path, **keys)
    scorer, ids = raygnn.Scorer(run), list(range(KNOWN))
    assert_same(scorer.score(ids), run.predictions)
    assert_same([scorer.score([at])[0] for at in ids[:5]], run.predictions.to_pandas().query("id < 5"))
    whole = raygnn.predict(run, graph=people_graph(tmp_path / "whole", None, **keys), output=tmp_path / "scores")
    assert_same(scorer.score(range(len(people()[0])), **additions(keys)), whole, without=["split"])
    assert_same(scorer.score(ids), run.predictions)


@pytest.mark.parametrize("name", EDGE_JOBS)
def test_pairs_and_top_k(tmp_path, name):
    keys = EDGE_JOBS[name]
    run = train_people(tmp_path, **keys)
    scorer, pairs = raygnn.Scorer(run), people()[1][:40].drop(columns=["strength"] + ["at"] * (name != "history"))
    assert_same(scorer.score_pairs(pairs), raygnn.predict(run, pairs=pairs, output=tmp_path / "pairs"))
    assert_same(scorer.top_k([3, 9], 7), raygnn.predict(run, seeds=[3, 9], top_k=7, output=tmp_path / "top"))
    again = raygnn.predict(run, seeds=[3], top_k=30, output=tmp_path / "again", task={"predict": "train"})
    assert_same(scorer.top_k([3], 30, repeats=True), again)

    known = people_graph(tmp_path / "known", KNOWN, **keys)
    pairs, scorer = people()[1][-30:][pairs.columns], raygnn.Scorer(run, graph=known)
    whole = raygnn.predict(
        run, graph=people_graph(tmp_path / "whole", None, **keys), pairs=pairs, output=tmp_path / "new"
    )
    assert_same(scorer.score_pairs(pairs, **additions(keys)), whole)
    edges = [{"source": "new", "target": at, "channel": "call", "at": "2025-01-01"} for at in range(KNOWN - 3)]
    edges = pd.DataFrame(edges).drop(columns=["at"] * (name != "history"))
    relation = {"relation": "call"} if name == "relations" else {}
    top = scorer.top_k(nodes=people()[0][:1].assign(id="new"), edges=edges, **relation)
    assert sorted((row["source"], row["target"]) for row in top) == [("new", KNOWN - at) for at in (3, 2, 1)]


def test_edges_with_features_of_their_own(tmp_path):
    keys = {"task": {"name": "edge_classification"}, "edges": {"label": "channel", "features": ["strength"]}}
    run = train_people(tmp_path, graph={"undirected": False}, **keys)
    edges = people()[1].query(f"source < {KNOWN} and target < {KNOWN}")
    assert_same(raygnn.Scorer(run).score_pairs(edges), run.predictions, without=["split"])


def test_fan_outs_give_the_scores_of_predict_with_them(run, scorer, tmp_path):
    capped = raygnn.Scorer(run, num_neighbors=[2, 2])
    assert_same(capped.score(range(KNOWN)), raygnn.predict(run, output=tmp_path, training={"num_neighbors": [2, 2]}))
    assert capped.subgraph([0]).num_nodes <= 7 < scorer.subgraph([0]).num_nodes


def test_new_rows_of_a_database(tmp_path):
    frames, task = shop_frames(), CHURN | {"positive": True}
    model, training = {"edge_age": True}, {"num_neighbors": [3, 2]}
    run = train_small(
        tmp_path / "run", timed_graph(save_database(tmp_path), freeze=False), task=task, model=model, training=training
    )
    new = {
        "customers": [{"id": 7, "age": None, "city": "OSLO"}],
        "orders": [
            {"order_id": 900 + at, "customer_id": who, "date": f"2024-10-0{at}", "total": 9.5}
            for at, who in ((1, 7), (2, 1001))
        ],
        "order_lines": [{"order_id": 901, "item": "p-03", "time": "2024-10-01"}],
    }
    whole = {name: pd.concat([frame, pd.DataFrame(new.get(name, []))])[frame.columns] for name, frame in frames.items()}
    graph = {"graph": {"database": str(save_database(tmp_path / "whole", whole))}, "task": task}
    expected = raygnn.predict(run, graph=graph, seeds=[7, 1001], output=tmp_path / "scores").to_pandas()
    scorer = raygnn.Scorer(run)
    rows = [row for time in expected["time"].unique() for row in scorer.score([7, 1001], time=time, nodes=new)]
    assert_same(rows, expected, without=["split"])
    assert scorer.score([1001])[0]["time"].date() == frames["orders"]["date"].max()
    with pytest.raises(InputError, match=r"nodes.orders\[0\].customer_id: the graph has no customers '7'"):
        scorer.score([1001], nodes={"orders": new["orders"]})


def test_arrays_and_a_store_in_a_bucket(job, bucket):  # noqa: F811
    run = raygnn.train(job, training={"epochs": 1}, graph={"cache_dir": str(bucket)})
    first, second = raygnn.Scorer(run), raygnn.Scorer(run)
    assert_same(first.score(range(90)), run.predictions)
    assert first._graph.store.location == second._graph.store.location
    alone = first.score(nodes=[{"id": 90, "x": np.load(f"{job['graph']['arrays']}/x.npy")[89]}])  # It has no edges.
    assert alone[0]["score"] == pytest.approx(first.score([89])[0]["score"])


@pytest.mark.parametrize("name", ["sage", "gcn with weights", "own model"])
def test_the_plain_model_gives_the_scores_on_a_subgraph(tmp_path, name):
    run = train_people(tmp_path, **NODE_JOBS[name])
    scorer, new = raygnn.Scorer(run), additions({})
    data = scorer.subgraph([KNOWN, 4], **new)
    weights = [] if data.edge_weight is None else [data.edge_weight]
    scores = run.model(data.x, data.edge_index, *weights)[:2].softmax(1).max(1).values
    assert scores.tolist() == pytest.approx([row["score"] for row in scorer.score([KNOWN, 4], **new)], abs=1e-5)
    assert data.node_id[:2] == [KNOWN, 4]


def test_cells_are_read_as_in_a_table(scorer):
    row = {"id": "new", "age": 30, "city": "Oslo", "joined": "2023-05-06", "tags": "a|c"}
    typed = {
        " AGE": "30 ",
        "city": "oslo",
        "id": "new",
        "joined": pd.Timestamp("2023-05-06"),
        "tags": ["c", "a"],
        "x": 1,
    }
    assert scorer.score(nodes=[typed], edges=[("new", "7.0")]) == scorer.score(nodes=[row], edges=[("new", 7)])
    assert scorer.score(nodes=[row | {"city": "Atlantis"}]) == scorer.score(nodes=[row | {"city": None}])
    assert scorer.score([]) == []


ROW = {"id": "new", "age": 30, "city": "Oslo", "joined": "2023-05-06", "tags": "a"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": [1, 999]}, r"ids\[1\]: the graph has no node '999'"),
        ({"ids": "12"}, "ids: expected a list"),
        ({"ids": [None]}, r"ids\[0\]: expected an id"),
        ({}, "ids: is missing"),
        ({"ids": [1], "time": 3}, "time: this model's labels have no times"),
        ({"nodes": [ROW | {"id": 3}]}, r"nodes\[0\].id: there is a node '3' already"),
        ({"nodes": [ROW, ROW]}, r"nodes\[1\].id: there is a node 'new' already"),
        ({"nodes": [{"id": "new", "agee": 3}]}, r"nodes\[0\].age: is missing"),
        ({"nodes": [ROW, ROW | {"id": "x", "age": "old"}]}, r"nodes\[1\].age: age is 'old', which is not a number"),
        ({"nodes": [ROW | {"age": "1,500"}]}, r"nodes\[0\].age: write numbers like"),
        ({"nodes": [ROW | {"age": 1e300}]}, r"nodes\[0\].age: is empty or too large"),
        ({"nodes": [ROW | {"age": [1, 2]}]}, r"nodes\[0\].age: age has 2 values"),
        ({"nodes": [ROW | {"age": {"a": 1}}]}, r"nodes\[0\].age: expected a number"),
        ({"nodes": [ROW | {"joined": "01/02/2024"}]}, r"nodes\[0\].joined: .*dates like 2024-01-31"),
        ({"nodes": [ROW | {"city": "\ud800"}]}, r"nodes\[0\].city: cannot be read"),
        ({"nodes": ROW}, "nodes: expected a list of rows"),
        ({"nodes": {"user": [ROW]}}, "nodes: the graph has no node type 'user'"),
        ({"nodes": [ROW], "edges": [("new", 999)]}, r"edges\[0\].target: the graph has no node '999'"),
        (
            {"nodes": [ROW], "edges": [("new",)]},
            r"edges\[0\]: expected a row's columns and values, or \(source, target\)",
        ),
    ],
)
def test_mistakes_name_their_field(scorer, arguments, message):
    with pytest.raises(InputError, match=f"^{message}"):
        scorer.score(**arguments)


def test_a_temporal_model_asks_for_times(tmp_path):
    scorer = raygnn.Scorer(train_people(tmp_path, **NODE_JOBS["times of edges"]))
    for arguments, message in (
        ({"ids": [1], "edges": [(1, 2)]}, r"edges\[0\].at: is missing"),
        ({"nodes": [ROW]}, r"nodes\[0\].since: is missing"),
        ({"ids": [1], "time": "soon"}, "time: time is 'soon', which is not a date"),
    ):
        with pytest.raises(InputError, match=f"^{message}"):
            scorer.score(**arguments)


def test_a_task_on_nodes_has_no_pairs(scorer):
    with pytest.raises(InputError, match="pairs: they are for a task on edges"):
        scorer.score_pairs([(1, 2)])
    with pytest.raises(InputError, match="top-k is for link_prediction"):
        scorer.top_k([1])


def test_threads_share_it_and_the_callers_random_numbers_stay(run):
    state = torch.random.get_rng_state()
    scorer = raygnn.Scorer(run)
    with ThreadPoolExecutor(4) as pool:
        rows = [row for found in pool.map(lambda at: scorer.score([at]), range(KNOWN)) for row in found]
    assert_same(rows, run.predictions)
    assert torch.equal(state, torch.random.get_rng_state())


@pytest.mark.slow
def test_it_does_not_import_ray(tmp_path):
    run = train_people(tmp_path)
    spec = run.path / "spec.yaml"
    spec.write_text(spec.read_text().replace(f"executor: {LOCAL['executor']}", "executor: ray"))
    code = "import raygnn, sys; raygnn.Scorer(sys.argv[1]).score([1]); sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, run.path]).returncode == 0
