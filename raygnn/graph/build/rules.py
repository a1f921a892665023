"""Fit feature scaling and imputation (each feature group's `Rule`) on the training rows, and apply it to all rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from raygnn.graph.build.scaling import MarkedRows, applied, fitted
from raygnn.graph.build.targets.rows import TargetRows
from raygnn.graph.build.targets.splits import TRAIN
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.chunks import EdgeChunk, EdgeSet, FeatureChunk, GraphInput, NodeSet
from raygnn.graph.format.schema import EdgeColumns, FeatureGroup
from raygnn.spec.errors import excerpt, listing


def with_rules(steps: Steps, graph: GraphInput, rows: TargetRows) -> tuple[GraphInput, TargetRows]:
    """Return the graph and its seeds with their node and edge features scaled and imputed.

    Rules that are already fitted, because they come from a trained model, are not fitted again.
    """
    nodes = [_of_nodes(each, at, rows) for at, each in enumerate(graph.nodes)]
    shared: dict[int, EdgeColumns] = {}
    edges = []
    for each in graph.edges:
        if id(each.columns) not in shared:  # Edge types from one table share their columns, and are fitted together.
            groups = fitted(each.columns.features, _training_edges(graph.edges, each.columns, rows))
            shared[id(each.columns)] = replace(each.columns, features=groups)
        columns = shared[id(each.columns)]
        edges.append(each.mapped(partial(_with_rules, columns.features), columns=columns))
    if (seeds := rows.targets.edges) is not None and seeds.features:
        names = [group.name for group in seeds.features]
        own = [group for group in edges[seeds.types[0]].columns.features if group.name in names]
        targets = replace(rows.targets, edges=replace(seeds, features=own))
        x = np.asarray(applied(own, rows.arrays["x"]))
        rows = replace(rows, targets=targets, arrays=rows.arrays | {"x": x})
    done = replace(graph, nodes=nodes, edges=edges)
    asked = [group.rule and group.rule.scale for group in _groups(graph)]
    pairs = zip(asked, _groups(done), strict=True)
    if scaled := [group.name for scale, group in pairs if scale == "auto" and group.rule and group.rule.scale]:
        shown = listing(map(excerpt, dict.fromkeys(scaled)), 8)
        done = replace(done, notes=[*graph.notes, f"Standardised: {shown}. scale: none keeps numbers as they are."])
    return done, rows


def _groups(graph: GraphInput) -> list[FeatureGroup]:
    of_nodes = [group for each in graph.nodes for group in each.groups]
    return of_nodes + [group for each in graph.edges for group in each.columns.features]


def _of_nodes(nodes: NodeSet, node_type: int, rows: TargetRows) -> NodeSet:
    """Fit and apply one node type's rules: on its training seeds, or on all its nodes if the type has no seeds."""
    targets = rows.targets

    def training() -> Iterator[MarkedRows]:
        counts = np.full(nodes.count, node_type not in targets.node_types)
        for name, each in (("node", targets.node_type), ("target", targets.edges and targets.edges.target_type)):
            if each == node_type:
                counts[rows.arrays[name][rows.split == TRAIN]] = True
        yield from _marked(nodes.features(), counts)

    groups = fitted(nodes.groups, training())
    return nodes.mapped(partial(applied, groups), groups=groups)


def _marked(chunks: Iterable[FeatureChunk], counts: np.ndarray) -> Iterator[MarkedRows]:
    done = 0
    for chunk in chunks:
        yield chunk, counts[done : (done := done + chunk.shape[0])]


def _training_edges(edge_sets: Sequence[EdgeSet], columns: EdgeColumns, rows: TargetRows) -> Iterator[MarkedRows]:
    """Yield the feature chunks of the edge types that share `columns`, each with a mask of the rows to fit on.

    Labelled seed edges count if they are in the training split. Other edges count unless they are held out, or later
    than every training seed.
    """
    seeds, names = rows.targets.edges, [each.name for each in edge_sets]
    latest = rows.arrays["time"][rows.split == TRAIN].max(initial=-np.inf) if "time" in rows.arrays else np.inf
    for at, edges in enumerate(edge_sets):
        if edges.columns is not columns or edges.reverse in names[:at]:
            continue
        if seeds and at in seeds.types and not rows.targets.holds_out_edges:
            counts = rows.split[rows.arrays["relation"] == seeds.types.index(at)] == TRAIN
            yield from _marked((chunk.x for chunk in edges.chunks() if chunk.x is not None), counts)
            continue
        for chunk in (each for each in edges.chunks() if each.x is not None):
            counts = np.ones(len(chunk.source), bool) if chunk.kept is None else chunk.kept
            yield np.asarray(chunk.x), counts if chunk.time is None else counts & (chunk.time <= latest)


def _with_rules(groups: list[FeatureGroup], chunk: EdgeChunk) -> EdgeChunk:
    return chunk if chunk.x is None else replace(chunk, x=np.asarray(applied(groups, chunk.x)))
