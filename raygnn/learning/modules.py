"""Builds a recipe's module, and moves its weights to and from safetensors."""

import importlib
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from raygnn.graph.manifest import Targets
from raygnn.learning.decoders import load_decoder
from raygnn.learning.networks import BuiltIn, Network, Typed
from raygnn.learning.recipe import TYPED_MODEL, Recipe
from raygnn.learning.user_errors import users_code
from raygnn.learning.user_models import copied, unpack
from raygnn.learning.users_network import Users
from raygnn.learning.wiring import Wiring
from raygnn.spec.errors import InputError

_DECODER = "decoder:"


def build_module(recipe: Recipe) -> nn.Module:
    if recipe.shipped is None:
        module, _, name = recipe.import_path.partition(":")  # of a built-in model, so no folder is searched
        return call_maker(getattr(importlib.import_module(module), name), recipe)
    with users_code():
        made = unpack(recipe.shipped)
    return call_maker(made, recipe)


def call_maker(make: Any, recipe: Recipe) -> nn.Module:
    """`make` is the class or function that the recipe names, or the module itself if it has no arguments."""
    with users_code():
        module = make if recipe.args is None else make(**_with_tuples(recipe.args))
    if not isinstance(module, nn.Module):
        raise InputError(f"model.import: {recipe.import_path} made a {type(module).__name__}, not a torch module")
    return module


def build_network(recipe: Recipe, wiring: Wiring, seed: int) -> Network:
    torch.default_generator.manual_seed(seed)
    module = build_module(recipe)
    if recipe.built_in is None:
        return Users(module, wiring, recipe.call)
    return Typed(module, wiring) if recipe.import_path == TYPED_MODEL else BuiltIn(recipe.built_in, module, wiring)


def load_saved(file: Path, make: Any, recipe: Recipe) -> nn.Module:
    """`make` is as for `call_maker`, and a module is copied."""
    with torch.random.fork_rng(devices=[]):
        module = copied(make).cpu() if recipe.args is None else call_maker(make, recipe)
    try:
        load_weights(module, split_weights(safetensors.torch.load_file(file))[0])
    except (RuntimeError, OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{file} does not load into {type(module).__name__}: {error}") from None
    return module.eval()


def load_saved_decoder(weights: bytes, targets: Targets, name: str, origin: str) -> nn.Module:
    try:
        return load_decoder(targets, name, split_weights(safetensors.torch.load(weights))[1])
    except RuntimeError as error:
        raise InputError(f"{origin} does not load into the task's decoder: {error}") from None


def copy_weights(module: nn.Module) -> dict[str, Tensor]:
    """Copy to the host, untying shared tensors, which safetensors refuses."""
    return {
        name: value.detach().to("cpu", copy=True).contiguous()
        for name, value in module.state_dict().items()
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    }


def load_weights(module: nn.Module, weights: dict[str, Tensor]) -> None:
    module.load_state_dict({**_not_saved(module), **weights})


def copy_all(module: nn.Module, decoder: nn.Module) -> dict[str, Tensor]:
    return copy_weights(module) | {f"{_DECODER}{name}": value for name, value in copy_weights(decoder).items()}


def load_all(module: nn.Module, decoder: nn.Module, weights: dict[str, Tensor]) -> None:
    for each, own in zip((module, decoder), split_weights(weights), strict=True):
        load_weights(each, own)


def split_weights(weights: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the module's, and the decoder's."""
    decoders = {name.removeprefix(_DECODER): value for name, value in weights.items() if name.startswith(_DECODER)}
    return {name: value for name, value in weights.items() if not name.startswith(_DECODER)}, decoders


def to_bytes(weights: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(weights)


def _not_saved(module: nn.Module) -> dict[str, Any]:
    state = module.state_dict().items()
    return {name: value for name, value in state if not isinstance(value, Tensor) or nn.parameter.is_lazy(value)}


def _with_tuples(args: dict[str, Any]) -> dict[str, Any]:
    """PyG's `metadata` has tuples, which JSON has made lists."""
    match args.get("metadata"):
        case [list(node_types), list(edge_types)]:
            return args | {"metadata": (node_types, list(map(tuple, edge_types)))}
    return args
