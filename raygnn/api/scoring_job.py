"""The job that predicts with a finished run's model: one of no epochs, put together from the run's records."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors
import yaml

from raygnn.api.jobs import Job, read_job
from raygnn.api.results import Run
from raygnn.graph.manifest import FeatureGroup, Features, Manifest, read_manifest
from raygnn.runs import folder
from raygnn.sources.conforming import Trained, check_columns
from raygnn.sources.stores import StoreRequest
from raygnn.spec.errors import InputError
from raygnn.spec.fields import location
from raygnn.spec.job import JobSpec
from raygnn.storage.folders import Location, open_folder


@dataclass(frozen=True)
class ScoringJob:
    job: Job
    run: Location
    trained: Trained
    weights: bytes
    embeddings: bool
    request: StoreRequest
    id_column: str

    def as_the_models(self, manifest: Manifest) -> Manifest:
        """Refuse a store of other features, and give it the model's classes."""
        groups, trained = manifest.node_types[0].features.groups, self.trained.groups
        check_columns(groups, trained)
        for group, wanted in zip(groups, trained, strict=True):
            is_renamed_file = ".json" in group.name.lower() and ".json" in wanted.name.lower()
            if group.categories != wanted.categories or not (
                is_renamed_file or group.name.lower() == wanted.name.lower()
            ):
                raise InputError(
                    f"graph.store: its feature {group.name} stands in another place, or has other categories, than "
                    "when the model was trained. Give the tables that the store was made from instead"
                )
        return replace(manifest, targets=replace(manifest.targets, classes=self.trained.classes))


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
        if key.partition(".")[0] in ("model", "output"):
            raise InputError(
                f"{key} cannot be set when predicting. The model is the run's. Use --output for the folder"
            )
    settings = folder.read_model_settings(run.path, "built_in", "classes", "features")
    values, weights = _read_records(run.path)
    (groups,) = settings["features"].values()
    trained = Trained([FeatureGroup(**group) for group in groups], settings["classes"])

    values |= {"output": None, "task": {"name": values["task"]["name"]}}
    values["training"] |= {"mode": "sampled", "shards": "auto"}
    values["resources"]["trainers"] = None
    id_column = (values["graph"].get("nodes") or {}).get("id", "id")
    is_own_graph = graph is None and not any(key.startswith("graph") for key in (*keys, *(overrides or ())))
    values["graph"] = (is_own_graph and _training_store(run)) or values["graph"]
    data, folders = None, run._folders
    if graph is not None:
        given = read_job({"graph": graph} if isinstance(graph, Mapping) and "graph" not in graph else graph, None, {})
        data, folders = given.data, (*folders, *given.folders)
        written = _escaped(given.spec.model_dump(mode="json", by_alias=True, exclude_unset=True, fallback=repr))
        values |= {key: written[key] for key in ("graph", "resources") if key in written}
    spec = read_job(values, overrides, keys, in_memory=data).spec

    module = None if settings["built_in"] else Run(run.path, run._module, folders).model
    layerwise = spec.task.inference == "layerwise" or (embeddings and module is None)
    if layerwise and module is not None and (obstacle := _obstacle(module, trained, embeddings)):
        say(f"Predicting by sampling, since the model cannot run layer by layer: {obstacle}.")
        layerwise = False
    job = Job(_without_epochs(spec, layerwise), data, module, folders)
    request = (is_own_graph and _same_input(job, run, say)) or job.store_request(trained)
    id_column = spec.graph.nodes.id if spec.graph.nodes else id_column
    return ScoringJob(job, run.path, trained, weights, embeddings, request, id_column)


def _same_input(job: Job, run: Run, say: Callable[[str], None]) -> StoreRequest | None:
    try:
        request = job.store_request()
    except InputError as error:
        raise InputError(f"The store of {run.path} is gone, so give the graph with --graph. {error}") from None
    if request.fingerprint == run.result["identity"]["the input graph"]:
        return request
    say("The run's store is gone, and its input has changed since. Predicting on the input as it is now.")
    return None


def _read_records(run: Location) -> tuple[dict[str, Any], bytes]:
    place = open_folder(run)
    with place.first_contact():
        text, weights = place.read(folder.SPEC), (place / folder.MODEL).read(folder.WEIGHTS)
    remedy = "is damaged. Restore it, or run the job again with --overwrite"
    try:
        safetensors.deserialize(weights)
    except safetensors.SafetensorError:
        raise InputError(f"{place / folder.MODEL / folder.WEIGHTS} {remedy}") from None
    with suppress(yaml.YAMLError):
        values = yaml.safe_load(text)
        sections = ("graph", "task", "model", "training", "resources")
        if isinstance(values, dict) and all(isinstance(values.get(key), dict) for key in sections):
            return values, weights
    raise InputError(f"{place / folder.SPEC} {remedy}")


def _training_store(run: Run) -> dict[str, Any] | None:
    """Stores in the cache may have been deleted. The graph is then read again from its input."""
    with suppress(InputError):
        store = run.result["graph"]["store"]
        if read_manifest(location(store, Path.cwd())).fingerprint == run.result["identity"]["the input graph"]:
            return _escaped({"store": store})
    return None


def _escaped(value: Any) -> Any:
    """Values that have been expanded once are not to be expanded again."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return value.replace("${", "$${") if isinstance(value, str) else value


def _obstacle(module: Any, trained: Trained, embeddings: bool) -> str | None:
    import torch

    from raygnn.fullgraph.tracing import NotAStack
    from raygnn.fullgraph.trial import make_stack
    from raygnn.learning.networks import Users

    features = Features(trained.groups, "float32", "dense", 0)
    Users(module, len(trained.classes))  # It turns off the layers' caches.
    try:
        make_stack(
            module, features, torch.device("cpu"), checked=True, training=False, repeated=False, embeddings=embeddings
        )
    except NotAStack as reason:
        return str(reason)
    return None


def _without_epochs(spec: JobSpec, layerwise: bool) -> JobSpec:
    training = spec.training.model_copy(update={"epochs": 0, "mode": "full_graph" if layerwise else "sampled"})
    return spec.model_copy(update={"training": training})
