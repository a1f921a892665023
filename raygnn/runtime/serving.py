"""Samples for a training loop that is not ours. A loader sits in the trainer's seat, and only gathers features."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
import ray

from raygnn.runtime.controller import Controller, State
from raygnn.runtime.generation import Generation
from raygnn.sampling.sampler import Shard
from raygnn.sampling.schedule import Step
from raygnn.spec.errors import Fault


class ServingController(Controller):
    _served = 0

    def serve(self, steps: Iterable[Step]) -> Iterator[tuple[Shard, list[np.ndarray]]]:
        """Yield each step's one shard, with its features by node type. What a fault loses is asked for again."""
        left = deque(steps)
        while left:
            while self.state is not State.PREDICTING:
                self.advance()
            try:
                yield from self._serve(self.generation, left)
            except Fault as fault:
                self._fault, self.state = fault, State.DISBANDING

    def _serve(self, generation: Generation, left: deque[Step]) -> Iterator[tuple[Shard, list[np.ndarray]]]:
        crew, (loader,), (samplers,) = self._crew, generation.cast.trainers, generation.cast.samplers
        queued, turns = deque[ray.ObjectRef](), itertools.cycle(samplers)
        while left and generation is self.generation and not self._wants_to_regroup():
            for step in list(itertools.islice(left, len(queued), len(samplers) + 2)):
                queued.append(crew.actor(loader).complete.remote(crew.actor(next(turns)).sample.remote(step, 0)))
            (loaded,) = generation.wait({loader.name: queued.popleft()}, "load a batch")
            left.popleft()
            self._served += 1
            crew.failures.reached((self._served,))
            yield loaded
            if generation is self.generation:  # Another iterator may have met a fault, and dealt with it.
                generation.check()
        if left and generation is self.generation:
            self.state = State.DISBANDING

    def _equip(self, generation: Generation) -> None:
        generation.connect()
