"""A report's words and tables, which the terminal and the page both show."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raygnn.reporting.diagnosis import findings
from raygnn.reporting.record import Record
from raygnn.reporting.step_profile import PHASES, StepProfile, duration
from raygnn.runs.scores import closing_lines, metric_title
from raygnn.spec.errors import counted, listing
from raygnn.spec.units import format_size

_MOST_COLUMNS = 8


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, others)]).rstrip() for name, *cells in lines
        )


def overview(record: Record) -> list[str]:
    """How far the run has come."""
    lines, steps = [], record.last("training_started").get("steps")
    if record.steps and steps:
        lines.append(
            f"{record.steps[-1]['step']:,} of {counted(steps, 'step')}, {counted(len(record.epochs), 'epoch')}."
        )
    if record.result.get("metrics"):
        lines += closing_lines(record.result)
    if stages := {name: seconds for name, seconds in record.stages.items() if seconds > 0}:
        parts = ", ".join(f"{name} {duration(seconds)}" for name, seconds in stages.items())
        lines.append(f"{duration(sum(stages.values()))} in all: {parts}.")
        if stages.get("validation", 0) > stages.get("training", 0) and record.setting("training.mode") == "sampled":
            lines.append("Validation takes longer than training. Lower training.eval_num_neighbors or graph.split.val.")
    changes = {"lost actor": "actor_lost", "resize": "resized", "rollback": "rolled_back", "resumption": "resumed"}
    if found := [counted(count, noun) for noun, kind in changes.items() if (count := len(record.all(kind)))]:
        lines.append(f"On the way: {listing(found)}.")
    if record.damaged:
        lines.append(f"Left out, since they are damaged: the lines {listing(record.damaged, 5)} of events.jsonl.")
    return lines


def verdict(record: Record, account: StepProfile | None) -> list[str]:
    if account is None:
        return ["No step has been timed, so there is no bottleneck to name."]
    first, *others = findings(record, account)
    return [f"Bottleneck: {first}", *(f"Next: {each}" for each in others[:2])]


def step_facts(account: StepProfile) -> list[str]:
    basis = f"the {counted(account.steps, 'step')} of warm-up, which are all there is so far"
    if not account.is_warm_up:
        basis = f"{counted(account.steps, 'step')}, after {duration(account.warm_up_s)} of warm-up"
    lines = [
        f"A step of {account.seeds:,.0f} seeds takes {duration(account.wall_s)} with "
        f"{counted(len(account.ranks), 'trainer')} on {counted(account.nodes, 'node')}: "
        f"{account.seeds / account.wall_s:,.0f} seeds a second. That is the mean of {basis}. The named phases add up "
        f"to {account.accounted:.0%} of it."
    ]
    if nodes := account.count("nodes"):
        lines.append(f"It samples {nodes:,.0f} nodes and {account.count('edges'):,.0f} edges.")
    if account.traffic:
        lines.append(f"{format_size(account.sent())} cross between nodes, in {account.sent('calls'):.1f} calls.")
    if account.hit_rate is not None:
        lines.append(f"The caches have {account.hit_rate:.0%} of the remote rows.")
    if on_device := account.count("device_cache_hits"):
        lines.append(f"{on_device / account.count('nodes'):.0%} of all rows are on the GPU already.")
    return lines


def phase_table(account: StepProfile) -> Table:
    """Of many ranks, it shows those that the others wait for."""
    slowest = sorted(account.ranks, key=lambda rank: rank.seconds["straggler"])[:_MOST_COLUMNS]
    ranks, total = [rank for rank in account.ranks if rank in slowest], sum(account.phases.values())
    rows = [
        [PHASES[phase], f"{seconds / total:.0%}", *(f"{1000 * rank.seconds[phase]:.1f}" for rank in ranks)]
        for phase, seconds in account.phases.items()
    ]
    return Table(["ms of a step", "share", *(rank.name for rank in ranks)], rows)


def background_table(account: StepProfile) -> Table:
    doing = {"sampling": "samplers at work", "neighbours": "samplers waiting for other nodes"}
    doing |= {phase: PHASES[phase] for phase in ("gather", "fetch", "copy")}
    rows = [
        [rank.name, *(f"{1000 * rank.background[phase]:.1f}" for phase in doing), f"{rank.counts['edges']:,.0f}"]
        for rank in account.ranks
    ]
    return Table(["ms of a step", *doing.values(), "sampled edges"], rows)


def traffic_table(record: Record, account: StepProfile) -> Table:
    rows = [
        [record.node_name(source), record.node_name(to), kind, format_size(sizes["bytes"]), f"{sizes['calls']:.1f}"]
        for (source, to, kind), sizes in sorted(account.traffic.items(), key=lambda each: -each[1]["bytes"])
    ]
    return Table(["from", "to", "what", "bytes a step", "calls a step"], rows)


def metrics_table(record: Record) -> Table:
    """It has a row for each metric, and a column for each split and for its baseline."""
    result, columns = record.result, dict[str, Any]()
    for split, scores in result.get("metrics", {}).items():
        columns |= {split: scores, f"{split} baseline": result.get("baselines", {}).get(split)}
    columns = {title: scores for title, scores in columns.items() if scores}
    rows = [
        [metric_title(name, result), *(_number(scores.get(name)) for scores in columns.values())]
        for name in dict.fromkeys(name for scores in columns.values() for name in scores)
    ]
    return Table(["metric", *columns], rows)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"
