"""What a table's columns mean as labels, as times, or as the names of splits."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.graph.chunks import Times
from raygnn.graph.purpose import Purpose
from raygnn.graph.schema import TimeKind
from raygnn.graph.splits import OTHER, TEST, TRAIN, VAL
from raygnn.sources.array_labels import as_indicators, as_numbers, check_class_count
from raygnn.sources.tables.files import is_text
from raygnn.sources.tables.table import Table
from raygnn.sources.tables.values import TRUTH, Numbers, as_seconds, is_date, items_of
from raygnn.spec.errors import InputError, counted, excerpt, listing
from raygnn.spec.tables import Labelled

_TIME = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_MISSING_WORDS = {"-1", "?", "-", "na", "n/a", "nan", "none", "null"}
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "eval", "dev"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys(("none", "null", "other", ""), OTHER),
}


class LabelColumns:
    """Those that a task reads of its table. They are looked for at once, before any rows are read."""

    def __init__(self, file: Table, spec: Labelled, key: str, purpose: Purpose) -> None:
        self._file, self._spec, self._regression = file, spec, purpose.task.is_regression
        names = spec.label_columns if purpose.learns and not purpose.task.is_link else []
        self.labels = [column for name in names for column in file.find_all(name, f"{key}.label")]
        split = purpose.split and not purpose.split.table and purpose.split.column
        self._split = [file.find(split, "graph.split.column")] if split else []
        self.indices, self.names = [*self.labels, *self._split], [file.names[column] for column in self.labels]

    def read(self, table: pa.Table, noun: str, notes: list[str]) -> tuple[list[Any], Any, np.ndarray | None]:
        """Return the classes, the labels and the split. `table` has these columns, and each `row` in the file."""
        file, rows, split = self._file, table["row"].to_numpy(), None
        for column in self._split:
            split = read_split(table[f"c{column}"], file.names[column], lambda at: file.place(int(rows[at])))
        if not self.labels:
            return [], None, split
        names, first = self.names, table[f"c{self.labels[0]}"]
        where = f"{file.origin}: column {listing(repr(excerpt(name)) for name in names)}"
        classes: list[Any]
        if self._regression or len(names) > 1:
            y = np.hstack([self._numbers(column, table, rows) for column in self.labels])
            y = as_numbers(y, where) if self._regression else as_indicators(y, where)
            classes = names if len(names) == y.shape[1] else list(range(y.shape[1]))
        elif self._spec.label_separator or pa.types.is_list(first.type) or pa.types.is_fixed_size_list(first.type):
            y, classes = _sets(first.combine_chunks(), self._spec, where)
        else:
            y, classes = _classes(first, self._spec.unlabelled, where, noun, notes)
        return classes, y, split

    def _numbers(self, column: int, table: pa.Table, rows: np.ndarray) -> np.ndarray:
        values = table[f"c{column}"].combine_chunks()
        is_known = np.asarray(values.is_valid())
        if not pa.types.is_nested(values.type):
            codes, texts = _distinct(table[f"c{column}"])
            is_known = is_known & ~np.array([_means_none(text, self._spec.unlabelled) for text in texts], bool)[codes]
        known = Numbers(self._file, column).read(values.filter(is_known), rows[is_known])
        y = np.full((len(rows), known.shape[1]), np.nan, np.float32)
        y[is_known] = known
        return y


def time_kind(file: Table, column: int) -> TimeKind:
    kind = file.types[column]
    if is_text(kind):
        number = f"count(try_cast(c{column} AS DOUBLE))"
        query = f"SELECT count(c{column}), {number}, count_if(regexp_full_match(c{column}, '-?[0-9]+'))"
        ((count, numbers, integers),) = file.execute(f"{query} FROM {file.rows([column])}")
        return "integer" if integers == count else "number" if 2 * numbers > count else "date"
    if is_date(kind):
        return "date"
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)):
        raise InputError(f"{file.origin}: column {file.names[column]!r} is {kind}. A time is a number or a date")
    return "integer" if pa.types.is_integer(kind) else "number"


def read_times(file: Table, column: int, kind: TimeKind, batch: pa.Table | pa.RecordBatch) -> Times:
    values = batch[f"c{column}"]
    try:
        times = as_seconds(values) if kind == "date" else np.asarray(values.cast(pa.float64(), safe=False))
    except pa.ArrowInvalid:
        times = np.array([float(text) if re.fullmatch(_TIME, text or "") else np.nan for text in values.to_pylist()])
    for at in np.flatnonzero(~np.isfinite(times))[:1].tolist():
        found = "empty" if values[at].as_py() is None else repr(str(values[at].as_py())[:60])
        raise InputError(
            f"{file.place(batch['row'][at].as_py())}: {file.names[column]} is {found}. Every row needs a time: all "
            "of them numbers, or all dates like 2024-01-31 or 2024-01-31T09:30:00"
        )
    return Times(times, kind)


def _means_none(text: str, unlabelled: list[str]) -> bool:
    return text == "" or _whole(text) in map(_whole, unlabelled)


def _sets(values: pa.Array, spec: Labelled, where: str) -> tuple[np.ndarray, list[Any]]:
    """Lists that are all as long, and all of 0 and 1, say which labels apply. Any others name them."""
    if pa.types.is_nested(getattr(values.type, "value_type", pa.null())):
        raise InputError(f"{where} is {values.type}. A label is one number or text for each row, or a list of them")
    (row, items), is_known = items_of(values, spec.label_separator), np.asarray(values.is_valid())
    codes, texts = _distinct(pa.chunked_array([items]))
    if odd := [text for text in texts if re.fullmatch(r"\[.*|.*\]|-?\d*\.\d*[1-9]\d*", text)]:
        raise InputError(
            f"{where} has the item {excerpt(odd[0])!r}. List the labels' names without brackets, or a 0 or 1 for each"
        )
    meant = [-1 if text.lower() in ("", "nan") else _whole(TRUTH.get(text.lower(), text)) for text in texts]
    lengths = np.bincount(row, minlength=len(values))[is_known]
    repeats = len(np.unique(row * len(texts) + codes)) < len(row)  # which a list of names has no reason to do
    if set(meant) <= {-1, 0, 1} and lengths.max(initial=0) > 1 and (repeats or lengths.min() == lengths.max()):
        if lengths.min() < lengths.max():
            raise InputError(
                f"{where} has lists of {lengths.min()} to {lengths.max()} zeros and ones. Make them all as long"
            )
        y = np.full((len(values), lengths[0]), -1, np.int8)
        y[is_known] = np.array(meant, np.int8)[codes].reshape(-1, y.shape[1])
        return y, list(range(y.shape[1]))
    names = {text: _whole(text) for text in texts if not _means_none(text, spec.unlabelled)}
    names = names if all(isinstance(name, int) for name in names.values()) else {t: str(n) for t, n in names.items()}
    classes = sorted(set(names.values()))
    check_class_count(len(classes), where)
    position = {name: index for index, name in enumerate(classes)}
    column = np.array([position[names[text]] if text in names else -1 for text in texts], np.int64)[codes]
    y = np.zeros((len(values), len(classes)), np.int8)
    y[row[column >= 0], column[column >= 0]] = 1
    y[~is_known], y[row[np.array([text != "" and text not in names for text in texts], bool)[codes]]] = -1, -1
    return y, classes


def _classes(
    values: pa.ChunkedArray, unlabelled: list[str], where: str, noun: str, notes: list[str]
) -> tuple[np.ndarray, list[Any]]:
    """Return each row's index into the sorted classes, or -1, and those classes."""
    if pa.types.is_nested(values.type) or pa.types.is_binary(values.type):
        raise InputError(f"{where} is {values.type}. A label is one number or text for each row, or a list of them")
    if pa.types.is_decimal(values.type) and values.type.scale:  # whose zero is written 0E-9
        values = values.cast(pa.string()).cast(pa.float64())
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    codes, texts = _distinct(values)
    check_class_count(len(texts), where)
    meant = {text: str(_whole(text)) for text in texts if not _means_none(text, unlabelled)}
    labels: dict[str, Any] = meant
    if pa.types.is_boolean(values.type):
        labels = {text: text == "true" for text in meant}
    elif all(isinstance(_whole(text), int) for text in meant):
        labels = {text: _whole(text) for text in meant}
    elif all(re.fullmatch(r"-?\d*\.?\d+(e-?\d+)?", text) for text in meant) and (
        fractions := [text for text in meant if not float(text).is_integer()]
    ):
        raise InputError(
            f"{where} holds {excerpt(fractions[0])}, which is not a class. Use whole numbers or text, or a "
            "regression task"
        )
    classes = sorted(set(labels.values()))
    position = {label: index for index, label in enumerate(classes)}
    y = np.array([position[labels[text]] if text in labels else -1 for text in texts], np.int32)[codes]
    if doubtful := [label for label in classes if str(label).lower() in _MISSING_WORDS]:
        notes.append(f"The label {doubtful[0]!r} counts as a class. If it means none, list it under unlabelled.")
    if missing := int(np.count_nonzero(y < 0)):
        notes.append(f"Unlabelled: {counted(missing, noun)}.")
    return y, classes


def read_split(values: pa.ChunkedArray, name: str, place: Callable[[int], str]) -> np.ndarray:
    codes, texts = _distinct(values)
    for code, text in enumerate(texts):
        if text.lower() not in _SPLIT_WORDS:
            raise InputError(
                f"{place(int(np.argmax(codes == code)))}: {name} is {excerpt(text)!r}, which is not a split. "
                f"Leave it empty, or use one of: {listing(filter(None, _SPLIT_WORDS))}"
            )
    return np.array([_SPLIT_WORDS[text.lower()] for text in texts], np.int8)[codes]


def _distinct(values: pa.ChunkedArray) -> tuple[np.ndarray, list[str]]:
    encoded = values.cast(pa.large_string()).fill_null("").combine_chunks().dictionary_encode()
    return encoded.indices.to_numpy(), encoded.dictionary.to_pylist()


def _whole(text: str) -> int | str:
    """Read `3` and `3.0` as 3. `007` stays text."""
    match = re.fullmatch(r"(0|-?[1-9]\d{0,17})(\.0*)?", text)
    return int(match[1]) if match else text
