"""A job's identity, which decides whether it may resume a run: its input, its model's code and its settings."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pydantic_core import to_jsonable_python

from raygnn.graph.format.manifest import Manifest
from raygnn.jobs.job import Job
from raygnn.models.code.running import python_version
from raygnn.runs.folder.resuming import CODE, FUNCTIONS, INPUT, PARTITIONS, SCHEDULE_EPOCHS, SHARDS, SOURCES, Identity
from raygnn.sources.stores.request import StoreRequest
from raygnn.spec.defaults.settings import settings_of
from raygnn.spec.job import JobSpec
from raygnn.spec.loading.variables import as_recorded, variables_in

_SAMPLING, _TRIM = "training.sampling", "model.trim"


def identify(job: Job, request: StoreRequest) -> Identity:
    """Return a job's identity. Files count by their content and not by their paths, since submitted jobs move."""
    spec = job.spec
    keys: dict[str, Any] = {INPUT: request.fingerprint, CODE: job.code_fingerprint(), "seed": spec.seed}
    keys[PARTITIONS] = request.partitions or "auto"
    for name in ("task", "model", "training"):
        keys |= {f"{name}.{key}": value for key, value in settings_of(getattr(spec, name)).items()}
    keys |= dict.fromkeys(_hops(spec), "auto") if job.counts_layers else _hops(spec)
    keys |= {
        "task.labels": None,  # These two tables count with the input graph.
        "task.negatives": keys["task.negatives"] | {"hard": None},
    }
    if (schedule := spec.training.lr_schedule).name != "constant":  # Its length may follow from the job's epochs.
        keys["training.lr_schedule"] = schedule.name
        keys[SCHEDULE_EPOCHS], keys["training.lr_schedule.factor"] = schedule.resolved(spec.training.epochs)
    if sources := job.source_fingerprint():
        keys[SOURCES] = sources
    earlier_forms: dict[str, Callable[[Any], bool]] = {INPUT: request.has_input}
    if functions := job.bytecode_fingerprint():  # Byte code can be compared only within one version of Python.
        keys[FUNCTIONS] = f"{python_version()} {functions}"
        earlier_forms[FUNCTIONS] = lambda was: not str(was).startswith(f"{python_version()} ")
    if variables_in(spec.model.args):
        keys["model.args"] = as_recorded(spec.model.args)
        earlier_forms["model.args"] = lambda was: bool(was == to_jsonable_python(spec.model.args, fallback=repr))
    keys.pop("task.rev_edge_types", None)  # It counts with the input graph.
    del keys["training.init_from"]  # Its weights count with the code.
    del keys["training.remote_neighbors"]  # It changes the time taken, and nothing else.
    trainers = spec.resources.trainers
    auto = {SHARDS: trainers.max} if trainers else {}
    return Identity(to_jsonable_python(keys, fallback=repr), auto, earlier_forms=earlier_forms)


def resolved(identity: Identity, job: Job, manifest: Manifest, shards: int, earlier: Mapping[str, Any]) -> Identity:
    """Return the identity with each `auto` replaced by the value that was chosen for it.

    `earlier` has the values that were chosen in the run that this one continues.
    """
    has_weights = any(each.columns.weight for each in manifest.edge_types)
    traits, training = job.traits(manifest), job.spec.training
    needs_uniform = traits and job.spec.model.edge_weight and traits.uses_weights and not traits.is_linear_in_weights
    auto = {**earlier, _SAMPLING: "weighted" if has_weights and not needs_uniform else "uniform"}
    if traits is not None:
        left_open = {
            "model": job.spec.model.model_copy(update={"layers": traits.hops or None}),
            "training": training.model_copy(update={"num_neighbors": None, "eval_num_neighbors": None}),
        }
        auto |= _hops(job.spec.model_copy(update=left_open))
        if (trimming := job.model_config(manifest).trimming) is not None:
            auto.setdefault(_TRIM, trimming.training is not None)
    auto |= {PARTITIONS: manifest.partitions} if job.spec.graph.partitions == "auto" else {}
    auto |= {SHARDS: shards} if job.spec.training.shards == "auto" else {}
    keys = {key: auto.get(key, value) if value == "auto" else value for key, value in identity.keys.items()}
    return replace(identity, keys=keys | {INPUT: manifest.fingerprint}, auto=auto, builder=manifest.builder)


def as_resumed(job: Job, earlier: Identity | None) -> Job:
    """Return the job as it continues the run that has the identity `earlier`."""
    return replace(job, began_trimmed=earlier.auto[_TRIM]) if earlier and _TRIM in earlier.auto else job


def _hops(spec: JobSpec) -> dict[str, Any]:
    return {
        "model.layers": spec.num_layers,
        "training.num_neighbors": spec.num_neighbors,
        "training.eval_num_neighbors": spec.eval_num_neighbors,
    }
