"""`Task`, one unit of a build's work, and `Block`, a part of an input that a task can read by itself."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value", covariant=True)
_Chunk = TypeVar("_Chunk")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Needs:
    """What a task needs in order to run. `+` combines two."""

    memory: int = 0
    """Its peak in bytes, without the libraries. This also stands for how much work it is."""
    files: frozenset[Path] = frozenset()
    """Files on the driver's disk that it opens. It runs only on a node that has them too."""
    driver: bool = False
    """Whether it uses objects that cannot leave the driver's process. Any other task must be picklable."""

    def __add__(self, other: "Needs") -> "Needs":
        return Needs(self.memory + other.memory, self.files | other.files, self.driver or other.driver)


@dataclass(frozen=True)
class Task(Generic[_Value]):
    """A call that gives the same result wherever and however often it runs."""

    call: Callable[[], _Value]
    needs: Needs = field(default_factory=Needs)


def task(memory: int, function: Callable[..., _Result], /, *arguments: Any) -> Task[_Result]:
    return Task(partial(function, *arguments), Needs(int(memory)))


@dataclass(frozen=True)
class Block(Generic[_Chunk]):
    """Consecutive rows of an input. How an input is cut into blocks never depends on the cluster."""

    read: Callable[[], Iterable[_Chunk]]
    """Yields the rows in chunks. It may be called again."""
    rows: int
    """The number of rows. For edges it may be too high, since some are known to be dropped only once they are read."""
    needs: Needs = field(default_factory=Needs)

    def map(self, function: Callable[[_Chunk], _Result], memory: int = 0) -> "Block[_Result]":
        """Return the block with `function`, which takes `memory` more, applied to each chunk."""
        return Block(partial(_mapped, self.read, function), self.rows, self.needs + Needs(memory))

    def task(self, memory: int, function: Callable[..., _Result], /, *arguments: Any) -> Task[_Result]:
        """Return the task `function(chunks, *arguments)`, which takes `memory` beyond what reading does."""
        return Task(partial(_on_chunks, self.read, function, arguments), self.needs + Needs(int(memory)))


def chunks_of(blocks: Iterable[Block[_Chunk]]) -> Iterator[_Chunk]:
    """Read blocks one after another, in this process."""
    return (chunk for block in blocks for chunk in block.read())


def coalesced(blocks: Sequence[Block[_Chunk]], rows: int) -> list[Block[_Chunk]]:
    """Join consecutive blocks as long as they have at most `rows` rows together."""
    result = []
    for group in batches(blocks, [block.rows for block in blocks], rows):
        needs = sum((block.needs for block in group), Needs())
        needs = replace(needs, memory=max(block.needs.memory for block in group))
        result.append(Block(partial(chunks_of, group), sum(block.rows for block in group), needs))
    return result


def batches(items: Iterable[_Chunk], sizes: Iterable[int], most: int) -> list[list[_Chunk]]:
    """Group consecutive items so that a group's sizes add up to `most` at most. A larger item is a group alone."""
    groups, held = list[list[_Chunk]](), 0
    for item, size in zip(items, sizes, strict=True):
        if not groups or held + size > most:
            groups.append([])
            held = 0
        groups[-1].append(item)
        held += size
    return groups


def spans(count: int, step: int) -> list[tuple[int, int]]:
    """Cut `count` rows into (start, stop) pairs of `step` rows. No rows give one empty span."""
    return [(start, min(start + step, count)) for start in range(0, max(count, 1), step)]


def _mapped(read: Callable[[], Iterable[_Chunk]], function: Callable[[_Chunk], _Result]) -> Iterator[_Result]:
    return map(function, read())


def _on_chunks(read: Callable[[], Iterable[Any]], function: Callable[..., _Result], arguments: Any) -> _Result:
    return function(read(), *arguments)
