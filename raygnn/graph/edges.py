"""An input's edges as a store counts them, whichever way it is built."""

from collections.abc import Iterator

import numpy as np

from raygnn.graph.adjacency import both_ways
from raygnn.graph.chunks import EdgeSet
from raygnn.graph.compiled import read_only
from raygnn.spec.errors import counted


class EdgeReader:
    """Yields sources, targets and edge ids. An edge's id is its row in the input."""

    def __init__(self, edges: EdgeSet, type_names: list[str]) -> None:
        self.source_type, self.target_type = type_names.index(edges.source_type), type_names.index(edges.target_type)
        assert self.source_type == self.target_type or not edges.undirected
        self._edges, self._rows = edges, 0
        self.unmerged = 0
        """How many edges there have been so far, if none is a repeat."""

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        for chunk in self._edges.chunks():
            source, target = (np.asarray(ends, np.int64) for ends in (chunk.source, chunk.target))
            arrays = [source, target, np.arange(self._rows, self._rows + len(source))]
            self._rows += len(source)
            self.unmerged += len(source)
            if self._edges.undirected:
                self.unmerged += int(np.count_nonzero(source != target))
                arrays = both_ways(*arrays)
            yield [read_only(array) for array in arrays]

    @property
    def rows_to_report(self) -> int | None:
        return None if self._edges.generated else self._rows


def note_merging(rows: int | None, unmerged: int, edges: int, notes: list[str]) -> None:
    if rows is not None and edges < unmerged:
        notes.append(
            f"Making the graph undirected merged repeated edges: {counted(rows, 'row')} gave "
            f"{counted(edges, 'edge')}, counting each direction."
        )
