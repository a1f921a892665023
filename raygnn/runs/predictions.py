"""Predictions in Parquet, under the user's ids and in the order of the input."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raygnn.graph.manifest import SPLITS, Manifest, global_id_file, target_file, user_id_file
from raygnn.runs.destination import Destination
from raygnn.spec.errors import InputError
from raygnn.spec.units import MB
from raygnn.storage.atomic import draft_in
from raygnn.storage.folders import Location, open_folder
from raygnn.storage.npy import map_array, take_in_windows

if TYPE_CHECKING:
    import pandas

_CHUNK_BYTES, _CHUNKS_PER_FILE = 8 * MB, 64
_CLASSES_KEY = b"raygnn.classes"


class Predictions:
    """Parquet files of predictions. They stay where they are until asked for."""

    def __init__(self, path: Location) -> None:
        self.path = path

    @cached_property
    def classes(self) -> list[Any]:
        """The class that each entry of the `scores` column stands for."""
        classes: list[Any] = json.loads(next(self._files()).schema_arrow.metadata[_CLASSES_KEY])
        return classes

    def to_arrow(self) -> pa.Table:
        return pa.concat_tables(file.read() for file in self._files())

    def to_pandas(self) -> "pandas.DataFrame":
        return self.to_arrow().to_pandas()

    def __len__(self) -> int:
        return sum(file.metadata.num_rows for file in self._files())

    def __repr__(self) -> str:
        return f"Predictions({str(self.path)!r})"

    def _files(self) -> Iterator[pq.ParquetFile]:
        folder = open_folder(self.path)
        names = [name for name in folder.names() if name.endswith(".parquet")]
        if not names:
            raise InputError(f"{folder} has no Parquet files. Run the job again with --overwrite")
        for name in names:
            with folder.open(name) as file:
                yield pq.ParquetFile(file)


class PredictionWriter:
    """Scores arrive in any order and wait in a temporary file, so that memory does not grow with them."""

    def __init__(self, store: Location, manifest: Manifest, output: Destination) -> None:
        self._manifest, self._folder, self._is_shared = manifest, open_folder(output.folder), output.is_shared
        self._closing = ExitStack()
        self._store = self._closing.enter_context(open_folder(store).fetched(manifest.id_files()))
        # A folder that is shared may be a mount point, or the only one that may be written to.
        is_inside = output.is_shared and isinstance(output.folder, Path)
        self._drafts = Path(output.folder) if is_inside else self._folder.drafts
        self._drafts.mkdir(parents=True, exist_ok=True)
        self._file = self._closing.enter_context(tempfile.TemporaryFile(dir=self._drafts))  # noqa: SIM115
        self._width = self._classes = len(manifest.targets.classes)
        nodes = manifest.node_types[manifest.targets.node_type].count
        self._split = np.full(nodes, -1, np.int8)
        self._row = np.zeros(nodes, np.int64)
        self._rows = 0

    def add(self, split: str, rows: np.ndarray, scores: np.ndarray) -> None:
        """Rows may come again, and then their last scores count. Columns beyond the classes are an embedding."""
        self._width = scores.shape[1]
        nodes = map_array(self._store / target_file(split, "node"))[rows]
        self._split[nodes] = SPLITS.index(split)
        self._row[nodes] = np.arange(self._rows, self._rows + len(nodes))
        self._file.write(np.ascontiguousarray(scores, np.float32).data)
        self._rows += len(nodes)

    def finish(self) -> None:
        self._file.flush()
        step = max(1, _CHUNK_BYTES // (4 * self._width))
        starts = range(0, len(self._split), step)
        with draft_in(self._drafts) as draft:
            for number, first in enumerate(range(0, len(starts), _CHUNKS_PER_FILE)):
                tables = (self._table(start, start + step) for start in starts[first : first + _CHUNKS_PER_FILE])
                with pq.ParquetWriter(draft / f"part-{number:05}.parquet", self._table(0, 0).schema) as writer:
                    for table in filter(len, tables):
                        writer.write_table(table)
            if self._is_shared:
                for file in sorted(draft.glob("*.parquet")):
                    self._folder.take(file.name, file)
            else:
                self._folder.publish(draft)
        self._closing.close()

    def _table(self, start: int, stop: int) -> pa.Table:
        targets = self._manifest.targets
        nodes = map_array(self._store / global_id_file(targets.node_type))[start:stop]
        kept = np.flatnonzero(self._split[nodes] >= 0)
        nodes, ids = nodes[kept], pa.array(start + kept)
        if self._manifest.node_types[targets.node_type].has_ids:
            with pa.memory_map(str(self._store / user_id_file(targets.node_type))) as file:
                ids = pa.ipc.open_file(file).read_all()["id"][start:stop].take(kept)
        scores = np.empty((0, self._width), np.float32)
        if len(nodes):
            saved = np.memmap(self._file, np.float32, "r", shape=(self._rows, self._width))
            scores = take_in_windows(saved, self._row[nodes])
        scores, embeddings = np.hsplit(scores, [self._classes])
        columns = {
            "id": ids,
            "prediction": pa.array(targets.classes).take(scores.argmax(axis=1)),
            "split": pa.array([name if name != "other" else None for name in SPLITS]).take(self._split[nodes]),
            "score": scores.max(axis=1),
            "scores": pa.FixedSizeListArray.from_arrays(scores.ravel(), self._classes),
        }
        if embeddings.shape[1]:
            columns["embedding"] = pa.FixedSizeListArray.from_arrays(embeddings.ravel(), embeddings.shape[1])
        return pa.table(columns, metadata={_CLASSES_KEY: json.dumps(targets.classes)})
