"""The table of `raygnn runs`: each run's status, its score, and the settings in which the runs differ."""

import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from raygnn.reporting.comparing.ranking import Score, comparable_groups, why_apart
from raygnn.reporting.record import DAMAGE, Record
from raygnn.reporting.settings import Settings, differing
from raygnn.reporting.step_profile import duration
from raygnn.reporting.summary import Table, printable
from raygnn.runs.folder.result_file import NotARun
from raygnn.runs.folder.search import find_runs
from raygnn.spec.errors import InputError, excerpt
from raygnn.storage.folders import Folder

_READERS, _MOST_KEYS, _LONGEST_VALUE = 16, 8, 60


@dataclass(frozen=True)
class _Entry:
    """One line of the table. A damaged run has only a name, a status and a note."""

    name: str
    status: str
    note: str = ""
    started: float = 0
    epochs: str = ""
    took: str = ""
    score: Score | None = None
    settings: Settings = field(default_factory=lambda: Settings({}, frozenset()))


def describe_runs(folder: Folder) -> str:
    """Return a table of the runs below `folder`, the latest last, and a line for each that failed or is damaged."""
    unlisted: list[OSError] = []
    with folder.first_contact():
        paths = find_runs(folder, unlisted.append)
        if unlisted and unlisted[0].filename == str(folder):
            raise unlisted[0]
    with ThreadPoolExecutor(_READERS) as pool:
        entries = sorted(pool.map(partial(_read, folder), paths), key=lambda entry: entry.started)
    notes = [f"{entry.name}: {entry.note}" for entry in entries if entry.note]
    notes += [f"{error.filename} could not be searched: {error.strerror}" for error in unlisted]
    groups = comparable_groups([entry.score for entry in entries])
    scores = {at: score for group in groups for at, score in group.items()}
    columns = {
        "run": [entry.name for entry in entries],
        "status": [entry.status for entry in entries],
        "started": [time.strftime("%Y-%m-%d %H:%M", time.localtime(e.started)) if e.started else "" for e in entries],
        "took": [entry.took for entry in entries],
        "epochs": [entry.epochs for entry in entries],
        "validation score": [str(scores.get(at, "")) for at in range(len(entries))],
    }
    if len(groups) > 1:
        number = {at: str(number) for number, group in enumerate(groups, 1) for at in group}
        columns["group"] = [number.get(at, "") for at in range(len(entries))]
        notes.insert(0, f"Compare scores only within a group. The groups differ in {why_apart(groups)}.")
    if any(differences := _differences(entries, groups)):
        columns["settings that differ"] = differences
    table = Table(list(columns), list(zip(*columns.values(), strict=True)), is_words=True)
    opening = str(table) if entries else f"There are no runs in {folder}."
    return printable("\n\n".join(filter(None, [opening, "\n".join(notes)])))


def _read(folder: Folder, path: str) -> _Entry:
    name = path or "."
    try:
        record = Record.read((folder / path if path else folder).location, briefly=True)
        planned, seconds = record.setting("training.epochs"), record.result.get("wall_s")
        if seconds is None and record.stages:
            seconds = sum(record.stages.values())
        return _Entry(
            name,
            record.state,
            excerpt(record.error, 300) if record.spec or record.state == "running" else "its spec.yaml is unreadable",
            record.started,
            f"{len(record.history)}/{planned}" if planned else str(len(record.history)),
            "" if seconds is None else duration(seconds),
            Score.of(record),
            Settings.of(record),
        )
    except NotARun:
        return _Entry(name, "unreadable", "its result.json is missing or damaged")
    except InputError as error:
        return _Entry(name, "unreadable", str(error))
    except DAMAGE as error:
        return _Entry(name, "unreadable", f"its files are not as raygnn wrote them ({excerpt(repr(error), 200)})")


def _differences(entries: Sequence[_Entry], groups: Sequence[Collection[int]]) -> list[str]:
    """Return each run's settings that differ, as `KEY=VALUE` pairs.

    A few keys are shown for every run, and aligned. Unrelated jobs differ in too many for that, so a run then shows
    first those that set it apart within its group, and of the others only some that it has chosen.
    """
    runs = [entry.settings for entry in entries]
    if len(keys := differing(runs)) <= _MOST_KEYS:
        pairs = [[_pair(run, key) for key in keys] for run in runs]
        widths = [max(map(len, column)) for column in zip(*pairs, strict=True)]
        return [" ".join(map(str.ljust, own, widths)).rstrip() for own in pairs]
    within = {at: own for group in groups for own in [differing([runs[at] for at in group])] for at in group}
    texts = []
    for at, run in enumerate(runs):
        first = [key for key in within.get(at, ()) if key in run.values]
        own = [*first, *(key for key in keys if key in run.chosen and key not in first)]
        shown = own[: max(_MOST_KEYS // 2, len(first))]
        rest = f" and {len(own) - len(shown)} more" * (len(own) > len(shown))
        texts.append(" ".join(_pair(run, key) for key in shown) + rest)
    return texts


def _pair(run: Settings, key: str) -> str:
    return f"{key}={_shortened(run.values[key])}" if key in run.values else ""


def _shortened(text: str) -> str:
    """Keep both ends of a long value, since paths differ at their end."""
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE // 3]}...{text[-_LONGEST_VALUE // 2 :]}"
