"""Tries a user's optimiser on a few small weights, to refuse one that would train or resume wrongly."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from raygnn.models.user.errors import ModelError
from raygnn.sampling.schedule.learning_rate import RateSchedule
from raygnn.spec.errors import InputError
from raygnn.training.loop.optimization import Optimization
from raygnn.training.optimizer_settings import OptimizerSettings

_SHAPES = (4, 3), (3,)
_STEPS = 12  # before the state is saved, and again after it. Some optimisers do more every few steps.


def try_optimizer(make: Any, settings: OptimizerSettings) -> None:
    """Raise an `InputError` unless `make`, which `settings` imports, gives an optimiser that raygnn can use."""
    path = settings.optimizer.import_path
    _check_arguments(make, settings)
    try:
        problem = _find_problem(replace(settings, clip_norm=None))
    except ModelError as error:
        raise InputError(
            f"training.optimizer: {path} raised {error.last_line.strip().rstrip('.')}. It must step on the dense "
            "gradients of matrices and vectors, with no closure. Check its args, or choose another"
        ) from None
    if problem is not None:
        raise InputError(f"training.optimizer: {path} {problem}")


def _check_arguments(make: Any, settings: OptimizerSettings) -> None:
    path, args = settings.optimizer.import_path, settings.optimizer.args
    if not callable(make):
        raise InputError(f"training.optimizer: {path} is a {type(make).__name__}. Name a class or a function")
    signature = inspect.signature(make)
    decay = {"weight_decay": settings.weight_decay} if settings.weight_decay else {}
    for key, given in (("optimizer.args", args), ("weight_decay", args | decay)):
        try:
            signature.bind([], lr=1, **given)
        except TypeError as error:
            raise InputError(
                f"training.{key}: {error}. {path} takes {', '.join(signature.parameters) or 'no arguments'}, and "
                "raygnn gives it the parameters and lr"
            ) from None


def _find_problem(settings: OptimizerSettings) -> str | None:
    """Train with and without an interruption, and with another rate. Return what is wrong, after the name."""
    first = _start(settings)
    _train(first, 0)
    resumed = _start(settings, first.parameters)
    try:
        resumed.load(first.state())
    except (TypeError, AttributeError, ValueError):
        return "has a state that cannot be saved. Keep only tensors, numbers, text and None in each parameter's"
    _train(first, _STEPS)
    _train(resumed, _STEPS)
    if not _are_equal(first, resumed):
        return (
            "takes other steps after its state has been saved and loaded, so trainers would drift apart. Keep all of "
            "its state in self.state or in its groups, and draw no random numbers"
        )
    if settings.rates.varies:
        slow, slower = (_start(replace(settings, rates=RateSchedule("step", 0, 1, each))) for each in (0.9, 0.5))
        _train(slow, 0)
        _train(slower, 0)
        if _are_equal(slow, slower):
            return "ignores changes of its groups' lr. Remove training.lr_schedule and training.warmup_steps"
    return None


def _start(settings: OptimizerSettings, weights: list[nn.Parameter] | None = None) -> Optimization:
    values = [torch.full(shape, 0.5) for shape in _SHAPES] if weights is None else weights
    return Optimization([nn.Parameter(each.detach().clone()) for each in values], settings)


def _train(optimization: Optimization, done: int) -> None:
    for step in range(done + 1, done + _STEPS + 1):
        generator = torch.Generator().manual_seed(step)
        for parameter in optimization.parameters:
            parameter.grad = torch.randn(parameter.shape, generator=generator) + 0.5
        optimization.step(step)


def _are_equal(one: Optimization, other: Optimization) -> bool:
    pairs = zip(one.parameters, other.parameters, strict=True)
    return all(torch.allclose(ours, theirs, rtol=0, atol=0, equal_nan=True) for ours, theirs in pairs)
