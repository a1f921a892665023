"""Make the bar of tasks on a job's page show how much of the training is done.

Ray counts only the tasks that have been submitted, so a bar of a job's real calls is always nearly full. Those calls
are therefore kept out of it. Instead, a node agent is given a task for each percent of the steps when training starts.
"""

import asyncio
from typing import Any

import ray

from raygnn.telemetry.events import Event

_TASKS, _CATCH_UP_S = 100, 2


class PercentTasks:
    """The actor's side: a task for each percent, which ends once the driver has said that it is done."""

    def __init__(self) -> None:
        self._percent, self._rose = 0, asyncio.Event()

    async def reach_percent(self, percent: int) -> None:
        self._percent = max(self._percent, percent)
        self._rose.set()

    async def wait_for_percent(self, percent: int, after: None = None) -> None:
        """`after` is the result of the task before, so that Ray shows only one as running."""
        while self._percent < percent:
            self._rose.clear()
            await self._rose.wait()


class TaskBar:
    """The driver's side. Pass `record` to an `EventLog` as a listener."""

    def __init__(self) -> None:
        self._actor: Any = None
        self._place: object = None
        self._last: list[ray.ObjectRef] = []  # the last task, if there is one
        self._steps = self._step = self._percent = 0

    def offer(self, actor: Any, place: object) -> None:
        """Offer an actor with the methods of `PercentTasks`. The first is used, and then any that takes its `place`."""
        if self._actor is None or place is self._place:
            self._actor, self._place = actor, place
            if self._steps:
                self._submit(self._percent + 1)

    def record(self, event: Event) -> None:
        if self._actor is None:
            return
        match event["event"]:
            case "resumed":
                self._step = event["step"]
            case "training_started":
                self._steps = event["steps"]
                self._submit(1)
                self._reach(self._step)
            case "step":
                self._reach(event["step"])
            case "trained":  # Training may have stopped early.
                self._reach(self._steps)
                ray.wait(self._last, timeout=_CATCH_UP_S)  # Tasks that the agent's end cuts off would show as failed.

    def _submit(self, first: int) -> None:
        task = self._actor.wait_for_percent.options(name="percent of training", enable_task_events=True)
        self._last = []
        for percent in range(first, _TASKS + 1):
            self._last = [task.remote(percent, *self._last)]

    def _reach(self, step: int) -> None:
        if self._steps and (percent := _TASKS * step // self._steps) > self._percent:
            self._percent = percent
            self._actor.reach_percent.remote(percent)
