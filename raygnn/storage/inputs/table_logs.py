"""Detect table formats such as Delta and Iceberg, whose log says which of a folder's files count.

The other files have deleted or uncommitted rows, so such a folder cannot be read as plain files.
"""

import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice, product

from raygnn.spec.errors import InputError
from raygnn.storage.folders import Folder

_DELTA, _DELTA_LOG = "a Delta table", "_delta_log"
_LOGS = {  # by the log's folder: the format, and the name of a file in that folder
    _DELTA_LOG: (_DELTA, r".*"),
    "metadata": ("an Iceberg table", r"version-hint\.text|.*\.metadata\.json(\.gz)?|.*-m\d+\.avro|snap-.*\.avro"),
    ".hoodie": ("a Hudi table", r".*"),
    "snapshot": ("a Paimon table", r"snapshot-\d+|LATEST"),
    "_spark_metadata": ("the output of a Spark stream", r".*"),
    "_versions": ("a Lance dataset", r".*\.manifest"),
}
_PATHS = {  # of formats whose log is in a database
    "a Hive ACID table": r"(.*)/(?:(?:delete_)?delta_0\d{6}_\d{7}|base_0\d{6})(?:_v?\d+)*/[^/]+",
    "a DuckLake table": r"(.*)/ducklake-[\da-f-]{36}(?:-delete)?\.parquet",
}
_WRITTEN = re.compile(r".*(\.(parquet|orc|avro|lance)|/(part-|deletion_vector_)[^/]*)")
_NAMES_SEEN, _REQUESTS_AT_ONCE = 100, 16


class TableLogs:
    """Finds the table logs in the folders above files, given as absolute paths or URIs. Results are cached."""

    def __init__(self) -> None:
        self._formats: dict[str, str | None] = {}

    def add_listing(self, files: Iterable[str], folder: str) -> None:
        """Note all the files below a folder in a bucket, so that no more requests are made about it."""
        for file in files:
            parents = [each for each in _parents(file) if len(each) >= len(folder)]
            for parent in parents:
                log, _, name = file[len(parent) + 1 :].partition("/")
                self._formats[parent] = self._formats.get(parent) or _format(log, [name])

    def delta_table_of(self, file: str, given: str, key: str) -> str | None:
        """Return the root of the Delta table that a file belongs to, or None. Refuse other table formats.

        A file that no table engine would write, such as `edges.csv`, counts as part of a table only if that table is
        inside the folder that the user has `given`.
        """
        found = [(match[1], kind) for kind, pattern in _PATHS.items() if (match := re.fullmatch(pattern, file))]
        parents = [each for each in _parents(file) if _WRITTEN.fullmatch(file) or len(each) >= len(given)]
        self._look_into([each for each in parents if each not in self._formats])
        for root, kind in found + [(each, kind) for each in parents if (kind := self._formats[each])]:
            if kind == _DELTA:
                return root
            raise InputError(
                f"{key}: {root} is {kind}, whose files may also hold rows that were deleted, replaced or never "
                "committed. Read it with its own engine, and export the rows to another folder as Parquet or Delta"
            )
        return None

    def _look_into(self, folders: list[str]) -> None:
        if not folders:
            return
        pairs = list(product(folders, _LOGS))
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            listings = (pool.map if "://" in folders[0] else map)(_first_names, map("/".join, pairs))
            for (folder, log), names in zip(pairs, listings, strict=True):
                self._formats[folder] = self._formats.get(folder) or _format(log, names)


def log_files(table: Folder) -> list[str]:
    """Return the files that describe a Delta table now: its last whole checkpoint, and all later ones."""
    names = list((table / _DELTA_LOG).sizes())
    start = max((name[:20] for name in names if re.fullmatch(r"\d{20}\.checkpoint\.parquet", name)), default="")
    return [f"{_DELTA_LOG}/{name}" for name in names if name >= start and name != "_last_checkpoint"]


def _parents(file: str) -> list[str]:
    """Return the folders above a file, nearest first."""
    parts = file.split("/")
    return ["/".join(parts[:end]) for end in range(len(parts) - 1, 2 if "://" in file else 1, -1)]


def _format(log: str, names: list[str]) -> str | None:
    return _LOGS[log][0] if log in _LOGS and any(re.fullmatch(_LOGS[log][1], name) for name in names) else None


def _first_names(folder: str) -> list[str]:
    """List some names in a folder: none if it cannot be listed, and `[""]` for an empty one on disk."""
    if "://" not in folder:
        with suppress(OSError):
            return os.listdir(folder) or [""]  # noqa: PTH208
        return []
    from raygnn.storage.buckets.folder import BucketFolder

    with suppress(PermissionError):
        prefix = (remote := BucketFolder(folder)).key()
        return [info.key[len(prefix) + 1 :] for info in islice(remote.bucket.walk(prefix), _NAMES_SEEN)]
    return []
