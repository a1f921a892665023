"""Hash node ids, so that a random split is the same in every export of a graph, whatever the order of its rows."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from raygnn.graph.build.columns.grouping import hashed
from raygnn.graph.build.columns.scans import Table, blocks_of, column, only, rows_per_block, scan
from raygnn.graph.compiled import kernel, mix, mixed
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.shuffle import Columns
from raygnn.graph.dataflow.steps import Pieces, Steps
from raygnn.graph.dataflow.tasks import Task, coalesced
from raygnn.graph.format.chunks import GraphInput, NodeSet
from raygnn.graph.format.manifest import Targets

_HASHING = "hashing the ids"


def row_keys(steps: Steps, graph: GraphInput, targets: Targets, rows: Table, seed: int) -> Pieces:
    """Return pieces with the `key` by which a random split sorts: a hash of each row's ids, relation and time."""
    tasks = [_hashing_tasks(graph.nodes[each]) for each in targets.node_types]
    pieces = steps.run(_HASHING, [each for own in tasks for each in own])
    sources = column(pieces[: len(tasks[0])], "key")
    start, table = mixed(seed, np.zeros(1)), only(rows, "node", "target", "relation", "time")
    if targets.edges is not None:
        others = column(pieces[len(tasks[0]) :], "key") if len(tasks) > 1 else sources
        relations = text_keys(pa.chunked_array([[name.relation for name in graph.labels.edges]]))
        result = scan(steps, _HASHING, table, 48, _of_edges, start, sources, others, len(tasks) == 1, relations)
    elif graph.labels.node is not None:
        result = scan(steps, _HASHING, table, 32, _of_listed_nodes, start, sources)
    else:
        result = scan(steps, _HASHING, only(rows, "time") | {"key": sources}, 24, _seeded, start)
    steps.drop(pieces)
    return result


def _hashing_tasks(nodes: NodeSet) -> list[Task[Outputs]]:
    """Return the tasks that hash each node's id, or its index if the nodes have no ids."""
    blocks = coalesced(nodes.ids or (), rows_per_block(nodes.count)) or [
        block.map(lambda columns: columns["id"]) for block in blocks_of({"id": StoredArray.arange(nodes.count)})
    ]
    return [block.task(64 * block.rows, _of_ids) for block in blocks]


def _of_ids(ids: Iterable[pa.Array | np.ndarray]) -> Outputs:
    return {"key": np.concatenate([np.empty(0, np.uint64), *(text_keys(pa.chunked_array([each])) for each in ids)])}


def _of_edges(
    columns: Columns, start: np.ndarray, sources: StoredArray, others: StoredArray, is_loop: bool, relations: np.ndarray
) -> Outputs:
    first, second = sources.whole().take(columns["node"]), others.whole().take(columns["target"])
    if is_loop:
        first, second = np.minimum(first, second), np.maximum(first, second)
    return _seeded(columns | {"key": hashed(relations[columns["relation"]], first, second)}, start)


def _of_listed_nodes(columns: Columns, start: np.ndarray, keys: StoredArray) -> Outputs:
    return _seeded(columns | {"key": keys.whole().take(columns["node"])}, start)


def _seeded(columns: Columns, start: np.ndarray) -> Outputs:
    keys = hashed(columns["key"], columns["time"].view(np.int64)) if "time" in columns else columns["key"]
    return {"key": hashed(start, keys)}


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
