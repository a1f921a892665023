"""Encode a table's columns as features: numbers stay numbers, dates become days, and categories become one-hot.

`text.py` has the encodings of free text, and of categories that are too many for that.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from raygnn.graph.format.chunks import FeatureChunk
from raygnn.graph.format.schema import FeatureGroup, Rule
from raygnn.sources.tables.columns.categories import categories_of, describe_changes
from raygnn.sources.tables.columns.dates import read_dates
from raygnn.sources.tables.columns.text import encode_text, hashed_group, text_group
from raygnn.sources.tables.columns.values import (
    MOST_CODES,
    NUMBER,
    Numbers,
    is_date,
    is_number,
    items_of,
    missing_words,
)
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.parts.cells import is_text, joined
from raygnn.sources.tables.parts.header import Header
from raygnn.sources.text.hashing import mean_words
from raygnn.sources.text.models import gives_another_model
from raygnn.spec.dates import begins_with_a_date
from raygnn.spec.errors import InputError, counted, excerpt
from raygnn.spec.tables import Feature, NumberRules

MOST_CATEGORIES = 10_000
_ROWS_SEEN, _MANY_ROWS, _DAY_S = 256, 100, 86_400
_WORDS_OF_A_TITLE, _WORDS_OF_A_SENTENCE = 2, 5
_MOST_SPELLINGS = 3 * MOST_CATEGORIES
_NUMBERS = re.compile(rf"{NUMBER}|[\[{{]\s*[-+.\d].*", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class FeatureColumn:
    """The encoder for one feature column. It holds numbers if `has_numbers`, and otherwise as its `group` says."""

    index: int
    group: FeatureGroup
    separator: str | None = None
    has_numbers: bool = False
    positions: Mapping[str, int] = field(default_factory=dict)
    """For each text that is not a missing value, the index of its category in `group.categories`."""

    def encode(self, file: Header, batch: pa.Table) -> FeatureChunk:
        """Return the features of a batch of the table's rows. A missing number or date is NaN."""
        values, rows = joined(batch[f"c{self.index}"]), batch["row"].to_numpy()
        if self.group.encoder is not None:
            return encode_text(self.group, values, self.separator, file.spec)
        if self.has_numbers:
            return _numbers(file, self.index, self.separator).read_float64(values, rows, self.group.width)
        if self.group.categories is None:
            return (read_dates(file, self.index, values, rows) / _DAY_S)[:, None]
        row, texts = items_of(values, self.separator)
        found = pc.index_in(texts, pa.array(list(self.positions), pa.string()))
        position = np.fromiter(self.positions.values(), np.int32)[found.drop_null().to_numpy()]
        places = row[np.asarray(found.is_valid())], position
        ones = csr_array((np.ones(len(position), np.float32), places), shape=(len(values), self.group.width))
        return ones.minimum(1)


def feature_columns(
    file: Table, items: Sequence[tuple[int, Feature]], defaults: NumberRules, trained: Sequence[FeatureGroup]
) -> list[FeatureColumn]:
    """Return an encoder for each (column index, feature) in `items`.

    Whether a column holds numbers, dates, lists or categories is inferred from its first rows, where those are enough.
    The feature groups of an already `trained` model decide the ambiguous cases.
    """
    names = Counter(group.name.lower() for group in trained)
    known = {group.name.lower(): group for group in trained if names[group.name.lower()] == 1}
    head, columns = file.rows.head([index for index, _ in items], _ROWS_SEEN), []
    for index, item in items:
        first, trained_as = head, known.get(file.names[index].lower())
        if head[f"c{index}"].null_count == len(head):
            first = file.rows.first([index], f"c{index} IS NOT NULL", _ROWS_SEEN)
        had_categories = trained_as and trained_as.categories
        if had_categories and item.encoding == "auto" and len(first) == 0 and len(head) >= _MANY_ROWS:
            name = excerpt(file.names[index])
            raise InputError(
                f"{file.origin}: column {name!r} is empty in every row, and the model was trained on its values. Fill "
                f"it in, or give the feature as {{column: {name}, encoding: category}} if it is truly empty"
            )
        columns.append(_column(file, index, item, defaults, trained_as, first))
    return columns


def rule_of(item: NumberRules, defaults: NumberRules, otherwise: str = "none") -> Rule | None:
    """Return how a feature is scaled and its missing values are filled, or None if it is used unchanged.

    The feature's own keys come first, then `defaults`, its table's. `otherwise` is the scale if neither sets one.
    """
    scale = item.scale or defaults.scale or otherwise
    missing = defaults.missing if item.missing is None else item.missing
    rule = Rule(None if scale == "none" else scale, None if missing == "error" else missing)
    return None if rule == Rule() else rule


