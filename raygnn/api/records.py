"""What a run folder says about its job: the filled-in spec, the job's identity, and the model's settings."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from raygnn.api.jobs import Job
from raygnn.graph.manifest import Manifest
from raygnn.learning.recipe import Recipe
from raygnn.planning.plan import Layout
from raygnn.spec.job import JobSpec
from raygnn.storage.folders import Location


def resolved_spec(job: Job, store: Location, layout: Layout, output: Location) -> dict[str, Any]:
    """Fill in all that decides the result. What is chosen node by node stays `auto`."""
    values = filled_in(job.spec)
    if job.data is not None:
        values["graph"] = {"store": str(store)}
    values["graph"]["partitions"] = layout.partitions
    values["training"]["shards"] = layout.shards
    values["resources"]["trainers"] = values["resources"]["trainers"] or {"min": 1, "max": layout.shards}
    return values | {"output": str(output)}


def filled_in(spec: JobSpec) -> dict[str, Any]:
    """The spec with the defaults that need no cluster."""
    values = spec.to_dict()
    values["model"]["layers"] = spec.num_layers
    values["training"] |= {"num_neighbors": spec.num_neighbors, "eval_num_neighbors": spec.eval_num_neighbors}
    return values


def identity(values: Mapping[str, Any], graph: str, model: str | None) -> dict[str, Any]:
    """What tells one job from another. The input counts by its fingerprint, since submitted jobs move."""
    keys = {"the input graph": graph, "the model's code or weights": model, "seed": values["seed"]}
    keys["graph.partitions"] = values["graph"]["partitions"]
    for section in ("task", "model", "training"):
        keys |= {f"{section}.{key}": value for key, value in values[section].items()}
    del keys["training.remote_neighbors"]  # It changes the time taken, and nothing else.
    return keys


def model_settings(recipe: Recipe, manifest: Manifest, job: Job) -> dict[str, Any]:
    spec = job.spec
    return {
        "import": recipe.import_path,
        "args": recipe.args,
        "folders": [] if recipe.built_in else list(map(str, job.folders)),
        "built_in": recipe.built_in,
        "task": spec.task.name,
        "num_neighbors": spec.eval_num_neighbors,
        "classes": manifest.targets.classes,
        "features": {t.name: [asdict(group) for group in t.features.groups] for t in manifest.node_types},
    }
