"""A model's learned embeddings, saved under the user's ids so that they fit any later graph."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raygnn.graph.format.manifest import Manifest
from raygnn.graph.format.store_files import fetched
from raygnn.graph.format.user_ids import UserIds
from raygnn.runs.predictions.columns import vectors
from raygnn.runs.predictions.destination import type_folder
from raygnn.spec.errors import InputError
from raygnn.spec.units import MB
from raygnn.storage.folders import Folder, Location

LEARNED = "embeddings"
_FILE, _BATCH_BYTES = "part-00000.parquet", 4 * MB
_LEAST_IDS, _MOST_PIECES = 2**20, 8  # Saved ids are matched in pieces, each of which reads all of the store's.


def write_learned(
    draft: Path, store: Location, manifest: Manifest, node_type: int, blocks: Iterable[tuple[np.ndarray, np.ndarray]]
) -> None:
    """Write one node type's learned embeddings under `draft`. Each block is some input ids and their embeddings."""
    folder = draft / LEARNED / type_folder(manifest.node_types[node_type].name)
    folder.mkdir(parents=True)
    with fetched(store, manifest, manifest.id_files([node_type])) as local:
        ids = UserIds(local, manifest, node_type)
        tables = (pa.table({"id": ids.of_input_ids(rows), "embedding": vectors(values)}) for rows, values in blocks)
        first = next(tables)
        with pq.ParquetWriter(folder / _FILE, first.schema, write_page_checksum=True) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)


@dataclass(frozen=True)
class Match:
    """How the ids that a model has embeddings for compare with a store's."""

    saved: int
    known: int
    """How many of them the store has."""
    examples: list[object]
    """The first few saved ids, for a message."""


def match_learned(model: Folder, store: Location, manifest: Manifest, node_type: int) -> Match:
    """Count the saved embeddings of a node type, and those whose ids the store has too."""
    with _opened(model, store, manifest, node_type) as (file, nodes):
        first = [each for batch in islice(file.iter_batches(3, columns=["id"]), 1) for each in batch["id"].to_pylist()]
        return Match(len(nodes), int(np.count_nonzero(nodes >= 0)), first)


def read_learned(
    model: Folder, store: Location, manifest: Manifest, node_type: int, width: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the global ids of the saved nodes that this store has too, and their embeddings."""
    with _opened(model, store, manifest, node_type) as (file, nodes):
        done = 0
        for batch in file.iter_batches(max(1, _BATCH_BYTES // (4 * width)), columns=["embedding"]):
            own, done = nodes[done : done + len(batch)], done + len(batch)
            yield own[own >= 0], batch["embedding"].flatten().to_numpy().reshape(len(batch), width)[own >= 0]


@contextmanager
def _opened(
    model: Folder, store: Location, manifest: Manifest, node_type: int
) -> Iterator[tuple[pq.ParquetFile, np.ndarray]]:
    """Yield a type's file, and for each of its rows the global id in the store or -1."""
    folder = model / LEARNED / type_folder(manifest.node_types[node_type].name)
    try:
        with folder.open(_FILE) as opened, fetched(store, manifest, manifest.id_files([node_type])) as local:
            file = pq.ParquetFile(opened, page_checksum_verification=True)
            known, step = UserIds(local, manifest, node_type), max(_LEAST_IDS, file.metadata.num_rows // _MOST_PIECES)
            pieces = (known.find(batch["id"]) for batch in file.iter_batches(step, columns=["id"]))
            yield file, np.concatenate([np.empty(0, np.int32), *pieces])
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"{folder / _FILE} cannot be read: {error}. Restore it, or run the job again with --overwrite"
        ) from None
