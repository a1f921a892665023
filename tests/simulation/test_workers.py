"""Single workers are killed, frozen or hung, at chosen moments."""

import numpy as np
import pytest

import raygnn


def at_full_strength(job):
    job.mark().expect("step", trainers=3)
    return job


def kill_at(job, method, moment="before", worker="trainer"):
    """Kill the next such worker that gets to a call, and wait for the job to notice."""

    def matches(called, name, at):
        return called.name.startswith(worker) and (name, at) == (method, moment)

    job.cluster.at_call(matches, job.cluster.kill)
    return job.expect("actor_lost")


@pytest.mark.parametrize("name", ["trainer 0", "sampler 1.0", "partition 2", "store", "agent node00", "agent node01"])
def test_a_worker_is_replaced_alone_and_no_step_is_redone(simulate, name):
    job, cluster = simulate(1, 1, 1, epochs=12)
    at_full_strength(job.start())
    others = set(cluster.workers()) - {victim := cluster.worker(name)}
    cluster.kill(victim)
    assert ("Replacing the agent" if name.startswith("agent") else f"Lost {name}") in job.expect("note")["text"]
    job.expect("step")
    at_full_strength(job)
    assert others < set(cluster.workers())
    assert [event["trainers"] for event in job.events("resized")] == ([2, 3] if name == "trainer 0" else [])
    assert job.ends_as_if_undisturbed() and job.redone() == 0


def test_an_all_reduce_that_ends_on_some_ranks_only_is_committed_once(simulate):
    job, cluster = simulate(1, 1, 1, epochs=12)
    at_full_strength(job.start())
    steps = []

    def kill_another(ahead):
        trainers = cluster.workers("trainer")
        cluster.kill(victim := next(each for each in trainers if each is not ahead))
        cluster.at_call(
            lambda worker, method, moment: method == "adopt",
            lambda worker: steps.extend(each.instance._steps for each in trainers if each is not victim),
        )

    cluster.at_call(lambda worker, method, moment: (method, moment) == ("all-reduce", "partly summed"), kill_another)
    resized = job.expect("resized", trainers=2)
    assert sorted(steps) == [resized["step"] - 1, resized["step"]], "the survivors were one step apart"
    assert job.ends_as_if_undisturbed() and job.redone() == 0


def test_a_second_trainer_is_killed_during_the_recovery(simulate):
    job, cluster = simulate(1, 1, 1, epochs=12)
    at_full_strength(job.start())
    cluster.kill(cluster.worker("trainer 2"))
    job.expect("actor_lost")
    kill_at(job, "join")
    assert job.expect("resized")["trainers"] == 1
    assert job.ends_as_if_undisturbed() and job.redone() == 0


def test_kills_during_start_up_validation_and_prediction(simulate):
    job, _ = simulate(1, 1, 1, epochs=12)
    assert kill_at(job.start({"task.inference": "sampled"}), "construct")["pid"] is None
    at_full_strength(job)
    job.expect("epoch")
    for _ in range(4):
        job.expect("step")
    kill_at(job, "run", "after")
    assert job.expect("epoch")["val"]
    job.expect("predicting", step=1)
    kill_at(job, "run")
    kill_at(job, "add_scores", worker="store")
    assert job.expect("predicting")["step"] == 1, "a new store worker needs all the scores again"
    assert job.ends_as_if_undisturbed() and job.redone() == 0


def test_frozen_and_hung_workers_are_found(simulate):
    job, cluster = simulate(1, 1, 1, epochs=30)
    at_full_strength(job.start({"resources.heartbeat_timeout_s": 4, "resources.step_timeout_s": 8}))
    for name in ("trainer 1", "partition 0"):
        cluster.freeze(cluster.worker(name))
        assert "frozen for 4 s" in job.expect("actor_lost", name=name)["cause"]
        at_full_strength(job)
    cluster.worker("trainer 2").instance.is_hung = True
    assert "resources.step_timeout_s" in job.expect("actor_lost", name="trainer 2")["cause"]
    assert job.ends_as_if_undisturbed()
    assert (job.redone(), len(job.events("actor_lost"))) == (0, 3)


def test_a_store_that_freezes_before_its_agent_knows_it_is_replaced_once_a_start_fails_for_want_of_it(simulate):
    job, cluster = simulate(1, 1, 1, epochs=30)
    at_full_strength(job.start({"resources.start_timeout_s": 60}))
    cluster.kill(cluster.worker("store"))
    job.expect("actor_lost", name="store")
    cluster.freeze(job.loop.run_until(lambda: [each for each in cluster.workers("store") if each.is_alive], 9, "it")[0])
    frozen_at = job.loop.now()
    cluster.kill(cluster.worker("partition 1"))  # Its successor waits for the store.
    job.loop.after(30, lambda: cluster.kill(cluster.worker("trainer 0")))  # Its successor's start counts as progress.
    assert "store to start" in job.expect("actor_lost", name="store")["cause"]
    assert job.loop.now() - frozen_at < 75
    assert job.ends_as_if_undisturbed()


