"""Turn an input's labels into the task's rows: the seed nodes or edges, each with its label and its split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from raygnn.graph.build.columns.scans import Table, column, row_count, scan
from raygnn.graph.build.targets.edge_rows import read_edge_rows
from raygnn.graph.build.targets.horizon import within_horizon
from raygnn.graph.build.targets.labelled_rows import split_labelled
from raygnn.graph.build.targets.labels import TrainingRows, read_labels
from raygnn.graph.build.targets.links import LinkSplit
from raygnn.graph.build.targets.splits import OTHER, times_of
from raygnn.graph.build.targets.withholding import withhold
from raygnn.graph.build.time_kinds import with_one_kind
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.shuffle import Columns, Runs, Selection, run_of
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import spans, task
from raygnn.graph.format import chunks
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.chunks import Array, GraphInput, Labels
from raygnn.graph.format.manifest import SPLITS, Targets
from raygnn.graph.format.schema import TimeKind
from raygnn.spec.fields import duration
from raygnn.spec.task import LabelType, Task

_COUNTING = "counting each node's seeds"


@dataclass(frozen=True)
class TargetRows:
    """The seeds of a task, in the order of the input."""

    targets: Targets
    """What the seeds are. Its `counts` are filled in once the graph is partitioned."""
    split: StoredArray
    """Each seed's index into `SPLITS`."""
    arrays: Table
    """One value per seed: `node`, and any of `y`, `target`, `relation`, `time`, `x` and `row`. Nodes are input ids."""
    nodes: int
    """The number of nodes of the seeds' type."""
    hard_negatives: tuple[Array, Array] | None = None
    are_the_nodes: bool = False
    """Whether there is one row for each node, in the nodes' order."""
    spans: Mapping[int, Sequence[tuple[int, int]]] = field(default_factory=dict)
    """If the seeds are labelled edges: `EdgeRows.spans`."""

    def at_time(self, time: float, kind: TimeKind | None) -> "TargetRows":
        arrays = {**self.arrays, "time": StoredArray.full(len(self.split), time, np.float64)}
        return replace(self, targets=replace(self.targets, time=kind), arrays=arrays)

    def count_by_node(self, steps: Steps, splits: Sequence[int]) -> StoredArray:
        """Return, as int32, how many rows of `splits` each node of the seeds' type has."""
        if self.are_the_nodes:
            return self.mask(splits).astype(np.int32)
        return count_nodes(steps, self.arrays["node"], self.mask(splits), self.nodes)

    def mask(self, splits: Sequence[int]) -> StoredArray:
        """Return which rows are in one of `splits`."""
        return self.split.map(partial(np.take, np.isin(np.arange(len(SPLITS)), splits)), bool)


def find_targets(steps: Steps, graph: GraphInput, build_config: BuildConfig) -> tuple[GraphInput, TargetRows]:
    """Return the graph as it is to be stored, and the task's rows.

    The graph gains notes for the user. It loses its held-out links, and edge features that give the label away.
    """
    graph = with_one_kind(graph)
    labels, node_type = graph.labels, [nodes.name for nodes in graph.nodes].index(graph.labels.node_type)
    graph, count = replace(graph, notes=list(graph.notes)), graph.nodes[node_type].count
    targets = Targets(node_type, labels.classes, {}, _label_type(build_config.task, labels))
    if labels.edges:
        edges = read_edge_rows(steps, graph, targets)
        graph, targets, arrays = replace(graph, edges=edges.edges), edges.targets, dict(edges.table)
        if targets.holds_out_edges:
            links = LinkSplit(steps, graph, edges, build_config)
            graph = replace(graph, edges=links.without_held_out())
            steps.drop(edges.pieces)
            return graph, TargetRows(links.targets, links.split, links.table, count, labels.hard_negatives)
    else:
        arrays = {"node": StoredArray.arange(count) if labels.node is None else StoredArray.of(labels.node)}
        if labels.time is not None:
            targets, arrays["time"] = replace(targets, time=labels.time.kind), StoredArray.of(labels.time.values)
            targets = replace(targets, has_label_times=labels.node is not None)
    split, training = StoredArray.full(row_count(arrays), OTHER, np.int8), None
    if labels.y is not None:
        targets = replace(targets, transform=build_config.task.transform)
        arrays["y"], labelled = read_labels(steps, StoredArray.of(labels.y), targets, labels.origin)
        split = split_labelled(steps, graph, targets, arrays, labelled, build_config.split)
        if build_config.task.labels and (horizon := build_config.task.labels.horizon):
            split = within_horizon(steps, split, times_of(targets, arrays), horizon, build_config.split, graph.notes)
            targets = replace(targets, horizon=duration(horizon))
        targets = replace(targets, frozen_at=list(labels.frozen_at))
        training = TrainingRows(steps, targets, arrays | {"given": StoredArray.of(labels.y)}, split)
        targets = training.with_statistics()
        if labels.scaled_as is not None:
            targets = replace(targets, mean=labels.scaled_as.mean, scale=labels.scaled_as.scale)
    graph, targets, arrays = withhold(steps, graph, targets, arrays, training if build_config.withholds else None)
    if labels.edges:
        return graph, TargetRows(targets, split, arrays, count, spans=edges.spans)
    return graph, TargetRows(targets, split, arrays, count, are_the_nodes=labels.node is None)


def count_nodes(steps: Steps, node: StoredArray, counts: StoredArray, nodes: int) -> StoredArray:
    """Return, as int32, how often each of `nodes` nodes is in `node`, in the rows of the mask `counts`."""
    size = chunks.nodes_per_task()
    cuts = spans(nodes, size)
    pieces = scan(steps, _COUNTING, {"node": node, "counts": counts}, 32, _by_range, size, len(cuts))
    runs = Runs(pieces)
    parts = [(runs.select(at, at + 1), stop - start) for at, (start, stop) in enumerate(cuts)]
    tasks = [task(12 * (rows + min(size, len(part))), _count, part, rows, size) for part, rows in parts]
    counted = steps.run(_COUNTING, tasks)
    steps.drop(pieces)
    return column(counted, "count")


def _by_range(columns: Columns, size: int, ranges: int) -> Columns:
    bucket, within = np.divmod(columns["node"][columns["counts"]], size)
    return run_of(bucket, ranges, {"node": within.astype(np.int32, copy=False)})


def _count(part: Selection, nodes: int, at_once: int) -> Columns:
    count = np.zeros(nodes, np.int32)
    for node in part.column("node").chunks(at_once):
        count += np.bincount(node, minlength=nodes)
    return {"count": count}


def _label_type(task: Task, labels: Labels) -> LabelType:
    if task.holds_out_edges:
        return "link"
    if task.has_numeric_labels:
        return "number"
    return "multilabel" if labels.y is not None and labels.y.ndim == 2 else "class"
