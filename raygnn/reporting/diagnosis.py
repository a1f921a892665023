"""Finds a run's bottleneck, and the setting that would help.

A step takes as long as its slowest rank, so the causes come from that rank's phases. The time that the other ranks wait
for it is not a cause: whatever the slowest rank does meanwhile is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from raygnn.reporting.record import Record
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
    seconds, advice = costs(profile), _Advice(record, profile)
    shares = {cause: value / max(1e-9, sum(seconds.values())) for cause, value in seconds.items() if cause in CAUSES}
    weights = shares | {"compute": min(shares["compute"] / 2, _WORSE_THAN_COMPUTING)}
    order = sorted(shares, key=lambda cause: -weights[cause])
    told = [cause for cause in order if cause == order[0] or shares[cause] >= _WORTH_TELLING]
    return [Finding(cause, shares[cause], advice.on(cause)) for cause in told]


class _Advice:
    """The sentences that explain each cause and name its remedy. Each key of `CAUSES` has a method of that name."""

    def __init__(self, record: Record, profile: StepProfile) -> None:
        self._record, self._profile, self._rank = record, profile, slowest(profile)
        self._plan = record.nodes.get(self._rank.node, {})
        self._is_whole = record.setting("training.mode") == "full_graph"
        self._fan_outs = f"lower training.num_neighbors (now {record.setting('training.num_neighbors')})"
        self._larger_steps = f"raise training.batch_size (now {record.setting('training.batch_size')})"
        if self._is_whole:
            self._fan_outs = "lower model.hidden" if record.setting("model.hidden") else "use smaller layers"
            self._larger_steps = "lower resources.trainers" if len(profile.ranks) > 1 else "use a larger graph or model"
        self._holds_features = self._plan.get("graph_on") == "device" and self._plan["device_share"] >= 1
        self._can_halve = record.setting("graph.feature_dtype") not in ("fp16", "bf16")

    def on(self, cause: str) -> str:
        explain: Callable[[], str] = getattr(self, f"_{cause}")
        return explain() + (self._graph_on if cause in _FEEDING else "")

    @property
    def _graph_on(self) -> str:
        """A space and a sentence on moving the graph to the GPU, for a GPU trainer that samplers feed."""
        if not self._profile.on_gpus or self._is_whole or self._plan.get("graph_on") == "device":
            return ""
        if reason := self._plan.get("why_host"):
            return f" resources.graph_on cannot move this work to the GPU, since {reason}."
        return " Or set resources.graph_on=auto, to sample and gather on the GPU."

    def _samples(self) -> str:
        rank, samplers = self._rank, self._plan.get("samplers", 1)
        if self._plan.get("graph_on") == "device":
            return (
                f"Sampling on the device of {rank.name} cannot keep up. To sample less, {self._fan_outs}. If it had to "
                "give the edges back, it has only one sampler, and resources.graph_on=host gives it more."
            )
        if rank.background["neighbours"] > rank.background["sampling"]:
            return (
                f"The samplers of {rank.name} mostly wait for neighbours from other cluster nodes. A node with "
                "enough memory keeps a copy of the other partitions' edges, so "
                "raise resources.memory_per_node, and leave resources.feature_cache above 0."
            )
        return (
            f"Sampling for {rank.name} cannot keep up. Raise resources.samplers (now {samplers}) if its "
            f"cluster node has cores to spare, or {self._fan_outs}."
        )

    def _gather(self) -> str:
        if self._plan.get("features_on_disk") and not self._holds_features:
            return "The features do not fit in memory, and are read from disk. Raise resources.memory_per_node."
        return (
            f"{self._rank.name} copies the features of {self._rank.counts['nodes']:,.0f} graph nodes "
            "into its batches in each step. To copy less, "
            f"{'set graph.feature_dtype=fp16, or ' * self._can_halve}{self._fan_outs}."
        )

    def _fetch(self) -> str:
        profile, cache = self._profile, self._plan.get("cache", 0)
        fact = f"Cluster nodes send each other {format_size(profile.sent(kind='features'))} of features per step"
        if profile.hit_rate is None:
            return f"{fact}, and sparse features are not cached. Use fewer cluster nodes, or {self._fan_outs}."
        if not cache:
            remedy = "Raise resources.memory_per_node to make room for resources.feature_cache"
            if self._record.setting("resources.feature_cache") != "auto":
                remedy = "Set resources.feature_cache=auto"
            return f"{fact}, and there is no cache. {remedy}."
        halving = ", or set graph.feature_dtype=fp16 to halve each row" * self._can_halve
        return (
            f"{fact}, and a trainer's cache of {format_size(cache)} serves {profile.hit_rate:.0%} of the remote "
            f"rows. Raise resources.feature_cache{halving}."
        )

    def _copy(self) -> str:
        if self._holds_features:
            return f"The plan has all features on the GPU already. To copy less, {self._fan_outs}."
        return f"Raise resources.device_memory, so that more features stay on the GPU, or {self._fan_outs}."

    def _embeddings(self) -> str:
        return (
            "Every step fetches embeddings from the partitions and sends their gradients back. Lower "
            f"model.embeddings, or {self._fan_outs}."
        )

    def _compute(self) -> str:
        in_half = "set training.precision=bf16, " * (self._record.setting("training.precision") != "bf16")
        hardware = "GPUs" if self._profile.on_gpus else "cores or GPUs"
        return (
            "That is the forward pass, the backward pass and the optimiser, and not overhead. To speed it up, raise "
            f"resources.trainers and add {hardware}, {in_half}or {self._fan_outs}."
        )

    def _cores(self) -> str:
        ranks = self._profile.ranks
        share = sum(rank.counts["compute_s"] for rank in ranks) / max(1e-9, sum(rank.computing_s for rank in ranks))
        remedy = "Stop the machine's other programs, or use a machine with more cores."
        if len(ranks) > 1 or self._plan.get("samplers", 1) > 1:
            remedy = "Give the cluster nodes more cores, or lower resources.trainers or resources.samplers."
        return (
            f"The trainers had a CPU core for only {share:.0%} of their compute time, so processes are competing for "
            f"cores, unless your model sleeps or reads files. {remedy}"
        )

    def _slow_rank(self) -> str:
        rank, ranks = self._rank, self._profile.ranks
        usual = min((each for each in ranks if each is not rank), key=lambda each: each.computing_s, default=rank)
        fact = (
            f"{rank.name} on node {self._record.node_name(rank.node)} computes for {duration(rank.computing_s)} "
            f"per step, and {usual.name} for {duration(usual.computing_s)}."
        )
        if rank.counts["shards"] > _UNEVEN * usual.counts["shards"]:
            return (
                f"{fact} It gets more of each batch's shards. Make training.shards a multiple of the {len(ranks)} "
                "trainers."
            )
        if rank.counts["edges"] > _UNEVEN * usual.counts["edges"]:
            return (
                f"{fact} Its subgraphs have {rank.counts['edges']:,.0f} edges against {usual.counts['edges']:,.0f}. "
                f"To even them out, {self._fan_outs}."
            )
        same = "Its part of the graph may be more work. " if self._is_whole else "It has no more work than the others. "
        return f"{fact} {same}Look for other load on that node, or keep trainers off it with resources.placement."

    def _exchange(self) -> str:
        return (
            "In each layer, trainers wait for the activations of neighbours in other partitions. With "
            f"training.remote_neighbors=hybrid (now {self._record.setting('training.remote_neighbors')}), a trainer "
            "computes those itself where that is faster, as far as resources.memory_per_node allows."
        )

    def _allreduce(self) -> str:
        size = self._profile.sent(kind="gradients")
        between = f", which sends {format_size(size)} between cluster nodes" if size else ""
        return f"Every step sums the trainers' gradients{between}. To make that a smaller share, {self._larger_steps}."

    def _straggler(self) -> str:
        return (
            "Each step waits for its slowest trainer, and which one that is varies, as on a busy machine. To even "
            f"that out, {self._larger_steps}."
        )

    def _checkpoint(self) -> str:
        return "To save less often, raise checkpoints.every_s, or checkpoints.every_steps if that is set."

    def _driver(self) -> str:
        return (
            "Steps are so short that trainers wait for the driver, the process that hands out each step. To make that "
            f"a smaller share, {self._larger_steps}."
        )

    def _other(self) -> str:
        return f"That is the fixed overhead of every step. To make it a smaller share, {self._larger_steps}."
