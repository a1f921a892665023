"""Turns the arguments of `raygnn.train` and the other public functions into a validated `Job`."""

import os
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import xxhash

from raygnn.graph.format.manifest import Manifest
from raygnn.jobs.callbacks import split_callbacks
from raygnn.jobs.datasets import Datasets
from raygnn.jobs.saved.code_record import CodeRecord
from raygnn.jobs.saved.trust import CallerContext
from raygnn.models.builtin.base import model_named
from raygnn.models.code.sources import file_of, hashes
from raygnn.models.config import ModelConfig, built_in_config
from raygnn.models.dims import ModelDims
from raygnn.models.traits import ModelTraits, Trimming
from raygnn.planning.stored_sum import with_stored_sum
from raygnn.runs.callbacks import Callback
from raygnn.runtime.backend import backend_for
from raygnn.sampling.schedule.steps import Schedule
from raygnn.spec.errors import InputError, RunError
from raygnn.spec.fields import is_ray_dataset
from raygnn.spec.graph import EDGE_TYPE, Graph
from raygnn.spec.job import JobSpec
from raygnn.spec.loading.loader import load_spec
from raygnn.spec.loading.variables import changing_text
from raygnn.spec.units import MB
from raygnn.storage import fingerprints
from raygnn.tasks.metrics import Evaluator
from raygnn.tasks.registry import task_for
from raygnn.training.messages import TrainerSetup

if TYPE_CHECKING:
    from raygnn.jobs.saved.warm_start import WarmStart
    from raygnn.models.code.running import RunningCode
    from raygnn.models.user.shipping import UserCode, UserModel
    from raygnn.sources.stores.request import BuildWorkers, StoreRequest
    from raygnn.sources.tables.files.saved_table import SavedTable
    from raygnn.sources.trained import TrainedGraph

_Found = TypeVar("_Found")
_LARGE_TRIAL = 64 * MB
_OPTIMIZER = "training.optimizer"


