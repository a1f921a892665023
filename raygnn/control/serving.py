"""The controller behind `raygnn.loader`, which samples batches for the user's own training loop."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from raygnn.control.calls import Future
from raygnn.control.controller import Controller, PollCluster, State
from raygnn.control.generation import Generation
from raygnn.control.membership.pool import WorkerPool
from raygnn.control.workers import Loader, Sampler
from raygnn.sampling.neighbors.sampler import Shard
from raygnn.sampling.schedule.steps import Step
from raygnn.spec.errors import Fault
from raygnn.telemetry.events import EventLog

Loaded = tuple[Shard, list[np.ndarray]]
"""A step's one shard, with its features by node type."""


class ServingController(Controller):
    """Serves batches. A loader takes the trainer's slot, and only gathers features."""

    def __init__(self, pool: WorkerPool, poll_cluster: PollCluster, events: EventLog) -> None:
        super().__init__(pool, poll_cluster, events)
        self._served = 0

    def serve(self, steps: Iterable[Step]) -> Iterator[Loaded]:
        """Yield each step's batch, in order. Batches that are lost in a fault are sampled again."""
        left = deque(steps)
        while left:
            while self.state is not State.SERVING:
                self.advance()
            try:
                yield from self._serve(self.generation, left)
            except Fault as fault:
                self._fault, self.state = fault, State.DISBANDING

    def _serve(self, generation: Generation, left: deque[Step]) -> Iterator[Loaded]:
        pool, (loader,), (samplers,) = self._pool, generation.group.trainers, generation.group.samplers
        queued, turns = deque[Future[Loaded]](), itertools.cycle(samplers)
        depth = len(samplers) + 2 if pool.executor.has_processes else 1
        while left and generation is self.generation and not self._wants_to_regroup():
            for step in list(itertools.islice(left, len(queued), depth)):
                shard = pool.sampler(next(turns)).call(Sampler.sample, step, 0)
                queued.append(pool.loader(loader).call(Loader.complete, shard.as_argument()))
            (loaded,) = generation.wait([queued.popleft()], "load a batch")
            left.popleft()
            self._served += 1
            pool.failures.reached((self._served,))
            yield loaded
            if generation is self.generation:  # Another iterator may have met a fault, and dealt with it.
                generation.check()
        if left and generation is self.generation:
            self.state = State.DISBANDING

    def _prepare_generation(self, generation: Generation) -> None:
        generation.connect()

    def _start_work(self) -> State:
        return State.SERVING
