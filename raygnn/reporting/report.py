"""`Report`: one run's report, or the comparison of two, as text and as HTML."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from raygnn.reporting import page, summary
from raygnn.reporting.comparison import compare
from raygnn.reporting.diagnosis import findings
from raygnn.reporting.memory import memory_lines
from raygnn.reporting.record import Record
from raygnn.reporting.step_profile import StepProfile
from raygnn.reporting.templating import render
from raygnn.runs.folder.run_folder import REPORT
from raygnn.spec.errors import InputError
from raygnn.storage.folders import Location
from raygnn.storage.locations import open_folder


class Report:
    """Where a run's time went, or why two runs differ in speed. `raygnn.report` returns one.

    `print` shows its summary as text, and a notebook shows the whole page.
    """

    def __init__(self, record: Record, other: Record | None = None) -> None:
        self.path: Location | None = None
        """The HTML file, if one was written."""
        with _explaining_damage(*filter(None, (record, other))):
            profile = StepProfile.of(other or record)
            self.bottleneck = findings(other or record, profile)[0].cause if profile else None
            """The main cause of a step's time, such as `samples` or `compute`, or None if no step has been timed.

            In a comparison it is the second run's.
            """
            if other is None:
                self._blocks: list[str | summary.Table] = [
                    "\n".join([f"{record.name} ({record.location}): {record.status}", *summary.overview(record)]),
                    "\n".join(summary.bottleneck_lines(record, profile)),
                ]
                if profile is not None:
                    self._blocks += [" ".join(summary.step_facts(profile)), summary.phase_table(profile)]
                self._title = record.name
                self._render = partial(
                    render, "run.html", outcome=page.outcome(record), details=page.details(record, profile)
                )
            else:
                self._blocks, self._title = compare(record, other), f"{record.name} and {other.name}"
                profiles = {"A": StepProfile.of(record), "B": profile}
                sections = [page.step_time(each, f"A step of run {name}") for name, each in profiles.items() if each]
                self._render = partial(
                    render, "comparison.html", heading=self._title, blocks=self._blocks, step_times=sections
                )

    def __repr__(self) -> str:
        """Return the text, with control characters escaped so that a name cannot send commands to a terminal."""
        text = "\n\n".join(map(str, self._blocks))
        return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)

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


@contextmanager
def _explaining_damage(*records: Record) -> Iterator[None]:
    """Turn the errors that come of an edited or damaged `events.jsonl` into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        places = " or ".join(str(record.location) for record in records)
        raise InputError(f"The events in {places} are not as raygnn wrote them ({error!r}). Restore them") from None
