"""Build the job that predicts with a finished run's model. It is the run's own job, with zero epochs."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from raygnn.jobs.checks.inference import predicts_layerwise
from raygnn.jobs.job import Job, as_overrides, read_job
from raygnn.jobs.saved.run import Run
from raygnn.jobs.saved.trained_graph import TrainedGraph, read_spec
from raygnn.jobs.saved.trust import is_outside
from raygnn.models.code.running import RunningCode
from raygnn.runs.folder import run_folder
from raygnn.runs.folder.resuming import INPUT
from raygnn.runs.folder.saved_model import DAMAGED, SavedModel
from raygnn.sources.stores.request import StoreRequest
from raygnn.spec.defaults.first_release import with_first_defaults, without_first_defaults
from raygnn.spec.errors import InputError
from raygnn.spec.fields import Section
from raygnn.spec.graph import Graph, Split
from raygnn.spec.job import JobSpec, Training
from raygnn.spec.loading.loader import load_section
from raygnn.spec.loading.variables import as_written, changing_text, literal
from raygnn.spec.model import Model
from raygnn.spec.task import Negatives
from raygnn.storage.folders import Location
from raygnn.storage.locations import open_folder

_Section = TypeVar("_Section", bound=Section)
_PART_OF_THE_MODEL = ("name", "target", "transform", "decoder", "temperature", "history", "pair_history")


@dataclass(frozen=True)
class ScoringJob:
    """A prediction job, with what it needs to know of the run that trained its model."""

    job: Job
    trained_on: TrainedGraph
    embeddings: bool
    """Whether a task on nodes writes each seed's embedding beside its scores."""
    request: StoreRequest
    graph: Graph
    """The `graph` section as the user gave it, for the names of its columns."""
    is_own_input: bool
    """Whether the graph is the one that the run trained on."""
    context: int
    """How many nodes a training shard of the run started from: its `Schedule.context`."""

    @property
    def model(self) -> SavedModel:
        return self.trained_on.model


def read_scoring_job(
    run: Run,
    graph: Any,
    overrides: Mapping[str, Any] | None,
    keys: Mapping[str, Any],
    *,
    embeddings: bool,
    recommends: bool,
    say: Callable[[str], None],
) -> ScoringJob:
    """Build a prediction job from a run's records and the arguments of `predict`.

    `graph` is a new graph, or None for the run's own. `recommends` says that the top k links are asked for.
    """
    if "callbacks" in keys or any(key.startswith("callbacks") for key in overrides or ()):
        raise InputError("callbacks are called with the steps and epochs of training, and predicting has none")
    run._look_again()
    model = SavedModel.read(run.path, run.result)
    if model.so_far is not None:
        say(str(model.so_far))
        model.hold()
    changed = {*as_overrides(keys), *(overrides or ())}
    for key in (*keys, *changed):
        if key.partition(".")[0] in ("model", "output") or key in [f"task.{each}" for each in _PART_OF_THE_MODEL]:
            raise InputError(
                f"{key} cannot be set when predicting. The model is the run's. Use --output for the folder"
            )
    recorded, trained_on = read_spec(run.path), TrainedGraph(run.path, run.result, model)
    is_own_input = graph is None and not any(key.startswith("graph") for key in changed)
    store = trained_on.store if is_own_input else None
    values, data, folders = _values(recorded, model), None, run._caller.folders
    read_sent = run._caller.read_job if graph is None and store is None else None
    if store is not None:
        values["graph"] = {"store": as_written(str(store[0]))}
    elif graph is None and read_sent is None:
        values["task"]["labels"] = recorded["task"].get("labels")
    else:
        graph = {"graph": graph} if isinstance(graph, Mapping) and "graph" not in graph else graph
        given = read_sent() if read_sent else read_job(graph, None, {})
        data, folders = given.data, (*folders, *given.folders)
        written = as_written(given.spec.model_dump(by_alias=True, exclude_unset=True))
        values |= {key: written[key] for key in ("graph", "resources") if key in written}
        values["task"]["labels"] = written.get("task", {}).get("labels")
    values["graph"].pop("keep_partitions", None)
    if any(key.startswith("training.num_neighbors") for key in changed):  # spec.yaml has the other filled in.
        values["training"]["eval_num_neighbors"] = None
    if not (model.settings["built_in"] or model.settings.get("stored_sum")):
        values["training"]["stored_sum"] = False  # Its training may have ruled that out, as dropout on `x` does.
    spec = read_job(values, overrides, keys, in_memory=data).spec
    if graph is None and read_sent is None and "graph.pyg" not in changed:
        run._caller.check_dataset(spec.graph.pyg if recorded["graph"].get("pyg") else None, run.path)
    if bool(model.settings["built_in"]) != (spec.model.import_path is None):
        raise InputError(
            f"{open_folder(run.path) / run_folder.SPEC} names another model than model.json, so one {DAMAGED}"
        )

    tables = load_section(Graph, recorded["graph"], "graph") if store else spec.graph
    alike = trained_on.read_alike(spec.graph, learns=False)
    spec = (with_first_defaults(spec) if trained_on.has_first_defaults else spec).model_copy(update={"graph": alike})
    module = None if model.settings["built_in"] else Run(run.path, replace(run._caller, folders=folders)).model
    job = Job(_without_epochs(spec, True), data, module, folders, known_code=_code_of(module, folders, run.path))
    job = replace(job, has_first_defaults=trained_on.has_first_defaults)
    embeddings, method = embeddings and not spec.task.on_edges, run.result.get("inference")
    is_layerwise = predicts_layerwise(job, model, method or recorded["task"].get("inference"), changed, embeddings, say)
    job = job.with_spec(_without_epochs(spec, is_layerwise))

    request = None
    if is_own_input and store is None:
        request = _rebuilding(job, recorded, trained_on)
    elif not (is_own_input or recommends) and spec.task.holds_out_edges and alike.store is None:
        with suppress(InputError):
            request, is_own_input = _rebuilding(job, recorded, trained_on), True
            if spec.task.history == "train":
                say("This is the run's own input, so its held-out links carry no messages, as in the run.")
    if (context := model.settings.get("context")) is None:
        context = 0 if module is None else _seeds_per_shard(recorded, trained_on)
    request = request or job.store_request(model.trained)
    return ScoringJob(job, trained_on, embeddings, request, tables, is_own_input, context)


