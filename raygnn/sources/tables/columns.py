"""What a column's values mean as features."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from raygnn.graph.chunks import FeatureChunk
from raygnn.graph.schema import FeatureGroup, Rule
from raygnn.sources.tables.files import is_text
from raygnn.sources.tables.table import Table
from raygnn.sources.tables.values import MISSING, Numbers, as_seconds, is_date, is_number, items_of, looks_like_a_date
from raygnn.spec.errors import InputError, counted, excerpt
from raygnn.spec.tables import Feature, NumberRules

MOST_CATEGORIES = 10_000
_ROWS_PER_BATCH, _DAY_S = 100_000, 86_400
_NUMBER_LIKE = re.compile(
    r"[-+$€£]?[.,]?\d[\d.,/:\s'TZeE+-]*[%€]?|true|false|[-+]?inf|[\[{]\s*[-+.\d].*", re.IGNORECASE | re.DOTALL
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DATE_IN_WORDS = re.compile(rf"(\d\d?[ -]{_MONTH}[ -]|{_MONTH} \d\d?,? )\d{{4}}([ ,][\d :apm]*)?", re.IGNORECASE)


@dataclass(frozen=True)
class FeatureColumn:
    file: Table
    index: int
    group: FeatureGroup
    separator: str | None = None
    numbers: Numbers | None = None
    dtype: type = np.float64

    def encode(self, values: pa.Array, rows: np.ndarray) -> FeatureChunk:
        """`rows` are the values' rows in the table. A missing number or date becomes NaN."""
        if self.numbers is not None:
            return self.numbers.read_float64(values, rows, self.group.width).astype(self.dtype, copy=False)
        if self.group.categories is None:
            return self._days(values, rows)
        row, texts = items_of(values, self.separator)
        found = pc.index_in(texts, pa.array(self.group.categories))
        places = row[np.asarray(found.is_valid())], found.drop_null().to_numpy()
        ones = csr_array((np.ones(len(places[0]), np.float32), places), shape=(len(values), self.group.width))
        return ones.minimum(1)

    def _days(self, values: pa.Array, rows: np.ndarray) -> np.ndarray:
        days = as_seconds(values) / _DAY_S
        for at in np.flatnonzero(np.isnan(days) & np.asarray(values.is_valid())).tolist():
            if (text := str(values[at].as_py())).lower() not in MISSING:
                place, shown = self.file.place(int(rows[at])), excerpt(self.group.name)
                raise InputError(
                    f"{place}: {shown} is {text[:60]!r}, which is not a date as raygnn reads them. Write "
                    f"it like 2024-01-31, or give the feature as {{column: {shown}, encoding: category}}"
                )
        return days.astype(self.dtype)[:, None]


def feature_columns(
    file: Table, items: Sequence[tuple[int, Feature]], defaults: NumberRules, trained: Sequence[FeatureGroup]
) -> list[FeatureColumn]:
    """Tell numbers, dates, lists and categories apart, from the first rows where that is enough.

    What a model was `trained` on settles what the rows leave open.
    """
    known = {group.name.lower(): group for group in trained}
    head, columns = file.load(f"FROM {file.rows([index for index, _ in items])} LIMIT 256"), []
    for index, item in items:
        name, values = file.names[index], head[f"c{index}"]
        shown = excerpt(name)
        was = known.get(name.lower()) if sum(group.name.lower() == name.lower() for group in trained) == 1 else None
        if values.null_count == len(values):
            values = file.load(f"SELECT c{index} FROM {file.rows([index])} WHERE c{index} IS NOT NULL LIMIT 1").column(
                0
            )
        was_category = was is not None and was.categories is not None
        if item.encoding == "auto" and (name in file.categorical or (was_category and is_text(file.types[index]))):
            item = item.model_copy(update={"encoding": "category"})
        if was is not None and len(values) == 0:
            file.notes.append(f"Warning: the column {shown!r} of {file.origin} is empty in every row.")
            are_numbers = not (was_category or is_date(file.types[index]))
            columns.append(FeatureColumn(file, index, was, numbers=Numbers(file, index) if are_numbers else None))
        elif isinstance(kind := _kind(file, index, item, values), FeatureGroup):
            if item.column and item.column.lower() == name.lower() and rule_of(item, NumberRules()):
                raise InputError(
                    f"{file.origin}: column {shown!r} is a category, and scale and missing apply to numbers. Remove "
                    "them from this feature, or give it encoding: number"
                )
            columns.append(FeatureColumn(file, index, kind, item.separator))
        elif kind == "date":
            rule = rule_of(item, defaults.model_copy(update={"scale": "standard"}))
            file.notes.append(
                f"The dates in {shown!r} became days since 1970{', scaled' if rule and rule.scale else ''}."
            )
            columns.append(FeatureColumn(file, index, FeatureGroup(name, 1, rule=rule, dates=True)))
        else:
            numbers = Numbers(
                file, index, item.separator, f", or give the feature as {{column: {shown}, encoding: category}}"
            )
            numbers.has_decimal_commas  # noqa: B018 - so that its note is there before the rows are read
            group = FeatureGroup(name, numbers.width(values), rule=rule_of(item, defaults, "auto"))
            columns.append(FeatureColumn(file, index, group, numbers=numbers))
    is_rounded = getattr(defaults, "float_precision", None) == "fp32"
    return [replace(column, dtype=np.float32) for column in columns] if is_rounded else columns


