"""Replace some of a folder's files in one transaction, and leave the others alone.

The new files are written to a hidden staging folder inside it. Writing a journal commits them. They are then moved into
place, and the record that describes them goes last. If a crash interrupts that, `recover` finishes it.
"""

import re
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from raygnn.spec.errors import InputError
from raygnn.storage import records
from raygnn.storage.folders import Folder

JOURNAL, JOURNAL_FORMAT, JOURNAL_VERSION = ".raygnn-journal", "raygnn-journal", 1
_STAGING = re.compile(r"\.raygnn-new-[0-9a-f]{12}")


def new_staging_name() -> str:
    """Return a unique name for a staging folder, so that a frozen writer cannot add to a later writer's files."""
    return f".raygnn-new-{uuid.uuid4().hex[:12]}"


def staged_files(staged: Folder) -> list[str]:
    return sorted(name for name in staged.sizes() if "/." not in f"/{name}")


def check_links(folder: Folder, names: Collection[str]) -> None:
    """Raise `InputError` if a name leads out of the folder, as through a symbolic link."""
    for name in (name for name in names if not folder.contains(name)):
        raise InputError(
            f"output: {folder / name} leads out of {folder}, and raygnn changes no files elsewhere. If a folder on the "
            "way is a link, put the folder itself in its place"
        )


def check_names(folder: Folder, files: Collection[str], earlier: Collection[str]) -> None:
    """Refuse to put a file in the place of one that is not among the `earlier` ones."""
    check_links(folder, [*files, *earlier])
    parents = {name.rpartition("/")[0] for name in files} - {""}
    present = {*folder.names(), *(f"{parent}/{name}" for parent in parents for name in (folder / parent).names())}
    for taken in sorted(present.intersection(files).difference(earlier)):
        raise InputError(f"output: raygnn did not write {folder / taken}, and needs that name. Move the file away")


def commit(
    folder: Folder,
    staging: str,
    record: tuple[str, bytes],
    *,
    earlier: Collection[str],
    confirm: Callable[[], None],
) -> None:
    """Put the staged files in the place of the `earlier` ones. The caller has the folder's lock.

    Args:
        record: The name and content of the file that says that the others are whole. If it is among the `earlier`
            files, the old one is removed before any other file changes.
        confirm: Is called before each change, and raises to forbid it.
    """
    (name, content), files = record, staged_files(folder / staging)
    journal = {
        "format": JOURNAL_FORMAT,
        "version": JOURNAL_VERSION,
        "staging": staging,
        "record": name,
        "files": files,
        "remove": sorted({*earlier} - {*files}, key=lambda each: (each != name, each)),
    }
    confirm()
    folder.write(f"{staging}/{name}", content)
    folder.write(JOURNAL, records.encode(journal))
    try:
        _apply(folder, journal, confirm)
    except OSError:  # Old and new files are mixed now, which is worth a second try.
        _apply(folder, journal, confirm)
    with suppress(OSError):  # What stays is removed by `recover`.
        folder.delete(JOURNAL)
        folder.delete_tree(staging)


def recover(folder: Folder, confirm: Callable[[], None]) -> None:
    """Finish a commit that was cut short, and remove the files that were staged and never committed."""
    if JOURNAL in folder.names():
        _apply(folder, _read_journal(folder), confirm)
        folder.delete(JOURNAL)
    for staging in filter(_STAGING.fullmatch, folder.names()):
        confirm()
        folder.delete_tree(staging)


def _apply(folder: Folder, journal: dict[str, Any], confirm: Callable[[], None]) -> None:
    staging, record = journal["staging"], journal["record"]
    staged = (folder / staging).sizes()
    if record not in staged:  # It goes last, so all is done.
        return
    for name in journal["remove"]:
        confirm()
        folder.delete(name)
    for name in (*journal["files"], record):
        if name in staged:
            confirm()
            folder.move(f"{staging}/{name}", name)


def _read_journal(folder: Folder) -> dict[str, Any]:
    journal = records.decode(folder.read(JOURNAL), JOURNAL_FORMAT)
    with suppress(KeyError, TypeError):
        if journal is not None:
            records.check_version(folder / JOURNAL, journal, JOURNAL_VERSION)
            moved = [journal["record"], *journal["files"]]
            names = [*moved, *journal["remove"], *(f"{journal['staging']}/{name}" for name in moved)]
            if all(map(folder.contains, names)):
                return journal
    raise InputError(
        f"{folder / JOURNAL} is damaged, or names files outside its folder. Delete it, and run the job again"
    )
