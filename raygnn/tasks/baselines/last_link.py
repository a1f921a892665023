"""The baseline that repeats the past for links with times: a source's earlier targets, the latest first."""

from collections.abc import Iterator

import numpy as np

from raygnn.graph.compiled import is_among, offsets, ranges
from raygnn.graph.format.manifest import SPLITS, Manifest, target_file
from raygnn.graph.format.pairs import PairCoding
from raygnn.sampling.schedule.link_filter import Queries
from raygnn.sampling.schedule.steps import Schedule
from raygnn.storage.local_copy import LocalArrays
from raygnn.storage.npy import in_blocks
from raygnn.tasks.base import Baseline
from raygnn.tasks.baselines.link_ranks import link_inputs
from raygnn.tasks.ranks import RankingMetrics

_AT_ONCE = 2**18  # links


def visible_splits(manifest: Manifest) -> tuple[str, ...]:
    """Return the splits whose links carry messages, and so are the model's history."""
    return SPLITS if manifest.targets.history == "all" else ("train", "other")


def last_link(manifest: Manifest, files: LocalArrays, schedule: Schedule, ranks: RankingMetrics | None) -> Baseline:
    """Score a target by the time of the source's last link to it. Targets that never had one tie for the last place."""
    return lambda split: link_inputs(_LastLink(manifest, files, ranks, split), manifest, files, schedule, ranks, split)


class _LastLink:
    """The `LinkScorer` of one split."""

    def __init__(self, manifest: Manifest, files: LocalArrays, ranks: RankingMetrics | None, split: str) -> None:
        directions = ranks.directions if ranks else [False]
        self._histories = [_History(manifest, files, split, heads=heads) for heads in directions]

    def scores(self, queries: Queries, query: np.ndarray, node: np.ndarray) -> np.ndarray:
        return self._histories[queries.heads].scores(queries.take(query), node)

    def ahead(self, queries: Queries, query: np.ndarray, level: np.ndarray) -> np.ndarray:
        return self._histories[queries.heads].ahead(queries.take(query), level)


class _History:
    """The visible links of the sources of one split, or with `heads` of its targets, in the order of time.

    A *group* is such a node and a relation. A link's score, for a query of its group at a later time, is its own
    time's place among all times, from 1. A node scores as its last link before the query, or 0 if it has none.
    """

    def __init__(self, manifest: Manifest, files: LocalArrays, split: str, *, heads: bool) -> None:
        targets, edges = manifest.targets, manifest.targets.edges
        assert edges is not None
        self._nodes = manifest.node_types[targets.node_type if heads else edges.target_type].count
        self._coding = PairCoding(edges.relation_count, self._nodes)

        def links(split: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            """Yield blocks of keys and times. An undirected link comes both ways."""
            names = (*("node", "target")[:: -1 if heads else 1], "relation", "time")
            columns = (in_blocks(files.map(target_file(split, name)), _AT_ONCE) for name in names)
            for node, other, relation, time in zip(*columns, strict=True):
                yield self._coding.key(node, other, relation), time
                if (back := np.array(edges.symmetric)[relation]).any():
                    yield self._coding.key(other[back], node[back], relation[back]), time[back]

        self._groups = np.unique(np.concatenate([keys // self._nodes for keys, _ in links(split)]))
        blocks = []
        for keys, time in (block for each in visible_splits(manifest) for block in links(each)):
            is_asked = is_among(keys // self._nodes, self._groups)
            blocks.append((keys[is_asked], time[is_asked]))
        keys, time = (np.concatenate(each) for each in zip(*blocks, strict=True))
        del blocks
        self._times, time = np.unique(time, return_inverse=True)
        self._span = len(self._times) + 2
        ordered = np.searchsorted(self._groups, keys // self._nodes) * self._span + time + 1
        order = np.argsort(ordered)
        self._ordered, keys = ordered[order], keys[order]
        """For each link, `_span` times its group's number plus its score. A link's *place* is its index here."""
        del time, ordered
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        is_first = np.append(True, keys[1:] != keys[:-1])[: len(keys)]
        self._pairs, self._by_pair = keys[is_first], (np.cumsum(is_first) - 1) * len(keys) + order
        """The distinct keys. For each link, the number of links times its key's index there plus its place, sorted."""
        self._next = np.full(len(keys), len(keys))
        """The place of the same pair's next link."""
        self._next[order[:-1][~is_first[1:]]] = order[1:][~is_first[1:]]

    def scores(self, queries: Queries, other: np.ndarray) -> np.ndarray:
        """Return the score of each query's `other` end."""
        if not len(self._pairs):
            return np.zeros(len(other), np.int64)
        keys, (_, end) = self._coding.key(queries.node, other, queries.relation), self._limits(queries)
        pair, links = np.minimum(np.searchsorted(self._pairs, keys), len(self._pairs) - 1), len(self._ordered)
        before = np.searchsorted(self._by_pair, pair * links + end) - 1
        found, place = np.divmod(self._by_pair[before], links)
        return np.where((before >= 0) & (self._pairs[found] == keys), self._ordered[place] % self._span, 0)

    def ahead(self, queries: Queries, level: np.ndarray) -> np.ndarray:
        """Return a row for each query: how many nodes score above its `level`, and how many exactly that."""
        first, end = self._limits(queries)
        starts = np.searchsorted(self._ordered, np.append(first + level + 1, first + level))
        higher, at_least = np.split(self._distinct(first, starts, np.tile(end, 2)), 2)
        return np.column_stack([higher, np.where(level > 0, at_least, self._nodes) - higher])

    def _limits(self, queries: Queries) -> tuple[np.ndarray, np.ndarray]:
        """Return `_span` times each query's group, and the place after the group's last link strictly before it."""
        assert queries.time is not None
        groups = self._coding.key(queries.node, 0, queries.relation) // self._nodes
        first = np.searchsorted(self._groups, groups) * self._span
        return first, np.searchsorted(self._ordered, first + 1 + np.searchsorted(self._times, queries.time))

    def _distinct(self, first: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Count the distinct pairs in ranges of places: the links whose next is not in the range too.

        Only the links of the groups in `first` are read.
        """
        groups = np.unique(first)
        low, high = (np.searchsorted(self._ordered, groups + each) for each in (0, self._span))
        places = ranges(low, high - low)
        following, starts, ends = (np.searchsorted(places, each) for each in (self._next[places], starts, ends))
        return ends - starts - _count_below(following, starts, ends, ends)


def _count_below(values: np.ndarray, starts: np.ndarray, ends: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return how many of each `values[start:end]` are below its limit. No value or limit is above `len(values)`.

    This descends a wavelet matrix, one bit at a time, so that a long range costs no more than a short one.
    """
    count = np.zeros(len(starts), np.int64)
    for bit in reversed(range(len(values).bit_length())):
        is_zero, is_set = values >> bit & 1 == 0, limits >> bit & 1 == 1
        zeros = offsets(is_zero)
        count += is_set * (zeros[ends] - zeros[starts])
        starts, ends = (np.where(is_set, zeros[-1] + each - zeros[each], zeros[each]) for each in (starts, ends))
        values = np.concatenate([values[is_zero], values[~is_zero]])
    return count
