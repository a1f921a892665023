"""Sends a job's Python objects to a cluster: a graph, tables in memory, and a model with its code.

They go in one file of the job's working folder. The job file and the overrides name each by a placeholder.
"""

import copy
import json
import pickle
from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from os import PathLike, fspath
from pathlib import Path
from typing import IO, Any

import cloudpickle
import numpy as np

from raygnn.jobs.job import Job, read_job
from raygnn.models.code.running import python_version
from raygnn.spec.errors import InputError
from raygnn.spec.fields import InMemory
from raygnn.spec.loading import yaml_text
from raygnn.spec.loading.variables import changing_text
from raygnn.spec.units import format_size

OBJECTS_VARIABLE = "RAYGNN_OBJECTS"
"""The environment variable that tells a Ray job the name of its file of objects."""
FILE, _FORMAT, _VERSION = "raygnn-objects.pickle", "raygnn-objects", 1
_TO_SEND_LESS = "Put the graph in a bucket with raygnn.partition, or in files on the head, and name that in the job"


class Objects:
    """The caller's side, which collects the objects while the job is turned into text."""

    def __init__(self, data: Any = None, module: Any = None, folders: tuple[Path, ...] = ()) -> None:
        self._data, self._module, self._folders = data, module, folders
        self._tables: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return self._data is not None or self._module is not None or bool(self._tables)

    def __str__(self) -> str:
        given = [each for each in (self._module, self._data, *self._tables.values()) if each is not None]
        return ", ".join(type(each).__name__ for each in given)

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

        model = None
        if self._module is not None:
            job = read_job(None, {"graph.synthetic": {}}, {"model": self._module})
            job = replace(job, folders=self._folders)
            assert job.user_model is not None
            model = job.user_model.pickled_code, job.user_model.code, job.user_model.fingerprint(), job.script
        data = self._data
        if data is not None and not hasattr(data, "stores"):
            raise InputError(f"The job is a {type(data).__name__}. Give a file, a dict, or a PyG Data or HeteroData")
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
            header = {"format": _FORMAT, "version": _VERSION, "python": python_version() if model else None}
            file.write(f"{json.dumps(header)}\n".encode())
            limited = _Limited(file, most_bytes, too_large)
            try:
                tables = {name: as_arrow(each, f"a {type(each).__name__}") for name, each in self._tables.items()}
                pickle.dump(model, limited)
                cloudpickle.dump((data, tables), limited)
            except InputError:
                raise
            except Exception as error:
                raise InputError(f"The job's objects ({self}) cannot be sent: {error}. {_TO_SEND_LESS}") from None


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
                f"model: an object from Python {header['python']} cannot run on the cluster's {python_version()}. Use "
                "that Python, or put the model's class in a file beside a job file, and name it as model.import"
            )
        try:
            keys, known = _load_model(sent)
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


def _load_model(sent: IO[bytes]) -> tuple[dict[str, Any], list[Any]]:
    """Return the keys that give `read_job` the model, and what only the caller could know of its code."""
    if (model := pickle.load(sent)) is None:
        return {}, []
    from raygnn.models.user.shipping import unpack

    return {"model": unpack(model[0])}, list(model[1:])
