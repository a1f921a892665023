"""One cast of actors at work together, from their introduction until one is lost or the cast changes."""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import ray

from raygnn.learning.metrics import merged
from raygnn.planning.roster import Cast, Member
from raygnn.runs.history import Stretch
from raygnn.runtime.calls import Deadline, answers
from raygnn.runtime.crew import Crew
from raygnn.runtime.graph_actors import GraphAccess
from raygnn.sampling.metering import Usage
from raygnn.sampling.schedule import Step
from raygnn.spec.errors import Fault
from raygnn.training.messages import MOST_STEPS_QUEUED, Rendezvous

# Enough is queued that trainers never wait for the driver, and no more, since a resize waits for all of it.
_LEAST_STEPS_QUEUED, _QUEUED_S = 2, 0.25


@dataclass(frozen=True)
class Done:
    step: Step
    stretch: Stretch
    usages: list[Usage]
    """By rank."""
    state: ray.ObjectRef | None
    """A trainer's state just after this step, if that was asked for."""


class Generation:
    def __init__(self, number: int, cast: Cast, crew: Crew, tend: Callable[[], None]) -> None:
        self.cast, self.number, self._crew, self._tend = cast, number, crew, tend
        self._gates = {member.node_id: crew.launch.sites[member.node_id].gate for member in cast.trainers}
        self._version, self._step_s = crew.version, math.inf

    def form(self) -> None:
        """The light phase of a start. Its deadline starts only now, however long any actor took to load."""
        crew, cast = self._crew, self.cast
        self.connect()
        (place,) = self.tell(cast.trainers[:1], "meeting_place", len(self._gates) == 1)
        rendezvous = Rendezvous(place, self.number, len(cast.trainers), crew.deadlines.rendezvous.seconds)
        joining = {each.name: crew.actor(each).join.remote(rendezvous, rank) for rank, each in enumerate(cast.trainers)}
        self.wait(joining, "join the other trainers", crew.deadlines.rendezvous)

    def connect(self) -> None:
        """Tell samplers and trainers how to reach the graph."""
        crew, cast = self._crew, self.cast
        partitions, store = [crew.actor(member) for member in cast.partitions], crew.actor(cast.store)
        for member, actor in zip(cast.partitions, partitions, strict=True):
            if self._gates.keys() - {member.node_id}:
                actor.serve.remote(crew.plans[member.node_id].tuning.features_on_disk)
        holders = {each[0].node_id: each[0] for each in reversed(cast.samplers)}
        access = crew.roles.access(store)
        asked = {
            each.name: crew.actor(each).node_arrays.remote(access, crew.roles.neighbours(crew.plans[node_id]))
            for node_id, each in holders.items()
        }
        shared = dict(zip(holders, self.wait(asked, "copy the seeds", crew.deadlines.starting), strict=True))
        arrays = self.tell(cast.partitions, "arrays", slow=True)
        calls: dict[str, ray.ObjectRef] = {}
        for trainer, samplers in zip(cast.trainers, cast.samplers, strict=True):
            node_id, setup = trainer.node_id, crew.roles.setup
            plan, gate = crew.plans[node_id], self._gates[node_id]
            local = {index: arrays[index] for index, each in enumerate(cast.partitions) if each.node_id == node_id}
            on_disk, deadline = plan.tuning.features_on_disk, crew.deadlines.stepping
            graph = GraphAccess(
                setup.manifest, local, shared[node_id], partitions, on_disk, deadline, gate, self.number
            )
            handles = {sampler.name: crew.actor(sampler) for sampler in samplers}
            calls |= self.call(samplers, "connect", graph, setup.schedule)
            calls |= self.call([trainer], "connect", graph, handles, store, plan.tuning, plan.threads)
        self.wait(calls, "connect")

    def run(
        self,
        steps: Iterator[Step],
        *,
        until: Callable[[], bool],
        state_after: Callable[[Step], bool] = lambda step: False,
        save_scores_of: Collection[str] = (),
    ) -> Iterator[Done]:
        """Yield each step when every trainer has finished it. None is begun once `until` holds.

        Learned embeddings must be saved as they are just after a step, so there none is begun before that is yielded.
        """
        pauses = any(self._crew.roles.setup.learned.widths)
        queued: deque[tuple[Step, dict[str, ray.ObjectRef], ray.ObjectRef | None]] = deque()
        trainers, last_at = self.cast.trainers, time.monotonic()
        while True:
            self.check()
            depth = min(MOST_STEPS_QUEUED, _LEAST_STEPS_QUEUED + int(_QUEUED_S / self._step_s))
            while len(queued) < depth and not (pauses and queued and queued[-1][2] is not None):
                if until() or (step := next(steps, None)) is None:
                    break
                calls = self.call(trainers, "run", step, step.split in save_scores_of)
                queued.append(
                    (step, calls, self._crew.actor(trainers[0]).state.remote() if state_after(step) else None)
                )
            if not queued:
                return
            step, calls, state = queued.popleft()
            reports = self.wait(calls, f"finish {self._name(step)}")
            tally = merged([each for report in reports[: 1 if step.learns else None] for each in report.tallies])
            seconds, last_at = (now := time.monotonic()) - last_at, now
            self._step_s = max(1e-6, seconds if math.isinf(self._step_s) else 0.8 * self._step_s + 0.2 * seconds)
            usages = [each.usage for each in reports]
            compute_s = fmean(each.counts.get("compute_s", 0) for each in usages)
            yield Done(
                step, Stretch(tally, seconds, sum(each.remote_bytes for each in usages), compute_s), usages, state
            )

    def end(self) -> None:
        """Release the actors that wait for one that is lost."""
        for gate in self._gates.values():
            gate.end_generation.remote(self.number)

    def call(self, members: Iterable[Member], method: str, *args: Any) -> dict[str, ray.ObjectRef]:
        return {member.name: getattr(self._crew.actor(member), method).remote(*args) for member in members}

    def tell(self, members: Iterable[Member], method: str, *args: Any, slow: bool = False) -> list[Any]:
        deadline = self._crew.deadlines.starting if slow else None
        return self.wait(self.call(members, method, *args), f"answer ({method})", deadline)

    def wait(self, calls: Mapping[str, ray.ObjectRef], doing: str, deadline: Deadline | None = None) -> list[Any]:
        return answers(calls, doing, deadline or self._crew.deadlines.stepping, self.check, self._idle_s)

    def _idle_s(self) -> float:
        calls = {f"the gate on node {node_id}": gate.idle_s.remote() for node_id, gate in self._gates.items()}
        return float(min(answers(calls, "answer", self._crew.deadlines.heartbeat, self.check)))

    def check(self) -> None:
        self._tend()
        crew = self._crew
        if crew.version != self._version:
            self._version = crew.version
            for member in self.cast.members:
                crew.actor(member)
            if any(crew.launch.sites[node_id].gate is not gate for node_id, gate in self._gates.items()):
                raise Fault("Lost a node's gate")

    def _name(self, step: Step) -> str:
        if step.learns:
            return f"step {self._crew.roles.setup.schedule.number(step)}"
        return f"batch {step.index + 1} of the {step.split} split"
