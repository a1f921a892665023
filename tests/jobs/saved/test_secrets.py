"""What `${NAME}` brings into a model's arguments stays out of the run's files, and no error shows a URI's secret."""

import json
import sys

import pytest

import raygnn
from raygnn import InputError, RunError

SECRET = "made-up-secret-123"
NET = """
import torch

class Net(torch.nn.Module):
    def __init__(self, in_channels, out_channels, login, act, width):
        super().__init__()
        if act == "failing":
            raise ValueError(f"the server refused {login}")
        self.given, self.linear = (login, act, width), torch.nn.Linear(in_channels, out_channels)

    def forward(self, x, edge_index):
        return self.linear(x)
"""


@pytest.fixture
def job(job, tmp_path, monkeypatch):
    (tmp_path / "secret_net.py").write_text(NET)
    monkeypatch.chdir(tmp_path)
    for name, value in {"API_TOKEN": SECRET, "ACT": "made-up-act", "WIDTH": "8"}.items():
        monkeypatch.setenv(name, value)
    args = {"login": {"headers": ["Bearer ${API_TOKEN}", "$${kept}"]}, "act": "${ACT}", "width": "${WIDTH}"}
    yield job | {"model": {"import": "secret_net:Net", "args": args}, "training": {"epochs": 1}}
    sys.modules.pop("secret_net", None)


def files_with(text, folder):
    return [file.name for file in folder.rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


def test_a_run_keeps_no_text_from_the_environment_and_still_opens(job, tmp_path, monkeypatch, capsys):
    run = raygnn.train(job)
    assert files_with("made-up", run.path) == []
    assert run.model.given == ({"headers": [f"Bearer {SECRET}", "${kept}"]}, "made-up-act", 8)

    monkeypatch.setenv("API_TOKEN", "a-rotated-token")
    monkeypatch.delenv("WIDTH")
    assert raygnn.load_run(run.path).model.given[0]["headers"][0] == "Bearer a-rotated-token"
    assert raygnn.predict(run.path, output=tmp_path / "scores").to_arrow() == run.predictions.to_arrow()
    raygnn.train(run.path / "spec.yaml")
    assert "has already finished" in capsys.readouterr().out

    monkeypatch.setenv("ACT", "another")
    with pytest.raises(InputError, match=r"\$\{ACT\} has another value now"):
        raygnn.load_run(run.path).model  # noqa: B018
    with pytest.raises(InputError, match=r"differs in model\.args\."):
        raygnn.train(run.path / "spec.yaml")
    monkeypatch.delenv("API_TOKEN")
    with pytest.raises(InputError, match="API_TOKEN is not set"):
        raygnn.load_run(run.path).model  # noqa: B018


def test_a_models_error_does_not_bring_its_secret_into_the_run(job, tmp_path, monkeypatch):
    monkeypatch.setenv("ACT", "failing")
    with pytest.raises((InputError, RunError), match=r"refused.*Bearer \$\{API_TOKEN\}"):
        raygnn.train(job)
    assert files_with("refused", tmp_path / "run") and files_with(SECRET, tmp_path / "run") == []


def test_a_runs_files_cannot_read_the_callers_variables(job, tmp_path):
    job["model"] = {"import": "torch_geometric.nn:GCN", "args": {"hidden_channels": 4, "num_layers": 2}}
    run = raygnn.train(job)
    spec = (run.path / "spec.yaml").read_text()
    (run.path / "spec.yaml").write_text(spec.replace("executor: local", "executor: ${API_TOKEN}"))
    with pytest.raises(InputError, match=r"'\$\{API_TOKEN\}' is not known"):
        raygnn.predict(run.path, output=tmp_path / "scores")
    settings = json.loads((run.path / "model/model.json").read_text())
    settings["args"]["act"] = {"from_environment": "${API_TOKEN}", "digest": None}
    (run.path / "model/model.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="one of your credentials"):
        raygnn.load_run(run.path).model  # noqa: B018


def test_a_password_of_digits_is_a_credential(job, tmp_path, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "83920174")
    assert files_with("83920174", raygnn.train(job, overrides={"model.args.login": "${PGPASSWORD}"}).path) == []


@pytest.mark.parametrize("key", ["output", "graph.edges", "graph.arrays", "graph.store", "seed", "tensorboard"])
@pytest.mark.parametrize(
    "uri",
    [
        f"s3://bucket/run?X-Amz-Signature={SECRET}",
        f"https://host/edges.csv?token={SECRET}",
        f"https://{SECRET}@host/edges.csv",
        f"s3://KEY:a/{SECRET}@bucket/run",
        f"postgres://user:{SECRET}@host:5432/db",
    ],
)
def test_no_error_shows_a_uris_secret(key, uri):
    job = {"graph": {} if key.startswith("graph") else {"synthetic": {}}}
    for call in (lambda: raygnn.train(job, overrides={key: uri}), lambda: raygnn.load_run(uri)):
        with pytest.raises(InputError) as raised:
            call()
        assert SECRET not in str(raised.value)
