"""Get a job's store: open the one it names, reuse a cached one that has the same input, or build a new one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from raygnn.graph.build.publishing import StorePublisher, own_files
from raygnn.graph.dataflow.runner import Runner, ThreadRunner
from raygnn.graph.format.build_config import BuildConfig, check_task
from raygnn.graph.format.dimensions import Dimensions
from raygnn.graph.format.manifest import BUILDER, MANIFEST
from raygnn.graph.format.manifest_file import find_manifest, holds_store, read_manifest
from raygnn.graph.format.store_files import OpenStore, open_store
from raygnn.sources.conventions import Conventions, conventions_of
from raygnn.sources.readers import choose_source
from raygnn.sources.stores.cache import PIECES, cached_name, default_cache, mark_as_used
from raygnn.spec.errors import DamagedStore, GaveUp, InputError, StoreChanged, counted
from raygnn.spec.graph import Graph
from raygnn.spec.task import Task
from raygnn.storage import fingerprints
from raygnn.storage.folders import UNFINISHED, Folder
from raygnn.storage.inputs.files import InputFile
from raygnn.storage.locations import open_folder

if TYPE_CHECKING:
    from raygnn.graph.partition.incremental import EarlierStore
    from raygnn.sources.stores.building import Build
    from raygnn.sources.tables.files.saved_table import ReadDataset
    from raygnn.sources.trained import TrainedGraph

Say = Callable[[str], None]


@dataclass(frozen=True)
class BuildWorkers:
    """Where a build's work is done."""

    runner: Callable[[Say], AbstractContextManager[Runner]] = lambda say: nullcontext(ThreadRunner())
    """Starts the runner of the build's tasks."""
    read_dataset: "ReadDataset | None" = None
    """Executes a Ray Dataset. A job that has one must give this."""


@dataclass(frozen=True)
class StoreKey:
    """The values that determine a store's content, and its name in the cache."""

    fingerprint: str
    builder: int
    partitions: int


