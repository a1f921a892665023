"""Everything here ends before Ray would be waited for."""

import subprocess
import sys
from unittest import mock

import pytest
import ray
import yaml
from typer.testing import CliRunner

from raygnn.cli import app
from raygnn.runtime.node import readings
from raygnn.runtime.ray import backend
from tests.support.clusters import free_port
from tests.support.nodes import node

NODES, EDGES = "id,x,label\na,1,p\nb,2,q\nc,3,p\n", "source,target\na,b\nb,c\n"


@pytest.fixture
def raygnn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray was joined"))
    monkeypatch.setattr(backend, "Head", mock.Mock())
    graph = {"nodes": {"path": "nodes.csv", "features": ["x"]}, "edges": "edges.csv"}
    files = {"nodes.csv": NODES, "edges.csv": EDGES, "nan.csv": NODES + "d,nan,p\n", "loose.csv": EDGES + "c,z\n"}
    for name, text in {**files, "job.yaml": yaml.safe_dump({"graph": graph, "output": "run"})}.items():
        (tmp_path / name).write_text(text)
    return lambda command: CliRunner().invoke(app, command.split(), catch_exceptions=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("jbo.yaml", "jbo.yaml: cannot read the job file"),
        ("job.yaml trainig.epochs=1", "Did you mean 'training'?"),
        ("job.yaml graph.edges=links.csv", "there is no file"),
        ("job.yaml graph.nodes.label=kind", "has no column 'kind'"),
        ("job.yaml graph.edges=loose.csv", "loose.csv, line 4: 'z' is not an id"),
        ("job.yaml graph.nodes.path=nan.csv", "nan.csv, line 5: x is missing or NaN"),
        ("job.yaml model.layers=3 training.num_neighbors=[5,5]", "the model has 3 layers"),
        ("job.yaml resources.device=cuda", "there is no GPU"),
        ("job.yaml resources.memory_per_node=300MB", "It would fit with resources.memory_per_node="),
        ("job.yaml output=edges.csv/run", "is not a folder"),
        ("job.yaml output=hdfs://host/run", "or an s3:// or gs:// URI"),
        ("job.yaml output=.", "is not a run folder"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(raygnn, tmp_path, monkeypatch, arguments, message):
    monkeypatch.setattr(readings, "this_machine", lambda *_: node("localhost", 8))
    result = raygnn(f"run {arguments}")
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("address", "message"), [("127.0.0.1:{}", "no Ray cluster answers"), ("ray://127.0.0.1:{}", "ray job submit")]
)
def test_a_cluster_that_cannot_be_joined(raygnn, monkeypatch, address, message):
    monkeypatch.setenv("RAY_ADDRESS", address.format(free_port()))
    result = raygnn("run job.yaml")
    assert result.exit_code == 2 and message in result.stderr


def test_partition_prints_the_cut_and_the_balance_of_a_store_that_jobs_can_use(raygnn, tmp_path):
    result = raygnn("partition job.yaml --output store graph.partitions=3")
    assert "cut: 100.0% of edges (2)" in result.stdout and "nodes 1.000" in result.stdout
    (tmp_path / "stored.yaml").write_text("graph: {store: store}")
    assert "3 partitions" in raygnn("plan stored.yaml").stdout
    assert "has 3 partitions" in raygnn("plan stored.yaml graph.partitions=2").stderr


def test_plan_prints_each_node_and_whether_the_job_fits(raygnn):
    fits = raygnn("plan job.yaml --cluster count=2,memory=8GB resources.memory_per_node=2GB")
    assert fits.exit_code == 0
    for text in ("Node 1: budget 2.0GB", "trainer 1", "steady", "order of starts", "The job fits."):
        assert text in fits.stdout
    short = raygnn("plan --cluster memory=8GB --dimensions nodes=1B,edges=9B,features=64 training.batch_size=8")
    assert short.exit_code == 2 and "Node 0" in short.stdout and "does not fit" in short.stderr


@pytest.mark.slow
def test_all_but_the_runtime_works_without_ray(tmp_path):
    code = (
        "import sys; sys.modules['ray'] = None; import raygnn;"
        "store = raygnn.partition(graph={'synthetic': {'nodes': 99}}, output=sys.argv[1]);"
        "print(raygnn.plan(graph={'store': store.path}, cluster=['memory=8GB']).fits, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "store"], text=True) == "True False\n"
