"""`raygnn.partition`."""

import os
from collections.abc import Mapping
from typing import Any

from raygnn.api.jobs import read_job
from raygnn.graph.manifest import holds_store, read_manifest
from raygnn.graph.store import Store
from raygnn.runs.folder import check_output
from raygnn.sources.stores import PIECES
from raygnn.spec.errors import InputError
from raygnn.spec.fields import given_location
from raygnn.storage.folders import UNFINISHED, open_folder
from raygnn.storage.lease import LEASE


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
    folder = open_folder(path)
    if not request.is_at(folder, partitions):
        names = folder.names()
        occupied = holds_store(folder)
        if not occupied and UNFINISHED not in names and set(names) - {LEASE, PIECES}:
            raise InputError(f"output: {path} holds files that are not a store. Choose an empty or new folder")
        if occupied and not overwrite:
            raise InputError(
                f"output: {path} holds another store, or a damaged one. Choose another folder, or pass "
                "--overwrite (overwrite=True in Python)"
            )
        request.build(folder, partitions, print, replace=occupied)
    return Store(path, read_manifest(path))
