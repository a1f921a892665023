"""Give each node its global id, once it has a partition. A partition keeps its nodes in the order of the input."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from raygnn.graph.compiled import id_dtype, kernel, offsets, read_only
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.shuffle import Columns, Runs, run_of
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import spans, task
from raygnn.graph.format import chunks


@dataclass(frozen=True)
class Numbering:
    """The nodes of one type, partitioned."""

    part: StoredArray
    """Each node's partition, by input id, as int16."""
    global_id: StoredArray
    offsets: list[int]
    """As `NodeType.offsets`."""
    input_ids: list[StoredArray]
    """The nodes of each partition."""


def number_nodes(steps: Steps, parts: Sequence[StoredArray], partitions: int) -> list[Numbering]:
    """Number the nodes of each type. `parts` has their partitions."""
    cuts = [spans(len(part), chunks.nodes_per_task()) for part in parts]
    tasks = [
        task(28 * (stop - start), _by_partition, part.view(start, stop), start, partitions, id_dtype(len(part)))
        for part, each in zip(parts, cuts, strict=True)
        for start, stop in each
    ]
    left = iter(steps.run("numbering the nodes", tasks))
    members, tasks = [Runs(list(islice(left, len(each)))) for each in cuts], []
    for part, each, runs in zip(parts, cuts, members, strict=True):
        counts = np.stack([runs.select(at, at + 1).counts for at in range(partitions)], axis=1)
        firsts = offsets(runs.sizes)[:-1] + np.cumsum(counts, axis=0) - counts
        tasks += [
            task(10 * (stop - start), _numbered, part.view(start, stop), first, id_dtype(len(part)))
            for (start, stop), first in zip(each, firsts, strict=True)
        ]
    left = iter(steps.run("numbering the nodes", tasks))
    return [
        Numbering(
            part,
            StoredArray.joined([piece["global_id"] for piece in islice(left, len(each))]),
            offsets(runs.sizes).tolist(),
            [runs.select(at, at + 1).column("input_id").astype(np.int64) for at in range(partitions)],
        )
        for part, each, runs in zip(parts, cuts, members, strict=True)
    ]


def _by_partition(part: StoredArray, start: int, partitions: int, dtype: np.dtype) -> Columns:
    return run_of(part.read(), partitions, {"input_id": np.arange(start, start + len(part), dtype=dtype)})


def _numbered(part: StoredArray, first: np.ndarray, dtype: np.dtype) -> Columns:
    global_id = np.empty(len(part), dtype)
    _number(read_only(part.read()), np.array(first), global_id)
    return {"global_id": global_id}


@kernel
def _number(part: np.ndarray, following: np.ndarray, global_id: np.ndarray) -> None:
    for node in range(len(part)):
        global_id[node] = following[part[node]]
        following[part[node]] += 1
