"""`tests/cluster/test_contract.py` holds Ray to the same checks."""

from contextlib import closing

import pytest

from raygnn.runtime.local.executor import LocalExecutor
from tests.simulation.cluster import Cluster
from tests.simulation.executor import SimulatedExecutor
from tests.simulation.loop import Process
from tests.support.contract import CHECKS
from tests.support.graphs import make_store, untidy_graph


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("contract"), untidy_graph())


@pytest.mark.parametrize("check", CHECKS)
def test_locally(check, store):
    with closing(LocalExecutor(None)) as executor:
        check(executor, store)


@pytest.mark.parametrize("check", CHECKS)
def test_in_simulation(check, store):
    with closing(Cluster()) as cluster:
        task = cluster.loop.start_task(Process("driver"), lambda: check(SimulatedExecutor(cluster), store))
        cluster.loop.run_until(lambda: task.dead, 600, "the check")
        assert not cluster.reservations
