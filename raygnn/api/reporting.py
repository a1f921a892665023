"""`raygnn.report`: find a run's bottleneck, or compare two runs."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from raygnn.reporting.record import Record
from raygnn.reporting.report import Report
from raygnn.runs.folder.run_folder import REPORT
from raygnn.spec.errors import InputError
from raygnn.spec.fields import given_location

if TYPE_CHECKING:
    from raygnn.jobs.saved.run import Run


def report(
    run: "Run | str | os.PathLike[str]",
    other: "Run | str | os.PathLike[str] | None" = None,
    /,
    *,
    output: str | os.PathLike[str] | None = None,
) -> Report:
    """Report where a run's time went, or why `other` is faster or slower. A run may be under way, or have crashed.

    ```python
    print(raygnn.report("runs/first"))
    raygnn.report("runs/first", "runs/second", output="both.html")
    ```

    Args:
        run: A `Run`, or its folder.
        other: A second run, to compare with the first.
        output: The HTML file to write. By default one run gets `report.html` in its folder, and two get no file.

    Returns:
        The report, which `print` shows as text and a notebook as a page.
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
