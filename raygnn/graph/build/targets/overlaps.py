"""Measure which pairs of nodes relations have in common: roughly by MinHash sketches, or exactly by a shuffle."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice, pairwise

import numpy as np

from raygnn.graph.build.columns.grouping import by_key, first_equal, hashed, is_first
from raygnn.graph.build.columns.scans import column, rows_per_block
from raygnn.graph.dataflow.pieces import Outputs, Piece
from raygnn.graph.dataflow.shuffle import Columns
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Block, coalesced
from raygnn.graph.format.chunks import EdgeChunk, EdgeSet, of_relations
from raygnn.graph.format.relations import Relations

SKETCH = 512  # the size of a MinHash sketch: the smallest hashes of a relation's pairs
FORWARD, REVERSED = range(2)
_LINK = -1  # The `kind` of a link's row. Other rows have twice the number of their measurement, plus 1 if shuffled.
_UNUSED = -2
_WAYS = "forward", "reversed"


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
        relation=np.empty(0, np.int16) if edges.columns.relations else None,
    )
    blocks = coalesced(edges.blocks, size) or [Block(tuple, 0)]
    return [Block(partial(_or_else, block, empty), block.rows, block.needs) for block in blocks]


class Sketches:
    """Two MinHash sketches of each relation: the smallest hashes of its pairs as they are, and reversed."""

    def __init__(self, steps: Steps, relations: Relations) -> None:
        self._steps, self._relations = steps, relations
        self.made: dict[int, list[np.ndarray]] = {}

    def make(self, wanted: Iterable[int]) -> None:
        """Add these relations, and the others of their types, to `made` in one step."""
        relations = self._relations
        types = relations.by_type([at for at in wanted if at not in self.made])
        blocks = {at: edge_blocks(relations.edge_sets[at]) for at in types}
        tasks = [
            block.task(block.rows * (48 if is_column else 32), _sketch_column if is_column else _sketch)
            for at, own in blocks.items()
            for is_column in [relations.edge_sets[at].columns.relations]
            for block in own
        ]
        left = iter(self._steps.run("comparing the edge types", tasks) if tasks else ())
        for at, own in blocks.items():
            pieces, numbers = list(islice(left, len(own))), relations.of_type[at]
            ways = [_joined_sketches(pieces, way, len(numbers)) for way in _WAYS]
            self.made.update(zip(numbers, map(list, zip(*ways, strict=True)), strict=True))

    def are_symmetric(self, wanted: Sequence[int]) -> list[bool]:
        """Tell for each relation whether it is undirected, or lists every edge in both directions."""
        sets = list(map(self._relations.edges, wanted))
        loops = {at for at, e in zip(wanted, sets, strict=True) if not e.undirected and e.name.source == e.name.target}
        self.make(sorted(loops))
        loops = {at for at in loops if len(self.made[at][FORWARD])}  # A warm start's relation may have no edges.
        return [
            edges.undirected or (at in loops and self.made[at][FORWARD].tobytes() == self.made[at][REVERSED].tobytes())
            for at, edges in zip(wanted, sets, strict=True)
        ]


@dataclass(frozen=True)
class Overlap:
    """How one relation's edges, read in one direction, coincide with the links."""

    inside: float
    """The share of its edges that are links."""
    beyond_chance: float
    """The larger of that share and the share of the links that it has, less what shuffled edges would reach."""
    same_time: float
    earlier: float
    """These two are shares of the edges that are links, and 0 unless both have times."""


