"""The partition worker's side of learned embeddings: it creates the table, and saves and restores it."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np

from raygnn.embeddings.settings import LearnedSettings, UploadStatus
from raygnn.embeddings.shared_table import SharedTable
from raygnn.embeddings.transfer import Upload, download
from raygnn.graph.compiled import mixed
from raygnn.graph.format.manifest import Manifest, node_file
from raygnn.sampling.kernels import derive_key
from raygnn.spec.errors import NoRoom
from raygnn.storage.failures import explain
from raygnn.storage.local_copy import LocalArrays

_INITIAL_DEVIATION = 0.1
_VALUES_AT_ONCE = 2**18


class LearnedRows(SharedTable):
    """The embeddings of one partition's nodes, with the calls that only the driver makes, between steps."""

    def __init__(self, manifest: Manifest, index: int, arrays: LocalArrays, settings: LearnedSettings) -> None:
        super().__init__(manifest, index, settings)
        self._input_ids = {each: arrays.map(node_file(index, each, "input_id")) for each in self.tables}
        self._snapshots: dict[int, IO[bytes]] = {}
        self._upload: Upload | None = None
        self.reset(0)

    def reset(self, best_epoch: int) -> None:
        """Initialise each embedding at random from its node's input id, or with zeros if the job only predicts."""
        self.forget_steps()
        self._best_epoch = best_epoch
        for node_type, table in self.tables.items():
            table.fill(0)
            key, step = derive_key(self._settings.seed, "learned", node_type), max(1, _VALUES_AT_ONCE // table.shape[2])
            for start in range(0, len(table) * self._settings.learns, step):
                streams = mixed(key, self._input_ids[node_type][start : start + step])
                uniform = (mixed(streams[:, None], np.arange(table.shape[2])) >> 11) * 2.0**-53
                table[start : start + step, 1] = (uniform - 0.5) * 12**0.5 * _INITIAL_DEVIATION

    def keep_as_best(self, steps: int, epoch: int) -> None:
        self.catch_up(steps)
        if epoch != self._best_epoch:
            for table in self.tables.values():
                step = max(1, _VALUES_AT_ONCE // table.shape[2])
                for start in range(0, len(table), step):  # NumPy copies what it reads, since the planes overlap.
                    table[start : start + step, 0] = table[start : start + step, 1]
        self._best_epoch = epoch

    def write(self, node_type: int, nodes: np.ndarray, values: np.ndarray) -> None:
        """Overwrite some nodes' rows. `values` may have only the first few planes."""
        self.tables[node_type][nodes - self.first[node_type], : values.shape[1]] = values

    def take_snapshot(self, folder: Path) -> None:
        """Copy the tables to unnamed temporary files, which are read or uploaded while training goes on."""
        self.drop_snapshot()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for node_type, table in self.tables.items():
                self._snapshots[node_type] = file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                file.write(table.data)
                file.flush()
        except OSError as error:
            self._snapshots = {}
            raise NoRoom(f"there is no room for a copy of the learned embeddings in {folder}: {error}") from None

    def read_snapshot(self, node_type: int, start: int, stop: int) -> np.ndarray:
        """Return a range of rows from the snapshot. Reading a type's last row deletes its file."""
        table, file = self.tables[node_type], self._snapshots[node_type]
        file.seek(start * table.strides[0])
        values = np.frombuffer(file.read((stop - start) * table.strides[0]), np.float32)
        if stop == len(table):
            self._snapshots.pop(node_type).close()
        return values.reshape(-1, *table.shape[1:])

    def start_upload(self, uris: Mapping[int, str]) -> None:
        """Start to write the snapshot to a bucket. `uris` has a file's URI for each node type."""
        self._upload = Upload({uri: (self._snapshots[each], self.tables[each].shape) for each, uri in uris.items()})

    def upload_status(self) -> UploadStatus:
        """Return how far the upload has come. Success deletes the snapshot. After a failure it can still be read."""
        assert self._upload is not None
        if (status := self._upload.status).checksums is not None:
            self._snapshots = {}
        return status

    def drop_snapshot(self) -> None:
        if self._upload is not None:
            self._upload.cancel()
        self._snapshots, self._upload = {}, None

    def download(self, node_type: int, uri: str, start: int, stop: int) -> str | None:
        """Load a range of rows from a checkpoint's file in a bucket. Return what went wrong, if anything."""
        try:
            download(uri, self.tables[node_type][start:stop], start)
        except OSError as error:
            return explain(error)
        return None

    def read_best(self, node_type: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the input ids of a range of rows, and their best epoch's embeddings."""
        return np.array(self._input_ids[node_type][start:stop]), self.tables[node_type][start:stop, 0].copy()

    def close(self) -> None:
        self.drop_snapshot()
        super().close()
