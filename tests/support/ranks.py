"""Real trainers in real processes and a real process group, with no Ray."""

import gc
import multiprocessing
import os
import threading
from dataclasses import dataclass
from functools import partial
from multiprocessing.managers import BaseManager

import numpy as np
import safetensors.torch
import torch

from raygnn.embeddings.partitions import MappedPartitions
from raygnn.embeddings.shared_table import SharedTable
from raygnn.embeddings.table import LearnedRows
from raygnn.graph.format.manifest import SPLITS
from raygnn.graph.format.store_files import in_place
from raygnn.jobs.job import read_job
from raygnn.planning.placement.layout import MemoryTuning
from raygnn.sampling.schedule.steps import StepRange, node_type_of
from raygnn.tasks.metrics import merged
from raygnn.training.distributed.group import RendezvousStore
from raygnn.training.loop.steps import PassResources
from raygnn.training.loop.trainer import Trainer
from raygnn.training.messages import Rendezvous
from tests.support.graphs import StoreContents

HELD = {
    "nothing": {},
    "features": {"device_cache": 2**30},
    "edges": {"device_edges": True, "device_cache": 0},
    "hot rows": {"device_edges": True, "device_cache": 240},
    "all": {"device_edges": True, "device_cache": 2**30},
}
"""What a trainer may hold on its device."""


@dataclass
class Outcome:
    losses: list
    weights: list
    """Each rank's."""
    scores: np.ndarray
    """By row of the input."""
    embeddings: dict
    """For a task on edges: by node type, then by input id."""
    metrics: dict
    learned: dict = None


def job_for(store, **keys):
    return read_job({"graph": {"store": store.path}}, keys.pop("overrides", None), keys)


def setup_for(store, **keys):
    job = job_for(store, **keys)
    return job.setup(store.manifest, 1 if job.spec.training.shards == "auto" else job.spec.training.shards)


def pass_resources(store, table_bytes=2**30, folder=None, learned=None):
    return PassResources(store.seed_arrays(), table_bytes, folder, learned=learned)


class Partitions:
    """Every partition's learned embeddings. As in an actor, one call runs at a time."""

    def __init__(self, path, setup):
        self._store, self._lock, self._widths = StoreContents(path), threading.Lock(), setup.learned.widths
        arrays = [in_place(path, setup.manifest, setup.manifest.partition_files(index)) for index in self._store.parts]
        self._rows = [LearnedRows(setup.manifest, index, each, setup.learned) for index, each in enumerate(arrays)]
        self.tell("align", 0, 1)

    def call(self, partition, method, args):
        with self._lock:
            return getattr(self._rows[partition], method)(1, *args)

    def path(self, partition):
        return self._rows[partition].path

    def tell(self, method, *args):
        return [getattr(rows, method)(*args) for rows in self._rows]

    def tables(self, steps):
        """By node type, then by input id."""
        self.tell("keep_as_best", steps, steps + 1)
        types = [node_type for node_type, width in enumerate(self._widths) if width]
        parts = {each: [rows for _, rows in self.tell("read_best", each, 0, None)] for each in types}
        return {each: np.concatenate(rows)[self._store.global_id(each)] for each, rows in parts.items()}


class Manager(BaseManager):
    pass


Manager.register("Partitions", Partitions)


@dataclass
class Calling:
    """What a trainer is given to reach `Partitions`."""

    partitions: Partitions

    def pull(self, partition, *args):
        rows = self.partitions.call(partition, "pull", args)
        return lambda: rows

    def push(self, partition, *args):
        self.partitions.call(partition, "push", args)
        return lambda: None


def gpus(count):
    """A GPU for each rank. Where there are too few, ranks share them."""
    return [f"cuda:{rank % torch.cuda.device_count()}" for rank in range(count)]


def take_device(device):
    """NCCL refuses two ranks on one GPU of one host, so each process is a host of its own."""
    gc.collect()
    gc.freeze()  # A new trainer collects garbage, and would go through all of PyG each time.
    torch.set_num_threads(1)
    if device != "cpu":
        os.environ["NCCL_HOSTID"] = str(os.getpid())
        torch.cuda.set_device(device)
    return torch.device(device)


