"""Connect a job to the planner: its workload, a trial of its model, and what earlier runs of that model measured."""

from collections.abc import Callable
from dataclasses import replace

import raygnn
from raygnn.fullgraph.hybrid.costs import Costs
from raygnn.graph.format.dimensions import Dimensions
from raygnn.graph.format.manifest import Manifest
from raygnn.jobs.job import Job
from raygnn.jobs.model_memory import ModelTrials, RequestFor
from raygnn.planning.memory.estimates import TrainerMeasurement
from raygnn.planning.memory.model import ModelTrial
from raygnn.planning.memory.workload import Workload, measure_workload
from raygnn.planning.placement.planner import Planner, WorkloadOf
from raygnn.runs.measurements import Measurements
from raygnn.sampling.schedule.steps import Schedule, without_last_hop
from raygnn.spec.job import JobSpec
from raygnn.storage import fingerprints
from raygnn.storage.cache_folder import cache_folder
from raygnn.storage.folders import Location


class JobPlanning:
    """A job's `Planner`, together with the cache of what earlier runs of its model measured."""

    def __init__(self, job: Job, spec: JobSpec) -> None:
        """`spec` is the job's spec after `Backend.limit` has adapted it to the executor."""
        self._job, self._spec = job, spec
        self._code = job.user_model and job.user_model.code_fingerprint()
        folder = job.measurements or cache_folder() / "measurements"
        self._measurements = Measurements(folder, TrainerMeasurement)
        self._costs = Measurements(folder / "costs", Costs)
        self._trials = Measurements(folder / "trials", ModelTrial)
        self.planner = Planner(spec, self.measured)

    def with_trial(self, request_for: RequestFor, say: Callable[[str], None]) -> Planner:
        """Return the planner that measures the model's memory, when it first needs to know."""
        return replace(self.planner, trial=ModelTrials(self._job, self._spec, request_for, self._trials, say).get)

    def measured(self, graph: Dimensions, on_gpus: bool) -> TrainerMeasurement | None:
        return self._measurements.get(self._key(graph, on_gpus))

    def record(self, graph: Dimensions, on_gpus: bool, measured: TrainerMeasurement) -> None:
        self._measurements.put(self._key(graph, on_gpus), measured)

    def measured_costs(self, graph: Dimensions, on_gpus: bool) -> Costs | None:
        """Return the costs that the last `full_graph` run of this model measured."""
        return self._costs.get(self._key(graph, on_gpus))

    def record_costs(self, graph: Dimensions, on_gpus: bool, costs: Costs) -> None:
        self._costs.put(self._key(graph, on_gpus), costs)

    def _key(self, graph: Dimensions, on_gpus: bool) -> str:
        """Return the cache key. Sizes are rounded to powers of two, so a graph that grows a little keeps its key."""
        spec = self._spec
        sizes = (
            graph.nodes.bit_length(),
            graph.edges.bit_length(),
            graph.features,
            graph.classes,
            graph.sparse,
            graph.edge_types + graph.column_relations,
            graph.edge_features,
        )
        layers = repr(self._job.module)  # Objects of one class may differ in size.
        model = spec.to_dict()["model"], layers, self._code, spec.num_layers, spec.task.name
        return fingerprints.of_value(
            [raygnn.__version__, model, sizes, on_gpus, spec.training.mode, spec.training.epochs > 0]
        )


def workload_from_store(
    store: Location, manifest: Manifest, *, layerwise: bool = True, context: int | None = None, has_sums: bool = False
) -> WorkloadOf:
    """Return a function that measures a job's workload on this store, and caches it by batch size and shards.

    `context` is a saved model's `Schedule.context`. `has_sums` says that the job has a stored sum.
    """
    known: dict[tuple[int, int], Workload] = {}

    def workload_of(spec: JobSpec, shards: int) -> Workload:
        key = spec.training.batch_size, shards
        if key not in known:
            schedule = Schedule.of(spec, manifest, shards)
            schedule = schedule if context is None else replace(schedule, context=context)
            if has_sums:
                hops = map(without_last_hop, (schedule.num_neighbors, schedule.eval_num_neighbors))
                schedule = replace(schedule, num_neighbors=next(hops), eval_num_neighbors=next(hops))
            found = measure_workload(
                store, manifest, schedule, samples=not spec.training.is_full_graph, layerwise=layerwise
            )
            known[key] = found.with_stored_sum() if has_sums else found
        return known[key]

    return workload_of
