"""Fits the rules for scaling and for missing values on the training rows, and applies them to all."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from raygnn.graph.chunks import EdgeChunk, EdgeSet, FeatureChunk, GraphInput, NodeSet
from raygnn.graph.schema import EdgeColumns, FeatureGroup
from raygnn.graph.splits import TRAIN
from raygnn.graph.targets import TargetRows


def with_rules(graph: GraphInput, rows: TargetRows) -> tuple[GraphInput, TargetRows]:
    """Rules that are fitted already, by a model that was trained before, stay as they are."""
    nodes = [_of_nodes(each, at, rows) for at, each in enumerate(graph.nodes)]
    fitted: dict[int, EdgeColumns] = {}
    edges = []
    for each in graph.edges:
        if id(each.columns) not in fitted:  # The types that come from one table share them.
            groups = _fitted(each.columns.features, _training_edges(graph.edges, each.columns, rows))
            fitted[id(each.columns)] = replace(each.columns, features=groups)
        columns = fitted[id(each.columns)]
        edges.append(replace(each, columns=columns, chunks=partial(_edge_chunks, each, columns.features)))
    if (seeds := rows.targets.edges) is not None and seeds.features:
        names = [group.name for group in seeds.features]
        own = [group for group in edges[seeds.types[0]].columns.features if group.name in names]
        targets, x = (
            replace(rows.targets, edges=replace(seeds, features=own)),
            np.asarray(_applied(own, rows.arrays["x"])),
        )
        rows = replace(rows, targets=targets, arrays=rows.arrays | {"x": x})
    return replace(graph, nodes=nodes, edges=edges), rows


def _of_nodes(nodes: NodeSet, node_type: int, rows: TargetRows) -> NodeSet:
    """A type that has no seeds is fitted on all its nodes."""
    targets = rows.targets

    def training() -> Iterator[FeatureChunk]:
        counts = np.full(nodes.count, node_type not in targets.node_types)
        for name, each in (("node", targets.node_type), ("target", targets.edges and targets.edges.target_type)):
            if each == node_type:
                counts[rows.arrays[name][rows.split == TRAIN]] = True
        yield from _picked(((chunk, chunk.shape[0]) for chunk in nodes.features()), counts)

    groups = _fitted(nodes.groups, training())
    return replace(nodes, groups=groups, features=lambda: (_applied(groups, chunk) for chunk in nodes.features()))


def _picked(chunks: Iterable[tuple[FeatureChunk, int]], counts: np.ndarray) -> Iterator[FeatureChunk]:
    done = 0
    for chunk, size in chunks:
        yield chunk[np.flatnonzero(counts[done : (done := done + size)])]


def _training_edges(edge_sets: Sequence[EdgeSet], columns: EdgeColumns, rows: TargetRows) -> Iterator[FeatureChunk]:
    """Edges that are no seeds count unless they are held out, or later than every training seed."""
    seeds, names = rows.targets.edges, [each.name for each in edge_sets]
    latest = rows.arrays["time"][rows.split == TRAIN].max(initial=-np.inf) if "time" in rows.arrays else np.inf
    for at, edges in enumerate(edge_sets):
        if edges.columns is not columns or edges.reverse in names[:at]:
            continue
        if seeds and at in seeds.types and rows.targets.kind != "link":
            counts = rows.split[rows.arrays["relation"] == seeds.types.index(at)] == TRAIN
            yield from _picked(
                ((chunk.x, len(chunk.source)) for chunk in edges.chunks() if chunk.x is not None), counts
            )
            continue
        for chunk in (each for each in edges.chunks() if each.x is not None):
            counts = np.ones(len(chunk.source), bool) if chunk.kept is None else chunk.kept
            yield np.asarray(chunk.x)[counts if chunk.time is None else counts & (chunk.time <= latest)]


def _edge_chunks(edges: EdgeSet, groups: list[FeatureGroup]) -> Iterator[EdgeChunk]:
    for chunk in edges.chunks():
        yield chunk if chunk.x is None else replace(chunk, x=np.asarray(_applied(groups, chunk.x)))


def _ruled(groups: Sequence[FeatureGroup], chunk: FeatureChunk) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns that have a rule, and their values."""
    columns = np.flatnonzero(np.repeat([group.rule is not None for group in groups], [group.width for group in groups]))
    values = chunk[:, columns]
    return columns, (values.toarray() if isinstance(values, csr_array) else values).astype(np.float64)


def _logged(groups: Sequence[FeatureGroup], values: np.ndarray) -> np.ndarray:
    is_log = [group.rule.scale == "log" for group in groups if group.rule for _ in range(group.width)]
    return np.where(is_log, np.sign(values) * np.log1p(np.abs(values)), values) if any(is_log) else values


def _fitted(groups: list[FeatureGroup], chunks: Iterable[FeatureChunk]) -> list[FeatureGroup]:
    if all(group.rule is None or group.rule.shift for group in groups):
        return groups
    width = sum(group.width for group in groups if group.rule)
    (count, mean, squares), low, high = np.zeros((3, width)), np.full(width, np.inf), np.full(width, -np.inf)
    for chunk in chunks:
        values = _logged(groups, _ruled(groups, chunk)[1])
        known = np.isfinite(values)
        more = known.sum(axis=0)
        own = values.sum(axis=0, where=known) / np.maximum(more, 1)
        share = more / np.maximum(count + more, 1)
        squares += np.square(values - own).sum(axis=0, where=known) + np.square(own - mean) * count * share
        count, mean = count + more, mean + (own - mean) * share
        low = np.minimum(low, values.min(axis=0, initial=np.inf, where=known))
        high = np.maximum(high, values.max(axis=0, initial=-np.inf, where=known))
    varies, result, start = high > low, [], 0
    ways = {None: (0 * mean, 1 + 0 * mean), "minmax": (np.where(count, low, 0), 1 / np.where(varies, high - low, 1))}
    standard = mean, 1 / np.where(varies, np.sqrt(squares / np.maximum(count, 1)), 1)
    for group in groups:
        if (rule := group.rule) is not None:
            span = slice(start, start := start + group.width)
            shift, factor = (each[span].tolist() for each in ways.get(rule.scale, standard))
            fill = (
                mean[span] if rule.missing in (None, "mean") else _logged([group], np.full(group.width, rule.missing))
            )
            group = replace(group, rule=replace(rule, fill=fill.tolist(), shift=shift, factor=factor))
        result.append(group)
    return result


def _applied(groups: Sequence[FeatureGroup], chunk: FeatureChunk) -> FeatureChunk:
    if not (rules := [(group.rule, group.width) for group in groups if group.rule]):
        return chunk
    columns, values = _ruled(groups, chunk)
    fill = np.concatenate([np.full(width, np.nan) if rule.missing is None else rule.fill for rule, width in rules])
    shift, factor = np.concatenate([[rule.shift, rule.factor] for rule, _ in rules], axis=1)
    values = ((np.where(np.isnan(values), fill, _logged(groups, values)) - shift) * factor).astype(np.float32)
    if not isinstance(chunk, csr_array):
        chunk = chunk.copy()
        chunk[:, columns] = values
        return chunk
    others, width = np.setdiff1d(np.arange(chunk.shape[1]), columns), chunk.shape[1]
    rest = csr_array((np.ones(len(others), np.float32), (others, others)), shape=(width, width))
    back = csr_array(
        (np.ones(len(columns), np.float32), (np.arange(len(columns)), columns)), shape=(len(columns), width)
    )
    return chunk @ rest + csr_array(values) @ back
