"""Convert arrays with PyG's names (`x`, `edge_index`, `y`, ...) to a `GraphInput`. Every array source uses this."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from raygnn.graph.dataflow.tasks import Block, Needs, spans
from raygnn.graph.format import chunks
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.chunks import EdgeSet, FeatureChunk, GraphInput, Labels, NodeSet, Times, with_reverses
from raygnn.graph.format.schema import EdgeName, FeatureGroup
from raygnn.sources.arrays.edges import (
    ArrayEdges,
    as_stored,
    checked_column,
    checked_edge_index,
    checked_finite,
    edge_count,
    time_kind,
)
from raygnn.sources.arrays.labels import SPLIT_NAMES, Arrays, Opener, check_negative_classes, read_labels, read_split
from raygnn.sources.arrays.names import AFTER_LINK_SPLIT, EDGE_ARRAYS, NODE_ARRAYS, describe_unused
from raygnn.sources.arrays.relations import find_links, gives_labels_away, relation_rows
from raygnn.sources.limits import most_rows
from raygnn.sources.relation_layout import tables_as_columns
from raygnn.sources.target_types import target_edge_types, target_node_type
from raygnn.spec.errors import InputError, counted, listing
from raygnn.spec.graph import EDGE_TYPE, NODE_TYPE, Graph
from raygnn.spec.task import Task

_Rows = dict[EdgeName, tuple[EdgeName, np.ndarray | None]]
"""For each edge type: the input edge type whose arrays hold its edges, and its rows in them, or None for all."""


@dataclass(frozen=True)
class TypedArrays:
    """A graph's named arrays, grouped by node type and edge type, like the stores of PyG's `HeteroData`."""

    nodes: Mapping[str, Arrays]
    edges: Mapping[EdgeName, Arrays]
    counts: Mapping[str, int | None] = field(default_factory=dict)
    """The number of nodes of each type for which the input states it."""
    unused: Sequence[str] = ()
    """The names of the input's other arrays."""
    needs: Needs = field(default_factory=lambda: Needs(driver=True))
    """What a task needs in order to open the arrays."""

    @classmethod
    def of_one_type(cls, arrays: Arrays, count: int | None = None, unused: Sequence[str] = ()) -> "TypedArrays":
        """Group a homogeneous graph's arrays.

        As in PyG, the length of a label, mask or time array decides whether it belongs to the nodes or the edges.
        """
        nodes, edges = (
            {name: arrays[name] for name in names if name in arrays} for names in (NODE_ARRAYS, EDGE_ARRAYS)
        )
        lengths = {name: array().shape[0] for name, array in nodes.items() if array().ndim}
        of_edges = edge_count(edges["edge_index"]()) if "edge_index" in edges else None
        count = lengths.get("x") or count or (lengths.get("y") if lengths.get("y") != of_edges else None)
        for name, length in lengths.items():
            if length == of_edges != count and not name.endswith("_idx"):
                edges.setdefault({"y": "edge_label", "time": "edge_time"}.get(name, name), nodes.pop(name))
        return cls({NODE_TYPE: nodes}, {EdgeName(NODE_TYPE, EDGE_TYPE, NODE_TYPE): edges}, {NODE_TYPE: count}, unused)


