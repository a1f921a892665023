"""Splits the links to be predicted, and takes those that are held out from the graph, with all that would betray them.

Edges are matched by their ends and not by their rows, since inputs repeat edges and list their reverses.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from raygnn.graph.chunks import EdgeChunk, EdgeSet, Labels
from raygnn.graph.compiled import is_among, mixed
from raygnn.graph.manifest import Targets
from raygnn.graph.splits import OTHER, TEST, TRAIN, VAL, assign_splits, groups_of
from raygnn.spec.errors import counted
from raygnn.spec.graph import Split

_BY_PRECEDENCE = np.array([OTHER, TRAIN, VAL, TEST], np.int8)


class LinkSplit:
    """A link's repeats are one row, and a link and its reverse fall in one split. Times tell repeats apart."""

    def __init__(
        self,
        arrays: dict[str, np.ndarray],
        targets: Targets,
        labels: Labels,
        wanted: Split | None,
        keys: Callable[[], np.ndarray],
        notes: list[str],
        *,
        learns: bool,
    ) -> None:
        assert targets.edges is not None
        self._edges, self._is_loop = targets.edges, targets.node_type == targets.edges.target_type
        source, target, relation, time = (arrays.get(name) for name in ("node", "target", "relation", "time"))
        assert source is not None and target is not None and relation is not None
        types = self._edges.types  # Relations that mirror each other are split as one.
        family = [
            min(types.index(each) for each in (own, *others) if each in types)
            for own, others in zip(types, self._edges.mirrors, strict=True)
        ]
        pair = mixed(self._key(source, target, time), np.array(family)[relation])
        backwards = (source > target) & ~np.array(self._edges.symmetric)[relation] & self._is_loop
        kept = np.sort(np.unique(mixed(pair, 2 * relation + backwards), return_index=True)[1])
        if len(kept) < len(pair):
            notes.append(f"Without repeats, {counted(len(pair), 'row')} gave {counted(len(kept), 'link')} to predict.")
        self.arrays = {name: values[kept] for name, values in arrays.items()}
        self.split = np.full(len(kept), OTHER, np.int8)
        if not learns:
            return
        (first, group), given = groups_of(pair), None
        if labels.split is not None:
            precedence = np.zeros(len(first), np.int64)
            np.maximum.at(precedence, group, np.argsort(_BY_PRECEDENCE)[labels.split])
            given = _BY_PRECEDENCE[precedence]
        time, everything = None if time is None else time[first], np.ones(len(first), bool)
        split = assign_splits(
            everything, given, time, wanted, keys=lambda: keys()[first], noun="link", origin=labels.origin, notes=notes
        )
        self.split = split[group[kept]]

    @property
    def is_in_order(self) -> bool:
        """Whether no link is held out that is earlier than one which trains."""
        time = self.arrays.get("time", np.zeros(len(self.split)))
        latest = time[self.split == TRAIN].max(initial=-np.inf)
        return bool((time[np.isin(self.split, (VAL, TEST))] >= latest).all())

    def without_held_out(self, edge_sets: Sequence[EdgeSet]) -> list[EdgeSet]:
        result, held_out = list(edge_sets), np.isin(self.split, (VAL, TEST))
        for relation, (index, mirrors) in enumerate(zip(self._edges.types, self._edges.mirrors, strict=True)):
            rows = np.flatnonzero(held_out & (self.arrays["relation"] == relation))
            for at in (index, *mirrors) if len(rows) else ():
                swapped = result[at].name.source != result[index].name.source
                is_timed = "time" in self.arrays and result[at].columns.time is not None
                time = self.arrays["time"][rows] if is_timed else None
                keys = np.sort(self._key(self.arrays["node"][rows], self.arrays["target"][rows], time))
                result[at] = replace(result[at], chunks=partial(self._marked, result[at], keys, swapped, is_timed))
        return result

    def _marked(self, edges: EdgeSet, keys: np.ndarray, swapped: bool, is_timed: bool) -> Iterator[EdgeChunk]:
        for chunk in edges.chunks():
            ends = (chunk.target, chunk.source) if swapped else (chunk.source, chunk.target)
            kept = ~is_among(self._key(*ends, chunk.time if is_timed else None), keys)
            yield replace(chunk, kept=kept if chunk.kept is None else kept & chunk.kept)

    def _key(self, source: np.ndarray, target: np.ndarray, time: np.ndarray | None) -> np.ndarray:
        if self._is_loop:
            source, target = np.minimum(source, target), np.maximum(source, target)
        key = mixed(mixed(0, source), target)
        return key if time is None else mixed(key, (time + 0.0).view(np.int64))
