"""Measure which pairs of nodes edge types have in common: roughly by MinHash sketches, or exactly by a shuffle."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from raygnn.graph.build.columns.grouping import by_key, first_equal, hashed, is_first
from raygnn.graph.build.columns.scans import column, rows_per_block
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.shuffle import Columns
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Block, coalesced
from raygnn.graph.format.chunks import EdgeChunk, EdgeSet

SKETCH = 512  # the size of a MinHash sketch: the smallest hashes of a type's pairs
FORWARD, REVERSED = range(2)
_LINK = -1  # The `kind` of a link's row. Other rows have twice the number of their measurement, plus 1 if shuffled.


def pair_keys(
    source: np.ndarray, target: np.ndarray, time: np.ndarray | None = None, *, unordered: bool = False
) -> np.ndarray:
    """Return a 64-bit hash of each pair of nodes, and of its time if there is one."""
    ends = (np.minimum(source, target), np.maximum(source, target)) if unordered else (source, target)
    return hashed(0, *ends) if time is None else hashed(0, *ends, (time + 0.0).view(np.int64))


def edge_blocks(edges: EdgeSet) -> list[Block[EdgeChunk]]:
    """Return a type's edges in blocks for a task each. There is at least one, and each yields at least one chunk."""
    size = rows_per_block(sum(block.rows for block in edges.blocks), edges.columns.row_bytes)
    empty = EdgeChunk(
        np.empty(0, np.int64),
        np.empty(0, np.int64),
        np.empty(0) if edges.columns.time else None,
        np.empty(0, np.float32) if edges.columns.weight else None,
        np.empty((0, edges.columns.width), np.float32) if edges.columns.width else None,
    )
    blocks = coalesced(edges.blocks, size) or [Block(tuple, 0)]
    return [Block(partial(_or_else, block, empty), block.rows, block.needs) for block in blocks]


class Sketches:
    """Two MinHash sketches of each edge type: the smallest hashes of its pairs as they are, and reversed."""

    def __init__(self, steps: Steps, edge_sets: Sequence[EdgeSet]) -> None:
        self._steps, self._sets = steps, edge_sets
        self.made: dict[int, list[np.ndarray]] = {}

    def make(self, types: Iterable[int]) -> None:
        """Add these types to `made`, in one step."""
        blocks = {at: edge_blocks(self._sets[at]) for at in types if at not in self.made}
        tasks = [block.task(32 * block.rows, _sketch) for own in blocks.values() for block in own]
        left = iter(self._steps.run("comparing the edge types", tasks) if tasks else ())
        for at, own in blocks.items():
            pieces = list(islice(left, len(own)))
            self.made[at] = [_least(column(pieces, way).read()) for way in ("forward", "reversed")]

    def are_symmetric(self, types: Sequence[int]) -> list[bool]:
        """Tell for each type whether it is undirected, or lists every edge in both directions."""
        sets = [self._sets[at] for at in types]
        loops = {at for at, e in zip(types, sets, strict=True) if not e.undirected and e.name.source == e.name.target}
        self.make(sorted(loops))
        return [
            edges.undirected or (at in loops and np.array_equal(self.made[at][FORWARD], self.made[at][REVERSED]))
            for at, edges in zip(types, sets, strict=True)
        ]


@dataclass(frozen=True)
class Overlap:
    """How one type's edges, read in one direction, coincide with the links."""

    inside: float
    """The share of its edges that are links."""
    beyond_chance: float
    """The larger of that share and the share of the links that it has, less what shuffled edges would reach."""
    same_time: float
    earlier: float
    """These two are shares of the edges that are links, and 0 unless both have times."""


