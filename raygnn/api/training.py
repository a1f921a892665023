"""`raygnn.train`: check the job, get its store and its cluster, run it, and record the result."""

import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from raygnn.api.jobs import Job, read_job
from raygnn.api.results import Run
from raygnn.graph.manifest import Manifest
from raygnn.graph.store import describe
from raygnn.learning.recipe import Recipe
from raygnn.planning.placement import Plan, place
from raygnn.runs.events import EventLog
from raygnn.runs.folder import EVENTS, PREDICTIONS, RunFolder, check_output, new_run_path, read_result
from raygnn.runs.progress import Display, describe_metrics
from raygnn.sampling.schedule import Schedule
from raygnn.spec.errors import RunError, counted
from raygnn.spec.job import JobSpec
from raygnn.training.messages import TrainerSetup


def train(
    job: Any = None, /, *, overrides: Mapping[str, Any] | None = None, overwrite: bool = False, **keys: Any
) -> Run:
    """Train a model on Ray, and return the finished run.

    Args:
        job: A job file's path, a dict, a `JobSpec`, or a PyG `Data` object to train on.
        overrides: Values by dotted key, such as `{"training.epochs": 3}`.
        overwrite: Replace a finished run at `output`. Otherwise the same job returns that run, and any other
            is refused.
        keys: The spec's top-level keys, merged into the job. `model` may also be a torch module with
            `forward(x, edge_index)`; it is copied, not changed.

    Raises:
        InputError: The job or its data has a mistake.
        RunError: The run could not finish.
    """
    checked = read_job(job, overrides, keys)
    with Display() as display:
        path = _Execution(checked, overwrite, EventLog(display.show)).run()
    return Run(path, checked.module, checked.folders)


class _Execution:
    def __init__(self, job: Job, overwrite: bool, events: EventLog) -> None:
        self._job, self._spec, self._events = job, job.spec, events
        self._started = time.monotonic()
        output = self._spec.output or new_run_path(self._spec.name)
        check_output(output, "output")
        self._user_model, self._request = job.user_model(), job.store_request()
        self._fingerprints = {
            "the input graph": self._request.fingerprint,
            "the model's code or weights": self._user_model and self._user_model.fingerprint(),
        }
        self._folder = RunFolder(output, self._identity(self._spec.to_dict()), overwrite=overwrite)

    def run(self) -> Path:
        if self._folder.is_done():
            self._events.say("This job has already finished here. Pass --overwrite to run it again.")
        else:
            self._prepare_and_train()
        result = read_result(self._folder.path)
        self._events.say(f"Best epoch {result['best_epoch']}: {describe_metrics(result['metrics'])}")
        self._events.say(f"Results are in {self._folder.path}")
        return self._folder.path

    def _prepare_and_train(self) -> None:
        from raygnn.runtime import cluster

        address, say = cluster.existing_cluster(), self._events.say
        # Where the number of partitions does not depend on a cluster, bad data is found before Ray starts.
        partitions = self._request.partitions or (1 if address is None else None)
        store = self._request.obtain(partitions, say) if partitions else None
        with cluster.connected(address, say):
            plan = place(self._spec, cluster.snapshot(), partitions)
            path, manifest = store or self._request.obtain(len(plan.partitions), say)
            for note in (f"The graph has {describe(manifest)}", *manifest.notes):
                say(note)
            resolved = self._resolved_spec(path, plan)
            with self._folder.claim(resolved, self._identity(resolved)):
                self._events.write_to(self._folder.path / EVENTS)
                self._train(path, manifest, plan)

    def _train(self, store: Path, manifest: Manifest, plan: Plan) -> None:
        from raygnn.runtime.controller import Controller
        from raygnn.runtime.crew import Crew

        spec, training = self._spec, self._spec.training
        recipe, schedule = (
            self._job.recipe(self._user_model, manifest),
            Schedule.of(spec, manifest, plan.shards),
        )
        setup = TrainerSetup(
            manifest,
            schedule,
            recipe,
            training.lr,
            training.weight_decay,
            training.precision,
            spec.resources.step_timeout_s,
        )
        crew = Crew(f"{spec.name}-{uuid.uuid4().hex[:6]}", plan, spec.resources, self._events)
        controller = Controller(crew, schedule, self._events)
        graph = {"nodes": manifest.nodes, "edges": manifest.edges, "partitions": manifest.partitions}
        result: dict[str, Any] = {
            "graph": {**graph, "store": str(store)},
            "metrics": {},
            "epochs": controller.epochs,
        }
        with self._recording(result), closing(crew):
            crew.start(store, setup, self._folder.path / PREDICTIONS)
            result["best_epoch"] = controller.fit(training.patience)
            self._folder.write_model(crew.best_weights(), _model_settings(recipe, manifest, spec))
            result["metrics"] = controller.evaluate(spec.task.predict)

    @contextmanager
    def _recording(self, result: dict[str, Any]) -> Iterator[None]:
        def record(status: str, **more: Any) -> None:
            self._folder.write_result(status, **result, **more, wall_s=time.monotonic() - self._started)
            self._events.emit("run_ended", status=status, **more)

        try:
            yield
        except BaseException as error:
            with suppress(OSError):
                record("failed", error=str(error)) if isinstance(error, Exception) else record("interrupted")
            raise
        record("succeeded")

    def _resolved_spec(self, store: Path, plan: Plan) -> dict[str, Any]:
        spec, values = self._spec, self._spec.to_dict()
        if self._job.data is not None:
            values["graph"] = {"store": str(store)}
        values["graph"]["partitions"] = len(plan.partitions)
        values["model"]["layers"] = spec.num_layers
        values["training"] |= {
            "num_neighbors": spec.num_neighbors,
            "eval_num_neighbors": list(spec.eval_num_neighbors),
            "shards": plan.shards,
        }
        trainers = len(plan.trainers)
        values["resources"]["trainers"] = values["resources"]["trainers"] or {
            "min": trainers,
            "max": trainers,
        }
        values["resources"] |= {"samplers": plan.samplers, "prefetch": plan.prefetch}
        values["output"] = str(self._folder.path)
        return values

    def _identity(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """What tells one job from another. The input counts by its content, since submitted jobs move."""
        identity = {
            **self._fingerprints,
            "seed": values["seed"],
            "graph.partitions": values["graph"]["partitions"],
        }
        for section in ("task", "model", "training"):
            identity |= {f"{section}.{key}": value for key, value in values[section].items()}
        return identity | {f"resources.{key}": values["resources"][key] for key in ("trainers", "device")}


def _model_settings(recipe: Recipe, manifest: Manifest, spec: JobSpec) -> dict[str, Any]:
    return {
        "import": recipe.import_path,
        "args": recipe.args,
        "built_in": recipe.built_in,
        "task": spec.task.name,
        "num_neighbors": spec.eval_num_neighbors,
        "classes": manifest.targets.classes,
        "features": {t.name: [asdict(group) for group in t.features.groups] for t in manifest.node_types},
    }
