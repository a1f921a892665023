"""Sample the multi-hop subgraph around some seeds.

Seeds come first in a subgraph, then the nodes that each hop added. A node is *expanded* (its in-neighbours are sampled)
once, in that order. So the edges come out grouped by target, and the edges that a layer needs are a prefix of them. No
order here depends on the partitioning.

In temporal sampling, a node appears once for each seed time and hop at which it is reached, so what one seed sees never
depends on the other seeds. The same holds with context seeds (see `context.py`), where a node that the context does not
reach appears once for each hop.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raygnn.graph.compiled import id_dtype, offsets
from raygnn.sampling.ages import AgeEncoding
from raygnn.sampling.node_index import NodeIndex
from raygnn.sampling.partition import Partition
from raygnn.sampling.samplers.base import UNIFORM, EdgeQuery, NeighborSampler
from raygnn.sampling.samplers.weighted import AUTO
from raygnn.sampling.schedule.steps import FanOut
from raygnn.sampling.view import GraphView


@dataclass(frozen=True)
class SampledNodes:
    """A subgraph's nodes of one type."""

    n_id: np.ndarray
    """Global ids."""
    hop_ends: list[int]
    """The number of nodes within 0, 1, 2, ... hops of the seeds."""
    input_id: np.ndarray
    """The input ids of the expanded nodes, which are all but those of the last hop."""
    before: np.ndarray | None
    """Each node's time limit: it sees only earlier edges. None if no node can appear twice in the subgraph."""


@dataclass(frozen=True)
class SampledEdges:
    """A subgraph's edges of one type, in CSR form with a row for each expanded target node."""

    indptr: np.ndarray
    source: np.ndarray
    """Indices into the source type's `n_id`."""
    degree: np.ndarray
    """The number of each target's in-edges that could have been sampled."""
    attr: np.ndarray | None
    weight: np.ndarray | None
    time: np.ndarray | None
    query: EdgeQuery | None
    """How these edges were sampled, or None for the fast uniform kernel."""
    relation: np.ndarray | None = None
    """Each edge's index into its type's `EdgeColumns.relations`, if the type has a relation column."""


@dataclass(frozen=True)
class Subgraph:
    """A sampled subgraph. `nodes` has an entry for each node type of the store, and `edges` for each edge type.

    A subgraph of no hops has no `edges` at all. Its nodes are described as after one hop that found nothing.
    """

    nodes: list[SampledNodes]
    edges: list[SampledEdges]
    seeds: dict[int, np.ndarray]
    """Each seed's index in `n_id`, by node type."""


@dataclass
class _FoundNodes:
    """The nodes of one type that sampling has reached so far, as one array for each hop."""

    index_of: NodeIndex | None
    """None in temporal sampling."""
    dtype: np.dtype
    nodes: list[np.ndarray] = field(default_factory=list)
    before: list[np.ndarray] = field(default_factory=list)
    input_id: dict[int, np.ndarray] = field(default_factory=dict)
    in_context: list[np.ndarray] | None = None
    """Which nodes the context seeds reach, if there is a context. Only these are reused at a later hop."""

    def open_hop(self) -> None:
        if self.in_context is not None and self.index_of is not None:
            if self.nodes:
                self.index_of.forget(self.nodes[-1][~self.in_context[-1]])
            self.in_context.append(np.empty(0, bool))
        self.nodes.append(np.empty(0, self.dtype))
        self.before.append(np.empty(0))

    def add(self, nodes: np.ndarray, before: np.ndarray | None, in_context: np.ndarray | bool = False) -> np.ndarray:
        """Add the new ones among `nodes` to the current hop, and return every node's index in the subgraph."""
        known = sum(map(len, self.nodes))
        if self.index_of is not None:
            index, new = self.index_of.relabel(nodes, known)
            if self.in_context is not None:
                start = known - len(self.nodes[-1])
                self.in_context[-1] = np.append(self.in_context[-1], np.zeros(len(new), self.in_context[-1].dtype))
                self.in_context[-1][index[in_context & (index >= start)] - start] = True
        else:
            assert before is not None
            moment = np.unique(before, return_inverse=True)[1]
            _, first, inverse = np.unique(nodes * np.int64(len(nodes)) + moment, return_index=True, return_inverse=True)
            order = np.argsort(first)
            index, new = (known + np.argsort(order)[inverse]).astype(np.int32), nodes[first[order]]
            self.before[-1] = np.concatenate([self.before[-1], before[first[order]]])
        self.nodes[-1] = np.concatenate([self.nodes[-1], new], dtype=self.dtype)
        return index


