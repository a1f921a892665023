"""Processes are killed or frozen on three nodes. Results are compared to the last bit."""

import os
import signal

import psutil
import pytest

from tests.support.clusters import family, wait_for
from tests.support.victims import EPOCHS

pytestmark = pytest.mark.usefixtures("three_nodes")
TRAINERS = "trainer 0", "trainer 1", "trainer 2"


def at_full_strength(victim):
    victim.mark()
    victim.expect("step", trainers=3)
    return victim


def test_trainers_a_sampler_and_a_partition_are_killed_in_turn(victim, undisturbed):
    at_full_strength(victim.start())
    others = victim.actors()
    for name in ("trainer 0", "sampler 1.0", "partition 2"):
        assert victim.was_lost(*victim.strike(name))
        if name in TRAINERS:
            victim.expect("resized", trainers=2)
            victim.expect("step", trainers=2)
        victim.expect("actor_ready", name=name)
        victim.expect("step", trainers=3)
        del others[name]
    assert others.items() <= victim.actors().items()
    assert victim.finish() == undisturbed()
    assert (victim.redone(), [event["trainers"] for event in victim.events("resized")]) == (0, [2, 3])


@pytest.mark.slow
def test_a_trainer_is_killed_inside_an_all_reduce_and_another_during_the_recovery(victim, undisturbed):
    """While one is held in its forward pass, the others can only be waiting for its gradient."""
    slow = at_full_strength(victim.start()).actors()["trainer 0"]["pid"]
    victim.order(f"hold training {slow}")
    victim.held("training")
    waiting = psutil.Process(victim.actors()["trainer 2"]["pid"])
    wait_for(lambda: waiting.cpu_percent(1) < 10, "the others to wait")
    assert victim.was_lost(*victim.strike("trainer 2"))
    # The recovery cannot end before the one that is held has answered.
    assert victim.was_lost(*victim.strike("trainer 1"))
    assert not victim.events("resized")
    victim.cancel(f"hold training {slow}")
    victim.expect("step", trainers=1)
    assert victim.finish() == undisturbed()
    assert victim.redone() == 0


@pytest.mark.slow
def test_all_trainers_are_killed_at_once(victim, undisturbed):
    victim.start().expect("step", step=13)
    pids = victim.strike(*TRAINERS, number=signal.SIGSTOP)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    assert victim.was_lost(*pids)
    back = victim.expect("rolled_back")
    assert victim.finish() == undisturbed()
    assert back["step"] % 10 == 0 and victim.redone() == back["before"] - back["step"] > 0


@pytest.mark.slow
def test_frozen_and_hung_processes_are_found_by_their_deadlines(victim, undisturbed):
    at_full_strength(victim.start("resources.heartbeat_timeout_s=4", "resources.step_timeout_s=8"))
    for name in ("trainer 1", "partition 0"):
        assert victim.was_lost(*victim.strike(name, number=signal.SIGSTOP))
        assert "frozen for 4 s" in victim.expect("actor_lost", name=name)["cause"]
        victim.expect("actor_ready", name=name)
        victim.expect("step", trainers=3)
    hung = victim.actors()["trainer 2"]["pid"]
    victim.order(f"hold training {hung}")
    assert victim.was_lost(hung)
    assert victim.finish() == undisturbed()
    assert (victim.redone(), len(victim.events("actor_lost"))) == (0, 3)


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_gates_and_the_store_actor_are_replaced_too(three_nodes, victim, undisturbed):
    before = at_full_strength(victim.start()).actors()
    for near, title in (("trainer 1", "Gate"), ("trainer 0", "Gate"), ("trainer 0", "StoreActor")):
        node = three_nodes.node_of(before[near]["pid"])
        (process,) = [each for each in family(node.pid) if each.name().startswith(f"ray::{title}")]
        victim.mark()
        process.kill()
        assert ("gate" if title == "Gate" else "Lost store") in victim.expect("note")["text"]
        victim.expect("epoch")
        victim.expect("epoch")
    assert victim.actors() == before
    assert victim.finish() == undisturbed()
    assert victim.redone() == 0


@pytest.mark.slow
def test_repeated_failures_end_at_the_limit_with_the_first_cause(victim):
    victim.start("resources.trainers=1", "resources.max_failures=1", "resources.heartbeat_timeout_s=4").expect(
        "checkpoint"
    )
    victim.order("hold building")
    victim.strike("trainer 0", number=signal.SIGSTOP)
    os.kill(victim.held("building")[0], signal.SIGKILL)
    victim.wait(75)
    assert "trainer 0 failed 2 times" in victim.log
    assert "The first cause: Lost trainer 0: its process was frozen" in victim.log
    assert victim.status() == "failed"
