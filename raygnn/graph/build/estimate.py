"""Predict a build's time, memory and disk from the graph's sizes.

Disk and memory follow from the widths of the pieces. The times were fitted to `make bench-scale`.
"""

from dataclasses import dataclass

from raygnn.graph.dataflow.runner import LIBRARY_BYTES
from raygnn.graph.format import chunks
from raygnn.graph.format.dimensions import Dimensions
from raygnn.spec.units import MB, format_size

# Nanoseconds of one core.
_EDGE_NS, _MINCUT_EDGE_NS, _LINK_NS, _NODE_NS, _BYTE_NS = 300, 130, 500, 600, 20
_TABLE_EDGE_NS, _TABLE_VALUE_NS, _ID_INDEX_BYTES = 150, 40, 18
_DISK_BYTES_PER_S, _NETWORK_BYTES_PER_S, _START_S = 400 * MB, 1200 * MB, 3
_READ_BYTES_PER_NODE, _MINCUT_READ_BYTES_PER_NODE = 8, 120  # The min-cut's tables change with each wave.
_SERIAL_SHARE = 0.01  # of the CPU time, mostly accepting the moves that the min-cut's tasks propose
_TASK_BYTES_PER_EDGE, _TASK_BYTES_PER_NODE = 48, 12
_SEED_BYTES, _LINK_BYTES, _LINK_PIECE_BYTES = 12, 30, 48  # on disk


@dataclass(frozen=True)
class BuildEstimate:
    """What it takes to build one store."""

    cpu_s: float
    task_memory: int
    """The peak of the process that runs the largest task."""
    disk: int
    """The most that the pieces and the store take at a time."""
    store: int
    table_reads: int
    """The bytes of tables with an entry for each node that every builder reads, over all steps."""

    @classmethod
    def of(cls, graph: Dimensions, *, mincut: bool, links: bool, tables: bool = False) -> "BuildEstimate":
        """`tables` adds the reading of tables, whose matched ids and encoded features stay until the build ends."""
        nodes, edges, columns = graph.nodes, graph.edges, graph.edge_bytes
        ids, features = 4 if max(nodes, edges) < 2**31 else 8, nodes * graph.row_bytes
        node_ids = 4 if nodes < 2**31 else 8
        seeds = graph.seeds * (_LINK_PIECE_BYTES if links else _SEED_BYTES)
        in_runs, in_order = edges * (2 * node_ids + 4 + columns), edges * (node_ids + ids + columns) + 8 * nodes
        store = edges * (node_ids + 8 + columns) + features + nodes * (24 + node_ids)
        store += graph.seeds * (_LINK_BYTES if links else _SEED_BYTES)
        disk = max(in_runs + in_order + seeds, in_order + features + seeds + 24 * nodes + store)
        nanoseconds = edges * (_EDGE_NS + _MINCUT_EDGE_NS * mincut + _BYTE_NS * columns) + _BYTE_NS * features
        nanoseconds += _NODE_NS * nodes + _LINK_NS * graph.seeds * links
        if tables:
            values = nodes * (graph.row_bytes / 8 if graph.sparse else graph.features)
            disk += edges * (2 * node_ids + columns) + 4 * values + _ID_INDEX_BYTES * nodes
            nanoseconds += _TABLE_EDGE_NS * edges + _TABLE_VALUE_NS * values
        task = (
            _TASK_BYTES_PER_EDGE * min(edges, chunks.edges_per_task(edges))
            + (_ID_INDEX_BYTES if tables else _TASK_BYTES_PER_NODE) * nodes
        )
        reads = nodes * (_READ_BYTES_PER_NODE + _MINCUT_READ_BYTES_PER_NODE * mincut + _ID_INDEX_BYTES * tables)
        return cls(nanoseconds / 1e9, LIBRARY_BYTES + task, int(disk), int(store), reads)

    def seconds(self, tasks_at_once: int, disks: int, partitions: int) -> float:
        """Return the build's time. `disks` is 1 for the driver's disk, and the number of nodes for a bucket.

        A partition's largest file, which is up to half of it, is written by one task.
        """
        pieces, last_files = self.disk - self.store / 2, self.store / min(disks, 2 * partitions)
        computing = self.cpu_s * (_SERIAL_SHARE + 1 / max(tasks_at_once, 1))
        reading = self.table_reads * tasks_at_once / disks / _NETWORK_BYTES_PER_S
        return _START_S + computing + reading + (pieces / disks + last_files) / 2 / _DISK_BYTES_PER_S

    def lack_of_disk(self, folder: object, free: int, key: str) -> str | None:
        """Return the message for a build that would fill the disk of `folder`, or None if it would not."""
        if self.disk <= free:
            return None
        return (
            f"The build would take about {format_size(self.disk)} of disk in {folder}, for a store of "
            f"{format_size(self.store)}, and {format_size(free)} are free. Make room there, as raygnn cache prune "
            f"does, or set {key} to a larger disk or to a bucket"
        )
