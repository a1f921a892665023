"""The calls that each kind of worker takes, and the arguments that it starts with.

`runtime.workers` has the real classes. A constructor does the heavy work, and waits for no peer but the store worker.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from raygnn.control.calls import Deadline, Future, Handle
from raygnn.control.executor import WorkerFactory
from raygnn.control.node_agent import NodeAgent
from raygnn.embeddings.settings import Gradients, LearnedSettings, UploadStatus
from raygnn.graph.format.manifest import Manifest
from raygnn.planning.placement.layout import MemoryTuning
from raygnn.sampling.schedule.steps import Schedule, Step, StepRange
from raygnn.spec.errors import CollectiveError, Fault, TimedOut
from raygnn.storage.folders import Location
from raygnn.storage.local_copy import LocalArrays
from raygnn.training.messages import (
    KernelReport,
    Packed,
    PassReport,
    RangeReport,
    Rendezvous,
    TrainerFacts,
    TrainerProgress,
    TrainerSetup,
)

if TYPE_CHECKING:
    from raygnn.sampling.neighbors.sampler import Shard
    from raygnn.sampling.partition import Partition as PartitionArrays

_Result = TypeVar("_Result")
GIVEN_UP = "The step was given up, since an actor was lost"
_AGENT_DEADLINE = Deadline(1, None)


class Store(Protocol):
    """The store worker, which sends the store's files to other nodes and collects the scores of predictions.

    It runs on the driver's node, so no other node needs to see that disk.
    """

    def read(self, name: str, start: int) -> np.ndarray:
        """Return one block of one of the store's files."""

    def known_links(self, partition: int) -> range:
        """Return the bytes of the file of known links that have those of a partition."""

    def open_predictions(self, positive: int | None = None) -> None:
        """Start writing predictions. `positive` is the index of the positive class, where there are two."""

    def add_scores(self, split: str, rows: np.ndarray, scores: np.ndarray) -> None: ...

    def finish_predictions(self) -> int | None:
        """Write the predictions out for a few seconds. Return the rows written so far, or None once all is done."""


class Partition(Protocol):
    """The worker that keeps one partition. The calls after `query` are those of `embeddings.table.LearnedRows`."""

    def arrays(self) -> LocalArrays:
        """Return the files that workers on the same node map for themselves."""

    def serve(self, features_on_disk: bool) -> None:
        """Get ready for queries from other nodes."""

    def has_sums(self) -> bool:
        """Tell whether all of the partition's rows of the stored sum have been written."""

    def write_sums(self, first: int, rows: np.ndarray) -> None:
        """Keep rows of the stored sum, for consecutive global ids from `first`."""

    def query(self, question: "Callable[[PartitionArrays], _Result]") -> _Result:
        """Run `question` on the partition's arrays, and return its result."""

    def reset(self, best_epoch: int) -> None: ...

    def align(self, steps: int, generation: int) -> None: ...

    def pull(self, generation: int, steps: int, nodes: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]: ...

    def push(self, generation: int, step: int, shard: int, gradients: Gradients) -> None: ...

    def keep_as_best(self, steps: int, epoch: int) -> None: ...

    def write(self, node_type: int, nodes: np.ndarray, values: np.ndarray) -> None: ...

    def take_snapshot(self) -> None: ...

    def read_snapshot(self, node_type: int, start: int, stop: int) -> np.ndarray: ...

    def start_upload(self, uris: Mapping[int, str]) -> None: ...

    def upload_status(self) -> UploadStatus: ...

    def download(self, node_type: int, uri: str, start: int, stop: int) -> str | None: ...

    def read_best(self, node_type: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]: ...


@dataclass(frozen=True)
class StoreAccess:
    """How one node gets at the store."""

    location: Location
    manifest: Manifest
    is_here: bool
    """Whether the store is on this node's disk, where it is mapped without a copy."""
    server: Handle[Store] | None
    """The worker that sends a store on the driver's disk to other nodes."""
    local_dir: str | None
    deadline: Deadline


@dataclass(frozen=True)
class NodeArrays:
    """The arrays that a node's first sampler keeps for all the samplers and trainers there."""

    targets: LocalArrays
    neighbours: Mapping[int, LocalArrays]
    """Other nodes' partitions. They have their features only on the node that has the store."""


@dataclass(frozen=True)
class GraphAccess:
    """How the workers of one node reach each partition, during one generation."""

    manifest: Manifest
    local: Mapping[int, LocalArrays]
    shared: NodeArrays
    partitions: Mapping[int, Handle[Partition]]
    """The partition workers that may be called: all that are not `local`, and all that keep a table."""
    features_on_disk: bool
    deadline: Deadline
    agent: Handle[NodeAgent]
    generation: int
    has_sums: bool = False
    """Whether the partitions keep the stored sum."""

    def check(self) -> None:
        """Raise a `Fault` if the driver has ended this generation, or the node's agent is lost."""
        self.check_answer(self.agent.call(NodeAgent.last_ended))

    def check_answer(self, last_ended: Future[int]) -> None:
        """Raise as `check` does, given a call that asks the agent for the latest generation that is over."""
        try:
            ended = last_ended.result("answer", _AGENT_DEADLINE)
        except TimedOut:
            return
        except Fault:
            ended = self.generation
        if ended >= self.generation:
            raise CollectiveError(GIVEN_UP)

    def waiter(self, call: Future[_Result], doing: str) -> Callable[[], _Result]:
        """Return the function that waits for `call`, and gives up when the generation ends."""
        return partial(call.result, doing, self.deadline, self.check)

    def pull(self, partition: int, steps: int, nodes: Mapping[int, np.ndarray]) -> Callable[[], dict[int, np.ndarray]]:
        """Request learned embeddings from a partition's worker, and return the function that waits for them."""
        call = self.partitions[partition].call(Partition.pull, self.generation, steps, nodes)
        return self.waiter(call, "pull learned embeddings")

    def push(self, partition: int, step: int, shard: int, gradients: Gradients) -> Callable[[], None]:
        call = self.partitions[partition].call(Partition.push, self.generation, step, shard, gradients)
        return self.waiter(call, "push learned embeddings")


