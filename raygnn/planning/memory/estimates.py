"""Estimates the memory of each kind of worker, in bytes. `make bench-memory` compares these with measurements."""

from dataclasses import dataclass, replace
from functools import cached_property

from raygnn.planning.memory.admission import LEARNED_MARGIN
from raygnn.planning.memory.footprint import CUDA_CONTEXT, Footprint
from raygnn.planning.memory.model import ModelSize
from raygnn.planning.memory.whole_graph import EDGE_BYTES, REACH, Budget, TableSizes
from raygnn.planning.memory.workload import Workload
from raygnn.spec.units import MB
from raygnn.storage.npy import WINDOW_BYTES

# A process's own memory once its imports are done.
WITH_NUMPY, WITH_NUMBA, WITH_ARROW, WITH_TORCH = 62 * MB, 110 * MB, 150 * MB, 350 * MB
WITH_CUDA = 1500 * MB  # A guess, so a CUDA trainer starts alone until one has been measured.
# Pages of libraries, which a node's processes share.
CODE, TORCH_CODE = 130 * MB, 170 * MB
COPY_BUFFERS = 12 * MB
CACHE_BYTES_PER_NODE = 7  # a feature cache's bookkeeping, for each node of the graph
_BUCKET_CLIENT = 40 * MB
_RUNTIME_OVERHEAD = 40 * MB  # thread stacks, Gloo, and BLAS workspaces
_HEAP_SLACK = 1.35  # glibc keeps what a trainer frees, and blocks of changing sizes do not pack tightly
_FUSED_SLACK = 1.05  # A fused forward pass takes a few blocks, in the same order every step.
_STAGED_BATCHES = 2
_PINNED_SLACK = 2.25  # A buffer's spare rows are resident when pinned, and torch rounds it up to a power of two.
_SIMILAR_WORKLOAD = 1.5  # An earlier run's measured growth is used if the two estimates are within this factor.
_TOUCHED_COPIES = 16  # gradients, their sum, the values to roll back to, and Adam's arithmetic
_LEAST_TABLES, _WHOLE_BATCH = 8 * MB, 16 * MB


@dataclass(frozen=True)
class TrainerMeasurement:
    """The memory that a trainer of this model was measured to use. It is cached on disk for later runs."""

    peak: int
    settled: int
    width: int
    """The hidden width, as the shapes of its weights suggest."""
    parameters: int
    growth: int = 0
    """How much memory training added to `settled`. It is known once a run has finished."""
    estimated_growth: int = 0
    """That run's `Estimates.trainer_working`, by which `growth` is scaled to another workload."""


@dataclass(frozen=True)
class FullGraphMode:
    """The settings of a `full_graph` job that affect its memory."""

    learns: bool
    """Whether the job trains, and does not only predict."""
    strategy: str
    """How a trainer gets the neighbours that others own: a value of `training.remote_neighbors`."""


