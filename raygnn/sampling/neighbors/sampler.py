"""Sample one shard of a step: pick its seeds, and sample their subgraph."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from raygnn.graph.compiled import ranges
from raygnn.graph.format.manifest import Manifest, Targets
from raygnn.graph.format.pairs import PairCoding
from raygnn.sampling.kernels import derive_key
from raygnn.sampling.neighbors.context import context_seeds
from raygnn.sampling.neighbors.histories import read_history
from raygnn.sampling.neighbors.subgraphs import Subgraph, SubgraphSampler
from raygnn.sampling.samplers.base import UNIFORM
from raygnn.sampling.schedule.seeds import SeedRows, Seeds, order_key
from raygnn.sampling.schedule.steps import Schedule, Step, node_type_of
from raygnn.sampling.view import GraphView
from raygnn.storage.local_copy import LocalArrays
from raygnn.telemetry.metering import Meter, Usage


@dataclass(frozen=True)
class Shard:
    """One sampled shard of a step's batch, before its features are gathered."""

    subgraph: Subgraph
    seeds: SeedRows
    ends: "SeedNodes"
    key: int
    """The step's random key."""
    usage: Usage
    """The time and counts that sampling this shard added to the telemetry."""
    reads_stored_sum: bool = False
    """Whether the last hop was left empty, for the stored sum to take its place."""


def step_key(schedule: Schedule, step: Step) -> int:
    """Return the random key for a step's neighbour sampling and dropout."""
    return derive_key(order_key(schedule, step), step.index)


class SeedNodes:
    """The nodes whose model outputs some seeds need: each seed's node and, for edges, its target and negatives."""

    def __init__(self, seeds: SeedRows, targets: Targets, split: str) -> None:
        own = node_type_of(split)
        self.node_type = targets.node_type if own is None else own
        self.target_type = targets.edges.target_type if targets.edges else self.node_type
        self._seeds = seeds

    def joined(self) -> dict[int, np.ndarray]:
        """Return these nodes, concatenated by node type."""
        return self._joined(lambda _, nodes: nodes)

    def times(self, time: np.ndarray) -> dict[int, np.ndarray]:
        """Return the time limit of each of `joined`, given each seed's.

        Shared negatives must not see past any link of their group, and so are sampled as of its first. So is whatever
        they are compared with, or a model could tell the two apart by how much history they have.
        """
        seeds = self._seeds
        by_name = dict.fromkeys(("node", "target", "negative", "negative_source"), time)
        if seeds.group_time is not None:
            by_name = dict.fromkeys(by_name, seeds.group_time[seeds.group])
            by_name |= dict.fromkeys(("shared", "shared_source"), seeds.group_time)
            by_name |= {"node": time} if seeds.shared_source is None else {}
        return self._joined(lambda name, nodes: np.broadcast_to(by_name[name], nodes.shape[::-1]).T)

    def places(self, joined: dict[int, np.ndarray]) -> dict[str, Any]:
        """Undo `joined`: split one number for each joined node into arrays named and shaped as in `SeedRows`.

        A missing negative stays -1.
        """
        places, used = {}, defaultdict[int, int](int)
        for name, node_type, nodes in self._parts():
            places[name], first = np.full(nodes.shape, -1, np.int64), used[node_type]
            used[node_type] += int(np.count_nonzero(nodes >= 0))
            places[name][nodes >= 0] = joined[node_type][first : used[node_type]]
        return places

    def _joined(self, values_of: Callable[[str, np.ndarray], np.ndarray]) -> dict[int, np.ndarray]:
        by_type = defaultdict(list)
        for name, node_type, nodes in self._parts():
            by_type[node_type].append(values_of(name, nodes)[nodes >= 0])
        return {node_type: np.concatenate(parts) for node_type, parts in by_type.items()}

    def _parts(self) -> list[tuple[str, int, np.ndarray]]:
        types = {"node": self.node_type} | dict.fromkeys(("target", "negative", "shared"), self.target_type)
        types |= dict.fromkeys(("negative_source", "shared_source"), self.node_type)
        return [
            (name, each, nodes) for name, each in types.items() if (nodes := getattr(self._seeds, name)) is not None
        ]


@dataclass(frozen=True)
class ShardSeeds:
    """All that decides a shard's subgraph beside the graph and the fan-outs, on the host and on a device alike."""

    seeds: SeedRows
    ends: SeedNodes
    key: int
    before: dict[int, np.ndarray] | None
    """In a temporal job, the time limit of each of `ends.joined()`."""
    hidden: dict[int, np.ndarray]
    """As `EdgeQuery.hidden`, by edge type."""


def shard_seeds(manifest: Manifest, schedule: Schedule, all_seeds: Seeds, step: Step, shard: int) -> ShardSeeds:
    """Pick the seeds of one shard of a step."""
    chosen = _given_seeds(manifest, schedule, step, all_seeds.part_of(step, schedule.slice_of(step, shard)))
    if step.learns and manifest.targets.holds_out_edges and schedule.num_neighbors:
        return replace(chosen, hidden=_hidden(manifest, all_seeds.take(step.split, all_seeds.order(step))))
    return chosen


