"""Prefetching without a thread, for batches that a GPU samples and gathers by itself.

Each torch operation hands the GIL to any thread that wants it. So two threads that both launch small kernels take
longer than one that launches them all.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from raygnn.sampling.schedule.steps import Step
from raygnn.spec.errors import StepOutOfOrder
from raygnn.telemetry import metering
from raygnn.telemetry.metering import Meter, Phase, Usage
from raygnn.training.data.device_loading import DeviceLoader
from raygnn.training.data.loading import LoadedBatch
from raygnn.training.data.staging import Staging


class InlineFeeder:
    """Loads the batches of `wanted` as a `Feeder` does, but on the caller's thread and on its stream.

    Once a batch's kernels are queued, it loads the next and queues the sampling of the one after that.
    """

    def __init__(self, wanted: Iterator[tuple[Step, int]], loader: DeviceLoader, staging: Staging) -> None:
        self._wanted, self._loader, self._staging = wanted, loader, staging
        self._started: tuple[Step, Callable[[], LoadedBatch]] | None = None
        self._ready: tuple[Step, LoadedBatch, Usage] | None = None

    @contextmanager
    def take(self, step: Step, shard: int) -> Iterator[LoadedBatch]:
        """Yield the next batch, which must be this step's and shard's."""
        if self._ready is None:
            self._start()
            self._advance()
        if self._ready is None or (self._ready[0], self._ready[1].batch.shard) != (step, shard):
            raise StepOutOfOrder(f"A trainer needs shard {shard} of {step}, which is not the next one")
        metering.count_helper(self._ready[2])
        yield self._ready[1]
        self._advance()

    def stop(self) -> None:
        self._started = self._ready = None

    def _start(self) -> None:
        upcoming = next(self._wanted, None)
        self._started = upcoming and (upcoming[0], self._loader.start_loading(*upcoming, self._staging))

    def _advance(self) -> None:
        """What loading counts goes to the step that takes the batch, and its time to the present one."""
        self._ready = None
        if self._started is not None:
            with Phase("samples"), Meter("samples") as meter:
                step, finish = self._started
                self._ready = step, finish(), meter.usage
                self._start()
