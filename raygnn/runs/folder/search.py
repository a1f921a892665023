"""Finds the run folders below a folder, on a disk or in a bucket."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from raygnn.runs.folder.result_file import RESULT, RUN_FORMAT
from raygnn.runs.folder.run_folder import CHECKPOINTS, MODEL, PREDICTIONS, SPEC
from raygnn.storage import records
from raygnn.storage.folders import Folder
from raygnn.telemetry.event_file import EVENTS


def find_runs(folder: Folder, on_error: Callable[[OSError], None]) -> list[str]:
    """Return the paths of the run folders at any depth, damaged ones too, relative to `folder`. Its own is empty.

    Hidden folders are skipped. `on_error` is told of each folder that cannot be listed.
    """
    found = _on_disk(folder.location, on_error) if isinstance(folder.location, Path) else _in_bucket(folder)
    return sorted(path for path, files in found if _is_run(folder / path if path else folder, files))


def _is_run(folder: Folder, files: set[str]) -> bool:
    """Any two of a run's three records will do. Other programs write a `result.json` too, so one alone is read."""
    own = files & {RESULT, SPEC, EVENTS}
    if own == {RESULT}:
        with suppress(OSError):
            return records.decode(folder.read(RESULT), RUN_FORMAT) is not None
    return len(own) > 1


def _on_disk(root: Path, on_error: Callable[[OSError], None]) -> Iterator[tuple[str, set[str]]]:
    """Yield each folder with its files. A link is followed unless it leads to what is listed anyway, or above that."""
    entered = [root.resolve()]
    for parent, folders, files in os.walk(root, onerror=on_error, followlinks=True):
        yield "/".join(Path(parent).relative_to(root).parts), set(files)
        skipped = (CHECKPOINTS, MODEL, PREDICTIONS) if RESULT in files else ()
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in skipped)
        for link in [Path(parent, name) for name in folders if Path(parent, name).is_symlink()]:
            target = link.resolve()
            if any(target.is_relative_to(each) or each.is_relative_to(target) for each in entered):
                folders.remove(link.name)
            else:
                entered.append(target)


def _in_bucket(folder: Folder) -> Iterator[tuple[str, set[str]]]:
    files = defaultdict[str, set[str]](set)
    for name in folder.sizes():
        parent, _, file = name.rpartition("/")
        files[parent].add(file)
    return ((parent, names) for parent, names in files.items() if "/." not in f"/{parent}")
