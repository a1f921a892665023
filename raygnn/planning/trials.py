"""How many trials of a search a cluster's nodes can run at once, each in one process."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from raygnn.planning.nodes import Node
from raygnn.spec.units import MB

_WARM_PROCESS = 500 * MB  # A reused process plans its next trial without counting what it holds already as free.


@dataclass(frozen=True)
class TrialSize:
    """The memory of one trial, in bytes."""

    own: int
    shared: int
    """The store's and the libraries' mapped pages, which a node holds once for all its trials."""
    on_gpus: bool
    cores: int = 1
    """The fewest that it runs on."""

    def room(self, node: Node, memory_per_node: str | None, trials: int) -> int:
        """Return the memory that each of so many trials could have on this node."""
        budget = node.budget(memory_per_node)
        budget = budget if trials == 1 else min(budget, node.machine.available - _WARM_PROCESS)
        return (budget - self.shared) // trials

    def fits(self, node: Node, memory_per_node: str | None) -> bool:
        return self.room(node, memory_per_node, 1) >= self.own


def share_out(size: TrialSize, nodes: Sequence[Node], memory_per_node: str | None, most: int) -> dict[str, int]:
    """Return how many trials each node runs at once, of `most` in all. Each needs its memory, and a core or a GPU."""
    counts = dict.fromkeys((node.id for node in nodes), 0)

    def has_room(node: Node) -> bool:
        limit = max(1, int(min(node.free_cpus, node.cores)) // size.cores)
        if size.on_gpus:  # Such trials may share a core.
            limit = node.free_gpus if size.cores == 1 else min(limit, node.free_gpus)
        return counts[node.id] < limit and size.room(node, memory_per_node, counts[node.id] + 1) >= size.own

    for _ in range(most):
        if not (able := list(filter(has_room, nodes))):
            break
        counts[max(able, key=lambda node: node.free_cpus / (counts[node.id] + 1)).id] += 1
    return counts


def processors(counts: Mapping[str, int], nodes: Sequence[Node]) -> float:
    """Return the CPUs that each trial reserves: its share of its node's free ones.

    So fewer trials get more threads, and Ray puts no more trials on a node than its memory was planned for.
    """
    used = [node for node in nodes if counts[node.id]]
    least = min(min(node.cpus, node.machine.cores) / counts[node.id] for node in used)
    free = min(min(node.free_cpus, node.machine.cores) / counts[node.id] for node in used)
    return math.floor(100 * max(free, min(1, least))) / 100
