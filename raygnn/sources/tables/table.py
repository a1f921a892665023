"""A table as SQL. Its files' rows follow each other, and their columns go by their names.

Columns are renamed `c0`, `c1`, ... and paths are parameters, so no text of the user's is ever part of a query.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raygnn.sources.limits import check_columns
from raygnn.sources.tables.files import TableFile, is_text, reading
from raygnn.sources.tables.staging import Staging
from raygnn.sources.tables.text_layout import TextLayout
from raygnn.spec.errors import InputError, counted, excerpt, listing, suggest
from raygnn.spec.tables import Files

if TYPE_CHECKING:
    from raygnn.sources.tables.workbench import Workbench

_ROWS_PER_BATCH = 8192
PANDAS_INDEX = "__index_level_"


@dataclass(frozen=True)
class _Scan:
    """Local Parquet files with the same columns."""

    paths: list[Path]
    columns: list[int]
    """The table's column for each of theirs."""
    is_tidy: bool
    """Whether text is trimmed already, and empty text is null."""


class Table:
    """A column that a file lacks is empty in its rows."""

    def __init__(
        self, files: list[TableFile], spec: Files, named: Sequence[str] | None, bench: "Workbench", folder: Path
    ) -> None:
        self._files = [file for file in files if file.names and not file.is_empty] or files[:1]
        first, others = self._files[0], self._files[1:]
        self.spec, self.notes, self._named, self._bench, self._folder = spec, bench.notes, named, bench, folder
        self.origin = first.origin + (f" (and {counted(len(others), 'more file')})" if others else "")
        self.is_text, self.delimiter = isinstance(first.layout, TextLayout), getattr(first.layout, "delimiter", None)
        self.names, self.types = list(first.names), list(first.types)
        self._by_lower_case = defaultdict[str, list[int]](list)
        for at, name in enumerate(self.names):
            self._by_lower_case[name.lower()].append(at)
        self._columns_of = [list(range(len(self.names))), *map(self._columns_for, others)]
        check_columns(len(self.names), self.origin)
        self.categorical = {name for file in self._files for name in file.categorical}
        self._with_commas: set[int] = set()
        self._kept: np.ndarray | None = None
        if titled := [file for file in self._files if getattr(file.layout, "titles", 0)]:
            self.notes.append(
                f"Passed over what stands above the header in {titled[0].origin}"
                + " and others" * (len(titled) > 1)
                + "."
            )
        for file, columns in zip(self._files, self._columns_of, strict=True):
            if lacking := [repr(excerpt(self.names[column])) for column in sorted({*self.used} - {*columns})]:
                self.notes.append(f"Warning: {file.origin} lacks {listing(lacking, 5)}, read as empty in its rows.")
                break

    def find(self, name: str, key: str) -> int:
        """Return a column's index. Letter case counts only where it tells two columns apart."""
        matches = self._matches(name)
        if len(matches) > 1:
            raise InputError(f"{key}: {self.origin} has {len(matches)} columns named {name!r}. Rename all but one")
        if not matches and self.spec.header is False and self.is_text:
            raise InputError(
                f"{key}: {self.origin} has no column {name!r}. Without a header, they are 0 to {len(self.names) - 1}"
            )
        if not matches and f"/{name.lower()}=" in self._files[0].origin.lower():
            raise InputError(
                f"{key}: {self.origin} has {name!r} only in the names of its folders, which are not read. Export it "
                "as a column too"
            )
        if not matches:
            header = " Its first line must name the columns, or else set header: false." if self.is_text else ""
            hint = suggest(excerpt(name), map(excerpt, self.names))
            raise InputError(f"{key}: {self.origin} has no column {excerpt(name)!r}.{header} {hint}")
        return matches[0]

    def find_all(self, name: str, key: str) -> list[int]:
        """`FIRST..LAST` is a range of columns, either end of which may be left out."""
        if ".." not in name or self._matches(name):
            return [self.find(name, key)]
        first, _, last = name.partition("..")
        start, stop = self.find(first, key) if first else 0, self.find(last, key) if last else len(self.names) - 1
        if start > stop:
            raise InputError(f"{key}: in {self.origin}, {first!r} comes after {last!r}. Turn the range round")
        return [at for at in range(start, stop + 1) if not self.names[at].startswith(PANDAS_INDEX)]

    def find_ids(self, name: str, key: str) -> int:
        column = self.find(name, key)
        kind = self.types[column]
        checks = pa.types.is_floating, pa.types.is_nested, pa.types.is_binary, pa.types.is_fixed_size_binary
        is_rounded = pa.types.is_decimal(kind) and kind.precision > 38  # DuckDB reads those as doubles.
        if is_rounded or any(check(kind) for check in checks):
            raise InputError(f"{key}: {self.origin}: column {name!r} is {kind}. Store ids as integers or text")
        return column

    @cached_property
    def used(self) -> list[int]:
        return list(range(len(self.names))) if self._named is None else self.find_any(self._named)

    def find_any(self, names: Iterable[str]) -> list[int]:
        """Return those of the columns and ranges that are there."""
        found = set[int]()
        for name in names:
            try:
                found.update(self.find_all(name, ""))
            except InputError:
                continue  # Whoever needs it says so, with its key.
        return sorted(found)

    def may_have_commas(self, column: int) -> bool:
        return bool(self._scans) and column in self._with_commas

    def rows(self, columns: Sequence[int]) -> str:
        """Return a subquery with `row`, counted from 0, and `columns`. Only this class can run it."""
        scans = " UNION ALL ".join(self._select(at, columns) for at in range(len(self._scans)))
        return f"(SELECT row_number() OVER () - 1 AS row, * FROM ({scans}))"

    def execute(self, query: str) -> list[tuple[Any, ...]]:
        with reading(self.origin):
            return self._bench.db.execute(query, self._parameters(query)).fetchall()

    def load(self, query: str) -> pa.Table:
        with reading(self.origin):
            return self._bench.db.sql(query, params=self._parameters(query)).to_arrow_table()

    def stream(self, query: str, rows: int) -> Iterator[pa.RecordBatch]:
        with reading(self.origin), self._bench.db.cursor() as cursor:
            yield from cursor.sql(query, params=self._parameters(query)).to_arrow_reader(rows)

    def keep_only(self, is_kept: np.ndarray) -> None:
        """From now on the table is these rows, counted anew. Messages still name their own lines."""
        assert self._kept is None
        schema = self.load(f"SELECT * EXCLUDE (row) FROM {self.rows(self.used)} LIMIT 0").schema
        with pq.ParquetWriter(self._folder / "kept", schema) as writer:
            for batch in self.stream(f"FROM {self.rows(self.used)}", _ROWS_PER_BATCH):
                writer.write_batch(batch.filter(is_kept[batch["row"].to_numpy()]).drop_columns("row"))
        self._kept, self._scans = np.flatnonzero(is_kept), [_Scan([self._folder / "kept"], self.used, True)]

    def place(self, row: int) -> str:
        """Name the file and line of a row, for an error message."""
        row = row if self._kept is None else int(self._kept[row])
        for file, path in zip(self._files[:-1], self._paths, strict=False):
            if row < (count := pq.read_metadata(path).num_rows):
                return file.place(row)
            row -= count
        return self._files[-1].place(row)

    @cached_property
    def _paths(self) -> list[Path]:
        """A local Parquet file for each of the table's."""
        paths, stagings, used = [], {}, set(self.used)
        for at, (file, columns) in enumerate(zip(self._files, self._columns_of, strict=True)):
            if file.layout == "parquet" and file.file.is_local:
                paths.append(Path(str(file.file)))
            else:
                paths.append(self._folder / str(at))
                stagings[at] = Staging(
                    file.file, file.layout, [own for own, each in enumerate(columns) if each in used] or [0]
                )
        for at, commas in zip(
            stagings, self._bench.stager(list(stagings.values()), [paths[at] for at in stagings]), strict=True
        ):
            self._with_commas |= {self._columns_of[at][own] for own in commas}
        for file, columns, path in zip(self._files, self._columns_of, paths, strict=True):
            if file.layout == "parquet":
                file.check_lengths(path, [own for own, each in enumerate(columns) if each in used])
        return paths

    @cached_property
    def _scans(self) -> list[_Scan]:
        scans, used = [], set(self.used)
        files = zip(self._files, self._columns_of, self._paths, strict=True)
        for (is_parquet, columns, *_), run in groupby(
            files, lambda f: (f[0].layout == "parquet", f[1], f[0].names, f[0].types)
        ):
            staged = columns if is_parquet else [each for each in columns if each in used] or columns[:1]
            scans.append(_Scan([path for _, _, path in run], staged, not is_parquet))
        return scans

    def _select(self, at: int, columns: Sequence[int]) -> str:
        scan, cells = self._scans[at], []
        own = {column: f"t.f{place}" for place, column in enumerate(scan.columns)}
        for column in dict.fromkeys(columns):
            cell = own.get(column, "NULL")
            is_untidy = not scan.is_tidy and is_text(self.types[column])
            cells.append(
                f"nullif(trim({cell}, ' ' || chr(9)), '') AS c{column}" if is_untidy else f"{cell} AS c{column}"
            )
        names = ", ".join(f"f{place}" for place in range(len(scan.columns)))
        return f"SELECT {', '.join(cells)} FROM read_parquet($paths{at}, hive_partitioning = false) AS t({names})"

    def _parameters(self, query: str) -> dict[str, Any]:
        scans = {int(at) for at in re.findall(r"\$paths(\d+)", query)}
        return {
            f"paths{at}": [re.sub(r"([*?\[])", r"[\1]", str(path)) for path in self._scans[at].paths] for at in scans
        }

    def _matches(self, name: str) -> list[int]:
        alike = self._by_lower_case.get(name.strip().lower(), [])
        if not alike and name.isdecimal() and int(name) < len(self.names) and (self.spec.header or not self.is_text):
            return [int(name)]
        return [at for at in alike if self.names[at] == name] or alike

    def _columns_for(self, file: TableFile) -> list[int]:
        first = self._files[0]
        if isinstance(file.layout, TextLayout) != self.is_text:
            raise InputError(f"{file.origin} and {first.origin} are one table, and only one is text. Convert the other")
        if (file.names, file.types) == (first.names, first.types):
            return list(range(len(file.names)))
        if self.spec.header is False:
            raise InputError(
                f"{file.origin} has {len(file.names)} columns, and {first.origin} has {len(first.names)}. Mend one"
            )
        if not any(name.lower() in self._by_lower_case for name in file.names):
            raise InputError(
                f"{file.origin} and {first.origin} are one table, and have no column in common. Give each file the "
                "header, or pick the table's files with a pattern such as part-*"
            )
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
            try:
                both = [pa.schema({"value": _plain(each)}) for each in (self.types[column], kind)]
                self.types[column] = pa.unify_schemas(both, promote_options="permissive").types[0]
            except pa.ArrowException:
                raise InputError(
                    f"{file.origin}: column {name!r} is {kind}, and {self.types[column]} in the files before it. "
                    "Export them with the same types"
                ) from None
        return columns


def _plain(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind
