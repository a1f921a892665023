"""`Report`: one run's report, or the comparison of several, as text and as HTML."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from raygnn.reporting import page, summary
from raygnn.reporting.comparing.comparison import compare
from raygnn.reporting.diagnosis import findings
from raygnn.reporting.memory import memory_lines
from raygnn.reporting.record import DAMAGE, Record
from raygnn.reporting.settings import Settings
from raygnn.reporting.step_profile import StepProfile
from raygnn.reporting.templating import render
from raygnn.runs.folder.run_folder import REPORT
from raygnn.spec.errors import InputError, excerpt
from raygnn.storage.folders import Location
from raygnn.storage.locations import open_folder


class Report:
    """One run's result and where its time went, or a comparison of several runs. `raygnn.report` returns one.

    `print` shows its summary as text, and a notebook shows the whole page.
    """

    def __init__(self, record: Record, *others: Record) -> None:
        self.path: Location | None = None
        """The HTML file, if one was written."""
        records = [record, *others]
        with _explaining_damage(*records):
            profile = StepProfile.of(records[-1])
            self.bottleneck = findings(records[-1], profile)[0].cause if profile else None
            """The main cause of a step's time, such as `samples` or `compute`, or None if no step has been timed.

            In a comparison it is the last run's.
            """
            if others:
                parts = compare(records)
                self._blocks = [each for part in parts for each in (part.title, *part.blocks) if each]
                self._title = f"{record.name} and {others[0].name}" if len(others) == 1 else f"{len(records)} runs"
                self._render = partial(render, "comparison.html", heading=self._title, comparison=parts)
            else:
                self._blocks, self._title = _as_text(record, profile), record.name
                self._render = partial(
                    render, "run.html", outcome=page.outcome(record), details=page.details(record, profile)
                )

    def __repr__(self) -> str:
        return summary.printable("\n\n".join(map(str, self._blocks)))

    def _repr_html_(self) -> str:
        return self._render()

    def _write(self, folder: Location, name: str) -> None:
        open_folder(folder).write(name, self._render(title=self._title).encode(errors="backslashreplace"))
        self.path = (open_folder(folder) / name).location


def write_own_report(location: Location) -> list[str]:
    """Write `report.html` for a run that is ending. Return the lines on its bottleneck and on any excess memory."""
    record = Record.read(location)
    Report(record)._write(location, REPORT)
    bottleneck = summary.bottleneck_lines(record, profile)[:1] if (profile := StepProfile.of(record)) else []
    return [*bottleneck, *memory_lines(record)]


def outcome_as_html(location: Location) -> str:
    """Return a run's metrics and curves, as a notebook shows a `Run`."""
    with _explaining_damage(record := Record.read(location)):
        return render("run.html", outcome=page.outcome(record))


def _as_text(record: Record, profile: StepProfile | None) -> list[str | summary.Table]:
    opening = [f"{record.name} ({record.location}): {record.status}", *summary.overview(record)]
    blocks: list[str | summary.Table] = ["\n".join([*opening, *summary.quality_lines(record)])]
    if settings := Settings.of(record).main:
        blocks.append(f"Settings: {' '.join(f'{key}={excerpt(text, 200)}' for key, text in settings.items())}")
    blocks.append("\n".join(summary.bottleneck_lines(record, profile)))
    return [*blocks, " ".join(summary.step_facts(profile)), summary.phase_table(profile)] if profile else blocks


@contextmanager
def _explaining_damage(*records: Record) -> Iterator[None]:
    """Turn the errors that come of an edited or damaged `events.jsonl` or `result.json` into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except DAMAGE as error:
        places = " or ".join(str(record.location) for record in records)
        raise InputError(f"The files in {places} are not as raygnn wrote them ({error!r}). Restore them") from None
