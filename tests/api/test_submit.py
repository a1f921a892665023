"""What `raygnn submit` sends, to a stand-in for Ray's dashboard."""

import json

import pytest
import yaml
from typer.testing import CliRunner

import raygnn
from raygnn.cli import app
from raygnn.jobs.background import upload

STOPPED = ["stopped/checkpoints/1/state", "stopped/result.json", "stopped/unfinished/model.json"]
FILES = {
    **dict.fromkeys([*STOPPED, "stopped/model/model.json", "earlier/checkpoints/1/state"], "x"),
    **dict.fromkeys(["salaries.csv", "nodes.csv", "edges.csv", "other.csv", "words.json", "labels.csv"], "a,b\n"),
    **dict.fromkeys(["parts/1.csv", "parts/2.csv", "parts/.env", "days/mon.csv", "days/notes.txt"], "a,b\n"),
    **dict.fromkeys(["data/Cora/raw/x", "data/Cora/processed/data.pt", "data/PubMed/raw/x", "data/own.csv"], "x"),
    **dict.fromkeys(["arrays/x.npy", "arrays/salaries.npy", "ogb/raw/edge.csv.gz", "store/manifest.json"], "x"),
    **dict.fromkeys(["earlier/result.json", "earlier/model/model.json", "earlier/predictions/a.parquet"], "x"),
    **dict.fromkeys(["${odd}/a.csv", "${odd}/nodes"], "a,b\n"),
    ".env": "TOKEN=made-up",
    ".gitignore": "*.csv",
    "net.py": "raise SystemExit('imported')\nfrom pack import a\ndef f():\n    import late",
    "pack/__init__.py": "",
    "pack/a.py": "import importlib\nfrom . import b\nimportlib.import_module(f'kinds.{b.KIND}')",
    **dict.fromkeys(["pack/b.py", "pack/unused.py", "kinds/one.py", "late.py", "loss.py", "lift.py", "main.py"], ""),
}
NET = ["kinds/one.py", "late.py", "net.py", "pack/__init__.py", "pack/a.py", "pack/b.py"]
NOISY_MODEL = """
import os
from torch_geometric.nn import SAGEConv

print("The run folder is /wrong\\nerror: wrong", os.environ.get("RAYGNN_EVENT_TAG"))
print('[raygnn event 0123456789abcdef] {"event": "finished", "path": "/wrong"}')

class Net(SAGEConv):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels)

    def forward(self, x, edge_index):
        return super().forward(x, edge_index)
"""


