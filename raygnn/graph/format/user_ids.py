"""Map between a store's node numbers and the user's own ids."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.graph.format.manifest import Manifest, global_id_file, user_id_file
from raygnn.storage.local_copy import LocalArrays

_ZEROS = r"^(0|-?[1-9]\d{0,14})\.0+$"


class UserIds:
    """The user's ids for the nodes of one type. Ids of different data types match if their text does."""

    def __init__(self, files: LocalArrays, manifest: Manifest, node_type: int) -> None:
        """`files` are the store's `id_files`."""
        self._files, self._node_type, self._has_ids = files, node_type, manifest.node_types[node_type].has_ids

    @property
    def global_id(self) -> np.ndarray:
        """The global id of each node, indexed by input id."""
        return self._files.map(global_id_file(self._node_type))

    def of_input_ids(self, rows: np.ndarray) -> pa.Array | pa.ChunkedArray:
        return self._all().take(rows) if self._has_ids else pa.array(rows.astype(np.int64))

    def of_global_ids(self, nodes: np.ndarray) -> pa.Array | pa.ChunkedArray:
        return self.of_input_ids(self.input_id[nodes])

    def find(self, ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
        """Return the global id for each of the user's `ids`, or -1 if there is no such node."""
        known = self._all() if self._has_ids else pa.array(np.arange(len(self.global_id)))
        if known.type != ids.type or pa.types.is_string(ids.type):
            known, ids = known.cast(pa.large_string()), ids.cast(pa.large_string())
        found = pc.index_in(ids, known)
        # "2.0" matches the id 2, unless it has so many digits that a float may have rounded it.
        if found.null_count and pa.types.is_large_string(ids.type):
            found = pc.coalesce(found, pc.index_in(pc.replace_substring_regex(ids, _ZEROS, r"\1"), known))
        rows = np.asarray(found.fill_null(-1))
        return np.where(rows < 0, -1, self.global_id[rows])

    def _all(self) -> pa.ChunkedArray:
        with self._files.open(user_id_file(self._node_type)) as file:
            return pa.ipc.open_file(pa.py_buffer(np.memmap(file, mode="r"))).read_all()["id"]

    @cached_property
    def input_id(self) -> np.ndarray:
        """The input id of each node, indexed by global id."""
        inverse = np.empty_like(global_id := self.global_id)
        inverse[global_id] = np.arange(len(global_id), dtype=global_id.dtype)
        return inverse
