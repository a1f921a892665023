"""Sort one partition's edges from the run files into its edge arrays. This task can run on any machine."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raygnn.graph.build.edges import RecordSpool, finish_sorting
from raygnn.graph.build.hashed.shuffle import PieceFolder, ShuffledEdges, hashed_parts, partition_edges
from raygnn.graph.build.writer import EdgeFiles, number_nodes
from raygnn.graph.format.store_files import describe_files
from raygnn.graph.partition.adjacency import EdgeSorter
from raygnn.graph.prefetch import look_up
from raygnn.spec.units import MB
from raygnn.storage.atomic import draft_in
from raygnn.storage.folders import Folder


@dataclass(frozen=True)
class SortedPartition:
    """The result of sorting one partition: its edge counts, and the sizes and checksums of its files."""

    partition: int
    counts: list[int]
    """The number of edges of each type."""
    cuts: list[int]
    """The number of edges of each type whose source is in another partition."""
    files: dict[str, int]
    checksums: dict[str, str]


@dataclass(frozen=True)
class SortPlan:
    """The inputs that all sorting tasks of one build share."""

    runs: Folder
    store: Folder
    counts: list[int]
    """The number of nodes of each type."""
    edges: list[ShuffledEdges]
    partitions: int

    @property
    def task_bytes(self) -> int:
        """The memory that one task needs: its libraries and chunks, and a few numbers for each node of the graph."""
        return 400 * MB + (16 + 32 // self.partitions) * sum(self.counts)

    def sort(self, partition: int, runs: PieceFolder, store: PieceFolder, drafts: Path) -> SortedPartition:
        """Sort one partition, and move its edge files into the store.

        `runs` and `store` give this machine access to those two folders. `drafts` is a temporary folder on its own
        disk.
        """
        numbered = [number_nodes(hashed_parts(count, self.partitions), self.partitions) for count in self.counts]
        counts, cuts = [], []
        with draft_in(drafts) as scratch:
            for index, edges in enumerate(self.edges):
                form, spool = edges.form, RecordSpool(scratch / f"edge-records-{index}", edges.form.record)
                source_id, source_offsets = numbered[form.source_type]
                target_id, target_offsets = numbered[form.target_type]
                first, last = target_offsets[partition : partition + 2]
                sorter = EdgeSorter(scratch, len(source_id), last - first)
                for run in partition_edges(runs, edges, self.counts, partition, self.partitions):
                    source, target = look_up(source_id, run["source"]), look_up(target_id, run["target"])
                    sorter.add(source, target - first, spool.put(run["value"]))
                adjacency = finish_sorting(sorter, form, spool)
                files = EdgeFiles(scratch / "store", partition, index, form, source_offsets, spool)
                for block in adjacency.blocks(values=True):
                    files.append(np.diff(block.indptr), block.source, block.value)
                counts.append(files.count)
                cuts.append(files.cut)
            sizes, checksums = describe_files(scratch / "store")
            for name in sizes:
                store.take(name, scratch / "store" / name)
        return SortedPartition(partition, counts, cuts, sizes, checksums)


Sorter = Callable[[SortPlan, Sequence[int], Callable[[str], None]], Generator[SortedPartition, None, None]]
"""A function that sorts the given partitions, and yields each once its files are in the store.

Its last argument prints a message for the user.
"""


def sort_here(
    plan: SortPlan, partitions: Sequence[int], say: Callable[[str], None]
) -> Generator[SortedPartition, None, None]:
    """The `Sorter` that works in this process, one partition after another."""
    for partition in partitions:
        yield plan.sort(partition, plan.runs, plan.store, plan.runs.drafts)
