"""Turn an input's labels into the task's rows: the seed nodes or edges, each with its label and its split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from raygnn.graph.build.targets.id_keys import id_keys, text_keys
from raygnn.graph.build.targets.labelled_rows import split_labelled
from raygnn.graph.build.targets.links import LinkSplit
from raygnn.graph.build.targets.mirrors import symmetric_relations
from raygnn.graph.build.targets.splits import OTHER, TRAIN
from raygnn.graph.build.targets.withholding import withhold
from raygnn.graph.compiled import mixed
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.chunks import EdgeChunk, GraphInput, Labels, Times
from raygnn.graph.format.manifest import TargetEdges, Targets
from raygnn.graph.format.times import with_one_kind
from raygnn.spec.errors import InputError
from raygnn.spec.task import LabelType, Task


@dataclass(frozen=True)
class TargetRows:
    """The seeds of a task, in the order of the input."""

    targets: Targets
    """What the seeds are. Its `counts` are filled in once the graph is partitioned."""
    split: np.ndarray
    """Each seed's index into `SPLITS`."""
    arrays: dict[str, np.ndarray]
    """One value per seed: `node`, and any of `y`, `target`, `relation`, `time`, `x` and `row`. Nodes are input ids."""
    nodes: int
    """The number of nodes of the seeds' type."""
    hard_negatives: EdgeChunk | None = None

    def count_by_node(self, steps: Steps, splits: Sequence[int]) -> StoredArray:
        """Return, as int32, how many rows of `splits` each node of the seeds' type has."""
        counts = np.bincount(self.arrays["node"][np.isin(self.split, splits)], minlength=self.nodes)
        return StoredArray.of(counts.astype(np.int32))


def find_targets(steps: Steps, graph: GraphInput, build_config: BuildConfig) -> tuple[GraphInput, TargetRows]:
    """Return the graph as it is to be stored, and the task's rows.

    The graph gains notes for the user. It loses its held-out links, and edge features that give the label away.
    """
    graph = with_one_kind(graph)
    given = graph.labels
    read = {
        key: StoredArray.of(each).read() for key in ("y", "split", "node") if (each := getattr(given, key)) is not None
    }
    time = given.time and Times(StoredArray.of(given.time.values).read(), given.time.kind)
    graph = replace(graph, labels=replace(given, time=time, **read))
    labels, names = graph.labels, [nodes.name for nodes in graph.nodes]
    graph, node_type = replace(graph, notes=list(graph.notes)), names.index(labels.node_type)
    targets = Targets(node_type, labels.classes, {}, _label_type(build_config.task, labels))
    count = graph.nodes[node_type].count
    if labels.edges:
        targets, arrays = _edge_rows(graph, targets)
    else:
        arrays = {"node": np.arange(graph.nodes[node_type].count) if labels.node is None else labels.node}
        if labels.time is not None:
            targets, arrays["time"] = replace(targets, time=labels.time.kind), labels.time.values
    keys = partial(_row_keys, graph, targets, arrays)
    if targets.holds_out_edges:
        links = LinkSplit(graph, targets, arrays, build_config, keys)
        rows = TargetRows(links.targets, links.split, links.arrays, count, labels.hard_negatives)
        return replace(graph, edges=links.without_held_out(graph.edges)), rows
    if labels.y is None:
        graph, targets, arrays = withhold(graph, targets, arrays, None)
        return graph, TargetRows(targets, np.full(len(arrays["node"]), OTHER, np.int8), arrays, count)
    y = arrays["y"] = _transformed(labels, build_config.task.transform)
    is_known = (~np.isnan(y) if targets.has_numeric_labels else y >= 0).reshape(len(y), -1 if len(y) else 1)
    labelled = np.asarray(is_known.all(axis=1) if targets.has_numeric_labels else is_known.any(axis=1))
    split = split_labelled(graph, targets, arrays, labelled, build_config.split, keys)
    targets = replace(_with_statistics(targets, y[split == TRAIN]), transform=build_config.task.transform)
    if labels.scaled_as is not None:
        targets = replace(targets, mean=labels.scaled_as.mean, scale=labels.scaled_as.scale)
    training = np.flatnonzero(split == TRAIN) if build_config.withholds else None
    graph, targets, arrays = withhold(graph, targets, arrays, training)
    return graph, TargetRows(targets, split, arrays, count)


