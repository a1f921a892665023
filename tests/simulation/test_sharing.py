"""Several jobs on one cluster: the cores that they reserve, the order in which they start, and how long they wait."""

from contextlib import ExitStack

import pytest

import raygnn
from raygnn.control.sharing.queue import LEASE_S
from raygnn.spec.job import Resources
from raygnn.spec.units import GB
from tests.simulation.cluster import Cluster
from tests.simulation.jobs import SimulatedJob

ONE = {"resources.trainers": 1}


@pytest.fixture
def share(stores, tmp_path):
    """Return the function that makes a cluster, and a job named job0, job1 and so on for each number of epochs."""
    with ExitStack() as stack:

        def share(cpus, epochs):
            cluster, jobs = Cluster(0, cpus), []
            for index, count in enumerate(epochs):
                jobs.append(stack.enter_context(SimulatedJob(cluster, stores["plain"], tmp_path / str(index), count)))
                jobs[-1].spec["name"] = f"job{index}"
            return cluster, *jobs

        yield share


@pytest.fixture
def default_of_30_s(monkeypatch):
    """Return the overrides that stand in for a default timeout of 30 s, since 600 s take long to simulate."""
    monkeypatch.setattr(Resources, "limits_queueing", False)
    return {"resources.wait_timeout_s": 30}


def hold(cluster, node=0, by="other-abc123 trainer 0", **amounts):
    """Reserve resources as another raygnn job would, or under another name as another program."""
    return cluster.reserve(by, [amounts], {"ray.io/node-id": cluster.nodes[node].id})


def cores_reserved(cluster):
    return [node.resources["CPU"] - cluster.free(node)["CPU"] for node in cluster.nodes]


def test_five_jobs_with_room_for_two_finish_in_order(share):
    cluster, *jobs = share([4], [1, 3, 3, 3, 3])
    for job in jobs:
        job.start(ONE | {"resources.cpus_per_trainer": 2}).loop.run_for(3)
    ended, most = [], 0

    def watch():
        nonlocal most
        most = max(most, len(cluster.workers("trainer")))
        ended.extend(job for job in jobs if not job.is_running and job not in ended)
        return len(ended) == 5

    cluster.loop.run_until(watch, 600, "all jobs to end")
    assert (ended, most, cluster.queue) == (jobs, 2, {})
    assert all(job.ends_as_if_undisturbed() for job in jobs)
    told = [event["reason"] for event in jobs[4].events("waiting")]
    assert "number 3 in the queue, behind job2-" in told[0] and ", job3-" in told[0]
    assert "number 2 in the queue, behind job3-" in told[1] and len(set(told)) == len(told)


def test_a_job_waits_for_other_jobs_without_limit_unless_told(share):
    cluster, patient, told = share([1], [1, 1])
    held = hold(cluster, CPU=1)
    patient.start().expect("waiting")
    error = told.start({"resources.wait_timeout_s": 600}).wait()
    assert "Waited 600 s for its turn" in str(error) and error.resumable
    cluster.loop.run_for(60)
    assert patient.is_running and [each for each in cluster.reservations if each.node] == [held]
    assert patient.notes.count("Waiting") == 1 and "first in the queue. Running: other-abc123" in patient.notes
    held.release()
    patient.finish()
    assert "wait_timeout_s" not in (patient.output / "spec.yaml").read_text(), "its record would set a limit"


def test_a_job_that_waits_for_another_program_is_passed_and_gives_up(share, default_of_30_s):
    cluster, stuck, later = share([1, 1], [1, 1])
    hold(cluster, 1, "a server", CPU=1)
    stuck.start(default_of_30_s | {"resources.placement.trainers": {"ray.io/node-id": "node01"}}).expect("waiting")
    assert later.start(ONE).expect("planned") and stuck.is_running
    assert "Waited 30 s for a free CPU" in str(stuck.wait()) and not cluster.queue


def test_a_job_that_can_never_fit_is_refused_without_waiting_for_its_turn(share):
    cluster, waiting, huge = share([1], [1, 1])
    hold(cluster, CPU=1)
    waiting.start().expect("waiting")
    error = huge.start({"resources.memory_per_node": "200MB"}).wait()
    assert isinstance(error, raygnn.InputError) and "does not fit" in str(error) and len(cluster.queue) == 1


