"""The partition, sampler and loader workers. They never import torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from raygnn.control.workers import (
    GIVEN_UP,
    GraphAccess,
    Loader,
    LoaderFactory,
    NodeArrays,
    Partition,
    PartitionFactory,
    Peers,
    Sampler,
    SamplerFactory,
    StoreAccess,
)
from raygnn.embeddings.settings import Gradients, LearnedSettings, UploadStatus, shared_file
from raygnn.graph.format.manifest import node_file
from raygnn.planning.placement.layout import MemoryTuning
from raygnn.runtime.node.readings import local_folder
from raygnn.runtime.workers.process import Process, Worker
from raygnn.runtime.workers.store import LocalFiles, make_local
from raygnn.sampling.schedule.steps import Schedule, Step
from raygnn.sampling.stored_sum import sums_file, sums_shape, with_sums
from raygnn.spec.errors import CollectiveError, Fault
from raygnn.storage.local_copy import LocalArrays
from raygnn.storage.local_table import LocalTable

if TYPE_CHECKING:
    from raygnn.embeddings.partitions import MappedPartitions
    from raygnn.embeddings.table import LearnedRows
    from raygnn.sampling import partition
    from raygnn.sampling.features.reader import FeatureReader
    from raygnn.sampling.neighbors import sampler
    from raygnn.sampling.view import GraphView

_Result = TypeVar("_Result")


def view_of(graph: GraphAccess) -> "GraphView":
    """Return a view of the whole graph, which maps this node's partitions and queries the others' workers."""
    from raygnn.sampling.view import GraphView

    def query(index: int, question: "Callable[[partition.Partition], _Result]") -> Callable[[], _Result]:
        return graph.waiter(graph.partitions[index].call(Partition.query, question), "answer a request")

    try:
        return GraphView(
            graph.manifest, graph.local, query, graph.features_on_disk, graph.shared.neighbours, has_sums=graph.has_sums
        )
    except OSError as error:
        raise Fault(f"The worker that has a partition's files has ended: {error}") from None


def embeddings_of(graph: GraphAccess, settings: LearnedSettings) -> "MappedPartitions | None":
    """Return a trainer's way to the learned embeddings, if any. It maps this node's, and calls the others' workers."""
    if not any(settings.widths):
        return None
    from raygnn.embeddings.partitions import MappedPartitions
    from raygnn.embeddings.shared_table import SharedTable

    try:
        local = {
            index: SharedTable(graph.manifest, index, settings, arrays.places[shared_file(index)][0], graph.check)
            for index, arrays in graph.local.items()
        }
    except OSError as error:
        raise Fault(f"The worker that has a partition's embeddings has ended: {error}") from None
    return MappedPartitions(local, graph.generation, graph)


