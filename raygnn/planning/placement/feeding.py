"""How many samplers and gather threads keep a GPU supplied with batches, within a trainer's share of the cores."""

import math

from raygnn.planning.memory.estimates import Estimates

_EDGES_PER_S = 27e6  # that one core samples uniformly: a shard of 687,000 edges takes 25 ms
# The rest are assumed, and err towards a fast GPU.
_SLOWER_WITH_WEIGHTS_OR_TIMES = 4
_CALL_S = 0.001  # to ask a sampler for a shard, and to get its reply
_GATHERED_BYTES_PER_S = 8e9  # by one thread
_GPU_OPERATIONS_PER_S = 25e12
_LEAST_SHARD_S = 0.002  # However small a shard is, the trainer has to launch its kernels.
_MOST_GATHER_THREADS = 8  # More would only share the same memory bandwidth.


def samplers_and_threads(estimates: Estimates, cores: int, samplers: int | None, cached: float) -> tuple[int, int]:
    """Return the numbers of samplers and of gather threads for a GPU trainer that has `cores`.

    One core drives the GPU. If the others are too few, they are divided in proportion to the work, so that sampling and
    gathering take equally long.

    Args:
        samplers: Their number, if it is settled already.
        cached: The share of the features that is on the GPU, and so is not gathered on the host.
    """
    shape, graph = estimates.workload.training, estimates.workload.graph
    shard_s = max(_LEAST_SHARD_S, estimates.model.operations(shape) / _GPU_OPERATIONS_PER_S)
    slowdown = 1 if estimates.is_uniform else _SLOWER_WITH_WEIGHTS_OR_TIMES
    sampling = (_CALL_S + slowdown * shape.edges[-1] / _EDGES_PER_S) / shard_s
    gathering = (1 - cached) * shape.nodes[-1] * graph.row_bytes / _GATHERED_BYTES_PER_S / shard_s
    gathering, spare = min(gathering, _MOST_GATHER_THREADS), cores - 1
    threads = max(1, math.ceil(gathering))
    if samplers is None:
        for_gathering = max(1, round(spare * gathering / (sampling + gathering)))
        samplers = max(1, min(math.ceil(sampling), spare - min(for_gathering, threads)))
    return samplers, max(1, min(threads, spare - samplers))