class Sampler(Protocol):
    """The worker that samples subgraphs for a trainer."""

    def node_arrays(self, store: StoreAccess, wanted: Sequence[int]) -> NodeArrays:
        """Return the node's seeds, and the edges of those `wanted` partitions that this sampler has copied already."""

    def connect(self, graph: GraphAccess, schedule: Schedule) -> None: ...

    def sample(self, step: Step, shard: int) -> "Shard": ...

    def leave(self) -> None:
        """Unmap the node's files, since the worker that owns them may be lost."""


@dataclass(frozen=True)
class Peers:
    """The workers that a trainer calls during one generation, and its share of the node's memory and cores."""

    samplers: Sequence[Handle[Sampler]]
    store: Handle[Store] | None
    tuning: MemoryTuning
    threads: int
    memory: int
    """The bytes that the plan gives its process."""


class ShardConsumer(Protocol):
    """The worker in a trainer's slot, which takes the samplers' shards: a `Trainer` or a `Loader`."""

    def connect(self, graph: GraphAccess, peers: Peers) -> None: ...

    def make_room(self, tuning: MemoryTuning) -> None:
        """Shrink to a new plan's share now, since the workers that it adds must start before the next `connect`."""

    def leave(self) -> TrainerProgress | None:
        """Give up the generation, and any step in progress. A trainer returns how far its weights have come."""


class Loader(ShardConsumer, Protocol):
    """The worker that gathers features for the user's own training loop. It has no model."""

    def complete(self, shard: "Shard") -> "tuple[Shard, list[np.ndarray]]":
        """Return the shard, with its features by node type."""


class Trainer(ShardConsumer, Protocol):
    """The worker of one rank. Most calls are those of `training.loop.trainer.Trainer`."""

    def facts(self) -> TrainerFacts: ...

    def kernels(self) -> KernelReport: ...

    def growth(self) -> int | None:
        """Return how much memory training added, without the cache. None after back pressure or a second generation."""

    def rendezvous_address(self, one_node: bool) -> str | tuple[str, int]:
        """Return the address of the store at which the ranks find each other."""

    def join(self, rendezvous: Rendezvous, rank: int) -> None: ...

    def make_sums(self, partition: int, share: int, shares: int) -> None:
        """Compute one of `shares` equal parts of a partition's stored sum, and send it to that partition's worker."""

    def obstacle_to_layers(self) -> str | None: ...

    def begin(self, step_range: StepRange) -> PassReport | None: ...

    def run(self, first: Step, count: int, save_scores: bool) -> RangeReport:
        """Run `count` consecutive steps of a split. A training loss that is not finite ends the range at its step.

        Ranges are queued ahead, and once one has failed or ended early, those behind it fail.
        """

    def usage(self) -> dict[str, int]: ...

    def state(self, file: Path | None) -> Packed:
        """Return the trainer's state. With a `file`, write it there and return that path, if there is room."""

    def adopt(self, state: Packed) -> None: ...

    def keep_as_best(self, epoch: int) -> None: ...

    def start_from(self, weights: bytes) -> None: ...

    def take_as_best(self, weights: bytes) -> None: ...

    def return_to_best(self) -> None: ...

    def best_weights(self, file: Path | None) -> Packed:
        """Return the best epoch's weights, as `state` does."""


@dataclass(frozen=True)
class StoreFactory(WorkerFactory[Store]):
    """The arguments of the store worker."""

    store: Location
    manifest: Manifest
    output: Location | None
    """None for a job that writes no predictions."""
    asked: Mapping[str, np.ndarray] | None
    task: str
    """The name of the task, which decides the columns of the predictions."""


@dataclass(frozen=True)
class PartitionFactory(WorkerFactory[Partition]):
    """The arguments of a partition worker."""

    index: int
    store: StoreAccess
    has_clients: bool
    """Whether trainers on other nodes will query it. Those on its own map it themselves."""
    features_on_disk: bool
    learned: LearnedSettings
    needs_source_ids: bool = False
    """Whether sampling reads the input ids of the other partitions' nodes."""
    keeps_sums: bool = False
    """Whether it keeps its nodes' rows of the stored sum."""


@dataclass(frozen=True)
class SamplerFactory(WorkerFactory[Sampler]):
    """The arguments of a sampler."""

    store: StoreAccess
    holds: Sequence[int] | None
    """For a node's first sampler, the partitions whose edges it copies into `NodeArrays`. None for the others."""


@dataclass(frozen=True)
class LoaderFactory(WorkerFactory[Loader]):
    """The arguments of a loader, which has none."""


@dataclass(frozen=True)
class TrainerFactory(WorkerFactory[Trainer]):
    """The arguments of a trainer."""

    setup: TrainerSetup
    device: str
    local_dir: str | None
    threads: int
