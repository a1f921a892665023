"""`TableSession`: find a job's tables, and open them to be read by a build's tasks."""

import glob
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from raygnn.graph.dataflow.runner import ThreadRunner
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Needs, Task, batches
from raygnn.graph.format import chunks
from raygnn.sources.limits import check_columns
from raygnn.sources.tables.files.file import TableFile
from raygnn.sources.tables.files.saved_table import ReadDataset, SavedTable
from raygnn.sources.tables.files.staging import FILES_PER_TASK
from raygnn.sources.tables.files.table import Session, Table
from raygnn.sources.tables.parts.header import without_data
from raygnn.sources.tables.parts.part import needs_of
from raygnn.sources.tables.parts.sql import SPILL_BYTES, spilling
from raygnn.spec.errors import InputError, excerpt
from raygnn.spec.fields import InMemory, RayDataset
from raygnn.spec.tables import Files
from raygnn.spec.units import MB
from raygnn.storage.folders import LocalFolder
from raygnn.storage.inputs.files import InputFile, list_files
from raygnn.storage.inputs.table_logs import TableLogs

_MEMORY_PER_COLUMN, _MOST_THREADS, _SORT_COLUMNS = MB, 4, 4


@dataclass(frozen=True)
class NamedFile:
    """A Parquet file that raygnn has written for a table of the user's, and what messages call that table."""

    path: Path
    origin: str


Inputs: TypeAlias = list[InputFile] | pa.Table | SavedTable | NamedFile
"""A table's data: its files, an Arrow table given in memory, the rows of a Ray Dataset, or those from a database."""


def find_inputs(spec: Files, key: str, read_dataset: ReadDataset | None = None) -> Inputs:
    """List the files that `spec.path` names, convert a table in memory to Arrow, or execute a Ray Dataset."""
    column_key = f"{key.removesuffix('.path')}.file_column"
    if spec.file_column and isinstance(spec.path, InMemory):
        raise InputError(f"{column_key}: {spec.path} has no files. Remove this key, and add the column to the table")
    if isinstance(spec.path, RayDataset):
        assert read_dataset is not None
        saved = read_dataset(spec.path.table, table := key.removesuffix(".path"))
        if not saved.is_ordered and (keep := getattr(spec, "duplicates", "error")) != "error":
            raise InputError(
                f"{table}.duplicates: no row is the {keep}, since this Ray Dataset was shuffled, sorted, joined or "
                "materialized. Drop the repeated ids in the Dataset, and remove this key"
            )
        return saved
    if not isinstance(spec.path, InMemory):
        places, logs = [place for place in spec.paths if not isinstance(place, InMemory)], TableLogs()
        files = [file for place in places for file in list_files(place, key, logs)]
        return [_with_name(file, spec.file_column, column_key) for file in files] if spec.file_column else files
    try:
        return as_arrow(spec.path.table, f"{key}: {spec.path}")
    except InputError:
        raise
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        cause = ". ".join(excerpt(each, 200) for each in error.args)
        raise InputError(
            f"{key}: {spec.path} cannot become an Arrow table: {cause}. Give each column one type"
        ) from None


def _with_name(file: InputFile, column: str, key: str) -> InputFile:
    """Give a file a column, as a hive folder would, that has its name up to the first dot."""
    if file.delta:
        raise InputError(f"{key}: the names of a Delta table's files have no meaning. Remove this key")
    if column.strip().lower() in map(str.lower, file.partition):
        raise InputError(f"{key}: the folders of {file} already give a column {column!r}. Choose another name")
    return replace(file, partition=file.partition | {column.strip(): Path(file.name).name.partition(".")[0]})


def as_arrow(given: Any, origin: str) -> pa.Table:
    """Convert a table in memory to Arrow. A pandas DataFrame's named index becomes the first columns."""
    if not type(given).__module__.startswith("pandas"):
        check_columns((table := pa.table(given)).num_columns, origin)
        return table
    check_columns(given.shape[1], origin)
    levels = [name for name in given.index.names if name is not None and name not in given.columns]
    return pa.Table.from_pandas(given.reset_index(levels) if levels else given)


def _ignores_nothing(name: str) -> bool:
    return False


def fingerprint_of(inputs: Inputs, ignores: Callable[[str], bool] = _ignores_nothing) -> Any:
    """Return what identifies a table's data in a fingerprint: its files and hive keys, or a hash of its rows."""
    assert not isinstance(inputs, NamedFile)
    if isinstance(inputs, SavedTable):
        return inputs.fingerprint
    if isinstance(inputs, list):
        return [
            (Path(file.name).name, file, *(each for each in file.partition.items() if not ignores(each[0])))
            for file in inputs
        ]
    digest = xxhash.xxh3_128()
    for batch in inputs.to_batches(2**16):
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as stream:
            stream.write_batch(batch)
        digest.update(sink.getvalue())
    return [inputs.schema.names, digest.hexdigest()]


