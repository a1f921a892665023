"""`ScoredGraph`: the mapped store that a scorer reads, and what it knows of the tables that it was built from."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from raygnn.graph.build.publishing import StorePublisher
from raygnn.graph.build.targets.splits import OTHER
from raygnn.graph.format.manifest import SPLITS, Manifest, target_file
from raygnn.graph.format.schema import TimeKind
from raygnn.graph.format.store_files import OpenStore, fetched, in_place
from raygnn.jobs.prediction.job import ScoringJob
from raygnn.sampling.source_ids import SourceIds
from raygnn.sampling.view import GraphView
from raygnn.scoring.ids import IdIndex
from raygnn.sources.stores.cache import cached_name, default_cache
from raygnn.sources.stores.request import reuse_cached
from raygnn.spec.database import DatabaseTable
from raygnn.spec.loading.loader import load_section
from raygnn.spec.tables import EdgeTable, Feature, NodeTable
from raygnn.storage.folders import Folder, LocalFolder


class ScoredGraph:
    """A store on this machine's disk. Every process that maps it shares its pages."""

    def __init__(self, scoring: ScoringJob, say: Callable[[str], None]) -> None:
        request = scoring.request
        self.store = _on_disk(request.obtain(lambda graph: request.partitions or 1, say), say)
        try:
            self.manifest = manifest = scoring.model.trained.adapt_manifest(self.store.manifest)
            if not scoring.is_own_input:
                scoring.trained_on.check(scoring.graph, self.store.location, manifest, learns=False)
            self.files = in_place(Path(self.store.location), manifest)
            self.view = GraphView.of_files(self.files, manifest)
        except BaseException:
            self.store.close()
            raise
        self.source_ids = SourceIds(manifest, dict.fromkeys(range(manifest.partitions), self.files))
        self.ids = cache(lambda node_type: IdIndex(self.files, manifest, node_type))
        self._conventions, self._spec = scoring.trained_on.conventions, scoring.graph
        self.merge_repeats = self._conventions.get("merge_repeats", "sum")
        self._timed = manifest.conventions.get("timed", {})
        names = manifest.relation_names
        self.relation_places = {name: (at, value) for at, own in enumerate(names) for value, name in enumerate(own)}
        """Each relation's edge type, and its value in that type's relation column."""
        reverses = {name.reversed() for name in self.relation_places}
        self.edge_tables = list({x.table or x.relation: None for x in self.relation_places if x not in reverses})
        """The names of the input's edge tables."""

    def node_table(self, node_type: int) -> NodeTable | DatabaseTable:
        """Return the section that says how a type's rows are written, or the defaults."""
        name = self.manifest.node_types[node_type].name
        if name in (tables := self._conventions.get("database", {})):
            return load_section(DatabaseTable, tables[name], "model.json")
        if name in self._spec.node_tables:
            return self._spec.node_tables[name]
        return NodeTable.model_construct(**self._from_conventions("nodes", name))

    def edge_table(self, edge_type: int) -> EdgeTable:
        name = self.manifest.edge_types[edge_type].table or self.manifest.edge_types[edge_type].name
        return self._spec.edge_tables.get(name) or EdgeTable.model_construct(**self._from_conventions("edges", name))

    def _from_conventions(self, kind: str, name: str) -> dict[str, Any]:
        """Return the keys of a table that the job does not have, since it was given in memory or as a store."""
        values = dict(self._conventions.get(kind, {}).get(name, {}))
        features = values.pop("features", {}).items()
        return values | {"features": [Feature.model_construct(column=column, **keys) for column, keys in features]}

    @property
    def time_kind(self) -> TimeKind:
        kinds = [self.manifest.targets.time, *(each.columns.time for each in self.manifest.edge_types)]
        return next(filter(None, kinds), "number")

    def has_node_times(self, node_type: int) -> bool:
        return self.manifest.node_types[node_type].name in self._timed.get("nodes", ())

    def has_edge_times(self, edge_type: int) -> bool:
        """Whether a type's edges have times of their own, and not only those of their sources."""
        has_times = bool(self.manifest.edge_types[edge_type].columns.time)
        return has_times and edge_type not in self._timed.get("by_source", ())

    def node_times(self, node_type: int) -> np.ndarray | None:
        """Return the times of a type's stored nodes, if they are those of the seeds."""
        return self.seeds[1] if self._timed.get("seeds") and node_type == self.manifest.targets.node_type else None

    @cached_property
    def seeds(self) -> tuple[np.ndarray, np.ndarray | None]:
        """For a task on nodes, each node's split, and its time or NaN. A node that has several seeds has neither."""
        targets = self.manifest.targets
        count = self.manifest.node_types[targets.node_type].count
        split, uses = np.full(count, OTHER, np.int8), np.zeros(count, np.int32)
        time = np.full(count, np.nan) if targets.time and not self._timed.get("as_of_last_edge") else None
        for at, name in enumerate(SPLITS):
            split[nodes := self.files.map(target_file(name, "node"))] = at
            np.add.at(uses, nodes, 1)
            if time is not None:
                time[nodes] = self.files.map(target_file(name, "time"))
        split[uses > 1] = OTHER
        return split, None if time is None else np.where(uses > 1, np.nan, time)


def _on_disk(store: OpenStore, say: Callable[[str], None]) -> OpenStore:
    """Copy a store in a bucket to this machine's cache, unless another process has."""
    if isinstance(store.location, Path):
        return store
    manifest = store.manifest
    place = LocalFolder(
        default_cache() / f"{cached_name(manifest.builder, manifest.fingerprint)}-{manifest.partitions}"
    )

    def fill(folder: Folder) -> Manifest:
        say(f"Copying {store.location} to {place}")
        with fetched(store.location, manifest, manifest.files) as copy:
            for name, (path, _) in copy.places.items():
                folder.take(name, path)
        return replace(manifest, stamps={})

    with closing(store):
        find = partial(reuse_cached, place, say)
        return find() or StorePublisher(place, manifest.fingerprint, manifest.partitions, find, say).publish(fill)
