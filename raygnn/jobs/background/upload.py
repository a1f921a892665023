"""Finds the files to upload with a submitted job: the inputs and the code that the job file names in its own folder.

The job is validated only on the cluster's head, whose environment variables and files may differ from this machine's.
So this module reads the raw YAML, and not a `JobSpec`.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from glob import glob
from pathlib import Path
from typing import Any

from raygnn.models.code.sources import ModuleSearch
from raygnn.runs.folder.run_folder import CHECKPOINTS, MODEL, RESULT, SPEC, UNFINISHED
from raygnn.sources.arrays.names import ARRAY_NAMES
from raygnn.spec.errors import InputError, counted, listing
from raygnn.spec.loading import yaml_text
from raygnn.spec.loading.variables import substitute
from raygnn.spec.units import MB, format_size
from raygnn.storage.inputs.files import InputFile, list_files
from raygnn.storage.inputs.table_logs import log_files

MOST_BYTES = 99 * MB  # The dashboard takes requests of 100MB, and Ray sends the folder as one uncompressed zip file.

_Key = tuple[str, ...]
# These patterns match the keys that name files or code, with `/` between a key's parts.
_LIST_INDEX = r"(/\d+)?"
_NODES = r"graph/(nodes|node_types/[^/]+)"
_TABLES = rf"{_NODES}|graph/(edges|edge_types/[^/]+|split/table|database/tables/[^/]+)|task/(labels|negatives/hard)"
_TABLE = re.compile(rf"(({_TABLES})(/path)?|{_NODES}/features{_LIST_INDEX}/path){_LIST_INDEX}")
_CODE = re.compile(
    rf"model|.*/import|(model|callbacks{_LIST_INDEX})/args/.*|task/loss|(task/metric|callbacks){_LIST_INDEX}"
)
_DATABASE = re.compile(r"graph/database(/path)?")
_TEXT_MODEL = re.compile(rf"graph/.*/features{_LIST_INDEX}/model")
_DATASET_ROOT = "graph/pyg/args/root"
_FOLDERS = {
    "graph/arrays": [f"{name}.npy" for name in ARRAY_NAMES],
    "graph/ogb": ["raw/**/*", "split/**/*"],
    "graph/store": ["**/*"],
    "training/init_from": [RESULT, SPEC, f"{MODEL}/**/*"],
}
_UNFINISHED_MODEL = [RESULT, SPEC, f"{UNFINISHED}/**/*", f"{CHECKPOINTS}/**/*"]
_UNKNOWN = "\0"  # stands for a variable whose value only the head knows
_CREDENTIALS = re.compile(rf"(\w+)://[^\s/@:]*:(?!\d+[/\s]|{_UNKNOWN}@)[^\s@\"']+@")


@dataclass(frozen=True)
class Upload:
    """The files that are sent with one job. `str` gives the line that lists them for the user."""

    file: Path
    folder: Path
    job_name: str
    files: list[Path]
    """The job file first. All the others are inside `folder`."""
    imports: frozenset[str]
    """What the job names as its model, such as `net:Net`."""
    note: str = ""

    @classmethod
    def of(cls, file: Path, overrides: Mapping[str, Any], folder: Path | None = None) -> "Upload":
        """Find the files that the job needs in `folder`, which by default is the job file's.

        Raise `InputError` if the job holds a password, or its inputs are too large or outside its folder.
        """
        leaves = dict(_leaves(yaml_text.parse_file(file)[0], ()))
        for key, text in [*leaves.items(), *_leaves(overrides, ())]:
            _refuse_credentials(text, ".".join(key))
        for number, line in enumerate(file.read_text(errors="replace").splitlines(), 1):  # Comments are sent too.
            _refuse_credentials(line, f"{file}, line {number}")
        for dotted, value in overrides.items():
            key = tuple(dotted.split("."))
            leaves = {at: text for at, text in leaves.items() if not _replaces(key, at)} | dict(_leaves(value, key))
        name = leaves.get(("name",)) or file.stem
        imports = frozenset(text for key, text in leaves.items() if key in (("model",), ("model", "import")))
        folder = folder or file.parent
        needed, dataset = _named_files(folder, leaves)
        if _size(needed | dataset) > MOST_BYTES >= _size(needed):
            note = ". The dataset is too large, so the head will download it"
            return cls(file, folder, name, [file, *sorted(needed)], imports, note)
        if _size(needed) > MOST_BYTES:
            raise InputError(
                f"The job's inputs take {format_size(_size(needed))}, and Ray's dashboard takes "
                f"{format_size(MOST_BYTES)} at most. Put them in a bucket, or on the head and give absolute paths"
            )
        return cls(file, folder, name, [file, *sorted((needed | dataset) - {file})], imports)

    @property
    def room(self) -> int:
        """How many more bytes could be sent."""
        return MOST_BYTES - _size(set(self.files))

    def copy_to(self, folder: Path) -> dict[str, str]:
        """Copy the files, and return the SHA-256 of each Python file, by its path in `folder`."""
        for file in self.files:
            (copy := folder / self._name(file)).parent.mkdir(parents=True, exist_ok=True)
            try:
                shutil.copyfile(file, copy)
            except OSError as error:
                raise InputError(f"{file} cannot be copied for sending: {error.strerror}") from None
        return {str(x.relative_to(folder)): hashlib.sha256(x.read_bytes()).hexdigest() for x in folder.rglob("*.py")}

    def __str__(self) -> str:
        names = [self._name(file).parts for file in self.files]
        tops = dict.fromkeys(parts[0] + "/" * (len(parts) > 1) for parts in names)
        return f"{listing(tops, 8)} ({counted(len(names), 'file')}, {format_size(_size(set(self.files)))}){self.note}"

    def _name(self, file: Path) -> Path:
        return Path(file.name) if file == self.file else file.relative_to(self.folder)


def _leaves(value: Any, key: _Key) -> Iterator[tuple[_Key, str]]:
    """Yield each scalar of nested YAML as text, with its full key."""
    if isinstance(value, Mapping | list):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, (*key, str(name)))
    elif value is not None:
        yield key, str(value)


def _replaces(override: _Key, key: _Key) -> bool:
    """Return whether an override replaces the value at `key`.

    That includes short forms: `graph.edges.path` replaces `graph.edges`, and `model.import` replaces `model`.
    """
    if key[: len(override)] == override:
        return True
    if short := [at for at, part in enumerate(override) if part in ("path", "import") or override == ("model", "name")]:
        section, position = override[: short[-1]], override[short[-1] + 1 :]
        return key == (*section, *position) or (not position and key[:-1] == section and key[-1].isdigit())
    return False


def _refuse_credentials(text: str, where: str) -> None:
    """Raise if a URI holds a password. `${PASSWORD}` is allowed, since only the head expands it."""
    if found := _CREDENTIALS.search(substitute(text, lambda name, default: default or _UNKNOWN)):
        raise InputError(f"{where}: a {found[1]}:// URI may not hold credentials. Put them in the head's environment")


def _named_files(folder: Path, leaves: Mapping[_Key, str]) -> tuple[set[Path], set[Path]]:
    """Return what the job needs, and the files of its PyG dataset, which the head could download instead."""
    needed, dataset, modules = set[Path](), set[Path](), []
    for key, text in leaves.items():
        kind, name = "/".join(part.replace("/", "") for part in key), ".".join(key)
        for value in _possible_values(text):
            if _CODE.fullmatch(kind):
                modules += [value.partition(":")[0]] if re.fullmatch(r"[\w.*-]+:[\w.*]+", value) else []
            elif kind == _DATASET_ROOT:
                dataset.update(
                    x for root in _matches(folder, value, name) for x in _dataset_files(root, folder, leaves)
                )
            elif _DATABASE.fullmatch(kind):
                from raygnn.sources.database.catalog import Catalog

                tables = (x for place in _matches(folder, value, name) for x in Catalog.of(place).files.values())
                needed.update(path for files in tables for path in _with_logs(files, folder))
            elif _TEXT_MODEL.fullmatch(kind):
                from raygnn.sources.text.models import files_of

                needed.update(x for place in _matches(folder, value, name) for x in files_of(place).values())
            elif kind in _FOLDERS:
                for place in _matches(folder, value, name):
                    is_unfinished = kind == "training/init_from" and (place / UNFINISHED).is_dir()
                    needed.update(_files_in(place, _UNFINISHED_MODEL if is_unfinished else _FOLDERS[kind]))
            elif _TABLE.fullmatch(kind) and _matches(folder, value, name):
                needed.update(_with_logs(list_files(Path(os.path.normpath(folder / value)), name), folder))
    code = ModuleSearch([folder], only_folders=True).collect(modules)
    return needed | {file.path for file in code.values() if file.path}, dataset


def _with_logs(files: list[InputFile], folder: Path) -> list[Path]:
    """Return the paths of a table's files. For a Delta table, those are its live data files and its log."""
    tables = {str(file.delta[0]): file.delta[0] for file in files if file.delta}
    logs = [Path(root, name) for root, table in tables.items() for name in log_files(table)]
    return [*(Path(str(file)) for file in files), *(each for each in logs if each.is_relative_to(folder))]


