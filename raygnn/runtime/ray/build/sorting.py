"""Sort a hash-partitioned store's partitions as Ray tasks.

The tasks reach a bucket directly, and the driver's disk through a `FileServer` actor.
"""

import os
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from raygnn.control.calls import Deadline
from raygnn.runtime.node.readings import local_folder
from raygnn.runtime.ray import cluster, gcs, internals
from raygnn.runtime.ray.build.tasks import DriverFolder, as_finished, cpu_is_free, file_server_here
from raygnn.runtime.ray.calls import guarded
from raygnn.spec.errors import Fault, counted
from raygnn.storage.failures import explain

if TYPE_CHECKING:
    from raygnn.graph.build.hashed.shuffle import PieceFolder
    from raygnn.graph.build.hashed.sorting import SortedPartition, SortPlan
    from raygnn.spec.job import Resources


@ray.remote(num_cpus=1, max_calls=1)  # A worker that stayed would keep its memory from the job's actors.
@guarded
def sort_partition(
    sorting: "SortPlan", partition: int, home: str, file_server: Any, local_dir: str | None, deadline: Deadline
) -> "SortedPartition":
    away = file_server is not None and ray.get_runtime_context().get_node_id() != home
    runs: PieceFolder = DriverFolder(sorting.runs, file_server, deadline) if away else sorting.runs
    store: PieceFolder = DriverFolder(sorting.store, file_server, deadline) if away else sorting.store
    beside_store = file_server is not None and not away  # Files can then be moved there without a copy.
    drafts = sorting.runs.drafts if beside_store else local_folder(local_dir)
    try:
        return sorting.sort(partition, runs, store, drafts)
    except OSError as error:
        hint = f". It works in {drafts}" + ("" if beside_store else ", which resources.local_dir sets")
        if "://" in str(error.filename):
            hint = ". Every node needs credentials of its own"
        raise Fault(f"{os.uname().nodename} could not sort partition {partition}: {explain(error)}{hint}") from None


def sort_anywhere(
    resources: "Resources", sorting: "SortPlan", partitions: Sequence[int], say: Callable[[str], None]
) -> Generator["SortedPartition", None, None]:
    """Sort the partitions on the existing cluster, or here if there is none or it is full. Yield each as it ends."""
    from raygnn.graph.build.hashed.sorting import sort_here

    if (address := cluster.existing_cluster()) is None:
        yield from sort_here(sorting, partitions, say)
        return
    deadline = Deadline(resources.start_timeout_s, "resources.start_timeout_s")
    with cluster.connected(address, say), ExitStack() as stack:
        if not cpu_is_free() and not gcs.ask(internals.has_autoscaler):
            yield from sort_here(sorting, partitions, say)
            return
        say(f"Sorting {counted(len(partitions), 'partition')} as Ray tasks")
        home, file_server, retries = ray.get_runtime_context().get_node_id(), None, resources.max_failures
        if isinstance(sorting.runs.location, Path):
            file_server = stack.enter_context(file_server_here(sorting.runs.location / "incoming", retries))
        sizes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        most = max((size.get("memory", 0) for size in sizes if size.get("CPU", 0) >= 1), default=sorting.task_bytes)
        task = sort_partition.options(
            memory=int(min(sorting.task_bytes, most)), max_retries=retries, scheduling_strategy="SPREAD"
        )
        shared = ray.put(sorting)
        calls = {
            task.remote(shared, p, home, file_server, resources.local_dir, deadline): f"partition {p}"
            for p in partitions
        }
        for _, piece in stack.enter_context(closing(as_finished(calls, "sort", "partition", deadline))):
            yield piece
