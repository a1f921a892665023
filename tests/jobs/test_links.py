"""A link-prediction job from typed tables to what `predict` can be asked."""

import numpy as np
import pandas as pd
import pytest
import torch

import raygnn
from tests.support.clusters import events
from tests.support.shops import LINKS, shop_tables


def by_id(predictions):
    return {name: table.to_pandas().set_index("id")["embedding"] for name, table in predictions.embeddings.items()}


def test_embeddings_pairs_and_the_top_k_agree_with_the_plain_model(tmp_path):
    graph, resources = (
        shop_tables(tmp_path / "monday") | {"partitions": 2},
        {"executor": "local", "trainers": 2, "device": "cpu"},
    )
    graph["node_types"]["item"]["scale"] = "none"
    task = LINKS | {"decoder": "distmult", "metric": "mrr"}
    keys = {
        "model": {"hidden": 8, "embeddings": 4},
        "training": {"epochs": 4, "batch_size": 20},
        "resources": resources,
    }
    run = raygnn.train(graph=graph, task=task, output=tmp_path / "run", **keys)
    table, h = run.predictions.to_pandas(), by_id(run.predictions)

    def score(user, item):
        return run.decoder(torch.tensor(h["user"][user]), torch.tensor(h["item"][item])).sigmoid().item()

    given = pd.read_csv(tmp_path / "monday/buys.csv")
    assert table[["source", "target"]].values.tolist() == given.values.tolist()
    np.testing.assert_allclose(table["score"], [score(*pair) for pair in given.values], atol=1e-5)
    assert run.metrics["val"]["mrr"] > 0 and all("mrr" in epoch["val"] for epoch in run.result["epochs"])

    top = raygnn.predict(run, output=tmp_path / "top", seeds=["u3", "u1"], top_k=3, resources=resources).to_pandas()
    for user in ("u3", "u1"):
        new = set(h["item"].index) - set(table.query("source == @user")["target"])
        assert top.query("source == @user")["target"].tolist() == sorted(new, key=lambda item: -score(user, item))[:3]
    assert top["rank"].tolist() == [1, 2, 3] * 2

    # The next day has a new user, and its rows stand in another order. No link is held out any more.
    graph = shop_tables(tmp_path / "tuesday") | {"partitions": 2}
    given = pd.concat([given, pd.DataFrame({"who": ["new"], "what": ["i2"]})])[::-1]
    given.to_csv(tmp_path / "tuesday/buys.csv", index=False)
    pairs = pd.DataFrame({"who": ["new", "u1"], "what": ["i5", "i17"]})
    scored = raygnn.predict(
        run, output=tmp_path / "pairs", graph=graph, pairs=pairs, embeddings=True, resources=resources
    )
    assert any("1 new id of user" in note["text"] for note in events(scored.path, "note", "_events.jsonl"))

    h, saved = by_id(scored), pd.read_parquet(run.path / "model/embeddings/user").set_index("id")["embedding"]
    users, items = list(h["user"].index), pd.read_csv(tmp_path / "tuesday/items.csv", index_col="id")
    x = {"user": torch.tensor(np.stack([saved.get(user, np.zeros(4, np.float32)) for user in users]))}
    x["item"] = torch.tensor(items.values, dtype=torch.float32)
    edges = torch.tensor([(users.index(user), items.index.get_loc(item)) for user, item in given.values]).t()
    plain = run.model(x, {("user", "buys", "item"): edges, ("item", "rev_buys", "user"): edges.flip(0)})
    for name, rows in plain.items():
        np.testing.assert_allclose(np.stack(h[name]), rows.detach(), atol=1e-5)
    np.testing.assert_allclose(scored.to_pandas()["score"], [score(*pair) for pair in pairs.values], atol=1e-5)
    with pytest.raises(raygnn.InputError, match="pairs: the graph has no user 'new'"):
        raygnn.predict(run, output=tmp_path / "none", pairs=[("new", "i1")])


def facts():
    source, target, relation = np.random.default_rng(0).integers([[40], [40], [3]], size=(3, 300))
    return pd.DataFrame({"source": source, "target": target, "kind": [f"r{each}" for each in relation]})


def train_on(table, output, task=(), model=(), **training):
    return raygnn.train(
        graph={"edges": {"path": table, "relation": "kind"}, "undirected": False},
        task={"name": "link_prediction", **dict(task)},
        model={"layers": 0, "embeddings": 4, **dict(model)},
        training={"epochs": 1, **training},
        resources={"executor": "local", "device": "cpu"},
        output=output,
    )


def test_pairs_of_another_relation_than_the_models_are_refused(tmp_path):
    (table := facts()).to_csv(tmp_path / "facts.csv", index=False)
    run = train_on(tmp_path / "facts.csv", tmp_path / "run", {"target": "r2"})
    assert len(raygnn.predict(run, pairs=table[table.kind == "r2"][:5], output=tmp_path / "own").to_pandas()) == 5
    with pytest.raises(raygnn.InputError, match=r"pairs: the model has no relation 'r[01]'"):
        raygnn.predict(run, pairs=table, output=tmp_path / "others")


def test_a_warm_start_without_some_relation_keeps_its_metrics(tmp_path, capsys):
    first = train_on(facts(), tmp_path / "first", model={"name": "gat"}, embedding_lr=0.1)
    assert "The dot decoder gives a pair the same score in every relation" in capsys.readouterr().out
    later = train_on(facts().query("kind != 'r1'"), tmp_path / "later", init_from=first.path)
    assert "ndcg@10" in later.metrics["test"] and later.metrics["test"].keys() == first.metrics["test"].keys()