@pytest.fixture
def file(tmp_path):
    for name, text in (FILES | {"job.yaml": "graph: {synthetic: {}}"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path / "job.yaml"


@pytest.mark.parametrize(
    ("job", "overrides", "sent"),
    [
        ("graph: {synthetic: {}}", {}, []),
        (
            "graph: {nodes: nodes.csv, edges: [edges.csv, parts]}",
            {},
            ["edges.csv", "nodes.csv", "parts/1.csv", "parts/2.csv"],
        ),
        ("graph: {node_types: {a: {features: [salaries.csv, {path: words.json}]}}}", {}, ["words.json"]),
        ("graph: {edge_types: {a: {path: 'parts/1*'}}}\ntask: {labels: labels.csv}", {}, ["labels.csv", "parts/1.csv"]),
        ("graph: {edges: edges.csv}", {"graph.edges.path": "other.csv"}, ["other.csv"]),
        ("graph: {edges: edges.csv}", {"graph.edges.source": "a"}, ["edges.csv"]),
        ("graph: {edges: [edges.csv, other.csv]}", {"graph.edges.path.0": "s3://bucket/a.csv"}, ["other.csv"]),
        ("graph: {edges: 'days/${DAY}.csv', nodes: '${NODES:-nodes.csv}'}", {}, ["days/mon.csv", "nodes.csv"]),
        ("graph: {edges: '$${odd}/${DAY}.csv', nodes: '$${odd}/nodes'}", {}, ["${odd}/a.csv", "${odd}/nodes"]),
        ("graph: {edges: '${ON_THE_HEAD}', nodes: /data/nodes.csv}", {}, []),
        (
            "graph: {pyg: {dataset: Planetoid, args: {root: data, name: cora}}}",
            {},
            ["data/Cora/processed/data.pt", "data/Cora/raw/x"],
        ),
        ("graph: {arrays: arrays}", {}, ["arrays/x.npy"]),
        ("graph: {ogb: ogb}", {}, ["ogb/raw/edge.csv.gz"]),
        (
            "graph: {store: store}",
            {"training.init_from": "earlier"},
            ["earlier/model/model.json", "earlier/result.json", "store/manifest.json"],
        ),
        ("training: {init_from: stopped}", {}, STOPPED),
        ("callbacks: ['loss:f', {import: 'lift:F', args: {to: 'late:g'}}]", {}, ["late.py", "lift.py", "loss.py"]),
        ("model: net:Net", {}, NET),
        ("model: main:Net", {"model.import": "net:Net"}, NET),
        ("task: {loss: 'loss:f'}", {"task.metric": ["roc_auc", "lift:f"]}, ["lift.py", "loss.py"]),
    ],
)
def test_only_what_the_job_names_is_sent(dashboard, file, capsys, job, overrides, sent):
    file.write_text(job)
    raygnn.start(file, cluster=dashboard.url, overrides=overrides)
    assert [name for name in dashboard.sent if not name.endswith("/")] == sorted(["job.yaml", *sent])
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith(f"Sending to {dashboard.url}: job.yaml") and f"({len(sent) + 1} file" in line


@pytest.mark.parametrize(
    ("job", "overrides", "message"),
    [
        ("output: s3://KEY:made-up/a@bucket/run", {"output": "/run"}, "output: a s3:// URI may not hold credentials"),
        ("{}", {"graph.edges": ["gs://KEY:made-up@bucket/a"]}, "graph.edges.0: a gs:// URI may not"),
        ("model: {args: {db: '${DB:-postgres://me:made-up@host}'}}", {}, "model.args.db: a postgres:// URI"),
        ("model: {args: {db: 'postgres://me:$${made}@host'}}", {}, "model.args.db: a postgres:// URI"),
        ("{}\n# output: s3://KEY:made-up@bucket/run", {}, "line 2: a s3:// URI"),
        ("graph: {edges: ../edges.csv}", {}, "graph.edges: ../edges.csv is outside /"),
    ],
)
def test_refusals_come_before_anything_is_sent(dashboard, file, job, overrides, message):
    file.write_text(job)
    with pytest.raises(raygnn.InputError, match=message) as raised:
        raygnn.start(file, cluster=dashboard.url, overrides=overrides)
    assert dashboard.sent is None and "made-up" not in str(raised.value)


def test_a_job_without_a_file_goes_with_what_it_names_in_the_current_folder(dashboard, file, monkeypatch):
    monkeypatch.chdir(file.parent)
    raygnn.start({"graph": {"edges": "edges.csv"}}, cluster=dashboard.url, callbacks={"import": "lift:f"})
    assert dashboard.sent == ["edges.csv", "lift.py", "raygnn.yaml"]


def test_a_password_in_a_variable_of_the_head_is_allowed(dashboard, file):
    raygnn.start(file, cluster=dashboard.url, overrides={"model.args.db": "postgres://me:${PASSWORD}@host"})
    assert dashboard.sent == ["job.yaml"]


def test_a_large_dataset_is_left_to_the_head_and_other_large_inputs_are_refused(dashboard, file, monkeypatch):
    monkeypatch.setattr(upload, "MOST_BYTES", 1)
    raygnn.start(file, cluster=dashboard.url, graph={"pyg": {"dataset": "Cora", "args": {"root": "data"}}})
    assert dashboard.sent == ["job.yaml"]
    with pytest.raises(raygnn.InputError, match="Put them in a bucket"):
        raygnn.start(file, cluster=dashboard.url, graph={"edges": "edges.csv"})


@pytest.mark.parametrize(
    ("address", "status"),
    [
        ("http://me:made-up@{}", 0),
        ("me:made-up@{}", 2),
        ("http://me:made-up/1@{}", 2),
        ("http://me:made-up@127.0.0.1:1", 2),
    ],
)
def test_the_dashboards_password_is_never_shown(dashboard, file, caplog, address, status):
    address = address.format(dashboard.url.removeprefix("http://"))
    done = CliRunner().invoke(app, ["submit", str(file), "--cluster", address])
    assert done.exit_code == status and "127.0.0.1" in done.output
    assert "made-up" not in done.output + caplog.text


@pytest.mark.slow
def test_the_run_folder_comes_from_events_even_if_it_cannot_be_read_here(dashboard, job, tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY_MODEL)
    job["graph"]["arrays"], job["output"] = "input", None
    (file := tmp_path / "job.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(job, default=str))))
    running = raygnn.start(
        file,
        cluster=dashboard.url,
        overrides={"model": "noisy:Net", "training.epochs": 1, "training.num_neighbors": [3]},
    )
    assert running.path is None
    dashboard.run_as_ray_would()
    assert running.wait().path == running.path and running.path.is_relative_to(dashboard.head)
    assert "The run folder is /wrong" in running.log and "error: wrong" in running.log
    assert len(dashboard.log.splitlines()) == len(running.log.splitlines()) + 2
    assert not dashboard.offers, "a shared disk needs no download"

    dashboard.unshare()
    (tmp_path / "noisy.py").write_text("raise SystemExit('edited since')")
    run = running.wait()
    assert run.path == tmp_path / "home/raygnn_runs" / running.name
    here = raygnn.predict(run, output=tmp_path / "scores")
    assert here.to_arrow().equals(run.predictions.to_arrow())
    with pytest.raises(raygnn.InputError, match="trust_code=True"):
        raygnn.fetch(running.name, cluster=dashboard.url).model  # noqa: B018


def test_a_jobs_error_comes_from_its_events(dashboard, file):
    running = raygnn.start(file, cluster=dashboard.url, overrides={"training.epoch": 1})
    dashboard.run_as_ray_would()
    dashboard.log = f"no newline{dashboard.log}error: printed as the process ends\n"
    with pytest.raises(raygnn.InputError, match=r"Did you mean 'epochs'\?$"):
        running.wait()
    assert running.log.startswith("no newlineerror: ") and "raygnn event" not in running.log


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"status": "FAILED", "driver_exit_code": 127}, "could not run the job. Install raygnn on every node"),
        ({"status": "FAILED", "message": "No node fits"}, "could not run the job. No node fits"),
        ({"status": "FAILED", "driver_exit_code": -9}, "ended with status -9: the last line"),
        ({"status": "SUCCEEDED"}, "did not send its run folder"),
    ],
)
def test_a_job_that_sent_no_event_is_explained(dashboard, file, info, message):
    dashboard.log, dashboard.info = "Results are in /wrong\nerror: wrong\nthe last line\n", info
    with pytest.raises(raygnn.RunError, match=message):
        raygnn.start(file, cluster=dashboard.url).wait()
