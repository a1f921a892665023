"""A matrix that one process fills in blocks, and that the other processes on its node map read-only."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from raygnn.spec.errors import Fault
from raygnn.spec.units import format_size
from raygnn.storage.failures import explain
from raygnn.storage.local_copy import path_for_others


class LocalTable:
    """A float32 `.npy` file without a name, as a `LocalCopy` is. It can be mapped before its rows are written."""

    def __init__(self, name: str, shape: tuple[int, int], folder: Path) -> None:
        """`name` says what the table holds, for error messages."""
        self._name, self._folder, self._row_bytes = name, folder, 4 * shape[1]
        self._is_written = np.zeros(shape[0], np.bool_)
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - it lives as long as this object
            np.lib.format.write_array_header_1_0(self._file, {"descr": "<f4", "fortran_order": False, "shape": shape})
            self._start = self._file.tell()
            self._file.flush()
            os.posix_fallocate(self._file.fileno(), 0, self._start + shape[0] * self._row_bytes)
        self.place = path_for_others(self._file), 0
        """The file's entry in a `LocalArrays`."""

    @property
    def is_complete(self) -> bool:
        return bool(self._is_written.all())

    def write(self, first: int, rows: np.ndarray) -> None:
        """Write consecutive rows, from row `first` on."""
        with self._writing():
            self._file.seek(self._start + first * self._row_bytes)
            self._file.write(np.ascontiguousarray(rows, "<f4").data)
            self._file.flush()
        self._is_written[first : first + len(rows)] = True

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Fault(
                f"Could not write {format_size(len(self._is_written) * self._row_bytes)} of {self._name} to "
                f"{self._folder} on {os.uname().nodename}: {explain(error)}. resources.local_dir chooses another folder"
            ) from None
