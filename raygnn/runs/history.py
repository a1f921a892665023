"""How far a run has come, and what it has measured on the way. A checkpoint holds it beside the weights."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from raygnn.sampling.schedule.steps import Schedule, Step, StepRange
from raygnn.tasks.metrics import Evaluator, MetricState


@dataclass(frozen=True)
class SplitProgress:
    """Some steps of one split."""

    metric_state: MetricState = field(default_factory=MetricState)
    seconds: float = 0.0
    remote_bytes: int = 0
    compute_s: float = 0.0

    def __add__(self, other: "SplitProgress") -> "SplitProgress":
        return SplitProgress(**{name: value + getattr(other, name) for name, value in vars(self).items()})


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
    train: SplitProgress = field(default_factory=SplitProgress)
    val: SplitProgress = field(default_factory=SplitProgress)
    validated: int = 0
    """Of the steps that are `done`."""

    @property
    def position(self) -> tuple[int, int]:
        return len(self.epochs), self.done

    def after(self, step: Step, split_progress: SplitProgress, schedule: Schedule, evaluator: Evaluator) -> "History":
        """`step` is the next on the agenda."""
        if step.learns:
            later = replace(self, steps=self.steps + 1, done=self.done + 1, train=self.train + split_progress)
        else:
            later = replace(self, done=self.done + 1, val=self.val + split_progress, validated=self.validated + 1)
        return later._closed(evaluator) if later.done == schedule.count("train") + schedule.count("val") else later

    def savable(self) -> "History":
        """A validation holds numbers for each seed, so one that is under way is not saved, and begins again."""
        return replace(self, done=self.done - self.validated, val=SplitProgress(), validated=0)

    def step_range(self, schedule: Schedule) -> StepRange:
        """What is left of training."""
        return StepRange(epochs=range(len(self.epochs), schedule.epochs), done=self.done)

    def out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and len(self.epochs) - self.best_epoch >= patience

    def to_dict(self) -> dict[str, Any]:
        assert not self.validated
        train = asdict(self.train)
        sums = train.pop("metric_state")
        train["tally"] = {"seeds": sums["seeds"], "loss": sums["loss"]}  # The key in a checkpoint's format.
        return {name: getattr(self, name) for name in ("epochs", "best_epoch", "steps", "done")} | {"train": train}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "History":
        stored = dict(values["train"])
        train = SplitProgress(MetricState(**stored.pop("tally")), **stored)
        return cls(tuple(values["epochs"]), values["best_epoch"], values["steps"], values["done"], train)

    def _closed(self, evaluator: Evaluator) -> "History":
        number, val = len(self.epochs) + 1, evaluator.metrics(self.val.metric_state)
        record = {
            "epoch": number,
            "loss": self.train.metric_state.mean_loss,
            "train_s": self.train.seconds,
            "compute_s": self.train.compute_s,
            "val_s": self.val.seconds,
            "remote_bytes": self.train.remote_bytes,
            "val": val,
        }
        is_best = number == 1 or evaluator.beats(val, self.epochs[self.best_epoch - 1]["val"])
        return History((*self.epochs, record), number if is_best else self.best_epoch, self.steps)
