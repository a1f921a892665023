"""Read a table's label columns as classes, multi-label indicators or regression targets, and its split column."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.graph.build.targets.splits import OTHER, TEST, TRAIN, VAL
from raygnn.graph.format.build_config import BuildConfig
from raygnn.sources.arrays.labels import as_indicators, as_numbers, check_class_count
from raygnn.sources.tables.columns.categories import (
    are_numbers,
    describe_changes,
    folded,
    int_or_text,
    merged_spellings,
    missing_markers,
)
from raygnn.sources.tables.columns.values import MISSING, TRUTH, Numbers, items_of
from raygnn.sources.tables.files.table import Table
from raygnn.spec.errors import InputError, counted, excerpt, listing
from raygnn.spec.tables import Labelled

_UNKNOWN = ("-", "--", "unknown", "unk", "unlabelled", "unlabeled", "missing", "undefined")
_BITS = {**TRUTH, "0": "0", "1": "1", "no": "0", "yes": "1"}
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "eval", "dev"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys(("none", "other", "unlabelled", "unlabeled", ""), OTHER),
}


class LabelColumns:
    """The label and split columns that a task reads from a table.

    The constructor finds them, so that a wrong name is reported before any rows are read.
    """

    def __init__(self, file: Table, spec: Labelled, key: str, build_config: BuildConfig) -> None:
        self._file, self._spec, self._regression = file, spec, build_config.task.has_numeric_labels
        names = spec.label_columns if build_config.learns and build_config.task.has_labels else []
        self.labels = [column for name in names for column in file.find_all(name, f"{key}.label")]
        split = build_config.split and not build_config.split.table and build_config.split.column
        self._split = [file.find(split, "graph.split.column")] if split else []
        self.indices, self.names = [*self.labels, *self._split], [file.names[column] for column in self.labels]

    def read(self, table: pa.Table, noun: str, notes: list[str]) -> tuple[list[Any], Any, np.ndarray | None]:
        """Return the classes, labels and split for `Labels`. `table` must have the columns `indices` and `row`."""
        file, rows, split = self._file, table["row"].to_numpy(), None
        for column in self._split:
            values, empty = table[f"c{column}"], file.spec.na_values or ()
            split = read_split(values, file.names[column], lambda at: file.place(int(rows[at])), empty)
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
            y, classes = _sets(first.combine_chunks(), self._spec, where, notes)
        else:
            y, classes = _classes(first, self._spec, where, noun, notes)
        return classes, y, split

    def _numbers(self, column: int, table: pa.Table, rows: np.ndarray) -> np.ndarray:
        values = table[f"c{column}"].combine_chunks()
        is_known = np.asarray(values.is_valid())
        if self._spec.unlabelled and not pa.types.is_nested(values.type):
            codes, texts = _distinct(table[f"c{column}"])
            is_known = is_known & ~np.isin(codes, [texts.index(text) for text in _listed(texts, self._spec)])
        known = Numbers(self._file, column, remedy="").read(values.filter(is_known), rows[is_known])
        y = np.full((len(rows), known.shape[1]), np.nan, np.float32)
        y[is_known] = known
        return y


def _listed(texts: Collection[str], spec: Labelled) -> set[str]:
    """Return the texts that `unlabelled` names."""
    key = int_or_text if spec.match_case else folded
    listed = {key(each) for each in spec.unlabelled}
    return {text for text in texts if key(text) in listed}


def _names(codes: np.ndarray, texts: list[str], spec: Labelled, where: str, notes: list[str]) -> dict[str, str]:
    """Map each text that names a class to that class. Refuse a text such as `unknown`, which may also mean no label."""
    counts = dict(zip(texts, np.bincount(codes, minlength=len(texts)).tolist(), strict=True))
    left = set(texts) - _listed(texts, spec) - {""}
    empty, doubtful = missing_markers(left, spec)
    if spec.na_values is None:
        empty |= left & {"?"}
        unknown = {text for text in left if text.lower() in _UNKNOWN and (text != "-" or "+" not in left)}
        numbers = left - empty - doubtful - unknown
        if len(numbers) > 1 and are_numbers(numbers):
            negative, classes = {text for text in numbers if text.startswith("-")}, set(map(int_or_text, numbers))
            is_lone = len(set(map(int_or_text, negative))) == 1 and len(classes) > 2 and str not in map(type, classes)
            empty, unknown = empty | unknown, negative if is_lone else set()
        doubtful |= unknown if len(left - empty - unknown) > 1 and not spec.unlabelled else set()
    for text in sorted(doubtful)[:1]:
        raise InputError(
            f"{where} holds {text!r} in {counted(counts[text], 'row')}, which may be a class or mean that there is "
            f"none. Give this table unlabelled: {[*spec.unlabelled, *sorted(doubtful)]} if it means none, or "
            f"na_values: {sorted(empty)} to keep it as a class"
        )
    names = merged_spellings({text: counts[text] for text in left - empty}, spec, where)
    if not spec.match_case and len(classes := set(map(folded, names))) > 2 and classes <= _BITS.keys():
        names = {text: _BITS[folded(text)] for text in names}
    if changed := describe_changes(left, names):
        notes.append(f"Labels from {where}.{changed}")
    return names


def _sets(values: pa.Array, spec: Labelled, where: str, notes: list[str]) -> tuple[np.ndarray, list[Any]]:
    """Return multi-label indicators and the classes, from a column of lists.

    Lists of 0 and 1 that all have the same length are the indicators themselves. Any other list names the classes that
    apply.
    """
    if pa.types.is_nested(getattr(values.type, "value_type", pa.null())):
        raise InputError(f"{where} is {values.type}. A label is one number or text for each row, or a list of them")
    (row, items), is_known = items_of(values, spec.label_separator), np.asarray(values.is_valid())
    codes, texts = _distinct(pa.chunked_array([items]))
    if odd := [text for text in texts if re.fullmatch(r"\[.*|.*\]|-?\d*\.\d*[1-9]\d*", text)]:
        raise InputError(
            f"{where} has the item {excerpt(odd[0])!r}. List the labels' names without brackets, or a 0 or 1 for each"
        )
    meant = [-1 if text.lower() in ("", *MISSING) else int_or_text(TRUTH.get(text.lower(), text)) for text in texts]
    lengths = np.bincount(row, minlength=len(values))[is_known]
    repeats = len(np.unique(row * len(texts) + codes)) < len(row)  # Lists of class names would not repeat an item.
    if set(meant) <= {-1, 0, 1} and lengths.max(initial=0) > 1 and (repeats or lengths.min() == lengths.max()):
        if lengths.min() < lengths.max():
            raise InputError(
                f"{where} has lists of {lengths.min()} to {lengths.max()} zeros and ones. Make them all as long"
            )
        y = np.full((len(values), lengths[0]), -1, np.int8)
        y[is_known] = np.array(meant, np.int8)[codes].reshape(-1, y.shape[1])
        return y, list(range(y.shape[1]))
    names = {text: int_or_text(name) for text, name in _names(codes, texts, spec, where, notes).items()}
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
    values: pa.ChunkedArray, spec: Labelled, where: str, noun: str, notes: list[str]
) -> tuple[np.ndarray, list[Any]]:
    """Return each row's index into the sorted classes, or -1 if it is unlabelled, and those classes."""
    if pa.types.is_nested(values.type) or pa.types.is_binary(values.type):
        raise InputError(f"{where} is {values.type}. A label is one number or text for each row, or a list of them")
    if pa.types.is_decimal(values.type) and values.type.scale:  # As text, a decimal's zero would be 0E-9.
        values = values.cast(pa.string()).cast(pa.float64())
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    codes, texts = _distinct(values)
    check_class_count(len(texts), where)
    meant = {text: str(int_or_text(name)) for text, name in _names(codes, texts, spec, where, notes).items()}
    labels: dict[str, Any] = meant
    if pa.types.is_boolean(values.type):
        labels = {text: text == "true" for text in meant}
    elif all(isinstance(int_or_text(name), int) for name in meant.values()):
        labels = {text: int_or_text(name) for text, name in meant.items()}
    elif all(re.fullmatch(r"-?\d*\.?\d+(e-?\d+)?", text) for text in meant) and (
        fractions := [text for text in sorted(meant) if not float(text).is_integer()]
    ):
        raise InputError(
            f"{where} holds {excerpt(fractions[0])}, which is not a class. Use whole numbers or text, or a "
            "regression task"
        )
    classes = sorted(set(labels.values()))
    position = {label: index for index, label in enumerate(classes)}
    y = np.array([position[labels[text]] if text in labels else -1 for text in texts], np.int32)[codes]
    if missing := int(np.count_nonzero(y < 0)):
        notes.append(f"Unlabelled: {counted(missing, noun)}.")
    return y, classes


def read_split(
    values: pa.ChunkedArray, name: str, place: Callable[[int], str], empty: Sequence[str] = ()
) -> np.ndarray:
    """Convert words such as `train` to indices into `SPLITS`. `place` locates a value for an error message."""
    codes, texts = _distinct(values)
    texts = ["" if text in empty or text.lower() in MISSING else text for text in texts]
    for code, text in enumerate(texts):
        if text.lower() not in _SPLIT_WORDS:
            raise InputError(
                f"{place(int(np.argmax(codes == code)))}: {name} is {excerpt(text)!r}, which is not a split. "
                f"Leave it empty, or use one of: {listing(filter(None, _SPLIT_WORDS))}"
            )
    return np.array([_SPLIT_WORDS[text.lower()] for text in texts], np.int8)[codes]


def _distinct(values: pa.ChunkedArray) -> tuple[np.ndarray, list[str]]:
    """Return each value's index into the distinct texts, and those texts. Null becomes ""."""
    encoded = values.cast(pa.large_string()).fill_null("").combine_chunks().dictionary_encode()
    return encoded.indices.to_numpy(), encoded.dictionary.to_pylist()
