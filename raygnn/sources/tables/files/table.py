"""Present one or more files as a single table.

The files' rows are concatenated, and their columns are matched by name. Tasks see the columns as `c0`, `c1`, ..., so
no text of the user's is ever part of a query.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.steps import Steps
from raygnn.sources.limits import check_columns
from raygnn.sources.tables.files.delimited import Delimited
from raygnn.sources.tables.files.file import PANDAS_INDEX, TableFile
from raygnn.sources.tables.files.json_lines import JsonLines, common_type
from raygnn.sources.tables.files.partition_columns import column_order, with_partition_columns
from raygnn.sources.tables.files.staging import Staging, stage
from raygnn.sources.tables.parts.cells import plain_type
from raygnn.sources.tables.parts.header import Header
from raygnn.sources.tables.parts.part import Part
from raygnn.sources.tables.parts.rows import Rows
from raygnn.spec.errors import InputError, counted, excerpt, listing, suggest
from raygnn.spec.tables import Files

_UNNAMED = ("", "Unnamed: 0", f"{PANDAS_INDEX}0__")  # what pandas makes of an index without a name


@dataclass
class Session:
    """What all the tables of one job share."""

    steps: Steps
    ignores: Callable[[str], bool]
    """`Graph.ignores`. A hive key that it matches is left out of column ranges."""
    notes: list[str] = field(default_factory=list)
    """Messages for the user about how the input was read."""
    staged: dict[Any, tuple[list[Part], list[int]]] = field(default_factory=dict)
    """The results of `stage`, since a table is opened again with each further column that is looked at."""


class Table(Header):
    """An open input table, on the driver. Find a column's index with `find`, and read it by tasks on `rows`.

    Only the `named` columns, which are those that the job names, can be read, unless `all_columns` is set. The files
    are staged when `rows` is first used.
    """

    def __init__(
        self, files: list[TableFile], spec: Files, named: Sequence[str], session: Session, all_columns: bool
    ) -> None:
        with_rows = [file for file in files if not file.is_empty]
        for file in (file for file in with_rows if spec.file_column and file.has(spec.file_column.strip())):
            raise InputError(
                f"file_column: {file.origin} already has a column {spec.file_column!r}. Choose another name"
            )
        self._files = with_partition_columns(with_rows or [max(files, key=lambda file: bool(file.names))])
        first, others = self._files[0], self._files[1:]
        if not first.names:
            raise InputError(f"{first.origin} is empty. It needs a line of column names, then the rows")
        self.notes, self.steps, self._named, self._session = session.notes, session.steps, named, session
        origin = first.origin + (f" (and {counted(len(others), 'more file')})" if others else "")
        self.delimiter, order = getattr(first.layout, "delimiter", None), column_order(first, session.ignores)
        names, types = [first.names[at] for at in order], [first.types[at] for at in order]
        super().__init__(spec, origin, names, types, first.is_text)
        self._by_lower_case = defaultdict[str, list[int]](list)
        for at, name in enumerate(self.names):
            self._by_lower_case[name.lower()].append(at)
        self._columns_of: list[list[int]] = [np.argsort(order).tolist()]
        self._columns_of += map(self._columns_for, others)
        for file in (file for file in files if file.is_empty and file.is_text and any(file.names)):
            self._check_shares_a_column(file)  # If it shares none, its only line may be data and not a header.
        check_columns(len(self.names), self.origin)
        self.types = [pa.string() if self.is_text and kind == pa.null() else kind for kind in self.types]
        self.categorical = {
            name for file in self._files for name, kind in file.pandas_types.items() if kind == "categorical"
        }
        self._all_columns = all_columns
        if titled := [file for file in self._files if getattr(file.layout, "titles", 0)]:
            self.notes.append(
                f"Passed over what stands above the header in {titled[0].origin}"
                + " and others" * (len(titled) > 1)
                + "."
            )
        self._not_in_ranges = self._find_not_in_ranges()
        self._take_index_as_ids()
        in_use = {*self.used} - self._not_in_ranges
        of_folders = [name for name in first.keys if name != spec.file_column]
        if keys := [repr(excerpt(name)) for name in of_folders if in_use.intersection(self._matches(name))]:
            self.notes.append(f"In {self.origin}, the folders' names give {listing(keys, 5)}.")

    def find(self, name: str, key: str) -> int:
        """Return a column's index. Letter case matters only where it tells two columns apart.

        `key` is the job's key that names the column, for error messages.
        """
        matches = self._matches(name)
        if len(matches) > 1:
            raise InputError(f"{key}: {self.origin} has {len(matches)} columns named {name!r}. Rename all but one")
        if not matches:
            raise InputError(f"{key}: {self.origin} has no column {excerpt(name)!r}. {self._remedy(name)}")
        return matches[0]

    def find_all(self, name: str, key: str) -> list[int]:
        """Return the indices of one column, or of a range `FIRST..LAST`, either end of which may be left out."""
        if ".." not in name or self._matches(name):
            return [self.find(name, key)]
        first, _, last = name.partition("..")
        start, stop = self.find(first, key) if first else 0, self.find(last, key) if last else len(self.names) - 1
        if start > stop:
            raise InputError(f"{key}: in {self.origin}, {first!r} comes after {last!r}. Turn the range round")
        ends = [start] * bool(first) + [stop] * bool(last)
        return [at for at in range(start, stop + 1) if at not in self._not_in_ranges or at in ends]

    def find_ids(self, name: str, key: str) -> int:
        """Return the index of a column of ids, and refuse a type that cannot hold ids."""
        column = self.find(name, key)
        kind = self.types[column]
        checks = pa.types.is_nested, pa.types.is_binary, pa.types.is_fixed_size_binary
        is_rounded = pa.types.is_decimal(kind) and kind.precision > 38  # DuckDB reads those as doubles.
        if is_rounded or any(check(kind) for check in checks):
            raise InputError(f"{key}: {self.origin}: column {name!r} is {kind}. Store ids as integers or text")
        return column

    @cached_property
    def used(self) -> list[int]:
        """The indices of the columns that can be read."""
        return list(range(len(self.names))) if self._all_columns else self.find_any(self._named)

    def find_any(self, names: Iterable[str]) -> list[int]:
        """Return the indices of the named columns and ranges, skipping any that the table does not have."""
        found = set[int]()
        for name in names:
            try:
                found.update(self.find_all(name, ""))
            except InputError:
                continue  # The code that needs this column reports it, with the job's key.
        return sorted(found)

    @cached_property
    def rows(self) -> Rows:
        return Rows(self, self.steps, self._staged[0])

    def load(self, columns: Sequence[int]) -> pa.Table:
        """Read `row` and whole columns in this process. A build never does so."""
        return pa.concat_tables(self.rows.read(columns))

    def require(self, columns: Sequence[int]) -> None:
        for column in (column for column in columns if column in self._lacking):
            raise InputError(
                f"{self._lacking[column].origin} lacks the column {excerpt(self.names[column])!r}, which other files "
                "of its table have. Add it, empty where it is not known, or rename the column that holds it"
            )

    def keep_only(self, kept: Sequence[StoredArray]) -> None:
        """Keep these rows of each part, counted within it, and renumber them. Messages still name the same lines."""
        parts, first = [], 0
        for part, own in zip(self.rows.parts, kept, strict=True):
            assert part.kept is None
            parts.append(replace(part, first=first, taken=range(len(own)), kept=own))
            first += len(own)
        self.rows = replace(self.rows, parts=parts)

    def place(self, row: int) -> str:
        """Name the file and line of a row, for an error message."""
        (parts, counts), at = self._staged, bisect_right(self.rows.parts, row, key=lambda part: part.first) - 1
        if (part := self.rows.parts[at]).kept is not None:
            row = parts[at].first + int(part.kept.view(row - part.first, row - part.first + 1).read()[0])
        for file, count in zip(self._files[:-1], counts, strict=False):
            if row < count:
                return file.place(row)
            row -= count
        return self._files[-1].place(row)

    def _find_not_in_ranges(self) -> set[int]:
        """Return the columns that a range skips: a DataFrame's index, and hive keys under `graph.ignore`."""
        found, ignores = set[int](), self._session.ignores
        for file, columns in zip(self._files, self._columns_of, strict=True):
            for own, name in enumerate(file.names) if file.index or file.added else ():
                is_key, is_index = name in file.keys, name in file.index
                if (is_key and ignores(name)) or (is_index and (own in file.added or not ignores(name))):
                    found.add(columns[own])
        return found | {at for at, name in enumerate(self.names) if name.startswith(PANDAS_INDEX)}

    def _take_index_as_ids(self) -> None:
        """Use an unnamed DataFrame index as the `id` column, if no other column could hold the ids.

        That is so if the job has another use for every other column, and none has a name like `user_id`.
        """
        unnamed = [at for at, name in enumerate(self.names) if name in _UNNAMED]
        if len(unnamed) != 1 or "id" not in self._named[:1] or self._matches("id"):
            return
        if any(re.search(r"(?i:(\b|_)(id|key)|^node)$|[a-z]I[dD]$", name) for name in self.names):
            return
        if self._all_columns or len({*unnamed, *self.find_any(self._named)}) == len(self.names):
            self._by_lower_case["id"] = unnamed
            self.notes.append(f"The ids of {self.origin} are its index, which has no name.")

    def _remedy(self, name: str) -> str:
        """Return advice for the error message about a missing column."""
        first = self._files[0]
        if f"/{name.lower()}=" in first.origin.lower():
            return "Only the folders below the path are columns. Give the folder above that one, or a pattern"
        if self.spec.header is False and self.is_text:
            return f"Without a header, they are 0 to {len(first.names) - len(first.added) - 1}"
        remedy = suggest(excerpt(name), map(excerpt, self.names))
        if isinstance(first.layout, Delimited) and not first.layout.is_header_sure:
            if (mark := first.names[0][:1]) in ("#", "%") and self.spec.comment is None:
                return f'{remedy} If lines that start with {mark} are comments, set comment: "{mark}"'
            return remedy + " Its first line must name the columns, or else set header: false" * first.layout.is_even
        for at in (at for at, each in enumerate(self.names) if each in _UNNAMED and name == "id"):
            return f"{remedy} If its index, which has no name, holds the ids, set id: {at}"
        return remedy

    @cached_property
    def _lacking(self) -> dict[int, TableFile]:
        """Map each column that some file lacks to such a file, unless the absence can be read as empty cells.

        It can for a JSON file, since JSON leaves out nulls, and for a file of unlabelled rows that is given by a path
        of its own. Even then the file must have no unused column that other files lack, which may be the same column
        under another name.
        """
        lacking, every = dict[int, TableFile](), set(range(len(self.names)))
        strays = every - every.intersection(*self._columns_of) - {*self.used} - self._not_in_ranges
        labels = set(self.find_any(getattr(self.spec, "label_columns", ())))
        features = self.find_any(item.column for item in getattr(self.spec, "features", ()) if item.column)
        files = list(zip(self._files, map(set, self._columns_of), strict=True))
        labelled = {file.file.given for file, columns in files if labels & columns}
        for file, columns in files:
            is_unlabelled = labelled and file.file.given not in labelled and columns.issuperset(features)
            if strays & columns or not (is_unlabelled or isinstance(file.layout, JsonLines)):
                lacking = dict.fromkeys(every - columns, file) | lacking
        return lacking

    @cached_property
    def _staged(self) -> tuple[list[Part], list[int]]:
        """The parts, before any row is dropped, and the number of rows in each file."""
        stagings, used, staged = [], set(self.used), self._session.staged
        for file, columns in zip(self._files, self._columns_of, strict=True):
            wanted = [own for own, each in enumerate(columns) if each in used]
            wanted = [0, *wanted] if file.added.keys() >= {*wanted} else wanted
            types = [self.types[each] for each in columns] if self.is_text else file.types
            stagings.append(Staging(file, {own: types[own] for own in wanted}, columns))
        key = (*((str(file.file), file.origin, file.layout) for file in self._files), *self.names, *self.used)
        if key not in staged:
            staged[key] = stage(self.steps, stagings)
        return staged[key]

    def _matches(self, name: str) -> list[int]:
        """Return the columns called `name`, preferring the same letter case. A number may also be a position."""
        alike = self._by_lower_case.get(name.strip().lower(), [])
        has_positions = self.spec.header or self.delimiter is None or self.names[0] in _UNNAMED
        if not alike and has_positions and name.isdecimal() and len(name) < 9 and int(name) < len(self.names):
            return [int(name)]
        return [at for at in alike if self.names[at] == name] or alike

    def _check_shares_a_column(self, file: TableFile) -> None:
        if not any(name.lower() in self._by_lower_case for name in file.names[: len(file.names) - len(file.added)]):
            raise InputError(
                f"{file.origin} and {self._files[0].origin} are one table, and have no column in common. Give each "
                "file the header, or pick the table's files with a pattern such as part-*"
            )

    def _columns_for(self, file: TableFile) -> list[int]:
        """Return the table's index for each column of `file`. This adds new columns to the table, and widens types."""
        first = self._files[0]
        if file.is_text != self.is_text:
            raise InputError(f"{file.origin} and {first.origin} are one table, and only one is text. Convert the other")
        if (file.names, file.types) == (first.names, first.types):
            return self._columns_of[0]
        if self.spec.header is False:
            raise InputError(
                f"{file.origin} has {len(file.names)} columns, and {first.origin} has {len(first.names)}. Mend one"
            )
        self._check_shares_a_column(file)
        columns, taken = [], set[int]()
        for name, kind in zip(file.names, file.types, strict=True):
            free = [at for at in self._by_lower_case[name.lower()] if at not in taken]
            column = min(free, key=lambda at: self.names[at] != name, default=len(self.names))
            if not free:
                self._by_lower_case[name.lower()].append(column)
                self.names.append(name)
                self.types.append(kind)
            columns.append(column)
            taken.add(column)
            if self.is_text:
                self.types[column] = common_type(self.types[column], kind)
                continue
            try:
                both = [pa.schema({"value": plain_type(each)}) for each in (self.types[column], kind)]
                self.types[column] = pa.unify_schemas(both, promote_options="permissive").types[0]
            except pa.ArrowException:
                raise InputError(
                    f"{file.origin}: column {name!r} is {kind}, and {self.types[column]} in the files before it. "
                    "Export them with the same types"
                ) from None
        return columns
