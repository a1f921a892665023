"""Fetch what the checks for leaks need to know about a sample of seeds: their features, and their edges' columns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from raygnn.graph.build.targets.overlaps import edge_blocks
from raygnn.graph.compiled import group_by, is_among, mixed
from raygnn.graph.dataflow.pieces import Outputs, Piece
from raygnn.graph.dataflow.shuffle import Columns, joined
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.chunks import EdgeChunk, EdgeSet, FeatureChunk, NodeSet
from raygnn.graph.format.schema import EdgeName

_CHECKING = "checking for leaks"
_CSR = ("data", "indices", "indptr")


@dataclass(frozen=True)
class EdgeSearch:
    """A search for the `edges` whose key, by `keys_of`, is among the `keys` of some seeds."""

    edges: EdgeSet
    keys: np.ndarray
    keys_of: Callable[[EdgeChunk], np.ndarray]


@dataclass(frozen=True)
class FoundEdges:
    name: EdgeName
    """The relation that the edges belong to."""
    has_any: np.ndarray
    """Whether each seed has an edge."""
    agreeing: np.ndarray
    """The seeds that have edges, all with the same columns."""
    values: np.ndarray
    """Those columns, for each of these seeds: the weight, and then the features."""


def features_of(steps: Steps, nodes: NodeSet, node: np.ndarray) -> FeatureChunk:
    """Return the features of some nodes. `node` must be sorted. Only the blocks that have any of them are read."""
    tasks = []
    for start, block in nodes.placed():
        first, last = np.searchsorted(node, [start, start + block.rows])
        if first < last:
            memory = nodes.chunk_bytes(block) + 16 * (last - first) * nodes.width
            tasks.append(block.task(memory, _feature_rows, node[first:last].astype(np.int64) - start))
    return _stacked([_as_matrix(piece, nodes.width) for piece in steps.run(_CHECKING, tasks)])


def find_edges(steps: Steps, searches: Sequence[EdgeSearch]) -> Iterator[tuple[int, FoundEdges]]:
    """Do all the searches in one step. Yield each one's index with its result, for each relation that has any hit."""
    tasks = [
        [
            block.task(
                block.rows * (48 + 6 * each.edges.columns.row_bytes), _matching, np.sort(each.keys), each.keys_of
            )
            for block in edge_blocks(each.edges)
        ]
        for each in searches
    ]
    left = iter(steps.run(_CHECKING, [each for own in tasks for each in own]) if tasks else ())
    for index, (search, own) in enumerate(zip(searches, tasks, strict=True)):
        found = _first_two({name: each.read() for name, each in piece.items()} for piece in islice(left, len(own)))
        names = search.edges.relation_names
        for name, rows in zip(names, group_by(found["relation"].astype(np.int64), len(names)), strict=True):
            if len(rows):
                known, first, counts = np.unique(found["key"][rows], return_index=True, return_counts=True)
                seeds = np.flatnonzero(is_among(search.keys, known[counts == 1]))
                values = found["values"][rows[first[np.searchsorted(known, search.keys[seeds])]]]
                yield index, FoundEdges(name, is_among(search.keys, known), seeds, values)


def _feature_rows(feature_chunks: Iterable[FeatureChunk], rows: np.ndarray) -> Outputs:
    parts, done = [], 0
    for chunk in feature_chunks:
        first, last = np.searchsorted(rows, [done, done + chunk.shape[0]])
        parts.append(chunk[rows[first:last] - done])
        done += chunk.shape[0]
        if last == len(rows):
            break
    x = _stacked(parts)
    return {"x": x} if isinstance(x, np.ndarray) else {name: getattr(x, name) for name in _CSR}


def _as_matrix(piece: Piece, width: int) -> FeatureChunk:
    if "x" in piece:
        return piece["x"].read()
    return csr_array(tuple(piece[name].read() for name in _CSR), shape=(len(piece["indptr"]) - 1, width))


def _stacked(parts: Sequence[FeatureChunk]) -> FeatureChunk:
    if any(map(scipy.sparse.issparse, parts)):
        return scipy.sparse.vstack(list(map(csr_array, parts)), format="csr")
    return np.vstack(parts)


def _matching(edge_chunks: Iterable[EdgeChunk], wanted: np.ndarray, keys_of: Callable[..., np.ndarray]) -> Columns:
    def hits_of(chunk: EdgeChunk) -> Columns:
        hits = np.flatnonzero(is_among(keys := keys_of(chunk), wanted))
        weight = np.zeros(len(hits)) if chunk.weight is None else chunk.weight[hits]
        values = np.column_stack([weight, *([] if chunk.x is None else [chunk.x[hits]])])
        relation = np.zeros(len(hits), np.int16) if chunk.relation is None else chunk.relation[hits]
        return {"key": keys[hits], "relation": relation, "values": values.astype(np.float64)}

    return _first_two(map(hits_of, edge_chunks))


def _first_two(tables: Iterable[Columns]) -> Columns:
    """Keep for each key and relation the first two rows whose `values` differ in their sum, to tell that some do."""
    kept = list[Columns]()
    for table in tables:
        both = joined([*kept, table])
        key = mixed(both["key"], both["relation"].astype(np.int64))
        rows = np.unique(mixed(key, np.nansum(both["values"], axis=1).view(np.int64)), return_index=True)[1]
        rows = rows[np.lexsort((rows, key[rows]))]
        rows = rows[np.arange(len(rows)) - np.searchsorted(key[rows], key[rows]) < 2]
        kept = [{name: values[rows] for name, values in both.items()}]
    return kept[0]
