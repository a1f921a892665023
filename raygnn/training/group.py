"""The trainers' process group: Gloo on CPUs and NCCL on GPUs, listening on the node's own address only."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from raygnn.spec.errors import RunError


class CollectiveError(RunError):
    """Another trainer is gone or silent. Whatever happened to that one is the better message."""


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    trainers: int
    timeout_s: float


def open_meeting_point(host: str, timeout_s: float) -> dist.TCPStore:
    """Start the store that a group meets at. Left to itself, it would listen on every interface."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout_s),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def join_group(
    rendezvous: Rendezvous, rank: int, own_host: str, device: torch.device, step_timeout_s: float
) -> None:
    _use_interface_of(own_host)
    try:
        store = dist.TCPStore(
            rendezvous.host, rendezvous.port, timeout=timedelta(seconds=rendezvous.timeout_s)
        )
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
            f"Trainer {rank} could not join the others at {rendezvous.host}:{rendezvous.port}: {error}. Check "
            "that the nodes can reach each other on any TCP port"
        ) from None


def _use_interface_of(host: str) -> None:
    """Gloo would take the address of the host's name, which other nodes often cannot reach."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if host in ("127.0.0.1", "::1"):
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
