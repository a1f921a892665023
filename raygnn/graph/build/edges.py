"""Read an input's edges into the form that a store keeps. Both the default and the hash builder use this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from raygnn.graph.compiled import read_only
from raygnn.graph.format.chunks import EdgeChunk, EdgeSet, NodeSet
from raygnn.graph.format.manifest import EdgeType
from raygnn.graph.format.schema import EdgeColumns, EdgeName
from raygnn.graph.partition.adjacency import Adjacency, EdgeSorter, both_ways
from raygnn.spec.errors import counted

COLUMN_FILES = {"time": "time", "weight": "weight", "x": "edge_attr"}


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

    @property
    def record(self) -> np.dtype | None:
        """The structured dtype of an edge's id and columns, or None if the edges have no columns."""
        fields: list[tuple[str, type] | tuple[str, type, tuple[int]]] = []
        fields += [("time", np.float64)] if self.columns.time else []
        fields += [("weight", np.float32)] if self.columns.weight else []
        fields += [("x", np.float32, (self.columns.width,))] if self.columns.width else []
        return np.dtype([("edge_id", np.int64), *fields]) if fields else None

    def counted(self, counts: list[int], cut: int) -> EdgeType:
        """Return the manifest's entry for this type, given each partition's edge count and the number of cut edges."""
        ends = self.source_type, self.target_type
        return EdgeType(self.name.relation, *ends, counts, cut, self.reverse, self.columns, self.name.table)


class EdgeReader:
    """Iterates over one edge type in chunks of [sources, targets, values], adding reverses if it is undirected.

    The values are edge ids, or `EdgeForm.record`s if the edges have columns. An edge's id is its row in the input.
    """

    def __init__(self, index: int, edge_sets: Sequence[EdgeSet], nodes: Sequence[NodeSet]) -> None:
        self._edges, self._rows = edge_sets[index], 0
        name, columns, names = self._edges.name, self._edges.columns, [each.name for each in nodes]
        source_type, target_type = names.index(name.source), names.index(name.target)
        assert source_type == target_type or not self._edges.undirected
        self._since = nodes[source_type].time
        if self._since is not None and columns.time is None:
            columns = EdgeColumns(self._since.kind, columns.weight, columns.features)
        reverse = next((at for at, each in enumerate(edge_sets) if each.name == self._edges.reverse), None)
        merges = self._edges.undirected and self._edges.columns.time is None and self._edges.repeats != "keep"
        sums = merges and self._edges.repeats == "sum" and bool(columns.weight or columns.width)
        self.form = EdgeForm(
            name, source_type, target_type, merges, index if self._edges.undirected else reverse, columns, sums
        )
        self.unmerged = 0
        """The number of edges read so far, counting each direction, before duplicates are merged."""

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        first = 0
        for chunk in self._edges.chunks():
            source, target = (np.asarray(ends, np.int64) for ends in (chunk.source, chunk.target))
            arrays = [source, target, np.arange(first, first + len(source))]
            arrays = arrays if chunk.kept is None else [array[chunk.kept] for array in arrays]
            self._rows += len(arrays[0])
            self.unmerged += len(arrays[0])
            if self._edges.undirected:
                self.unmerged += int(np.count_nonzero(arrays[0] != arrays[1]))
                arrays = both_ways(*arrays)
                if chunk.time is not None:  # A self loop is its own reverse.
                    once = (arrays[0] != arrays[1]) | (np.arange(len(arrays[0])) % 2 == 0)
                    arrays = [array[once] for array in arrays]
            if (record := self.form.record) is not None:
                arrays[2] = self._records(record, chunk, arrays[0], arrays[2], first)
            first += len(source)
            yield [read_only(array) for array in arrays]

    @property
    def rows_to_report(self) -> int | None:
        """The number of input rows for `note_merging`, or None if merged edges are not reported."""
        return None if self._edges.generated else self._rows

    def _records(
        self, dtype: np.dtype, chunk: EdgeChunk, source: np.ndarray, ids: np.ndarray, first: int
    ) -> np.ndarray:
        """Pack the edges' ids and columns. If source nodes have times, an edge's time is at least its source's."""
        records = np.empty(len(ids), dtype)
        records["edge_id"] = ids
        for name in COLUMN_FILES:
            if (values := getattr(chunk, name)) is not None:
                records[name] = values[ids - first]
        if self._since is not None:
            since = self._since.values[source]
            records["time"] = since if chunk.time is None else np.maximum(since, records["time"])
        return records


class RecordSpool:
    """A temporary file of edge records, so that the sorter has to move only each record's index.

    For edges without columns, there is no file, and their ids pass through unchanged.
    """

    def __init__(self, file: Path, record: np.dtype | None) -> None:
        self._file, self._record, self._rows = file, record, 0

    def put(self, values: np.ndarray) -> np.ndarray:
        """Append records, and return their indices."""
        if self._record is None:
            return values
        with self._file.open("ab") as file:
            file.write(values.tobytes())
        self._rows += len(values)
        return np.arange(self._rows - len(values), self._rows)

    def add_up(self, into: np.ndarray, places: np.ndarray) -> None:
        """Add the weights and features at `places` to those at `into`, one after another."""
        assert self._record is not None
        records = np.memmap(self._file, self._record, "r+")
        for name in {"weight", "x"}.intersection(self._record.names or ()):
            np.add.at(records[name], into, records[name][places])

    def take(self, places: np.ndarray) -> np.ndarray:
        if self._record is None:
            return places
        return np.memmap(self._file, self._record, "r")[places] if len(places) else np.empty(0, self._record)


def finish_sorting(sorter: EdgeSorter, form: EdgeForm, spool: RecordSpool) -> Adjacency:
    return sorter.finish("first" if form.merges else "keep", spool.add_up if form.sums else None)


def note_merging(form: EdgeForm, rows: int | None, unmerged: int, edges: int, notes: list[str]) -> None:
    """Add a note for the user if making the graph undirected merged duplicate edges."""
    if rows is not None and edges < unmerged:
        how = " The first of each was kept." * bool(form.columns.weight or form.columns.width)
        how = " Their weights and features were summed, as by PyG's ToUndirected." if form.sums else how
        notes.append(
            f"Making the graph undirected merged repeated edges: {counted(rows, 'row')} gave "
            f"{counted(edges, 'edge')}, counting each direction.{how}"
        )
