"""Gets a job its store, its cluster and a crew that fits, and learns from what the crew turns out to need."""

import functools
import itertools
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Self, TypeVar

from raygnn.api.fitting import check_fit
from raygnn.api.jobs import Job
from raygnn.api.planning import Planning, sampling_from
from raygnn.graph.dimensions import Dimensions
from raygnn.graph.manifest import Manifest
from raygnn.graph.store import describe
from raygnn.planning.costs import Costs
from raygnn.planning.estimates import Estimates, Measured
from raygnn.planning.nodes import Node, NotYet
from raygnn.planning.plan import Layout
from raygnn.planning.roster import GROWTH_PATIENCE_S, Member, can_begin
from raygnn.planning.team import check_shards, lacking_trainers
from raygnn.runs.destination import Destination
from raygnn.runs.events import EventLog
from raygnn.runtime import cluster, metrics, survey
from raygnn.runtime.calls import Deadlines, answer
from raygnn.runtime.crew import Crew
from raygnn.runtime.demand import Demand, Want, can_grow
from raygnn.runtime.gate import StartDoesNotFit
from raygnn.runtime.generation import Generation
from raygnn.runtime.managed import Ready
from raygnn.runtime.recruiter import Recruiter
from raygnn.runtime.reservations import when_possible
from raygnn.runtime.roles import Roles
from raygnn.runtime.sites import numbered
from raygnn.sources.stores import StoreRequest
from raygnn.spec.errors import Fault, InputError, counted
from raygnn.spec.units import MB, format_size
from raygnn.storage.folders import Location
from raygnn.training.messages import TrainerFacts, TrainerSetup

_Result = TypeVar("_Result")
# Up to this size, Ray moves an object store that /dev/shm cannot hold to disk. Above it, Ray refuses to start.
_LEAST_OBJECT_STORE, _MOST_OBJECT_STORE = 256 * MB, 9000 * MB
_OBJECT_STORE_MARGIN = 4
_START_PERIOD_S = 0.5


