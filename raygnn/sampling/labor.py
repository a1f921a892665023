"""The kernel of LABOR (Balin and Çatalyürek, 2023), in the form that takes exactly a fan-out of each node's edges.

Each source node has one random *variate*, a hash of the step's key and its input id. A target keeps the edges with the
smallest variates. That is a uniform sample of its edges, and targets with neighbours in common pick the same ones.

- Parallel edges would tie, so a row's second edge from a source has that source's second variate, and so on.
- A hub looks only at some *candidates* among its edges, drawn uniformly by its own random numbers. A uniform sample of
  a uniform sample is uniform.

`training/data/device/labor.py` draws the same edges on a device.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from raygnn.graph.compiled import GOLDEN, kernel, mix, read_only
from raygnn.graph.prefetch import prefetch
from raygnn.sampling.constrained import Choice, Rows, is_hidden, uniform
from raygnn.sampling.hubs import LEAST_HUB_DEGREE

VARIATE_BITS = 31
MOST_HIDDEN_SHARE = 8
"""A row is no hub if over one in this many of its edges is hidden, since too few candidates might then be left."""
_CANDIDATES_PER_PICK = 8
_SCANS_PER_CANDIDATE = 4  # A candidate takes about as long as scanning this many edges.
_RANKED = 32  # values that are compared at once
_LOW = 2**32 - 1
_AHEAD = 4  # rows
_LINE = 16  # 32-bit ids in a cache line


def hub_limits(fan_out: int, hub_degree: int) -> tuple[int, int]:
    """Return the degree above which a node is a hub, and the number of candidates that a hub draws.

    They are drawn with replacement. The chance that fewer than `fan_out` are distinct and visible is below 1e-20.
    """
    longest = max(hub_degree, LEAST_HUB_DEGREE, _SCANS_PER_CANDIDATE * _CANDIDATES_PER_PICK * fan_out)
    return longest, longest // _SCANS_PER_CANDIDATE


def choose(rows: Rows, weight: np.ndarray, streams: np.ndarray, fan_out: int, key: int, hub_degree: int) -> Choice:
    """Take up to `fan_out` edges of each row, in the order of their variates if the row has more."""
    hidden, (longest, candidates) = np.diff(rows.index.hidden_places(rows)[0]), hub_limits(fan_out, hub_degree)
    is_hub = (rows.sizes > longest) & (MOST_HIDDEN_SHARE * hidden <= rows.sizes)
    degree, looks_at = rows.sizes - hidden, np.where(is_hub, candidates, rows.sizes)
    taken, picks = np.empty_like(degree), np.empty(np.minimum(degree, fan_out).sum() + 1, np.int64)
    ids, streams = rows.index.source_ids(), read_only(streams.astype(np.uint64))
    _take_smallest(*rows.arrays, looks_at, ids, streams, fan_out, key, taken, picks)
    picks = picks[: taken.sum()]
    return Choice(degree, taken, picks, weight[picks] if len(weight) else weight)


@kernel
def _mark_repeats(values: np.ndarray, count: int, table: np.ndarray, base: int) -> None:
    """Add to each of `count` 32-bit `values` 2**32 times the number of equal ones before it.

    `table` is a hash table of indices into `values`, plus `base`. Lower entries are from earlier calls, and are free.
    """
    bits = 11
    while 1 << bits < 4 * count:
        bits += 1
    shift, mask = np.uint64(64 - bits), np.uint64((1 << bits) - 1)
    for index in range(count):
        value = values[np.uint64(index)]
        slot = np.uint64(value) * np.uint64(GOLDEN) >> shift
        while table[slot] >= base:
            earlier = values[np.uint64(table[slot] - base)]
            if earlier & _LOW == value:
                values[np.uint64(index)] = earlier + (1 << 32)
                break
            slot = (slot + np.uint64(1)) & mask
        table[slot] = base + index


@kernel
def _smallest(costs: np.ndarray, count: int, wanted: int, low: np.ndarray) -> None:
    """Put the `wanted` smallest of `count` distinct, uniform `costs` first, in order. `low` is scratch space."""
    share, kept = (wanted + 1.5 * np.sqrt(wanted) + 1) / count, 0
    while kept < wanted:  # A threshold that a few more than `wanted` should pass leaves little to sort.
        limit, kept = np.int64(min(share, 1.0) * (2**VARIATE_BITS - 1)) << 32 | _LOW, 0
        for index in range(count):
            low[np.uint64(kept)] = cost = costs[np.uint64(index)]
            kept += cost <= limit
        share *= 1.5
    # A value's rank is the number of smaller ones. Unlike sorting, counting them has no branch to mispredict.
    for index in range(_RANKED):
        low[np.uint64(kept + index)] = 2**63 - 1
    for index in range(kept):
        rank, cost = 0, low[np.uint64(index)]
        for first in range(0, kept, _RANKED):
            rank += _count_below(low, first, cost)
        costs[np.uint64(rank)] = cost


@intrinsic
def _count_below(typing_context: Any, array: Any, first: Any, value: Any) -> Any:
    """Count the `_RANKED` entries of an int64 `array` from `first` on that are below `value`, all at once."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.VectorType(ir.IntType(64), _RANKED)
        data = builder.gep(context.make_array(array)(context, builder, arguments[0]).data, [arguments[1]])
        values = builder.load(builder.bitcast(data, kind.as_pointer()), align=8)
        one = builder.insert_element(ir.Constant(kind, None), arguments[2], cgutils.int32_t(0))
        each = builder.shuffle_vector(one, one, ir.Constant(ir.VectorType(cgutils.int32_t, _RANKED), None))
        bits = builder.bitcast(builder.icmp_signed("<", values, each), ir.IntType(_RANKED))
        return builder.zext(builder.ctpop(bits), ir.IntType(64))

    return types.int64(array, types.int64, types.int64), generate


