import gc
import os
import signal
from pathlib import Path

import pytest

os.environ["OMP_NUM_THREADS"] = "1"  # Tests run side by side, and a thread that waits for a core holds up its team.
if not Path("/dev/nvidiactl").exists():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it is imported, which PyG may do.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # Where a trainer has several threads anyway, they sleep instead of spinning.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  At Ray's 15, actors would wait for all tests beside them.
os.environ.setdefault("HF_HOME", str(Path(__file__).parents[1] / ".venv" / "models"))  # `make text-model` fills it.
os.environ["HF_HUB_OFFLINE"] = "1"
pytest.register_assert_rewrite("tests.support")

from tests.support import forks  # noqa: E402
from tests.support.endpoints import gs_settings, s3_settings  # noqa: E402

_CLOSED_PORT = 1
_WITH_RAY = ["cluster_files", "notebooks", "faults", "cluster"]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Pause the garbage collector, since what the test modules import stays to the end."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that start Ray run one after another in one of xdist's processes, and the rest beside them."""

    def place(item):
        folder = item.path.parent.name
        has_ray = folder in _WITH_RAY and not item.get_closest_marker("without_ray")
        return _WITH_RAY.index(folder) if has_ray else len(_WITH_RAY)

    items.sort(key=lambda item: (place(item), "two_nodes" in item.fixturenames))  # That cluster starts last.
    for item in items:
        if place(item) < len(_WITH_RAY):
            item.add_marker(pytest.mark.xdist_group("ray"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Stores and measurements stay out of the user's own cache, and no test reaches their cluster or a cloud."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("RAY_ADDRESS", "local")
        for name, value in (s3_settings(_CLOSED_PORT) | gs_settings(_CLOSED_PORT)).items():
            patch.setenv(name, value)
        yield


@pytest.fixture(autouse=True)
def interruptible():
    """Some tests send SIGINT to this process. A shell's background jobs ignore it, and a `Tuner` leaves its handler."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def without_fsync():
    """Do not wait for the disk, since no test outlasts a power cut. Subprocesses and actors still do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)  # which also refuses a closed descriptor
        yield


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Hide earlier objects from the garbage collector. Most jobs run it, and it would go through all of torch."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def real_graphs():
    if not os.environ.get("RAYGNN_TEST_DATA"):
        pytest.skip("RAYGNN_TEST_DATA does not name the folder of real graphs")
    return Path(os.environ["RAYGNN_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def text_model():
    """The folder of the default text model."""
    from raygnn import InputError
    from raygnn.sources.text.models import folder_of
    from raygnn.spec.tables import TEXT_MODEL

    try:
        return folder_of(TEXT_MODEL)
    except InputError:
        pytest.skip(f"{TEXT_MODEL} has not been downloaded. make text-model does that")


@pytest.fixture(scope="session")
def ranks():
    from tests.support.ranks import Ranks

    with Ranks(3) as pool:
        yield pool


@pytest.fixture
def forked_workers(monkeypatch):
    """A cluster that raygnn starts for itself gets workers that have done their imports, and no dashboard."""
    for name, value in forks.own_cluster_settings().items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def job(tmp_path):
    """A small job on the local executor, which takes about a second."""
    from tests.support.graphs import save_arrays, untidy_graph

    return {
        "graph": {"arrays": str(save_arrays(tmp_path / "input", untidy_graph())), "partitions": 2},
        "model": {"hidden": 8, "dropout": 0.3},
        "training": {"epochs": 25, "batch_size": 13, "num_neighbors": [3, 2], "lr": 0.01},
        "resources": {"executor": "local", "trainers": 2, "device": "cpu"},
        "output": str(tmp_path / "run"),
    }
