"""`IdIndex`: find nodes by the user's ids without reading them all, as `UserIds.find` does."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raygnn.graph.compiled import id_dtype
from raygnn.graph.dataflow.tasks import spans
from raygnn.graph.format.manifest import Manifest
from raygnn.graph.format.user_ids import WHOLE_FLOAT, UserIds
from raygnn.sources.tables.parts.index import hashes
from raygnn.spec.errors import InputError, excerpt
from raygnn.storage.local_copy import LocalArrays

_IDS_AT_ONCE = 2**20


class IdIndex:
    """The sorted hashes of one node type's ids, which take 12 bytes for each node."""

    def __init__(self, files: LocalArrays, manifest: Manifest, node_type: int) -> None:
        self.known, count = UserIds(files, manifest, node_type, stays_mapped=True), manifest.node_types[node_type].count
        blocks = (self.known.of_input_ids(np.arange(*span)) for span in spans(count, _IDS_AT_ONCE))
        parts = [_keys(part) for block in blocks for part in getattr(block, "chunks", [block])]
        keys = np.concatenate(parts) if count else np.empty(0)
        self._order = np.argsort(keys).astype(id_dtype(count))
        self._keys, self._global_id = keys[self._order], self.known.global_id

    def find(self, texts: Sequence[str]) -> tuple[np.ndarray, list[Any]]:
        """Return the global ids, with -1 where there is no such node, and the ids as the graph has them."""
        nodes, ids = self._exactly(texts)
        for at in np.flatnonzero(nodes < 0).tolist():
            if match := re.fullmatch(WHOLE_FLOAT, texts[at]):
                (nodes[at],), (ids[at],) = self._exactly([match[1]])
        return nodes, ids

    def _exactly(self, texts: Sequence[str]) -> tuple[np.ndarray, list[Any]]:
        if not len(self._keys):
            return np.full(len(texts), -1), [None] * len(texts)
        wanted = pa.array(texts, pa.string())
        rows = self._order[np.minimum(np.searchsorted(self._keys, _keys(wanted)), len(self._keys) - 1)]
        ids = self.known.of_input_ids(rows)
        is_there = np.array(ids.cast(pa.string()).to_pylist(), object) == np.array(texts, object)
        return np.where(is_there, self._global_id[rows], -1), ids.to_pylist()


def id_text(value: Any, field: str) -> str:
    """Return an id as the text by which it is matched."""
    if value is None or isinstance(value, bool | list | tuple | dict) or not (text := str(value).strip()):
        raise InputError(f"{field}: expected an id, not {excerpt(repr(value))}")
    return text.encode(errors="replace").decode()


def _keys(ids: pa.Array) -> np.ndarray:
    return hashes(ids.cast(pa.string()))[:, 0]
