"""`graph.partitioner: hash`: a node's partition follows from a hash of its input id."""

from itertools import islice

import numpy as np

from raygnn.graph.compiled import mixed
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import spans, task
from raygnn.graph.format import chunks
from raygnn.graph.partition.structure import Structure

_SLOTS = 2**16  # An id is hashed to a slot, and a partition is a range of slots.


def by_hash(steps: Steps, graph: Structure, partitions: int) -> list[StoredArray]:
    cuts = [spans(nodes.count, chunks.nodes_per_task()) for nodes in graph.nodes]
    tasks = [task(32 * (stop - start), _hashed, start, stop, partitions) for each in cuts for start, stop in each]
    left = iter(steps.run("hashing the nodes", tasks))
    return [StoredArray.joined([piece["part"] for piece in islice(left, len(each))]) for each in cuts]


def _hashed(start: int, stop: int, partitions: int) -> Outputs:
    return {"part": (mixed(0, np.arange(start, stop)) % _SLOTS * partitions // _SLOTS).astype(np.int16)}
