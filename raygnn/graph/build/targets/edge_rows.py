"""Read the edges that a task predicts into a table."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from raygnn.graph.build.columns.scans import Table, block_of, only
from raygnn.graph.build.targets.overlaps import Sketches, edge_blocks
from raygnn.graph.compiled import id_dtype
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.shuffle import Columns, joined
from raygnn.graph.dataflow.steps import Pieces, Steps
from raygnn.graph.dataflow.tasks import Block
from raygnn.graph.format.chunks import EdgeChunk, EdgeSet, GraphInput
from raygnn.graph.format.manifest import TargetEdges, Targets


@dataclass(frozen=True)
class EdgeRows:
    """The edges of the target types, type after type."""

    targets: Targets
    table: Table
    """`node`, `target`, `relation`, and any of `time`, `x`, `weight` and `row`."""
    pieces: Pieces
    """The files of `table`."""
    edges: list[EdgeSet]
    """All the graph's edge types. The blocks of the target types now have exactly as many rows as they say."""
    ends: list[EdgeSet]
    """The same, block for block, but the target types are read from `table` and have only their ends and times."""
    sketches: Sketches


def read_edge_rows(steps: Steps, graph: GraphInput, targets: Targets) -> EdgeRows:
    """Read the edges of the target types, and add their description to `targets`."""
    labels, names, is_link = graph.labels, [edges.name for edges in graph.edges], targets.holds_out_edges
    types = [names.index(name) for name in labels.edges]
    own, target_type = graph.edges[types[0]].columns, [each.name for each in graph.nodes].index(labels.edges[0].target)
    dtypes = {
        "node": id_dtype(graph.nodes[targets.node_type].count),
        "target": id_dtype(graph.nodes[target_type].count),
    }
    optional = {"time": own.time, "x": own.width and not is_link, "weight": own.weight and not is_link}
    dtypes |= {name: np.dtype("f4" if name == "weight" else "f8") for name, is_read in optional.items() if is_read}
    blocks = [(relation, block) for relation, at in enumerate(types) for block in edge_blocks(graph.edges[at])]
    row_bytes = 48 + 4 * own.row_bytes
    pieces = steps.run("reading the seed edges", [b.task(b.rows * row_bytes, _read, dtypes) for _, b in blocks])

    edges, ends, relations = list(graph.edges), list(graph.edges), []
    for at in types:
        edges[at], ends[at] = replace(edges[at], blocks=[]), replace(edges[at], blocks=[])
    for (relation, block), piece in zip(blocks, pieces, strict=True):
        at, rows = types[relation], len(piece["node"])
        stored: Block[EdgeChunk] = block_of(only(piece, "node", "target", "time"), 0, rows).map(_as_edges)
        edges[at] = replace(edges[at], blocks=[*edges[at].blocks, replace(block, rows=rows)])
        ends[at] = replace(ends[at], blocks=[*ends[at].blocks, stored])
        relations.append(StoredArray.full(rows, relation, np.int16))
    table = {name: StoredArray.joined([piece[name] for piece in pieces]) for name in dtypes}
    table["relation"] = StoredArray.joined(relations)
    if numbers := [piece["row"] for piece in pieces if "row" in piece]:
        table["row"] = StoredArray.joined(numbers)
    sketches, groups = Sketches(steps, ends), [] if is_link else own.features
    mirrors, symmetric = [list[int]() for _ in types], sketches.are_symmetric(types)
    described = TargetEdges(types, target_type, groups, mirrors, symmetric, labels.hard_negatives is not None)
    return EdgeRows(replace(targets, edges=described, time=own.time), table, pieces, edges, ends, sketches)


def _read(edge_chunks: Iterable[EdgeChunk], dtypes: dict[str, np.dtype]) -> Columns:
    tables = []
    for chunk in edge_chunks:
        values = {
            "node": chunk.source,
            "target": chunk.target,
            "time": chunk.time,
            "weight": chunk.weight,
            "x": chunk.x,
        }
        tables.append({name: np.asarray(values[name], dtype) for name, dtype in dtypes.items()})
        tables[-1] |= {} if chunk.row is None else {"row": np.asarray(chunk.row, np.int64)}
    return joined(tables)


def _as_edges(columns: Columns) -> EdgeChunk:
    return EdgeChunk(columns["node"], columns["target"], columns.get("time"))
