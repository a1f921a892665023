"""Sets up a trainer's device and memory allocator."""

import ctypes
import gc
import socket
import sys

import psutil
import torch

from raygnn.planning.memory.footprint import CUDA_CONTEXT
from raygnn.spec.errors import InputError
from raygnn.spec.units import MB, parse_budget

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _DEFAULT_MMAP_MAX = -1, -4, 65536
_held_by_caller: dict[torch.device, int] = {}
"""Bytes of the tensors that were on a GPU before its trainer was built. They are neither ours nor free."""


def prepare(wanted: str, device_memory: str | None, threads: int, gpu: int = 0) -> torch.device:
    """Set this process up for training, and return its device. `auto` falls back to the CPU if CUDA is unusable.

    `gpu` counts among the GPUs that this process sees. It becomes the current device of the calling thread only.
    """
    torch.set_num_threads(threads)
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError(
            f"resources.device is cuda, but torch {torch.__version__} on {socket.gethostname()} cannot use its "
            "GPU. Install a CUDA build of torch and its driver there, or set resources.device to cpu"
        )
    if gpu >= torch.cuda.device_count():
        raise InputError(
            f"Ray gave a trainer GPU {gpu} on {socket.gethostname()}, but torch sees only {torch.cuda.device_count()} "
            f"there. Start that node with --num-gpus={torch.cuda.device_count()}"
        )
    device = torch.device("cuda", gpu)
    torch.cuda.set_device(device)
    _held_by_caller[device] = torch.cuda.memory_allocated(device)
    if device_memory is not None:
        whole = torch.cuda.get_device_properties(device).total_memory
        for_tensors = max(0, parse_budget(device_memory, whole) - CUDA_CONTEXT) + _held_by_caller[device]
        torch.cuda.set_per_process_memory_fraction(min(1.0, for_tensors / whole), device)
    return device


def reset(device: torch.device) -> None:
    """Give back all freed memory, and undo the limits of the last trainer, in a process that is to build another."""
    stop_keeping_freed_memory()
    return_freed_memory()
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # It raises if the run has left CUDA unusable.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        torch.cuda.set_per_process_memory_fraction(1.0, device)


def memory_budget(device: torch.device, device_memory: str | None) -> int | None:
    """Return the bytes of device memory that this trainer may use.

    On a GPU that is at most what the process has or could get. On a CPU it is None unless `device_memory` is set.
    """
    if device.type == "cpu":
        return None if device_memory is None else parse_budget(device_memory, psutil.virtual_memory().total)
    free, whole = torch.cuda.mem_get_info(device)
    within_reach = free + torch.cuda.memory_reserved(device) - _held_by_caller.get(device, 0) + CUDA_CONTEXT
    return within_reach if device_memory is None else min(within_reach, parse_budget(device_memory, whole))


def keep_freed_memory() -> None:
    """Tell glibc to reuse large blocks. Faulting in fresh pages costs a step as much as its arithmetic."""
    _call_glibc("mallopt", _M_MMAP_MAX, 0)
    _call_glibc("mallopt", _M_TRIM_THRESHOLD, -1)


def stop_keeping_freed_memory() -> None:
    _call_glibc("mallopt", _M_MMAP_MAX, _DEFAULT_MMAP_MAX)
    _call_glibc("mallopt", _M_TRIM_THRESHOLD, MB)


def return_freed_memory() -> None:
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """Give the heap's free pages back to the system. Any thread may call this."""
    _call_glibc("malloc_trim", 0)


def _call_glibc(function: str, *args: int) -> None:
    if sys.platform == "linux" and hasattr(ctypes.CDLL(None), function):
        getattr(ctypes.CDLL(None), function)(*args)
