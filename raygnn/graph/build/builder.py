"""The steps that build a store: choose the targets, check the features, sort the edges, partition, and write.

The driver only plans the tasks and reads their summaries. Which partition each node gets is a parameter.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raygnn.graph.build.edges import SortedEdges, read_edges
from raygnn.graph.build.features import inspect_features
from raygnn.graph.build.files import write_files
from raygnn.graph.build.numbering import number_nodes
from raygnn.graph.build.rules import with_rules
from raygnn.graph.build.targets.ages import with_age_range
from raygnn.graph.build.targets.files import target_files
from raygnn.graph.build.targets.rows import TargetRows, find_targets
from raygnn.graph.build.targets.splits import TEST, TRAIN, VAL
from raygnn.graph.build.writer import partition_edges, partition_nodes
from raygnn.graph.dataflow.adjacency import EdgeRange
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.steps import Pieces, Steps
from raygnn.graph.dataflow.tasks import task
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.chunks import EdgeSet, GraphInput
from raygnn.graph.format.dimensions import Dimensions
from raygnn.graph.format.manifest import Manifest
from raygnn.graph.format.schema import Features
from raygnn.graph.partition.structure import Partitioner, Structure, TypedEdges
from raygnn.spec.errors import InputError
from raygnn.storage.folders import Folder


@dataclass(frozen=True)
class SortedGraph:
    """A graph that has been read and checked, and is not yet partitioned."""

    graph: GraphInput
    rows: TargetRows
    features: list[Features]
    edges: list[SortedEdges]
    edge_pieces: Pieces
    time_range: list[float]

    @property
    def dimensions(self) -> Dimensions:
        nodes = [(each.name, each.count, x) for each, x in zip(self.graph.nodes, self.features, strict=True)]
        edges, targets = [(each.adjacency.edges, each.form.columns) for each in self.edges], self.rows.targets
        return Dimensions.of(nodes, edges, len(targets.classes), len(self.rows.split), bool(targets.time))


def sort_graph(
    steps: Steps,
    graph: GraphInput,
    build_config: BuildConfig,
    feature_dtype: str,
    check_size: Callable[[Dimensions], None],
) -> SortedGraph:
    """Do all the steps that do not depend on the number of partitions.

    `check_size` may refuse the graph. It is called with more and more of the graph's size, before steps that need room.
    """
    check_size(_most_dimensions(graph, [Features([], "float32", "dense", 0)] * len(graph.nodes)))
    graph, rows = with_rules(steps, *find_targets(steps, graph, build_config))
    features = inspect_features(steps, graph.nodes, feature_dtype, graph.notes)
    check_size(_most_dimensions(graph, features))
    edges, pieces = read_edges(steps, graph)
    is_open = all(each.given_undirected is None for each in graph.edges)
    if build_config.learns and not build_config.task.on_edges and is_open:
        _check_seeds_get_messages(steps, edges, rows)
    times = [time for each in edges for time in each.times]
    time_range = [min(times), max(times)] if times else []
    if graph.labels.as_of_last_edge and times:
        rows = rows.at_time(max(times), next(each.columns.time for each in graph.edges if each.columns.time))
    return SortedGraph(graph, with_age_range(steps, rows, time_range), features, edges, pieces, time_range)


def write_store(steps: Steps, done: SortedGraph, partitioner: Partitioner, partitions: int, store: Folder) -> Manifest:
    """Partition the graph and write its arrays in `store`. Return their manifest, without its fingerprint."""
    graph, rows = done.graph, done.rows
    steps.depend_on(partitions)
    if partitions == 1:
        parts = [StoredArray.full(nodes.count, 0, np.int16) for nodes in graph.nodes]
    else:
        edges = [TypedEdges(e.form.source_type, e.form.target_type, e.adjacency, e.symmetric) for e in done.edges]
        seeds = rows.targets.node_type, lambda: rows.count_by_node(steps, [TRAIN])
        parts = partitioner(steps, Structure(graph.nodes, edges, *seeds, graph.notes), partitions)
    numbered = number_nodes(steps, parts, partitions)
    edge_types, edge_files = partition_edges(steps, done.edges, numbered)
    steps.drop(done.edge_pieces)
    node_types, node_files = partition_nodes(steps, graph.nodes, done.features, numbered)
    targets, seed_files = target_files(steps, rows, numbered)
    sizes, checksums = write_files(steps, store, edge_files | node_files | seed_files)
    manifest = Manifest("", node_types, edge_types, targets, sizes, graph.notes, checksums, time_range=done.time_range)
    return replace(manifest, conventions={**graph.conventions, **_node_times(graph)})


def _node_times(graph: GraphInput) -> dict[str, Any]:
    """Record which node types have times, since a store has those only as part of the edges' and the seeds' times."""
    timed, labels = [each.name for each in graph.nodes if each.time], graph.labels
    by_source = [at for at, each in enumerate(graph.edges) if each.name.source in timed and not each.columns.time]
    seeds = labels.node_type in timed and labels.node is None and not (labels.edges or labels.as_of_last_edge)
    record = {"nodes": timed, "by_source": by_source, "seeds": seeds, "as_of_last_edge": labels.as_of_last_edge}
    return {"timed": record} if timed or labels.as_of_last_edge else {}


def _most_dimensions(graph: GraphInput, features: list[Features]) -> Dimensions:
    """Return the graph's sizes as they are if no edge is merged or held out."""
    labels, nodes = graph.labels, [(each.name, each.count, x) for each, x in zip(graph.nodes, features, strict=True)]

    def is_target(edges: EdgeSet) -> bool:
        return any(map(edges.holds, labels.edges))

    seeds = sum(block.rows for each in graph.edges if is_target(each) for block in each.blocks)
    seeds = seeds or (0 if labels.y is None else len(labels.y))
    return Dimensions.of(nodes, [(each.most_stored, each.columns) for each in graph.edges], 0, seeds, False)


def _check_seeds_get_messages(steps: Steps, edges: list[SortedEdges], rows: TargetRows) -> None:
    """Refuse a directed graph in which labelled nodes only send messages, and never receive any.

    This happens if users and items are one node type, and every edge leaves a labelled node.
    """
    node_type = rows.targets.node_type
    inbound = [each for each in edges if each.form.target_type == node_type]
    within = [each for each in inbound if each.form.source_type == node_type and not each.symmetric]
    if not within:
        return
    seeds, name = rows.count_by_node(steps, [TRAIN, VAL, TEST]), "checking the edges' direction"
    ranges = [span for each in inbound for span in each.adjacency.ranges]
    tasks = [task(16 * len(span.degree), _receives, span.degree, seeds.view(span.start, span.stop)) for span in ranges]
    if any(piece["found"] for piece in steps.run(name, tasks)):
        return
    tasks = [task(span.nbytes + seeds.nbytes, _sends, span, seeds) for each in within for span in each.adjacency.ranges]
    if any(piece["found"] for piece in steps.run(name, tasks)):
        raise InputError(
            "graph.undirected: messages go from an edge's source to its target, and no labelled node is a target, so "
            "the model would see no neighbours. Set it to true, or to false to keep the edges as they are"
        )


def _receives(degree: StoredArray, seeds: StoredArray) -> Outputs:
    return {"found": bool(degree.read()[seeds.read() > 0].any())}


def _sends(span: EdgeRange, seeds: StoredArray) -> Outputs:
    return {"found": bool(seeds.whole()[span.columns["source"].read()].any())}
