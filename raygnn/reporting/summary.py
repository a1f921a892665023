"""The sentences and tables of a report, which the terminal and the HTML page share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raygnn.reporting.diagnosis import findings
from raygnn.reporting.memory import memory_lines
from raygnn.reporting.record import Record
from raygnn.reporting.remedies import Advice, shorter_validation
from raygnn.reporting.step_profile import PHASES, StepProfile, duration
from raygnn.runs.scores import STRONGER_BASELINES, closing_lines, metric_title
from raygnn.spec.errors import counted, excerpt, listing
from raygnn.spec.units import format_size
from raygnn.telemetry.metering import add_to

_MOST_COLUMNS = 8


@dataclass(frozen=True)
class Table:
    """Rows of text under a header. `str` aligns the columns for a terminal."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    is_words: bool = False
    """Whether all columns are aligned left. Otherwise only the first is."""

    def __str__(self) -> str:
        lines = [[printable(cell).replace("\n", r"\n") for cell in line] for line in (self.header, *self.rows)]
        first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
        align = str.ljust if self.is_words else str.rjust
        return "\n".join("  ".join([name.ljust(first), *map(align, cells, others)]).rstrip() for name, *cells in lines)


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot send commands to a terminal."""
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)


def overview(record: Record) -> list[str]:
    """Return the opening lines: the run's progress, its result, its total time and any failures."""
    lines, steps = [], record.last("training_started").get("steps")
    if record.steps and steps:
        lines.append(
            f"{record.steps[-1]['step']:,} of {counted(steps, 'step')}, {counted(len(record.epochs), 'epoch')}."
        )
    if record.result.get("metrics"):
        lines += closing_lines(record.result)
    if sizes := split_sizes(record):
        lines.append(f"Split sizes: {', '.join(f'{split} {size:,}' for split, size in sizes.items())}.")
    if stages := {name: seconds for name, seconds in record.stages.items() if seconds > 0}:
        parts = ", ".join(f"{name} {duration(seconds)}" for name, seconds in stages.items())
        lines.append(f"Total time {duration(sum(stages.values()))}: {parts}.")
        if stages.get("validation", 0) > stages.get("training", 0) and record.setting("training.mode") == "sampled":
            lines.append(f"Validation takes longer than training.{Advice().sentence(*shorter_validation(record))}")
    changes = {"lost actor": "actor_lost", "resize": "resized", "rollback": "rolled_back", "resumption": "resumed"}
    if found := [counted(count, noun) for noun, kind in changes.items() if (count := len(record.all(kind)))]:
        lines.append(f"The run had {listing(found)}.")
    lines += _pause_lines(record) + memory_lines(record)
    if record.damaged:
        lines.append(f"This report skips damaged lines of events.jsonl: {listing(record.damaged, 5)}.")
    return lines


def _pause_lines(record: Record) -> list[str]:
    """Return a line on the workers whose processes were stopped. The phases of a step cannot show whose that was."""
    paused_s: dict[str, float] = {}
    for event in record.all("paused"):
        add_to(paused_s, event["seconds"])
    longest = [f"{name} for {duration(paused_s[name])}" for name in sorted(paused_s, key=lambda name: -paused_s[name])]
    return [f"Something paused {listing(longest, 3)}."] if longest else []


def split_sizes(record: Record) -> dict[str, int]:
    """Return the number of seeds in each split. Runs of raygnn 0.1 did not record them."""
    return dict(record.result.get("split_sizes") or record.last("scoring").get("split_sizes", {}))


def quality_lines(record: Record) -> list[str]:
    """Return what the terminal says in place of the page's loss curves and confusion matrix."""
    lines, epochs = [], [epoch for epoch in record.history if epoch["val"].get("loss") is not None]
    if epochs:
        lowest, last = min(epochs, key=lambda epoch: epoch["val"]["loss"]), epochs[-1]
        earlier = f" It was lowest after epoch {lowest['epoch']}, at {lowest['val']['loss']:.4f}."
        lines.append(
            f"The validation loss after epoch {last['epoch']} is {last['val']['loss']:.4f}."
            + earlier * (lowest is not last)
        )
    if mistakes := record.result.get("confusion", {}).get("val", {}).get("mistakes"):
        told = (f"{excerpt(label)!r} taken for {excerpt(other)!r} ({count:,})" for label, other, count in mistakes[:3])
        lines.append(f"The commonest mistakes in validation: {', '.join(told)}.")
    return lines


