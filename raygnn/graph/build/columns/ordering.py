"""Find the rows at given ranks of an order without sorting them all, and sort a set of integers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from raygnn.graph.build.columns.scans import column, rows_per_block, scan
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.shuffle import Columns, Runs, Selection, joined
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Block, task
from raygnn.graph.format import chunks

LARGEST_KEY = 2**64 - 1
_BITS = 12  # Each pass narrows a range of keys by this many bits.
_SORTED_SHARE = 16  # The driver sorts up to CHUNK_EDGES / _SORTED_SHARE candidates itself.


@dataclass(frozen=True)
class _Range:
    """The rows with keys from `low` to `high`. With a key `tied`, those that have it and are numbered so."""

    low: int
    high: int
    tied: int | None = None

    @property
    def shift(self) -> int:
        return max(0, (self.high - self.low).bit_length() - _BITS)

    def members(self, columns: Columns) -> tuple[np.ndarray, np.ndarray]:
        """Return the column that the range applies to, and which rows are in it."""
        values = columns["key"] if self.tied is None else columns["row"].view(np.uint64)
        inside = columns["counts"] & (values >= np.uint64(self.low)) & (values <= np.uint64(self.high))
        return values, inside if self.tied is None else inside & (columns["key"] == np.uint64(self.tied))


@dataclass(frozen=True)
class _Search:
    """The wanted row is at `rank` among the `count` rows that are `within` a range."""

    within: _Range
    count: int
    rank: int

    def narrowed(self, histogram: np.ndarray, rows: int) -> "_Search":
        at, shift = int(np.searchsorted(np.cumsum(histogram), self.rank, "right")), self.within.shift
        low = self.within.low + (at << shift)
        within = replace(self.within, low=low, high=min(self.within.high, low + (1 << shift) - 1))
        if within.low == within.high and within.tied is None:
            within = _Range(0, rows, tied=low)
        return _Search(within, int(histogram[at]), self.rank - int(histogram[:at].sum()))


def select(
    steps: Steps,
    name: str,
    keys: StoredArray,
    counts: StoredArray,
    count: int,
    ranks: Sequence[int],
    bounds: tuple[int, int] = (0, LARGEST_KEY),
) -> list[tuple[int, int]]:
    """Return the key and the number of the row at each of `ranks`, in the stable order of the uint64 `keys`.

    Only the `count` rows of the mask `counts` take part, and their keys are within `bounds`. Histograms narrow each
    rank down until few rows are left.
    """
    table = {"key": keys, "counts": counts, "row": StoredArray.arange(len(keys))}
    searches, few = [_Search(_Range(*bounds), count, rank) for rank in ranks], chunks.CHUNK_EDGES // _SORTED_SHARE + 1
    while wide := list(dict.fromkeys(each.within for each in searches if each.count > few)):
        pieces = scan(steps, name, table, 32, _histograms, wide)
        found = {each: np.sum([p[str(at)].read() for p in pieces], axis=0) for at, each in enumerate(wide)}
        searches = [each.narrowed(found[each.within], len(keys)) if each.count > few else each for each in searches]
    narrow, result = list(dict.fromkeys(each.within for each in searches)), []
    if narrow:
        pieces = scan(steps, name, table, 32, _candidates, narrow)
    for each in searches:
        key, row = column(pieces, str(narrow.index(each.within))).read().T
        at = np.argsort(key, kind="stable")[each.rank]
        result.append((int(key[at]), int(row[at])))
    return result


def sorted_distinct(steps: Steps, name: str, blocks: Sequence[Block[Columns]]) -> StoredArray:
    """Return the distinct values of the blocks' int64 column `key`, in order.

    Each block is sorted, and regular samples of those runs divide the values into ranges of about equal size.
    """
    size = rows_per_block(sum(block.rows for block in blocks))
    stride = max(1, size // (2 * len(blocks)))
    pieces = steps.run(name, [block.task(32 * block.rows, _sorted_run, stride) for block in blocks])
    if len(pieces) == 1:
        return column(pieces, "key")
    samples = np.sort(np.concatenate([np.array(piece["samples"], np.int64) for piece in pieces]))
    splitters = samples[size // stride :: size // stride]
    cuts = steps.run(name, [task(piece["key"].nbytes, _bounds, piece["key"], splitters) for piece in pieces])
    runs = Runs([piece | cut for piece, cut in zip(pieces, cuts, strict=True)])
    ranges = [runs.select(at, at + 1) for at in range(len(splitters) + 1)]
    merged = steps.run(name, [task(17 * len(each), _merged, each) for each in ranges])
    steps.drop(pieces)
    return column(merged, "key")


def _histograms(columns: Columns, ranges: Sequence[_Range]) -> Outputs:
    result = {}
    for at, each in enumerate(ranges):
        values, inside = each.members(columns)
        bins = (values[inside] - np.uint64(each.low)) >> np.uint64(each.shift)
        result[str(at)] = np.bincount(bins.view(np.int64), minlength=((each.high - each.low) >> each.shift) + 1)
    return result


def _candidates(columns: Columns, ranges: Sequence[_Range]) -> Outputs:
    key, row = columns["key"], columns["row"].view(np.uint64)
    masks = (each.members(columns)[1] for each in ranges)
    return {str(at): np.column_stack([key[inside], row[inside]]) for at, inside in enumerate(masks)}


def _distinct(keys: np.ndarray) -> np.ndarray:
    """Sort `keys` in place, and return them without repeats."""
    keys.sort()
    is_new = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_new[1:])
    return keys[is_new]


def _sorted_run(tables: Iterable[Columns], stride: int) -> Outputs:
    keys = _distinct(joined(tables)["key"])
    return {"key": keys, "samples": keys[stride // 2 :: stride].tolist()}


def _bounds(keys: StoredArray, splitters: np.ndarray) -> Outputs:
    return {"bounds": np.concatenate([[0], np.searchsorted(keys.read(), splitters), [len(keys)]])}


def _merged(keys: Selection) -> Outputs:
    return {"key": _distinct(keys.column("key").read())}
