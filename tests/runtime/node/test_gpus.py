"""Which GPUs' memory is read, with a stand-in for NVIDIA's driver."""

import sys
import threading
from types import SimpleNamespace

import pynvml
import pytest

from raygnn.runtime.node import gpus, readings


def card(uuid, free, total=80, model="H100", instances=None):
    return SimpleNamespace(uuid=uuid, free=free, total=total, model=model, instances=instances)


@pytest.fixture
def nvml(monkeypatch):
    """Replace the calls of `pynvml` with those of a driver that has four GPUs. Return its cards and open sessions."""
    cards = [card("GPU-8f1", 70), card("GPU-8e2", 5), card("GPU-a3", 60), card("GPU-b4", 79)]
    driver = SimpleNamespace(cards=cards, sessions=[])

    def or_error(value, code):
        assert driver.sessions
        if value is None:
            raise pynvml.NVMLError(code)
        return value

    for name, function in {
        "Init": lambda: driver.sessions.append(1),
        "Shutdown": driver.sessions.pop,
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": cards.__getitem__,
        "DeviceGetName": lambda each: each.model,
        "DeviceGetUUID": lambda each: each.uuid,
        "DeviceGetMemoryInfo": lambda each: or_error(None if each.instances else each, pynvml.NVML_ERROR_NO_PERMISSION),
        "DeviceGetMigMode": lambda each: or_error(each.instances and [1, 1], pynvml.NVML_ERROR_NOT_SUPPORTED),
        "DeviceGetMaxMigDeviceCount": lambda each: 7,
        "DeviceGetMigDeviceHandleByIndex": lambda each, at: or_error(
            each.instances.get(at), pynvml.NVML_ERROR_NOT_FOUND
        ),
        "DeviceGetGpuInstanceId": lambda each: each.total,
        "DeviceGetComputeInstanceId": lambda each: 0,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    return driver


def free_under(monkeypatch, listed):
    if listed is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    return [gpu.free for gpu in gpus.visible_gpus()]


@pytest.mark.parametrize(
    ("listed", "free"),
    [
        (None, [70, 5, 60, 79]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("2,0", [60, 70]),
        ("1,-1,2", [5]),
        ("1, 4, 2", [5]),
        ("GPU-b4,GPU-8f", [79, 70]),
        ("GPU-8", []),
    ],
)
def test_only_the_gpus_that_cuda_shows_are_read(nvml, monkeypatch, listed, free):
    assert free_under(monkeypatch, listed) == free and not nvml.sessions


@pytest.mark.parametrize(
    ("listed", "free"),
    [(None, [9]), ("0", [9]), ("GPU-c5", [9]), ("MIG-e7", [38]), ("MIG-GPU-c5/40/0", [38]), ("MIG-f8", [])],
)
def test_a_mig_instance_is_read_instead_of_its_card(nvml, monkeypatch, listed, free):
    nvml.cards[:] = [card("GPU-c5", 70, instances={2: card("MIG-d6", 9, 10), 5: card("MIG-e7", 38, 40)})]
    assert free_under(monkeypatch, listed) == free


def test_the_largest_model_is_first_unless_cuda_follows_the_bus(nvml, monkeypatch):
    nvml.cards.insert(0, card("GPU-00", 3, 4, "T400"))
    assert free_under(monkeypatch, "0,1") == [70, 5]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert free_under(monkeypatch, "0,1") == [3, 70]


@pytest.mark.parametrize(
    ("listed", "offered", "unreserved", "free"),
    [
        ("0,1,2,3", 4, 4, 5),
        ("0,1,2,3", 4, 3, 60),
        ("0,1,2,3", 4, 0, 79),
        ("0,1,2,3", 1, 1, 70),
        ("1", 1, 1, 5),
        ("3,2", 2, 2, 60),
        ("", 4, 4, 5),
        ("0", 0, 0, None),
    ],
)
def test_a_node_reports_the_fullest_gpu_that_the_job_may_get(nvml, monkeypatch, listed, offered, unreserved, free):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert readings.probe_machine(None, offered, unreserved).device_free == free


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("failing", ["import", "nvmlInit", "nvmlDeviceGetMemoryInfo"])
def test_without_a_working_nvml_there_are_no_gpus(nvml, monkeypatch, failing):
    def fail(*handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    if failing == "import":
        monkeypatch.setitem(sys.modules, "pynvml", None)
    else:
        monkeypatch.setattr(pynvml, failing, fail)
    assert gpus.visible_gpus() == [] and not nvml.sessions


def test_a_hung_gpu_driver_is_given_up(nvml, monkeypatch):
    test_ended = threading.Event()
    monkeypatch.setattr(gpus, "_NVML_TIMEOUT_S", 0.01)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: test_ended.wait(60) or 2)
    assert gpus.visible_gpus() == []
    (thread,) = (each for each in threading.enumerate() if each.name == "raygnn-nvml")
    test_ended.set()
    thread.join()
    assert thread.daemon
