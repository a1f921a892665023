"""Real trainers in real processes and a real process group, with no Ray."""

import gc
import multiprocessing
import os
from dataclasses import dataclass
from functools import partial

import numpy as np
import safetensors.torch
import torch

from raygnn.api.jobs import read_job
from raygnn.graph.manifest import SPLITS
from raygnn.sampling.schedule import Agenda, Schedule
from raygnn.training.group import MeetingPoint
from raygnn.training.messages import Rendezvous, TrainerSetup
from raygnn.training.trainer import Trainer
from tests.support.graphs import StoreContents


@dataclass
class Outcome:
    losses: list
    weights: list
    """Each rank's."""
    scores: np.ndarray
    """By input id."""


def setup_for(store, **keys):
    job = read_job({"graph": {"store": store.path}}, None, keys)
    spec, training = job.spec, job.spec.training
    schedule = Schedule.of(spec, store.manifest, 1 if training.shards == "auto" else training.shards)
    return TrainerSetup.of(spec, store.manifest, schedule, job.recipe(store.manifest))


def gpus(count):
    """A GPU for each rank. Where there are too few, ranks share them."""
    return [f"cuda:{rank % torch.cuda.device_count()}" for rank in range(count)]


def take_device(device):
    """NCCL refuses two ranks on one GPU of one host, so each process is a host of its own."""
    gc.freeze()  # A new trainer collects garbage, and would go through all of PyG each time.
    torch.set_num_threads(1)
    if device != "cpu":
        os.environ["NCCL_HOSTID"] = str(os.getpid())
        torch.cuda.set_device(device)
    return torch.device(device)


def run_rank(path, setup, rendezvous, rank, device="cpu"):
    """Each rank has every `trainers`-th partition, and reaches the others by the remote path."""
    store, schedule = StoreContents(path), setup.schedule
    local = store.parts[rank :: max(2, rendezvous.trainers)]
    sampler, trainer = store.sampler(schedule, local), Trainer(setup, take_device(device), "127.0.0.1")
    view, start_sampling = store.view(local), lambda *shard: partial(sampler.shard, *shard)
    trainer.connect(
        view, start_sampling, lambda: None, prefetch=3, cache_bytes=480, device_cache_bytes=720 * (rank % 2)
    )
    trainer.join(rendezvous, rank)
    try:
        agenda, losses, scores = Agenda(range(schedule.epochs), SPLITS), [], {}

        def save(split, rows, probabilities):
            scores.update(zip(np.array(list(store.split(split)))[rows].tolist(), probabilities, strict=True))

        trainer.begin(agenda)
        in_epochs = sum(1 for _ in Agenda(agenda.epochs).steps(schedule))
        for number, step in enumerate(agenda.steps(schedule)):
            if step.learns:
                losses.append(trainer.learn(step).tallies[0].mean_loss)
            else:
                trainer.evaluate(step, save if number >= in_epochs else None)
        trainer.keep_as_best(1)
        return losses, trainer.best_weights(), scores
    finally:
        trainer.leave()


def merge(results):
    assert all(losses == results[0][0] for losses, _, _ in results)
    scores = {node: row for _, _, each in results for node, row in each.items()}
    return Outcome(
        results[0][0],
        [safetensors.torch.load(weights) for _, weights, _ in results],
        np.stack([scores[node] for node in range(len(scores))]),
    )


class Ranks:
    def __init__(self, most):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self._pool = context.Pool(most)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._pool.terminate()

    def call(self, function, *args):
        """Trainers change their process's allocator and process group, so none is made in the tests' own."""
        return self.together(function, [args])[0]

    def together(self, function, arguments):
        """Each call must wait for the others, or one process may take two."""
        calls = [self._pool.apply_async(function, args) for args in arguments]
        return [call.get(timeout=180) for call in calls]

    def train(self, store, trainers=1, devices=None, **keys):
        setup, meeting = setup_for(store, **keys), MeetingPoint("127.0.0.1", one_node=True)
        rendezvous = Rendezvous(meeting.place, 1, trainers, 60)
        ranked = enumerate(devices or ["cpu"] * trainers)
        return merge(self.together(run_rank, [(store.path, setup, rendezvous, *each) for each in ranked]))
