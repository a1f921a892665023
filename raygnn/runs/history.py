"""`History`: how far training has come, and each epoch's metrics. A checkpoint stores it beside the weights."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from raygnn.sampling.schedule.steps import Schedule, Step, StepRange
from raygnn.tasks.metrics import Evaluator, MetricState


@dataclass(frozen=True)
class SplitProgress:
    """Totals over some steps of one split: the metrics' state, the time, and the bytes fetched from other nodes."""

    metric_state: MetricState = field(default_factory=MetricState)
    seconds: float = 0.0
    remote_bytes: int = 0
    compute_s: float = 0.0

    def __add__(self, other: "SplitProgress") -> "SplitProgress":
        return SplitProgress(**{name: value + getattr(other, name) for name, value in vars(self).items()})


@dataclass(frozen=True)
class History:
    """An immutable record of the steps that are committed. `after` returns the record with one step more."""

    epochs: tuple[dict[str, Any], ...] = ()
    """The finished epochs, as `result.json` lists them."""
    best_epoch: int = 0
    """The epoch with the best validation metric, counted from 1."""
    steps: int = 0
    """The number of optimiser updates."""
    done: int = 0
    """The number of training and validation steps that the current epoch has done."""
    train: SplitProgress = field(default_factory=SplitProgress)
    val: SplitProgress = field(default_factory=SplitProgress)
    validated: int = 0
    """How many of the `done` steps are validation steps."""

    @property
    def position(self) -> tuple[int, int]:
        return len(self.epochs), self.done

    def next_step(self, schedule: Schedule) -> Step | None:
        """Return the only step that may be committed next, or None after the last epoch."""
        if len(self.epochs) >= schedule.epochs:
            return None
        if self.done < schedule.count("train"):
            return Step("train", self.done, len(self.epochs))
        return Step("val", self.done - schedule.count("train"))

    def after(self, step: Step, split_progress: SplitProgress, schedule: Schedule, evaluator: Evaluator) -> "History":
        """Return the history with `step` added. The caller has checked that it is `next_step`."""
        if step.learns:
            later = replace(self, steps=self.steps + 1, done=self.done + 1, train=self.train + split_progress)
        else:
            later = replace(self, done=self.done + 1, val=self.val + split_progress, validated=self.validated + 1)
        ends_epoch = later.done == schedule.count("train") + schedule.count("val")
        return later._with_epoch_finished(evaluator) if ends_epoch else later

    def savable(self) -> "History":
        """Return the history without any unfinished validation, which a resumed run then starts again.

        A validation's state has numbers for every seed, which is too much for a checkpoint.
        """
        return replace(self, done=self.done - self.validated, val=SplitProgress(), validated=0)

    def step_range(self, schedule: Schedule) -> StepRange:
        """Return the steps that are left of training."""
        return StepRange(epochs=range(len(self.epochs), schedule.epochs), done=self.done)

    def out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and len(self.epochs) - self.best_epoch >= patience

    def to_dict(self) -> dict[str, Any]:
        assert not self.validated
        train = asdict(self.train)
        sums = train.pop("metric_state")
        train["tally"] = {"seeds": sums["seeds"], "loss": sums["loss"]}  # "tally" is the stored key.
        return {name: getattr(self, name) for name in ("epochs", "best_epoch", "steps", "done")} | {"train": train}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "History":
        stored = dict(values["train"])
        train = SplitProgress(MetricState(**stored.pop("tally")), **stored)
        return cls(tuple(values["epochs"]), values["best_epoch"], values["steps"], values["done"], train)

    def _with_epoch_finished(self, evaluator: Evaluator) -> "History":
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
