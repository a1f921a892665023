"""A run that was interrupted or killed has its best model so far, and can still finish."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import raygnn
from raygnn.jobs.session import JobSession
from raygnn.reporting.record import Record
from tests.support.clusters import events, wait_for
from tests.support.graphs import save_arrays, untidy_graph
from tests.support.victims import Result


@pytest.fixture
def job(job):
    job["training"]["epochs"] = 3  # of 4 steps
    return job


def interrupted(job, step, **keys):
    """Return the run that Ctrl-C leaves after `step`, and the line that it shows."""

    def press(event):
        if event.get("step") == step:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) as caught:
        raygnn.train(job, callbacks=[press], **keys)
    return raygnn.load_run(job["output"]), caught.value._render_traceback_()


def stopped(job, step):
    return raygnn.train(job, output=f"{job['output']}-stopped", callbacks=[lambda event: event.get("step") == step])


def same_weights(one, other):
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)
    return True


@pytest.mark.slow
@pytest.mark.parametrize(("learned", "step"), [(False, 10), (True, 3), (True, 6)])
def test_an_interrupted_run_predicts_as_one_that_was_stopped_there(job, tmp_path, learned, step, capsys):
    if learned:
        graph = {name: values for name, values in untidy_graph().items() if name != "x"}
        job["graph"] |= {"arrays": str(save_arrays(tmp_path / "featureless", graph)), "cache_dir": str(tmp_path / "c")}
    (run, [line]), expected = interrupted(job, step), stopped(job, step)
    assert f"Step {step} is saved" in line and job["output"] in line and same_weights(run, expected)
    scores = raygnn.predict(run.path, output=tmp_path / "scores").to_arrow()
    assert scores == expected.predictions.to_arrow() and "best model so far" in capsys.readouterr().out

    if step == 6:
        warm = [
            raygnn.train(job, training={"epochs": 1, "init_from": each.path}, output=f"{each.path}-warm").metrics
            for each in (run, expected)
        ]
        assert warm[0] == warm[1]
        shutil.rmtree(run.result["graph"]["store"])
        assert same_weights(raygnn.load_run(run.path), expected)
        with pytest.raises(raygnn.InputError, match="only with the store that it trained on"):
            raygnn.predict(run, output=tmp_path / "none")


@pytest.mark.slow
@pytest.mark.parametrize("use", ["predict", "init_from"])
def test_a_checkpoints_embeddings_outlast_the_wait_for_workers(job, tmp_path, monkeypatch, use):
    """A run that is still going replaces its checkpoints meanwhile."""
    graph = {name: values for name, values in untidy_graph().items() if name != "x"}
    job["graph"]["arrays"] = str(save_arrays(tmp_path / "featureless", graph))
    (run, _), start = interrupted(job, 3), JobSession.start
    monkeypatch.setattr(JobSession, "start", lambda self: (shutil.rmtree(run.path / "checkpoints"), start(self)))
    if use == "predict":
        assert len(raygnn.predict(run, output=tmp_path / "scores").to_arrow())
    else:
        assert raygnn.train(job, training={"epochs": 1, "init_from": run.path}, output=tmp_path / "warm").metrics


@pytest.mark.slow
def test_it_says_what_it_lacks_and_finishes_as_if_uninterrupted(job, tmp_path):
    job["model"] = {"import": "tests.support.models:Stateful", "trim": False}
    whole = raygnn.train(job, output=tmp_path / "whole")
    raygnn.train(job, seed=1, training={"epochs": 1})  # Its model/ stays until the next job succeeds.
    run, _ = interrupted(job, 5, overwrite=True)
    assert same_weights(run, stopped(job, 5))
    for name in ("metrics", "predictions"):
        with pytest.raises(raygnn.InputError, match=f"status is interrupted.* output={run.path}"):
            getattr(run, name)

    raygnn.train(job)
    assert Result.of(run.path) == Result.of(whole.path) and not (run.path / "unfinished").exists()
    assert run.metrics == whole.metrics and same_weights(run, whole)


def test_a_killed_run_has_the_model_of_its_checkpoint(job, tmp_path):
    """The checkpoint of step 4 has the first epoch, of which its trainer does not know yet that it is the best."""

    def copy_as_a_kill_would_leave_it(event):
        if event.get("step") in (1, 7):
            wait_for(lambda: event["step"] == 1 or events(Path(job["output"]), "checkpoint"), "the checkpoint")
            shutil.copytree(job["output"], tmp_path / f"killed-{event['step']}")
        return event.get("step") == 7

    job["graph"]["split"] = {"train": 0.55, "val": 0, "test": 0.45}
    expected = raygnn.train(job, checkpoints={"every_steps": 4}, callbacks=[copy_as_a_kill_would_leave_it])
    run = raygnn.load_run(tmp_path / "killed-7")
    assert run.result["status"] == "running" and expected.result["best_epoch"] == 1 and same_weights(run, expected)
    assert Record.read(run.path).state == "killed"
    assert raygnn.predict(run, output=tmp_path / "scores").to_arrow() == expected.predictions.to_arrow()
    with pytest.raises(raygnn.InputError, match="has no model: its status is running, and it has no whole checkpoint"):
        raygnn.load_run(tmp_path / "killed-1").model  # noqa: B018


@pytest.mark.slow
def test_an_interrupted_script_prints_a_line_that_names_its_new_folder(job, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    del job["output"]
    press = "lambda event: event.get('step') == 5 and signal.raise_signal(signal.SIGINT)"
    script = f"import raygnn, signal\nraygnn.train({job!r}, callbacks=[{press}])\nprint('went on')"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    [folder], [line] = (tmp_path / "raygnn_runs").iterdir(), ended.stderr.splitlines()
    assert ended.returncode == -signal.SIGINT and "went on" not in ended.stdout
    assert "Step 5 is saved" in line and f"load_run('{folder}')" in line and "output=" in line


@pytest.mark.slow
def test_a_background_run_has_its_callbacks_and_is_returned_after_a_stop(job):
    running = raygnn.start(job, training={"epochs": 10**5}, callbacks=[lambda event: print("heard", flush=True)])
    wait_for(lambda: "heard" in running.log or running.status != "running", "the first step")
    running.stop()
    run = running.wait()
    assert (running.status, run.result["status"]) == ("stopped", "interrupted")
    step, validated = saved_step(run), len(events(run.path, "epoch"))
    if validated and step == 4 * (validated + 1):  # The signal cut off a validation, which a callback's stop would not.
        step -= 1
    assert same_weights(run, stopped(job | {"training": job["training"] | {"epochs": 10**5}}, step))


def saved_step(run):
    return events(run.path, "checkpoint")[-1]["step"]
