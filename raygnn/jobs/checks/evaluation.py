"""Decide how a run will be evaluated, and tell the user. This happens once there is a store, before training."""

from dataclasses import dataclass
from typing import Any

from raygnn.graph.format.manifest import Manifest, Targets
from raygnn.jobs.checks.baselines import Baselines
from raygnn.jobs.job import Job
from raygnn.sampling.schedule.steps import Schedule
from raygnn.spec.errors import InputError, counted, listing
from raygnn.spec.task import Task
from raygnn.storage.folders import Location
from raygnn.tasks.metrics import Evaluator
from raygnn.tasks.ranks import with_cutoff
from raygnn.tasks.registry import task_for


@dataclass(frozen=True)
class EvaluationSetup:
    """A job's evaluator and baselines, with the checks and the notes that follow from them."""

    task: Task
    manifest: Manifest
    evaluator: Evaluator
    baselines: Baselines

    @classmethod
    def of(
        cls, job: Job, store: Location, manifest: Manifest, schedule: Schedule, defaults: int, *, is_final: bool
    ) -> "EvaluationSetup":
        """Build the evaluator and compute the baselines. `defaults` is the revision of the run's default settings.

        Unless the run `is_final`, and so ends with a result, it gets only the trivial baseline.
        """
        task = _with_inherited_defaults(job, manifest.targets, defaults)
        evaluator = Evaluator.of(task, manifest.targets, lambda path: job.user_functions[path].given)
        baselines = Baselines.of(evaluator, task, store, manifest, schedule, stronger=is_final)
        return cls(job.spec.task, manifest, evaluator, baselines)

    @property
    def positive(self) -> Any:
        """The positive class as the labels have it, or None unless there are two classes."""
        return None if self.evaluator.positive is None else self.manifest.targets.classes[self.evaluator.positive]

    def check(self) -> None:
        """Refuse a first `task.metric` that cannot pick the best epoch, since it is undefined or always 1."""
        if not (self.task.metric and self.manifest.targets.size("val")):
            return
        if (name := self.evaluator.names[0]) in self._undefined("val"):
            raise InputError(
                f"task.metric: {name} cannot pick the best epoch, since {self._why_undefined('val')}. Change "
                "graph.split, or choose another metric, such as loss"
            )
        if name in self._always_one():
            raise InputError(
                f"task.metric: {name} cannot pick the best epoch. It is 1 for any model, since links have only "
                f"{counted(self._candidates, 'possible target')}. Choose mrr, or a lower K here and in task.k"
            )

    def notes(self) -> list[str]:
        """Return what the user needs to know to read the scores."""
        targets, task, notes = self.manifest.targets, self.task, []
        if self.evaluator.positive is not None:
            share, first = targets.mean[self.evaluator.positive], self.evaluator.names[0]
            notes.append(
                f"The positive class is {self.positive!r}, with {100 * share:.3g}% of the training rows."
                + " task.positive changes that." * (task.positive is None)
            )
            if not task.metric and first != "accuracy" and targets.size("val") and first not in self._undefined("val"):
                notes.append(f"One class is rare, so {first} picks the best epoch. task.metric changes that.")
        if task.balance or task.class_weights is not None:
            key = "balance" if task.balance else "class_weights"
            notes.append(f"Scores are probabilities for the mix of classes that task.{key} makes, not for the data's.")
        if note := self.evaluator.task.scores_note:
            notes.append(note)
        if not targets.size("val"):
            notes.append("There is no validation split, so the last epoch's model is kept.")
        for split in ("val", "test"):
            if names := self._undefined(split):
                picks = " The loss picks the best epoch." * (split == "val" and self.evaluator.names[0] in names)
                notes.append(f"There is no {split} {' or '.join(names)}, since {self._why_undefined(split)}.{picks}")
        if names := self._always_one():
            notes.append(f"With {counted(self._candidates, 'possible target')}, any model has 1 for {listing(names)}.")
        return notes + self.baselines.notes

    def recorded(self) -> dict[str, Any]:
        """Return the keys of result.json that say what the metrics mean."""
        targets = self.manifest.targets
        return {
            "task": self.task.name,
            "metric": self.evaluator.names[0],
            "minimize": self.evaluator.minimize,
            "positive": self.positive,
            "transform": targets.transform,
            "split_sizes": {split: targets.size(split) for split in ("train", "val", "test")},
            "baselines": self.baselines.metrics,
        }

    @property
    def _candidates(self) -> int:
        """The largest number of nodes that a link's target is ranked among."""
        types = self.manifest.targets.node_types
        return self.manifest.node_types[types[-1]].count - (len(types) == 1)

    def _always_one(self) -> list[str]:
        """Return the recalls and hits whose K covers all candidates."""
        counts = [self.manifest.node_types[each].count for each in self.manifest.targets.node_types]
        has_more_sources = self.task.rank == "both" and counts[0] > counts[-1]
        most = dict.fromkeys(("recall", "source_recall", "hits"), self._candidates)
        most |= {"hits": counts[0]} if has_more_sources else {}
        cutoffs = filter(None, map(with_cutoff, self.evaluator.names))
        return [f"{kind}@{k}" for kind, k in cutoffs if kind in most and k >= most[kind]]

    def _undefined(self, split: str) -> list[str]:
        """Return the built-in metrics that a split's labels do not define. They are those that its baseline lacks."""
        defined = {*self.baselines.metrics[split], *self.evaluator.own, "loss"}
        return [name for name in self.evaluator.names if name not in defined and self.manifest.targets.size(split)]

    def _why_undefined(self, split: str) -> str:
        return self.evaluator.task.why_undefined(split)


def _with_inherited_defaults(job: Job, targets: Targets, defaults: int) -> Task:
    """Return the `task` section, with the defaults that a binary classifier inherits from an earlier run.

    A run that raygnn 0.1 began keeps its second class as the positive one, and accuracy as its metric. A warm start
    keeps the positive class of the model that it starts from.
    """
    task, changes = job.spec.task, dict[str, Any]()
    if task_for(task.name, targets).positive_class(None) is None:
        return task
    if defaults == 1:
        changes = {"positive": targets.classes[1], "metric": ["accuracy"]}
    elif job.warm_start is not None:
        earlier = job.warm_start.model
        at = task_for(task.name, earlier.trained.targets).positive_class(earlier.settings.get("positive"))
        if at is not None:
            changes = {"positive": targets.classes[at]}
    return task.model_copy(update={key: value for key, value in changes.items() if getattr(task, key) in (None, [])})
