"""Build a store in one process: validate the input, sort the edges, partition the graph and write the arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raygnn.graph.build.edges import EdgeForm, EdgeReader, RecordSpool, finish_sorting, note_merging
from raygnn.graph.build.features import inspect_features
from raygnn.graph.build.rules import with_rules
from raygnn.graph.build.targets.rows import find_targets
from raygnn.graph.build.targets.splits import OTHER, TRAIN
from raygnn.graph.build.writer import StoreWriter
from raygnn.graph.compiled import kernel, mix, offsets
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.chunks import GraphInput
from raygnn.graph.format.dimensions import Dimensions
from raygnn.graph.format.manifest import Manifest
from raygnn.graph.format.store_files import describe_files
from raygnn.graph.partition.adjacency import Adjacency, EdgeSorter, both_ways
from raygnn.graph.partition.incremental import EarlierStore, place_new_nodes
from raygnn.spec.errors import InputError, counted


@dataclass(frozen=True)
class _SortedEdges:
    form: EdgeForm
    adjacency: Adjacency
    spool: RecordSpool
    symmetric: bool


def build_store(
    graph: GraphInput,
    folder: Path,
    scratch: Path,
    *,
    choose_partitions: Callable[[Dimensions], int],
    build_config: BuildConfig,
    fingerprint: str,
    feature_dtype: str = "fp32",
    keep: EarlierStore | None = None,
) -> Manifest:
    """Write a store's arrays in the empty `folder`, and return its manifest, which is not yet written.

    `scratch` is for temporary files, and the caller removes it. It must be outside `folder`, or hidden. With `keep`,
    nodes stay in the partitions that they have in that earlier store.
    """
    graph, rows = with_rules(*find_targets(graph, build_config))
    notes, counts = graph.notes, [nodes.count for nodes in graph.nodes]
    features = [inspect_features(nodes, feature_dtype, notes) for nodes in graph.nodes]
    edges = [_sort_edges(graph, index, scratch) for index in range(len(graph.edges))]
    if (
        build_config.learns
        and not build_config.task.on_edges
        and all(each.given_undirected is None for each in graph.edges)
    ):
        _check_seeds_get_messages(edges, rows.targets.node_type, rows.arrays["node"][rows.split != OTHER])
    node_sizes = [(nodes.name, nodes.count, x) for nodes, x in zip(graph.nodes, features, strict=True)]
    edge_sizes = [(done.adjacency.edges, done.form.columns) for done in edges]
    partitions = choose_partitions(
        Dimensions.of(node_sizes, edge_sizes, len(rows.targets.classes), len(rows.split), bool(rows.targets.time))
    )
    seeds = offsets(np.array(counts))[rows.targets.node_type] + rows.arrays["node"][rows.split == TRAIN]
    kept = None if keep is None else np.concatenate([keep.parts(nodes) for nodes in graph.nodes])
    if kept is not None:
        notes.append(
            f"{counted(int((kept >= 0).sum()), 'node')} kept their partition, and {(kept < 0).sum():,} are new."
        )
    writer = StoreWriter(folder, _assign_parts(edges, counts, seeds, partitions, kept, scratch), partitions)
    edge_types = [writer.write_edges(index, done.form, done.adjacency, done.spool) for index, done in enumerate(edges)]
    node_types = [writer.write_nodes(index, nodes, features[index]) for index, nodes in enumerate(graph.nodes)]
    targets = writer.write_targets(rows)
    files, checksums = describe_files(folder)
    return Manifest(fingerprint, node_types, edge_types, targets, files, notes, checksums)


def _sort_edges(graph: GraphInput, index: int, scratch: Path) -> _SortedEdges:
    reader = EdgeReader(index, graph.edges, graph.nodes)
    form, asymmetry = reader.form, 0
    sorter = EdgeSorter(scratch, graph.nodes[form.source_type].count, graph.nodes[form.target_type].count)
    spool = RecordSpool(scratch / f"edge-records-{index}", form.record)
    for source, target, values in reader:
        asymmetry += 0 if graph.edges[index].undirected else int(_asymmetry(source, target))
        sorter.add(source, target, spool.put(values))
    adjacency = finish_sorting(sorter, form, spool)
    note_merging(form, reader.rows_to_report, reader.unmerged, adjacency.edges, graph.notes)
    return _SortedEdges(form, adjacency, spool, form.source_type == form.target_type and asymmetry % 2**64 == 0)


def _check_seeds_get_messages(edges: list[_SortedEdges], node_type: int, seeds: np.ndarray) -> None:
    """Refuse a directed graph in which labelled nodes only send messages, and never receive any.

    This happens if users and items are one node type, and every edge leaves a labelled node.
    """
    inbound = [each for each in edges if each.form.target_type == node_type]
    if any((each.adjacency.indptr[seeds + 1] > each.adjacency.indptr[seeds]).any() for each in inbound):
        return
    within = (each.adjacency for each in inbound if each.form.source_type == node_type)
    if any(np.isin(block.source, seeds).any() for each in within for block in each.blocks(values=False)):
        raise InputError(
            "graph.undirected: messages go from an edge's source to its target, and no labelled node is a target, so "
            "the model would see no neighbours. Set it to true, or to false to keep the edges as they are"
        )


@kernel
def _asymmetry(source: np.ndarray, target: np.ndarray) -> np.uint64:
    """A checksum that sums to 0, modulo 2**64, over edges that all have their reverse."""
    total, zero = np.uint64(0), np.uint64(0)
    for edge in range(len(source)):
        total += mix(mix(zero, source[edge]), target[edge]) - mix(mix(zero, target[edge]), source[edge])
    return total


def _assign_parts(
    edges: list[_SortedEdges],
    counts: list[int],
    seeds: np.ndarray,
    partitions: int,
    kept: np.ndarray | None,
    scratch: Path,
) -> list[np.ndarray]:
    """Partition the nodes of all types as one undirected graph. Return each node's partition, by node type."""
    if partitions == 1:
        return [np.zeros(count, np.int16) for count in counts]
    from raygnn.graph.partition.multilevel import partition

    first = offsets(np.array(counts))
    total = int(first[-1])
    balanced = np.zeros((total, 3), np.int64)
    balanced[:, 0] = 1
    for edge in edges:
        balanced[first[edge.form.target_type] : first[edge.form.target_type + 1], 1] += np.diff(edge.adjacency.indptr)
    balanced[:, 2] = np.bincount(seeds, minlength=total)

    if len(counts) == len(edges) == 1 and edges[0].symmetric:
        undirected = edges[0].adjacency
    else:
        sorter = EdgeSorter(scratch, total, total)
        for edge in edges:
            for block in edge.adjacency.blocks(values=True):
                ends = block.source + first[edge.form.source_type], block.target + first[edge.form.target_type]
                sorter.add(*both_ways(*ends, block.value))
        undirected = sorter.finish("keep")
    if kept is not None:
        return np.split(place_new_nodes(undirected, kept, partitions), first[1:-1])
    return np.split(partition(undirected, balanced, partitions, scratch), first[1:-1])
