"""The names, flags and keys that release 42836a8 documented still work. New ones may be added. No job is run here."""

import inspect
import json
import re
import shlex
import subprocess
import sys
from operator import attrgetter

import numpy as np
import pandas as pd
import pytest
import typer.main
from typer.testing import CliRunner

import raygnn
from raygnn.cli import app
from tests.compatibility.release import DOCUMENTED, RELEASE, STORED, look_up, missing_members

JOBS = sorted((RELEASE / "jobs").glob("*.yaml"))
NODES = pd.DataFrame({"id": range(40), "label": [0, 1] * 20, "age": range(40)})
EDGES = pd.DataFrame({"source": range(100), "target": range(1, 101)})

CHANGED_DEFAULTS = {"graph.undirected": None, "task.inference": "auto"}  # CHANGELOG.md has the upgrade steps.


def test_public_names():
    assert set(DOCUMENTED["public"]) <= set(raygnn.__all__)
    assert [name for name in DOCUMENTED["public"] if not hasattr(raygnn, name)] == []


@pytest.mark.parametrize("name", DOCUMENTED["calls"])
def test_arguments(name):
    call, signature = DOCUMENTED["calls"][name], inspect.signature(attrgetter(name)(raygnn))
    assert set(call["keywords"]) <= signature.parameters.keys()  # or else **keys would take a renamed one
    sections = ["task", "model", "training", "resources", "seed"] if call.get("sections") else []
    signature.bind(*[None] * call["positional"], **dict.fromkeys(call["keywords"] + sections))


def test_members():
    """Those of a `Running` and a `Loader` are checked where jobs run."""
    run = raygnn.load_run(STORED / "pages/finished")
    plan = raygnn.plan(cluster=[{"memory": "8GB"}], dimensions={"nodes": 1000, "edges": 9000, "features": 8})
    assert isinstance(run, raygnn.Run) and isinstance(plan, raygnn.Plan)
    objects = {"Run": run, "predictions": run.predictions, "Plan": plan}
    objects |= {"RunError": raygnn.RunError("lost"), "ActorGroup": raygnn.ActorGroup}
    assert {kind: missing_members(given, kind) for kind, given in objects.items()} == {kind: [] for kind in objects}


def test_members_of_a_store_and_its_samples(tmp_path):
    graph = {"nodes": {"path": NODES, "features": "age"}, "edges": EDGES[:39]}
    store = raygnn.partition(graph=graph, output=tmp_path / "store")
    assert missing_members(store, "store") == []
    piece = raygnn.sample(store, seeds=5, num_neighbors=[10, 5], seed=0)
    assert set(DOCUMENTED["members"]["sample of nodes"]) <= set(piece.keys())

    table = EDGES.assign(label=[0, 1] * 50, amount=range(100), day=range(100))
    edges = {"path": table, "features": "amount", "weight": "amount", "time": "day"}
    piece = raygnn.sample(graph={"edges": edges}, task="edge_classification", seeds=20)
    assert set(DOCUMENTED["members"]["sample of edges"]) <= set(piece.keys())


@pytest.mark.parametrize("line", DOCUMENTED["commands"])
def test_command_lines_parse(line):
    name, *arguments = shlex.split(line)
    context = typer.main.get_command(app).commands[name].make_context(name, list(arguments))
    parsed = json.dumps(context.params, default=str)
    assert [each for each in arguments if not each.startswith("--") and each not in parsed] == []


def test_commands_that_need_no_cluster():
    planned = CliRunner().invoke(app, shlex.split(DOCUMENTED["plan"]))
    assert planned.exit_code == 0, planned.output
    assert "graph" in json.loads(CliRunner().invoke(app, ["schema"]).stdout)["properties"]


def test_a_mistake_exits_with_2(tmp_path):
    command = [sys.executable, "-m", "raygnn", "run", STORED / "pages/tables.yaml", "training.epochs=many"]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert ended.returncode == 2 and "training.epochs" in ended.stderr


def loaded(job, changes):
    """Return the checked spec as plain values. `changes` are by dotted key."""
    job = json.loads(json.dumps({"graph": {"edges": "e.csv"}} | job))
    for dotted, value in changes.items():
        *parents, last = dotted.split(".")
        holder = job
        for key in parents:
            holder = holder[int(key)] if isinstance(holder, list) else holder.setdefault(key, {})
        holder[last] = value
    return raygnn.JobSpec.model_validate(job).model_dump(mode="json", by_alias=True)


def spec_keys():
    for group in DOCUMENTED["spec"]:
        for section in group.get("in", [""]):
            for name, entry in group["keys"].items():
                key = f"{section}.{name}".lstrip(".")
                yield pytest.param(key, entry, group.get("job", {}), group.get("with", {}).get(section, {}), id=key)


@pytest.mark.parametrize(("key", "entry", "job", "beside"), list(spec_keys()))
def test_spec_keys(key, entry, job, beside):
    if "default" in entry:
        default = CHANGED_DEFAULTS.get(key, entry["default"])
        assert look_up(loaded(job, beside), key) == default
        assert loaded(job, beside | {key: default}) == loaded(job, beside)
        assert look_up(loaded(job, beside | {key: entry["default"]}), key) == entry["default"]
    for value in entry.get("values", ()):
        assert look_up(loaded(job, beside | {key: value}), key) not in (None, [], {})


def test_defaults_that_show_only_when_tables_are_read(tmp_path):
    """A header, a column named `label`, an error for a missing number, and the split of links."""
    NODES.to_csv(file := tmp_path / "nodes.csv", index=False)
    graph = {"nodes": {"path": file, "features": "age", "scale": "none"}, "edges": EDGES[:39]}
    piece = raygnn.sample(graph=graph, seeds=[7, 12])
    assert piece.x[:2].tolist() == [[7], [12]] and piece.y[:2].tolist() == [1, 0]

    NODES.assign(age=NODES.age.where(NODES.id != 3)).to_csv(file, index=False)
    with pytest.raises(raygnn.InputError, match="age"):
        raygnn.sample(graph=graph)

    store = raygnn.partition(graph={"edges": EDGES}, task="link_prediction", output=tmp_path / "store")
    assert [len(np.load(store.path / "targets" / split / "row.npy")) for split in ("train", "val", "test")] == [
        85,
        5,
        10,
    ]


@pytest.mark.parametrize("file", JOBS, ids=lambda file: file.stem)
def test_the_releases_jobs_load(file, tmp_path, monkeypatch):
    """With `dimensions` the job is checked and planned, and its input is not read."""
    for name in re.findall(r"\$\{(\w+)", file.read_text()):
        monkeypatch.setenv(name, str(tmp_path))
    dimensions = {"nodes": 10_000, "edges": 100_000, "features": 16, "classes": 4}
    assert raygnn.plan(file, cluster=[{"count": 2, "memory": "64GB"}], dimensions=dimensions).fits
