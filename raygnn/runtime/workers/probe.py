"""The worker with which `raygnn check` tries a device and the all-reduce, before it starts any trainer."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import TYPE_CHECKING

from raygnn.runtime.workers.process import Process
from raygnn.training.messages import Rendezvous

if TYPE_CHECKING:
    import torch

    from raygnn.training.distributed.group import Group

_WARM_UP, _REPEATS = 2, 5


@dataclass(frozen=True)
class DeviceReport:
    """A device as torch sees it."""

    name: str
    torch_version: str
    cuda_version: str | None
    """The version of CUDA that torch was built for, or None for a CPU build."""
    error: str | None = None
    """Why torch could not compute on the device."""


@dataclass(frozen=True)
class AllReduceReport:
    """One rank's measurement of an all-reduce."""

    size: int
    """The bytes that each rank contributed."""
    seconds: float
    is_correct: bool


class DeviceProbe:
    """Takes one GPU, or the CPU, as a trainer would. Call `try_device` first."""

    def __init__(self, on_gpu: bool, process: Process) -> None:
        self._device, self._process = f"cuda:{process.gpu}" if on_gpu else "cpu", process
        if process.is_own:
            os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")

    def try_device(self) -> DeviceReport:
        """Multiply two matrices there. `torch.cuda.is_available` is also true for a GPU that torch has no code for."""
        with self._process.importing():
            import torch

        name, error = "CPU", None
        try:
            if self._device != "cpu":
                name = "GPU"
                torch.cuda.init()
                torch.cuda.set_device(self._device)
                name = torch.cuda.get_device_name(self._device)
            ones = torch.ones(64, 64, device=self._device)
            if (total := (ones @ ones).sum().item()) != 64**3:
                error = f"a product of matrices summed to {total}, not {64**3}"
        except Exception as failure:  # A CPU build raises an AssertionError, and CUDA several kinds.
            error = str(failure).strip().partition("\n")[0]
        return DeviceReport(name, str(torch.__version__), torch.version.cuda, error)

    def rendezvous_address(self, one_node: bool) -> str | tuple[str, int]:
        from raygnn.training.distributed.group import RendezvousStore

        self._store = RendezvousStore(self._process.address, one_node=one_node)
        return self._store.place

    def all_reduce(self, rendezvous: Rendezvous, rank: int, sizes: Sequence[int]) -> list[AllReduceReport]:
        """Join the trainers' kind of process group, and time an all-reduce of each size."""
        import torch

        from raygnn.training.distributed.group import Group

        device = torch.device(self._device)
        # The group lasts until the process is killed. A rank that left it could break a slower one's last all-reduce.
        self._group = Group(rendezvous, rank, self._process.address, device, rendezvous.timeout_s, lambda: None)
        return [_time_all_reduce(self._group, device, size) for size in sizes]


def _time_all_reduce(group: "Group", device: "torch.device", size: int) -> AllReduceReport:
    import torch

    # Small whole numbers, whose sum is exact in float32 in any order.
    pattern = (torch.arange(size // 4, device=device) % 251).float()
    expected = group.size * pattern + group.size * (group.size - 1) // 2
    times, is_correct = [], True
    for _ in range(_WARM_UP + _REPEATS):
        values = pattern + group.rank
        _synchronize(device)
        began = time.perf_counter()
        group.start_sum(values)()
        _synchronize(device)
        times.append(time.perf_counter() - began)
        is_correct &= torch.equal(values, expected)
    return AllReduceReport(size, median(times[_WARM_UP:]), is_correct)


def _synchronize(device: "torch.device") -> None:
    import torch

    if device.type == "cuda":
        torch.cuda.synchronize(device)
