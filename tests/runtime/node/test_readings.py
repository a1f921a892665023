import os
import sys
import threading
from types import SimpleNamespace

import pynvml
import pytest

from raygnn.planning.nodes import UNLIMITED
from raygnn.runtime.node import readings
from raygnn.spec.errors import RunError
from raygnn.spec.units import MB

V2_NESTED = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/job/memory.max": "max\n",
    "sys/fs/cgroup/pod/job/memory.current": "10\n",
    "sys/fs/cgroup/pod/memory.max": "1000\n",
    "sys/fs/cgroup/pod/memory.current": "700\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 150\nactive_file 50\n",
    "sys/fs/cgroup/pod/memory.swap.max": "9000\n",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "5:cpu:/docker/abc\n4:memory:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "400\n",
}


@pytest.mark.parametrize(
    ("files", "expected"), [(V2_NESTED, (1000, 500)), (V1_IN_A_CONTAINER, (1000, 600)), ({}, (UNLIMITED, UNLIMITED))]
)
def test_container_limits(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert readings.container_memory(tmp_path) == expected


def test_a_containers_limit_bounds_the_reading(monkeypatch):
    monkeypatch.setattr(readings, "container_memory", lambda root: (1000 * MB, 300 * MB))
    reading = readings.read_memory()
    assert (reading.memory, reading.available) == (1000 * MB, pytest.approx(250 * MB))


def test_a_process_is_seen_to_grow_and_its_peak_is_kept():
    before = readings.process_usage(os.getpid())
    block = b"x" * (200 * MB)
    during = readings.process_usage(os.getpid())
    del block
    assert during.own - before.own == pytest.approx(200 * MB, rel=0.1)
    assert readings.process_usage(os.getpid()).highest >= 0.98 * during.own


def test_a_folder_in_memory_is_recognised():
    assert readings.probe_machine("/dev/shm/not/there/yet", with_gpus=False).disk_is_memory


@pytest.mark.parametrize(("listed", "count"), [(None, 4), ("", 0), ("-1", 0), ("2,0", 2), ("1,-1,2", 1), ("GPU-8f", 1)])
def test_only_the_gpus_that_cuda_shows_are_counted(monkeypatch, listed, count):
    monkeypatch.setattr(readings, "visible_gpus", lambda: [(MB, MB)] * 4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if listed is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert readings.count_gpus() == count


def test_a_folder_that_cannot_be_read_is_named_with_its_setting(tmp_path):
    with pytest.raises(RunError, match=r"cannot use .* File name too long\. Set resources\.local_dir"):
        readings.probe_machine(str(tmp_path / ("long" * 100)), with_gpus=False)


@pytest.fixture
def nvml(monkeypatch):
    """Replace the calls of `pynvml` with those of a driver that has two GPUs. Return its open sessions."""
    sessions = []

    def memory_info(handle):
        assert sessions
        return SimpleNamespace(total=80 * MB, free={"gpu 0": 70 * MB, "gpu 1": 5 * MB}[handle])

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: sessions.append(1))
    monkeypatch.setattr(pynvml, "nvmlShutdown", sessions.pop)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 2)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: f"gpu {index}")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", memory_info)
    return sessions


def test_gpu_memory_is_read_from_nvml(nvml):
    assert readings.visible_gpus() == [(80 * MB, 70 * MB), (80 * MB, 5 * MB)] and not nvml


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("failing", ["import", "nvmlInit", "nvmlDeviceGetMemoryInfo"])
def test_without_a_working_nvml_there_are_no_gpus(nvml, monkeypatch, failing):
    def fail(*handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    if failing == "import":
        monkeypatch.setitem(sys.modules, "pynvml", None)
    else:
        monkeypatch.setattr(pynvml, failing, fail)
    assert readings.visible_gpus() == [] and not nvml


def test_a_hung_gpu_driver_is_given_up(nvml, monkeypatch):
    test_ended = threading.Event()
    monkeypatch.setattr(readings, "_NVML_TIMEOUT_S", 0.01)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: test_ended.wait(60) or 2)
    assert readings.visible_gpus() == []
    (thread,) = (each for each in threading.enumerate() if each.name == "raygnn-nvml")
    test_ended.set()
    thread.join()
    assert thread.daemon
