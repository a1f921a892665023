"""The ranking metrics of link prediction, from the number of nodes that score higher than each held-out link.

A model and a baseline give the same thing for each link: `ahead`, an integer array of shape [links, 2, 2]. Its second
axis is `FILTERED` or `LISTED`, and its last counts the nodes that score higher and those that score the same. Neither
counts a link of the split itself. `LISTED` also counts the links that `sampling.schedule.link_filter` marks as later.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from raygnn.graph.compiled import id_dtype
from raygnn.sampling.schedule.link_filter import Queries
from raygnn.tasks.base import MetricInputs

if TYPE_CHECKING:
    from raygnn.graph.format.manifest import Targets
    from raygnn.sampling.schedule.seeds import SeedRows
    from raygnn.spec.task import Task

FILTERED, LISTED = 0, 1
OF_LINKS, OF_SOURCES = ("recall", "hits"), ("source_recall", "ndcg", "map")
"""The metrics with a cutoff that are averaged over links, and over sources."""
_WITH_CUTOFF = re.compile(rf"({'|'.join(OF_LINKS + OF_SOURCES)})@([1-9][0-9]{{0,11}})")


def with_cutoff(name: str) -> tuple[str, int] | None:
    """Split a name such as `ndcg@20` into the metric and its K. Return None for any other name."""
    return (found[1], int(found[2])) if (found := _WITH_CUTOFF.fullmatch(name)) else None


def is_ranking(name: str) -> bool:
    return name == "mrr" or with_cutoff(name) is not None


def is_of_sources(name: str) -> bool:
    return (parts := with_cutoff(name)) is not None and parts[0] in OF_SOURCES


def leading(names: Iterable[str]) -> list[str]:
    """Return the ranking metrics that sum a result up: the first of `names`, and the next that is averaged likewise."""
    ranking = [name for name in names if is_ranking(name)]
    alike = [name for name in ranking if is_of_sources(name) == is_of_sources(ranking[0])]
    return alike[:1] + [name for name in alike if name.partition("@")[0] != alike[0].partition("@")[0]][:1]


@dataclass(frozen=True)
class RankingMetrics:
    """The ranking metrics of one job."""

    names: tuple[str, ...]
    both: bool = False
    """Whether `mrr` and `hits@K` are over heads and tails."""
    symmetric: tuple[bool, ...] = (False,)
    """Whether each relation is undirected. Such a link is in the lists of both of its ends."""
    by_time: bool = False
    """Whether a source has a list for each time at which it has links, rather than one for the whole split."""

    @classmethod
    def of(cls, options: "Task", targets: "Targets") -> "RankingMetrics | None":
        """Return None if links are not ranked.

        The lists of an undirected graph need a second product, so they are left out unless that is asked for.
        """
        if not (targets.holds_out_edges and targets.edges and options.ranking and targets.can_rank):
            return None
        both, symmetric = options.rank == "both", tuple(targets.edges.symmetric)
        asked = [parts for parts in map(with_cutoff, options.metric) if parts]
        has_lists = both or not any(symmetric) or any(kind in OF_SOURCES for kind, _ in asked)
        has_hits = both or any(kind == "hits" for kind, _ in asked)
        kinds = (*["hits"] * has_hits, "recall", *OF_SOURCES * has_lists)
        cutoffs = dict.fromkeys([*options.k, *(k for _, k in asked)])
        names = ("mrr", *(f"{kind}@{k}" for kind in kinds for k in cutoffs))
        return cls(names, both, symmetric, targets.edges.repeats or targets.edges.keeps_held_out)

    @property
    def directions(self) -> tuple[bool, ...]:
        """The `Queries.heads` of each way in which a link is ranked."""
        heads = self.both or (any(self.symmetric) and any(map(is_of_sources, self.names)))
        return (False, True) if heads else (False,)

    def queries(self, links: "SeedRows", *, heads: bool) -> tuple[Queries, np.ndarray]:
        """Return each link's query in one direction, and the end that answers it."""
        assert links.target is not None and links.relation is not None
        node, end = (links.target, links.node) if heads else (links.node, links.target)
        return Queries(node, links.relation, links.time if self.by_time else None, heads), end

    def inputs(self, links: "SeedRows", ahead: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Return what `measure` takes, with a row for each link. `ahead` has an array for each of `directions`."""
        queries, target = self.queries(links, heads=False)
        counts = {"ahead": np.stack(ahead, axis=1), "link": np.column_stack([queries.node, queries.relation, target])}
        inputs = {name: each.astype(id_dtype(int(each.max(initial=0)) + 1)) for name, each in counts.items()}
        return inputs | ({} if queries.time is None else {"time": queries.time})

    def measure(self, inputs: MetricInputs) -> dict[str, float]:
        """Compute the metrics of a whole split."""
        ahead = inputs["ahead"][:, : 1 + self.both, FILTERED]
        rank = 1 + ahead[..., 0] + ahead[..., 1] / 2
        found, lists = {"mrr": float(np.mean(1 / rank))}, None
        for kind, k in filter(None, map(with_cutoff, self.names)):
            if kind in OF_LINKS:
                found[f"{kind}@{k}"] = float(np.mean((rank if kind == "hits" else rank[:, 0]) <= k))
            else:
                lists = lists or self._lists(inputs)
                found[f"{kind}@{k}"] = lists.measure(kind, k)
        return found

    def _lists(self, inputs: MetricInputs) -> "_Lists":
        (source, relation, target), ahead = inputs["link"].T, inputs["ahead"][:, 0, LISTED]
        time = inputs.get("time", np.zeros(len(source), np.int8))
        if (back := np.array(self.symmetric)[relation]).any():
            source, target = np.append(source, target[back]), np.append(target, source[back])
            relation, time = np.append(relation, relation[back]), np.append(time, time[back])
            ahead = np.concatenate([ahead, inputs["ahead"][back, 1, LISTED]])
        order = np.lexsort((target, time, relation, source))
        order = order[differs(*(each[order] for each in (source, relation, time, target)))]  # A repeat counts once.
        is_first = differs(source[order], relation[order], time[order])
        return _Lists(np.cumsum(is_first) - 1, source[order][is_first], ahead[order].astype(np.int64))


def count_ahead(group: np.ndarray, score: np.ndarray, of_group: np.ndarray, level: np.ndarray) -> np.ndarray:
    """Return a row for each `level`: how many scores of the group `of_group` are higher, and how many are equal."""
    values = np.unique(level)
    span, place = 2 * len(values) + 2, np.searchsorted(values, score) + np.searchsorted(values, score, "right")
    return ahead_in(np.sort(group.astype(np.int64) * span + place), span, of_group, 2 * values.searchsorted(level) + 1)


def ahead_in(ordered: np.ndarray, span: int, group: np.ndarray, level: np.ndarray) -> np.ndarray:
    """As `count_ahead`, for whole scores below `span`. `ordered` has `span` times its group plus each, sorted."""
    first = group.astype(np.int64) * span
    lower, higher, end = (np.searchsorted(ordered, first + offset) for offset in (level, level + 1, span))
    return np.column_stack([end - higher, higher - lower])


class _Lists:
    """Where the held-out links stand in their sources' lists.

    A link's place is the number of other nodes ahead of it, plus that of its list's links that have fewer ahead of
    them. Nodes with equal scores stand in a random order, and a metric is its mean over those orders. So no id
    decides anything.
    """

    def __init__(self, of_list: np.ndarray, source: np.ndarray, ahead: np.ndarray) -> None:
        """`of_list` numbers each link's list, in ascending order. `source` has the source of each list, likewise."""
        above, tied = ahead[np.lexsort((ahead[:, 1], ahead[:, 0], of_list))].T
        first = np.flatnonzero(differs(of_list, above, tied))
        self._sizes, self._source, self._list = np.bincount(of_list), np.cumsum(differs(source)) - 1, of_list[first]
        # These have an entry for each tie, which may be a single link.
        self._links = np.diff(first, append=len(of_list))
        self._links_before = first - (np.cumsum(self._sizes) - self._sizes)[self._list]
        self._start, self._length = above[first] + self._links_before, tied[first] + self._links

    def measure(self, kind: str, k: int) -> float:
        """Return the mean over sources of the mean over each one's lists."""
        k = min(k, int((self._start + self._length).max()))
        start, end = np.minimum(self._start, k), np.minimum(self._start + self._length, k)
        places, most = np.arange(1, k + 1), np.minimum(self._sizes, k)
        if kind == "source_recall":
            total, best = end - start, self._sizes
        elif kind == "ndcg":
            gains = np.append(0, np.cumsum(1 / np.log2(places + 1)))
            total, best = gains[end] - gains[start], gains[most]
        else:
            # Given a link in one place of a tie, each earlier place of it has one of the others with this chance.
            chance, harmonic = (self._links - 1) / np.maximum(self._length - 1, 1), np.append(0, np.cumsum(1 / places))
            total = (self._links_before + 1 - chance * (start + 1)) * (harmonic[end] - harmonic[start])
            total, best = total + chance * (end - start), most
        of_lists = np.bincount(self._list, total * self._links / self._length) / best
        of_sources = np.bincount(self._source, of_lists) / np.bincount(self._source)
        return float(np.mean(np.sort(of_sources)))  # The sources' order depends on the partitions.


def differs(*columns: np.ndarray) -> np.ndarray:
    """Return whether each row differs from the one before it."""
    return np.append(True, np.any([each[1:] != each[:-1] for each in columns], axis=0))[: len(columns[0])]
