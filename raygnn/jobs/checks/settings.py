"""Checks that a job's settings fit its graph. This runs once there is a store, and before any actor starts."""

import numpy as np

from raygnn.graph.format.manifest import Manifest
from raygnn.graph.format.schema import short_names
from raygnn.jobs.checks.model import check_model
from raygnn.jobs.checks.optimizer import check_optimizer
from raygnn.jobs.checks.times import check_ages, check_times, notes_on_times
from raygnn.jobs.job import Job
from raygnn.planning.memory.device_graph import obstacle_to_device
from raygnn.planning.stored_sum import obstacle_to_stored_sum
from raygnn.sampling.samplers.base import sampler_named
from raygnn.spec.errors import InputError, counted, listing
from raygnn.training.messages import TrainerSetup


def check_fit(job: Job, manifest: Manifest, *, resumes: bool = False) -> list[str]:
    """Raise if the job's settings do not fit its graph. Otherwise return notes on how the graph will be used.

    A run that `resumes` keeps the model and the labels that it began with, whichever release checked them.
    """
    check_ages(job.spec, manifest)
    job = job.fitted(manifest)
    spec, setup, targets = job.spec, job.setup(manifest, 1), manifest.targets
    schedule, dims, sampler = setup.schedule, setup.dims, sampler_named(spec.training.sampling)
    is_new = spec.training.epochs and not resumes
    job.evaluator(manifest)
    if is_new:
        check_times(spec, manifest)
    if job.warm_start is not None:
        job.warm_start.check(setup, manifest)
    elif is_new:
        setup.objective.task.check_labels()
    column = sampler.column if sampler.requires_column else None
    if column and not any(getattr(each.columns, column) for each in manifest.edge_types):
        raise InputError(
            f"training.sampling: {sampler.name} needs edges with a {column}. Name that column for one of: "
            f"{listing(short_names(manifest.edge_names))}"
        )
    setup.objective.task.check_options(spec.task, schedule)
    if spec.training.is_full_graph and spec.training.epochs and (obstacle := _obstacle_to_full_graph(setup)):
        raise InputError(f"training.mode: full_graph does not train {obstacle}. Set it to sampled{dims.joining_advice}")
    samples_on_device = spec.resources.graph_on == "device" and not spec.training.is_full_graph
    if samples_on_device and (obstacle := obstacle_to_device(manifest, schedule)):
        key = "graph.relations to types" if any(dims.edge_relations) else "training.sampling to uniform"
        other = f", or set {key}" if schedule.num_neighbors and not manifest.is_timed else ""
        raise InputError(
            f"resources.graph_on: device is for uniform and labor sampling, and {obstacle}. Set it to auto{other}"
        )
    notes = [
        f"{f'The type {name!r}' if dims.is_named else 'Each node'} gets learned embeddings of width {width}."
        for name, width in zip(dims.node_types, dims.learned, strict=True)
        if width and spec.training.epochs
    ]
    if spec.training.epochs:
        notes += check_optimizer(job, setup)
    if is_new:
        notes += check_model(job, setup) + _notes_on_relations(manifest) * bool(schedule.num_neighbors)
        if len(manifest.target_relations) > 1 and targets.holds_out_edges and spec.task.decoder in ("dot", "cosine"):
            notes.append(
                f"The {spec.task.decoder} decoder gives a pair the same score in every relation. To tell them apart, "
                "set task.decoder to distmult, complex or transe."
            )
    *inner, last = (np.max(hop) for hop in schedule.num_neighbors or [0])
    reason = obstacle_to_stored_sum(spec, manifest, schedule, setup.model_config)
    if is_new and reason and last < 0 <= max(inner, default=-1):
        notes.append(f"Each batch reads every edge of its last hop. There is no stored sum, since {reason}.")
    if spec.task.ranking and spec.training.epochs and not targets.can_rank:
        notes.append("Links are not ranked, since some held-out ones are earlier than training ones. Split by time.")
    return notes + notes_on_times(manifest)


def _notes_on_relations(manifest: Manifest) -> list[str]:
    return [
        f"{kind.name!r} is one edge type with a column of {counted(len(kind.columns.relations), 'relation')}, so a "
        "fan-out counts the edges of them all. graph.relations: types gives each a type and a fan-out of its own."
        for at, kind in enumerate(manifest.edge_types)
        if kind.columns.relations and (kind.reverse is None or kind.reverse >= at)
    ]


def _obstacle_to_full_graph(setup: TrainerSetup) -> str | None:
    """Return what `full_graph` mode cannot train in this job, as words for an error message, or None."""
    manifest, dims, model = setup.manifest, setup.dims, setup.model_config.homogeneous
    joins_types, name = model is not None and model.joins_types, setup.model_config.built_in or "your own model"
    obstacles = {
        f"{name} on graphs of several types": not (dims.is_homogeneous or joins_types),
        f"{name}{' with edge features' * any(dims.edge_features)}": setup.model_config.is_typed,
        "on seeds with times": manifest.is_timed
        or (manifest.targets.time and not manifest.targets.edges and manifest.dimensions.seeds != manifest.nodes),
    }
    return next((what for what, is_there in obstacles.items() if is_there), None)
