"""`raygnn.fetch`: copy a run from a cluster, through its dashboard."""

import os
from pathlib import Path

from raygnn.jobs.background.dashboard import Dashboard
from raygnn.jobs.background.fetching import RemoteRun, fetch_run
from raygnn.jobs.interrupts import brief_interrupts
from raygnn.jobs.saved.run import Run
from raygnn.spec.errors import InputError
from raygnn.spec.fields import given_location


@brief_interrupts()
def fetch(
    name: str,
    /,
    *,
    cluster: str = "http://127.0.0.1:8265",
    output: str | os.PathLike[str] | None = None,
    model_only: bool = False,
) -> Run:
    """Copy a run of up to 2GB from a cluster to this machine, and open the copy as `load_run` does.

    ```python
    run = raygnn.fetch("pages-20250131-120000-1a2b", cluster="http://127.0.0.1:8265")
    ```

    Args:
        name: The name of a Ray job that has ended, or the absolute path of a run folder on the cluster's head.
        cluster: The address of the cluster's dashboard.
        output: A new or empty folder for the copy. By default it is `~/raygnn_runs/NAME`. If it holds an earlier copy
            of the same run, only the missing files are fetched.
        model_only: Leave out the predictions, the events, and a finished run's checkpoints.
    """
    place = None if output is None else given_location(output, "output")
    if not isinstance(place, Path | None):
        raise InputError(f"output: {place} is a URI. Give a folder on this machine")
    dashboard = Dashboard(cluster)
    run = RemoteRun.find(dashboard, os.fspath(name))
    fetch_run(dashboard, run, place := place or run.default_place, model_only=model_only)
    return Run(place)
