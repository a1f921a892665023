"""List the files that a path, a folder or a glob pattern stands for, on a local disk or in a bucket."""

import errno
import glob
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO
from urllib.parse import unquote

from raygnn.spec.errors import InputError, suggest
from raygnn.storage import fingerprints
from raygnn.storage.folders import Folder, LocalFolder, Location
from raygnn.storage.inputs.table_logs import TableLogs
from raygnn.storage.locations import open_folder

if TYPE_CHECKING:
    import pyarrow as pa

_PATTERN = re.compile(r"[*?\[]")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_LIVE = "Give the table's folder, or move a file that is not the table's out of it"


@dataclass(frozen=True)
class InputFile:
    """One input file of a job, as it was when it was listed."""

    folder: Folder
    name: str
    size: int
    changed_ns: int = 0
    etag: str = ""
    """The ETag of a file in a bucket when it was listed. Reading any other version is an `InputError`."""
    given: str = field(default="", compare=False)
    """The path or pattern that it was found by."""
    partition: dict[str, Any] = field(default_factory=dict, compare=False)
    """The columns with one value for the whole file, from Hive `key=value` folders or a Delta log."""
    delta: "tuple[Folder, pa.Schema] | None" = field(default=None, compare=False)
    """The Delta table that it belongs to."""

    def __str__(self) -> str:
        return str(self.folder / self.name)

    @property
    def is_local(self) -> bool:
        return isinstance(self.folder.location, Path)

    def fingerprint(self) -> str:
        """Return a hash that changes when the file does. A file in a bucket is not downloaded for this."""
        if isinstance(self.folder.location, Path):
            return fingerprints.of_file(self.folder.location / self.name)
        return fingerprints.of_value([str(self), self.size, self.etag or self.changed_ns])

    def head(self, size: int) -> bytes:
        with self._as_input_error(), self._unchanged():
            return self.folder.read_range(self.name, 0, min(size, self.size))

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the file for reading. In a bucket, each read is a request."""
        with self._unchanged(), self.folder.open(self.name) as file:
            yield file

    @contextmanager
    def local(self) -> Iterator[Path]:
        """Yield a local path to the file. A file in a bucket is downloaded, and deleted after the block."""
        with ExitStack() as stack:
            with self._unchanged():
                folder = stack.enter_context(self.folder.fetched([self.name]))
            yield folder / self.name

    @contextmanager
    def _unchanged(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ESTALE, errno.ENOENT) or "://" not in str(error.filename):
                raise
            raise InputError(
                f"{self} was replaced or deleted while the job was reading it. Run the job again when the export "
                "has finished"
            ) from None

    @contextmanager
    def _as_input_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot read {self}: {error.strerror}") from None


def list_files(place: Location, key: str, logs: TableLogs | None = None) -> list[InputFile]:
    """Return the data files at `place` in natural order of their names. Errors name the setting `key`.

    In a folder or a pattern, empty files, hidden files and markers such as `_SUCCESS` are skipped. In a Delta table,
    only the files of the current version count. Calls that share `logs` look into each folder once.
    """
    logs, parts = logs or TableLogs(), _absolute(place).split("/")
    is_literal = isinstance(place, Path) and place.exists()
    fixed = next((at for at, part in enumerate(parts) if _PATTERN.search(part) and not is_literal), len(parts))
    found = _local(place, key) if isinstance(place, Path) else _in_bucket(place, key, logs)
    found.sort(key=lambda file: [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(file))])
    try:
        tables = [logs.delta_table_of(_absolute(str(file)), "/".join(parts), key) for file in found]
    except OSError as error:
        raise InputError(f"{key}: cannot list {error.filename}: {error.strerror}") from None
    live = {root: _live_files(root, found, root == "/".join(parts), key) for root in dict.fromkeys(tables) if root}
    files = [
        replace(each, given=str(place))
        for file, root in zip(found, tables, strict=True)
        for each in (live.pop(root, []) if root else [replace(file, partition=_hive_partition(file, fixed))])
    ]
    if found and not files:
        raise InputError(f"{key}: {place} has no file of the current version of the Delta table {tables[0]}. {_LIVE}")
    if not files:
        raise InputError(f"{key}: {place} has no files with rows. Check the path, and that the export has finished")
    return files


def one_file(place: Location, key: str) -> InputFile:
    first, *others = list_files(place, key)
    if others:
        raise InputError(f"{key}: {place} is {len(others) + 1} files. Give one")
    return first


def _absolute(place: Location) -> str:
    return str(place).rstrip("/") if "://" in str(place) else os.path.abspath(place)  # noqa: PTH100


def _hive_partition(file: InputFile, fixed: int) -> dict[str, str | None]:
    """The `key=value` folders that follow the first `fixed` parts of a file's path."""
    pairs = (part.partition("=") for part in _absolute(str(file)).split("/")[fixed:-1])
    return {
        unquote(name): None if value in ("", _HIVE_NULL) else unquote(value)
        for name, equals, value in pairs
        if name and equals
    }


