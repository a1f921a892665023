"""Read a table's label columns as classes, multi-label indicators or regression targets, and its split column."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.graph.build.targets.splits import OTHER, TEST, TRAIN, VAL
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.format import chunks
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
from raygnn.sources.tables.parts.cells import cell_type, is_text, joined
from raygnn.sources.tables.parts.header import Header
from raygnn.sources.tables.parts.index import count_distinct
from raygnn.sources.tables.parts.rows import Rows
from raygnn.spec.errors import InputError, counted, excerpt, listing
from raygnn.spec.graph import MOST_CLASSES
from raygnn.spec.tables import Labelled

_UNKNOWN = ("-", "--", "unknown", "unk", "unlabelled", "unlabeled", "missing", "undefined")
_READING = "reading the labels"
_MOST_SPELLINGS = 3 * MOST_CLASSES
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

    def read(self, rows: Rows, noun: str, notes: list[str]) -> tuple[list[Any], StoredArray | None, StoredArray | None]:
        """Return the classes, labels and split of some of the table's rows, for `Labels`."""
        split = save_split(rows, self._split[0]) if self._split else None
        if not self.labels:
            return [], None, split
        file, names, column = self._file, self.names, self.labels[0]
        where = f"{file.origin}: column {listing(repr(excerpt(name)) for name in names)}"
        classes: list[Any]
        if self._regression or len(names) > 1:
            y = self._numbers(rows, where)
            classes = names if len(names) == y.shape[1] else list(range(y.shape[1]))
        elif self._spec.label_separator or pa.types.is_list(cell_type(file.types[column])):
            y, classes = _sets(rows, column, self._spec, where, notes)
        else:
            y, classes = _classes(rows, column, self._spec, where, noun, notes)
        return classes, y, split

    def _numbers(self, rows: Rows, where: str) -> StoredArray:
        """Return regression targets, or multi-label indicators from several columns."""
        types, widths = self._file.types, dict.fromkeys(self.labels, 1)
        if lists := [at for at in self.labels if is_text(types[at]) or pa.types.is_nested(types[at])]:
            widths |= zip(lists, np.max(list(rows.map(lists, _widths, lists)), axis=0).tolist(), strict=True)
        columns, convert = [(at, widths[at]) for at in self.labels], as_numbers if self._regression else as_indicators
        width = sum(each for _, each in columns)
        rows = rows.cut(chunks.rows_per_task(width))
        return rows.array(_READING, self.labels, _number_rows, columns, convert, where, row_bytes=32 * width)


def _known(file: Header, batch: pa.Table, column: int) -> tuple[pa.Array, np.ndarray]:
    """Return a column's cells that hold a label, and a mask of their rows."""
    values, spec = joined(batch[f"c{column}"]), file.spec
    assert isinstance(spec, Labelled)
    is_known = np.asarray(values.is_valid())
    if spec.unlabelled and not pa.types.is_nested(values.type):
        codes, texts = _distinct(values)
        is_known = is_known & ~np.isin(codes, [texts.index(text) for text in _listed(texts, spec)])
    return values.filter(is_known), is_known


def _widths(file: Header, batch: pa.Table, columns: Sequence[int]) -> list[int]:
    return [Numbers(file, column).width(_known(file, batch, column)[0]) for column in columns]


def _number_rows(
    file: Header,
    batch: pa.Table,
    columns: Sequence[tuple[int, int]],
    convert: Callable[[np.ndarray, str], np.ndarray],
    where: str,
) -> np.ndarray:
    """`columns` has each column's index and width."""
    rows, parts = batch["row"].to_numpy(), []
    for column, width in columns:
        values, is_known = _known(file, batch, column)
        parts.append(np.full((len(rows), width), np.nan, np.float32))
        parts[-1][is_known] = Numbers(file, column, remedy="").read(values, rows[is_known], width)
    return convert(np.hstack(parts), where)


def _listed(texts: Collection[str], spec: Labelled) -> set[str]:
    """Return the texts that `unlabelled` names."""
    key = int_or_text if spec.match_case else folded
    listed = {key(each) for each in spec.unlabelled}
    return {text for text in texts if key(text) in listed}


