"""Divides the graph between the trainers of one generation, and plans each one's share of a pass."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from raygnn.fullgraph.exchange import DeviceRing, Ring, run_on_ring
from raygnn.fullgraph.hybrid.costs import Costs, split_by_speed
from raygnn.fullgraph.hybrid.dependencies import Dependencies, DependencyFinder
from raygnn.fullgraph.hybrid.splitting import Split
from raygnn.fullgraph.traced.calibration import fits_on_device, measure_costs, measure_link, untimed_costs
from raygnn.fullgraph.traced.passes import Pass
from raygnn.fullgraph.traced.stack import Stack
from raygnn.fullgraph.workspace import Workspace
from raygnn.sampling.neighbourhoods import Neighbourhoods
from raygnn.spec.units import KB

_PROBE_OF_ONE_PASS = 256 * KB  # A longer test of the link could send more than the pass does.


class PassPlanner:
    """Decides which nodes each rank owns, and builds its `Pass`. All ranks must make the same calls."""

    def __init__(
        self,
        graph: Neighbourhoods,
        offsets: Sequence[int],
        stack: Stack,
        ring: Ring,
        device_ring: DeviceRing,
        workspace: Workspace,
    ) -> None:
        """Measure the costs of `stack` where they matter. `offsets` has the first global id of each partition."""
        self._graph, self._ring, self._workspace, self._measured = graph, ring, workspace, stack
        self.costs, seconds = untimed_costs(stack, graph), [1.0]
        if stack.training or ring.size > 1:
            self.costs, seconds = measure_costs(stack, graph, ring, workspace)
        equal, by_speed = split_by_speed(offsets, [1.0] * ring.size), split_by_speed(offsets, seconds)
        self._choices = [equal] if by_speed == equal else [equal, by_speed]
        if stack.training or by_speed != equal:  # Otherwise nothing depends on the link.
            crossing = max(self.costs.message_bytes, default=0) * min(graph.nodes, graph.edges // ring.size)
            crossing = crossing if stack.training else min(crossing, _PROBE_OF_ONE_PASS)
            is_direct = stack.training and fits_on_device(self.costs, graph.nodes // ring.size, workspace)
            link = measure_link(ring, crossing, workspace, device_ring if is_direct else None)
            self.costs = replace(self.costs, link=link)

    @property
    def bounds(self) -> list[int]:
        """Rank `r` owns the global ids from `bounds[r]` up to `bounds[r + 1]`. Known after the first `plan`."""
        (bounds,) = self._choices
        return bounds

    def owns(self, nodes: np.ndarray) -> np.ndarray:
        return _between(nodes, self.bounds, self._ring.rank)

    def plan(self, stack: Stack, seeds: Sequence[np.ndarray], strategy: str) -> tuple[Pass, Split]:
        """Return this rank's pass for the outputs of `seeds`, and how the work is split.

        The first call chooses between equal shares and shares by speed, which may cut through partitions.
        """
        if strategy == "hybrid" and stack.learned_width:  # Caching would fetch more embeddings in every step.
            strategy = "communicate"
        tried = [(*self._decide(stack, seeds, strategy, bounds), bounds) for bounds in self._choices]
        dependencies, split, bounds = min(tried, key=lambda each: each[1].predicted_s)
        self._choices = [bounds]
        return Pass(stack, dependencies, self._graph, self._workspace, self._ring), split

    def _decide(
        self, stack: Stack, seeds: Sequence[np.ndarray], strategy: str, bounds: list[int]
    ) -> tuple[Dependencies, Split]:
        ring, workspace = self._ring, self._workspace
        wanted = np.concatenate(
            [np.empty(0, np.int32), *(nodes[_between(nodes, bounds, ring.rank)] for nodes in seeds)]
        )
        room = workspace.space.limit - workspace.space.used + workspace.device_room
        finder = DependencyFinder(self._graph, bounds, ring.rank, self._costs_of(stack), workspace.space, room)
        return run_on_ring(ring, finder.decide(wanted, strategy))

    def _costs_of(self, stack: Stack) -> Costs:
        """Return a stack's costs. Validation's are derived: a third of training's arithmetic and half its edge work."""
        if stack is self._measured:
            return self.costs
        costs, times = replace(untimed_costs(stack, self._graph), link=self.costs.link), self.costs
        if stack.depth != times.depth:
            return costs
        return replace(
            costs, vertex_s=[each / 3 for each in times.vertex_s], edge_s=[each / 2 for each in times.edge_s]
        )


def _between(nodes: np.ndarray, bounds: list[int], rank: int) -> np.ndarray:
    return (bounds[rank] <= nodes) & (nodes < bounds[rank + 1])
