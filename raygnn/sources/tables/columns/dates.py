"""Read a table's column of dates, and work out whether it is written with the day or the month first."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from raygnn.sources.tables.columns.values import is_date, without_missing
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.parts.cells import is_text
from raygnn.sources.tables.parts.header import Header, once_per_table
from raygnn.spec.dates import ORDERS, YEAR_LAST, parse_dates, start_of_day, timestamps_as_seconds
from raygnn.spec.errors import InputError, excerpt


def read_dates(file: Header, column: int, values: pa.Array | pa.ChunkedArray, rows: np.ndarray) -> np.ndarray:
    """Return Unix seconds, with NaN for what is missing. `rows` are the values' rows in the table."""
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    if is_date(values.type):
        return timestamps_as_seconds(values)
    texts = without_missing(values.cast(pa.string()), file.spec)
    seconds = parse_dates(texts, lambda: _order(file, column))
    for at in np.flatnonzero(np.isnan(seconds) & np.asarray(texts.is_valid()))[:1].tolist():
        text, remedy = texts[at].as_py(), "Write it like 2024-01-31 or 2024-01-31T09:30:00+01:00"
        if any(np.isfinite(parse_dates(texts[at : at + 1], order.__str__)[0]) for order in ORDERS):
            remedy = f"The column is read {_order(file, column).replace('_', ' ')}. Write all its dates in one order"
            remedy += ", or change date_order" * (file.spec.date_order != "auto")
        place, name = file.place(int(rows[at])), excerpt(file.names[column])
        raise InputError(f"{place}: {name} is {text[:60]!r}, which is not a date. {remedy}")
    return seconds


@once_per_table
def _order(file: Table, column: int) -> str:
    """Return `day_first` or `month_first`, from `date_order`, the whole column, or else the table's other columns."""
    if file.spec.date_order != "auto":
        return file.spec.date_order
    days = _days(file, [column])
    doubtful = [day for day in days if start_of_day(day, ORDERS[0]) != start_of_day(day, ORDERS[1])]
    day_first, month_first = _readable(days)
    if day_first == month_first and day_first < len(days):  # Neither order fits. The caller reports the bad cell.
        return ORDERS[0]
    if day_first == month_first and doubtful:
        days = _days(file, [each for each in file.used if is_text(file.types[each])])
        day_first, month_first = (count == len(days) for count in _readable(days))
        if day_first == month_first and "." not in doubtful[0]:  # Dots are written only with the day first.
            raise InputError(
                f"{file.origin}: in the column {excerpt(file.names[column])!r}, dates such as {doubtful[0]} may have "
                "the day or the month first. Give this table date_order: day_first or date_order: month_first"
            )
    return ORDERS[month_first > day_first]


def _days(file: Table, columns: Sequence[int]) -> list[str]:
    """Return the distinct days in `columns` that have their year last."""
    cells = ", ".join(f"c{column}::VARCHAR" for column in columns)
    days = f"SELECT regexp_extract(unnest([{cells}]), '^(?:[A-Za-z.,]+ )?({YEAR_LAST})', 1) AS day"
    found = file.rows.query(columns, f"SELECT DISTINCT day FROM ({days} FROM part) WHERE day <> ''")
    return sorted({day for (day,) in found})


def _readable(days: list[str]) -> list[int]:
    """Return how many of `days` are valid dates in each of the `ORDERS`."""
    return [sum(not np.isnan(start_of_day(day, order)) for day in days) for order in ORDERS]
