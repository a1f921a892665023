"""A trainer's state as named tensors, for a checkpoint or for a trainer that joins a running job."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from raygnn.models.compilation import with_plain_names
from raygnn.models.weights import load_all, weights_of
from raygnn.spec.errors import InputError
from raygnn.tasks.metrics import MetricState
from raygnn.training.loop.optimization import Optimization
from raygnn.training.messages import TrainerProgress


@dataclass(frozen=True)
class TrainerState:
    """A trainer's state apart from its model and its optimiser: its progress, and the best epoch's weights."""

    progress: TrainerProgress
    best: dict[str, Tensor]
    best_epoch: int


def tensors_of(
    module: nn.Module, decoder: nn.Module, optimizer: Optimization, state: TrainerState
) -> dict[str, Tensor]:
    """Return the model, the decoder, the optimiser's state and `state` as named tensors, which are not copies."""
    sections = {
        "model": weights_of(module, decoder),
        "best": state.best,
        "optimizer": optimizer.state(),
        "progress": {
            "steps": torch.tensor(state.progress.steps),
            "best_epoch": torch.tensor(state.best_epoch),
            "recent": torch.tensor([(each.seeds, each.loss) for each in state.progress.recent], dtype=torch.float64),
        },
    }
    return {f"{part}/{name}": value for part, each in sections.items() for name, value in each.items()}


def load(tensors: dict[str, Tensor], module: nn.Module, decoder: nn.Module, optimizer: Optimization) -> TrainerState:
    """Load the model and the optimiser in place, and return the rest. Nothing refers to `tensors` afterwards."""
    sections = _by_prefix(tensors)
    try:
        load_all(module, decoder, sections["model"])
    except RuntimeError as error:
        raise InputError(
            f"model: {type(module).__name__} does not take the weights of its checkpoint, or of another trainer. It "
            f"must be built the same way every time, and on every node. {error}"
        ) from None
    optimizer.load(sections["optimizer"])
    progress = sections["progress"]
    recent = [MetricState(int(seeds), loss) for seeds, loss in progress["recent"].tolist()]
    best = _copies(with_plain_names(sections["best"]))
    return TrainerState(TrainerProgress(int(progress["steps"]), recent), best, int(progress["best_epoch"]))


def _copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in tensors.items()}


def _by_prefix(tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        prefix, _, name = key.partition("/")
        groups[prefix][name] = value
    return groups
