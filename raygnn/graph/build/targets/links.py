"""Split the links to be predicted, and remove the held-out ones from the graph, with their copies and reverses.

Edges are matched by their ends and not by their rows, since inputs repeat edges and list their reverses.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from raygnn.graph.build.targets.mirrors import Mirrors, pair_keys
from raygnn.graph.build.targets.splits import (
    OTHER,
    TEST,
    TRAIN,
    VAL,
    assign_splits,
    given_split,
    groups_of,
    hold_out_together,
    note_moved,
    times_of,
)
from raygnn.graph.compiled import is_among, mixed
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.chunks import EdgeChunk, EdgeSet, GraphInput
from raygnn.graph.format.manifest import SPLITS, Targets
from raygnn.spec.errors import InputError, counted, excerpt, listing


class LinkSplit:
    """The distinct links of a link prediction task, in `arrays`, and the `split` of each.

    Repeats of a link become one row, unless they have different times. A split that raygnn draws keeps a link with its
    reverse. A split that the input gives is kept as it is, except that the two directions of an undirected edge go
    together.
    """

    def __init__(
        self,
        graph: GraphInput,
        targets: Targets,
        arrays: dict[str, np.ndarray],
        build_config: BuildConfig,
        keys: Callable[[], np.ndarray],
    ) -> None:
        assert targets.edges is not None
        self._graph, self._is_loop = graph, targets.node_type == targets.edges.target_type
        types, symmetric, labels = targets.edges.types, targets.edges.symmetric, graph.labels
        finder = Mirrors(graph.edges, types, arrays, build_config.task.rev_edge_types if build_config.learns else [])
        self._reverse_of = finder.reverse_of
        given = given_split(labels.split, build_config.split) if build_config.learns else None
        self._is_given = given is not None
        source, target, relation, time = arrays["node"], arrays["target"], arrays["relation"], arrays.get("time")
        unordered = _link_key(self._is_loop, source, target, time)
        is_undirected = all(symmetric)
        if given is not None and is_undirected and graph.edges[types[0]].given_undirected is False:
            is_undirected = np.array_equal(given, hold_out_together(given, groups_of(mixed(unordered, relation))[1]))
        if self._is_given and not is_undirected:
            symmetric = [graph.edges[index].undirected for index in types]
        self._edges = replace(targets.edges, mirrors=[finder.of(index) for index in types], symmetric=symmetric)
        self._note_mirrors()

        backwards = (source > target) & ~np.array(symmetric)[relation] & self._is_loop
        kept, link = groups_of(mixed(unordered, 2 * relation + backwards))
        if len(kept) < len(link):
            graph.notes.append(
                f"Without repeats, {counted(len(link), 'row')} gave {counted(len(kept), 'link')} to predict."
            )
        self.arrays = {name: values[kept] for name, values in arrays.items()}
        self.split = np.full(len(kept), OTHER, np.int8)
        if build_config.learns:
            first, group = kept, np.arange(len(kept))
            if given is None:
                first, group = groups_of(mixed(unordered[kept], self._families()[relation[kept]]))
                first = kept[first]
            else:
                given = self._of_links(given, link, arrays)[kept]
            self.split = assign_splits(
                np.ones(len(first), bool),
                given,
                times_of(first, targets, arrays),
                build_config.split,
                keys=lambda: keys()[first],
                noun="link",
                origin=labels.origin,
                notes=graph.notes,
            )[group]
        self.targets = replace(targets, edges=self._edges, can_rank=self._is_in_order())

    def without_held_out(self, edge_sets: Sequence[EdgeSet]) -> list[EdgeSet]:
        """Return the edge sets with the validation and test links, and their copies, marked as not to be stored."""
        result, held_out = list(edge_sets), np.isin(self.split, (VAL, TEST))
        for relation, index in enumerate(self._edges.types):
            rows = np.flatnonzero(held_out & (self.arrays["relation"] == relation))
            for at in (index, *self._copies(relation)) if len(rows) else ():
                is_reverse = self._reverse_of.get(at) == index or self._reverse_of.get(index) == at
                ordered = self._is_given and not self._edges.symmetric[relation] and (at == index or is_reverse)
                swapped = is_reverse or result[at].name.source != result[index].name.source
                is_timed = "time" in self.arrays and result[at].columns.time is not None
                key, time = (
                    partial(_link_key, self._is_loop and not ordered),
                    self.arrays["time"][rows] if is_timed else None,
                )
                keys = np.sort(key(self.arrays["node"][rows], self.arrays["target"][rows], time))
                result[at] = result[at].mapped(partial(_marked, key, keys, swapped, is_timed))
        return result

    def _copies(self, relation: int) -> list[int]:
        """Return the other types that lose a relation's held-out links. A given split decides for its own rows."""
        mirrors, others = self._edges.mirrors[relation], set(self._edges.types) - {self._edges.types[relation]}
        return [at for at in mirrors if not (self._is_given and {at, self._reverse_of.get(at)} & others)]

    def _note_mirrors(self) -> None:
        copies = {at for relation in range(len(self._edges.types)) for at in self._copies(relation)}
        types = set(self._edges.types)
        if names := {self._graph.edges[at].name for at in copies if not {at, self._reverse_of.get(at)} & types}:
            self._graph.notes.append(
                f"Held-out links are taken out of {listing(sorted(map(str, names)), 5)} too, which hold the same pairs."
            )

    def _families(self) -> np.ndarray:
        """Return a group number for each relation. Relations that mirror each other share one, and are split as one."""
        place = {index: relation for relation, index in enumerate(self._edges.types)}
        mirrors = zip(self._edges.types, self._edges.mirrors, strict=True)
        return np.array([min(place[each] for each in (own, *others) if each in place) for own, others in mirrors])

    def _of_links(self, given: np.ndarray, link: np.ndarray, arrays: dict[str, np.ndarray]) -> np.ndarray:
        """Return the input's split, with all rows of a link moved to one split. Raise if that is ambiguous."""
        split, edges = hold_out_together(given, link), self._graph.edges[self._edges.types[0]]
        if edges.given_undirected or all(self._edges.symmetric):
            note_moved(given, split, bool(edges.given_undirected), self._graph.notes)
        elif len(rows := np.flatnonzero((split != given) & (given != OTHER))):
            row, repeats = rows[0], counted(len(rows), "row")
            if edges.repeats != "first":
                source = self._id(edges.name.source, arrays["node"][row])
                target = self._id(edges.name.target, arrays["target"][row])
                remedy = "" if "time" in arrays else "If they are events of their own, give their times. "
                raise InputError(
                    f"{self._graph.labels.origin}: the link {source} -> {target} is in both the {SPLITS[given[row]]} "
                    f"and the {SPLITS[split[row]]} split ({repeats} in all), so the model would be scored on what it "
                    f"has seen. {remedy}To count each link once, in its held-out split, set graph.merge_repeats: first"
                )
            self._graph.notes.append(f"Left out of their split for repeating a held-out link: {repeats}.")
        return split

    def _id(self, node_type: str, node: int) -> str:
        return excerpt(next(nodes for nodes in self._graph.nodes if nodes.name == node_type).id_of(int(node)))

    def _is_in_order(self) -> bool:
        """Tell whether every held-out link is at least as late as the last training link."""
        time = self.arrays.get("time", np.zeros(len(self.split)))
        latest = time[self.split == TRAIN].max(initial=-np.inf)
        return bool((time[np.isin(self.split, (VAL, TEST))] >= latest).all())


def _link_key(unordered: bool, source: np.ndarray, target: np.ndarray, time: np.ndarray | None) -> np.ndarray:
    if unordered:
        source, target = np.minimum(source, target), np.maximum(source, target)
    return pair_keys(source, target, time)


def _marked(
    key: Callable[..., np.ndarray], held_out: np.ndarray, swapped: bool, is_timed: bool, chunk: EdgeChunk
) -> EdgeChunk:
    """Return the chunk with `kept` false for each edge whose key is in the sorted `held_out`."""
    ends = (chunk.target, chunk.source) if swapped else (chunk.source, chunk.target)
    kept = ~is_among(key(*ends, chunk.time if is_timed else None), held_out)
    return replace(chunk, kept=kept if chunk.kept is None else kept & chunk.kept)