@dataclass(frozen=True)
class Estimates:
    """The estimated memory of one job's workers, and the sizes that it is made of."""

    workload: Workload
    model: ModelSize
    on_gpus: bool
    measured: TrainerMeasurement | None = None
    full_graph: FullGraphMode | None = None
    """None for a job that samples."""
    final_pass: bool = False
    """Whether a sampled job ends with a pass over the whole graph."""
    obstacle_to_device: str | None = None
    """Why the job's neighbours cannot be sampled on a device of any size."""
    is_uniform: bool = True
    """Whether neighbours are sampled without regard to weights or times."""

    @cached_property
    def trainer_working(self) -> int:
        """The host memory that training and evaluation add to a started trainer, without its cache and tables.

        The pinned buffers count even if all features are on the GPU, since a trainer may have to give those back.
        """
        if self.full_graph is not None:
            return _RUNTIME_OVERHEAD
        if self.on_gpus:
            for_steps = _PINNED_SLACK * _STAGED_BATCHES * (self._batch - self._widening)
        else:
            for_steps = _STAGED_BATCHES * self._batch + self._compute
        return int(_RUNTIME_OVERHEAD + 4 * self.model.parameters + for_steps)

    @cached_property
    def trainer(self) -> Footprint:
        """A trainer's host memory, corrected by an earlier measurement if there is one."""
        settled = WITH_CUDA if self.on_gpus else WITH_TORCH + 4 * self.model.parameters
        if self.measured is None:
            known = self.model.built_in is not None and not self.on_gpus
            return replace(Footprint.flat(settled, self.trainer_working), known=known)
        peak, settled = int(self.measured.peak * LEARNED_MARGIN), self.measured.settled
        working, earlier = self.trainer_working, self.measured.estimated_growth
        if self.full_graph is None and earlier / _SIMILAR_WORKLOAD <= working <= earlier * _SIMILAR_WORKLOAD:
            working = int(working / earlier * self.measured.growth * LEARNED_MARGIN)
        return Footprint(peak, settled, settled + working)

    @cached_property
    def device(self) -> int:
        """The memory that a trainer needs on its GPU. A pass over the whole graph uses more if there is more."""
        if self.full_graph is not None:
            return self.budget(None, 1, 1).least if self.on_gpus else 0
        batches = 2 * self._batch + (self.rows if self._widening else 0)
        return int(CUDA_CONTEXT + 4 * self.model.parameters + batches + self._compute) if self.on_gpus else 0

    def budget(self, total: int | None, threads: int, trainers: int) -> Budget:
        """Return the budget for a pass over the whole graph, on a device with `total` bytes."""
        return Budget(total, self.on_gpus, threads, self.model.parameters, self.workload.graph.nodes, trainers)

    def tables(self, trainers: int) -> tuple[int, int]:
        """Return the size of a trainer's tables in a `full_graph` job: the least, and the most that it could use.

        The least is for its own nodes. The most adds their remote neighbours, and the tables for validation.
        """
        assert self.full_graph is not None
        graph, own = self.workload.graph, 1 / trainers
        sizes = TableSizes.of(self.model, graph, learning=self.full_graph.learns)
        reached = 1 if self.full_graph.strategy == "cache" else min(1, REACH * own)
        most = sizes.total(graph, own, reached - own)
        if self.full_graph.strategy != "communicate":
            most = max(most, sizes.total(graph, reached, 0))
        return sizes.total(graph, own, 0), (1 + self.full_graph.learns) * most + _LEAST_TABLES

    @property
    def freed_by_sampling(self) -> int:
        """The memory of a sampled job's batches that its final layer-wise pass can reuse."""
        return self.trainer_working - _RUNTIME_OVERHEAD // 2

    def final_tables(self, trainers: int) -> int:
        """Return the least table memory of a trainer in the final pass, which holds one layer at a time."""
        return self._one_layer // trainers

    @cached_property
    def _one_layer(self) -> int:
        graph = self.workload.graph
        held = TableSizes.of(self.model, graph, learning=False).held_bytes
        return graph.nodes * max(held) + graph.edges * EDGE_BYTES

    @property
    def cache_overhead(self) -> float:
        """The extra bytes for each byte of cached features, since a cache also stores each row's node id."""
        return 8 / max(1, self.workload.graph.row_bytes)

    @property
    def can_cache_on_device(self) -> bool:
        """Whether the GPU can cache features for the host's samplers. Not beside a user's model, of unknown size."""
        return (
            self.on_gpus
            and self.model.built_in is not None
            and not self.workload.graph.sparse
            and self.full_graph is None
            and self.workload.features > 0
        )

    @property
    def device_gather(self) -> int:
        """The GPU memory that a batch needs beside a GPU cache: the rows that missed the cache, and their copies."""
        return int(3 * self._batch)

    @cached_property
    def sampler(self) -> Footprint:
        working = 4 * self.workload.graph.nodes + 4 * self.sample if self.full_graph is None else 0
        return Footprint.flat(WITH_NUMBA + self._client, working + self.workload.sampler_tables)

    @cached_property
    def store(self) -> Footprint:
        """The memory of the store worker, which serves the store's files and collects the predictions' scores."""
        graph = self.workload.graph
        scores = 3 * min(8 * MB, self._scores)
        return Footprint.flat(
            WITH_NUMPY, WITH_ARROW - WITH_NUMPY + 8 * max(graph.seeds, graph.nodes) + 4 * graph.nodes + scores
        )

    def partition(self, index: int, serves: bool) -> Footprint:
        """Return the memory of a partition's actor. `serves` says whether it sends features to other nodes.

        With learned embeddings it also holds its share of them, and several copies of the rows that a step touches.
        """
        workload, widths = self.workload, self.model.learned
        table = self.learned_table(index)
        touched = min(table, self.learned_rows) * -(-workload.shards // len(workload.partitions))
        settled = (
            (WITH_NUMBA if serves or any(widths) else WITH_NUMPY) + self._client + self.model.learned_planes * table
        )
        serving = self.reply + workload.sampler_tables
        return Footprint.flat(settled, serves * serving + _TOUCHED_COPIES * touched + any(widths) * COPY_BUFFERS)

    def learned_table(self, index: int) -> int:
        """Return the size of a partition's learned embeddings, without the optimiser's state."""
        partitions, types = self.workload.partitions, self.workload.graph.node_types
        counts = partitions[index].nodes or [count / len(partitions) for _, count, _ in types]
        return int(4 * sum(count * width for count, width in zip(counts, self.model.learned, strict=True)))

    @cached_property
    def learned_rows(self) -> int:
        """The size of the learned embeddings that one shard uses."""
        return 4 * max(self.model.learned, default=0) * self._shard_nodes

    @cached_property
    def sample(self) -> int:
        """The size of one shard's sampled subgraph, without node features, in Ray's object store."""
        shapes, per_edge = (self.workload.training, self.workload.evaluation), 4 + 4 * self.workload.graph.edge_features
        return max(4 * shape.nodes[-1] + 16 * shape.nodes[-2] + per_edge * shape.edges[-1] for shape in shapes)

    @cached_property
    def rows(self) -> int:
        """The size of one shard's features or, in a `full_graph` job, of one batch of features that a pass reads."""
        if self.full_graph is not None:
            return min(_WHOLE_BATCH, self.workload.features)
        return int(self._shard_nodes * self.workload.graph.row_bytes)

    @cached_property
    def reply(self) -> int:
        """The size of the features that one partition sends for one shard."""
        others = len(self.workload.partitions) - 1
        return int(self.rows * self.workload.foreign_share / others) if others else self.rows

    def remote_share(self, local_partitions: int) -> float:
        """Return the fraction of a shard's nodes that is remote to a trainer with this many partitions on its node."""
        partitions = len(self.workload.partitions)
        if local_partitions == 0:
            return 1.0
        return self.workload.foreign_share * (partitions - local_partitions) / max(1, partitions - 1)

    def scores_mapped(self) -> int:
        return min(WINDOW_BYTES, self._scores)

    @property
    def _scores(self) -> int:
        graph = self.workload.graph
        return 4 * (graph.classes * (graph.seeds or graph.nodes) or self.model.widths[-1] * graph.nodes)

    @property
    def _shard_nodes(self) -> int:
        return max(self.workload.training.nodes[-1], self.workload.evaluation.nodes[-1])

    @property
    def _client(self) -> int:
        return _BUCKET_CLIENT * self.workload.at_uri

    @cached_property
    def _batch(self) -> float:
        """The size of one batch as tensors, with dense features widened to float32."""
        graph = self.workload.graph
        return (
            self.rows * (3 if graph.sparse else 4 * graph.features / max(1, graph.row_bytes))
            + 3 * self.sample
            + 2 * self.learned_rows
        )

    @property
    def _widening(self) -> int:
        """The bytes that a batch's dense features gain as float32. A GPU gets them in the store's dtype."""
        graph = self.workload.graph
        return 0 if graph.sparse else max(0, 4 * graph.features * self._shard_nodes - self.rows)

    @cached_property
    def _compute(self) -> int:
        """The memory of a step: activations, gradients, DDP's buckets, Adam's two moments and the float64 sums."""
        model, sparse, peak = self.model, self.workload.graph.sparse, 0.0
        for shape, learning in ((self.workload.training, True), (self.workload.evaluation, False)):
            fused = model.fused_activations(shape, learning=learning, sparse_input=sparse, on_gpus=self.on_gpus)
            if fused is None:
                peak = max(peak, _HEAP_SLACK * model.activations(shape, learning=learning, sparse_input=sparse))
            else:
                peak = max(peak, _FUSED_SLACK * fused)
        return int(peak) + 4 * 8 * model.parameters