def _names(counts: Mapping[str, int], spec: Labelled, where: str, notes: list[str]) -> dict[str, str]:
    """Map each text that names a class to that class. Refuse a text such as `unknown`, which may also mean no label."""
    left = set(counts) - _listed(counts, spec) - {""}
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


@dataclass(frozen=True)
class _Tally:
    """What one part has in a label column."""

    counts: dict[str, int]
    """How often each text occurs. If there are too many for a label, some are left out."""
    lengths: set[int]
    """The lengths of the shortest and the longest list."""
    repeats: bool
    """Whether a list has an item twice. Lists of class names would not."""


def _items(file: Header, batch: pa.Table, column: int, separator: str | None) -> tuple[np.ndarray, pa.Array]:
    """Return the row and the text of each label in a column of classes, or of lists of them."""
    values = joined(batch[f"c{column}"])
    if separator or pa.types.is_nested(values.type):
        return items_of(values, separator)
    if pa.types.is_decimal(values.type) and values.type.scale:  # As text, a decimal's zero would be 0E-9.
        values = values.cast(pa.string()).cast(pa.float64())
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    return np.arange(len(values)), values.cast(pa.string())


def _tally(file: Header, batch: pa.Table, column: int, separator: str | None) -> _Tally:
    row, items = _items(file, batch, column, separator)
    codes, texts = _distinct(items)
    counts = dict(zip(texts[: _MOST_SPELLINGS + 1], np.bincount(codes).tolist(), strict=False))
    lengths = np.bincount(row, minlength=len(batch))[np.asarray(batch[f"c{column}"].is_valid())]
    ends = {int(lengths.min()), int(lengths.max())} if len(lengths) else set()
    return _Tally(counts, ends, max(ends, default=0) > 1 and len(np.unique(row * len(texts) + codes)) < len(row))


def _count(rows: Rows, column: int, separator: str | None, where: str) -> _Tally:
    """Add up the tallies of all the parts."""
    counts, lengths, repeats = Counter[str](), set[int](), False
    for tally in rows.map([column], _tally, column, separator, row_bytes=48):
        counts.update(tally.counts)
        lengths, repeats = lengths | tally.lengths, repeats or tally.repeats
        if len(counts) > _MOST_SPELLINGS:
            check_class_count(count_distinct(rows.steps, rows.blocks([column], _item_texts, column, separator)), where)
    return _Tally(counts, lengths, repeats)


def _item_texts(file: Header, batch: pa.Table, column: int, separator: str | None) -> pa.Array:
    return _items(file, batch, column, separator)[1].fill_null("")


def _sets(rows: Rows, column: int, spec: Labelled, where: str, notes: list[str]) -> tuple[StoredArray, list[Any]]:
    """Return multi-label indicators and the classes, from a column of lists.

    Lists of 0 and 1 that all have the same length are the indicators themselves. Any other list names the classes that
    apply.
    """
    kind, separator = cell_type(rows.file.types[column]), spec.label_separator
    if pa.types.is_nested(getattr(kind, "value_type", pa.null())):
        raise InputError(f"{where} is {kind}. A label is one number or text for each row, or a list of them")
    texts = (tally := _count(rows, column, separator, where)).counts
    if odd := [text for text in texts if re.fullmatch(r"\[.*|.*\]|-?\d*\.\d*[1-9]\d*", text)]:
        raise InputError(
            f"{where} has the item {excerpt(odd[0])!r}. List the labels' names without brackets, or a 0 or 1 for each"
        )
    meant = {
        text: -1 if text.lower() in ("", *MISSING) else int_or_text(TRUTH.get(text.lower(), text)) for text in texts
    }
    least, most = min(tally.lengths, default=0), max(tally.lengths, default=0)
    if set(meant.values()) <= {-1, 0, 1} and most > 1 and (tally.repeats or least == most):
        if least < most:
            raise InputError(f"{where} has lists of {least} to {most} zeros and ones. Make them all as long")
        y = rows.array(_READING, [column], _bit_rows, column, separator, meant, most, row_bytes=24 * most)
        return y, list(range(most))
    names = {text: int_or_text(name) for text, name in _names(texts, spec, where, notes).items()}
    names = names if all(isinstance(name, int) for name in names.values()) else {t: str(n) for t, n in names.items()}
    classes = sorted(set(names.values()))
    check_class_count(width := len(classes), where)
    position = {name: index for index, name in enumerate(classes)}
    places, rows = {text: position[name] for text, name in names.items()}, rows.cut(4 * chunks.rows_per_task(width))
    return rows.array(_READING, [column], _set_rows, column, separator, places, width, row_bytes=width + 64), classes


