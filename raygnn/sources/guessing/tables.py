"""Opens a table of which nothing is known, and looks at its values."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from raygnn.sources.tables.columns.splits import plain
from raygnn.sources.tables.files.delimited import BLANKS
from raygnn.sources.tables.files.session import TableSession, find_inputs
from raygnn.sources.tables.files.table import Table
from raygnn.spec.errors import InputError
from raygnn.spec.loading.loader import load_section
from raygnn.spec.tables import Files

_ROWS_SEEN = 10_000
_USUAL = {  # the likeliest first
    "id": (r"(node_?)?id", r"node|key"),
    "source": (r"(source|src|from|head)(_?node)?(_?id)?|(id|node)_?1",),
    "target": (r"(target|dst|dest|to|tail)(_?node)?(_?id)?|(id|node)_?2",),
    "label": (r"labels?", r"class", r"target", r"y"),
    "relation": (r"relation(_?(id|type))?|rel|edge_type|predicate",),
}
_INDEX_NAMES = ("", "unnamed: 0", "__index_level_0__")  # what pandas adds to a table


@dataclass
class GuessedTable:
    """A table, and the keys that it has been given so far."""

    file: Table
    keys: dict[str, Any]
    first_line: str = ""
    """If that is a comment."""
    taken: set[int] = field(default_factory=set)
    """The columns that have a role."""

    @property
    def free(self) -> list[int]:
        names = enumerate(self.file.names)
        return [at for at, name in names if at not in self.taken and name.lower() not in _INDEX_NAMES]

    def usual(self, role: str) -> list[int]:
        """Return the free columns with a name that is usual for this role."""
        return [at for pattern in _USUAL[role] for at in self.named(pattern)]

    def named(self, pattern: str) -> list[int]:
        return [at for at in self.free if re.fullmatch(pattern, plain(self.file.names[at]))]

    def take(self, key: str, column: int) -> None:
        name = self.file.names[column]
        self.keys |= {key: name} if name else {key: column, "header": True}
        self.taken.add(column)

    def head(self, column: int) -> list[str | None]:
        query = f"SELECT c{column}::VARCHAR FROM {self.file.rows([column])} LIMIT {_ROWS_SEEN}"
        return list(self.file.load(query).column(0).to_pylist())

    def sample(self, columns: list[int]) -> pa.Table:
        """Return the same rows each time, from all over the table, which may be sorted by its label."""
        return self.file.load(f"FROM {self.file.rows(columns)} ORDER BY hash(row) LIMIT {_ROWS_SEEN}")


def open_table(
    session: TableSession, path: str, key: str, label: str | None, ids: Collection[str] = ()
) -> GuessedTable:
    """`key` is `--edges` or `--nodes`, and `ids` are some that the table is expected to have."""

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
    """The first line has a comment's mark, as a header may too."""
    with suppress(InputError):
        table.head(0)
        return table.file.delimiter == BLANKS
    return True


def _lacks_header(table: GuessedTable, id_columns: int, ids: Collection[str]) -> bool:
    """A header is not made of numbers, and does not stand among the ids below it."""
    if table.usual("source" if id_columns == 2 else "id"):
        return False
    names = table.file.names[:id_columns]
    if any(name.isdecimal() or name in ids for name in names):
        return True
    columns = range(len(names) + (id_columns == 2 and len(table.file.names) == 3))  # A triple's ends are apart.
    return any(name in table.head(column) for column in columns for name in names)
