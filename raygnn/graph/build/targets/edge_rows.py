"""Read the edges that a task predicts into a table."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from raygnn.graph.build.columns.scans import Table, block_of, only
from raygnn.graph.build.targets.overlaps import Sketches, edge_blocks
from raygnn.graph.compiled import id_dtype
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.shuffle import Columns, joined
from raygnn.graph.dataflow.steps import Pieces, Steps
from raygnn.graph.dataflow.tasks import Block
from raygnn.graph.format.chunks import EdgeChunk, EdgeSet, GraphInput, of_relations
from raygnn.graph.format.manifest import TargetEdges, Targets
from raygnn.graph.format.relations import Relations


@dataclass(frozen=True)
class EdgeRows:
    """The edges of the predicted relations, one relation after another."""

    targets: Targets
    table: Table
    """`node`, `target`, `relation`, and any of `time`, `x`, `weight` and `row`."""
    pieces: Pieces
    """The files of `table`."""
    edges: list[EdgeSet]
    """All the graph's edge types. The target types now have a block for each of `spans`."""
    spans: dict[int, list[tuple[int, int]]]
    """For each block of each target type, the rows of `table` that it gave."""
    relations: Relations
    """Those of `edges`, block for block. A type that is all in `table` is read from there, without its features."""
    predicted: list[int]
    """The numbers of the predicted ones among `relations`."""
    sketches: Sketches


def read_edge_rows(steps: Steps, graph: GraphInput, targets: Targets) -> EdgeRows:
    """Read the edges of the predicted relations, and add their description to `targets`."""
    labels, relations, is_link = graph.labels, Relations(graph.edges), targets.holds_out_edges
    predicted = [relations.index[name] for name in labels.edges]
    values_of, own = relations.by_type(predicted), relations.edges(predicted[0]).columns
    target_type = [each.name for each in graph.nodes].index(labels.edges[0].target)
    dtypes = {
        "node": id_dtype(graph.nodes[targets.node_type].count),
        "target": id_dtype(graph.nodes[target_type].count),
    }
    optional = {"time": own.time, "x": own.width and not is_link, "weight": own.weight and not is_link}
    dtypes |= {name: np.dtype("f4" if name == "weight" else "f8") for name, is_read in optional.items() if is_read}
    types, values = list(values_of), next(iter(values_of.values())) if own.relations else []
    numbers = np.full(len(own.relations), -1, np.int16)
    numbers[values] = np.arange(len(values))
    blocks = [(relation, block) for relation, at in enumerate(types) for block in edge_blocks(graph.edges[at])]
    row_bytes = 48 + 4 * own.row_bytes
    pieces = steps.run(
        "reading the seed edges", [b.task(b.rows * row_bytes, _read, dtypes, numbers) for _, b in blocks]
    )

    edges, ends, seed_relations, done = list(graph.edges), list(graph.edges), [], 0
    spans, is_whole = {at: list[tuple[int, int]]() for at in types}, len(values) == len(own.relations)
    for at in types:
        edges[at], ends[at] = replace(edges[at], blocks=[]), replace(edges[at], blocks=[])
    for (relation, block), piece in zip(blocks, pieces, strict=True):
        at, rows = types[relation], len(piece["node"])
        stored: Block[EdgeChunk] = block_of(only(piece, "node", "target", "time", "relation"), 0, rows).map(_as_edges)
        edges[at] = replace(edges[at], blocks=[*edges[at].blocks, replace(block, rows=rows) if is_whole else block])
        ends[at] = replace(ends[at], blocks=[*ends[at].blocks, stored if is_whole else block])
        spans[at].append((done, done := done + rows))
        seed_relations.append(piece["relation"] if own.relations else StoredArray.full(rows, relation, np.int16))
    table = {name: StoredArray.joined([piece[name] for piece in pieces]) for name in dtypes}
    table["relation"] = StoredArray.joined(seed_relations)
    if row_numbers := [piece["row"] for piece in pieces if "row" in piece]:
        table["row"] = StoredArray.joined(row_numbers)
    relations.edge_sets = ends
    sketches, groups = Sketches(steps, relations), [] if is_link else own.features
    mirrors, symmetric = [list[int]() for _ in predicted], sketches.are_symmetric(predicted)
    described = TargetEdges(types, target_type, groups, mirrors, symmetric, labels.hard_negatives is not None, values)
    targets = replace(targets, edges=described, time=own.time)
    return EdgeRows(targets, table, pieces, edges, spans, relations, predicted, sketches)


def _read(edge_chunks: Iterable[EdgeChunk], dtypes: dict[str, np.dtype], numbers: np.ndarray) -> Columns:
    """`numbers` has, for each value of a relation column, its place among the predicted relations, or -1."""
    tables = []
    for chunk in map(partial(of_relations, numbers >= 0), edge_chunks):
        values = {
            "node": chunk.source,
            "target": chunk.target,
            "time": chunk.time,
            "weight": chunk.weight,
            "x": chunk.x,
        }
        tables.append({name: np.asarray(values[name], dtype) for name, dtype in dtypes.items()})
        tables[-1] |= {} if chunk.row is None else {"row": np.asarray(chunk.row, np.int64)}
        tables[-1] |= {} if chunk.relation is None else {"relation": numbers[chunk.relation]}
    return joined(tables)


def _as_edges(columns: Columns) -> EdgeChunk:
    return EdgeChunk(columns["node"], columns["target"], columns.get("time"), relation=columns.get("relation"))
