"""A graph as PyG's named arrays, wherever they are kept."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from raygnn.graph import chunks
from raygnn.graph.chunks import (
    EDGE_TYPE,
    NODE_TYPE,
    EdgeChunk,
    EdgeSet,
    FeatureChunk,
    GraphInput,
    Labels,
    NodeSet,
)
from raygnn.graph.manifest import SPLITS, FeatureGroup
from raygnn.graph.splits import OTHER
from raygnn.spec.errors import InputError, counted, listing
from raygnn.spec.graph import Graph

MOST_CLASSES = 100_000
_SPLIT_WORDS = (("train",), ("val", "valid"), ("test",))
_SPLIT_ARRAYS = [[f"{word}_{kind}" for word in words for kind in ("idx", "mask")] for words in _SPLIT_WORDS]
ARRAY_NAMES = ["edge_index", "x", "y", *(name for names in _SPLIT_ARRAYS for name in names)]

Opener = Callable[[], Any]
"""Returns an array. It is called again for each chunk, so that a mapped file's pages do not pile up."""


def read_arrays(arrays: Mapping[str, Opener], origin: str, graph: Graph) -> GraphInput:
    for name in ("edge_index", "x", "y")[: 2 + graph.reads_labels]:
        if name not in arrays:
            raise InputError(f"{origin} has no array {name}. It needs edge_index, x and y, and has: {listing(arrays)}")
    notes: list[str] = []
    nodes = _nodes(arrays["x"], origin)
    edges = EdgeSet(
        EDGE_TYPE, NODE_TYPE, NODE_TYPE, _edges(arrays["edge_index"], nodes.count, origin), graph.undirected
    )
    if not graph.reads_labels:
        return GraphInput([nodes], [edges], Labels.none(nodes), notes)
    y, classes = _labels(arrays["y"](), nodes.count, origin, notes)
    split = None if graph.split else _split(arrays, nodes.count, origin, notes)
    return GraphInput([nodes], [edges], Labels(NODE_TYPE, classes, y, split, origin), notes)


def _nodes(x: Opener, origin: str) -> NodeSet:
    shape, dtype = x().shape, x().dtype
    if len(shape) not in (1, 2) or 0 in shape or dtype.kind not in "biuf":
        raise InputError(f"{origin}: x is {dtype} of shape {shape}. It must be numbers of shape [nodes, features]")
    count, width = shape[0], shape[1] if len(shape) == 2 else 1

    def features() -> Iterator[FeatureChunk]:
        step = chunks.rows_per_chunk(width)
        for start in range(0, count, step):
            with np.errstate(over="ignore"):
                rows = x()[start : start + step].astype(np.float32)
            yield rows if isinstance(rows, csr_array) else rows.reshape(-1, width)

    return NodeSet(
        NODE_TYPE,
        count,
        [FeatureGroup("x", width)],
        features,
        lambda row, column: f"{origin}: x[{row}, {column}]",
    )


def _edges(edge_index: Opener, nodes: int, origin: str) -> Callable[[], Iterator[EdgeChunk]]:
    shape, dtype = edge_index().shape, edge_index().dtype
    if 0 in shape:
        return lambda: iter(())
    if len(shape) != 2 or 2 not in shape or dtype.kind not in "iu":
        raise InputError(f"{origin}: edge_index is {dtype} of shape {shape}. It must be integers of shape [2, edges]")
    in_columns = shape[0] == 2

    def edge_chunks() -> Iterator[EdgeChunk]:
        for start in range(0, shape[1] if in_columns else shape[0], chunks.CHUNK_EDGES):
            pairs = (edge_index() if in_columns else edge_index().T)[:, start : start + chunks.CHUNK_EDGES]
            if pairs.min() < 0 or pairs.max() >= nodes:
                bad = int(np.flatnonzero(((pairs < 0) | (pairs >= nodes)).any(axis=0))[0])
                raise InputError(
                    f"{origin}: edge {start + bad} of edge_index is {pairs[0, bad]} -> {pairs[1, bad]}, but x "
                    f"has nodes 0 to {nodes - 1}. Remove the edge, or give its node a row in x"
                )
            yield EdgeChunk(pairs[0], pairs[1])

    return edge_chunks


