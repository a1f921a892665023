"""Context seeds: a fixed set of extra seeds that is added to every batch of a user model's sampled predictions.

On a small graph a training batch reaches most nodes within its first hops, so even the nodes of a seed's last hop have
their own neighbours in the subgraph. A layer such as `GCNConv` counts those in its degrees. A seed that was sampled
alone would have none there. The context makes prediction resemble training, and since it is fixed, a prediction does
not depend on which other nodes are predicted.
"""

import math

import numpy as np

from raygnn.graph.compiled import id_dtype
from raygnn.sampling.kernels import derive_key, shuffled
from raygnn.sampling.partition import Partition
from raygnn.sampling.schedule.steps import Schedule
from raygnn.sampling.view import GraphView

# A batch that expands less than this share of the graph's nodes gets no context: its seeds hardly affect each other.
_LEAST_SHARE = 0.1


def context_seeds(view: GraphView, schedule: Schedule) -> dict[int, np.ndarray]:
    """Return the context's global ids by node type. They are drawn by input id, so partitioning does not matter."""
    manifest, chosen = view.manifest, {}
    degree, expanded = manifest.edges / manifest.nodes, float(schedule.context)
    for fan_out in schedule.eval_num_neighbors[:-1]:
        expanded *= 1 + min(degree, max(math.inf if each < 0 else each for each in np.atleast_1d(fan_out)))
    for node_type in manifest.targets.node_types if expanded >= _LEAST_SHARE * manifest.nodes else ():
        count = manifest.node_types[node_type].count
        size = min(count, schedule.context // len(manifest.targets.node_types))
        nodes, key = np.arange(count, dtype=id_dtype(count)), derive_key(schedule.seed, "context")
        input_id = view.start_values(nodes, node_type, np.int64, Partition.input_ids, node_type)()
        chosen[node_type] = nodes[np.argsort(input_id)[shuffled(np.arange(size), count, key)]]
    return chosen
