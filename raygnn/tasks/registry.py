"""Find the class that implements a task. Its module is imported on first use."""

from pkgutil import resolve_name

from raygnn.graph.format.manifest import Targets
from raygnn.spec.errors import InputError
from raygnn.spec.task import LABEL_TYPES, TASKS
from raygnn.tasks.base import BaseTask


def task_for(name: str, targets: Targets) -> BaseTask:
    """Return the task that `task.name` stands for, on the labels of one store."""
    if name not in TASKS:
        raise InputError(f"This release of raygnn has no task {name!r}. Use the one that the run was trained with")
    if (path := TASKS[name].implementations.get(targets.kind)) is None:
        raise InputError(
            f"task.name: {name} does not take {LABEL_TYPES[targets.kind]}, which this graph has. Choose {targets.task}"
        )
    task: BaseTask = resolve_name(path)(targets)
    return task


def task_class(name: str) -> type[BaseTask] | None:
    """Return a task's first class, for code that has no store at hand. Return None for an unknown name."""
    return resolve_name(next(iter(TASKS[name].implementations.values()))) if name in TASKS else None
