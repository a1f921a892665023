"""A small graph of people as tables, whose last rows are new to the models that train on it."""

import numpy as np
import pandas as pd

import raygnn
from tests.support.databases import LOCAL

KNOWN = 60


def people():
    """The edges of the new nodes come last. They include a repeated edge and a self loop."""
    random, count = np.random.default_rng(0), KNOWN + 5
    days = pd.Timestamp("2023-01-01") + pd.to_timedelta(np.sort(random.integers(300, size=count)), "D")
    nodes = pd.DataFrame(
        {
            "id": range(count),
            "age": np.where(random.random(count) < 0.1, np.nan, random.integers(18, 80, count)),
            "city": random.choice(["Oslo", "Lima", "Pune"], count),
            "joined": random.permutation(days.strftime("%Y-%m-%d")),
            "tags": random.choice(["a", "a|b", "b|c"], count),
            "bio": [" ".join(random.choice(list("qwertyuiop"), 3)) for _ in range(count)],
            "since": days.strftime("%Y-%m-%d"),
            "wealth": random.lognormal(size=count),
            "label": random.choice(["x", "y", "z"], count),
        }
    )
    new = np.column_stack([random.integers(KNOWN, count, size=30), random.integers(count, size=30)])
    ends = np.vstack([random.integers(KNOWN, size=(150, 2)), new[:15], new[15:, ::-1], new[:2], [[KNOWN, KNOWN]]])
    edges = pd.DataFrame(ends, columns=["source", "target"]).assign(
        strength=random.integers(1, 9, len(ends)),
        channel=random.choice(["call", "mail"], len(ends)),
        at=(pd.Timestamp("2023-01-01") + pd.to_timedelta(random.integers(400, size=len(ends)), "D")).strftime("%F"),
    )
    return nodes, edges


def people_graph(folder, count, nodes=None, edges=None, graph=None, **others):
    """Save the first `count` people, and return the `graph` section with some keys changed."""
    folder.mkdir(parents=True, exist_ok=True)
    node_rows, edge_rows = people()
    node_rows[:count].to_csv(folder / "nodes.csv", index=False)
    edge_rows[edge_rows[["source", "target"]].max(axis=1) < (count or np.inf)].to_csv(folder / "edges.csv", index=False)
    features = ["age", "city", "joined", {"column": "tags", "separator": "|"}]
    return {
        "nodes": {"path": str(folder / "nodes.csv"), "features": features, "missing": "mean", **(nodes or {})},
        "edges": {"path": str(folder / "edges.csv"), **(edges or {})},
        "undirected": True,
        "ignore": ["at"],
        "partitions": 2,
        **(graph or {}),
    }


def train_people(folder, task=None, model=None, training=None, module=None, **keys):
    job = {
        "graph": people_graph(folder / "input", KNOWN, **keys),
        "task": task or {},
        "training": {"epochs": 2, "batch_size": 64, "num_neighbors": [3, 2], "lr": 0.02, **(training or {})},
        "resources": LOCAL,
    }
    return raygnn.train(job, model=module() if module else {"hidden": 8, **(model or {})}, output=folder / "run")


def assert_same(rows, expected, without=()):
    """Compare a scorer's rows with predictions: their columns, and their values to float32's precision."""
    found, expected = pd.DataFrame(rows), expected if isinstance(expected, pd.DataFrame) else expected.to_pandas()
    assert list(found.columns) == list(expected.columns)
    keys = [name for name in ("id", "source", "relation", "rank", "target", "time", "score") if name in found]
    found, expected = (each.sort_values(keys).drop(columns=list(without)) for each in (found, expected))
    for name in found:
        ours, theirs = (each[name].tolist() for each in (found, expected))
        if isinstance(theirs[0], float | np.ndarray) and name != "split":
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, err_msg=name)
        else:
            assert [None if pd.isna(x) else x for x in ours] == [None if pd.isna(x) else x for x in theirs], name
