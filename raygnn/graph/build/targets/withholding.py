"""Prevent label leakage through features. Only training rows are examined.

A feature of a labelled edge that gives its label away is withheld: hidden from that seed. Any other leak, such as a
node feature that copies the label, is an error.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np
import scipy.sparse

from raygnn.graph.build.targets.leaks import SAMPLE, category_codes, copies, determines, gives_away, sample_rows
from raygnn.graph.compiled import is_among, mixed
from raygnn.graph.format.chunks import EdgeChunk, EdgeSet, FeatureChunk, GraphInput, NodeSet
from raygnn.graph.format.manifest import Targets
from raygnn.graph.format.schema import FeatureGroup
from raygnn.spec.errors import InputError, excerpt, listing

Arrays = dict[str, np.ndarray]
_Keys = Callable[[EdgeChunk], np.ndarray]

_QUICK_SAMPLE, _MOST_VALUES = 512, 2**24
_OVERRULE = "If it is truly known before the label is, set graph.withhold: false"


def withhold(
    graph: GraphInput, targets: Targets, arrays: Arrays, training: np.ndarray | None
) -> tuple[GraphInput, Targets, Arrays]:
    """Return the graph and the seeds as the model may see them. The rows `training` are searched for leaks."""
    sample: Arrays = {}
    if training is not None:
        rows = training[sample_rows(arrays["y"][training])]
        sample = {name: values[rows] for name, values in arrays.items()}
        if targets.edges is not None:
            _check_other_edges(graph, targets, sample)
        else:
            _check_node_features(graph, graph.nodes[targets.node_type], arrays["node"][training], training)
            _check_edges_of_nodes(graph, sample)
    return (graph, targets, arrays) if targets.edges is None else _without_own_columns(graph, targets, arrays, sample)


def is_cut_from(pieces: Sequence[FeatureGroup], groups: Sequence[FeatureGroup]) -> bool:
    """Tell whether a model's edge features are one array, which was cut up to withhold some of its columns."""
    is_cut = len(groups) == 1 and all(piece.name.startswith(f"{groups[0].name}[") for piece in pieces)
    return is_cut and sum(piece.width for piece in pieces) == groups[0].width