def read_arrays(arrays: TypedArrays, origin: str, spec: Graph, build_config: BuildConfig) -> GraphInput:
    """Validate the arrays, and return the graph with the labels and the split that the task needs."""

    def where(name: str | EdgeName) -> str:
        return origin if list(arrays.nodes) == [NODE_TYPE] else f"{origin}, type {name}"

    used = [name for each in (*arrays.nodes.values(), *arrays.edges.values()) for name in each]
    for name, each in arrays.edges.items():
        _require(each, "edge_index", where(name), arrays.unused)
    task, notes = build_config.task, describe_unused(arrays.unused, used, origin, spec, build_config)
    nodes = {
        name: _nodes(name, each, _count(name, arrays, where(name)), where(name), arrays.needs)
        for name, each in arrays.nodes.items()
    }
    rows = _Rows()
    for name, each in arrays.edges.items():
        rows |= _relations(name, each, build_config, where(name), notes)
    if task.holds_out_edges and "edge_label" in used and not spec.ignores("edge_label"):
        holder = rows[_target_edges(task, rows, arrays)[0]][0]
        rows = _without_non_links(rows, arrays, holder, where(holder), notes)
    whole = {name: ArrayEdges(name, each, nodes, where(name)) for name, each in arrays.edges.items()}
    edges = _edge_sets(rows, whole, arrays.needs, spec, build_config)
    graph = partial(
        GraphInput, list(nodes.values()), with_reverses(edges, [False] * len(edges), bool(spec.undirected)), notes=notes
    )
    if task.on_edges and not build_config.learns:
        return graph(Labels(next(iter(nodes)), [], None, None, origin))
    picked: np.ndarray | slice = slice(None)
    if task.on_edges:
        names = _target_edges(task, rows, arrays)
        holder = rows[names[0]][0]
        given, array, place = _with_edge_split(arrays, holder, nodes, spec), "edge_label", where(holder)
        if _has_own_label_index(given):
            raise InputError(
                f"{place} has an edge_label_index of its own, {AFTER_LINK_SPLIT}, with any edge_label for each edge "
                "of edge_index. graph.split holds edges out, or train_mask, val_mask and test_mask over the edges"
            )
        if parts := [members for name in names if (members := rows[name][1]) is not None]:
            picked = np.concatenate(parts)
        count, labels = edge_count(given["edge_index"]()), partial(Labels, holder.source, edges=names)
    else:
        node_type = target_node_type(task, list(nodes), [name for name, each in arrays.nodes.items() if "y" in each])
        given, array, place = arrays.nodes[node_type], "y", where(node_type)
        count, labels = nodes[node_type].count, partial(Labels, node_type, time=nodes[node_type].time)
    y, split, classes = None, None, list[object]()
    if build_config.learns and task.has_labels:
        values = _require(given, array, place, arrays.unused)()
        y, classes = read_labels(values, count, f"{place}: {array}", task.has_numeric_labels, notes)
    column = None if build_config.split is None else build_config.split.column
    if build_config.learns and (build_config.split is None or column is not None):
        split = read_split(given, count, "edge" if task.on_edges else "node", column, place, notes)
    if (
        build_config.learns
        and split is not None
        and classes
        and not task.has_numeric_labels
        and not spec.ignores(array)
    ):
        check_negative_classes(given[array](), classes, split, f"{place}: {array}")
    return graph(labels(classes, None if y is None else y[picked], None if split is None else split[picked], place))


def _edge_sets(
    rows: _Rows, whole: Mapping[EdgeName, ArrayEdges], needs: Needs, spec: Graph, build_config: BuildConfig
) -> list[EdgeSet]:
    relations, edges = {holder: [name for name in rows if rows[name][0] == holder] for holder in whole}, []
    as_columns = tables_as_columns(relations, list(whole) if spec.undirected else [], build_config)
    for holder, names in relations.items():
        if holder in as_columns:
            members = {name.relation: own for name in names if (own := rows[name][1]) is not None}
            edges.append(whole[holder].with_column(holder, members, needs))
        else:
            edges += [whole[holder].edge_set(name, rows[name][1], needs) for name in names]
    return edges


def _has_own_label_index(given: Arrays) -> bool:
    return "edge_label_index" in given and not np.array_equal(given["edge_label_index"](), given["edge_index"]())


def _target_edges(task: Task, rows: _Rows, arrays: TypedArrays) -> list[EdgeName]:
    labelled = [name for name, (holder, _) in rows.items() if "edge_label" in arrays.edges[holder]]
    return target_edge_types(task, list(rows), [] if task.holds_out_edges else labelled)


def _relations(name: EdgeName, given: Arrays, build_config: BuildConfig, where: str, notes: list[str]) -> _Rows:
    """Split an edge type into relations by its `edge_type` array, unless that array would leak the edge labels."""
    task, count = build_config.task, edge_count(given["edge_index"]())
    relations = relation_rows(name, given["edge_type"](), count, where) if "edge_type" in given and count else {}
    if relations and build_config.learns and task.on_edges and task.has_labels and "edge_label" in given:
        label = given["edge_label"]()
        if label.shape[:1] == (count,) and gives_labels_away(list(relations.values()), label):
            notes.append("Not used: edge_type, which gives edge_label away.")
            relations = {}
    return {each: (name, members) for each, members in relations.items()} if relations else {name: (name, None)}


def _without_non_links(rows: _Rows, arrays: TypedArrays, target: EdgeName, where: str, notes: list[str]) -> _Rows:
    """Drop the pairs whose `edge_label` is 0 from `target`, and from any reverse type with the same labels."""
    given = arrays.edges[target]
    if "edge_label" not in given or _has_own_label_index(given):
        return rows
    label = given["edge_label"]()
    if (is_link := find_links(label, edge_count(given["edge_index"]()), where, notes)) is None:
        return rows
    holders = [
        name
        for name, each in arrays.edges.items()
        if {name.source, name.target} == {target.source, target.target}
        and edge_count(each["edge_index"]()) == len(label)
        and "edge_label" in each
        and np.array_equal(each["edge_label"](), label)
    ]
    return rows | {
        name: (holder, np.flatnonzero(is_link) if members is None else members[is_link[members]])
        for name, (holder, members) in rows.items()
        if holder in holders
    }


