"""Times a step's phases with CUDA events.

The host only queues kernels, so a host clock would charge their time to whichever phase next waits for the GPU.
"""

from itertools import pairwise

import torch

from raygnn.telemetry.metering import Meter, Span


class CudaMeter(Meter):
    """A `Meter` on the GPU's clock. A phase lasts from its event on the compute stream until the next phase's."""

    def _now(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _close_spans(self) -> list[Span]:
        """Return the spans that the GPU has finished, without synchronising. The rest count with the next step."""
        reached = next((at for at in reversed(range(len(self._marks))) if self._marks[at][1].query()), 0)
        marks, self._marks = self._marks[: reached + 1], self._marks[reached:]
        return [(phase, 0.0, start.elapsed_time(end) / 1000) for (phase, start), (_, end) in pairwise(marks)]
