"""The calls that each kind of worker takes, and the arguments that it starts with.

`runtime.workers` has the real classes. A constructor does the heavy work, and waits for no peer but the store worker.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from raygnn.control.calls import Deadline, Future, Handle
from raygnn.control.executor import WorkerFactory
from raygnn.control.node_agent import NodeAgent
from raygnn.embeddings.settings import Gradients, LearnedSettings
from raygnn.graph.format.manifest import Manifest
from raygnn.planning.placement.layout import MemoryTuning
from raygnn.sampling.schedule.steps import Schedule, Step, StepRange
from raygnn.spec.errors import CollectiveError, Fault, TimedOut
from raygnn.storage.folders import Location
from raygnn.storage.local_copy import LocalArrays
from raygnn.training.messages import PassReport, Rendezvous, StepReport, TrainerFacts, TrainerProgress, TrainerSetup

if TYPE_CHECKING:
    from raygnn.sampling.neighbors.sampler import Shard
    from raygnn.sampling.partition import Partition as PartitionArrays

_Result = TypeVar("_Result")
GIVEN_UP = "The step was given up, since an actor was lost"
_AGENT_DEADLINE = Deadline(1, None)


class Store(Protocol):
    """Runs on the driver's node, whose disk no other node needs to see. Partitions go out and scores come in."""

    def read(self, name: str, start: int) -> np.ndarray:
        """Return one block of one of the store's files."""

    def open_predictions(self, positive: int | None = None) -> None:
        """`positive` is the index of the positive class, where there are two."""

    def add_scores(self, split: str, rows: np.ndarray, scores: np.ndarray) -> None: ...

    def finish_predictions(self) -> None:
        """A fault elsewhere may make the driver ask again."""


class Partition(Protocol):
    """Holds one partition on its node. The calls after `query` are those of `sampling.learned.LearnedRows`."""

    def arrays(self) -> LocalArrays:
        """Return the files that workers on the same node map for themselves."""

    def serve(self, features_on_disk: bool) -> None:
        """Get ready for queries from other nodes."""

    def query(self, question: "Callable[[PartitionArrays], _Result]") -> _Result: ...

    def reset(self, best_epoch: int) -> None: ...

    def align(self, steps: int, generation: int) -> None: ...

    def pull(self, generation: int, steps: int, nodes: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]: ...

    def push(self, generation: int, step: int, shard: int, gradients: Gradients) -> None: ...

    def keep_as_best(self, steps: int, epoch: int) -> None: ...

    def write(self, node_type: int, nodes: np.ndarray, values: np.ndarray) -> None: ...

    def take_snapshot(self) -> None: ...

    def read_snapshot(self, node_type: int, start: int, stop: int) -> np.ndarray: ...

    def read_best(self, node_type: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]: ...


@dataclass(frozen=True)
class StoreAccess:
    """How one node gets at the store."""

    location: Location
    manifest: Manifest
    is_here: bool
    """Whether it is on this node's disk, and is mapped where it lies."""
    server: Handle[Store] | None
    """Sends a store that is on the driver's disk to other nodes."""
    local_dir: str | None
    deadline: Deadline


@dataclass(frozen=True)
class NodeArrays:
    """What one of a node's samplers holds for all its samplers and trainers."""

    targets: LocalArrays
    neighbours: Mapping[int, LocalArrays]
    """Other nodes' partitions, without their features."""


@dataclass(frozen=True)
class GraphAccess:
    """How the workers of one node reach each partition, during one generation."""

    manifest: Manifest
    local: Mapping[int, LocalArrays]
    shared: NodeArrays
    partitions: Mapping[int, Handle[Partition]]
    """Those that may be called: all that are not `local`, and all with learned embeddings."""
    features_on_disk: bool
    deadline: Deadline
    agent: Handle[NodeAgent]
    generation: int

    def check(self) -> None:
        """Raise a `Fault` if the driver has ended this generation, or the node's agent is lost."""
        try:
            ended = self.agent.call(NodeAgent.last_ended).result("answer", _AGENT_DEADLINE)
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
        """Learned embeddings change, so even a partition on this node is asked for them."""
        call = self.partitions[partition].call(Partition.pull, self.generation, steps, nodes)
        return self.waiter(call, "pull learned embeddings")

    def push(self, partition: int, step: int, shard: int, gradients: Gradients) -> Callable[[], None]:
        call = self.partitions[partition].call(Partition.push, self.generation, step, shard, gradients)
        return self.waiter(call, "push learned embeddings")


