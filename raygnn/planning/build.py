"""Predict a store's build on a cluster."""

from collections.abc import Sequence
from dataclasses import dataclass

from raygnn.graph.build.estimate import BuildEstimate
from raygnn.graph.dataflow.runner import LIBRARY_BYTES, tasks_at_once
from raygnn.graph.format.dimensions import Dimensions
from raygnn.planning.nodes import Node
from raygnn.spec.errors import counted
from raygnn.spec.job import JobSpec
from raygnn.spec.units import format_size, format_span, round_up


@dataclass(frozen=True)
class BuildPlan:
    """A build's costs, and how many of its tasks the cluster would run at once."""

    estimate: BuildEstimate
    tasks: int
    seconds: float

    @classmethod
    def of(cls, spec: JobSpec, nodes: Sequence[Node], graph: Dimensions, partitions: int) -> "BuildPlan":
        mincut, resources = spec.graph.partitioner == "mincut" and partitions > 1, spec.resources
        estimate = BuildEstimate.of(graph, mincut=mincut, links=spec.task.holds_out_edges, tables=spec.graph.has_tables)
        usable = [node.idle() for node in nodes if node.cpus >= 1 and node.matches(resources.placement.partitions)]
        counts = [
            tasks_at_once(node.budget(resources.memory_per_node), node.cores, estimate.task_memory - LIBRARY_BYTES)
            for node in usable
        ]
        disks = max(1, sum(map(bool, counts))) if isinstance(spec.graph.cache_dir, str) else 1
        return cls(estimate, sum(counts), estimate.seconds(sum(counts), disks, partitions))

    @property
    def problem(self) -> str | None:
        if self.tasks:
            return None
        return (
            f"The build needs a node with a CPU and {round_up(self.estimate.task_memory)} for the job. Raise "
            "resources.memory_per_node, or add a larger node"
        )

    def to_dict(self) -> dict[str, float]:
        sizes = {"memory": self.estimate.task_memory, "disk": self.estimate.disk, "store": self.estimate.store}
        return {"seconds": self.seconds, "cpu_s": self.estimate.cpu_s, "tasks": self.tasks, **sizes}

    def describe(self) -> str:
        estimate = self.estimate
        return (
            f"A build of the store takes about {format_span(max(self.seconds, 1))}, with {counted(self.tasks, 'task')} "
            f"at a time of up to {format_size(estimate.task_memory)}. It needs {format_size(estimate.disk)} of disk, "
            f"of which the store keeps {format_size(estimate.store)}."
        )