def _check_node_features(graph: GraphInput, nodes: NodeSet, node: np.ndarray, training: np.ndarray) -> None:
    """Refuse node features that copy the label.

    A quick look at the first rows clears nearly every graph, so that its features need not all be read.
    """
    assert graph.labels.y is not None
    y = graph.labels.y[training]
    widths = [group.width for group in nodes.groups]
    suspects = np.flatnonzero(np.repeat([graph.labels.withhold.get(each.name, True) for each in nodes.groups], widths))
    for size, spread in ((_QUICK_SAMPLE, False), (SAMPLE, True)):
        if not len(suspects):
            return
        rows = sample_rows(y, min(size, max(_MOST_VALUES // nodes.width, 128)), spread=spread)
        rows = rows[np.argsort(node[rows], kind="stable")]
        suspects = _copies_among(suspects, nodes.groups, _features_of(nodes, node[rows]), y[rows])
    if len(suspects):
        names = _names(nodes.groups, suspects)
        raise InputError(
            f"{graph.labels.origin}: in the training rows, the label is also among the features, as {names}. "
            f"A seed would see its own label, so leave that out of the features. {_OVERRULE}"
        )


def _copies_among(suspects: np.ndarray, groups: Sequence[FeatureGroup], x: FeatureChunk, y: np.ndarray) -> np.ndarray:
    """Return those of the columns `suspects` that copy the label.

    A numeric label may well be a function of a column of the array `x`, so there only an equal column counts.
    """
    found = suspects[copies(x[:, suspects], y)]
    if y.dtype.kind == "f" and [group.name for group in groups] == ["x"]:
        values = scipy.sparse.csr_array(x[:, found]).toarray()
        return found[np.isclose(values[:, :, None], y.reshape(len(y), 1, -1)).all(axis=0).any(axis=1)]
    for group, end in zip(groups, np.cumsum([group.width for group in groups]), strict=True):
        own = np.arange(end - group.width, end)
        if group.categories and own[0] in suspects and len(copies(category_codes(x[:, own])[:, None], y)):
            found = np.union1d(found, own)
    return found


def _features_of(nodes: NodeSet, node: np.ndarray) -> np.ndarray | scipy.sparse.csr_array:
    """Read the features of some nodes. `node` must be sorted."""
    parts, done = [], 0
    for chunk in nodes.features():
        first, last = np.searchsorted(node, [done, done + chunk.shape[0]])
        parts.append(chunk[node[first:last] - done])
        done += chunk.shape[0]
        if last == len(node):
            break
    if any(map(scipy.sparse.issparse, parts)):
        return scipy.sparse.vstack(list(map(scipy.sparse.csr_array, parts)), format="csr")
    return np.vstack(parts)


def _without_own_columns(
    graph: GraphInput, targets: Targets, arrays: Arrays, sample: Arrays
) -> tuple[GraphInput, Targets, Arrays]:
    """Hide from the seed edges those of their own columns that give the label away.

    If edges have times, such a column stays in the graph, as history for later seeds. Otherwise it is zeroed on every
    edge.
    """
    assert targets.edges is not None
    own, arrays = graph.edges[targets.edges.types[0]].columns, dict(arrays)
    y, is_label = sample.get("y"), _named_as_label(graph, own.features)
    hidden = is_label | _giving_away(graph, own.features, sample.get("x"), y)
    groups = _cut(own.features, hidden)
    by_weight = own.weight and y is not None and determines(sample["weight"], y)
    arrays.pop("weight", None)
    if (x := arrays.pop("x", None)) is not None and not hidden.all():
        arrays["x"] = x[:, ~hidden]
    starts = np.cumsum([0, *(group.width for group in groups)])
    seen = [group for group, start in zip(groups, starts, strict=False) if not hidden[start]]
    targets = replace(targets, edges=replace(targets.edges, features=seen))

    told = [_names(own.features, np.flatnonzero(hidden & ~is_label)), "the weight" * by_weight]
    if any(told):
        how = "An edge sees that only on earlier edges" if own.time else "The edges have no time, so none carries that"
        graph.notes.append(f"Withheld for giving the label away: {listing(filter(None, told))}. {how}.")
    blank = np.zeros_like(hidden) if own.time else hidden
    columns = replace(own, features=groups, weight=own.weight and not (by_weight and not own.time))
    if columns == own and not blank.any():
        return graph, targets, arrays
    edges = [
        each.mapped(partial(_blanked, blank, columns.weight), columns=columns)
        if _has_seeds_columns(graph, each)
        else each
        for each in graph.edges
    ]
    return replace(graph, edges=edges), targets, arrays


def _named_as_label(graph: GraphInput, groups: Sequence[FeatureGroup]) -> np.ndarray:
    """Return for each column whether it has the name of a label."""
    named = {name.strip().lower() for name in graph.labels.columns}
    return np.array([group.name.lower() in named for group in groups for _ in range(group.width)], bool)


def _has_seeds_columns(graph: GraphInput, edges: EdgeSet) -> bool:
    """Tell whether a type is labelled, or is a reverse or another relation of the table with the same columns."""
    first = next(each for each in graph.edges if each.name == graph.labels.edges[0])
    is_reverse = edges.name.reversed() == first.name or edges.name == first.name.reversed()
    is_of_table = bool(first.name.table) and edges.name.table in (first.name.table, first.name.reversed().table)
    return edges.columns == first.columns and (edges.name in graph.labels.edges or is_reverse or is_of_table)


def _blanked(blank: np.ndarray, keeps_weight: bool, chunk: EdgeChunk) -> EdgeChunk:
    """Return the chunk with zeros in the columns `blank`."""
    x = None if chunk.x is None else np.where(blank, 0, chunk.x)
    return replace(chunk, x=x, weight=chunk.weight if keeps_weight else None)


def _giving_away(
    graph: GraphInput, groups: Sequence[FeatureGroup], x: np.ndarray | None, y: np.ndarray | None
) -> np.ndarray:
    """Return for each column whether it gives the label away. A table's column counts as a whole."""
    found, start = [np.empty(0, bool)], 0
    for group in groups:
        span, marked = slice(start, start := start + group.width), graph.labels.withhold.get(group.name)
        if marked is not None or x is None or y is None:
            found.append(np.full(group.width, bool(marked)))
            continue
        each = np.array([gives_away(column, y) for column in x[:, span].T])
        each[copies(x[:, span], y)] = True
        if group.categories is not None:
            each |= determines(category_codes(x[:, span]), y)
        found.append(each if group.name == "edge_attr" and len(groups) == 1 else np.full(group.width, each.any()))
    return np.concatenate(found)


def _cut(groups: list[FeatureGroup], hidden: np.ndarray) -> list[FeatureGroup]:
    """Split a single group of features into runs of columns, each of which is hidden as a whole or not at all."""
    if len(groups) != 1 or hidden.all() or not hidden.any():
        return groups
    runs = [list(run) for _, run in groupby(range(len(hidden)), hidden.__getitem__)]
    return [replace(groups[0], name=f"{groups[0].name}[{run[0]}:{run[-1] + 1}]", width=len(run)) for run in runs]


def _names(groups: Sequence[FeatureGroup], columns: np.ndarray) -> str:
    starts, names = np.cumsum([0, *(group.width for group in groups)]), []
    for column, at in zip(columns.tolist(), np.searchsorted(starts, columns, "right") - 1, strict=True):
        is_whole = groups[at].width == 1 or groups[at].categories is not None
        names.append(f"column {column - starts[at]} of " * (not is_whole) + repr(excerpt(groups[at].name)))
    return listing(dict.fromkeys(names), 5) if names else ""


def _check_other_edges(graph: GraphInput, targets: Targets, sample: Arrays) -> None:
    """Refuse edge types that tell the label of a labelled pair of nodes: by their name, or by a column."""
    first, y = graph.labels.edges[0], sample["y"]
    if determines(sample["relation"], y):
        raise InputError(
            f"{graph.labels.origin}: in the training rows, an edge's relation gives its label away. Leave the relation "
            f"out, so that the edges are of one type. {_OVERRULE}"
        )
    keys, holder = mixed(mixed(0, sample["node"]), sample["target"]), np.full(len(y), -1)
    for index, edges in enumerate(graph.edges):
        if _has_seeds_columns(graph, edges) or (targets.time and edges.columns.time):
            continue
        ways = [(edges.name.source, edges.name.target), (edges.name.target, edges.name.source)]
        for is_turned in (way for way, ends in enumerate(ways) if ends == (first.source, first.target)):
            is_held = _check_matching(graph, edges, "between the same nodes", y, keys, partial(_pair_keys, is_turned))
            holder[is_held] = index
    if determines(holder, y):
        names = listing((graph.edges[index].name for index in np.unique(holder[holder >= 0])), 5)
        raise InputError(
            f"graph: in the training rows, the label of {first} follows from whether the same nodes have an edge of "
            f"{names}. Leave those edges out, or give all edges a time. {_OVERRULE}"
        )


def _check_edges_of_nodes(graph: GraphInput, sample: Arrays) -> None:
    """Refuse edges that give a node's label away.

    The label may have been taken from an edge at the label's own time, or from a column that all the node's edges have.
    """
    for edges in (each for each in graph.edges if each.name.target == graph.labels.node_type):
        time = sample.get("time") if edges.columns.time else None
        if time is not None and (edges.columns.weight or edges.columns.features):
            where, seen = "at a label's own time", edges
        elif (is_label := _named_as_label(graph, edges.columns.features)).any():
            where, seen = "of a labelled node", edges.mapped(partial(_blanked, ~is_label, False))
        else:
            continue
        for is_turned in range(1 + edges.undirected):
            keys_of = partial(_end_keys, is_turned, time is not None)
            _check_matching(graph, seen, where, sample["y"], _node_keys(sample["node"], time), keys_of)


def _pair_keys(is_turned: int, chunk: EdgeChunk) -> np.ndarray:
    first, second = (chunk.target, chunk.source) if is_turned else (chunk.source, chunk.target)
    return mixed(mixed(0, first), second)


def _end_keys(is_turned: int, with_time: bool, chunk: EdgeChunk) -> np.ndarray:
    return _node_keys(chunk.source if is_turned else chunk.target, chunk.time if with_time else None)


def _node_keys(node: np.ndarray, time: np.ndarray | None) -> np.ndarray:
    return mixed(0, node) if time is None else mixed(mixed(0, node), (time + 0.0).view(np.int64))


def _check_matching(
    graph: GraphInput, edges: EdgeSet, where: str, y: np.ndarray, keys: np.ndarray, keys_of: _Keys
) -> np.ndarray:
    """Check the columns of the edges that have the seeds' keys. Return which seeds have such an edge."""
    ordered, found, parts = np.sort(keys), [np.empty(0, np.uint64)], [np.empty((0, 1 + edges.columns.width))]
    for chunk in edges.chunks():
        hits = np.flatnonzero(is_among(own := keys_of(chunk), ordered))
        weight = np.zeros(len(hits)) if chunk.weight is None else chunk.weight[hits]
        found.append(own[hits])
        parts.append(np.column_stack([weight, *([] if chunk.x is None else [chunk.x[hits]])]))
    matched, values = np.concatenate(found), np.concatenate(parts)
    distinct = np.unique(mixed(matched, np.nansum(values, axis=1).view(np.int64)), return_index=True)[1]
    known, first, counts = np.unique(matched[distinct], return_index=True, return_counts=True)
    seeds = np.flatnonzero(is_among(keys, known[counts == 1]))  # Of edges that differ, any may be the label's.
    values = values[distinct[first[np.searchsorted(known, keys[seeds])]]]
    hidden = _giving_away(graph, edges.columns.features, values[:, 1:], y[seeds])
    if told := _names(edges.columns.features, np.flatnonzero(hidden)) or "weight" * determines(values[:, 0], y[seeds]):
        raise InputError(
            f"graph: in the training rows, {told} of the edges {edges.name} {where} gives the label away. Leave that "
            f"out, or give times by which each label is earlier than that edge. {_OVERRULE}"
        )
    return is_among(keys, known)
