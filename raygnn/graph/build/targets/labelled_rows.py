"""Split labelled nodes or edges into train, validation and test."""

from functools import partial

import numpy as np

from raygnn.graph.build.columns.grouping import by_key, first_equal, hashed, is_first
from raygnn.graph.build.columns.scans import Table, blocks_of, column, expanded, only, total
from raygnn.graph.build.targets.id_keys import row_keys
from raygnn.graph.build.targets.overlaps import pair_keys
from raygnn.graph.build.targets.splits import (
    OTHER,
    SPLITTING,
    assign_splits,
    following_first,
    given_split,
    hold_out_together,
    note_moved,
    times_of,
)
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.shuffle import Columns
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Block
from raygnn.graph.format.chunks import GraphInput
from raygnn.graph.format.manifest import Targets
from raygnn.spec.graph import Split


def split_labelled(
    steps: Steps, graph: GraphInput, targets: Targets, rows: Table, labelled: StoredArray, wanted: Split | None
) -> StoredArray:
    """Return each row's index into `SPLITS`.

    The two directions of an undirected edge go to the same split, or the model would be tested on an edge that it
    trained on. In a split that the input gives, rows are moved only if both directions have the same labels, and never
    with `graph.undirected: false`.
    """
    labels, given = graph.labels, given_split(graph.labels.split, wanted)
    assign = partial(
        assign_splits,
        steps,
        times=times_of(targets, rows),
        wanted=wanted,
        keys=partial(row_keys, steps, graph, targets, rows),
        noun="edge" if labels.edges else "node" if labels.node is None else "row",
        origin=labels.origin,
        notes=graph.notes,
        y=rows["y"],
    )
    if targets.edges is None or not any(targets.edges.symmetric):
        return assign(labelled, given)
    edges = only(rows, "node", "target", "relation", "time") | {"labelled": labelled}
    if given is None:
        groups = by_key(steps, SPLITTING, _keyed(edges), _find_first_rows)
        unlabelled = len(labelled) - total(groups.summaries, "labelled")
        repeats = len(labelled) - total(groups.summaries, "edges") - min(unlabelled, 1)
        split = assign(column(groups.rows, "leads"), None, repeats=repeats)
        return following_first(steps, _keyed(edges | {"split": split}))
    if wanted is not None and wanted.val:
        given, assign = assign(labelled, given), partial(assign, wanted=None)
    if (stated := graph.edges[targets.edges.types[0]].given_undirected) is not False:
        groups = by_key(steps, SPLITTING, _keyed(edges | {"split": given, "y": rows["y"]}), _move_together)
        if all(piece["is_symmetric"] for piece in groups.summaries):
            note_moved(total(groups.summaries, "moved"), bool(stated), graph.notes)
            given = column(groups.rows, "split")
    return assign(labelled, given)


def _keyed(edges: Table) -> list[Block[Columns]]:
    table = edges | {"row": StoredArray.arange(len(edges["node"]))}
    return [expanded(block, _edge_keys) for block in blocks_of(table)]


def _edge_keys(columns: Columns) -> Columns:
    """Give both directions of a labelled edge one key, which covers any `y`. Every other row gets a key of its own."""
    source, target, labelled = columns["node"], columns["target"], columns["labelled"]
    key = hashed(pair_keys(source, target, columns.get("time"), unordered=True), columns["relation"])
    if (y := columns.get("y")) is not None:
        for values in y.T if y.ndim == 2 else [y]:
            key = hashed(key, values.astype(np.float64).view(np.int64))
    key[~labelled] = hashed(0, columns["row"][~labelled])
    direction = (source < target).astype(np.int8) - (source > target)
    split = {"split": columns["split"]} if "split" in columns else {}
    return {"key": key, "labelled": labelled, "direction": direction} | split


def _find_first_rows(columns: Columns) -> Outputs:
    leads = is_first(first_equal(columns["key"])) & columns["labelled"]
    return {"leads": leads, "edges": int(leads.sum()), "labelled": int(columns["labelled"].sum())}


def _move_together(columns: Columns) -> Outputs:
    first, labelled, given = first_equal(columns["key"]), columns["labelled"], columns["split"]
    has = np.zeros((2, len(first)), bool)
    for row, direction in enumerate((-1, 1)):
        has[row, first[labelled & (columns["direction"] == direction)]] = True
    split = np.where(given != OTHER, hold_out_together(given, first), given)
    return {"split": split, "moved": int(np.count_nonzero(split != given)), "is_symmetric": np.array_equal(*has)}
