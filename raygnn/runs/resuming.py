"""What a job does about the run that it finds in its output."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from raygnn.runs.checkpoints import Checkpoint
from raygnn.spec.errors import InputError, counted

EPOCHS = "training.epochs"


@dataclass(frozen=True)
class Verdict:
    """By default the job starts afresh."""

    finished: bool = False
    resumes: dict[str, Any] | None = None
    checkpoint: Checkpoint | None = None


def judge(
    place: object,
    result: Mapping[str, Any],
    job: Mapping[str, Any],
    latest: Callable[[], Checkpoint | None],
    *,
    overwrite: bool,
) -> Verdict:
    """`result` is the earlier run's. Raise if starting would destroy work that the user has not given up."""
    recorded, job = result["identity"], json.loads(json.dumps(dict(job)))
    # Keys that a later release adds are missing from an older record, and do not make it another job.
    changes = {
        key: key if key.startswith("the ") else f"{key} (was {_shown(recorded[key])}, now {_shown(value)})"
        for key, value in job.items()
        if key in recorded and value not in ("auto", recorded[key])
    }
    if result["status"] == "succeeded":
        if overwrite or not changes:
            return Verdict(finished=not overwrite)
        held = "a finished run"
        if changes.keys() == {EPOCHS} and job[EPOCHS] > recorded[EPOCHS]:
            if (checkpoint := latest()) is not None:
                return Verdict(resumes=recorded, checkpoint=checkpoint)
            changes[EPOCHS] += ", and has no checkpoint to go on from"
    else:
        if (overwrite and changes.keys() - {EPOCHS}) or (checkpoint := latest()) is None:
            return Verdict()
        held = "the checkpoints of an unfinished run"
        begun = len(checkpoint.history["epochs"]) + (checkpoint.history["done"] > 0)
        if EPOCHS in changes and job[EPOCHS] < begun:
            changes[EPOCHS] = f"{EPOCHS} (was {recorded[EPOCHS]}, now {job[EPOCHS]}; {counted(begun, 'epoch')} begun)"
        else:
            changes.pop(EPOCHS, None)
        if not changes:
            return Verdict(resumes=recorded, checkpoint=checkpoint)
        if overwrite:
            return Verdict()
    raise InputError(
        f"output: {place} holds {held} of another job, which differs in {', '.join(changes.values())}. "
        "Choose another output, or pass --overwrite (overwrite=True in Python)"
    )


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
