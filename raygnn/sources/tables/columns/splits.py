"""Detect a split that the job does not name: a column of words such as `train`, or masks such as `train_mask`."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.graph.build.targets.splits import OTHER, TEST, TRAIN, VAL
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.format.manifest import SPLITS
from raygnn.graph.format.schema import FeatureGroup
from raygnn.sources.tables.columns.labels import read_split
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.parts.header import Header
from raygnn.sources.tables.parts.rows import Rows
from raygnn.spec.errors import InputError, excerpt, listing

_WORDS = {TRAIN: "train(ing)?", VAL: "val|valid|validation|eval|dev", TEST: "test(ing)?|h[eo]ld_?out"}
_ANY = "|".join(_WORDS.values())
_SURELY = rf"(data_?|dataset_|train_test_)?splits?(_?(name|id|type|label|\d+))?|(k_?|cv_)?fold(_id)?|({_ANY})_?mask"
_SURELY += rf"|({_ANY})_?mask_?\d+|mask_({_ANY})|i[sn]_?train(ing)?(_set)?|is_(val|test|h[eo]ld_?out)"
_PERHAPS = r"(sub|data_?|\w+_)?set(_\w+)?|\w+_split|split_\w+|part(ition)?|usage|use|stage|phase|mode|group|role|sample"
_PERHAPS += rf"|mask|(i[sn]_?)?({_ANY})|train_\w*test|(node_|row_|data_)?(type|kind|category)|tag|purpose|which"
_TRUE, _FALSE = ("true", "t", "yes", "y", "1", "1.0"), ("false", "f", "no", "n", "0", "0.0", "", "nan")
_MASK = r"(_?mask(_?\d+)?|_set)?"
_MOST_VALUES = 50
_SPARE = 20  # Each part gives this many times as many, since its commonest may not be the table's.


def snake_case(name: str) -> str:
    """Return a column's name in snake case: `trainMask` and `Train mask` both become `train_mask`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[ .-]+", "_", name.strip()).lower()


def is_named_split(name: str) -> bool:
    """Whether a name alone says that its column is a split or a mask."""
    return re.fullmatch(_SURELY, snake_case(name)) is not None


def may_be_split(name: str) -> bool:
    """Whether a name could be a split's, such as `set` or `stage`. The column's values then decide."""
    return is_named_split(name) or re.fullmatch(_PERHAPS, snake_case(name)) is not None


def is_left_out(name: str, taken: Sequence[str], trained: Sequence[FeatureGroup]) -> bool:
    """Return whether a range or a file of features skips the column `name` because it is a split.

    `taken` are the detected split columns. With the features of a `trained` model, any column that may be a split is
    skipped instead, unless the model was trained on it.
    """
    if trained:
        return may_be_split(name) and name.lower() not in (group.name.lower() for group in trained)
    return name.lower() in map(str.lower, taken)