def measure_overlaps(
    steps: Steps, edge_sets: Sequence[EdgeSet], targets: Sequence[int], wanted: Sequence[tuple[int, int]]
) -> list[Overlap]:
    """Compare the links, which are the edges of the types `targets`, with each `wanted` type and direction."""
    first = edge_sets[targets[0]]
    ways, is_timed = (FORWARD, REVERSED)[: 1 + first.undirected], first.columns.time is not None
    parts = [(at, way, _LINK) for at in targets for way in ways]
    parts += [(at, way, 2 * number) for number, (at, way) in enumerate(wanted)]
    blocks = [
        Block(partial(_pairs, block, way, kind, is_timed, seed), (1 + (kind != _LINK)) * block.rows, block.needs)
        for at, way, kind in parts
        for seed, block in enumerate(edge_blocks(edge_sets[at]))
    ]
    found = by_key(steps, "looking for copies of the links", blocks, _count_common, 2 * len(wanted)).summaries
    pairs, result = sum(piece["pairs"] for piece in found), []
    counts = np.sum([piece["counts"] for piece in found], axis=0).reshape(-1, len(wanted), 2)
    for rows, hits, seen, same_time, earlier in counts.swapaxes(0, 1):
        beyond, common = max(_beyond_chance(hits, rows[0]), _beyond_chance(seen, pairs)), max(hits[0], 1)
        result.append(Overlap(hits[0] / max(rows[0], 1), beyond, same_time[0] / common, earlier[0] / common))
    return result


def _or_else(block: Block[EdgeChunk], empty: EdgeChunk) -> Iterator[EdgeChunk]:
    edge_chunks = iter(block.read())
    yield next(edge_chunks, empty)
    yield from edge_chunks


def _pairs(block: Block[EdgeChunk], way: int, kind: int, is_timed: bool, seed: int) -> Iterator[Columns]:
    """Yield the keys of a block's pairs. Unless they are the links, also those with shuffled targets, for chance."""
    random = np.random.default_rng(seed)
    for chunk in block.read():
        source, target = (chunk.source, chunk.target)[:: 1 if way == FORWARD else -1]
        for shuffled in range(1 + (kind != _LINK)):
            keys = pair_keys(source, random.permutation(target) if shuffled else target)
            columns = {"key": keys, "kind": np.full(len(keys), kind + shuffled, np.int32)}
            if is_timed:
                columns["time"] = np.full(len(keys), np.nan) if chunk.time is None else chunk.time + 0.0
            yield columns


def _count_common(columns: Columns, kinds: int) -> Outputs:
    """Count each kind's rows, those that are links, their distinct pairs, and those as early as a link or earlier."""
    key, kind = columns["key"], columns["kind"]
    first, links = first_equal(key), int(np.count_nonzero(kind == _LINK))
    hits = links + np.flatnonzero(first[links:] < links)
    distinct, same, earlier = hits[is_first(first_equal(hashed(key[hits], kind[hits])))], hits[:0], hits[:0]
    if (time := columns.get("time")) is not None:
        latest = np.full(links, -np.inf)
        np.maximum.at(latest, first[:links], time[:links])
        is_same = first_equal(hashed(key, time.view(np.int64)))[hits] < links
        same, earlier = hits[is_same], hits[~is_same & (time[hits] < latest[first[hits]])]
    chosen = slice(links, None), hits, distinct, same, earlier
    counts = [np.bincount(kind[rows], minlength=kinds).tolist() for rows in chosen]
    return {"counts": counts, "pairs": int(np.count_nonzero(is_first(first[:links])))}


def _beyond_chance(counts: np.ndarray, total: int) -> float:
    """Return the share of `total` that the first count has beyond the second, or 0 if luck could explain it."""
    found, by_chance = counts.tolist()
    return float((found - by_chance) / (total - by_chance)) if found - by_chance > 3 * (1 + by_chance**0.5) else 0.0


def _sketch(edge_chunks: Iterable[EdgeChunk]) -> Outputs:
    forward = backward = np.empty(0, np.uint64)
    for chunk in edge_chunks:
        forward = _least(np.append(forward, pair_keys(chunk.source, chunk.target)))
        backward = _least(np.append(backward, pair_keys(chunk.target, chunk.source)))
    return {"forward": forward, "reversed": backward}


def _least(keys: np.ndarray, among: int = 2 * SKETCH) -> np.ndarray:
    """Return the `SKETCH` smallest distinct keys, in order. They are first looked for `among` the smallest few."""
    if among >= len(keys):
        return np.unique(keys)[:SKETCH]
    found = np.unique(np.partition(keys, among)[:among])
    return found[:SKETCH] if len(found) >= SKETCH else _least(keys, 8 * among)
