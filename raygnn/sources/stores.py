"""Gets a job its store: the one it names, the one built before from the same input, or a new one."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from raygnn.graph.manifest import STORE_VERSION, Dimensions, Manifest, read_manifest
from raygnn.sources.source import choose_source
from raygnn.spec.errors import InputError, RunError, counted
from raygnn.spec.graph import Graph
from raygnn.storage import fingerprints
from raygnn.storage.atomic import draft_in, publish
from raygnn.storage.places import cache_folder


class StoreRequest:
    def __init__(self, graph: Graph, data: Any = None) -> None:
        self._graph = graph
        self.partitions = None if graph.partitions == "auto" else graph.partitions
        """The number that the job fixes, if it does."""
        if graph.store is None:
            self._source = choose_source(graph, data)
            split = graph.split and graph.split.model_dump()
            self.fingerprint = fingerprints.of_value([self._source.fingerprint(), graph.undirected, split])
            return
        manifest = read_manifest(graph.store)
        if self.partitions not in (None, manifest.partitions):
            raise InputError(
                f"graph.partitions is {self.partitions}, but {graph.store} has "
                f"{counted(manifest.partitions, 'partition')}. Remove the key, or partition again"
            )
        self.partitions, self.fingerprint = manifest.partitions, manifest.fingerprint

    def obtain(self, choose: Callable[[Dimensions], int], say: Callable[[str], None]) -> tuple[Path, Manifest]:
        """`choose` gives the number of partitions, or refuses the graph before it is partitioned."""
        if self._graph.store is not None:
            return self._graph.store, read_manifest(self._graph.store)
        cache, stem = (
            self._graph.cache_dir or cache_folder() / "stores",
            f"v{STORE_VERSION}-{self.fingerprint}",
        )
        partitions, whole = self.partitions, set()
        earlier = set(cache.glob(f"{stem}-*"))
        for path in earlier:
            with suppress(InputError):
                dimensions = read_manifest(path).dimensions
                whole.add(path)
        if whole and partitions is None:
            partitions = choose(dimensions)
        path = cache / f"{stem}-{partitions}"
        if path in whole:
            say(f"Reusing the store at {path}")
        else:
            say(f"Building the store in {cache}")
            with self._building(cache, choose) as (draft, count):
                path = cache / f"{stem}-{count}"
                publish(draft, path, replace=path in earlier)
        return path, read_manifest(path)

    def is_at(self, path: Path, partitions: int) -> bool:
        """Tell whether `path` holds this very store, whole."""
        try:
            manifest = read_manifest(path)
        except InputError:
            return False
        return (manifest.fingerprint, manifest.partitions) == (self.fingerprint, partitions)

    def build(self, path: Path, partitions: int, *, replace: bool) -> None:
        with self._building(path.parent, lambda _: partitions) as (draft, _):
            publish(draft, path, replace=replace)

    @contextmanager
    def _building(self, parent: Path, choose: Callable[[Dimensions], int]) -> Iterator[tuple[Path, int]]:
        """Yield a finished draft, and its number of partitions."""
        from raygnn.graph.builder import build_store

        try:
            with draft_in(parent) as draft:
                with (
                    tempfile.TemporaryDirectory(dir=draft) as scratch,
                    self._source.open(Path(scratch)) as graph,
                ):
                    partitions = build_store(
                        graph,
                        draft,
                        Path(scratch),
                        choose_partitions=choose,
                        split=self._graph.split,
                        fingerprint=self.fingerprint,
                    )
                yield draft, partitions
        except OSError as error:
            raise RunError(
                f"Could not write a store in {parent}: {error}. Make room there, or choose another folder "
                "with graph.cache_dir or --output"
            ) from None
