"""Each role's memory. `make bench-memory` holds these figures against measurements."""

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
WITH_CUDA = 1500 * MB  # Not measured: a CUDA trainer starts alone until one has been.
# Pages of libraries, which a node's processes share.
CODE, TORCH_CODE = 130 * MB, 170 * MB
COPY_BUFFERS = 12 * MB
CACHE_BYTES_PER_NODE = 7  # of the graph, for a cache's bookkeeping
_BUCKET_CLIENT = 40 * MB
_AT_WORK = 40 * MB  # thread stacks, Gloo, and BLAS workspaces
_HEAP_SLACK = 1.35  # glibc keeps what a trainer frees, and blocks of changing sizes do not pack tightly
_FUSED_SLACK = 1.05  # A fused forward pass takes a few blocks, in the same order every step.
_STAGED_BATCHES = 2
_PINNED_SLACK = 2.25  # A buffer's spare rows are resident when pinned, and torch rounds it up to a power of two.
_LIKE_WORK = 1.5
_TOUCHED_COPIES = 16  # gradients, their sum, the values to go back to, and Adam's arithmetic
_LEAST_TABLES, _WHOLE_BATCH = 8 * MB, 16 * MB


@dataclass(frozen=True)
class TrainerMeasurement:
    """What a trainer of this model took in an earlier run."""

    peak: int
    settled: int
    width: int
    """The hidden width, as the shapes of its weights suggest."""
    parameters: int
    growth: int = 0
    """At work, once a run has finished."""
    estimated_growth: int = 0


@dataclass(frozen=True)
class FullGraphMode:
    learns: bool
    strategy: str


