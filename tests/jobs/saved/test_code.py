"""A run keeps its model's source, and opens only with the code that trained."""

import hashlib
import importlib
import json
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml
from typer.testing import CliRunner

import raygnn
from raygnn.cli import app
from raygnn.jobs.job import read_job
from raygnn.jobs.prediction.job import read_scoring_job
from raygnn.jobs.saved.predictions import Predictions
from raygnn.models.code import loaded
from raygnn.models.dims import ModelDims
from tests.support import forks

JOB = {
    "graph": {"synthetic": {"nodes": 60, "degree": 4, "features": 4, "classes": 3}},
    "model": "own_net:Net",
    "training": {"epochs": 1},
    "resources": {"executor": "local", "device": "cpu"},
}
CODE = {
    "own_net.py": """
import torch
import own_pack.layers
from own_sizes import SLOPE

class Net(torch.nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.first, self.second = own_pack.layers.Layer(in_channels, 8), own_pack.layers.Layer(8, out_channels)

    def forward(self, x, edge_index):
        from own_late import shift
        return self.second(shift(self.first(x, edge_index).relu() * SLOPE), edge_index)

if __name__ == "__main__":
    import own_secrets
""",
    "own_sizes.py": "SLOPE = 2\n",
    "own_late.py": "def shift(x):\n    return x + 1\n",
    "own_pack/__init__.py": "",
    "own_pack/layers.py": """
import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from .scale import scaled

class Layer(MessagePassing):
    def __init__(self, inputs, outputs):
        super().__init__(aggr="mean")
        self.lin = torch.nn.Linear(inputs, outputs)

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=self.lin(x))

    def message(self, x_j: Tensor) -> Tensor:
        return scaled(x_j)
""",
    "own_pack/scale.py": "def scaled(x):\n    return x * 3\n",
}
OTHERS = {
    ".env": "TOKEN=made-up",
    "own_secrets.py": "TOKEN = 'made-up'",
    "own_pack/unused.py": "",
    "job.yaml": json.dumps(JOB),
}
EDITS = {
    "own_net.py": ("relu", "tanh"),
    "own_sizes.py": ("2", "5"),
    "own_late.py": ("1", "5"),
    "own_pack/scale.py": ("3", "5"),
}
X, EDGES = torch.arange(12.0).view(3, 4), torch.tensor([[0, 1, 2], [1, 2, 0]])


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def edit(folder, name):
    (folder / name).write_text(CODE[name].replace(*EDITS[name]))
    os.utime(folder / name, (0, 0))  # Python would reuse a .pyc of the same second.


def forget():
    """As in a new process."""
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]
    sys.meta_path[:] = [
        each for each in sys.meta_path if not any(x.startswith("own_") for x in vars(each).get("files", ()))
    ]