@pytest.mark.parametrize("fate", ["killed", "frozen"])
def test_a_lost_driver_holds_the_queue_up_for_one_lease(share, fate):
    cluster, lost, later = share([1], [1, 1])
    held = hold(cluster, CPU=1)
    lost.start().expect("waiting")
    later.start().expect("waiting")
    lost.kill_driver() if fate == "killed" else cluster.freeze(lost.driver)
    held.release()
    began = cluster.loop.now()
    later.expect("planned")
    assert LEASE_S - 3 < cluster.loop.now() - began < LEASE_S + 5 and not cluster.queue


def test_an_elastic_job_grows_only_when_nobody_waits(share):
    cluster, elastic, large = share([1, 1, 1], [60, 1])
    held = [hold(cluster, node, f"other-abc123 trainer {node}", CPU=1) for node in (1, 2)]
    elastic.start().expect("step", trainers=1)
    large.start({"resources.trainers": 2}).expect("waiting")
    held.pop().release()
    cluster.loop.run_for(20)
    assert cores_reserved(cluster) == [1, 1, 0]
    held.pop().release()
    large.finish()
    assert not elastic.events("resized")
    elastic.expect("step", trainers=3)


def test_a_job_that_has_lost_its_node_goes_before_those_that_have_not_started(share, default_of_30_s):
    cluster, newcomer, running = share([0, 1, 1], [1, 3])
    held = hold(cluster, 2, CPU=1)
    running.start(ONE | default_of_30_s).expect("step")
    newcomer.start(ONE).expect("waiting")
    cluster.kill_node(cluster.nodes[1])
    cluster.loop.run_for(60)
    assert "behind job1-" in newcomer.events("waiting")[-1]["reason"]
    held.release()
    assert running.ends_as_if_undisturbed() and not newcomer.events("step")
    newcomer.finish()


def test_two_stopped_jobs_that_each_hold_what_the_other_needs_give_up(share, default_of_30_s):
    cluster, *jobs = share([0], [60, 60])
    nodes = [cluster.add_node() for _ in range(4)]
    for node in nodes:
        node.resources["memory"] = int(1.1 * GB)  # room for one trainer
    for job in jobs:
        job.start(default_of_30_s | {"resources.trainers": 2}).expect("step")
    for job in jobs:
        used = [node["id"] for node in job.events("planned")[-1]["nodes"]]
        cluster.kill_node(next(node for node in nodes if node.id in used))
    cluster.loop.run_until(lambda: not all(job.is_running for job in jobs), 90, "one to give up")
    assert "Waited 30 s" in str([job.outcome for job in jobs])


def test_a_job_runs_on_the_cpus_of_its_caller(share):
    cluster, job = share([2], [1])
    hold(cluster, by="trials", CPU=2)
    job.start(ONE | {"resources.cpus_per_trainer": 1, "resources.wait_timeout_s": 0})
    job.executor.registry.caller = {"node00": {"CPU": 1}}
    assert job.ends_as_if_undisturbed()


def test_a_job_whose_caller_holds_the_memory_is_refused(share):
    cluster, job = share([2], [1])
    hold(cluster, by="trials", memory=4.8 * GB)
    job.start().executor.registry.caller = {"node00": {"memory": 2.4 * GB}}
    assert isinstance(error := job.wait(), raygnn.InputError) and "Reserve only CPUs" in str(error)


def test_a_job_inside_another_borrows_its_cores_and_does_not_queue(share):
    _, outer, waiting = share([1], [2, 1])
    inner = []

    def run_another(event):
        if event["event"] == "epoch" and not inner:
            inner.append(raygnn.train(outer.spec, output=outer.output.with_name("inner")))

    outer.drive(lambda: raygnn.train(outer.spec, output=outer.output, callbacks=[run_another])).expect("planned")
    waiting.start().expect("waiting")
    outer.finish()
    assert inner[0].result["status"] == "succeeded" and not waiting.events("step")


def test_a_job_that_needs_the_memory_of_the_job_around_it_is_refused(share):
    cluster, job = share([1], [2])
    cluster.nodes[0].resources["memory"] = int(1.4 * GB)  # room for one job

    def run_another(event):
        raygnn.train(job.spec, output=job.output.with_name("inner"))

    error = job.drive(lambda: raygnn.train(job.spec, output=job.output, callbacks=[run_another])).wait()
    assert isinstance(error, raygnn.InputError) and "cannot free while this call waits" in str(error)


def test_a_loader_reserves_no_cores_and_waits_for_none(share):
    cluster, waiting, job = share([1], [1, 1])
    hold(cluster, CPU=1)
    waiting.start().expect("waiting")

    def load():
        with raygnn.loader(job.spec) as loader:
            return next(loader.batches()).batch_size

    assert job.drive(load).wait() == 13
