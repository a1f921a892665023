"""Detect the time, split and link-label columns that the job does not name, from the columns' own names.

A column whose meaning is clear is used. An ambiguous one raises an `InputError` that asks the user to name it in the
job or to list it under `graph.ignore`.
"""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa

from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.format.times import are_dates
from raygnn.sources.tables.columns.splits import (
    SplitColumns,
    commonest_values,
    is_named_split,
    may_be_split,
    snake_case,
)
from raygnn.sources.tables.columns.times import read_times, time_kind
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.parts.cells import is_text
from raygnn.sources.tables.parts.header import Header
from raygnn.sources.tables.parts.sql import query
from raygnn.spec.errors import InputError, counted, excerpt, listing
from raygnn.spec.graph import Graph
from raygnn.spec.tables import Labelled

TIME = r"time|time_?stamp|ts|date|date_?time"
EVENT_TIME = rf"{TIME}|created_at|(event|edge|label|unix)_?(time|date|ts)|\w+_timestamp|timestamp_\w+"
_PERHAPS_TIME = r"t|when|day|week|year|(time_?)?step|\w+_(at|ts)"
_PERHAPS_DATE = r"(\w+_)?(time|date|dt|day)(_\w+)?|\w+_on|created|updated|occurred|hour|month|quarter|period|epoch"
_PERHAPS_LINK = r"labels|(edge|link)_label|y|is_(link|edge|positive)|(link_|edge_)?exists"
_LINKS = {"1", "+1", "true", "t", "yes", "y", "pos", "positive"}
_NO_LINKS = {"0", "-1", "false", "f", "no", "n", "neg", "negative"}
_ROWS_SEEN, _MOST_LABELS, _MOST_SPLIT_COLUMNS = 256, 1000, 32


_Spec = TypeVar("_Spec", bound=Labelled)


