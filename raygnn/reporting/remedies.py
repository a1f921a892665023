"""The changes to a job that a report can suggest.

Each property of `Remedies` is None if the job has that value already, is at the end of the setting's range, or would
be refused with it. `Advice` puts them into sentences, and leaves out any that would contradict an earlier one.
"""

from dataclasses import dataclass
from typing import Any

from raygnn.reporting.memory import is_over_budget
from raygnn.reporting.record import Record
from raygnn.reporting.step_profile import StepProfile
from raygnn.spec.job import MOST_SAMPLERS, MOST_TRAINERS
from raygnn.spec.model import DEFAULT_WIDTH

_LEAST_SHARED = 0.1  # LABOR gains little unless this share of the sampled edges have a repeated source.
_TRAINERS, _FAN_OUTS = "resources.trainers", "training.num_neighbors"


@dataclass(frozen=True)
class Remedy:
    """A clause such as "raise training.batch_size (now 64)". Two with the same `key` agree if their `change` does."""

    key: str
    change: str
    text: str
    explanation: str = ""


class Advice:
    """Words the remedies of one report. Ask in order of importance, since the first to change a setting prevails."""

    def __init__(self) -> None:
        self._changes: dict[str, str] = {}

    def sentence(self, *remedies: Remedy | None, to: str = "") -> str:
        """Return a space and a sentence that offers the remedies, for the purpose `to`, or "" if none is left."""
        clauses = []
        for remedy in filter(None, remedies):
            explains = remedy.explanation and remedy.key not in self._changes
            if self._changes.setdefault(remedy.key, remedy.change) == remedy.change:
                clauses.append(f"{remedy.text} ({remedy.explanation})" if explains else remedy.text)
        text = f"to {to}, " * bool(to) + ", or ".join(clauses)
        return f" {text[0].upper()}{text[1:]}." if clauses else ""


def _moved(verb: str, key: str, now: Any, more: str = "") -> Remedy:
    return Remedy(key, verb, f"{verb} {key} (now {now}){more}")


def _above(value: Any, least: int) -> bool:
    """A value from the environment is recorded as its variable's name, so it need not be a number."""
    return isinstance(value, int | float) and value > least


def _hops(fan_outs: Any) -> list[list[int]]:
    """Return the fan-outs of each edge type."""
    lists = fan_outs.values() if isinstance(fan_outs, dict) else [fan_outs]
    return [each for each in lists if isinstance(each, list) and each and all(isinstance(hop, int) for hop in each)]


def _lower_fan_outs(record: Record, key: str) -> Remedy | None:
    """A last fan-out of -1 is the cheapest there is, if the job has the stored sum."""
    now = record.setting(key)
    is_stored = bool(record.last("options").get("stored_sum")) and all(hops[-1] == -1 for hops in _hops(now))
    if not any(hop not in (0, 1) for hops in _hops(now) for hop in hops[: len(hops) - is_stored]):
        return None
    return _moved("lower", key, now, " before its last hop" * is_stored)


def shorter_validation(record: Record) -> list[Remedy | None]:
    """Return the ways to shorten each epoch's validation. Only a split by fractions has a `val` to lower."""
    share = record.setting("graph.split.val")
    fewer_seeds = _moved("lower", "graph.split.val", share) if _above(share, 0) else None
    return [_lower_fan_outs(record, "training.eval_num_neighbors"), fewer_seeds]


