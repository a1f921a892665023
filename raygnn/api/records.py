"""What a run folder says about its job: the filled-in spec and the model's settings."""

from dataclasses import asdict
from typing import Any

from raygnn.api.jobs import Job
from raygnn.planning.plan import Layout
from raygnn.sources.trained import Trained
from raygnn.spec.inputs import has_tables_in_memory
from raygnn.spec.job import JobSpec
from raygnn.storage.folders import Location
from raygnn.training.messages import TrainerSetup


def resolved_spec(job: Job, store: Location, layout: Layout, output: Location) -> dict[str, Any]:
    """Fill in all that decides the result. What is chosen node by node stays `auto`."""
    values = filled_in(job.spec)
    if job.data is not None or has_tables_in_memory(job.spec.graph, job.spec.task):
        values["graph"], values["task"]["labels"], values["task"]["negatives"]["hard"] = (
            {"store": str(store)},
            None,
            None,
        )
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


def model_settings(setup: TrainerSetup, job: Job) -> dict[str, Any]:
    spec, recipe = job.spec, setup.recipe
    return {
        "import": recipe.import_path,
        "args": recipe.args,
        "folders": [] if recipe.built_in else list(map(str, job.folders)),
        "code": job.code_record().to_json(),
        "built_in": recipe.built_in,
        "task": spec.task.name,
        "decoder": spec.task.decoder,
        "num_neighbors": spec.eval_num_neighbors,
        "classes": setup.manifest.targets.classes,
        "wiring": asdict(setup.wiring),
        "graph": asdict(Trained.of(setup.manifest)),
    }
