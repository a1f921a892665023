"""The actor around a `Trainer`. It imports torch in its constructor, so that the driver does not have to."""

import itertools
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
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
from raygnn.runtime.readings import is_in_memory, local_folder, process_usage
from raygnn.sampling.schedule import Agenda, Step
from raygnn.spec.errors import Fault, RunError
from raygnn.training.messages import PassReport, Rendezvous, Standing, StepReport, TrainerFacts, TrainerSetup


class TrainerActor:
    def __init__(self, setup: TrainerSetup, device: str, local_dir: str | None, threads: int) -> None:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")  # The driver reports a lost peer, and only once.
        with quick_imports():
            from raygnn.training import devices
            from raygnn.training.trainer import Trainer
        load_kernels()
        self._host = ray.util.get_node_ip_address()
        prepared = devices.prepare(device, setup.device_memory, threads)
        setup = setup if devices.multiplies_bf16(prepared) else replace(setup, precision="fp32")
        self._trainer = Trainer(setup, prepared, self._host)
        self._folder = None if is_in_memory(local_folder(local_dir)) else local_folder(local_dir)
        self._failure: Failure | None = None
        self._growth: int | None = None
        self._meeting_points: dict[bool, Any] = {}
        self._settled, self._relief, self._generations = process_usage(os.getpid()).own, 0, 0
        self._tuning: Tuning | None = None
        self._heeded: Any = None
        self._allowing = threading.Lock()

    def facts(self) -> TrainerFacts:
        return self._trainer.facts()

    def growth(self) -> int | None:
        """Memory taken until training ended, without the cache. None if the work was not all as first planned."""
        return None if self._relief or self._generations > 1 else self._growth

    @guarded
    def connect(self, graph: GraphAccess, samplers: dict[str, Any], store: Any, tuning: Tuning, threads: int) -> None:
        import torch

        from raygnn.training.steps import Surroundings

        turns = itertools.cycle(samplers.items())

        def start_sampling(step: Step, shard: int) -> Callable[[], Any]:
            name, sampler = next(turns)
            return partial(graph.answer, name, sampler.sample.remote(step, shard), f"sample shard {shard}")

        def save_scores(split: str, rows: np.ndarray, scores: np.ndarray) -> None:
            graph.answer("the store actor", store.add_scores.remote(split, rows, scores), "save scores")

        torch.set_num_threads(threads)
        self._save_scores, self._tuning, self._failure = save_scores, tuning, None
        self._generations += 1
        view, on_device = graph.view(), tuning.device_cache if self.facts().device == "cuda" else 0
        with self._allowing:
            tables = int(kept_share(self._relief) * tuning.tables) if tuning.tables > 0 else tuning.tables
            sizes = self._allowance() | {"device_cache_bytes": on_device}
            around = Surroundings(
                graph.shared.targets, tables, self._folder, graph.gate.note_work.remote, graph.call_learned
            )
            self._trainer.connect(view, start_sampling, graph.check, **sizes, around=around)
        if graph.gate != self._heeded:
            self._heeded = graph.gate
            threading.Thread(target=self._heed, args=(graph,), name="raygnn-relief", daemon=True).start()

    @guarded
    def make_room(self, tuning: Tuning) -> None:
        """Shrink to a new plan's share now, since the actors that it adds must start before the next `connect`."""
        if self._tuning is not None and tuning.cache < self._tuning.cache:
            self._tuning = tuning
            self._limit_memory()

    def _limit_memory(self) -> None:
        with self._allowing:
            self._trainer.limit_memory(**self._allowance(), keep_freed=self._relief < RELIEF_STEPS)

    def _allowance(self) -> dict[str, Any]:
        assert self._tuning is not None
        share = kept_share(self._relief)
        return {"prefetch": max(1, int(share * self._tuning.prefetch)), "cache_bytes": int(share * self._tuning.cache)}

    def _heed(self, graph: GraphAccess) -> None:
        """Give memory up when the node's gate says so, without waiting for the steps that are queued."""
        patience = Deadline(graph.deadline.seconds + LONGEST_POLL_S, graph.deadline.setting)
        with suppress(RunError):  # The driver replaces a lost gate.
            while self._relief < RELIEF_STEPS:
                level = answer("the node's gate", graph.gate.relief.remote(self._relief), "answer", patience)
                if level > self._relief:
                    self._relief = level
                    self._limit_memory()

    @guarded
    def meeting_place(self, one_node: bool) -> str | tuple[str, int]:
        """It is never closed, since a trainer of an earlier generation may still be knocking."""
        from raygnn.training.group import MeetingPoint

        if one_node not in self._meeting_points:
            self._meeting_points[one_node] = MeetingPoint(self._host, one_node=one_node)
        place: str | tuple[str, int] = self._meeting_points[one_node].place
        return place

    @guarded
    def join(self, rendezvous: Rendezvous, rank: int) -> None:
        self._trainer.join(rendezvous, rank)

    @guarded
    def leave(self) -> Standing | Failure:
        """An error that is no fault is reported even if a peer's fault reached the driver first."""
        if self._failure is not None and not isinstance(self._failure.error, Fault):
            return self._failure
        return self._trainer.leave()

    @guarded
    def obstacle_to_layers(self) -> str | None:
        return self._trainer.obstacle_to_layers()

    @guarded
    def begin(self, agenda: Agenda) -> PassReport | None:
        return self._trainer.begin(agenda)

    def usage(self) -> dict[str, int]:
        return self._trainer.usage()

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
    def state(self) -> bytes:
        return self._trainer.state()

    @guarded
    def adopt(self, state: bytes | Failure) -> Failure | None:
        if isinstance(state, Failure):
            return state
        self._trainer.adopt(state)
        return None

    @guarded
    def keep_as_best(self, epoch: int) -> None:
        self._trainer.keep_as_best(epoch)

    @guarded
    def start_from(self, weights: bytes) -> None:
        self._trainer.start_from(weights)

    @guarded
    def take_as_best(self, weights: bytes) -> None:
        self._trainer.take_as_best(weights)

    @guarded
    def return_to_best(self) -> None:
        self._growth = max(0, process_usage(os.getpid()).own - self._settled - self._trainer.cache_bytes)
        self._trainer.return_to_best()

    @guarded
    def best_weights(self) -> bytes:
        return self._trainer.best_weights()
