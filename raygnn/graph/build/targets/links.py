"""Merge repeats among the links to be predicted, split them, and decide which edge types lose the held-out ones."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from raygnn.graph.build.columns.grouping import Grouped, by_key, first_equal, hashed, is_first
from raygnn.graph.build.columns.scans import Table, blocks_of, column, expanded, only, row_count, scan, total
from raygnn.graph.build.targets.edge_rows import EdgeRows
from raygnn.graph.build.targets.held_out import Match, without_held_out
from raygnn.graph.build.targets.id_keys import row_keys
from raygnn.graph.build.targets.mirrors import Mirrors
from raygnn.graph.build.targets.overlaps import pair_keys
from raygnn.graph.build.targets.splits import (
    OTHER,
    assign_splits,
    following_first,
    given_split,
    hold_out_together,
    note_moved,
    time_limits,
    times_of,
)
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.shuffle import Columns
from raygnn.graph.dataflow.steps import Pieces, Steps
from raygnn.graph.dataflow.tasks import Block
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.chunks import EdgeSet, GraphInput
from raygnn.graph.format.manifest import SPLITS, TargetEdges
from raygnn.graph.format.relations import Relations
from raygnn.spec.errors import InputError, counted, excerpt, listing

_MERGING = "merging repeated links"
_RECURRING = 0.01  # The share of links that repeat an earlier pair, from which a graph's links count as recurring.


class LinkSplit:
    """The distinct links of a link prediction task, in `table`, and the `split` of each.

    Repeats of a link become one row, unless they have different times. A split that raygnn draws keeps a link with its
    reverse. A split that the input gives is kept as it is, except that the two directions of an undirected edge go
    together.
    """

    def __init__(self, steps: Steps, graph: GraphInput, rows: EdgeRows, build_config: BuildConfig) -> None:
        targets, labels, learns = rows.targets, graph.labels, build_config.learns
        assert targets.edges is not None
        self._steps, self._graph, self._rows, self._learns = steps, graph, rows, learns
        self._is_loop, relations, own = targets.node_type == targets.edges.target_type, rows.relations, rows.predicted
        self._place = {index: relation for relation, index in enumerate(own)}
        finder = Mirrors(steps, relations, own, rows.sketches, build_config.task.rev_edge_types if learns else [])
        self._reverse_of = finder.reverse_of
        given = given_split(labels.split, build_config.split) if learns else None
        self._is_given, symmetric = given is not None, targets.edges.symmetric
        table = rows.table | ({} if given is None else {"split": given})
        is_undirected = all(symmetric)
        if self._is_given and is_undirected and relations.edges(own[0]).given_undirected is False:
            found = by_key(steps, _MERGING, self._keyed(table, np.arange(len(own))), _directions_agree)
            is_undirected = all(piece["agree"] for piece in found.summaries)
        if self._is_given and not is_undirected:
            symmetric = [relations.edges(index).undirected for index in own]
        self._mirrors = list(map(finder.of, own))
        self._edges = _with_mirrors(replace(targets.edges, symmetric=symmetric), relations, self._mirrors)
        self._note_mirrors()
        self._check_keys_fit()

        families = self._families()
        groups = by_key(steps, _MERGING, self._keyed(table, families, np.array(symmetric)), _find_repeats)
        merged = self._merge(table, groups)
        self.table = {name: column(merged, name) for name in rows.table}
        count = row_count(self.table)
        self.split = StoredArray.full(count, OTHER, np.int8)
        if learns:
            followers = 0 if self._is_given else count - total(groups.summaries, "groups")
            self.split = assign_splits(
                steps,
                column(merged, "leads") if followers else StoredArray.full(count, True, bool),
                column(merged, "split") if self._is_given else None,
                times_of(targets, self.table),
                build_config.split,
                keys=partial(row_keys, steps, graph, targets, self.table),
                noun="link",
                origin=labels.origin,
                notes=graph.notes,
                repeats=followers,
            )
            if followers:
                self.split = following_first(steps, self._keyed(self.table | {"split": self.split}, families))
        trained, held_out = time_limits(steps, self.table["time"], self.split) if targets.time else (0.0, 0.0)
        if learns and build_config.task.history == "all":
            _check_history(has_times=bool(targets.time), is_in_order=held_out >= trained)
            self._edges = replace(self._edges, keeps_held_out=True)
        if learns and targets.time:
            blocks = self._keyed(only(self.table, "node", "target", "relation"), families, np.array(symmetric))
            pairs = total(by_key(steps, "counting the linked pairs", blocks, _count_links).summaries, "links")
            self._edges = replace(self._edges, repeats=count - pairs >= max(1, _RECURRING * count))
        self.targets = replace(targets, edges=self._edges, can_rank=held_out >= trained)

    def without_held_out(self) -> list[EdgeSet]:
        """Return the edge sets with the validation and test links, and their copies, marked as not to be stored."""
        if not self._learns:
            return self._rows.edges
        matches = [
            [self._match(relation, at) for at in (index, *self._copies(relation))]
            for relation, index in enumerate(self._rows.predicted)
        ]
        return without_held_out(
            self._steps, self._rows, self.table, self.split, matches, keeps_timed=self._edges.keeps_held_out
        )

    def _match(self, relation: int, at: int) -> tuple[Match, int]:
        index, relations = self._rows.predicted[relation], self._rows.relations
        is_reverse = self._reverse_of.get(at) == index or self._reverse_of.get(index) == at
        ordered = self._is_given and not self._edges.symmetric[relation] and (at == index or is_reverse)
        unordered = self._is_loop and not ordered
        swapped = is_reverse or relations.names[at].source != relations.names[index].source
        timed = "time" in self.table and relations.edges(at).columns.time is not None
        edge_type, value = relations.places[at]
        return Match(edge_type, unordered, swapped and not unordered, timed), value

    def _copies(self, relation: int) -> list[int]:
        """Return the other relations that lose a relation's held-out links. A given split decides for its own rows."""
        own = {relation}
        return [at for at in self._mirrors[relation] if not (self._is_given and self._predicted_as(at) - own)]

    def _predicted_as(self, at: int) -> set[int]:
        """Return the predicted relations that the graph's relation `at` is, or is the reverse of."""
        return {self._place[each] for each in (at, self._reverse_of.get(at)) if each in self._place}

    def _note_mirrors(self) -> None:
        copies = {at for own in self._mirrors for at in own if not self._predicted_as(at)}
        if names := {self._rows.relations.names[at] for at in copies}:
            self._graph.notes.append(
                f"Held-out links are taken out of {listing(sorted(map(str, names)), 5)} too, which hold the same pairs."
            )

    def _check_keys_fit(self) -> None:
        """Refuse a relation column whose edges the sampler could not hide, since their keys would pass 63 bits."""
        counts, relations = {each.name: each.count for each in self._graph.nodes}, self._rows.relations
        for at in relations.by_type([*self._rows.predicted, *chain(*self._mirrors)]):
            name, values = relations.edge_sets[at].name, len(relations.edge_sets[at].columns.relations)
            if counts[name.source] * counts[name.target] * values >= 2**62:
                raise InputError(
                    f"graph.relations: the sources, targets and relations of {name.relation} allow over 2^62 links, "
                    "which is too many to tell apart. Merge some relations, or predict one with graph.relations: types"
                )

    def _families(self) -> np.ndarray:
        """Return a group number for each relation. Relations that mirror each other share one, and are split as one."""
        place, mirrors = self._place, zip(self._rows.predicted, self._mirrors, strict=True)
        return np.array([min(place[each] for each in (own, *others) if each in place) for own, others in mirrors])

    def _keyed(self, table: Table, families: np.ndarray, symmetric: np.ndarray | None = None) -> list[Block[Columns]]:
        keys: Callable[[Columns], Columns] = partial(_group_keys, self._is_loop, families, symmetric)
        return [expanded(b, keys) for b in blocks_of(only(table, "node", "target", "relation", "time", "split"))]

    def _merge(self, table: Table, groups: Grouped) -> Pieces:
        """Keep the first row of each link. Raise if the input's split of a link is ambiguous."""
        steps, notes, rows = self._steps, self._graph.notes, row_count(table)
        if (links := total(groups.summaries, "links")) < rows:
            notes.append(f"Without repeats, {counted(rows, 'row')} gave {counted(links, 'link')} to predict.")
        table = table | {name: column(groups.rows, name) for name in groups.rows[0]}
        pieces = scan(steps, _MERGING, table, 16 + sum(each.row_bytes for each in table.values()), _first_rows)
        steps.drop(groups.rows)
        edges, moved = self._graph.edges[self._edges.types[0]], total(pieces, "moved")
        if edges.given_undirected or all(self._edges.symmetric):
            note_moved(moved, bool(edges.given_undirected), notes)
        elif moved and edges.repeats == "first":
            notes.append(f"Left out of their split for repeating a held-out link: {counted(moved, 'row')}.")
        elif moved:
            node, target, before, after = next(piece["example"] for piece in pieces if piece["moved"])
            link = f"{self._id(edges.name.source, node)} -> {self._id(edges.name.target, target)}"
            remedy = "" if "time" in table else "If they are events of their own, give their times. "
            raise InputError(
                f"{self._graph.labels.origin}: the link {link} is in both the {SPLITS[before]} and the {SPLITS[after]} "
                f"split ({counted(moved, 'row')} in all), so the model would be scored on what it has seen. "
                f"{remedy}To count each link once, in its held-out split, set graph.merge_repeats: first"
            )
        return pieces

    def _id(self, node_type: str, node: int) -> str:
        return excerpt(next(nodes for nodes in self._graph.nodes if nodes.name == node_type).id_of(node))


