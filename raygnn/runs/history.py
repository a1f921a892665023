"""How far a run has come, and what it has measured on the way. A checkpoint holds it beside the weights."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from raygnn.learning.metrics import Tally, beats
from raygnn.sampling.schedule import Agenda, Schedule, Step


@dataclass(frozen=True)
class Stretch:
    """Some steps of one split."""

    tally: Tally = field(default_factory=Tally)
    seconds: float = 0.0
    remote_bytes: int = 0
    compute_s: float = 0.0

    def __add__(self, other: "Stretch") -> "Stretch":
        return Stretch(**{name: value + getattr(other, name) for name, value in vars(self).items()})


@dataclass(frozen=True)
class History:
    epochs: tuple[dict[str, Any], ...] = ()
    """The finished ones, as `result.json` lists them."""
    best_epoch: int = 0
    """Counted from 1."""
    steps: int = 0
    """Optimiser updates."""
    done: int = 0
    """Training and validation steps of the epoch in progress."""
    train: Stretch = field(default_factory=Stretch)
    val: Stretch = field(default_factory=Stretch)

    @property
    def position(self) -> tuple[int, int]:
        return len(self.epochs), self.done

    def after(self, step: Step, stretch: Stretch, schedule: Schedule) -> "History":
        """`step` is the next on the agenda."""
        train, val = (self.train + stretch, self.val) if step.learns else (self.train, self.val + stretch)
        later = replace(self, steps=self.steps + step.learns, done=self.done + 1, train=train, val=val)
        return later._closed() if later.done == schedule.count("train") + schedule.count("val") else later

    def agenda(self, schedule: Schedule) -> Agenda:
        """What is left of training."""
        return Agenda(epochs=range(len(self.epochs), schedule.epochs), done=self.done)

    def out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and len(self.epochs) - self.best_epoch >= patience

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "History":
        train, val = (Stretch(**each | {"tally": Tally(**each["tally"])}) for each in (values["train"], values["val"]))
        return cls(tuple(values["epochs"]), values["best_epoch"], values["steps"], values["done"], train, val)

    def _closed(self) -> "History":
        number, val = len(self.epochs) + 1, self.val.tally.metrics()
        record = {
            "epoch": number,
            "loss": self.train.tally.mean_loss,
            "train_s": self.train.seconds,
            "compute_s": self.train.compute_s,
            "val_s": self.val.seconds,
            "remote_bytes": self.train.remote_bytes,
            "val": val,
        }
        is_best = number == 1 or beats(val, self.epochs[self.best_epoch - 1]["val"])
        return History((*self.epochs, record), number if is_best else self.best_epoch, self.steps)
