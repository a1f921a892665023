"""Decides whether a job predicts layer by layer or by sampling, from its spec, its store and its model."""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from raygnn.graph.format.manifest import Manifest
from raygnn.jobs.job import Job
from raygnn.models.builtin.base import model_named
from raygnn.models.config import ModelConfig
from raygnn.runs.folder.saved_model import SavedModel
from raygnn.spec.job import FanOuts
from raygnn.training.messages import TrainerSetup

_SAMPLING_KEYS = "training.eval_num_neighbors", "training.num_neighbors", "training.sampling"
_MOST_SHIFT = 0.1  # by how much sampling may raise a self loop's share of a node's edges


def ends_layerwise(job: Job, manifest: Manifest, say: Callable[[str], None]) -> bool:
    """Tell whether a training job's final predictions are layer-wise, and `say` why if it falls back to sampling."""
    spec = job.spec
    if spec.training.is_full_graph or spec.task.inference == "sampled" or manifest.is_timed or not spec.num_layers:
        return spec.training.is_full_graph
    setup = job.setup(manifest, 1)
    reason = _difference_in_sampling(setup) if spec.task.inference == "auto" else None
    if reason is None and setup.model_config.built_in is None:
        reason = _difference_in_model(job, setup)
    if reason is not None:
        say(f"Predicting by sampling, since {reason}.")
    return reason is None


def predicts_layerwise(
    job: Job,
    model: SavedModel,
    recorded: str | None,
    changed: Collection[str],
    embeddings: bool,
    say: Callable[[str], None],
) -> bool:
    """Tell whether a saved model predicts layer by layer.

    It keeps the method that its run `recorded`, unless the keys that the user has `changed` ask for another.
    """
    spec, reason = job.spec, None
    method = spec.task.inference if "task.inference" in changed and spec.task.inference != "auto" else None
    if (method or recorded) == "sampled" or model.trained.is_timed or not spec.num_layers:
        return False
    resampled = sorted(key for key in changed if key.startswith(_SAMPLING_KEYS))
    if method is None and resampled and _leaves_some_out(spec.eval_num_neighbors):
        reason = f"{resampled[0]} is given"
    elif job.module is not None:
        reason = _obstacle_in_saved(job, model, embeddings)
    if reason is not None:
        say(f"Predicting by sampling, since {reason}.")
    return reason is None


def _leaves_some_out(fan_outs: FanOuts) -> bool:
    return any(max(hops) >= 0 for hops in (fan_outs.values() if isinstance(fan_outs, dict) else [fan_outs]))


def _difference_in_sampling(setup: TrainerSetup) -> str | None:
    """Return why the model would see other inputs with all neighbours than in its training samples, or None."""
    fan_outs, built_in = _fan_outs(setup), setup.model_config.homogeneous
    cut = [kind.columns for kind, hops in zip(setup.manifest.edge_types, fan_outs.T, strict=True) if hops.max() >= 0]
    if (fan_outs == 0).any():
        return "a fan-out of 0 keeps some edges from the model"
    for columns in cut:
        if bias := setup.schedule.sampler.for_edges(columns).bias:
            return bias
    name = setup.model_config.built_in
    if any(columns.relations for columns in cut) and _may_add_up_relations(setup.model_config):
        return f"{name or 'the model'} would meet more relations among all of a node's neighbours than in a sample"
    if _attends_across_cut_types(setup):
        return f"{name} attends to all edge types at once, and a sample has them in other proportions than the graph"
    if built_in is not None and built_in.grows_with_neighbours and cut:
        return f"{name}'s outputs would be larger with all neighbours than in training"
    if built_in is not None and built_in.attends_to_self_loop and _loops_matter(setup):
        return f"{name}'s self loop counts for much more in so small a sample than among all neighbours"
    return None


def _may_add_up_relations(config: ModelConfig) -> bool:
    if config.built_in is None:
        return config.call is not None and "edge_type" in config.call.parts
    convolution = model_named(config.built_in).heterogeneous
    return convolution is not None and convolution.adds_up_relations


def _attends_across_cut_types(setup: TrainerSetup) -> bool:
    """Tell whether a built-in model has one softmax over several edge types, of which a fan-out limits some."""
    name, targets = setup.model_config.built_in, [kind.target_type for kind in setup.manifest.edge_types]
    convolution = model_named(name).heterogeneous if name else None
    if convolution is None or not convolution.attends_across_types:
        return False
    return any(
        targets.count(each) > 1 and hops.max() >= 0 for each, hops in zip(targets, _fan_outs(setup).T, strict=True)
    )


def _difference_in_model(job: Job, setup: TrainerSetup) -> str | None:
    """Return why a user's model cannot predict layer by layer, or would predict differently that way, or None."""
    from raygnn.fullgraph.sample_size import dependence_on_sample
    from raygnn.jobs.trials.building import SparingMemory
    from raygnn.models.building import build_network
    from raygnn.models.user.errors import ModelError
    from raygnn.models.user.network import UserNetwork
    from raygnn.training.loop.replayed import obstacle_to_layers

    traits, fan_outs, is_auto = job.traits(setup.manifest), _fan_outs(setup), job.spec.task.inference == "auto"
    if traits is None or not traits.runs:
        return "the model cannot be tried out on the driver's CPU" if is_auto else None

    def find() -> str | None:
        with SparingMemory():
            network = build_network(setup.model_config, setup.dims, setup.schedule.seed).cpu()
        assert isinstance(network, UserNetwork)
        if (reason := obstacle_to_layers(network, embeddings=False)) or not is_auto:
            return reason
        is_cut = [hops.max() >= 0 for hops in fan_outs.T]
        try:
            return dependence_on_sample(network, len(fan_outs), is_cut, loops_matter=_loops_matter(setup))
        except ModelError:
            return "the model fails on a trial graph whose edges are repeated or left out"

    return job.tried("layers", find)


def _obstacle_in_saved(job: Job, model: SavedModel, embeddings: bool) -> str | None:
    from raygnn.models.user.network import UserNetwork
    from raygnn.training.loop.replayed import obstacle_to_layers

    network = UserNetwork(job.module, model.dims, job.traits_on(model.dims).call)
    return job.tried("layers", partial(obstacle_to_layers, network, embeddings=embeddings))


def _loops_matter(setup: TrainerSetup) -> bool:
    """Tell whether a seed's self loop is a much larger share of its sample than of its edges, on average."""
    manifest, shifts = setup.manifest, []
    for kind, fan_out in zip(manifest.edge_types, _fan_outs(setup)[0], strict=True):
        degree = sum(kind.counts) / max(1, manifest.node_types[kind.target_type].count)
        shifts.append(1 / (1 + fan_out) - 1 / (1 + degree) if fan_out >= 0 else 0)
    return max(shifts) > _MOST_SHIFT


def _fan_outs(setup: TrainerSetup) -> np.ndarray:
    """Return the training fan-outs, with a row for each hop and a column for each edge type."""
    types = len(setup.manifest.edge_types)
    return np.array([np.broadcast_to(hop, types) for hop in setup.schedule.num_neighbors])
