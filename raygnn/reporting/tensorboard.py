"""Writes a run's loss, metrics and timings as TensorBoard scalars."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

from raygnn.spec.errors import InputError
from raygnn.telemetry.events import Event, EventLog


def check_installed() -> None:
    if find_spec("tensorboard") is None:
        raise InputError("tensorboard: the package is not installed. Run pip install tensorboard, or remove the key")


@contextmanager
def logging_to(folder: Path, events: EventLog) -> Iterator[None]:
    """Log `events` to `folder` inside a `with` block. If a write fails, warn once and let the run go on."""
    from tensorboard.summary import Writer

    step, has_failed, writer = 0, False, Writer(str(folder))

    def write(event: Event) -> None:
        nonlocal step, has_failed
        if has_failed:
            return
        step = event["step"] if event["event"] in ("step", "resumed", "rolled_back") else step
        try:
            for tag, value in _scalars(event).items():
                writer.add_scalar(tag, value, step, wall_time=event["time"])
            if event["event"] == "timing":
                writer.flush()
        except Exception as error:
            has_failed = True
            events.say(f"Warning: nothing more is logged for TensorBoard in {folder}: {error}")

    try:
        with events.also_to(write):
            yield
    finally:
        with suppress(Exception):
            writer.close()


def _scalars(event: Event) -> dict[str, float]:
    match event["event"]:
        case "step":
            return {"train/loss": event["loss"], "train/trainers": event["trainers"]}
        case "epoch":
            return {f"val/{name}": value for name, value in event["val"].items()}
        case "timing" if not event["warm_up"]:
            ranks = [rank["seconds"] for rank in event["ranks"]]
            return {"train/seeds_per_second": event["seeds"] / event["wall_s"]} | {
                f"step_seconds/{phase}": fmean(rank.get(phase, 0) for rank in ranks) / event["steps"]
                for phase in set().union(*ranks)
            }
    return {}
