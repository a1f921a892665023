"""Prefetching: a background thread that samples and loads a trainer's next batches while it computes."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice

from raygnn.sampling.features.cache import LONGEST_WINDOW
from raygnn.sampling.neighbors.sampler import Shard
from raygnn.sampling.schedule.steps import Step
from raygnn.spec.errors import StepOutOfOrder, TimedOut
from raygnn.telemetry import metering
from raygnn.telemetry.metering import Meter, Phase, Span, Usage
from raygnn.training.data.device_loading import DeviceLoader
from raygnn.training.data.loading import LoadedBatch
from raygnn.training.data.staging import Staging
from raygnn.training.waits import CHECK_PERIOD_S, Check

_Ready = tuple[Step, LoadedBatch, Staging, Usage, list[Span]]


class Feeder:
    """Loads the batches of `wanted`, a sequence of (step, shard), in order and ahead of their use.

    At most `prefetch` shards are sampled ahead, and at most one batch is loaded for each staging area.
    """

    def __init__(
        self,
        wanted: Iterator[tuple[Step, int]],
        start_sampling: Callable[[Step, int], Callable[[], Shard | Step]],
        loader: DeviceLoader,
        stagings: list[Staging],
        prefetch: int,
        timeout_s: float,
        check: Check,
    ) -> None:
        self.prefetch, self._check = prefetch, check
        self._wanted, self._start_sampling = wanted, start_sampling
        self._loader, self._timeout_s = loader, timeout_s
        self._free: queue.SimpleQueue[Staging | None] = queue.SimpleQueue()
        self._ready: queue.SimpleQueue[_Ready | Exception] = queue.SimpleQueue()
        self._stopping = False
        for staging in stagings:
            self._free.put(staging)
        self._thread = threading.Thread(target=self._feed, name="raygnn-feeder", daemon=True)
        self._thread.start()

    @contextmanager
    def take(self, step: Step, shard: int) -> Iterator[LoadedBatch]:
        """Wait for the next batch, which must be this step's and shard's. Its buffers are reused after the block."""
        began = time.perf_counter()
        with Phase("waiting"):
            fed_step, loaded, staging, usage, spans = self._next(shard)
        metering.blame(spans, began)
        metering.count_helper(usage)
        if (fed_step, loaded.batch.shard) != (step, shard):
            raise StepOutOfOrder(f"A trainer needs shard {shard} of {step}, and got {loaded.batch.shard} of {fed_step}")
        try:
            staging.join()
            yield loaded
        finally:
            with Phase("gather"):  # The thread starts its next gather at once, and may take the core or the GIL.
                self._free.put(staging)

    def stop(self) -> None:
        """Stop the thread, and wait until it no longer uses the loader or the staging areas."""
        self._stopping = True
        self._free.put(None)
        self._thread.join(self._timeout_s)
        if self._thread.is_alive():
            raise TimedOut(f"Waited {self._timeout_s:g} s for a batch that was being fetched ahead")

    def _next(self, shard: int) -> _Ready:
        end, item = time.monotonic() + self._timeout_s, None
        while item is None:
            try:
                item = self._ready.get(timeout=CHECK_PERIOD_S)
            except queue.Empty:
                self._check()
                if time.monotonic() > end:
                    raise TimedOut(
                        f"Waited {self._timeout_s:g} s for the samples and features of shard {shard}. If that is "
                        "to be expected, raise resources.step_timeout_s"
                    ) from None
        if isinstance(item, Exception):
            raise item
        return item

    def _feed(self) -> None:
        sampling: deque[tuple[Step, int, Callable[[], Shard | Step]]] = deque()
        sampled: deque[tuple[Step, int, Shard | Step]] = deque()

        def top_up() -> None:
            for step, shard in islice(self._wanted, max(0, self.prefetch - len(sampling) - len(sampled))):
                sampling.append((step, shard, self._start_sampling(step, shard)))

        def collect(count: int) -> None:
            while sampling and len(sampled) < count:
                step, shard, wait = sampling.popleft()
                sampled.append((step, shard, wait()))
                self._loader.announce(sampled[-1][2])

        try:
            self._loader.forget_announced()
            top_up()
            while (sampled or sampling) and (staging := self._free.get()) is not None and not self._stopping:
                with Meter("samples") as meter:
                    collect(1)
                    step, shard, subgraph = sampled.popleft()
                    top_up()
                    if self._loader.looks_ahead:
                        collect(min(self.prefetch - 1, LONGEST_WINDOW))
                    meter.switch("gather")
                    loaded = self._loader.load(subgraph, shard, staging)
                self._ready.put((step, loaded, staging, meter.take(), meter.spans))
                del subgraph, loaded
        except Exception as error:
            self._ready.put(error)
