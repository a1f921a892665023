"""Read an input's edges into the form that a store keeps, and sort them by target."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from raygnn.graph.compiled import id_dtype, kernel, mix, offsets, read_only
from raygnn.graph.dataflow.adjacency import Adjacency, EdgeRuns, both_ways, edge_run, sort_edges
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.shuffle import Columns, joined
from raygnn.graph.dataflow.steps import Pieces, Steps
from raygnn.graph.dataflow.tasks import Block, Task, coalesced
from raygnn.graph.format import chunks
from raygnn.graph.format.chunks import EdgeChunk, EdgeSet, GraphInput
from raygnn.graph.format.manifest import EdgeType
from raygnn.graph.format.schema import EdgeColumns, EdgeName
from raygnn.spec.errors import counted


@dataclass(frozen=True)
class EdgeForm:
    """How an edge type will be stored: everything about it that is known before its edges are read."""

    name: EdgeName
    source_type: int
    target_type: int
    merges: bool
    """Whether duplicate edges are merged into one. Edges with times never are, since each is a separate event."""
    reverse: int | None
    columns: EdgeColumns
    sums: bool = False
    """Whether a merged edge gets the sum of its duplicates' weights and features, instead of the first one's."""

    @classmethod
    def of(cls, graph: GraphInput, index: int) -> "EdgeForm":
        edges, names = graph.edges[index], [each.name for each in graph.nodes]
        name, columns = edges.name, edges.columns
        source_type, target_type = names.index(name.source), names.index(name.target)
        assert source_type == target_type or not edges.undirected
        if (since := graph.nodes[source_type].time) is not None and columns.time is None:
            columns = replace(columns, time=since.kind)
        reverse = next((at for at, each in enumerate(graph.edges) if each.name == edges.reverse), None)
        merges = edges.undirected and edges.columns.time is None and edges.repeats != "keep"
        sums = merges and edges.repeats == "sum" and bool(columns.weight or columns.width)
        return cls(name, source_type, target_type, merges, index if edges.undirected else reverse, columns, sums)

    def counted(self, counts: list[int], cut: int) -> EdgeType:
        """Return the manifest's entry for this type, given each partition's edge count and the number of cut edges."""
        ends = self.source_type, self.target_type
        return EdgeType(self.name.relation, *ends, counts, cut, self.reverse, self.columns, self.name.table)


@dataclass(frozen=True)
class SortedEdges:
    """One edge type, sorted by the targets' input ids.

    Its columns are `source`, `edge_id` (the edge's row in the input), and any of `time`, `weight`, `edge_attr` and
    `relation`.
    """

    form: EdgeForm
    adjacency: Adjacency
    symmetric: bool
    """Whether every edge has its reverse."""
    times: list[float]
    """The first and the last finite time of each block of edges that has any."""


def read_edges(steps: Steps, graph: GraphInput) -> tuple[list[SortedEdges], Pieces]:
    """Sort the edges of every type. Return them, and the pieces that hold them. Merging adds to the graph's notes."""
    forms = [EdgeForm.of(graph, index) for index in range(len(graph.edges))]
    sizes = [
        chunks.edges_per_task(edges.most_stored, form.columns) for edges, form in zip(graph.edges, forms, strict=True)
    ]
    tasks = [_reading_tasks(graph, *each) for each in zip(graph.edges, forms, sizes, strict=True)]
    runs = steps.run("reading the edges", [each for own in tasks for each in own])
    left, edge_sets = iter(runs), []
    for form, size, own in zip(forms, sizes, tasks, strict=True):
        pieces, targets = list(islice(left, len(own))), graph.nodes[form.target_type].count
        first_ids = offsets(np.array([piece["rows"] for piece in pieces]))
        edge_sets.append(EdgeRuns(pieces, targets, size, form.merges, ("weight", "edge_attr") * form.sums, first_ids))
    adjacencies, sorted_pieces = sort_edges(steps, "sorting the edges", edge_sets)
    steps.drop(runs)

    result = []
    for edges, form, each, adjacency in zip(graph.edges, forms, edge_sets, adjacencies, strict=True):
        kept, unmerged, asymmetry = (sum(p[key] for p in each.pieces) for key in ("kept", "unmerged", "asymmetry"))
        if not edges.generated and adjacency.edges < unmerged:
            graph.notes.append(_describe_merging(form, kept, adjacency.edges))
        symmetric = form.source_type == form.target_type and asymmetry % 2**64 == 0
        result.append(SortedEdges(form, adjacency, symmetric, [time for p in each.pieces for time in p["times"]]))
    return result, sorted_pieces


def _reading_tasks(graph: GraphInput, edges: EdgeSet, form: EdgeForm, size: int) -> list[Task[Outputs]]:
    sources, targets = graph.nodes[form.source_type], graph.nodes[form.target_type]
    since, ways = None if sources.time is None else StoredArray.of(sources.time.values), 1 + edges.undirected
    return [
        block.task(
            ways * block.rows * (36 + 2 * form.columns.row_bytes) + (0 if since is None else since.nbytes),
            _read_block,
            _Reader(form.columns, edges.undirected, id_dtype(sources.count), targets.count, since),
        )
        for block in coalesced(edges.blocks, size // ways) or [Block(tuple, 0)]
    ]


@dataclass(frozen=True)
class _Reader:
    columns: EdgeColumns
    undirected: bool
    source_dtype: np.dtype
    targets: int
    since: StoredArray | None
    """The times of the source nodes. An edge's time is at least its source's."""

    def columns_of(self, chunk: EdgeChunk, first: int) -> Columns:
        """Return the chunk's edges that are stored, without their reverses. `first` is the id of its first row."""
        rows, columns = len(chunk.source), self.columns
        result = {
            "source": np.asarray(chunk.source, self.source_dtype),
            "target": np.asarray(chunk.target, id_dtype(self.targets)),
            "edge_id": np.arange(first, first + rows, dtype=np.int32),
        }
        if columns.time:
            result["time"] = np.full(rows, -np.inf) if chunk.time is None else np.asarray(chunk.time, np.float64)
        if columns.weight:
            result["weight"] = np.asarray(chunk.weight if rows else (), np.float32)
        if columns.width:
            result["edge_attr"] = np.asarray(chunk.x if rows else (), np.float32).reshape(rows, columns.width)
        if columns.relations:
            result["relation"] = np.asarray(chunk.relation if rows else (), np.int16)
        return result if chunk.kept is None else {name: values[chunk.kept] for name, values in result.items()}


def _read_block(edge_chunks: Iterable[EdgeChunk], reader: _Reader) -> Outputs:
    tables, rows, has_times = [], 0, False
    for chunk in edge_chunks:
        tables.append(reader.columns_of(chunk, rows))
        rows, has_times = rows + len(chunk.source), chunk.time is not None
    columns = joined(tables or [reader.columns_of(EdgeChunk(np.empty(0), np.empty(0)), 0)])
    tables.clear()
    kept = len(columns["source"])
    counts = {"rows": rows, "kept": kept, "unmerged": kept, "asymmetry": 0}
    if reader.undirected:
        counts["unmerged"] += int(np.count_nonzero(columns["source"] != columns["target"]))
        columns = both_ways(columns)
        if has_times:  # A self loop is its own reverse.
            once = (columns["source"] != columns["target"]) | (np.arange(2 * kept) % 2 == 0)
            columns = {name: values[once] for name, values in columns.items()}
    else:
        counts["asymmetry"] = int(_asymmetry(read_only(columns["source"]), read_only(columns["target"])))
    if reader.since is not None:
        columns["time"] = np.maximum(reader.since.whole()[columns["source"]], columns["time"])
    finite = columns["time"][np.isfinite(columns["time"])] if "time" in columns else np.empty(0)
    times = [float(finite.min()), float(finite.max())] if len(finite) else []
    return {**edge_run(columns, reader.targets), **counts, "times": times}


@kernel
def _asymmetry(source: np.ndarray, target: np.ndarray) -> np.uint64:
    """A checksum that sums to 0, modulo 2**64, over edges that all have their reverse."""
    total, zero = np.uint64(0), np.uint64(0)
    for edge in range(len(source)):
        total += mix(mix(zero, source[edge]), target[edge]) - mix(mix(zero, target[edge]), source[edge])
    return total


def _describe_merging(form: EdgeForm, rows: int, edges: int) -> str:
    how = " The first of each was kept." * bool(form.columns.weight or form.columns.width)
    how = " Their weights and features were summed, as by PyG's ToUndirected." if form.sums else how
    return (
        f"Making the graph undirected merged repeated edges: {counted(rows, 'row')} gave "
        f"{counted(edges, 'edge')}, counting each direction.{how}"
    )
