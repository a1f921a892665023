"""Where a search's trials run: one after another in this process, or in Ray Tune's actors."""

import re
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

from raygnn.control.calls import Deadlines
from raygnn.control.membership.capacity import Capacity
from raygnn.control.membership.reservations import Bundles, reserve_all
from raygnn.graph.format.store_files import OpenStore
from raygnn.jobs.job import Job
from raygnn.jobs.tuning.candidates import Candidates
from raygnn.jobs.tuning.sizing import InActors, Plans, WithWorkers
from raygnn.jobs.tuning.trial import TrialRun
from raygnn.planning.nodes import Node, ResourcesUnavailable
from raygnn.planning.trials import share_out
from raygnn.runs.folder.search_folder import SearchFolder
from raygnn.runtime.ray.internals import SEARCH_LABEL
from raygnn.runtime.ray.session import state as sessions
from raygnn.runtime.ray.tuning.messages import Launch, Request, Trials
from raygnn.runtime.ray.tuning.space import Params
from raygnn.spec.errors import GaveUp, InputError, counted
from raygnn.spec.units import format_size


def search_title(job: Job) -> str:
    """Return a name for a search on its cluster, which is also fit for a Ray label."""
    return f"{re.sub('[^A-Za-z0-9]+', '-', job.spec.name)[:40].strip('-') or 'search'}-{uuid.uuid4().hex[:6]}"


def trial_title(job: Job, number: int) -> str:
    return f"{job.spec.name[:180]}-trial-{number}"


class InThisProcess:
    """Runs trials for `resources.executor: local`. Each plans its memory as any local run does."""

    def __init__(self, candidates: Candidates, store: OpenStore) -> None:
        self._candidates, self._store = candidates, store

    def launch(self, number: int, params: Params) -> Launch:
        job = self._candidates.job(params)
        return Launch(number, TrialRun(job, trial_title(job, number), {}, travels=False), Request({}, {}, 1))

    def run(self, trials: Trials, folder: SearchFolder) -> None:
        while (launch := trials.next_launch()) is not None:
            trials.on_start(number := launch.number)
            report = partial(lambda number, event: trials.on_events(number, [event]), number)
            trials.on_end(number, launch.job.run(self._store.location, folder.trial(number), report))


class OnTune:
    """Runs trials on Ray. The constructor plans them, and waits until the cluster has room for one."""

    def __init__(
        self,
        name: str,
        candidates: Candidates,
        store: OpenStore,
        capacity: Capacity,
        most: int,
        say: Callable[[str], None],
    ) -> None:
        """`name` is the search's on the cluster, and `most` bounds the trials at once."""
        self._candidates, self._store, self._capacity, self._say = candidates, store, capacity, say
        self._spec, self._plans, self._most = candidates.base.spec, Plans(store), most
        self._name, self._sizing = name, capacity.in_turn(self._plan, lambda sizing: sizing)
        self._has_told = self._has_waited = False

    def launch(self, number: int, params: Params) -> Launch:
        job = self._candidates.job(params)
        allowance = self._sizing.allowance(job)
        if not self._has_told:
            self._has_told = True
            self._say(self._summary(allowance.request))
        request = allowance.request
        # The label lets jobs wait for a trial without limit. One that starts workers may queue behind those jobs.
        if isinstance(self._sizing, InActors):
            request = replace(request, selector={**request.selector, SEARCH_LABEL: f"!{self._name}"})
        return Launch(number, TrialRun(job, trial_title(job, number), allowance.resources, travels=True), request)

    def run(self, trials: Trials, folder: SearchFolder) -> None:
        from raygnn.runtime.ray.tuning.trainable import TrialSetup
        from raygnn.runtime.ray.tuning.tuner import run_on_tune, serving

        spec, store, executor, key = self._spec, self._store, self._capacity.executor, uuid.uuid4().hex
        name, deadline = f"{self._name} search", Deadlines.of(spec.resources).starting
        with ExitStack() as stack:
            self._reserve_for_the_graph(stack)
            disk = stack.enter_context(serving(name, executor.home, store.location, folder.location, deadline))
            setup = TrialSetup(
                key,
                disk,
                executor.home,
                store.location,
                store.manifest,
                folder.location,
                spec.resources.local_dir,
                sends_steps=spec.tensorboard is not None,
                session=None if isinstance(self._sizing, InActors) else _session,
            )
            run_on_tune(trials, setup, self._on_waiting)

    def _plan(self, nodes: list[Node]) -> InActors | WithWorkers:
        """Size every kind of trial. They run inside their actors if they have one trainer, and one process will do."""
        candidates, trainers = self._candidates, self._spec.resources.trainers
        if trainers is not None and trainers.max == 1:
            sizing = InActors(self._plans, self._store, candidates.job(candidates.samples[0]), nodes, self._most)
            try:
                for params in candidates.check(lambda params: sizing.size(candidates.job(params))):
                    sizing.allowance(candidates.job(params))
            except InputError:
                if len(nodes) == 1:
                    raise
            else:
                if not sizing.needs_samplers:
                    self._require_room(sizing)
                    return sizing
        with_workers = WithWorkers(self._plans, nodes, self._most)
        candidates.check(lambda params: with_workers.size(candidates.job(params)))
        return with_workers

    def _require_room(self, sizing: InActors) -> None:
        free = [node for node in sizing.nodes if node.free_cpus >= min(sizing.largest.cores, node.cpus)]
        if not any(share_out(sizing.largest, free, self._spec.resources.memory_per_node, 1).values()):
            processor = "a GPU" if sizing.largest.on_gpus else "a core"
            raise ResourcesUnavailable(f"{processor} and {format_size(sizing.largest.own)} that other jobs hold")

    def _reserve_for_the_graph(self, stack: ExitStack) -> None:
        """Reserve the mapped files' memory once on each node. A node that is too busy for that goes without."""
        if not isinstance(sizing := self._sizing, InActors):
            return
        size, cap = sizing.largest, self._spec.resources.memory_per_node
        for node in (node for node in sizing.nodes if size.fits(node, cap)):
            with suppress(ResourcesUnavailable):
                wanted = {f"{self._name} store on {node.id[:8]}": Bundles(node.id, [{"memory": size.shared}])}
                for reservation in reserve_all(self._capacity.executor, wanted).values():
                    stack.callback(reservation.release)

    def _on_waiting(self, seconds: float) -> None:
        """Give up if no trial can start for too long. By default, only if no node that could take one is left."""
        deadline, resources = Deadlines.of(self._spec.resources).waiting, self._spec.resources
        if seconds > 60 and not self._has_waited:
            self._has_waited = True
            self._say("Waiting for the cluster to have room for the next trial")
        if seconds > deadline.seconds:
            alive = {node.id for node in self._capacity.executor.nodes()}
            if resources.limits_queueing or not alive & {n.id for n in self._sizing.nodes}:
                raise GaveUp(str(deadline.passed("room for the next trial")))

    def _summary(self, request: Request) -> str:
        at_once = f"Running up to {counted(request.at_once, 'trial')} at once"
        if not isinstance(self._sizing, InActors):
            return f"{at_once}, each with workers of its own"
        cpus, memory = request.resources["CPU"], format_size(int(request.resources["memory"]))
        each = f"{'a GPU, ' * int(request.resources['GPU'])}{cpus:g} CPU{'s' * (cpus != 1)} and {memory}"
        graph = format_size(sum(self._store.manifest.files.values()))
        return f"{at_once}, each with {each}. Those on a node share one copy of the graph, of {graph}"


def _session() -> AbstractContextManager[object]:
    return closing(sessions.begin())
