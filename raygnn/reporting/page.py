"""`report.html`, which needs no script and no network, and the parts of it that a notebook shows."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from raygnn.reporting import summary
from raygnn.reporting.charts import Mark, legend, lines, stacked_bars, thinned
from raygnn.reporting.markup import table, tag
from raygnn.reporting.record import Record
from raygnn.reporting.step_profile import PHASES, StepProfile, duration
from raygnn.reporting.summary import Table
from raygnn.runs.scores import metric_title
from raygnn.spec.errors import counted
from raygnn.spec.units import MB, format_size
from raygnn.telemetry.events import Event

# Greens are useful work. Blues feed it, and warm colours are the ranks' dealings with each other.
_PHASE_COLOURS = (
    *("#8562b5", "#8fb8e0", "#2f6fb3", "#1fa3a8", "#c5aee0", "#3a9a5c", "#86c79b"),
    *("#f0c060", "#e08a1e", "#c8423b", "#1f6b3c", "#8c6b4f", "#777f8a", "#ccd1d8"),
)
_INCIDENTS = {
    "actor_lost": ("an actor lost", "#c8423b"),
    "resized": ("resized", "#e08a1e"),
    "node_draining": ("a node draining", "#8562b5"),
    "waiting": ("waiting", "#777f8a"),
    "rolled_back": ("rolled back", "#8c6b4f"),
    "resumed": ("resumed", "#3a9a5c"),
}
_MOST_ROWS = 200


def whole(record: Record) -> Iterator[Element]:
    account = StepProfile.of(record)
    yield from outcome(record)
    yield tag("div", (tag("p", line) for line in summary.verdict(record, account)), kind="verdict")
    if account is not None:
        yield from step_time(account, "A step's time")
        if account.count("nodes"):
            yield tag("p", "Beside the step, and in it only as far as a trainer had to wait:")
            yield table(summary.background_table(account))
        yield tag("h2", "Traffic between nodes")
        traffic = summary.traffic_table(record, account)
        yield table(Table(traffic.header, traffic.rows[:_MOST_ROWS])) if traffic.rows else tag("p", "There is none.")
    if record.events:
        yield from _memory(record)
        yield from _timeline(record)


def outcome(record: Record) -> Iterator[Element]:
    yield tag("h1", record.name)
    yield tag("p", f"{record.location}: {record.status}", kind="faint")
    yield from (tag("p", line) for line in summary.overview(record))
    if (metrics := summary.metrics_table(record)).rows:
        yield table(metrics)
    yield curves(record.steps, record.epochs, record.last("scoring"))


def curves(steps: Sequence[Event], epochs: Sequence[Event], scoring: Event | None = None) -> Element:
    """Of validation, it shows the metric that picks the best epoch. `scoring` is the run's event of that name."""
    scoring = scoring or {}
    charts = (
        [lines("training loss", "step", {"loss": thinned([(e["step"], e["loss"]) for e in steps])})] if steps else []
    )
    for name in list(epochs[0]["val"])[:1] if epochs else ():
        points = thinned([(event["epoch"], event["val"].get(name)) for event in epochs])
        title = f"{'sampled ' * scoring.get('sampled_validation', False)}validation {metric_title(name, scoring)}"
        charts.append(lines(title, "epoch", {name: points}))
    return tag("div", charts, kind="row")


def step_time(account: StepProfile, title: str) -> Iterator[Element]:
    colours = {PHASES[key]: each for key, each in zip(PHASES, _PHASE_COLOURS, strict=True) if key in account.phases}
    bars = {rank.name: {PHASES[key]: 1000 * rank.seconds[key] for key in account.phases} for rank in account.ranks}
    yield tag("h2", title)
    yield tag("p", " ".join(summary.step_facts(account)))
    yield stacked_bars(bars, colours, "ms")
    yield table(summary.phase_table(account))


def _memory(record: Record) -> Iterator[Element]:
    zero, readings, starts = record.events[0]["time"], record.all("memory"), record.all("actor_ready")
    charts = []
    for node_id, plan in record.nodes.items():
        used = [(each["time"] - zero, each["nodes"][node_id] / MB) for each in readings if node_id in each["nodes"]]
        marks = [Mark(e["started"] - zero, f"{e['name']} starts", "#3a9a5c") for e in starts if e["node"] == node_id]
        if used:
            budget = [(x, plan["budget"] / MB) for x in (min([used[0][0], *(mark.x for mark in marks)]), used[-1][0])]
            title = (
                f"{plan['name']}: at most {format_size(max(y for _, y in used) * MB)} of {format_size(plan['budget'])}"
            )
            series = {"MB in use": thinned(used, highest=True), "budget": budget}
            charts.append(lines(title, "seconds", series, marks, from_zero=True))
    rows = [
        [
            *(
                each["name"],
                record.node_name(each["node"]),
                duration(each["started"] - zero),
                duration(each["start_s"]),
            ),
            *(format_size(each[key]) for key in ("peak_bytes", "settled_bytes")),
        ]
        for each in sorted(starts, key=lambda each: each["started"])[:_MOST_ROWS]
    ]
    yield tag("h2", "Memory")
    yield tag("div", charts, kind="row")
    yield legend({"an actor starts": "#3a9a5c"})
    yield table(Table(["actor", "node", "started at", "took", "peak", "settled"], rows))


def _timeline(record: Record) -> Iterator[Element]:
    zero, incidents = record.events[0]["time"], record.all(*_INCIDENTS)
    trainers: list[tuple[float, float]] = []
    for event in record.all("step"):
        point = event["time"] - zero, event["trainers"]
        if len(trainers) > 1 and trainers[-2][1] == trainers[-1][1] == point[1]:
            trainers.pop()
        trainers.append(point)
    marks = [Mark(event["time"] - zero, _told(record, event), _INCIDENTS[event["event"]][1]) for event in incidents]
    yield tag("h2", "Failures and resizes")
    yield lines("trainers at work", "seconds", {"trainers": trainers}, marks, width=940, from_zero=True)
    yield legend(dict(_INCIDENTS[event["event"]] for event in incidents))
    rows = [[duration(mark.x), mark.text] for mark in marks[-_MOST_ROWS:]]
    yield table(Table(["at", "what"], rows), "words") if rows else tag("p", "There were none.")


def _told(record: Record, event: Event) -> str:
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
            return f"Back from step {event['before']} to step {event['step']}"
    return f"Resumed after step {event['step']}"
