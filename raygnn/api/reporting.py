"""`raygnn.report`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from raygnn.runs.folder import REPORT
from raygnn.runs.report import page, summary
from raygnn.runs.report.account import Account
from raygnn.runs.report.comparison import compare
from raygnn.runs.report.diagnosis import findings
from raygnn.runs.report.markup import document, fragment, table, tag
from raygnn.runs.report.record import Record
from raygnn.spec.errors import InputError
from raygnn.spec.fields import given_location
from raygnn.storage.folders import Location, open_folder

if TYPE_CHECKING:
    from raygnn.api.results import Run


class Report:
    """`print` gives its words and tables, and a notebook shows the whole page."""

    def __init__(self, record: Record, other: Record | None = None) -> None:
        self.path: Location | None = None
        """Where the page was written."""
        with _blaming(*filter(None, (record, other))):
            account = Account.of(other or record)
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
                for name, each in (("A", Account.of(record)), ("B", account)):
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


def report(
    run: "Run | str | os.PathLike[str]",
    other: "Run | str | os.PathLike[str] | None" = None,
    /,
    *,
    output: str | os.PathLike[str] | None = None,
) -> Report:
    """Say where a run's time went, or why `other` is faster or slower. The run may be under way, or have crashed.

    Args:
        run: A `Run`, or its folder.
        other: One to compare with it.
        output: The HTML file to write. For one run it is `report.html` in its folder, and for two there is none.
    """
    given = (each for each in (run, other) if each is not None)
    records = [
        Record.read(given_location(each if isinstance(each, str | os.PathLike) else each.path)) for each in given
    ]
    result, target = Report(*records), None if other else (records[0].location, REPORT)
    if output is not None:
        place = given_location(output, "output")
        folder, _, name = str(place).rpartition("/")
        if not name.lower().endswith((".html", ".htm")):
            raise InputError(f"output: {place} does not end in .html. Give a file's name that does")
        target = place.parent if isinstance(place, Path) else folder, name
    try:
        if target is not None:
            result._write(*target)
    except OSError as error:
        raise InputError(f"Cannot write the report: {error}. Choose another place with --output") from None
    return result


def write_own_report(location: Location) -> list[str]:
    """For a run that is ending. Return its verdict."""
    record = Record.read(location)
    Report(record)._write(location, REPORT)
    return summary.verdict(record, account)[:1] if (account := Account.of(record)) else []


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
