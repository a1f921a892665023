"""A graph as PyG's named arrays, wherever they are kept."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from raygnn.graph import chunks
from raygnn.graph.chunks import EdgeChunk, EdgeSet, FeatureChunk, GraphInput, Labels, NodeSet, Times, with_reverses
from raygnn.graph.purpose import Purpose
from raygnn.graph.schema import EdgeColumns, EdgeName, FeatureGroup, TimeKind
from raygnn.sources.array_labels import SPLIT_NAMES, Arrays, Opener, read_labels, read_split
from raygnn.sources.limits import most_rows
from raygnn.sources.target_types import target_edge_types, target_node_type
from raygnn.spec.errors import InputError, counted, listing
from raygnn.spec.graph import EDGE_TYPE, NODE_TYPE

NODE_ARRAYS = ["x", "y", "time", *SPLIT_NAMES]
EDGE_ARRAYS = ["edge_index", "edge_attr", "edge_weight", "edge_time", "edge_label", "edge_label_index"]
ARRAY_NAMES = [*EDGE_ARRAYS, *NODE_ARRAYS]


@dataclass(frozen=True)
class TypedArrays:
    nodes: Mapping[str, Arrays]
    edges: Mapping[EdgeName, Arrays]
    counts: Mapping[str, int | None] = field(default_factory=dict)
    """Of the types whose input says how many nodes they have."""

    @classmethod
    def of_one_type(cls, arrays: Arrays, count: int | None = None) -> "TypedArrays":
        """As in PyG, labels, masks and times are the nodes' or the edges' by their length."""
        nodes, edges = (
            {name: arrays[name] for name in names if name in arrays} for names in (NODE_ARRAYS, EDGE_ARRAYS)
        )
        lengths = {name: array().shape[0] for name, array in nodes.items() if array().ndim}
        of_edges = _edge_count(edges["edge_index"]()) if "edge_index" in edges else None
        count = lengths.get("x") or count or (lengths.get("y") if lengths.get("y") != of_edges else None)
        for name, length in lengths.items():
            if length == of_edges != count and not name.endswith("_idx"):
                edges.setdefault({"y": "edge_label", "time": "edge_time"}.get(name, name), nodes.pop(name))
        return cls({NODE_TYPE: nodes}, {EdgeName(NODE_TYPE, EDGE_TYPE, NODE_TYPE): edges}, {NODE_TYPE: count})


def read_arrays(arrays: TypedArrays, origin: str, undirected: bool, purpose: Purpose) -> GraphInput:
    def where(name: str | EdgeName) -> str:
        return origin if list(arrays.nodes) == [NODE_TYPE] else f"{origin}, type {name}"

    for name, each in arrays.edges.items():
        _require(each, "edge_index", where(name))
    nodes = {
        name: _nodes(name, each, _count(name, arrays, where(name)), where(name)) for name, each in arrays.nodes.items()
    }
    edges = [_edges(name, each, nodes, where(name)) for name, each in arrays.edges.items()]
    task, notes = purpose.task, list[str]()
    graph = partial(
        GraphInput, list(nodes.values()), with_reverses(edges, [False] * len(edges), undirected), notes=notes
    )
    if task.on_edges and not purpose.learns:
        return graph(Labels(next(iter(nodes)), [], None, None, origin))
    if task.on_edges:
        labelled = [name for name, each in arrays.edges.items() if "edge_label" in each and not task.is_link]
        (name,) = target_edge_types(task, list(arrays.edges), labelled)
        given, array, place = arrays.edges[name], "edge_label", where(name)
        if "edge_label_index" in given and not np.array_equal(given["edge_label_index"](), given["edge_index"]()):
            raise InputError(
                f"{place} has an edge_label_index of its own, as after RandomLinkSplit. Give the graph from before "
                "that, with any edge_label for each edge of edge_index. graph.split holds edges out"
            )
        rows, labels = _edge_count(given["edge_index"]()), partial(Labels, name.source, edges=[name])
    else:
        node_type = target_node_type(task, list(nodes), [name for name, each in arrays.nodes.items() if "y" in each])
        given, array, place = arrays.nodes[node_type], "y", where(node_type)
        rows, labels = nodes[node_type].count, partial(Labels, node_type, time=nodes[node_type].time)
    y, classes = None, list[object]()
    if purpose.learns and not task.is_link:
        y, classes = read_labels(_require(given, array, place)(), rows, f"{place}: {array}", task.is_regression, notes)
    split = read_split(given, rows, place, notes) if purpose.learns and not purpose.split else None
    return graph(labels(classes, y, split, place))


def _require(arrays: Arrays, name: str, where: str) -> Opener:
    if name not in arrays:
        raise InputError(f"{where} has no array {name}, which this job needs. It has: {listing(arrays)}")
    return arrays[name]


def _edge_count(edge_index: np.ndarray) -> int:
    return edge_index.size // 2


def _count(name: str, arrays: TypedArrays, where: str) -> int:
    """Without features, labels or a stated number, it is one more than the largest that an edge names."""
    for array in ("x", "y"):
        if array in arrays.nodes[name] and (shape := arrays.nodes[name][array]().shape):
            if 0 in shape[1:] and shape[0] > most_rows(0):
                raise InputError(f"{where}: {array} has the shape {shape}, and so holds nothing. Delete it")
            return int(shape[0])
    edges = sum(_edge_count(each["edge_index"]()) for each in arrays.edges.values())
    limit = f"Without x or y, the limit for {counted(edges, 'edge')} is {most_rows(edges):,} nodes"
    if count := arrays.counts.get(name):
        if count > most_rows(edges):
            raise InputError(f"{where} says that it has {count:,} nodes. {limit}. Correct that number, or give x")
        return count
    count = 0
    for edge_name, each in arrays.edges.items():
        for pairs in _pairs(each["edge_index"], chunks.CHUNK_EDGES, where):
            ends = zip(pairs, (edge_name.source, edge_name.target), strict=True)
            count = max([count, *(int(nodes.max()) + 1 for nodes, node_type in ends if node_type == name)])
    if count == 0:
        raise InputError(f"{where} has no nodes. Give it x or edges, or remove it")
    if count > most_rows(edges):
        raise InputError(
            f"{where}: edge_index names node {count - 1:,}, and every lower number would be a node too. {limit}. "
            "Number the nodes from 0 without gaps, or give the edges as a table in graph.edges, which takes any ids"
        )
    return count


def _nodes(name: str, arrays: Arrays, count: int, where: str) -> NodeSet:
    time = None
    if "time" in arrays:
        values = _column(arrays["time"], count, "time", where)()
        time = Times(_finite(_seconds(values), "time", 0, where), _time_kind(values))
    if "x" not in arrays:
        return NodeSet(name, count, [], lambda: iter(()), lambda row, column: where, time=time)
    x = arrays["x"]
    shape, dtype = x().shape, x().dtype
    if len(shape) not in (1, 2) or 0 in shape or dtype.kind not in "biuf":
        raise InputError(f"{where}: x is {dtype} of shape {shape}. It must be numbers of shape [nodes, features]")
    width = shape[1] if len(shape) == 2 else 1

    def features() -> Iterator[FeatureChunk]:
        step = chunks.rows_per_chunk(width)
        for start in range(0, count, step):
            with np.errstate(over="ignore"):
                rows = x()[start : start + step].astype(np.float32)
            yield rows if isinstance(rows, csr_array) else rows.reshape(-1, width)

    return NodeSet(name, count, [FeatureGroup("x", width)], features, lambda *at: f"{where}: x{list(at)}", time=time)


def _pairs(edge_index: Opener, step: int, where: str) -> Iterator[np.ndarray]:
    shape, dtype = edge_index().shape, edge_index().dtype
    if 0 not in shape and (len(shape) != 2 or 2 not in shape or dtype.kind not in "iu"):
        raise InputError(f"{where}: edge_index is {dtype} of shape {shape}. It must be integers of shape [2, edges]")
    starts = range(0, _edge_count(edge_index()), step)
    return ((edge_index() if shape[0] == 2 else edge_index().T)[:, start : start + step] for start in starts)


def _edges(name: EdgeName, arrays: Arrays, nodes: Mapping[str, NodeSet], where: str) -> EdgeSet:
    count, limits = (
        _edge_count(arrays["edge_index"]()),
        np.array([[nodes[name.source].count], [nodes[name.target].count]]),
    )
    _pairs(arrays["edge_index"], 1, where)
    time, weight, x = (
        _column(arrays[array], count, array, where) if array in arrays else None
        for array in ("edge_time", "edge_weight", "edge_attr")
    )
    groups = [] if x is None else [FeatureGroup("edge_attr", x().shape[1])]
    columns = EdgeColumns(time and _time_kind(time()), weight is not None, groups)
    step = chunks.edges_per_chunk(columns.width)

    def edge_chunks() -> Iterator[EdgeChunk]:
        for number, pairs in enumerate(_pairs(arrays["edge_index"], step, where)):
            start, rows = number * step, slice(number * step, (number + 1) * step)
            if pairs.min() < 0 or (pairs.max(axis=1, keepdims=True) >= limits).any():
                bad, end = (int(at) for at in np.argwhere(((pairs < 0) | (pairs >= limits)).T)[0])
                raise InputError(
                    f"{where}: edge {start + bad} of edge_index is {pairs[0, bad]} -> {pairs[1, bad]}, but x "
                    f"has nodes 0 to {limits[end, 0] - 1}. Remove the edge, or give its node a row in x"
                )
            with np.errstate(over="ignore"):
                yield EdgeChunk(
                    pairs[0],
                    pairs[1],
                    time and _finite(_seconds(time()[rows]), "edge_time", start, where),
                    weight and _finite(weight()[rows].astype(np.float32), "edge_weight", start, where, least=0),
                    x and _finite(x()[rows].astype(np.float32), "edge_attr", start, where),
                )

    return EdgeSet(name, edge_chunks, columns=columns)


def _column(array: Opener, rows: int, name: str, where: str) -> Opener:
    """Features come as a matrix, and anything else as a vector."""
    shape, dtype, is_wide = array().shape, array().dtype, name == "edge_attr"
    fits = shape in ((rows,), (rows, 1)) or (is_wide and len(shape) == 2 and shape[0] == rows and shape[1] > 0)
    if not fits or dtype.kind not in "biuf" + "M" * name.endswith("time"):
        raise InputError(
            f"{where}: {name} is {dtype} of shape {shape}. It must have numbers for each of {rows:,} rows. "
            "Mend it, or delete it"
        )
    return lambda: array().reshape((rows, shape[1] if len(shape) == 2 else 1) if is_wide else rows)


def _time_kind(values: np.ndarray) -> TimeKind:
    return "date" if values.dtype.kind == "M" else "number" if values.dtype.kind == "f" else "integer"


def _seconds(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "M":
        return np.asarray((values - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    return values.astype(np.float64)


def _finite(values: np.ndarray, name: str, first: int, where: str, least: float = -np.inf) -> np.ndarray:
    if (bad := np.argwhere(~(np.isfinite(values) & (values >= least)))).size:
        raise InputError(
            f"{where}: {name} is {values[tuple(bad[0])]} in row {first + bad[0][0]}. It must be a finite number"
            + " from 0 up" * (least == 0)
            + ". Mend it, or delete the array"
        )
    return values
