"""Decides whether a job's model gets a trial of its memory, and where that runs. This module needs no torch."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import raygnn
from raygnn.jobs.job import Job
from raygnn.jobs.trials.memory.request import TrialFailed, TrialFeatures, TrialRequest, TrialSeeds, run_apart
from raygnn.models.dims import ModelDims
from raygnn.planning.memory.model import ModelSize, ModelTrial
from raygnn.planning.memory.workload import ShardShape, Workload
from raygnn.runs.measurements import Measurements
from raygnn.spec.errors import InputError, RunError
from raygnn.spec.graph import NODE_TYPE
from raygnn.spec.job import JobSpec
from raygnn.storage import fingerprints
from raygnn.training.messages import TrainerSetup

RequestFor = Callable[[Workload, bool], TrialRequest]
"""Returns the request for a workload, on GPUs or not."""
_SIMILAR = 1.1  # Shapes that are within this factor in every hop share a trial.


class ModelTrials:
    """Runs one trial for a job, or finds an earlier one in the cache. The planner scales it to other batch sizes."""

    def __init__(
        self,
        job: Job,
        spec: JobSpec,
        request_for: RequestFor,
        cache: Measurements[ModelTrial],
        say: Callable[[str], None],
    ) -> None:
        self._job, self._spec, self._request_for, self._cache, self._say = job, spec, request_for, cache, say
        self._found: dict[bool, ModelTrial | None] = {}

    def get(self, workload: Workload, on_gpus: bool) -> ModelTrial | None:
        """Return the trial, or None if the model is too small to need one or cannot be run here."""
        if on_gpus not in self._found:
            try:
                self._found[on_gpus] = self._find(workload, on_gpus)
            except TrialFailed as reason:
                self._say(f"The memory of the model's steps is only estimated, since {reason}.")
                self._found[on_gpus] = None
        return self._found[on_gpus]

    def _find(self, workload: Workload, on_gpus: bool) -> ModelTrial | None:
        if self._job.user_model is None and not ModelSize.of(self._spec, workload.graph).needs_trial(workload):
            return None
        request = self._with_needed_steps(self._request_for(workload, on_gpus))
        if self._job.user_model is not None:  # Its code does not tell how large it is, so it is not cached.
            return self._job.tried(f"memory {on_gpus}", partial(_run_here, request))
        seeds = request.seeds and replace(request.seeds, objective=replace(request.seeds.objective, own_loss=None))
        request, config = replace(request, seeds=seeds), request.model_config
        head = seeds and (seeds.objective.name, seeds.objective.decoder, *seeds.of_negatives)
        modes = request.precision, on_gpus, request.embeddings, bool(request.training), bool(request.evaluation)
        key = fingerprints.of_value([raygnn.__version__, config, request.dims, request.features, head, modes])
        if (trial := self._cache.get(key)) is None or not _covers(trial, request):
            has_torch = "torch" in sys.modules or self._spec.resources.executor == "local"
            trial = _run_here(request) if has_torch else run_apart(request, self._spec.resources.start_timeout_s)
            self._cache.put(key, trial)
        return trial

    def _with_needed_steps(self, request: TrialRequest) -> TrialRequest:
        training = self._spec.training
        assert request.training and request.evaluation
        if training.is_full_graph:
            return replace(request, training=None, evaluation=None, hops=len(request.training.edges))
        if not training.epochs:
            return replace(request, training=None)
        return request if request.evaluation.times(request.training) > _SIMILAR else replace(request, evaluation=None)


def request_for_store(setup_for: Callable[[int], TrainerSetup], workload: Workload, on_gpus: bool) -> TrialRequest:
    """`setup_for` returns the trainers' setup for a number of shards."""
    setup = setup_for(workload.shards)
    schedule, types = setup.schedule, setup.manifest.node_types
    count = -(-min(schedule.batch_size, schedule.sizes["train"]) // schedule.shards)
    negatives = (schedule.uniform_negatives + schedule.hard_negatives) * setup.manifest.targets.holds_out_edges
    features = [
        TrialFeatures(x.dtype, -(-x.entries // max(1, nodes)) if x.layout == "sparse" else None)
        for x, nodes in ((each.features, each.count) for each in types)
    ]
    return TrialRequest(
        setup.model_config,
        setup.dims,
        features,
        workload.training,
        workload.evaluation,
        setup.precision,
        on_gpus,
        workload.sum_bytes > 0,
        TrialSeeds(
            setup.objective,
            count,
            negatives,
            schedule.in_shard_negatives,
            schedule.shared_negatives,
            schedule.group_size,
            schedule.corrupts_sources,
        ),
        setup.needs_weighted_degrees and any(setup.dims.edge_weights),
        setup.embeddings,
    )


def request_for_dimensions(job: Job, workload: Workload, on_gpus: bool) -> TrialRequest:
    """Return the request for a homogeneous graph that does not exist."""
    graph, spec = workload.graph, job.spec
    learned = spec.model.learned_width(NODE_TYPE, graph.features)
    outputs = None if spec.task.on_edges else graph.classes
    dims = replace(ModelDims.plain(), features=[graph.features], learned=[learned], outputs=outputs)
    try:
        config = job.model_config_for(dims)
    except (InputError, RunError) as error:
        raise TrialFailed(f"it cannot be built for a graph of these dimensions ({error})") from None
    x = TrialFeatures({"fp16": "float16", "bf16": "bfloat16"}.get(spec.graph.feature_dtype, "float32"))
    shapes = workload.training, workload.evaluation
    return TrialRequest(config, dims, [x], *shapes, spec.training.precision, on_gpus, workload.sum_bytes > 0)


def _run_here(request: TrialRequest) -> ModelTrial:
    from raygnn.jobs.trials.memory.step import measure
    from raygnn.runtime.local.callers_state import borrowed

    with borrowed("cpu"):
        return measure(request)


def _covers(trial: ModelTrial, request: TrialRequest) -> bool:
    """Tell whether an earlier trial was made on shards like those of `request`."""

    def is_similar(one: ShardShape, other: ShardShape) -> bool:
        return max(one.times(other), other.times(one)) <= _SIMILAR

    steps = (trial.training, request.training), (trial.evaluation, request.evaluation)
    return all(is_similar(step.shape, shape) for step, shape in steps if step and shape)
