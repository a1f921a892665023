"""The driver's part of a hash-partitioned build: read the input, have the partitions sorted, and make the manifest.

The build is resumable. After the files of each piece of work, it writes a *receipt* that lists their sizes. A piece
that has a receipt, and whose files still have those sizes, is not done again.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from raygnn.graph.build.edges import note_merging
from raygnn.graph.build.features import inspect_features
from raygnn.graph.build.hashed.shuffle import ShuffledEdges, hashed_parts, shuffle_edges
from raygnn.graph.build.hashed.sorting import SortedPartition, Sorter, SortPlan
from raygnn.graph.build.publishing import RECEIPTS
from raygnn.graph.build.targets.rows import TargetRows
from raygnn.graph.build.writer import StoreWriter
from raygnn.graph.format.chunks import GraphInput
from raygnn.graph.format.dimensions import Dimensions
from raygnn.graph.format.manifest import Manifest, NodeType, Targets
from raygnn.graph.format.schema import Features
from raygnn.graph.format.store_files import describe_files
from raygnn.spec.errors import counted
from raygnn.storage import records
from raygnn.storage.folders import Folder


@dataclass(frozen=True)
class ShuffledInput:
    """The result of the first phase: the input's sizes, and the run files that its edges were shuffled into."""

    counts: list[int]
    features: list[Features]
    edges: list[ShuffledEdges]
    dimensions: Dimensions
    """The graph's sizes. Duplicate edges still count, since they are merged only when a partition is sorted."""
    notes: list[str]
    files: dict[str, int]


@dataclass(frozen=True)
class _WrittenNodes:
    node_types: list[NodeType]
    targets: Targets
    files: dict[str, int]
    checksums: dict[str, str]


_Piece = TypeVar("_Piece", ShuffledInput, _WrittenNodes, SortedPartition)


class _Receipts:
    """Reads and writes the receipts in one folder."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._sizes = folder, folder.sizes()

    def find(self, name: str, kind: type[_Piece]) -> _Piece | None:
        if f"{RECEIPTS}/{name}" not in self._sizes:
            return None
        try:
            piece = TypeAdapter(kind).validate_json(self._folder.read(f"{RECEIPTS}/{name}"))
        except ValueError:
            return None
        return piece if piece.files.items() <= self._sizes.items() else None

    def add(self, name: str, piece: _Piece) -> _Piece:
        self._folder.write(f"{RECEIPTS}/{name}", records.encode(asdict(piece)))
        return piece


@dataclass(frozen=True)
class HashBuilder:
    """Builds a hash-partitioned store in two resumable phases: `shuffle_edges`, then `fill`."""

    graph: Callable[[], tuple[GraphInput, TargetRows]]
    """Opens the input. It is called only when needed, since a resumed build may not have to read the input."""
    feature_dtype: str
    work: Folder
    """The folder for the run files, which survives a failed attempt."""
    scratch: Path
    say: Callable[[str], None]

    def shuffle_edges(self) -> ShuffledInput:
        """Validate the features and write the edges to run files, unless an earlier attempt has."""
        receipts = _Receipts(self.work)
        if shuffled := receipts.find("runs", ShuffledInput):
            return shuffled
        graph, rows = self.graph()
        notes, counts = list(graph.notes), [nodes.count for nodes in graph.nodes]
        features = [inspect_features(nodes, self.feature_dtype, notes) for nodes in graph.nodes]
        edges = [shuffle_edges(graph, index, self.work) for index in range(len(graph.edges))]
        dimensions = Dimensions.of(
            [(nodes.name, nodes.count, x) for nodes, x in zip(graph.nodes, features, strict=True)],
            [(each.unmerged, each.form.columns) for each in edges],
            len(rows.targets.classes),
            len(rows.split),
            bool(rows.targets.time),
        )
        sizes = self.work.sizes()
        files = {name: sizes[name] for each in edges for name in each.runs}
        return receipts.add("runs", ShuffledInput(counts, features, edges, dimensions, notes, files))

    def fill(
        self, shuffled: ShuffledInput, store: Folder, partitions: int, sorter: Sorter, fingerprint: str
    ) -> Manifest:
        """Write whichever of the store's arrays are not there yet, and return the manifest that they need."""
        receipts = _Receipts(store)
        found = {p: piece for p in range(partitions) if (piece := receipts.find(str(p), SortedPartition))}
        if found:
            self.say(f"Resuming the store: {len(found):,} of {counted(partitions, 'partition')} sorted already")
        nodes = receipts.find("nodes", _WrittenNodes) or receipts.add("nodes", self._nodes(shuffled, store, partitions))
        if missing := [p for p in range(partitions) if p not in found]:
            plan = SortPlan(self.work, store, shuffled.counts, shuffled.edges, partitions)
            with closing(sorter(plan, missing, self.say)) as pieces:
                for piece in pieces:
                    found[piece.partition] = receipts.add(str(piece.partition), piece)

        done, notes, edge_types = [found[p] for p in range(partitions)], list(shuffled.notes), []
        for index, edges in enumerate(shuffled.edges):
            counts, cut = [piece.counts[index] for piece in done], sum(piece.cuts[index] for piece in done)
            edge_types.append(edges.form.counted(counts, cut))
            note_merging(edges.form, edges.rows, edges.unmerged, sum(counts), notes)
        written: list[_WrittenNodes | SortedPartition] = [nodes, *done]
        files = dict(sorted(item for piece in written for item in piece.files.items()))
        checksums = dict(sorted(item for piece in written for item in piece.checksums.items()))
        return Manifest(fingerprint, nodes.node_types, edge_types, nodes.targets, files, notes, checksums)

    def _nodes(self, shuffled: ShuffledInput, store: Folder, partitions: int) -> _WrittenNodes:
        """Write the node and seed arrays on the driver: they are copied from input that only it can read."""
        (graph, rows), draft = self.graph(), self.scratch / "store"
        writer = StoreWriter(draft, [hashed_parts(count, partitions) for count in shuffled.counts], partitions)
        node_types = [
            writer.write_nodes(index, nodes, shuffled.features[index]) for index, nodes in enumerate(graph.nodes)
        ]
        targets = writer.write_targets(rows)
        sizes, checksums = describe_files(draft)
        for name in sizes:
            store.take(name, draft / name)
        return _WrittenNodes(node_types, targets, sizes, checksums)
