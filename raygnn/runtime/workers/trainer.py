"""The trainer worker. It imports torch in its constructor, so that a driver on Ray does not have to."""

import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from raygnn.control.calls import Deadline
from raygnn.control.node_agent import LONGEST_POLL_S, NodeAgent
from raygnn.control.workers import GraphAccess, Partition, Peers, Sampler, Store, Trainer, TrainerFactory
from raygnn.planning.memory.pressure import BACK_PRESSURE_LEVELS, kept_share
from raygnn.planning.placement.layout import MemoryTuning
from raygnn.runtime.node.readings import is_in_memory, local_folder, process_usage
from raygnn.runtime.workers.graph import embeddings_of, view_of
from raygnn.runtime.workers.heap import HeapLimit
from raygnn.runtime.workers.process import Process, Worker
from raygnn.runtime.workers.ranges import RangeRunner
from raygnn.sampling.schedule.steps import Step, StepRange
from raygnn.spec.errors import Fault, RunError
from raygnn.training.messages import (
    KernelReport,
    Packed,
    PassReport,
    RangeReport,
    Rendezvous,
    TrainerFacts,
    TrainerProgress,
)

if TYPE_CHECKING:
    from raygnn.embeddings.partitions import MappedPartitions
    from raygnn.sampling.neighbors.sampler import Shard
    from raygnn.training.distributed.group import RendezvousStore


