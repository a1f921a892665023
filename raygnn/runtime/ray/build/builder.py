"""The actor that runs a build's tasks, one at a time.

Plain Ray tasks would leave their processes behind, each with its libraries and its heap, just when the job's own
actors need that memory. An actor's process ends with the build.
"""

import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import ray

from raygnn.graph.dataflow.arrays import forget_whole_arrays
from raygnn.runtime.node.readings import local_folder
from raygnn.runtime.ray.build.driver_disk import Stamp, is_here
from raygnn.runtime.ray.calls import UNCOUNTED, guarded
from raygnn.spec.errors import Fault
from raygnn.storage.failures import explain


@ray.remote(num_cpus=1, **UNCOUNTED)
class Builder:
    def __init__(self, local_dir: str | None) -> None:
        self._local_dir = local_folder(local_dir)

    @guarded
    def begin_step(self, files: Sequence[Stamp]) -> set[Stamp]:
        """Free what the last step left, and return those of the driver's files that this node has too."""
        forget_whole_arrays()
        return set(filter(is_here, files))

    @guarded
    def run(self, call: Callable[[], Any]) -> Any:
        try:
            self._local_dir.mkdir(parents=True, exist_ok=True)
            tempfile.tempdir = str(self._local_dir)
            return call()
        except OSError as error:
            hint = ". Every node needs credentials of its own" * ("://" in str(error.filename))
            hint += ". resources.local_dir chooses another folder" * str(error.filename).startswith(
                str(self._local_dir)
            )
            raise Fault(f"on {os.uname().nodename}, {explain(error)}{hint}") from None
