"""Map between a store's node numbers and the user's own ids."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.graph.format.manifest import Manifest, global_id_file, node_file, user_id_file
from raygnn.storage.local_copy import LocalArrays
from raygnn.storage.npy import take_in_windows

WHOLE_FLOAT = r"^(0|-?[1-9]\d{0,14})\.0+$"
_LEAST_BLOCK = 2**20  # of the store's ids, which are hashed at one time


class UserIds:
    """The user's ids for the nodes of one type. Ids of different data types match if their text does."""

    def __init__(self, files: LocalArrays, manifest: Manifest, node_type: int, *, stays_mapped: bool = False) -> None:
        """`files` are the store's `id_files`. With `stays_mapped`, the ids that were read stay resident."""
        self._files, self._node_type, self._kind = files, node_type, manifest.node_types[node_type]
        self._input_ids = cache(lambda partition: files.map(node_file(partition, node_type, "input_id")))
        read = partial(_mapped_ids, files, node_type)
        self._stays_mapped, self._all = stays_mapped, cache(read) if stays_mapped else read

    @property
    def global_id(self) -> np.ndarray:
        """The global id of each node, indexed by input id."""
        return self._files.map(global_id_file(self._node_type))

    def input_ids(self, nodes: np.ndarray) -> np.ndarray:
        """Return the input ids of some global ids."""
        offsets, rows = self._kind.offsets, np.empty(len(nodes), np.int64)
        for partition, places in _by_range(nodes, offsets):
            ids, own = self._input_ids(partition), nodes[places] - offsets[partition]
            rows[places] = ids[own] if self._stays_mapped else take_in_windows(ids, own)
        return rows

    def of_input_ids(self, rows: np.ndarray) -> pa.Array | pa.ChunkedArray:
        if not self._kind.has_ids:
            return pa.array(rows.astype(np.int64))
        known = self._all()
        starts = np.cumsum([0, *map(len, known.chunks)]).tolist()
        # Arrow's `take` would first join all the chunks in memory.
        groups = list(_by_range(rows, starts))
        parts = pa.chunked_array([known.chunk(at).take(rows[places] - starts[at]) for at, places in groups], known.type)
        return parts.take(np.argsort(np.concatenate([places for _, places in groups]))) if len(groups) > 1 else parts

    def of_global_ids(self, nodes: np.ndarray) -> pa.Array | pa.ChunkedArray:
        return self.of_input_ids(self.input_ids(nodes))

    def find(self, ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
        """Return the global id for each of the user's `ids`, or -1 if there is no such node."""
        if (self._all().type if self._kind.has_ids else pa.int64()) != ids.type or pa.types.is_string(ids.type):
            ids = ids.cast(pa.large_string())
        rows = self._input_ids_of(ids)
        # "2.0" matches the id 2, unless it has so many digits that a float may have rounded it.
        if len(missing := np.flatnonzero(rows < 0)) and pa.types.is_large_string(ids.type):
            rows[missing] = self._input_ids_of(pc.replace_substring_regex(ids.take(missing), WHOLE_FLOAT, r"\1"))
        rows[rows >= 0] = take_in_windows(self.global_id, rows[rows >= 0])
        return rows.astype(self.global_id.dtype)

    def _input_ids_of(self, ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
        """Search the store's ids a block at a time, so that memory follows `ids` and not the graph."""
        rows, count, step = np.full(len(ids), -1), self._kind.count, max(_LEAST_BLOCK, len(ids))
        for start in range(0, count, step):
            size = min(step, count - start)
            known = self._all().slice(start, size) if self._kind.has_ids else pa.array(start + np.arange(size))
            found = np.asarray(pc.index_in(ids, known.cast(ids.type)).fill_null(-1), np.int64)
            rows = np.where((rows < 0) & (found >= 0), start + found, rows)
            if (rows >= 0).all():
                break
        return rows


def _mapped_ids(files: LocalArrays, node_type: int) -> pa.ChunkedArray:
    """The pages stay resident only until the result is dropped."""
    with files.open(user_id_file(node_type)) as file:
        return pa.ipc.open_file(pa.py_buffer(np.memmap(file, mode="r"))).read_all()["id"]


def _by_range(values: np.ndarray, starts: list[int]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the number of each range between two of `starts` that has any of `values`, and their positions."""
    which = np.searchsorted(starts[1:], values, "right").astype(np.min_scalar_type(len(starts)))
    order = np.argsort(which, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(which[order])) + 1) if len(values) else ():
        yield int(which[places[0]]), places
