"""One partition's learned embeddings and their sparse Adam optimiser, as in a parameter server.

Trainers push each shard's gradient, and none finishes a step before all have pushed. The update is applied when its
result is first asked for. Shards are summed in order, so the result does not depend on which trainer took which. After
a failure the surviving trainers may be one step behind the table, so the last update can be undone.
"""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np

from raygnn.embeddings.settings import BEST, PLANES, Gradients, LearnedSettings, UploadStatus
from raygnn.embeddings.transfer import Upload, download
from raygnn.graph.compiled import mixed
from raygnn.graph.format.manifest import Manifest, node_file
from raygnn.sampling.kernels import derive_key
from raygnn.spec.errors import CollectiveError, NoRoom
from raygnn.storage.failures import explain
from raygnn.storage.local_copy import LocalArrays

_BETAS, _EPSILON = (0.9, 0.999), 1e-8
_INITIAL_DEVIATION = 0.1
_VALUES_AT_ONCE = 2**18


class LearnedRows:
    """The embeddings of one partition's nodes. Each node type has a table of shape (nodes, planes, width).

    The planes are the best epoch's embedding, the current one, and Adam's two moments. Prediction has only the first.
    """

    def __init__(self, manifest: Manifest, index: int, arrays: LocalArrays, settings: LearnedSettings) -> None:
        types = [each for each, width in enumerate(settings.widths) if width]
        self._settings, self._first = settings, {each: manifest.node_types[each].offsets[index] for each in types}
        self._input_ids = {each: arrays.map(node_file(index, each, "input_id")) for each in types}
        planes = PLANES if settings.learns else 1
        self._tables = {
            each: np.empty((len(ids), planes, settings.widths[each]), np.float32)
            for each, ids in self._input_ids.items()
        }
        self._snapshots: dict[int, IO[bytes]] = {}
        self._upload: Upload | None = None
        self.reset(0)

    def reset(self, best_epoch: int) -> None:
        """Initialise each embedding at random from its node's input id, or with zeros if the job only predicts."""
        self._generation, self._best_epoch = -1, best_epoch
        self._staged: tuple[int, dict[int, Gradients]] = 0, {}
        self._undo: tuple[int, Gradients] = 0, {}
        for node_type, table in self._tables.items():
            table.fill(0)
            key, step = derive_key(self._settings.seed, "learned", node_type), max(1, _VALUES_AT_ONCE // table.shape[2])
            for start in range(0, len(table) * self._settings.learns, step):
                streams = mixed(key, self._input_ids[node_type][start : start + step])
                uniform = (mixed(streams[:, None], np.arange(table.shape[2])) >> 11) * 2.0**-53
                table[start : start + step, 1] = (uniform - 0.5) * 12**0.5 * _INITIAL_DEVIATION

    def align(self, steps: int, generation: int) -> None:
        """Go to the state after `steps` steps, undoing one if need be, and accept calls only from `generation`."""
        self._apply_pending(steps)
        if self._undo[0] > steps:
            assert self._undo[0] == steps + 1
            for node_type, (rows, values) in self._undo[1].items():
                self._tables[node_type][rows, 1:] = values
            self._undo = 0, {}
        self._generation, self._staged = generation, (0, {})

    def pull(self, generation: int, steps: int, nodes: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        """Return the embeddings of `nodes` after `steps` steps, or the best epoch's if `steps` is `BEST`."""
        self._check_generation(generation)
        self._apply_pending(steps)
        plane = 0 if steps == BEST else 1
        return {each: self._tables[each][ids - self._first[each], plane] for each, ids in nodes.items()}

    def push(self, generation: int, step: int, shard: int, gradients: Gradients) -> None:
        """Store one shard's gradients, to be applied with the rest of their step."""
        self._check_generation(generation)
        self._apply_pending(step - 1)
        self._staged = step, {**self._staged[1], shard: gradients}

    def keep_as_best(self, steps: int, epoch: int) -> None:
        self._apply_pending(steps)
        if epoch != self._best_epoch:
            for table in self._tables.values():
                step = max(1, _VALUES_AT_ONCE // table.shape[2])
                for start in range(
                    0, len(table), step
                ):  # NumPy would copy all that it reads, since the planes overlap.
                    table[start : start + step, 0] = table[start : start + step, 1]
        self._best_epoch = epoch

    def write(self, node_type: int, nodes: np.ndarray, values: np.ndarray) -> None:
        """Overwrite some nodes' rows. `values` may have only the first few planes."""
        self._tables[node_type][nodes - self._first[node_type], : values.shape[1]] = values

    def take_snapshot(self, folder: Path) -> None:
        """Copy the tables to unnamed temporary files, which are read or uploaded while training goes on."""
        self.drop_snapshot()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for node_type, table in self._tables.items():
                self._snapshots[node_type] = file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                file.write(table.data)
                file.flush()
        except OSError as error:
            self._snapshots = {}
            raise NoRoom(f"there is no room for a copy of the learned embeddings in {folder}: {error}") from None

    def read_snapshot(self, node_type: int, start: int, stop: int) -> np.ndarray:
        """Return a range of rows from the snapshot. Reading a type's last row deletes its file."""
        table, file = self._tables[node_type], self._snapshots[node_type]
        file.seek(start * table.strides[0])
        values = np.frombuffer(file.read((stop - start) * table.strides[0]), np.float32)
        if stop == len(table):
            self._snapshots.pop(node_type).close()
        return values.reshape(-1, *table.shape[1:])

    def start_upload(self, uris: Mapping[int, str]) -> None:
        """Start to write the snapshot to a bucket. `uris` has a file's URI for each node type."""
        self._upload = Upload({uri: (self._snapshots[each], self._tables[each].shape) for each, uri in uris.items()})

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
            download(uri, self._tables[node_type][start:stop], start)
        except OSError as error:
            return explain(error)
        return None

    def read_best(self, node_type: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the input ids of a range of rows, and their best epoch's embeddings."""
        return np.array(self._input_ids[node_type][start:stop]), self._tables[node_type][start:stop, 0].copy()

    def _check_generation(self, generation: int) -> None:
        if generation != self._generation:
            raise CollectiveError("The step was given up, since an actor was lost")

    def _apply_pending(self, steps: int) -> None:
        """Apply the pushed gradients, unless their step comes after `steps`."""
        step, shards = self._staged
        if shards and step <= steps:
            parts = [shards[shard] for shard in sorted(shards)]
            saved = {
                each: self._apply(each, step, [part[each] for part in parts if each in part]) for each in self._tables
            }
            self._staged, self._undo = (0, {}), (step, saved)

    def _apply(
        self, node_type: int, step: int, parts: list[tuple[np.ndarray, np.ndarray]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Update the rows whose gradient is not zero, as `SparseAdam` does. Return them and their old values."""
        table = self._tables[node_type]
        nodes = np.unique(np.concatenate([np.empty(0, np.int64), *(each for each, _ in parts)]))
        gradient = np.zeros((len(nodes), table.shape[2]), np.float32)
        for each, values in parts:
            gradient[np.searchsorted(nodes, each)] += values
        touched = gradient.any(axis=1)
        rows, gradient = nodes[touched] - self._first[node_type], gradient[touched]
        old = table[rows, 1:]
        if self._settings.weight_decay:
            gradient += self._settings.weight_decay * old[:, 0]
        mean = old[:, 1] + (1 - _BETAS[0]) * (gradient - old[:, 1])
        square = old[:, 2] + (1 - _BETAS[1]) * (gradient * gradient - old[:, 2])
        rate = self._settings.lr * (1 - _BETAS[1] ** step) ** 0.5 / (1 - _BETAS[0] ** step)
        table[rows, 1:] = np.stack([old[:, 0] - rate * mean / (np.sqrt(square) + _EPSILON), mean, square], axis=1)
        return rows, old
