"""The actor around a `Trainer`. It imports torch in its constructor, so that the driver does not have to."""

import itertools
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import ray

from raygnn.planning.plan import Tuning
from raygnn.planning.pressure import RELIEF_STEPS, kept_share
from raygnn.runtime.calls import Deadline, Failure, answer, guarded
from raygnn.runtime.gate import LONGEST_POLL_S
from raygnn.runtime.graph_actors import GraphAccess, load_kernels
from raygnn.runtime.managed import quick_imports
from raygnn.runtime.readings import process_usage
from raygnn.sampling.schedule import Agenda, Step
from raygnn.spec.errors import RunError
from raygnn.training.messages import Rendezvous, StepReport, TrainerFacts, TrainerSetup


class TrainerActor:
    def __init__(self, setup: TrainerSetup, device: str, device_memory: str | None, threads: int) -> None:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        with quick_imports():
            from raygnn.training import devices
            from raygnn.training.trainer import Trainer
        load_kernels()
        self._device = devices.prepare(device, device_memory, threads)
        self._trainer = Trainer(setup, self._device)
        self._failure: Failure | None = None
        self._host = ray.util.get_node_ip_address()

    def facts(self) -> TrainerFacts:
        return self._trainer.facts()

    def growth(self) -> int | None:
        """Memory taken since `connect`, without the cache. None if some had to be given up."""
        grown = process_usage(os.getpid()).own - self._settled - self._trainer.cache_bytes
        return None if self._relief else max(0, grown)

    @guarded
    def connect(self, graph: GraphAccess, samplers: dict[str, Any], store: Any, gate: Any, tuning: Tuning) -> None:
        turns = itertools.cycle(samplers.items())

        def start_sampling(step: Step, shard: int) -> Callable[[], Any]:
            name, sampler = next(turns)
            return partial(answer, name, sampler.sample.remote(step, shard), f"sample shard {shard}", graph.deadline)

        def save_scores(split: str, rows: np.ndarray, scores: np.ndarray) -> None:
            answer("the store actor", store.add_scores.remote(split, rows, scores), "save scores", graph.deadline)

        self._save_scores = save_scores
        self._trainer.connect(graph.view(), start_sampling, prefetch=tuning.prefetch, cache_bytes=tuning.cache)
        self._settled, self._relief = process_usage(os.getpid()).own, 0
        threading.Thread(target=self._heed, args=(gate, graph.deadline), name="raygnn-relief", daemon=True).start()

    def _heed(self, gate: Any, deadline: Deadline) -> None:
        """Give memory up when the node's gate says so, without waiting for the steps that are queued."""
        patience = Deadline(deadline.seconds + LONGEST_POLL_S, deadline.setting)
        with suppress(RunError):  # The driver reports a lost gate.
            while self._relief < RELIEF_STEPS:
                level = answer("the node's gate", gate.relief.remote(self._relief), "answer", patience)
                if level > self._relief:
                    self._trainer.give_up_memory(kept_share(level) / kept_share(self._relief))
                    self._relief = level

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
