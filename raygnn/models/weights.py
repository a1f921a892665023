"""Copy a module's weights to and from safetensors."""

from typing import Any

import safetensors.torch
from torch import Tensor, nn

from raygnn.models.compilation import with_plain_names

_DECODER = "decoder:"


def copy_weights(module: nn.Module) -> dict[str, Tensor]:
    """Copy a module's state to the CPU. Tied tensors become separate copies, since safetensors refuses shared ones."""
    return _on_cpu(_saved(module))


def load_weights(module: nn.Module, weights: dict[str, Tensor]) -> None:
    """Load what `copy_weights` returned. State that it skips, such as lazy parameters, stays as it is."""
    module.load_state_dict({**_not_saved(module), **with_plain_names(weights)})


def weights_of(module: nn.Module, decoder: nn.Module) -> dict[str, Tensor]:
    """Return the weights of a model and of its task's decoder in one dict, without copying them."""
    return _saved(module) | {f"{_DECODER}{name}": value for name, value in _saved(decoder).items()}


def copy_all(module: nn.Module, decoder: nn.Module) -> dict[str, Tensor]:
    """Copy `weights_of` them to the CPU."""
    return _on_cpu(weights_of(module, decoder))


def load_all(module: nn.Module, decoder: nn.Module, weights: dict[str, Tensor]) -> None:
    for each, own in zip((module, decoder), split_weights(weights), strict=True):
        load_weights(each, own)


def split_weights(weights: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Split what `copy_all` returned into the model's weights and the decoder's."""
    decoders = {name.removeprefix(_DECODER): value for name, value in weights.items() if name.startswith(_DECODER)}
    return {name: value for name, value in weights.items() if not name.startswith(_DECODER)}, decoders


def to_bytes(weights: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(weights)


def _on_cpu(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True).contiguous() for name, value in weights.items()}


def _saved(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: value.detach()
        for name, value in module.state_dict().items()
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    }


def _not_saved(module: nn.Module) -> dict[str, Any]:
    state = module.state_dict().items()
    return {name: value for name, value in state if not isinstance(value, Tensor) or nn.parameter.is_lazy(value)}