def _bit_rows(
    file: Header, batch: pa.Table, column: int, separator: str | None, bits: Mapping[str, int], width: int
) -> np.ndarray:
    (codes, texts), y = _distinct(_items(file, batch, column, separator)[1]), np.full((len(batch), width), -1, np.int8)
    known = np.array([bits[text] for text in texts], np.int8)[codes].reshape(-1, width)
    y[np.asarray(batch[f"c{column}"].is_valid())] = known
    return y


def _set_rows(
    file: Header, batch: pa.Table, column: int, separator: str | None, places: Mapping[str, int], width: int
) -> np.ndarray:
    row, items = _items(file, batch, column, separator)
    (codes, texts), y = _distinct(items), np.zeros((len(batch), width), np.int8)
    place = np.array([places.get(text, -1) for text in texts], np.int64)[codes]
    y[row[place >= 0], place[place >= 0]] = 1
    y[np.asarray(batch[f"c{column}"].is_null())] = -1
    y[row[np.array([text != "" and text not in places for text in texts], bool)[codes]]] = -1
    return y


def _classes(
    rows: Rows, column: int, spec: Labelled, where: str, noun: str, notes: list[str]
) -> tuple[StoredArray, list[Any]]:
    """Return each row's index into the sorted classes, or -1 if it is unlabelled, and those classes."""
    kind = cell_type(rows.file.types[column])
    if pa.types.is_nested(kind) or pa.types.is_binary(kind):
        raise InputError(f"{where} is {kind}. A label is one number or text for each row, or a list of them")
    counts = _count(rows, column, None, where).counts
    check_class_count(len(counts), where)
    meant = {text: str(int_or_text(name)) for text, name in _names(counts, spec, where, notes).items()}
    labels: dict[str, Any] = meant
    if pa.types.is_boolean(kind):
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
    if missing := sum(count for text, count in counts.items() if text not in labels):
        notes.append(f"Unlabelled: {counted(missing, noun)}.")
    places = {text: position[label] for text, label in labels.items()}
    return rows.array(_READING, [column], _class_rows, column, places, row_bytes=32), classes


def _class_rows(file: Header, batch: pa.Table, column: int, places: Mapping[str, int]) -> np.ndarray:
    codes, texts = _distinct(_items(file, batch, column, None)[1])
    return np.array([places.get(text, -1) for text in texts], np.int32)[codes]


def save_split(rows: Rows, column: int) -> StoredArray:
    return rows.array("reading the split", [column], read_split, column, row_bytes=24)


def read_split(file: Header, batch: pa.Table, column: int) -> np.ndarray:
    """Convert a batch's words such as `train` to indices into `SPLITS`."""
    (codes, texts), empty = _distinct(joined(batch[f"c{column}"])), file.spec.na_values or ()
    texts = ["" if text in empty or text.lower() in MISSING else text for text in texts]
    for code, text in enumerate(texts):
        if text.lower() not in _SPLIT_WORDS:
            place = file.place(batch["row"][int(np.argmax(codes == code))].as_py())
            raise InputError(
                f"{place}: {file.names[column]} is {excerpt(text)!r}, which is not a split. "
                f"Leave it empty, or use one of: {listing(filter(None, _SPLIT_WORDS))}"
            )
    return np.array([_SPLIT_WORDS[text.lower()] for text in texts], np.int8)[codes]


def _distinct(values: pa.Array) -> tuple[np.ndarray, list[str]]:
    """Return each value's index into the distinct texts, and those texts. Null becomes ""."""
    encoded = values.cast(pa.large_string()).fill_null("").dictionary_encode()
    return encoded.indices.to_numpy(), encoded.dictionary.to_pylist()
