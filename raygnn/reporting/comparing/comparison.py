"""Compares any number of runs: their scores, the settings in which they differ, and their speed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from raygnn.reporting import page
from raygnn.reporting.charts import COLOURS, LineChart, line_chart, thinned
from raygnn.reporting.comparing.ranking import Score, comparable_groups, why_apart
from raygnn.reporting.comparing.speed import compare_speed
from raygnn.reporting.record import Record
from raygnn.reporting.settings import Settings, differing
from raygnn.reporting.step_profile import StepProfile, duration
from raygnn.reporting.summary import Table, number
from raygnn.runs.scores import describe_metrics
from raygnn.spec.errors import excerpt, listing

_MOST_AS_COLUMNS, _MOST_HEADINGS = 4, 8


@dataclass(frozen=True)
class Part:
    """A part of the comparison. The terminal shows its paragraphs and tables, and the page its charts too."""

    title: str
    blocks: list[str | Table]
    charts: list[LineChart] = field(default_factory=list)
    step_times: list[page.StepTime] = field(default_factory=list)


def compare(records: Sequence[Record]) -> list[Part]:
    """Return the parts of the comparison. The runs are called A, B and so on, in the order given."""
    runs = {_letters(at): record for at, record in enumerate(records)}
    headings = [f"{letter}: {_heading(record, len(runs) <= _MOST_HEADINGS)}" for letter, record in runs.items()]
    groups = comparable_groups([Score.of(record) for record in records])
    if len(groups) > 1:
        headings.append(
            f"\nThese runs differ in {why_apart(groups)}, so their scores are not all comparable. Only runs that "
            "agree in those are ranked together."
        )
    if unscored := [letter for at, letter in enumerate(runs) if not any(at in group for group in groups)]:
        headings.append(f"\nThere is no validation score to rank for {listing(unscored)}.")
    profiles = {letter: StepProfile.of(record) for letter, record in runs.items()}
    step_times = [page.step_time(each, f"A step of run {letter}") for letter, each in profiles.items() if each]
    return [
        Part("", ["\n".join(headings)]),
        *(_quality(group, records) for group in groups),
        Part("Settings that differ", [_settings(runs)]),
        Part("Speed", compare_speed(runs, profiles), step_times=step_times if len(runs) == 2 else []),
    ]


def _letters(at: int) -> str:
    """Name a run as a spreadsheet names its columns: A to Z, then AA."""
    return (_letters(at // 26 - 1) if at >= 26 else "") + chr(ord("A") + at % 26)


def _heading(record: Record, with_scores: bool) -> str:
    outcome = [] if record.state == "succeeded" else [record.status]
    outcome += [describe_metrics(record.result)] if with_scores and record.result.get("metrics") else []
    return ": ".join([f"{record.name} ({record.location})", *outcome])


def _quality(group: Mapping[int, Score], records: Sequence[Record]) -> Part:
    """Rank one group of comparable runs. Equal scores share a rank, and a score that is not final has none."""
    finals, first = {at: score for at, score in group.items() if score.is_final}, next(iter(group.values()))
    ranks = {at: 1 + sum(other.beats(score) for other in finals.values()) for at, score in finals.items()}
    titles = {first.metric: first.title} | ({"loss": "loss"} if len({s.loss for s in group.values()}) == 1 else {})
    rows = []
    for at, score in group.items():
        result = records[at].result
        metrics = result.get("metrics", {})
        rows.append(
            {
                "run": _letters(at),
                "rank": str(ranks.get(at, "")) if len(finals) > 1 else "",
                f"val {first.title}": number(score.value) + ("" if score.is_final else " so far"),
                f"test {first.title}": number(metrics.get("test", {}).get(first.metric)),
                **{f"val {name}": number(metrics.get("val", {}).get(name)) for name in list(titles)[1:]},
                "best epoch": str(result.get("best_epoch") or ""),
                "epochs": str(len(records[at].history)),
                "total time": duration(result["wall_s"]) if "wall_s" in result else "",
            }
        )
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    table = Table(header, [[row[name] for name in header] for row in rows])
    baseline = records[next(iter(group))].result.get("baselines", {}).get("val", {}).get(first.metric)
    words = _verdict(finals, ranks) + ([] if baseline is None else [f"The baseline has {baseline:.4f}."])
    if first.is_final and not first.has_final_pass:
        words.append("Not all had a final pass, so each run is ranked by its best epoch's validation.")
    title = "Quality" if len(group) == len(records) else f"Quality of {listing(map(_letters, sorted(group)), 8)}"
    curves = _curves({_letters(at): records[at] for at in sorted(islice(group, len(COLOURS)))}, titles, len(group))
    return Part(title, [table, *[" ".join(words)] * bool(words)], curves)


def _verdict(finals: Mapping[int, Score], ranks: Mapping[int, int]) -> list[str]:
    if len(finals) < 2:
        return []
    (first, best), (second, next_best), *_ = finals.items()
    what = f"the {'lowest' if best.minimize else 'highest'} val {best.title}, {best.value:.4f}"
    if ranks[second] == 1:
        return [f"{listing(_letters(at) for at, rank in ranks.items() if rank == 1)} share {what}."]
    return [f"{_letters(first)} has {what}, and {_letters(second)} is {abs(best.value - next_best.value):.4f} behind."]


def _curves(runs: Mapping[str, Record], titles: Mapping[str, str], among: int) -> list[LineChart]:
    """Chart the validation metrics that `titles` names. `runs` are the best few `among` a larger number."""
    charts, which = [], f", best {len(runs)} runs" * (among > len(runs))
    for name, title in titles.items():
        series = {
            letter: points
            for letter, record in runs.items()
            if (points := thinned([(epoch["epoch"], epoch["val"].get(name)) for epoch in record.history]))
        }
        charts += [line_chart(f"validation {title}{which}", "epoch", series)] if series else []
    return charts


def _settings(runs: Mapping[str, Record]) -> str | Table:
    """Return a table with a column for each of a few runs, or else with a row for each run."""
    settings = {letter: Settings.of(record) for letter, record in runs.items()}
    if not (keys := differing(list(settings.values()))):
        return "The runs have the same settings."
    rows = [[letter, *(excerpt(own.values.get(key, ""), 200) for key in keys)] for letter, own in settings.items()]
    if len(runs) > _MOST_AS_COLUMNS and len(runs) > len(keys):
        return Table(["run", *keys], rows, is_words=True)
    header, *by_key = zip(["setting", *keys], *rows, strict=True)
    return Table(header, by_key, is_words=True)