def _check_history(*, has_times: bool, is_in_order: bool) -> None:
    """Refuse `task.history: all` unless times keep every held-out link from every training link."""
    if not has_times:
        raise InputError(
            "task.history: all lets a link see the earlier ones, and these links have no times. Give the edges their "
            "times, or remove the key"
        )
    if not is_in_order:
        raise InputError(
            "task.history: with all, training would see held-out links, since some are earlier than training ones. "
            "Split by time, as in graph.split: {train: 0.8, val: 0.1, test: 0.1, by: time}, or remove the key"
        )


def _count_links(columns: Columns) -> Outputs:
    return {"links": int(np.count_nonzero(is_first(first_equal(hashed(columns["key"], columns["kind"])))))}


def _with_mirrors(edges: TargetEdges, relations: Relations, mirrors: list[list[int]]) -> TargetEdges:
    types, values = ([[relations.places[at][part] for at in each] for each in mirrors] for part in range(2))
    in_columns = any(relations.edges(at).columns.relations for each in mirrors for at in each)
    return replace(edges, mirrors=types, mirror_relations=values if in_columns else [])


def _group_keys(is_loop: bool, families: np.ndarray, symmetric: np.ndarray | None, columns: Columns) -> Columns:
    """Return the `key` of the links that are split as one. With `symmetric`, add the `kind` that tells those apart."""
    source, target, relation = columns["node"], columns["target"], columns["relation"]
    key = hashed(pair_keys(source, target, columns.get("time"), unordered=is_loop), families[relation])
    result = {"key": key} | ({"split": columns["split"]} if "split" in columns else {})
    if symmetric is not None:
        result["kind"] = 2 * relation + ((source > target) & ~symmetric[relation] & is_loop)
    return result