def _with_edge_split(arrays: TypedArrays, name: EdgeName, nodes: Mapping[str, NodeSet], spec: Graph) -> Arrays:
    """Return an edge type's arrays, adding a homogeneous graph's split arrays if they are meant for the edges.

    They are if they refer to more rows than there are nodes, or if they also fit the edges and the nodes have no
    labels.
    """
    given, of_nodes = arrays.edges[name], arrays.nodes[name.source]
    if name.triple != (NODE_TYPE, EDGE_TYPE, NODE_TYPE) or any(key in given for key in SPLIT_NAMES):
        return given
    split = {key: of_nodes[key] for key in SPLIT_NAMES if key in of_nodes and not spec.ignores(key)}
    lengths = [
        int(array().max(initial=0)) + 1 if key.endswith("_idx") and array().dtype.kind in "iu" else array().size
        for key, array in split.items()
        if array().ndim == 1
    ]
    span, edges, count = max(lengths, default=0), edge_count(given["edge_index"]()), nodes[NODE_TYPE].count
    return {**given, **split} if span > count or ("y" not in of_nodes and span <= edges <= count) else given


def _require(arrays: Arrays, name: str, where: str, unused: Sequence[str]) -> Opener:
    if name not in arrays and name in unused:
        raise InputError(f"graph.ignore: this job needs the array {name}. Remove it from the list")
    if name not in arrays:
        raise InputError(f"{where} has no array {name}, which this job needs. It has: {listing([*arrays, *unused])}")
    return arrays[name]


def _count(name: str, arrays: TypedArrays, where: str) -> int:
    """Return a type's node count: the length of `x` or `y`, a stated count, or the largest id in an edge plus 1."""
    for array in ("x", "y"):
        if array in arrays.nodes[name] and (shape := arrays.nodes[name][array]().shape):
            if 0 in shape[1:] and shape[0] > most_rows(0):
                raise InputError(f"{where}: {array} has the shape {shape}, and so holds nothing. Delete it")
            return int(shape[0])
    edges = sum(edge_count(each["edge_index"]()) for each in arrays.edges.values())
    limit = f"Without x or y, the limit for {counted(edges, 'edge')} is {most_rows(edges):,} nodes"
    if count := arrays.counts.get(name):
        if count > most_rows(edges):
            raise InputError(f"{where} says that it has {count:,} nodes. {limit}. Correct that number, or give x")
        return count
    count = 0
    for edge_name, each in arrays.edges.items():
        edge_index = checked_edge_index(each["edge_index"], where)
        for start in range(0, edge_count(edge_index()), chunks.CHUNK_EDGES):
            pairs = edge_index()[:, start : start + chunks.CHUNK_EDGES]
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


def _nodes(name: str, arrays: Arrays, count: int, where: str, needs: Needs) -> NodeSet:
    time = None
    if "time" in arrays:
        values = checked_column(arrays["time"], count, "time", where)()
        kind = time_kind(values)
        time = Times(checked_finite(as_stored(values, kind), "time", range(count), where), kind)
    if "x" not in arrays:
        return NodeSet(name, count, [], [], lambda row, column: where, time=time)
    x = arrays["x"]
    shape, dtype = x().shape, x().dtype
    if len(shape) not in (1, 2) or 0 in shape or dtype.kind not in "biuf":
        raise InputError(f"{where}: x is {dtype} of shape {shape}. It must be numbers of shape [nodes, features]")
    width = shape[1] if len(shape) == 2 else 1
    step = chunks.rows_per_chunk(width)
    blocks = [
        Block(partial(_features, x, range(start, stop, step), width), stop - start, needs)
        for start, stop in spans(count, chunks.rows_per_task(width))
    ]
    return NodeSet(name, count, [FeatureGroup("x", width)], blocks, lambda *at: f"{where}: x{list(at)}", time=time)


def _features(x: Opener, starts: range, width: int) -> Iterator[FeatureChunk]:
    for start in starts:
        with np.errstate(over="ignore"):
            rows = x()[start : min(start + starts.step, starts.stop)].astype(np.float32)
        yield rows if isinstance(rows, csr_array) else rows.reshape(-1, width)
