import pytest
import ray

from tests.support.clusters import Cluster, connected, leftovers, wait_for
from tests.support.victims import EPOCHS, NODE, STEPS_PER_EPOCH, Victim


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("victims")


@pytest.fixture(scope="module")
def three_nodes():
    with Cluster(NODE, NODE, NODE) as cluster, connected(cluster):
        yield cluster


@pytest.fixture(scope="session")
def undisturbed_runs():
    return []


@pytest.fixture
def undisturbed(undisturbed_runs, home, tmp_path_factory):
    """It is run once, on whichever cluster the first test has, with one trainer."""

    def result():
        if not undisturbed_runs:
            with Victim(home, tmp_path_factory.mktemp("undisturbed")) as calm:
                undisturbed_runs.append(calm.start("resources.trainers=1").finish())
                assert not calm.events("actor_lost")
            assert len(undisturbed_runs[0].losses) == EPOCHS * STEPS_PER_EPOCH
        return undisturbed_runs[0]

    return result


@pytest.fixture
def victim(home, tmp_path):
    with Victim(home, tmp_path) as victim:
        yield victim
    if ray.is_initialized():
        wait_for(lambda: not leftovers(), f"the end of {leftovers()}", 60)
