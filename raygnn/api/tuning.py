"""`raygnn.tune`: search over a job's settings with Ray Tune, and return the best run."""

from collections.abc import Mapping
from contextlib import closing
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from raygnn.jobs.interrupts import brief_interrupts
from raygnn.jobs.job import read_job
from raygnn.jobs.saved.run import Run
from raygnn.jobs.tuning import standings
from raygnn.reporting.displays import open_display
from raygnn.runs.folder.search_folder import SearchRecord, trial_name
from raygnn.runtime.backend import backend_for
from raygnn.spec.errors import InputError
from raygnn.storage.folders import Location
from raygnn.storage.locations import open_folder
from raygnn.telemetry.events import EventLog

if TYPE_CHECKING:
    import pandas


class Search:
    """A finished search. `raygnn.tune` returns it, and printing it gives the table of its trials."""

    def __init__(self, location: Location, record: SearchRecord, best_run: Run) -> None:
        assert record.best is not None
        self.path, self._record = location, record
        self.best_run = best_run
        """The best trial's run, with its test metrics, its model and its predictions."""
        self.best_params: dict[str, Any] = deepcopy(record.trials[record.best - 1].params)
        """The best trial's settings by dotted key, as `overrides` takes them."""

    @property
    def trials(self) -> list[dict[str, Any]]:
        """Each trial's `number`, `params`, `status`, `epochs`, validation `score`, `error` and `path`, best first."""
        return [
            {
                "number": trial.number,
                "params": deepcopy(trial.params),
                "status": trial.status,
                "epochs": len(trial.val),
                "score": standings.score(self._record, trial),
                "error": trial.error,
                "path": (open_folder(self.path) / trial_name(trial.number)).location,
            }
            for trial in standings.ranked(self._record)
        ]

    def to_pandas(self) -> "pandas.DataFrame":
        """Return `trials` as a table, with a column for each setting."""
        import pandas

        return pandas.DataFrame([{**trial.pop("params"), **trial} for trial in self.trials]).set_index("number")

    def __repr__(self) -> str:
        return "\n".join(standings.table(self._record))


def tune(
    job: Any = None,
    space: Mapping[str, Any] | None = None,
    /,
    *,
    trials: int | None = None,
    searcher: Any = None,
    scheduler: Any = None,
    concurrency: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    **keys: Any,
) -> Search:
    """Search for the settings with the best validation score. `job`, `overrides` and `keys` are as for `train`.

    ```python
    search = raygnn.tune("job.yaml", {"training.lr": ray.tune.loguniform(1e-4, 1e-2)}, output="runs/search")
    print(search.best_params, search.best_run.metrics["test"])
    ```

    The graph is built once, and all trials on a node map one copy of it. The same call resumes an unfinished search.
    Each argument below replaces that key of the job's `tune` section.

    Args:
        space: Ray Tune's distributions, by dotted key.
        trials: How many to run in all. By default that is 10, or one for each point of a grid.
        searcher: A `ray.tune.search.Searcher`, or its name, such as `"optuna"`. By default it is random search.
        scheduler: Stops poor trials: `"asha"` (the default), `"median"`, `"fifo"` for none, or such an object.
        concurrency: The most trials at once. By default as many run as memory and cores allow.
        overwrite: Replace a finished search, or another one, at `output`.

    Raises:
        InputError: The job or the space has a mistake.
        RunError: Every trial failed, or the search could not finish.
    """
    space = keys.pop("space", None) if space is None else space
    if space is not None and not isinstance(space, Mapping):
        raise InputError(f'space is a {type(space).__name__}. Give a dict, as in {{"training.lr": ...}}')
    given = {"trials": trials, "concurrency": concurrency, "searcher": searcher, "scheduler": scheduler}
    objects = {key: given.pop(key) for key in ("searcher", "scheduler") if not isinstance(given[key], str | Mapping)}
    changes = {f"tune.{key}": value for key, value in given.items() if value is not None}
    checked = read_job(job, {**(overrides or {}), **changes}, keys)
    backend = backend_for(checked.spec.resources)
    with brief_interrupts(), closing(checked.datasets), backend.booting():
        try:
            from raygnn.jobs.tuning.search import SearchExecution, SearchOptions
        except ImportError as error:
            cause = error.__cause__ or error
            raise InputError(f"Ray Tune cannot be imported: {cause}. Run pip install 'raygnn[tune]'") from None

        options = SearchOptions(space, objects.get("searcher"), objects.get("scheduler"), overrides or (), overwrite)
        found = SearchExecution(checked, options, backend, EventLog(open_display().show)).run()
    best = found.best_job
    assert best.spec.output is not None
    return Search(found.location, found.record, Run(best.spec.output, best.as_caller(has_trained=found.has_trained)))
