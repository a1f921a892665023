"""Size limits on input that several sources share."""

from raygnn.spec.errors import InputError
from raygnn.spec.units import MB

MOST_COLUMNS = 65_536
LONGEST_ROW = 64 * MB
_SPARE_ROWS, _ROWS_PER_ENTRY = 10_000_000, 20


def most_rows(entries: int) -> int:
    """Return the most nodes, rows or columns that an input may declare if it stores only `entries` edges and values.

    A declared size takes no room in the input, but does take memory in the build. Without a limit, one stray huge id
    could exhaust a machine's memory.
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
