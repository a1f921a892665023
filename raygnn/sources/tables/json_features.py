"""Read node features from a JSON object, `{id: [indices of ones]}` or `{id: [values]}`, parsed as a stream."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import ijson
import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from raygnn.graph.format.chunks import FeatureChunk
from raygnn.graph.format.schema import FeatureGroup
from raygnn.sources.limits import LONGEST_ROW, row_too_long
from raygnn.sources.tables.columns.features import rule_of
from raygnn.sources.tables.columns.id_text import without_zeros
from raygnn.sources.tables.features import check_one_entry_per_node
from raygnn.sources.tables.files.session import Inputs, TableSession
from raygnn.sources.tables.files.text import unpacked
from raygnn.spec.errors import InputError, excerpt
from raygnn.spec.tables import MOST_WIDTH, Feature, NumberRules
from raygnn.spec.units import MB
from raygnn.storage.inputs.files import InputFile

_ENTRIES_PER_BATCH = 2048
_BUFFER_BYTES = 2 * MB  # Large, because the parser rescans an unfinished string with each new buffer.
_SCHEMA = pa.schema({"row": pa.int64(), "key": pa.string(), "numbers": pa.list_(pa.float64())})


def is_json_table(inputs: Inputs) -> bool:
    """Return whether `.json` files are a table (JSON lines or an array of objects), not one object keyed by id."""
    assert isinstance(inputs, list)
    with inputs[0].open() as file, unpacked(file, str(inputs[0])) as stream:
        return (
            bool(re.search(rb"\A(\xef\xbb\xbf)?\s*\[|\}[ \t\r]*\n\s*\{", stream.read(_BUFFER_BYTES))) or len(inputs) > 1
        )


class JsonFeatures:
    """A `FeaturePart` from a JSON file. It loads the lists into the DuckDB table `table`, and joins it to `nodes`."""

    def __init__(
        self,
        spec: Feature,
        file: InputFile,
        key: str,
        session: TableSession,
        nodes: str,
        table: str,
        defaults: NumberRules,
    ) -> None:
        db = session.db
        self._path, self._db, self._nodes, self._table = str(file), db, nodes, table
        db.execute(f"CREATE TABLE {table} (row BIGINT, key VARCHAR, numbers DOUBLE[])")
        with file.local() as path:
            for batch in _batches(path, str(file)):
                db.from_arrow(batch).insert_into(table)
        if not spec.match_case:
            db.execute(f"UPDATE {table} SET key = {without_zeros('key')} WHERE key NOT IN (SELECT key FROM {nodes})")
        check_one_entry_per_node(db, nodes, table, str(file), session.notes)
        self._indices, width = self._choose_encoding(spec, key)
        scale = "none" if self._indices or defaults.scale == "none" else "auto"
        self.groups = [FeatureGroup(Path(file.name).name, width, rule=rule_of(spec, NumberRules(), scale))]

    def chunks(self, rows: int) -> Iterator[FeatureChunk]:
        query = f"SELECT numbers FROM {self._table} JOIN {self._nodes} AS nodes USING (key) ORDER BY nodes.row"
        with self._db.cursor() as cursor:
            for batch in cursor.sql(query).to_arrow_reader(rows):
                shape, lists = (len(batch), self.groups[0].width), batch["numbers"]
                numbers = lists.flatten().to_numpy(zero_copy_only=False)
                if self._indices:
                    indptr = np.asarray(lists.offsets) - lists.offsets[0].as_py()
                    ones = csr_array((np.ones(len(numbers), np.float32), numbers.astype(np.int32), indptr), shape)
                    ones.sum_duplicates()
                    yield ones.minimum(1)
                else:
                    yield np.where(abs(numbers) > np.finfo(np.float32).max, np.inf, numbers).reshape(shape)

    def place(self, node: int) -> str:
        ((key,),) = self._db.execute(f"SELECT key FROM {self._nodes} WHERE row = ?", [node]).fetchall()
        return f"{self._path}, id {excerpt(key)!r}"

    def _choose_encoding(self, spec: Feature, key: str) -> tuple[bool, int]:
        """Return whether the lists are indices, and the number of features."""
        shortest, longest, short_id, largest, odd_id = self._db.execute(
            "SELECT min(len(numbers)), max(len(numbers)), arg_min(key, len(numbers)), max(list_max(numbers)), "
            "min(key) FILTER (len(list_filter(numbers, lambda n: n IS NULL OR n < 0 OR n <> floor(n))) > 0) "
            f"FROM {self._table}"
        ).fetchall()[0]
        if longest == 0:
            raise InputError(f"{self._path}: every list is empty. Leave the file out of the features")
        if spec.encoding == "auto" and odd_id is None and (shortest == longest or largest <= 1 < longest):
            raise InputError(
                f"{key}: the lists of whole numbers in {self._path} could be values or the "
                "indices of ones. Add encoding: values or encoding: indices"
            )
        if spec.encoding == "values" or (spec.encoding == "auto" and odd_id is not None):
            if shortest != longest or spec.width not in (None, longest):
                raise InputError(
                    f"{self._path}, id {excerpt(short_id)!r}: {shortest} values, where {spec.width or longest} are "
                    "expected. Give every id as many values, or only indices, which are whole numbers from 0"
                )
            return False, longest
        if odd_id is not None:
            raise InputError(f"{self._path}, id {excerpt(odd_id)!r}: indices must be whole numbers from 0")
        if largest >= (limit := spec.width or MOST_WIDTH):
            raise InputError(
                f"{key}: {self._path} has the index {largest:.15g}, and the width is at most {limit:,}. Number the "
                "features from 0" + ", or raise width" * (largest < MOST_WIDTH)
            )
        return True, spec.width or int(largest) + 1


class _Entries:
    """Iterates over the file's (id, list) pairs. The parser calls `read`, which refuses an entry that is too long."""

    def __init__(self, file: IO[bytes], path: str) -> None:
        self._file, self._path, self._done, self._pending = file, path, 0, 0

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        for entry in ijson.kvitems(self, "", use_float=True, buf_size=_BUFFER_BYTES):
            self._done, self._pending = self._done + 1, 0
            yield entry

    def read(self, size: int) -> bytes:
        if self._pending > LONGEST_ROW:
            raise row_too_long(f"{self._path}, near entry {self._done + 1}")
        block = self._file.read(size)
        block = block if self._done or self._pending else block.removeprefix(b"\xef\xbb\xbf")
        self._pending += len(block)
        return block


