"""`raygnn.sample`: a sampled subgraph as a PyG object, to inspect or to try a model on."""

import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from raygnn.graph.format.manifest_file import holds_store, read_manifest
from raygnn.graph.format.store import Store
from raygnn.graph.format.store_files import fetched
from raygnn.jobs.job import read_job
from raygnn.sampling.schedule.steps import Schedule
from raygnn.spec.errors import InputError
from raygnn.spec.fields import given_location
from raygnn.storage.locations import open_folder


def sample(
    job: Any = None,
    /,
    *,
    seeds: int | str | os.PathLike[str] | Iterable[Any] = 100,
    num_neighbors: Any = None,
    overrides: Mapping[str, Any] | None = None,
    **keys: Any,
) -> Any:
    """Sample the neighbourhood of some seed nodes, and return it as a PyG `Data` or `HeteroData`. No Ray is started.

    The seeds are its first nodes, as in a batch of PyG's `NeighborLoader`.

    ```python
    data = raygnn.sample("job.yaml", seeds=10, num_neighbors=[5, 5])
    ```

    Args:
        job: A store's folder, or what `partition` returned, or a job as for `train`, whose store is built if need be.
        seeds: Node ids, or a file of ids, or a number of seeds to draw from all the splits with the job's `seed`.
        num_neighbors: How many neighbours to sample in each hop. It is short for `training.num_neighbors`.
        overrides: As for `train`, as are `keys`.
    """
    from raygnn.jobs.pyg.sample import draw_sample
    from raygnn.sources.listed_ids import nodes_of, read_ids

    place = job.path if isinstance(job, Store) else given_location(job) if isinstance(job, str | os.PathLike) else None
    if place is not None and not os.path.isfile(place) and (isinstance(job, Store) or holds_store(open_folder(place))):  # noqa: PTH113
        targets = read_manifest(place).targets
        job = {"graph": {"store": place}, "task": {"name": targets.task, "history": targets.history}}
    fan_outs: dict[str, Any] = (
        {}
        if num_neighbors is None
        else {"training.num_neighbors": num_neighbors, "training.eval_num_neighbors": None, "model": {}}
    )
    checked = read_job(job, {**fan_outs, **(overrides or {})}, keys)
    seeds = int(seeds) if isinstance(seeds, np.integer) else seeds
    if isinstance(seeds, int) and seeds < 1:
        raise InputError(f"seeds: give a number from 1 up, or ids, not {seeds}")
    request = checked.store_request()
    with (
        closing(request.obtain(lambda graph: request.partitions or 1, print)) as store,
        request.discarding_if_damaged(store),
    ):
        place, manifest, node_type = store.location, store.manifest, store.manifest.targets.node_type
        table = checked.spec.graph.node_tables.get(manifest.node_types[node_type].name)
        starts = (
            seeds
            if isinstance(seeds, int)
            else nodes_of(read_ids(seeds, table.id if table else "id"), "seeds", place, manifest, node_type)
        )
        schedule = Schedule.of(checked.fitted(manifest).spec, manifest, 1)
        with fetched(place, manifest, manifest.files) as files:
            return draw_sample(files, manifest, replace(schedule, epochs=1), starts)
