"""What holds a step up, in plain words, and the setting that would help.

A step takes as long as its slowest rank, so the causes are read off that rank: where the others wait for it, the cause
is whatever it spends the time on.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from raygnn.reporting.record import Record
from raygnn.reporting.step_profile import Rank, StepProfile, duration
from raygnn.spec.units import format_size
from raygnn.telemetry.metering import COMPUTING

_WORTH_TELLING, _WORSE_THAN_COMPUTING = 0.1, 0.25  # shares of a step
_UNEVEN = 1.15
CAUSES = {
    "samples": "sampling",
    "gather": "gathering features",
    "fetch": "fetching remote features",
    "copy": "copying to the GPU",
    "embeddings": "learned embeddings",
    "compute": "the model's arithmetic",
    "cores": "shared cores",
    "slow_rank": "one slow rank",
    "exchange": "exchanging messages",
    "allreduce": "the all-reduce",
    "straggler": "uneven steps",
    "checkpoint": "checkpoints",
    "driver": "the driver",
    "other": "other work",
}


@dataclass(frozen=True)
class Finding:
    cause: str
    share: float
    text: str

    def __str__(self) -> str:
        return f"{CAUSES[self.cause]}, {self.share:.0%} of a step. {self.text}"


def slowest(account: StepProfile) -> Rank:
    return min(account.ranks, key=lambda rank: rank.seconds["straggler"])


def costs(account: StepProfile) -> dict[str, float]:
    """The seconds of a step by cause."""
    rank = slowest(account)
    others = [each for each in account.ranks if each is not rank] or [rank]
    usual_s = min(rank.computing_s, median(each.computing_s for each in others))
    busy_s = usual_s if account.on_gpus else min(usual_s, median(each.counts["compute_s"] for each in others))
    # Where all must wait for a core, one of them is bound to wait longer.
    slow_s = max(0, rank.computing_s - usual_s - (usual_s - busy_s))
    computing = {"compute": busy_s, "cores": rank.computing_s - busy_s - slow_s, "slow_rank": slow_s}
    waits = {phase: seconds for phase, seconds in rank.seconds.items() if phase not in COMPUTING}
    return dict.fromkeys(CAUSES, 0.0) | waits | computing


def findings(record: Record, account: StepProfile) -> list[Finding]:
    """The bottleneck comes first. An overhead counts double, since it can be had back without doing less."""
    seconds, advice = costs(account), _Advice(record, account)
    shares = {cause: value / max(1e-9, sum(seconds.values())) for cause, value in seconds.items() if cause in CAUSES}
    weights = shares | {"compute": min(shares["compute"] / 2, _WORSE_THAN_COMPUTING)}
    order = sorted(shares, key=lambda cause: -weights[cause])
    told = [cause for cause in order if cause == order[0] or shares[cause] >= _WORTH_TELLING]
    return [Finding(cause, shares[cause], advice.on(cause)) for cause in told]


class _Advice:
    def __init__(self, record: Record, account: StepProfile) -> None:
        self._record, self._account, self._rank = record, account, slowest(account)
        self._plan = record.nodes.get(self._rank.node, {})
        self._is_whole = record.setting("training.mode") == "full_graph"
        self._fan_outs = f"lower training.num_neighbors (now {record.setting('training.num_neighbors')})"
        self._larger_steps = f"raise training.batch_size (now {record.setting('training.batch_size')})"
        if self._is_whole:
            self._fan_outs = "lower model.hidden" if record.setting("model.hidden") else "narrow the model"
            self._larger_steps = (
                "lower resources.trainers" if len(account.ranks) > 1 else "it would take a larger graph or model"
            )
        self._can_halve = record.setting("graph.feature_dtype") not in ("fp16", "bf16")

    def on(self, cause: str) -> str:
        explain: Callable[[], str] = getattr(self, f"_{cause}")
        return explain()

    def _samples(self) -> str:
        rank, samplers = self._rank, self._plan.get("samplers", 1)
        if rank.background["neighbours"] > rank.background["sampling"]:
            return (
                f"The samplers of {rank.name} mostly wait for neighbours on other nodes. A node copies the others' "
                "edges if it has room, so raise resources.memory_per_node, and leave resources.feature_cache above 0."
            )
        return (
            f"Sampling for {rank.name} cannot keep up. Raise resources.samplers (now {samplers}) if its node "
            f"has cores to spare, or {self._fan_outs}."
        )

    def _gather(self) -> str:
        if self._plan.get("features_on_disk"):
            return "The features do not fit in memory, and are read from disk. Raise resources.memory_per_node."
        return (
            f"{self._rank.name} gathers the rows of {self._rank.counts['nodes']:,.0f} nodes a step. To gather less, "
            f"{'set graph.feature_dtype=fp16, or ' * self._can_halve}{self._fan_outs}."
        )

    def _fetch(self) -> str:
        account, cache = self._account, self._plan.get("cache", 0)
        fact = f"{format_size(account.sent(kind='features'))} of features cross between nodes each step"
        if account.hit_rate is None:
            return f"{fact}, and sparse ones are not cached. Use fewer nodes, or {self._fan_outs}."
        if not cache:
            remedy = "Raise resources.memory_per_node to make room for resources.feature_cache"
            if self._record.setting("resources.feature_cache") != "auto":
                remedy = "Set resources.feature_cache=auto"
            return f"{fact}, and there is no cache. {remedy}."
        return (
            f"{fact}, and a trainer's cache of {format_size(cache)} has {account.hit_rate:.0%} of the remote rows. "
            f"Raise resources.feature_cache{', or set graph.feature_dtype=fp16 to halve them' * self._can_halve}."
        )

    def _copy(self) -> str:
        return f"Raise resources.device_memory, so that more rows stay on the GPU, or {self._fan_outs}."

    def _embeddings(self) -> str:
        return f"Their rows come from the partitions in every step. Narrow model.embeddings, or {self._fan_outs}."

    def _compute(self) -> str:
        in_half = "set training.precision=bf16, " * (self._record.setting("training.precision") != "bf16")
        hardware = "GPUs" if self._account.on_gpus else "more cores or GPUs"
        return (
            f"That is the useful work. Raise resources.trainers with {hardware} for them, {in_half}or {self._fan_outs}."
        )

    def _cores(self) -> str:
        ranks = self._account.ranks
        share = sum(rank.counts["compute_s"] for rank in ranks) / max(1e-9, sum(rank.computing_s for rank in ranks))
        return (
            f"The trainers were on a core for only {share:.0%} of the time in which they computed. Unless the model "
            "itself waits for something, give the nodes more cores, or lower resources.trainers or resources.samplers."
        )

    def _slow_rank(self) -> str:
        rank, ranks = self._rank, self._account.ranks
        usual = min((each for each in ranks if each is not rank), key=lambda each: each.computing_s, default=rank)
        fact = (
            f"{rank.name} on node {self._record.node_name(rank.node)} computes for {duration(rank.computing_s)} a "
            f"step, and {usual.name} for {duration(usual.computing_s)}."
        )
        if rank.counts["shards"] > _UNEVEN * usual.counts["shards"]:
            return f"{fact} It takes more shards. Make training.shards a multiple of the {len(ranks)} trainers."
        if rank.counts["edges"] > _UNEVEN * usual.counts["edges"]:
            return (
                f"{fact} Its subgraphs have {rank.counts['edges']:,.0f} edges against {usual.counts['edges']:,.0f}. "
                f"To even them out, {self._fan_outs}."
            )
        same = "Its part of the graph may be more work. " if self._is_whole else "Its work is no larger. "
        return f"{fact} {same}Look for other load on that node, or keep trainers off it with resources.placement."

    def _exchange(self) -> str:
        return (
            f"Trainers wait for each other's rows, with training.remote_neighbors="
            f"{self._record.setting('training.remote_neighbors')}. hybrid computes rows again where that beats sending "
            "them, as far as resources.memory_per_node has room."
        )

    def _allreduce(self) -> str:
        size = self._account.sent(kind="gradients")
        between = f", and {format_size(size)} of them cross between nodes" if size else ""
        return f"Every step sums the gradients{between}. To do more work for each sum, {self._larger_steps}."

    def _straggler(self) -> str:
        return (
            f"The ranks take turns at being the slowest, as on a busy machine. To even that out, {self._larger_steps}."
        )

    def _checkpoint(self) -> str:
        return "Raise checkpoints.every_s, or checkpoints.every_steps if that is set."

    def _driver(self) -> str:
        return f"Steps are hardly longer than the calls that ask for them, so {self._larger_steps}."

    def _other(self) -> str:
        return f"That is the fixed cost of a step, so {self._larger_steps}."