class Sampler(Protocol):
    def node_arrays(self, store: StoreAccess, wanted: Sequence[int]) -> NodeArrays:
        """Hold the node's seeds, and the edges of those `wanted` partitions that it has copied already."""

    def connect(self, graph: GraphAccess, schedule: Schedule) -> None: ...

    def sample(self, step: Step, shard: int) -> "Shard": ...

    def leave(self) -> None:
        """Unmap the node's files, whose holder may be lost."""


@dataclass(frozen=True)
class Peers:
    """Those that a trainer works with during one generation, and its share of the node."""

    graph: GraphAccess
    samplers: Sequence[Handle[Sampler]]
    store: Handle[Store] | None
    tuning: MemoryTuning
    threads: int


class ShardConsumer(Protocol):
    """What is in a trainer's slot, and takes the samplers' shards: a `Trainer` or a `Loader`."""

    def connect(self, peers: Peers) -> None: ...

    def make_room(self, tuning: MemoryTuning) -> None:
        """Shrink to a new plan's share now, since the workers that it adds must start before the next `connect`."""

    def leave(self) -> TrainerProgress | None:
        """Give up the generation, and any step in progress. A trainer returns how far its weights have come."""


class Loader(ShardConsumer, Protocol):
    """Gathers features for a training loop that is not ours. It has no model."""

    def complete(self, shard: "Shard") -> "tuple[Shard, list[np.ndarray]]":
        """Return the shard, with its features by node type."""


class Trainer(ShardConsumer, Protocol):
    """One rank. Most calls are those of `training.trainer.Trainer`."""

    def facts(self) -> TrainerFacts: ...

    def growth(self) -> int | None:
        """Return the memory taken until training ended, without the cache. None if the work was not as planned."""

    def rendezvous_address(self, one_node: bool) -> str | tuple[str, int]:
        """Return the address of the store at which the ranks find each other."""

    def join(self, rendezvous: Rendezvous, rank: int) -> None: ...

    def obstacle_to_layers(self) -> str | None: ...

    def begin(self, step_range: StepRange) -> PassReport | None: ...

    def run(self, step: Step, save_scores: bool) -> StepReport:
        """Steps are queued ahead. Once one has failed, those behind it fail the same way."""

    def usage(self) -> dict[str, int]: ...

    def state(self) -> bytes: ...

    def adopt(self, state: bytes) -> None: ...

    def keep_as_best(self, epoch: int) -> None: ...

    def start_from(self, weights: bytes) -> None: ...

    def take_as_best(self, weights: bytes) -> None: ...

    def return_to_best(self) -> None: ...

    def best_weights(self) -> bytes: ...


@dataclass(frozen=True)
class StoreFactory(WorkerFactory[Store]):
    store: Location
    manifest: Manifest
    output: Location | None
    """None for a job that writes no predictions."""
    asked: Mapping[str, np.ndarray] | None


@dataclass(frozen=True)
class PartitionFactory(WorkerFactory[Partition]):
    index: int
    store: StoreAccess
    has_clients: bool
    """Whether trainers on other nodes will query it. Those on its own map it themselves."""
    features_on_disk: bool
    learned: LearnedSettings


@dataclass(frozen=True)
class SamplerFactory(WorkerFactory[Sampler]):
    store: StoreAccess
    holds: Sequence[int] | None
    """One sampler on each node holds its `NodeArrays`, with the edges of these partitions."""


@dataclass(frozen=True)
class LoaderFactory(WorkerFactory[Loader]):
    pass


@dataclass(frozen=True)
class TrainerFactory(WorkerFactory[Trainer]):
    setup: TrainerSetup
    device: str
    local_dir: str | None
    threads: int
