"""The job that predicts with a finished run's model: one of no epochs, put together from the run's records."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from raygnn.api.jobs import Job, as_overrides, read_job
from raygnn.api.results import Run
from raygnn.api.trust import is_outside
from raygnn.graph.manifest_file import read_manifest
from raygnn.graph.store_files import open_store
from raygnn.learning.code.running import RunningCode
from raygnn.learning.wiring import Wiring
from raygnn.runs import folder
from raygnn.runs.resuming import INPUT
from raygnn.runs.saved_model import DAMAGED, SavedModel
from raygnn.sources.store_cache import is_cached
from raygnn.sources.stores import StoreRequest
from raygnn.spec.errors import InputError
from raygnn.spec.fields import location
from raygnn.spec.graph import Graph
from raygnn.spec.job import JobSpec
from raygnn.spec.loading import load_section
from raygnn.spec.variables import as_written, changing_text, literal
from raygnn.storage.folders import Location, open_folder

_PART_OF_THE_MODEL = ("name", "target", "transform", "decoder")


@dataclass(frozen=True)
class ScoringJob:
    job: Job
    run: Location
    model: SavedModel
    embeddings: bool
    request: StoreRequest
    graph: Graph
    """As the user gave it, for the names of its columns."""


def read_scoring_job(
    run: Run,
    graph: Any,
    overrides: Mapping[str, Any] | None,
    keys: Mapping[str, Any],
    *,
    embeddings: bool,
    say: Callable[[str], None],
) -> ScoringJob:
    run._require_success("model")
    for key in (*keys, *(overrides or ())):
        if key.partition(".")[0] in ("model", "output") or key in [f"task.{each}" for each in _PART_OF_THE_MODEL]:
            raise InputError(
                f"{key} cannot be set when predicting. The model is the run's. Use --output for the folder"
            )
    values, model = _read_spec(run.path), SavedModel.read(run.path)
    trained = model.trained
    task = {key: value for key, value in values["task"].items() if key in _PART_OF_THE_MODEL}
    task["positive"] = changing_text(model.settings.get("positive"), literal)
    own_tables = {key: values["task"][key] for key in ("labels", "negatives") if key in values["task"]}
    values |= {"output": None, "task": task}
    values["training"] |= {"mode": "sampled", "shards": "auto", "init_from": None}
    values["resources"]["trainers"] = None
    described, store = values["graph"], None
    is_own_graph = graph is None and not any(key.startswith("graph") for key in (*keys, *(overrides or ())))
    if is_own_graph and (store := _training_store(run)):
        values["graph"] = store
    elif graph is None:
        values["task"] |= own_tables if is_own_graph else {"labels": own_tables.get("labels")}
    data, folders = None, run._caller.folders
    if graph is not None:
        given = read_job({"graph": graph} if isinstance(graph, Mapping) and "graph" not in graph else graph, None, {})
        data, folders = given.data, (*folders, *given.folders)
        written = as_written(given.spec.model_dump(by_alias=True, exclude_unset=True))
        values |= {key: written[key] for key in ("graph", "resources") if key in written}
        values["task"]["labels"] = written.get("task", {}).get("labels")
    values["graph"].pop("keep_partitions", None)
    spec = read_job(values, overrides, keys, in_memory=data).spec
    if graph is None and "graph.pyg" not in {*as_overrides(keys), *(overrides or ())}:
        run._caller.check_dataset(spec.graph.pyg if described.get("pyg") else None, run.path)
    if bool(model.settings["built_in"]) != (spec.model.import_path is None):
        raise InputError(f"{open_folder(run.path) / folder.SPEC} names another model than model.json, so one {DAMAGED}")

    module = None if model.settings["built_in"] else Run(run.path, replace(run._caller, folders=folders)).model
    layerwise, embeddings = (
        spec.task.inference != "sampled" and not trained.is_timed,
        embeddings and not spec.task.on_edges,
    )
    if layerwise and module is not None and (obstacle := _obstacle(module, model.wiring, embeddings)):
        say(f"Predicting by sampling, since the model cannot run layer by layer: {obstacle}.")
        layerwise = False
    job = Job(_without_epochs(spec, layerwise), data, module, folders, known_code=_code_of(module, folders, run.path))
    request = (is_own_graph and _same_input(job, run, say)) or job.store_request(trained)
    tables = load_section(Graph, described, "graph") if store else spec.graph
    return ScoringJob(job, run.path, model, embeddings, request, tables)


def _code_of(module: Any, folders: tuple[Path, ...], run: Location) -> RunningCode | None:
    """The source that goes to the trainers. The current folder may be the run's, whose files must not."""
    return (
        None if module is None else RunningCode.of(module, type(module).__module__, folders, partial(is_outside, run))
    )


def _same_input(job: Job, run: Run, say: Callable[[str], None]) -> StoreRequest | None:
    try:
        request = job.store_request()
    except InputError as error:
        raise InputError(f"The store of {run.path} is gone, so give the graph with --graph. {error}") from None
    if request.has_input(run.result["identity"][INPUT]):
        return request
    say(
        "The run's store is gone, and cannot be built as it was: its input has changed, or the run began from another. "
        "Predicting on the input as it is now, without splits."
    )
    return None


def _read_spec(run: Location) -> dict[str, Any]:
    place = open_folder(run)
    with place.first_contact():
        text = place.read(folder.SPEC)
    with suppress(yaml.YAMLError):
        values = yaml.safe_load(text)
        sections = ("graph", "task", "model", "training", "resources")
        if isinstance(values, dict) and all(isinstance(values.get(key), dict) for key in sections):
            return changing_text(values, literal) | {"graph": _with_dataset(values["graph"])}
    raise InputError(f"{place / folder.SPEC} {DAMAGED}")


def _with_dataset(graph: dict[str, Any]) -> dict[str, Any]:
    """A run's files may not read the caller's variables. Only a dataset's arguments do, and loading one needs trust."""
    return {key: value if key == "pyg" else changing_text(value, literal) for key, value in graph.items()}


def _training_store(run: Run) -> dict[str, Any] | None:
    """Stores in the cache may have been deleted or damaged. The graph is then read again from its input."""
    with suppress(InputError):
        store = location(run.result["graph"]["store"], Path.cwd())
        if read_manifest(store).fingerprint == run.result["identity"][INPUT]:
            if is_cached(store):
                open_store(store).close()
            return {"store": as_written(str(store))}
    return None


def _obstacle(module: Any, wiring: Wiring, embeddings: bool) -> str | None:
    import torch

    from raygnn.fullgraph.replay import Replay
    from raygnn.fullgraph.tracing import NotAStack
    from raygnn.fullgraph.trial import make_stack
    from raygnn.learning.users_network import Users
    from raygnn.training.replayed import needs_replay

    network, cpu = Users(module, wiring), torch.device("cpu")
    try:
        if needs_replay(network):
            Replay(network, cpu, checked=True, embeddings=embeddings)
        else:
            make_stack(
                module, wiring.inputs(), cpu, checked=True, training=False, repeated=False, embeddings=embeddings
            )
    except NotAStack as reason:
        return str(reason)
    return None


def _without_epochs(spec: JobSpec, layerwise: bool) -> JobSpec:
    training = spec.training.model_copy(update={"epochs": 0, "mode": "full_graph" if layerwise else "sampled"})
    return spec.model_copy(update={"training": training})
