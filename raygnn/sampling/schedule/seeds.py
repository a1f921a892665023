"""The seeds of each step: their order within a split, their labels, and negative samples for link prediction."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from operator import getitem
from typing import Any

import numpy as np

from raygnn.graph.compiled import id_dtype, is_among, mixed, offsets
from raygnn.graph.format.manifest import HARD_NEGATIVES, SPLITS, Manifest, global_id_file, target_file
from raygnn.graph.format.pairs import PairCoding
from raygnn.sampling.kernels import derive_key, shuffled
from raygnn.sampling.known_links import FindLinks
from raygnn.sampling.pair_history import PairHistory
from raygnn.sampling.schedule.source_order import SourceOrder
from raygnn.sampling.schedule.steps import Schedule, Step, node_split, node_type_of
from raygnn.sampling.schedule.time_order import TimeOrder
from raygnn.storage.local_copy import LocalArrays

_TRIES = 16  # Attempts to draw an evaluation negative that is not a known link.


@dataclass(frozen=True)
class SeedRows:
    """Some seeds of one split, with an entry for each seed in every array. Nodes are global ids."""

    rows: np.ndarray
    """The seeds' row numbers in their split."""
    node: np.ndarray
    """The seed node, or the source of a seed edge."""
    y: np.ndarray | None = None
    time: np.ndarray | None = None
    target: np.ndarray | None = None
    relation: np.ndarray | None = None
    x: np.ndarray | None = None
    """The seed edges' own features."""
    negative: np.ndarray | None = None
    """Shape [links, negatives]: each link's negative targets, with -1 where there is none."""
    in_shard: np.ndarray | None = None
    """A [links, links] mask: which of the other links' targets also serve as negatives for each link."""
    negative_source: np.ndarray | None = None
    """As `negative`, for the nodes that take the place of each link's source."""
    group: np.ndarray | None = None
    """Each link's row of `shared`, in ascending order."""
    shared: np.ndarray | None = None
    """Shape [groups, negatives]: the negative targets of all the links in a group."""
    shared_source: np.ndarray | None = None
    group_time: np.ndarray | None = None
    """The time of each group's first link, which may be in another shard."""
    history: PairHistory | None = None
    is_new: np.ndarray | None = None
    """Shape [pairs, 2]: whether the graph lacks the source, and the target. Another node then stands in for it."""

    @classmethod
    def of(cls, arrays: Mapping[str, Any]) -> "SeedRows":
        return cls(**arrays)

    def between(self, span: slice) -> "SeedRows":
        """Return a run of these seeds, with the negatives of their groups. They must have no `in_shard`."""
        spans = dict.fromkeys(vars(self), span)
        if self.group is not None:
            groups = slice(self.group[span.start], self.group[span.stop - 1] + 1)
            spans |= dict.fromkeys(("shared", "shared_source", "group_time"), groups)
        part = SeedRows(**{name: each[spans[name]] for name, each in vars(self).items() if each is not None})
        return part if part.group is None else replace(part, group=part.group - part.group[0])


