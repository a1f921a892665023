"""The trainers' process group: Gloo on CPUs and NCCL on GPUs, listening on the node's own address only."""

import os
import socket
import sys
import tempfile
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from raygnn.spec.errors import CollectiveError
from raygnn.storage.local_copy import path_for_others
from raygnn.training.messages import Rendezvous


class MeetingPoint:
    """The store at which a group's trainers find each other. It lasts as long as this object."""

    def __init__(self, host: str, *, one_node: bool) -> None:
        self.place: str | tuple[str, int]
        if one_node and sys.platform == "linux":
            # A file needs no open port, and spares the reverse DNS look-ups that `TCPStore` makes.
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self.place = path_for_others(self._file).as_posix()
            return
        # Left to itself, `TCPStore` would listen on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self.place = host, listener.getsockname()[1]
        self._server = dist.TCPStore(
            *self.place, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )


def join_group(rendezvous: Rendezvous, rank: int, own_host: str, device: torch.device, step_timeout_s: float) -> None:
    _use_interface_of(own_host)
    place, timeout = rendezvous.place, timedelta(seconds=rendezvous.timeout_s)
    try:
        store = dist.FileStore(place, -1) if isinstance(place, str) else dist.TCPStore(*place, timeout=timeout)
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=store,
            rank=rank,
            world_size=rendezvous.trainers,
            timeout=timedelta(seconds=step_timeout_s),
            device_id=device if device.type == "cuda" else None,
        )
    except RuntimeError as error:
        raise CollectiveError(
            f"Trainer {rank} could not join the others at {place}: {error}. Check "
            "that the nodes can reach each other on any TCP port"
        ) from None


def _use_interface_of(host: str) -> None:
    """Gloo would take the address of the host's name, which other nodes often cannot reach."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if host in ("127.0.0.1", "::1"):
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
