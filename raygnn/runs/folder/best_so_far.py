"""`BestSoFar`: the model of a run that has not finished, taken from its newest checkpoint without torch."""

import json
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from raygnn.graph.format.manifest import Manifest, node_file
from raygnn.graph.format.store_files import fetched, open_store
from raygnn.runs.checkpoints.files import STATE, Checkpoints, table_file
from raygnn.runs.folder.resuming import INPUT
from raygnn.runs.folder.run_folder import CHECKPOINTS, MODEL_SETTINGS, UNFINISHED
from raygnn.spec.errors import InputError
from raygnn.spec.fields import given_location
from raygnn.spec.units import MB
from raygnn.storage.folders import Folder, LocalFolder, Location
from raygnn.storage.locations import open_folder
from raygnn.storage.npy import release_pages

_BLOCK_BYTES = 4 * MB


def to_finish(run: Location) -> str:
    """Return the remedy for whatever an unfinished run lacks."""
    return f"To finish it, run the job again with output={run}"


class BestSoFar:
    """The weights of the best finished epoch or, if no epoch has finished, those of the checkpoint's step."""

    def __init__(self, run: Location, result: Mapping[str, Any]) -> None:
        self._run, self._result, folder = run, result, open_folder(run)
        self._checkpoints = Checkpoints(folder / CHECKPOINTS, 1, lambda _: None)
        with folder.first_contact():
            checkpoint = self._checkpoints.latest()
            if checkpoint is None or MODEL_SETTINGS not in (folder / UNFINISHED).names():
                why = "it has no whole checkpoint" if checkpoint is None else f"it has no {UNFINISHED}/{MODEL_SETTINGS}"
                raise InputError(f"{run} has no model: its status is {result['status']}, and {why}. {to_finish(run)}")
        self._checkpoint, self._folder = checkpoint, folder / CHECKPOINTS / checkpoint.name
        self._best_epoch: int = checkpoint.history["best_epoch"]

    def __str__(self) -> str:
        which = f"epoch {self._best_epoch}" if self._best_epoch else f"step {self._checkpoint.step}"
        return (
            f"{self._run} has not finished ({self._result['status']}), so this uses its best model so far, of {which}."
        )

    def weights(self) -> bytes:
        """Return what `model.safetensors` would hold.

        The tensors are copied as bytes, since safetensors needs torch to read bfloat16.
        """
        with self._folder.first_contact(), self._folder.open(STATE) as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()

            def read(name: str) -> bytes:
                start, end = header[name]["data_offsets"]
                file.seek(data_start + start)
                return file.read(end - start)

            # A checkpoint at the very end of the best epoch is taken before the trainer copies its weights.
            is_copied = int.from_bytes(read("progress/best_epoch"), "little", signed=True) == self._best_epoch > 0
            prefix, kept, data = "best/" if is_copied else "model/", {}, bytearray()
            for name in (name for name in header if name.startswith(prefix)):
                start = len(data)
                data += read(name)
                kept[name.removeprefix(prefix)] = header[name] | {"data_offsets": [start, len(data)]}
        text = json.dumps(kept).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text + data

    @cached_property
    def embeddings(self) -> Folder:
        """A temporary folder with the learned embeddings, as in `model/`. It lasts as long as this object.

        A checkpoint has them by partition and row, so the run's store must tell whose they are.
        """
        from raygnn.runs.predictions.embeddings import write_learned

        draft = Path(tempfile.mkdtemp(prefix="raygnn-embeddings-"))
        weakref.finalize(self, shutil.rmtree, draft, ignore_errors=True)
        try:
            with closing(open_store(given_location(self._result["graph"]["store"]))) as store:
                manifest = store.manifest
                if manifest.fingerprint != self._result["identity"][INPUT] or not self._checkpoint.fits(manifest):
                    raise InputError(f"{store.location} has changed")
                for node_type in range(len(manifest.node_types)):
                    if table_file(0, node_type) in self._checkpoint.table_rows:
                        with self._folder.first_contact():
                            blocks = self._blocks(store.location, manifest, node_type)
                            write_learned(draft, store.location, manifest, node_type, blocks)
        except InputError as error:
            raise InputError(
                f"{self._run} has not finished, so its learned embeddings can be read only with the store that it "
                f"trained on. {to_finish(self._run)}. {error}"
            ) from None
        return LocalFolder(draft)

    def _blocks(self, store: Location, manifest: Manifest, node_type: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield input ids with their embeddings. A table's plane 0 is the best epoch's, and plane 1 the latest."""
        for partition in range(manifest.partitions):
            name, file = node_file(partition, node_type, "input_id"), table_file(partition, node_type)
            with (
                fetched(store, manifest, [name]) as local,
                self._checkpoints.table(self._checkpoint.name, file) as table,
            ):
                ids, values = local.map(name), table()[:, 0 if self._best_epoch else 1]
                step = max(1, _BLOCK_BYTES // (values.itemsize * values.shape[1]))
                for start in range(0, max(1, len(ids)), step):
                    yield np.array(ids[start : start + step]), np.array(values[start : start + step])
                    release_pages(ids)
                    release_pages(values)
