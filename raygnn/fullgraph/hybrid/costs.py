"""The cost model of a pass over the whole graph, and how nodes are divided between trainers of different speeds.

A node's *level* 0 is its features, and level `l` is its output of layer `l`. At each level but the last it has a
*message*: what its neighbours aggregate, and what crosses the link if it is communicated.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from raygnn.graph.format.dimensions import Dimensions
from raygnn.models.ops.products import GATHER_COST
from raygnn.planning.memory.model import ModelSize
from raygnn.planning.memory.whole_graph import TableSizes

_ASSUMED_FLOPS, _ASSUMED_CUDA_FLOPS = 40e9, 2e12  # of a core, and of a GPU
SIMILAR_SPEED = 1.5  # A smaller ratio of speeds may be noise, and is not worth splitting a partition for.


@dataclass(frozen=True)
class Link:
    """The cost of communication between trainers, in seconds, while all of them send and receive at once."""

    byte_s: float = 0.0
    """The time for each byte."""
    byte_cpu_s: float = 0.0
    """The part of `byte_s` that uses the trainer's own cores, and so cannot overlap with computation."""
    turn_s: float = 0.0
    """The latency of an exchange with one peer."""


@dataclass(frozen=True)
class Costs:
    """The time and memory that a pass takes for each node and edge.

    Lists have an entry for each level. Times are in seconds, and include the backward pass.
    """

    vertex_s: list[float]
    """The time to compute a node's row at that level, without its edges."""
    edge_s: list[float]
    """The time for each in-edge of a row at that level."""
    held_bytes: list[int]
    """The table memory for each row that is computed."""
    message_bytes: list[int]
    trips: list[int]
    """How often a message crosses in a pass: twice if its gradient returns, and never if it is constant."""
    link: Link = Link()

    @property
    def depth(self) -> int:
        return len(self.message_bytes)

    def row_s(self, level: int, degree: float | np.ndarray) -> float | np.ndarray:
        return self.vertex_s[level] + self.edge_s[level] * degree

    def sending_s(self, level: int) -> float:
        return self.trips[level] * self.message_bytes[level] * self.link.byte_s

    def computing_s(self, rows: Sequence[float], edges: Sequence[float]) -> float:
        return float(np.dot(self.vertex_s, rows) + np.dot(self.edge_s, edges))

    def waiting_s(self, level: int, rows: int, turns: int, beside_s: float) -> float:
        """Return the time that an exchange of `rows` in each direction, with `turns` peers, adds to a pass.

        `beside_s` is the computation that can overlap with the exchange.
        """
        size, link = rows * self.trips[level] * self.message_bytes[level], self.link
        idle_s = size * max(0, link.byte_s - link.byte_cpu_s) + turns * self.trips[level] * link.turn_s
        return size * link.byte_cpu_s + max(0, idle_s - beside_s)


def assumed_costs(model: ModelSize, graph: Dimensions, *, learning: bool, on_gpus: bool, threads: int) -> Costs:
    """Guess the costs from the model's widths, for a job that has not started and so has not measured them."""
    flop_s = (1 + 3 * learning) / (_ASSUMED_CUDA_FLOPS if on_gpus else _ASSUMED_FLOPS * threads)
    vertex_s, edge_s, trips = [0.0] * len(model.widths), [0.0], []
    for level, layer in enumerate(model.layers(graph.sparse)):
        size = model.layerwise_size(layer, learning=learning)
        inputs = int(graph.row_bytes / 8 * GATHER_COST) if layer.is_sparse else layer.inputs
        vertex_s[level + (size.is_constant or inputs <= layer.outputs)] += 2 * inputs * layer.outputs * flop_s
        edge_s.append(GATHER_COST * size.per_edge * flop_s)
        trips.append(0 if size.is_constant else 1 + learning)
    tables = TableSizes.of(model, graph, learning=learning)
    return Costs(vertex_s, edge_s, tables.held_bytes, tables.message_bytes, trips, Link(1e-9, 5e-10, 2e-4))


def split_by_speed(offsets: Sequence[int], seconds: Sequence[float]) -> list[int]:
    """Divide the global ids between trainers in proportion to their speed, and return the ranges' boundaries.

    `offsets` are the partitions' boundaries, and `seconds` is how long each trainer takes for the same work. Trainers
    of similar speed get equal shares, which then end at the boundaries of partitions.
    """
    classes = [int(math.log(each / min(seconds), SIMILAR_SPEED)) for each in seconds]
    speeds = [1 / fmean(s for s, other in zip(seconds, classes, strict=True) if other == own) for own in classes]
    places = np.cumsum([0, *speeds]) / sum(speeds) * (len(offsets) - 1)
    return [round(bound) for bound in np.interp(places, np.arange(len(offsets)), offsets).tolist()]
