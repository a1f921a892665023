"""`graph.arrays`: a folder of `.npy` files, or one `.npz`."""

import errno
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Needs
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.chunks import GraphInput
from raygnn.sources.arrays.graph import TypedArrays, read_arrays
from raygnn.sources.arrays.names import ARRAY_NAMES, is_read
from raygnn.sources.source import require_file
from raygnn.spec.errors import InputError
from raygnn.spec.graph import Graph
from raygnn.storage import fingerprints
from raygnn.storage.npy import map_array


class ArrayFiles:
    """The `Source` for `graph.arrays`. Arrays are memory-mapped, so an `.npz` is first unpacked to scratch files."""

    def __init__(self, path: Path, graph: Graph, build_config: BuildConfig) -> None:
        self._path, self._graph, self._build_config = path, graph, build_config
        self._wanted = [name for name in ARRAY_NAMES if is_read(name, graph)]
        files = self._arrays_in(path).values() if path.is_dir() else [path]
        self._files = [require_file(file, "graph.arrays") for file in files]

    @property
    def has_relations(self) -> bool:
        return "edge_type" in self._wanted and "edge_type" in self._names()

    def fingerprint(self) -> Any:
        files = {file.name if self._path.is_dir() else "npz": fingerprints.of_file(file) for file in self._files}
        return [files, "edge_type"] if self.has_relations else files

    @contextmanager
    def open(self, steps: Steps) -> Iterator[GraphInput]:
        if not self._path.is_dir():
            unpack(self._path, {name: name for name in self._wanted}, steps.scratch)
        files = self._arrays_in(self._path if self._path.is_dir() else steps.scratch)
        openers = {name: partial(map_checked, file.absolute(), self._path) for name, file in files.items()}
        arrays = TypedArrays.of_one_type(openers, unused=[name for name in self._names() if name not in files])
        arrays = replace(arrays, needs=Needs(files=frozenset(file.absolute() for file in files.values())))
        yield read_arrays(arrays, str(self._path), self._graph, self._build_config)

    def _names(self) -> list[str]:
        if self._path.is_dir():
            return [file.stem for file in self._path.glob("*.npy")]
        with _opened(self._path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]

    def _arrays_in(self, folder: Path) -> dict[str, Path]:
        return {name: folder / f"{name}.npy" for name in self._wanted if (folder / f"{name}.npy").exists()}


def unpack(npz: Path, names: Mapping[str, str], folder: Path) -> None:
    """Extract the members of an `.npz` that are keys of `names`, under their new names.

    They are streamed, since NumPy would load each one into memory.
    """
    with _opened(npz) as archive:
        for name in (name for name in names if f"{name}.npy" in archive.namelist()):
            with archive.open(f"{name}.npy") as member, (folder / f"{names[name]}.npy").open("wb") as file:
                shutil.copyfileobj(member, file)


@contextmanager
def _opened(npz: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(npz) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # EINVAL: a damaged offset.
            raise
        raise InputError(f"{npz} is not a whole .npz file ({error}). Give one, or a folder of .npy files") from None


def map_checked(file: Path, origin: Path) -> np.ndarray:
    try:
        return map_array(file)
    except (ValueError, EOFError, OverflowError):
        raise InputError(
            f"{origin}: {file.name} is cut short, or holds Python objects, which are never loaded. "
            "Save plain numbers or text with numpy.save"
        ) from None