def _column(
    file: Table, index: int, item: Feature, defaults: NumberRules, trained_as: FeatureGroup | None, head: pa.Table
) -> FeatureColumn:
    """Return one column's encoder. `trained_as` is its group in a trained model, and `head` has its first rows."""
    name, values = file.names[index], head[f"c{index}"].combine_chunks()
    shown = excerpt(name)
    if trained_as is not None and len(values) == 0:
        file.notes.append(f"The column {shown!r} of {file.origin} is empty in every row.")
        are_numbers = trained_as.categories is None and not is_date(file.types[index])
        return FeatureColumn(index, trained_as, has_numbers=are_numbers)
    if trained_as is not None and trained_as.encoder is not None:
        _check_same_encoder(file, item, trained_as)
        return FeatureColumn(index, trained_as, item.separator)
    if item.encoding in ("words", "text"):
        return FeatureColumn(index, text_group(file, index, item))
    kind = _kind(file, index, item, trained_as, values)
    if kind == "date":
        rule = rule_of(item, defaults.model_copy(update={"scale": "standard"}))
        file.notes.append(f"The dates in {shown!r} became days since 1970{', scaled' if rule and rule.scale else ''}.")
        return FeatureColumn(index, FeatureGroup(name, 1, rule=rule, dates=True))
    if kind == "number":
        numbers = _numbers(file, index, item.separator)
        width = numbers.read(values, head["row"].to_numpy()).shape[1]  # This also adds a note on decimal commas.
        group = FeatureGroup(name, width, rule=rule_of(item, defaults, "auto"))
        return FeatureColumn(index, group, item.separator, has_numbers=True)
    if item.column and item.column.lower() == name.lower() and rule_of(item, NumberRules()):
        raise InputError(
            f"{file.origin}: column {shown!r} is a category, and scale and missing apply to numbers. Remove them from "
            "this feature"
        )
    return _one_hot(file, index, item, trained_as)


def _check_same_encoder(file: Table, item: Feature, trained: FeatureGroup) -> None:
    """Refuse a feature that asks for another encoding of its text than a trained model has."""
    assert trained.encoder is not None
    kind = trained.encoder.kind.replace("hashed", "category")
    differs = {
        "encoding": item.encoding not in ("auto", kind),
        "width": item.width not in (None, trained.width),
        "model": item.model is not None and gives_another_model(item.model, trained.encoder),
    }
    for key in (key for key, is_other in differs.items() if is_other):
        raise InputError(
            f"{file.origin}: column {excerpt(trained.name)!r} has another {key} than the model was trained with. "
            "Remove that key"
        )


def _numbers(file: Header, index: int, separator: str | None) -> Numbers:
    remedy = f", or give the feature as {{column: {excerpt(file.names[index])}, encoding: category}}"
    return Numbers(file, index, separator, remedy)


def _kind(file: Table, index: int, item: Feature, trained_as: FeatureGroup | None, head: pa.Array) -> str:
    """Return `number`, `date` or `category`. Text is classified by what it looks like, in any file format."""
    name, kind, encoding = file.names[index], file.types[index], item.encoding
    inner = getattr(kind, "value_type", pa.null()) if pa.types.is_nested(kind) else None
    was_category = trained_as is not None and trained_as.categories is not None and is_text(kind)
    if encoding == "auto" and (name in file.categorical or was_category):
        encoding = "category"
    if encoding == "number" or (encoding == "auto" and (is_number(inner or kind) or pa.types.is_null(kind))):
        return "number"
    if item.separator or (inner is not None and (is_text(inner) or is_number(inner))):
        return "category"
    if encoding == "date" and (is_date(kind) or is_text(kind) or pa.types.is_integer(kind)):
        return "date"
    if encoding == "date" or not (is_text(kind) or is_number(kind) or is_date(kind)):
        raise InputError(
            f"{file.origin}: column {excerpt(name)!r} is {kind}. A feature is a number, a date, a category or a list"
        )
    if encoding != "auto" or is_date(kind):
        return "date" if encoding == "auto" else encoding
    missing = missing_words(file.spec)
    texts = [text for text in head.drop_null().unique().to_pylist() if text.lower() not in missing]
    guess = _guess(texts) if texts else "category"
    may_be_codes = all(text.isdigit() and len(text) >= 3 for text in texts) and len(set(map(len, texts))) == 1
    if guess == "date" or (guess == "number" and file.is_text and not may_be_codes):
        return guess
    counts = {text: count for text, count in _counts(file, index, None).items() if text.lower() not in missing}
    guess = _guess(counts)
    return "category" if guess == "number" and trained_as is None and _are_codes(counts, file.is_text) else guess


def _guess(texts: Collection[str]) -> str:
    """Classify text by what at least half of its distinct values are, so that one bad cell does not change the kind."""
    if 2 * sum(bool(_NUMBERS.fullmatch(text)) for text in texts) >= len(texts):
        return "number"
    dates = sum(begins_with_a_date(text) or begins_with_a_date(text.replace("-", "/")) for text in texts)
    return "date" if 2 * dates >= len(texts) else "category"


