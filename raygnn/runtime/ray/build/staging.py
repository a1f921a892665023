"""Read a table's files as Ray tasks: on any node if they are in a bucket, and otherwise on the driver's."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from raygnn.control.calls import Deadline
from raygnn.runtime.node.readings import local_folder
from raygnn.runtime.ray import cluster
from raygnn.runtime.ray.build.tasks import DriverFolder, as_finished, cpu_is_free, file_server_here, on_this_node
from raygnn.runtime.ray.calls import guarded
from raygnn.spec.errors import Fault
from raygnn.spec.units import MB
from raygnn.storage.failures import explain
from raygnn.storage.folders import LocalFolder

if TYPE_CHECKING:
    from raygnn.sources.tables.files.staging import Staging
    from raygnn.spec.job import Resources

_TASK_BYTES = 400 * MB


@ray.remote(num_cpus=1, memory=_TASK_BYTES)
@guarded
def stage_file(
    staging: "Staging", target: Path, home: str, file_server: Any, local_dir: str | None, deadline: Deadline
) -> None:
    try:
        if ray.get_runtime_context().get_node_id() == home:
            return staging.run(target)
        local_folder(local_dir).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=local_folder(local_dir)) as scratch:
            staging.run(Path(scratch, "staged"))
            DriverFolder(LocalFolder(target.parent), file_server, deadline).take(target.name, Path(scratch, "staged"))
    except OSError as error:
        hint = ". Every node needs credentials of its own" * ("://" in str(error.filename))
        raise Fault(f"{os.uname().nodename} could not read {staging.file}: {explain(error)}{hint}") from None


def stage_anywhere(resources: "Resources", stagings: Sequence["Staging"], targets: Sequence[Path]) -> None:
    """Stage each file to its target on the existing cluster, or in this process if there is none."""
    from raygnn.sources.tables.files.staging import stage_here

    if (address := cluster.existing_cluster()) is None:
        return stage_here(stagings, targets)
    deadline = Deadline(resources.start_timeout_s, "resources.start_timeout_s")
    with (
        cluster.connected(address, lambda text: None),
        file_server_here(targets[0].parent / "incoming", resources.max_failures) as file_server,
    ):
        home, calls = ray.get_runtime_context().get_node_id(), {}
        if not cpu_is_free(home if any(each.file.is_local for each in stagings) else None):
            return stage_here(stagings, targets)
        for staging, target in zip(stagings, targets, strict=True):
            place = on_this_node() if staging.file.is_local else {"scheduling_strategy": "SPREAD"}
            task = stage_file.options(max_retries=resources.max_failures, **place)
            calls[task.remote(staging, target, home, file_server, resources.local_dir, deadline)] = str(staging.file)
        with closing(as_finished(calls, "read", "file", deadline)) as results:
            list(results)
