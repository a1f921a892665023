"""The actors that hold and sample the graph. They never import torch.

Each constructor does the heavy work, and waits for no peer but the store actor. `connect` is light.
Numba is imported only there, after the gate, and only by the actors that need it.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import ray
from ray.exceptions import GetTimeoutError, RayError

from raygnn.graph.manifest import Manifest
from raygnn.planning.plan import Tuning
from raygnn.runs.destination import Destination
from raygnn.runtime.calls import Deadline, Failure, answer, guarded
from raygnn.runtime.managed import quick_imports
from raygnn.runtime.readings import local_folder
from raygnn.sampling.learned_layout import LearnedSettings
from raygnn.sampling.schedule import Schedule, Step
from raygnn.spec.errors import CollectiveError, Fault, GaveUp
from raygnn.spec.units import MB
from raygnn.storage.folders import Location, open_folder
from raygnn.storage.local_copy import LocalArrays, LocalCopy

if TYPE_CHECKING:
    from raygnn.sampling.features import FeatureReader
    from raygnn.sampling.sampler import Sampler, Shard
    from raygnn.sampling.view import GraphView

BLOCK_BYTES, BLOCKS_IN_FLIGHT = 4 * MB, 3
_GATE_PATIENCE_S = 1
_GIVEN_UP = "The step was given up, since an actor was lost"


@dataclass(frozen=True)
class StoreAccess:
    """How a node gets at the master store. One on the driver's disk comes through the store actor."""

    location: Location
    manifest: Manifest
    node_id: str
    actor: Any
    local_dir: str | None
    deadline: Deadline

    def hold(self, files: Mapping[str, int]) -> tuple[LocalArrays, LocalCopy | None]:
        """Make `files` mappable on this node. They stay so while the second value is kept."""
        if isinstance(self.location, Path) and ray.get_runtime_context().get_node_id() == self.node_id:
            return LocalArrays.in_folder(self.location, files), None
        read = self._stream if isinstance(self.location, Path) else self._download
        copy = LocalCopy(files, read, local_folder(self.local_dir))
        return copy.arrays, copy

    def _download(self, name: str, size: int) -> Iterator[bytes]:
        try:
            yield from open_folder(self.location).blocks(name, BLOCK_BYTES)
        except OSError as error:
            raise Fault(
                f"Node {ray.util.get_node_ip_address()} could not read {self.location}: {error}. Every node needs "
                "credentials of its own for the store's bucket"
            ) from None

    def _stream(self, name: str, size: int) -> Iterator[bytes]:
        calls: deque[ray.ObjectRef] = deque()
        starts = deque(range(0, size, BLOCK_BYTES))
        while starts or calls:
            while starts and len(calls) < BLOCKS_IN_FLIGHT:
                calls.append(self.actor.read.remote(name, starts.popleft()))
            yield answer("the store actor", calls.popleft(), f"send {name}", self.deadline).data


@dataclass(frozen=True)
class NodeArrays:
    """What one of a node's samplers holds for all its samplers and trainers."""

    targets: LocalArrays
    neighbours: Mapping[int, LocalArrays]
    """Other nodes' partitions, without their features."""


@dataclass(frozen=True)
class GraphAccess:
    """How the actors of one node reach each partition, during one generation."""

    manifest: Manifest
    local: Mapping[int, LocalArrays]
    shared: NodeArrays
    actors: list[Any]
    features_on_disk: bool
    deadline: Deadline
    gate: Any
    generation: int

    def view(self) -> "GraphView":
        from raygnn.sampling.view import GraphView

        try:
            return GraphView(self.manifest, self.local, self._call, self.features_on_disk, self.shared.neighbours)
        except OSError as error:
            raise Fault(f"A partition's holder has ended: {error}") from None

    def check(self) -> None:
        """Raise a `Fault` if the driver has ended this generation, or the node's gate is lost."""
        try:
            ended = ray.get(self.gate.last_ended.remote(), timeout=_GATE_PATIENCE_S)
        except GetTimeoutError:
            return
        except RayError:
            ended = self.generation
        if ended >= self.generation:
            raise CollectiveError(_GIVEN_UP)

    def answer(self, name: str, call: ray.ObjectRef, doing: str) -> Any:
        return answer(name, call, doing, self.deadline, self.check)

    def call_learned(self, partition: int, method: str, args: tuple[Any, ...]) -> Callable[[], Any]:
        """Learned embeddings change, so even a partition on this node is asked for them."""
        call = self.actors[partition].learned.remote(method, self.generation, *args)
        return partial(self.answer, f"partition {partition}", call, f"{method} learned embeddings")

    def _call(self, partition: int, method: str, args: tuple[Any, ...]) -> Callable[[], Any]:
        call = self.actors[partition].ask.remote(method, *args)
        return partial(self.answer, f"partition {partition}", call, f"answer a request ({method})")


def load_kernels() -> None:
    with quick_imports():
        from raygnn.sampling import kernels

        kernels.compile_all()