class Staffing:
    def __init__(self, job: Job, request: StoreRequest, resumes: Mapping[str, Any] | None, events: EventLog) -> None:
        """A run that `resumes` keeps the shards and partitions that it recorded."""
        self._job, self._spec, self._request, self._events = job, job.spec, request, events
        self._planning, self._deadlines = Planning(job), Deadlines.of(job.spec.resources)
        self._planner = self._planning.planner
        if resumes is not None:
            check_shards(job.spec, resumes["training.shards"])
            self._planner = replace(self._planner, shards=resumes["training.shards"])
            request.partitions = resumes["graph.partitions"]
        self._stack, self._say_once = ExitStack(), functools.cache(events.say)
        self._name = f"{self._spec.name}-{uuid.uuid4().hex[:6]}"
        self._crews = itertools.count(1)
        self._demand: Demand | None = None
        self._can_grow = False
        self._facts: list[tuple[Ready, TrainerFacts]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def reserve(self, inspect: Callable[[Location, Manifest], Manifest] = lambda store, manifest: manifest) -> None:
        """On a machine with no cluster, bad data and a job that cannot fit are found before Ray starts.

        `inspect` may refuse the store, and returns its manifest as the actors are to see it.
        """
        address, say = cluster.existing_cluster(), self._events.say
        if address is None:
            nodes = survey.survey_this_machine(self._spec.resources.local_dir)
            self._planner.check_team(nodes)
        else:
            self._connect(address)
            self._demand, self._can_grow = Demand(self._name, self._spec.resources.placement), can_grow()
            self._stack.callback(self._demand.withdraw)
            nodes = self._when_possible(self._with_team)

        def choose_partitions(graph: Dimensions) -> int:
            partitions = self._request.partitions or self._planner.partitions(nodes, graph)
            if not self._can_grow:
                self._planner.check_structure(nodes, graph, partitions)
            return partitions

        self.store, self.manifest = self._request.obtain(choose_partitions, say)
        self.manifest = inspect(self.store, self.manifest)
        for note in (
            f"The graph has {describe(self.manifest)}",
            *self.manifest.notes,
            *check_fit(self._job, self.manifest),
        ):
            say(note)
        self._workload_of = sampling_from(self.store, self.manifest)
        if address is None:
            object_store = max(_LEAST_OBJECT_STORE, _OBJECT_STORE_MARGIN * self._layout(nodes).nodes[0].object_store)
            self._connect(None, min(object_store, nodes[0].memory // 3, _MOST_OBJECT_STORE))
        self._reserve_crew()

    def setup(self) -> TrainerSetup:
        return self._job.setup(self.manifest, self.crew.layout.shards)

    def start(self, setup: TrainerSetup, output: Destination, *, only_loads: bool = False) -> None:
        """Start the crew. If its trainers turn out to need more than was planned, plan and start once more."""
        shards = self.crew.layout.shards
        for last_try in (False, True):
            try:
                self._start_crew(setup, output, only_loads)
                break
            except StartDoesNotFit as error:
                self._events.say(f"{error}. Planning again with what was measured.")
                nodes = self.crew.layout.nodes
                with survey.freeing(sum(actor.footprint.steady for node in nodes for actor in node.actors)):
                    self.crew.close()
                self._planner = replace(self._planner, shards=shards)
                self._reserve_crew()
                if last_try:
                    raise InputError(f"{error}. Raise resources.memory_per_node, or lower resources.trainers") from None
        self._check_trainers()

    def look_around(self) -> str | None:
        """Follow the cluster. Return what keeps the job from getting its minimum, if anything."""
        self._recruiter.tend()
        return self._recruiter.obstacle

    def record_working(self, generation: Generation, costs: Costs | None) -> None:
        growths = []
        with suppress(Fault):
            growths = [growth for growth in generation.tell(generation.cast.trainers, "growth") if growth is not None]
        estimates = self._estimates()
        if costs is not None and estimates.measured is not None:
            self._record(replace(estimates.measured, costs=costs))
        elif growths and estimates.measured is not None:
            self._record(replace(estimates.measured, growth=max(growths), estimated_growth=estimates.trainer_working))

    def _connect(self, address: str | None, object_store: int | None = None) -> None:
        self._stack.enter_context(cluster.connected(address, self._events.say, object_store))
        self._stack.enter_context(metrics.exporting(self._name, self._events))
        self._scout = survey.Scout(self._spec.resources.local_dir, self._deadlines.starting, self._say_once)

    def _with_team(self, nodes: list[Node]) -> list[Node]:
        self._planner.check_team(nodes)
        return nodes

    def _when_possible(self, attempt: Callable[[list[Node]], _Result]) -> _Result:
        """While the job waits, an autoscaler is told what for. With one, a cluster that is too small is no error."""

        def asking() -> _Result:
            nodes = self._scout.survey()
            try:
                return attempt(nodes)
            except (NotYet, InputError) as need:
                if isinstance(need, InputError) and not self._can_grow:
                    raise
                if self._demand is not None:
                    trainers, gpus = lacking_trainers(self._spec, nodes)
                    alive = self._scout.alive.keys()
                    self._demand.ask([Want("trainer", gpus)] * max(1, trainers), alive, alive if trainers else ())
                raise (need if isinstance(need, NotYet) else NotYet(f"more nodes ({need})")) from None

        return when_possible(asking, self._deadlines.waiting, self._events.say)

    def _layout(self, nodes: list[Node]) -> Layout:
        layout = self._planner.layout(nodes, self._workload_of)
        if layout.problem is not None:
            raise InputError(layout.problem)
        return layout

    def _reserve_crew(self) -> None:
        def attempt(nodes: list[Node]) -> Crew:
            return Crew(
                numbered(self._name, next(self._crews)), self._layout(nodes), self._spec.resources, self._events
            )

        self.crew = self._when_possible(attempt)
        self._stack.callback(self.crew.close)
        for note in (f"Starting {self.crew.layout.summary()}, as {self.crew.name}", *self.crew.layout.notes):
            self._events.say(note)

    def _start_crew(self, setup: TrainerSetup, output: Destination, only_loads: bool) -> None:
        """The heavy phase: nodes proceed on their own, and no actor waits for a peer in lock-step."""
        crew, resources, planned, self._facts = self.crew, self._spec.resources, self._estimates(), []
        device = resources.device if crew.layout.device else "cpu"
        crew.roles = Roles(setup, self.store, output, resources, device, self._scout.here, only_loads)
        self._recruiter = Recruiter(crew, self._spec, planned, self._scout, self._demand, self._events)

        def on_ready(member: Member, ready: Ready) -> None:
            if member.role == "trainer" and not only_loads:
                with suppress(Fault):
                    call = crew.actor(member).facts.remote()
                    on_trainer(ready, answer(member.name, call, "answer", self._deadlines.heartbeat))

        def on_trainer(ready: Ready, facts: TrainerFacts) -> None:
            self._facts.append((ready, facts))
            peak, settled = (
                max(getattr(each, key) for each, _ in self._facts) for key in ("peak_bytes", "settled_bytes")
            )
            if (facts.device == "cuda") != planned.on_gpus:
                return
            earlier = planned.measured or Measured(0, 0, 0, 0)
            self._record(replace(earlier, peak=peak, settled=settled, width=facts.width, parameters=facts.parameters))
            measured = self._estimates().trainer.steady
            for node in self.crew.layout.nodes:
                extra = len(node.numbers("trainer")) * (measured - planned.trainer.steady)
                if not planned.trainer.known and node.steady + extra + node.mapped > node.budget:
                    raise StartDoesNotFit(
                        f"A trainer needs {format_size(measured)}, not {format_size(planned.trainer.steady)}"
                    )

        crew.on_ready = on_ready
        held_up_at = time.monotonic()
        while not all(member.ready for member in crew.members) and time.monotonic() - held_up_at < GROWTH_PATIENCE_S:
            try:
                crew.tend(_START_PERIOD_S)
            except StartDoesNotFit:
                self._hear_from_a_trainer()
                raise
            self._recruiter.tend()
            if not can_begin(crew.cast(), crew.members):
                held_up_at = time.monotonic()
        crew.on_ready = lambda member, ready: None
        self._recruiter.estimates = self._estimates()

    def _hear_from_a_trainer(self) -> None:
        """A gate's refusal can overtake the answer of the trainer whose measurement caused it."""
        crew, end = self.crew, time.monotonic() + self._deadlines.heartbeat.seconds
        seats = {member.seat for member in crew.members if member.role == "trainer"}
        while not self._facts and seats.intersection(crew.launch.starting) and time.monotonic() < end:
            with suppress(StartDoesNotFit):
                crew.tend(_START_PERIOD_S)

    def _check_trainers(self) -> None:
        facts, hops = [each for _, each in self._facts], self._spec.num_layers
        devices = {each.device for each in facts}
        if not facts:
            return
        setup = self.crew.roles.setup
        if all(each.precision == "fp32" for each in facts):
            setup = replace(setup, precision="fp32")
        self.crew.roles = replace(self.crew.roles, setup=setup, device=facts[0].device)
        if len(devices) > 1:
            raise InputError(
                "resources.device: only some trainers can use their GPU. Mend the others, or set it to cpu"
            )
        if self.crew.layout.device and devices == {"cpu"}:
            self._events.say(
                "Each trainer was given a GPU that torch cannot use, so they train on CPUs, beyond the memory plan. "
                "resources.device=cpu plans for that."
            )
        if slow := sum(each.precision != self._spec.training.precision for each in facts):
            self._events.say(
                f"The hardware of {counted(slow, 'trainer')} has no bf16 instructions, and would be many times slower "
                "with that precision. It uses fp32 instead."
            )
        if facts[0].message_passing_layers > hops and not setup.is_whole:
            self._events.say(
                f"The model has {facts[0].message_passing_layers} message-passing layers, and the job samples "
                f"{counted(hops, 'hop')}. If they run one after another, lengthen training.num_neighbors."
            )

    def _estimates(self) -> Estimates:
        layout = self.crew.layout
        return self._planner.estimates(layout.device > 0, self._workload_of(self._spec, layout.shards))

    def _record(self, measured: Measured) -> None:
        self._planning.record(self.manifest.dimensions, self.crew.layout.device > 0, measured)
