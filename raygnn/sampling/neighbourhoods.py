"""Read full, unsampled neighbourhoods in batches of bounded size, for passes over the whole graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator

import numpy as np

from raygnn.graph.compiled import bounded_spans, id_dtype, offsets, ranges
from raygnn.graph.format.schema import Features
from raygnn.sampling.features.reader import FeatureReader
from raygnn.sampling.joined_ids import JoinedIds
from raygnn.sampling.partition import Partition, SampledNeighbors, SparseRows
from raygnn.sampling.samplers.base import EdgeQuery
from raygnn.sampling.view import GraphView

_BYTES_PER_EDGE, _BYTES_PER_NODE = 32, 128  # The memory that reading a batch takes.


class Neighbourhoods(ABC):
    """The in-neighbours, degrees and features of a homogeneous graph, read in batches of about `batch_bytes`."""

    weighted = False
    """Whether messages and `degrees_with_loop` use the edge weights."""
    is_spread = False
    """Whether some of the partitions belong to other machines."""
    has_all_edges = True
    """Whether the neighbours of any node can be read without the network."""
    learned_width = 0
    """How many columns at the end of `rows` are learned embeddings, which change with every step."""

    def __init__(self, nodes: int, edges: int, features: Features, batch_bytes: int, check: Callable[[], None]) -> None:
        """`check` is called before each batch."""
        self.nodes, self.edges, self.features = nodes, edges, features
        self._batch_bytes, self._check = batch_bytes, check

    @property
    def row_bytes(self) -> int:
        """The mean size of a node's features as float32."""
        return 4 * self.features.width if self.features.layout == "dense" else 8 * self.features.entries // self.nodes

    @abstractmethod
    def draw(self, nodes: np.ndarray, fan_out: int) -> SampledNeighbors:
        """Return the in-neighbours of `nodes`. `fan_out` is -1 for all of them, or 0 for only the degrees."""

    @abstractmethod
    def degrees_with_loop(self, nodes: np.ndarray) -> np.ndarray:
        """Return the in-degrees that GCN normalises by, for which each node has exactly one self loop."""

    @abstractmethod
    def rows(self, nodes: np.ndarray) -> np.ndarray | SparseRows: ...

    def learned_rows(self, nodes: np.ndarray) -> np.ndarray:
        """Return the last `learned_width` columns of `rows`."""
        return np.zeros((len(nodes), self.learned_width), np.float32)

    def has_rows(self, nodes: np.ndarray) -> np.ndarray:
        """Tell, for each node, whether `rows` can read it without the network."""
        return np.ones(len(nodes), np.bool_)

    def spans(self, count: int, bytes_each: int = _BYTES_PER_NODE) -> Iterator[slice]:
        """Yield slices of `range(count)` that each fit in a batch."""
        step = max(1, self._batch_bytes // bytes_each)
        for start in range(0, count, step):
            self._check()
            yield slice(start, min(start + step, count))

    def degrees(self, nodes: np.ndarray) -> np.ndarray:
        degree = np.empty(len(nodes), np.int64)
        for span in self.spans(len(nodes)):
            degree[span] = self.draw(nodes[span], 0).degree
        return degree

    def batches(self, nodes: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield where a batch starts in `nodes`, and its nodes' in-neighbours as `indptr` and `source`."""
        return ((first, indptr, drawn.source) for first, indptr, drawn in self.drawn_batches(nodes))

    def drawn_batches(self, nodes: np.ndarray) -> Iterator[tuple[int, np.ndarray, SampledNeighbors]]:
        """Like `batches`, but yield the whole `SampledNeighbors` in place of `source`."""
        for span in self.spans(len(nodes)):
            indptr = offsets(self.draw(nodes[span], 0).degree)
            for rows in bounded_spans(indptr, self._batch_bytes // _BYTES_PER_EDGE):
                self._check()
                own = indptr[rows.start : rows.stop + 1] - indptr[rows.start]
                yield span.start + rows.start, own, self.draw(nodes[span][rows], -1)


class StoredNeighbourhoods(Neighbourhoods):
    """The neighbourhoods of a store, read through a `GraphView`.

    Nodes are `JoinedIds`, and all edge types count as one. With several types, only the graph's structure can be read.
    """

    def __init__(
        self,
        view: GraphView,
        batch_bytes: int,
        check: Callable[[], None],
        weighted: bool = False,
        reader: FeatureReader | None = None,
    ) -> None:
        """`reader` is one of the same view, with rows in its cache."""
        self.ids, self._stored, self.weighted = JoinedIds(view.manifest), view.manifest.node_types[0].features, weighted
        super().__init__(view.manifest.nodes, view.manifest.edges, self._stored, batch_bytes, check)
        self._is_homogeneous = self.ids.types == len(view.manifest.edge_types) == 1
        self._view, self._reader = view, reader or FeatureReader(view, 0)
        self.is_spread, self.has_all_edges = len(view.owned) < view.manifest.partitions, view.has_all_edges

    def draw(self, nodes: np.ndarray, fan_out: int) -> SampledNeighbors:
        if self._is_homogeneous:
            return self._view.draw(nodes, 0, fan_out, 0, EdgeQuery() if self.weighted and fan_out else None)
        (degree, input_id), parts = np.zeros((2, len(nodes)), np.int64), []
        for node_type, positions, own in self.ids.split(nodes):
            found = self._view.start_values(own, node_type, np.int64, Partition.input_ids, node_type)()
            input_id[positions] = found * self.ids.types + node_type
            for at, source_type in self._edge_types_into(node_type):
                drawn = self._view.draw(own, at, fan_out, 0)
                parts.append((positions, degree[positions].copy(), drawn, source_type))
                degree[positions] += drawn.degree
        indptr = offsets(degree * (fan_out != 0))
        source = np.empty(indptr[-1], id_dtype(self.nodes))
        for positions, before, drawn, source_type in parts if fan_out else ():
            source[ranges(indptr[:-1][positions] + before, drawn.degree)] = self.ids.join(source_type, drawn.source)
        return SampledNeighbors(degree, input_id, source)

    def degrees_with_loop(self, nodes: np.ndarray) -> np.ndarray:
        if self.weighted:
            return self._view.start_degrees(nodes, 0, weighted=True)().sum(axis=1)
        degrees = np.ones(len(nodes), np.float32)
        for node_type, positions, own in self.ids.split(nodes):
            for at, _ in self._edge_types_into(node_type):
                degrees[positions] += self._view.start_degrees(own, at, weighted=False)()
        return degrees

    def rows(self, nodes: np.ndarray) -> np.ndarray | SparseRows:
        if self._stored.layout == "sparse":
            return self._reader.sparse(nodes, 0)
        return self._reader.as_matrix(nodes, 0)

    def has_rows(self, nodes: np.ndarray) -> np.ndarray:
        mapped, cache = self._are_in(self._view.local, nodes), self._reader.caches.get(0)
        return mapped if cache is None else mapped | (cache.slots.find(nodes) >= 0)

    def _edge_types_into(self, node_type: int) -> list[tuple[int, int]]:
        """Return the index and the source type of each edge type that leads to a node type."""
        kinds = enumerate(self._view.manifest.edge_types)
        return [(at, kind.source_type) for at, kind in kinds if kind.target_type == node_type]

    def _are_in(self, partitions: Collection[int], nodes: np.ndarray) -> np.ndarray:
        bounds = self.ids.offsets
        is_chosen = np.array([index in partitions for index in range(len(bounds) - 1)])
        return is_chosen[np.searchsorted(bounds[1:], nodes, "right")]
