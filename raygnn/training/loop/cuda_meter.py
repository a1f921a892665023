"""Times a step's phases with CUDA events.

The host only queues kernels, so a host clock would charge their time to whichever phase next waits for the GPU.
"""

import time
from itertools import pairwise

import torch

from raygnn.telemetry.metering import COMPUTING, Meter, Span

_BRIEF_S = 1e-4


class CudaMeter(Meter):
    """A `Meter` on the GPU's clock. A phase lasts from its event on the compute stream until the next phase's."""

    def __init__(self, phase: str) -> None:
        self._stream, self._spare = torch.cuda.current_stream(), list[torch.cuda.Event]()
        super().__init__(phase)

    def switch(self, phase: str) -> None:
        """An event costs as much as a launch, so a brief phase that computes nothing counts as part of the next."""
        if self.phase not in COMPUTING and time.perf_counter() - self._marked_at < _BRIEF_S:
            self.phase, self._marks[-1] = phase, (phase, self._marks[-1][1])
        else:
            super().switch(phase)

    def _now(self) -> torch.cuda.Event:
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        self._marked_at = time.perf_counter()
        return event

    def _close_spans(self) -> list[Span]:
        """Return the spans that the GPU has finished, without synchronising. The rest count with the next step."""
        reached = next((at for at in reversed(range(len(self._marks))) if self._marks[at][1].query()), 0)
        marks, self._marks = self._marks[: reached + 1], self._marks[reached:]
        self._spare += [event for _, event in marks[:-1]]
        return [(phase, 0.0, start.elapsed_time(end) / 1000) for (phase, start), (_, end) in pairwise(marks)]
