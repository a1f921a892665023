"""Limits that several sources share."""

from raygnn.spec.errors import InputError
from raygnn.spec.units import MB

MOST_COLUMNS = 65_536
LONGEST_ROW = 64 * MB
_SPARE_ROWS, _ROWS_PER_ENTRY = 10_000_000, 20


def most_rows(entries: int) -> int:
    """Return how many nodes, rows or columns an input may declare that stores only this many edges and values.

    A declared size costs the input nothing and the build memory, so one stray id could take all of a machine's.
    """
    return _SPARE_ROWS + _ROWS_PER_ENTRY * entries


def check_columns(count: int, origin: str) -> None:
    if count > MOST_COLUMNS:
        raise InputError(
            f"{origin} has {count:,} columns, and the limit is {MOST_COLUMNS:,}. Export only those that the job uses, "
            "or put the features in one column of lists"
        )


def row_too_long(place: str) -> InputError:
    return InputError(f"{place}: a row is longer than the limit of {LONGEST_ROW // MB}MB. Shorten or remove it")