def _live_files(root: str, found: list[InputFile], is_whole: bool, key: str) -> list[InputFile]:
    """Return the files of `found` that are in a Delta table's current version.

    If the whole table was asked for, they come in the order in which they were written.
    """
    from raygnn.storage.inputs.delta import read_snapshot

    folder = open_folder(root if "://" in root else Path(root))
    snapshot = read_snapshot(folder, key)
    there = {_absolute(str(file)).removeprefix(f"{root}/"): file for file in found}
    for name in (name for name in snapshot.files if is_whole and name not in there):
        raise InputError(f"{key}: the Delta table {root} lacks its file {name}. Copy the table again, or repair it")
    return [
        replace(there[name], partition=snapshot.files[name], delta=(folder, snapshot.schema))
        for name in (snapshot.files if is_whole else there)
        if name in snapshot.files
    ]


def _local(path: Path, key: str) -> list[InputFile]:
    if path.is_file():
        return [InputFile(LocalFolder(path.parent), path.name, path.stat().st_size)]
    matches = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        beside = sorted(entry.name for entry in path.parent.iterdir()) if path.parent.is_dir() else []
        hint = suggest(path.name, beside) if beside else "Paths are relative to the job file."
        raise InputError(f"{key}: there is no file {path}. {hint}")
    fixed = next((at for at, part in enumerate(path.parts) if _PATTERN.search(part)), len(path.parts))
    matches = [each for each in matches if each == path or _is_data("/".join(each.parts[fixed:]))]
    files = set(filter(Path.is_file, matches))
    for folder in filter(Path.is_dir, matches):
        files |= {
            each for each in folder.rglob("*") if each.is_file() and _is_data(each.relative_to(folder).as_posix())
        }
    return [InputFile(LocalFolder(each.parent), each.name, size) for each in files if (size := each.stat().st_size)]


def _in_bucket(uri: str, key: str, logs: TableLogs) -> list[InputFile]:
    from raygnn.storage.buckets.folder import BucketFolder, PinnedFolder
    from raygnn.storage.buckets.objects import ObjectInfo

    def as_listed(folder: BucketFolder, name: str, info: ObjectInfo) -> InputFile:
        return InputFile(PinnedFolder(folder.location, info), name, info.size, info.changed_ns, info.etag)

    parts = uri.split("/")
    fixed = next((at for at, part in enumerate(parts) if _PATTERN.search(part)), len(parts))
    folder, pattern = BucketFolder("/".join(parts[: max(3, fixed)])), parts[fixed:]
    with folder.first_contact(key):
        if len(parts) > 3 and (stamp := (parent := BucketFolder("/".join(parts[:-1]))).stamp(parts[-1])):
            return [as_listed(parent, parts[-1], stamp)]
        stamps = folder.stamps()
    logs.add_listing((str(folder / name) for name in stamps), str(folder))
    wanted = filter(_is_data, _matching(stamps, "/".join(pattern)) if pattern else stamps)
    return [as_listed(folder, name, stamps[name]) for name in wanted if stamps[name].size]


def _matching(names: Iterable[str], pattern: str) -> list[str]:
    """Return the names that match a glob pattern, or are in a folder that does. The syntax is that of `glob`."""
    from wcmatch.glob import DOTGLOB, GLOBSTAR, globfilter

    pattern = re.sub(r"[\\^:]", r"\\\g<0>", pattern)  # These are special to wcmatch, and not to `glob`.
    return globfilter(list(names), [pattern, f"{pattern}/**/*"], flags=GLOBSTAR | DOTGLOB)


def _is_data(name: str) -> bool:
    """Tell whether no part of a path starts with `.` or `_`. A Hive `key=value` folder may start with `_`."""
    return not any(part.startswith(".") or (part.startswith("_") and "=" not in part) for part in name.split("/"))