@dataclass(frozen=True)
class Job:
    """A validated spec, together with the Python objects and the user's code that belong to it."""

    spec: JobSpec
    data: Any
    """The graph, if it was given as an object."""
    module: Any
    """The model, if it was given as an object."""
    folders: tuple[Path, ...]
    """The folders to search for the user's own code."""
    known_fingerprint: str | None = None
    """The code's fingerprint from the process that made `module`. No other can see the source of a script's classes."""
    known_code: "RunningCode | None" = None
    """The source of `module`, if that has been found already."""
    script: Path | None = field(default_factory=lambda: file_of(sys.modules.get("__main__")))
    """The file of the program that started the job. It may hold secrets, so no run keeps it."""
    measurements: Path | None = None
    """Where to keep what its trainers measure for the plans of later runs, if not in raygnn's cache."""
    began_trimmed: bool | None = None
    """If the job continues a run: whether its training was trimmed. It goes on alike, to draw the same dropout."""
    has_first_defaults: bool = False
    """Whether the job continues, or predicts with, a run that raygnn 0.1 began."""
    callbacks: tuple[Callback, ...] = ()
    """The callbacks that were given as objects."""
    datasets: Datasets = field(default_factory=Datasets, repr=False, compare=False)
    """The Ray Datasets that it has executed, which its copies share."""
    _trials: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def store_request(self, trained: "TrainedGraph | None" = None) -> "StoreRequest":
        """Return the request for the job's store. With `trained`, the store is for that saved model to predict on."""
        from raygnn.sources.stores.request import StoreRequest

        spec, warm, workers = self.spec, self.warm_start, self.store_workers()
        request = partial(StoreRequest, spec.graph if trained else self.graph, spec.task, self.data, workers=workers)
        if warm is None:
            return request(trained=trained, learns=trained is None)
        return request(trained=warm.model.trained, keep=warm.store() if spec.graph.keep_partitions else None)

    def store_workers(self) -> "BuildWorkers":
        return replace(backend_for(self.spec.resources).store_workers(), read_dataset=self.read_dataset)

    def read_dataset(self, dataset: Any, key: str) -> "SavedTable":
        return self.datasets.read(self.spec.resources, dataset, key)

    @cached_property
    def warm_start(self) -> "WarmStart | None":
        if self.spec.training.init_from is None:
            return None
        from raygnn.jobs.saved.warm_start import WarmStart

        return WarmStart.read(self.spec)

    @cached_property
    def user_model(self) -> "UserModel | None":
        path = self.spec.model.import_path
        if path is None:
            return None
        from raygnn.models.user.shipping import UserModel, import_object

        if self.module is None:
            given, module = import_object(path, self.folders)
            return UserModel(given, module, path, changing_text(self.spec.model.args, str), self.folders)
        return UserModel(self.module, type(self.module).__module__, path, None, self.folders, self.known_code)

    @cached_property
    def user_functions(self) -> dict[str, "UserCode"]:
        """The user's own loss, metrics and optimiser, by import path."""
        named = [("task.loss", self.spec.task.loss or ""), *(("task.metric", name) for name in self.spec.task.metric)]
        training, found = self.spec.training, {}
        named += [(_OPTIMIZER, training.optimizer.import_path or "")] * (training.epochs > 0)
        for key, path in (each for each in named if ":" in each[1]):
            from raygnn.models.user.shipping import UserCode, import_object

            function, module = import_object(path, self.folders, key, "optimiser" if key == _OPTIMIZER else "model")
            if key != _OPTIMIZER and (isinstance(function, type) or not callable(function)):
                raise InputError(f"{key}: {path} is a {type(function).__name__}. Name a function")
            found[path] = UserCode(function, module, path, self.folders, key)
        return found

    def code_fingerprint(self) -> str | None:
        """Return a hash of the user's model and `user_functions`, and of the weights of `training.init_from`."""
        if self.known_fingerprint is not None:
            return self.known_fingerprint
        return self.fingerprint_with(self.user_model.fingerprint() if self.user_model else None)

    def fingerprint_with(self, model: str | None) -> str | None:
        """Return `code_fingerprint`, given the fingerprint of the model alone."""
        functions = [each.code_fingerprint() for each in self.user_functions.values()]
        functions += [xxhash.xxh3_128_hexdigest(self.warm_start.model.weights)] if self.warm_start else []
        return fingerprints.of_value([model, functions]) if functions else model

    def source_fingerprint(self) -> str | None:
        """Return a hash of the source files of the user's model and `user_functions`. Their folder does not count."""
        files = sorted({pair for code in self._codes for pair in hashes(code.sources).items()})
        return fingerprints.of_value(files) if files else None

    def bytecode_fingerprint(self) -> str | None:
        """Return a hash of the functions of a module object, a script or a notebook, which no source file covers."""
        digests = [code.digest for code in self._codes if code.digest]
        return fingerprints.of_value(digests) if digests else None

    @property
    def _codes(self) -> list["RunningCode"]:
        return [each.code for each in (self.user_model, *self.user_functions.values()) if each is not None]

    def as_caller(self, *, has_trained: bool) -> CallerContext:
        """Return the context in which this job opens its run. It trusts the run's code only if it trained the run."""
        return CallerContext(self.module, (*self.folders, Path.cwd()), has_trained, self.spec)

    def code_record(self) -> CodeRecord:
        """Return what model.json records of the model's code."""
        return CodeRecord.of(self.user_model.code, self.script) if self.user_model else CodeRecord()

    def model_files(self) -> dict[str, bytes]:
        """Return the source files to save in the run's `model/` beside the weights, by path."""
        return self.code_record().copies(self.user_model.code.sources) if self.user_model else {}

    @property
    def counts_layers(self) -> bool:
        """Whether the number of hops is to be measured on the user's model, which `fitted` does."""
        return self.spec.model.import_path is not None and not (self.spec.model.layers or self.spec.training.hops)

    def fitted(self, manifest: Manifest | None) -> "Job":
        """Return the job with the settings that follow from its model, such as `model.layers`, filled in.

        Without a `manifest`, the model is tried on a placeholder homogeneous graph.
        """
        changes, training = dict[str, Any](), self.spec.training
        if manifest and training.is_full_graph and training.epochs:  # A later prediction does not know the mode.
            changes["graph"] = self.graph
        with suppress(InputError, RunError):  # `setup` raises it again, for a job that needs the model.
            if self.counts_layers and (traits := self.traits(manifest)) and traits.hops:
                changes["model"] = self.spec.model.model_copy(update={"layers": traits.hops})
        return self.with_spec(self.spec.model_copy(update=changes))

    def with_spec(self, spec: JobSpec) -> "Job":
        """Return a copy with another spec, which must have the same model.

        Unlike `dataclasses.replace`, this keeps the code that has been imported and the results of its trials.
        """
        job = copy(self)
        object.__setattr__(job, "spec", spec)
        return job

    def traits(self, manifest: Manifest | None) -> ModelTraits | None:
        """Return the traits of the user's model on this graph, or None for a built-in model. The trial is cached."""
        if self.user_model is None:
            return None
        return self.traits_on(ModelDims.plain() if manifest is None else self._dims(manifest))

    def traits_on(self, dims: ModelDims) -> ModelTraits:
        from raygnn.jobs.trials.trying import try_model
        from raygnn.models.user.calling import possible_calls

        assert self.user_model is not None
        config_for, spec = partial(self.user_model.model_config, dims), self.spec
        calls_of = partial(possible_calls, edge_weight=spec.model.edge_weight, first_release=self.has_first_defaults)
        run = partial(try_model, config_for, dims, calls_of, trains=spec.training.epochs > 0)
        return self.tried(repr(dims), run)

    def check_code(self, manifest: Manifest, shards: int) -> None:
        """Raise an `InputError` if the user's model or loss would run without an error but train wrongly."""
        tried, targets = self._tried_code(self.setup(manifest, shards)), manifest.targets
        for key, traits in tried.items():
            if traits.distributed_call:
                from raygnn.jobs.trials.distributed import check_single_process

                check_single_process(self.spec, shards, key, traits.distributed_call)
        traits, name = tried["model"], f"model: {self.spec.model.import_path}"
        if traits.needs_whole_graph:
            raise InputError(f"{name} {traits.needs_whole_graph}")
        if traits.ends_in and targets.edges is None and task_for(self.spec.task.name, targets).needs_logits:
            raise InputError(
                f"{name} ends in a {traits.ends_in}, but the loss and the scores are computed from logits. Remove it"
            )

    def _dims(self, manifest: Manifest) -> ModelDims:
        return ModelDims.of(manifest, self.spec.model, task_for(self.spec.task.name, manifest.targets).output_width)

    def model_config(self, manifest: Manifest) -> ModelConfig:
        return self.model_config_for(self._dims(manifest))

    def model_config_for(self, dims: ModelDims) -> ModelConfig:
        if self.user_model is None:
            return built_in_config(self.spec.model, self.spec.num_layers, dims)
        traits = self.traits_on(dims)
        model_config = self.user_model.model_config(dims, traits.call is None or traits.call.by_type)
        model_config = replace(model_config, call=traits.call, unreached=traits.unreached)
        return replace(model_config, trimming=self._trimming(model_config, dims, traits))

    def _trimming(self, model_config: ModelConfig, dims: ModelDims, traits: ModelTraits) -> Trimming | None:
        """Decide whether the user's model is trimmed, or return None if the job does not ask for that."""
        from raygnn.jobs.trials.trimming import try_trimming

        spec = self.spec
        if spec.training.is_full_graph or not spec.model.trim:
            return None

        def decide() -> Trimming:
            if not traits.runs:
                return Trimming(obstacle="it cannot be tried out on the driver's CPU")
            if traits.distributed_call:
                return Trimming(obstacle=f"it uses {traits.distributed_call}")
            return try_trimming(model_config, dims, trains=spec.training.epochs > 0)

        trimming = self.tried(f"trimming {dims}", decide)
        if self.began_trimmed is False and trimming.training:
            return replace(trimming, training=None, obstacle="it could not be when this run began")
        return trimming

    def evaluator(self, manifest: Manifest) -> Evaluator:
        return Evaluator.of(self.spec.task, manifest.targets, lambda path: self.user_functions[path].given)

    def setup(self, manifest: Manifest, shards: int) -> TrainerSetup:
        """Return the trainers' setup, with the schedule adapted to the traits of the model and the loss."""
        spec = self.fitted(manifest).spec
        own = (self.user_functions.get(path or "") for path in (spec.task.loss, spec.training.optimizer.import_path))
        loss, optimizer = (code.pickled_code if code else None for code in own)
        manifest = self.warm_start.with_its_ages(manifest) if self.warm_start else manifest
        schedule = Schedule.of(spec, manifest, shards)
        setup = TrainerSetup.of(spec, manifest, schedule, self.model_config(manifest), loss, optimizer)
        schedule, tried = replace(schedule, by_source=setup.objective.ranks), self._tried_code(setup)
        if spec.training.shard_by == "auto" and any(each.mixes_seeds for each in tried.values()):
            schedule = replace(schedule, mixes_shards=True)
        built_in, traits = setup.model_config.homogeneous, tried["model"]
        is_weighted = built_in is not None and built_in.uses_edge_weights and any(setup.dims.edge_weights)
        if spec.model.edge_weight and (is_weighted or traits.uses_weights):
            schedule = schedule.for_weighted_messages(linearly=is_weighted or traits.is_linear_in_weights)
        return replace(setup, schedule=with_stored_sum(schedule, spec, manifest, setup.model_config))

    def _tried_code(self, setup: TrainerSetup) -> dict[str, ModelTraits]:
        """Return the traits of the user's model and of their own loss, if any, by the spec's key."""
        tried = {"model": self.traits(setup.manifest) or ModelTraits()}
        if setup.objective.own_loss is not None:
            from raygnn.jobs.trials.trying import try_loss

            tried["task.loss"] = self.tried("loss", partial(try_loss, setup.objective))
        return tried

    @cached_property
    def graph(self) -> Graph:
        """The spec's `graph` section, with its relations in a form that the model can use.

        It is set to ignore an `edge_type` array if the model cannot use several relations.
        """
        spec, graph = self.spec, self.spec.graph if self.warm_start is None else self.warm_start.graph
        tables = graph.edge_tables.values()
        has_array = not (graph.store or graph.synthetic or graph.has_tables or graph.ignores("edge_type"))
        is_open = graph.relations == "auto" and self.warm_start is None  # Otherwise the earlier model decides.
        if is_open and (has_array or any(each.relation for each in tables)) and not self._suits_relation_column:
            graph = graph.model_copy(update={"relations": "types"})
        if not has_array:
            return graph
        is_plain = spec.model.name is not None and model_named(spec.model.name).heterogeneous is None
        is_plain |= spec.training.is_full_graph and spec.training.epochs > 0
        if not is_plain and self.user_model is not None:
            from raygnn.models.user.calling import takes_relations

            is_plain = not takes_relations(self.user_model.given)
        return graph.model_copy(update={"ignore": [*graph.ignore, "edge_type"]}) if is_plain else graph

    @property
    def _suits_relation_column(self) -> bool:
        """Whether the model takes a relation column, and no other setting needs an edge type for each relation."""
        spec = self.spec
        if spec.model.layers == 0:
            return True
        tables = spec.graph.edge_tables or [EDGE_TYPE]
        for fan_outs in (spec.training.num_neighbors, spec.training.eval_num_neighbors):
            for name in fan_outs.keys() - {"default"} if isinstance(fan_outs, dict) else ():
                if not any(each.removeprefix("rev_") in tables for each in (name, *name.split("__")[1:2])):
                    return False
        if spec.model.name is not None:
            return model_named(spec.model.name).takes_relation_column
        from raygnn.models.user.calling import takes_relation_column

        assert self.user_model is not None
        return takes_relation_column(self.user_model.given)

    def tried(self, key: str, trial: Callable[[], _Found]) -> _Found:
        """Run `trial` on the user's code in this process, and cache its result under `key`.

        The caller's random number generators are left as they were.
        """
        import torch

        from raygnn.runtime.local.callers_state import borrowed
        from raygnn.runtime.node.readings import process_usage
        from raygnn.training.data.devices import return_freed_memory

        if key not in self._trials:  # The trainers show any warnings.
            with borrowed("cpu"), warnings.catch_warnings(action="ignore"), torch.compiler.set_stance("force_eager"):
                before = process_usage(os.getpid()).own
                self._trials[key] = trial()
            if process_usage(os.getpid()).own - before > _LARGE_TRIAL:  # Its copies of the model are in cycles.
                return_freed_memory()
        return cast(_Found, self._trials[key])