class Remedies:
    """What one run could change. `plan` is that of the cluster node that holds the run up."""

    def __init__(self, record: Record, profile: StepProfile, plan: dict[str, Any]) -> None:
        self._record, self._profile, self._plan, self._setting = record, profile, plan, record.setting
        self._options = record.last("options")
        self._trainers, self._samplers = len(profile.ranks), plan.get("samplers", 1)
        self._is_whole = record.setting("training.mode") == "full_graph"
        self._is_local = record.setting("resources.executor") == "local"

    def setting_to(self, key: str, value: str, explanation: str = "") -> Remedy | None:
        return None if self._setting(key) == value else Remedy(key, value, f"set {key}={value}", explanation)

    # Workers and hardware

    @property
    def more_trainers(self) -> Remedy | None:
        hardware = "GPUs" if self._profile.on_gpus else "cores or GPUs"
        if self._trainers >= MOST_TRAINERS or self._profile.seeds < 2 * self._trainers:
            return None
        if self._is_local:
            return self.setting_to("resources.executor", "ray", f"it can run several trainers, given the {hardware}")
        limits = self._setting("resources.trainers.max"), self._setting("training.shards")
        if all(_above(limit, self._trainers) for limit in limits):
            return Remedy(_TRAINERS, "raise", f"add {hardware} for the {min(limits)} trainers that the job allows")
        more = f" with {hardware} for them, and training.shards too if the job sets that"
        return _moved("raise", _TRAINERS, self._trainers, more)

    @property
    def fewer_trainers(self) -> Remedy | None:
        return _moved("lower", _TRAINERS, self._trainers) if self._trainers > 1 else None

    @property
    def fewer_nodes(self) -> Remedy | None:
        return Remedy(_TRAINERS, "lower", "use fewer cluster nodes") if self._profile.nodes > 1 else None

    @property
    def even_shards(self) -> Remedy | None:
        """It holds only for today's number of trainers, so it has their key."""
        shards = self._setting("training.shards")
        if not _above(shards, 0) or not shards % self._trainers:
            return None
        even = shards + -shards % self._trainers
        even -= self._trainers * (even > MOST_TRAINERS)
        return Remedy(_TRAINERS, "keep", f"set training.shards={even}, a multiple of the {self._trainers} trainers")

    @property
    def more_cores(self) -> Remedy:
        return Remedy("cores", "raise", f"give the {'machine' if self._is_local else 'cluster nodes'} more cores")

    @property
    def more_samplers(self) -> Remedy | None:
        if self._is_local or self._samplers >= MOST_SAMPLERS:
            return None
        if _above(self._setting("resources.samplers"), self._samplers):  # The plan had no room for all of them.
            return self.more_memory
        return _moved("raise", "resources.samplers", self._samplers, " if the node has cores to spare")

    @property
    def fewer_samplers(self) -> Remedy | None:
        return _moved("lower", "resources.samplers", self._samplers) if self._samplers > 1 else None

    @property
    def more_memory(self) -> Remedy:
        return self._larger_budget("resources.memory_per_node", "use cluster nodes with more memory")

    @property
    def more_device_memory(self) -> Remedy:
        return self._larger_budget("resources.device_memory", "use devices with more memory")

    def _larger_budget(self, key: str, otherwise: str) -> Remedy:
        now = self._setting(key)
        return Remedy(key, "raise", otherwise) if now in (None, "100%") else _moved("raise", key, now)

    @property
    def larger_cache(self) -> Remedy | None:
        return self.setting_to("resources.feature_cache", "auto", "the largest that fits")

    # The size of a step

    @property
    def larger_steps(self) -> Remedy | None:
        if self._is_whole:
            return self.fewer_trainers
        now, seeds = self._setting("training.batch_size"), self._record.last("scoring").get("split_sizes", {})
        takes_all = _above(now, 0) and now >= seeds.get("train", now + 1)
        return None if takes_all or is_over_budget(self._record) else _moved("raise", "training.batch_size", now)

    @property
    def smaller_steps(self) -> Remedy | None:
        """Lower fan-outs, or narrower layers for a job that samples nothing."""
        if self._is_whole:
            if (hidden := self._setting("model.hidden")) is None:
                return Remedy("model.hidden", "lower", "use smaller layers")
            heads = self._setting("model.heads")
            is_wide = _above(hidden, heads if _above(heads, 1) else 1)
            return _moved("lower", "model.hidden", hidden) if is_wide else None
        return _lower_fan_outs(self._record, _FAN_OUTS)

    @property
    def stored_sum(self) -> Remedy | None:
        """The table costs one pass over all edges, so the run must sample more edges than that."""
        now, steps = self._setting(_FAN_OUTS), self._record.last("training_started").get("steps", 0)
        if not (self._options.get("stored_sum") and isinstance(now, list) and _hops(now) and now[-1] > 0):
            return None
        if steps * self._profile.count("edges") < self._options["edges"]:
            return None
        value = f"[{','.join(map(str, [*now[:-1], -1]))}]"
        return self.setting_to(_FAN_OUTS, value, "the last hop then comes from a sum that is stored for each node")

    @property
    def labor(self) -> Remedy | None:
        """LABOR has a choice only where nodes have more neighbours than a fan-out, and gains where they share some."""
        if not self._options.get("labor"):
            return None
        rows, edges = self._profile.count("nodes") - self._profile.seeds, self._profile.count("edges")
        drawn = [hops[: len(hops) - bool(self.stored_sum)] for hops in _hops(self._setting(_FAN_OUTS))]
        has_choice = any(0 < hop < self._options["degree"] for hops in drawn for hop in hops)
        if not has_choice or rows >= (1 - _LEAST_SHARED) * edges:
            return None
        return self.setting_to("training.sampling", "labor", "nodes then share more of their sampled neighbours")

    @property
    def trimming(self) -> Remedy | None:
        is_off = self._setting("model.import") and self._setting("model.trim") is False
        return self.setting_to("model.trim", "true") if is_off and not self._is_whole else None

    @property
    def half_features(self) -> Remedy | None:
        """Unlike fp16, bf16 refuses no value."""
        if not self._options.get("half_features"):
            return None
        if self._setting("graph.store"):
            return Remedy("graph.feature_dtype", "bf16", "build the store again with graph.feature_dtype=bf16")
        return self.setting_to("graph.feature_dtype", "bf16")

    @property
    def narrower_embeddings(self) -> Remedy | None:
        now = self._setting("model.embeddings")
        now = DEFAULT_WIDTH if now is None else now
        is_wide = any(_above(width, 1) for width in (now.values() if isinstance(now, dict) else [now]))
        return _moved("lower", "model.embeddings", now) if is_wide else None

    @property
    def rarer_checkpoints(self) -> list[Remedy]:
        keys = "checkpoints.every_steps", "checkpoints.every_s"
        return [_moved("raise", key, now) for key in keys if (now := self._setting(key))]
