"""The current version of a Delta table, as `deltalake` reads it from the table's log."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from raygnn.spec.errors import InputError, excerpt
from raygnn.storage.folders import Folder
from raygnn.storage.inputs.table_logs import log_files

_EXPORT = "Export its rows to another folder as Parquet"
_READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
}


@dataclass(frozen=True)
class Snapshot:
    """The schema and the data files of one version of a Delta table."""

    schema: pa.Schema
    files: dict[str, dict[str, Any]]
    """The partition values of each live file, by its path in the table. The oldest file comes first."""


def read_snapshot(table: Folder, key: str) -> Snapshot:
    """Read a Delta table's current version, and refuse a table with features that raygnn cannot read.

    If the table is in a bucket, `deltalake` gets a local copy of the log, so it needs no credentials of its own.
    """
    origin = f"{key}: {table} is a Delta table"
    try:
        import deltalake
    except ImportError:
        raise InputError(f"{origin}. To read it, pip install 'raygnn[delta]'") from None
    with table.first_contact(key), table.fetched(log_files(table)) as folder:
        try:
            delta = deltalake.DeltaTable(folder)
            schema, actions = pa.schema(delta.schema().to_arrow()), pa.table(delta.get_add_actions())
        except Exception as error:  # Some of what it raises is a plain Exception.
            raise InputError(f"{origin} whose log cannot be read: {excerpt(error, 200)}. {_EXPORT}") from None
        features = {*(delta.protocol().reader_features or ())} - _READER_FEATURES
        if delta.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            features.add("column mapping")
    if features:
        raise InputError(f"{origin} with {excerpt(min(features))}, which raygnn does not read. {_EXPORT}")
    if "deletion_vector" in actions.column_names and actions["deletion_vector"].null_count < len(actions):
        raise InputError(
            f"{origin} with deletion vectors, which raygnn does not read. Run REORG TABLE ... APPLY (PURGE) on it"
        )
    wanted = [name for name in ("path", "partition") if name in actions.column_names]
    live = actions.select(wanted).take(actions["modification_time"].to_numpy().argsort(kind="stable")).to_pylist()
    if any(re.match(r"/|\w+:/", each["path"]) for each in live):
        raise InputError(f"{origin} whose files are elsewhere, as a shallow clone's are. {_EXPORT}")
    return Snapshot(schema, {unquote(each["path"]): each.get("partition") or {} for each in live})