@dataclass
class TableSession(Session):
    """Opens a job's tables."""

    _described: dict[Any, list[TableFile]] = field(default_factory=dict)
    _held: list[Any] = field(default_factory=list)
    """The objects whose `id` is in a key of `_described`, so that no other gets it."""

    def open(self, spec: Files, inputs: Inputs, named: Sequence[str], key: str, *, all_columns: bool = False) -> Table:
        """Open a table in which the `named` columns can be read. `key` is its key in the job, for messages."""
        files = self._described.get(identity := (id(spec), id(inputs), key))
        if files is None or any(file.needs_names for file in files):
            files = self._described[identity] = self._describe(spec, inputs, named, key)
            self._held += [spec, inputs]
        return Table(files, spec, named, self, all_columns)

    def _describe(self, spec: Files, inputs: Inputs, named: Sequence[str], key: str) -> list[TableFile]:
        if isinstance(inputs, NamedFile):
            return [TableFile.of(list_files(inputs.path, key)[0], inputs.origin, Files(), named)]
        if isinstance(inputs, SavedTable):
            return [TableFile.of(list_files(inputs.path, key)[0], f"the Ray Dataset of {key}", Files(), named)]
        if not isinstance(inputs, list):
            return [TableFile.of(self._saved(inputs, key), f"the table of {key}", Files(), named)]
        most, spec, tasks = 8 * chunks.CHUNK_BYTES, without_data(spec), []
        # Only JSON is read to its end. Of the other formats, a megabyte at most is read.
        sizes = [
            min(file.size, most if ".json" in file.name.lower() or ".ndjson" in file.name else MB) for file in inputs
        ]
        for files in batches(list(zip(inputs, sizes, strict=True)), sizes, FILES_PER_TASK * MB):
            needs = sum((needs_of(file, size) for file, size in files), Needs())
            tasks.append(Task(partial(_describe_files, [file for file, _ in files], spec, named), needs))
        return [file for files in self.steps.map("opening the tables", tasks) for file in files]

    def _saved(self, table: pa.Table, key: str) -> InputFile:
        """Write a table that is in memory as a Parquet file, with row groups that tasks can read by themselves."""
        path = Path(tempfile.mkdtemp(dir=self.steps.scratch), "given")
        rows = min(chunks.nodes_per_task(), len(table) * chunks.CHUNK_BYTES // max(1, table.nbytes))
        try:
            pq.write_table(table, path, max(1, rows))
        except pa.ArrowNotImplementedError as error:
            raise InputError(
                f"{key}: a column has a type that cannot be read: {excerpt(error, 200)}. Drop it, or make it text"
            ) from None
        return list_files(path, key)[0]


def _describe_files(files: Sequence[InputFile], spec: Files, named: Sequence[str]) -> list[TableFile]:
    def described(file: InputFile) -> TableFile:
        return TableFile.of(file, str(file), spec, named)

    if all(file.is_local for file in files):
        return list(map(described, files))
    with ThreadPoolExecutor(FILES_PER_TASK) as pool:  # They mostly wait for the bucket.
        return list(pool.map(described, files))


@contextmanager
def local_session(parent: Path | None = None) -> Iterator[TableSession]:
    """Read tables outside a build, on this process's threads and in a temporary folder, which is in `parent`."""
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        (work := Path(scratch, "work")).mkdir()
        runner = ThreadRunner(min(_MOST_THREADS, os.cpu_count() or 1))
        yield TableSession(Steps(runner, LocalFolder(work), Path(scratch), lambda _: None), _ignores_nothing)


def sorted_rows(path: Path, scratch: Path, rows: int) -> Iterator[pa.RecordBatch]:
    """Yield a Parquet file's rows, so many at a time, sorted by their values. DuckDB spills to `scratch` if need be.

    Long keys are slow, so only the first few plain columns count as they are. A hash of the row breaks ties.
    """
    types = pq.read_schema(path).types
    names = [f"c{at}" for at in range(len(types))]
    plain = [name for name, kind in zip(names, types, strict=True) if not pa.types.is_nested(kind)][:_SORT_COLUMNS]
    keys = [*plain, f"hash({', '.join(names)})"]
    threads = min(_MOST_THREADS, os.cpu_count() or 1)
    with spilling(scratch, threads, SPILL_BYTES + len(types) * _MEMORY_PER_COLUMN) as db:
        query = f"FROM read_parquet(?, hive_partitioning = false) AS t({', '.join(names)}) ORDER BY {', '.join(keys)}"
        yield from db.sql(query, params=[glob.escape(str(path))]).to_arrow_reader(rows)
