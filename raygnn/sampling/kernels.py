"""Numba kernels for uniform neighbour sampling and shuffling.

Random numbers are hashes of a key and a counter. There is no generator state, so any process draws the same sample.
"""

import hashlib
from functools import cache

import numpy as np

from raygnn.graph.compiled import compile_once, kernel, mix, offsets, ranges, read_only
from raygnn.graph.prefetch import prefetch
from raygnn.sampling.constrained import compile_choosing
from raygnn.sampling.edge_index import example_rows
from raygnn.sampling.node_index import compile_index
from raygnn.sampling.rows import compile_rows
from raygnn.sampling.samplers.base import NeighborSampler

ALWAYS_FLOYD, FLOYD_SPEED_UP = 32, 8
"""Floyd's algorithm draws a fan-out up to `ALWAYS_FLOYD`, or whose square is within `FLOYD_SPEED_UP` rows."""
_FEISTEL_ROUNDS = 6
_AHEAD = 32  # The prefetch distance: a random memory read starts this many items before it is needed.


def derive_key(*parts: int | str) -> int:
    """Hash `parts`, such as a seed, a split and an epoch, to the 63-bit key of a random stream."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def shuffled(places: np.ndarray, size: int, key: int) -> np.ndarray:
    """Return the entries at `places` of a random permutation of `range(size)`, without computing the whole of it."""
    out = places.astype(np.int64)
    _permute(size, max(4, (size.bit_length() + 1) // 2), key, out)
    return out


def sample_sizes(degree: np.ndarray, fan_out: int) -> np.ndarray:
    """Return how many neighbours are sampled for each node. A negative `fan_out` takes all."""
    return degree if fan_out < 0 else np.minimum(degree, fan_out)


def look_up(indptr: np.ndarray, input_ids: np.ndarray, nodes: np.ndarray, first: int) -> np.ndarray:
    """Return a [3, nodes] array: where each node's edges start, its in-degree and its input id.

    `first` is the first global id of the partition.
    """
    out = np.empty((3, len(nodes)), np.int64)
    _look_up(read_only(indptr), read_only(input_ids), read_only(nodes), first, out)
    return out


def draw(
    neighbours: np.ndarray, starts: np.ndarray, degree: np.ndarray, input_id: np.ndarray, fan_out: int, key: int
) -> np.ndarray:
    """Draw up to `fan_out` of each row's neighbours, uniformly and without replacement."""
    sizes = sample_sizes(degree, fan_out)
    out = np.empty(sizes.sum(), neighbours.dtype)
    picks = np.empty(min(len(out), _AHEAD * sizes.max(initial=0)), np.int64)
    _draw(read_only(neighbours), starts, degree, input_id, 2**62 if fan_out < 0 else fan_out, key, picks, out)
    return out