class ImpliedColumns(Generic[_Spec]):
    """An open table, `file`, and its section of the job, `spec`.

    The `take_` methods detect a column and start using it. They replace `file` with a table that can read the column,
    and `spec` with a copy that names it, if it has a key for that.
    """

    def __init__(self, spec: _Spec, key: str, graph: Graph, open_with: Callable[[Sequence[str]], Table]) -> None:
        """Open the table. `open_with(names)` opens it with the columns `names` readable, as well as the job's."""
        self.spec, self.key, self._graph, self._open_with = spec, key, graph, open_with
        self._taken: list[int] = []
        self.file = open_with([])

    @property
    def time_pattern(self) -> str:
        """A regular expression for the name of this table's time column, to find the same name in other tables."""
        return re.escape(snake_case(self.spec.time or ""))

    def take_split(self) -> SplitColumns | None:
        """Return the columns that give each row's split, or None if the table has none."""
        names, types = self.file.names, self.file.types
        columns = [at for at in self._free() if may_be_split(names[at]) and not pa.types.is_nested(types[at])]
        if not (columns := sorted(columns, key=lambda at: not is_named_split(names[at]))[:_MOST_SPLIT_COLUMNS]):
            return None
        if (found := SplitColumns.among(file := self._reopened_with(columns), columns)) is not None:
            self._keep(file, columns)
        return found

    def take_time(self, names: str, *, unless_feature: bool = False) -> None:
        """Use the column whose name matches the regular expression `names` as the time, if the table has none yet.

        Several matches are refused as ambiguous. With `unless_feature`, a column that the job already uses is left
        alone.
        """
        if self.spec.time is not None or not (columns := self._with_digits(self.named(names))):
            return
        if unless_feature and {*columns} <= {*self.file.find_any(self.spec.named_columns)}:
            return
        if len(columns) > 1:
            raise self._ambiguous_time_error(columns)
        file, name = self._reopened_with(columns), self.file.names[columns[0]]
        first = file.rows.first(columns, f"row < {_ROWS_SEEN} OR c{columns[0]} IS NULL", _ROWS_SEEN + 1)
        try:
            read_times(file, first, columns[0], time_kind(file, columns[0]))
        except InputError as error:
            raise InputError(f"{error}. If {excerpt(name)!r} is not the time, list it under graph.ignore") from None
        self.spec = self.spec.model_copy(update={"time": name})
        self._keep(file, columns)
        file.notes.append(f"{self.key}.time is taken to be {excerpt(name)!r}, by its name. graph.ignore changes that.")

    def skip_constant_times(self) -> None:
        """Rule out time-like columns that have the same value in every row, such as the date of an export.

        A seed edge sees only earlier edges, so with such a time it would see none.
        """
        columns = self.named(f"{EVENT_TIME}|{_PERHAPS_TIME}|{_PERHAPS_DATE}") if self.spec.time is None else []
        for at in columns:
            ends = f"SELECT unnest([min(c{at}), max(c{at})])::VARCHAR FROM part"
            if len({text for (text,) in self._reopened_with([at]).rows.query([at], ends)} - {None}) == 1:
                self._unnamed.remove(at)

    def refuse_ambiguous_times(self, *, any_date: bool = False) -> None:
        """Raise `InputError` if the table has no time, but has a column that could be one."""
        self.refuse_candidates(self.candidate_times(any_date=any_date))

    def refuse_candidates(self, times: Sequence[int]) -> None:
        """Raise `InputError` if the table has no time and there are candidate columns, `times`."""
        if times and self.spec.time is None:
            raise self._ambiguous_time_error(times)

    def candidate_times(self, *, any_date: bool = False) -> list[int]:
        """Return the unused columns whose names suggest a time, or none if the table already has a time.

        With `any_date`, any unused column of dates counts too, and so does a feature that is named like a time.
        """
        if self.spec.time is not None:
            return []
        if columns := self._with_digits(self.named(_PERHAPS_TIME)):
            return columns
        if not any_date:
            return self._dates(self.named(_PERHAPS_DATE))
        names = [(at, name) for at, name in enumerate(self.file.names) if not self._graph.ignores(name)]
        used = [at for at, name in names if re.fullmatch(EVENT_TIME, snake_case(name))]
        return self._dates(self._free()) or self._with_digits([*self.named(_PERHAPS_DATE), *used])

    def note_unused(self, key: str, names: str, reason: str = "") -> None:
        """Tell the user about an unused column that matches the pattern `names`, and that `key` would use it."""
        if getattr(self.spec, key) is None and (columns := self.named(names)):
            name = excerpt(self.file.names[columns[0]])
            self.file.notes.append(
                f"The column {name!r} of {self.file.origin} is not used{reason}. {self.key}.{key} would name it."
            )

    def take_link_label(self) -> None:
        """Use a yes/no column such as `y` or `is_link` as the label, if none is named and there is no `label`."""
        if self.spec.label or self.file.find_any(["label"]):
            return
        for column in self.named(_PERHAPS_LINK)[:1]:
            texts = commonest_values(file := self._reopened_with([column]), column)
            if {text.removesuffix(".0") for text in texts} <= _LINKS | _NO_LINKS:
                self.spec = self.spec.model_copy(update={"label": [file.names[column]]})
                self._keep(file, [column])

    def find_links(self, *, learns: bool) -> list[StoredArray] | None:
        """Return each part's rows that are real links, if a label marks some as negatives, or else None."""
        file, spec = self.file, self.spec
        if spec.label and learns:
            columns = [column for name in spec.label for column in file.find_all(name, f"{self.key}.label")]
        else:
            columns = [at for at in file.find_any(spec.label_columns) if spec.label or at in self._unnamed]
        if not columns:
            return None
        name = excerpt(file.names[columns[0]])
        cell = f"regexp_replace(lower(coalesce(c{columns[0]}::VARCHAR, '')), '[.]0*$', '')"
        least = f"SELECT DISTINCT {cell} AS text, try_cast(text AS DOUBLE) FROM part ORDER BY 2, 1 LIMIT {_MOST_LABELS}"
        found = sorted(set(file.rows.query(columns[:1], least)), key=lambda x: (x[1] is None, x[1] or 0, x[0]))
        texts = {text for text, _ in found[:_MOST_LABELS]}
        if len(columns) == 1 and texts <= _LINKS | _NO_LINKS:
            if texts <= _LINKS:
                return None
            pieces = file.rows.run("finding the links", columns, _rows_where, f"{cell} IN {tuple(sorted(_LINKS))}")
            file.notes.append(
                f"Left out of {file.origin}, since {name!r} says that they are no links: "
                f"{counted(len(file.rows) - sum(len(piece['kept']) for piece in pieces), 'row')}."
            )
            return [piece["kept"] for piece in pieces]
        doubtful = sorted(text for text in texts if text in _NO_LINKS or re.match(r"-\d|no[nt]?[ _-]|fake$", text))
        if (doubtful or texts <= _LINKS | {""}) and texts != {""} and not self._graph.ignores(file.names[columns[0]]):
            raise InputError(
                f"{self.key}: {name!r} in {file.origin} has values such as {listing(map(repr, sorted(texts)), 5)}, so "
                "it is not plain which rows are links. Give each row 1 for a link or 0 for none. If all are links, "
                "list the column under graph.ignore. To predict it, set task to edge_classification or edge_regression"
            )
        if not self._graph.ignores(file.names[columns[0]]):
            file.notes.append(f"Every row of {file.origin} is a link to predict, whatever its {name!r}.")
        return None

    def named(self, pattern: str) -> list[int]:
        """Return the unused columns whose names, in snake case, match the regular expression."""
        return [at for at in self._free() if re.fullmatch(pattern, snake_case(self.file.names[at]))]

    def _free(self) -> list[int]:
        return [at for at in self._unnamed if at not in self._taken and self.file.names[at].lower() != "label"]

    @cached_property
    def _unnamed(self) -> list[int]:
        """The columns that the job neither names nor ignores. Being in a range of features does not count as named."""
        file, split = self.file, self._graph.split
        names = [name for name in self.spec.named_columns if ".." not in name or name in self.spec.label]
        names = names if self.spec.label else names[:-1]  # The last is `label`, which is only the default.
        taken = set(file.find_any([*names, *([split.column] if split and split.column else [])]))
        return [at for at, name in enumerate(file.names) if at not in taken and not self._graph.ignores(name)]

    def _with_digits(self, columns: list[int]) -> list[int]:
        """Return the columns that have a digit in some cell. Words such as `Dinner` or `Monday` are not times."""
        file = self._reopened_with(columns) if columns else self.file
        return [at for at in dict.fromkeys(columns) if file.rows.has([at], f"regexp_matches(c{at}::VARCHAR, '[0-9]')")]

    def _dates(self, columns: list[int]) -> list[int]:
        """Return the columns whose first values are dates."""
        columns = [at for at in columns if is_text(kind := self.file.types[at]) or pa.types.is_temporal(kind)]
        if not columns:
            return []
        file, dates = self._reopened_with(columns), []
        for at in columns:
            first = file.rows.first([at], f"c{at} IS NOT NULL", _ROWS_SEEN)
            try:
                if are_dates(time_kind(file, at)):
                    read_times(file, first, at, "date")
                    dates.append(at)
            except InputError:  # Day and month may be in either order.
                dates += [at] if re.match(r"\d+[/.-]\d+[/.-]\d+", str(first[f"c{at}"][0])) else []
        return dates

    def _reopened_with(self, columns: Sequence[int]) -> Table:
        return self._open_with([self.file.names[at] for at in (*self._taken, *columns)])

    def _keep(self, file: Table, columns: Sequence[int]) -> None:
        self.file = file
        self._taken += columns

    def _ambiguous_time_error(self, columns: Sequence[int]) -> InputError:
        names = listing((repr(excerpt(self.file.names[at])) for at in columns), 5)
        return InputError(
            f"{self.key}.time: {self.file.origin} has {names}, which may say when each row happened. Without a time, "
            "a seed can see the future. Name the column here, or list what is no such time under graph.ignore"
        )


def _rows_where(file: Header, batch: pa.Table, condition: str) -> dict[str, np.ndarray]:
    return {"kept": np.flatnonzero(query(batch, f"SELECT {condition} FROM part").column(0)).astype(np.int32)}
