"""Read the tables that give labels or splits by node id: `task.labels` and `graph.split.table`."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from raygnn.graph.build.targets.splits import OTHER
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.shuffle import MOST_BUCKETS, Runs, Selection, run_of
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import spans, task
from raygnn.graph.format import chunks
from raygnn.graph.format.chunks import Labels, NodeSet
from raygnn.sources.tables.columns.implied import ImpliedColumns
from raygnn.sources.tables.columns.labels import LabelColumns, save_split
from raygnn.sources.tables.columns.splits import SplitColumns
from raygnn.sources.tables.columns.times import save_times
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.ids.listed import listed_ids
from raygnn.sources.tables.ids.lookup import IdLookup
from raygnn.sources.tables.ids.node_ids import NodeIds
from raygnn.spec.errors import InputError, excerpt
from raygnn.spec.tables import LabelTable, SplitTable

SPLIT_TABLE = "graph.split.table"
_ARRANGING = "arranging the labels"


def listed_splits(file: Table, spec: SplitTable, name: str, nodes: NodeIds) -> StoredArray:
    """Return each node's split from the column `name` of `graph.split.table`. A node that is not there is in none."""
    ids, column = file.find_ids(spec.id, f"{SPLIT_TABLE}.id"), file.find(name, "graph.split.column")
    listed_ids(file, ids, "error", "")
    lookup = IdLookup(file, [(ids, nodes)], "row", SPLIT_TABLE)
    return _by_node(file.steps, lookup.nodes(0), {"split": save_split(lookup.rows, column)}, len(nodes))[0]["split"]


def listed_labels(
    table: ImpliedColumns[LabelTable],
    columns: LabelColumns,
    nodes: NodeSet,
    ids: NodeIds,
    splits: SplitColumns | Callable[[], StoredArray | None],
) -> Labels:
    """Read `task.labels`. With times, each row is a seed, so a node may have several labels.

    `splits` are the table's own columns of a split, or a function that returns each node's, if they have one.
    """
    file, spec, steps = table.file, table.spec, table.file.steps
    time = None if spec.time is None else file.find(spec.time, "task.labels.time")
    lookup = IdLookup(file, [(file.find_ids(spec.id, "task.labels.id"), ids)], "label", "task.labels")
    node, (classes, y, split) = lookup.nodes(0), columns.read(lookup.rows, "row", file.notes)
    if isinstance(splits, SplitColumns):
        split = splits.read(lookup.rows, file.notes)
    elif (by_node := splits()) is not None:
        cuts = spans(len(node), chunks.nodes_per_task())
        tasks = [
            task(by_node.nbytes + 16 * (stop - start), _taken, by_node, node.view(start, stop)) for start, stop in cuts
        ]
        split = StoredArray.joined([piece["split"] for piece in steps.run(_ARRANGING, tasks)])
    labels = Labels(nodes.name, classes, y, split, file.origin, node, columns=columns.names)
    if time is not None:
        return replace(labels, time=save_times(file, time, lookup.rows))
    arrays = {name: values for name, values in (("y", y), ("split", split)) if values is not None}
    arrays, repeated = _by_node(steps, node, arrays, nodes.count)
    if repeated is not None:
        row, again = lookup.rows.row_at(repeated), nodes.id_of(int(node.view(repeated, repeated + 1).read()[0]))
        raise InputError(
            f"{file.place(row)}: {excerpt(repr(again))} has a label already. Keep one row for each "
            "node, or name the column that tells them apart with task.labels.time"
        )
    return replace(labels, y=arrays.get("y"), split=arrays.get("split"), node=None, time=nodes.time)


def _by_node(
    steps: Steps, node: StoredArray, arrays: Mapping[str, StoredArray], nodes: int
) -> tuple[dict[str, StoredArray], int | None]:
    """Rearrange `y` and `split` into one row for each node. Also return the first row whose node has an earlier one."""
    row_bytes = 24 + sum(each.row_bytes for each in arrays.values())
    size = min(chunks.nodes_per_task(), chunks.rows_per_task(row_bytes // 4) + 1024)
    ranges = spans(nodes, width := -(-nodes // min(max(nodes, len(node)) // size + 1, MOST_BUCKETS)))
    tasks = []
    for start, stop in spans(len(node), size):
        own = {name: each.view(start, stop) for name, each in {**arrays, "node": node}.items()}
        tasks.append(task(3 * row_bytes * (stop - start), _by_range, own, start, width, len(ranges)))
    runs = Runs(unsorted := steps.run(_ARRANGING, tasks))
    tasks = [
        task(row_bytes * (2 * runs.sizes[at] + stop - start), _spread, runs.select(at, at + 1), start, stop)
        for at, (start, stop) in enumerate(ranges)
    ]
    pieces = steps.run(_ARRANGING, tasks)
    steps.drop(unsorted)
    repeated = min((row for piece in pieces for row in piece["repeated"]), default=None)
    return {name: StoredArray.joined([piece[name] for piece in pieces]) for name in arrays}, repeated


def _taken(split: StoredArray, node: StoredArray) -> Outputs:
    return {"split": split.whole()[node.read()]}


def _by_range(arrays: Mapping[str, StoredArray], first: int, width: int, ranges: int) -> Outputs:
    columns = {name: each.read() for name, each in arrays.items()}
    return run_of(columns["node"] // width, ranges, columns | {"row": first + np.arange(len(columns["node"]))})


def _spread(rows: Selection, start: int, stop: int) -> Outputs:
    columns = rows.read()
    node, row, first = columns.pop("node") - start, columns.pop("row"), np.full(stop - start, np.iinfo(np.int64).max)
    np.minimum.at(first, node, row)
    for name, values in columns.items():
        absent = OTHER if name == "split" else np.nan if values.dtype.kind == "f" else -1
        columns[name] = np.full((stop - start, *values.shape[1:]), absent, values.dtype)
        columns[name][node] = values
    return {**columns, "repeated": row[row != first[node]][:1].tolist()}
