"""Ray Datasets as tables, and predictions as a Dataset. The jobs train in this process, which is quicker."""

import shutil
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray
import ray.data

import raygnn
from raygnn.jobs.saved.predictions import Predictions
from raygnn.storage.cache_folder import cache_folder
from raygnn.storage.locations import open_folder
from tests.support.fake_bucket import FakeBucket

RANDOM = np.random.default_rng(0)
NODES = pd.DataFrame({"id": RANDOM.permutation(60), "label": RANDOM.choice([*"abc"], 60)})
NODES["fold"], NODES["zone"] = ["train", "val", "test"] * 20, pd.Categorical([1, 2] * 30)
X = RANDOM.normal(size=(60, 3))
EDGES = pd.DataFrame(RANDOM.integers(60, size=(300, 2)), columns=["source", "target"])
SMALL = {"model": {"hidden": 8}, "training": {"epochs": 1}, "resources": {"executor": "local", "device": "cpu"}}


def in_blocks(frame, count):
    return ray.data.from_pandas([frame.iloc[rows] for rows in np.array_split(np.arange(len(frame)), count)])


def test_datasets_train_as_dataframes_do_and_predictions_become_one(cluster, tmp_path, monkeypatch):
    log, first, x = tmp_path / "calls", NODES.id[0], X

    def add_features(batch):
        """The first block waits for the second, so the blocks finish out of order."""
        deadline = time.monotonic() + 20
        while first in batch["id"] and not log.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        with log.open("a") as file:
            print(len(batch["id"]), file=file)
        return batch | {"x": x[batch["id"]]}

    def job(nodes, edges, labels):
        split = {"table": labels, "column": "fold"}
        return {"graph": {"nodes": {"path": nodes, "features": ["x"]}, "edges": edges, "split": split}, **SMALL}

    nodes = in_blocks(NODES, 2).map_batches(add_features, batch_size=None)
    run = raygnn.train(job(nodes, in_blocks(EDGES, 3), nodes), output=tmp_path / "run")
    assert log.read_text().split() == ["30", "30"] and not nodes.context.execution_options.preserve_order
    assert not list(cache_folder().glob("drafts/*/rows.parquet"))
    plain = raygnn.train(job(NODES.assign(x=list(X[NODES.id])), EDGES, NODES), output=tmp_path / "plain")
    assert run.predictions.to_arrow().equals(expected := plain.predictions.to_arrow())

    with FakeBucket("s3") as server:
        for name, value in server.settings.items():
            monkeypatch.setenv(name, value)
        for file in run.predictions.path.iterdir():
            open_folder(server.uri).write(file.name, file.read_bytes())
        datasets = run.predictions.to_ray(), Predictions(server.uri).to_ray()
    shutil.rmtree(run.path)  # No node can reach either copy now.
    for dataset in datasets:
        elsewhere = dataset.map_batches(lambda block: block, batch_format="pyarrow", label_selector={"market": "spot"})
        assert expected.to_pylist() == [
            row for block in elsewhere.iter_batches(batch_format="pyarrow") for row in block.to_pylist()
        ]

    seeds = ray.data.from_arrow(pa.table({"page": [5, 7]}))
    assert sorted(raygnn.predict(plain, output=tmp_path / "some", seeds=seeds).to_pandas().id) == [5, 7]


def test_identity_follows_the_rows_and_not_their_arrival(cluster, tmp_path):
    def train(edges, **keys):
        nodes = {"path": in_blocks(NODES, 2), "features": ["zone"]}
        job = {"graph": {"nodes": nodes, "edges": edges}, "task": "link_prediction", **SMALL}
        return raygnn.train(job, output=tmp_path / "run", **keys)

    run = train(in_blocks(EDGES, 3).materialize())
    assert run.model.in_channels == 2  # The categories 1 and 2 are not taken for a number.
    assert train(in_blocks(EDGES[::-1], 4).randomize_block_order()).result == run.result
    with pytest.raises(raygnn.InputError, match="differs in the input graph"):
        train(in_blocks(EDGES[1:], 3).materialize())
    with pytest.raises(raygnn.InputError, match=r"graph\.nodes\.duplicates: no row is the last"):
        train(EDGES, overrides={"graph.nodes": {"path": in_blocks(NODES, 2).materialize(), "duplicates": "last"}})

    pairs = raygnn.predict(run, output=tmp_path / "pairs", pairs=in_blocks(EDGES[:9], 2)).to_pandas()
    assert pairs[["source", "target"]].equals(EDGES[:9])


def test_where_a_dataset_cannot_work(cluster, tmp_path, monkeypatch):
    def refused(edges, message, call=raygnn.train, error=raygnn.InputError, **keys):
        with pytest.raises(error, match=message):
            call({"graph": {"edges": edges}, "task": "link_prediction", **SMALL}, output=tmp_path / "run", **keys)

    edges = in_blocks(EDGES, 1)
    refused(edges, r"graph\.edges: a Ray Dataset belongs to this process", raygnn.start)
    refused(edges, "raygnn.partition", raygnn.start, cluster=cluster.dashboard_url)
    refused([edges, edges], "union")
    refused({"path": edges, "source": "from"}, "the Ray Dataset of graph.edges has no column 'from'")
    refused(edges.map_batches(lambda batch: 1 / 0), "the Ray Dataset of graph.edges failed: ZeroDivisionError")
    stuck, patience = edges.map_batches(lambda batch: time.sleep(600)), {"start_timeout_s": 0.5}
    refused(stuck, "Waited 0.5 s for a block of the Ray Dataset", error=raygnn.RunError, resources=patience)
    with monkeypatch.context() as patch:
        patch.setattr(ray, "nodes", lambda: [{"NodeID": "of another cluster"}])
        refused(edges, "no longer connected")
        patch.setattr(ray, "is_initialized", lambda: False)
        refused(edges, "no longer connected")
    assert not (tmp_path / "run").exists()
