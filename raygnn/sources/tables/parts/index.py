"""`TextIndex`: a hash table from texts, such as node ids, to their positions. It takes 18 bytes for each text.

The texts themselves are not kept. 32 bits of a text's hash choose a slot, which has about four entries, and 88 other
bits must equal an entry's. So a lookup goes wrong with a chance of about 2**-86, however many texts there are.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raygnn.graph.compiled import GOLDEN, kernel, mix, offsets, read_only
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.shuffle import MOST_BUCKETS, Runs, Selection, joined, run_of, sort_by
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Block, task
from raygnn.graph.format import chunks
from raygnn.graph.prefetch import AHEAD, prefetch
from raygnn.sources.tables.parts.buckets import Bucket, Buckets, scattered

_ENTRIES_PER_SLOT, _POSITION_BITS = 4, 40
_POSITION = (1 << _POSITION_BITS) - 1
_TEXTS_AT_ONCE = 2**16  # Their hashes stay in the CPU's cache.


@dataclass(frozen=True)
class TextIndex:
    """The entries are sorted by slot, and then by position. Each is 88 bits of a hash and 40 bits of a position."""

    starts: StoredArray
    """Where each slot's entries start, and where the last one's end."""
    entries: StoredArray
    may_repeat: bool
    """False if all the texts differ."""

    @classmethod
    def of(cls, steps: Steps, blocks: Sequence[Block[pa.Array]]) -> "TextIndex":
        """Index one or more blocks of strings."""
        firsts, name = offsets(np.array([block.rows for block in blocks])), "indexing the ids"
        ranges = min(max(1, -(-int(firsts[-1]) // chunks.CHUNK_EDGES)), MOST_BUCKETS)
        slots = int(firsts[-1]) // (ranges * _ENTRIES_PER_SLOT) + 1  # in each range
        tasks = [
            block.task(88 * block.rows, _entries_by_range, first, ranges, slots)
            for block, first in zip(blocks, firsts.tolist(), strict=False)
        ]
        runs = Runs(unsorted := steps.run(name, tasks))
        tasks = [
            task(64 * runs.sizes[at], _entries_by_slot, runs.select(at, at + 1), slots, before)
            for at, before in enumerate(offsets(runs.sizes)[:-1].tolist())
        ]
        pieces = steps.run(name, tasks)
        steps.drop(unsorted)
        return cls(
            StoredArray.joined([StoredArray.of(np.zeros(1, np.int64)), *(piece["ends"] for piece in pieces)]),
            StoredArray.joined([piece["entry"] for piece in pieces]),
            any(piece["may_repeat"] for piece in pieces),
        )

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def nbytes(self) -> int:
        """The memory that a task needs in order to call `find`."""
        return self.starts.nbytes + self.entries.nbytes

    def find(self, texts: pa.Array) -> np.ndarray:
        """Return the first position of each text, or -1 if it is null or is not there. Call this in a task."""
        starts, entries, found = self.starts.whole(), self.entries.whole(), np.empty(len(texts), np.int64)
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            hashed = hashes(texts.slice(start, _TEXTS_AT_ONCE))
            _find(hashed, _slots(hashed, len(starts) - 1), starts, entries, found[start : start + _TEXTS_AT_ONCE])
        if texts.null_count:
            found[np.asarray(texts.is_null())] = -1
        return found


def hashes(texts: pa.Array) -> np.ndarray:
    """Return two independent 64-bit hashes for each string."""
    assert texts.type == pa.string()
    (_, bounds, data), out = texts.buffers(), np.empty((len(texts), 2), np.uint64)
    if len(texts):
        ends = np.frombuffer(bounds, np.uint32, len(texts) + 1, 4 * texts.offset)
        _hash(read_only(ends), read_only(np.frombuffer(data or b"", np.uint8)), out)
    return out


def bucket_of(texts: pa.Array, buckets: int) -> np.ndarray:
    """Return a bucket for each string, by its hash."""
    return _slots(hashes(texts), buckets)


def count_distinct(steps: Steps, blocks: Sequence[Block[pa.Array]]) -> int:
    """Return the number of different strings in some blocks."""
    buckets, name = sum(block.rows for block in blocks) // chunks.CHUNK_EDGES + 1, "counting the different values"
    pieces = steps.run(name, [block.task(64 * block.rows, _distinct_by_bucket, buckets) for block in blocks])
    return sum(steps.map(name, [task(4 * each.nbytes + 48 * each.rows, _distinct, each) for each in Buckets(pieces)]))


def _distinct_by_bucket(texts: Iterable[pa.Array], buckets: int) -> Outputs:
    distinct = pa.chunked_array(texts, pa.string()).unique()
    return scattered(pa.table({"text": distinct}), bucket_of(distinct, buckets), buckets)


def _distinct(bucket: Bucket) -> int:
    return len(bucket.read()["text"].unique())


def _slots(hashed: np.ndarray, slots: int) -> np.ndarray:
    return np.asarray(((hashed[:, 1] >> np.uint64(32)) * np.uint64(slots)) >> np.uint64(32)).view(np.int64)


def _entries_by_range(texts: Iterable[pa.Array], first: int, ranges: int, slots: int) -> Outputs:
    entry = joined({"entry": hashes(each)} for each in [*texts] or [pa.array([], pa.string())])["entry"]
    own, slot = np.divmod(_slots(entry, ranges * slots), slots)
    entry[:, 1] = (entry[:, 1] << np.uint64(_POSITION_BITS)) | np.arange(first, first + len(entry), dtype=np.uint64)
    return run_of(own, ranges, {"entry": entry, "slot": slot.astype(np.int32)})


def _entries_by_slot(entries: Selection, slots: int, before: int) -> Outputs:
    columns = entries.read()
    bounds = sort_by(columns.pop("slot"), slots, columns)
    ordered = np.sort(columns["entry"][:, 0])
    return {**columns, "ends": before + bounds[1:], "may_repeat": bool((ordered[1:] == ordered[:-1]).any())}


@kernel
def _hash(ends: np.ndarray, data: np.ndarray, out: np.ndarray) -> None:
    """Mix each text into two states, eight bytes at a time. The last eight may overlap those before them."""
    eight = np.uint64(8)
    for text in range(len(out)):
        at, stop = np.uint64(ends[text]), np.uint64(ends[text + 1])
        size = stop - at
        one, other = size * np.uint64(GOLDEN), ~size * np.uint64(GOLDEN)
        while at < stop:
            word = np.uint64(0)
            if size >= eight:
                at = min(at, stop - eight)
                for byte in range(8):
                    word |= np.uint64(data[at + np.uint64(byte)]) << np.uint64(8 * byte)
            else:
                for byte in range(np.int64(size)):
                    word |= np.uint64(data[at + np.uint64(byte)]) << np.uint64(8 * byte)
            one, other, at = mix(one ^ word, 0), mix(other + word, 1), at + eight
        out[text, 0], out[text, 1] = one, mix(other, 2)


@kernel
def _find(hashed: np.ndarray, slot: np.ndarray, starts: np.ndarray, entries: np.ndarray, found: np.ndarray) -> None:
    last, position = len(found) - 1, np.uint64(_POSITION)
    for text in range(len(found)):
        prefetch(starts, slot[min(text + 2 * AHEAD, last)])
        soon = 2 * starts[slot[min(text + AHEAD, last)]]
        prefetch(entries, soon)
        prefetch(entries, soon + 8)
        found[text], rest = -1, hashed[text, 1] << np.uint64(_POSITION_BITS)
        for at in range(starts[slot[text]], starts[slot[text] + 1]):
            if entries[at, 0] == hashed[text, 0] and entries[at, 1] & ~position == rest:
                found[text] = entries[at, 1] & position
                break