def bottleneck_lines(record: Record, profile: StepProfile | None) -> list[str]:
    """Return a line for the bottleneck, and one for each of the next two large costs, all with advice."""
    if profile is None:
        return ["No step has been timed, so there is no bottleneck to name."]
    first, *others = findings(record, profile)
    return [f"Bottleneck: {first}", *(f"Another cost: {each}" for each in others[:2])]


def step_facts(profile: StepProfile) -> list[str]:
    """Return the sentences that describe the mean step: its time, its size and its traffic."""
    basis = f"{counted(profile.steps, 'warm-up step')}, since the run has no later ones"
    if not profile.is_warm_up:
        basis = f"{counted(profile.steps, 'step')}, after {duration(profile.warm_up_s)} of warm-up"
    lines = [
        f"A step trains on {profile.seeds:,.0f} seeds (training examples) and takes {duration(profile.wall_s)}, "
        f"with {counted(len(profile.ranks), 'trainer')} on {counted(profile.nodes, 'cluster node')}: "
        f"{profile.seeds / profile.wall_s:,.0f} seeds per second. That is the mean of {basis}. The phases below, "
        f"without 'other', add up to {profile.accounted:.0%} of that time."
    ]
    if nodes := profile.count("nodes"):
        lines.append(f"Each step samples {nodes:,.0f} graph nodes and {profile.count('edges'):,.0f} edges.")
    if profile.traffic:
        size, calls = format_size(profile.sent()), profile.sent("calls")
        lines.append(f"Cluster nodes send each other {size} per step, in {calls:.1f} calls.")
    if profile.hit_rate is not None:
        lines.append(f"The feature caches serve {profile.hit_rate:.0%} of the rows needed from other cluster nodes.")
    if on_device := profile.count("device_cache_hits"):
        lines.append(f"{on_device / profile.count('nodes'):.0%} of the feature rows needed are already on the device.")
    if sampled := profile.count("device_shards"):
        lines.append(f"The trainers sample {sampled / profile.count('shards'):.0%} of the shards on their own devices.")
    return lines


def phase_table(profile: StepProfile) -> Table:
    """Return each trainer's milliseconds per step in each phase. If there are many, only the slowest get a column."""
    slowest = sorted(profile.ranks, key=lambda rank: rank.seconds["straggler"])[:_MOST_COLUMNS]
    ranks, total = [rank for rank in profile.ranks if rank in slowest], sum(profile.phases.values())
    rows = [
        [PHASES[phase], f"{seconds / total:.0%}", *(f"{1000 * rank.seconds[phase]:.1f}" for rank in ranks)]
        for phase, seconds in profile.phases.items()
    ]
    return Table(["phase (ms per step)", "share", *(rank.name for rank in ranks)], rows)


def background_table(profile: StepProfile) -> Table:
    """Return the time per step that each trainer's samplers and loader thread spend on preparing its batches."""
    doing = {"sampling": "sampling", "neighbours": "waiting for remote neighbours"}
    doing |= {phase: PHASES[phase] for phase in ("gather", "fetch", "copy")}
    rows = [
        [rank.name, *(f"{1000 * rank.background[phase]:.1f}" for phase in doing), f"{rank.counts['edges']:,.0f}"]
        for rank in profile.ranks
    ]
    return Table(["ms per step", *doing.values(), "sampled edges"], rows)


def traffic_table(record: Record, profile: StepProfile) -> Table:
    rows = [
        [record.node_name(source), record.node_name(to), kind, format_size(sizes["bytes"]), f"{sizes['calls']:.1f}"]
        for (source, to, kind), sizes in sorted(profile.traffic.items(), key=lambda each: -each[1]["bytes"])
    ]
    return Table(["from", "to", "data", "size per step", "calls per step"], rows)


def metrics_table(record: Record) -> Table:
    """Return the final metrics: a row for each metric, and a column for each split and for each of its baselines."""
    result, columns = record.result, dict[str, Any]()
    baselines = result.get("baselines", {})
    for split, scores in result.get("metrics", {}).items():
        columns |= {split: scores, f"{split} baseline": baselines.get(split)}
        columns |= {f"{split} {key} baseline": baselines.get(key, {}).get(split) for key in STRONGER_BASELINES}
    columns = {title: scores for title, scores in columns.items() if scores}
    rows = [
        [metric_title(name, result), *(number(scores.get(name)) for scores in columns.values())]
        for name in dict.fromkeys(name for scores in columns.values() for name in scores)
    ]
    return Table(["metric", *columns], rows)


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"
