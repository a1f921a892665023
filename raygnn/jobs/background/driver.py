"""The driver of a background run: it trains as `raygnn.train` does, and sends events to the caller."""

from raygnn.jobs.background.channel import EventSender
from raygnn.jobs.execution import execute
from raygnn.jobs.job import Job
from raygnn.reporting.progress import Display
from raygnn.telemetry.events import Event, EventLog


def train_for_caller(job: Job, overwrite: bool, sender: EventSender) -> None:
    def forward(event: Event) -> None:
        if event["event"] == "run_folder":
            sender.send("run_folder", path=event["path"])

    with Display() as display, (events := EventLog(display.show)).also_to(forward):
        path = execute(job, overwrite, events)
    sender.send("finished", path=str(path))
