"""The driver of a background run: it trains as `raygnn.train` does, and sends events to the caller."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raygnn.jobs.background.channel import EventSender
from raygnn.jobs.background.objects import OBJECTS_VARIABLE, read_job_with_objects
from raygnn.jobs.background.offer import result_checksum
from raygnn.jobs.execution import execute
from raygnn.jobs.job import Job, read_job
from raygnn.reporting.progress import Display
from raygnn.spec.fields import given_location
from raygnn.telemetry.events import Event, EventLog


def train_submitted(file: Path, overrides: Mapping[str, Any], overwrite: bool, sender: EventSender) -> None:
    """Run the job that `raygnn submit` or `raygnn.start` sent to this cluster."""
    objects = os.environ.pop(OBJECTS_VARIABLE, None)
    job = read_job_with_objects(file, overrides, file.with_name(objects)) if objects else read_job(file, overrides, {})
    train_for_caller(job, overwrite, sender)


def train_for_caller(job: Job, overwrite: bool, sender: EventSender) -> None:
    begun: list[str] = []

    def forward(event: Event) -> None:
        if event["event"] == "run_folder":
            begun.append(event["path"])
            sender.send("run_folder", path=event["path"])

    try:
        with Display() as display, (events := EventLog(display.show)).also_to(forward):
            path = execute(job, overwrite, events)
    except BaseException:
        if begun:
            sender.send("unfinished", path=begun[0], result=result_checksum(given_location(begun[0])))
        raise
    sender.send("finished", path=str(path), result=result_checksum(path))
