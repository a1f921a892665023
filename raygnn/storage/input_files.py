"""The files that a path, a folder or a pattern stands for, here or in a bucket."""

import errno
import glob
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NoReturn

from raygnn.spec.errors import InputError, suggest
from raygnn.storage import fingerprints
from raygnn.storage.folders import Folder, LocalFolder, Location

_PATTERN = re.compile(r"[*?\[]")
_DELTA_LOG = "_delta_log"


@dataclass(frozen=True)
class InputFile:
    folder: Folder
    name: str
    size: int
    changed_ns: int = 0
    etag: str = ""
    """Of a file in a bucket, when it was listed. Reading any other version of it is an `InputError`."""

    def __str__(self) -> str:
        return str(self.folder / self.name)

    @property
    def is_local(self) -> bool:
        return isinstance(self.folder.location, Path)

    def fingerprint(self) -> str:
        """One in a bucket is not downloaded for this."""
        if isinstance(self.folder.location, Path):
            return fingerprints.of_file(self.folder.location / self.name)
        return fingerprints.of_value([str(self), self.size, self.etag or self.changed_ns])

    def head(self, size: int) -> bytes:
        with self._blaming(), self._unchanged():
            return self.folder.read_range(self.name, 0, min(size, self.size))

    @contextmanager
    def local(self) -> Iterator[Path]:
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
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot read {self}: {error.strerror}") from None


def list_files(place: Location, key: str) -> list[InputFile]:
    """In the order of their names. In a folder or a pattern, empty files and the likes of `_SUCCESS` do not count."""
    found = _local(place, key) if isinstance(place, Path) else _in_bucket(place, key)
    if not found:
        raise InputError(f"{key}: {place} has no files with rows. Check the path, and that the export has finished")
    return sorted(
        found, key=lambda file: [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(file))]
    )


def one_file(place: Location, key: str) -> InputFile:
    first, *others = list_files(place, key)
    if others:
        raise InputError(f"{key}: {place} is {len(others) + 1} files. Give one")
    return first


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
    if (path / _DELTA_LOG).is_dir():
        _refuse_delta(path, key)
    for folder in filter(Path.is_dir, matches):
        files |= {
            each for each in folder.rglob("*") if each.is_file() and _is_data(each.relative_to(folder).as_posix())
        }
    return [InputFile(LocalFolder(each.parent), each.name, size) for each in files if (size := each.stat().st_size)]


def _in_bucket(uri: str, key: str) -> list[InputFile]:
    from raygnn.storage.buckets import BucketFolder, PinnedFolder
    from raygnn.storage.objects import ObjectInfo

    def as_listed(folder: BucketFolder, name: str, info: ObjectInfo) -> InputFile:
        return InputFile(PinnedFolder(folder.location, info), name, info.size, info.changed_ns, info.etag)

    parts = uri.split("/")
    fixed = next((at for at, part in enumerate(parts) if _PATTERN.search(part)), len(parts))
    folder, pattern = BucketFolder("/".join(parts[: max(3, fixed)])), parts[fixed:]
    with folder.first_contact(key):
        if len(parts) > 3 and (stamp := (parent := BucketFolder("/".join(parts[:-1]))).stamp(parts[-1])):
            return [as_listed(parent, parts[-1], stamp)]
        stamps = folder.stamps()
    if not pattern and any(name.startswith(f"{_DELTA_LOG}/") for name in stamps):
        _refuse_delta(uri, key)
    wanted = (name for name in stamps if _is_data(name) and _matches(name.split("/"), pattern))
    return [as_listed(folder, name, stamps[name]) for name in wanted if stamps[name].size]


def _refuse_delta(place: Location, key: str) -> NoReturn:
    raise InputError(
        f"{key}: {place} is a Delta table, whose files also hold rows that were deleted or replaced. Export it as "
        "Parquet, or if rows were only ever added, give a pattern that ends in /**/*.parquet"
    )


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """A file matches if a folder above it does."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts)))
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _is_data(name: str) -> bool:
    return not any(part.startswith(("_", ".")) for part in name.split("/"))
