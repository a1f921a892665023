"""Chooses a node's settings: where its trainers sample, and the samplers, prefetching and caches that fit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from raygnn.planning.placement.feeding import samplers_and_threads
from raygnn.planning.placement.layout import MemoryTuning, NodePlan
from raygnn.planning.placement.node_load import NodeLoad
from raygnn.spec.units import MB, parse_size

_SLACK = 0.05  # the share of the budget that caches leave free
_LEAST_USEFUL_CACHE = MB
_MOST_FOR_NEIGHBOURS = 0.25  # of the budget. A larger copy would also delay the start.
_WINDOW = 2  # further shards that are sampled ahead, so that a cache knows what to keep


class Tuner:
    """Finds the fastest settings with which the actors packed onto a node fit its memory."""

    def __init__(self, load: NodeLoad) -> None:
        self._load, self._estimates, self._resources = load, load.estimates, load.resources

    def best(self) -> tuple[NodePlan, MemoryTuning]:
        """Return the best plan that fits, or else the leanest, and the tuning that was wanted."""
        for wanted in self._choices():
            for tuning in self._fallbacks(aim := self._within_memory(wanted)):
                plan = self._load.plan(tuning)
                if self._load.problem(plan) is None:
                    plan = self._with_final_pass(self._with_extras(plan, has_all=tuning == aim))
                    return replace(plan, why_host=self._why_host(plan.tuning)), wanted
        return plan, wanted

    def _choices(self) -> Iterator[MemoryTuning]:
        """Yield the settings that the node would have with unlimited host memory, for each place to sample in turn."""
        if not self._load.ranks:
            yield self._load.leanest
        elif self._estimates.full_graph is not None:
            most, limit = self._estimates.tables(self._load.trainers_in_job)[1], self._load.pass_budget().tables
            tables = most if limit is None or self._estimates.on_gpus else max(0, min(most, limit))
            yield replace(self._load.leanest, tables=tables)
        elif self._load.needs_device_edges:
            yield self._wanted_on_device()
        else:
            is_open = self._resources.graph_on == "auto" and not self._load.is_training
            if is_open and self._estimates.on_gpus and self._load.device_budget.obstacle() is None:
                yield self._wanted_on_device()
            yield self._wanted_on_host()

    def _wanted_on_device(self) -> MemoryTuning:
        if self._load.is_training:
            held = self._load.leanest.device_cache
        else:
            held = self._load.device_budget.features_beside_edges() * self._may_cache
        threads = 1
        if self._estimates.on_gpus:
            threads = samplers_and_threads(self._estimates, self._load.cores, 0, self._load.share_of_features(held))[1]
        cache = self._wanted_cache() if held < self._estimates.workload.features else 0
        return MemoryTuning(
            cache, self._prefetch(1, cache), 1, device_edges=True, device_cache=held, gather_threads=threads
        )

    def _wanted_on_host(self) -> MemoryTuning:
        asked, cache, threads = self._resources, self._wanted_cache(), 1
        samplers = self._load.fixed_samplers or (None if asked.samplers == "auto" else asked.samplers)
        if self._estimates.on_gpus:
            cached = self._load.share_of_features(self._load.device_budget.features_alone() * self._may_cache)
            enough, threads = samplers_and_threads(self._estimates, self._load.cores, samplers, cached)
            # Each sampler works on one of the shards that are asked for ahead.
            samplers = samplers or (enough if asked.prefetch == "auto" else min(enough, asked.prefetch))
        # A sampler is some ten times faster than a CPU core's training.
        samplers = samplers or max(1, self._load.cores // 8)
        return MemoryTuning(cache, self._prefetch(samplers, cache), samplers, gather_threads=threads)

    def _wanted_cache(self) -> int:
        workload, asked = self._estimates.workload, self._resources.feature_cache
        cache = 0 if workload.graph.sparse else self._load.other_features()
        return cache if asked == "auto" else min(cache, parse_size(asked) // len(self._load.ranks))

    def _prefetch(self, samplers: int, cache: int) -> int:
        asked = self._resources.prefetch
        return 2 * samplers + 1 + _WINDOW * (cache > 0) if asked == "auto" else asked

    def _within_memory(self, wanted: MemoryTuning) -> MemoryTuning:
        """Return `wanted` with less of what would otherwise crowd out the rest: a GPU's samplers, or a CPU's graph."""
        if not self._load.ranks or self._load.is_training or self._estimates.full_graph is not None:
            return wanted
        if not self._estimates.on_gpus:
            return self._with_features_that_fit(wanted) if wanted.device_edges else wanted
        return self._with_samplers_that_fit(wanted) if self._resources.samplers == "auto" else wanted

    def _with_samplers_that_fit(self, wanted: MemoryTuning) -> MemoryTuning:
        """Keep the samplers that fit with their prefetching. The caches get up to half of the spare memory first."""
        if wanted.samplers == 1:
            return wanted
        caches = replace(self._load.leanest, cache=wanted.cache)
        for extra in self._extras(has_all=True):
            caches = replace(caches, **extra)
        room = self._spare(self._load.leanest)
        for_caches = min(room - self._spare(caches), room // 2)
        for samplers in range(wanted.samplers, 0, -1):
            tuning = replace(wanted, samplers=samplers, prefetch=self._prefetch(samplers, wanted.cache))
            bare = replace(tuning, cache=0)
            if self._spare(bare) >= for_caches and self._load.problem(self._load.plan(bare)) is None:
                break
        return tuning

    def _with_features_that_fit(self, wanted: MemoryTuning) -> MemoryTuning:
        """Keep the features that the node has memory for, since a CPU trainer's device is the host."""
        tuning = replace(wanted, cache=0, features_on_disk=self._load.features_on_disk)
        if self._spare(tuning) >= 0:
            return wanted
        spare = self._spare(replace(tuning, device_cache=1)) // len(self._load.ranks)
        held = 0 if self._estimates.workload.graph.sparse else max(0, min(spare, wanted.device_cache))
        return replace(wanted, device_cache=held)

    def _spare(self, tuning: MemoryTuning) -> int:
        """Return the bytes that these settings leave for caches on the node. It is negative if they take too much."""
        return int(self._load.budget * (1 - _SLACK) - self._load.plan(tuning).least_budget)

    def _fallbacks(self, wanted: MemoryTuning) -> Iterator[MemoryTuning]:
        """Yield settings to try, from the closest to `wanted` down to the leanest."""
        load, trainers = self._load, max(1, len(self._load.ranks))
        if self._estimates.full_graph is not None:
            # A pass reads the partitions' features once, so they go to disk before its tables do.
            for on_disk in (load.features_on_disk, bool(load.partitions)):
                tuning = replace(wanted, tables=0, features_on_disk=on_disk)
                left = self._spare(tuning) // trainers
                if left >= wanted.tables or on_disk == bool(load.partitions):
                    yield replace(tuning, tables=max(0, min(wanted.tables, left)))
            return
        lean = replace(wanted, cache=0, prefetch=1)
        if not load.features_on_disk:
            spare = load.budget * (1 - _SLACK) - load.plan(replace(wanted, cache=1)).least_budget
            cache = min(wanted.cache, int(spare / (1 + self._estimates.cache_overhead)) // trainers)
            if cache > 0 and cache >= min(wanted.cache, _LEAST_USEFUL_CACHE):
                yield replace(wanted, cache=cache)
            for prefetch in _halvings(wanted.prefetch):
                yield replace(lean, prefetch=prefetch)
            for samplers in range(wanted.samplers - 1, load.fixed_samplers, -1):
                yield replace(lean, samplers=samplers)
        yield replace(lean, samplers=load.leanest.samplers, features_on_disk=bool(load.partitions))

    @property
    def _may_cache(self) -> bool:
        return self._resources.feature_cache == "auto" or parse_size(self._resources.feature_cache) > 0

    def _why_host(self, tuning: MemoryTuning) -> str | None:
        """Return what keeps the edges off this node's GPUs. It is None if only `graph_on: host` does."""
        samples_for_gpus = self._load.ranks and self._estimates.on_gpus and self._estimates.full_graph is None
        if tuning.device_edges or not samples_for_gpus:
            return None
        short = None if self._resources.graph_on == "host" else "the node has too little memory to load the graph"
        return self._load.device_budget.obstacle() or short

    def _extras(self, has_all: bool) -> Iterator[dict[str, Any]]:
        """Yield the settings for a GPU cache and for a copy of other partitions' edges, where those would help."""
        if not self._load.ranks or not self._may_cache:
            return
        if device_cache := self._load.device_budget.features_alone():
            yield {"device_cache": device_cache}
        if has_all and 0 < self._load.other_edges() <= _MOST_FOR_NEIGHBOURS * self._load.budget:
            yield {"neighbours": True}

    def _with_extras(self, plan: NodePlan, has_all: bool) -> NodePlan:
        """Spend spare memory on `_extras`, which only trainers that are fed by samplers have a use for."""
        for extra in () if plan.tuning.device_edges else self._extras(has_all):
            larger = self._load.plan(replace(plan.tuning, **extra))
            plan = larger if self._fits_easily(larger) else plan
        return self._with_whole_store(plan)

    def _with_whole_store(self, plan: NodePlan) -> NodePlan:
        """On the node that has the store, map the other partitions' features instead of fetching and caching them."""
        load, tuning, workload = self._load, plan.tuning, self._estimates.workload
        has_files = load.has_store and not (workload.at_uri or workload.sum_bytes)
        if has_files and tuning.neighbours and self._resources.feature_cache == "auto" and tuning.cache:
            mapped = load.plan(replace(tuning, cache=0, whole_store=True))
            return mapped if self._fits_easily(mapped) else plan
        return plan

    def _fits_easily(self, plan: NodePlan) -> bool:
        return self._load.problem(plan) is None and plan.least_budget <= self._load.budget * (1 - _SLACK)

    def _with_final_pass(self, plan: NodePlan) -> NodePlan:
        """Set the memory for the tables of a sampled job's final, layer-wise pass.

        The pass reuses the memory that batches and caches took during training, and spills the rest to disk. It draws
        on the node's spare budget only for what cannot be spilled: its chunks, or its tables if the disk is a tmpfs.
        """
        if self._estimates.full_graph is not None or not self._load.ranks:
            return plan
        left = max(0, int(self._load.budget * (1 - _SLACK)) - plan.least_budget) // len(self._load.ranks)
        tables = self._load.for_final_pass(plan.tuning) - self._load.pass_budget().on_host
        tables = tables + left if self._load.node.machine.disk_is_memory else max(tables, min(0, tables + left))
        return replace(plan, tuning=replace(plan.tuning, tables=tables))


def _halvings(number: int) -> Iterator[int]:
    while number:
        yield number
        number //= 2
