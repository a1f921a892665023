"""The actor around a `Trainer`. It imports torch in its constructor, so that the driver does not have to."""

import itertools
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import ray

from raygnn.runtime.calls import Failure, answer, guarded
from raygnn.runtime.graph_actors import GraphAccess
from raygnn.runtime.managed import quick_imports
from raygnn.sampling import kernels
from raygnn.sampling.sampler import Shard
from raygnn.sampling.schedule import Agenda, Step
from raygnn.training.messages import Rendezvous, StepReport, TrainerSetup


class TrainerActor:
    def __init__(self, setup: TrainerSetup, device: str, device_memory: str | None, threads: int) -> None:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        with quick_imports():
            from raygnn.training import devices
            from raygnn.training.trainer import Trainer

            kernels.compile_all()
        self._device = devices.prepare(device, device_memory, threads)
        self._trainer = Trainer(setup, self._device)
        self._failure: Failure | None = None
        self._host = ray.util.get_node_ip_address()

    def describe(self) -> dict[str, Any]:
        return {"device": self._device.type, "message_passing_layers": self._trainer.message_passing_layers}

    @guarded
    def connect(
        self, graph: GraphAccess, samplers: dict[str, Any], store: Any, prefetch: int, cache_bytes: int
    ) -> None:
        turns = itertools.cycle(samplers.items())

        def start_sampling(step: Step, shard: int) -> Callable[[], Shard]:
            name, sampler = next(turns)
            return partial(
                answer, name, sampler.sample.remote(step, shard), f"sample shard {shard}", graph.deadline
            )

        def save_scores(split: str, rows: np.ndarray, scores: np.ndarray) -> None:
            answer(
                "the store actor", store.add_scores.remote(split, rows, scores), "save scores", graph.deadline
            )

        self._save_scores = save_scores
        self._trainer.connect(graph.view(), start_sampling, prefetch=prefetch, cache_bytes=cache_bytes)

    @guarded
    def host_rendezvous(self, trainers: int, one_node: bool, timeout_s: float) -> Rendezvous:
        from raygnn.training.group import MeetingPoint

        self._meeting_point = MeetingPoint(self._host, one_node=one_node)
        return Rendezvous(self._meeting_point.place, trainers, timeout_s)

    @guarded
    def join(self, rendezvous: Rendezvous, rank: int) -> None:
        self._trainer.join(rendezvous, rank, self._host)

    @guarded
    def begin(self, agenda: Agenda) -> None:
        self._trainer.begin(agenda)

    def run(self, step: Step, save_scores: bool) -> StepReport | Failure:
        """Steps are queued ahead. Once one has failed, those behind it fail the same way."""
        if self._failure is None:
            try:
                if step.learns:
                    return self._trainer.learn(step)
                return self._trainer.evaluate(step, self._save_scores if save_scores else None)
            except Exception as error:
                self._failure = Failure.of(error)
        return self._failure

    @guarded
    def keep_as_best(self) -> None:
        self._trainer.keep_as_best()

    @guarded
    def return_to_best(self) -> None:
        self._trainer.return_to_best()

    @guarded
    def best_weights(self) -> bytes:
        return self._trainer.best_weights()