def _labels(y: np.ndarray, nodes: int, origin: str, notes: list[str]) -> tuple[np.ndarray, list[Any]]:
    """Whole numbers are class indices as they stand, so that a model's outputs mean what they do in PyG."""
    if y.shape not in ((nodes,), (nodes, 1)) or y.dtype.kind not in "biufU":
        raise InputError(
            f"{origin}: y is {y.dtype} of shape {y.shape}. It must hold one class for each of the {nodes:,} rows of x"
        )
    y = y.reshape(nodes)
    labelled = y != "" if y.dtype.kind == "U" else y >= 0
    known = y[labelled]
    if y.dtype.kind == "f" and (odd := known[~np.isfinite(known) | (known != np.floor(known))]).size:
        raise InputError(f"{origin}: y holds {odd[0]}, which is not a class. Use whole numbers or text")
    if len(known) < nodes:
        notes.append(f"Unlabelled (y is negative, NaN or empty): {counted(nodes - len(known), 'node')}.")
    if y.dtype.kind in "iuf":
        known = known.astype(np.int64)
    if known.dtype.kind == "i" and known.max(initial=0) < MOST_CLASSES:
        classes, index = np.arange(known.max(initial=0) + 1), known
    else:
        classes, index = np.unique(known, return_inverse=True)
    check_class_count(len(classes), f"{origin}: y")
    if 0 < 2 * (used := len(np.unique(index))) < len(classes):
        notes.append(f"y counts classes from 0, so there are {len(classes):,}, of which {used:,} occur.")
    result = np.full(nodes, -1, np.int32)
    result[labelled] = index
    return result, classes.tolist()


def check_class_count(count: int, where: str) -> None:
    if count > MOST_CLASSES:
        raise InputError(f"{where} has {count:,} classes, and the limit is {MOST_CLASSES:,}. Is it the label?")


def _split(arrays: Mapping[str, Opener], nodes: int, origin: str, notes: list[str]) -> np.ndarray | None:
    given = [next((name for name in names if name in arrays), None) for names in _SPLIT_ARRAYS]
    if not any(given):
        return None
    split = np.full(nodes, OTHER, np.int8)
    for code, name in enumerate(given):
        if name is None:
            continue
        members = _members(arrays[name](), name, nodes, origin, notes)
        if (taken := members[split[members] != OTHER]).size:
            raise InputError(
                f"{origin}: {name} shares {counted(len(taken), 'node')} with the {SPLITS[split[taken[0]]]} "
                f"split, such as node {taken[0]}. Put each node in one split, or give fractions in graph.split"
            )
        split[members] = code
    return split


def _members(array: np.ndarray, name: str, nodes: int, origin: str, notes: list[str]) -> np.ndarray:
    if array.size == 0:
        return np.empty(0, np.int64)
    if name.endswith("_mask") or array.dtype == bool:
        if array.ndim not in (1, 2) or len(array) != nodes or not np.isin(array, (0, 1)).all():
            raise InputError(f"{origin}: {name} must be true or false for each of the {nodes:,} nodes")
        if array.ndim == 2 and array.shape[1] > 1:
            notes.append(f"{name} holds {array.shape[1]} splits. The first is used.")
        return np.flatnonzero(array.reshape(nodes, -1)[:, 0])
    if array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= nodes:
        raise InputError(f"{origin}: {name} must hold integers from 0 to {nodes - 1}, the rows of x")
    members = np.unique(array)
    if len(members) < array.size:
        notes.append(f"{name} lists some nodes more than once. Each counts once.")
    return members
