"""Gets a job its store: the one it names, the one built before from the same input, or a new one."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raygnn.graph.dimensions import Dimensions
from raygnn.graph.manifest import MANIFEST, STORE_VERSION, Manifest, find_manifest, holds_store, read_manifest
from raygnn.graph.purpose import Purpose, check_task
from raygnn.sources.source import choose_source
from raygnn.spec.errors import InputError, RunError, counted
from raygnn.spec.graph import Graph
from raygnn.spec.task import Task
from raygnn.storage import fingerprints
from raygnn.storage.atomic import draft_in, publish
from raygnn.storage.folders import Folder, Location, holding, open_folder
from raygnn.storage.places import cache_folder

if TYPE_CHECKING:
    from raygnn.graph.hashed.sorting import Sorter
    from raygnn.graph.keeping import EarlierStore
    from raygnn.sources.hashed_stores import HashedStore
    from raygnn.sources.tables.staging import Stager
    from raygnn.sources.trained import Trained

PIECES = ".raygnn-pieces"


@dataclass(frozen=True)
class Workers:
    """Who reads a table's files and sorts a hashed store's partitions, if this process is not to."""

    stager: "Stager | None" = None
    sorter: "Sorter | None" = None


class StoreRequest:
    def __init__(
        self,
        graph: Graph,
        task: Task,
        data: Any = None,
        *,
        workers: Workers | None = None,
        trained: "Trained | None" = None,
        learns: bool = True,
        keep: "EarlierStore | None" = None,
    ) -> None:
        """With `trained`, the graph is made to fit that model. Nodes `keep` the partitions that they have there."""
        self._graph, self._workers, self._keep = graph, workers or Workers(), keep
        self._purpose = Purpose(task, graph.split if learns else None, learns)
        self.partitions = None if graph.partitions == "auto" else graph.partitions
        """The number that the job fixes, if it does."""
        if graph.store is None:
            if trained is None:
                self._source = choose_source(graph, self._purpose, data, self._workers.stager)
            else:
                from raygnn.sources.conforming import Conforming

                self._source = Conforming(graph, self._purpose, data, self._workers.stager, trained)
            if keep is not None and self.partitions not in (None, keep.manifest.partitions):
                raise InputError(
                    f"graph.keep_partitions: the earlier run has {counted(keep.manifest.partitions, 'partition')}, and "
                    f"graph.partitions is {self.partitions}. Remove one of the two keys"
                )
            self.partitions = keep.manifest.partitions if keep else self.partitions
            settings = graph.undirected, self._purpose.fingerprint(), learns, graph.feature_dtype, graph.partitioner
            self.fingerprint = fingerprints.of_value(
                [self._source.fingerprint(), *settings, keep and keep.manifest.fingerprint]
            )
            return
        manifest = read_manifest(graph.store)
        check_task(task, manifest, graph.store)
        if self.partitions not in (None, manifest.partitions):
            raise InputError(
                f"graph.partitions is {self.partitions}, but {graph.store} has "
                f"{counted(manifest.partitions, 'partition')}. Remove the key, or partition again"
            )
        self.partitions, self.fingerprint = manifest.partitions, manifest.fingerprint

    def obtain(self, choose: Callable[[Dimensions], int], say: Callable[[str], None]) -> tuple[Location, Manifest]:
        """`choose` gives the number of partitions, or refuses the graph before it is partitioned."""
        if self._graph.store is not None:
            return self._graph.store, read_manifest(self._graph.store)
        cache = open_folder(self._graph.cache_dir or cache_folder() / "stores")
        stem, partitions = f"v{STORE_VERSION}-{self.fingerprint}", self.partitions
        with cache.first_contact("graph.cache_dir"):
            earlier = {name: find_manifest(cache / name) for name in cache.names() if name.startswith(f"{stem}-")}
        whole = next(filter(None, earlier.values()), None)
        if partitions is None and whole:
            partitions = choose(whole.dimensions)
        name = f"{stem}-{partitions}"
        if manifest := earlier.get(name):
            say(f"Reusing the store at {cache / name}")
            return (cache / name).location, manifest
        say(f"Building the store in {cache}")
        if self._graph.partitioner == "hash":

            def place(graph: Dimensions) -> tuple[Folder, int, bool]:
                count = choose(whole.dimensions if whole else graph)
                return cache / f"{stem}-{count}", count, f"{stem}-{count}" in earlier

            store = self._hashed(say).build(cache / f"{PIECES}-{stem}", place).location
            return store, read_manifest(store)
        with self._building(cache / name, choose) as (draft, count):
            name = f"{stem}-{count}"
            self._publish(draft, cache / name, count, say, replace=name in earlier)
        return (cache / name).location, read_manifest((cache / name).location)

    def is_at(self, folder: Folder, partitions: int) -> bool:
        """Tell whether `folder` holds this very store, whole."""
        manifest = find_manifest(folder)
        return manifest is not None and (manifest.fingerprint, manifest.partitions) == (self.fingerprint, partitions)

    def build(self, folder: Folder, partitions: int, say: Callable[[str], None], *, replace: bool) -> None:
        if self._graph.partitioner == "hash":
            path = folder.location  # The right to write in a bucket may end at the store's own prefix.
            work = open_folder(path.parent / f"{PIECES}-{path.name}") if isinstance(path, Path) else folder / PIECES
            self._hashed(say).build(work, lambda _: (folder, partitions, replace))
            return
        with self._building(folder, lambda _: partitions) as (draft, _):
            self._publish(draft, folder, partitions, say, replace=replace)

    def _publish(
        self, draft: Path, folder: Folder, partitions: int, say: Callable[[str], None], *, replace: bool
    ) -> None:
        """Without `replace`, a store that another process has finished there meanwhile is kept."""
        if isinstance(folder.location, Path):
            publish(draft, folder.location, replace=replace)
            return
        with holding(folder, say):  # A bucket has no rename, so uploaders take turns.
            if not self.is_at(folder, partitions) and (replace or not holds_store(folder)):
                folder.publish(draft, last=MANIFEST)

    def _hashed(self, say: Callable[[str], None]) -> "HashedStore":
        from raygnn.graph.hashed.sorting import sort_here
        from raygnn.sources.hashed_stores import HashedStore

        return HashedStore(
            self._source,
            self._purpose,
            self._graph.feature_dtype,
            self.fingerprint,
            self._workers.sorter or sort_here,
            say,
        )

    @contextmanager
    def _building(self, folder: Folder, choose: Callable[[Dimensions], int]) -> Iterator[tuple[Path, int]]:
        """Yield a finished draft for `folder` or one beside it, and its number of partitions."""
        from raygnn.graph.builder import build_store

        try:
            with draft_in(folder.drafts) as draft:
                with (
                    tempfile.TemporaryDirectory(dir=draft, prefix=".") as scratch,
                    self._source.open(Path(scratch)) as graph,
                ):
                    partitions = build_store(
                        graph,
                        draft,
                        Path(scratch),
                        choose_partitions=choose,
                        purpose=self._purpose,
                        fingerprint=self.fingerprint,
                        feature_dtype=self._graph.feature_dtype,
                        keep=self._keep,
                    )
                yield draft, partitions
        except OSError as error:
            if "://" in str(error.filename):
                remedy = "Check the network and the right to write there, and run the command again"
                raise RunError(f"Could not upload the store to {error.filename}: {error.strerror}. {remedy}") from None
            setting = "graph.cache_dir or --output" if isinstance(folder.location, Path) else "XDG_CACHE_HOME"
            raise RunError(
                f"Could not write a store in {folder.drafts}: {error}. Make room there, or choose another folder "
                f"with {setting}"
            ) from None
