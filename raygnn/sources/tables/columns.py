"""What a column's values mean: as features, as labels, or as the names of splits."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from raygnn.graph.chunks import FeatureChunk
from raygnn.graph.compiled import offsets
from raygnn.graph.manifest import FeatureGroup
from raygnn.graph.splits import OTHER, TEST, TRAIN, VAL
from raygnn.sources.arrays import check_class_count
from raygnn.sources.tables.files import TableFile, is_text
from raygnn.spec.errors import InputError, counted, listing

MOST_CATEGORIES = 10_000
_TRUTH = {"false": "0", "true": "1"}
_MISSING_WORDS = {"-1", "?", "-", "na", "n/a", "nan", "none", "null"}
_NUMBER_LIKE = re.compile(r"[-+$€£]?[.,]?\d[\d.,/:\s'TZeE+-]*[%€]?|true|false|[-+]?inf|nan|\[.*\]", re.IGNORECASE)
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "eval", "dev"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys(("none", "other", ""), OTHER),
}


@dataclass(frozen=True)
class FeatureColumn:
    file: TableFile
    index: int
    group: FeatureGroup

    def encode(self, values: pa.Array, rows: np.ndarray) -> FeatureChunk:
        """`rows` are the values' rows in the file. A missing number becomes NaN, which the builder refuses."""
        if self.group.categories is not None:
            found = pc.index_in(values.cast(pa.string()), pa.array(self.group.categories))
            columns, indptr = found.drop_null().to_numpy(), offsets(np.asarray(found.is_valid()))
            ones = np.ones(len(columns), np.float32)
            return csr_array((ones, columns, indptr), shape=(len(values), self.group.width))
        if pa.types.is_nested(values.type):
            lengths = np.asarray(pc.list_value_length(values).fill_null(0))
            if (odd := np.flatnonzero(lengths != self.group.width)).size:
                problem = f"has {counted(lengths[odd[0]], 'value')}, where others have {self.group.width}"
                self._refuse(rows[odd[0]], f"{problem}. Give every row as many")
            values = values.flatten()
        elif is_text(values.type):
            values = self._parse(values, rows)
        with np.errstate(over="ignore"):
            numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False).astype(np.float32)
        return numbers.reshape(len(rows), self.group.width)

    def _parse(self, values: pa.Array, rows: np.ndarray) -> pa.Array:
        try:
            return values.cast(pa.float64())
        except pa.ArrowInvalid:
            numbers = []
        for row, text in zip(rows, values.to_pylist(), strict=True):
            try:
                numbers.append(None if text is None else float(_TRUTH.get(text.lower(), text)))
            except ValueError:
                self._refuse(
                    row,
                    (
                        f"is {text[:60]!r}, which is not a number. Write numbers like 1234.5, or give the feature as "
                        f"{{column: {self.group.name}, encoding: category}}"
                    ),
                )
        return pa.array(numbers, pa.float64())

    def _refuse(self, row: int, problem: str) -> NoReturn:
        raise InputError(f"{self.file.place(int(row))}: {self.group.name} {problem}") from None


def feature_columns(file: TableFile, encodings: Sequence[tuple[int, str]], notes: list[str]) -> list[FeatureColumn]:
    """Tell numbers, lists of numbers and categories apart, from the first rows where that is enough."""
    head = file.load(f"FROM {file.rows([index for index, _ in encodings])} LIMIT 256")
    return [
        FeatureColumn(file, index, _group(file, index, encoding, head[f"c{index}"], notes))
        for index, encoding in encodings
    ]


