"""Decides what a job does with a run that is already in its output: return it, resume it, replace it or refuse."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from raygnn.runs.checkpoints.files import Checkpoint
from raygnn.spec.defaults.first_release import DEFAULTS
from raygnn.spec.errors import InputError, counted

INPUT, CODE, SOURCES = "the input graph", "the model's code or weights", "the model's source files"
FUNCTIONS = "the model's functions"
EPOCHS, SHARDS, PARTITIONS = "training.epochs", "training.shards", "graph.partitions"
SCHEDULE_EPOCHS = "training.lr_schedule.epochs"
_UNSET = "not set"


@dataclass(frozen=True)
class Identity:
    """The settings, input and code that determine a job's result. Only a job with the same identity resumes a run."""

    keys: Mapping[str, Any]
    """JSON values by dotted key. A key that is left out has the value that raygnn behaved as before it had the key."""
    auto: Mapping[str, Any] = field(default_factory=dict)
    """The value that `auto` was resolved to, by key, where that is known."""
    builder: int = 0
    """The revision of the builder that made the run's store."""
    defaults: int = DEFAULTS
    """The revision of the defaults that the run began under."""
    unknown: frozenset[str] = frozenset()
    """Keys that an old record cannot be compared on."""
    earlier_forms: Mapping[str, Callable[[Any], bool]] = field(default_factory=dict, compare=False)
    """For keys that may have been recorded in another form: a test of whether such a value is this job's."""

    def changes_from(self, recorded: "Identity") -> dict[str, str]:
        """Describe each key in which this job differs from an earlier one."""
        changes = {}
        for key in (key for key in {**self.keys, **recorded.keys} if key not in recorded.unknown):
            was, now = recorded.keys.get(key, _UNSET), self.keys.get(key, _UNSET)
            meanings = [each.auto[key] for each in (recorded, self) if now == "auto" and key in each.auto]
            if was not in (now, *meanings) and not (key in self.earlier_forms and self.earlier_forms[key](was)):
                changes[key] = key if key.startswith("the ") or key in self.earlier_forms else _change(key, was, now)
        return changes


@dataclass(frozen=True)
class ResumeDecision:
    """Whether the job has finished already, or which run and checkpoint it resumes. By default it starts afresh."""

    finished: bool = False
    resumes: Identity | None = None
    checkpoint: Checkpoint | None = None


def decide_resume(
    place: object,
    status: str,
    earlier: Identity,
    identity: Identity,
    latest: Callable[[], Checkpoint | None],
    *,
    overwrite: bool,
) -> ResumeDecision:
    """Compare the job's `identity` with the `earlier` run at `place`, which has this `status`.

    `latest` reads that run's newest checkpoint. Raise `InputError` if starting would destroy another job's results or
    checkpoints, unless `overwrite` allows that.
    """
    recorded, job, changes = earlier.keys, identity.keys, identity.changes_from(earlier)
    if status != "succeeded" or job[EPOCHS] > recorded[EPOCHS]:  # On resuming, `auto` takes the run's value.
        changes = {key: text for key, text in changes.items() if key not in (SHARDS, PARTITIONS) or job[key] != "auto"}
    if status == "succeeded":
        if overwrite or not changes:
            return ResumeDecision(finished=not overwrite)
        contents = "a finished run"
        if changes.keys() == {EPOCHS} and job[EPOCHS] > recorded[EPOCHS]:
            if (checkpoint := latest()) is not None:
                return ResumeDecision(resumes=earlier, checkpoint=checkpoint)
            changes[EPOCHS] += ", and has no checkpoint to go on from"
    elif overwrite and (status == "stopped" or changes.keys() - {EPOCHS}):
        return ResumeDecision()
    elif (checkpoint := latest()) is None:
        if status != "stopped" or not changes:
            return ResumeDecision()
        contents = "a stopped run"
    else:
        contents = "a stopped run" if status == "stopped" else "the checkpoints of an unfinished run"
        begun = len(checkpoint.history["epochs"]) + (checkpoint.history["done"] > 0)
        if EPOCHS in changes and job[EPOCHS] < begun:
            changes[EPOCHS] = f"{EPOCHS} (was {recorded[EPOCHS]}, now {job[EPOCHS]}; {counted(begun, 'epoch')} begun)"
        else:
            changes.pop(EPOCHS, None)
        if not changes:
            return ResumeDecision(resumes=earlier, checkpoint=checkpoint)
        if overwrite:
            return ResumeDecision()
    if changes.keys() - {EPOCHS} == {SCHEDULE_EPOCHS} and job[EPOCHS] != recorded[EPOCHS]:
        raise InputError(_about_the_schedule(f"{place} holds {contents}", recorded, job[EPOCHS]))
    raise InputError(
        f"output: {place} holds {contents} of another job, which differs in {', '.join(changes.values())}. "
        "Choose another output, or pass --overwrite (overwrite=True in Python)"
    )


def _about_the_schedule(holding: str, recorded: Mapping[str, Any], epochs: int) -> str:
    """Return the refusal of other epochs, from which another schedule would follow than the run has had so far."""
    length = recorded[SCHEDULE_EPOCHS]
    reaches_zero = recorded["training.lr_schedule.factor"] == 0 and epochs > length
    keep = "" if reaches_zero else f"Set {SCHEDULE_EPOCHS}={length} to keep that schedule. "
    return (
        f"{EPOCHS}: {holding} whose training.lr_schedule was laid out for {counted(recorded[EPOCHS], 'epoch')}, and "
        f"{epochs} would change the learning rate of the steps that are done. {keep}To go on from its weights with a "
        "new schedule, give it as training.init_from, and choose another output"
    )


def _change(key: str, was: Any, now: Any) -> str:
    return f"{key} (was {_shown(was)}, now {_shown(now)})"


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
