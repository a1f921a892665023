"""From a source's chunks to a store: check, sort, partition, write."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raygnn.graph.adjacency import Adjacency, EdgeSorter, both_ways
from raygnn.graph.chunks import EdgeSet, GraphInput
from raygnn.graph.compiled import kernel, mix, offsets
from raygnn.graph.edges import EdgeReader, note_merging
from raygnn.graph.features import inspect_features
from raygnn.graph.manifest import MANIFEST, Dimensions, EdgeType, Manifest
from raygnn.graph.splits import TRAIN, assign_splits
from raygnn.graph.writer import StoreWriter
from raygnn.spec.graph import Split
from raygnn.storage.folders import LocalFolder


@dataclass(frozen=True)
class _SortedEdges:
    adjacency: Adjacency
    source_type: int
    target_type: int
    symmetric: bool


def build_store(
    graph: GraphInput,
    folder: Path,
    scratch: Path,
    *,
    choose_partitions: Callable[[Dimensions], int],
    split: Split | None,
    fingerprint: str,
    feature_dtype: str = "fp32",
) -> int:
    """Fill the empty `folder`, and return the number of partitions. `scratch` is elsewhere or hidden, and stays."""
    notes = list(graph.notes)
    type_names = [nodes.name for nodes in graph.nodes]
    labelled_type = type_names.index(graph.labels.node_type)
    splits = assign_splits(graph.labels, split, notes)
    features = [inspect_features(nodes, feature_dtype, notes) for nodes in graph.nodes]
    counts = [nodes.count for nodes in graph.nodes]

    edges = [_sort_edges(edge_set, type_names, counts, scratch, notes) for edge_set in graph.edges]
    total = sum(done.adjacency.edges for done in edges)
    partitions = choose_partitions(
        Dimensions.of(list(zip(counts, features, strict=True)), total, len(graph.labels.classes))
    )
    seeds = offsets(np.array(counts))[labelled_type] + np.flatnonzero(splits == TRAIN)
    writer = StoreWriter(folder, _assign_parts(edges, counts, seeds, partitions, scratch), partitions)
    edge_types = []
    for index, (edge_set, done) in enumerate(zip(graph.edges, edges, strict=True)):
        ends = done.source_type, done.target_type
        sizes, cut = writer.write_edges(index, done.adjacency, *ends)
        edge_types.append(EdgeType(edge_set.name, *ends, sizes, cut, index if edge_set.undirected else None))

    node_types = [writer.write_nodes(index, nodes, features[index]) for index, nodes in enumerate(graph.nodes)]
    targets = writer.write_targets(labelled_type, graph.labels, splits)
    files = {name: size for name, size in sorted(LocalFolder(folder).sizes().items()) if not name.startswith(".")}
    LocalFolder(folder).write(MANIFEST, Manifest(fingerprint, node_types, edge_types, targets, files, notes).encode())
    return partitions


def _sort_edges(
    edges: EdgeSet, type_names: list[str], counts: list[int], scratch: Path, notes: list[str]
) -> _SortedEdges:
    reader = EdgeReader(edges, type_names)
    sorter, asymmetry = EdgeSorter(scratch, counts[reader.source_type], counts[reader.target_type]), 0
    for source, target, edge_id in reader:
        asymmetry += 0 if edges.undirected else int(_asymmetry(source, target))
        sorter.add(source, target, edge_id)
    adjacency = sorter.finish("first" if edges.undirected else "keep")
    note_merging(reader.rows_to_report, reader.unmerged, adjacency.edges, notes)
    symmetric = reader.source_type == reader.target_type and asymmetry % 2**64 == 0
    return _SortedEdges(adjacency, reader.source_type, reader.target_type, symmetric)


@kernel
def _asymmetry(source: np.ndarray, target: np.ndarray) -> np.uint64:
    """A checksum that sums to 0, modulo 2**64, over edges that all have their reverse."""
    total, zero = np.uint64(0), np.uint64(0)
    for edge in range(len(source)):
        total += mix(mix(zero, source[edge]), target[edge]) - mix(mix(zero, target[edge]), source[edge])
    return total


def _assign_parts(
    edges: list[_SortedEdges], counts: list[int], seeds: np.ndarray, partitions: int, scratch: Path
) -> list[np.ndarray]:
    """Partition the nodes of all types as one undirected graph. Return each type's share of the result."""
    if partitions == 1:
        return [np.zeros(count, np.int16) for count in counts]
    from raygnn.graph.partitioner.multilevel import partition

    first = offsets(np.array(counts))
    total = int(first[-1])
    balanced = np.zeros((total, 3), np.int64)
    balanced[:, 0] = 1
    for edge in edges:
        balanced[first[edge.target_type] : first[edge.target_type + 1], 1] += np.diff(edge.adjacency.indptr)
    balanced[seeds, 2] = 1

    if len(counts) == len(edges) == 1 and edges[0].symmetric:
        undirected = edges[0].adjacency
    else:
        sorter = EdgeSorter(scratch, total, total)
        for edge in edges:
            for block in edge.adjacency.blocks(values=True):
                ends = block.source + first[edge.source_type], block.target + first[edge.target_type]
                sorter.add(*both_ways(*ends, block.value))
        undirected = sorter.finish("keep")
    return np.split(partition(undirected, balanced, partitions, scratch), first[1:-1])
