"""Bring the rows that have the same key together in one task, and return its results in the order of the rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from raygnn.graph.build.columns.scans import blocks_of, column, expanded, rows_per_block, scan
from raygnn.graph.compiled import id_dtype, kernel, mix, offsets, read_only
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs, Piece
from raygnn.graph.dataflow.shuffle import MOST_BUCKETS, Columns, Runs, Selection, joined, run_of
from raygnn.graph.dataflow.steps import Pieces, Steps
from raygnn.graph.dataflow.tasks import Block, task

_SHUFFLING_ROW_BYTES, _GROUPING_ROW_BYTES = 56, 64


@dataclass(frozen=True)
class Grouped:
    """What the tasks of `by_key` returned."""

    summaries: Sequence[Piece]
    """Each task's JSON values."""
    rows: Pieces
    """The arrays, with a piece for each block of the input and in the order of its rows."""


def hashed(keys: np.ndarray | int, *columns: np.ndarray) -> np.ndarray:
    """Return 64-bit keys with integer columns mixed in. This is `mixed` once for each column, but faster."""
    result = np.empty(len(columns[0]), np.uint64)
    result[:] = keys
    for each in columns:
        _mix_in(result, read_only(each.astype(np.int64, copy=False)))
    return result


def first_equal(keys: np.ndarray) -> np.ndarray:
    """Return for each row the first row that has its key. The keys must be hashes."""
    first, table = np.empty(len(keys), np.int64), np.full(1 << (3 * len(keys) // 2).bit_length(), -1, np.int32)
    _find_first(read_only(keys), table, first)
    return first


def is_first(first: np.ndarray) -> np.ndarray:
    """Tell from the result of `first_equal` which rows are the first of their key."""
    return np.asarray(first == np.arange(len(first)))


def by_key(
    steps: Steps, name: str, blocks: Sequence[Block[Columns]], function: Callable[..., Outputs], *arguments: Any
) -> Grouped:
    """Run `function(columns, *arguments)` on groups of rows, such that all rows of one key are in one group.

    Every block yields the same narrow columns, among them a 64-bit hash `key`. The rows of a key keep their order, and
    those of an earlier block come first. An array that `function` returns has a value for each of its rows.
    """
    runs, groups = _shuffled(steps, name, blocks, sum(block.rows for block in blocks))
    tasks = [task(_group_bytes(group), _on_group, group, function, *arguments) for group in groups]
    return _restored(steps, name, runs, groups, steps.run(name, tasks))


def ranks(steps: Steps, name: str, values: StoredArray) -> StoredArray:
    """Return the place that each of some distinct row numbers has among them."""
    table = {"value": values}
    end = 1 + max(piece["largest"] for piece in scan(steps, name, table, 0, _largest))
    blocks = [expanded(block, partial(_spread_out, (2**64 - 1) // end)) for block in blocks_of(table)]
    runs, groups = _shuffled(steps, name, blocks, end)
    tasks = [
        task(_group_bytes(group), _on_group, group, _ranked, before, id_dtype(len(values)))
        for group, before in zip(groups, offsets(np.array([len(group) for group in groups])), strict=False)
    ]
    return column(_restored(steps, name, runs, groups, steps.run(name, tasks)).rows, "rank")


def _shuffled(steps: Steps, name: str, blocks: Sequence[Block[Columns]], rows: int) -> tuple[Pieces, list[Selection]]:
    """Divide the keys into ranges that are small enough for `rows` evenly spread ones. Return the runs and ranges."""
    size = rows_per_block(rows)
    buckets = min(MOST_BUCKETS, 4 * (rows // size) + 1)
    pieces = steps.run(name, [block.task(_SHUFFLING_ROW_BYTES * block.rows, _run, buckets) for block in blocks])
    runs = Runs(pieces, names=[each for each in pieces[0] if each not in ("bounds", "place")])
    return pieces, [runs.select(first, last) for first, last in runs.ranges(size)]


def _restored(steps: Steps, name: str, runs: Pieces, groups: Sequence[Selection], results: Pieces) -> Grouped:
    """Undo the shuffle. A group's results are in the order of the runs, so they need no sorting."""
    arrays = {key: column(results, key) for key, each in results[0].items() if isinstance(each, StoredArray)}
    counts = np.stack([group.counts for group in groups])
    starts = offsets(counts.reshape(-1))[:-1].reshape(counts.shape)
    parts = [Selection(arrays, starts[:, at], counts[:, at]) for at in range(len(runs)) if arrays]
    tasks = [
        task(2 * part.nbytes + 12 * len(part), _in_order, part, run["place"])
        for part, run in zip(parts, runs, strict=False)
    ]
    rows = steps.run(name, tasks)
    steps.drop(runs)
    steps.drop(results)
    return Grouped(results, rows)


def _group_bytes(group: Selection) -> int:
    return group.nbytes + _GROUPING_ROW_BYTES * len(group)


def _run(tables: Iterable[Columns], buckets: int) -> Columns:
    columns = dict(joined(tables))
    columns["place"] = np.arange(len(columns["key"]), dtype=np.int32)
    bucket = columns["key"] >> np.uint64(32)
    bucket *= np.uint64(buckets)
    bucket >>= np.uint64(32)
    bucket = bucket.astype(np.int32)
    return run_of(bucket, buckets, columns)


def _on_group(group: Selection, function: Callable[..., Outputs], *arguments: Any) -> Outputs:
    return function(group.read(), *arguments)


def _in_order(part: Selection, places: StoredArray) -> Columns:
    place, columns = places.read(), part.read()
    for name, values in columns.items():
        columns[name] = np.empty_like(values)
        columns[name][place] = values
    return columns


def _largest(columns: Columns) -> Outputs:
    return {"largest": int(columns["value"].max(initial=0))}


def _spread_out(factor: int, columns: Columns) -> Columns:
    return {"key": columns["value"].astype(np.uint64) * np.uint64(factor)}


def _ranked(columns: Columns, before: int, dtype: np.dtype) -> Columns:
    rank = np.empty(len(columns["key"]), dtype)
    rank[np.argsort(columns["key"])] = np.arange(before, before + len(rank))
    return {"rank": rank}


@kernel
def _mix_in(keys: np.ndarray, counters: np.ndarray) -> None:
    for row in range(len(keys)):
        keys[row] = mix(keys[row], counters[row])


@kernel
def _find_first(keys: np.ndarray, table: np.ndarray, first: np.ndarray) -> None:
    """`table` is a hash table of rows. It goes by the keys' low bits, since the shuffle goes by the high ones."""
    last = len(table) - 1
    for row in range(len(keys)):
        slot = np.int64(keys[row] & np.uint64(last))
        while table[slot] >= 0 and keys[table[slot]] != keys[row]:
            slot = (slot + 1) & last
        if table[slot] < 0:
            table[slot] = row
        first[row] = table[slot]
