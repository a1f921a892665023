"""A meter on the GPU's own clock. The host only queues kernels, so its time would blame whoever waits for them."""

from itertools import pairwise

import torch

from raygnn.telemetry.metering import Meter, Span


class CudaMeter(Meter):
    """A phase lasts from when the compute stream reaches its first event until it reaches the next phase's."""

    def _now(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _close_spans(self) -> list[Span]:
        """It never waits. What the GPU has yet to reach counts with the next step."""
        reached = next((at for at in reversed(range(len(self._marks))) if self._marks[at][1].query()), 0)
        marks, self._marks = self._marks[: reached + 1], self._marks[reached:]
        return [(phase, 0.0, start.elapsed_time(end) / 1000) for (phase, start), (_, end) in pairwise(marks)]
