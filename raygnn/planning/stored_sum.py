"""Decides whether a job takes its first layer's sum of features from a table, in place of sampling the last hop.

The decision follows from the job and its graph alone, since it changes the result.
"""

from dataclasses import replace

from raygnn.graph.format.dimensions import Dimensions
from raygnn.graph.format.manifest import Manifest
from raygnn.models.builtin.base import model_named
from raygnn.models.config import ModelConfig
from raygnn.sampling.schedule.steps import Schedule
from raygnn.spec.job import FanOuts, JobSpec


def obstacle_to_stored_sum(spec: JobSpec, manifest: Manifest, schedule: Schedule, model: ModelConfig) -> str | None:
    """Return why a last fan-out of -1 would not come from the stored sum, as a clause to follow "since", or None."""
    bias = schedule.sampler.for_edges(manifest.edge_types[0].columns).bias
    return _obstacle(spec, manifest.dimensions, _first_sum(schedule, model)) or bias


def with_stored_sum(schedule: Schedule, spec: JobSpec, manifest: Manifest, model: ModelConfig) -> Schedule:
    """Return the schedule with its `stored_sum` set, if the job asks for one and may have it."""
    if not _is_asked_for(spec) or obstacle_to_stored_sum(spec, manifest, schedule, model):
        return schedule
    return replace(schedule, stored_sum=_first_sum(schedule, model))


def expects_stored_sum(spec: JobSpec, graph: Dimensions) -> bool:
    """Predict `with_stored_sum` for a graph that has no store yet. A user's model is taken to have none."""
    first_sum = model_named(spec.model.name).first_sum if spec.model.name else None
    return _is_asked_for(spec) and _obstacle(spec, graph, first_sum) is None


def _first_sum(schedule: Schedule, model: ModelConfig) -> str | None:
    return model.first_sum(len(schedule.num_neighbors), trains=schedule.epochs > 0)


def _is_asked_for(spec: JobSpec) -> bool:
    in_use = _lists(spec.eval_num_neighbors) + (_lists(spec.num_neighbors) if spec.training.epochs else [])
    return any(hops[-1:] == [-1] and all(hops) for hops in in_use)


def _obstacle(spec: JobSpec, graph: Dimensions, first_sum: str | None) -> str | None:
    learned = (spec.model.learned_width(node_type, width) for node_type, _, width in graph.node_types)
    obstacles = {
        "training.stored_sum is false": not spec.training.stored_sum,
        "training.mode is full_graph": spec.training.is_full_graph,
        "the graph has several types": len(graph.node_types) > 1 or graph.edge_types > 1,
        "the edges have relations": graph.column_relations,
        "the edges have features": graph.edge_features,
        "the nodes have learned embeddings": any(learned),
        "the nodes have no features": not graph.features,
        "the features are sparse": graph.sparse,
        "a seed sees only the edges before its time": graph.timed,
        "the links that are predicted must be left out of it": spec.task.holds_out_edges,
        "a fan-out of 0 keeps some edges from the model": any(0 in hops for hops in _lists(spec.num_neighbors)),
        "the model needs more of its last hop than a plain sum of features, or is not trimmed": first_sum is None,
    }
    return next((reason for reason, is_there in obstacles.items() if is_there), None)


def _lists(fan_outs: FanOuts) -> list[list[int]]:
    """Return the fan-outs of a graph's only edge type. A list that names the type wins over the default."""
    if not isinstance(fan_outs, dict):
        return [fan_outs]
    return [hops for name, hops in fan_outs.items() if name != "default"] or [fan_outs["default"]]
