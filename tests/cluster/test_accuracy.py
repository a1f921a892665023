"""The example jobs on real graphs, with two partitions and two trainers on two Ray nodes.

RAYGNN_TEST_SEEDS sets how many seeds the figures are means of. The docs' are of 3.
"""

import os
import shutil
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.nn import GCN

import raygnn
from tests.support.clusters import events

pytestmark = pytest.mark.slow
JOBS = Path(__file__).parents[2] / "jobs"


def train(job, output, **keys):
    run = raygnn.train(JOBS / job, output=output, resources={"device": "cpu"}, **keys)
    for role in ("trainer", "partition"):
        assert len({event["node"] for event in events(run.path, "actor_ready") if event["role"] == role}) == 2
    return run


@pytest.fixture
def runs(real_graphs, cluster, tmp_path, monkeypatch):
    shutil.copytree(real_graphs / "planetoid", tmp_path / "planetoid", copy_function=shutil.copyfile)
    (tmp_path / "planetoid/Cora").chmod(0o755)
    monkeypatch.setenv("PLANETOID_ROOT", str(tmp_path / "planetoid"))
    for name in ("imdb", "chameleon", "movielens", "cora-text", "facebook"):
        monkeypatch.setenv(f"{name.upper().replace('-', '_')}_DIR", str(real_graphs / name))
    seeds = range(int(os.environ.get("RAYGNN_TEST_SEEDS", 1)))
    return lambda job: [train(f"{job}.yaml", tmp_path / f"{job}-{seed}", seed=seed) for seed in seeds]


def mean_of(runs, metric):
    values = [run.metrics["test"][metric] for run in runs]
    print(runs[0].path.name, metric, np.round(values, 4), f"{mean(values):.4f}")
    return mean(values)


@pytest.mark.timeout(1200)
def test_cora(runs, tmp_path):
    whole = runs("cora-full")
    assert mean_of(whole, "accuracy") >= 0.80
    sampled = train("cora.yaml", tmp_path / "sampled").metrics["test"]["accuracy"]
    assert sampled == pytest.approx(mean_of(whole[:1], "accuracy"), abs=0.005), "every neighbour is the same training"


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


def test_movielens_links_beside_popularity(runs, real_graphs):
    done = runs("movielens-links")
    table, is_test, is_train = with_ratings(done[0], real_graphs)
    movies = pd.read_csv(real_graphs / "movielens/movies.csv")["movieId"]
    popularity, places = table["target"][is_train].value_counts().reindex(movies, fill_value=0), []
    for user, own in table[is_test].groupby("source"):
        others = np.sort(popularity.drop(table["target"][table["source"] == user]))
        ahead = [len(others) - np.searchsorted(others, popularity[own["target"]], side) for side in ("left", "right")]
        places += list(1 + np.mean(ahead, axis=0))
    places = np.array(places)
    for name, value in {"mrr": 1 / places, "recall@10": places <= 10, "recall@100": places <= 100}.items():
        print(f"popularity {name} {value.mean():.4f}")
        ours = mean_of(done, name)
    assert ours > 5 * 100 / len(movies), "far above chance"


def test_facebook(runs, real_graphs):
    run, *_ = done = runs("facebook")
    mean_of(done, "accuracy")
    table = run.predictions.to_pandas().merge(pd.read_csv(real_graphs / "facebook/facebook_target.csv"), on="id")
    test = table[table["split"] == "test"]
    assert len(table) == 22_470
    assert (test["prediction"] == test["page_type"]).mean() == run.metrics["test"]["accuracy"] >= 0.93
