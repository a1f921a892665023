"""Move a partition's learned embeddings to and from a checkpoint in a bucket, without the driver."""

import errno
import io
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import IO

import numpy as np
import xxhash

from raygnn.embeddings.settings import UploadStatus
from raygnn.spec.units import MB
from raygnn.storage.failures import explain
from raygnn.storage.locations import open_folder
from raygnn.storage.npy import read_header

_BLOCK_BYTES = 4 * MB


class Upload:
    """Sends snapshots to a bucket as `.npy` files. It runs on a thread, so the partition goes on serving steps."""

    def __init__(self, snapshots: Mapping[str, tuple[IO[bytes], tuple[int, ...]]]) -> None:
        """`snapshots` has, by the URI to write to, a file of float32 values and their shape."""
        self.status, self._is_cancelled = UploadStatus(), False
        threading.Thread(target=self._run, args=(snapshots,), name="raygnn-upload", daemon=True).start()

    def cancel(self) -> None:
        self._is_cancelled = True

    def _run(self, snapshots: Mapping[str, tuple[IO[bytes], tuple[int, ...]]]) -> None:
        try:
            checksums = {uri: self._send(uri, *snapshot) for uri, snapshot in snapshots.items()}
            self.status = replace(self.status, checksums=checksums)
        except Exception as error:
            self.status = replace(self.status, problem=explain(error) if isinstance(error, OSError) else str(error))

    def _send(self, uri: str, file: IO[bytes], shape: tuple[int, ...]) -> str:
        header, digest, size = io.BytesIO(), xxhash.xxh3_128(), os.fstat(file.fileno()).st_size
        np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})

        def blocks() -> Iterator[bytes]:
            for start in range(0, max(1, size), _BLOCK_BYTES):
                block = header.getvalue() * (start == 0) + os.pread(file.fileno(), _BLOCK_BYTES, start)
                if self._is_cancelled:
                    raise OSError(errno.ECANCELED, "The checkpoint was given up", uri)
                digest.update(block)
                self.status = UploadStatus(self.status.sent + len(block))
                yield block

        folder, _, name = uri.rpartition("/")
        open_folder(folder).write_blocks(name, blocks(), header.tell() + size)
        return digest.hexdigest()


def download(uri: str, rows: np.ndarray, first: int) -> None:
    """Fill `rows` from the `.npy` file at `uri`, from its row `first` on."""
    folder, _, name = uri.rpartition("/")
    with open_folder(folder).open(name) as file:
        shape, _, dtype = read_header(file)
        if (shape[1:], dtype) != (rows.shape[1:], rows.dtype) or first + len(rows) > shape[0]:
            raise OSError(errno.EIO, "The table has another shape than the partition's", uri)
        file.seek(first * rows.strides[0], os.SEEK_CUR)
        rows[:] = np.frombuffer(file.read(rows.nbytes), dtype).reshape(rows.shape)
