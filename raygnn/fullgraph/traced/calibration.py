"""Measures the cost model's constants: a trainer's time per node and per edge, and the network's time per byte."""

import time
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from raygnn.fullgraph.aggregation.base import Gradients
from raygnn.fullgraph.exchange import DeviceRing, Exchange, Ring, all_to_all
from raygnn.fullgraph.hybrid.costs import SIMILAR_SPEED, Costs, Link
from raygnn.fullgraph.traced.layer import row_widths
from raygnn.fullgraph.traced.stack import Stack
from raygnn.fullgraph.traced.trial_neighbourhoods import TrialNeighbourhoods
from raygnn.fullgraph.workspace import Workspace
from raygnn.planning.memory.whole_graph import FACT_BYTES
from raygnn.sampling.neighbourhoods import Neighbourhoods
from raygnn.spec.units import KB, MB

_LONG_ENOUGH_S, _REPEATS, _GROWTH = 0.05, 3, 4
_FIRST_NODES, _MOST_DEGREE = 1024, 16
_FIRST_BYTES, _MOST_BYTES, _ROW_WIDTH = 64 * KB, 16 * MB, 64


def untimed_costs(stack: Stack, graph: Neighbourhoods) -> Costs:
    """Return the sizes that follow from the model's widths, with every time set to 0."""
    held, levels = [FACT_BYTES + graph.row_bytes], stack.depth + 1
    for level in range(stack.depth):
        source, target = row_widths(stack, level)
        held[level:] = held[level] + 4 * source, 4 * target
    trips = [1 + (stack.training and each.message.learns) for each in stack.widths]
    held[0] += 4 * stack.learned_width * stack.training
    if stack.is_first_constant:
        held[0], trips[0] = FACT_BYTES, 0
    return Costs([0.0] * levels, [0.0] * levels, held, [4 * each.message.width for each in stack.widths], trips)


def fits_on_device(costs: Costs, nodes: int, workspace: Workspace) -> bool:
    """Predict whether the tables of a trainer that computes this many nodes will stay on its device."""
    return max(1, nodes * sum(costs.held_bytes)) <= workspace.device_room


def measure_costs(stack: Stack, graph: Neighbourhoods, ring: Ring, workspace: Workspace) -> tuple[Costs, list[float]]:
    """Return this trainer's costs, and every rank's time for the same work. All ranks must call it.

    The work is a pass over the trial graph, which is enlarged, up to a trainer's share of the real graph, until the
    pass takes long enough to time. If one trainer seems slow the timing is repeated, since that may have been noise.
    """
    share, degree = max(16, graph.nodes // ring.size), min(_MOST_DEGREE, max(1, graph.edges // graph.nodes))
    nodes, workspace, retries = min(_FIRST_NODES, share), replace(workspace), 0
    costs = untimed_costs(stack, graph)
    if not fits_on_device(costs, share, workspace):
        workspace.device_room = 0
    best: dict[tuple[str, int], float] = {}
    while True:
        trial = TrialNeighbourhoods(nodes, degree, graph.features, graph.features.entries // graph.nodes)
        best = {key: min(value, best.get(key, value)) for key, value in _time(stack, trial, workspace).items()}
        seconds = np.concatenate(all_to_all(ring, [np.array([sum(best.values())])] * ring.size)).tolist()
        if max(seconds) < _LONG_ENOUGH_S and nodes < share:
            nodes, best = min(share, nodes * _GROWTH), {}
        elif max(seconds) < SIMILAR_SPEED * min(seconds) or (retries := retries + 1) > _REPEATS:
            break
    levels = range(stack.depth + 1)
    vertex_s = [best.get(("vertex", level), 0) / nodes for level in levels]
    edge_s = [best.get(("edge", level), 0) / trial.edges for level in levels]
    return replace(costs, vertex_s=vertex_s, edge_s=edge_s), seconds


def _time(stack: Stack, trial: TrialNeighbourhoods, workspace: Workspace) -> dict[tuple[str, int], float]:
    """Return the best time of a few passes, for the node work and the edge work of each level."""
    run, tries = trial.whole_pass(stack, workspace), []
    run.prepare()
    if stack.training and workspace.most_bytes is None:
        run.use_spare_memory()
    gradients = Gradients(stack.parameters, torch.float32, workspace.device)
    for _ in range(_REPEATS):
        run.seconds = defaultdict(float)
        if stack.training:
            run.learn(0, lambda out, span: out.logsumexp(1).sum(), gradients)
        else:
            run.outputs(0)
        tries.append(run.seconds)
    return {key: min(each[key] for each in tries) for key in tries[0]}


def measure_link(ring: Ring, most_bytes: int, workspace: Workspace, device_ring: DeviceRing | None) -> Link:
    """Time round trips of up to `most_bytes` between the trainers. Every rank gets the slowest one's figures.

    The rows go from device to device if every rank gives a `device_ring`, and otherwise through host memory.
    """
    if ring.size == 1:
        return Link()
    if not np.all(all_to_all(ring, [np.array([device_ring is not None], np.int64)] * ring.size)):
        device_ring = None
    least = _exchange(ring, 1, workspace, device_ring)
    size, most_bytes = _FIRST_BYTES, min(most_bytes, _MOST_BYTES)
    while True:
        rows = max(2, size // (4 * _ROW_WIDTH * (ring.size - 1)))
        taken = _exchange(ring, rows, workspace, device_ring)
        if taken[0] >= 2 * _LONG_ENOUGH_S or size >= most_bytes:
            break
        size *= _GROWTH
    wall_s, cpu_s = np.maximum(taken - least, taken / 2) / (2 * 4 * _ROW_WIDTH * rows * (ring.size - 1))
    return Link(float(wall_s), float(min(cpu_s, wall_s)), float(least[0]) / (2 * (ring.size - 1)))


def _exchange(ring: Ring, rows: int, workspace: Workspace, device_ring: DeviceRing | None) -> np.ndarray:
    """Return the wall and CPU time of a round trip of `rows` to each peer. The first try is a warm-up."""
    turns, tries = ring.size - 1, []

    def make(fits: bool) -> tuple[bool, Tensor]:
        resident = fits and device_ring is not None
        return resident, workspace.table(ring.size * rows, _ROW_WIDTH, resident)

    resident, table = workspace.placed(4 * ring.size * rows * _ROW_WIDTH, make)
    on_host = Exchange(ring, [np.arange(rows, dtype=np.int32)] * turns, [rows] * turns, table, resident, workspace)
    exchange = (on_host.on_device(device_ring) if device_ring else None) or on_host
    for _ in range(_REPEATS):
        began = np.array([time.perf_counter(), time.process_time()])
        exchange.start(table)(turns)
        exchange.start_return(table)()
        tries.append([time.perf_counter(), time.process_time()] - began)
    return np.max(all_to_all(ring, [np.min(tries[1:], axis=0)] * ring.size), axis=0)
