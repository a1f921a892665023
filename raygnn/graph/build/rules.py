"""Fit feature scaling and imputation (each feature group's `Rule`) on the training rows, and apply it to all rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice

import numpy as np

from raygnn.graph.build.columns.scans import column, only, scan
from raygnn.graph.build.scaling import MarkedRows, applied, fitted, needs_fitting, summarise
from raygnn.graph.build.targets.rows import TargetRows, count_nodes
from raygnn.graph.build.targets.splits import TRAIN, time_limits
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.shuffle import Columns
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Task
from raygnn.graph.format import chunks
from raygnn.graph.format.chunks import EdgeChunk, EdgeSet, FeatureChunk, GraphInput, NodeSet, of_relations
from raygnn.graph.format.schema import FeatureGroup
from raygnn.spec.errors import excerpt, listing

_WORK_BYTES = 40  # What fitting or applying a rule takes for each value of a chunk.


def with_rules(steps: Steps, graph: GraphInput, rows: TargetRows) -> tuple[GraphInput, TargetRows]:
    """Return the graph and its seeds with their node and edge features scaled and imputed.

    Rules that are already fitted, because they come from a trained model, are not fitted again.
    """
    # Types from one table share their list of features, and are fitted together.
    shared = {id(each.columns.features): each.columns.features for each in graph.edges}
    latest = cache(lambda: time_limits(steps, rows.arrays["time"], rows.split)[0] if "time" in rows.arrays else np.inf)
    tasks = [_node_tasks(steps, each, at, rows, latest) for at, each in enumerate(graph.nodes)]
    tasks += [_edge_tasks(graph.edges, each, rows, latest) for each in shared.values()]
    left = iter(steps.run("fitting the scaling", [each for own in tasks for each in own]) if any(tasks) else ())
    unfitted = [each.groups for each in graph.nodes] + list(shared.values())
    groups = (
        fitted(each, (piece["summary"].read() for piece in islice(left, len(own))))
        for each, own in zip(unfitted, tasks, strict=True)
    )
    nodes = [_scaled_nodes(each, next(groups)) for each in graph.nodes]
    shared = {key: next(groups) for key in shared}
    edges = [_scaled_edges(each, shared[id(each.columns.features)]) for each in graph.edges]
    if (seeds := rows.targets.edges) is not None and seeds.features:
        names = [group.name for group in seeds.features]
        own = [group for group in edges[seeds.types[0]].columns.features if group.name in names]
        targets, x = replace(rows.targets, edges=replace(seeds, features=own)), rows.arrays["x"]
        if _has_rules(own):
            x = column(scan(steps, "scaling the seeds", only(rows.arrays, "x"), 5 * x.row_bytes, _of_seeds, own), "x")
        rows = replace(rows, targets=targets, arrays=rows.arrays | {"x": x.astype(np.float32)})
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


def _has_rules(groups: Sequence[FeatureGroup]) -> bool:
    return any(group.rule for group in groups)


def _work_bytes(groups: Sequence[FeatureGroup], rows: int) -> int:
    """Return the memory that the groups' rules take for one chunk of a block of `rows` rows."""
    rows = min(rows, chunks.rows_per_chunk(sum(group.width for group in groups)))
    return rows * sum((_WORK_BYTES if group.rule else 4) * group.width for group in groups)


def _scaled_nodes(nodes: NodeSet, groups: list[FeatureGroup]) -> NodeSet:
    blocks = nodes.blocks
    if _has_rules(groups):
        blocks = [block.map(partial(applied, groups), _work_bytes(groups, block.rows)) for block in blocks]
    return replace(nodes, groups=groups, blocks=blocks)


def _scaled_edges(edges: EdgeSet, groups: list[FeatureGroup]) -> EdgeSet:
    blocks = edges.blocks
    if _has_rules(groups):
        blocks = [block.map(partial(_with_rules, groups), _work_bytes(groups, block.rows)) for block in blocks]
    return replace(edges, columns=replace(edges.columns, features=groups), blocks=blocks)


