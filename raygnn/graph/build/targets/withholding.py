"""Prevent label leakage through features. Only training rows are examined.

A feature of a labelled edge that gives its label away is withheld: hidden from that seed. Any other leak, such as a
node feature that copies the label, is an error.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np
import scipy.sparse

from raygnn.graph.build.columns.scans import Table, only, scan
from raygnn.graph.build.targets.labels import TrainingRows
from raygnn.graph.build.targets.leaks import SAMPLE, category_codes, copies, determines, gives_away
from raygnn.graph.build.targets.lookups import EdgeSearch, FoundEdges, features_of, find_edges
from raygnn.graph.build.targets.overlaps import pair_keys
from raygnn.graph.compiled import mixed
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.shuffle import Columns
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.chunks import EdgeChunk, EdgeSet, FeatureChunk, GraphInput, NodeSet
from raygnn.graph.format.manifest import Targets
from raygnn.graph.format.relations import Relations
from raygnn.graph.format.schema import FeatureGroup
from raygnn.spec.errors import InputError, excerpt, listing

_QUICK_SAMPLE, _MOST_VALUES = 512, 2**24
_OVERRULE = "If it is truly known before the label is, set graph.withhold: false"


def withhold(
    steps: Steps, graph: GraphInput, targets: Targets, arrays: Table, training: TrainingRows | None
) -> tuple[GraphInput, Targets, Table]:
    """Return the graph and the seeds as the model may see them. Samples of `training` are searched for leaks."""
    if targets.edges is None:
        if training is not None:
            _check_node_features(steps, graph, graph.nodes[targets.node_type], training)
            _check_edges_of_nodes(steps, graph, targets, training)
        return graph, targets, arrays
    sample = {} if training is None else training.sample(SAMPLE)
    if sample:
        _check_other_edges(steps, graph, targets, sample)
    return _without_own_columns(steps, graph, targets, arrays, sample)


def is_cut_from(pieces: Sequence[FeatureGroup], groups: Sequence[FeatureGroup]) -> bool:
    """Tell whether a model's edge features are one array, which was cut up to withhold some of its columns."""
    is_cut = len(groups) == 1 and all(piece.name.startswith(f"{groups[0].name}[") for piece in pieces)
    return is_cut and sum(piece.width for piece in pieces) == groups[0].width


