"""Callbacks from Python and from a job file, on the local executor. tests/simulation has their timing and faults."""

import json
import pickle
import sys

import numpy as np
import pytest
import yaml

import raygnn
from tests.support.clusters import events

HOOKS = """
import json

class Log:
    def __init__(self, path, token, every=1):
        self.path, self.token, self.every = path, token, every
    def write(self, value):
        with open(self.path, "a") as file:
            print(json.dumps(value), file=file)
    def on_start(self, run):
        self.write([run.result["status"], self.token, self.every])
    def __call__(self, event):
        if event.get("step") == 6:
            import late_hooks
            late_hooks.refuse(self.token)
    def on_end(self, run):
        self.write(run.result["status"])

def stop(event, at):
    return event.get("step") == at

def stopper(at):
    return lambda event: stop(event, at)

def nothing():
    pass

NUMBER = 3
"""


@pytest.fixture
def job(job):
    job["training"]["epochs"] = 3  # of 4 steps
    return job


@pytest.fixture
def job_file(job, tmp_path):
    """Return the function that writes the job with these callbacks, beside their modules."""
    (tmp_path / "own_hooks.py").write_text(HOOKS)
    (tmp_path / "late_hooks.py").write_text("def refuse(token):\n    raise ConnectionError(f'bad {token}')\n")

    def write(*callbacks):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job | {"callbacks": list(callbacks)}))
        return tmp_path / "job.yaml"

    yield write
    sys.modules.pop("own_hooks", None), sys.modules.pop("late_hooks", None)


def test_a_stop_ends_as_a_shorter_job_does_and_is_not_taken_for_the_whole_job(job):
    def vandal(event):
        event.get("val", {}).clear()
        event["loss"] = 0
        return 1  # as `file.write` might

    seen = []
    run = raygnn.train(job, callbacks=[vandal, seen.append, lambda event: np.int64(event.get("step", 0)) == 8])
    short = raygnn.train(job, training={"epochs": 2}, output=f"{job['output']}-short")
    assert seen == [event for event in events(run.path) if event["event"] in ("step", "epoch")]
    assert [each["val"] for each in run.result["epochs"]] == [each["val"] for each in short.result["epochs"]]
    assert run.metrics == short.metrics and run.predictions.to_arrow() == short.predictions.to_arrow()
    assert (run.result["stopped"], short.result["stopped"]) == ({"callback": "<lambda>", "step": 8}, None)

    assert repr(run).endswith(", stopped at step 8)")
    with pytest.raises(raygnn.InputError, match="holds a stopped run of another job"):
        raygnn.train(job, seed=1)
    seen.clear()
    run = raygnn.train(job | {"callbacks": [seen.append]}, callbacks=lambda event: event["event"] == "epoch")
    assert [event.get("step") for event in seen] == [9, 10, 11, 12, None] and run.result["stopped"] is None
    assert raygnn.train(job, callbacks=[pytest.fail]).result == run.result


def test_a_job_files_callbacks_fail_with_their_traceback_and_store_no_secret(job_file, tmp_path, monkeypatch):
    monkeypatch.setenv("BOARD_TOKEN", "hunter2-hunter2")
    monkeypatch.setenv("EVERY", "5")
    args = {"path": str(tmp_path / "written-by-the-user"), "token": "${BOARD_TOKEN}", "every": "${EVERY}"}
    with pytest.raises(raygnn.RunError, match="The callback Log failed at step 6") as failed:
        raygnn.train(job_file({"import": "own_hooks:Log", "args": args}))
    assert "late_hooks.py" in str(failed.value) and "/raygnn/runs/" not in str(failed.value)
    assert str(failed.value).endswith("ConnectionError: bad ${BOARD_TOKEN}")
    assert str(pickle.loads(pickle.dumps(failed.value))) == str(failed.value), "as it leaves a Ray task"
    written = (tmp_path / "written-by-the-user").read_text().splitlines()
    assert list(map(json.loads, written)) == [["running", "hunter2-hunter2", 5], "failed"]
    stored = b"".join(file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())
    assert b"hunter2" not in stored and b"written-by-the-user" not in stored

    run = raygnn.train(job_file("own_hooks:stop"), overrides={"callbacks.0.args.at": 7})
    assert events(run.path, "resumed")[0]["step"] == 6 and run.result["stopped"] == {"callback": "stop", "step": 7}
    run = raygnn.train(job_file({"import": "own_hooks:stopper", "args": {"at": 9}}))
    assert run.result["stopped"]["step"] == 9 and "own_hooks" not in (run.path / "spec.yaml").read_text()
    with pytest.raises(raygnn.RunError, match="took the event for an argument"):
        raygnn.train(job_file("own_hooks:stopper"))
    with pytest.raises(raygnn.InputError, match="predicting has none"):
        raygnn.predict(run, output=tmp_path / "scores", callbacks=[print])
    with pytest.raises(raygnn.InputError, match="a loader has no steps"):
        raygnn.loader(job_file(), callbacks=[print])


def test_an_error_in_on_end_is_the_users_own_and_leaves_the_results(job):
    class Fails:
        __call__ = print

        def on_end(self, run):
            ended.append(run.metrics)
            raise ZeroDivisionError

    ended = []
    with pytest.raises(ZeroDivisionError):
        raygnn.train(job, callbacks=[Fails(), Fails()])
    assert ended == [raygnn.load_run(job["output"]).metrics] * 2


async def awaited(event):
    pass


class WrongHook:
    def __call__(self, event):
        pass

    def on_end(self):
        pass


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (3, r"callbacks\[0\] is a int"),
        (WrongHook, "Pass an object of it"),
        (WrongHook(), "WrongHook.on_end must take one argument, the run"),
        (lambda: None, "must take one argument, the event"),
        (awaited, "is async"),
        ("own_hooks", r"callbacks.0.import"),
        ("missing:f", "callbacks.0.import: there is no module 'missing'"),
        ("own_hooks:Lag", "Did you mean 'Log'"),
        ("own_hooks:NUMBER", "Name a class or a function"),
        ("own_hooks:nothing", "must take the event, or else return a callback"),
        ("own_hooks:stop", "callbacks.0.args: missing a required argument: 'at'"),
        ({"import": "own_hooks:Log", "arg": {}}, "Did you mean 'args'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_callback_is_refused_before_anything_is_written(job_file, tmp_path, callback, message):
    with pytest.raises(raygnn.InputError, match=message):
        raygnn.train(job_file(), callbacks=[callback])
    assert not (tmp_path / "run").exists()
