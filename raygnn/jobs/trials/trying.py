"""Runs a user's model on the trial graph, to find how its `forward` is called and what its `ModelTraits` are."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from raygnn.jobs.trials import inputs, mistakes, reach
from raygnn.jobs.trials.building import SparingMemory, replace_zeros
from raygnn.jobs.trials.distributed import try_with_and_without_group
from raygnn.models.building import build_module
from raygnn.models.config import ModelConfig
from raygnn.models.dims import ModelDims
from raygnn.models.traits import Call, ModelTraits
from raygnn.models.user.calling import variants
from raygnn.models.user.errors import ModelError
from raygnn.models.user.network import UserNetwork, autograd_leaves, count_hops
from raygnn.spec.errors import InputError
from raygnn.tasks.heads import build_head
from raygnn.tasks.objective import Objective

_CPU = torch.device("cpu")
_LOSS_ROWS = 16
_PROBABILITIES = {"SoftmaxBackward0": "softmax", "SigmoidBackward0": "sigmoid"}


@dataclass(frozen=True)
class _Failure:
    """A way of calling the model that raised an error."""

    network: UserNetwork
    error: ModelError | InputError
    layers: int
    """How many calls of submodules had finished before the error."""


def try_model(
    config_for: Callable[[bool], ModelConfig], dims: ModelDims, calls_of: Callable[..., list[Call]], *, trains: bool
) -> ModelTraits:
    """Return the traits of a user's model.

    `config_for(by_type)` returns the model's configuration, for inputs that are dicts by type or plain tensors.
    `calls_of` is `possible_calls` with the job's settings. A model that fails here for no known reason is not refused,
    since it may need a trainer's GPU or files.
    """
    traits, called = try_with_and_without_group("model", partial(_try_calls, config_for, dims, calls_of, trains))
    return replace(traits, distributed_call=called or traits.distributed_call)


def try_loss(objective: Objective) -> ModelTraits:
    """Return the traits of a user's loss. It mixes seeds if a batch's loss is not the sum of its parts' losses."""
    out = torch.randn(_LOSS_ROWS, objective.task.output_width, generator=torch.Generator().manual_seed(0))
    labels = objective.task.example_labels(out)

    def mixes() -> bool:
        with suppress(ModelError, InputError):
            task = build_head(objective, [out.shape[1]])
            whole, *parts = (task.loss(out[rows], labels[rows]) for rows in (slice(None), slice(5), slice(5, None)))
            return not torch.allclose(whole, parts[0] + parts[1], rtol=1e-4, equal_nan=True)
        return False

    mixes_seeds, called = try_with_and_without_group("task.loss", mixes)
    return ModelTraits(mixes_seeds=mixes_seeds, distributed_call=called)


def _try_calls(
    config_for: Callable[[bool], ModelConfig], dims: ModelDims, calls_of: Callable[..., list[Call]], trains: bool
) -> ModelTraits:
    """Try each way to call the model, and return the traits with the first that works.

    If none does, keep the one that got furthest, so that a trainer shows the error that matters.
    """
    failed: list[_Failure] = []
    refusal = None
    for by_type in [True] * dims.is_named + [False] * (len(set(dims.widths)) == 1):
        torch.default_generator.manual_seed(0)
        try:
            with SparingMemory():
                module = build_module(model_config := config_for(by_type)).cpu()
            calls = calls_of(module, dims, by_type=by_type)
        except ModelError:
            continue
        except InputError as error:
            refusal = error
            continue
        for call in (each for plain in calls for each in variants(plain, dims)):
            network = UserNetwork(module, dims, call)
            if (failure := _failure_of(network)) is None:
                return _in_training(network, model_config, _measure(network)) if trains else _measure(network)
            failed.append(failure)
    if not failed:
        if refusal is not None:
            raise refusal
        return ModelTraits()
    furthest = max(failed, key=lambda each: each.layers)
    if isinstance(furthest.error, InputError):
        raise furthest.error
    mistakes.explain_failure(furthest.network, furthest.error)
    return _traits_from_layers(furthest.network.module, furthest.network.call)


def _failure_of(network: UserNetwork) -> _Failure | None:
    done: list[None] = []
    with ExitStack() as hooks, torch.no_grad(), SparingMemory():
        for layer in network.module.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(lambda *_: done.append(None)))
        try:
            network.eval().run(network.trial_graph(_CPU).whole(1))
        except (ModelError, InputError) as error:
            return _Failure(network, error, len(done))
    return None


def _traits_from_layers(module: nn.Module, call: Call) -> ModelTraits:
    """Guess the traits from the model's submodules, without running it."""
    is_synchronised = any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules())
    return ModelTraits(
        call,
        hops=min(count_hops(module), reach.MOST_HOPS),
        mixes_seeds=reach.has_batch_norm(module),
        uses_weights="edge_weight" in call.parts,
        distributed_call="torch.nn.SyncBatchNorm" if is_synchronised else None,
    )


def _measure(network: UserNetwork) -> ModelTraits:
    counted = _traits_from_layers(network.module, network.call)
    replace_zeros(network.module)
    hops, uses_weights = reach.measure_hops(network), inputs.uses_weights(network)
    return replace(
        counted,
        runs=True,
        hops=hops or counted.hops,
        is_cut_off=hops == 0 and counted.hops > 0,
        uses_weights=uses_weights,
        is_linear_in_weights=uses_weights and inputs.is_linear_in_weights(network),
        uses_edge_features=inputs.uses_edge_features(network),
        lookups=inputs.find_lookups(network),
    )


def _in_training(network: UserNetwork, model_config: ModelConfig, traits: ModelTraits) -> ModelTraits:
    """Add the traits that matter only to a job that trains."""
    traits = replace(traits, needs_whole_graph=mistakes.need_of_whole_graph(network))
    network.train()
    network.module.training = _has_training_branch_to_try(network.module, model_config)
    traits = replace(traits, mixes_seeds=reach.mixes_nodes(network))
    with suppress(ModelError, InputError):
        outputs = list(network.run(network.trial_graph(_CPU).whole(1)).values())
        reached = set().union(*map(autograd_leaves, outputs))
        unreached = frozenset(name for name, each in network.module.named_parameters() if each not in reached)
        return replace(traits, unreached=unreached, ends_in=_PROBABILITIES.get(type(outputs[0].grad_fn).__name__))
    return traits


def _has_training_branch_to_try(module: nn.Module, model_config: ModelConfig) -> bool:
    """Tell whether the outermost module should be in training mode for the trial.

    In that mode its `forward` may log, count steps or stop at a breakpoint. So it is used only if the module has
    buffers of its own, or the user's code mentions `torch.distributed`.
    """
    assert model_config.pickled_code is not None
    return any(True for _ in module.buffers(recurse=False)) or model_config.pickled_code.mentions("distributed")