def read_job(job: Any, overrides: Mapping[str, Any] | None, keys: Mapping[str, Any], *, in_memory: Any = None) -> Job:
    """Load and validate a job: a file's path, a mapping, a `JobSpec`, a graph object or None.

    `keys` are top-level keys of the spec. Their sections are merged into the job's, and `overrides` are applied last.
    `in_memory` is the graph of a job whose `graph` section names none.
    """
    if is_ray_dataset(job):
        raise InputError('A Ray Dataset is a table, not a job. Give it as in graph={"nodes": ..., "edges": dataset}')
    is_file = isinstance(job, str | os.PathLike)
    data = None if job is None or is_file or isinstance(job, Mapping | JobSpec) else job
    if job is None or data is not None:
        job = {} if data is None else {"graph": {}}
    data = in_memory if data is None else data

    job, in_job = split_callbacks(job) if isinstance(job, Mapping) else (job, ())
    keys, in_keys = split_callbacks(keys)
    module = keys["model"] if hasattr(keys.get("model"), "state_dict") else None
    changes = as_overrides(keys if module is None else {**keys, "model": _describe_module(module)})
    spec = load_spec(job, changes | dict(overrides or {}), graph_in_memory=data is not None)
    return Job(
        spec, data, module, (Path(job).expanduser().resolve().parent,) if is_file else (), callbacks=in_job + in_keys
    )


def as_overrides(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Turn sections such as `training={"lr": 0.1}` into dotted keys. A `model` that names a model stays whole."""
    changes: dict[str, Any] = {}
    for key, value in keys.items():
        if isinstance(value, Mapping) and not (key == "model" and {"name", "import"} & value.keys()):
            changes |= {f"{key}.{inner}": item for inner, item in value.items()}
        else:
            changes[key] = value
    return changes


def _describe_module(module: Any) -> dict[str, Any]:
    if isinstance(module, type):
        raise InputError(f"model is the class {module.__name__}. Pass an object of it, as in {module.__name__}(...)")
    return {"import": f"{type(module).__module__}:{type(module).__qualname__}"}
