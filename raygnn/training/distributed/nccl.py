"""Create an NCCL communicator that a trainer can outlive: its settings, and an initialisation that can be given up."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from raygnn.training.messages import Rendezvous

_POLL_S, _ARRIVAL_POLL_S = 5e-5, 0.01
_SYSTEM_CONF = Path("/etc/nccl.conf")


def configure(interface: str | None, rendezvous_timeout_s: float) -> None:
    """Set the variables that NCCL and torch read. A value from the environment or NCCL's own files is kept."""
    # Otherwise torch ends the process when a peer is lost, and no trainer would be left to continue from.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"
    defaults = {
        "NCCL_RUNTIME_CONNECT": "0",  # Connect while joining, and not in the first all-reduce of each size.
        "NCCL_NVLS_ENABLE": "0",  # NCCL 2.29 fails, instead of doing without, if it cannot bind multicast memory.
        "TORCH_NCCL_USE_COMM_NONBLOCKING": "1",
        "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(math.ceil(rendezvous_timeout_s)),
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    }
    if os.environ.get("TORCH_NCCL_DUMP_ON_TIMEOUT", "0") == "0":
        # After an error, torch's watchdog sleeps four times this long, holding a lock that every collective needs.
        defaults["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "0"
    if interface is not None:
        defaults["NCCL_SOCKET_IFNAME"] = f"={interface}"  # Without the sign, eth1 would also match eth10.
    for name in defaults.keys() - _set_in_files():
        os.environ.setdefault(name, defaults[name])


def _set_in_files() -> set[str]:
    """Return the variables that NCCL's configuration files set. The environment would override them."""
    names = set()
    for path in (os.environ.get("NCCL_CONF_FILE") or "~/.nccl.conf", _SYSTEM_CONF):
        with suppress(OSError, RuntimeError):  # The second is for a user without a home folder.
            lines = Path(path).expanduser().read_text(errors="replace").splitlines()
            names |= {line.partition("=")[0] for line in lines}
    return names


def connect(
    store: dist.Store,
    rendezvous: Rendezvous,
    rank: int,
    device: torch.device,
    timeout_s: float,
    given_up: threading.Event,
    *,
    all_pairs: bool,
) -> Any:
    """Return a backend that has completed a collective. With `all_pairs`, every two ranks have also exchanged data.

    NCCL starts only once every rank has arrived. If one is lost after that, torch waits for the initialisation until
    its non-blocking timeout, and holds the lock that `abort` needs. So call this on a thread of its own. It aborts the
    communicator itself if it fails or is `given_up`.
    """
    size, end = rendezvous.trainers, time.monotonic() + rendezvous.timeout_s

    def wait_until(is_done: Callable[[], bool]) -> None:
        while not is_done():
            if given_up.wait(_ARRIVAL_POLL_S) or time.monotonic() > end:
                raise RuntimeError("not all of them answered")

    def finish(work: Any) -> None:
        wait_until(work.is_completed)
        work.wait()

    store.set(f"arrived/{rank}", "1")
    wait_until(partial(store.check, [f"arrived/{each}" for each in range(size)]))
    torch.cuda.set_device(device)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=timeout_s)
    backend: Any = dist.ProcessGroupNCCL(store, rank, size, options)
    try:
        backend.eager_connect_single_device(device)
        finish(backend.allreduce([torch.zeros(1, device=device)]))
        if all_pairs:  # NCCL connects two ranks when they first exchange data, and blocks the caller meanwhile.
            incoming, outgoing = torch.zeros(2, size, 1, device=device)
            finish(backend.alltoall(list(incoming), list(outgoing)))
    except Exception:
        with suppress(RuntimeError):
            backend.abort()
        raise
    return backend


def completes(work: Any, seconds: float) -> bool:
    """Poll NCCL work for up to `seconds`. Its `wait` only orders streams, so the host cannot rely on it."""
    end = time.monotonic() + seconds
    while not work.is_completed():
        if time.monotonic() > end:
            return False
        time.sleep(_POLL_S)
    return True
