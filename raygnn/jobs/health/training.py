"""The checks that train: a small generated job on every device, compared with the same job on one CPU trainer."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np

from raygnn.jobs.execution import execute
from raygnn.jobs.health.findings import Finding
from raygnn.jobs.job import read_job
from raygnn.jobs.saved.run import Run
from raygnn.spec.errors import InputError, RunError, counted, excerpt, listing
from raygnn.telemetry.events import Event, EventLog

LOSS_TOLERANCE, SCORE_TOLERANCE = 1e-3, 1e-2
"""How far a step's loss, and a predicted probability, may be from the CPU's."""
LEAST_ACCURACY = 0.7  # Guessing gives 0.25, and the features without the edges about 0.5.
_EPOCHS, _STEPS_PER_EPOCH = 6, 8
_KILL_AT_STEP = 2 * _STEPS_PER_EPOCH + 3
_VICTIM = "trainer 0"  # The hardest to lose, since it holds the rendezvous store.
_REPORT_IT = "Do not train here. Please report this, with the lines above."


@dataclass(frozen=True)
class Outcome:
    """What one run of the small job left: its events, and its predictions if it finished."""

    events: list[Event]
    scores: np.ndarray | None = None
    accuracy: float = math.nan
    error: str | None = None

    def of_kind(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["event"] == kind]

    def until(self, kind: str) -> "Outcome":
        """Return the run as it was before its first event of this kind, or all of it if there is none."""
        kinds = [event["event"] for event in self.events]
        return Outcome(self.events[: kinds.index(kind)]) if kind in kinds else self


@dataclass(frozen=True)
class SmallJob:
    """GraphSAGE with dropout on a generated graph, with a shard for each trainer. It writes only to `folder`."""

    folder: Path
    trainers: int
    partitions: int

    def run(self, name: str, resources: Mapping[str, Any], kill: Callable[[str], None] | None = None) -> Outcome:
        """Train and predict. In the third epoch, `kill` is called with the name of a trainer's actor."""
        events: list[Event] = []

        def listen(event: Event) -> None:
            events.append(event)
            is_due = event["event"] == "step" and event["step"] == _KILL_AT_STEP
            if kill is not None and is_due and not Outcome(events).of_kind("killed"):
                events.append({"event": "killed", "time": time.time(), "step": event["step"]})
                kill(f"{Outcome(events).of_kind('planned')[-1]['run']} {_VICTIM}")

        job = read_job(self._spec(), None, {"resources": dict(resources), "output": self.folder / name})
        try:
            run = Run(execute(replace(job, measurements=self.folder / "measurements"), False, EventLog(listen)))
        except (InputError, RunError) as error:
            return Outcome(events, error=str(error))
        scores = np.array(run.predictions.to_arrow()["scores"].to_pylist())
        return Outcome(events, scores, run.metrics["test"]["accuracy"])

    def _spec(self) -> dict[str, Any]:
        batch_size = max(128, 8 * self.trainers)
        graph = {"nodes": 2 * batch_size * _STEPS_PER_EPOCH, "degree": 16, "features": 32, "classes": 4, "signal": 0.15}
        return {
            "name": "check",
            "graph": {
                "synthetic": graph,
                "split": {"train": 0.5, "val": 0, "test": 0.25},
                "partitions": self.partitions,
                "cache_dir": self.folder / "stores",
            },
            "model": {"name": "sage", "hidden": 32, "layers": 2, "dropout": 0.2},
            "training": {
                "epochs": _EPOCHS,
                "batch_size": batch_size,
                "num_neighbors": [10, 5],
                "shards": self.trainers,
            },
            "checkpoints": {"every_steps": _STEPS_PER_EPOCH},
        }


def check_training(job: SmallJob, resources: Mapping[str, Any], kill: Callable[[str], None]) -> Iterator[Finding]:
    """Train on one CPU trainer, and then on the cluster with the graph on the host, and on the devices."""
    reference = job.run("reference", {"executor": "local", "device": "cpu", "graph_on": "host"})
    yield (found := judge_reference(reference))
    if found.has_failed:
        return
    resources = {**resources, "trainers": job.trainers}
    on_host = job.run("host", resources | {"graph_on": "host"})
    yield judge_run("graph_on: host", on_host, reference, _REPORT_IT)
    if on_host.error is not None:
        return
    on_device = job.run("device", resources | {"graph_on": "device"}, kill)
    remedy = "Set resources.graph_on=host in your jobs if that passed, and please report this."
    yield (found := judge_run("graph_on: device", on_device.until("killed"), reference, remedy))
    if not found.has_failed:
        yield judge_recovery(on_device, reference)
    if on_device.error is None:
        yield judge_kernels(on_device)


