"""Validate node features, choose a dense or sparse layout, and convert them to the stored dtype."""

from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
from scipy.sparse import csr_array

from raygnn.graph.dataflow.pieces import Outputs, Piece
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.chunks import FeatureChunk, NodeSet, as_dense
from raygnn.graph.format.schema import FEATURE_DTYPES, FeatureDtype, Features
from raygnn.spec.errors import InputError

# Features are stored sparse if they have at least this width and at most this share of non-zeros.
SPARSE_FROM_WIDTH, SPARSE_UP_TO_DENSITY = 64, 0.1
_ROUNDS_TO_INFINITY = {"float32": np.inf, "float16": 65520.0, "bfloat16": (2 - 2.0**-8) * 2.0**127}


def inspect_features(steps: Steps, node_sets: Sequence[NodeSet], precision: str, notes: list[str]) -> list[Features]:
    """Refuse values that cannot be stored before any long work starts, and choose each node type's layout."""
    tasks = [
        [
            block.task(nodes.chunk_bytes(block), _inspect, start, FEATURE_DTYPES[precision])
            for start, block in nodes.placed()
        ]
        for nodes in node_sets
    ]
    left = iter(steps.run("checking the features", [each for own in tasks for each in own]))
    return [
        _layout(nodes, list(islice(left, len(own))), precision, notes)
        for nodes, own in zip(node_sets, tasks, strict=True)
    ]


def _inspect(feature_chunks: Iterable[FeatureChunk], done: int, dtype: FeatureDtype) -> Outputs:
    """Count the values that are not zero, and find the first that is not finite and the first that is too large."""
    filled, too_large = 0, None
    for chunk in feature_chunks:
        chunk = chunk.astype(np.float32) if chunk.dtype == np.float64 else chunk
        values = chunk.data if isinstance(chunk, csr_array) else chunk
        largest = max(values.max(initial=0), -values.min(initial=0))
        if not np.isfinite(largest):
            return {"not_finite": _first_beyond(chunk, done, np.inf)}
        if too_large is None and largest >= _ROUNDS_TO_INFINITY[dtype]:
            too_large = _first_beyond(chunk, done, _ROUNDS_TO_INFINITY[dtype])
        done += chunk.shape[0]
        filled += int(np.count_nonzero(values != 0))
    return {"filled": filled, "too_large": too_large}


def _layout(nodes: NodeSet, pieces: Sequence[Piece], precision: str, notes: list[str]) -> Features:
    dtype = FEATURE_DTYPES[precision]
    if nodes.width == 0:
        return Features([], dtype, "dense", 0)
    for row, column, value in (piece["not_finite"] for piece in pieces if "not_finite" in piece):
        problem = (
            "missing or NaN. Fill it in, leave that feature out, or for a table's column set missing to mean or "
            "a number"
            if np.isnan(value)
            else "infinite or too large for float32. Replace it with a finite number, or leave that feature out"
        )
        raise InputError(f"{nodes.locate(row, column)} is {problem}")
    filled = sum(piece["filled"] for piece in pieces)
    if nodes.width >= SPARSE_FROM_WIDTH and filled <= SPARSE_UP_TO_DENSITY * nodes.count * nodes.width:
        if dtype != "float32":
            notes.append(f"The features are sparse, so they stay in fp32 although graph.feature_dtype is {precision}.")
        return Features(nodes.groups, "float32", "sparse", filled)
    for row, column, value in (piece["too_large"] for piece in pieces if piece["too_large"]):
        raise InputError(
            f"{nodes.locate(row, column)} is {value:g}, which is too large for {precision}. Scale that feature, or "
            f"set graph.feature_dtype to {'bf16 or fp32' if dtype == 'float16' else 'fp32'}"
        )
    return Features(nodes.groups, dtype, "dense", filled)


def encode(chunk: FeatureChunk, dtype: FeatureDtype) -> np.ndarray:
    """Return the rows as a dense `x.npy` holds them, rounded to the nearest value and ties to even."""
    dense = np.asarray(as_dense(chunk), np.float32)
    if dtype != "bfloat16":
        return dense.astype(dtype, copy=False)
    bits = dense.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)


def _first_beyond(chunk: FeatureChunk, first_row: int, limit: float) -> tuple[int, int, float]:
    """Return the row, column and value of the first entry that is NaN or at least `limit` in magnitude."""
    dense = as_dense(chunk)
    row, column = (int(index) for index in np.argwhere(~(np.abs(dense) < limit))[0])
    return first_row + row, column, float(dense[row, column])
