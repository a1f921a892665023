"""Gets a job's store, connects to its executor, and starts workers that fit in the cluster's memory."""

import itertools
import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from raygnn.control.executor import StartReport
from raygnn.control.generation import Generation
from raygnn.control.membership.capacity import Capacity
from raygnn.control.membership.factories import Factories
from raygnn.control.membership.pool import WorkerPool
from raygnn.control.membership.reservations import numbered
from raygnn.control.membership.scaling import ScalingController
from raygnn.control.node_agent import StartDoesNotFit
from raygnn.control.workers import Trainer
from raygnn.fullgraph.hybrid.costs import Costs
from raygnn.graph.format.dimensions import Dimensions
from raygnn.graph.format.manifest import Manifest
from raygnn.graph.format.store import describe
from raygnn.graph.format.store_files import OpenStore
from raygnn.jobs.checks.inference import ends_layerwise
from raygnn.jobs.checks.model import check_hops, tell_if_untrimmed
from raygnn.jobs.checks.settings import check_fit
from raygnn.jobs.job import Job
from raygnn.jobs.model_memory import request_for_store
from raygnn.jobs.planning import JobPlanning, workload_from_store
from raygnn.planning.elastic.membership import GROWTH_PATIENCE_S, Member, can_begin
from raygnn.planning.memory.device_graph import obstacle_to_device
from raygnn.planning.memory.estimates import Estimates, TrainerMeasurement
from raygnn.planning.memory.footprint import LARGE_STATE, STATE_COPIES
from raygnn.planning.nodes import Node
from raygnn.planning.placement.layout import Layout
from raygnn.planning.placement.trainer_limits import check_shards
from raygnn.runs.folder.resuming import INPUT, PARTITIONS, SHARDS, Identity
from raygnn.runtime.backend import Backend
from raygnn.sources.stores.request import StoreKey, StoreRequest
from raygnn.spec.errors import Fault, GaveUp, InputError, counted
from raygnn.spec.units import format_size
from raygnn.storage.folders import Location
from raygnn.telemetry.events import EventLog
from raygnn.training.messages import TrainerFacts, TrainerSetup

_OBJECT_STORE_MARGIN = 4
_START_PERIOD_S = 0.5


@dataclass(frozen=True)
class WorkerSetup:
    """How a job's workers are set up for its store. Prediction and `raygnn.loader` supply their own."""

    manifest: Manifest
    """The store's manifest, as the workers are to see it."""
    setup_for: Callable[[int], TrainerSetup]
    """Returns the trainers' setup for a number of shards."""