def _check_node_features(steps: Steps, graph: GraphInput, nodes: NodeSet, training: TrainingRows) -> None:
    """Refuse node features that copy the label.

    A quick look at the first rows clears nearly every graph, so that its features need not all be read.
    """
    widths = [group.width for group in nodes.groups]
    suspects = np.flatnonzero(np.repeat([graph.labels.withhold.get(each.name, True) for each in nodes.groups], widths))
    for size, spread in ((_QUICK_SAMPLE, False), (SAMPLE, True)):
        if not len(suspects):
            return
        sample = training.sample(min(size, max(_MOST_VALUES // nodes.width, 128)), spread=spread)
        order = np.argsort(sample["node"], kind="stable")
        x = features_of(steps, nodes, sample["node"][order])
        suspects = _copies_among(suspects, nodes.groups, x, sample["given"][order])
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


def _without_own_columns(
    steps: Steps, graph: GraphInput, targets: Targets, arrays: Table, sample: Columns
) -> tuple[GraphInput, Targets, Table]:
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
    if hidden.all():
        arrays.pop("x", None)
    elif hidden.any():
        pieces = scan(steps, "withholding features", only(arrays, "x"), 2 * arrays["x"].row_bytes, _shown, ~hidden)
        arrays["x"] = StoredArray.joined([piece["x"] for piece in pieces])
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
        each.mapped(
            partial(_blanked, blank, columns.weight), columns=replace(columns, relations=each.columns.relations)
        )
        if _has_seeds_columns(graph, each)
        else each
        for each in graph.edges
    ]
    return replace(graph, edges=edges), targets, arrays


def _shown(columns: Columns, shown: np.ndarray) -> Columns:
    return {"x": columns["x"][:, shown]}


def _named_as_label(graph: GraphInput, groups: Sequence[FeatureGroup]) -> np.ndarray:
    """Return for each column whether it has the name of a label."""
    named = {name.strip().lower() for name in graph.labels.columns}
    return np.array([group.name.lower() in named for group in groups for _ in range(group.width)], bool)


def _has_seeds_columns(graph: GraphInput, edges: EdgeSet) -> bool:
    """Tell whether a type is labelled, or is a reverse or another relation of the table with the same columns."""
    first = next(each for each in graph.edges if each.holds(graph.labels.edges[0]))
    is_reverse = edges.name.reversed() == first.name or edges.name == first.name.reversed()
    is_of_table = bool(first.name.table) and edges.name.table in (first.name.table, first.name.reversed().table)
    is_alike = replace(edges.columns, relations=first.columns.relations) == first.columns
    return is_alike and (edges.name == first.name or edges.name in graph.labels.edges or is_reverse or is_of_table)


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


def _check_other_edges(steps: Steps, graph: GraphInput, targets: Targets, sample: Columns) -> None:
    """Refuse edge types that tell the label of a labelled pair of nodes: by their name, or by a column."""
    first, y = graph.labels.edges[0], sample["y"]
    if determines(sample["relation"], y):
        raise InputError(
            f"{graph.labels.origin}: in the training rows, an edge's relation gives its label away. Leave the relation "
            f"out, so that the edges are of one type. {_OVERRULE}"
        )
    keys, holder, searches = pair_keys(sample["node"], sample["target"]), np.full(len(y), -1), []
    for edges in graph.edges:
        if _has_seeds_columns(graph, edges) or (targets.time and edges.columns.time):
            continue
        ways = [(edges.name.source, edges.name.target), (edges.name.target, edges.name.source)]
        for is_turned in (way for way, ends in enumerate(ways) if ends == (first.source, first.target)):
            searches.append(EdgeSearch(edges, keys, partial(_pair_keys, is_turned)))
    relations = Relations(graph.edges)
    for at, found in find_edges(steps, searches):
        _check_matching(graph, searches[at].edges, "between the same nodes", y, found)
        holder[found.has_any] = np.maximum(holder[found.has_any], relations.index[found.name])
    if determines(holder, y):
        names = listing((relations.names[index] for index in np.unique(holder[holder >= 0])), 5)
        raise InputError(
            f"graph: in the training rows, the label of {first} follows from whether the same nodes have an edge of "
            f"{names}. Leave those edges out, or give all edges a time. {_OVERRULE}"
        )


def _check_edges_of_nodes(steps: Steps, graph: GraphInput, targets: Targets, training: TrainingRows) -> None:
    """Refuse edges that give a node's label away.

    The label may have been taken from an edge at the label's own time, or from a column that all the node's edges have.
    """
    suspects = []
    for edges in (each for each in graph.edges if each.name.target == graph.labels.node_type):
        is_timed = bool(targets.time and edges.columns.time)
        if is_timed and (edges.columns.weight or edges.columns.features):
            where, seen = "at a label's own time", edges
        elif (is_label := _named_as_label(graph, edges.columns.features)).any():
            where, seen = "of a labelled node", edges.mapped(partial(_blanked, ~is_label, False))
        else:
            continue
        suspects += [(where, seen, is_turned, is_timed) for is_turned in range(1 + edges.undirected)]
    if not suspects:
        return
    sample = training.sample(SAMPLE)
    searches = [
        EdgeSearch(seen, _node_keys(sample["node"], sample["time"] if timed else None), partial(_end_keys, way, timed))
        for _, seen, way, timed in suspects
    ]
    for at, found in find_edges(steps, searches):
        _check_matching(graph, searches[at].edges, suspects[at][0], sample["y"], found)


def _pair_keys(is_turned: int, chunk: EdgeChunk) -> np.ndarray:
    return pair_keys(chunk.target, chunk.source) if is_turned else pair_keys(chunk.source, chunk.target)


def _end_keys(is_turned: int, with_time: bool, chunk: EdgeChunk) -> np.ndarray:
    return _node_keys(chunk.source if is_turned else chunk.target, chunk.time if with_time else None)


def _node_keys(node: np.ndarray, time: np.ndarray | None) -> np.ndarray:
    return mixed(0, node) if time is None else mixed(mixed(0, node), (time + 0.0).view(np.int64))


def _check_matching(graph: GraphInput, edges: EdgeSet, where: str, y: np.ndarray, found: FoundEdges) -> None:
    """Check the columns of the edges that were found for the seeds. Of edges that differ, any may be the label's."""
    seeds, values = found.agreeing, found.values
    hidden = _giving_away(graph, edges.columns.features, values[:, 1:], y[seeds])
    if told := _names(edges.columns.features, np.flatnonzero(hidden)) or "weight" * determines(values[:, 0], y[seeds]):
        raise InputError(
            f"graph: in the training rows, {told} of the edges {found.name} {where} gives the label away. Leave that "
            f"out, or give times by which each label is earlier than that edge. {_OVERRULE}"
        )
