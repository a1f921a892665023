"""Split labelled nodes or edges into train, validation and test."""

from collections.abc import Callable
from functools import partial

import numpy as np

from raygnn.graph.build.targets.mirrors import pair_keys
from raygnn.graph.build.targets.splits import (
    OTHER,
    assign_splits,
    given_split,
    groups_of,
    hold_out_together,
    note_moved,
    times_of,
)
from raygnn.graph.compiled import mixed
from raygnn.graph.format.chunks import GraphInput
from raygnn.graph.format.manifest import Targets
from raygnn.spec.graph import Split


def split_labelled(
    graph: GraphInput,
    targets: Targets,
    arrays: dict[str, np.ndarray],
    labelled: np.ndarray,
    wanted: Split | None,
    keys: Callable[[], np.ndarray],
) -> np.ndarray:
    """Return each row's index into `SPLITS`.

    The two directions of an undirected edge go to the same split, or the model would be tested on an edge that it
    trained on. In a split that the input gives, rows are moved only if both directions have the same labels, and never
    with `graph.undirected: false`.
    """
    labels, given, time = graph.labels, given_split(graph.labels.split, wanted), arrays.get("time")
    noun = "edge" if labels.edges else "node" if labels.node is None else "row"
    assign = partial(assign_splits, wanted=wanted, noun=noun, origin=labels.origin, notes=graph.notes)
    if targets.edges is None or not any(targets.edges.symmetric):
        return assign(labelled, given, times_of(slice(None), targets, arrays), keys=keys, y=arrays["y"])
    source, target, relation = arrays["node"], arrays["target"], arrays["relation"]
    edge = mixed(pair_keys(np.minimum(source, target), np.maximum(source, target), time), relation)
    if given is None:
        first, group = groups_of(edge * labelled)
        return assign(
            labelled[first], None, times_of(first, targets, arrays), keys=lambda: keys()[first], y=arrays["y"][first]
        )[group]
    stated = graph.edges[targets.edges.types[0]].given_undirected
    if stated is not False:
        for column in arrays["y"].reshape(len(edge), -1).T:
            edge = mixed(edge, column.astype(np.float64).view(np.int64))
        if np.array_equal(np.unique(edge[labelled & (source < target)]), np.unique(edge[labelled & (source > target)])):
            moved = np.where(labelled & (given != OTHER), hold_out_together(given, groups_of(edge)[1]), given)
            note_moved(given, moved, bool(stated), graph.notes)
            given = moved
    return assign(labelled, given, times_of(slice(None), targets, arrays), keys=keys)
