"""Streams a Ray Dataset's blocks to this process, and makes a Dataset of Arrow tables."""

import re
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import wait
from functools import partial
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.exceptions import RayError, RayTaskError

from raygnn.control.calls import Deadline
from raygnn.runtime.ray import cluster, internals
from raygnn.spec.errors import InputError, RunError, excerpt
from raygnn.storage.threads import in_background

_FREE_CPU = Deadline(600, None)
_STOP_TRIES, _STOP_WAIT_S = 20, 0.5
_FIRST_ERROR = re.compile(r"^[A-Za-z][\w.]*(: .*)?$", re.MULTILINE)  # in the text of a traceback


def check_usable(dataset: ray.data.Dataset, origin: str) -> None:
    """Refuse a Dataset whose cluster has gone. Ray would start another one, and look for the blocks there."""
    if ray.is_initialized():
        cluster.existing_cluster()  # It refuses Ray Client.
    if not ray.is_initialized() or not internals.has_its_blocks_here(dataset):
        raise InputError(
            f"{origin} was made on a Ray cluster that this process is no longer connected to. Call ray.init(), make "
            "the Dataset again, and keep that connection open"
        )


def blocks_of(dataset: ray.data.Dataset, origin: str, deadline: Deadline) -> Generator[pa.Table, None, None]:
    """Execute a Dataset and yield its blocks in its own order, each within `deadline`. Closing this stops it."""
    ordered = internals.preserving_order(dataset)

    def blocks() -> Iterator[Any]:
        yield from ordered.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)

    # Ray Data waits without a deadline.
    ask = partial(in_background, partial(next, blocks(), None), "raygnn-dataset")
    answer = ask()
    try:
        while True:
            if not wait([answer], deadline.seconds).done:
                raise deadline.passed(f"a block of {origin}, whose tasks need free CPUs")
            if (error := answer.exception()) is not None:
                raise _failure(error, origin)
            if (block := answer.result()) is None:
                return
            yield block
            answer = ask()
    finally:
        for _ in range(_STOP_TRIES):  # An execution that is still being planned cannot be stopped yet.
            internals.stop_executing(ordered)
            if wait([answer], _STOP_WAIT_S).done:
                break


def dataset_of(tables: Iterable[pa.Table]) -> ray.data.Dataset:
    """Put the tables in Ray's object store one by one, so that no other node needs to reach where they came from."""
    blocks: list[Any] = [ray.put(table) for table in tables]
    dataset = in_background(partial(ray.data.from_arrow_refs, blocks), "raygnn-dataset")
    if not wait([dataset], _FREE_CPU.seconds).done:
        raise _FREE_CPU.passed("a free CPU, which Ray Data needs to make a Dataset")
    return dataset.result()


def _failure(error: BaseException, origin: str) -> InputError | RunError:
    """Name the first cause, which Ray Data wraps. A lost worker or block is the cluster's fault, and not the job's."""
    while not isinstance(error, RayTaskError) and error.__cause__ is not None:
        error = error.__cause__
    in_task = _FIRST_ERROR.search(str(error)) if isinstance(error, RayTaskError) else None
    cause = excerpt(in_task[0] if in_task else f"{type(error).__name__}: {error}".splitlines()[0], 300)
    if isinstance(error, RayError) and not isinstance(error, RayTaskError):
        return RunError(f"Ray could not execute {origin}: {cause}. Make the Dataset again")
    return InputError(f"{origin} failed: {cause}. The Dataset's materialize() shows where")
