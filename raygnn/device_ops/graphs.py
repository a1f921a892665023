"""Records the kernels that a function launches as a CUDA graph, which can then be replayed with one launch."""

from collections.abc import Callable
from typing import Any

import torch

_refused: list[torch.cuda.CUDAGraph] = []  # They are never freed, since torch's allocator still points to them.


def capture(launch: Callable[[], None], pool: Any = None) -> torch.cuda.CUDAGraph:
    """Capture `launch`, which must have run before and must not wait for the device. Nothing is computed meanwhile.

    The current stream must be a side stream, and no other thread may use the device's generator. A graph that is given
    another's `pool` shares its memory.
    """
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL's threads go on calling CUDA.
    try:
        launch()
    finally:
        _end(graph)
    return graph


def _end(graph: torch.cuda.CUDAGraph) -> None:
    """If CUDA has refused the capture, torch's generator is unusable until another capture has ended."""
    try:
        graph.capture_end()
    except RuntimeError:
        _refused.append(graph)
        other = torch.cuda.CUDAGraph()
        other.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device="cuda")
        other.capture_end()
        raise
