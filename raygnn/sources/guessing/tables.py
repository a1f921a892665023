"""Open a table without a job that describes it, guess its header and comments, and sample its values."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from raygnn.sources.tables.columns.splits import snake_case
from raygnn.sources.tables.files.delimited import BLANKS
from raygnn.sources.tables.files.session import TableSession, find_inputs
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.parts.cells import reading
from raygnn.sources.tables.parts.sql import query, spilling
from raygnn.spec.errors import InputError
from raygnn.spec.loading.loader import load_section
from raygnn.spec.tables import Files

_ROWS_SEEN = 10_000
_USUAL = {  # The usual column names for each role, the likeliest first.
    "id": (r"(node_?)?id", r"node|key"),
    "source": (r"(source|src|from|head)(_?node)?(_?id)?|(id|node)_?1",),
    "target": (r"(target|dst|dest|to|tail)(_?node)?(_?id)?|(id|node)_?2",),
    "label": (r"labels?", r"class", r"target", r"y"),
    "relation": (r"relation(_?(id|type))?|rel|edge_type|predicate",),
}
_INDEX_NAMES = ("", "unnamed: 0", "__index_level_0__")  # what pandas adds to a table


@dataclass
class GuessedTable:
    """An open table, and the `keys` that have been guessed so far for its section of the job."""

    file: Table
    keys: dict[str, Any]
    first_line: str = ""
    """The file's first line if it is a comment, and otherwise ""."""
    taken: set[int] = field(default_factory=set)
    """The columns that have a role."""

    @property
    def free(self) -> list[int]:
        """The columns that have no role yet, apart from a pandas index."""
        names = enumerate(self.file.names)
        return [at for at, name in names if at not in self.taken and name.lower() not in _INDEX_NAMES]

    def usual(self, role: str) -> list[int]:
        """Return the free columns with a name that is usual for this role."""
        return [at for pattern in _USUAL[role] for at in self.named(pattern)]

    def named(self, pattern: str) -> list[int]:
        return [at for at in self.free if re.fullmatch(pattern, snake_case(self.file.names[at]))]

    def take(self, key: str, column: int) -> None:
        """Give a column a role, by naming it under `key`. A column without a name is given by its position."""
        name = self.file.names[column]
        self.keys |= {key: name} if name else {key: column, "header": True}
        self.taken.add(column)

    def head(self, column: int) -> list[str | None]:
        first = self.file.rows.head([column], _ROWS_SEEN)
        return list(query(first, f"SELECT c{column}::VARCHAR FROM part").column(0).to_pylist())

    def sample(self, columns: list[int]) -> pa.Table:
        """Return a repeatable sample of rows from all over the table, since it may be sorted by its label."""
        return self.query(columns, f"FROM whole ORDER BY hash(row) LIMIT {_ROWS_SEEN}")

    def query(self, columns: Sequence[int], sql: str) -> pa.Table:
        """Run a query that reads some columns of all the rows once, by the name `whole`."""
        rows = self.file.rows
        batches = (batch for table in rows.read(columns) for batch in table.to_batches())
        stream = pa.RecordBatchReader.from_batches(rows.head(columns, 0).schema, batches)
        with reading(self.file.origin), spilling(self.file.steps.scratch, 1) as db:
            db.register("whole", stream.__arrow_c_stream__())
            return db.sql(sql).to_arrow_table()


def open_table(
    session: TableSession, path: str, key: str, label: str | None, ids: Collection[str] = ()
) -> GuessedTable:
    """Open a table, guessing whether it has comments and a header.

    `key` is `--edges` or `--nodes`. `ids` are some ids that the table should have, which show a first row to be data.
    """

    def opened(**keys: Any) -> GuessedTable:
        spec = load_section(Files, keys := {"path": path, **keys}, key)
        named = [label or "label", "id", "source", "target"]
        return GuessedTable(session.open(spec, find_inputs(spec, key), named, key, all_columns=True), keys)

    if (table := opened()).file.delimiter is None:
        return table
    comment, first_line = {}, " ".join(table.file.names)
    if first_line[:1] in ("#", "%") and _begins_with_a_comment(table):
        table = opened(**(comment := {"comment": first_line[0]}))
    if _lacks_header(table, 2 if key == "--edges" else 1, ids):
        table = opened(**comment, header=False)
    table.first_line = first_line if comment else ""
    return table


def _begins_with_a_comment(table: GuessedTable) -> bool:
    """Return whether a first line that starts with `#` or `%` is a comment, and not a header that starts so."""
    with suppress(InputError):
        table.head(0)
        return table.file.delimiter == BLANKS
    return True


def _lacks_header(table: GuessedTable, id_columns: int, ids: Collection[str]) -> bool:
    """Return whether the first line is data: its id columns hold numbers, or ids that also occur elsewhere."""
    if table.usual("source" if id_columns == 2 else "id"):
        return False
    names = table.file.names[:id_columns]
    if any(name.isdecimal() or name in ids for name in names):
        return True
    columns = range(len(names) + (id_columns == 2 and len(table.file.names) == 3))  # A triple's target is third.
    return any(name in table.head(column) for column in columns for name in names)
