"""A run's events as TensorBoard's scalars."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

from raygnn.runs.events import Event, EventLog
from raygnn.spec.errors import InputError


def check_installed() -> None:
    if find_spec("tensorboard") is None:
        raise InputError("tensorboard: the package is not installed. Run pip install tensorboard, or remove the key")


@contextmanager
def logging_to(folder: Path, events: EventLog) -> Iterator[None]:
    from tensorboard.summary import Writer

    step = 0

    def write(event: Event) -> None:
        nonlocal step
        step = event["step"] if event["event"] in ("step", "resumed", "rolled_back") else step
        for tag, value in _scalars(event).items():
            writer.add_scalar(tag, value, step, wall_time=event["time"])
        if event["event"] == "timing":
            writer.flush()

    with closing(Writer(str(folder))) as writer, events.also_to(write):
        yield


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
