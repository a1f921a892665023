"""What `raygnn plan` predicts of a build, against real builds."""

import shutil
from types import SimpleNamespace

import pytest

import raygnn
from raygnn import InputError
from raygnn.graph.build.estimate import BuildEstimate
from raygnn.graph.dataflow import steps
from raygnn.graph.format.manifest_file import read_manifest
from raygnn.spec.units import GB, MB
from raygnn.storage.folders import LocalFolder

PAPERS = {"nodes": "111M", "edges": "1.6B", "features": 128, "classes": 172}
SMALL_MODEL = {"model": {"hidden": 8}, "training": {"batch_size": 8}}


def with_free_disk(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free, total=free))


@pytest.mark.parametrize("task", ["node_classification", "link_prediction"])
def test_the_predicted_disk_is_what_a_build_takes(tmp_path, monkeypatch, task):
    sizes, run = [], steps.Steps.run

    def measured(*arguments):
        pieces = run(*arguments)
        sizes.append(sum(LocalFolder(tmp_path).sizes().values()))
        return pieces

    monkeypatch.setattr(steps.Steps, "run", measured)
    graph = {"synthetic": {"nodes": 20_000, "degree": 20, "features": 40}, "partitioner": "hash"}
    manifest = read_manifest(raygnn.partition(graph=graph, task=task, output=tmp_path / "store").path)
    estimate = BuildEstimate.of(manifest.dimensions, mincut=False, links=task == "link_prediction")
    assert estimate.store == pytest.approx(sum(manifest.files.values()), rel=0.1)
    assert estimate.disk == pytest.approx(max(sizes), rel=0.2)


def test_a_build_that_would_fill_the_disk_is_refused_and_leaves_nothing(tmp_path, monkeypatch):
    with_free_disk(monkeypatch, 5 * MB)
    graph = {
        "synthetic": {"nodes": 10_000, "degree": 2},
        "cache_dir": tmp_path / "cache",
    }  # Its features are too large.
    with pytest.raises(InputError, match=r"of disk in .*cache.* 5\.0MB are free.*graph\.cache_dir"):
        raygnn.plan(graph=graph, resources={"executor": "local"})
    assert not list(tmp_path.iterdir())


def test_a_plan_for_a_larger_cluster_predicts_a_shorter_build():
    def build(count, **resources):
        cluster = [{"count": count, "memory": "256GB", "cpus": 16}]
        graph = {"synthetic": {}, "cache_dir": "s3://bucket/stores"}
        return raygnn.plan(dimensions=PAPERS, cluster=cluster, graph=graph, resources=resources, **SMALL_MODEL).build

    one, four, tight = build(1), build(4), build(4, memory_per_node="8GB")
    assert (one["tasks"], four["tasks"]) == (16, 64) and four["seconds"] < one["seconds"]
    assert 4 <= tight["tasks"] <= 4 * 8 * GB // tight["memory"] < 64
    assert one["disk"] > one["store"] > 111e6 * 128 * 4


def test_a_plan_for_this_machine_refuses_dimensions_that_would_fill_its_disk(monkeypatch):
    with_free_disk(monkeypatch, 20 * MB)
    plan = raygnn.plan(dimensions="nodes=100k,edges=1M,features=8", resources={"executor": "local"}, **SMALL_MODEL)
    assert "20.0MB are free" in plan.problem and "A build of the store takes about" in str(plan)
