"""Estimates the memory of each kind of worker, in bytes. `make bench-memory` compares these with measurements."""

from dataclasses import dataclass, replace
from functools import cached_property

from raygnn.planning.memory.admission import LEARNED_MARGIN
from raygnn.planning.memory.footprint import (
    CUDA_CONTEXT,
    LARGE_STATE,
    LEAST_ORDERED_ROWS,
    MOST_ORDERING_PASSES,
    MOST_PARAMETERS_IN_FLOAT64,
    Footprint,
)
from raygnn.planning.memory.model import ModelSize
from raygnn.planning.memory.whole_graph import EDGE_BYTES, REACH, Budget, TableSizes
from raygnn.planning.memory.workload import Workload
from raygnn.spec.units import MB
from raygnn.storage.npy import WINDOW_BYTES

# A process's own memory once its imports are done.
WITH_NUMPY, WITH_NUMBA, WITH_ARROW, WITH_TORCH = 62 * MB, 110 * MB, 125 * MB, 365 * MB
WITH_CUDA = 1500 * MB  # A guess, so a CUDA trainer starts alone until one has been measured.
# Pages of libraries, which a node's processes share.
CODE, TORCH_CODE = 130 * MB, 170 * MB
COPY_BUFFERS = 12 * MB
MAKING_SUMS = 32 * MB  # the blocks in which a trainer computes the stored sum
CACHE_BYTES_PER_NODE = 7  # a feature cache's bookkeeping, for each node of the graph
_BUCKET_CLIENT, _SERVING_FILES = 40 * MB, 48 * MB
_UPLOADING = 48 * MB  # the parts that are on their way to a bucket
_RUNTIME_OVERHEAD = 40 * MB  # thread stacks, Gloo, and BLAS workspaces
_BF16_CODE = 64 * MB  # what oneDNN generates and keeps for bf16 products, which a trial does not see
THREAD_SCRATCH = 6 * MB  # the chunks and the BLAS workspace of each of a CPU trainer's further threads
_STAGED_BATCHES = 2
_INDEX_BYTES = 32  # for each sampled edge: up to four slots of a hash table
_ADDRESS_BYTES = 24  # for a row that is read in place: its address, and what is needed to find that
_PINNED_SLACK = 2.25  # A buffer's spare rows are resident when pinned, and torch rounds it up to a power of two.
_SIMILAR_WORKLOAD = 1.5  # An earlier run's measured growth is used if the two estimates are within this factor.
_TOUCHED_COPIES = 6  # of embeddings: their gradients, three planes to roll back to, and a call's rows in and out
_TOUCHED_ROW_BYTES = 64  # for each such row: its id in several places, and sorting those
# How fast one core samples and trains, at best.
_SAMPLED_BYTES_PER_S, _EDGES_PER_S, _OPERATIONS_PER_S, _LEAST_SHARD_S = 150 * MB, 10e6, 100e9, 0.004
_UPDATES_PER_S = 300e6  # of parameters, by Adam
_ORDER_BYTES = 16  # for each row of the predictions that is being put in order
_LEAST_TABLES, _WHOLE_BATCH = 8 * MB, 16 * MB


