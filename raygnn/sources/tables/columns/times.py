"""Read a table's time column, which holds numbers or dates."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.graph.format.chunks import Times
from raygnn.graph.format.schema import TimeKind
from raygnn.graph.format.times import MOST, encode
from raygnn.sources.tables.columns.dates import read_dates
from raygnn.sources.tables.columns.values import NUMBER, Numbers, is_date
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.parts.cells import is_text
from raygnn.sources.tables.parts.header import Header
from raygnn.sources.tables.parts.rows import Rows
from raygnn.spec.errors import InputError

_NANOSECONDS = r":\d\d[.,]\d{6}(?P<digits>\d{1,3})"


def time_kind(file: Table, column: int) -> TimeKind:
    """Return the `TimeKind` of a column. It is `int64` or `date_ns` only where a plain float64 would lose digits."""
    kind, cell = file.types[column], f"c{column}"

    def any_row(condition: str) -> bool:
        return file.rows.has([column], condition)

    if pa.types.is_integer(kind) or (is_text(kind) and not any_row(f"NOT regexp_full_match({cell}, '-?[0-9]+')")):
        whole = f"try_cast({cell} AS BIGINT)"
        is_rounded = any_row(f"{whole}::DOUBLE::HUGEINT <> {whole}")
        return "int64" if is_rounded and not any_row(f"abs({cell}::DOUBLE) >= {MOST}") else "integer"
    if is_text(kind):
        head = file.rows.first([column], f"{cell} IS NOT NULL", 256)[cell].to_pylist()
        if 2 * sum(bool(re.fullmatch(NUMBER, text)) for text in head) > len(head):
            return "number"
        return "date_ns" if any_row(rf"regexp_matches({cell}, ':\d\d[.,]\d{{6}}0?0?[1-9]')") else "date"
    if is_date(kind):
        return "date_ns" if getattr(kind, "unit", "") == "ns" and any_row(f"epoch_ns({cell}) % 1000 <> 0") else "date"
    if not (pa.types.is_floating(kind) or pa.types.is_decimal(kind)):
        raise InputError(f"{file.origin}: column {file.names[column]!r} is {kind}. A time is a number or a date")
    return "number"


def save_times(file: Table, column: int, rows: Rows) -> Times:
    """Read the times of some of a table's rows, by tasks."""
    kind = time_kind(file, column)
    return Times(rows.array("reading the times", [column], read_times, column, kind, row_bytes=64), kind)


def read_times(file: Header, batch: pa.Table, column: int, kind: TimeKind) -> np.ndarray:
    """Return the times in a batch of rows, in the form that a store keeps. Refuse a missing or invalid time."""
    values, rows = batch[f"c{column}"], batch["row"].to_numpy()
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    if kind == "int64":
        times = np.where(values.is_valid(), encode(values.cast(pa.int64()).fill_null(0).to_numpy()), np.nan)
    elif kind == "date_ns":
        times = _with_nanoseconds(values, read_dates(file, column, values, rows))
    elif kind == "date":
        times = read_dates(file, column, values, rows)
    else:
        times = Numbers(file, column).read_float64(values, rows, 1)[:, 0]
    for at in np.flatnonzero(~np.isfinite(times))[:1].tolist():
        found = "empty" if values[at].as_py() is None else repr(str(values[at].as_py())[:60])
        raise InputError(
            f"{file.place(int(rows[at]))}: {file.names[column]} is {found}. Every row needs a time: all "
            "of them numbers, or all dates like 2024-01-31 or 2024-01-31T09:30:00"
            + ", and with nanoseconds between the years 1700 and 2250"
            * (kind == "date_ns")
        )
    return times


def _with_nanoseconds(values: pa.Array, seconds: np.ndarray) -> np.ndarray:
    """Return dates in the stored `date_ns` form. `seconds` are the same dates, truncated to microseconds."""
    fits = np.abs(seconds) < MOST / 1e9
    if is_date(values.type):
        nanoseconds = values.cast(pa.timestamp("ns", values.type.tz)).cast(pa.int64()).fill_null(0).to_numpy()
    else:
        digits = pc.extract_regex(values.cast(pa.string()), _NANOSECONDS).flatten()[0].fill_null("")
        nanoseconds = np.rint(np.where(fits, seconds, 0) * 1e6).astype(np.int64) * 1000
        nanoseconds += pc.utf8_rpad(digits, 3, "0").cast(pa.int64()).to_numpy()
    return np.where(fits, encode(nanoseconds), np.nan)