def _seeds_per_shard(recorded: Mapping[str, Any], trained_on: TrainedGraph) -> int:
    """Return how many seeds a shard of the run had, for a model.json that has no `context`."""
    training = load_section(Training, {key: recorded["training"][key] for key in ("batch_size", "shards")}, "training")
    seeds = trained_on.store[1].targets.size("train") if trained_on.store else training.batch_size
    return min(seeds, training.batch_size) // (1 if training.shards == "auto" else training.shards)


def _values(recorded: Mapping[str, Any], model: SavedModel) -> dict[str, Any]:
    """Return the run's spec.yaml without what only training needs."""
    task = {key: value for key, value in recorded["task"].items() if key in (*_PART_OF_THE_MODEL, "rev_edge_types")}
    return {
        **recorded,
        "graph": dict(recorded["graph"]),
        "task": task | {"positive": changing_text(model.settings.get("positive"), literal)},
        "training": recorded["training"] | {"mode": "sampled", "shards": "auto", "init_from": None},
        "resources": recorded["resources"] | {"trainers": None},
        "output": None,
    }


def _code_of(module: Any, folders: tuple[Path, ...], run: Location) -> RunningCode | None:
    """Return the model's source code, to ship to the trainers.

    Files in the run folder are never shipped, even if it is the current folder.
    """
    return (
        None if module is None else RunningCode.of(module, type(module).__module__, folders, partial(is_outside, run))
    )


def _rebuilding(job: Job, recorded: Mapping[str, Any], trained_on: TrainedGraph) -> StoreRequest:
    """Return a request that rebuilds the run's store, with the same splits. Raise if the input is not the run's."""
    spec, run = job.spec, trained_on.run
    try:
        known = None if spec.graph.store else trained_on.conventions.get("split")
        split = _section(Split, known, "graph.split") or spec.graph.split
        graph = spec.graph.model_copy(update={"split": split})
        negatives = _section(Negatives, recorded["task"].get("negatives"), "task.negatives") or Negatives()
        task = spec.task.model_copy(update={"negatives": negatives})
        init_from = recorded["training"].get("init_from")
        changes = {
            "graph": graph.model_copy(update={"keep_partitions": bool(recorded["graph"].get("keep_partitions"))}),
            "task": task,
            "training": _section(Training, {"init_from": init_from}, "training"),
        }
        begun = spec.model_copy(update=changes)
        jobs = [replace(job, spec=each) for each in (begun, without_first_defaults(begun))]
        # A function that makes a model is offered relations as sage is, though its module may not take them.
        jobs.append(replace(job, spec=begun.model_copy(update={"model": Model.model_validate({})}), module=None))
        if not any(trained_on.model.dims.edge_relations):  # Its fan-outs, too, may have ruled a column out.
            as_types = begun.graph.model_copy(update={"relations": "types"})
            jobs += [replace(each, spec=each.spec.model_copy(update={"graph": as_types})) for each in jobs[::2]]
        requests = (each.store_request() for each in jobs)
        is_same = any(each.has_input(trained_on.result["identity"][INPUT]) for each in requests)
    except InputError as error:
        raise InputError(f"The store of {run} is gone, so give the graph with --graph. {error}") from None
    if not is_same:
        raise InputError(
            f"The store of {run} is gone, and its input has changed since. To predict on the input as it is now, give "
            "its job with --graph (graph= in Python)"
        )
    return StoreRequest(graph, task, job.data, workers=job.store_workers(), trained=trained_on.model.trained)


def _section(kind: type[_Section], values: Any, key: str) -> _Section | None:
    return None if values is None else load_section(kind, values, key)


def _without_epochs(spec: JobSpec, layerwise: bool) -> JobSpec:
    """Return the spec with no training, and with layer-wise or sampled inference."""
    training = spec.training.model_copy(update={"epochs": 0, "mode": "full_graph" if layerwise else "sampled"})
    task = spec.task.model_copy(update={"inference": "layerwise" if layerwise else "sampled"})
    return spec.model_copy(update={"training": training, "task": task})