def measure_overlaps(
    steps: Steps, relations: Relations, targets: Sequence[int], wanted: Sequence[tuple[int, int]]
) -> list[Overlap]:
    """Compare the links, which are the edges of the relations `targets`, with each `wanted` relation and direction."""
    first = relations.edges(targets[0])
    ways, is_timed = (FORWARD, REVERSED)[: 1 + first.undirected], first.columns.time is not None
    parts = [(at, way, _LINK) for at in targets for way in ways]
    parts += [(at, way, 2 * number) for number, (at, way) in enumerate(wanted)]
    kinds_of = dict[tuple[int, int, bool], np.ndarray]()
    for relation, way, kind in parts:
        at, value = relations.places[relation]
        if (key := (at, way, kind == _LINK)) not in kinds_of:
            kinds_of[key] = np.full(len(relations.of_type[at]), _UNUSED, np.int32)
        kinds_of[key][value] = kind
    blocks = [
        Block(partial(_pairs, block, way, kinds, is_timed, seed), (2 - are_links) * block.rows, block.needs)
        for (at, way, are_links), kinds in kinds_of.items()
        for seed, block in enumerate(edge_blocks(relations.edge_sets[at]))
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


def _pairs(block: Block[EdgeChunk], way: int, kinds: np.ndarray, is_timed: bool, seed: int) -> Iterator[Columns]:
    """Yield the keys of a block's pairs. Unless they are the links, also those with shuffled targets, for chance.

    `kinds` has the `kind` of each of the type's relations.
    """
    random = np.random.default_rng(seed)
    for chunk in map(partial(of_relations, kinds != _UNUSED), block.read()):
        source, target = (chunk.source, chunk.target)[:: 1 if way == FORWARD else -1]
        kind = np.full(len(source), kinds[0]) if chunk.relation is None else kinds[chunk.relation]
        for shuffled in range(1 + (_LINK not in kinds)):
            keys = pair_keys(source, _shuffled(target, chunk.relation, random) if shuffled else target)
            columns = {"key": keys, "kind": kind + shuffled}
            if is_timed:
                columns["time"] = np.full(len(keys), np.nan) if chunk.time is None else chunk.time + 0.0
            yield columns


def _shuffled(target: np.ndarray, relation: np.ndarray | None, random: np.random.Generator) -> np.ndarray:
    """Permute the targets within each relation."""
    if relation is None:
        return random.permutation(target)
    order, result = random.permutation(len(target)), np.empty_like(target)
    result[np.argsort(relation, kind="stable")] = target[order[np.argsort(relation[order], kind="stable")]]
    return result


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


def _sketch_column(edge_chunks: Iterable[EdgeChunk]) -> Outputs:
    """Like `_sketch`, for all values of a relation column at once."""
    found = dict.fromkeys(_WAYS, (np.empty(0, np.uint64), np.empty(0, np.int16)))
    for chunk in edge_chunks:
        assert chunk.relation is not None
        for way, ends in zip(_WAYS, ((chunk.source, chunk.target), (chunk.target, chunk.source)), strict=True):
            found[way] = _least_of_each(found[way], (pair_keys(*ends), chunk.relation))
    return {name: values for way in _WAYS for name, values in zip((way, f"{way}_relation"), found[way], strict=True)}


def _joined_sketches(pieces: Sequence[Piece], way: str, relations: int) -> list[np.ndarray]:
    """Return the sketch of each relation of a type, from those of its blocks."""
    if f"{way}_relation" not in pieces[0]:
        return [_least(column(pieces, way).read())]
    keys, relation = reduce(_least_of_each, ((each[way].read(), each[f"{way}_relation"].read()) for each in pieces))
    return [keys[start:stop] for start, stop in pairwise(np.searchsorted(relation, np.arange(relations + 1)).tolist())]


def _least_of_each(*parts: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Take keys with their relations, and return the `SKETCH` smallest distinct ones of each relation, in order."""
    keys, relation = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(keys)
    order = order[np.argsort(relation[order], kind="stable")]
    keys, relation, is_new = keys[order], relation[order], np.ones(len(keys), bool)
    is_new[1:] = (keys[1:] != keys[:-1]) | (relation[1:] != relation[:-1])
    keys, relation = keys[is_new], relation[is_new]
    kept = np.ones(len(keys), bool)
    kept[SKETCH:] = relation[SKETCH:] != relation[:-SKETCH]
    return keys[kept], relation[kept]


def _least(keys: np.ndarray, among: int = 2 * SKETCH) -> np.ndarray:
    """Return the `SKETCH` smallest distinct keys, in order. They are first looked for `among` the smallest few."""
    if among >= len(keys):
        return np.unique(keys)[:SKETCH]
    found = np.unique(np.partition(keys, among)[:among])
    return found[:SKETCH] if len(found) >= SKETCH else _least(keys, 8 * among)
