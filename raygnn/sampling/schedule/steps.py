"""A job's steps, and how each step's batch is divided into shards. All of it follows from the spec and the store."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Literal

import numpy as np

from raygnn.graph.format.manifest import SPLITS, Manifest
from raygnn.graph.format.schema import find_edge_types
from raygnn.sampling.ages import AgeEncoding
from raygnn.sampling.samplers.base import NeighborSampler, sampler_named
from raygnn.sampling.samplers.weighted import AUTO
from raygnn.spec.errors import InputError

if TYPE_CHECKING:
    from raygnn.spec.job import FanOuts, JobSpec

FanOut = int | list[int]
"""The number of neighbours to sample in one hop: one number for all edge types, or a list with one for each."""
WhenToRank = Literal["never", "at the end", "always"]
_NODES = "nodes/"
_CANDIDATES_PER_LINK = 32  # Candidates are embedded anew only as often as keeps their number below this.


def node_split(node_type: int) -> str:
    """Return the name of the pseudo-split of all nodes of a type, which a task on edges uses to compute embeddings."""
    return f"{_NODES}{node_type}"


def node_type_of(split: str) -> int | None:
    """Return the node type of a `node_split`, or None for an ordinary split."""
    return int(split.removeprefix(_NODES)) if split.startswith(_NODES) else None


@dataclass(frozen=True)
class Step:
    """The `index`-th batch of a split. Evaluation has no epoch: it takes the same batches every time."""

    split: str
    index: int
    epoch: int | None = None
    before: float = math.inf
    """The time limit for seeds that have no time of their own."""
    is_final: bool = False
    """Whether the step makes final predictions, which must not depend on the other seeds of their batch."""

    @property
    def learns(self) -> bool:
        return self.epoch is not None

    def through(self, count: int) -> Iterator["Step"]:
        """Return `count` consecutive steps of the split, beginning with this one."""
        return (replace(self, index=index) for index in range(self.index, self.index + count))


@dataclass(frozen=True)
class Schedule:
    """The settings that determine every step's seeds, shards and sampling, identically in every process."""

    seed: int
    epochs: int
    batch_size: int
    shards: int
    sizes: Mapping[str, int]
    """The number of seeds in each split."""
    num_neighbors: list[FanOut]
    eval_num_neighbors: list[FanOut]
    sampler: NeighborSampler = AUTO
    uniform_negatives: int = 0
    hard_negatives: int = 0
    in_shard_negatives: bool = False
    shared_negatives: int = 0
    group_size: int = 1
    """The number of a step's links that have the same `shared_negatives`."""
    corrupts_sources: bool = False
    """Whether training links also get uniform and shared negatives in place of their sources."""
    balance: bool = False
    only: Mapping[str, np.ndarray] | None = None
    """The rows of each split to use as seeds, or None for all."""
    asked: Mapping[str, np.ndarray] | None = None
    """Seeds that the user asked for and that are in no split, as the arrays of a split. They replace `other`."""
    weighs_messages: bool = False
    """Whether the model uses the edges' weights."""
    mixes_shards: bool = False
    """Whether a step's seeds are assigned to shards at random, instead of grouped by partition."""
    context: int = 0
    """The number of seed nodes in a training shard for a user's model, and otherwise 0. See `context_seeds`."""
    predicts_by_batch: bool = False
    """Whether predictions are sampled like validation batches, as they were in runs of raygnn 0.1."""
    offered: tuple[str, ...] = ()
    """The splits whose links may appear in top-k results. Other known links are filtered out."""
    stored_sum: str | None = None
    """The model's `first_sum`, if a table of it takes the place of a last hop whose fan-out is -1."""
    by_source: WhenToRank = "never"
    """When evaluation takes its seeds source by source and not shuffled, which it does to rank them."""
    ages: AgeEncoding | None = None
    edge_age: bool = False
    """Whether the `ages` of sampled edges follow their features."""
    pair_history: int = 0
    """How many of a source's latest edges of each type make up its `PairHistory`."""
    time_run: int = 0
    """If not 0, training takes the links in runs of this many that follow each other in time, with a group for each."""
    renews_candidates: bool = False
    """Whether held-out links are ranked in the order of time, against candidates that see the earlier ones."""

    @classmethod
    def of(cls, spec: "JobSpec", manifest: Manifest, shards: int) -> "Schedule":
        targets, training, negatives = manifest.targets, spec.training, spec.task.negatives
        sizes = {split: targets.size(split) for split in SPLITS}
        # Whole-graph training takes a split of nodes in one step. With no epochs, batches only deliver the scores.
        is_one_step = training.is_full_graph and training.epochs and not targets.edges
        batch_size = max(sizes.values()) if is_one_step else training.batch_size
        sizes |= {node_split(each): manifest.node_types[each].count for each in targets.node_types if targets.edges}
        needs_mixing = negatives.in_shard or negatives.shared > 0 or training.is_full_graph
        samples_in_time = manifest.is_timed and spec.num_layers > 0
        return cls(
            spec.seed,
            training.epochs,
            batch_size,
            shards,
            sizes,
            _by_hop(spec.num_neighbors, manifest, "training.num_neighbors"),
            _by_hop(spec.eval_num_neighbors, manifest, "training.eval_num_neighbors"),
            sampler_named(training.sampling).with_hub_degree(training.hub_degree),
            negatives.uniform,
            negatives.hard_per_edge if targets.edges and targets.edges.has_hard_negatives else 0,
            negatives.in_shard,
            negatives.shared,
            negatives.group,
            spec.task.rank == "both",
            spec.task.balance,
            mixes_shards=training.shard_by == "random" or (training.shard_by == "auto" and needs_mixing),
            context=spec.task.nodes_for(min(batch_size, sizes["train"])) // shards if spec.model.import_path else 0,
            ages=AgeEncoding.of(manifest),
            edge_age=spec.model.edge_age,
            pair_history=spec.task.pair_history,
            time_run=min(negatives.group, batch_size) if samples_in_time and negatives.shared else 0,
            renews_candidates=samples_in_time and targets.history == "all",
        )

    def for_weighted_messages(self, *, linearly: bool) -> "Schedule":
        """Return the schedule for a model that weights its messages, so that edge weights do not count twice.

        A model that is linear in the weights gets importance-corrected ones. Any other needs them as they are stored.
        """
        return replace(self, sampler=self.sampler.for_weighted_messages(linearly=linearly), weighs_messages=True)

    def limited_to(self, rows: Mapping[str, np.ndarray]) -> "Schedule":
        """Return the schedule that uses only these rows of each split."""
        return replace(self, sizes={**self.sizes, **{split: len(each) for split, each in rows.items()}}, only=rows)

    def with_seeds(self, seeds: Mapping[str, np.ndarray]) -> "Schedule":
        """Return the schedule whose only seeds are these, as the split `other`."""
        return replace(self, sizes={**self.sizes, **dict.fromkeys(SPLITS, 0), "other": len(seeds["node"])}, asked=seeds)

    @property
    def edge_ages(self) -> AgeEncoding | None:
        """The encoding of ages, if it is among the edges' features."""
        return self.ages if self.edge_age else None

    def nodes_for(self, edges: int) -> int:
        """Return how many nodes' outputs a shard of this many training edges needs, at most."""
        groups = 1 + -(-(edges if self.mixes_shards else self.batch_size) // self.group_size)
        drawn = edges * self.uniform_negatives + groups * self.shared_negatives
        return edges * (2 + self.hard_negatives) + drawn * (1 + self.corrupts_sources)

    def count(self, split: str) -> int:
        """Return the number of steps in one pass over a split."""
        return -(-self.sizes[split] // self.batch_size)

    def steps_with_same_candidates(self, split: str) -> int:
        """Return after how many steps of a ranked split its candidates are embedded again."""
        if not (self.renews_candidates and split in ("val", "test")):
            return max(1, self.count(split))
        candidates = sum(size for name, size in self.sizes.items() if node_type_of(name) is not None)
        return -(-candidates // (_CANDIDATES_PER_LINK * self.batch_size))

    def renews_at(self, step: Step) -> bool:
        return step.index % self.steps_with_same_candidates(step.split) == 0

    def steps(self, split: str, epoch: int | None = None) -> Iterator[Step]:
        return (Step(split, index, epoch) for index in range(self.count(split)))

    def epoch(self, epoch: int) -> Iterator[Step]:
        """An epoch's training steps, then its validation."""
        return chain(self.steps("train", epoch), self.steps("val"))

    def number(self, step: Step) -> int:
        """Return a training step's number in the whole job, counting from 1."""
        assert step.epoch is not None
        return step.epoch * self.count("train") + step.index + 1

    def size(self, step: Step) -> int:
        """Return the number of seeds in a step."""
        return min(self.batch_size, self.sizes[step.split] - step.index * self.batch_size)

    @property
    def largest_shard(self) -> int:
        """The most seeds that a shard of any step has."""
        return -(-min(self.batch_size, max(self.sizes.values())) // self.shards)

    def places(self, step: Step) -> np.ndarray:
        """Return where a step's seeds stand in a pass over their split."""
        return step.index * self.batch_size + np.arange(self.size(step))

    def slice_of(self, step: Step, shard: int) -> slice:
        """Return the slice of a step's seeds that a shard takes. With fewer seeds than shards, it may be empty."""
        size = self.size(step)
        return slice(shard * size // self.shards, (shard + 1) * size // self.shards)

    def shards_of(self, step: Step, rank: int, trainers: int) -> list[int]:
        """Return the non-empty shards of the trainer `rank`.

        Unless `mixes_shards` is set, their seeds are mostly in one partition.
        """
        shards = range(rank * self.shards // trainers, (rank + 1) * self.shards // trainers)
        return [shard for shard in shards if (part := self.slice_of(step, shard)).start < part.stop]

    def fan_outs(self, step: Step) -> list[FanOut]:
        """Return the fan-outs to sample a step with. The last is 0 where the stored sum stands for that hop."""
        given = self.num_neighbors if step.learns else self.eval_num_neighbors
        return without_last_hop(given) if self.stored_sum else given

    def reads_stored_sum(self, step: Step) -> bool:
        return self.fan_outs(step) != (self.num_neighbors if step.learns else self.eval_num_neighbors)


@dataclass(frozen=True)
class StepRange:
    """The steps that trainers will be asked to run, in order, so that they can prefetch."""

    epochs: range = range(0)
    splits: tuple[str, ...] = ()
    """Splits to go through once, after the epochs."""
    done: int = 0
    """The number of steps at the start that are already done, and are skipped."""
    layerwise: bool = False
    """Whether `splits` are computed in one pass over the whole graph, whatever the mode of training."""

    def steps(self, schedule: Schedule) -> Iterator[Step]:
        is_final = not schedule.predicts_by_batch
        final = (replace(step, is_final=is_final) for split in self.splits for step in schedule.steps(split))
        return islice(chain(chain.from_iterable(map(schedule.epoch, self.epochs)), final), self.done, None)


def without_last_hop(fan_outs: list[FanOut]) -> list[FanOut]:
    """Return a homogeneous graph's fan-outs with a last one of -1 changed to 0, unless another is 0 already."""
    hops = [hop[0] if isinstance(hop, list) else hop for hop in fan_outs]
    return [*fan_outs[:-1], 0] if hops[-1:] == [-1] and all(hops) else fan_outs


def _by_hop(fan_outs: "FanOuts", manifest: Manifest, key: str) -> list[FanOut]:
    """Convert the spec's fan-outs to a `FanOut` for each hop. If several names match a type, the most specific wins."""
    if not isinstance(fan_outs, dict):
        return list(fan_outs)
    in_columns = {
        word: name.table
        for kind, names in zip(manifest.edge_types, manifest.relation_names, strict=True)
        for name in names * bool(kind.columns.relations)
        for word in {name.relation, str(name)} - {"default", *(each.name for each in manifest.edge_types)}
    }
    for name in (name for name in fan_outs if name in in_columns):
        raise InputError(
            f"{key}: {name!r} is in the relation column of {in_columns[name]!r}, whose relations share one fan-out. "
            f"Name {in_columns[name]!r} instead, or build the store with graph.relations: types"
        )
    by_type = [fan_outs["default"]] * len(manifest.edge_types)
    named = [
        (find_edge_types(name, manifest.edge_names, key), fan_outs[name]) for name in fan_outs if name != "default"
    ]
    for edge_types, hops in sorted(named, key=lambda each: -len(each[0])):
        for index in edge_types:
            by_type[index] = hops
    return list(map(list, zip(*by_type, strict=True)))
