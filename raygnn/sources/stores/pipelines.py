"""The two kinds of build: a store from an input, and a store from another one with new labels or splits."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

from raygnn.graph.build.builder import sort_graph, write_store
from raygnn.graph.build.estimate import BuildEstimate
from raygnn.graph.build.relabelling import write_relabelled
from raygnn.graph.build.targets.ages import with_age_range
from raygnn.graph.build.targets.rows import find_targets
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.chunks import GraphInput
from raygnn.graph.format.dimensions import Dimensions
from raygnn.graph.format.manifest import Manifest
from raygnn.graph.format.store_files import open_store
from raygnn.graph.partition.structure import Partitioner
from raygnn.sources.directions import types_to_reverse
from raygnn.sources.source import Source
from raygnn.sources.stores.new_labels import NewLabels
from raygnn.sources.stores.stored_graph import StoredGraph
from raygnn.spec.errors import InputError, StoreChanged, listing
from raygnn.storage.folders import Folder, Location

CheckDisk = Callable[[BuildEstimate], None]


@dataclass(frozen=True)
class Prepared:
    """A graph that has been read and checked."""

    dimensions: Dimensions
    write: Callable[[int, Folder], Manifest]
    """Writes the arrays of a store with so many partitions, and returns their manifest, without its fingerprint."""


class Pipeline(Protocol):
    def prepare(self, steps: Steps, check_disk: CheckDisk) -> AbstractContextManager[Prepared]: ...


@dataclass(frozen=True)
class FromInput:
    source: Source
    build_config: BuildConfig
    feature_dtype: str
    partitioner: Partitioner

    @contextmanager
    def prepare(self, steps: Steps, check_disk: CheckDisk) -> Iterator[Prepared]:
        def check_size(graph: Dimensions) -> None:
            check_disk(BuildEstimate.of(graph, mincut=False, links=self.build_config.task.holds_out_edges))

        with self.source.open(steps) as graph:
            done = sort_graph(steps, graph, self.build_config, self.feature_dtype, check_size)
            yield Prepared(done.dimensions, partial(write_store, steps, done, self.partitioner))


@dataclass(frozen=True)
class FromStore:
    new: NewLabels

    @contextmanager
    def prepare(self, steps: Steps, check_disk: CheckDisk) -> Iterator[Prepared]:
        new, manifest = self.new, self.new.manifest
        with closing(open_store(new.store)) as base:
            if (base.manifest.fingerprint, base.manifest.files) != (manifest.fingerprint, manifest.files):
                raise StoreChanged(f"The store at {new.store} was replaced as this job began. Run the job again")
            steps.depend_on([manifest.partitions, base.manifest.checksums])  # A fingerprint leaves out the partitions.
            size = sum(manifest.files.values())
            if not _is_on_one_disk(base.location, steps.scratch):
                check_disk(BuildEstimate(0, 0, disk=size, store=size, table_reads=0))
            stored = StoredGraph(steps, base)
            nodes = [stored.nodes(index) for index in range(len(manifest.node_types))]
            edges = [stored.edges(index) for index in range(len(manifest.edge_types))]
            notes = [f"The partitions, edges and features are those of {new.store}."]
            labels, build_config = new.read(steps, nodes, stored.labels, notes)
            graph, rows = find_targets(steps, GraphInput(nodes, edges, labels, notes), build_config)
            self._check_edges(graph)
            rows = with_age_range(steps, replace(rows, targets=new.described(rows.targets)), manifest.time_range)

            def write(partitions: int, store: Folder) -> Manifest:
                written = write_relabelled(steps, base, rows, stored.numbered, store)
                base.close()  # The new store may replace it.
                return replace(written, notes=graph.notes)

            yield Prepared(manifest.dimensions, write)

    def _check_edges(self, graph: GraphInput) -> None:
        """Refuse labels for which a build from the input would have stored other edges."""
        manifest, remedy = self.new.manifest, "Partition the graph again from its input, with these labels"
        if [each.columns.time for each in graph.edges] != [each.columns.time for each in manifest.edge_types]:
            raise InputError(f"task.labels: its times are finer than those of the edges in {self.new.store}. {remedy}")
        is_open = manifest.conventions.get("undirected") is None
        is_other_type = graph.labels.node_type != manifest.node_types[manifest.targets.node_type].name
        if is_open and is_other_type and (lacking := types_to_reverse(replace(graph, notes=[]))):
            raise InputError(
                f"task.target: no messages would reach {graph.labels.node_type}, since {self.new.store} lacks the "
                f"reverse of {listing(sorted(map(str, lacking)), 5)}. {remedy}"
            )


def _is_on_one_disk(store: Location, folder: Path) -> bool:
    return isinstance(store, Path) and store.stat().st_dev == folder.stat().st_dev