@dataclass(frozen=True)
class TrainerMeasurement:
    """The memory that a trainer of this model was measured to use. It is cached on disk for later runs."""

    peak: int
    settled: int
    width: int
    parameters: int
    weights: int = 0
    """These three are as in `ModelTrial`."""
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
    learns: bool = True
    loads_weights: bool = False
    """Whether the trainers are sent a saved model's weights."""
    predicted: tuple[str, ...] = ("all",)
    """What predictions are written for, as in `task.predict`."""
    is_bf16: bool = False
    saves_to_bucket: bool = False
    """Whether the run's output is in a bucket, to which partitions upload their learned embeddings."""

    @cached_property
    def trainer_working(self) -> int:
        """The host memory that training and evaluation add to a started trainer, without its cache and tables.

        The pinned buffers count even if all features are on the GPU, since a trainer may have to give those back.
        """
        weights, trained = self.model.weights, 4 * self.model.parameters
        if not self.learns:
            copies = 3 * weights  # as they arrive, as they are parsed, and as tensors
        elif self.on_gpus:
            copies = self.state  # the best weights, and the rest on its way to a checkpoint
        else:
            copies = weights + self._optimiser_copies * trained  # the best weights, and the optimiser's
        return _RUNTIME_OVERHEAD + _BF16_CODE * (self.is_bf16 and not self.on_gpus) + copies + self._for_steps

    @cached_property
    def _for_steps(self) -> int:
        """The host memory for batches and for computing on them."""
        if self.full_graph is not None:
            return 0
        if self.on_gpus:
            return int(_PINNED_SLACK * _STAGED_BATCHES * (self._batch - self._widening))
        batch = self._batch - self._reads_in_place * (self._widened_rows - _ADDRESS_BYTES * self._shard_nodes)
        return int(_STAGED_BATCHES * batch + self._step)

    def copied_rows(self, share: float) -> int:
        """Return what batches take beyond `trainer`, for a model that reads rows in place, if `share` are copied."""
        return int(self._reads_in_place * _STAGED_BATCHES * share * self._widened_rows)

    @property
    def _reads_in_place(self) -> bool:
        return self.model.trial is not None and self.model.trial.reads_in_place and self.full_graph is None

    @cached_property
    def trainer(self) -> Footprint:
        """A trainer's host memory, without `gradient_sums`. An earlier run's measurement corrects it."""
        settled = WITH_CUDA if self.on_gpus else WITH_TORCH + self._weights_and_gradients
        if self.measured is None:
            known = self.model.built_in is not None and not self.on_gpus
            return replace(Footprint.flat(settled, self.trainer_working), known=known)
        peak, settled = int(self.measured.peak * LEARNED_MARGIN), self.measured.settled
        working, earlier = self.trainer_working, self.measured.estimated_growth
        if self.full_graph is None and earlier / _SIMILAR_WORKLOAD <= working <= earlier * _SIMILAR_WORKLOAD:
            working = max(working, int(working / earlier * self.measured.growth * LEARNED_MARGIN))
        return Footprint(peak, settled, settled + working)

    def gradient_sums(self, trainers: int) -> int:
        """Return the memory, on its device, in which one of this many trainers sums the gradients of a step."""
        shards, trained = self.workload.shards, 4 * self.model.parameters * self.learns
        is_small = self.model.parameters <= MOST_PARAMETERS_IN_FLOAT64
        if self.full_graph is not None:
            return 2 * trained * is_small
        one_sum = trained * (2 if is_small and shards > 2 else 1)
        # The sum that is all-reduced, and with several shards that of the earlier ones and a shard's own gradients.
        return 2 * one_sum + trained if shards > trainers else one_sum * (trainers > 1)

    @property
    def state(self) -> int:
        """The size of a checkpoint's state: the latest and the best weights, and the optimiser's state."""
        return (2 * self.model.weights + 4 * self.model.moments * self.model.parameters) * self.learns

    def states_in_object_store(self, *, is_alone: bool, sends: bool) -> int:
        """Return the memory that weights and large states take in a node's object store.

        Args:
            is_alone: Whether the driver and all trainers are on that node, so that a large state goes through a file.
            sends: Whether checkpoints go through it. Ray frees an object up to a second late, so there may be two.
        """
        states = 0 if is_alone or self.state <= LARGE_STATE else 1 + sends
        return max(states * self.state, self.loads_weights * self.model.weights)

    @cached_property
    def device(self) -> int:
        """The memory that a trainer needs on its GPU. A pass over the whole graph uses more if there is more."""
        if not self.on_gpus:
            return 0
        if self.full_graph is not None:
            return self.budget(None, 1, 1).least
        batches = 2 * self._batch + (self.rows if self._widening else 0)
        optimiser = 4 * self._optimiser_copies * self.model.parameters * self.learns + self.gradient_sums(1)
        return int(CUDA_CONTEXT + self._weights_and_gradients + optimiser + batches + self._step)

    def budget(self, total: int | None, threads: int, trainers: int) -> Budget:
        """Return the budget for a pass over the whole graph, on a device with `total` bytes."""
        nodes, copies = self.workload.graph.nodes, self._optimiser_copies
        return Budget(total, self.on_gpus, threads, self.model.parameters, nodes, trainers, optimiser_copies=copies)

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
        return self._for_steps + _RUNTIME_OVERHEAD // 2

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
        working = self._node_index + 5 * self.sample if self.full_graph is None else 0
        return Footprint.flat(WITH_NUMBA + self._client, working + self.workload.sampler_tables)

    @property
    def _node_index(self) -> int:
        """The most that a sampler's `NodeIndex` tables take, which is never more than 4 bytes for each node."""
        shapes = self.workload.training, self.workload.evaluation
        return min(4 * self.workload.graph.nodes, _INDEX_BYTES * max(each.nodes[0] + each.edges[-1] for each in shapes))

    @cached_property
    def store(self) -> Footprint:
        """The memory of the store worker, which serves the store's files and collects the predictions' scores."""
        graph = self.workload.graph
        if not self.predicted:
            return Footprint.flat(WITH_NUMPY, _SERVING_FILES)
        sizes, share = self.workload.split_sizes, 1.0
        if sizes.keys() >= set(self.predicted):
            share = sum(sizes[split] for split in self.predicted) / max(1, sum(sizes.values()))
        scores = 6 * min(8 * MB, int(share * self._scores))
        rows = max(graph.seeds, graph.nodes)
        order = min(_ORDER_BYTES * rows, _ORDER_BYTES * max(LEAST_ORDERED_ROWS, rows // MOST_ORDERING_PASSES))
        return Footprint.flat(WITH_NUMPY, WITH_ARROW - WITH_NUMPY + order + scores)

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
        saving = COPY_BUFFERS + self.saves_to_bucket * self.learns * (_BUCKET_CLIENT - self._client + _UPLOADING)
        narrowest = min(filter(None, widths), default=1)
        updating = _TOUCHED_COPIES * touched + _TOUCHED_ROW_BYTES * touched // (4 * narrowest)
        return Footprint.flat(settled, serves * serving + updating + any(widths) * saving)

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
        graph, shapes = self.workload.graph, (self.workload.training, self.workload.evaluation)
        # Every edge type has an offset and a degree for each expanded node of its target type, even without edges.
        per_target = 8 + 8 * self.model.passes_messages * -(-graph.edge_types // max(1, len(graph.node_types)))
        per_edge = 4 + 4 * (graph.edge_features + self.workload.age_features) + 2 * bool(graph.column_relations)
        sizes = (4 * shape.nodes[-1] + per_target * shape.nodes[-2] + per_edge * shape.edges[-1] for shape in shapes)
        return max(sizes) + self.workload.history_bytes

    def samples_in_a_second(self, cores: int, samplers: int) -> int:
        """Return the most bytes of samples that a trainer gets in a second, which is how long Ray may keep them."""
        shape, most = self.workload.training, samplers * _SAMPLED_BYTES_PER_S
        if self.on_gpus:
            return min(most, int(self.sample / _LEAST_SHARD_S))
        work_s = shape.edges[-1] / _EDGES_PER_S + self.model.operations(shape) / _OPERATIONS_PER_S
        work_s += self.learns * self.model.parameters / _UPDATES_PER_S
        return min(most, int(self.sample / (_LEAST_SHARD_S + work_s / max(1, cores))))

    @cached_property
    def rows(self) -> int:
        """The size of one shard's features or, in a `full_graph` job, of one batch of features that a pass reads."""
        if self.full_graph is not None:
            return min(_WHOLE_BATCH, self.workload.features)
        return int(self._shard_nodes * (self.workload.graph.row_bytes + self.workload.sum_bytes))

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
    def _optimiser_copies(self) -> int:
        return self.model.moments + self.model.temporaries

    @property
    def _client(self) -> int:
        return _BUCKET_CLIENT * self.workload.at_uri

    @cached_property
    def _batch(self) -> float:
        """The size of one batch as tensors, with dense features widened to float32."""
        edges = max(self.workload.training.edges[-1], self.workload.evaluation.edges[-1])
        return self._widened_rows + self.sample + 8 * (edges + self._shard_nodes) + 2 * self.learned_rows

    @property
    def _widened_rows(self) -> float:
        graph = self.workload.graph
        return self.rows * (3 if graph.sparse else 4 * graph.features / max(1, graph.row_bytes))

    @property
    def _widening(self) -> int:
        """The bytes that a batch's dense features gain as float32. A GPU gets them in the store's dtype."""
        graph = self.workload.graph
        return 0 if graph.sparse else max(0, 4 * graph.features * self._shard_nodes - self.rows)

    @cached_property
    def _step(self) -> int:
        return self.model.step(self.workload)

    @property
    def _weights_and_gradients(self) -> int:
        """The gradients are DDP's buckets, which exist from the start."""
        return self.model.weights + 4 * self.model.parameters * self.learns