def _label_type(task: Task, labels: Labels) -> LabelType:
    if task.holds_out_edges:
        return "link"
    if task.has_numeric_labels:
        return "number"
    return "multilabel" if labels.y is not None and labels.y.ndim == 2 else "class"


def _row_keys(graph: GraphInput, targets: Targets, arrays: dict[str, np.ndarray]) -> np.ndarray:
    """Hash each row's ids, relation and time. Random splits sort by this key, so the order of rows is immaterial."""
    keys = id_keys(graph.nodes[targets.node_type])[arrays["node"]]
    if targets.edges is not None:
        others = id_keys(graph.nodes[targets.edges.target_type])[arrays["target"]]
        ends = (np.minimum(keys, others), np.maximum(keys, others)) if len(targets.node_types) == 1 else (keys, others)
        relations = text_keys(pa.chunked_array([[name.relation for name in graph.labels.edges]]))
        keys = mixed(mixed(relations[arrays["relation"]], ends[0]), ends[1])
    return mixed(keys, arrays["time"].view(np.int64)) if "time" in arrays else keys


def _edge_rows(graph: GraphInput, targets: Targets) -> tuple[Targets, dict[str, np.ndarray]]:
    """Read the edges of the target types into arrays, and add their description to `targets`."""
    labels, names, is_link = graph.labels, [edges.name for edges in graph.edges], targets.holds_out_edges
    types = [names.index(name) for name in labels.edges]
    sets = [graph.edges[index] for index in types]
    groups = [] if is_link else sets[0].columns.features
    dtypes = {"node": np.int64, "target": np.int64, "relation": np.int16}
    parts: dict[str, list[np.ndarray]] = {name: [np.empty(0, dtype)] for name, dtype in dtypes.items()}
    parts |= {"time": [np.empty(0)]} if sets[0].columns.time else {}
    parts |= {"x": [np.empty((0, sets[0].columns.width))]} if groups else {}
    parts |= {"weight": [np.empty(0, np.float32)]} if sets[0].columns.weight and not is_link else {}
    rows = []
    for relation, edges in enumerate(sets):
        for chunk in edges.chunks():
            values = {"node": chunk.source, "target": chunk.target, "time": chunk.time, "weight": chunk.weight}
            values["relation"] = np.full(len(chunk.source), relation, np.int16)
            values["x"] = chunk.x
            rows += [] if chunk.row is None else [chunk.row]
            for name, pieces in parts.items():
                pieces.append(np.asarray(values[name], pieces[0].dtype))
    target_type = [nodes.name for nodes in graph.nodes].index(sets[0].name.target)
    arrays = {name: np.concatenate(parts.pop(name)) for name in list(parts)}
    if rows:
        arrays["row"] = np.concatenate(rows)
    mirrors, symmetric = [list[int]() for _ in types], symmetric_relations(sets, arrays)
    described = TargetEdges(types, target_type, groups, mirrors, symmetric, labels.hard_negatives is not None)
    return replace(targets, edges=described, time=sets[0].columns.time), arrays


def _transformed(labels: Labels, transform: str | None) -> np.ndarray:
    assert labels.y is not None
    if transform is None:
        return labels.y
    if (bad := labels.y[labels.y <= (0 if transform == "log" else -1)]).size:
        remedy = "Use log1p, which takes 0" if bad.min() > -1 else "Remove task.transform"
        raise InputError(
            f"task.transform: {labels.origin} has the label {bad[0]:g}, which has no {transform}. {remedy}"
        )
    return np.asarray(getattr(np, transform)(labels.y))


def _with_statistics(targets: Targets, y: np.ndarray) -> Targets:
    """Add the statistics of the training labels: each class's share, or each number's mean and deviation."""
    if targets.kind == "class":
        return replace(targets, mean=(np.bincount(y, minlength=len(targets.classes)) / len(y)).tolist())
    if targets.kind == "multilabel":
        return replace(targets, mean=((y == 1).sum(axis=0) / np.maximum(1, (y >= 0).sum(axis=0))).tolist())
    scale = y.std(axis=0, dtype=np.float64)
    scale = np.where(scale, scale, scale.any())  # All zeros tell `Regression.check_labels` that no number varies.
    return replace(targets, mean=y.mean(axis=0, dtype=np.float64).tolist(), scale=scale.tolist())
