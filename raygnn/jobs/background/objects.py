"""Sends a job's Python objects to a cluster: a graph, tables in memory, and a model and callbacks with their code.

They go in one file of the job's working folder. The job file and the overrides name each table by a placeholder.
"""

import copy
import json
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from os import PathLike, fspath
from pathlib import Path
from typing import IO, Any, Self

import cloudpickle
import numpy as np

from raygnn.jobs.callbacks import split_callbacks
from raygnn.jobs.job import Job, read_job
from raygnn.models.code.running import python_version
from raygnn.runs.callbacks import Callback, name_of
from raygnn.spec.errors import InputError
from raygnn.spec.fields import InMemory
from raygnn.spec.job import JobSpec
from raygnn.spec.loading import yaml_text
from raygnn.spec.loading.variables import changing_text
from raygnn.spec.units import format_size

OBJECTS_VARIABLE = "RAYGNN_OBJECTS"
"""The environment variable that tells a Ray job the name of its file of objects."""
FILE, _FORMAT, _VERSION = "raygnn-objects.pickle", "raygnn-objects", 1
_TO_SEND_LESS = "Put the graph in a bucket with raygnn.partition, or in files on the head, and name that in the job"


@dataclass(frozen=True)
class Objects:
    """The caller's side. Tables are added as `as_yaml` meets them."""

    data: Any = None
    module: Any = None
    callbacks: tuple[Callback, ...] = ()
    folders: tuple[Path, ...] = ()
    """Where the user's own code may be."""
    _tables: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def taken_from(
        cls, job: Any, keys: Mapping[str, Any], folders: tuple[Path, ...]
    ) -> tuple[Any, dict[str, Any], Self]:
        """Return the job and the keys without the graph, the model and the callbacks that are objects, and those."""
        data = None if job is None or isinstance(job, Path | Mapping | JobSpec) else job
        if data is not None and not hasattr(data, "stores"):
            raise InputError(f"The job is a {type(data).__name__}. Give a file, a dict, or a PyG Data or HeteroData")
        job = job if data is None else {"graph": {}}
        job, in_job = split_callbacks(job) if isinstance(job, Mapping) else (job, ())
        rest, in_keys = split_callbacks(keys)
        module = rest.pop("model") if hasattr(rest.get("model"), "state_dict") else None
        return job, rest, cls(data, module, in_job + in_keys, folders)

    def __bool__(self) -> bool:
        return bool(str(self))

    def __str__(self) -> str:
        given = [each for each in (self.module, self.data, *self._tables.values()) if each is not None]
        return ", ".join([*(type(each).__name__ for each in given), *map(name_of, self.callbacks)])

    def as_yaml(self, value: Any, key: str) -> str:
        """Return the value as JSON, which is also YAML, with placeholders for tables. `key` names it in errors."""

        def plain(given: Any) -> Any:
            given = given.table if isinstance(given, InMemory) else given
            if isinstance(given, date):
                return given.isoformat()
            if isinstance(given, np.generic):
                return given.item()
            if hasattr(given, "__arrow_c_stream__"):
                self._tables[placeholder := f"<table {len(self._tables)} of {FILE}>"] = given
                return placeholder
            if not isinstance(given, PathLike):
                raise InputError(
                    f"{key}: a {type(given).__name__} cannot be sent to a cluster. Pass a model as model=, and a "
                    "table as a DataFrame or a file"
                )
            return str(fspath(given))

        try:
            return json.dumps(value, default=plain, ensure_ascii=False)
        except TypeError as error:
            raise InputError(f"{key} cannot be sent to a cluster: {error}. Name an edge type as a__b__c") from None

    def write(self, path: Path, most_bytes: int) -> None:
        """Write the objects. Raise `InputError` as soon as they take more than `most_bytes`."""
        from raygnn.sources.tables.files.session import as_arrow

        code, data = self._pickled_code(), self.data
        too_large = InputError(
            f"The job's objects ({self}) take more than the {format_size(most_bytes)} that Ray's dashboard has room "
            f"for. {_TO_SEND_LESS}"
        )
        if data is not None:
            tensors = [each for store in data.stores for each in store.values() if hasattr(each, "is_sparse")]
            if sum(each.nbytes for each in tensors if "strided" in str(each.layout)) > most_bytes:
                raise too_large
            data = copy.copy(data).apply(lambda each: each.detach().cpu().clone())  # A view pickles its whole base.
        with path.open("wb") as file:
            header = {"format": _FORMAT, "version": _VERSION, "python": python_version() if code else None}
            file.write(f"{json.dumps(header)}\n".encode())
            limited = _Limited(file, most_bytes, too_large)
            try:
                tables = {name: as_arrow(each, f"a {type(each).__name__}") for name, each in self._tables.items()}
                pickle.dump(code, limited)
                cloudpickle.dump((data, tables), limited)
            except InputError:
                raise
            except Exception as error:
                raise InputError(f"The job's objects ({self}) cannot be sent: {error}. {_TO_SEND_LESS}") from None

    def _pickled_code(self) -> dict[str, Any]:
        """Pickle the model and the callbacks by value, as for trainers, since the cluster has none of their code."""
        if self.module is None and not self.callbacks:
            return {}
        from raygnn.models.user.shipping import UserCode

        code: dict[str, Any] = {
            "callbacks": [
                UserCode(x, getattr(x, "__module__", "__main__"), name_of(x), self.folders, "callbacks").pickled_code
                for x in self.callbacks
            ]
        }
        if self.module is not None:
            job = replace(read_job(None, {"graph.synthetic": {}}, {"model": self.module}), folders=self.folders)
            assert job.user_model is not None
            model = job.user_model
            code |= {"model": model.pickled_code, "known": (model.code, model.fingerprint(), job.script)}
        return code


