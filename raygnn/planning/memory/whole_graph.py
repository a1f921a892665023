"""The memory of a pass over the whole graph: the size of its tables, and how a device's budget is divided.

A *table* has a row for each node, such as a layer's outputs. A *chunk* is the rows that are computed at one time.
"""

from dataclasses import dataclass, replace

from raygnn.graph.format.dimensions import Dimensions
from raygnn.planning.memory.footprint import CUDA_CONTEXT
from raygnn.planning.memory.model import ModelSize
from raygnn.spec.units import KB, MB

EDGE_BYTES = 8  # for each layer: an index by target, and one by source
FACT_BYTES = 20  # a row's id, input id and degrees
REACH = 3  # A trainer is assumed to need this many nodes, neighbours included, for each node that it owns.
_NODE_BYTES, _REACHED_BYTES = 5, 35  # while dependencies are traced
_PARAMETER_BYTES = 24  # the weights, the best ones, and gradients with their sum in float64
_BASE, _CUDA_BASE = 12 * MB, CUDA_CONTEXT + 96 * MB
_LEAST_CHUNK, _CHUNK_PER_THREAD, _CUDA_CHUNK = 256 * KB, 8 * MB, 512 * MB  # A thread's chunk fits the CPU's cache.
_CHUNKS_AT_ONCE, _TABLE_SHARE = 3, 0.8
_MOST_BATCH = 32 * MB


@dataclass(frozen=True)
class Budget:
    """Divides the memory of one trainer's device between fixed needs, chunks and tables.

    `total` is the device's limit in bytes, or None if there is none. On a CPU it limits what the trainer allocates
    after it has started.
    """

    total: int | None
    on_gpu: bool
    threads: int
    parameters: int
    nodes: int
    trainers: int
    shortfall: int = 0
    """The bytes of `on_host` that the trainer's node does not have. Chunks shrink to make up for them."""
    optimiser_copies: int = 2
    """The copies of the parameters that the optimiser keeps, or allocates in a step."""

    @property
    def least(self) -> int:
        """The smallest `total` with which a pass can run."""
        return self._fixed + (_CHUNKS_AT_ONCE + 1) * _LEAST_CHUNK

    @property
    def free(self) -> int | None:
        """The bytes that are left for chunks and tables."""
        return None if self.total is None else max(self.total, self.least) - self._fixed

    @property
    def chunk(self) -> int:
        """The size of one chunk."""
        best = _CUDA_CHUNK if self.on_gpu else _CHUNK_PER_THREAD * self.threads
        best = best if self.free is None else min(best, self.free // (_CHUNKS_AT_ONCE + 1))
        return max(_LEAST_CHUNK, best - self.shortfall // (1 if self.on_gpu else _CHUNKS_AT_ONCE))

    @property
    def batch(self) -> int:
        """How many bytes of the graph are read at a time on the host."""
        return min(self.chunk, _MOST_BATCH)

    @property
    def tables(self) -> int | None:
        """How many bytes of tables may stay on the device."""
        return None if self.free is None else int(_TABLE_SHARE * (self.free - _CHUNKS_AT_ONCE * self.chunk))

    @property
    def on_host(self) -> int:
        """The host memory that a pass needs, not counting its tables, the weights and the optimiser's state."""
        return _BASE + self._planning + (1 if self.on_gpu else _CHUNKS_AT_ONCE) * self.chunk

    @property
    def least_on_host(self) -> int:
        """The value of `on_host` with the smallest chunks."""
        return replace(self, shortfall=self.on_host).on_host

    @property
    def _planning(self) -> int:
        return int(self.nodes * (_NODE_BYTES + _REACHED_BYTES * min(1, REACH / self.trainers)))

    @property
    def _fixed(self) -> int:
        base = _CUDA_BASE if self.on_gpu else _BASE + self._planning
        return base + (_PARAMETER_BYTES + 4 * self.optimiser_copies) * self.parameters

    def refusal(self) -> str | None:
        """Return an error message if the budget is too small for a pass, and otherwise None."""
        if self.total is None or self.total >= self.least:
            return None
        bookkeeping = "CUDA's own needs" if self.on_gpu else "a few numbers for each node"
        return (
            f"{self.total // MB}MB of a device is too little for the model's {self.parameters:,} parameters, its "
            f"optimiser, {bookkeeping} and one small chunk. The least that would do is "
            f"resources.device_memory={-(-self.least // MB)}MB"
        )


@dataclass(frozen=True)
class TableSizes:
    """The bytes that a pass stores for each node. Level 0 is the features, and level `l` the output of layer `l`."""

    held_bytes: list[int]
    """For each level, the bytes stored for a node that this trainer computes."""
    message_bytes: list[int]
    """For each level but the last, the bytes stored for a node whose message is sent or received."""

    @classmethod
    def of(cls, model: ModelSize, graph: Dimensions, *, learning: bool) -> "TableSizes":
        layers = model.layers(graph.sparse)
        if any(model.learned):  # The first layer's inputs change, as those of the others do.
            layers[0] = replace(layers[0], is_first=False, is_sparse=False)
        sizes = [model.layerwise_size(layer, learning=learning) for layer in layers]
        held = [FACT_BYTES + int(graph.row_bytes * learning * (not sizes[0].is_constant))] + [0] * len(sizes)
        held[0] += 8 * max(model.learned, default=0) * learning  # the learned embeddings, and their gradient
        held[-1] += 8 * model.widths[-1] * learning * model.on_edges  # likewise the outputs
        for level, size in enumerate(sizes):
            held[level] += 4 * size.per_source
            held[level + 1] += 4 * size.per_target
        return cls(held, [4 * size.message for size in sizes])

    def total(self, graph: Dimensions, computed: float, received: float) -> int:
        """Return a trainer's table memory if it computes and receives these fractions of the graph's nodes.

        The trainer is assumed to send as many messages as it receives.
        """
        for_each_node = computed * sum(self.held_bytes) + 2 * received * sum(self.message_bytes)
        return int(graph.nodes * for_each_node + computed * graph.edges * EDGE_BYTES * len(self.message_bytes))
