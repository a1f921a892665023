"""On random tables whose labels are noise, every job is refused or scores at chance, whatever leak is planted."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import raygnn
from raygnn import InputError
from raygnn.graph.build.targets import withholding
from raygnn.sources.tables.columns.implied import ImpliedColumns
from tests.support.noise import as_files, noise_tables, split_words

DEVIATIONS = 4.5  # Chance goes beyond this less than once in 100,000 jobs.
CHOICES = {
    "task": ["node_classification", "node_regression", "edge_classification", "edge_regression", "link_prediction"],
    "features": ["named", "range", "file"],
    "planted": ["nothing", "copy", "twin", "future"],
    "times": ["none", "named", "unnamed"],
    "split": ["default", "fractions", "column", "masks"],
}


@dataclass
class Combination:
    task: str
    features: str
    planted: str
    times: str
    split: str
    seed: int = 0

    @classmethod
    def drawn(cls, seed):
        random = np.random.default_rng(seed)
        return cls(**{key: str(random.choice(choices)) for key, choices in CHOICES.items()}, seed=seed)

    def job(self):
        """Return the job, and the table that has a row for each of its predictions."""
        random, (nodes, edges) = np.random.default_rng(self.seed), noise_tables(400, 500, self.seed)
        on_nodes, time = self.task.startswith("node"), {"time": "time"} if self.times == "named" else {}
        table = nodes if on_nodes else edges
        if self.planted in ("copy", "twin"):
            table["hint"] = table.label if self.planted == "copy" else np.where(table.label, "yes", "no")
        table = table[[*table.columns.drop("label"), "label"]]
        features = list(table.columns[2 - on_nodes : -1])
        if self.features != "named":
            features = f"{features[0]}..{features[-1]}"
        elif on_nodes:
            features = ["a", "b"]  # A node's column that the job names is used as told.
        words, graph, task = split_words(len(table), self.seed), {"undirected": True}, {"name": self.task}
        more = {"column": {"split": words}, "masks": {f"{each}_mask": words == each for each in set(words)}}
        more = more.get(self.split, {}) | ({} if self.times == "none" else {"time": random.permutation(len(table))})
        graph |= {"split": {"val": 0.1, "test": 0.4}} if self.split == "fractions" else {}
        if not on_nodes:
            table = table.assign(**more).drop(columns=["label"] if self.task == "link_prediction" else [])
            graph["edges"] = {"path": table, "features": features} | time
            return {"graph": graph | {"nodes": {"path": nodes, "features": "a..b"}}, "task": task}, table
        edges, labels = edges[["source", "target"]], table[["id", "label"]].assign(**more)
        if self.times != "none":
            edges = edges.assign(time=random.integers(len(table), size=len(edges)))
        if self.times != "none" and self.planted == "future":  # A node is flagged just after it is labelled 1.
            flagged = labels[labels.label == 1]
            edges = pd.concat([edges, pd.DataFrame({"source": 400, "target": flagged.id, "time": flagged.time + 1})])
            table = pd.concat([table, pd.DataFrame({"id": [400], "a": 30.0, "b": 0.0, "label": 0})])
        features = {"path": table} if self.features == "file" else features
        graph |= {"nodes": {"path": table, "features": features}, "edges": {"path": edges} | time}
        return {"graph": graph, "task": task | {"labels": {"path": labels} | time}}, labels

    def deviations(self, folder):
        """Train, and return how far the test split's score is above chance."""
        job, table = self.job()
        training = {"epochs": 6, "batch_size": 64, "lr": 0.03, "num_neighbors": [5]}
        job["graph"]["cache_dir"] = folder / "stores"
        job |= {"model": {"hidden": 16, "layers": 1, "dropout": 0}, "training": training}
        run = raygnn.train(as_files(folder, job), resources={"executor": "local"}, output=folder / "run")
        found = run.predictions.to_pandas()[: len(table)]
        is_test = (found.split == "test").to_numpy()
        if self.split in ("column", "masks"):
            assert is_test.tolist() == (split_words(len(table), self.seed) == "test").tolist()
        if self.task == "link_prediction":
            return (run.metrics["test"]["roc_auc"] - 0.5) * np.sqrt(6 * is_test.sum())
        score = found.prediction if self.task.endswith("regression") else found.score
        ranks = score[is_test].rank()
        return np.corrcoef(ranks, table.label[is_test])[0, 1] * np.sqrt(is_test.sum()) if ranks.std() else 0.0


def check_refused_or_at_chance(combination, folder):
    try:
        assert combination.deviations(folder) < DEVIATIONS, combination
    except InputError as error:
        assert "also among the features" in str(error) and combination.planted in ("copy", "twin"), combination


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 43))])
def test_no_combination_scores_above_chance(tmp_path, seed):
    check_refused_or_at_chance(Combination.drawn(seed), tmp_path)


@pytest.mark.parametrize(
    ("combination", "owner", "guards"),
    [
        (
            Combination("edge_classification", "range", "twin", "unnamed", "default"),
            withholding,
            {"_giving_away": lambda graph, groups, x, y: np.zeros(x.shape[1], bool)},
        ),
        pytest.param(
            Combination("node_regression", "file", "copy", "none", "masks"),
            withholding,
            {"_check_node_features": lambda *args: None},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            Combination("node_classification", "named", "future", "unnamed", "fractions"),
            ImpliedColumns,
            {"take_time": lambda *args: None, "refuse_ambiguous_times": lambda *args, **keys: None},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_leak_shows_without_its_guard(tmp_path, tmp_path_factory, monkeypatch, combination, owner, guards):
    check_refused_or_at_chance(combination, tmp_path_factory.mktemp("guarded"))
    for name, nothing in guards.items():
        monkeypatch.setattr(owner, name, nothing)
    assert combination.deviations(tmp_path) > DEVIATIONS
