"""Finds a run's bottleneck, and the setting that would help.

A step takes as long as its slowest rank, so the causes come from that rank's phases. The time that the other ranks wait
for it is not a cause: whatever the slowest rank does meanwhile is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from raygnn.reporting.record import Record
from raygnn.reporting.remedies import Advice, Remedies, Remedy
from raygnn.reporting.step_profile import Rank, StepProfile, duration
from raygnn.spec.units import format_size
from raygnn.telemetry.metering import COMPUTING

_WORTH_TELLING = 0.1  # A cause that takes this share of a step is named.
_WORSE_THAN_COMPUTING = 0.25  # An overhead of this share is the bottleneck, however large the computation is.
_UNEVEN = 1.15  # A rank with this many times another's shards or edges has more work.
_FEEDING = ("samples", "gather", "copy")  # the causes that a graph on the GPU removes
CAUSES = {
    "samples": "sampling",
    "gather": "gathering features",
    "fetch": "fetching remote features",
    "copy": "copying to the GPU",
    "embeddings": "learned embeddings",
    "compute": "model computation",
    "cores": "waiting for a CPU core",
    "slow_rank": "one slow trainer",
    "exchange": "exchanging messages",
    "allreduce": "the gradient all-reduce",
    "straggler": "waiting for stragglers",
    "checkpoint": "checkpoints",
    "driver": "waiting for the driver",
    "other": "other work",
}


@dataclass(frozen=True)
class Finding:
    """One of `CAUSES`, the share of a step that it takes, and what to do about it."""

    cause: str
    share: float
    text: str

    def __str__(self) -> str:
        return f"{CAUSES[self.cause]}, {self.share:.0%} of a step. {self.text}"


def slowest(profile: StepProfile) -> Rank:
    """Return the rank that waits least for the others."""
    return min(profile.ranks, key=lambda rank: rank.seconds["straggler"])


def costs(profile: StepProfile) -> dict[str, float]:
    """Return the seconds of a step by cause.

    The slowest rank's forward, backward and optimiser time is split in three: what a typical rank spends on a core or
    its GPU (`compute`), waiting for a core (`cores`), and what this rank takes beyond the others (`slow_rank`).
    """
    rank = slowest(profile)
    others = [each for each in profile.ranks if each is not rank] or [rank]
    usual_s = min(rank.computing_s, median(each.computing_s for each in others))
    busy_s = usual_s if profile.on_gpus else min(usual_s, median(each.counts["compute_s"] for each in others))
    # If all ranks wait for cores, one is bound to wait longer. So a rank counts as slow only beyond that wait.
    slow_s = max(0, rank.computing_s - usual_s - (usual_s - busy_s))
    computing = {"compute": busy_s, "cores": rank.computing_s - busy_s - slow_s, "slow_rank": slow_s}
    waits = {phase: seconds for phase, seconds in rank.seconds.items() if phase not in COMPUTING}
    return dict.fromkeys(CAUSES, 0.0) | waits | computing


def findings(record: Record, profile: StepProfile) -> list[Finding]:
    """Return the large causes, the bottleneck first.

    An overhead counts twice as much as the model's computation, since it can be removed without changing the model.
    """
    seconds, explanations = costs(profile), _Explanations(record, profile)
    shares = {cause: value / max(1e-9, sum(seconds.values())) for cause, value in seconds.items() if cause in CAUSES}
    weights = shares | {"compute": min(shares["compute"] / 2, _WORSE_THAN_COMPUTING)}
    order = sorted(shares, key=lambda cause: -weights[cause])
    told = [cause for cause in order if cause == order[0] or shares[cause] >= _WORTH_TELLING]
    return [Finding(cause, shares[cause], explanations.of(cause)) for cause in told]


class _Explanations:
    """The sentences that explain each cause and name its remedies. Each key of `CAUSES` has a method of that name."""

    def __init__(self, record: Record, profile: StepProfile) -> None:
        self._record, self._profile, self._rank = record, profile, slowest(profile)
        self._plan = record.nodes.get(self._rank.node, {})
        self._can, self._advise = Remedies(record, profile, self._plan), Advice().sentence
        self._is_whole = record.setting("training.mode") == "full_graph"
        self._holds_features = self._plan.get("graph_on") == "device" and self._plan["device_share"] >= 1

    def of(self, cause: str) -> str:
        explain: Callable[[], str] = getattr(self, f"_{cause}")
        return explain() + (self._graph_on() if cause in _FEEDING else "")

    @property
    def _fewer_rows(self) -> list[Remedy | None]:
        """The ways to give a batch fewer graph nodes. Those that leave no more neighbours out come first."""
        return [self._can.stored_sum, self._can.labor, self._can.smaller_steps]

    def _graph_on(self) -> str:
        """Return a space and a sentence on moving the graph to the GPU, for a GPU trainer that samplers feed."""
        if not self._profile.on_gpus or self._is_whole or self._plan.get("graph_on") == "device":
            return ""
        if reason := self._plan.get("why_host"):
            return f" resources.graph_on cannot move this work to the GPU, since {reason}."
        return self._advise(self._can.setting_to("resources.graph_on", "auto"), to="sample and gather on the GPU")

    def _samples(self) -> str:
        """LABOR is not offered here, since it reads all of a node's edges to choose among them."""
        rank, can = self._rank, self._can
        if self._plan.get("graph_on") == "device":
            fact = f"Sampling on the device of {rank.name} cannot keep up."
            fact += self._advise(can.stored_sum, can.smaller_steps, to="sample less")
            purpose = "get more than one sampler, if it had to give the edges back"
            return fact + self._advise(can.setting_to("resources.graph_on", "host"), to=purpose)
        if rank.background["neighbours"] > rank.background["sampling"]:
            fact = f"The samplers of {rank.name} mostly wait for neighbours from other cluster nodes."
            return fact + self._advise(
                can.more_memory, can.larger_cache, to="let its node keep a copy of the other partitions' edges"
            )
        fact = f"Sampling for {rank.name} cannot keep up."
        return fact + self._advise(can.more_samplers, can.stored_sum, can.smaller_steps)

    def _gather(self) -> str:
        if self._plan.get("features_on_disk") and not self._holds_features:
            fact = "The features do not fit in memory, and are read from disk."
            return fact + self._advise(self._can.more_memory, self._can.half_features)
        return (
            f"{self._rank.name} gathers the features of {self._rank.counts['nodes']:,.0f} graph nodes "
            f"in each step.{self._advise(self._can.half_features, *self._fewer_rows, to='gather less')}"
        )

    def _fetch(self) -> str:
        profile, can, cache = self._profile, self._can, self._plan.get("cache", 0)
        fact = f"Cluster nodes send each other {format_size(profile.sent(kind='features'))} of features per step, and"
        if profile.hit_rate is None:
            return f"{fact} sparse features are not cached.{self._advise(can.fewer_nodes, *self._fewer_rows)}"
        if cache:
            fact += f" a trainer's cache of {format_size(cache)} serves {profile.hit_rate:.0%} of the remote rows."
        else:
            fact += " there is no cache."
        fact += self._advise(can.larger_cache) or self._advise(can.more_memory, to="make room for more rows")
        return fact + self._advise(can.half_features, can.stored_sum, can.labor, to="fetch less")

    def _copy(self) -> str:
        if self._holds_features:
            return f"The plan has all features on the GPU already.{self._advise(*self._fewer_rows, to='copy less')}"
        return f"Too few features stay on the GPU.{self._advise(self._can.more_device_memory, *self._fewer_rows)}"

    def _embeddings(self) -> str:
        fact = "Every step fetches embeddings from the partitions and sends their gradients back."
        return fact + self._advise(self._can.narrower_embeddings, *self._fewer_rows)

    def _compute(self) -> str:
        in_half = self._can.setting_to("training.precision", "bf16", "if the hardware has bf16 instructions")
        return (
            "That is the forward pass, the backward pass and the optimiser, and not overhead."
            + self._untrimmed()
            + self._advise(self._can.more_trainers, in_half, to="speed it up")
            + self._advise(*self._fewer_rows, to="compute less")
        )

    def _untrimmed(self) -> str:
        """Return a space and the sentences on a user's model that runs on every sampled node, if this one does."""
        event, start = self._record.last("untrimmed"), self._record.last("run_started")
        if not event or event["time"] < start.get("time", 0):
            return self._advise(self._can.trimming, to="compute only the rows that the next layer needs")
        return (
            f" Your model is not trimmed, so its layers compute {event['rows']:g} times the rows that are needed: "
            f"{event['reason']}."
        )

    def _cores(self) -> str:
        ranks, can = self._profile.ranks, self._can
        share = sum(rank.counts["compute_s"] for rank in ranks) / max(1e-9, sum(rank.computing_s for rank in ranks))
        return (
            f"The trainers had a CPU core for only {share:.0%} of their compute time, so they compete for cores with "
            "each other or with other programs, unless your model sleeps or reads files."
        ) + self._advise(can.more_cores, can.fewer_trainers, can.fewer_samplers)

    def _slow_rank(self) -> str:
        rank, ranks = self._rank, self._profile.ranks
        usual = min((each for each in ranks if each is not rank), key=lambda each: each.computing_s, default=rank)
        fact = (
            f"{rank.name} on node {self._record.node_name(rank.node)} computes for {duration(rank.computing_s)} "
            f"per step, and {usual.name} for {duration(usual.computing_s)}."
        )
        if rank.counts["shards"] > _UNEVEN * usual.counts["shards"]:
            return f"{fact} It gets more of each batch's shards.{self._advise(self._can.even_shards)}"
        if rank.counts["edges"] > _UNEVEN * usual.counts["edges"]:
            fact += f" Its subgraphs have {rank.counts['edges']:,.0f} edges against {usual.counts['edges']:,.0f}."
            return fact + self._advise(self._can.smaller_steps, to="even them out")
        same = "Its part of the graph may be more work." if self._is_whole else "It has no more work than the others."
        elsewhere = ", or keep trainers off it with resources.placement" * (self._profile.nodes > 1)
        return f"{fact} {same} Look for other load on that node{elsewhere}."

    def _exchange(self) -> str:
        remedy = self._can.setting_to("training.remote_neighbors", "hybrid") or self._can.more_memory
        fact = "In each layer, trainers wait for the activations of neighbours in other partitions."
        return fact + self._advise(remedy, to="let a trainer compute those itself where that is faster")

    def _allreduce(self) -> str:
        size = self._profile.sent(kind="gradients")
        between = f", which sends {format_size(size)} between cluster nodes" if size else ""
        return self._fixed_cost(f"Every step sums the trainers' gradients{between}.")

    def _straggler(self) -> str:
        fact = "Each step waits for its slowest trainer, and which one that is varies, as on a busy machine."
        return fact + self._advise(self._can.larger_steps, to="even that out")

    def _checkpoint(self) -> str:
        fact = "Training pauses while a checkpoint is taken."
        return fact + self._advise(*self._can.rarer_checkpoints, to="save less often")

    def _driver(self) -> str:
        return self._fixed_cost(
            "Steps are so short that trainers wait for the driver, the process that hands out each step."
        )

    def _other(self) -> str:
        return self._fixed_cost("That is the fixed overhead of every step.")

    def _fixed_cost(self, fact: str) -> str:
        return fact + self._advise(self._can.larger_steps, to="make that a smaller share")