def judge_reference(reference: Outcome) -> Finding:
    """Report whether the run that the others are compared with has learned anything."""
    if reference.error is not None:
        return Finding("FAIL", "Reference", reference.error)
    steps = counted(len(reference.of_kind("step")), "step")
    text = f"one CPU trainer in this process reaches an accuracy of {reference.accuracy:.2f} in {steps}"
    if reference.accuracy >= LEAST_ACCURACY:
        return Finding("ok", "Reference", text)
    return Finding("FAIL", "Reference", f"{text}, and should reach {LEAST_ACCURACY}", _REPORT_IT)


def judge_run(subject: str, run: Outcome, reference: Outcome, remedy: str) -> Finding:
    """Report whether an undisturbed run agrees with the reference. `remedy` is for the case that it does not."""
    if run.error is not None:
        return Finding("FAIL", subject, run.error)
    for lost in run.of_kind("actor_lost"):
        text = f"{lost['name']} was lost, though the check did not kill it: {lost['cause']}"
        return Finding("FAIL", subject, text, "Ray's logs on its node may say why.")
    agrees, text = _compare(run, reference)
    return Finding("ok", subject, text) if agrees else Finding("FAIL", subject, text, remedy)


def judge_recovery(run: Outcome, reference: Outcome) -> Finding:
    """Report whether a run lost the trainer that was killed, went on, and still agrees with the reference."""
    kills, losses = run.of_kind("killed"), run.of_kind("actor_lost")
    if run.error is not None:
        return Finding("FAIL", "Recovery", f"the job did not survive the kill of {_VICTIM}: {run.error}")
    after = run.events[len(run.until("actor_lost").events) :]
    since = Outcome(list(dropwhile(lambda each: each["event"] != "actor_ready" or each["name"] != _VICTIM, after)))
    if not kills or not since.of_kind("step"):
        return Finding("FAIL", "Recovery", f"no replacement of {_VICTIM} took part in training", _REPORT_IT)
    if len(losses) > 1:
        text = f"the kill of {_VICTIM} also cost {losses[1]['name']}: {losses[1]['cause']}"
        return Finding("FAIL", "Recovery", text, "Ray's logs on its node may say why.")
    agrees, text = _compare(run, reference)
    pause_s = since.events[0]["time"] - kills[0]["time"]
    text = f"{_VICTIM} was killed after step {kills[0]['step']} and replaced in {pause_s:.1f} s; {text}"
    return Finding("ok", "Recovery", text) if agrees else Finding("FAIL", "Recovery", text, _REPORT_IT)


def judge_kernels(run: Outcome) -> Finding:
    """Report whether every trainer of a finished run sampled on its device, and with which kernels."""
    trainers = [each for event in run.of_kind("kernels")[-1:] for each in event["trainers"]]
    if not trainers or any(each["graph_on"] != "device" for each in trainers):
        return Finding("FAIL", "Kernels", "a trainer did not sample on its device, so that is unchecked", _REPORT_IT)
    if reasons := [each["why_torch"] for each in trainers if each["why_torch"]]:
        text = f"{len(reasons)} of {len(trainers)} trainers used torch's operations: {excerpt(reasons[0], 500)}"
        remedy = "That is correct, but slower. Triton needs a C compiler and Python's headers on each node."
        return Finding("note", "Kernels", text, remedy)
    names = sorted({name for each in trainers for name in each["triton"]})
    return Finding("ok", "Kernels", f"Triton's {listing(names)}" if names else "torch's operations, as usual on CPUs")


def _compare(run: Outcome, reference: Outcome) -> tuple[bool, str]:
    """Tell whether a run's losses, and its predictions if it has any, are within the tolerances, and describe them."""
    expected, steps = {each["step"]: each["loss"] for each in reference.of_kind("step")}, run.of_kind("step")
    done = {each["step"] for each in steps}
    if not done or not done <= expected.keys() or (run.scores is not None and done != expected.keys()):
        return False, f"it made {counted(len(done), 'step')}, and the reference {len(expected)}"
    gaps = [("losses", np.max([abs(each["loss"] - expected[each["step"]]) for each in steps]), LOSS_TOLERANCE)]
    if run.scores is not None:
        gaps.append(("predictions", np.abs(run.scores - reference.scores).max(), SCORE_TOLERANCE))
    figures = " and ".join(f"{gap:.1g} in the {name} (at most {most:g})" for name, gap, most in gaps)
    work = f"{counted(len(done), 'step')} on {counted(steps[-1]['trainers'], 'trainer')}"
    return all(gap <= most for _, gap, most in gaps), f"{work} differ from the reference by {figures}"