def test_a_dead_store_is_replaced_even_if_its_agent_is_frozen(simulate):
    job, cluster = simulate(1, 1, 1, epochs=30)
    at_full_strength(job.start({"resources.heartbeat_timeout_s": 60, "resources.max_failures": 3}))
    cluster.freeze(cluster.worker("agent node00"))
    cluster.kill(cluster.worker("partition 1"))  # Its successor needs the store.
    job.expect("actor_lost", name="partition 1")
    job.loop.after(0.3, lambda: cluster.kill(cluster.worker("store")))  # The driver has pinged it by now.
    assert job.ends_as_if_undisturbed()


def test_without_any_trainer_the_job_goes_back_to_its_checkpoint(simulate):
    job, cluster = simulate(1, 1, 1, epochs=6)
    job.behaviour.shard_s = 2  # So each step is reported alone, before the next checkpoint's is done.
    job.start().expect("step", step=13)
    for trainer in cluster.workers("trainer"):
        cluster.kill(trainer)
    back = job.expect("rolled_back")
    assert job.ends_as_if_undisturbed()
    assert (back["step"], job.redone()) == (10, back["before"] - 10)


def test_repeated_failures_end_at_the_limit_with_the_first_cause(simulate):
    job, cluster = simulate(1)
    job.start({"resources.max_failures": 1}).expect("checkpoint")
    cluster.freeze(cluster.worker("trainer 0"))
    job.expect("actor_lost")
    kill_at(job, "construct")
    error = job.wait()
    assert error.resumable and "trainer 0 failed 2 times" in str(error)
    assert "The first cause: Lost trainer 0: its process was frozen" in str(error)
    assert raygnn.load_run(job.output).result["status"] == "failed"


def test_a_trainer_that_keeps_dying_comes_back_later_each_time(simulate):
    job, cluster = simulate(1, 1)
    job.start().expect("step", trainers=2)
    gaps = []
    for _ in range(4):
        cluster.kill(cluster.worker("trainer 1"))
        began = job.loop.now()
        job.loop.run_until(lambda: job.nodes_of("trainer 1"), 100, "its return")
        gaps.append(round(job.loop.now() - began))
        job.expect("step", trainers=2)
    assert np.allclose(gaps, [0, 2, 6, 14], atol=1.5)


def test_learned_embeddings_outlive_a_trainer_and_go_back_with_a_partition(simulate):
    job, cluster = simulate(1, 1, store="learned", epochs=20)
    job.start().expect("checkpoint")
    cluster.kill(cluster.worker("trainer 1"))
    job.expect("step", trainers=1)
    assert not job.events("rolled_back")

    job.expect("checkpoint")
    job.expect("step")
    cluster.kill(cluster.worker("partition 2"))
    assert job.expect("rolled_back")["step"] % 5 == 0

    job.expect("step", trainers=2)
    job.interrupt()
    assert isinstance(job.wait(), KeyboardInterrupt)
    last = job.events("step")[-1]["step"]
    assert job.start().expect("resumed")["step"] == last

    job.expect("step", trainers=2)
    cluster.drain(cluster.nodes[1])
    job.expect("actor_ready", name="partition 2", node="node00")
    assert job.ends_as_if_undisturbed()
    assert len(job.events("rolled_back")) == 1, "a partition that moves takes its embeddings along"


def test_a_long_pass_outlasts_the_deadline_and_survives_a_kill(simulate):
    job, cluster = simulate(1, 1, epochs=4)
    job.spec["training"]["mode"], job.behaviour.shard_s = "full_graph", 20
    job.start({"resources.step_timeout_s": 3}).expect("step", step=2)
    assert not job.events("actor_lost")
    cluster.kill(cluster.worker("trainer 1"))
    job.expect("resized", trainers=1)
    assert job.ends_as_if_undisturbed() and len(job.events("actor_lost")) == 1
    assert min(epoch["train_s"] for epoch in job.outcome.result["epochs"]) > 3


def test_predicting_survives_a_lost_trainer_and_is_marked_only_at_the_end(simulate, tmp_path):
    job, _ = simulate(1, 1, epochs=1)
    job.start().finish()

    def predict(name):
        keys = {"task.inference": "sampled", "training.shards": 2}
        return job.drive(lambda: raygnn.predict(job.output, output=tmp_path / name, overrides=keys))

    calm = predict("calm").wait().to_arrow()
    predict("harmed").expect("predicting", step=2)
    kill_at(job, "run")
    assert not (tmp_path / "harmed/_SUCCESS").exists()
    assert job.wait().to_arrow() == calm and (tmp_path / "harmed/_SUCCESS").exists()


@pytest.mark.parametrize("name", ["sampler 0.0", "trainer 0"])
def test_a_loader_asks_again_for_what_was_lost(simulate, name):
    job, cluster = simulate(1)

    def load():
        with raygnn.loader(job.spec) as loader:
            calm = [batch.n_id.tolist() for batch in loader.batches(epoch=0)]
            first = next(again := loader.batches(epoch=0))
            cluster.kill(cluster.worker(name))
            return calm, [batch.n_id.tolist() for batch in (first, *again)]

    calm, harmed = job.drive(load).wait()
    assert harmed == calm and [event["name"] for event in job.events("actor_lost")] == [name]
