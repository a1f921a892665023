"""Read JSON lines, or one JSON array of objects, as a table. DuckDB parses them a block at a time.

A scalar becomes the text that a CSV file would have for it, and a list stays a list.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.sources.limits import LONGEST_ROW, check_columns
from raygnn.sources.tables.files.delimited import tidy
from raygnn.sources.tables.files.text import Text
from raygnn.sources.tables.parts.sql import cursor
from raygnn.spec.errors import InputError
from raygnn.spec.units import MB
from raygnn.storage.inputs.files import InputFile

_ITEMS = {  # Types of list items, by DuckDB's name. Each can hold the values of those before it.
    "NULL": pa.null(),
    "BOOLEAN": pa.bool_(),
    "BIGINT": pa.int64(),
    "DOUBLE": pa.float64(),
    "VARCHAR": pa.string(),
}


def is_json(start: str, name: str) -> bool:
    """Return whether a file is JSON, from its name and first text.

    The first character alone is not enough, since the first column of a delimited file may hold JSON.
    """
    if re.search(r"\.(nd)?jsonl?(\.\w+)?$", name, re.IGNORECASE):
        return bool(re.search(r"(?m)^[ \t]*[\[{]", start))
    return bool(re.match(r'\s*(\[\s*)?\{\s*["}]', start)) and start.lstrip().partition("\n")[0].rstrip()[-1] in "[{}]"


@dataclass(frozen=True)
class JsonLines:
    """The parser for one file of JSON lines, or of one JSON array if `is_array`."""

    text: Text
    is_array: bool

    def schema(self, file: InputFile) -> dict[str, pa.DataType]:
        """Return each key's type. This reads the whole file, since a row may leave out any key that is null."""
        types = dict[str, pa.DataType]()
        with cursor() as db:
            for _ in self._blocks(file, db):
                ((found,),) = db.execute("SELECT json_group_structure(record::JSON) FROM block").fetchall()
                for name, structure in json.loads(found).items() if (found or "").startswith("{") else ():
                    types[name] = common_type(types.get(name, pa.null()), _type_of(structure))
                check_columns(len(types), self.text.origin)
        if types and all(map(pa.types.is_map, types.values())):
            raise InputError(
                f"{self.text.origin} has only objects as its values. Write one row on each line, as pandas does with "
                'orient="records", lines=True'
            )
        return types

    def tables(
        self, file: InputFile, names: Sequence[str], types: Sequence[pa.DataType]
    ) -> Iterator[list[pa.ChunkedArray]]:
        """Yield the columns `names` of each block, converted to `types`."""
        pointers = ["/" + name.replace("~", "~0").replace("/", "~1") for name in names]
        cells = ", ".join(_cell(f"cells[{at}]", kind) for at, kind in enumerate(types, 1))
        query = f"SELECT {cells} FROM (SELECT json_extract_string(record, $1) AS cells FROM block)"
        with cursor() as db:
            for _ in self._blocks(file, db):
                columns = db.sql(query, params=[pointers]).to_arrow_table().columns
                yield [tidy(each) if each.type == "string" else each for each in columns]

    def place(self, file: InputFile, row: int) -> str:
        before = 0
        for lines in () if self.is_array else (block["line"] for block in self._lines(file)):
            if row - before < len(lines):
                return self.text.place(lines[row - before].as_py())
            before += len(lines)
        return f"{self.text.origin}, row {row + 1}"

    def _lines(self, file: InputFile) -> Iterator[pa.Table]:
        for first, text in self.text.blocks(file):
            lines = pc.ascii_trim_whitespace(pc.split_pattern(pa.array([text], pa.string()), "\n").flatten())
            if len(filled := np.flatnonzero(pc.binary_length(lines))):
                yield pa.table({"line": first + filled, "record": lines.take(filled)})

    def _blocks(self, file: InputFile, db: duckdb.DuckDBPyConnection) -> Iterator[None]:
        """Register each block in turn as the DuckDB table `block`, check its JSON, and yield."""
        for block in [self._array(file, db)] if self.is_array else self._lines(file):
            db.register("block", block)
            wrong = "SELECT line FROM block WHERE NOT (starts_with(record, '{') AND json_valid(record)) LIMIT 1"
            for (line,) in db.execute(wrong).fetchall():
                place = self.place(file, line - 1) if self.is_array else self.text.place(line)
                raise InputError(f'{place}: not a whole JSON object. Write each row like {{"id": 1}}, on one line')
            yield

    def _array(self, file: InputFile, db: duckdb.DuckDBPyConnection) -> pa.Table:
        whole, remedy = b"", "Write it as JSON lines, with one object on each line"
        for _, text in self.text.blocks(file):
            if len(whole := whole + text) > LONGEST_ROW:
                raise InputError(f"{self.text.origin} is a JSON array of over {LONGEST_ROW // MB}MB. {remedy}")
        try:
            records = db.sql(
                "SELECT unnest(json_extract($1, '$[*]'))::VARCHAR", params=[whole.decode()]
            ).to_arrow_table()
        except duckdb.InvalidInputException:
            raise InputError(f"{self.text.origin} is not a whole JSON array. {remedy}") from None
        return pa.table({"line": np.arange(len(records)) + 1, "record": records.column(0)})


def common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Return a type that can hold the values of both types. Text is the fallback."""
    if pa.types.is_list(one) and pa.types.is_list(other):
        return pa.list_(max(one.value_type, other.value_type, key=list(_ITEMS.values()).index))
    return other if one in (other, pa.null()) else one if other == pa.null() else pa.string()


def _type_of(structure: Any) -> pa.DataType:
    if isinstance(structure, list) and isinstance(structure[0], str):
        return pa.list_(_ITEMS.get(structure[0].removeprefix("U"), pa.string()))
    if isinstance(structure, dict):
        return pa.map_(pa.string(), pa.string())
    return pa.null() if structure == "NULL" else pa.string()


def _cell(text: str, kind: pa.DataType) -> str:
    if pa.types.is_map(kind):
        return f"{text}::JSON::MAP(VARCHAR, VARCHAR)"
    if pa.types.is_list(kind):
        return f"{text}::JSON::{next(name for name, each in _ITEMS.items() if each == kind.value_type)}[]"
    return text
