"""Runs of release 42836a8 with a user's own model, which hold no code. `write_own_model.py` describes the folder."""

import shutil
import sys

import pytest

import raygnn
from tests.compatibility.release import RELEASE
from tests.compatibility.test_stored import RESOURCES, assert_same_predictions, checksums

OWN_MODEL = RELEASE / "own-model"
both_runs = pytest.mark.parametrize("name", ["finished", "with-loss"])


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(copy := shutil.copytree(OWN_MODEL, tmp_path / "project"))
    yield copy
    for name in [name for name in sys.modules if name.startswith("released_")]:
        del sys.modules[name]


def test_the_fixtures_are_as_the_release_wrote_them():
    found = checksums(OWN_MODEL)
    del found["SHA256SUMS"]
    assert found == dict(line.split()[::-1] for line in (OWN_MODEL / "SHA256SUMS").read_text().splitlines())


@both_runs
def test_it_predicts_as_it_did_beside_its_code(project, name):
    scores = raygnn.predict(name, output="scores", resources=RESOURCES)
    assert_same_predictions(scores, project / name / "predictions")


@both_runs
def test_the_same_job_has_already_finished(project, name, capsys):
    task = {"loss": "released_loss:loss"} if name == "with-loss" else {}
    assert type(raygnn.train("job.yaml", output=name, task=task, resources=RESOURCES).model).__name__ == "Net"
    assert "already finished" in capsys.readouterr().out


@both_runs
@pytest.mark.parametrize("trust_code", [False, True])
def test_changed_code_is_refused_before_it_is_imported(project, name, trust_code):
    (project / "released_parts.py").write_text("def activate(x):\n    return x.tanh()\n")
    with pytest.raises(raygnn.InputError, match=r"released_net:Net.* is not as it was"):
        raygnn.load_run(name, trust_code=trust_code).model  # noqa: B018
    assert "released_parts" not in sys.modules


def test_the_folder_that_it_names_needs_trust(project, tmp_path, monkeypatch):
    settings = project / "finished/model/model.json"
    settings.write_text(settings.read_text().replace("/srv/raygnn-own-model", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(raygnn.InputError, match="trust_code=True"):
        raygnn.load_run(project / "finished").model  # noqa: B018
    assert type(raygnn.load_run(project / "finished", trust_code=True).model).__name__ == "Net"


def test_without_its_loss_the_fingerprint_tells_nothing(project):
    (project / "released_loss.py").unlink()
    with pytest.raises(raygnn.InputError, match=r"too little record.*trust_code=True"):
        raygnn.load_run("with-loss").model  # noqa: B018
    assert type(raygnn.load_run("with-loss", trust_code=True).model).__name__ == "Net"
