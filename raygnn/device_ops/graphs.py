"""Records the kernels that a function launches as a CUDA graph, which can then be replayed with one launch."""

from collections.abc import Callable
from typing import Any

import torch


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
        graph.capture_end()
    return graph
