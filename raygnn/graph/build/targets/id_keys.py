"""Hash node ids, so that a random split is the same in every export of a graph, whatever the order of its rows."""

import numpy as np
import pyarrow as pa

from raygnn.graph.compiled import kernel, mix
from raygnn.graph.dataflow.tasks import chunks_of
from raygnn.graph.format.chunks import NodeSet


def id_keys(nodes: NodeSet) -> np.ndarray:
    """Return a 64-bit hash of each node's id, or of its index if the nodes have no ids."""
    return text_keys(
        pa.chunked_array([np.arange(nodes.count)]) if nodes.ids is None else pa.chunked_array(chunks_of(nodes.ids))
    )


def text_keys(values: pa.ChunkedArray) -> np.ndarray:
    """Return a 64-bit hash of each value's text."""
    keys, done = np.empty(len(values), np.uint64), 0
    for chunk in filter(len, values.cast(pa.large_string()).chunks):
        _, starts, text = (np.frombuffer(bytes(each or b""), np.uint8) for each in chunk.buffers())
        _hash(starts.view(np.int64)[chunk.offset :], text, keys[done : (done := done + len(chunk))])
    return keys


@kernel
def _hash(starts: np.ndarray, text: np.ndarray, keys: np.ndarray) -> None:
    for row in range(len(keys)):
        key = np.uint64(0)
        for at in range(starts[row], starts[row + 1]):
            key = mix(key, text[at])
        keys[row] = key
