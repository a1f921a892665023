"""A large state goes through files. These jobs are small, so every state is made to count as large."""

import pytest

import raygnn
from raygnn.control.states import StateTransfer
from raygnn.training.loop import packing
from tests.support.clusters import events


def losses(run):
    return {step["step"]: step["loss"] for step in events(run.path, "step")}


@pytest.mark.slow
@pytest.mark.parametrize("route", ["file", "object store", "full disk"])
def test_a_run_resumes_to_the_same_weights_by_every_route(job, tmp_path, monkeypatch, route):
    job |= {"checkpoints": {"every_steps": 3}}
    whole = raygnn.train(job, training={"epochs": 4}, output=tmp_path / "whole")
    for module in ("jobs.session", "runs.checkpoints.files", "training.loop.packing"):
        monkeypatch.setattr(f"raygnn.{module}.LARGE_STATE", 0)
    kinds, pack = set(), packing.pack

    def noting(*arguments):
        kinds.add(type(packed := pack(*arguments)).__name__)
        return packed

    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(packing, "pack", noting)
    if route == "object store":
        monkeypatch.setattr(StateTransfer, "_is_home", lambda *_: False)
    elif route == "full disk":
        monkeypatch.setattr("safetensors.torch.save_file", fail)
    raygnn.train(job, training={"epochs": 2})
    resumed = raygnn.train(job, training={"epochs": 4})

    assert kinds == {{"file": "PosixPath", "object store": "ndarray", "full disk": "bytes"}[route]}
    assert events(resumed.path, "resumed") and losses(resumed) == losses(whole)
    weights, expected = (run.path / "model" / "model.safetensors" for run in (resumed, whole))
    assert weights.read_bytes() == expected.read_bytes() and weights.stat().st_mode == expected.stat().st_mode
    assert not list(resumed.path.rglob(".raygnn-draft*"))
