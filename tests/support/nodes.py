"""Snapshots of clusters, for the planner."""

from raygnn.graph.format.dimensions import Dimensions
from raygnn.planning.nodes import Machine, Node
from raygnn.planning.placement.planner import Planner, guessing
from raygnn.spec.loading.loader import load_spec
from raygnn.spec.units import GB

GRAPH = Dimensions(nodes=2_000_000, edges=40_000_000, features=256, classes=10, row_bytes=1024)


def node(name, memory_gb, cpus=8, gpus=0, held_gb=0, labels=None, **machine):
    memory, free = int(memory_gb * GB), int((memory_gb - held_gb) * GB)
    readings = Machine(**{"memory": memory, "available": free, "cores": max(1, cpus), "key": name, **machine})
    return Node(name, name, readings, cpus, cpus, memory, free, gpus, gpus, labels=labels or {})


def planner(overrides=None):
    return Planner(load_spec({"graph": {"synthetic": {}}}, overrides))


def lay_out(nodes, partitions, overrides=None, graph=GRAPH):
    return planner(overrides).layout(nodes, guessing(graph, partitions))
