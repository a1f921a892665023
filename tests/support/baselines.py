"""A store's baselines, without a job."""

from raygnn.jobs.checks.baselines import Baselines
from raygnn.spec.task import Task
from raygnn.tasks.metrics import Evaluator
from tests.support.ranks import setup_for


def computed(store, task=None, functions=None):
    """`functions` has the user's metrics that `task` names."""
    task = {key: value for key, value in (task or {}).items() if key != "labels"}
    options, schedule = Task.model_validate(task), setup_for(store, task=task | {"metric": []}).schedule
    evaluator = Evaluator.of(options, store.manifest.targets, (functions or {}).get)
    return Baselines.of(evaluator, options, store.path, store.manifest, schedule, stronger=True)


def baselines_of(store, task=None, functions=None):
    return computed(store, task, functions).metrics
