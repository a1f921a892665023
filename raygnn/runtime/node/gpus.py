"""Read the memory of the GPUs that CUDA shows this process. It asks NVML, which creates no CUDA context."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

_NVML_TIMEOUT_S = 30


@dataclass(frozen=True)
class Gpu:
    """A GPU, or one MIG instance of a GPU. Sizes are in bytes."""

    names: tuple[str, ...]
    """The UUIDs by which `CUDA_VISIBLE_DEVICES` can name it."""
    total: int
    free: int


@dataclass(frozen=True)
class _Card:
    model: str
    gpus: list[Gpu]
    """The card itself, or its MIG instances. Its index stands for the first."""


def visible_gpus() -> list[Gpu]:
    """Return the GPUs that this process may use, in CUDA's order."""
    return _select(_cards(), os.environ.get("CUDA_VISIBLE_DEVICES"))


def offered_gpus(count: int) -> list[Gpu]:
    """Return the GPUs of a node that offers `count` of them. Ray takes the first that are visible.

    Ray can be set to hide every GPU from a task that asked for none, as a probe does. Then all of them are read.
    """
    return _select(_cards(), os.environ.get("CUDA_VISIBLE_DEVICES") or None)[:count] if count else []


def least_free(gpus: list[Gpu], unreserved: int) -> int | None:
    """Return the free bytes of the fullest GPU that a job may be given, if only `unreserved` of them are to be had.

    Ray does not say which GPUs other jobs have reserved, so those are taken to be the fullest.
    """
    return min(sorted((gpu.free for gpu in gpus), reverse=True)[: max(1, unreserved)], default=None)


@contextmanager
def initialised(nvml: Any) -> Iterator[None]:
    """The block in which to call NVML. It counts its users, so leaving does not end torch's or Ray's use of it."""
    nvml.nvmlInit()
    try:
        yield
    finally:
        nvml.nvmlShutdown()


def _select(cards: list[_Card], listed: str | None) -> list[Gpu]:
    """Apply a value of `CUDA_VISIBLE_DEVICES`. Like CUDA, accept the start of a UUID, and stop at an invalid entry."""
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        # CUDA then puts the fastest model first, by a rule that it does not publish. That is usually the largest.
        sizes = {card.model: card.gpus[0].total for card in cards}
        cards = sorted(cards, key=lambda card: -sizes[card.model])
    if listed is None:
        return [card.gpus[0] for card in cards]
    selected = []
    for entry in map(str.strip, listed.split(",")):
        if entry.isdecimal():
            found = [card.gpus[0] for card in cards[int(entry) : int(entry) + 1]]
        else:
            found = [gpu for card in cards for gpu in card.gpus if _is_named(gpu, entry)]
        if len(found) != 1:
            break
        selected += found
    return selected


def _is_named(gpu: Gpu, entry: str) -> bool:
    return entry.startswith(("GPU-", "MIG-")) and any(name.startswith(entry) for name in gpu.names)


def _cards() -> list[_Card]:
    """Return the cards in the order of the PCI bus, or nothing if NVIDIA's driver is missing, fails or hangs.

    NVML's calls have no timeout, hence the thread.
    """
    cards: list[_Card] = []
    thread = threading.Thread(target=lambda: cards.extend(_ask_nvml()), name="raygnn-nvml", daemon=True)
    thread.start()
    thread.join(_NVML_TIMEOUT_S)
    return list(cards)


def _ask_nvml() -> list[_Card]:
    try:
        import pynvml
    except ImportError:
        return []
    with suppress(pynvml.NVMLError), initialised(pynvml):
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [_card(pynvml, handle) for handle in handles]
    return []


def _card(nvml: Any, handle: Any) -> _Card:
    """Read one card. In MIG mode only its instances are read, since a container may not ask about the whole."""

    def read(device: Any, *names: str) -> Gpu:
        memory = nvml.nvmlDeviceGetMemoryInfo(device)
        return Gpu(names, memory.total, memory.free)

    uuid, gpus = nvml.nvmlDeviceGetUUID(handle), list[Gpu]()
    for instance in _mig_instances(nvml, handle):
        path = f"MIG-{uuid}/{nvml.nvmlDeviceGetGpuInstanceId(instance)}/{nvml.nvmlDeviceGetComputeInstanceId(instance)}"
        gpus.append(read(instance, nvml.nvmlDeviceGetUUID(instance), path, *[uuid] * (not gpus)))
    return _Card(nvml.nvmlDeviceGetName(handle), gpus or [read(handle, uuid)])


def _mig_instances(nvml: Any, handle: Any) -> Iterator[Any]:
    with suppress(nvml.NVMLError):  # The card has no MIG.
        if nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with suppress(nvml.NVMLError):  # The slot is empty, or another container's.
                    yield nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
