"""Builds a recipe's module, and moves its weights to and from safetensors."""

import copy
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from raygnn.learning.networks import BuiltIn, Network, Users
from raygnn.learning.recipe import Recipe
from raygnn.learning.user_errors import users_code
from raygnn.learning.user_models import import_object, unpack
from raygnn.spec.errors import InputError


def build_module(recipe: Recipe, folders: tuple[Path, ...] = ()) -> nn.Module:
    made: Any = import_object(recipe.import_path, folders) if recipe.shipped is None else None
    with users_code():
        if recipe.shipped is not None:
            made = unpack(recipe.shipped)
        module = made if recipe.args is None else made(**recipe.args)
    if not isinstance(module, nn.Module):
        raise InputError(f"model.import: {recipe.import_path} made a {type(module).__name__}, not a torch module")
    return module


def build_network(recipe: Recipe, outputs: int, seed: int) -> Network:
    torch.manual_seed(seed)
    module = build_module(recipe)
    return Users(module, outputs) if recipe.built_in is None else BuiltIn(recipe.built_in, module)


def load_saved(file: Path, recipe: Recipe, like: nn.Module | None, folders: tuple[Path, ...]) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        module = build_module(recipe, folders) if like is None else copy.deepcopy(like).cpu()
    try:
        load_weights(module, safetensors.torch.load_file(file))
    except (RuntimeError, OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{file} does not load into {type(module).__name__}: {error}") from None
    return module.eval()


def copy_weights(module: nn.Module) -> dict[str, Tensor]:
    """Copy to the host, untying shared tensors, which safetensors refuses."""
    return {
        name: value.detach().to("cpu", copy=True).contiguous()
        for name, value in module.state_dict().items()
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    }


def load_weights(module: nn.Module, weights: dict[str, Tensor]) -> None:
    module.load_state_dict({**_not_saved(module), **weights})


def to_bytes(weights: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(weights)


def _not_saved(module: nn.Module) -> dict[str, Any]:
    state = module.state_dict().items()
    return {name: value for name, value in state if not isinstance(value, Tensor) or nn.parameter.is_lazy(value)}
