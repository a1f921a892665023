"""Gathers what the HTML templates show of a run: its text, tables and charts, section by section."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from raygnn.reporting import summary
from raygnn.reporting.charts import BarChart, LineChart, Mark, Points, line_chart, stacked_bars, thinned
from raygnn.reporting.confusion import Confusion, matrices
from raygnn.reporting.record import Record
from raygnn.reporting.settings import Settings
from raygnn.reporting.step_profile import PHASES, StepProfile, duration
from raygnn.reporting.summary import Table
from raygnn.runs.scores import defeat_lines, metric_title
from raygnn.spec.errors import counted
from raygnn.spec.units import MB, format_size
from raygnn.telemetry.events import Event

# In the order of PHASES. Greens are computation, blues are data loading, and warm colours are communication.
_PHASE_COLOURS = (
    *("#8562b5", "#8fb8e0", "#2f6fb3", "#1fa3a8", "#c5aee0", "#3a9a5c", "#86c79b"),
    *("#f0c060", "#e08a1e", "#c8423b", "#1f6b3c", "#8c6b4f", "#777f8a", "#ccd1d8"),
)
_INCIDENTS = {
    "actor_lost": ("actor lost", "#c8423b"),
    "resized": ("number of trainers changed", "#e08a1e"),
    "node_draining": ("node draining", "#8562b5"),
    "waiting": ("waiting for resources", "#777f8a"),
    "rolled_back": ("rolled back", "#8c6b4f"),
    "resumed": ("resumed", "#3a9a5c"),
}
_ACTOR_START = "#777f8a"
_MOST_ROWS = 200
_FAR_ABOVE = 4  # A budget of more than this many times the peak is not drawn, since it would flatten the curves.
_THIRD = 310  # of the page's width, in pixels


@dataclass(frozen=True)
class Outcome:
    """The top of a run's page: how far the run has come, its metrics and its curves."""

    name: str
    status: str
    overview: list[str]
    defeats: list[str]
    """The lines of `overview` that name a baseline that the model does not beat."""
    metrics: Table
    curves: list[LineChart]


@dataclass(frozen=True)
class StepTime:
    """The section that splits the mean step into phases, for each trainer."""

    title: str
    text: str
    chart: BarChart
    table: Table


@dataclass(frozen=True)
class OverTime:
    """A section of charts over the run's time, with a legend for their marks and a table of what those mark."""

    charts: list[LineChart]
    legend: Mapping[str, str]
    table: Table


@dataclass(frozen=True)
class Details:
    """The rest of a run's page. A section is None if the run has nothing to show in it."""

    confusion: list[Confusion]
    settings: dict[str, str]
    other_settings: dict[str, str]
    """Those that are at their defaults, or follow from others."""
    bottleneck: list[str]
    step_time: StepTime | None
    background: Table | None
    traffic: Table | None
    memory: OverTime | None
    timeline: OverTime | None


def outcome(record: Record) -> Outcome:
    return Outcome(
        record.name,
        f"{record.location}: {record.status}",
        summary.overview(record),
        defeat_lines(record.result) if record.result.get("metrics") else [],
        summary.metrics_table(record),
        curves(record.steps, record.epochs, record.last("scoring")),
    )


def details(record: Record, profile: StepProfile | None) -> Details:
    traffic = summary.traffic_table(record, profile) if profile else None
    settings = Settings.of(record)
    main = settings.main
    return Details(
        confusion=matrices(record),
        settings=main,
        other_settings={key: text for key, text in settings.values.items() if key not in main and text != "null"},
        bottleneck=summary.bottleneck_lines(record, profile),
        step_time=step_time(profile, "Where a step's time goes") if profile else None,
        background=summary.background_table(profile) if profile and profile.count("nodes") else None,
        traffic=Table(traffic.header, traffic.rows[:_MOST_ROWS]) if traffic and traffic.rows else None,
        memory=_memory(record) if record.all("memory", "actor_ready") else None,
        timeline=_timeline(record) if record.all(*_INCIDENTS) else None,
    )