def _given_seeds(manifest: Manifest, schedule: Schedule, step: Step, seeds: SeedRows) -> ShardSeeds:
    targets = manifest.targets
    ends, key, before = SeedNodes(seeds, targets, step.split), step_key(schedule, step), None
    if manifest.is_timed:
        time = np.full(len(seeds.rows), step.before) if seeds.time is None else seeds.time
        # A node seed sees edges at exactly its own time. An edge seed does not, since it is one of those edges.
        before = ends.times(time if targets.edges else np.nextafter(time, np.inf))
        key = key if step.learns else derive_key(schedule.seed, "timed")
    elif step.is_final:
        key = derive_key(schedule.seed, "final")
    return ShardSeeds(seeds, ends, key, before, {})


class Sampler:
    """Samples any shard of any step of a schedule. The result does not depend on what was sampled before."""

    def __init__(self, view: GraphView, targets: LocalArrays | None, schedule: Schedule) -> None:
        """Without the store's `targets`, only `given` seeds can be sampled."""
        self._view, self._manifest, self._schedule = view, view.manifest, schedule
        self._seeds = None if targets is None else Seeds(view.manifest, targets, schedule, view.known_links, view.take)
        sampling_with = partial(SubgraphSampler, view, timed=view.manifest.is_timed, ages=schedule.edge_ages)
        self.subgraph_sampler = sampling_with(schedule.sampler)
        # Later edges may renumber the sources, and must not change an earlier score. So these ignore input ids.
        is_uniform = view.manifest.is_timed and schedule.sampler.shares_sources
        self._for_scores = sampling_with(UNIFORM) if is_uniform else self.subgraph_sampler

    def shard(self, step: Step, shard: int) -> Shard:
        assert self._seeds is not None
        return self._sampled(step, partial(shard_seeds, self._manifest, self._schedule, self._seeds, step, shard))

    def given(self, step: Step, seeds: SeedRows) -> Shard:
        """Sample any seeds, as a step that does not learn would sample its own."""
        return self._sampled(step, partial(_given_seeds, self._manifest, self._schedule, step, seeds))

    def _sampled(self, step: Step, choose: Callable[[], ShardSeeds]) -> Shard:
        with Meter("sampling") as meter:
            chosen = choose()
            context = self._context if step.is_final and chosen.before is None else None
            subgraph = (self.subgraph_sampler if step.learns else self._for_scores).subgraph(
                chosen.ends.joined(), self._schedule.fan_outs(step), chosen.key, chosen.before, chosen.hidden, context
            )
            if self._schedule.pair_history and node_type_of(step.split) is None:
                history = read_history(self._view, self._schedule, chosen.seeds, only_scored=step.learns)
                chosen = replace(chosen, seeds=replace(chosen.seeds, history=history))
        usage = meter.take()
        usage.seconds["neighbours"] = usage.seconds.pop("fetch", 0.0)
        nodes, edges = sum(len(each.n_id) for each in subgraph.nodes), sum(len(each.source) for each in subgraph.edges)
        usage.counts |= {"shards": 1, "seeds": len(chosen.seeds.rows), "nodes": nodes, "edges": edges}
        return Shard(subgraph, chosen.seeds, chosen.ends, chosen.key, usage, self._schedule.reads_stored_sum(step))

    @cached_property
    def _context(self) -> dict[int, np.ndarray]:
        return context_seeds(self._view, self._schedule)


def _hidden(manifest: Manifest, links: SeedRows) -> dict[int, np.ndarray]:
    """Return, by edge type, the edges to hide from message passing: the whole step's links and their reverses.

    Edge types with times are skipped in a temporal job, where the seeds' times already exclude these links.
    """
    edges, hidden = manifest.targets.edges, defaultdict[int, list[np.ndarray]](list)
    assert edges is not None and links.target is not None and links.relation is not None
    order = np.argsort(links.relation, kind="stable")
    relations, starts, counts = np.unique(links.relation[order], return_index=True, return_counts=True)
    places = defaultdict[int, list[tuple[int, int]]](list)
    for at, relation in enumerate(relations.tolist()):
        for index, value in edges.places(relation):
            places[index].append((at, value))
    for index, own in places.items():
        kind, (which, values) = manifest.edge_types[index], np.array(own).T
        if not (manifest.is_timed and kind.columns.time):
            rows, column = order[ranges(starts[which], counts[which])], np.repeat(values, counts[which])
            ends = links.node[rows], links.target[rows]
            coding = PairCoding(manifest.node_types[kind.source_type].count, len(kind.columns.relations) or 1)
            hidden[index] += [coding.key(ends[1], column, ends[0])] * (kind.target_type == edges.target_type)
            hidden[index] += [coding.key(ends[0], column, ends[1])] * (kind.source_type == edges.target_type)
    return {index: np.unique(np.concatenate(keys)) for index, keys in hidden.items()}