@dataclass(frozen=True)
class SplitColumns:
    """The columns of a table that give each row's split."""

    file: Header
    words: list[int]
    """The indices of the columns that hold the splits' names."""
    masks: dict[int, int]
    """For the index of each mask column, the split that it marks."""

    @classmethod
    def among(cls, file: Table, columns: Sequence[int]) -> "SplitColumns | None":
        """Return the `columns` whose values show them to be a split, or None. Their names must pass `may_be_split`."""
        words, masks = [], {}
        for column in columns:
            name = snake_case(file.names[column])
            try:
                texts = commonest_values(file, column)
            except InputError:  # as for a column that only some of the table's files have
                if is_named_split(name):
                    raise
                continue
            codes = [code for code, word in _WORDS.items() if re.fullmatch(f"(.*_|i[sn])?({word}){_MASK}", name)]
            found = {code for code, word in _WORDS.items() if any(re.fullmatch(word, text) for text in texts)}
            if len(codes) == 1 and texts <= {*_TRUE, *_FALSE}:
                masks[column] = codes[0]
            elif (is_named_split(name) and texts - {""}) or (TRAIN in found and len(found) > 1):
                words.append(column)
        is_sure = any(is_named_split(file.names[column]) for column in masks)
        if not (is_sure or (TRAIN in masks.values() and len(masks) > 1)):
            for column in (at for at, code in masks.items() if code != VAL and not words):
                raise InputError(
                    f"{file.origin} has the column {excerpt(file.names[column])!r}, which may mark a split. If it "
                    f"does, call it {SPLITS[masks[column]]}_mask. If not, list it under graph.ignore"
                )
            masks = {}
        return cls(file, words, masks) if words or masks else None

    @property
    def indices(self) -> list[int]:
        return [*self.words, *self.masks]

    @property
    def names(self) -> list[str]:
        return [self.file.names[column] for column in self.indices]

    def read(self, rows: Rows, notes: list[str]) -> StoredArray:
        """Return each row's index into `SPLITS`."""
        split = rows.array("reading the split", self.indices, _split_of, self.words, self.masks, row_bytes=24)
        alone = f", with all other rows as {SPLITS[self._rest]}" * (self._rest != OTHER)
        notes.append(f"The split is taken from {self._names(self.indices)} in {self.file.origin}{alone}.")
        return split

    def of_batch(self, table: pa.Table) -> np.ndarray:
        splits = [self._of_words(table, column) for column in self.words]
        splits += [self._of_masks(table)] if self.masks else []
        for other in splits[1:]:
            for at in np.flatnonzero(other != splits[0])[:1]:
                raise InputError(
                    f"{self._place(table, at)}: the columns {self._names(self.indices)} give different splits. List "
                    "those that are not to be used under graph.ignore"
                )
        return splits[0]

    @property
    def _rest(self) -> int:
        """The split of the rows that are in no mask."""
        given = set(self.masks.values())
        return TEST if given == {TRAIN} else TRAIN if given and TRAIN not in given else OTHER

    def _of_words(self, table: pa.Table, column: int) -> np.ndarray:
        try:
            return read_split(self.file, table, column)
        except InputError as error:
            raise InputError(
                f"{error}. If {self._names([column])} is not to be the split, list it under graph.ignore, or give "
                "fractions in graph.split"
            ) from None

    def _of_masks(self, table: pa.Table) -> np.ndarray:
        split, is_taken = np.full(len(table), self._rest, np.int8), np.zeros(len(table), bool)
        for column, code in self.masks.items():
            is_set = np.asarray(pc.is_in(pc.utf8_lower(table[f"c{column}"].cast(pa.string())), pa.array(_TRUE)))
            for at in np.flatnonzero(is_set & is_taken & (split != code))[:1]:
                raise InputError(
                    f"{self._place(table, at)}: {self._names(list(self.masks))} put this row in two splits. Put it in "
                    "one, or list the masks that are not to be used under graph.ignore"
                )
            split[is_set], is_taken = code, is_taken | is_set
        return split

    def _names(self, columns: Sequence[int]) -> str:
        return listing(repr(excerpt(self.file.names[column])) for column in columns)

    def _place(self, table: pa.Table, at: int) -> str:
        return self.file.place(table["row"][int(at)].as_py())


def _split_of(file: Header, batch: pa.Table, words: list[int], masks: dict[int, int]) -> np.ndarray:
    return SplitColumns(file, words, masks).of_batch(batch)


def commonest_values(file: Table, column: int) -> set[str]:
    """Return a column's most common values, as lower-case text."""
    query = f"SELECT coalesce(lower(c{column}::VARCHAR), ''), count(*) FROM part GROUP BY 1 ORDER BY 2 DESC, 1"
    counts = Counter[str]()
    for text, count in file.rows.query([column], f"{query} LIMIT {_MOST_VALUES * _SPARE}"):
        counts[text] += count
    return set(sorted(counts, key=lambda text: (-counts[text], not text, text))[:_MOST_VALUES])
