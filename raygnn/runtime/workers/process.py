"""The process that a worker runs in, and what the worker may do to it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Process:
    address: str
    """At which other nodes reach this one."""
    is_own: bool
    """Whether it exists for this worker alone. Only then may the worker change what cannot be changed back."""

    @contextmanager
    def importing(self) -> Iterator[None]:
        """Keep the garbage collector off objects that last anyway. It takes a quarter of torch's import time."""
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
        """Numba is imported only here, after the node's agent has admitted the worker, and only if it is needed."""
        with self.importing():
            from raygnn.sampling import kernels

            kernels.compile_all()


class Worker:
    def close(self) -> None:
        """End the worker's threads and close its files. A process of its own is killed instead."""
