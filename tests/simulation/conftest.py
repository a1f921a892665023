"""Fixtures that give a test a job on a simulated cluster."""

import pytest

from tests.simulation.cluster import Cluster
from tests.simulation.jobs import SimulatedJob, make_stores


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    return make_stores(tmp_path_factory.mktemp("stores"))


@pytest.fixture
def simulate(stores, tmp_path):
    """Return the function that makes the test's one job, on nodes with these numbers of CPUs."""
    jobs = []

    def simulate(*cpus, store="plain", epochs=60, **each_node):
        jobs.append(SimulatedJob(Cluster(0, cpus, **each_node), stores[store], tmp_path, epochs).__enter__())
        return jobs[-1], jobs[-1].cluster

    yield simulate
    for job in jobs:
        job.__exit__()
