"""Decides whether a user's model may compute only the rows that the next layer needs, by checking that on trial."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from raygnn.jobs.trials.building import SparingMemory, is_large
from raygnn.jobs.trials.needed_rows import are_close, plan_for
from raygnn.jobs.trials.subgraphs import KeepingAll, TorchKeepingAll, trial_subgraph
from raygnn.models.batch import Batch
from raygnn.models.building import build_network
from raygnn.models.config import ModelConfig
from raygnn.models.dims import ModelDims
from raygnn.models.tracing.debugger import without_breakpoints
from raygnn.models.tracing.effects import without_effects
from raygnn.models.tracing.tracer import NotLayerwise, random_states
from raygnn.models.traits import Trimming, TrimPlan
from raygnn.models.user.errors import ModelError
from raygnn.models.user.network import UserNetwork
from raygnn.models.user.trimming.evaluation import Evaluation
from raygnn.models.user.trimming.program import Program
from raygnn.models.user.trimming.subgraph import Subgraph

_GRADIENT_TOLERANCE = 1e-3
_MOST_CHANGED = 2**16  # values of a parameter


def try_trimming(model_config: ModelConfig, dims: ModelDims, *, trains: bool) -> Trimming:
    """Build a copy of a user's model, and return its plans for evaluation and, if the job `trains`, for training."""
    network = cache(partial(_initialised, model_config, dims))

    def attempt(training: bool) -> tuple[TrimPlan | None, str | None]:
        try:
            with torch.set_grad_enabled(training):
                return without_breakpoints(lambda: _checked_plan(network().train(training))), None
        except NotLayerwise as reason:
            return None, str(reason)
        except Exception as error:
            last_line = error.last_line if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"
            return None, f"it fails on a trial subgraph, with {last_line.strip().splitlines()[0]}"

    evaluation, obstacle = attempt(False)
    if not (trains or (evaluation and evaluation.first_sum)):
        return Trimming(None, evaluation, obstacle)
    training, in_training = attempt(True)
    if evaluation and evaluation.first_sum != (training and training.first_sum):  # Predict as the model was trained.
        evaluation = replace(evaluation, first_sum=None)
    return Trimming(training, evaluation, in_training or obstacle) if trains else Trimming(None, evaluation)


def _initialised(model_config: ModelConfig, dims: ModelDims) -> UserNetwork:
    """Build the network and call it once, as a trainer does, which initialises lazy parameters."""
    with SparingMemory():
        network = build_network(model_config, dims, 0).cpu()
        assert isinstance(network, UserNetwork)
        with torch.no_grad():
            network.eval().run(network.trial_graph(torch.device("cpu")).whole(1))
    return network


def _checked_plan(network: UserNetwork) -> TrimPlan:
    """Return the plan for the network's mode. Raise `NotLayerwise` unless outputs and gradients stay the same.

    This changes the network's parameters.
    """
    program = Program(network.module, network.call, network.dims)
    _perturb(network.module)
    batches = [trial_subgraph(network.dims, network.call, number) for number in range(2)]
    buffers = {name: each.clone() for name, each in network.module.named_buffers()}
    with TorchKeepingAll():
        _check_effects(network, trial_subgraph(network.dims, network.call, 0))
        plan = plan_for(program, [Subgraph(each, network.call, network.dims) for each in batches])
        verdicts = [_compare(network, program, plan, each) for each in batches]
    # Statistics that a layer gathers would be of fewer rows, even if its output does not depend on them yet.
    if changed := [name for name, each in network.module.named_buffers() if not torch.equal(each, buffers[name])]:
        raise NotLayerwise(f"its forward changes self.{changed[0]}")
    outputs, gradients = zip(*verdicts, strict=True)
    # Rounding can move a value across a ReLU's kink, and so change one subgraph's gradient. A real change is in both.
    if not (all(outputs) and any(gradients)):
        raise NotLayerwise(f"its trace gives other {'gradients' if all(outputs) else 'outputs'} than its forward")
    return plan


@torch.no_grad()
def _perturb(module: nn.Module) -> None:
    """Change every parameter. Zeros would hide what they multiply, and a value that tracing froze shows as stale."""
    random = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        if not nn.parameter.is_lazy(parameter) and parameter.is_floating_point() and parameter.numel():
            values = torch.atleast_1d(parameter.data)
            rows = values[: 1 + _MOST_CHANGED // values[0].numel()]
            noise = (0.6 * torch.rand(rows.shape, generator=random) - 0.3).to(rows)
            rows.add_(noise * (rows if rows.abs().max() > 1e-3 else 1))


def _check_effects(network: UserNetwork, batch: Batch) -> None:
    """Watch a real call too, since a trace does not enter message-passing layers."""
    versions = {name: each._version for name, each in network.module.named_parameters()}
    with without_effects(network.module):
        args, kwargs = network.arguments(batch)
        states = random_states()
        network.module(*args, **kwargs)
    if random_states() != states:
        raise NotLayerwise("its forward draws random numbers other than by dropout")
    if changed := [name for name, each in network.module.named_parameters() if each._version != versions[name]]:
        raise NotLayerwise(f"its forward changes self.{changed[0]}")


def _compare(network: UserNetwork, program: Program, plan: TrimPlan, batch: Batch) -> tuple[bool, bool]:
    """Tell whether the trimmed model has the module's own outputs for the seeds, and whether it has its gradients."""
    evaluation = Evaluation(program, plan.needed, Subgraph(batch, network.call, network.dims), KeepingAll)
    inputs = [nodes.dense for nodes, width in zip(batch.nodes, network.dims.learned, strict=True) if width]
    learned = [each for each in network.module.parameters() if each.requires_grad and not nn.parameter.is_lazy(each)]
    learned = [each for each in learned if not is_large(each)] + [x.requires_grad_() for x in inputs]
    found = list(network.by_type(evaluation.run(), batch, hops=0).values())
    expected = list(network.untrimmed(batch).values())
    if not are_close(found, expected):
        return False, False
    if not (torch.is_grad_enabled() and learned):
        return True, True
    ours, theirs = _gradients(found, learned), _gradients(expected, learned)
    least = _GRADIENT_TOLERANCE * max(each.norm() for each in theirs)
    pairs = zip(ours, theirs, strict=True)
    return True, all((one - other).norm() <= _GRADIENT_TOLERANCE * (other.norm() + least) for one, other in pairs)


def _gradients(outputs: Sequence[Tensor], learned: Sequence[Tensor]) -> Any:
    random = torch.Generator().manual_seed(0)
    weights = [torch.randn(each.shape, generator=random).to(each) for each in outputs]
    return torch.autograd.grad(outputs, learned, weights, allow_unused=True, materialize_grads=True)
