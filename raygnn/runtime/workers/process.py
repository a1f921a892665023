"""The process that a worker runs in, and what the worker may do to it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from raygnn.storage.local_copy import KeptCopies


@dataclass(frozen=True)
class Process:
    """The process that hosts a worker: an actor's own, or the user's under the local executor."""

    address: str
    """The address at which other nodes reach this one."""
    is_own: bool
    """Whether the process exists for this worker alone. Only then may the worker make irreversible changes to it."""
    gpu: int = 0
    """Which of the GPUs that the process sees is the worker's, if it has one."""
    copies: KeptCopies | None = None
    """In a session, the copies of a store's files that outlast each worker."""

    @contextmanager
    def importing(self) -> Iterator[None]:
        """Pause the garbage collector during slow imports. It would take a quarter of torch's import time."""
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if self.is_own:
                gc.freeze()
            if was_enabled:
                gc.enable()

    def load_kernels(self) -> None:
        """Import Numba and compile the sampling kernels. This waits until the node agent has admitted the worker."""
        with self.importing():
            from raygnn.sampling import kernels

            kernels.compile_all()


class Worker:
    """The base class of the workers."""

    def close(self) -> None:
        """End the worker's threads and close its files. A worker with its own process is killed instead."""

    def retire(self) -> str | None:
        """Free all that the worker holds, so that its process can host another. Return why it cannot, if so.

        The worker itself may live on: a library that stores an exception while it is imported holds on to the frame of
        the constructor that imported it.
        """
        self.close()
        vars(self).clear()
        gc.collect()
        return None