def _possible_values(text: str) -> set[str]:
    """Return what `text` may expand to on the head: with the defaults, with this machine's values, and as a glob.

    A path that begins with a variable gets no glob, which would match the whole folder.
    """
    values = {
        substitute(text, lambda name, default: default or _UNKNOWN),
        substitute(text, lambda name, default: os.environ.get(name) or _UNKNOWN),
    }
    if not substitute(text, lambda name, default: _UNKNOWN).startswith(_UNKNOWN):
        values.add(substitute(text, lambda name, default: "*"))
    return {each for each in values if _UNKNOWN not in each}


def _matches(folder: Path, value: str, key: str) -> list[Path]:
    """Return what a relative path or glob matches in `folder`.

    Absolute paths and URIs are not sent. A missing file is no error here, since the head reports it.
    """
    if not value.strip() or "://" in value or value.startswith(("/", "~")):
        return []
    place = Path(os.path.normpath(folder / value))
    if not place.is_relative_to(folder):
        raise InputError(
            f"{key}: {value} is outside {folder}, so it cannot be sent. Move it there, or give a URI or "
            "an absolute path on the head"
        )
    return [place] if place.exists() else list(map(Path, glob(str(place), recursive=True)))  # noqa: PTH207


def _files_in(place: Path, patterns: list[str]) -> list[Path]:
    if place.is_file():
        return [place]
    names = (name for pattern in patterns for name in glob(pattern, root_dir=place, recursive=True))  # noqa: PTH207
    return [place / name for name in names if (place / name).is_file()]


def _dataset_files(root: Path, folder: Path, leaves: Mapping[_Key, str]) -> list[Path]:
    """Return a PyG dataset's `raw` and `processed` files, which are in `root` or in a subfolder named after it."""

    def simple(name: str) -> str:
        return re.sub(r"[\W_]", "", name.lower())

    names = {simple(text) for key, text in leaves.items() if key[:2] == ("graph", "pyg")}
    inside = [each for each in root.glob("*") if each.is_dir() and not each.name.startswith(".")]
    patterns = ["raw/**/*", "processed/**/*"]
    own = _files_in(root, patterns)
    named = [each for each in inside if simple(each.name) in names] or ([] if own or root == folder else inside)
    return own + [file for each in named for file in _files_in(each, [f"**/{pattern}" for pattern in patterns])]


def _size(files: set[Path]) -> int:
    return sum(file.stat().st_size for file in files)
