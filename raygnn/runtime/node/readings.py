"""Read this machine's memory, cores, disk and GPUs, and a process's memory. This needs no Ray."""

import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from raygnn.embeddings.settings import MEMORY_NAME
from raygnn.planning.memory.pressure import Reading
from raygnn.planning.nodes import UNLIMITED, Machine, Node
from raygnn.runtime.node.gpus import least_free, offered_gpus
from raygnn.spec.errors import RunError
from raygnn.spec.units import KB

_RAYS_THRESHOLD = 0.95
_MAPPING = re.compile(
    r"^[0-9a-f]+-[0-9a-f]+ (.*)\n(?:.*\n)*?Rss: +(\d+) kB\n(?:.*\n)*?Anonymous: +(\d+) kB", re.MULTILINE
)
_IN_MEMORY = re.compile(r" /dev/shm/|memfd:")
# A control group's mount, its limit, its usage, and the part of that which is cache the kernel can drop.
_CGROUP_V2 = "sys/fs/cgroup", "memory.max", "memory.current", ("inactive_file", "active_file")
_CGROUP_V1 = (
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


@dataclass(frozen=True)
class Usage:
    """A process's resident memory, in bytes."""

    own: int
    """Anonymous memory."""
    shared: int
    highest: int
    """The most that `own` has been, as far as the kernel's high-water mark tells."""


def process_usage(pid: int) -> Usage:
    """Return a process's memory, which is 0 if it has ended."""
    status = _numbers(Path(f"/proc/{pid}/status"))
    if "RssAnon:" in status:
        own, shared, files, highest = (KB * status[f"{key}:"] for key in ("RssAnon", "RssShmem", "RssFile", "VmHWM"))
        return Usage(own, shared, max(own, highest - files - shared))
    # gVisor's status gives only a total, which would count the mapped partitions in every process that reads them.
    if mappings := _MAPPING.findall(_text(Path(f"/proc/{pid}/smaps"))):
        own = KB * sum(int(anonymous) for _, _, anonymous in mappings)
        shared = KB * sum(int(rss) - int(anonymous) for name, rss, anonymous in mappings if _IN_MEMORY.search(name))
        return Usage(own, shared, own)
    with suppress(psutil.Error):
        resident = psutil.Process(pid).memory_info().rss
        return Usage(resident, 0, resident)
    return Usage(0, 0, 0)


def embedding_bytes(pids: Iterable[int]) -> int:
    """Return the shared memory of the learned embeddings that these processes have open. None maps all of its pages."""
    sizes = {}
    for pid in set(pids):
        with suppress(OSError):
            for link in list(Path(f"/proc/{pid}/fd").iterdir()):
                with suppress(OSError):
                    if MEMORY_NAME in str(link.readlink()):
                        status = link.stat()
                        sizes[status.st_ino] = 512 * status.st_blocks
    return sum(sizes.values())


def resident_bytes() -> int:
    """Return this process's RSS, which counts the pages of libraries and files that it shares with others."""
    return psutil.Process().memory_info().rss


def forget_highest_usage() -> None:
    """Reset this process's peak memory, since Ray may give an actor a process that has run other tasks."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def read_memory() -> Reading:
    """Return the memory of this machine or container. What is `available` ends where Ray starts to kill workers."""
    system, counters = psutil.virtual_memory(), _numbers(Path("/proc/vmstat"))
    limit, room = container_memory(Path("/"))
    total = min(system.total, limit)
    threshold = float(os.environ.get("RAY_memory_usage_threshold", _RAYS_THRESHOLD))  # noqa: SIM112
    available = min(system.available, room) - int((1 - threshold) * total)
    swapped = os.sysconf("SC_PAGESIZE") * (counters.get("pswpin", 0) + counters.get("pswpout", 0))
    return Reading(time.monotonic(), total, available, swapped, counters.get("pgmajfault", 0))


def container_memory(root: Path) -> tuple[int, int]:
    """Return the tightest limit of this process's control groups, and the least room under any of them."""
    limit = room = UNLIMITED
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, droppable = _CGROUP_V1 if controllers else _CGROUP_V2
        # In a container the group's path may not exist, since the mount is already that group.
        for level in (Path(group), *Path(group).parents):
            folder = root / mount / level.relative_to("/")
            most, used = _text(folder / limit_file).strip(), _text(folder / usage_file).strip()
            if most.isdigit() and used.isdigit() and int(most) < UNLIMITED:
                statistics = _numbers(folder / "memory.stat")
                limit = min(limit, int(most))
                room = min(room, int(most) - int(used) + sum(statistics.get(key, 0) for key in droppable))
    return limit, room


def this_machine(local_dir: str | None, gpus: int) -> Node:
    """Return this machine as a node that no other job uses."""
    machine = probe_machine(local_dir, gpus, gpus)
    cpus, memory = machine.cores, max(0, machine.available)
    return Node("local", "localhost", machine, cpus, cpus, memory, memory, gpus, gpus)


def probe_machine(local_dir: str | None, gpus: int, unreserved_gpus: int, head_pid: int | None = None) -> Machine:
    """Measure this machine for the planner.

    Its Ray node offers `gpus`, of which no job holds `unreserved_gpus`. `head_pid` is the process that started that
    node, if the caller is not one of its workers.
    """
    reading, folder = read_memory(), local_folder(local_dir)
    try:
        folder = _nearest(folder)
        disk_free = shutil.disk_usage(folder).free
    except OSError as error:
        raise RunError(
            f"{socket.gethostname()} cannot use {folder} for its copies: {error.strerror}. Set resources.local_dir"
        ) from None
    cores, devices = usable_cores(), offered_gpus(gpus)
    return Machine(
        memory=reading.memory,
        available=reading.available,
        cores=len(cores),
        key=f"{socket.gethostname()} {cores}",
        shm_free=_room_in_shm(head_pid),
        disk_free=disk_free,
        disk_is_memory=is_in_memory(folder),
        device_memory=min((gpu.total for gpu in devices), default=None),
        device_free=least_free(devices, unreserved_gpus),
    )


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def local_folder(local_dir: str | None) -> Path:
    return Path(local_dir or tempfile.gettempdir()).expanduser()


def is_in_memory(folder: Path) -> bool:
    """Tell whether a folder is on a RAM disk, so that its files take memory."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if _nearest(folder).is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs")


def _nearest(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists()).resolve()


def _room_in_shm(head_pid: int | None) -> int:
    """Return the bytes of `/dev/shm` that Ray's object store can use, or `UNLIMITED` if it is not there.

    The object store is a deleted file that takes pages as it is written. Writing past the room causes a bus error.
    """
    pids = [child.pid for child in psutil.Process(head_pid).children()] if head_pid else [os.getpid(), os.getppid()]
    if not any("/dev/shm/plasma" in _text(Path(f"/proc/{pid}/maps")) for pid in pids):
        return UNLIMITED
    taken = 0
    for entry in Path("/dev/shm").rglob("*"):
        with suppress(OSError):
            taken += 512 * entry.lstat().st_blocks
    return shutil.disk_usage("/dev/shm").total - taken


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _numbers(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
