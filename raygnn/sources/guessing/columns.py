"""Guess which of a table's columns are its time, its split and its features."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from raygnn.graph.build.targets.leaks import category_codes, leaks_label
from raygnn.graph.format.times import are_dates
from raygnn.sources.guessing.tables import GuessedTable
from raygnn.sources.tables.columns.features import feature_columns
from raygnn.sources.tables.columns.implied import EVENT_TIME
from raygnn.sources.tables.columns.splits import SplitColumns, is_named_split, may_be_split, snake_case
from raygnn.sources.tables.columns.times import read_times, time_kind
from raygnn.sources.tables.columns.values import Numbers
from raygnn.spec.errors import InputError, excerpt
from raygnn.spec.tables import Feature, NumberRules

MOST_CLASSES_AS_NUMBERS = 50
_UNIX_TIME = r"[3-9]\d{8}|1\d{9}(\d{3}){0,3}"  # from 1979 to 2033, in seconds down to nanoseconds


def take_time(table: GuessedTable, notes: list[str], *, by_values: bool) -> bool:
    """Use the first column that is named like a time and holds times, and return whether there is one.

    With `by_values`, a column called `year`, or any column of dates or Unix times, will do too.
    """
    file, named = table.file, table.named(EVENT_TIME + "|year" * by_values)
    for column in dict.fromkeys(named + table.free * by_values):
        try:
            kind = time_kind(file, column)
            read_times(file, table.sample([column]), column, kind)
        except InputError as error:
            if column in named and "date_order" in str(error):
                _leave_open(table, [column], error, notes)
            continue
        if column in named or are_dates(kind) or all(re.fullmatch(_UNIX_TIME, x or "") for x in table.head(column)):
            table.take("time", column)
            notes.append(f"{excerpt(file.names[column])!r} of {file.origin} is taken for the time of each row.")
            return True
    return False


def take_split(table: GuessedTable, notes: list[str]) -> str | None:
    """Detect the split, and return the name of its column. Return None for masks, which a job detects by itself."""
    file = table.file
    columns = [at for at in table.free if may_be_split(file.names[at]) and not pa.types.is_nested(file.types[at])]
    try:
        if not columns or (found := SplitColumns.among(file, columns)) is None:
            return None
        found.read(file.rows, notes)
    except InputError as error:
        named = [at for at in columns if is_named_split(file.names[at])]
        if unclear := [at for at in named if "fold" not in snake_case(file.names[at])]:
            _leave_open(table, unclear, error, notes)
        else:
            notes.append(f"The split is drawn at random, since {str(error).partition('. ')[0]}.")
        return None
    table.taken.update(found.indices)
    return file.names[found.words[0]] if found.words else None


def _leave_open(table: GuessedTable, columns: list[int], error: InputError, notes: list[str]) -> None:
    """Keep ambiguous columns out of the job, even out of `graph.ignore`, so that running it asks about them."""
    table.taken.update(columns)
    notes.append(f"Settle this before the job can run: {error}.")


def read_label(table: GuessedTable, column: int) -> np.ndarray:
    """Return the labels of the sampled rows: floats for regression, and otherwise class indices, or -1 for none."""
    file, sample = table.file, table.sample([column])
    values = sample[f"c{column}"].combine_chunks()
    if pa.types.is_nested(values.type):
        return np.full(len(values), -1)
    try:
        numbers = Numbers(file, column).read(values, sample["row"].to_numpy())[:, 0]
        distinct = np.unique(numbers[~np.isnan(numbers)])
        if len(distinct) > MOST_CLASSES_AS_NUMBERS or (distinct % 1 > 0).any():
            return numbers
        return np.where(np.isnan(numbers), -1, np.searchsorted(distinct, numbers))
    except InputError:
        texts = pc.utf8_lower(values.cast(pa.string()))
        return np.asarray(texts.dictionary_encode().indices.fill_null(-1))


def take_features(table: GuessedTable, label: np.ndarray | None, notes: list[str]) -> None:
    """Use as a feature every remaining column that can be encoded, and is neither an id nor a copy of the label."""
    file, features = table.file, []
    columns = [at for at in table.free if not is_named_split(file.names[at])]
    for column, values in _encoded(table, columns, notes).items():
        name = file.names[column]
        if label is not None and any(leaks_label(each, label) for each in _as_columns(values)):
            notes.append(f"{excerpt(name)!r} is no feature, since it gives the label away.")
        elif re.fullmatch(r"\w+_id|index|row(_\w+)?", snake_case(name)) and _is_unique(values):
            notes.append(f"{excerpt(name)!r} is no feature, since it is an id.")
        else:
            features.append(name)
            table.taken.add(column)
    table.keys |= {"features": features, "missing": "mean"} if features else {}


def _encoded(table: GuessedTable, columns: list[int], notes: list[str]) -> dict[int, np.ndarray | csr_array]:
    """Encode the sampled rows of each column, leaving out the columns that fail.

    A table may be wide, so all columns are tried together, and the list is halved after a failure.
    """
    file, encoded = table.file, {}
    if not columns:
        return {}
    try:
        items = [(file.find(file.names[at], "--nodes"), Feature(column=file.names[at])) for at in columns]
        sample = table.sample(columns)
        for each in feature_columns(file, items, NumberRules(), ()):
            values = each.encode(file, sample)
            encoded[each.index] = values
            if isinstance(values, np.ndarray) and (np.isinf(values).any() or np.isnan(values).all()):
                raise InputError("it is empty, or has an infinite value")
    except InputError as error:
        if half := len(columns) // 2:
            return _encoded(table, columns[:half], notes) | _encoded(table, columns[half:], notes)
        name, reason = excerpt(file.names[columns[0]]), excerpt(str(error).partition(". ")[0], 500)
        notes.append(f"{name!r} is no feature, since {reason}.")
        return {}
    return encoded


def _as_columns(values: np.ndarray | csr_array) -> np.ndarray:
    """Return a row for each number of a feature, or one row with the codes of its categories."""
    if isinstance(values, np.ndarray):
        return values.T[:MOST_CLASSES_AS_NUMBERS]
    return category_codes(values)[None]


def _is_unique(values: np.ndarray | csr_array) -> bool:
    return isinstance(values, np.ndarray) and len(np.unique(values)) == len(values)
