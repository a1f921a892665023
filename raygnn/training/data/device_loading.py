"""Samples a trainer's shards on its device, in place of the sampler actors, once that has matched their result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from raygnn.device_ops.selection import ops_for
from raygnn.graph.compiled import id_dtype
from raygnn.models.batch import Batch, EdgeBatch, NodeBatch, SeedBatch
from raygnn.sampling.neighbors.sampler import Shard, ShardSeeds, shard_seeds
from raygnn.sampling.neighbors.subgraphs import Subgraph
from raygnn.sampling.samplers.base import EdgeQuery
from raygnn.sampling.schedule.seeds import Seeds
from raygnn.sampling.schedule.steps import Step
from raygnn.sampling.stored_sum import SUMS
from raygnn.spec.errors import RunError
from raygnn.telemetry import metering
from raygnn.telemetry.metering import Phase
from raygnn.training.data.device.features import DeviceFeatures
from raygnn.training.data.device.subgraphs import DeviceNodes
from raygnn.training.data.device_graph import DeviceGraph
from raygnn.training.data.loading import EDGE_ARRAYS, LoadedBatch, Loader, seed_arrays, with_neighbor_sum
from raygnn.training.data.staging import Staging, to_host
from raygnn.training.messages import TrainerSetup

StartSampling = Callable[[Step, int], Callable[[], Shard]]
"""Starts sampling a shard on the host, and returns the function that waits for it."""


@dataclass(frozen=True)
class _Sample:
    nodes: list[DeviceNodes]
    edges: list[EdgeBatch]
    seeds: SeedBatch


class DeviceLoader:
    """A `Loader` whose `start_sampling` leaves a shard as its `Step`, to be sampled on the device when it is loaded.

    The host still samples final predictions, whose subgraphs may repeat a node. The first training shard and the first
    evaluation shard are sampled on both, and compared.
    """

    def __init__(
        self, loader: Loader, graph: DeviceGraph, setup: TrainerSetup, seeds: Seeds, start_on_host: StartSampling
    ) -> None:
        self._loader, self._graph, self._start_on_host = loader, graph, start_on_host
        self._setup, self._seeds = setup, seeds

    def start_sampling(self, step: Step, shard: int) -> Callable[[], Shard | Step]:
        return self._start_on_host(step, shard) if step.is_final or self._graph.sampler is None else lambda: step

    @property
    def looks_ahead(self) -> bool:
        return self._loader.looks_ahead

    def announce(self, shard: Shard | Step) -> None:
        if isinstance(shard, Shard):
            self._loader.announce(shard)

    def forget_announced(self) -> None:
        self._loader.forget_announced()

    def load(self, shard: Shard | Step, index: int, staging: Staging) -> LoadedBatch:
        if isinstance(shard, Shard):
            return self._loader.load(shard, index, staging)
        with Phase("samples"):
            chosen = shard_seeds(self._setup.manifest, self._setup.schedule, self._seeds, shard, index)
        with staging.loading():
            with Phase("samples"):
                sample = self._checked_sample(shard, index, chosen, staging)
            if sample is not None:
                return self._loaded(sample, shard, index, chosen, staging)
        return self._loader.load(self._start_on_host(shard, index)(), index, staging)

    def start_loading(self, step: Step, index: int, staging: Staging) -> Callable[[], LoadedBatch]:
        """Start sampling a shard. Return the function that loads it, which must be called before the next start."""
        if step.is_final or step.learns not in self._graph.matched or self._graph.sampler is None:
            sampled = self.start_sampling(step, index)
            return lambda: self.load(sampled(), index, staging)
        chosen = shard_seeds(self._setup.manifest, self._setup.schedule, self._seeds, step, index)
        with staging.loading():
            sample = self._start_sample(step, chosen, staging)

        def finish() -> LoadedBatch:
            with staging.loading():
                return self._loaded(sample(), step, index, chosen, staging)

        return finish

    def _checked_sample(self, step: Step, index: int, chosen: ShardSeeds, staging: Staging) -> _Sample | None:
        """Sample with a CUDA graph, with Triton, or else with torch. Return None if none matches the host."""
        graph, ops = self._graph, ops_for(staging.device)
        if graph.sampler is None:
            return None
        if step.learns in graph.matched:
            return self._start_sample(step, chosen, staging)()
        expected = self._start_on_host(step, index)().subgraph
        while True:
            try:
                sample = self._start_sample(step, chosen, staging)()
                problem = next(_differences(sample, expected), None)
            except (torch.OutOfMemoryError, RunError):
                raise
            except Exception as error:
                problem = f"sampling on {staging.device} raised {type(error).__name__}: {error}"
            if problem is None:
                graph.matched.add(step.learns)
                return sample
            if graph.captured:
                graph.give_up_capturing(problem)
            elif not ops.give_up_triton(problem):
                graph.give_up_edges(problem)
                return None
            graph.sampler.clear()

    def _start_sample(self, step: Step, chosen: ShardSeeds, staging: Staging) -> Callable[[], _Sample]:
        """Send the seeds, their labels and the hidden edges in one copy. Return what gives their subgraph."""
        assert self._graph.sampler is not None
        schedule, distinct, places = self._setup.schedule, {}, {}
        for at, nodes in chosen.ends.joined().items():
            firsts, places[at] = _in_order_of_appearance(nodes)
            distinct[at] = firsts.astype(id_dtype(self._setup.manifest.node_types[at].count))
        labels = seed_arrays(chosen.seeds, chosen.ends.places(places))
        arrays: dict[tuple[str, int], np.ndarray] = {(name, -1): each for name, each in labels.items()}
        if (captured := self._graph.captured.get(step.learns)) is not None:
            sent = staging.send_all(arrays | {("inputs", -1): captured.inputs(distinct, chosen.key)})
            subgraph = captured.start(sent["inputs", -1])
        else:
            arrays |= {("seeds", at): each for at, each in distinct.items()}
            sent = staging.send_all(arrays | {("hidden", at): each for at, each in chosen.hidden.items()})
            subgraph = partial(
                self._graph.sampler.subgraph,
                ops_for(staging.device).unchecked,
                schedule.sampler,
                {at: sent["seeds", at] for at in distinct},
                schedule.fan_outs(step),
                chosen.key,
                {at: sent["hidden", at] for at in chosen.hidden},
            )
        return lambda: _Sample(*subgraph(), SeedBatch(**{name: sent[name, -1] for name in labels}))

    def _loaded(self, sample: _Sample, step: Step, index: int, chosen: ShardSeeds, staging: Staging) -> LoadedBatch:
        """Add the features and degrees. Ids go to the host only for what the device does not hold."""
        n_ids: dict[int, np.ndarray] = {}

        def on_host(node_type: int) -> np.ndarray:
            if node_type not in n_ids:
                n_ids[node_type] = to_host(sample.nodes[node_type].n_id)
            return n_ids[node_type]

        with self._loader.lock:
            nodes = [self._nodes(at, each, partial(on_host, at), staging) for at, each in enumerate(sample.nodes)]
            if self._setup.schedule.reads_stored_sum(step):
                sums = self._nodes(SUMS, sample.nodes[0], partial(on_host, 0), staging)
                nodes = [with_neighbor_sum(nodes[0], sums, staging)]
        edges = sample.edges
        if self._loader.degrees:
            edges = [
                replace(each, plain_degree=self._degrees(at, sample, chosen, on_host, staging))
                for at, each in enumerate(edges)
            ]
        for tensor in (value for part in edges for value in vars(part).values() if isinstance(value, Tensor)):
            staging.hand_over(tensor)
        learned = {at: on_host(at) for at, width in enumerate(self._setup.dims.learned) if width}
        sizes = {"nodes": sum(each.hop_ends[-1] for each in nodes), "edges": sum(len(each.source) for each in edges)}
        metering.count(shards=1, device_shards=1, seeds=len(chosen.seeds.rows), **sizes)
        return LoadedBatch(Batch(nodes, edges, sample.seeds, chosen.key, index), chosen.seeds, learned)

    def _nodes(self, at: int, nodes: DeviceNodes, on_host: Callable[[], np.ndarray], staging: Staging) -> NodeBatch:
        loader, input_id = self._loader, staging.hand_over(nodes.input_id)
        if isinstance(loader.on_device.get(at), DeviceFeatures):
            return loader.held_nodes(at, nodes, staging)
        if not loader.view.row_types[at].features.width:
            return NodeBatch(torch.empty(len(nodes.n_id), 0, device=staging.device), nodes.hop_ends, input_id)
        loader.count_uses(at, on_host())
        return NodeBatch(loader.from_host(at, on_host(), nodes.hop_ends, staging), nodes.hop_ends, input_id)

    def _degrees(
        self,
        edge_type: int,
        sample: _Sample,
        chosen: ShardSeeds,
        on_host: Callable[[int], np.ndarray],
        staging: Staging,
    ) -> Tensor:
        """Return `EdgeBatch.plain_degree`. The partitions compute it where edges are hidden, or sums would round."""
        assert self._graph.sampler is not None
        node_type, hidden = sample.edges[edge_type].target_type, chosen.hidden.get(edge_type)
        table = self._graph.sampler.edges.adjacencies[edge_type].plain_degree
        if table is not None and hidden is None:
            return table.index_select(0, sample.nodes[node_type].n_id)
        query, view = None if hidden is None else EdgeQuery(hidden=hidden), self._loader.view
        return staging.send(view.start_degrees(on_host(node_type), edge_type, query, weighted=self._loader.weighted)())


def _in_order_of_appearance(nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct nodes, and the place of each of `nodes` among them."""
    if np.diff(np.sort(nodes)).all():
        return nodes, np.arange(len(nodes))
    _, first, inverse = np.unique(nodes, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return nodes[first[order]], np.argsort(order)[inverse]


def _differences(sample: _Sample, expected: Subgraph) -> Iterator[str]:
    """Yield a sentence for each array in which a subgraph from the device differs from the host's."""
    parts = [
        *(
            (ours, theirs, ("n_id", "hop_ends", "input_id"))
            for ours, theirs in zip(sample.nodes, expected.nodes, strict=True)
        ),
        *((ours, theirs, EDGE_ARRAYS) for ours, theirs in zip(sample.edges, expected.edges, strict=True)),
    ]
    for ours, theirs, names in parts:
        for name in names:
            found = getattr(ours, name)
            if not np.array_equal(to_host(found) if isinstance(found, Tensor) else found, getattr(theirs, name)):
                yield f"a subgraph that was sampled on the device differs from the host's in its {name}"