class _Limited:
    """A file for `pickle` that raises `error` instead of growing past a size."""

    def __init__(self, file: IO[bytes], most_bytes: int, error: Exception) -> None:
        self._file, self._most_bytes, self._error = file, most_bytes, error

    def write(self, data: Any) -> int:
        if self._file.tell() + memoryview(data).nbytes > self._most_bytes:
            raise self._error
        return self._file.write(data)


def read_job_with_objects(file: Path, overrides: Mapping[str, Any], objects: Path) -> Job:
    """The cluster's side: load a job with the objects that came with it."""
    with objects.open("rb") as sent:
        header = json.loads(sent.readline())
        if header["version"] != _VERSION:
            raise InputError("The cluster has another release of raygnn than the machine that sent the job. Use one")
        if header["python"] not in (None, python_version()):
            raise InputError(
                f"A model or callback from Python {header['python']} cannot run on the cluster's {python_version()}. "
                "Use that Python, or put its code in a file, and name it in the job as module:Name"
            )
        try:
            keys, known = _load_code(sent)
            data, tables = pickle.load(sent)
        except Exception as error:
            raise InputError(
                f"The job's objects cannot be loaded on the cluster: {error}. Install the packages that they use on "
                "every node, in the same versions as where the job was sent from"
            ) from None

    def filled(values: Any) -> Any:
        return changing_text(values, lambda text: tables.get(text, text))

    values = yaml_text.parse_file(file)[0]
    source = filled(values) if any(name in file.read_text(encoding="utf-8") for name in tables) else file
    job = read_job(source, filled(dict(overrides)), keys, in_memory=data)
    if not known:
        return job
    code, fingerprint, script = known
    job = replace(job, known_code=code, script=script)
    return replace(job, known_fingerprint=job.fingerprint_with(fingerprint))


def _load_code(sent: IO[bytes]) -> tuple[dict[str, Any], Any]:
    """Return the keys that give `read_job` the model and the callbacks, and what the caller knew of the model."""
    if not (code := pickle.load(sent)):
        return {}, None
    from raygnn.models.user.shipping import unpack

    model = {"model": unpack(code["model"])} if "model" in code else {}
    return model | {"callbacks": list(map(unpack, code["callbacks"]))}, code.get("known")
