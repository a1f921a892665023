"""The planner's entry point: the number of partitions, the layout, and advice for a job that does not fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from raygnn.graph.format.dimensions import Dimensions
from raygnn.planning.memory.estimates import Estimates, FullGraphMode, TrainerMeasurement
from raygnn.planning.memory.model import ModelSize, ModelTrial
from raygnn.planning.memory.workload import Workload, guess_workload
from raygnn.planning.nodes import Node, ResourcesUnavailable
from raygnn.planning.placement.cores import within_cores
from raygnn.planning.placement.layout import Layout
from raygnn.planning.placement.packing import pack, place
from raygnn.planning.placement.trainer_limits import trainer_limits
from raygnn.planning.stored_sum import expects_stored_sum
from raygnn.sampling.samplers.base import sampler_named
from raygnn.sampling.schedule.steps import FanOut, without_last_hop
from raygnn.spec.errors import InputError, counted
from raygnn.spec.graph import MOST_PARTITIONS
from raygnn.spec.job import JobSpec
from raygnn.spec.units import round_up

WorkloadOf = Callable[[JobSpec, int], Workload]
"""Returns the workload of a spec with a given number of shards."""
_MOST_PARTITIONS_PER_NODE = 4


@dataclass(frozen=True)
class Planner:
    """Plans one job on a given list of nodes."""

    spec: JobSpec
    measured: Callable[[Dimensions, bool], TrainerMeasurement | None] = lambda graph, on_gpus: None
    shards: int | None = None
    """The number of shards, if a run has recorded it and it may no longer change."""
    layerwise: bool = False
    """Whether the job predicts layer by layer. That is known once there is a store."""
    obstacle_to_device: str | None = None
    """What the store shows to rule out sampling on a device."""
    trial: Callable[[Workload, bool], ModelTrial | None] = lambda workload, on_gpus: None
    """Returns what a trial of the model has measured. There is none before the job has a store."""

    def check_trainer_limits(self, nodes: Sequence[Node]) -> None:
        """Refuse, before its graph is read, a job that these nodes' GPUs, CPUs or labels rule out."""
        trainer_limits(self.spec, [node.idle() for node in nodes], self.shards)

    def partitions(self, nodes: Sequence[Node], graph: Dimensions) -> int:
        """Choose the number of partitions: one for each node that may get trainers, or more to keep features in memory.

        Other jobs' reservations and `resources.graph_on` are ignored, so that the same job on the same cluster gets the
        same store.
        """
        on_host = self._with("resources", "graph_on", "host")
        nodes = [node.idle() for node in nodes]
        limits = trainer_limits(self.spec, nodes, self.shards)
        allowed = min(limits.shards, self.spec.resources.trainers.max) if self.spec.resources.trainers else limits.most
        grown = -(-limits.spread * allowed // limits.most)
        most = min(MOST_PARTITIONS, _MOST_PARTITIONS_PER_NODE * len(limits.partition_nodes))
        most = min(most, grown) if len(nodes) == 1 else most
        if self.spec.training.is_full_graph:  # Each trainer owns a part of the graph.
            grown, most = max(grown, limits.most), max(most, min(MOST_PARTITIONS, limits.most))
        count, fitting = min(grown, most), []
        while count <= most:
            layout = on_host._place(nodes, guessing(graph, count))
            if layout.problem is None and not any(node.tuning.features_on_disk for node in layout.nodes):
                return count
            fitting += [count] if layout.problem is None else []
            count *= 2
        return fitting[0] if fitting else min(most, max(limits.spread, len(limits.partition_nodes)))

    def check_structure(self, nodes: Sequence[Node], graph: Dimensions, partitions: int) -> None:
        """Refuse, before it is partitioned, a graph that would not fit with batches of one seed."""
        nodes, workload_of = [node.idle() for node in nodes], guessing(graph, partitions)
        if not self._with("training", "batch_size", 1)._fits(nodes, workload_of):
            raise InputError(str(self.layout(nodes, workload_of).problem))

    def layout(self, nodes: Sequence[Node], workload_of: WorkloadOf) -> Layout:
        """Return the job's layout. If the job can never fit, the layout's `problem` says why and suggests a remedy.

        Raise `ResourcesUnavailable` if it would fit once other jobs have ended.
        """
        idle = [node.idle() for node in nodes]
        layout = self._place(idle, workload_of)
        if layout.problem is None:
            layout = layout if idle == list(nodes) else self._place(nodes, workload_of)
            if layout.problem is None:
                return layout
            raise ResourcesUnavailable(
                f"memory that other jobs hold ({layout.problem.partition(': ')[2].split('. ')[0]})"
            )
        problem = f"{layout.problem} {self._remedy(idle, layout, workload_of)}".strip()
        if self.measured(workload_of(self.spec, layout.shards).graph, layout.device > 0) is not None:
            problem += " A trainer's size was measured in an earlier start; raygnn's cache folder keeps it."
        return replace(layout, problem=problem)

    def estimates(self, on_gpus: bool, workload: Workload) -> Estimates:
        measured, trial = self.measured(workload.graph, on_gpus), self.trial(workload, on_gpus)
        if trial is None and measured is not None:
            trial = ModelTrial(measured.parameters, measured.weights, measured.width)
        model = ModelSize.of(self.spec, workload.graph, trial)
        training = self.spec.training
        mode = FullGraphMode(training.epochs > 0, training.remote_neighbors if training.epochs else "communicate")
        obstacle = training.obstacle_to_device or self.obstacle_to_device
        learns = training.epochs > 0
        loads_weights = training.init_from is not None or not learns
        sized = partial(Estimates, workload, model, on_gpus, measured, learns=learns, loads_weights=loads_weights)
        sized = partial(sized, predicted=tuple(self.spec.task.predict) if learns else ("all",))
        sized = partial(sized, is_bf16=training.precision == "bf16", saves_to_bucket=isinstance(self.spec.output, str))
        if training.is_full_graph:
            return sized(mode, obstacle_to_device=obstacle)
        idle = None if learns else "the job only predicts"  # Final predictions are sampled on the host.
        return sized(None, self.layerwise, obstacle or idle, obstacle is None)

    def _with(self, section: str, key: str, value: object) -> "Planner":
        """Return the planner of the job with one setting changed."""
        changed = getattr(self.spec, section).model_copy(update={key: value})
        return replace(self, spec=self.spec.model_copy(update={section: changed}))

    def _place(self, nodes: Sequence[Node], workload_of: WorkloadOf) -> Layout:
        limits = trainer_limits(self.spec, nodes, self.shards)
        estimates, layout = self.estimates(limits.on_gpus, workload_of(self.spec, limits.shards)), None
        for each in within_cores(self.spec, nodes, limits, estimates):
            if (layout := place(self.spec, nodes, each, estimates)).problem is None:
                break
        if layout is None:
            raise ResourcesUnavailable(f"the cores of {counted(limits.least, 'trainer')}")
        return layout

    def _fits(self, nodes: Sequence[Node], workload_of: WorkloadOf) -> bool:
        limits = trainer_limits(self.spec, nodes, self.shards)
        estimates = self.estimates(limits.on_gpus, workload_of(self.spec, limits.shards))
        return pack(self.spec, nodes, limits, estimates, limits.least) is not None

    def _remedy(self, nodes: Sequence[Node], layout: Layout, workload_of: WorkloadOf) -> str:
        """Return advice for a job that does not fit. Each setting that it suggests has been checked to fit."""

        def fits(section: str, key: str, value: object) -> bool:
            return self._with(section, key, value)._fits(nodes, workload_of)

        remedies = []
        resources = self.spec.resources
        if resources.graph_on == "device" and fits("resources", "graph_on", "auto"):
            remedies.append("resources.graph_on=auto")
        if resources.memory_per_node and fits("resources", "memory_per_node", None):
            cap = max(node.least_budget for node in layout.nodes)
            while not fits("resources", "memory_per_node", round_up(cap)):
                cap += cap // 10
            remedies.append(f"resources.memory_per_node={round_up(cap)}")
        batch_size = self.spec.training.batch_size // 2
        if batch_size and fits("training", "batch_size", 1):
            while not fits("training", "batch_size", batch_size):
                batch_size //= 2
            remedies.append(f"training.batch_size={batch_size}")
        trainers = resources.trainers
        if trainers and trainers.min > 1 and fits("resources", "trainers", trainers.model_copy(update={"min": 1})):
            remedies.append("resources.trainers.min=1")
        if layout.device and fits("resources", "device", "cpu"):
            remedies.append("resources.device=cpu")
        if layout.final_pass and replace(self, layerwise=False)._fits(nodes, workload_of):
            remedies.append("task.inference=sampled")
        if remedies:
            return f"It would fit with {', or with '.join(remedies)}."
        if any(node.least_budget > node.budget for node in layout.nodes):
            also = ", and raise resources.memory_per_node" if resources.memory_per_node else ""
            return f"No one setting makes it fit. Use larger nodes, or more with more graph.partitions{also}."
        return ""


def guessing(graph: Dimensions, partitions: int) -> WorkloadOf:
    """Return a `WorkloadOf` that estimates from the graph's dimensions, for use before there is a store."""

    def workload_of(spec: JobSpec, shards: int) -> Workload:
        seeds = 0 if spec.training.is_full_graph else spec.task.nodes_for(-(-spec.training.batch_size // shards))
        fan_outs: list[Sequence[FanOut]] = [
            list(map(list, zip(*each.values(), strict=True))) if isinstance(each, dict) else each
            for each in (spec.num_neighbors, spec.eval_num_neighbors)
        ]
        sampler = sampler_named(spec.training.sampling)
        if has_sums := expects_stored_sum(spec, graph):
            fan_outs = [without_last_hop(list(each)) for each in fan_outs]
        guess = replace(guess_workload(graph, partitions, seeds, fan_outs, sampler), shards=shards)
        return guess.with_stored_sum() if has_sums else guess

    return workload_of
