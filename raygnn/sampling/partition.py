"""Sampling and feature lookups within one partition. All node arguments are global ids that it owns."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from raygnn.graph.compiled import mixed, ranges
from raygnn.graph.format.manifest import KNOWN_LINKS, Manifest, edge_file, node_file
from raygnn.graph.format.pairs import PairCoding
from raygnn.sampling import constrained, kernels
from raygnn.sampling.edge_index import EdgeIndex
from raygnn.sampling.hubs import SORTED_DEGREE
from raygnn.sampling.known_links import KnownLinks, links_between
from raygnn.sampling.rows import addresses, copy_rows, stored
from raygnn.sampling.samplers.base import EdgeQuery
from raygnn.sampling.source_ids import SourceIds
from raygnn.storage.local_copy import LocalArrays
from raygnn.storage.npy import in_windows, release_pages, rows_in_a_window, take_in_windows

_EDGE_ARRAYS = "source", "time", "weight", "edge_attr", "relation"


@dataclass(frozen=True)
class SampledNeighbors:
    """The sampled in-neighbours of some nodes. `source` and the edges' columns list them node after node."""

    degree: np.ndarray
    """The number of each node's in-edges that could have been sampled."""
    input_id: np.ndarray
    """The input ids of the nodes themselves, not of their neighbours."""
    source: np.ndarray
    taken: np.ndarray | None = None
    """The number of edges sampled for each node. None if that follows from the degree and the fan-out."""
    attr: np.ndarray | None = None
    weight: np.ndarray | None = None
    time: np.ndarray | None = None
    relation: np.ndarray | None = None

    def sizes(self, fan_out: int) -> np.ndarray:
        return kernels.sample_sizes(self.degree, fan_out) if self.taken is None else self.taken


@dataclass(frozen=True)
class SparseRows:
    """Sparse feature rows: each row's number of entries, and the entries' columns and values, row after row."""

    lengths: np.ndarray
    column: np.ndarray
    value: np.ndarray


