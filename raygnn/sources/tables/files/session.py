"""`TableSession`: a DuckDB database with a memory limit, and a scratch folder, in which a job's tables are read."""

import glob
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from raygnn.sources.limits import check_columns
from raygnn.sources.tables.files.file import TableFile
from raygnn.sources.tables.files.saved_table import ReadDataset, SavedTable
from raygnn.sources.tables.files.staging import Stager, stage_here
from raygnn.sources.tables.files.table import Database, Table
from raygnn.spec.errors import InputError, excerpt
from raygnn.spec.fields import InMemory, RayDataset
from raygnn.spec.tables import Files
from raygnn.spec.units import MB
from raygnn.storage.inputs.files import InputFile, list_files
from raygnn.storage.inputs.table_logs import TableLogs

# DuckDB spills to disk beyond this much memory.
_BASE_MEMORY, _MEMORY_PER_COLUMN = 512 * MB, MB
_MOST_THREADS, _FILES_AT_ONCE, _SORT_COLUMNS = 4, 16, 4

Inputs: TypeAlias = list[InputFile] | pa.Table | SavedTable
"""A table's data: its files, an Arrow table if it was given in memory, or the rows of a Ray Dataset."""


def find_inputs(spec: Files, key: str, read_dataset: ReadDataset | None = None) -> Inputs:
    """List the files that `spec.path` names, convert a table in memory to Arrow, or execute a Ray Dataset."""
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
        return [file for place in places for file in list_files(place, key, logs)]
    try:
        return as_arrow(spec.path.table, f"{key}: {spec.path}")
    except InputError:
        raise
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        cause = ". ".join(excerpt(each, 200) for each in error.args)
        raise InputError(
            f"{key}: {spec.path} cannot become an Arrow table: {cause}. Give each column one type"
        ) from None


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
class TableSession(Database):
    """Opens tables in one DuckDB database, and raises its memory limit as their columns add up."""

    _memory: int = _BASE_MEMORY

    def open(self, spec: Files, inputs: Inputs, named: Sequence[str], key: str, *, all_columns: bool = False) -> Table:
        """Open a table in which the `named` columns can be read. `key` is its key in the job, for messages."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        if isinstance(inputs, list):
            with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
                files = list(pool.map(lambda file: TableFile.of(file, str(file), spec, named), inputs))
        elif isinstance(inputs, SavedTable):
            files = [TableFile.of(list_files(inputs.path, key)[0], f"the Ray Dataset of {key}", Files(), named)]
        else:
            try:
                pq.write_table(inputs, folder / "given")
            except pa.ArrowNotImplementedError as error:
                raise InputError(
                    f"{key}: a column has a type that cannot be read: {excerpt(error, 200)}. Drop it, or make it text"
                ) from None
            files = [TableFile.of(list_files(folder / "given", key)[0], f"the table of {key}", Files(), named)]
        table = Table(files, spec, named, self, folder, all_columns)
        self.raise_memory_limit(len(table.names) * _MEMORY_PER_COLUMN)
        return table

    def raise_memory_limit(self, more: int) -> None:
        """Raise DuckDB's memory limit by `more` bytes."""
        self._memory += more
        self.db.execute(f"SET memory_limit = '{self._memory}B'")


@contextmanager
def open_session(
    scratch: Path, stager: Stager | None = None, ignores: Callable[[str], bool] = _ignores_nothing
) -> Iterator[TableSession]:
    """Start DuckDB, spilling to `scratch`. Files are staged in this process unless a `stager` is given."""
    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,  # It would download them.
        "autoload_known_extensions": False,
        "temp_directory": str(scratch / "duckdb"),
        "threads": min(_MOST_THREADS, os.cpu_count() or 1),
    }
    with duckdb.connect(config=config) as db:
        # In a notebook without ipywidgets the bar is off, and DuckDB refuses any SET of it. Cursors start with it off.
        if db.execute("SELECT current_setting('enable_progress_bar')").fetchall() == [(True,)]:
            db.execute("SET enable_progress_bar = false")
        # Keep joins as written, so that the hash table is built from the nodes and the edges are streamed.
        db.execute("SET disabled_optimizers = 'build_side_probe_side,join_order'")
        yield TableSession(db, scratch, stager or stage_here, ignores)


def sorted_rows(path: Path, scratch: Path, rows: int) -> Iterator[pa.RecordBatch]:
    """Yield a Parquet file's rows, so many at a time, sorted by their values. DuckDB spills to `scratch` if need be.

    Long keys are slow, so only the first few plain columns count as they are. A hash of the row breaks ties.
    """
    types = pq.read_schema(path).types
    names = [f"c{at}" for at in range(len(types))]
    plain = [name for name, kind in zip(names, types, strict=True) if not pa.types.is_nested(kind)][:_SORT_COLUMNS]
    keys = [*plain, f"hash({', '.join(names)})"]
    with open_session(scratch) as session:
        session.raise_memory_limit(len(types) * _MEMORY_PER_COLUMN)
        query = f"FROM read_parquet(?, hive_partitioning = false) AS t({', '.join(names)}) ORDER BY {', '.join(keys)}"
        yield from session.db.sql(query, params=[glob.escape(str(path))]).to_arrow_reader(rows)