class PartitionWorker(Worker, Partition):
    """Keeps one partition on its node, answers other nodes' queries, and has its nodes' embeddings or stored sum."""

    def __init__(self, factory: PartitionFactory, process: Process) -> None:
        self._index, self._store, self._process = factory.index, factory.store, process
        manifest = factory.store.manifest
        self._with_ids = range(manifest.partitions) if factory.needs_source_ids else range(0)
        ids = (node_file(index, at, "input_id") for index in self._with_ids for at in range(len(manifest.node_types)))
        files = manifest.partition_files(factory.index) | {name: manifest.files[name] for name in ids}
        self._arrays, self._copy = make_local(factory.store, files, process, factory.index)
        self._sums: LocalTable | None = None
        if factory.keeps_sums:
            shape, folder = sums_shape(manifest, factory.index), local_folder(factory.store.local_dir)
            self._sums = LocalTable("the stored sum", shape, folder)
            self._arrays = LocalArrays({**self._arrays.places, sums_file(factory.index): self._sums.place})
        self._served: tuple[bool, partition.Partition] | None = None
        self._learned_rows: LearnedRows | None = None
        if factory.has_clients:
            self.serve(factory.features_on_disk)
        if any(factory.learned.widths):
            with process.importing():
                from raygnn.embeddings import table as learned
            self._learned_rows = learned.LearnedRows(manifest, factory.index, self._arrays, factory.learned)
            self._arrays = LocalArrays(
                {**self._arrays.places, shared_file(factory.index): (self._learned_rows.path, 0)}
            )

    def arrays(self) -> LocalArrays:
        return self._arrays

    def serve(self, features_on_disk: bool) -> None:
        if self._served is None or self._served[0] != features_on_disk:
            self._process.load_kernels()
            from raygnn.sampling import partition, source_ids

            ids = source_ids.SourceIds(self._store.manifest, dict.fromkeys(self._with_ids, self._arrays))
            manifest = self._store.manifest if self._sums is None else with_sums(self._store.manifest)
            mapped = partition.Partition(manifest, self._index, self._arrays, ids, features_on_disk)
            self._served = features_on_disk, mapped

    def has_sums(self) -> bool:
        return self._sums is not None and self._sums.is_complete

    def write_sums(self, first: int, rows: np.ndarray) -> None:
        assert self._sums is not None
        self._sums.write(first - self._store.manifest.node_types[0].offsets[self._index], rows)

    def query(self, question: "Callable[[partition.Partition], _Result]") -> _Result:
        assert self._served is not None
        return question(self._served[1])

    def reset(self, best_epoch: int) -> None:
        self._learned().reset(best_epoch)

    def align(self, steps: int, generation: int) -> None:
        self._learned().align(steps, generation)

    def pull(self, generation: int, steps: int, nodes: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        return self._learned().pull(generation, steps, nodes)

    def push(self, generation: int, step: int, shard: int, gradients: Gradients) -> None:
        self._learned().push(generation, step, shard, gradients)

    def keep_as_best(self, steps: int, epoch: int) -> None:
        self._learned().keep_as_best(steps, epoch)

    def write(self, node_type: int, nodes: np.ndarray, values: np.ndarray) -> None:
        self._learned().write(node_type, nodes, values)

    def take_snapshot(self) -> None:
        self._learned().take_snapshot(local_folder(self._store.local_dir))

    def read_snapshot(self, node_type: int, start: int, stop: int) -> np.ndarray:
        return self._learned().read_snapshot(node_type, start, stop)

    def start_upload(self, uris: Mapping[int, str]) -> None:
        self._learned().start_upload(uris)

    def upload_status(self) -> UploadStatus:
        return self._learned().upload_status()

    def download(self, node_type: int, uri: str, start: int, stop: int) -> str | None:
        return self._learned().download(node_type, uri, start, stop)

    def read_best(self, node_type: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        return self._learned().read_best(node_type, start, stop)

    def close(self) -> None:
        if self._sums is not None:
            self._sums.close()
        if self._learned_rows is not None:
            self._learned_rows.close()

    def _learned(self) -> "LearnedRows":
        assert self._learned_rows is not None
        return self._learned_rows


class SamplerWorker(Worker, Sampler):
    """Samples subgraphs for a trainer. A node's first sampler also keeps the seeds and the copied edges there."""

    def __init__(self, factory: SamplerFactory, process: Process) -> None:
        store, self._process = factory.store, process
        self._neighbours = {
            index: make_local(store, store.manifest.structure_files(index), process) for index in factory.holds or ()
        }
        self._targets: LocalFiles | None = None if factory.holds is None else self._local_seeds(store)
        self._sampler: sampler.Sampler | None = None
        process.load_kernels()

    def node_arrays(self, store: StoreAccess, wanted: Sequence[int]) -> NodeArrays:
        """Return the node's shared arrays. All workers wait for this, so edges not yet here are not copied now."""
        self._targets = self._targets or self._local_seeds(store)
        self._neighbours = {index: files for index, files in self._neighbours.items() if index in wanted}
        return NodeArrays(self._targets[0], {index: arrays for index, (arrays, _) in self._neighbours.items()})

    def connect(self, graph: GraphAccess, schedule: Schedule) -> None:
        from raygnn.sampling.neighbors import sampler

        try:
            self._sampler = sampler.Sampler(view_of(graph), graph.shared.targets, schedule)
        except OSError as error:
            raise Fault(f"The sampler that has the node's seeds has ended: {error}") from None

    def sample(self, step: Step, shard: int) -> "sampler.Shard":
        if self._sampler is None:
            raise CollectiveError(GIVEN_UP)
        return self._sampler.shard(step, shard)

    def leave(self) -> None:
        self._sampler = None

    def _local_seeds(self, store: StoreAccess) -> LocalFiles:
        return make_local(store, store.manifest.seed_files(), self._process)


class LoaderWorker(Worker, Loader):
    """Gathers the features of sampled subgraphs for `raygnn.loader`."""

    def __init__(self, factory: LoaderFactory, process: Process) -> None:
        self._reader: FeatureReader | None = None
        process.load_kernels()

    def connect(self, graph: GraphAccess, peers: Peers) -> None:
        from raygnn.sampling.features import reader as features

        self._reader = features.FeatureReader(view_of(graph), peers.tuning.cache)

    def make_room(self, tuning: MemoryTuning) -> None:
        if self._reader is not None:
            self._reader.limit_cache(tuning.cache)

    def complete(self, shard: "sampler.Shard") -> "tuple[sampler.Shard, list[np.ndarray]]":
        if self._reader is None:
            raise CollectiveError(GIVEN_UP)
        return shard, self._reader.of_subgraph(shard.subgraph)

    def leave(self) -> None:
        self._reader = None