def _batches(file_path: Path, path: str) -> Iterator[pa.Table]:
    try:
        with file_path.open("rb") as packed, unpacked(packed, path) as file:
            entries = enumerate(_Entries(file, path))
            while batch := list(itertools.islice(entries, _ENTRIES_PER_BATCH)):
                yield _to_table(batch, path)
    except (ijson.JSONError, UnicodeError) as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        raise InputError(
            f"{path} is not one JSON object in UTF-8: {' '.join(cause.split('(right here)')[0].split())}. "
            'It should look like {"id": [1, 2]}, with no NaN'
        ) from None


def _to_table(batch: list[tuple[int, tuple[str, Any]]], path: str) -> pa.Table:
    for _, (key, numbers) in batch:
        if not isinstance(numbers, list) or not set(map(type, numbers)) <= {int, float, type(None)}:
            raise InputError(f"{path}, id {excerpt(key)!r}: expected a list of numbers, not {excerpt(numbers)}")
    rows = [{"row": row, "key": key.strip(), "numbers": numbers} for row, (key, numbers) in batch]
    try:
        return pa.Table.from_pylist(rows, _SCHEMA)
    except (pa.ArrowInvalid, OverflowError) as error:
        raise InputError(f"{path}: a number is too large to be a feature ({error}). Scale it down") from None
