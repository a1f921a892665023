"""`raygnn.partition`: partition a graph once, for many jobs."""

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
    """Partition the job's graph, and write it as a store, which later jobs can name as `graph.store`.

    ```python
    store = raygnn.partition("job.yaml", output="stores/shop")
    run = raygnn.train("job.yaml", overrides={"graph": {"store": store.path}})
    ```

    With `graph.partitions: auto` there is one partition for each trainer that `resources.trainers` allows, or two if
    that is not set. This starts no Ray cluster, but uses one that is running.

    Args:
        job: As for `train`, as are `overrides` and `keys`.
        output: The store's folder or URI. If it holds a store of the same input, that is kept.
        overwrite: Replace any other store at `output`.

    Returns:
        The store. Print it for its edge cut and the balance of its partitions.
    """
    checked = read_job(job, overrides, keys)
    if checked.spec.graph.store is not None and checked.spec.graph.split is None and checked.spec.task.labels is None:
        raise InputError(
            "graph.store: this graph is partitioned already. Name the input that it was made from, or give the store "
            "new labels with task.labels or graph.split"
        )
    path = given_location(output, "output")
    check_output(path, "output")
    request, trainers = checked.store_request(), checked.spec.resources.trainers
    partitions = request.partitions or (trainers.max if trainers else 2)
    with closing(request.write(open_folder(path), partitions, print, overwrite=overwrite)) as store:
        return Store(path, store.manifest)