@kernel
def _take_smallest(
    source: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    hidden: np.ndarray,
    spans: np.ndarray,
    relation: np.ndarray,
    looks_at: np.ndarray,
    ids: np.ndarray,
    streams: np.ndarray,
    fan_out: int,
    key: int,
    taken: np.ndarray,
    picks: np.ndarray,
) -> None:
    """Fill `taken` and `picks`. A row that `looks_at` fewer edges than it has is a hub."""
    most, filled, base, last = 256, 0, 1, len(starts) - 1
    for count in looks_at:
        most = max(most, count)
    edges, values, low = np.empty(most, np.int64), np.empty(most, np.int64), np.empty(most + _RANKED, np.int64)
    table = np.zeros(8 * most, np.int64)
    for row in range(len(starts)):
        later = min(row + _AHEAD, last)
        for place in range(0, min(sizes[later], 16 * _LINE) + _LINE, _LINE):
            prefetch(source, starts[later] + place)
        following = min(row + 1, last)
        scanned = sizes[following] * (looks_at[following] == sizes[following])
        for edge in range(starts[following], starts[following] + scanned):
            prefetch(ids, source[np.uint64(edge)])
        start, size, count = starts[row], sizes[row], looks_at[row]
        if count == size:
            for index in range(count):
                edges[np.uint64(index)] = start + index
        else:
            stream, drawn, count = mix(~np.uint64(key), streams[row]), count, 0
            for index in range(drawn):
                edges[index] = edge = start + int(uniform(stream, index) * size)
                values[index] = (edge - start) & _LOW
                prefetch(source, edge)
            _mark_repeats(values, drawn, table, base)
            base += drawn
            for index in range(drawn):
                edges[np.uint64(count)] = edges[index]
                count += values[index] <= _LOW
        if spans[1, row]:
            listed, count = count, 0
            for edge in edges[:listed]:
                edges[count] = edge
                count += not is_hidden(edge, source, relation, hidden, spans, row)
        taken[row] = wanted = min(count, fan_out)
        if size <= fan_out:
            for index in range(count):
                picks[np.uint64(filled + index)] = edges[np.uint64(index)]
        elif wanted:
            previous, descents = np.int64(-1), np.int64(0)
            for index in range(count):
                values[np.uint64(index)] = value = np.int64(ids[np.uint64(source[np.uint64(edges[np.uint64(index)])])])
                previous, descents = value, descents + (value <= previous)
            if descents:  # Most graphs list a row's sources in ascending order, and then none repeats.
                _mark_repeats(values, count, table, base)
                base += count
            for index in range(count):
                variate = mix(np.uint64(key), values[np.uint64(index)]) >> np.uint64(64 - VARIATE_BITS)
                values[np.uint64(index)] = np.int64(variate) << 32 | index
            _smallest(values, count, wanted, low)
            for index in range(wanted):
                picks[np.uint64(filled + index)] = edges[np.uint64(values[np.uint64(index)] & _LOW)]
        filled += wanted