def curves(steps: Sequence[Event], epochs: Sequence[Event], scoring: Event | None = None) -> list[LineChart]:
    """Chart the losses, and the validation metric that picks the best epoch. `scoring` is that event.

    A chart that would have no points is left out.
    """
    scoring = scoring or {}
    validation = f"{'sampled ' * scoring.get('sampled_validation', False)}validation"

    def validated(name: str) -> Points:
        return thinned([(event["epoch"], event["val"].get(name)) for event in epochs])

    losses = thinned([(event["step"], event["loss"]) for event in steps])
    charts = [line_chart("training loss", "step", {"loss": losses}, width=_THIRD)] if losses else []
    if held_out := validated("loss"):
        series = {"training": thinned([(event["epoch"], event["loss"]) for event in epochs]), "validation": held_out}
        charts.append(line_chart(f"{validation} loss", "epoch", series, width=_THIRD))
    for name in list(epochs[0]["val"])[:1] if epochs else ():
        if name != "loss" and (points := validated(name)):
            title = f"{validation} {metric_title(name, scoring)}"
            charts.append(line_chart(title, "epoch", {name: points}, width=_THIRD))
    return charts


def step_time(profile: StepProfile, title: str) -> StepTime:
    colours = {PHASES[key]: each for key, each in zip(PHASES, _PHASE_COLOURS, strict=True) if key in profile.phases}
    bars = {rank.name: {PHASES[key]: 1000 * rank.seconds[key] for key in profile.phases} for rank in profile.ranks}
    text = " ".join(summary.step_facts(profile))
    return StepTime(title, text, stacked_bars(bars, colours, "ms"), summary.phase_table(profile))


def _memory(record: Record) -> OverTime | None:
    zero, readings, starts = record.events[0]["time"], record.all("memory"), record.all("actor_ready")
    charts = []
    for node_id, plan in record.nodes.items():
        used = [(each["time"] - zero, each["nodes"][node_id] / MB) for each in readings if node_id in each["nodes"]]
        marks = [Mark(e["started"] - zero, f"{e['name']} starts", _ACTOR_START) for e in starts if e["node"] == node_id]
        if len(used) > 1:
            span = min([used[0][0], *(mark.x for mark in marks)]), used[-1][0]
            budget, planned = ([(x, plan[key] / MB) for x in span] for key in ("budget", "peak"))
            peak = max(y for _, y in used) * MB
            title = f"{plan['name']}: peak {format_size(peak)}, budget {format_size(plan['budget'])}"
            series = {"MB in use": thinned(used, highest=True), "planned": planned}
            if plan["budget"] <= _FAR_ABOVE * max(peak, plan["peak"]):
                series["budget"] = budget
            charts.append(line_chart(title, "seconds", series, marks, from_zero=True))
    rows = [
        [
            each["name"],
            record.node_name(each["node"]),
            duration(each["started"] - zero),
            duration(each["start_s"]),
            format_size(each["peak_bytes"]),
            format_size(each["settled_bytes"]),
        ]
        for each in sorted(starts, key=lambda each: each["started"])[:_MOST_ROWS]
    ]
    header = ["actor", "node", "started at", "time to start", "peak while starting", "memory once started"]
    legend = {"an actor starts": _ACTOR_START} if any(chart.marks for chart in charts) else {}
    return OverTime(charts, legend, Table(header, rows)) if charts or rows else None


def _timeline(record: Record) -> OverTime:
    zero, incidents = record.events[0]["time"], record.all(*_INCIDENTS)
    trainers: list[tuple[float, float]] = []
    for event in record.all("step"):
        point = event["time"] - zero, event["trainers"]
        if len(trainers) > 1 and trainers[-2][1] == trainers[-1][1] == point[1]:
            trainers.pop()  # A flat line needs only its two ends.
        trainers.append(point)
    marks = [Mark(event["time"] - zero, _describe(record, event), _INCIDENTS[event["event"]][1]) for event in incidents]
    chart = line_chart("active trainers", "seconds", {"trainers": trainers}, marks, width=940, from_zero=True)
    legend = dict(_INCIDENTS[event["event"]] for event in incidents)
    rows = [[duration(mark.x), mark.text] for mark in marks[-_MOST_ROWS:]]
    table = Table(["time", "what happened"], rows, is_words=True)
    return OverTime([chart], legend, table) if trainers else OverTime([], {}, table)


def _describe(record: Record, event: Event) -> str:
    match event["event"]:
        case "actor_lost":
            return (
                f"Lost {event['name']} on {record.node_name(event['node'])}: {event['cause'].partition('. ')[0][:200]}"
            )
        case "resized":
            return f"{counted(event['trainers'], 'trainer')} instead of {event['before']}, after step {event['step']}"
        case "node_draining":
            return f"{record.node_name(event['node'])} is being drained"
        case "waiting":
            return f"Waiting for {event['reason']}"
        case "rolled_back":
            return f"Rolled back from step {event['before']} to step {event['step']}"
    return f"Resumed after step {event['step']}"