def without_new_ids(asked: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return `Schedule.asked` as fields of `SeedRows`."""
    arrays = {name: values for name, values in asked.items() if name != "new_ids"}
    return arrays | ({"is_new": asked["new_ids"] != ""} if "new_ids" in asked else {})


def order_key(schedule: Schedule, step: Step) -> int:
    """Return the random key that shuffles a step's split. Evaluation uses the same order every time."""
    return derive_key(schedule.seed, step.split, "any" if step.epoch is None else step.epoch)


class Seeds:
    """Reads the seeds of any step from the store's `targets/` arrays."""

    def __init__(
        self,
        manifest: Manifest,
        files: LocalArrays,
        schedule: Schedule,
        find_links: FindLinks,
        take: Callable[[np.ndarray, np.ndarray], np.ndarray] = getitem,
    ) -> None:
        """`take` reads rows of a mapped array.

        A job that only predicts reads no labels, since its model's classes may differ from the store's.
        """
        self._find_links, self._take = find_links, take
        self._targets, self._schedule, edges = manifest.targets, schedule, manifest.targets.edges
        self._files = {name: files.map(name) for name in manifest.seed_files() if name in files.places}
        names = ["node", "time", "target", "relation", "x", *["y"] * bool(schedule.epochs)]
        self._arrays = {
            split: {name: self._files[file] for name in names if (file := target_file(split, name)) in self._files}
            for split in SPLITS
        }
        self._arrays |= {} if schedule.asked is None else {"other": without_new_ids(schedule.asked)}
        self._by_time = {split: TimeOrder(each["time"]) for split, each in self._arrays.items() if "time" in each}
        self._ranked: dict[str, SourceOrder | TimeOrder] = {}
        for split in ("val", "test") if schedule.by_source != "never" and schedule.only is None else ():
            by_source = SourceOrder(self._arrays[split]["node"], self._arrays[split]["relation"])
            self._ranked[split] = self._by_time[split] if schedule.renews_candidates else by_source
        if edges is not None:
            numbering = {each: self._files[global_id_file(each)] for each in self._targets.node_types}
            self._arrays |= {node_split(each): {"node": global_id} for each, global_id in numbering.items()}
            self._candidates, self._sources = numbering[edges.target_type], numbering[self._targets.node_type]
            self._coding = PairCoding(edges.relation_count, len(self._candidates))

    def nodes(self, split: str, positions: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the nodes of a split's seeds, or of those at `positions`."""
        only = (self._schedule.only or {}).get(split)
        nodes, rows = self._arrays[split]["node"], positions if only is None else only[positions]
        return nodes[rows] if isinstance(rows, slice) else self._take(nodes, rows)

    def time_of_candidates(self, step: Step) -> float:
        """Return the time as of which a ranked step's candidates are sampled. No link of the step is earlier."""
        schedule, time = self._schedule, self._arrays[step.split].get("time", np.empty(0))
        if first := step.index - step.index % schedule.steps_with_same_candidates(step.split):
            time = time[self._by_time[step.split].rows(np.array([first * schedule.batch_size]))]
        return float(time.min(initial=np.inf))

    def order(self, step: Step) -> np.ndarray:
        """Return the positions in their split of a step's seeds, as `nodes` and `take` accept them."""
        schedule, key = self._schedule, order_key(self._schedule, step)
        is_ranked = schedule.by_source == "always" or (schedule.by_source == "at the end" and step.is_final)
        if node_type_of(step.split) is not None or (is_ranked and not step.learns):
            return self.unshuffled(step)
        if step.learns and schedule.time_run:
            return self._by_time[step.split].rows_in_runs(schedule.places(step), schedule.time_run, key)
        places = shuffled(schedule.places(step), schedule.sizes[step.split], key)
        return self._balanced(places, key) if step.learns and schedule.balance else places

    def unshuffled(self, step: Step) -> np.ndarray:
        """As `order`, but in the split's own order. Held-out links that are ranked come by source, or by time."""
        places, order = self._schedule.places(step), self._ranked.get(step.split)
        return places if order is None else order.rows(places)

    def take(self, split: str, positions: np.ndarray) -> SeedRows:
        only = (self._schedule.only or {}).get(split)
        rows = positions if only is None else only[positions]
        arrays = self._arrays[split]
        return SeedRows.of({"rows": rows} | {name: self._take(values, rows) for name, values in arrays.items()})

    def part_of(self, step: Step, part: slice) -> SeedRows:
        """Return some of a step's seeds with their negatives. Slices that cover the step give each seed once.

        Unless the schedule `mixes_shards`, a slice's seeds are mostly in one partition.
        """
        schedule, positions = self._schedule, self.order(step)
        is_grouped, times = step.learns and schedule.shared_negatives > 0, self._arrays[step.split].get("time")
        if schedule.mixes_shards:
            places = np.arange(len(positions))[part]
        else:
            places = np.sort(np.argsort(self.nodes(step.split, positions), kind="stable")[part])
        if not is_grouped:
            return self.for_step(step, np.sort(positions[places]))
        size = schedule.time_run or schedule.group_size
        before = step.index * schedule.batch_size % size if schedule.time_run else 0  # A step may begin within a run.
        groups, group = np.unique((before + places) // size, return_inverse=True)
        firsts = positions[np.maximum(groups * size - before, 0)]
        streams = mixed(derive_key(order_key(schedule, step), "shared", step.index), groups)
        return replace(
            self.for_step(step, positions[places]),
            group=group,
            shared=self._any_of(self._candidates, streams, schedule.shared_negatives),
            shared_source=self._any_sources(streams, schedule.shared_negatives),
            group_time=None if times is None else self._take(times, firsts),
        )

    def for_step(self, step: Step, positions: np.ndarray) -> SeedRows:
        """Like `take`, but add negatives for link prediction. A link's own depend only on its row and the epoch."""
        seeds = self.take(step.split, positions)
        if not self._targets.holds_out_edges or not self._schedule.epochs:
            return seeds
        streams = mixed(derive_key(order_key(self._schedule, step), "negatives"), seeds.rows)
        if step.learns:
            return self._with_training_negatives(seeds, streams)
        return replace(seeds, negative=self._non_links(seeds, streams)) if step.split in ("val", "test") else seeds

    def _with_training_negatives(self, seeds: SeedRows, streams: np.ndarray) -> SeedRows:
        """Add uniform, hard and in-shard negatives, and flip about half of the links of symmetric relations.

        Negatives are not filtered against the known links: skipping the held-out ones would leak them to the model.
        """
        schedule, edges = self._schedule, self._targets.edges
        assert edges is not None and seeds.target is not None and seeds.relation is not None
        flipped = np.array(edges.symmetric)[seeds.relation] & (streams % 2 == 1)
        source, target = np.where(flipped, seeds.target, seeds.node), np.where(flipped, seeds.node, seeds.target)
        negative, in_shard = self._any_of(self._candidates, streams, schedule.uniform_negatives), None
        if schedule.hard_negatives and len(hard := self._files[HARD_NEGATIVES]):
            starts, counts = self._coding.spans(hard, source, 0)[:, :, None]
            draws = mixed(mixed(derive_key("hard"), streams)[:, None], np.arange(schedule.hard_negatives))
            places = np.minimum(starts + (draws >> 1).astype(np.int64) % np.maximum(counts, 1), len(hard) - 1)
            negative = np.hstack(
                [negative, np.where(counts, self._take(self._candidates, hard[places] % self._coding.targets), -1)]
            )
        if schedule.in_shard_negatives:
            pairs = self._coding.key(source[:, None], target, seeds.relation[:, None])
            in_shard = ~is_among(pairs, np.sort(pairs.diagonal()))
            in_shard &= True if seeds.time is None else seeds.time <= seeds.time[:, None]
            in_shard &= (source[:, None] != target) | (edges.target_type != self._targets.node_type)
        sources = self._any_sources(streams, schedule.uniform_negatives)
        return replace(seeds, node=source, target=target, negative=negative, in_shard=in_shard, negative_source=sources)

    def _non_links(self, seeds: SeedRows, streams: np.ndarray) -> np.ndarray:
        """Return one evaluation negative for each link: a target that it is not linked to, or -1 if none is found."""
        assert seeds.relation is not None and self._targets.edges is not None
        tries = self._any_of(self._candidates, streams, _TRIES)
        keys = 2 * self._coding.key(seeds.node[:, None], tries, seeds.relation[:, None])
        known = self._find_links(seeds.node.repeat(_TRIES), np.add.outer(keys.ravel(), [0, 2]))
        is_free = known.counts.reshape(keys.shape) == 0
        is_free &= (tries != seeds.node[:, None]) | (self._targets.edges.target_type != self._targets.node_type)
        return np.take_along_axis(np.where(is_free, tries, -1), is_free.argmax(axis=1)[:, None], axis=1)

    def _any_of(self, nodes: np.ndarray, streams: np.ndarray, count: int) -> np.ndarray:
        """Draw `count` of `nodes`, a type's global ids in the order of the input, for each stream."""
        return self._take(nodes, (mixed(streams[:, None], np.arange(count)) % len(nodes)).astype(np.int64))

    def _any_sources(self, streams: np.ndarray, count: int) -> np.ndarray | None:
        if not (self._schedule.corrupts_sources and count):
            return None
        return self._any_of(self._sources, mixed(derive_key("sources"), streams), count)

    @cached_property
    def _by_class(self) -> tuple[np.ndarray, np.ndarray]:
        y = self._arrays["train"]["y"]
        return np.argsort(y, kind="stable").astype(id_dtype(len(y))), np.unique(offsets(np.bincount(y)))

    def _balanced(self, places: np.ndarray, key: int) -> np.ndarray:
        """Map an epoch's positions to training rows so that all classes are equally frequent.

        Positions go to the classes round-robin, and each class cycles through a shuffle of its rows.
        """
        (members, starts), rows = self._by_class, np.empty_like(places)
        turn, label = np.divmod(places, len(starts) - 1)
        for each in np.unique(label).tolist():
            size, chosen = int(starts[each + 1] - starts[each]), label == each
            rows[chosen] = members[starts[each] + shuffled(turn[chosen] % size, size, derive_key(key, each))]
        return rows
