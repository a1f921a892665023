"""Lays out the confusion matrices of `result.json`, which `templates/parts.html` draws as shaded tables."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from raygnn.reporting.record import Record
from raygnn.reporting.summary import Table
from raygnn.spec.errors import excerpt

_MOST_WITH_NUMBERS, _MOST_LETTERS_ACROSS, _LONGEST_NAME = 12, 40, 200
_SPLITS = {"val": "Validation", "test": "Test"}


class Cell(NamedTuple):
    rows: int
    share: float
    """Of the rows with this cell's label."""
    kind: str
    """`right`, `wrong`, or `mixed` where both label and prediction are among the other classes."""


class Row(NamedTuple):
    name: str
    cells: list[Cell]
    total: int
    recall: str


@dataclass(frozen=True)
class Confusion:
    """One split's matrix, with a row for each label and a column for each prediction."""

    title: str
    rows: list[Row]
    mistakes: Table

    @property
    def is_large(self) -> bool:
        """Whether the cells are too small for their counts, which are then in tooltips."""
        return len(self.rows) > _MOST_WITH_NUMBERS

    @property
    def has_upright_names(self) -> bool:
        """Whether the columns' names are turned upright, to fit."""
        return self.is_large or len(self.rows) * max(len(row.name) for row in self.rows) > _MOST_LETTERS_ACROSS


def matrices(record: Record) -> list[Confusion]:
    return [_laid_out(_SPLITS[split], stored) for split, stored in record.result.get("confusion", {}).items()]


def _laid_out(title: str, stored: dict[str, Any]) -> Confusion:
    names, rows = [excerpt(name, _LONGEST_NAME) for name in stored["classes"]], []
    names += [f"({stored['others']:,} more)"] * (stored["others"] > 0)
    for at, (name, counts) in enumerate(zip(names, stored["counts"], strict=True)):
        total, diagonal = sum(counts), "right" if at < len(stored["classes"]) else "mixed"
        cells = [
            Cell(count, count / max(1, total), diagonal if column == at else "wrong")
            for column, count in enumerate(counts)
        ]
        rows.append(Row(name, cells, total, f"{cells[at].share:.0%}" if total and diagonal == "right" else ""))
    mistakes = [[excerpt(label), excerpt(predicted), f"{count:,}"] for label, predicted, count in stored["mistakes"]]
    return Confusion(title, rows, Table(["label", "mistaken for", "rows"], mistakes))
