"""Remove the validation and test links from the edges, with their copies and reverses.

Edges are matched by their ends and not by their rows, since inputs repeat edges and list their reverses. With
`task.history: all`, those that have times stay, since their times keep them from every training seed.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np

from raygnn.graph.build.columns.grouping import by_key, first_equal, hashed
from raygnn.graph.build.columns.scans import Table, blocks_of, expanded, only
from raygnn.graph.build.targets.edge_rows import EdgeRows
from raygnn.graph.build.targets.overlaps import edge_blocks, pair_keys
from raygnn.graph.build.targets.splits import is_held_out
from raygnn.graph.compiled import ranges
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.shuffle import Columns
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Block, Needs
from raygnn.graph.format.chunks import EdgeChunk, EdgeSet


@dataclass(frozen=True)
class Match:
    """How the edges of one type are compared with links."""

    edge_type: int
    unordered: bool
    swapped: bool
    """Whether an edge goes from the link's target to its source."""
    timed: bool

    def keys(
        self, source: np.ndarray, target: np.ndarray, time: np.ndarray | None, value: np.ndarray | None
    ) -> np.ndarray:
        """Hash links, with their `value` in any relation column. Different matches give different keys."""
        keys = pair_keys(source, target, time if self.timed else None, unordered=self.unordered)
        kind = np.full(len(keys), (4 * self.edge_type + 2 * self.unordered + self.swapped) << 16)
        return hashed(keys, kind if value is None else kind + value)


def without_held_out(
    steps: Steps,
    rows: EdgeRows,
    links: Table,
    split: StoredArray,
    matches: Sequence[Sequence[tuple[Match, int]]],
    *,
    keeps_timed: bool,
) -> list[EdgeSet]:
    """Return the edge sets with held-out links marked as not to be stored.

    `matches` has, for each predicted relation, where its links are looked for: a match, and a value of that type's
    relation column, or 0.

    With `keeps_timed`, those with times of their own are marked as `held_out` instead.
    """
    assert rows.targets.edges is not None
    of_type, types = defaultdict[int, list[Match]](list), set(rows.targets.edges.types)
    uses = defaultdict[Match, list[tuple[int, int]]](list)
    for relation, places in enumerate(matches):
        for match, value in places:
            uses[match].append((relation, value))
    for match in uses:
        of_type[match.edge_type].append(match)
    by_match = {match: np.array(pairs).T for match, pairs in uses.items()}
    table, most = only(links, "node", "target", "relation", "time") | {"split": split}, max(map(len, matches))
    blocks = [expanded(block, partial(_link_keys, by_match), most) for block in blocks_of(table)]
    numbers, marked = count(len(blocks)), {}
    for at, own in of_type.items():
        marked[at] = rows.edges[at].blocks if at in types else edge_blocks(rows.edges[at])
        ends = rows.relations.edge_sets[at].blocks if at in types else marked[at]
        blocks += [expanded(block, partial(_edge_keys, own), len(own)) for block in ends]
    pieces, result = by_key(steps, "removing the held-out links", blocks, _find_links).rows, list(rows.edges)
    for at, own in of_type.items():
        masks = [(block, pieces[next(numbers)]["found"]) for block in marked[at]]
        mark = partial(_marked, matches=len(own), keeps=keeps_timed and own[0].timed)
        kept = [Block(partial(mark, b, mask), b.rows, b.needs + Needs(2 * len(mask))) for b, mask in masks]
        result[at] = replace(result[at], blocks=kept)
    return result


def _link_keys(by_match: Mapping[Match, np.ndarray], columns: Columns) -> Columns:
    """`by_match` has two rows for each match: the predicted relations, and the values under which it looks for them."""
    rows, keys = np.flatnonzero(is_held_out(columns["split"])), [np.empty(0, np.uint64)]
    rows = rows[np.argsort(columns["relation"][rows], kind="stable")]
    relation = columns["relation"][rows].astype(np.int64)
    for match, (relations, values) in by_match.items():
        starts, stops = np.searchsorted(relation, [relations, relations + 1])
        own = rows[ranges(starts, stops - starts)]
        link = columns["node"][own], columns["target"][own], columns["time"][own] if "time" in columns else None
        keys.append(match.keys(*link, np.repeat(values, stops - starts)))
    return {"key": (key := np.concatenate(keys)), "is_link": np.ones(len(key), bool)}


def _edge_keys(matches: Sequence[Match], chunk: EdgeChunk) -> Columns:
    """Return, edge after edge, a key for each match."""
    ends = chunk.source, chunk.target
    keys = np.column_stack(
        [m.keys(ends[m.swapped], ends[not m.swapped], chunk.time, chunk.relation) for m in matches]
    ).reshape(-1)
    return {"key": keys, "is_link": np.zeros(len(keys), bool)}


def _find_links(columns: Columns) -> Outputs:
    return {"found": first_equal(columns["key"]) < np.count_nonzero(columns["is_link"])}  # The links come first.


def _marked(block: Block[EdgeChunk], found: StoredArray, matches: int, keeps: bool) -> Iterator[EdgeChunk]:
    """Yield a block's chunks, with each edge marked that any of its matches has `found`."""
    stays, done = np.logical_not(found.read().reshape(-1, matches).any(axis=1)), 0
    for chunk in block.read():
        kept = stays[done : (done := done + len(chunk.source))]
        if keeps:
            yield replace(chunk, held_out=~kept)
        else:
            yield replace(chunk, kept=kept if chunk.kept is None else kept & chunk.kept)
