"""The compiled loops of sampling. Their random numbers are functions of a key, and never of a state."""

import hashlib
from pathlib import Path

import numpy as np
from numba.core.registry import cpu_target

from raygnn.graph.compiled import kernel, mix, offsets, ranges, read_only
from raygnn.storage.locks import taking_turns

_FEISTEL_ROUNDS = 6
_COMPILE_PATIENCE_S = 120


def derive_key(*parts: int | str) -> int:
    """Return the 63-bit key of the random stream that `parts` name."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def shuffled(start: int, stop: int, size: int, key: int) -> np.ndarray:
    """Return a slice of the permutation of `range(size)` that `key` names, without making the rest of it."""
    half_bits = max(4, (size.bit_length() + 1) // 2)
    out = np.empty(stop - start, np.int64)
    _permute(start, size, half_bits, key, out)
    return out


def sample_sizes(degree: np.ndarray, fan_out: int) -> np.ndarray:
    return degree if fan_out < 0 else np.minimum(degree, fan_out)


def choose(starts: np.ndarray, degree: np.ndarray, input_id: np.ndarray, fan_out: int, key: int) -> np.ndarray:
    """Draw up to `fan_out` positions from each row, uniformly and without replacement."""
    if fan_out < 0:
        return ranges(starts, degree)
    out = np.empty(sample_sizes(degree, fan_out).sum(), np.int64)
    _choose(starts, degree, input_id, fan_out, key, out)
    return out


def relabel(source: np.ndarray, index_of: np.ndarray, known: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each of `source` as an index into the subgraph, and the nodes that are new to it.

    `index_of` has an entry per node of the graph: 0, or 1 more than its index among the `known` nodes.
    """
    local, new = np.empty(len(source), np.int32), np.empty(min(len(source), len(index_of)), np.int64)
    return local, new[: _relabel(read_only(source.astype(np.int64, copy=False)), index_of, known, local, new)]


def copy_rows(source: np.ndarray, source_rows: np.ndarray, target: np.ndarray, target_rows: np.ndarray) -> None:
    """`target[target_rows] = source[source_rows]`, with no array in between."""
    source_rows, target_rows = (read_only(rows.astype(np.int64, copy=False)) for rows in (source_rows, target_rows))
    _copy_rows(read_only(source), source_rows, target, target_rows)


def compile_all() -> None:
    """Compile the kernels or load them from disk. Processes take turns, so one of them does the compiling."""
    one, matrix = np.ones(1, np.int64), np.zeros((2, 1), np.float32)
    cpu_target.target_context.refresh()  # Numba's own start takes a second, and needs no turn.
    with taking_turns(Path(__file__), _COMPILE_PATIENCE_S):
        shuffled(0, 1, 1, key=0)
        choose(one, one, one, 1, key=0)
        ranges(offsets(one)[:1], one)
        relabel(one, np.zeros(2, np.int32), 0)
        copy_rows(matrix, one, matrix, one)


@kernel
def _permute(start: int, size: int, half_bits: int, key: int, out: np.ndarray) -> None:
    """A Feistel network permutes a power of four. Applying it until the result is in range permutes `size`."""
    mask = (1 << half_bits) - 1
    for index in range(len(out)):
        value = start + index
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
def _choose(
    starts: np.ndarray, degree: np.ndarray, input_id: np.ndarray, fan_out: int, key: int, out: np.ndarray
) -> None:
    filled = 0
    for row in range(len(starts)):
        start, size, first = starts[row], degree[row], filled
        stream = mix(np.uint64(key), input_id[row])
        if size <= fan_out:
            for position in range(size):
                out[filled] = start + position
                filled += 1
        elif fan_out <= 32 or fan_out * fan_out <= 8 * size:
            # Floyd's algorithm: the cost depends on the fan-out alone, so hubs are cheap.
            for limit in range(size - fan_out, size):
                pick = start + int((mix(stream, limit) >> np.uint64(11)) * 2.0**-53 * (limit + 1))
                repeated = False
                for earlier in range(first, filled):
                    repeated |= out[earlier] == pick
                out[filled] = start + limit if repeated else pick
                filled += 1
        else:
            # Selection sampling: one pass over the row.
            for position in range(size):
                chance = (mix(stream, position) >> np.uint64(11)) * 2.0**-53
                if chance * (size - position) < fan_out - (filled - first):
                    out[filled] = start + position
                    filled += 1


@kernel
def _relabel(source: np.ndarray, index_of: np.ndarray, known: int, local: np.ndarray, new: np.ndarray) -> int:
    added = 0
    for edge in range(len(source)):
        node = source[edge]
        if index_of[node] == 0:
            new[added] = node
            added += 1
            index_of[node] = known + added
        local[edge] = index_of[node] - 1
    return added


@kernel
def _copy_rows(source: np.ndarray, source_rows: np.ndarray, target: np.ndarray, target_rows: np.ndarray) -> None:
    for index in range(len(source_rows)):
        row, into = source[source_rows[index]], target[target_rows[index]]
        for column in range(len(row)):
            into[column] = row[column]
