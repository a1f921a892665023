"""The memory of a pass over the whole graph: its tables, and how a device's budget is divided."""

from dataclasses import dataclass, replace
from itertools import pairwise

from raygnn.fullgraph.hybrid.costs import EDGE_BYTES, Costs, Link
from raygnn.graph.format.dimensions import Dimensions
from raygnn.planning.memory.footprint import CUDA_CONTEXT
from raygnn.planning.memory.model import GATHER_COST, ModelSize
from raygnn.spec.units import KB, MB

FACT_BYTES = 20  # a row's id, input id and degrees
REACH = 3  # A trainer is taken to need this many nodes for each that it owns.
_NODE_BYTES, _REACHED_BYTES = 5, 35  # while dependencies are traced
_PARAMETER_BYTES = 64  # gradients and their sum, Adam's moments, the best weights, and the state as it is sent
_BASE, _CUDA_BASE = 12 * MB, CUDA_CONTEXT + 96 * MB
_LEAST_CHUNK, _CHUNK_PER_THREAD, _CUDA_CHUNK = 256 * KB, 8 * MB, 512 * MB  # The second stays in a processor's cache.
_CHUNKS_AT_ONCE, _TABLE_SHARE = 3, 0.8
_MOST_BATCH = 32 * MB
_ASSUMED_FLOPS, _ASSUMED_CUDA_FLOPS, _ASSUMED_LINK = 40e9, 2e12, Link(1e-9, 5e-10, 2e-4)


@dataclass(frozen=True)
class Budget:
    """Of one trainer's device. On a CPU it bounds what the trainer takes beyond its start."""

    total: int | None
    on_gpu: bool
    threads: int
    parameters: int
    nodes: int
    trainers: int
    shortfall: int = 0
    """Bytes of `on_host` that the trainer's node does not have. Chunks are smaller by that much."""

    @property
    def least(self) -> int:
        return self._fixed + (_CHUNKS_AT_ONCE + 1) * _LEAST_CHUNK

    @property
    def free(self) -> int | None:
        """For chunks and tables."""
        return None if self.total is None else max(self.total, self.least) - self._fixed

    @property
    def chunk(self) -> int:
        best = _CUDA_CHUNK if self.on_gpu else _CHUNK_PER_THREAD * self.threads
        best = best if self.free is None else min(best, self.free // (_CHUNKS_AT_ONCE + 1))
        return max(_LEAST_CHUNK, best - self.shortfall // (1 if self.on_gpu else _CHUNKS_AT_ONCE))

    @property
    def batch(self) -> int:
        """Of the graph, as it is read on the host."""
        return min(self.chunk, _MOST_BATCH)

    @property
    def tables(self) -> int | None:
        """What may stay on the device."""
        return None if self.free is None else int(_TABLE_SHARE * (self.free - _CHUNKS_AT_ONCE * self.chunk))

    @property
    def on_host(self) -> int:
        """Beside the tables."""
        if self.on_gpu:
            return _BASE + self._planning + _PARAMETER_BYTES * self.parameters // 2 + self.chunk
        return self._fixed + _CHUNKS_AT_ONCE * self.chunk

    @property
    def least_on_host(self) -> int:
        """With the smallest chunks."""
        return replace(self, shortfall=self.on_host).on_host

    @property
    def _planning(self) -> int:
        return int(self.nodes * (_NODE_BYTES + _REACHED_BYTES * min(1, REACH / self.trainers)))

    @property
    def _fixed(self) -> int:
        base = _CUDA_BASE if self.on_gpu else _BASE + self._planning
        return base + _PARAMETER_BYTES * self.parameters

    def refusal(self) -> str | None:
        if self.total is None or self.total >= self.least:
            return None
        bookkeeping = "CUDA's own needs" if self.on_gpu else "a few numbers for each node"
        return (
            f"{self.total // MB}MB of a device is too little for the model's {self.parameters:,} parameters, its "
            f"optimiser, {bookkeeping} and one small chunk. The least that would do is "
            f"resources.device_memory={-(-self.least // MB)}MB"
        )


def assumed_costs(model: ModelSize, graph: Dimensions, *, learning: bool, on_gpus: bool, threads: int) -> Costs:
    """From the widths alone, for a job that has not started. A user's layers are taken to be like GraphSAGE's."""
    flop_s = (1 + 3 * learning) / (_ASSUMED_CUDA_FLOPS if on_gpus else _ASSUMED_FLOPS * threads)
    is_constant = learning and not graph.sparse and model.name != "gat"
    levels = len(model.widths)
    vertex_s, edge_s = [0.0] * levels, [0.0] * levels
    held, messages = [FACT_BYTES + int(graph.row_bytes * learning * (not is_constant))] + [0] * (levels - 1), []
    for level, (inputs, outputs) in enumerate(pairwise(model.widths)):
        is_settled = level == 0 and is_constant
        if model.name == "gat":
            width = outputs * (model.heads if level == levels - 2 else 1) + model.heads
        else:
            width = inputs if is_settled else outputs if level == 0 and graph.sparse else min(inputs, outputs)
        own = 0 if model.name in ("gcn", "gat") else width * (1 + (learning and not is_settled))
        messages.append(4 * width)
        held[level] += 4 * width * (not is_settled) * (1 + (learning and model.name == "gat"))
        held[level + 1] += 4 * (width + own)
        inputs = int(graph.row_bytes / 8 * GATHER_COST) if level == 0 and graph.sparse else inputs
        vertex_s[level + (is_settled or inputs <= outputs)] += 2 * inputs * outputs * flop_s
        edge_s[level + 1] = GATHER_COST * width * flop_s * (not is_settled) * (8 if model.name == "gat" else 1)
    trips = [(1 + learning) * (level > 0 or not is_constant) for level in range(levels - 1)]
    return Costs(vertex_s, edge_s, held, messages, trips, _ASSUMED_LINK)


def table_bytes(costs: Costs, graph: Dimensions, computed: float, received: float) -> int:
    """If a trainer computes and receives these shares of the graph at every level. It sends as much as it receives."""
    for_each_node = computed * sum(costs.held_bytes) + 2 * received * sum(costs.message_bytes)
    return int(graph.nodes * for_each_node + computed * graph.edges * EDGE_BYTES * costs.depth)
