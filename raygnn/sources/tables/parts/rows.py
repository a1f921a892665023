"""`Rows`: run a function or a query on each part of a table, as tasks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs, Piece
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Block, Needs, Task, spans
from raygnn.sources.tables.parts.cells import cell_type, reading
from raygnn.sources.tables.parts.header import Header, Unanswered
from raygnn.sources.tables.parts.part import Part
from raygnn.sources.tables.parts.sql import query, tuples

_Result = TypeVar("_Result")
_PARTS_AT_ONCE = 256
_INSPECTING = "inspecting the tables"


@dataclass(frozen=True)
class Rows:
    """Some or all of a table's rows, in one or more parts.

    A task calls `function(header, batch, *arguments)`. The batch has its part's rows, with the column `row` and with
    the table's `columns` as `c0`, `c1` and so on. A task is taken to need half as much memory again as reading does,
    plus `memory`, plus `row_bytes` for each row.
    """

    file: Header
    steps: Steps
    parts: Sequence[Part]
    beside: Needs = field(default_factory=Needs)
    """What every task needs besides, such as a text model."""

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def cut(self, rows: int) -> "Rows":
        """Return the same rows in parts of at most `rows`, for results that are much wider than the cells."""
        return replace(self, parts=[part.view(*span) for part in self.parts for span in spans(len(part), rows)])

    def blocks(self, columns: Sequence[int], function: Callable[..., _Result], *arguments: Any) -> list[Block[_Result]]:
        """Return a block for each part, whose one chunk is the function's result."""
        tasks = self.tasks(columns, function, *arguments)
        return [
            Block(partial(_one_chunk, each.call), len(part), each.needs)
            for part, each in zip(self.parts, tasks, strict=True)
        ]

    def tasks(
        self,
        columns: Sequence[int],
        function: Callable[..., _Result],
        *arguments: Any,
        memory: int = 0,
        row_bytes: int = 0,
    ) -> list[Task[_Result]]:
        header, types = self.file.detached(), self._types(columns)
        return [
            Task(
                partial(_on_part, function, header, part, types, arguments),
                needs + self.beside + Needs(needs.memory // 2 + memory + row_bytes * len(part)),
            )
            for part in self.parts
            for needs in [part.needs(len(types))]
        ]

    def run(
        self, name: str, columns: Sequence[int], function: Callable[..., Outputs], *arguments: Any, **needs: int
    ) -> list[Piece]:
        """Save the function's outputs for each part. A task that lacks a `once_per_table` answer is run again."""
        pieces, left = dict[int, Piece](), list(range(len(self.parts)))
        while left:
            rows = replace(self, parts=[self.parts[at] for at in left])
            tasks = rows.tasks(columns, partial(_or_question, function), *arguments, **needs)
            with self.file.naming_places():
                pieces |= zip(left, self.steps.run(name, tasks), strict=True)
            left = [at for at in left if "question" in pieces[at]]
            for at in left:
                self.file.answer(tuple(pieces[at]["question"]))
        return list(pieces.values())

    def array(
        self, name: str, columns: Sequence[int], function: Callable[..., np.ndarray], *arguments: Any, **needs: int
    ) -> StoredArray:
        """Save the array that the function returns for each part, and join them."""
        pieces = self.run(name, columns, partial(_as_outputs, function), *arguments, **needs)
        return StoredArray.joined([piece["values"] for piece in pieces])

    def map(
        self, columns: Sequence[int], function: Callable[..., _Result], *arguments: Any, **needs: int
    ) -> Iterator[_Result]:
        """Yield the function's small result for each part. Only a few hundred are held at once."""
        tasks = self.tasks(columns, function, *arguments, **needs)
        for start, stop in spans(len(tasks), _PARTS_AT_ONCE):
            with self.file.naming_places():
                results = self.steps.map(_INSPECTING, tasks[start:stop])
            yield from results

    def query(self, columns: Sequence[int], sql: str) -> Iterator[tuple[Any, ...]]:
        """Run a query with a small result on each part, which it calls `part`. Yield the rows of all the results."""
        return (row for table in self.map(columns, _queried, sql) for row in tuples(table))

    def head(self, columns: Sequence[int], count: int) -> pa.Table:
        """Return the first `count` rows."""
        parts = []
        for part in self.parts:
            parts.append(part.view(0, count))
            if (count := count - len(part)) <= 0:
                break
        return pa.concat_tables(replace(self, parts=parts).map(columns, _copied))

    def first(self, columns: Sequence[int], condition: str, count: int = 1) -> pa.Table:
        """Return the first `count` rows that meet a condition in SQL. The first part is often the only one read."""
        found = list[pa.Table]()
        for parts in (self.parts[:1], self.parts[1:]):
            for table in replace(self, parts=parts).map(columns, _first_rows, condition, count) if parts else ():
                found += [table] if len(table) or not found else []
                if sum(map(len, found)) >= count:
                    return pa.concat_tables(found).slice(0, count)
        return pa.concat_tables(found)

    def has(self, columns: Sequence[int], condition: str) -> bool:
        return len(self.first(columns, condition)) > 0

    def row_at(self, position: int) -> int:
        """Return the table's number for one of these rows."""
        for part in self.parts:
            if position < len(part):
                return int(part.view(position, position + 1).read({})["row"][0].as_py())
            position -= len(part)
        raise IndexError(position)

    def read(self, columns: Sequence[int]) -> Iterator[pa.Table]:
        """Yield each part's rows in this process. A build never does so."""
        return map(partial(Part.read, types=self._types(columns)), self.parts)

    def _types(self, columns: Sequence[int]) -> dict[int, pa.DataType]:
        self.file.require(columns)
        return {at: cell_type(self.file.types[at]) for at in columns}


def _on_part(
    function: Callable[..., _Result], file: Header, part: Part, types: Mapping[int, pa.DataType], arguments: Any
) -> _Result:
    return function(file, part.read(types), *arguments)


def _one_chunk(call: Callable[[], _Result]) -> list[_Result]:
    return [call()]


def _or_question(function: Callable[..., Outputs], *arguments: Any) -> Outputs:
    try:
        return function(*arguments)
    except Unanswered as question:
        return {"question": question.args}


def _as_outputs(function: Callable[..., np.ndarray], *arguments: Any) -> Outputs:
    return {"values": function(*arguments)}


def _queried(file: Header, batch: pa.Table, sql: str) -> pa.Table:
    with reading(file.origin):
        return query(batch, sql)


def _copied(file: Header, batch: pa.Table) -> pa.Table:
    return batch.take(np.arange(len(batch)))  # A slice would be pickled with all that it was cut from.


def _first_rows(file: Header, batch: pa.Table, condition: str, count: int) -> pa.Table:
    numbered = batch.append_column("place", pa.array(np.arange(len(batch))))
    return batch.take(_queried(file, numbered, f"SELECT place FROM part WHERE {condition} LIMIT {count}")["place"])