def change_settings(run, **changes):
    file = run / "model/model.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def open_model(run, **options):
    return raygnn.load_run(run, **options).model


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run, whose project is gone, and what its model gave."""
    folder = tmp_path_factory.mktemp("trained")
    run = raygnn.train(write(folder / "project", CODE | OTHERS) / "job.yaml", output=folder / "run")
    shutil.rmtree(folder / "project")
    return run.path, run.model(X, EDGES)


@pytest.fixture
def run(trained, tmp_path):
    forget()
    return shutil.copytree(trained[0], tmp_path / "run")


@pytest.fixture
def project(tmp_path, monkeypatch):
    forget()
    monkeypatch.chdir(write(tmp_path / "project", CODE | OTHERS))
    yield tmp_path / "project"
    forget()


@pytest.fixture
def notebook(project, monkeypatch):
    """The module, as its user imported it."""
    monkeypatch.syspath_prepend(project)
    return importlib.import_module("own_net")


def test_only_the_source_is_kept_with_its_hashes(run):
    kept = {
        str(file.relative_to(run / "model/code")): file for file in (run / "model/code").rglob("*") if file.is_file()
    }
    assert {name: file.read_text() for name, file in kept.items()} == CODE
    hashes = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in CODE.items()}
    assert json.loads((run / "model/model.json").read_text())["code"]["files"] == hashes


def test_the_callers_own_files_need_no_trust(run, trained, project):
    assert torch.equal(open_model(run)(X, EDGES), trained[1])


def test_the_model_is_of_the_class_that_the_caller_has_imported(run, notebook):
    importlib.import_module("own_late")
    assert type(open_model(run)) is notebook.Net


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_refused_before_any_import_and_changes_the_fingerprint(run, trained, project, name):
    edit(project, name)
    with pytest.raises(raygnn.InputError, match=rf"{name} here is not as it was.*--trust-code.*trust_code=True"):
        open_model(run)
    assert torch.equal(open_model(run, trust_code=True)(X, EDGES), trained[1])
    assert not [name for name in sys.modules if name.startswith("own_")]
    edited = read_job("job.yaml", None, {}).source_fingerprint()
    write(project, CODE)
    assert read_job("job.yaml", None, {}).source_fingerprint() != edited


def test_fingerprints_do_not_depend_on_the_folder(project, tmp_path):
    """The second job's modules have the names of the first's, and so are imported apart."""
    jobs = [read_job(folder / "job.yaml", None, {}) for folder in (project, shutil.copytree(project, tmp_path / "b"))]
    assert len({(job.source_fingerprint(), job.code_fingerprint()) for job in jobs}) == 1
    assert jobs[0].user_model.given is not jobs[1].user_model.given
    assert read_job("job.yaml", None, {"model": {"name": "sage"}}).source_fingerprint() is None


def test_predict_uses_the_runs_copy_beside_the_callers_modules_of_the_same_names(run, project, monkeypatch):
    for name in EDITS:
        edit(project, name)
    monkeypatch.syspath_prepend(project)
    mine = importlib.import_module("own_net")
    command = ["predict", str(run), "--output", "scores"]
    refused = CliRunner().invoke(app, command)
    assert refused.exit_code == 2 and "--trust-code" in refused.output
    assert CliRunner().invoke(app, [*command, "--trust-code"]).exit_code == 0
    tables = [Predictions(each).to_pandas() for each in (project / "scores", run / "predictions")]
    np.testing.assert_allclose(*(np.stack(table.scores) for table in tables), atol=1e-6)
    assert sys.modules["own_net"] is mine and importlib.import_module("own_late").shift(0) == 5


@pytest.mark.slow
def test_code_reaches_a_trainer_that_has_other_files_of_those_names(run, trained, project, tmp_path, monkeypatch):
    dims = ModelDims(["node"], [4], [0], [("node", "to", "node")], [0], [False], [0], 3)
    own = read_job("job.yaml", None, {}).user_model.model_config(dims)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(project)
    forget()
    saved = read_job(JOB, None, {"model": open_model(run, trust_code=True)}).user_model.model_config(dims)
    node = write(tmp_path / "node", dict.fromkeys(CODE, "raise SystemExit('the wrong file')"))
    code = """if True:
        import pickle, sys
        from raygnn.models.building import build_module
        own, saved, inputs = pickle.load(sys.stdin.buffer)
        saved, own = build_module(saved), build_module(own)
        own.load_state_dict(saved.state_dict())
        print([each(*inputs).tolist() for each in (saved, own)])
    """
    printed = subprocess.check_output(
        [*forks.python(), "-c", code], input=pickle.dumps((own, saved, (X, EDGES))), cwd=node
    )
    assert json.loads(printed) == [trained[1].tolist()] * 2


def test_a_damaged_copy_is_refused(run):
    edit(run / "model/code", "own_sizes.py")
    with pytest.raises(raygnn.InputError, match=r"own_sizes\.py is damaged"):
        open_model(run, trust_code=True)
    change_settings(run, code={"files": {"../../other.py": ""}})
    with pytest.raises(raygnn.InputError, match=r"model\.json is damaged"):
        open_model(run, trust_code=True)


@pytest.mark.parametrize("name", ["own_net.py", "own_sizes.py", "own_pack/scale.py"])
def test_a_module_that_was_imported_before_an_edit_is_not_taken_for_the_file(notebook, project, name):
    old = notebook.Net(4, 3)
    edit(project, name)
    for model in ("own_net:Net", old):
        with pytest.raises(raygnn.InputError, match=rf"{name} differs from the module.*importlib\.reload"):
            read_job("job.yaml", None, {"model": model}).model_files()
    for module in ("own_sizes", "own_pack.scale", "own_pack.layers", "own_net"):
        importlib.reload(sys.modules[module])
    files = read_job("job.yaml", None, {"model": notebook.Net(4, 3)}).model_files()
    assert files[f"code/{name}"] == (project / name).read_bytes()


@pytest.fixture
def old_files(monkeypatch):
    """As in a process that began after the files were written."""
    monkeypatch.setattr(loaded, "_process_start", lambda: float("inf"))


@pytest.mark.parametrize("module", ["own_net", "own_sizes"])
def test_a_constant_that_a_script_assigned_is_refused_for_training_and_not_used_for_opening(
    run, trained, notebook, old_files, module
):
    importlib.import_module("own_late")
    sys.modules[module].SLOPE = 7
    assert torch.equal(open_model(run)(X, EDGES), trained[1])
    with pytest.raises(raygnn.InputError, match=rf"{module}\.SLOPE.*model\.args"):
        raygnn.train("job.yaml", output="refused")
    assert read_job("job.yaml", None, {"model": notebook.Net(4, 3)}).model_files()


def test_the_models_own_code_may_change_its_variables(project, old_files, monkeypatch):
    code = """if True:
        import own_settings
        from own_net import Net as Base
        from own_settings import OPTIONS
        own_settings.WIDTH, OPTIONS["a"] = 2, 2
        own_settings.NAMES.append("b")
    """
    code += "\nclass Net(Base):\n    made = 0\nNet.made += 1"
    write(
        project,
        {"own_setter.py": code, "own_settings.py": "WIDTH = 1\nOPTIONS = {'a': 1}\nNAMES = ['a']\nMORE = {'a': 1}"},
    )
    monkeypatch.syspath_prepend(project)
    settings = importlib.import_module("own_setter").own_settings
    assert read_job("job.yaml", None, {"model": "own_setter:Net"}).model_files()
    settings.MORE["a"] = 2
    with pytest.raises(raygnn.InputError, match=r"model: own_settings\.MORE has"):
        read_job("job.yaml", None, {"model": "own_setter:Net"}).model_files()


def test_reloading_only_a_helper_is_not_enough(notebook, project):
    edit(project, "own_sizes.py")
    importlib.reload(sys.modules["own_sizes"])
    with pytest.raises(raygnn.InputError, match=r"own_net\.py differs"):
        read_job("job.yaml", None, {}).model_files()


def test_an_imported_module_is_not_used_for_a_run_of_the_file_as_it_is_now(run, trained, project, monkeypatch):
    edit(project, "own_net.py")
    monkeypatch.syspath_prepend(project)
    importlib.import_module("own_net"), importlib.import_module("own_late")
    write(project, CODE)
    assert torch.equal(open_model(run)(X, EDGES), trained[1])


def test_a_job_that_names_a_file_gets_its_latest_edit(project):
    first = read_job("job.yaml", None, {}).user_model.given
    edit(project, "own_net.py")
    job = read_job("job.yaml", None, {})
    assert "tanh" in job.user_model.given.forward.__code__.co_names and "relu" in first.forward.__code__.co_names
    assert b"tanh" in job.model_files()["code/own_net.py"]


def test_an_object_must_have_the_code_that_trained(notebook, project):
    run = raygnn.train("job.yaml", model=notebook.Net(4, 3), output="run")
    edit(project, "own_sizes.py")
    expected = open_model("run", model=notebook.Net(4, 3))(X, EDGES)
    importlib.reload(sys.modules["own_sizes"]), importlib.reload(notebook)
    with pytest.raises(raygnn.InputError, match=r"own_sizes\.py is not as it was"):
        open_model("run", model=notebook.Net(4, 3))
    assert torch.equal(run.model(X, EDGES), expected), "the Run that train returned still has the code that trained"


def test_a_script_is_never_kept_and_its_classes_are_still_compared(project, monkeypatch):
    def define(text):
        script = type(sys)("__main__")
        script.__file__ = str(write(project, {"own_script.py": text}) / "own_script.py")
        monkeypatch.setitem(sys.modules, "__main__", script)
        exec(compile(text, script.__file__, "exec"), vars(script))
        return script.Net(4, 3)

    monkeypatch.syspath_prepend(project)
    text = CODE["own_net.py"].replace("import own_secrets", "TOKEN = 'made-up'")
    run = raygnn.train("job.yaml", model=define(text), output="run")
    assert not [file for file in run.path.rglob("*") if file.is_file() and b"made-up" in file.read_bytes()]
    assert (run.path / "model/code/own_sizes.py").exists() and (run.path / "model/code/own_late.py").exists()
    assert sorted(read_job("job.yaml", None, {"model": "own_script:Net"}).model_files()) == sorted(
        f"code/{name}" for name in CODE if name != "own_net.py"
    )
    open_model("run", model=define(f"\n\n{text}\nprint"))
    with pytest.raises(raygnn.InputError, match="__main__:Net is not as it was"):
        open_model("run", model=define(text.replace("relu", "tanh")))


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("os:mkdir", {"path": "called"}),
        ("torch:os.mkdir", {"path": "called"}),
        ("logging:FileHandler", {"filename": "called"}),
        ("torch:save", {"obj": 1, "f": "called"}),
        ("torch_geometric.nn:Sequential", {"input_args": "x: open('called', 'w')", "modules": []}),
        ("own_program:Net", {}),
        ("installed_program:Net", {}),
    ],
)
def test_what_model_json_names_is_not_called(run, project, tmp_path, monkeypatch, name, args):
    write(project, {"own_program.py": "open('called', 'w')"})
    monkeypatch.syspath_prepend(write(tmp_path / "site-packages", {"installed_program.py": "open('called', 'w')"}))
    change_settings(run, **{"import": name, "args": args, "code": {}})
    with pytest.raises(raygnn.InputError, match="trust_code=True"):
        open_model(run)
    assert not (project / "called").exists()


def test_nor_is_it_called_for_a_run_without_a_record_of_its_code(run, project):
    (run / "model/model.json").write_text(json.dumps({"import": "os:mkdir", "args": {"path": "called"}}))
    with pytest.raises(raygnn.InputError, match="trust_code=True"):
        open_model(run)
    assert not (project / "called").exists()


def test_a_library_function_is_not_called_through_the_callers_module(run, project):
    change_settings(run, **{"import": "own_net:torch.save", "args": {"obj": 1, "f": "called"}})
    with pytest.raises(raygnn.InputError, match="neither a torch module class"):
        open_model(run)
    assert not (project / "called").exists()


def test_an_installed_module_class_needs_no_trust_and_a_function_does(project, tmp_path, monkeypatch):
    code = "from torch_geometric.nn import SAGEConv as Net\ndef make(): return Net(4, 3)"
    monkeypatch.syspath_prepend(write(tmp_path / "site-packages", {"own_installed.py": code}))
    for _ in ("trains", "has already finished"):
        assert raygnn.train("job.yaml", model="own_installed:make", output="run").model is not None
    with pytest.raises(raygnn.InputError, match="trust_code=True"):
        open_model("run")
    change_settings(project / "run", **{"import": "own_installed:Net", "args": {"in_channels": 4, "out_channels": 3}})
    assert type(open_model("run")).__name__ == "SAGEConv"


@pytest.mark.parametrize("way", ["folders", "current folder", "sys.path", "another run"])
def test_hashes_do_not_vouch_for_code_that_came_with_them(run, tmp_path, monkeypatch, way):
    holder = shutil.copytree(run, tmp_path / "other") if way == "another run" else run
    if way == "folders":
        change_settings(run, folders=[str(write(tmp_path / "beside", CODE))])
    elif way == "sys.path":
        monkeypatch.syspath_prepend(holder / "model/code")
    else:
        monkeypatch.chdir(holder / "model/code")
    with pytest.raises(raygnn.InputError, match="trust_code=True"):
        open_model(run)
    assert "own_net" not in sys.modules


def test_what_spec_yaml_names_is_not_called(run, project):
    write(project, {"own_program.py": "open('called', 'w')"})
    spec = yaml.safe_load((run / "spec.yaml").read_text())

    def predict(**sections):
        (run / "spec.yaml").write_text(yaml.safe_dump(spec | sections))
        return raygnn.predict(run, output="scores", overwrite=True)

    predict(task=spec["task"] | {"loss": "own_program:loss", "metric": ["own_program:metric"]})
    result = json.loads((run / "result.json").read_text())
    (run / "result.json").write_text(json.dumps(result | {"graph": {"store": "gone"}}))
    with pytest.raises(raygnn.InputError, match=r"graph\.pyg.*FakeDataset.*--trust-code"):
        predict(graph={"pyg": {"dataset": "FakeDataset"}})
    change_settings(run, built_in="sage")
    with pytest.raises(raygnn.InputError, match="names another model"):
        predict(model={"import": "own_program:Net"})
    assert not (project / "called").exists()


def test_predicting_from_inside_the_run_folder_sends_none_of_its_files_to_the_trainers(project, monkeypatch):
    code = "from own_net import Net as Base\nclass Net(Base):\n    def plot(self):\n        import own_plotting"
    write(project, {"own_plots.py": code})
    raygnn.train("job.yaml", model="own_plots:Net", output="run")
    monkeypatch.chdir(write(project / "run", {"own_plotting.py": ""}))
    scoring = read_scoring_job(raygnn.load_run("."), None, None, {}, embeddings=False, recommends=False, say=print)
    assert "own_plotting" not in scoring.job.user_model.pickled_code.sources


def test_a_run_that_was_found_finished_is_not_trusted(run, project):
    change_settings(run, **{"import": "os:mkdir", "args": {"path": "called"}, "code": {}})
    with pytest.raises(raygnn.InputError, match="trust_code=True"):
        raygnn.train("job.yaml", output=run).model  # noqa: B018


@pytest.mark.slow
@pytest.mark.parametrize("as_object", [False, True])
def test_the_run_that_start_returns_opens_after_an_edit(notebook, project, as_object):
    running = raygnn.start("job.yaml", output="run", model=notebook.Net(4, 3) if as_object else "own_net:Net")
    run = running.wait(120)
    edit(project, "own_net.py")
    assert "relu" in run.model.forward.__code__.co_names


def test_a_pyg_sequential_finds_the_module_that_makes_it(project):
    """It imports its caller by the name of the file."""
    code = """if True:
        from torch_geometric.nn import SAGEConv, Sequential
        def make():
            return Sequential("x, e", [(SAGEConv(4, 3), "x, e -> x"), lambda x: x * 2])
    """
    write(project, {"own_stack.py": code})
    expected = raygnn.train("job.yaml", model="own_stack:make", output="run").model(X, EDGES)
    forget()
    write(project, {"own_stack.py": "raise SystemExit('the wrong file')"})
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(project)
        assert torch.equal(open_model("run", trust_code=True)(X, EDGES), expected)
