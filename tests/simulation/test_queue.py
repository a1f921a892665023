"""Properties of the queue, for random jobs that only reserve, sleep and release. Some drivers are killed."""

import random
from contextlib import closing
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from raygnn.control.membership.capacity import Capacity
from raygnn.control.membership.reservations import Bundles, reserve_all
from raygnn.control.sharing.queue import JobQueue
from raygnn.planning.nodes import ResourcesUnavailable
from raygnn.spec.errors import GaveUp
from raygnn.spec.loading.loader import load_spec
from raygnn.telemetry.events import EventLog
from tests.simulation.cluster import Cluster
from tests.simulation.executor import SimulatedExecutor
from tests.simulation.loop import Process

CORES, HELD_BY_A_SERVER = 4, 1


@dataclass
class Sleeper:
    """A job that needs `cpus` on one node for `seconds`."""

    name: str
    cpus: int
    seconds: float
    state: str = "waiting"

    def run(self, executor, spec, started):
        def plan(nodes):
            if not (roomy := [node.id for node in nodes if node.free_cpus >= self.cpus]):
                raise ResourcesUnavailable("cores")
            return {f"{self.name} trainer 0": Bundles(roomy[0], [{"CPU": self.cpus}])}

        try:
            with closing(Capacity(executor, self.name, spec, EventLog(lambda event: None))) as capacity:
                capacity.in_turn(plan, lambda wanted: reserve_all(executor, wanted))
                started.append(self)
                executor.clock.sleep(self.seconds)
                self.state = "finished"
        except GaveUp:
            self.state = "gave up"
        executor.disconnect()


@pytest.mark.parametrize("seed", range(6))
def test_jobs_that_can_fit_start_in_order_and_the_rest_block_nobody(seed):
    choose, cluster = random.Random(seed), Cluster(seed, [CORES] * (1 + seed % 2))
    loop, spec, jobs, started = cluster.loop, load_spec({"graph": {"synthetic": {}}}), [], []
    for node in cluster.nodes:
        cluster.reserve(f"a server on {node.id}", [{"CPU": HELD_BY_A_SERVER}], {"ray.io/node-id": node.id})

    def kill(job, driver, executor):
        if job.state == "waiting":
            job.state, driver.is_alive = "killed", False
            loop.unwind(driver)
            executor.disconnect()

    for index in range(8):
        cpus = choose.choice([1, 1, 1, 2, 2, 3, 3, CORES])
        jobs.append(job := Sleeper(f"job-{choose.getrandbits(24):06x}", cpus, choose.uniform(1, 40)))
        driver, executor = Process(f"driver {index}"), SimulatedExecutor(cluster)
        loop.start_task(driver, lambda job=job, executor=executor: job.run(executor, spec, started))
        if choose.random() < 0.25:
            loop.after(choose.uniform(0, 40), lambda victim=(job, driver, executor): kill(*victim))
        loop.run_for(choose.choice([0.01, 0.5, 10]))

    possible = [job for job in jobs if job.cpus <= CORES - HELD_BY_A_SERVER]
    loop.run_until(lambda: all(job.state != "waiting" for job in possible), 500, "the jobs that can fit to end")
    assert started == [job for job in possible if job in started]
    assert {job.state for job in possible} <= {"finished", "killed"}


def test_a_session_that_must_wait_gives_up_what_the_job_ahead_is_waiting_for():
    cluster, spec, started = Cluster(0, [1]), load_spec({"graph": {"synthetic": {}}}), []

    def drive():
        executor = SimulatedExecutor(cluster)
        earlier = JobQueue(executor, "earlier")
        earlier.wait(is_running=False, can_be_passed=False)
        executor.kept = SimpleNamespace(drop=earlier.leave)
        started.append(Capacity(executor, "later", spec, EventLog(lambda event: None)).in_turn(len, bool))

    cluster.loop.start_task(Process("driver"), drive)
    assert cluster.loop.run_until(lambda: started, 60, "the job to start") == [True]
