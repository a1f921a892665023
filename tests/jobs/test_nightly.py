"""Two nights of the job in docs/guides/nightly.md, with everything in S3."""

import json

import numpy as np
import pandas as pd
import pytest

import raygnn
from raygnn.graph.format.manifest_file import read_manifest
from raygnn.storage.locations import open_folder
from tests.support.bucket_servers import serving_s3
from tests.support.graphs import StoreContents

pytestmark = pytest.mark.slow
MONDAY, TUESDAY = 3000, 3300


def export(bucket, day, count):
    """Accounts buy mostly from shops of their own kind, and shops are known only by their ids."""
    random = np.random.default_rng(0)
    kind, buyer = random.integers(6, size=TUESDAY), np.arange(TUESDAY).repeat(4)
    shop = 6 * random.integers(20 + buyer // MONDAY) + np.where(random.random(len(buyer)) < 0.7, kind[buyer], buyer % 6)
    accounts = pd.DataFrame({"id": [f"{at:05}" for at in range(TUESDAY)], "kind": np.array(list("abcdef"))[kind]})
    accounts["age"] = np.where(random.random(TUESDAY) < 0.1, np.nan, random.normal(4000, 1000, TUESDAY))
    accounts["land"] = np.where(np.arange(TUESDAY) < MONDAY, random.choice(["se", "fi"], TUESDAY), "dk")
    orders = pd.DataFrame({"source": accounts["id"].to_numpy()[buyer], "target": shop})
    for name, rows in {"accounts": accounts[:count], "orders": orders[buyer < count]}.items():
        rows = rows.sample(frac=1, random_state=count)
        for part in range(3):
            bucket.write(f"exports/{day}/{name}/part-{part}.csv", rows[part::3].to_csv(index=False).encode())
    table = {"label": "kind", "features": ["age", "land"], "scale": "standard", "missing": "mean"}
    ends = {"source_type": "account", "target_type": "shop", "reverse": True}
    return {
        "graph": {
            "node_types": {"account": {"path": f"{bucket}/exports/{day}/accounts", **table}, "shop": {}},
            "edge_types": {"buys": {"path": f"{bucket}/exports/{day}/orders/*.csv", **ends}},
            "partitions": 2,
            "cache_dir": f"{bucket}/stores",
        },
        "model": {"hidden": 32, "layers": 1, "embeddings": 8},
        "training": {"epochs": 12, "batch_size": 512, "lr": 0.01},
        "resources": {"executor": "local", "trainers": 2, "device": "cpu"},
        "output": f"{bucket}/runs/{day}",
    }, accounts


def partitions(run):
    store = run.result["graph"]["store"]
    with open_folder(store).fetched([*read_manifest(store).files, "manifest.json"]) as folder:
        contents = StoreContents(folder)
        return dict(zip(contents.user_ids(), contents.part(), strict=True))


def steps_to(run, accuracy):
    lines = open_folder(run.path).read("events.jsonl").splitlines()
    epochs, steps = run.result["epochs"], sum(json.loads(line)["event"] == "step" for line in lines)
    return next(at for at, each in enumerate(epochs, 1) if each["val"]["accuracy"] >= accuracy) * steps // len(epochs)


def test_two_nights(monkeypatch, capsys):
    with serving_s3() as server:
        for name, value in server.settings.items():
            monkeypatch.setenv(name, value)
        bucket = open_folder(server.uri)
        monday = raygnn.train(export(bucket, "monday", MONDAY)[0])
        job, accounts = export(bucket, "tuesday", TUESDAY)
        from_monday = {"training.init_from": monday.path, "graph.keep_partitions": True}
        with pytest.raises(raygnn.InputError, match="hidden_channels was 32 in that run, and is 16 here"):
            raygnn.train(job, overrides=from_monday | {"model.hidden": 16})
        warm = raygnn.train(job, overrides=from_monday)
        cold = raygnn.train(job, output=f"{bucket}/runs/cold")
        bucket.write("wanted.txt", b"03299\n00007\n")
        scores = raygnn.predict(warm.path, seeds=f"{bucket}/wanted.txt", output=f"{bucket}/scores").to_pandas()

        assert "has not seen land be 'dk'" in "".join(capsys.readouterr())
        assert partitions(monday).items() < partitions(warm).items()
        assert warm.result["graph"]["store"].startswith(f"{bucket}/stores/")
        everyone = warm.predictions.to_pandas().set_index("id")["prediction"]
        assert sorted(everyone.index) == accounts["id"].tolist()
        assert scores.set_index("id")["prediction"].to_dict() == everyone[["03299", "00007"]].to_dict()
        goal = cold.metrics["val"]["accuracy"]
        print([[round(each["val"]["accuracy"], 3) for each in run.result["epochs"]] for run in (cold, warm)])
        print(f"{goal:.3f} after {steps_to(warm, goal)} steps warm, and {steps_to(cold, goal)} cold")
        assert goal > 0.7 and steps_to(warm, goal) < steps_to(cold, goal)