class JobSession:
    """A context manager that owns a job's store, executor and worker pool.

    It also measures the trainers' memory, to correct this run's plan and those of later runs.
    """

    def __init__(
        self,
        job: Job,
        request: StoreRequest,
        backend: Backend,
        events: EventLog,
        output: Location | None,
        *,
        resumes: Identity | None = None,
        set_up_workers: Callable[[Location, Manifest], WorkerSetup] | None = None,
    ) -> None:
        """Get the store, and reserve room for the workers. None is started before `start`.

        Args:
            output: Where predictions go, or None for a job that only loads batches.
            resumes: The identity of the run that this one continues, whose shards and partitions it keeps.
            set_up_workers: Returns the workers' setup for the store, or raises if the store does not suit. By default
                the workers are set up to train the job.
        """
        self._spec, self._output, self._events = backend.limit(job.spec, events.say), output, events
        self._planning = JobPlanning(job, self._spec)
        self._planner = self._planning.planner
        began_on = None
        if resumes is not None:
            check_shards(self._spec, resumes.keys[SHARDS])
            self._planner = replace(self._planner, shards=resumes.keys[SHARDS])
            request.partitions = resumes.keys[PARTITIONS]
            began_on = StoreKey(resumes.keys[INPUT], resumes.builder, resumes.keys[PARTITIONS])
        self._name, self._attempts = f"{self._spec.name}-{uuid.uuid4().hex[:6]}", itertools.count(1)
        self._measured: dict[Member, tuple[StartReport, TrainerFacts]] = {}

        with ExitStack() as stack:

            def connect(object_store: int = 0) -> Capacity:
                executor = stack.enter_context(backend.connect(self._name, events, object_store))
                capacity = Capacity(executor, self._name, self._spec, events, needs_cores=output is not None)
                return stack.enter_context(closing(capacity))

            # A cluster that is still starting is not waited for until the graph has been read, and the job fits.
            if (expected := backend.expected_nodes()) is None:
                capacity = connect()
                nodes = capacity.when_enough(self._with_limits)
            else:
                capacity, nodes = None, self._with_limits(expected)
            store = self._obtain(request, began_on, nodes, capacity is not None and capacity.can_grow)
            stack.callback(store.close)
            stack.enter_context(request.discarding_if_damaged(store))
            self.store, manifest = store.location, store.manifest
            self._worker_setup = (
                set_up_workers(self.store, manifest)
                if set_up_workers
                else WorkerSetup(manifest, lambda n: job.setup(manifest, n))
            )
            self.manifest = self._worker_setup.manifest
            if job.warm_start is not None:
                job.warm_start.check_graph(job.spec.graph, self.store, manifest)
            notes = check_fit(job, self.manifest, resumes=resumes is not None)
            for note in (f"The graph has {describe(self.manifest)}", *self.manifest.notes, *notes):
                events.say(note)
            self.is_layerwise = output is not None and ends_layerwise(job, self.manifest, events.say)
            self._spec = self._spec.model_copy(update={"model": job.fitted(self.manifest).spec.model})
            self._planning = JobPlanning(job, self._spec)
            schedule = self._worker_setup.setup_for(1).schedule
            request_for = partial(request_for_store, self._worker_setup.setup_for)
            self._planner = replace(
                self._planning.planner if output is None else self._planning.with_trial(request_for, events.say),
                shards=self._planner.shards,
                layerwise=self.is_layerwise,
                obstacle_to_device=obstacle_to_device(self.manifest, schedule),
            )
            context = schedule.context if set_up_workers else None
            self._workload_of = workload_from_store(
                self.store,
                self.manifest,
                layerwise=self.is_layerwise or output is None,
                context=context,
                has_sums=bool(schedule.stored_sum),
            )
            self._capacity = capacity or connect(_OBJECT_STORE_MARGIN * self._layout(nodes).nodes[0].object_store)
            self.pool, self._scaling = self._reserve()
            stack.callback(lambda: self.pool.close())
            if schedule.epochs or not self.is_layerwise:
                workload = self._workload_of(self._spec, self.pool.layout.shards)
                tell_if_untrimmed(self._spec, self.pool.factories.setup, workload.training, events)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def start(self) -> None:
        """Start the workers. If the trainers turn out to need more than was planned, plan and start once more."""
        for last_try in (False, True):
            try:
                self._start_workers()
                break
            except StartDoesNotFit as error:
                self._events.say(f"{error}. Planning again with what was measured.")
                layout = self.pool.layout
                reserved = sum(actor.footprint.steady for node in layout.nodes for actor in node.actors)
                with self._capacity.monitor.freeing(reserved):
                    self.pool.close(keep=False)
                self._planner, self._measured = replace(self._planner, shards=layout.shards), {}
                self.pool, self._scaling = self._reserve()
                if last_try:
                    raise InputError(f"{error}. Raise resources.memory_per_node, or lower resources.trainers") from None
        self.pool.tell_memory()
        self._check_trainers()

    @property
    def has_large_state(self) -> bool:
        """Whether the state of the trainers, which have started, is too large to be passed around in memory."""
        return any(STATE_COPIES * facts.weights > LARGE_STATE for _, facts in self._measured.values())

    def poll_cluster(self) -> str | GaveUp | None:
        """Poll the cluster for changes. Return what keeps the job from getting its minimum of workers, if anything."""
        self._scaling.poll()
        return self._scaling.timeout or self._scaling.obstacle

    def record_working(self, generation: Generation, costs: Costs | None) -> None:
        """Cache the memory or the costs that the trainers measured while training, for the plans of later runs."""
        growths = []
        with suppress(Fault):
            growths = [growth for growth in generation.ask_all(Trainer.growth) if growth is not None]
        estimates = self._estimates(self.pool.layout)
        # Later plans take the growth to be that of a trainer that is fed by samplers.
        is_host_fed = not any(plan.tuning.device_edges for plan in self.pool.plans.values())
        if costs is not None and self.pool.executor.has_processes:
            self._planning.record_costs(self.manifest.dimensions, estimates.on_gpus, costs)
        elif growths and is_host_fed and estimates.measured is not None:
            growth = max(growths) - (not estimates.on_gpus) * estimates.gradient_sums(self.pool.layout.trainers)
            self._record(replace(estimates.measured, growth=growth, estimated_growth=estimates.trainer_working))

    def _with_limits(self, nodes: list[Node]) -> list[Node]:
        self._planner.check_trainer_limits(nodes)
        return nodes

    def _obtain(self, request: StoreRequest, began_on: StoreKey | None, nodes: list[Node], can_grow: bool) -> OpenStore:
        """Build or open the store. The planner chooses the number of partitions if the job does not."""

        def choose_partitions(graph: Dimensions) -> int:
            partitions = request.partitions or self._planner.partitions(nodes, graph)
            if not can_grow:
                self._planner.check_structure(nodes, graph, partitions)
            return partitions

        return request.obtain(choose_partitions, self._events.say, began_on)

    def _layout(self, nodes: list[Node]) -> Layout:
        layout = self._planner.layout(nodes, self._workload_of)
        if layout.problem is not None:
            raise InputError(layout.problem)
        return layout

    def _reserve(self) -> tuple[WorkerPool, ScalingController]:
        """Plan the layout and reserve its resources, waiting for the cluster if necessary."""
        capacity, resources, events = self._capacity, self._spec.resources, self._events

        def attempt(layout: Layout) -> WorkerPool:
            executor = capacity.executor
            setup, device = self._worker_setup.setup_for(layout.shards), resources.device if layout.device else "cpu"
            factories = Factories(setup, self.store, self._output, resources, device, executor.home)
            return WorkerPool(executor, numbered(self._name, next(self._attempts)), layout, factories, events)

        pool = capacity.in_turn(self._layout, attempt)
        for note in (f"Starting {pool.layout.summary()}, as {pool.name}", *pool.layout.notes):
            events.say(note)
        estimates = self._estimates(pool.layout)
        return pool, ScalingController(pool, self._spec, estimates, capacity, events)

    def _start_workers(self) -> None:
        """Wait until all workers are ready, or until enough are and the rest have had `GROWTH_PATIENCE_S` more.

        Each node starts its workers at its own pace, and no worker waits for a peer.
        """
        pool, planned, now = self.pool, self._scaling.estimates, self.pool.executor.clock.now
        held_up_at = now()
        while not all(member.ready for member in pool.members) and now() - held_up_at < GROWTH_PATIENCE_S:
            try:
                pool.poll(_START_PERIOD_S)
            except StartDoesNotFit:
                self._wait_for_a_measurement(planned)
                raise
            self._measure_trainers(planned)
            if isinstance(timeout := self.poll_cluster(), GaveUp):
                raise timeout
            if not can_begin(pool.best_group(), pool.members):
                held_up_at = now()
        self._scaling.estimates = self._estimates(pool.layout)

    def _wait_for_a_measurement(self, planned: Estimates) -> None:
        """Wait briefly for a starting trainer to report its memory, so that the next plan can use it.

        A node agent's `StartDoesNotFit` can arrive before the reply of the trainer whose measurement caused it.
        """
        pool, now = self.pool, self.pool.executor.clock.now
        end = now() + pool.deadlines.heartbeat.seconds
        slots = {member.slot for member in pool.members if member.role == "trainer"}
        while True:
            with suppress(StartDoesNotFit):
                self._measure_trainers(planned)
            if self._measured or not slots.intersection(pool.launcher.starting) or now() > end:
                return
            with suppress(StartDoesNotFit):
                pool.poll(_START_PERIOD_S)

    def _measure_trainers(self, planned: Estimates) -> None:
        """Record the memory of newly ready trainers. Raise `StartDoesNotFit` if the plan has no room for it."""
        pool = self.pool
        for member in pool.members:
            if member.role == "trainer" and member.ready and member not in self._measured and self._output is not None:
                with suppress(Fault):
                    facts = pool.trainer(member).call(Trainer.facts).result("answer", pool.deadlines.heartbeat)
                    self._measured[member] = pool.launcher.ready[member.slot], facts
                    if (facts.device == "cuda") == planned.on_gpus:
                        self._check_size(planned, facts)

    def _check_size(self, planned: Estimates, facts: TrainerFacts) -> None:
        peak = max(ready.peak_bytes for ready, _ in self._measured.values())
        settled = max(ready.settled_bytes for ready, _ in self._measured.values())
        earlier = planned.measured or TrainerMeasurement(0, 0, 0, 0)
        earlier = replace(earlier, width=facts.width, parameters=facts.parameters, weights=facts.weights)
        self._record(replace(earlier, peak=peak, settled=settled))
        measured = self._estimates(self.pool.layout).trainer.steady
        for node in self.pool.layout.nodes:
            extra = len(node.numbers("trainer")) * (measured - planned.trainer.steady)
            if not planned.trainer.known and node.steady + node.idle + extra + node.mapped > node.budget:
                raise StartDoesNotFit(
                    f"A trainer needs {format_size(measured)}, not {format_size(planned.trainer.steady)}"
                )

    def _check_trainers(self) -> None:
        """Settle the device and precision from what the trainers report, and check what needed a built model."""
        facts = [each for _, each in self._measured.values()]
        devices, setup = {each.device for each in facts}, self.pool.factories.setup
        if not facts:
            return
        if len(devices) > 1:
            raise InputError(
                "resources.device: only some trainers can use their GPU. Mend the others, or set it to cpu"
            )
        self._check_final_pass(facts[0].parameters)
        in_fp32 = all(each.precision == "fp32" for each in facts)
        self.pool.use_device(facts[0].device, "fp32" if in_fp32 else setup.precision)
        if self.pool.layout.device and devices == {"cpu"}:
            self._events.say(
                "Each trainer was given a GPU that torch cannot use, so they train on CPUs, beyond the memory plan. "
                "resources.device=cpu plans for that."
            )
        if slow := sum(each.precision != self._spec.training.precision for each in facts):
            self._events.say(
                f"The hardware of {counted(slow, 'trainer')} has no {self._spec.training.precision} instructions. It "
                "uses fp32 instead."
            )
        if setup.model_config.pickled_code and setup.model_config.call is None:  # Only a trainer could build the model.
            check_hops(self._spec, facts[0].message_passing_layers)

    def _check_final_pass(self, parameters: int) -> None:
        """Check the final pass's memory with the real number of parameters, which the plan may only have guessed."""
        layout = self.pool.layout
        estimates = self._estimates(layout)
        for plan in (plan for plan in layout.nodes if estimates.final_pass and plan.numbers("trainer")):
            limit = plan.node.device_limit(self._spec.resources.device_memory, estimates.on_gpus)
            if refusal := replace(estimates.budget(limit, 1, layout.trainers), parameters=parameters).refusal():
                raise InputError(f"The final pass does not fit: {refusal}. It would fit with task.inference=sampled")

    def _estimates(self, layout: Layout) -> Estimates:
        return self._planner.estimates(layout.device > 0, self._workload_of(self._spec, layout.shards))

    def _record(self, measured: TrainerMeasurement) -> None:
        """Cache a measurement, unless the trainer shares the caller's process and so cannot be measured alone."""
        if self.pool.executor.has_processes:
            self._planning.record(self.manifest.dimensions, self.pool.layout.device > 0, measured)
