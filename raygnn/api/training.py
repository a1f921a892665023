"""`raygnn.train`: run one training job, and wait for it."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from raygnn.jobs.execution import execute
from raygnn.jobs.interrupts import brief_interrupts
from raygnn.jobs.job import read_job
from raygnn.jobs.saved.run import Run
from raygnn.reporting.displays import open_display
from raygnn.runs.callbacks import Callback, CallbackFailed
from raygnn.telemetry.events import EventLog


@brief_interrupts()
def train(
    job: Any = None,
    /,
    *,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    callbacks: Sequence[Callback | str | Mapping[str, Any]] = (),
    **keys: Any,
) -> Run:
    """Train a model, on Ray unless `resources.executor` is `local`, and return the finished run.

    ```python
    run = raygnn.train("job.yaml", training={"epochs": 3}, output="runs/first")
    print(run.metrics["test"], run.predictions.to_pandas())
    ```

    It uses the Ray cluster that is running, or else starts one on this machine. Ctrl-C saves a checkpoint.

    Args:
        job: A job file's path, a dict, a `JobSpec`, or a PyG `Data` or `HeteroData` object to train on.
        overrides: Values by dotted key, such as `{"training.epochs": 3}`.
        overwrite: Replace a finished run, or another job's, at `output`. Otherwise the same job returns that run,
            and any other is refused. An unfinished run of the same job resumes either way.
        callbacks: Functions to call, in this process, with each step's and each epoch's event as a dict. One that
            returns True stops the run, which then ends as after early stopping. If one raises, the run saves a
            checkpoint, and this call raises that error. An item may also name a callback, as a job file does.
        keys: Top-level keys of a job file, such as `training` or `output`, which are merged into the job. `model` may
            also be a torch module with `forward(x, edge_index)`, or `forward(x_dict, edge_index_dict)` for a
            heterogeneous graph. The module is copied, and not changed.

    Raises:
        InputError: The job or its data has a mistake, or the job does not fit the cluster.
        RunError: The run could not finish. If its `resumable` is true, the same call would go on from there.
    """
    checked = read_job(job, overrides, {**keys, "callbacks": callbacks})
    seen = set[str]()
    try:
        with (
            closing(checked.datasets),
            open_display() as display,
            (events := EventLog(display.show)).also_to(lambda each: seen.add(each["event"])),
        ):
            path = execute(checked, overwrite, events)
    except CallbackFailed as failed:
        if not any(each is failed.callback for each in checked.callbacks):
            raise
        error = failed.error
    else:
        return Run(path, checked.as_caller(has_trained="run_ended" in seen))
    raise error  # Outside the handler, so that its traceback is not chained to a copy of itself.
