"""One process's access to the whole graph: local partitions are memory-mapped, and the rest are called remotely."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from raygnn.graph.compiled import id_dtype, offsets, ranges
from raygnn.graph.format.manifest import Manifest
from raygnn.sampling import kernels
from raygnn.sampling.known_links import KnownLinks, merged_links
from raygnn.sampling.partition import Partition, SampledNeighbors
from raygnn.sampling.samplers.base import UNIFORM, EdgeQuery, NeighborSampler
from raygnn.sampling.source_ids import SourceIds
from raygnn.sampling.stored_sum import with_sums
from raygnn.storage.local_copy import LocalArrays
from raygnn.telemetry import metering

_Answer = TypeVar("_Answer")
_NEED_FEATURES = Partition.dense_rows, Partition.sparse_rows
_NOT_IN_EDGES = *_NEED_FEATURES, Partition.known_links


class RemoteQuery(Protocol):
    """The transport for calls to remote partitions, which the executor provides."""

    def __call__(self, index: int, question: Callable[[Partition], _Answer]) -> Callable[[], _Answer]:
        """Start `question` on the remote partition `index`, and return a function that waits for the result."""


@dataclass(frozen=True)
class _PartitionCall(Generic[_Answer]):
    """A method of `Partition` with its arguments. Unlike a lambda, it is pickled without its code."""

    method: Callable[..., _Answer]
    args: tuple[Any, ...]

    def __call__(self, partition: Partition) -> _Answer:
        return self.method(partition, *self.args)


def edge_key(key: int, edge_type: int, source_type: int, sampler: NeighborSampler) -> int:
    """Return the key with which `sampler` draws from an edge type, in every hop of the step with this `key`."""
    return kernels.derive_key(key, *(("sources", source_type) if sampler.shares_sources else (edge_type,)))


def _fetch_input_ids(remote: RemoteQuery, owner: int, node_type: int) -> np.ndarray:
    with metering.Phase("fetch"):
        ids = remote(owner, _PartitionCall(Partition.low_input_ids, (node_type,)))()
    metering.count_call("neighbours", owner, ids.nbytes)
    return ids


class GraphView:
    """Routes each request about some nodes to the partitions that own them, and merges the results."""

    def __init__(
        self,
        manifest: Manifest,
        local: Mapping[int, LocalArrays],
        remote: RemoteQuery | None,
        features_on_disk: bool = False,
        neighbours: Mapping[int, LocalArrays] | None = None,
        *,
        has_sums: bool = False,
    ) -> None:
        """`local` has the partitions on this machine. `neighbours` has others' edges, and may have their features.

        `has_sums` says that the partitions keep the stored sum.
        """
        self.manifest, self._remote, self.features_on_disk, self.has_sums = manifest, remote, features_on_disk, has_sums
        stored = with_sums(manifest) if has_sums else manifest
        self.row_types = stored.node_types
        """The node types whose features can be read: the graph's, and then any stored sum."""
        self.owned = frozenset(local)
        """The partitions that belong to this machine."""
        files = {**(neighbours or {}), **local}
        ids = SourceIds(manifest, files, None if remote is None else partial(_fetch_input_ids, remote))
        self._with_edges = {at: Partition(stored, at, arrays, ids, features_on_disk) for at, arrays in files.items()}
        self.local = {
            at: each
            for at, each in self._with_edges.items()
            if stored.partition_files(at).keys() <= files[at].places.keys()
        }
        """The partitions whose features and known links are mapped here."""

    @property
    def has_all_edges(self) -> bool:
        """Whether the neighbours of any node can be read without a remote call."""
        return len(self._with_edges) == self.manifest.partitions

    @classmethod
    def of_files(cls, files: LocalArrays, manifest: Manifest) -> "GraphView":
        """Return a view in which every partition is local. `files` must have the files of them all."""
        return cls(manifest, dict.fromkeys(range(manifest.partitions), files), None)

    def by_owner(self, nodes: np.ndarray, node_type: int) -> dict[int, np.ndarray]:
        """Return, for each partition that owns some of `nodes`, their positions."""
        order, bounds = kernels.by_owner(nodes, np.array(self.row_types[node_type].offsets))
        return {int(owner): order[bounds[owner] : bounds[owner + 1]] for owner in np.flatnonzero(np.diff(bounds))}

    def ask(
        self,
        nodes: np.ndarray,
        node_type: int,
        method: Callable[..., _Answer],
        *args: Any,
        each: np.ndarray | None = None,
    ) -> Iterator[tuple[np.ndarray, _Answer]]:
        """Call a `Partition` method on each owner of `nodes`. Yield its nodes' positions in `nodes`, and its result.

        Remote calls start immediately, and run while the local partitions are served. `each` has a value for each node,
        and is passed as the last argument.
        """
        local: list[tuple[np.ndarray, Callable[[], _Answer]]] = []
        remote, here = [], self.local if method in _NOT_IN_EDGES else self._with_edges
        for owner, positions in self.by_owner(nodes, node_type).items():
            given = args if each is None else (*args, each[positions])
            if owner in here:
                local.append((positions, partial(method, here[owner], nodes[positions], *given)))
            else:
                remote.append((positions, self.start(owner, nodes[positions], node_type, method, *given)))
        return ((positions, answer()) for positions, answer in local + remote)

    def draw(
        self,
        frontier: np.ndarray,
        edge_type: int,
        fan_out: int,
        key: int,
        query: EdgeQuery | None = None,
        before: np.ndarray | None = None,
    ) -> SampledNeighbors:
        """Sample in-neighbours of the `frontier` nodes, and merge the partitions' results in the frontier's order."""
        kind, sampler = self.manifest.edge_types[edge_type], query.sampler if query else UNIFORM
        args = edge_type, fan_out, edge_key(key, edge_type, kind.source_type, sampler)
        method, more = (Partition.draw, ()) if query is None else (Partition.choose, (query,))
        answers = list(self.ask(frontier, kind.target_type, method, *args, *more, each=before))
        if len(answers) == 1:
            return answers[0][1]
        degree, input_id, taken = np.empty((3, len(frontier)), np.int64)
        for positions, drawn in answers:
            degree[positions] = drawn.degree
            input_id[positions] = drawn.input_id
            taken[positions] = drawn.sizes(fan_out)
        indptr = offsets(taken)
        source = np.empty(indptr[-1], id_dtype(self.manifest.node_types[kind.source_type].count))
        attr = np.empty((indptr[-1], kind.columns.width), np.float32) if query and kind.columns.width else None
        weight = np.empty(indptr[-1], np.float32) if query and kind.columns.weight else None
        time = np.empty(indptr[-1]) if query and query.returns_times and kind.columns.time else None
        relation = np.empty(indptr[-1], np.int16) if query and kind.columns.relations else None
        for positions, drawn in answers:
            kernels.place_runs(drawn.source, positions, indptr, source)
            columns = (attr, drawn.attr), (weight, drawn.weight), (time, drawn.time), (relation, drawn.relation)
            for merged, values in columns:
                if merged is not None:
                    merged[ranges(indptr[positions], taken[positions])] = values
        return SampledNeighbors(degree, input_id, source, taken, attr, weight, time, relation)

    def known_links(self, sources: np.ndarray, bounds: np.ndarray) -> KnownLinks:
        """Answer as `FindLinks` does, by asking the partitions that own the sources."""
        answers = self.ask(sources, self.manifest.targets.node_type, Partition.known_links, each=bounds)
        return merged_links(len(sources), answers)

    def take(self, array: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return `array[rows]` of one of the mapped arrays of the seeds."""
        return np.asarray(array[rows])

    def start_degrees(
        self,
        nodes: np.ndarray,
        edge_type: int,
        query: EdgeQuery | None = None,
        before: np.ndarray | None = None,
        *,
        weighted: bool,
    ) -> Callable[[], np.ndarray]:
        """Start `Partition.degrees` or `weighted_degrees`, and return a function that waits for the result."""
        node_type = self.manifest.edge_types[edge_type].target_type
        if not weighted:
            return self.start_values(nodes, node_type, np.float32, Partition.degrees, edge_type, query, each=before)
        pairs, query = np.dtype((np.float32, 2)), query or EdgeQuery()
        return self.start_values(nodes, node_type, pairs, Partition.weighted_degrees, edge_type, query, each=before)

    def start_values(
        self,
        nodes: np.ndarray,
        node_type: int,
        dtype: type | np.dtype,
        method: Callable[..., np.ndarray],
        *args: Any,
        each: np.ndarray | None = None,
    ) -> Callable[[], np.ndarray]:
        """Start a `Partition` method that gives one value for each node, and return a function that waits for them."""
        answers = self.ask(nodes, node_type, method, *args, each=each)

        def wait() -> np.ndarray:
            values: np.ndarray = np.empty(len(nodes), dtype)
            for positions, answer in answers:
                values[positions] = answer
            return values

        return wait

    def start(
        self, owner: int, nodes: np.ndarray, node_type: int, method: Callable[..., _Answer], *args: Any
    ) -> Callable[[], _Answer]:
        """Start a call to the remote partition `owner`. Return a function that waits for it and records its traffic."""
        assert self._remote is not None
        nodes = nodes.astype(id_dtype(self.row_types[node_type].count), copy=False)
        wait = self._remote(owner, _PartitionCall(method, (nodes, *args)))

        def counting() -> _Answer:
            with metering.Phase("fetch"):
                answer = wait()
            arrays = vars(answer).values() if is_dataclass(answer) else [answer]
            size = sum(array.nbytes for array in (nodes, *arrays, *args) if isinstance(array, np.ndarray))
            metering.count_call("features" if method in _NEED_FEATURES else "neighbours", owner, size)
            return answer

        return counting