class StoreRequest:
    """The store that a job needs. The constructor fingerprints the input, and `obtain` or `write` builds the store."""

    def __init__(
        self,
        graph: Graph,
        task: Task,
        data: Any = None,
        *,
        workers: BuildWorkers | None = None,
        trained: "TrainedGraph | None" = None,
        learns: bool = True,
        keep: "EarlierStore | None" = None,
    ) -> None:
        """The graph is adapted to the model `trained`, and its nodes keep their partitions from the store `keep`."""
        self._graph, self._workers, self._keep = graph, workers or BuildWorkers(), keep
        split = graph.split if learns else None
        self._build_config = BuildConfig(task, split, learns, withholds=graph.withhold, relations=graph.relations)
        self.partitions = None if graph.partitions == "auto" else graph.partitions
        """The number of partitions, or None if it is chosen once the graph's size is known."""
        read_dataset, self._new_labels = self._workers.read_dataset, None
        self._named = graph.store
        """The store that the job names, if it is used as it is."""
        if graph.store is None:
            if trained is None:
                self._source = choose_source(graph, self._build_config, data, read_dataset=read_dataset)
            else:
                from raygnn.sources.conforming import ConformingSource

                self._source = ConformingSource(graph, self._build_config, data, trained, read_dataset)
            if keep is not None and self.partitions not in (None, keep.partitions):
                raise InputError(
                    f"graph.keep_partitions: the earlier run has {counted(keep.partitions, 'partition')}, and "
                    f"graph.partitions is {self.partitions}. Remove one of the two keys"
                )
            self.partitions = keep.partitions if keep else self.partitions
            self._input = self._source.fingerprint()
            later_keys = graph.undirected, graph.merge_repeats, graph.ignore, graph.withhold, task.rev_edge_types
            layout = [graph.relations] * (graph.relations != "types" and self._source.has_relations)
            self.fingerprint = self._fingerprint(InputFile.fingerprint, *later_keys, *layout)
            """A hash of the input's content and the keys that shape the store, but not of the builder's revision."""
            return
        manifest = read_manifest(graph.store)
        if self.partitions not in (None, manifest.partitions):
            raise InputError(
                f"graph.partitions is {self.partitions}, but {graph.store} has "
                f"{counted(manifest.partitions, 'partition')}. Remove the key, or partition again"
            )
        self.partitions, self.fingerprint = manifest.partitions, manifest.fingerprint
        if self._build_config.split is None and task.labels is None:
            check_task(task, manifest, graph.store, learns=learns)
            return
        from raygnn.sources.stores.new_labels import NewLabels

        self._named, self._new_labels = None, NewLabels(graph, manifest, self._build_config, trained, read_dataset)
        self._input = self._new_labels.fingerprint()
        self.fingerprint = self._fingerprint(InputFile.fingerprint, graph.ignore, graph.withhold)

    def has_input(self, fingerprint: str) -> bool:
        """Return whether a fingerprint that a store or a run has recorded is that of this input."""
        return fingerprint == self.fingerprint or (
            self._graph.store is None and fingerprint == self._version_1_fingerprint
        )

    def obtain(self, choose: Callable[[Dimensions], int], say: Say, began_on: StoreKey | None = None) -> OpenStore:
        """Return the store, which the caller closes.

        Args:
            choose: Gives the number of partitions, or refuses the graph before it is partitioned.
            began_on: The store that a resumed run started on. It is preferred while the cache has it.
        """
        if self._named is not None:
            store = open_store(self._named)
            if (store.manifest.fingerprint, store.manifest.partitions) != (self.fingerprint, self.partitions):
                store.close()
                raise StoreChanged(f"The store at {store.location} was replaced as this job began. Run the job again")
            mark_as_used(store.location)
            return store
        cache, stem = self._cache, cached_name(BUILDER, self.fingerprint)
        first = [f"{cached_name(began_on.builder, began_on.fingerprint)}-{began_on.partitions}"] if began_on else []

        def find(say: Say) -> OpenStore | None:
            with cache.first_contact("graph.cache_dir"):
                names = cache.names()
                stores = (find_manifest(cache / name) for name in names if name.startswith(f"{stem}-"))
                whole = next(filter(None, stores), None)
            partitions = choose(whole.dimensions) if self.partitions is None and whole else self.partitions
            for name in dict.fromkeys(each for each in (*first, f"{stem}-{partitions}") if each in names):
                if (found := reuse_cached(cache / name, say)) is not None:
                    say(f"Reusing the store at {cache / name}")
                    return found
            return None

        if (found := find(say)) is not None:
            return found
        say(f"Building the store in {cache}")

        def publisher(count: int) -> StorePublisher:
            place = cache / f"{stem}-{count}"
            reuse = partial(reuse_cached, place, lambda _: None)
            return StorePublisher(place, self.fingerprint, count, reuse, say, self._conventions)

        build = self._build(cache / f"{PIECES}-{stem}", "graph.cache_dir", say)
        return build.run(partial(find, lambda _: None), lambda graph: publisher(choose(graph)))

    def write(self, place: Folder, partitions: int, say: Say, *, overwrite: bool) -> OpenStore:
        """Write the store in `place`, unless it is there. Only with `overwrite` is another store replaced."""
        find = partial(self._find_at, place, partitions, overwrite=overwrite)
        publisher = StorePublisher(place, self.fingerprint, partitions, find, say, self._conventions)
        if (found := find()) is not None:
            if found.manifest.builder != BUILDER:
                say(f"{place} has this input as an earlier raygnn read it. --overwrite builds it as today's does.")
            publisher.finish()
            if PIECES in place.names():
                self._build(place / PIECES, "--output", say).remove_pieces()
            return found
        return self._build(place / PIECES, "--output", say).run(find, lambda _: publisher)

    @contextmanager
    def discarding_if_damaged(self, store: OpenStore) -> Iterator[None]:
        """Drop a cached store from the cache if the block finds it damaged, so that the next run rebuilds it.

        Damage to a store in a bucket shows only when its files are downloaded.
        """
        try:
            yield
        except DamagedStore as error:
            if self._named is not None:
                raise
            with suppress(OSError):
                open_folder(store.location).delete(MANIFEST)
                raise GaveUp(f"{error.problem}. It is dropped from the cache. Run the command again") from None
            raise InputError(f"{error.problem}. Delete {store.location}, and run the command again") from None

    @property
    def _cache(self) -> Folder:
        return open_folder(self._graph.cache_dir or default_cache())

    @property
    def _conventions(self) -> Conventions:
        own = conventions_of(self._graph, None)
        if self._new_labels is None:
            return own
        kept = {key: value for key, value in self._new_labels.manifest.conventions.items() if key != "split"}
        return kept | {key: value for key, value in own.items() if key == "split"}

    @cached_property
    def _version_1_fingerprint(self) -> str:
        """The fingerprint as format version 1 computed it, which identifies a bucket's file by its size and time."""
        return self._fingerprint(
            lambda file: (
                file.fingerprint() if file.is_local else fingerprints.of_value([str(file), file.size, file.changed_ns])
            )
        )

    def _fingerprint(self, of_file: Callable[[InputFile], str], *later_keys: Any) -> str:
        graph, build_config, kept = self._graph, self._build_config, self._keep and self._keep.fingerprint
        settings = (
            bool(graph.undirected),
            build_config.fingerprint(),
            build_config.learns,
            graph.feature_dtype,
            graph.partitioner,
        )
        return fingerprints.of_value(
            [self._input, *settings, kept, *later_keys],
            lambda value: of_file(value) if isinstance(value, InputFile) else str(value),
        )

    def _find_at(self, place: Folder, partitions: int, *, overwrite: bool) -> OpenStore | None:
        """Open the store in `place` if it is the requested one.

        Otherwise return None if `place` may be written to, and raise if it may not.
        """
        there = find_manifest(place)
        if there is not None and there.partitions == partitions and self.has_input(there.fingerprint):
            with suppress(DamagedStore):
                if there.builder == BUILDER or not overwrite:
                    return open_store(place.location, download=overwrite)
        names = place.names()
        if holds_store(place) or (MANIFEST in names and own_files(place)):
            if not overwrite:
                raise InputError(
                    f"output: {place} holds another store, or a damaged one. Choose another folder, or pass "
                    "--overwrite (overwrite=True in Python)"
                )
        elif MANIFEST in names or (UNFINISHED not in names and place.visible_names()):
            raise InputError(f"output: {place} holds files that are not a store. Choose an empty or new folder")
        return None

    def _build(self, work: Folder, key: str, say: Say) -> "Build":
        from raygnn.graph.partition.hashed import by_hash
        from raygnn.graph.partition.mincut import by_mincut
        from raygnn.sources.stores.building import Build
        from raygnn.sources.stores.pipelines import FromInput, FromStore, Pipeline

        if self._new_labels is None:
            partitioner = by_hash if self._graph.partitioner == "hash" else partial(by_mincut, keep=self._keep)
            pipeline: Pipeline = FromInput(self._source, self._build_config, self._graph.feature_dtype, partitioner)
        else:
            pipeline = FromStore(self._new_labels)
        return Build(pipeline, self.fingerprint, self._workers.runner, work, key, say)


def reuse_cached(place: Folder, say: Say) -> OpenStore | None:
    """Open a cached store. Return None if there is none, or if it is damaged."""
    if MANIFEST not in place.names():
        return None
    try:
        store = open_store(place.location)
    except DamagedStore as error:
        say(f"{error.problem}. It will be built again.")
        return None
    mark_as_used(place.location)
    return store
