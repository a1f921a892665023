"""`Table`, whose columns stay in a build's files, and steps that go through one block by block."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs, Piece
from raygnn.graph.dataflow.shuffle import Columns
from raygnn.graph.dataflow.steps import Pieces, Steps
from raygnn.graph.dataflow.tasks import Block, Needs, Task, spans
from raygnn.graph.format import chunks

Table: TypeAlias = dict[str, StoredArray]
"""Arrays with equally many rows."""

_NARROW_ROW_BYTES = 40


def rows_per_block(rows: int, row_bytes: int = 0) -> int:
    """Return how many of a table's `rows` a task should take. It takes fewer of wide rows."""
    return max(1, chunks.edges_per_task(2 * rows) // 2 * _NARROW_ROW_BYTES // max(row_bytes, _NARROW_ROW_BYTES))


def row_count(table: Mapping[str, StoredArray]) -> int:
    return len(next(iter(table.values())))


def only(table: Table, *names: str) -> Table:
    """Return those of the columns `names` that the table has."""
    return {name: table[name] for name in names if name in table}


def block_spans(table: Table) -> list[tuple[int, int]]:
    """Return the rows at which each of a table's blocks starts and stops. An empty table has one block."""
    return spans(row_count(table), rows_per_block(row_count(table), sum(each.row_bytes for each in table.values())))


def block_of(table: Table, start: int, stop: int) -> Block[Columns]:
    """Return some rows as a block of one chunk."""
    views = {name: each.view(start, stop) for name, each in table.items()}
    return Block(partial(_read, views), stop - start, Needs(sum(each.nbytes for each in views.values())))


def blocks_of(table: Table) -> list[Block[Columns]]:
    return [block_of(table, start, stop) for start, stop in block_spans(table)]


def scan_task(
    block: Block[Columns], row_bytes: int, function: Callable[..., Outputs], *arguments: Any
) -> Task[Outputs]:
    """Return the task `function(columns, *arguments)` for a block of one chunk.

    It takes `row_bytes` for each row beyond the columns, and any `StoredArray` among `arguments` as a whole.
    """
    whole = sum(each.nbytes for each in {id(a): a for a in arguments if isinstance(a, StoredArray)}.values())
    return block.task(block.rows * row_bytes + whole, _on_chunk, function, *arguments)


def scan(
    steps: Steps, name: str, table: Table, row_bytes: int, function: Callable[..., Outputs], *arguments: Any
) -> Pieces:
    """Run a `scan_task` for each block of a table."""
    return steps.run(name, [scan_task(block, row_bytes, function, *arguments) for block in blocks_of(table)])


def expanded(block: Block[Any], function: Callable[[Any], Columns], times: int = 1) -> Block[Columns]:
    """Return the block with `function` applied to each chunk. It makes up to `times` rows of each."""
    return replace(block.map(function), rows=times * block.rows)


def column(pieces: Sequence[Piece], name: str) -> StoredArray:
    """Join the tasks' arrays of one name."""
    return StoredArray.joined([piece[name] for piece in pieces])


def total(pieces: Sequence[Piece], name: str) -> int:
    """Add up the tasks' counts of one name."""
    return int(sum(piece[name] for piece in pieces))


def _read(views: Table) -> Iterator[Columns]:
    yield {name: each.read() for name, each in views.items()}


def _on_chunk(one: Iterable[Columns], function: Callable[..., Outputs], *arguments: Any) -> Outputs:
    (columns,) = one
    return function(columns, *arguments)