class Partition:
    """One partition's memory-mapped arrays. A `GraphView` calls these methods, in this process or remotely."""

    def __init__(
        self, manifest: Manifest, index: int, arrays: LocalArrays, source_ids: SourceIds, features_on_disk: bool = False
    ) -> None:
        """`arrays` may leave out the features and the known links, for a copy that is only sampled from."""
        self._features_on_disk = features_on_disk
        self._manifest, self._index = manifest, index
        self._arrays = {name: arrays.map(name) for name in manifest.partition_files(index) if name in arrays.places}
        self._source_ids, self._indexes = source_ids, dict[int, EdgeIndex]()
        self._hub_sums: dict[tuple[int, int], np.ndarray] = {}  # `weighted_degrees` of hubs that see all their edges

    def draw(self, nodes: np.ndarray, edge_type: int, fan_out: int, key: int) -> SampledNeighbors:
        """Sample up to `fan_out` in-neighbours of each node uniformly. This fast path returns no edge columns."""
        starts, degree, input_id = self._look_up(nodes, edge_type)
        source = kernels.draw(self._edge_array(edge_type, "source"), starts, degree, input_id, fan_out, key)
        return SampledNeighbors(degree, input_id, source)

    def choose(
        self,
        nodes: np.ndarray,
        edge_type: int,
        fan_out: int,
        key: int,
        query: EdgeQuery,
        before: np.ndarray | None = None,
    ) -> SampledNeighbors:
        """Sample with the sampler of `query`, and return the edges' features, weights and relations too.

        Only edges that are not hidden, and are earlier than their target's `before`, can be sampled.
        """
        columns = self._manifest.edge_types[edge_type].columns
        starts, degree, input_id = self._look_up(nodes, edge_type)
        rows, streams = self._visible(nodes, edge_type, starts, degree, query, before), input_id
        if before is not None:  # Seed by times, not ids: adding later edges may renumber the nodes.
            streams = mixed(before.view(np.int64), rows.sizes)
            if columns.time and degree.any():
                latest = self._edge_array(edge_type, "time")[np.maximum(starts + rows.sizes - 1, 0)]
                streams = mixed(streams, latest.view(np.int64))
        kernels.compile_sampler(query.sampler)
        degree, taken, picks, weight = query.sampler.choose(rows, self._weight(edge_type), streams, fan_out, key)
        attr = self._edge_array(edge_type, "edge_attr")[picks] if columns.width else None
        time = self._edge_array(edge_type, "time")[picks] if columns.time and query.returns_times else None
        relation = rows.relation[picks] if columns.relations else None
        return SampledNeighbors(
            degree, input_id, rows.source[picks], taken, attr, weight if columns.weight else None, time, relation
        )

    def degrees(
        self, nodes: np.ndarray, edge_type: int, query: EdgeQuery | None = None, before: np.ndarray | None = None
    ) -> np.ndarray:
        """Return in-degrees without self loops. With a `query`, count only edges that `choose` could sample."""
        node_type = self._manifest.edge_types[edge_type].target_type
        plain = self._edge_array(edge_type, "degree")[self._rows(nodes, node_type)]
        if query is None or (before is None and not len(query.hidden)):
            return plain.astype(np.float32)
        starts, degree, _ = self._look_up(nodes, edge_type)
        return constrained.count_plain(
            self._visible(nodes, edge_type, starts, degree, query, before), nodes, plain < degree
        )

    def weighted_degrees(
        self, nodes: np.ndarray, edge_type: int, query: EdgeQuery, before: np.ndarray | None = None
    ) -> np.ndarray:
        """Like `degrees`, but sum the edge weights. A second column has the weight of the self loop."""
        starts, degree, _ = self._look_up(nodes, edge_type)
        rows = self._visible(nodes, edge_type, starts, degree, query, before)
        is_known = (rows.sizes > SORTED_DEGREE) & (rows.sizes == degree) & (rows.hidden_spans[1] == 0)
        scanned = replace(rows, sizes=np.where(is_known, 0, rows.sizes))
        sums = constrained.sum_weights(scanned, nodes, self._weight(edge_type))
        for row in np.flatnonzero(is_known).tolist():
            if (hub := (edge_type, int(nodes[row]))) not in self._hub_sums:
                one = np.array([row])
                self._hub_sums[hub] = constrained.sum_weights(rows.only(one), nodes[one], self._weight(edge_type))
            sums[row] = self._hub_sums[hub]
        return sums

    def in_edges(self, nodes: np.ndarray, edge_type: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the nodes' numbers of in-edges, and the stored arrays of those edges, node after node."""
        starts, degree, _ = self._look_up(nodes, edge_type)
        files = {name: edge_file(self._index, edge_type, name) for name in _EDGE_ARRAYS}
        places = ranges(starts, degree)
        return degree, {name: self._arrays[file][places] for name, file in files.items() if file in self._arrays}

    def input_ids(self, nodes: np.ndarray, node_type: int) -> np.ndarray:
        return self._node_array(node_type, "input_id")[self._rows(nodes, node_type)]

    def low_input_ids(self, node_type: int) -> np.ndarray:
        """Return this partition's part of `SourceIds.table`."""
        return self._node_array(node_type, "input_id").astype(np.uint32)

    def known_links(self, sources: np.ndarray, bounds: np.ndarray) -> KnownLinks:
        """Answer as `FindLinks` does. The array may be the store's whole file, or only this partition's part of it."""
        return links_between(self._arrays[KNOWN_LINKS], bounds)

    @property
    def mapped(self) -> list[np.ndarray]:
        return list(self._arrays.values())

    def windows(self, node_type: int) -> np.ndarray:
        """Return the global ids at which to cut the nodes, so that a range has at most a window of any edge array."""
        input_ids = self._node_array(node_type, "input_id")
        cuts = [np.arange(0, len(input_ids), rows_in_a_window(input_ids))]
        for index, kind in enumerate(self._manifest.edge_types):
            if kind.target_type == node_type:
                indptr, source = (self._edge_array(index, name) for name in ("indptr", "source"))
                for edge in range(0, len(source), max(1, rows_in_a_window(source) // (1 + kind.columns.width))):
                    cuts.append(np.searchsorted(indptr, [edge]))
                    release_pages(indptr)
        return np.unique(np.concatenate(cuts)) + self._manifest.node_types[node_type].offsets[self._index]

    def sparse_rows(self, nodes: np.ndarray, node_type: int) -> SparseRows:
        rows, indptr = self._rows(nodes, node_type), self._node_array(node_type, "x_indptr")
        lengths = indptr[rows + 1] - indptr[rows]
        positions = ranges(indptr[rows], lengths)
        take = take_in_windows if self._features_on_disk else np.take
        column, value = (take(self._node_array(node_type, name), positions) for name in ("x_column", "x_value"))
        return SparseRows(lengths.astype(np.int32), column, value)

    def dense_rows(self, nodes: np.ndarray, node_type: int) -> np.ndarray:
        """Return dense feature rows as they are stored, with 16-bit values as `uint16` bits."""
        x = stored(self._node_array(node_type, "x"))
        out = np.empty((len(nodes), x.shape[1]), x.dtype)
        self.copy_dense_rows(nodes, node_type, out, np.arange(len(nodes)))
        return out

    def copy_dense_rows(self, nodes: np.ndarray, node_type: int, out: np.ndarray, out_rows: np.ndarray) -> None:
        """Copy the dense feature rows of `nodes` to `out[out_rows]`."""
        x, rows = stored(self._node_array(node_type, "x")), self._rows(nodes, node_type)
        for group in in_windows(x, rows) if self._features_on_disk else [slice(None)]:
            copy_rows(x, rows[group], out, out_rows[group], self._manifest.node_types[node_type].features.dtype)

    def dense_addresses(self, nodes: np.ndarray, node_type: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the address of each node's dense feature row, and the mapped array that they are in."""
        x = self._node_array(node_type, "x")
        return addresses(x, self._rows(nodes, node_type)), x

    def _look_up(self, nodes: np.ndarray, edge_type: int) -> np.ndarray:
        node_type = self._manifest.edge_types[edge_type].target_type
        indptr, input_ids = self._edge_array(edge_type, "indptr"), self._node_array(node_type, "input_id")
        return kernels.look_up(indptr, input_ids, nodes, self._manifest.node_types[node_type].offsets[self._index])

    def _visible(
        self,
        nodes: np.ndarray,
        edge_type: int,
        starts: np.ndarray,
        degree: np.ndarray,
        query: EdgeQuery,
        before: np.ndarray | None,
    ) -> constrained.Rows:
        if before is not None and self._manifest.edge_types[edge_type].columns.time:
            degree = constrained.count_earlier(self._edge_array(edge_type, "time"), starts, degree, before)
        kind = self._manifest.edge_types[edge_type]
        sources, relations = self._manifest.node_types[kind.source_type].count, len(kind.columns.relations)
        coding = PairCoding(1, sources * (relations or 1))
        spans, hidden = coding.spans(query.hidden, nodes, 0), query.hidden % coding.targets
        source, index = self._edge_array(edge_type, "source"), self._index_of(edge_type)
        if not relations:
            return constrained.Rows(source, starts, degree, hidden, spans, index)
        hidden = hidden // relations << constrained.RELATION_BITS | hidden % relations
        return constrained.Rows(source, starts, degree, hidden, spans, index, self._edge_array(edge_type, "relation"))

    def _index_of(self, edge_type: int) -> EdgeIndex:
        if edge_type not in self._indexes:
            indptr, source = (self._edge_array(edge_type, name) for name in ("indptr", "source"))
            ids = partial(self._source_ids.table, self._manifest.edge_types[edge_type].source_type)
            self._indexes[edge_type] = EdgeIndex(indptr, source, self._weight(edge_type), ids)
        return self._indexes[edge_type]

    def _weight(self, edge_type: int) -> np.ndarray:
        has_weights = self._manifest.edge_types[edge_type].columns.weight
        return self._edge_array(edge_type, "weight") if has_weights else np.empty(0, np.float32)

    def _rows(self, nodes: np.ndarray, node_type: int) -> np.ndarray:
        return nodes.astype(np.int64) - self._manifest.node_types[node_type].offsets[self._index]

    def _node_array(self, node_type: int, array: str) -> np.ndarray:
        return self._arrays[node_file(self._index, node_type, array)]

    def _edge_array(self, edge_type: int, array: str) -> np.ndarray:
        return self._arrays[edge_file(self._index, edge_type, array)]
