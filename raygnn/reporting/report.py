"""`Report`: one run's report, or the comparison of two, as text and as HTML."""

from collections.abc import Iterator
from contextlib import contextmanager

from raygnn.reporting import page, summary
from raygnn.reporting.comparison import compare
from raygnn.reporting.diagnosis import findings
from raygnn.reporting.markup import document, fragment, table, tag
from raygnn.reporting.record import Record
from raygnn.reporting.step_profile import StepProfile
from raygnn.runs.folder.run_folder import REPORT
from raygnn.spec.errors import InputError
from raygnn.storage.folders import Location
from raygnn.storage.locations import open_folder


class Report:
    """`print` gives its words and tables, and a notebook shows the whole page."""

    def __init__(self, record: Record, other: Record | None = None) -> None:
        self.path: Location | None = None
        """Where the page was written."""
        with _blaming(*filter(None, (record, other))):
            account = StepProfile.of(other or record)
            self.bottleneck = findings(other or record, account)[0].cause if account else None
            """Of the last run that was given, if it has a timed step."""
            if other is None:
                self._blocks: list[str | summary.Table] = [
                    "\n".join([f"{record.name} ({record.location}): {record.status}", *summary.overview(record)]),
                    "\n".join(summary.verdict(record, account)),
                ]
                if account is not None:
                    self._blocks += [" ".join(summary.step_facts(account)), summary.phase_table(account)]
                self._title, self._parts = record.name, list(page.whole(record))
            else:
                self._blocks, self._title = compare(record, other), f"{record.name} and {other.name}"
                self._parts = [tag("h1", self._title)]
                self._parts += [tag("p", each) if isinstance(each, str) else table(each) for each in self._blocks]
                for name, each in (("A", StepProfile.of(record)), ("B", account)):
                    self._parts += page.step_time(each, f"A step of {name}") if each else ()

    def __repr__(self) -> str:
        """Control characters in a name would be orders to a terminal."""
        text = "\n\n".join(map(str, self._blocks))
        return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)

    def _repr_html_(self) -> str:
        return fragment(self._parts)

    def _write(self, folder: Location, name: str) -> None:
        open_folder(folder).write(name, document(self._title, self._parts).encode(errors="backslashreplace"))
        self.path = (open_folder(folder) / name).location


def write_own_report(location: Location) -> list[str]:
    """For a run that is ending. Return its verdict."""
    record = Record.read(location)
    Report(record)._write(location, REPORT)
    return summary.verdict(record, account)[:1] if (account := StepProfile.of(record)) else []


def outcome_as_html(location: Location) -> str:
    with _blaming(record := Record.read(location)):
        return fragment(page.outcome(record))


@contextmanager
def _blaming(*records: Record) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        places = " or ".join(str(record.location) for record in records)
        raise InputError(f"The events in {places} are not as raygnn wrote them ({error!r}). Restore them") from None
