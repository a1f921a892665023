"""Steps go to the trainers in ranges, and whatever happens in the middle of one still acts on one step."""

import pytest

from raygnn.spec.errors import RunError
from tests.simulation.trainer import Trainer

EPOCHS = 3


@pytest.fixture
def quick(simulate):
    """Return the function that makes a job of many short steps, with no checkpoints by their number."""

    def quick(*cpus, store="plain"):
        job, cluster = simulate(*cpus, store=store, epochs=EPOCHS)
        job.spec["training"]["batch_size"], job.spec["checkpoints"], job.behaviour.shard_s = 1, {}, 0.02
        job.spec["resources"]["trainers"]["max"] = 2
        return job, cluster

    return quick


def inside_a_range(job, trainers):
    """Let time pass until a trainer has done some training steps of a range and has more to do. Return that trainer."""
    job.mark().expect("step", trainers=trainers)
    found = []

    def matches(worker, method, moment):
        if method == "step":
            step, place, count = worker.instance.running
            return step.learns and 3 <= place < count - 5

    job.cluster.at_call(matches, found.append)
    return job.loop.run_until(lambda: found, 60, "the middle of a range")[0]


def committed(job):
    return [event["step"] for event in job.events("step")]


def calls(cluster, method):
    return sum(called == method for *_, called in cluster.trace)


def test_short_steps_share_calls_and_keep_their_events_and_checkpoints(quick):
    job, cluster = quick(1)
    job.start({"checkpoints.every_steps": 31, "task.inference": "sampled"})
    assert job.ends_as_if_undisturbed()
    last = committed(job)[-1]
    assert [event["step"] for event in job.events("checkpoint")] == [*range(31, last, 31), last]
    assert calls(cluster, "step") > 6 * calls(cluster, "run")
    times, timings = [event["time"] for event in job.events("step")], job.events("timing")
    assert times == sorted(times) and sum(event["steps"] for event in timings) == last
    assert (timings[0]["steps"], timings[0]["warm_up"], timings[1]["warm_up"]) == (3, True, False)
    predicting = job.events("predicting")
    assert [event["step"] for event in predicting] == list(range(1, predicting[0]["steps"] + 1))


def test_slow_steps_go_one_at_a_time(simulate):
    job, cluster = simulate(1, epochs=2)
    job.behaviour.shard_s = 1
    job.start({"task.inference": "sampled"}).finish()
    assert calls(cluster, "step") == calls(cluster, "run") > 8


@pytest.mark.slow
@pytest.mark.parametrize("store", ["plain", "learned"])
def test_a_kill_and_a_stop_lose_none_of_the_steps_that_were_never_reported(quick, store):
    job, cluster = quick(1, 1, store=store)
    survivor = inside_a_range(job.start({"resources.trainers.min": 2}), 2)
    reported, applied = committed(job)[-1], survivor.instance._steps
    cluster.kill(next(each for each in cluster.workers("trainer") if each is not survivor))
    assert applied >= reported + 3

    trainer = inside_a_range(job.mark().expect("actor_ready") and job, 2)
    _, place, count = trainer.instance.running
    applied, job.behaviour.shard_s = trainer.instance._steps, 1
    job.interrupt()
    assert isinstance(job.wait(), KeyboardInterrupt)
    assert applied <= committed(job)[-1] == job.events("checkpoint")[-1]["step"] < applied + count - place

    job.behaviour.shard_s = 0.02
    assert job.start().ends_as_if_undisturbed() and job.redone() == 0


@pytest.mark.parametrize("shard_s", [0.1, 5])
def test_a_drained_node_is_left_soon_even_if_the_steps_have_become_slow(quick, shard_s):
    job, cluster = quick(1, 1)
    inside_a_range(job.start(), 2)
    job.behaviour.shard_s, began = shard_s, job.loop.now()
    cluster.drain(cluster.nodes[1])
    resized = job.expect("resized", trainers=1)
    assert job.loop.now() - began < 10 + 3 * shard_s
    job.behaviour.shard_s = 0.02
    assert job.ends_as_if_undisturbed() and job.redone() == 0 and not job.events("actor_lost")
    assert next(event for event in job.events("step") if event["step"] > resized["step"])["trainers"] == 1


def test_the_deadline_is_that_of_a_step_and_not_of_its_range(quick):
    job, _ = quick(1)
    inside_a_range(job.start({"resources.step_timeout_s": 4}), 1)
    job.behaviour.shard_s = 2
    job.mark().expect("step")
    job.behaviour.shard_s = 0.02
    assert "Waited" not in job.notes

    trainer = inside_a_range(job, 1)
    trainer.instance.is_hung, began = True, job.loop.now()
    assert "to finish one of steps" in job.expect("note")["text"] and 3.9 < job.loop.now() - began < 4.6
    assert job.ends_as_if_undisturbed()


@pytest.mark.parametrize("meanwhile", ["nothing", "a kill", "a stop"])
def test_nothing_is_saved_from_after_a_loss_that_is_not_finite(quick, meanwhile):
    job, cluster = quick(1, 1)
    trainer = inside_a_range(job.start({"checkpoints.every_steps": 20}), 2)
    bad = job.behaviour.diverges_at = trainer.instance._steps + 2
    job.loop.run_until(lambda: trainer.instance._steps == bad, 60, "that step")
    if meanwhile == "a kill":
        cluster.kill(next(each for each in cluster.workers("trainer") if each is not trainer))
    elif meanwhile == "a stop":
        job.interrupt()
    error = job.wait()
    assert isinstance(error, KeyboardInterrupt) if meanwhile == "a stop" else f"is nan at step {bad}," in str(error)
    assert committed(job) == list(range(1, bad + 1)) and trainer.instance._steps == bad
    assert all(event["step"] < bad for event in job.events("checkpoint")) and not (job.output / "model").exists()


def test_the_steps_before_an_error_have_their_events(quick, monkeypatch):
    job, _ = quick(1, 1)
    trainer = inside_a_range(job.start(), 2)
    last, learn = trainer.instance._steps + 2, Trainer._learn

    def failing(self, step):
        if self is trainer.instance and self._steps == last:
            raise KeyError("a mistake")
        return learn(self, step)

    monkeypatch.setattr(Trainer, "_learn", failing)
    error = job.wait()
    assert type(error) is RunError and "a mistake" in str(error)
    assert committed(job) == list(range(1, last + 1))
