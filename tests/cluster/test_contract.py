import pytest

from raygnn.runtime.ray.executor import RayExecutor
from tests.support.contract import CHECKS
from tests.support.graphs import make_store, untidy_graph


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
def test_on_ray(check, cluster, tmp_path):
    check(RayExecutor(None), make_store(tmp_path, untidy_graph()))
