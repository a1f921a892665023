"""Read a user's list of node ids (`seeds`), and find those nodes in a store."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.graph.format.manifest import SPLITS, Manifest, target_file
from raygnn.graph.format.store_files import fetched
from raygnn.graph.format.user_ids import UserIds
from raygnn.spec.errors import InputError, counted, excerpt
from raygnn.spec.fields import given_location
from raygnn.spec.tables import Files
from raygnn.storage.folders import Location
from raygnn.storage.inputs.files import list_files, one_file
from raygnn.storage.npy import map_array

if TYPE_CHECKING:
    from raygnn.sources.tables.files.session import Inputs

_FILE_ENDINGS = (".txt", ".csv", ".tsv", ".gz", ".zst", ".jsonl", ".parquet", ".feather", ".npy")


def read_ids(given: str | os.PathLike[str] | Iterable[Any], id_column: str) -> list[str]:
    """Return the ids in `given` as text, by which they are matched. A string is a path, or else comma-separated ids."""
    from raygnn.sources.tables.files.saved_table import SavedTable

    values: Any
    if isinstance(given, SavedTable):
        have = [name for name in (id_column, "id") if name.lower() in map(str.lower, given.names)]
        values = _read_column(Files(), given, have[0] if have else "0" if len(given.names) == 1 else id_column)
    elif isinstance(given, os.PathLike) or (isinstance(given, str) and _is_path(given)):
        values = _read_files(given_location(given, "seeds"), id_column)
    elif isinstance(given, str):
        values = given.split(",")
    elif hasattr(given, "columns"):
        raise InputError("seeds: give the table's column of ids, and not the whole table")
    else:
        values = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(values, Iterable):
        raise InputError(f"seeds: give a list of ids or a file of them, not {excerpt(repr(given))}")
    ids = [text for value in values if value is not None and (text := str(value).strip())]
    if not ids:
        raise InputError("seeds: no id is listed. Give at least one, or leave seeds out to predict for every node")
    return ids


def nodes_of(ids: Sequence[Any] | None, key: str, store: Location, manifest: Manifest, node_type: int) -> np.ndarray:
    """Return the global ids of the user's `ids`, or of all nodes in input order if `ids` is None."""
    with fetched(store, manifest, manifest.id_files([node_type])) as files:
        known = UserIds(files, manifest, node_type)
        nodes = np.array(known.global_id) if ids is None else known.find(pa.array(ids, pa.large_string()))
    if ids is not None and (unknown := np.flatnonzero(nodes < 0)).size:
        raise InputError(
            f"{key}: the graph has no {manifest.node_types[node_type].name} {excerpt(ids[unknown[0]])!r} "
            f"({counted(len(unknown), 'such id')} in all). Remove it, or give the graph that has it"
        )
    return nodes


def nodes_or_new(ids: pa.Array, key: str, store: Location, manifest: Manifest, node_type: int) -> np.ndarray:
    """Like `nodes_of`, but return -1 for an id that the graph lacks, if it has the form of the graph's own."""
    with fetched(store, manifest, manifest.id_files([node_type])) as files:
        known = UserIds(files, manifest, node_type)
        nodes, dtype = known.find(ids), known.of_input_ids(np.empty(0, np.int64)).type
    new, name = ids.filter(nodes < 0), manifest.node_types[node_type].name
    problem = f"{key}: a new {name} needs an id like the graph's, which are {dtype}."
    try:
        written = new.cast(dtype).cast(new.type)
    except pa.ArrowInvalid as error:
        raise InputError(f"{problem} {excerpt(error, 200)}") from None
    if pa.types.is_integer(dtype) and len(changed := np.flatnonzero(pc.not_equal(written, new))):
        raise InputError(f"{problem} Write {new[changed[0]].as_py()!r} as {written[changed[0]].as_py()}")
    return nodes


def rows_of(ids: list[str], store: Location, manifest: Manifest) -> dict[str, np.ndarray]:
    """Return the rows of each split whose seed is one of the user's `ids`. Raise if an id is in no split."""
    nodes = nodes_of(ids, "seeds", store, manifest, manifest.targets.node_type)
    with fetched(store, manifest, [target_file(split, "node") for split in SPLITS]) as files:
        seeds = {split: files.map(target_file(split, "node")) for split in SPLITS}
        rows = {split: np.flatnonzero(np.isin(each, nodes)) for split, each in seeds.items()}
        if (absent := np.flatnonzero(~np.isin(nodes, np.concatenate([seeds[s][rows[s]] for s in SPLITS])))).size:
            what = (
                "is the source of no edge. Use pairs or top_k"
                if manifest.targets.edges
                else "has no row in task.labels. Add one, with an empty label"
            )
            raise InputError(f"seeds: {excerpt(ids[absent[0]])!r} (one of {counted(len(absent), 'such id')}) {what}")
    return rows


def _is_path(text: str) -> bool:
    return "://" in text or os.path.exists(os.path.expanduser(text)) or text.lower().endswith(_FILE_ENDINGS)  # noqa: PTH110, PTH111


def _read_files(place: Location, id_column: str) -> list[Any]:
    """Read ids from a `.npy` file, from tables whose header names the id column, or from text with one id per line."""
    from raygnn.sources.tables.files.delimited import BLANKS, Delimited
    from raygnn.sources.tables.files.file import TableFile

    files, named = list_files(place, "seeds"), [id_column, "id"]
    if files[0].name.lower().endswith(".npy"):
        try:
            with one_file(place, "seeds").local() as path:
                return map_array(path).ravel().tolist()
        except (ValueError, EOFError, OverflowError) as error:
            raise InputError(f"seeds: {place} is not an array of ids: {excerpt(error, 200)}") from None
    parts = (TableFile.of(file, str(file), Files(), named) for file in files)
    if (first := next((part for part in parts if part.names), None)) is None:
        return []
    have = [name for name in named if name.lower() in map(str.lower, first.names)]
    if isinstance(layout := first.layout, Delimited) and layout.titles:
        have = have if len(first.names) > 1 and layout.delimiter != BLANKS else []  # Else line 1 is an id, too.
    is_list = isinstance(first.layout, Delimited) and not have
    spec = Files(header=False, delimiter="\x1f", comment="") if is_list else Files()
    wanted = have[0] if have else "0" if is_list or len(first.names) == 1 else id_column
    return _read_column(spec, files, wanted)


def _read_column(spec: Files, inputs: "Inputs", wanted: str) -> list[Any]:
    from raygnn.sources.tables.files.session import local_session

    with local_session() as session:
        file = session.open(spec, inputs, [wanted], "seeds")
        column = file.find_ids(wanted, "seeds")
        return file.load([column])[f"c{column}"].to_pylist()
