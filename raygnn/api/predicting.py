"""`raygnn.predict`: batch inference with a trained model."""

import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raygnn.graph.format.manifest import SPLITS, Manifest
from raygnn.jobs.execution import unwinding_on_sigterm
from raygnn.jobs.interrupts import brief_interrupts
from raygnn.jobs.prediction.job import ScoringJob, read_scoring_job
from raygnn.jobs.prediction.requests import Request
from raygnn.jobs.saved.run import Run, load_run
from raygnn.reporting.displays import open_display
from raygnn.runs.folder.scoring_folder import ScoringFolder
from raygnn.runs.history import History
from raygnn.runs.progress_tracker import ProgressTracker
from raygnn.runtime.backend import Backend, backend_for
from raygnn.sampling.schedule.steps import Schedule
from raygnn.spec.errors import InputError, counted, listing
from raygnn.spec.fields import given_location
from raygnn.storage.failures import giving_up
from raygnn.storage.folders import Location
from raygnn.telemetry.events import EventLog
from raygnn.training.messages import TrainerSetup

if TYPE_CHECKING:
    from raygnn.jobs.saved.predictions import Predictions


@brief_interrupts()
def predict(
    run: "Run | str | os.PathLike[str]",
    /,
    *,
    output: str | os.PathLike[str],
    graph: Any = None,
    seeds: str | os.PathLike[str] | Iterable[Any] | None = None,
    pairs: Any = None,
    top_k: int | None = None,
    embeddings: bool = False,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
    **keys: Any,
) -> "Predictions":
    """Predict with a run's model, and write the predictions as Parquet files. The run is never changed.

    ```python
    table = raygnn.predict("runs/first", output="scores", seeds=[7, 12]).to_pandas()
    ```

    Args:
        run: A `Run`, or its folder. If it has not finished, its best model so far is used.
        output: The folder or URI for the predictions. Its `_SUCCESS` is written last.
        graph: A new graph with the same features: a job, the `graph` section of one, or a PyG `Data` object.
            Its labels are not read. By default it is the graph that the model was trained on.
        seeds: Predict only for these nodes, or for the edges from them. Give their ids, or a file of ids.
        pairs: For a task on edges, the pairs to score instead: a table's file, a DataFrame, or tuples of ids.
        top_k: For link prediction, recommend this many new targets for each of `seeds`, or for every node.
        embeddings: Write each node's embedding too.
        overrides: As for `train`, as are `keys`, such as `resources`.
        overwrite: Replace finished predictions at `output`.
        trust_code: As for `load_run`. A `Run` that was opened with it, or that `train` returned, does not need it.

    Returns:
        A reader of the files at `output`.
    """
    from raygnn.jobs.saved.predictions import Predictions

    run = run if isinstance(run, Run) else load_run(run)
    run = Run(run.path, replace(run._caller, trusts_code=True)) if trust_code else run
    place = given_location(output, "output")
    if f"{_resolved(place)}/".startswith(f"{_resolved(run.path)}/"):
        raise InputError(f"output: {place} is inside the run, which predicting never changes. Choose another folder")
    with open_display() as display, unwinding_on_sigterm():
        events = EventLog(display.show)
        with ScoringFolder(place, overwrite=overwrite, events=events) as folder:
            scoring = read_scoring_job(
                run, graph, overrides, keys, embeddings=embeddings, recommends=top_k is not None, say=events.say
            )
            backend = backend_for(scoring.job.spec.resources)
            with closing(scoring.job.datasets), backend.booting():
                request = Request.read(scoring, seeds, pairs, top_k, events.say)
                _score(scoring, request, embeddings and scoring.job.spec.task.on_edges, backend, folder, events)
    return Predictions(place)


def _score(
    scoring: ScoringJob,
    request: Request,
    all_embeddings: bool,
    backend: Backend,
    folder: ScoringFolder,
    events: EventLog,
) -> None:
    from raygnn.control.prediction import SavedModelController
    from raygnn.jobs.session import JobSession, WorkerSetup

    job, spec = scoring.job, scoring.job.spec
    wanted = request.splits(spec.task.predict)
    predict = [*wanted, *["embeddings"] * all_embeddings]
    by_batch = "context" not in scoring.model.settings and request.asks_for_all

    def set_up_workers(store: Location, stored: Manifest) -> WorkerSetup:
        manifest = scoring.model.trained.adapt_manifest(stored)
        if not scoring.is_own_input:
            scoring.trained_on.check(scoring.graph, store, manifest, learns=False)
        narrow = request.resolve(store, manifest, spec.task.predict, scoring.model.dims.learned, events.say)
        sizes, splits = narrow(Schedule.of(spec, manifest, 1)).sizes, SPLITS if "all" in predict else wanted
        if "embeddings" not in predict and not any(sizes[split] for split in splits):
            raise InputError(
                f"task.predict: no wanted seed is in {listing(splits)}. A new graph has no splits. Use all"
            )

        def setup_for(shards: int) -> TrainerSetup:
            setup = job.setup(manifest, shards)
            objective = replace(setup.objective, top_k=request.top_k(manifest))
            schedule = replace(narrow(setup.schedule), context=scoring.context, predicts_by_batch=by_batch)
            return replace(setup, schedule=schedule, objective=objective, embeddings=scoring.embeddings)

        return WorkerSetup(manifest, setup_for)

    with JobSession(
        job, scoring.request, backend, events, folder.predictions, set_up_workers=set_up_workers
    ) as session:
        folder.claim()
        session.start()
        schedule, objective = session.pool.factories.setup.schedule, session.pool.factories.setup.objective
        evaluator = job.evaluator(session.manifest)
        if spec.task.positive is None:  # The run named no class, so `score` is the predicted class's.
            evaluator = replace(evaluator, positive=None)
        tracker = ProgressTracker(History(), schedule, evaluator, None, predict, events)
        controller = SavedModelController(
            session.pool, session.poll_cluster, folder, tracker, scoring.model, events, layerwise=session.is_layerwise
        )
        rows = sum(schedule.sizes[split] for split in tracker.saved_splits if split in SPLITS)
        with giving_up("The job could not go on"):
            controller.run()
            inference = "layerwise" if controller.is_layerwise else "sampled"
            folder.complete(
                {"run": str(scoring.trained_on.run), "store": str(session.store), "rows": rows, "inference": inference}
            )
    noun = "pair" if spec.task.on_edges and not objective.top_k else "node"
    relations = len(session.manifest.target_relations) if objective.top_k else 1
    events.say(f"Predictions for {counted(rows // relations, noun)} are in {folder.location}")


def _resolved(place: Location) -> Location:
    return place.resolve() if isinstance(place, Path) else place