def _are_codes(counts: Mapping[str, int], is_text_file: bool) -> bool:
    """Return whether text that looks like numbers is really category codes, such as the postcode 02139.

    In a typed format such as Parquet, `01` counts as a code too, and so does `3+` beside 1 and 2.
    """
    if are_nearly_unique(len(counts), sum(counts.values())):
        return False
    if all(map(str.isdigit, counts)):
        return any(text[0] == "0" and len(text) > 1 + is_text_file for text in counts)
    is_repeated = any(count > 1 and not _NUMBERS.fullmatch(text) for text, count in counts.items())
    return not is_text_file and len(counts) <= MOST_CODES and is_repeated


def are_nearly_unique(distinct: int, rows: int) -> bool:
    """Whether nearly every row has a value of its own, so that there is nothing to learn about each."""
    return distinct > max(100, 0.9 * rows)


def is_free_text(texts: Collection[str], distinct: int, rows: int) -> bool:
    """Tell from some `texts` of a column, and how many of its `rows` are `distinct`, whether its words count."""
    if are_nearly_unique(distinct, rows):
        return mean_words(texts) >= _WORDS_OF_A_TITLE
    return (distinct > MOST_CATEGORIES or 2 * distinct > rows) and mean_words(texts) >= _WORDS_OF_A_SENTENCE


def _counts(file: Table, index: int, separator: str | None) -> Counter[str]:
    """Count a column's texts, or the items of its lists. Empty cells count as "". Stop early if there are too many."""
    counts = Counter[str]()
    for texts, numbers in file.rows.map([index], _count_part, index, separator, row_bytes=16):
        counts.update(dict(zip(texts.to_pylist(), numbers.to_pylist(), strict=True)))
        if len(counts) > _MOST_SPELLINGS:
            break
    return counts


def _count_part(file: Header, batch: pa.Table, index: int, separator: str | None) -> list[pa.Array]:
    counts = items_of(joined(batch[f"c{index}"]), separator)[1].fill_null("").value_counts()
    return list(counts.take(np.arange(min(len(counts), _MOST_SPELLINGS + 1))).flatten())


def _one_hot(file: Table, index: int, item: Feature, trained_as: FeatureGroup | None) -> FeatureColumn:
    name, counts = file.names[index], _counts(file, index, item.separator)
    shown, has_lists = excerpt(name), bool(item.separator) or pa.types.is_nested(file.types[index])
    where, totals = f"{file.origin}: column {shown!r}", Counter[str]()
    meant = categories_of(counts, file.spec, where, trained_as.categories if trained_as else None)
    for text, category in meant.items():
        totals[category] += counts[text]
    if trained_as is not None and not meant:
        return FeatureColumn(index, trained_as, item.separator)
    if not meant:
        raise InputError(f"{where} has no {'items' if has_lists else 'values'}. Leave it out of the features")
    unasked = item.encoding == "auto" and not has_lists and trained_as is None and name not in file.categorical
    if unasked and is_free_text(list(totals)[:_ROWS_SEEN], len(totals), totals.total()):
        return FeatureColumn(index, hashed_group(file, index, item, "words"))
    if unasked and are_nearly_unique(len(totals), totals.total()):
        raise InputError(
            f"{where} has too many different values for a category: nearly one for each row, as ids have. Leave it "
            f"out of the features, or write it as {{column: {shown}, encoding: words}}, or with text or category"
        )
    if len(counts) > _MOST_SPELLINGS or len(totals) > MOST_CATEGORIES or item.width:
        if trained_as is None or trained_as.categories is None:
            return FeatureColumn(index, hashed_group(file, index, item, "hashed"), item.separator)
        return trained_column(index, trained_as, item.separator, meant)
    if has_lists:
        became = f"{counted(len(totals), 'feature')}, one for each of its items"
    else:
        empty = counts.total() - totals.total()
        blank = f", and all zeros in the {counted(empty, 'row')} where it is empty" if empty else ""
        became = f"{counted(len(totals), 'one-hot feature')}{blank}"
    file.notes.append(f"The column {shown!r} became {became}.{describe_changes(counts, meant)}")
    position = {category: at for at, category in enumerate(sorted(totals))}
    positions = {text: position[category] for text, category in meant.items()}
    return FeatureColumn(index, FeatureGroup(name, len(totals), list(position)), item.separator, False, positions)


def trained_column(index: int, group: FeatureGroup, separator: str | None, meant: Mapping[str, str]) -> FeatureColumn:
    """Return the encoder that has a trained model's categories, given `categories_of` some of the column's texts."""
    position = {category: at for at, category in enumerate(group.categories or ())}
    spellings = {text: position[category] for text, category in meant.items() if category in position}
    return FeatureColumn(index, group, separator, False, position | spellings)
