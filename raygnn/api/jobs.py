"""From what the user passes to a front door, to a checked job."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from raygnn.api.code_record import CodeRecord
from raygnn.graph.manifest import Manifest
from raygnn.learning.code.sources import file_of, hashes
from raygnn.learning.metrics import Judge
from raygnn.learning.recipe import Recipe, built_in_recipe
from raygnn.learning.wiring import Wiring
from raygnn.runtime.backend import backend_for
from raygnn.sampling.schedule import Schedule
from raygnn.spec.errors import InputError
from raygnn.spec.job import JobSpec
from raygnn.spec.loading import load_spec
from raygnn.spec.variables import changing_text
from raygnn.storage import fingerprints
from raygnn.training.messages import TrainerSetup

if TYPE_CHECKING:
    from raygnn.api.warm_start import WarmStart
    from raygnn.learning.code.running import RunningCode
    from raygnn.learning.user_models import UserCode, UserModel
    from raygnn.sources.stores import StoreRequest
    from raygnn.sources.trained import Trained


@dataclass(frozen=True)
class Job:
    spec: JobSpec
    data: Any
    """The graph, if it was given as an object."""
    module: Any
    """The model, if it was given as an object."""
    folders: tuple[Path, ...]
    """Where the user's own code may be."""
    known_fingerprint: str | None = None
    """Of the code, from the process that made `module`. No other can see the source of a script's classes."""
    known_code: "RunningCode | None" = None
    """The source of `module`, if that has been found already."""
    script: Path | None = field(default_factory=lambda: file_of(sys.modules.get("__main__")))
    """The file of the program that started the job. It may hold secrets, so no run keeps it."""

    def store_request(self, trained: "Trained | None" = None) -> "StoreRequest":
        """With `trained`, the graph is one for that model to predict on."""
        from raygnn.sources.stores import StoreRequest

        spec, warm, workers = self.spec, self.warm_start, backend_for(self.spec.resources).store_workers()
        request = partial(StoreRequest, spec.graph, spec.task, self.data, workers=workers)
        if warm is None:
            return request(trained=trained, learns=trained is None)
        return request(trained=warm.model.trained, keep=warm.store() if spec.graph.keep_partitions else None)

    @cached_property
    def warm_start(self) -> "WarmStart | None":
        if self.spec.training.init_from is None:
            return None
        from raygnn.api.warm_start import WarmStart

        return WarmStart.read(self.spec)

    @cached_property
    def user_model(self) -> "UserModel | None":
        path = self.spec.model.import_path
        if path is None:
            return None
        from raygnn.learning.user_models import UserModel, import_object

        if self.module is None:
            given, module = import_object(path, self.folders)
            return UserModel(given, module, path, changing_text(self.spec.model.args, str), self.folders)
        return UserModel(self.module, type(self.module).__module__, path, None, self.folders, self.known_code)

    @cached_property
    def user_functions(self) -> dict[str, "UserCode"]:
        """The task's own loss and metrics, by import path."""
        named = [("task.loss", self.spec.task.loss or ""), *(("task.metric", name) for name in self.spec.task.metric)]
        found = {}
        for key, path in (each for each in named if ":" in each[1]):
            from raygnn.learning.user_models import UserCode, import_object

            function, module = import_object(path, self.folders, key)
            if isinstance(function, type) or not callable(function):
                raise InputError(f"{key}: {path} is a {type(function).__name__}. Name a function")
            found[path] = UserCode(function, module, path, self.folders, key)
        return found

    def code_fingerprint(self) -> str | None:
        if self.known_fingerprint is not None:
            return self.known_fingerprint
        model = self.user_model.fingerprint() if self.user_model else None
        functions = [each.code_fingerprint() for each in self.user_functions.values()]
        functions += [xxhash.xxh3_128_hexdigest(self.warm_start.model.weights)] if self.warm_start else []
        return fingerprints.of_value([model, functions]) if functions else model

    def source_fingerprint(self) -> str | None:
        """Changes with the source files of the user's model, loss and metrics, but not with where they lie."""
        files = sorted({pair for code in self._codes for pair in hashes(code.sources).items()})
        return fingerprints.of_value(files) if files else None

    def bytecode_fingerprint(self) -> str | None:
        """Changes with the functions of a module object, a script or a notebook, which no source file covers."""
        digests = [code.digest for code in self._codes if code.digest]
        return fingerprints.of_value(digests) if digests else None

    @property
    def _codes(self) -> list["RunningCode"]:
        return [each.code for each in (self.user_model, *self.user_functions.values()) if each is not None]

    def code_record(self) -> CodeRecord:
        """What model.json says of the model's code."""
        return CodeRecord.of(self.user_model.code, self.script) if self.user_model else CodeRecord()

    def model_files(self) -> dict[str, bytes]:
        """What the run's `model/` keeps beside the weights, by name."""
        return self.code_record().copies(self.user_model.code.sources) if self.user_model else {}

    def recipe(self, manifest: Manifest) -> Recipe:
        wiring = Wiring.of(manifest, self.spec.model)
        if self.user_model is None:
            return built_in_recipe(self.spec.model, self.spec.num_layers, wiring)
        return self.user_model.recipe(wiring)

    def judge(self, manifest: Manifest) -> Judge:
        return Judge.of(self.spec.task, manifest.targets, lambda path: self.user_functions[path].given)

    def setup(self, manifest: Manifest, shards: int) -> TrainerSetup:
        loss, schedule = self.user_functions.get(self.spec.task.loss or ""), Schedule.of(self.spec, manifest, shards)
        return TrainerSetup.of(self.spec, manifest, schedule, self.recipe(manifest), loss.shipped if loss else None)


def read_job(job: Any, overrides: Mapping[str, Any] | None, keys: Mapping[str, Any], *, in_memory: Any = None) -> Job:
    """`keys` are top-level keys of the spec. Their sections are merged into the job's, and `overrides` come last.

    `in_memory` is the graph of a job whose `graph` section names none.
    """
    is_file = isinstance(job, str | os.PathLike)
    data = None if job is None or is_file or isinstance(job, Mapping | JobSpec) else job
    if job is None or data is not None:
        job = {} if data is None else {"graph": {}}
    data = in_memory if data is None else data

    module = keys["model"] if hasattr(keys.get("model"), "state_dict") else None
    changes = as_overrides(keys if module is None else {**keys, "model": _describe_module(module)})
    spec = load_spec(job, changes | dict(overrides or {}), graph_in_memory=data is not None)
    if module is not None and spec.model.layers is None and spec.training.num_neighbors is None:
        changes["model.layers"] = spec.training.hops or _count_layers(module)
        spec = load_spec(job, changes | dict(overrides or {}), graph_in_memory=data is not None)
    return Job(spec, data, module, (Path(job).expanduser().resolve().parent,) if is_file else ())


def as_overrides(keys: Mapping[str, Any]) -> dict[str, Any]:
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


def _count_layers(module: Any) -> int:
    from raygnn.learning.users_network import count_hops

    return min(count_hops(module), 64) or 2
