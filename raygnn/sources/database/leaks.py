"""Find the columns and the foreign keys that give the label away: in the labelled table, and in those beside it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.graph.build.targets.leaks import SAMPLE, determines, leaks_label
from raygnn.sources.database.keys import ForeignKey
from raygnn.sources.database.tables import Tables
from raygnn.sources.database.times import Time
from raygnn.sources.tables.columns.values import is_date, is_number


@dataclass(frozen=True)
class Seeds:
    """The labelled rows of `table`."""

    table: str
    sql: str
    """A subquery with each seed's `row`, its time as the number `moment` or null, and a list `y` of labels as text."""
    are_numbers: bool


@dataclass(frozen=True)
class Leaks:
    columns: set[tuple[str, int]]
    foreign_keys: set[ForeignKey]
    """Those for which having a row at all tells the label, as a row of `cancellations` would."""


def find_leaks(tables: Tables, keys: Sequence[ForeignKey], times: Mapping[str, Time], seeds: Seeds) -> Leaks:
    """Compare a sample of the labels with the seed's own row, the rows that it refers to, and one that refers to it.

    Where both have times, only a row of the label's own moment is compared. An earlier one is fair to know, and a later
    one is never seen.
    """
    work, found = tables.work, Leaks(set(), set())
    each_class = "" if seeds.are_numbers else f"QUALIFY row_number() OVER (PARTITION BY y ORDER BY place) <= {SAMPLE}"
    sample = (
        f"SELECT *, row_number() OVER (ORDER BY place) AS seed FROM (SELECT *, hash(row, moment, y) AS place FROM "
        f"{seeds.sql} WHERE list_count(y) > 0 {each_class} ORDER BY place LIMIT {4 * SAMPLE})"
    )
    work.db.execute(f"CREATE OR REPLACE TEMP TABLE seeds AS {sample}").fetchall()
    labels = list(_labels(work.arrow("SELECT y FROM seeds ORDER BY seed")["y"], seeds.are_numbers))
    ways: list[tuple[str, ForeignKey | None, str]] = [(seeds.table, None, "SELECT seed, row FROM seeds")]
    for link in keys:
        if link.table == seeds.table != link.parent:
            ways.append((link.parent, None, f"SELECT seed, parent AS row FROM seeds JOIN {link.sql} USING (row)"))
        if link.parent == seeds.table:
            rows = f"SELECT seed, moment, k.row FROM seeds JOIN {link.sql} AS k ON parent = seeds.row"
            if time := times.get(link.table):
                rows = f"FROM ({rows}) JOIN {time.sql} USING (row) WHERE moment IS NULL OR moment = {time.number}"
            ways.append((link.table, link, f"SELECT seed, min(row) AS row FROM ({rows}) GROUP BY seed"))
    for table, key, rows in ways if labels else ():
        copy = tables.copies[table]
        columns = [at for at in tables.free_columns(table) if not pa.types.is_nested(copy.types[at])]
        cells = "".join(f", c{at}" for at in columns)
        beside = work.arrow(f"SELECT seed - 1 AS seed{cells} FROM ({rows}) JOIN {copy.sql} USING (row) ORDER BY seed")
        seed = beside["seed"].to_numpy()
        if key and any(determines(np.isin(np.arange(len(y)), seed), y) for y in labels):
            found.foreign_keys.add(key)
        for at in columns if len(seed) and not (key and table == seeds.table) else ():
            values = _as_numbers(beside[f"c{at}"])
            if any(leaks_label(values, y[seed]) or determines(np.isnan(values), y[seed]) for y in labels):
                found.columns.add((table, at))
    return found


def _labels(lists: pa.ChunkedArray, are_numbers: bool) -> Iterator[np.ndarray]:
    """Yield each label as `graph.build.targets.leaks` takes it."""
    for at in range(len(lists[0]) if len(lists) else 0):
        texts = pc.list_element(lists, at)
        if are_numbers:
            yield np.array([_float(text) for text in texts.to_pylist()])
        else:
            yield np.nan_to_num(_as_numbers(pc.utf8_lower(texts)), nan=-1).astype(np.int64)


def _float(text: str | None) -> float:
    try:
        return float(text or "nan")
    except ValueError:  # The reader of the labels reports it.
        return np.nan


def _as_numbers(values: pa.ChunkedArray) -> np.ndarray:
    """Return numbers and dates as floats, and anything else as the codes of its values. Null becomes NaN."""
    if is_date(values.type):
        values = values.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    elif not is_number(values.type):
        values = pc.index_in(values, values.drop_null().unique(), skip_nulls=True)
    return np.asarray(values.cast(pa.float64(), safe=False).to_numpy())