def rule_of(item: NumberRules, defaults: NumberRules, otherwise: str = "none") -> Rule | None:
    """Return a feature's rule. `defaults` are its table's keys, and `otherwise` is the scale where neither has one."""
    scale = item.scale or defaults.scale or otherwise
    missing = defaults.missing if item.missing is None else item.missing
    rule = Rule(None if scale == "none" else scale, None if missing == "error" else missing)
    return None if rule == Rule() else rule


def _kind(file: Table, index: int, item: Feature, head: pa.ChunkedArray) -> FeatureGroup | str:
    """Parquet's types are trusted. In a text file, one value that looks like a number makes a column of numbers."""
    name, kind, encoding = file.names[index], file.types[index], item.encoding
    shown = excerpt(name)
    inner = getattr(kind, "value_type", pa.null()) if pa.types.is_nested(kind) else None
    if encoding == "number" or (encoding == "auto" and (is_number(inner or kind) or pa.types.is_null(kind))):
        return "number"
    if item.separator or (inner is not None and (is_text(inner) or is_number(inner))):
        return _several_categories(file, index, item.separator, file.notes)
    if (is_date(kind) and encoding == "auto") or (encoding == "date" and (is_date(kind) or is_text(kind))):
        return "date"
    if encoding == "date" or not (is_text(kind) or is_number(kind) or is_date(kind)):
        raise InputError(
            f"{file.origin}: column {shown!r} is {kind}. A feature is a number, a date, a category or a list"
        )
    guessing = encoding == "auto" and file.is_text
    if guessing and (guess := _guess(head.drop_null().to_pylist())):
        return guess
    found = file.load(f"SELECT c{index}, count(*) FROM {file.rows([index])} GROUP BY 1 LIMIT {MOST_CATEGORIES + 2}")
    counts = dict(zip(found.column(0).cast(pa.string()).to_pylist(), found.column(1).to_pylist(), strict=True))
    empty = counts.pop(None, 0)
    if not counts or (guessing and all(text.lower() in MISSING for text in counts)):
        return "number"
    if guessing and (guess := _guess(list(counts))):
        return guess
    nearly_unique = encoding == "auto" and len(counts) > max(100, 0.9 * sum(counts.values()))
    if len(counts) > MOST_CATEGORIES or nearly_unique:
        raise InputError(
            f"{file.origin}: column {shown!r} has too many different values for a category (nearly one for each row, "
            f"or over {MOST_CATEGORIES:,}). Leave it out of the features, or give it encoding: number or date"
        )
    if len({unicodedata.normalize("NFC", text).casefold() for text in counts}) < len(counts):
        file.notes.append(f"Some values of {shown!r} differ only in letter case or Unicode form. They stay apart.")
    blank = f", and all zeros in the {counted(empty, 'row')} where it is empty" if empty else ""
    file.notes.append(f"The column {shown!r} became {counted(len(counts), 'one-hot feature')}{blank}.")
    return FeatureGroup(name, len(counts), sorted(counts))


def _several_categories(file: Table, index: int, separator: str | None, notes: list[str]) -> FeatureGroup:
    name, shown, found = file.names[index], excerpt(file.names[index]), set[str]()
    for batch in file.stream(f"FROM {file.rows([index])}", _ROWS_PER_BATCH):
        found |= set(items_of(batch[f"c{index}"], separator)[1].unique().to_pylist()) - {None, ""}
        if len(found) > MOST_CATEGORIES:
            break
    if not 0 < len(found) <= MOST_CATEGORIES:
        problem = f"over {MOST_CATEGORIES:,} different items" if found else "no items"
        raise InputError(f"{file.origin}: column {shown!r} has {problem}. Leave it out of the features")
    notes.append(f"The column {shown!r} became {counted(len(found), 'feature')}, one for each of its items.")
    return FeatureGroup(name, len(found), sorted(found))


def _guess(texts: list[str]) -> str:
    if any(looks_like_a_date(text) or _DATE_IN_WORDS.fullmatch(text) for text in texts):
        return "date"
    return "number" if any(map(_NUMBER_LIKE.fullmatch, texts)) else ""