class TrainerWorker(Worker, Trainer):
    """One rank: forwards calls to `training.loop.trainer.Trainer`, and gives memory back when its node is short."""

    def __init__(self, factory: TrainerFactory, process: Process) -> None:
        if process.is_own:
            os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")  # The driver reports a lost peer, and only once.
            # In bf16, oneDNN keeps the code for each shape of product, and 1,024 of those take hundreds of megabytes.
            for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
                os.environ.setdefault(name, "128")
        with process.importing():
            from raygnn.runtime.workers.restoring import ProcessState
            from raygnn.training.data import devices
            from raygnn.training.loop import trainer
            from raygnn.training.precision import use_precision
        process.load_kernels()
        device = devices.prepare(factory.device, factory.setup.device_memory, factory.threads, process.gpu)
        setup = replace(factory.setup, precision=use_precision(factory.setup.precision, device))
        self._state_before = ProcessState(device) if process.is_own else None
        folder = local_folder(factory.local_dir)
        self._folder = None if is_in_memory(folder) else folder
        self._trainer, self._process = trainer.Trainer(setup, device, process.address, self._folder), process
        self._heap = HeapLimit(lambda: process_usage(os.getpid()).own, devices.trim_heap)
        if process.is_own:
            # In this order, so that what the model needed only while it was built is not kept.
            devices.return_freed_memory()
            devices.keep_freed_memory()
            self._heap.start()
        self._device_is_host = device.type == "cpu" and setup.graph_on != "device"
        self._graph: GraphAccess | None = None
        self._peers: Peers | None = None
        self._learned: MappedPartitions | None = None
        self._learned_settings = setup.learned
        self._ranges: RangeRunner | None = None
        self._growth: int | None = None
        self._rendezvous_stores: dict[bool, RendezvousStore] = {}
        self._settled, self._back_pressure, self._generations = process_usage(os.getpid()).own, 0, 0
        self._followed_agent: str | None = None
        self._follower: threading.Thread | None = None
        self._limits_lock = threading.Lock()

    def facts(self) -> TrainerFacts:
        return self._trainer.facts()

    def kernels(self) -> KernelReport:
        return self._trainer.kernels()

    def growth(self) -> int | None:
        return None if self._back_pressure or self._generations > 1 else self._growth

    def connect(self, graph: GraphAccess, peers: Peers) -> None:
        import torch

        from raygnn.training.loop.steps import PassResources

        tuning, turns = peers.tuning, itertools.cycle(peers.samplers)

        def start_sampling(step: Step, shard: int) -> "Callable[[], Shard]":
            return graph.waiter(next(turns).call(Sampler.sample, step, shard), f"sample shard {shard}")

        torch.set_num_threads(peers.threads)
        self._graph, self._peers, self._ranges = graph, peers, RangeRunner(graph, time.monotonic)
        self._generations, self._heap.limit = self._generations + 1, peers.memory
        if self._device_is_host:
            tuning = replace(tuning, device_edges=False, device_cache=0)
        self._unmap_embeddings()
        self._learned = learned = embeddings_of(graph, self._learned_settings)
        with self._limits_lock:
            tables = int(kept_share(self._back_pressure) * tuning.tables) if tuning.tables > 0 else tuning.tables
            resources = PassResources(
                graph.shared.targets, tables, self._folder, lambda: graph.agent.call(NodeAgent.note_work), learned
            )
            prefetch, cache = self._memory_limits()
            tuning = replace(tuning, prefetch=prefetch, cache=cache)
            self._trainer.connect(view_of(graph), start_sampling, graph.check, tuning, resources)
        if self._process.is_own and graph.agent.name != self._followed_agent:
            self._followed_agent = graph.agent.name
            self._follower = threading.Thread(
                target=self._follow_back_pressure, args=(graph,), name="raygnn-back-pressure", daemon=True
            )
            self._follower.start()

    def make_room(self, tuning: MemoryTuning) -> None:
        if self._peers is not None and tuning.cache < self._peers.tuning.cache:
            self._peers = replace(self._peers, tuning=tuning)
            self._limit_memory()

    def rendezvous_address(self, one_node: bool) -> str | tuple[str, int]:
        """Return the address of this rank's rendezvous store.

        The store is never closed, since a trainer of an earlier generation may still be connecting to it.
        """
        from raygnn.training.distributed import group

        if one_node not in self._rendezvous_stores:
            self._rendezvous_stores[one_node] = group.RendezvousStore(self._process.address, one_node=one_node)
        return self._rendezvous_stores[one_node].place

    def join(self, rendezvous: Rendezvous, rank: int) -> None:
        self._trainer.join(rendezvous, rank)

    def leave(self) -> TrainerProgress:
        """Leave the process group. If a step failed with anything but a `Fault`, raise that error instead.

        A peer's `Fault` may have reached the driver first, and must not hide the real cause.
        """
        if (failure := self._ranges and self._ranges.failure) and not isinstance(failure, Fault):
            raise failure
        progress = self._trainer.leave()
        self._unmap_embeddings()
        return progress

    def make_sums(self, partition: int, share: int, shares: int) -> None:
        assert self._graph is not None
        graph, written = self._graph, lambda: None
        low, high = graph.manifest.node_types[0].offsets[partition : partition + 2]
        bounds = (low + (high - low) * each // shares for each in (share, share + 1))
        for first, rows in self._trainer.sums(*bounds):
            written()  # One block is on its way while the next is computed.
            written = graph.waiter(graph.partitions[partition].call(Partition.write_sums, first, rows), "keep its sums")
        written()

    def obstacle_to_layers(self) -> str | None:
        return self._trainer.obstacle_to_layers()

    def begin(self, step_range: StepRange) -> PassReport | None:
        return self._trainer.begin(step_range)

    def usage(self) -> dict[str, int]:
        return self._trainer.usage()

    def run(self, first: Step, count: int, save_scores: bool) -> RangeReport:
        assert self._ranges is not None
        evaluate = partial(self._trainer.evaluate, save_scores=self._save_scores if save_scores else None)
        return self._ranges.run(first, count, self._trainer.learn if first.learns else evaluate)

    def state(self, file: Path | None) -> Packed:
        return self._trainer.state(file)

    def adopt(self, state: Packed) -> None:
        self._trainer.adopt(state)

    def keep_as_best(self, epoch: int) -> None:
        self._trainer.keep_as_best(epoch)

    def start_from(self, weights: bytes) -> None:
        self._trainer.start_from(weights)

    def take_as_best(self, weights: bytes) -> None:
        self._trainer.take_as_best(weights)

    def return_to_best(self) -> None:
        self._growth = max(0, process_usage(os.getpid()).own - self._settled - self._trainer.cache_bytes)
        self._trainer.return_to_best()

    def best_weights(self, file: Path | None) -> Packed:
        return self._trainer.best_weights(file)

    def close(self) -> None:
        self._trainer.close()
        self._unmap_embeddings()

    def retire(self) -> str | None:
        """The node's agent must have been closed, which ends the thread that follows it."""
        assert self._state_before is not None
        before, trainer = self._state_before, weakref.ref(self._trainer)
        self._heap.stop()
        if self._follower is not None:
            self._follower.join(LONGEST_POLL_S)
        super().retire()
        return before.restore() if trainer() is None else "its model is still in use"

    def _unmap_embeddings(self) -> None:
        """A lost partition's table must be freed before its replacement can have the memory."""
        if self._learned is not None:
            self._learned.close()
        self._learned = None

    def _save_scores(self, split: str, rows: np.ndarray, scores: np.ndarray) -> None:
        assert self._graph is not None and self._peers is not None and self._peers.store is not None
        self._graph.waiter(self._peers.store.call(Store.add_scores, split, rows, scores), "save scores")()

    def _limit_memory(self) -> None:
        from raygnn.training.data import devices

        with self._limits_lock:
            prefetch, cache = self._memory_limits()
            self._trainer.limit_memory(prefetch=prefetch, cache_bytes=cache)
            if self._back_pressure == BACK_PRESSURE_LEVELS:
                devices.stop_keeping_freed_memory()
            devices.return_freed_memory()

    def _memory_limits(self) -> tuple[int, int]:
        """Return the prefetch depth and the cache's bytes, reduced by the node's back pressure."""
        assert self._peers is not None
        share, tuning = kept_share(self._back_pressure), self._peers.tuning
        return max(1, int(share * tuning.prefetch)), int(share * tuning.cache)

    def _follow_back_pressure(self, graph: GraphAccess) -> None:
        """Free memory when the node agent asks. This runs on a thread, so it need not wait for queued steps."""
        patience = Deadline(graph.deadline.seconds + LONGEST_POLL_S, graph.deadline.setting)
        with suppress(RunError):  # The driver replaces a lost agent.
            while self._back_pressure < BACK_PRESSURE_LEVELS:
                level = graph.agent.call(NodeAgent.back_pressure, self._back_pressure).result("answer", patience)
                if level > self._back_pressure:
                    self._back_pressure = level
                    self._limit_memory()
