"""The actors that hold and sample the graph. They never import torch.

Each constructor does the heavy work, and waits for no peer but the store actor. `connect` is light.
Numba is imported only there, after the gate, and only by the actors that need it.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import ray

from raygnn.graph.manifest import TARGETS, Manifest
from raygnn.runtime.calls import Deadline, answer, guarded
from raygnn.runtime.managed import quick_imports
from raygnn.runtime.readings import local_folder
from raygnn.sampling.schedule import Schedule, Step
from raygnn.spec.units import MB
from raygnn.storage.local_copy import LocalArrays, LocalCopy

if TYPE_CHECKING:
    from raygnn.sampling.sampler import Shard
    from raygnn.sampling.view import GraphView

BLOCK_BYTES, BLOCKS_IN_FLIGHT = 4 * MB, 3


@dataclass(frozen=True)
class StoreAccess:
    """How a node gets at the master store: in place on the driver's node, through the store actor elsewhere."""

    path: Path
    manifest: Manifest
    node_id: str
    actor: Any
    local_dir: str | None
    deadline: Deadline

    def hold(self, files: Mapping[str, int]) -> tuple[LocalArrays, LocalCopy | None]:
        """Make `files` mappable on this node. They stay so while the second value is kept."""
        if ray.get_runtime_context().get_node_id() == self.node_id:
            return LocalArrays.in_folder(self.path, files), None
        copy = LocalCopy(files, self._stream, local_folder(self.local_dir))
        return copy.arrays, copy

    def _stream(self, name: str, size: int) -> Iterator[bytes]:
        calls: deque[ray.ObjectRef] = deque()
        starts = deque(range(0, size, BLOCK_BYTES))
        while starts or calls:
            while starts and len(calls) < BLOCKS_IN_FLIGHT:
                calls.append(self.actor.read.remote(name, starts.popleft()))
            yield answer("the store actor", calls.popleft(), f"send {name}", self.deadline).data


@dataclass(frozen=True)
class GraphAccess:
    """How the actors of one node reach each partition."""

    manifest: Manifest
    local: Mapping[int, LocalArrays]
    actors: list[Any]
    features_on_disk: bool
    deadline: Deadline

    def view(self) -> "GraphView":
        from raygnn.sampling.view import GraphView

        return GraphView(self.manifest, self.local, self._call, self.features_on_disk)

    def _call(self, partition: int, method: str, args: tuple[Any, ...]) -> Callable[[], Any]:
        call = self.actors[partition].ask.remote(method, *args)
        return partial(answer, f"partition {partition}", call, f"answer a request ({method})", self.deadline)


def load_kernels() -> None:
    with quick_imports():
        from raygnn.sampling import kernels

        kernels.compile_all()


class PartitionActor:
    def __init__(self, index: int, store: StoreAccess, has_clients: bool, features_on_disk: bool) -> None:
        """Actors on its own node map the partition themselves. Only those on others are clients."""
        self._arrays, self._copy = store.hold(store.manifest.partition_files(index))
        if has_clients:
            load_kernels()
            from raygnn.sampling.partition import Partition

            self._partition = Partition(store.manifest, index, self._arrays, features_on_disk)

    def arrays(self) -> LocalArrays:
        return self._arrays

    @guarded
    def ask(self, method: str, *args: Any) -> Any:
        return getattr(self._partition, method)(*args)


class SamplerActor:
    def __init__(self, store: StoreAccess, holds_targets: bool) -> None:
        """One sampler on each node holds the seeds and labels for all."""
        if holds_targets:
            self._targets, self._copy = store.hold(store.manifest.files_in(TARGETS))
        load_kernels()

    def targets(self) -> LocalArrays:
        return self._targets

    @guarded
    def connect(self, graph: GraphAccess, targets: LocalArrays, schedule: Schedule) -> None:
        from raygnn.sampling.sampler import Sampler

        self._sampler = Sampler(graph.view(), targets, schedule)

    @guarded
    def sample(self, step: Step, shard: int) -> "Shard":
        return self._sampler.shard(step, shard)


class StoreActor:
    """Runs on the driver's node, whose disk no other node needs to see. Partitions go out and scores come in."""

    def __init__(self, store: Path, manifest: Manifest, predictions: Path) -> None:
        self._store, self._manifest, self._predictions = store, manifest, predictions

    @guarded
    def read(self, name: str, start: int) -> np.ndarray:
        size = min(BLOCK_BYTES, self._manifest.files[name] - start)
        return np.fromfile(self._store / name, np.uint8, size, offset=start)

    @guarded
    def open_predictions(self) -> None:
        from raygnn.runs.predictions import PredictionWriter

        self._writer = PredictionWriter(self._store, self._manifest, self._predictions)

    @guarded
    def add_scores(self, split: str, rows: np.ndarray, scores: np.ndarray) -> None:
        self._writer.add(split, rows, scores)

    @guarded
    def finish_predictions(self) -> None:
        self._writer.finish()