@dataclass(frozen=True)
class Estimates:
    workload: Workload
    model: ModelSize
    on_gpus: bool
    measured: TrainerMeasurement | None = None
    full_graph: FullGraphMode | None = None
    """For a job that samples nothing."""
    final_pass: bool = False
    """Whether a sampled job ends with a pass over the whole graph."""

    @cached_property
    def trainer_working(self) -> int:
        """A trainer's growth between its start and full work, without its cache and its tables, with evaluation."""
        if self.full_graph is not None:
            return _AT_WORK
        staged = _STAGED_BATCHES * self._batch
        return int(
            _AT_WORK + 4 * self.model.parameters + (_PINNED_SLACK * staged if self.on_gpus else staged + self._compute)
        )

    @cached_property
    def trainer(self) -> Footprint:
        settled = WITH_CUDA if self.on_gpus else WITH_TORCH + 4 * self.model.parameters
        if self.measured is None:
            known = self.model.built_in is not None and not self.on_gpus
            return replace(Footprint.flat(settled, self.trainer_working), known=known)
        peak, settled = int(self.measured.peak * LEARNED_MARGIN), self.measured.settled
        working, earlier = self.trainer_working, self.measured.estimated_growth
        if self.full_graph is None and earlier / _LIKE_WORK <= working <= earlier * _LIKE_WORK:
            working = int(working / earlier * self.measured.growth * LEARNED_MARGIN)
        return Footprint(peak, settled, settled + working)

    @cached_property
    def device(self) -> int:
        """On each trainer's GPU. A pass over the whole graph makes do with this, and takes more if it can."""
        if self.full_graph is not None:
            return self.budget(None, 1, 1).least if self.on_gpus else 0
        return int(CUDA_CONTEXT + 4 * self.model.parameters + 2 * self._batch + self._compute) if self.on_gpus else 0

    def budget(self, total: int | None, threads: int, trainers: int) -> Budget:
        return Budget(total, self.on_gpus, threads, self.model.parameters, self.workload.graph.nodes, trainers)

    def tables(self, trainers: int) -> tuple[int, int]:
        """Return what a trainer's own nodes take, and the most that it could use with its neighbours and validation."""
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
        """What a sampled job's final pass can have of the memory that its batches took."""
        return self.trainer_working - _AT_WORK // 2

    def final_tables(self, trainers: int) -> int:
        """What a trainer's own nodes take at the least in the final pass, which holds one layer at a time."""
        return self._one_layer // trainers

    @cached_property
    def _one_layer(self) -> int:
        graph = self.workload.graph
        held = TableSizes.of(self.model, graph, learning=False).held_bytes
        return graph.nodes * max(held) + graph.edges * EDGE_BYTES

    @property
    def cache_overhead(self) -> float:
        """For each byte of cached rows. A cache notes each row's node."""
        return 8 / max(1, self.workload.graph.row_bytes)

    @property
    def can_cache_on_device(self) -> bool:
        """The room that a user's model leaves there is not known."""
        return (
            self.on_gpus
            and self.model.built_in is not None
            and not self.workload.graph.sparse
            and self.full_graph is None
            and self.workload.features > 0
        )

    @property
    def device_gather(self) -> int:
        """Beside a cache on the GPU, the rows that were missing and their copies."""
        return int(3 * self._batch)

    @cached_property
    def sampler(self) -> Footprint:
        working = 4 * self.workload.graph.nodes + 4 * self.sample if self.full_graph is None else 0
        return Footprint.flat(WITH_NUMBA + self._client, working)

    @cached_property
    def store(self) -> Footprint:
        graph = self.workload.graph
        scores = 3 * min(8 * MB, self._scores)
        return Footprint.flat(
            WITH_NUMPY, WITH_ARROW - WITH_NUMPY + 8 * max(graph.seeds, graph.nodes) + 4 * graph.nodes + scores
        )

    def partition(self, index: int, serves: bool) -> Footprint:
        """With learned embeddings it holds its share of those, and a few copies of the rows that a step touches."""
        workload, widths = self.workload, self.model.learned
        table = self.learned_table(index)
        touched = min(table, self.learned_rows) * -(-workload.shards // len(workload.partitions))
        settled = (
            (WITH_NUMBA if serves or any(widths) else WITH_NUMPY) + self._client + self.model.learned_planes * table
        )
        return Footprint.flat(settled, serves * self.reply + _TOUCHED_COPIES * touched + any(widths) * COPY_BUFFERS)

    def learned_table(self, index: int) -> int:
        """One plane of a partition's learned embeddings."""
        partitions, types = self.workload.partitions, self.workload.graph.node_types
        counts = partitions[index].nodes or [count / len(partitions) for _, count, _ in types]
        return int(4 * sum(count * width for count, width in zip(counts, self.model.learned, strict=True)))

    @cached_property
    def learned_rows(self) -> int:
        """One shard's learned embeddings."""
        return 4 * max(self.model.learned, default=0) * self._shard_nodes

    @cached_property
    def sample(self) -> int:
        """One shard's indices, as they wait in the object store."""
        shapes, per_edge = (self.workload.training, self.workload.evaluation), 4 + 4 * self.workload.graph.edge_features
        return max(4 * shape.nodes[-1] + 16 * shape.nodes[-2] + per_edge * shape.edges[-1] for shape in shapes)

    @cached_property
    def rows(self) -> int:
        """One shard's features, or one batch of those that a pass reads."""
        if self.full_graph is not None:
            return min(_WHOLE_BATCH, self.workload.features)
        return int(self._shard_nodes * self.workload.graph.row_bytes)

    @cached_property
    def reply(self) -> int:
        """The features that one partition sends for one shard."""
        others = len(self.workload.partitions) - 1
        return int(self.rows * self.workload.foreign_share / others) if others else self.rows

    def remote_share(self, local_partitions: int) -> float:
        """Of a shard's nodes, for a trainer with this many partitions on its node."""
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
        """Dense rows are widened to float32."""
        graph = self.workload.graph
        return (
            self.rows * (3 if graph.sparse else 4 * graph.features / max(1, graph.row_bytes))
            + 3 * self.sample
            + 2 * self.learned_rows
        )

    @cached_property
    def _compute(self) -> int:
        """Activations, then gradients, DDP's buckets, Adam's two moments and the float64 sums."""
        model, sparse, peak = self.model, self.workload.graph.sparse, 0.0
        for shape, learning in ((self.workload.training, True), (self.workload.evaluation, False)):
            fused = model.fused_activations(shape, learning=learning, sparse_input=sparse, on_gpus=self.on_gpus)
            if fused is None:
                peak = max(peak, _HEAP_SLACK * model.activations(shape, learning=learning, sparse_input=sparse))
            else:
                peak = max(peak, _FUSED_SLACK * fused)
        return int(peak) + 4 * 8 * model.parameters
