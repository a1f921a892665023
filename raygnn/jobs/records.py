"""Builds the records of a job that its run folder keeps: spec.yaml and model.json."""

from typing import Any

from pydantic_core import to_jsonable_python

from raygnn.jobs.job import Job
from raygnn.planning.placement.layout import Layout
from raygnn.runs.folder.saved_model import MODEL_SCHEMA
from raygnn.sources.conventions import conventions_of
from raygnn.sources.trained import TrainedGraph
from raygnn.spec.inputs import has_tables_in_memory
from raygnn.spec.loading.variables import as_recorded, as_written
from raygnn.storage.folders import Location
from raygnn.training.messages import TrainerSetup


def resolved_spec(job: Job, store: Location, layout: Layout, output: Location) -> dict[str, Any]:
    """Return the values for spec.yaml: the job with every setting that decides its result filled in.

    Settings that are chosen separately for each cluster node stay `auto`.
    """
    spec, values = job.spec, job.spec.to_dict()
    del values["callbacks"], values["tune"]  # They do not decide the result, and their arguments may be secrets.
    values["model"]["layers"] = spec.num_layers
    if spec.num_layers:
        values["training"] |= {"num_neighbors": spec.num_neighbors, "eval_num_neighbors": spec.eval_num_neighbors}
    if job.data is not None or has_tables_in_memory(job.spec.graph, job.spec.task):
        values["graph"] = {"store": str(store), "static": spec.graph.static}
        values["task"]["labels"] = values["task"]["negatives"]["hard"] = None
    values["graph"]["partitions"] = layout.partitions
    values["training"]["shards"] = layout.shards
    values["resources"]["trainers"] = values["resources"]["trainers"] or {"min": 1, "max": layout.shards}
    values = as_written(values | {"output": str(output)})
    values["model"]["args"] = _plain(as_written(spec.model.args))
    if spec.graph.pyg is not None and "pyg" in values["graph"]:
        values["graph"]["pyg"] |= _plain(
            as_written({"args": spec.graph.pyg.args, "transforms": spec.graph.pyg.transforms})
        )
    return dict(values)


def _plain(value: Any) -> Any:
    return to_jsonable_python(value, fallback=repr)


def model_settings(setup: TrainerSetup, job: Job, positive: Any) -> dict[str, Any]:
    """Return the values for model.json: how to build the model again, and the graph that it was trained on."""
    spec, model_config = job.spec, setup.model_config
    return {
        "import": model_config.import_path,
        "args": model_config.args and model_config.args | as_recorded(spec.model.args),
        "folders": [] if model_config.built_in else list(map(str, job.folders)),
        "code": job.code_record().to_json(),
        "built_in": model_config.built_in,
        "task": spec.task.name,
        "decoder": spec.task.decoder,
        "temperature": spec.task.temperature if spec.task.decoder == "cosine" else None,
        "edge_age": spec.model.edge_age,
        "pair_history": spec.task.pair_history,
        "num_neighbors": spec.eval_num_neighbors,
        "classes": setup.manifest.targets.classes,
        "positive": positive,
        "context": setup.schedule.context,
        "stored_sum": setup.schedule.stored_sum,
        "conventions": conventions_of(job.warm_start.graph if job.warm_start else spec.graph, setup.manifest),
        "wiring": MODEL_SCHEMA.dump(setup.dims),
        "graph": MODEL_SCHEMA.dump(TrainedGraph.of(setup.manifest)),
    }
