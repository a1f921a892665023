"""Processes are killed or frozen on three nodes. Results are compared to the last bit."""

import os
import signal

import psutil
import pytest

from tests.support.clusters import family, wait_for
from tests.support.victims import EPOCHS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("three_nodes")]


def at_full_strength(victim):
    """A job may begin without a trainer that is late."""
    victim.mark()
    victim.expect("step", trainers=3)
    return victim


def test_every_kind_of_actor_is_killed_and_no_step_is_redone(three_nodes, victim, undisturbed):
    """The faults share a run, since its start takes longer than any of them."""
    at_full_strength(victim.start())
    kill_a_trainer_a_sampler_and_a_partition(victim)
    kill_gates_and_the_store_actor(three_nodes, victim)
    kill_inside_an_all_reduce_and_during_the_recovery(victim)
    assert victim.finish() == undisturbed()
    assert victim.redone() == 0


def kill_a_trainer_a_sampler_and_a_partition(victim):
    others, resizes = victim.actors(), len(victim.events("resized"))
    for name in ("trainer 0", "sampler 1.0", "partition 2"):
        assert victim.was_lost(*victim.strike(name))
        if name.startswith("trainer"):
            victim.expect("resized", trainers=2)
            victim.expect("step", trainers=2)
        victim.expect("actor_ready", name=name)
        victim.expect("step", trainers=3)
        del others[name]
    assert others.items() <= victim.actors().items()
    assert [event["trainers"] for event in victim.events("resized")[resizes:]] == [2, 3]


def kill_gates_and_the_store_actor(cluster, victim):
    before = victim.actors()
    for near, title in (("trainer 1", "Gate"), ("trainer 0", "Gate"), ("trainer 0", "StoreActor")):
        node = cluster.node_of(before[near]["pid"])
        (process,) = [each for each in family(node.pid) if each.name().startswith(f"ray::{title}")]
        victim.mark()
        process.kill()
        assert ("gate" if title == "Gate" else "Lost store") in victim.expect("note")["text"]
        victim.expect("epoch")
        victim.expect("epoch")
    assert victim.actors() == before


def kill_inside_an_all_reduce_and_during_the_recovery(victim):
    """While one is held in its forward pass, the others can only be waiting for its gradient."""
    slow, resizes = victim.actors()["trainer 0"]["pid"], victim.events("resized")
    victim.order(f"hold training {slow}")
    victim.held("training")
    waiting = psutil.Process(victim.actors()["trainer 2"]["pid"])
    wait_for(lambda: waiting.cpu_percent(1) < 10, "the others to wait")
    assert victim.was_lost(*victim.strike("trainer 2"))
    # The recovery cannot end before the one that is held has answered.
    assert victim.was_lost(*victim.strike("trainer 1"))
    assert victim.events("resized") == resizes
    victim.cancel(f"hold training {slow}")
    victim.expect("step", trainers=1)


def test_frozen_and_hung_processes_are_found_and_then_all_trainers_are_killed(victim, undisturbed):
    at_full_strength(victim.start("resources.heartbeat_timeout_s=4", "resources.step_timeout_s=8"))
    for name in ("trainer 1", "partition 0"):
        assert victim.was_lost(*victim.strike(name, number=signal.SIGSTOP))
        assert "frozen for 4 s" in victim.expect("actor_lost", name=name)["cause"]
        victim.expect("actor_ready", name=name)
        victim.expect("step", trainers=3)
    hung = victim.actors()["trainer 2"]["pid"]
    victim.order(f"hold training {hung}")
    assert victim.was_lost(hung)
    victim.mark()
    victim.expect("checkpoint")
    victim.expect("epoch")
    victim.expect("step")
    assert (victim.redone(), len(victim.events("actor_lost"))) == (0, 3)

    pids = victim.strike(*victim.actors("trainer"), number=signal.SIGSTOP)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    assert victim.was_lost(*pids)
    back = victim.expect("rolled_back")
    assert victim.finish() == undisturbed()
    assert back["step"] % 10 == 0 and victim.redone() == back["before"] - back["step"] > 0


@pytest.mark.long
def test_kills_during_start_up_validation_and_prediction(victim, undisturbed):
    victim.order("hold building")
    victim.start("task.predict=all")
    os.kill(victim.held("building")[0], signal.SIGKILL)
    assert victim.expect("actor_lost", role="trainer")["pid"] is None
    victim.cancel("hold building")
    at_full_strength(victim)

    victim.order("hold evaluating")
    validating = victim.held("evaluating")[0]
    os.kill(validating, signal.SIGKILL)
    victim.cancel("hold evaluating")
    assert victim.was_lost(validating)
    victim.expect("epoch")

    victim.cancel("slowly")
    victim.expect("epoch", epoch=EPOCHS - 6)
    victim.order("slowly")
    victim.expect("predicting", step=1)
    victim.order("hold evaluating")
    assert victim.was_lost(*victim.strike(next(iter(victim.actors("trainer")))))
    victim.cancel("hold evaluating")
    victim.expect("predicting")
    assert victim.finish() == undisturbed()
    assert victim.redone() == 0


def test_repeated_failures_end_at_the_limit_with_the_first_cause(victim):
    limits = "resources.max_failures=1", "resources.heartbeat_timeout_s=4"
    victim.start("resources.trainers=1", "checkpoints.every_steps=2", *limits).expect("checkpoint")
    victim.order("hold building")
    victim.strike("trainer 0", number=signal.SIGSTOP)
    os.kill(victim.held("building")[0], signal.SIGKILL)
    victim.wait(75)
    assert "trainer 0 failed 2 times" in victim.log
    assert "The first cause: Lost trainer 0: its process was frozen" in victim.log
    assert victim.status() == "failed"
