"""Reserves placement groups, starts actors in them, and takes both away again."""

import functools
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raygnn.runtime.calls import Deadline, Failure, answer
from raygnn.runtime.managed import Ready, managed
from raygnn.spec.errors import listing

_EXIT_PATIENCE_S = 10


@dataclass(frozen=True)
class Member:
    name: str
    group: str
    cls: type
    args: tuple[Any, ...]
    node_id: str
    cpus: float
    gpus: int = 0


class Launch:
    def __init__(self, prefix: str, deadline: Deadline) -> None:
        self._prefix, self._deadline = prefix, deadline
        self._groups: list[Any] = []
        self._pending: dict[ray.ObjectRef, Member] = {}
        self.actors: dict[str, Any] = {}

    def add(self, members: Sequence[Member]) -> None:
        pending = self._pending
        for name in dict.fromkeys(member.group for member in members):
            inside = [member for member in members if member.group == name]
            group = placement_group(
                [{"CPU": member.cpus, "GPU": member.gpus} for member in inside],
                name=f"{self._prefix} {name}",
                bundle_label_selector=[{"ray.io/node-id": member.node_id} for member in inside],
            )
            self._groups.append(group)
            for index, member in enumerate(inside):
                options = managed(member.cls).options(
                    name=f"{self._prefix} {member.name}",
                    num_cpus=member.cpus,
                    num_gpus=member.gpus,
                    max_restarts=0,
                    scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
                )
                self.actors[member.name] = options.remote(member.name, *member.args)
                pending[self.actors[member.name].raygnn_ready.remote()] = member

    def wait(self, on_ready: Callable[[Member, Ready], None]) -> None:
        pending = self._pending
        end = time.monotonic() + self._deadline.seconds
        while pending:
            done, _ = ray.wait(list(pending), timeout=max(0, end - time.monotonic()))
            if not done:
                raise self._deadline.passed(f"{listing(member.name for member in pending.values())} to start")
            member = pending.pop(done[0])
            on_ready(member, answer(member.name, done[0], "start", self._deadline))

    def close(self) -> None:
        with suppress(RayError):
            for actor in reversed(self.actors.values()):
                ray.kill(actor)
            for group in self._groups:
                remove_placement_group(group)