def _directions_agree(columns: Columns) -> Outputs:
    return {"agree": np.array_equal(columns["split"], columns["split"][first_equal(columns["key"])])}


def _find_repeats(columns: Columns) -> Outputs:
    """Mark the first row of each link and of each group, and move all rows of a link to one split."""
    group = first_equal(columns["key"])
    is_plain = np.array_equal(columns["kind"], columns["kind"][group])
    link = group if is_plain else first_equal(hashed(columns["key"], columns["kind"]))
    result = {"kept": is_first(link), "leads": is_first(group)}
    counts = {"links": int(np.count_nonzero(result["kept"])), "groups": int(np.count_nonzero(result["leads"]))}
    if "split" in columns:
        result["together"] = hold_out_together(columns["split"], link)
    return {**result, **counts}


def _first_rows(columns: Columns) -> Outputs:
    kept, moved, example = columns.pop("kept"), np.empty(0, np.int64), None
    if "together" in columns:
        given, columns["split"] = columns["split"], columns.pop("together")
        if len(moved := np.flatnonzero((columns["split"] != given) & (given != OTHER))):
            example = [int(each[moved[0]]) for each in (columns["node"], columns["target"], given, columns["split"])]
    return {**{name: values[kept] for name, values in columns.items()}, "moved": len(moved), "example": example}
