"""Trainers that hand their state on, and groups that are walked away from. No Ray."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from raygnn import InputError
from raygnn.planning.placement.layout import MemoryTuning
from raygnn.sampling.schedule.steps import StepRange
from raygnn.spec.errors import Fault
from raygnn.training.distributed.group import Group, RendezvousStore
from raygnn.training.loop.trainer import Trainer
from raygnn.training.messages import Rendezvous
from tests.support.graphs import StoreContents, make_store, untidy_graph
from tests.support.ranks import HELD, pass_resources, setup_for

TRAINING = {"epochs": 25, "batch_size": 13, "num_neighbors": [3, 2], "shards": 3}


def relay(path, setup, leg):
    """Train alone, and pass the state to a new trainer every `leg` steps. Every second one samples on its device."""
    torch.set_num_threads(1)
    store, schedule, state, losses = StoreContents(path), setup.schedule, None, []
    sampler, steps = store.sampler(schedule, store.parts), list(StepRange(range(schedule.epochs)).steps(schedule))
    for start in range(0, len(steps), leg):
        trainer = Trainer(setup, torch.device("cpu"), "127.0.0.1")
        if state is not None:
            trainer.adopt(state)
        view, start_sampling = store.view(store.parts), lambda *shard: partial(sampler.shard, *shard)
        tuning = MemoryTuning(0, 2, 1, **HELD["all" if start // leg % 2 else "nothing"])
        trainer.connect(view, start_sampling, lambda: None, tuning, pass_resources(store))
        trainer.join(Rendezvous("", 1, 1, 1), 0)
        trainer.begin(StepRange(range(schedule.epochs), done=start))
        for step in steps[start : start + leg]:
            losses += (trainer.learn(step) if step.learns else trainer.evaluate(step)).metric_states
            trainer.keep_as_best(min(len(losses), 20))
        trainer.leave()
        state = trainer.state()
    return losses, state


def view_outlives_generation(path, setup, layerwise):
    store, trainer = StoreContents(path), Trainer(setup, torch.device("cpu"), "127.0.0.1")
    view, sampler = store.view(store.parts), store.sampler(setup.schedule, store.parts)
    start_sampling, resources = lambda *shard: partial(sampler.shard, *shard), pass_resources(store)
    trainer.connect(view, start_sampling, lambda: None, MemoryTuning(0, 2, 1), resources)
    trainer.join(Rendezvous("", 1, 1, 1), 0)
    trainer.begin(StepRange(splits=("val",), layerwise=True) if layerwise else StepRange(range(1)))
    trainer.leave()
    view = weakref.ref(view)
    gc.collect()
    return view() is not None


@pytest.mark.parametrize("layerwise", [False, True])
def test_a_trainer_that_leaves_lets_go_of_the_mapped_partitions(ranks, tmp_path, layerwise):
    store = make_store(tmp_path, untidy_graph(), 2)
    assert not ranks.call(view_outlives_generation, store.path, setup_for(store, training=TRAINING), layerwise)


def load_anothers_state(first, second):
    trainers = [Trainer(setup, torch.device("cpu"), "127.0.0.1") for setup in (first, second)]
    trainers[1].adopt(trainers[0].state())


@pytest.mark.parametrize(
    ("model", "sampling"), [("gat", "auto"), ("tests.support.models:Stateful", "auto"), ("sage", "labor")]
)
def test_a_trainer_goes_on_from_anothers_state_to_the_last_bit(ranks, tmp_path, model, sampling):
    store = make_store(tmp_path, untidy_graph(), 2)
    setup = setup_for(store, model=model, training=TRAINING | {"sampling": sampling})
    assert ranks.call(relay, store.path, setup, 35) == ranks.call(relay, store.path, setup, 1000)


def test_the_state_of_another_model_is_refused(ranks, tmp_path):
    store = make_store(tmp_path, untidy_graph())
    with pytest.raises(InputError, match="must be built the same way"):
        ranks.call(load_anothers_state, *(setup_for(store, model={"hidden": hidden}) for hidden in (8, 16)))


def walk_away(one_node):
    """Two ranks, as threads. The second stays silent, as on a node that has vanished."""
    rendezvous_store, ended, cpu = (
        RendezvousStore("127.0.0.1", one_node=one_node),
        threading.Event(),
        torch.device("cpu"),
    )

    def check():
        if ended.is_set():
            raise Fault("no longer wanted")

    def join(generation, rank, rendezvous_s=60):
        return Group(
            Rendezvous(rendezvous_store.place, generation, 2, rendezvous_s), rank, "127.0.0.1", cpu, 600, check
        )

    def given_up(wait):
        threading.Timer(0.3, ended.set).start()
        with pytest.raises(Fault, match="no longer wanted"):
            wait()
        ended.clear()

    with ThreadPoolExecutor(2) as pool:
        given_up(partial(join, 1, 0))
        first, silent = pool.map(partial(join, 2), range(2))
        given_up(first.start_sum(torch.ones(3)))
        first.leave()
        groups, values = list(pool.map(partial(join, 3, rendezvous_s=1), range(2))), torch.tensor([[1.0], [2.0]])
    wait = groups[0].start_sum(values[0])
    threading.Event().wait(1.5)  # The rendezvous's timeout must not apply to steps.
    groups[1].start_sum(values[1])()
    wait()
    for group in (silent, *groups):
        group.leave()
    return values.tolist()


@pytest.mark.parametrize("one_node", [True, False])
def test_a_silent_peer_holds_nobody_who_is_told_to_give_up(ranks, one_node):
    assert ranks.call(walk_away, one_node) == [[3.0], [3.0]]
