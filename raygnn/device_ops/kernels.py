"""The Triton kernels for sampling and dropout. `with_triton.py` launches them, and `with_torch.py` says what they do.

Counts and keys change with every step, so they are neither specialised on nor left to set their own integer types:
either would compile a kernel again in the middle of training.
"""

import triton
import triton.language as tl

from raygnn.device_ops import hashing, with_torch
from raygnn.graph.compiled import GOLDEN, MIX_LAST_SHIFT, MIX_ROUNDS

_GOLDEN, _LAST_SHIFT = tl.constexpr(GOLDEN), tl.constexpr(MIX_LAST_SHIFT)
(_SHIFT_1, _FACTOR_1), (_SHIFT_2, _FACTOR_2) = (map(tl.constexpr, each) for each in MIX_ROUNDS)
_LANES, _LANE_BITS = tl.constexpr(hashing.LANES), tl.constexpr(hashing.LANE_BITS)
_RANK_BITS = tl.constexpr(with_torch.RANK_BITS)


@triton.jit
def _mix(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    bits = key.to(tl.uint64) + (counter.to(tl.uint64) + 1) * _GOLDEN
    bits = (bits ^ (bits >> _SHIFT_1)) * _FACTOR_1
    bits = (bits ^ (bits >> _SHIFT_2)) * _FACTOR_2
    return bits ^ (bits >> _LAST_SHIFT)


@triton.jit
def span(axis: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Return this program's `SIZE` indices along an axis of the grid."""
    return tl.program_id(axis).to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def extent(indptr: tl.tensor, row: tl.tensor, is_row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return where each row of a CSR matrix starts, and its size. Both are 0 unless `is_row`."""
    start = tl.load(indptr + row, is_row, other=0)
    return start, tl.load(indptr + row + 1, is_row, other=0) - start


@triton.jit(do_not_specialize=["count", "fan_out", "key", "stored_key", "odd"])
def draw(
    indptr: tl.tensor,
    input_ids: tl.tensor,
    nodes: tl.tensor,
    position: tl.tensor,
    sizes: tl.tensor,
    degree: tl.tensor,
    count: tl.int64,
    fan_out: tl.int32,
    key: tl.int64,
    stored_key: tl.tensor,
    odd: tl.int32,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    row, place = span(0, ROWS), tl.arange(0, SLOTS)[None, :]
    is_row = row < count
    node = tl.load(nodes + row, is_row, other=-1)
    start, size = extent(indptr, node, node >= 0)
    if stored_key is not None:
        key = tl.load(stored_key)
    stream = _mix(key, tl.load(input_ids + node, node >= 0, other=0))
    picks, at = tl.full((ROWS, SLOTS), -1, tl.int64), fan_out * 0
    while at < fan_out:
        limit = size - fan_out + at
        bits = (_mix(stream, limit) >> 11).to(tl.int64) | odd
        pick = (bits.to(tl.float64) * 2.0**-53 * (limit + 1).to(tl.float64)).to(tl.int64)
        repeated = tl.max((picks == pick[:, None]).to(tl.int32), axis=1) > 0
        picks = tl.where(place == at, tl.where(repeated, limit, pick)[:, None], picks)
        at += 1
    picks = tl.where(place < size[:, None], start[:, None] + tl.where(size[:, None] > fan_out, picks, place), -1)
    tl.store(position + row[:, None] * fan_out + place, picks, is_row[:, None] & (place < fan_out))
    tl.store(sizes + row, tl.minimum(size, fan_out).to(tl.int32), is_row)
    tl.store(degree + row, size.to(tl.float32), is_row)


@triton.jit(do_not_specialize=["count", "known", "first"])
def claim(
    neighbours: tl.tensor,
    position: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    known: tl.int64,
    first: tl.int64,
    SLOTS: tl.constexpr,
) -> None:
    slot = span(0, SLOTS)
    edge = tl.load(position + slot, slot < count, other=-1)
    source = tl.load(neighbours + edge, edge >= 0, other=-1)
    tl.store(out + first + slot, source, slot < count)
    tl.atomic_min(table + source, (known + first + slot).to(tl.int32), edge >= 0, sem="relaxed")


@triton.jit(do_not_specialize=["count", "known"])
def flag(
    source: tl.tensor,
    table: tl.tensor,
    entry: tl.tensor,
    flags: tl.tensor,
    count: tl.int64,
    known: tl.int64,
    SLOTS: tl.constexpr,
) -> None:
    """Write each slot's entry, and the flags whose running sum is the ranks."""
    slot = span(0, SLOTS)
    node = tl.load(source + slot, slot < count, other=-1)
    found = tl.load(table + node, node >= 0, other=-1)
    tl.store(entry + slot, found, slot < count)
    tl.store(
        flags + slot, ((found == known + slot).to(tl.int64) << _RANK_BITS) + (node >= 0).to(tl.int64), slot < count
    )


@triton.jit(do_not_specialize=["count", "known"])
def relabel(
    source: tl.tensor,
    entry: tl.tensor,
    ranks: tl.tensor,
    table: tl.tensor,
    local: tl.tensor,
    new: tl.tensor,
    count: tl.int64,
    known: tl.int64,
    SLOTS: tl.constexpr,
) -> None:
    slot = span(0, SLOTS)
    found = tl.load(entry + slot, slot < count, other=-1)
    number = (tl.load(ranks + (found - known), found >= known, other=0) >> _RANK_BITS) - 1
    index = tl.where(found < known, found, (known + number).to(tl.int32))
    rank = tl.load(ranks + slot, found >= 0, other=0)
    tl.store(local + (rank - (rank >> _RANK_BITS << _RANK_BITS) - 1), index, found >= 0)
    is_first = found == known + slot
    node = tl.load(source + slot, is_first, other=0)
    tl.store(new + number, node, is_first)
    tl.store(table + node, index, is_first)


@triton.jit(do_not_specialize=["count", "key", "stored_key", "threshold"])
def dropout(
    x: tl.tensor,
    ids: tl.tensor,
    count: tl.int64,
    key: tl.int64,
    stored_key: tl.tensor,
    threshold: tl.int32,
    scale: tl.float32,
    WIDTH: tl.constexpr,
    APPLY: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the mask to `x` or, with `APPLY`, multiply the ReLU of `x` by it."""
    row, column = span(0, ROWS)[:, None], span(1, COLUMNS)[None, :]
    if stored_key is not None:
        key = tl.load(stored_key)
    stream = _mix(key, tl.load(ids + row, row < count, other=0))
    lane = (_mix(stream, column // _LANES) >> (column % _LANES * _LANE_BITS).to(tl.uint64)).to(tl.int16)
    values = tl.where(lane.to(tl.int32) >= threshold, scale, 0.0)
    at, is_entry = x + row * WIDTH + column, (row < count) & (column < WIDTH)
    if APPLY:
        given = tl.load(at, is_entry, other=0).to(tl.float32)
        values *= tl.where(given < 0, 0.0, given)  # Unlike `maximum`, this keeps a NaN.
    tl.store(at, values, is_entry)
