"""What release 42836a8 stored still opens, trains and predicts, and a run still writes what that release documented.

`write_fixtures.py` describes the folders. A failure here means that users would lose work: mend the code, and never
the fixtures.
"""

import hashlib
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import raygnn
from tests.compatibility.release import DOCUMENTED, STORED, look_up, missing_keys, missing_members

RESOURCES = {"executor": "local", "device": "cpu"}  # of every job that these tests run
TOLERANCE = 1e-4  # CPUs differ in the order of their sums.
WRITTEN_IN = "/srv/raygnn-example/stored"


def checksums(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def read_json(file):
    return json.loads(file.read_text())


def events(run):
    return [json.loads(line) for line in (run / "events.jsonl").read_text().splitlines()]


@pytest.fixture(params=["pages", "shop"])
def example(request, tmp_path, monkeypatch):
    """A user's copy, in another place than where it was written, on a machine with no cached store."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shutil.copytree(STORED / request.param, tmp_path / "copy" / request.param)


@pytest.fixture
def read_only(example):
    """The copy, for a test that must leave it as it is."""
    before = checksums(example)
    yield example
    assert checksums(example) == before


@pytest.fixture
def unmoved(example):
    """The copy, as if the release had written it there."""
    for name in ("spec.yaml", "result.json"):
        file = example / "finished" / name
        file.write_text(file.read_text().replace(WRITTEN_IN, str(example.parent)))
    return example


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE)


def assert_same_table(actual, expected):
    """Later releases may add columns."""
    assert len(actual) == len(expected) > 0
    for name, column in expected.items():
        assert actual[name].dtype == column.dtype, name
        if name in ("score", "scores", "embedding"):
            assert_close(np.stack(actual[name]), np.stack(column))
        else:
            pd.testing.assert_series_equal(actual[name], column)


def assert_same_predictions(predictions, folder):
    """Compare with files that the release wrote, read without raygnn."""
    assert_same_table(predictions.to_pandas(), pd.read_parquet(folder))
    for embeddings in folder.glob("_embeddings/*"):
        assert_same_table(predictions.embeddings[embeddings.name].to_pandas(), pd.read_parquet(embeddings))


def assert_as_the_release(run, example, name, earlier_events=()):
    """The run did the same steps, and no others, with the same losses. Its earlier events are still there."""
    expected, logged = read_json(example / "expected.json")[name], events(run.path)
    assert logged[: len(earlier_events)] == list(earlier_events)
    steps = [event for event in logged[len(earlier_events) :] if event["event"] == "step"]
    assert [str(step["step"]) for step in steps] == list(expected["step_losses"])
    assert_close([step["loss"] for step in steps], list(expected["step_losses"].values()))
    assert_close([epoch["loss"] for epoch in run.result["epochs"]], expected["epoch_losses"])
    assert run.result["best_epoch"] == expected["best_epoch"]
    for split, metrics in expected["metrics"].items():
        assert_close([run.metrics[split][metric] for metric in metrics], list(metrics.values()))


def test_the_fixtures_are_as_the_release_wrote_them():
    found = checksums(STORED)
    del found["SHA256SUMS"]
    assert found == dict(line.split()[::-1] for line in (STORED / "SHA256SUMS").read_text().splitlines())


@pytest.mark.parametrize("keys", [{}, {"training.sampling": "labor"}], ids=["as written", "labor"])
def test_a_store_trains(read_only, tmp_path, keys):
    run = raygnn.train(read_only / "store.yaml", output=tmp_path / "run", overrides=keys, resources=RESOURCES)
    graph = read_json(read_only / "finished/result.json")["graph"]
    assert all(run.result["graph"][key] == graph[key] for key in ("nodes", "edges", "partitions"))
    assert run.result["epochs"][-1]["loss"] < run.result["epochs"][0]["loss"]
    seeds = pd.read_parquet(read_only / "finished/predictions").filter(["id", "source", "target", "split"])
    assert_same_table(run.predictions.to_pandas(), seeds)


def test_a_store_is_kept_for_the_same_input(read_only):
    assert 0 < raygnn.partition(read_only / "tables.yaml", output=read_only / "store").cut < 1


def test_a_finished_run_opens(read_only):
    run, result = raygnn.load_run(read_only / "finished"), read_json(read_only / "finished/result.json")
    assert {key: run.result[key] for key in result} == result and run.metrics == result["metrics"]
    assert_same_predictions(run.predictions, read_only / "finished/predictions")


@pytest.mark.parametrize("name", ["finished", "interrupted"])
def test_a_run_has_a_report(read_only, name, tmp_path):
    report = raygnn.report(read_only / name, output=tmp_path / "report.html")
    assert isinstance(report, raygnn.Report) and missing_members(report, "Report") == []
    assert raygnn.load_run(read_only / name).result["status"] in str(report)
    assert report.bottleneck and "<svg" in report.path.read_text()


@pytest.mark.parametrize("example", ["pages"], indirect=True)
def test_a_model_of_one_type_gives_the_stored_predictions(read_only):
    run, stored = raygnn.load_run(read_only / "finished"), pd.read_parquet(read_only / "finished/predictions")
    graph = raygnn.sample(read_only / "store", seeds=list(stored.id), num_neighbors=[-1, -1])
    with torch.no_grad():
        scores = run.decoder(run.model(graph.x, graph.edge_index)).softmax(dim=1)
    assert_close(scores, np.stack(stored.set_index("id").scores[list(graph.node_id)]))
    assert run.predictions.classes == ["blog", "news", "shop"]


@pytest.mark.parametrize("example", ["shop"], indirect=True)
def test_a_model_with_learned_embeddings_gives_the_stored_predictions(read_only):
    run, stored = raygnn.load_run(read_only / "finished"), pd.read_parquet(read_only / "finished/predictions")
    graph = raygnn.sample(read_only / "store", seeds=list(stored.source.unique()), num_neighbors=[-1, -1])

    def rows(folder, ids):
        return torch.tensor(np.stack(pd.read_parquet(run.path / folder).set_index("id").embedding[list(ids)]))

    users, items = np.asarray(graph["user"].node_id), np.asarray(graph["item"].node_id)
    x = {
        "user": rows("model/embeddings/user", users),
        "item": torch.cat([graph["item"].x, rows("model/embeddings/item", items)], dim=1),
    }
    source = rows("predictions/_embeddings/user", stored.source)
    target = rows("predictions/_embeddings/item", stored.target)
    with torch.no_grad():
        assert_close(run.model(x, graph.edge_index_dict, {})["user"], rows("predictions/_embeddings/user", users))
        assert_close(run.decoder(source, target, torch.zeros(len(stored), dtype=torch.long)).sigmoid(), stored.score)


@pytest.mark.parametrize("job", ["tables.yaml", "store.yaml"])
def test_the_same_job_has_already_finished(read_only, job):
    run = raygnn.train(read_only / job, output=read_only / "finished", resources=RESOURCES)
    assert run.metrics == read_json(STORED / read_only.name / "finished/result.json")["metrics"]


def test_the_spec_in_a_run_folder_is_the_same_job(unmoved):
    before = events(unmoved / "finished")
    run = raygnn.train(unmoved / "finished/spec.yaml", resources=RESOURCES)
    assert run.path == unmoved / "finished" and events(run.path) == before


@pytest.mark.parametrize("name", ["finished", "interrupted"])
def test_another_job_is_refused(read_only, name):
    with pytest.raises(raygnn.InputError, match=r"training\.lr"):
        raygnn.train(read_only / "tables.yaml", training={"lr": 0.5}, output=read_only / name, resources=RESOURCES)


def test_a_finished_run_goes_on_with_more_epochs(example):
    before = events(example / "finished")
    run = raygnn.train(example / "store.yaml", training={"epochs": 5}, output=example / "finished", resources=RESOURCES)
    assert_as_the_release(run, example, "continued", before)


@pytest.mark.parametrize("job", ["tables.yaml", "store.yaml"])
def test_an_interrupted_run_resumes(example, job):
    """From the tables, the store is built again, and must be the one that the checkpoint was taken on."""
    before = events(example / "interrupted")
    run = raygnn.train(example / job, output=example / "interrupted", resources=RESOURCES)
    assert_as_the_release(run, example, "resumed", before)


def test_a_finished_run_is_a_warm_start(read_only, tmp_path):
    training = {"epochs": 1, "init_from": read_only / "finished"}
    job = read_only / {"pages": "tables.yaml", "shop": "store.yaml"}[read_only.name]
    run = raygnn.train(job, training=training, output=tmp_path / "run", resources=RESOURCES)
    assert_as_the_release(run, read_only, "warm")


def test_predicting_on_the_runs_own_graph(unmoved, tmp_path):
    """The shop's run finds its store. That of the pages was in a cache, so their tables are read again."""
    before = checksums(unmoved)
    scores = raygnn.predict(unmoved / "finished", output=tmp_path / "scores", embeddings=True, resources=RESOURCES)
    assert_same_predictions(scores, unmoved / "scores")
    assert missing_keys(read_json(tmp_path / "scores/_SUCCESS"), DOCUMENTED["_SUCCESS"]) == []
    assert checksums(unmoved) == before


def test_predicting_on_a_given_graph(read_only, tmp_path):
    wanted = {"pages": {"seeds": ["p3", "p11", "p40", "p89"]}, "shop": {"seeds": ["u0", "u7", "u29"], "top_k": 3}}
    scores = raygnn.predict(
        read_only / "finished",
        output=tmp_path / "scores",
        graph=read_only / "tables.yaml",
        resources=RESOURCES,
        **wanted[read_only.name],
    )
    assert_same_predictions(scores, read_only / "new-scores")


def test_finished_predictions_are_not_replaced_unasked(read_only):
    with pytest.raises(raygnn.InputError, match="overwrite"):
        raygnn.predict(
            read_only / "finished", output=read_only / "scores", graph=read_only / "tables.yaml", resources=RESOURCES
        )


@pytest.mark.parametrize("example", ["pages"], indirect=True)
def test_members_of_a_run_in_the_background(read_only):
    running = raygnn.start(read_only / "tables.yaml", output=read_only / "finished", resources=RESOURCES)
    assert running.wait().path == read_only / "finished" and running.status == "succeeded"
    assert isinstance(running, raygnn.Running) and missing_members(running, "Running") == []


@pytest.mark.parametrize("example", ["pages"], indirect=True)
def test_members_of_a_loader(read_only):
    with raygnn.loader(read_only / "store.yaml", resources=RESOURCES) as loader:
        assert isinstance(loader, raygnn.Loader) and missing_members(loader, "Loader") == []
        batches = list(loader.batches("train", epoch=0))
    assert set(DOCUMENTED["members"]["batch"]) <= set(batches[0].keys())
    stored = pd.read_parquet(read_only / "finished/predictions")
    assert sorted(seed for batch in batches for seed in batch.seed_id) == sorted(stored.id[stored.split == "train"])


def test_a_small_run_writes_what_was_documented(tmp_path):
    documented, job = DOCUMENTED["small run"], tmp_path / "small.yaml"
    pd.DataFrame({"id": range(100), "label": [0, 1] * 50}).to_csv(tmp_path / "nodes.csv", index=False)
    pd.DataFrame({"source": range(98), "target": range(2, 100)}).to_csv(tmp_path / "edges.csv", index=False)
    job.write_text("graph: {nodes: nodes.csv, edges: edges.csv}")
    raygnn.train(job, output=tmp_path / "run", resources=RESOURCES)
    run = raygnn.train(job, output=tmp_path / "run", overrides={"training.epochs": 11}, resources=RESOURCES)

    assert [pattern for pattern in documented["files"] if not list(run.path.glob(pattern))] == []
    records = {
        "result.json": run.path / "result.json",
        "model.json": run.path / "model/model.json",
        "checkpoint.json": max(run.path.glob("checkpoints/*/checkpoint.json")),
        "manifest.json": run.path / run.result["graph"]["store"] / "manifest.json",
    }
    for name, file in records.items():
        assert missing_keys(read_json(file), documented[name]) == [], name
    latest = {event["event"]: event for event in events(run.path)}
    for name, fields in documented["events"].items():
        assert missing_keys(latest.get(name), ["time", *fields]) == [], name

    spec, predictions = yaml.safe_load((run.path / "spec.yaml").read_text()), run.predictions.to_pandas()
    assert spec["name"] == job.stem
    assert {key: look_up(spec, key) for key in documented["defaults"]} == documented["defaults"]
    assert set(documented["columns"]) <= set(predictions.columns)
    assert predictions.split.value_counts(normalize=True).to_dict() == documented["split"]
    (learned,) = (run.path / "model/embeddings").iterdir()
    assert len(pd.read_parquet(learned).embedding[0]) == documented["embeddings"]
