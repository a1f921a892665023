from pathlib import Path

import pytest
import ray

from tests.support.clusters import Cluster, leftovers, shared_files, wait_for


@pytest.fixture(scope="package")
def two_nodes(request):
    """It ends with this folder's tests, since even an idle cluster takes a tenth of a core.

    Only slow tests use the dashboard, so `make test` does not wait for it.
    """
    dashboard = any(
        "two_nodes" in item.fixturenames and item.get_closest_marker("slow") for item in request.session.items
    )
    node = ["--num-cpus=1", "--num-gpus=1", f"--memory={6 * 2**30}"]
    with Cluster([*node, "--labels=market=on-demand"], [*node, "--labels=market=spot"], dashboard=dashboard) as cluster:
        yield cluster


@pytest.fixture
def cluster(two_nodes, monkeypatch):
    """This process is connected, and whatever the test ran must leave nothing behind."""
    for name, value in two_nodes.settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    if not ray.is_initialized():
        ray.init(address=two_nodes.address)
    before = shared_files()
    yield two_nodes
    wait_for(lambda: not leftovers(), f"the end of {leftovers()}", 20)
    wait_for(lambda: ray.available_resources().get("CPU") == 2, "Ray to report free CPUs", 20)
    assert shared_files() <= before


@pytest.fixture(scope="module", autouse=True)
def disconnect_afterwards():
    yield
    ray.shutdown()


@pytest.fixture
def job(job):
    del job["resources"]["executor"]
    return job
