"""`raygnn.partition`."""

import os
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from raygnn.graph.format.store import Store
from raygnn.jobs.job import read_job
from raygnn.runs.folder.run_folder import check_output
from raygnn.spec.errors import InputError
from raygnn.spec.fields import given_location
from raygnn.storage.locations import open_folder


def partition(
    job: Any = None,
    /,
    *,
    output: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    **keys: Any,
) -> Store:
    """Write the job's graph to `output`, a path or a URI, as a store for `graph.store`.

    `job`, `overrides` and `keys` are as for `train`. With `graph.partitions: auto` there is one partition for
    each trainer that the job allows, or else two. A store of the same input is kept; any other store is
    replaced only with `overwrite`. No Ray is started, but `graph.partitioner: hash` uses the cluster that there is.
    """
    checked = read_job(job, overrides, keys)
    if checked.spec.graph.store is not None:
        raise InputError("graph.store: this graph is partitioned already. Name the input that it was made from")
    path = given_location(output, "output")
    check_output(path, "output")
    request, trainers = checked.store_request(), checked.spec.resources.trainers
    partitions = request.partitions or (trainers.max if trainers else 2)
    with closing(request.write(open_folder(path), partitions, print, overwrite=overwrite)) as store:
        return Store(path, store.manifest)
