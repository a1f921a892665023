"""The nodes that are left out of a ranking, since they are known links of the node that it is for."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from raygnn.graph.compiled import is_among
from raygnn.graph.format.manifest import SPLITS, Manifest, target_file
from raygnn.graph.format.pairs import PairCoding
from raygnn.sampling.known_links import FindLinks, links_between
from raygnn.sampling.schedule.simultaneous import SimultaneousLinks
from raygnn.storage.local_copy import LocalArrays
from raygnn.storage.npy import in_blocks

_AT_ONCE = 2**18  # links


class Queries(NamedTuple):
    """Links of which one end is given, and the other is to be found among all nodes."""

    node: np.ndarray
    """The sources, or with `heads` the targets."""
    relation: np.ndarray
    time: np.ndarray | None = None
    """Each link's time, if what is known of a node changes within a split."""
    heads: bool = False
    """Whether the sources are to be found."""

    @property
    def columns(self) -> list[np.ndarray]:
        return [self.node, self.relation, *([] if self.time is None else [self.time])]

    def take(self, rows: np.ndarray) -> "Queries":
        return Queries(self.node[rows], self.relation[rows], None if self.time is None else self.time[rows], self.heads)


class Filtered(NamedTuple):
    """The distinct pairs of a query's index and a node that is left out of its ranking."""

    query: np.ndarray
    node: np.ndarray
    is_later: np.ndarray
    """In validation, whether the link is only in the test split. It then stays in the source's list."""


class LinkFilter:
    """Finds the known links from a source, or to a target. A node is not ranked for itself, unless `ranks_own`.

    Where links recur, a known target is still a possible one, so only the links of the query's own time are left out.
    The store lists links by source only. Those to a split's targets are collected from the seeds on first use.
    """

    def __init__(
        self,
        manifest: Manifest,
        files: LocalArrays,
        find_links: FindLinks,
        offered: Sequence[str] = (),
        *,
        ranks_own: bool = False,
    ) -> None:
        """`offered` names the splits whose links may be recommended. `train` stands for all that are not held out.

        With `ranks_own`, a query's own node is a candidate like any other, as in papers on knowledge graphs.
        """
        targets, edges = manifest.targets, manifest.targets.edges
        assert edges is not None
        self._files, self._find_links, self._symmetric = files, find_links, np.array(edges.symmetric)
        self._by_source, self._by_target = (
            PairCoding(edges.relation_count, manifest.node_types[each].count)
            for each in (edges.target_type, targets.node_type)
        )
        self._leaves_own_out = targets.node_type == edges.target_type and not ranks_own
        self._offered, self._repeats = offered, edges.repeats
        self._to_targets: tuple[str, np.ndarray] | None = None

    def of(self, split: str, queries: Queries) -> Filtered:
        """Return what is filtered for queries of the `val` or `test` split. That includes their own links."""
        if self._repeats:
            assert queries.time is not None
            query, node = self._simultaneous.find(queries.node, queries.relation, queries.time, inverse=queries.heads)
            return self._with_loops(queries, Filtered(query, node, np.zeros(len(query), bool)))
        query, pairs, is_later = self._known(split, queries)
        is_later &= split == "val"
        if not queries.heads and is_later.any():
            is_later[is_later] = ~is_among(pairs[is_later], self._validation_keys)
        return self._with_loops(queries, Filtered(query, pairs % self._coding(queries).targets, is_later))

    def of_top_k(self, queries: Queries) -> Filtered:
        """Return the targets that are not recommended."""
        query, pairs, is_held_out = self._known("other", queries)
        is_offered = np.full(len(pairs), "train" in self._offered)
        is_offered[is_held_out] = is_among(pairs[is_held_out], self._offered_keys)
        query, node = query[~is_offered], pairs[~is_offered] % self._by_source.targets
        return self._with_loops(queries, Filtered(query, node, np.zeros(len(query), bool)))

    def _coding(self, queries: Queries) -> PairCoding:
        return self._by_target if queries.heads else self._by_source

    def _known(self, split: str, queries: Queries) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each known link's query, its key, and whether it is only held out, or with `heads` only in `test`."""
        coding, node = self._coding(queries), queries.node
        bounds = np.add.outer(2 * coding.key(node, 0, queries.relation), [0, 2 * coding.targets])
        known = links_between(self._keys_by_target(split), bounds) if queries.heads else self._find_links(node, bounds)
        query, pairs = np.repeat(np.arange(len(node)), known.counts), known.keys >> 1
        # A pair that is there with and without its flag comes first without.
        is_first = np.ones(len(pairs), bool)
        is_first[1:] = (pairs[1:] != pairs[:-1]) | (query[1:] != query[:-1])
        return query[is_first], pairs[is_first], known.keys[is_first] & 1 == 1

    def _with_loops(self, queries: Queries, found: Filtered) -> Filtered:
        if not self._leaves_own_out:
            return found
        others, count = found.node != queries.node[found.query], len(queries.node)
        own = np.arange(count), queries.node, np.zeros(count, bool)
        return Filtered(*(np.append(each[others], more) for each, more in zip(found, own, strict=True)))

    @cached_property
    def _simultaneous(self) -> SimultaneousLinks:
        names = ("node", "target", "relation", "time")
        splits = [{name: self._files.map(target_file(split, name)) for name in names} for split in ("val", "test")]
        return SimultaneousLinks(splits, self._symmetric.tolist())

    @cached_property
    def _validation_keys(self) -> np.ndarray:
        return _sorted([self._by_source.key(*links) for links in self._links("val")])

    @cached_property
    def _offered_keys(self) -> np.ndarray:
        held_out = (split for split in self._offered if split != "train")
        return _sorted([self._by_source.key(*links) for split in held_out for links in self._links(split)])

    def _keys_by_target(self, split: str) -> np.ndarray:
        """Return the sorted keys of all links to the targets of `split`. The last bit marks the test links."""
        if self._to_targets is None or self._to_targets[0] != split:
            self._to_targets, coding, keys = None, self._by_target, []
            wanted = _sorted([np.unique(coding.key(to, 0, relation)) for _, to, relation in self._links(split)])
            for each in SPLITS:
                for source, target, relation in self._links(each):
                    first = coding.key(target, 0, relation)
                    keys.append((2 * (first + source) + (each == "test"))[is_among(first, wanted)])
            self._to_targets = split, _sorted(keys)
        return self._to_targets[1]

    def _links(self, split: str) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield blocks of a split's sources, targets and relations. An undirected link comes both ways."""
        columns = (self._files.map(target_file(split, name)) for name in ("node", "target", "relation"))
        for source, target, relation in zip(*(in_blocks(each, _AT_ONCE) for each in columns), strict=True):
            yield source, target, relation
            if (back := self._symmetric[relation]).any():
                yield target[back], source[back], relation[back]


def _sorted(keys: list[np.ndarray]) -> np.ndarray:
    joined = np.concatenate([np.empty(0, np.int64), *keys])
    joined.sort()
    return joined
