"""Gets a job its store: the one it names, the one built before from the same input, or a new one."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from raygnn.graph.manifest import STORE_VERSION, Manifest, read_manifest
from raygnn.sources.source import choose_source
from raygnn.spec.errors import InputError, RunError, counted
from raygnn.spec.graph import Graph
from raygnn.storage import fingerprints
from raygnn.storage.atomic import new_folder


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

    def obtain(self, partitions: int, say: Callable[[str], None]) -> tuple[Path, Manifest]:
        if self._graph.store is not None:
            return self._graph.store, read_manifest(self._graph.store)
        cache = self._graph.cache_dir or _default_cache()
        path = cache / f"v{STORE_VERSION}-{self.fingerprint}-{partitions}"
        present = path.exists()
        if self.is_at(path, partitions):
            say(f"Reusing the store at {path}")
        else:
            say(f"Building the store at {path}")
            self.build(path, partitions, replace=present)
        return path, read_manifest(path)

    def is_at(self, path: Path, partitions: int) -> bool:
        """Tell whether `path` holds this very store, whole."""
        try:
            manifest = read_manifest(path)
        except InputError:
            return False
        return (manifest.fingerprint, manifest.partitions) == (self.fingerprint, partitions)

    def build(self, path: Path, partitions: int, *, replace: bool) -> None:
        from raygnn.graph.builder import build_store

        try:
            with (
                new_folder(path, replace=replace) as draft,
                tempfile.TemporaryDirectory(dir=draft) as scratch,
                self._source.open(Path(scratch)) as graph,
            ):
                build_store(
                    graph,
                    draft,
                    Path(scratch),
                    partitions=partitions,
                    split=self._graph.split,
                    fingerprint=self.fingerprint,
                )
        except OSError as error:
            raise RunError(
                f"Could not write the store at {path}: {error}. Make room there, or choose another folder "
                "with graph.cache_dir or --output"
            ) from None


def _default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "raygnn" / "stores"
