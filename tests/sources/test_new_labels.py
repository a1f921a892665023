"""`graph.store` with `task.labels` or `graph.split`: the targets of a build from the input, on the same partitions."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import raygnn
from raygnn import InputError, RunError
from raygnn.graph.format import chunks
from raygnn.graph.format.manifest import SPLITS
from raygnn.sources.stores import pipelines
from raygnn.storage.locations import open_folder
from tests.support.graphs import StoreContents, make_store, untidy_graph
from tests.support.places import contents

FRACTIONS = {"train": 0.5, "val": 0.2, "test": 0.2, "seed": 3}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_EDGES", 20)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 400)


@pytest.fixture
def tables():
    graph, random = untidy_graph(), np.random.default_rng(1)
    ids = np.array([f"n{node}" for node in random.permutation(90)])
    nodes = pd.DataFrame({"id": ids, "label": graph["y"] % 3, "a": graph["x"][:, 0], "b": random.integers(2, size=90)})
    edges = pd.DataFrame({"source": ids[graph["edge_index"][0]], "target": ids[graph["edge_index"][1]]})
    return {"nodes": {"path": nodes, "features": ["a", "b"]}, "edges": {"path": edges}}


def targets(store):
    described = store.manifest.targets
    return (
        described.classes,
        described.mean,
        [(store.seeds(s, "node").tolist(), store.seeds(s, "y").tobytes()) for s in SPLITS],
    )


def relabelled(store, output, task=None, **graph):
    return StoreContents(raygnn.partition(graph={"store": store.path, **graph}, task=task or {}, output=output).path)


def test_a_new_split_links_the_partitions_and_leaves_the_store_as_it_was(tmp_path):
    store = make_store(tmp_path, untidy_graph(), 3)
    before, new = contents(open_folder(store.path)), relabelled(store, tmp_path / "new", split=FRACTIONS)
    assert targets(new) == targets(make_store(tmp_path, untidy_graph(), 3, split=FRACTIONS)) != targets(store)
    assert all((new.path / name).samefile(store.path / name) for name in store.manifest.files_in("parts"))
    assert contents(open_folder(store.path)) == before
    shutil.rmtree(store.path)
    assert (new.x() == untidy_graph()["x"]).all()


def test_a_store_on_another_disk_is_not_copied_to_one_that_it_would_fill(tmp_path, monkeypatch):
    store = make_store(tmp_path, untidy_graph())
    monkeypatch.setattr(pipelines, "_is_on_one_disk", lambda *_: False)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match=r"1000B are free.*--output"):
        relabelled(store, tmp_path / "new", split=FRACTIONS)


def test_transformed_labels_are_not_transformed_again(tmp_path):
    graph, task = untidy_graph(), {"name": "node_regression", "transform": "log"}
    graph["y"] = np.random.default_rng(0).random(90) + 1
    new = relabelled(make_store(tmp_path, graph, 2, task=task), tmp_path / "new", task, split=FRACTIONS)
    assert targets(new) == targets(make_store(tmp_path, graph, task=task, split=FRACTIONS))
    assert new.manifest.targets.transform == "log"


def test_new_labels_are_matched_to_the_stores_ids(tmp_path, tables):
    ids, store = tables["nodes"]["path"]["id"], make_store(tmp_path, partitions=3, **tables)
    task = {"name": "node_regression", "labels": {"path": pd.DataFrame({"id": ids[::-2], "label": np.sin(range(45))})}}
    assert targets(relabelled(store, tmp_path / "new", task)) == targets(make_store(tmp_path, task=task, **tables))
    split = {"column": "fold", "table": {"path": pd.DataFrame({"id": ids[::-1], "fold": ["train", "test"] * 45})}}
    assert targets(relabelled(store, tmp_path / "split", split=split)) == targets(
        make_store(tmp_path, split=split, **tables)
    )


@pytest.mark.parametrize(("sparse", "dtype"), [(False, "bf16"), (True, "fp32")])
def test_a_new_label_that_is_among_the_stored_features_is_refused(tmp_path, sparse, dtype):
    graph, label = untidy_graph(sparse=sparse), np.random.default_rng(1).integers(2, size=90)
    graph["x"][:, 5] = label
    store = make_store(tmp_path, graph, 3, feature_dtype=dtype)
    task = {"labels": {"path": pd.DataFrame({"id": range(90), "label": label})}}
    with pytest.raises(InputError, match="the label is also among the features, as column 5"):
        relabelled(store, tmp_path / "new", task)
    assert relabelled(store, tmp_path / "new", task, withhold=False).manifest.targets.classes == [0, 1]


def test_a_new_label_that_is_a_column_of_the_stored_edges_is_refused(tmp_path, tables):
    ids, edges = tables["nodes"]["path"]["id"], tables["edges"]["path"]
    churn = dict(zip(ids, np.random.default_rng(2).integers(2, size=90), strict=True))
    tables["edges"] = {"path": edges.assign(churn=edges["target"].map(churn)), "features": ["churn"]}
    task = {"labels": {"path": pd.DataFrame({"id": ids, "churn": ids.map(churn)}), "label": "churn"}}
    with pytest.raises(InputError, match=r"'churn' of the edges .* gives the label away"):
        relabelled(make_store(tmp_path, partitions=3, **tables), tmp_path / "new", task)


def test_what_needs_other_edges_or_a_column_is_refused(tmp_path):
    links = make_store(tmp_path, {"edge_index": untidy_graph()["edge_index"]}, task="link_prediction")
    with pytest.raises(InputError, match=r"graph\.split: .* holds only the edges of its training split"):
        relabelled(links, tmp_path / "new", "link_prediction", split=FRACTIONS)
    with pytest.raises(InputError, match=r"has no column 'fold'.*graph\.split\.table"):
        relabelled(make_store(tmp_path, untidy_graph()), tmp_path / "new", split="fold")


def test_the_pieces_for_a_store_with_other_partitions_are_not_used(tmp_path, monkeypatch):
    first, second = (make_store(tmp_path, untidy_graph(), partitions) for partitions in (2, 3))
    with monkeypatch.context() as patch, pytest.raises(RunError, match="resumes"):
        patch.setattr("raygnn.graph.build.relabelling.write_files", lambda *_: (tmp_path / "none").read_bytes())
        relabelled(first, tmp_path / "new", split=FRACTIONS)
    resumed, plain = (relabelled(second, tmp_path / name, split=FRACTIONS) for name in ("new", "plain"))
    assert contents(open_folder(resumed.path)) == contents(open_folder(plain.path))


def test_a_released_store_takes_a_new_split(tmp_path):
    released = Path(__file__).parents[1] / "compatibility/releases/42836a8/stored/pages/store"
    store = StoreContents(shutil.copytree(released, tmp_path / "old"))
    new = relabelled(store, tmp_path / "new", store.manifest.targets.task, split=FRACTIONS)

    def rows(each):
        names = "row", "node", "y"
        return sorted(row for s in SPLITS for row in zip(*(each.seeds(s, n).tolist() for n in names), strict=True))

    assert rows(new) == rows(store) and targets(new) != targets(store)


@pytest.mark.slow
def test_a_warm_start_scales_new_labels_as_its_model_does(job, tmp_path):
    store = raygnn.partition(job, output=tmp_path / "store").path
    job |= {"graph": {"store": store, "cache_dir": tmp_path / "cache"}}

    def train(name, factor, **training):
        pd.DataFrame({"id": range(60), "label": factor * np.sin(range(60))}).to_csv(tmp_path / f"{name}.csv")
        task = {"name": "node_regression", "labels": {"path": tmp_path / f"{name}.csv"}}
        return raygnn.train(job, task=task, training={"epochs": 1, **training}, output=tmp_path / name)

    first = train("first", 1)
    second = train("second", 2, init_from=first.path)
    scales = [StoreContents(Path(run.result["graph"]["store"])).manifest.targets.scale for run in (first, second)]
    assert scales[0] == scales[1]
    shutil.rmtree(tmp_path / "cache")
    raygnn.predict(second.path, output=tmp_path / "again")
    assert pd.read_parquet(tmp_path / "again").equals(pd.read_parquet(second.path / "predictions"))


@pytest.mark.slow
def test_a_store_in_a_bucket_is_copied(bucket, tmp_path, tables):
    store = make_store(tmp_path, partitions=2, **tables)
    raygnn.partition(graph=tables, output=f"{bucket}/old")
    raygnn.partition(graph={"store": f"{bucket}/old", "split": FRACTIONS}, output=f"{bucket}/new")
    found, expected = (
        contents(bucket / "new"),
        contents(open_folder(relabelled(store, tmp_path / "new", split=FRACTIONS).path)),
    )
    assert found | {"manifest.json": b""} == expected | {"manifest.json": b""}


def test_a_run_on_a_new_split_predicts_after_its_store_is_pruned(job, tmp_path):
    store = raygnn.partition(job, output=tmp_path / "store").path
    job |= {"graph": {"store": store, "split": FRACTIONS, "cache_dir": tmp_path / "cache"}}
    run = raygnn.train(job, overrides={"training.epochs": 1})
    assert run.result["split_sizes"]["train"] == 42
    shutil.rmtree(tmp_path / "cache")
    raygnn.predict(run.path, output=tmp_path / "again")
    assert pd.read_parquet(tmp_path / "again").equals(pd.read_parquet(run.path / "predictions"))
