"""Callbacks hear of each step once, and stop a run at an exact step, however far ahead the trainers are."""

import json

import pytest

from tests.simulation.cluster import Cluster
from tests.simulation.jobs import SimulatedJob

SLOW = pytest.mark.slow


class Listener:
    def __init__(self, act=lambda event: None):
        self.events, self._act = [], act

    def __call__(self, event):
        self.events.append(event)
        return self._act(event)

    def numbers(self, kind):
        return [event[kind] for event in self.events if event["event"] == kind]


def at_step(number, act=lambda: True):
    return Listener(lambda event: event.get("step") == number and act())


def with_short_steps(job):
    """Give the job 2 epochs of many steps, so that its trainers run far ahead of the driver."""
    job.spec["training"] |= {"batch_size": 3, "epochs": 2}
    job.spec["checkpoints"], job.behaviour.shard_s = {}, 0.02
    return job


@pytest.mark.parametrize(
    ("store", "step"), [("plain", 9), pytest.param("learned", 9, marks=SLOW), pytest.param("plain", 22, marks=SLOW)]
)
def test_a_stop_does_not_depend_on_the_steps_that_were_queued_and_the_run_goes_on_from_it(
    simulate, stores, tmp_path, store, step
):
    (tmp_path / "slow").mkdir()
    with with_short_steps(SimulatedJob(Cluster(0, [1]), stores[store], tmp_path / "slow", 2)) as slow:
        slow.behaviour.shard_s = 2
        expected = slow.start(callbacks=[at_step(step)]).finish()
        assert "Repeating" not in slow.notes

    job, listener = with_short_steps(simulate(1, 1, store=store)[0]), at_step(step)
    assert job.start(callbacks=[listener]).finish() == expected and len(expected.epochs) == (step == 22)
    assert f"Repeating steps 1 to {step}," in job.notes and not job.events("rolled_back")
    assert listener.numbers("step") == list(range(1, step + 1)) and job.events("checkpoint")[-1]["step"] == step
    assert json.loads((job.output / "result.json").read_text())["stopped"] == {"callback": "Listener", "step": step}

    assert job.start(callbacks=[listener]).ends_as_if_undisturbed() and job.redone() == 0
    assert listener.events == [event for event in job.log if event["event"] in ("step", "epoch")]
    assert job.outcome.result["stopped"] is None


@pytest.mark.parametrize("step", [pytest.param(None, marks=SLOW), 14])
def test_each_step_is_given_once_across_lost_trainers_and_a_rollback(simulate, step):
    job, cluster = simulate(1, 1, epochs=6)
    listener, job.spec["checkpoints"] = at_step(step) if step else Listener(), {}
    job.start({"resources.trainers.min": 2}, callbacks=[listener]).expect("step", step=3)
    cluster.kill(cluster.workers("trainer")[0])
    job.expect("step", step=9)
    for trainer in cluster.workers("trainer"):
        cluster.kill(trainer)
    result = job.finish()
    assert job.events("rolled_back") and job.redone()
    assert {event["step"]: event["loss"] for event in listener.events if "step" in event} == result.losses
    assert listener.numbers("step") == list(range(1, (step or len(result.losses)) + 1))
    assert listener.numbers("epoch") == list(range(1, len(result.epochs) + 1))


def test_a_stop_among_the_steps_that_a_survivor_had_not_reported(simulate):
    job, cluster = simulate(1, 1)
    listener, queued = Listener(), []
    with_short_steps(job).start({"resources.trainers.min": 2}, callbacks=[listener])
    trainer = job.expect("step", step=4) and cluster.workers("trainer")[0].instance
    job.loop.run_until(lambda: trainer._steps >= listener.numbers("step")[-1] + 3, 60, "steps that are not reported")
    queued.append(listener.numbers("step")[-1] + 1)
    listener._act = lambda event: event.get("step") == queued[0]
    cluster.kill(cluster.workers("trainer")[1])
    result = job.finish()
    assert list(result.losses) == listener.numbers("step") == list(range(1, queued[0] + 1))
    assert json.loads(result.last_state)[1] == queued[0]


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_callback_that_raises_loses_no_step(simulate, error):
    def act():
        raise error("mine")

    job, listener = with_short_steps(simulate(1)[0]), at_step(9, act)
    other = Listener()
    assert isinstance(job.start(callbacks=[listener, other]).wait(), error) and other.events == listener.events
    assert job.events("checkpoint")[-1]["step"] == listener.numbers("step")[-1] >= 9
    assert job.start(callbacks=[listener]).ends_as_if_undisturbed() and job.redone() == 0
    assert listener.numbers("step") == [event["step"] for event in job.events("step")]


def test_a_slow_callback_times_nothing_out(simulate):
    job, _ = simulate(1, 1)
    listener = Listener(lambda event: event.get("step", 9) in (2, 9) and job.loop.sleep(100))
    with_short_steps(job).start({"resources.step_timeout_s": 5, "resources.max_failures": 0}, callbacks=[listener])
    assert job.ends_as_if_undisturbed() and job.loop.now() > 400 and "Waited" not in job.notes
