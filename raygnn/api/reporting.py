"""`raygnn.report` and `raygnn runs`: describe one run, compare several, or list those in a folder."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from raygnn.reporting.comparing.listing import describe_runs
from raygnn.reporting.record import Record
from raygnn.reporting.report import Report
from raygnn.runs.folder.run_folder import REPORT, runs_folder
from raygnn.spec.errors import InputError
from raygnn.spec.fields import given_location
from raygnn.storage.locations import open_folder

if TYPE_CHECKING:
    from raygnn.jobs.saved.run import Run


def report(
    run: "Run | str | os.PathLike[str]",
    /,
    *others: "Run | str | os.PathLike[str] | None",
    output: str | os.PathLike[str] | None = None,
) -> Report:
    """Report on a run's result and speed, or compare several runs. A run may be under way, or have crashed.

    ```python
    print(raygnn.report("runs/first"))
    raygnn.report("runs/first", "runs/second", "runs/third", output="all.html")
    ```

    Args:
        run: A `Run`, or its folder.
        others: Any number of runs to compare with it. Only those with the same data, split and metric are ranked
            against each other, by their validation scores.
        output: The HTML file to write. By default one run gets `report.html` in its folder, and several get no file.

    Returns:
        The report, which `print` shows as text and a notebook as a page.
    """
    given = [each for each in (run, *others) if each is not None]
    for wrong in (each for each in given if not (isinstance(each, str | os.PathLike) or hasattr(each, "path"))):
        raise InputError(f"A {type(wrong).__name__} is not a run. Give each run or its folder, as in report(*runs)")
    records = [
        Record.read(given_location(each if isinstance(each, str | os.PathLike) else each.path)) for each in given
    ]
    result, target = Report(*records), None if records[1:] else (records[0].location, REPORT)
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


def list_runs(folder: str | None) -> str:
    """Return the table of the runs below `folder`, by default the one for jobs without an `output`."""
    if folder is None and not runs_folder().exists():
        return f"There are no runs in {runs_folder()}. To list those in another folder: raygnn runs FOLDER"
    return describe_runs(open_folder(runs_folder() if folder is None else given_location(folder)))