def run_rank(path, setup, rendezvous, rank, device, partitions, layerwise, held="nothing"):
    """Each rank has every `trainers`-th partition, and reaches the others by the remote path."""
    store, schedule = StoreContents(path), setup.schedule
    local = store.parts[rank :: max(2, rendezvous.trainers)]
    sampler, trainer = store.sampler(schedule, local), Trainer(setup, take_device(device), "127.0.0.1")
    view, start_sampling = store.view(local, schedule=schedule), lambda *shard: partial(sampler.shard, *shard)
    # Odd ranks cache a few rows on their device.
    tuning = MemoryTuning(480, 3, 1, **({"device_cache": 720 * (rank % 2)} | HELD[held]))
    mapped = {at: SharedTable(setup.manifest, at, setup.learned, partitions.path(at)) for at in local}
    learned = MappedPartitions(mapped, 1, Calling(partitions))
    trainer.connect(view, start_sampling, lambda: None, tuning, pass_resources(store, learned=learned))
    trainer.join(rendezvous, rank)
    try:
        losses, scores, metric_states = [], {}, {"val": [], "test": []}

        def save(split, rows, values):
            rows = store.seeds(split, "row")[rows] if split in SPLITS else rows
            scores.setdefault(node_type_of(split), {}).update(zip(rows.tolist(), values, strict=True))

        trainer.begin(step_range := StepRange(range(schedule.epochs)))
        for step in step_range.steps(schedule):
            losses += (
                [trainer.learn(step).metric_states[0].mean_loss]
                if step.learns
                else trainer.evaluate(step).metric_states[:0]
            )
        assert not layerwise or (obstacle := trainer.obstacle_to_layers()) is None, obstacle
        trainer.begin(step_range := StepRange(splits=tuple(schedule.sizes), layerwise=layerwise))
        for step in step_range.steps(schedule):
            metric_states.get(step.split, []).extend(trainer.evaluate(step, save).metric_states)
        trainer.keep_as_best(1)
        return losses, trainer.best_weights(), scores, metric_states
    finally:
        trainer.leave()


def merge(results, evaluator):
    losses, weights, scores, metric_states = zip(*results, strict=True)
    assert all(each == losses[0] for each in losses)
    tables = {}
    for kind in set().union(*scores):
        rows = {row: values for each in scores for row, values in each.get(kind, {}).items()}
        tables[kind] = np.stack([rows[row] for row in range(len(rows))])
    metrics = {
        split: evaluator.metrics(merged([one for each in metric_states for one in each[split]]))
        for split in metric_states[0]
    }
    return Outcome(losses[0], list(map(safetensors.torch.load, weights)), tables.pop(None), tables, metrics)


class Ranks:
    def __init__(self, most):
        # With a GPU, the imports initialise its driver, which a forked process then cannot use.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        context.set_forkserver_preload([__name__])
        self._pool, self._manager = context.Pool(most), Manager(ctx=context)
        self._manager.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._pool.terminate()
        self._manager.shutdown()

    def call(self, function, *args):
        """Run it in another process, where a trainer may change torch's threads and generators."""
        return self.together(function, [args])[0]

    def together(self, function, arguments):
        """Each call must wait for the others, or one process may take two."""
        calls = [self._pool.apply_async(function, args) for args in arguments]
        return [call.get(timeout=180) for call in calls]

    def train(self, store, trainers=1, devices=None, layerwise=False, change=lambda setup: setup, held=None, **keys):
        """`held` has a key of `HELD` for each rank."""
        setup, rendezvous_store = change(setup_for(store, **keys)), RendezvousStore("127.0.0.1", one_node=True)
        rendezvous, partitions = (
            Rendezvous(rendezvous_store.place, 1, trainers, 60),
            self._manager.Partitions(store.path, setup),
        )
        ranked = enumerate(zip(devices or ["cpu"] * trainers, held or ["nothing"] * trainers, strict=True))
        results = self.together(
            run_rank,
            [
                (store.path, setup, rendezvous, rank, device, partitions, layerwise, own)
                for rank, (device, own) in ranked
            ],
        )
        outcome = merge(results, job_for(store, **keys).evaluator(store.manifest))
        outcome.learned = partitions.tables(len(outcome.losses))
        return outcome
