"""Choose the features of a table for which the job lists none, and an encoding for each."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

import pyarrow as pa

from raygnn.sources.database.keys import ID_NAME
from raygnn.sources.database.tables import SAMPLE, Tables, stem
from raygnn.sources.database.times import Time
from raygnn.sources.tables.columns.features import is_free_text
from raygnn.sources.tables.columns.values import is_date, is_number
from raygnn.sources.tables.parts.cells import is_text
from raygnn.spec.errors import excerpt, listing
from raygnn.spec.tables import Feature

_ADDRESS = re.compile(r"(\w+://|www\.)\S+|\S+@\S+\.\w+")
_ROW_NUMBER = re.compile(r"|index|unnamed_0|row(_\w+)?|(\w+_)?phone(_number)?")
_CODE = re.compile(r"(\w+_)?(zip|zipcode|postcode|code)")
_MOST_CODES, _TEXTS_SEEN = 100, 1000


class FeatureChoice:
    """Chooses features table after table, and keeps the reasons for leaving a column out."""

    def __init__(self, tables: Tables, times: Mapping[str, Time], *, is_temporal: bool) -> None:
        self._tables, self._times, self._is_temporal = tables, times, is_temporal
        self._left_out = defaultdict[str, list[str]](list)

    def features(self, table: str, columns: Collection[int], rows: str) -> list[Feature]:
        """Return the features among some `columns`. `rows` is a subquery for the rows that become nodes."""
        copy, work, found = self._tables.copies[table], self._tables.work, []
        if not columns:
            return []
        counts = work.first(
            f"SELECT {', '.join(f'[count(c{at}), approx_count_distinct(c{at})]' for at in columns)} FROM {rows}"
        )
        cells = ", ".join(f"c{at}" for at in columns)
        sample = work.arrow(f"SELECT {cells} FROM {rows} ORDER BY hash(row) LIMIT {SAMPLE}")
        for at, (filled, distinct) in zip(columns, counts, strict=True):
            values = sample[f"c{at}"].drop_null()
            if len(values) == filled and not pa.types.is_nested(values.type):
                distinct = len(values.unique())
            encoding, reason = self._encoding(table, at, values, rows, filled, min(distinct, filled))
            if reason:
                self._left_out[reason].append(self._tables.shown(table, at))
            else:
                found.append(Feature.model_validate({"column": copy.names[at], "encoding": encoding}))
        return found

    def notes(self) -> list[str]:
        return [
            f"Not used, {reason}: {listing(names, 50)}."
            if reason.startswith("for ")
            else f"Not used: {names[0]}. {reason}."
            for reason, names in self._left_out.items()
        ]

    def _encoding(
        self, table: str, column: int, values: pa.ChunkedArray, rows: str, filled: int, distinct: int
    ) -> tuple[str, str]:
        """Return a column's encoding, or why it is left out. `filled` rows have a value, and `values` are some."""
        copy = self._tables.copies[table]
        name, kind = stem(copy.names[column]), copy.types[column]
        if not filled:
            return "", "for being empty"
        if _ROW_NUMBER.fullmatch(name) or (ID_NAME.fullmatch(name) and 2 * distinct > min(filled, 2 * _MOST_CODES)):
            return "", "for being ids"
        if is_date(kind):
            return "auto", "for dates that may be later than a seed" * self._may_be_later(table, column, rows)
        if is_number(kind):
            is_code = pa.types.is_integer(kind) and (ID_NAME.fullmatch(name) or _CODE.fullmatch(name))
            return "category" if is_code else "auto", "for infinite numbers" * self._has_infinity(kind, column, rows)
        if pa.types.is_list(kind) and (is_text(kind.value_type) or is_number(kind.value_type)):
            lengths = {len(each) for each in values.to_pylist()}
            is_even = len(lengths) == 1 and is_number(kind.value_type)
            return "auto" if is_even else "category", "for being empty" * (lengths == {0})
        if not is_text(kind):
            return "", "for being neither numbers, dates nor text"
        texts = values.unique()[:_TEXTS_SEEN].to_pylist()
        if 2 * sum(bool(_ADDRESS.fullmatch(text)) for text in texts) > len(texts):
            return "", "for being URLs or e-mail addresses"
        if column in copy.problems and (distinct > _MOST_CODES or "date" in copy.problems[column].rpartition(": ")[2]):
            return "", excerpt(copy.problems[column], 500)
        if is_free_text(texts, distinct, filled):
            return "words", ""
        return "category", "for values that hardly repeat" * (2 * distinct > filled)

    def _has_infinity(self, kind: pa.DataType, column: int, rows: str) -> bool:
        query = f"SELECT 1 FROM {rows} WHERE abs(c{column}) > 3e38 AND NOT isnan(c{column}) LIMIT 1"
        return pa.types.is_floating(kind) and bool(self._tables.work.first(query))

    def _may_be_later(self, table: str, column: int, rows: str) -> bool:
        """Whether a date may have been filled in after a seed that sees its row, as `shipped_at` is."""
        time = self._times.get(table)
        if not self._is_temporal or re.search("dob|birth|born", stem(self._tables.copies[table].names[column])):
            return False
        return time is None or bool(
            self._tables.work.first(
                f"SELECT 1 FROM {rows} JOIN {time.sql} USING (row) WHERE epoch(c{column}) > {time.number} LIMIT 1"
            )
        )
