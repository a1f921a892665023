"""`Tables`: the tables of a database that may become node types, and what the job says of each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from raygnn.sources.database.workspace import Copy, Workspace
from raygnn.sources.tables.columns.splits import snake_case
from raygnn.spec.database import DatabaseTable
from raygnn.spec.graph import Graph

SAMPLE = 10_000


@dataclass(frozen=True)
class Tables:
    work: Workspace
    graph: Graph
    copies: Mapping[str, Copy]
    specs: Mapping[str, DatabaseTable]
    notes: list[str]
    """What was inferred, for the user."""

    def free_columns(self, table: str) -> list[int]:
        """Return the columns that may be given a role by inference: all but the labels, and those that are left out."""
        assert self.graph.database is not None
        copy, excludes = self.copies[table], self.graph.database.excludes
        labels = set(map(copy.index, self.specs[table].label))
        return [
            at
            for at, name in enumerate(copy.names)
            if at not in labels and not self.graph.ignores(name) and not excludes(f"{table}.{name}")
        ]

    def named(self, name: str) -> str | None:
        """Return the table of a name in any letter case, or None."""
        return next((each for each in self.copies if each.lower() == name.strip().lower()), None)

    def says_train(self, table: str, column: int) -> bool:
        """Whether some row has the word of a training split in a column."""
        rows = self.copies[table].sql
        return bool(self.work.first(f"FROM {rows} WHERE trim(c{column}::VARCHAR) ILIKE 'train%' LIMIT 1"))

    def shown(self, table: str, column: int) -> str:
        return f"{table}.{self.copies[table].names[column]}"


def stem(name: str) -> str:
    """Return a name in a form in which `OrderItems`, `order_item` and `order items` are the same."""
    words = [word for word in re.split(r"[\W_]+", snake_case(name)) if word]
    return "_".join(map(_singular, words))


def _singular(word: str) -> str:
    """Return the same for a noun's singular and plural. That need not be a word: `movie` gives `movy`."""
    word = re.sub(r"(?<=[^su])s$", "", word.replace("people", "person"))
    return re.sub(r"(?<=[sxh])e$", "", re.sub(r"(?<=..)ie$", "y", word))
