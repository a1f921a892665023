import pytest
import ray

from tests.support import forks
from tests.support.clusters import leftovers, wait_for
from tests.support.victims import Victim


@pytest.fixture
def victim(tmp_path):
    with Victim(tmp_path, forks.python()) as victim:
        yield victim
    if ray.is_initialized():
        wait_for(lambda: not leftovers(), f"the end of {leftovers()}", 60)