class PartitionActor:
    def __init__(
        self, index: int, store: StoreAccess, has_clients: bool, features_on_disk: bool, learned: LearnedSettings
    ) -> None:
        """Actors on its own node map the partition themselves. Only those on others are clients."""
        self._index, self._manifest, self._serving = index, store.manifest, set[bool]()
        self._arrays, self._copy = store.hold(store.manifest.partition_files(index))
        if has_clients:
            self.serve(features_on_disk)
        if any(learned.widths):
            with quick_imports():
                from raygnn.sampling.learned import LearnedRows
            self._learned, self._local_dir = LearnedRows(store.manifest, index, self._arrays, learned), store.local_dir

    def arrays(self) -> LocalArrays:
        return self._arrays

    def serve(self, features_on_disk: bool) -> None:
        """Get ready for clients."""
        if self._serving != {features_on_disk}:
            load_kernels()
            from raygnn.sampling.partition import Partition

            self._partition = Partition(self._manifest, self._index, self._arrays, features_on_disk)
            self._serving = {features_on_disk}

    @guarded
    def ask(self, method: str, *args: Any) -> Any:
        return getattr(self._partition, method)(*args)

    @guarded
    def learned(self, method: str, *args: Any) -> Any:
        return getattr(self._learned, method)(*args)

    @guarded
    def take_snapshot(self) -> None:
        self._learned.take_snapshot(local_folder(self._local_dir))


class SamplerActor:
    def __init__(self, store: StoreAccess, holds: Sequence[int] | None) -> None:
        """One sampler on each node `holds` its `NodeArrays`, with the edges of these partitions."""
        self._targets: tuple[LocalArrays, LocalCopy | None] | None = None
        self._neighbours: dict[int, tuple[LocalArrays, LocalCopy | None]] = {}
        self._sampler: Sampler | None = None
        if holds is not None:
            self._neighbours = {index: store.hold(store.manifest.structure_files(index)) for index in holds}
            self._targets = store.hold(store.manifest.seed_files())
        load_kernels()

    @guarded
    def node_arrays(self, store: StoreAccess, wanted: Sequence[int]) -> NodeArrays:
        """Everyone waits for this, so edges that are not here yet are not copied now."""
        self._targets = self._targets or store.hold(store.manifest.seed_files())
        self._neighbours = {index: held for index, held in self._neighbours.items() if index in wanted}
        return NodeArrays(self._targets[0], {index: arrays for index, (arrays, _) in self._neighbours.items()})

    @guarded
    def connect(self, graph: GraphAccess, schedule: Schedule) -> None:
        from raygnn.sampling.sampler import Sampler

        try:
            self._sampler = Sampler(graph.view(), graph.shared.targets, schedule)
        except OSError as error:
            raise Fault(f"The holder of the node's seeds has ended: {error}") from None

    @guarded
    def sample(self, step: Step, shard: int) -> "Shard":
        if self._sampler is None:
            raise CollectiveError(_GIVEN_UP)
        return self._sampler.shard(step, shard)

    def leave(self) -> None:
        """Unmap the node's files, whose holder may be lost."""
        self._sampler = None


class LoaderActor:
    """It answers the calls that the controller makes of any trainer, and has no model."""

    def __init__(self) -> None:
        self._reader: FeatureReader | None = None
        load_kernels()

    @guarded
    def connect(self, graph: GraphAccess, samplers: Any, store: Any, tuning: Tuning, threads: int) -> None:
        from raygnn.sampling.features import FeatureReader

        self._reader = FeatureReader(graph.view(), tuning.cache)

    def make_room(self, tuning: Tuning) -> None:
        if self._reader is not None:
            self._reader.limit_cache(tuning.cache)

    @guarded
    def complete(self, shard: "Shard | Failure") -> "tuple[Shard, list[np.ndarray]] | Failure":
        if isinstance(shard, Failure):
            return shard
        if self._reader is None:
            raise CollectiveError(_GIVEN_UP)
        return shard, self._reader.of_subgraph(shard.subgraph)

    def leave(self) -> None:
        self._reader = None


class StoreActor:
    """Runs on the driver's node, whose disk no other node needs to see. Partitions go out and scores come in."""

    def __init__(
        self, store: Location, manifest: Manifest, output: Destination, asked: Mapping[str, np.ndarray] | None
    ) -> None:
        self._store, self._manifest, self._output, self._asked = store, manifest, output, asked
        self._finished = False

    @guarded
    def read(self, name: str, start: int) -> np.ndarray:
        size = min(BLOCK_BYTES, self._manifest.files[name] - start)
        return np.fromfile(Path(self._store, name), np.uint8, size, offset=start)

    @guarded
    def open_predictions(self) -> None:
        from raygnn.runs.prediction_writer import PredictionWriter

        with self._writing():
            self._writer = PredictionWriter(self._store, self._manifest, self._output, self._asked)

    @guarded
    def add_scores(self, split: str, rows: np.ndarray, scores: np.ndarray) -> None:
        with self._writing():
            self._writer.add(split, rows, scores)

    @guarded
    def finish_predictions(self) -> None:
        """A fault elsewhere may make the driver ask again."""
        if not self._finished:
            with self._writing():
                self._writer.finish()
            self._finished = True

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise GaveUp(
                f"Could not write the predictions to {self._output.folder}: {error}. Make room there"
            ) from None
