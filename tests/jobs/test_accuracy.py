"""The example jobs on real graphs, on the local executor. `tests/cluster/test_accuracy.py` has some on Ray."""

from statistics import mean

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.nn import GCN

from tests.support.examples import JOBS, check_cora, check_facebook, check_formula1_future, example_runs, mean_of

pytestmark = pytest.mark.slow


@pytest.fixture
def runs(real_graphs, tmp_path, monkeypatch):
    return example_runs("local", real_graphs, tmp_path, monkeypatch)


def test_cora(runs):
    whole, sampled = check_cora(runs("cora-full")), check_cora(runs("cora"))
    assert sampled == pytest.approx(whole, abs=0.005), "every neighbour is the same training"


def test_formula1(runs, tmp_path):
    (run, *_) = done = runs("formula1", overrides={"graph.database.freeze": False, "training.epochs": 1})
    assert run.predictions.to_pandas()["split"].value_counts().to_dict() == {"train": 11_411, "val": 566, "test": 702}
    assert mean_of(done, "roc_auc") > 0.78
    assert check_formula1_future(run, tmp_path) > 0.1
    assert len((JOBS / "formula1.yaml").read_text().splitlines()) <= 35


def plain_gcn_accuracy(folder, seed):
    x, y, split = (
        pd.read_csv(folder / f"cora.{name}", sep=r"\s+", header=None, index_col=0).sort_index()
        for name in ("featuretable", "labeltable", "mask")
    )
    x, y = torch.tensor(x.to_numpy(), dtype=torch.float32), torch.tensor(y[1].to_numpy())
    train, val, test = (torch.tensor((split[1] == word).to_numpy()) for word in ("train", "eval", "test"))
    edge_index = torch.from_numpy(np.fromfile(folder / "cora.2708.edge", "<u4").reshape(-1, 2).T.astype(np.int64))
    torch.manual_seed(seed)
    model, scores = GCN(x.shape[1], 64, 2, 7, dropout=0.5), []
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    for _ in range(100):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model.train()(x, edge_index)[train], y[train]).backward()
        optimiser.step()
        is_right = (model.eval()(x, edge_index).argmax(1) == y).float()
        scores.append((is_right[val].mean().item(), is_right[test].mean().item()))
    return max(scores, key=lambda pair: pair[0])[1]


def test_cora_from_neutronstars_files(runs, real_graphs):
    done = runs("cora-text")
    plain = mean(plain_gcn_accuracy(real_graphs / "cora-text", seed) for seed in range(len(done)))
    print(f"plain PyG {plain:.4f}")
    assert mean_of(done, "accuracy") == pytest.approx(plain, abs=0.02)


@pytest.mark.parametrize(
    ("job", "metric", "goal"), [("imdb", "accuracy", 0.71), ("cora-links", "roc_auc", 0.88), ("chameleon", "r2", 0.6)]
)
def test_typed_graphs_links_and_numbers(runs, job, metric, goal):
    assert mean_of(runs(job), metric) >= goal


def with_ratings(run, real_graphs):
    ratings = pd.read_csv(real_graphs / "movielens/ratings.csv").set_axis(
        ["source", "target", "rating", "time"], axis=1
    )
    table = ratings.merge(run.predictions.to_pandas(), "left", on=["source", "target", "time"]).sort_values("time")
    return table, table["split"] == "test", table["time"] < table["time"].quantile(0.8)


def test_movielens_ratings_beat_each_movies_mean(runs, real_graphs):
    done = runs("movielens-ratings")
    table, is_test, is_train = with_ratings(done[0], real_graphs)
    earlier = table.groupby("target")["rating"]
    guesses = {
        "ours": table["prediction"],
        "mean in training": table["target"].map(table[is_train].groupby("target")["rating"].mean()),
        "mean so far": (earlier.cumsum() - table["rating"]) / earlier.cumcount().replace(0, np.nan),
    }
    usual = table["rating"][is_train].mean()
    errors = {
        name: ((guess.fillna(usual) - table["rating"])[is_test] ** 2).mean() ** 0.5 for name, guess in guesses.items()
    }
    print(errors)
    assert errors.pop("ours") == pytest.approx(done[0].metrics["test"]["rmse"])
    assert mean_of(done, "rmse") < min(errors.values())


def test_movielens_links_beat_popularity(runs):
    """`tests/benchmarks/temporal.py` runs this job and the next for all their epochs."""
    done = runs("movielens-links", training={"epochs": 1}, task={"metric": "loss", "predict": []})
    assert mean_of(done, "recall@100") > done[0].baselines["test"]["recall@100"]


def test_college_messages_beat_repeating_the_past(runs):
    done = runs("college-messages", training={"epochs": 1}, task={"metric": "loss", "predict": []})
    for name in ("mrr", "recall@10"):
        assert mean_of(done, name) > done[0].baselines["repeat"]["test"][name] > done[0].baselines["test"][name]


def test_facebook(runs, real_graphs):
    check_facebook(runs("facebook"), real_graphs)