def _group(file: TableFile, index: int, encoding: str, head: pa.ChunkedArray, notes: list[str]) -> FeatureGroup:
    """Parquet's types are trusted. In a text file, one value that looks like a number makes a column of numbers."""
    name, kind = file.names[index], head.type
    guessing = encoding == "auto" and file.is_text
    if encoding == "auto" and (_is_number(kind) or (guessing and any(map(_looks_numeric, head.to_pylist())))):
        return FeatureGroup(name, 1)
    if _is_number(getattr(kind, "value_type", pa.null())):
        return FeatureGroup(name, int(pc.max(pc.list_value_length(head)).as_py() or 1))
    if not is_text(kind) and not _is_number(kind):
        raise InputError(
            f"{file.path}: column {name!r} is {kind}. A feature is a number, a list of numbers or a category"
        )
    if encoding == "number":
        return FeatureGroup(name, 1)
    query = f"SELECT c{index}, count(*) FROM {file.rows([index])} GROUP BY 1 LIMIT {MOST_CATEGORIES + 2}"
    found = file.load(query)
    counts = dict(zip(found.column(0).cast(pa.string()).to_pylist(), found.column(1).to_pylist(), strict=True))
    empty = counts.pop(None, 0)
    if not counts or (guessing and any(map(_looks_numeric, counts))):
        return FeatureGroup(name, 1)
    nearly_unique = encoding == "auto" and len(counts) > max(100, 0.9 * sum(counts.values()))
    if len(counts) > MOST_CATEGORIES or nearly_unique:
        raise InputError(
            f"{file.path}: column {name!r} has too many different values for a category (nearly one for each row, "
            f"or over {MOST_CATEGORIES:,}). Leave it out of the features, or give it encoding: number"
        )
    if len({unicodedata.normalize("NFC", text).casefold() for text in counts}) < len(counts):
        notes.append(f"Some values of {name!r} differ only in letter case or Unicode form. They stay apart.")
    blank = f", and all zeros in the {counted(empty, 'row')} where it is empty" if empty else ""
    notes.append(f"The column {name!r} became {counted(len(counts), 'one-hot feature')}{blank}.")
    return FeatureGroup(name, len(counts), sorted(counts))


def read_labels(
    values: pa.ChunkedArray, unlabelled: list[str], where: str, notes: list[str]
) -> tuple[np.ndarray, list[Any]]:
    """Return each row's index into the sorted classes, or -1, and those classes."""
    if pa.types.is_nested(values.type) or pa.types.is_binary(values.type):
        raise InputError(f"{where} is {values.type}. A label is one number or text for each node")
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    codes, texts = _distinct(values)
    check_class_count(len(texts), where)
    meant = {text: str(_whole(text)) for text in texts if text != "" and _whole(text) not in map(_whole, unlabelled)}
    labels: dict[str, Any] = meant
    if pa.types.is_boolean(values.type):
        labels = {text: text == "true" for text in meant}
    elif all(isinstance(_whole(text), int) for text in meant):
        labels = {text: _whole(text) for text in meant}
    elif all(re.fullmatch(r"-?\d*\.?\d+(e-?\d+)?", text) for text in meant) and (
        fractions := [text for text in meant if not float(text).is_integer()]
    ):
        raise InputError(f"{where} holds {fractions[0]}, which is not a class. Use whole numbers or text")
    classes = sorted(set(labels.values()))
    position = {label: index for index, label in enumerate(classes)}
    y = np.array([position[labels[text]] if text in labels else -1 for text in texts], np.int32)[codes]
    if doubtful := [label for label in classes if str(label).lower() in _MISSING_WORDS]:
        notes.append(f"The label {doubtful[0]!r} counts as a class. If it means none, set graph.nodes.unlabelled.")
    if missing := int(np.count_nonzero(y < 0)):
        notes.append(f"Unlabelled: {counted(missing, 'node')}.")
    return y, classes


def read_split(values: pa.ChunkedArray, name: str, place: Callable[[int], str]) -> np.ndarray:
    codes, texts = _distinct(values)
    for code, text in enumerate(texts):
        if text.lower() not in _SPLIT_WORDS:
            raise InputError(
                f"{place(int(np.argmax(codes == code)))}: {name} is {text!r}, which is not a split. "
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


def _looks_numeric(text: str | None) -> bool:
    return text is not None and _NUMBER_LIKE.fullmatch(text) is not None


def _is_number(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(check(kind) for check in checks)
