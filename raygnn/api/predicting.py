"""`raygnn.predict`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raygnn.api.execution import unwinding_on_sigterm
from raygnn.api.jobs import given_location
from raygnn.api.results import Run, load_run
from raygnn.api.scoring_job import ScoringJob, read_scoring_job
from raygnn.graph.manifest import SPLITS, Manifest
from raygnn.runs.destination import Destination
from raygnn.runs.events import EventLog
from raygnn.runs.history import History
from raygnn.runs.logbook import Logbook
from raygnn.runs.progress import Display
from raygnn.runs.scoring_folder import ScoringFolder
from raygnn.spec.errors import GaveUp, InputError, counted, listing
from raygnn.storage.folders import Location

if TYPE_CHECKING:
    import numpy as np

    from raygnn.runs.predictions import Predictions


def predict(
    run: "Run | str | os.PathLike[str]",
    /,
    *,
    output: str | os.PathLike[str],
    graph: Any = None,
    seeds: str | os.PathLike[str] | Iterable[Any] | None = None,
    embeddings: bool = False,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    **keys: Any,
) -> "Predictions":
    """Predict with a finished run's model, and return the Parquet files. The run is never changed.

    Args:
        run: A `Run`, or its folder.
        output: The folder or URI for the predictions. Its `_SUCCESS` is written last.
        graph: A new graph with the same features: a job, the `graph` section of one, or a PyG `Data` object.
            Its labels are not read. By default it is the graph that the model was trained on.
        seeds: Only these nodes: their ids, or a file of them.
        embeddings: Write each node's input of the model's last layer too.
        overrides: As for `train`, as are `keys`, such as `resources`.
        overwrite: Replace finished predictions at `output`.
    """
    from raygnn.runs.predictions import Predictions
    from raygnn.sources.listed_ids import read_ids

    run = run if isinstance(run, Run) else load_run(run)
    place = given_location(output, "output")
    if f"{_resolved(place)}/".startswith(f"{_resolved(run.path)}/"):
        raise InputError(f"output: {place} is inside the run, which predicting never changes. Choose another folder")
    with Display() as display, unwinding_on_sigterm():
        events = EventLog(display.show)
        with ScoringFolder(place, overwrite=overwrite, events=events) as folder:
            scoring = read_scoring_job(run, graph, overrides, keys, embeddings=embeddings, say=events.say)
            _score(scoring, None if seeds is None else read_ids(seeds, scoring.id_column), folder, events)
    return Predictions(place)


def _score(scoring: ScoringJob, ids: list[str] | None, folder: ScoringFolder, events: EventLog) -> None:
    from raygnn.api.staffing import Staffing
    from raygnn.runtime.controller import PredictionController
    from raygnn.sources.listed_ids import rows_of

    spec, only = scoring.job.spec, dict[str, "np.ndarray"]()

    def inspect(store: Location, manifest: Manifest) -> Manifest:
        manifest = scoring.as_the_models(manifest)
        only.update({} if ids is None else rows_of(ids, store, manifest))
        splits = SPLITS if "all" in spec.task.predict else spec.task.predict
        if not any(len(only[split]) if only else manifest.targets.size(split) for split in splits):
            raise InputError(
                f"task.predict: no wanted node is in {listing(splits)}. A new graph has no splits. Use all"
            )
        return manifest

    with Staffing(scoring.job, scoring.request, None, events) as staffing:
        staffing.reserve(inspect)
        folder.claim()
        setup = staffing.setup()
        schedule = setup.schedule.limited_to(only) if only else setup.schedule
        staffing.start(
            replace(setup, schedule=schedule, embeddings=scoring.embeddings), Destination(folder.location, True)
        )
        logbook = Logbook(History(), schedule, None, spec.task.predict, events)
        controller = PredictionController(
            staffing.crew, staffing.look_around, folder, logbook, events, layerwise=spec.training.is_whole
        )
        controller.weights = scoring.weights
        rows = sum(schedule.sizes[split] for split in logbook.saved_splits)
        try:
            controller.run()
            inference = "layerwise" if controller.is_layerwise else "sampled"
            folder.complete(
                {"run": str(scoring.run), "store": str(staffing.store), "rows": rows, "inference": inference}
            )
        except OSError as error:
            raise GaveUp(f"Could not write to {folder.location}: {error}. Make room there") from None
    events.say(f"Predictions for {counted(rows, 'node')} are in {folder.location}")


def _resolved(place: Location) -> Location:
    return place.resolve() if isinstance(place, Path) else place