class SubgraphSampler:
    """Samples subgraphs hop by hop, as PyG's `NeighborLoader` does, over local and remote partitions."""

    def __init__(
        self,
        view: GraphView,
        sampler: NeighborSampler = AUTO,
        *,
        timed: bool = False,
        returns_times: bool = False,
        ages: AgeEncoding | None = None,
    ) -> None:
        """With `timed`, a node sees only edges before its seed's time. `returns_times` keeps the edges' times.

        With `ages`, edges that have times get their encoded ages after their features.
        """
        self._view, self._timed, self._returns_times, self._ages = view, timed, returns_times or bool(ages), ages
        self._index_of = [None if timed else NodeIndex(each.count) for each in view.manifest.node_types]
        self._samplers = [sampler.for_edges(each.columns) for each in view.manifest.edge_types]

    def subgraph(
        self,
        seeds: Mapping[int, np.ndarray],
        fan_outs: Sequence[FanOut],
        key: int,
        before: Mapping[int, np.ndarray] | None = None,
        hidden: Mapping[int, np.ndarray] | None = None,
        context: Mapping[int, np.ndarray] | None = None,
    ) -> Subgraph:
        """Sample the subgraph around `seeds`, with one hop for each of `fan_outs`.

        `seeds`, which may repeat, and their time limits `before` are given by node type. `hidden` has the edges that
        must not be sampled, by edge type.

        `context` has further seeds, and may be empty. If it is given, each of `seeds` sees what it would in a batch of
        only itself and the context.
        """
        found = [
            _FoundNodes(index_of, id_dtype(node_type.count), in_context=None if context is None else [])
            for index_of, node_type in zip(self._index_of, self._view.manifest.node_types, strict=True)
        ]
        try:
            return self._expand(found, seeds, fan_outs, key, before or {}, hidden or {}, context or {})
        finally:
            for index_of in filter(None, self._index_of):
                index_of.clear()

    def _expand(
        self,
        found: list[_FoundNodes],
        seeds: Mapping[int, np.ndarray],
        fan_outs: Sequence[FanOut],
        key: int,
        before: Mapping[int, np.ndarray],
        hidden: Mapping[int, np.ndarray],
        context: Mapping[int, np.ndarray],
    ) -> Subgraph:
        edge_types = range(len(self._samplers) if fan_outs else 0)
        queries, hops = [self._query(index, hidden) for index in edge_types], [list[Any]() for _ in edge_types]
        for each in found:
            each.open_hop()
        places = {node_type: found[node_type].add(nodes, before.get(node_type)) for node_type, nodes in seeds.items()}
        for node_type, nodes in context.items():
            found[node_type].add(nodes, None, in_context=True)
        for hop, fan_out in enumerate(fan_outs or [0]):
            for each in found:
                each.open_hop()
            for index in edge_types:
                count = fan_out[index] if isinstance(fan_out, list) else fan_out
                hops[index].append(self._hop(found, hop, index, count, key, queries[index]))
        edges = []
        for per_hop, query in zip(hops, queries, strict=True):
            sizes, source, degree, attr, weight, time, relation = (
                None if parts[0] is None else np.concatenate(parts) for parts in zip(*per_hop, strict=True)
            )
            assert sizes is not None and source is not None and degree is not None
            indptr, degree = offsets(sizes).astype(np.int32), degree.astype(np.float32)
            edges.append(SampledEdges(indptr, source, degree, attr, weight, time, query, relation))
        return Subgraph([self._nodes(node_type, each) for node_type, each in enumerate(found)], edges, places)

    def _hop(
        self, found: list[_FoundNodes], hop: int, edge_type: int, fan_out: int, key: int, query: EdgeQuery | None
    ) -> tuple[np.ndarray | None, ...]:
        """Sample one hop of one edge type. Return its sample sizes, sources and degrees, and the edges' columns."""
        kind = self._view.manifest.edge_types[edge_type]
        targets, sources = found[kind.target_type], found[kind.source_type]
        frontier, before = targets.nodes[hop], targets.before[hop]
        if fan_out <= 0 and query and not (self._timed or kind.columns.row_bytes or len(query.hidden)):
            query = None  # There is nothing to choose, and the uniform kernel is faster.
        drawn = self._view.draw(frontier, edge_type, fan_out, key, query, before if self._timed else None)
        targets.input_id[hop], sizes = drawn.input_id, drawn.sizes(fan_out)
        if self._ages is not None and drawn.time is not None:
            ages = self._ages(drawn.time, np.repeat(before, sizes) if self._timed else np.array([np.inf]))
            drawn = replace(drawn, attr=ages if drawn.attr is None else np.hstack([drawn.attr, ages]))
        columns = drawn.attr, drawn.weight, drawn.time, drawn.relation
        if not self._timed and targets.in_context is None:
            return sizes, sources.add(drawn.source, None), drawn.degree, *columns
        row = np.repeat(np.arange(len(frontier)), sizes)
        source = (sum(map(len, targets.nodes[:hop])) + row).astype(np.int32)
        others = (drawn.source != frontier[row]) | (targets is not sources)  # Self loops keep their own node.
        if targets.in_context is None:
            source[others] = sources.add(drawn.source[others], before[row[others]])
        else:
            source[others] = sources.add(drawn.source[others], None, targets.in_context[hop][row[others]])
        return sizes, source, drawn.degree, *columns

    def _query(self, edge_type: int, hidden: Mapping[int, np.ndarray]) -> EdgeQuery | None:
        """Return how to sample an edge type, or None if the fast uniform kernel can do it."""
        sampler, columns = self._samplers[edge_type], self._view.manifest.edge_types[edge_type].columns
        if edge_type in hidden:
            return EdgeQuery(sampler, hidden[edge_type])
        is_plain = sampler == UNIFORM and not (self._timed or columns.row_bytes)
        return None if is_plain else EdgeQuery(sampler, returns_times=self._returns_times)

    def _nodes(self, node_type: int, found: _FoundNodes) -> SampledNodes:
        n_id, hop_ends = np.concatenate(found.nodes), np.cumsum(list(map(len, found.nodes))).tolist()
        if found.input_id:
            input_id = np.concatenate(list(found.input_id.values()))
        else:  # No edge type has this node type as its target, so no hop returned its input ids.
            input_id = self._view.start_values(
                n_id[: hop_ends[-2]], node_type, np.int64, Partition.input_ids, node_type
            )()
        if found.in_context is not None:
            return SampledNodes(n_id, hop_ends, input_id, np.full(len(n_id), np.inf))
        return SampledNodes(n_id, hop_ends, input_id, np.concatenate(found.before) if self._timed else None)
