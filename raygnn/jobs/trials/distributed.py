"""Finds the calls that a user's code makes to `torch.distributed`, without letting it make them."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from torch.distributed import distributed_c10d

from raygnn.spec.errors import InputError
from raygnn.spec.job import JobSpec

_Result = TypeVar("_Result")


class DistributedCall(BaseException):
    """Stops user code that calls `torch.distributed`, and names the function. `except Exception` does not catch it."""


def try_with_and_without_group(key: str, trial: Callable[[], _Result]) -> tuple[_Result, str | None]:
    """Run `trial` as if there were a process group, and again without one if it turns to the group.

    Return its result, and what it would have called.

    Raises:
        InputError: It does not work without a group.
    """
    try:
        with _default_group(_Group()):
            return trial(), None
    except DistributedCall as found:
        called = str(found)
    try:
        with _default_group(None):
            return trial(), called
    except DistributedCall as found:
        raise InputError(
            f"{key}: it calls {found}, but raygnn's trainers are not in torch's default process group, and it sums "
            "their gradients itself. Remove the call. Or make it only if is_initialized(), and set training.shards: 1"
        ) from None


class _Group:
    """A fake default process group, any use of which raises `DistributedCall`."""

    def __getattr__(self, name: str) -> NoReturn:
        _stop()


def _stop() -> NoReturn:
    frames = [each for each in traceback.extract_stack() if "/torch/distributed/" in each.filename]
    name = next((each.name for each in frames if each.name != "wrapper"), "group.WORLD")
    raise DistributedCall(f"torch.distributed.{name}")


@contextmanager
def _default_group(group: _Group | None) -> Iterator[None]:
    """Patch torch's default group. However a function was imported, it finds the group through these two names."""
    c10d: Any = distributed_c10d
    real = c10d.GroupMember.WORLD, c10d._get_default_group
    c10d.GroupMember.WORLD, c10d._get_default_group = group, _stop
    try:
        yield
    finally:
        c10d.GroupMember.WORLD, c10d._get_default_group = real


def check_single_process(spec: JobSpec, shards: int, key: str, called: str) -> None:
    """Refuse code that uses a process group when there is one, unless a single process has the whole batch."""
    import torch.distributed as dist

    if shards > 1:
        raise InputError(
            f"{key}: it uses {called} if there is a process group. raygnn's trainers are not in torch's default "
            f"group, so each of the {shards} shards of a batch would go on alone. Remove that, since raygnn sums the "
            "gradients itself, or give one trainer the whole batch with training.shards: 1 and resources.trainers: 1"
        )
    if spec.resources.executor == "local" and dist.is_initialized() and dist.get_world_size() > 1:
        raise InputError(
            f"{key}: it uses {called}, which would reach this program's own process group. Remove that, or set "
            "resources.executor to ray"
        )
