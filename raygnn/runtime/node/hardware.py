"""Look for NVIDIA GPUs on this machine without torch or CUDA, so that one which they cannot use is still found."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from raygnn.runtime.node.gpus import initialised

_NVIDIA = "0x10de"
_GPU_CLASSES = "0x0300", "0x0302"  # PCI's VGA and 3D controllers. NVIDIA also makes bridges and audio devices.


@dataclass(frozen=True)
class GpuHardware:
    """How many GPUs each layer below CUDA shows, from the PCI bus up to the driver's libraries."""

    on_bus: int = 0
    """The GPUs on the PCI bus. In a container, these are all of its host's."""
    has_kernel_module: bool = False
    device_files: int = 0
    """The GPUs that have a file in `/dev`. In a container, these are the ones that it was given."""
    in_nvml: int = 0
    """The GPUs that NVML lists, which is how Ray counts them."""
    driver: str | None = None
    """The driver's version, if NVML answered."""
    nvml_error: str | None = None


def find_gpus(root: Path = Path("/")) -> GpuHardware:
    """Read the machine whose file system is at `root`. A broken driver can make this hang, so call it in a task."""
    on_bus = 0
    for device in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            on_bus += vendor == _NVIDIA and kind.startswith(_GPU_CLASSES)
    files = len(list(root.glob("dev/nvidia[0-9]*")))
    return GpuHardware(on_bus, (root / "proc/driver/nvidia").exists(), files, *_ask_nvml())


def _ask_nvml() -> tuple[int, str | None, str | None]:
    """Return the number of GPUs, the driver's version, and the error if there was one."""
    import pynvml

    try:
        with initialised(pynvml):
            return pynvml.nvmlDeviceGetCount(), pynvml.nvmlSystemGetDriverVersion(), None
    except pynvml.NVMLError as error:
        return 0, None, str(error)