def _node_tasks(
    steps: Steps, nodes: NodeSet, node_type: int, rows: TargetRows, latest: Callable[[], float]
) -> list[Task[Outputs]]:
    """Return the tasks that fit a type's rules on its training seeds.

    If the type has no seeds, all its nodes count, unless they are later than the `latest` training seed.
    """
    if not needs_fitting(nodes.groups):
        return []
    targets, counts = rows.targets, []
    if node_type == targets.node_type:
        counts.append(rows.count_by_node(steps, [TRAIN]))
    if targets.edges and node_type == targets.edges.target_type:
        counts.append(count_nodes(steps, rows.arrays["target"], rows.mask([TRAIN]), nodes.count))
    if not counts and nodes.time is not None:
        counts.append(StoredArray.of(nodes.time.values).map(partial(np.greater_equal, latest()), bool))
    counts = counts or [StoredArray.full(nodes.count, True, bool)]
    return [
        block.task(
            _work_bytes(nodes.groups, block.rows) + 16 * block.rows,
            _of_counted_rows,
            nodes.groups,
            [each.view(start, start + block.rows) for each in counts],
        )
        for start, block in nodes.placed()
    ]


def _edge_tasks(
    edge_sets: Sequence[EdgeSet], groups: list[FeatureGroup], rows: TargetRows, latest: Callable[[], float]
) -> list[Task[Outputs]]:
    """Return the tasks that fit the rules of the edge types that share the list `groups`.

    Labelled seed edges count if they are in the training split. Other edges count unless they are held out, or later
    than the `latest` training seed.
    """
    if not needs_fitting(groups):
        return []
    seeds, names, tasks = rows.targets.edges, [each.name for each in edge_sets], []
    for at, edges in enumerate(edge_sets):
        if edges.columns.features is not groups or edges.reverse in names[:at]:
            continue
        is_seed = np.full(len(edges.columns.relations) or 1, at in rows.spans)
        if seeds and seeds.relations:
            is_seed &= np.isin(np.arange(len(is_seed)), seeds.relations)
        for number, block in enumerate(edges.blocks):
            memory = _work_bytes(groups, block.rows) + 16 * block.rows
            if is_seed.any():
                counts = rows.mask([TRAIN]).view(*rows.spans[at][number])
                own = block.map(partial(of_relations, is_seed)).map(lambda chunk: chunk.x)
                tasks.append(own.task(memory, _of_counted_rows, groups, [counts]))
            if not is_seed.all():
                others = block.map(partial(of_relations, ~is_seed))
                tasks.append(others.task(memory, _of_earlier_edges, groups, latest()))
    return tasks


def _of_counted_rows(
    feature_chunks: Iterable[FeatureChunk], groups: list[FeatureGroup], counts: Sequence[StoredArray]
) -> Outputs:
    """Summarise a block whose training rows are those that are not 0 in some of `counts`."""

    def marked() -> Iterator[MarkedRows]:
        is_training, done = np.any([each.read() for each in counts], axis=0), 0
        for chunk in feature_chunks:
            yield chunk, is_training[done : (done := done + chunk.shape[0])]

    return {"summary": summarise(marked(), groups)}


def _of_earlier_edges(edge_chunks: Iterable[EdgeChunk], groups: list[FeatureGroup], latest: float) -> Outputs:
    def marked() -> Iterator[MarkedRows]:
        for chunk in (each for each in edge_chunks if each.x is not None):
            counts = np.ones(len(chunk.source), bool) if chunk.kept is None else chunk.kept
            counts = counts if chunk.held_out is None else counts & ~chunk.held_out
            yield np.asarray(chunk.x), counts if chunk.time is None else counts & (chunk.time <= latest)

    return {"summary": summarise(marked(), groups)}


def _of_seeds(columns: Columns, groups: list[FeatureGroup]) -> Columns:
    return {"x": np.asarray(applied(groups, columns["x"]))}


def _with_rules(groups: list[FeatureGroup], chunk: EdgeChunk) -> EdgeChunk:
    return chunk if chunk.x is None else replace(chunk, x=np.asarray(applied(groups, chunk.x)))