def by_owner(nodes: np.ndarray, first_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of `nodes`, grouped by the partition that owns them, and where each group starts."""
    order, bounds = np.empty(len(nodes), np.int64), np.zeros(len(first_ids) + 1, np.int64)
    _by_owner(read_only(nodes), first_ids, np.empty(len(nodes), np.int16), order, bounds)
    return order, bounds[:-1]


def place_runs(values: np.ndarray, rows: np.ndarray, indptr: np.ndarray, out: np.ndarray) -> None:
    """Scatter rows of varying length into the CSR array `out`, whose row pointers are `indptr`.

    `values` holds the entries of `rows`, one row after another.
    """
    _place_runs(read_only(values), rows, indptr, out)


def compile_all() -> None:
    """Compile every sampling kernel, or load it from Numba's cache, by calling it on a tiny input."""
    one, node = np.ones(1, np.int64), np.zeros(1, np.int32)

    def call_each() -> None:
        shuffled(node, 1, key=0)
        starts, degree, input_id = look_up(offsets(one), one, node, 0)
        draw(node, starts, degree, input_id, 1, key=0)
        ranges(offsets(one)[:1], one)
        place_runs(node, by_owner(node, offsets(one))[0], offsets(one), node.copy())
        compile_index()
        compile_rows()
        compile_choosing(example_rows(0))

    compile_once(call_each)


@cache
def compile_sampler(sampler: NeighborSampler) -> None:
    """Compile the kernels that only this sampler needs, or load them."""
    rows = example_rows(1)
    compile_once(lambda: sampler.choose(rows, np.ones(len(rows.source), np.float32), rows.starts, 1, 0))


@kernel
def _permute(size: int, half_bits: int, key: int, out: np.ndarray) -> None:
    """Permute with a Feistel network over a power of four, repeated until the value is below `size` (cycle walking)."""
    mask = (1 << half_bits) - 1
    for index in range(len(out)):
        value = out[index]
        while True:
            left, right = value >> half_bits, value & mask
            for turn in range(_FEISTEL_ROUNDS):
                scramble = mix(mix(np.uint64(key), turn), right)
                left, right = right, left ^ int(np.int64(scramble) & mask)
            value = (left << half_bits) | right
            if value < size:
                break
        out[index] = value


@kernel
def _look_up(indptr: np.ndarray, input_ids: np.ndarray, nodes: np.ndarray, first: int, out: np.ndarray) -> None:
    for index in range(len(nodes)):
        later = nodes[min(index + _AHEAD, len(nodes) - 1)] - first
        prefetch(indptr, later)
        prefetch(input_ids, later)
        row = np.uint64(nodes[index] - first)
        start, stop, input_id = indptr[row], indptr[row + np.uint64(1)], input_ids[row]
        out[0, index], out[1, index], out[2, index] = start, stop - start, input_id


@kernel
def _draw(
    neighbours: np.ndarray,
    starts: np.ndarray,
    degree: np.ndarray,
    input_id: np.ndarray,
    fan_out: int,
    key: int,
    picks: np.ndarray,
    out: np.ndarray,
) -> None:
    """Choose positions for a block of rows before reading any of them, so that the cache misses overlap."""
    done = 0
    for block in range(0, len(starts), _AHEAD):
        filled = 0
        for row in range(block, min(block + _AHEAD, len(starts))):
            start, size, first = starts[row], degree[row], filled
            stream = mix(np.uint64(key), input_id[row])
            if size <= fan_out:
                prefetch(neighbours, start)
                for position in range(size):
                    picks[np.uint64(filled + position)] = start + position
                filled += size
            elif fan_out <= ALWAYS_FLOYD or fan_out * fan_out <= FLOYD_SPEED_UP * size:
                # Floyd's algorithm: the cost depends on the fan-out alone, so hubs are cheap.
                for limit in range(size - fan_out, size):
                    pick = start + int(np.int64(mix(stream, limit) >> np.uint64(11)) * 2.0**-53 * (limit + 1))
                    repeated = False
                    for earlier in range(first, filled):
                        repeated |= picks[np.uint64(earlier)] == pick
                    picks[np.uint64(filled)] = pick = start + limit if repeated else pick
                    prefetch(neighbours, pick)
                    filled += 1
            else:
                # Selection sampling: one pass over the row.
                for position in range(size):
                    chance = np.int64(mix(stream, position) >> np.uint64(11)) * 2.0**-53
                    if chance * (size - position) < fan_out - (filled - first):
                        picks[filled] = start + position
                        filled += 1
        for index in range(filled):
            out[np.uint64(done + index)] = neighbours[np.uint64(picks[index])]
        done += filled


@kernel
def _by_owner(
    nodes: np.ndarray, first_ids: np.ndarray, owners: np.ndarray, order: np.ndarray, bounds: np.ndarray
) -> None:
    for index in range(len(nodes)):
        owner, left = 0, len(first_ids) - 1
        while left > 1:  # A binary search without a branch to mispredict.
            half = left // 2
            owner += half * (first_ids[np.uint64(owner + half)] <= nodes[index])
            left -= half
        owners[index] = owner
        bounds[np.uint64(owner + 2)] += 1
    for group in range(2, len(bounds)):
        bounds[group] += bounds[group - 1]
    for index in range(len(nodes)):
        cursor = np.uint64(owners[index] + 1)
        order[np.uint64(bounds[cursor])] = index
        bounds[cursor] += 1


@kernel
def _place_runs(values: np.ndarray, rows: np.ndarray, indptr: np.ndarray, out: np.ndarray) -> None:
    taken = 0
    for row in rows:
        for place in range(indptr[row], indptr[row + 1]):
            out[np.uint64(place)] = values[np.uint64(taken)]
            taken += 1
