"""Builds a model from its `ModelConfig`, for training or with saved weights."""

from contextlib import nullcontext
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch_geometric.nn import Sequential

from raygnn.models.compilation import compiled_in_place
from raygnn.models.config import ModelConfig
from raygnn.models.dims import ModelDims
from raygnn.models.lightgcn import LightGCN
from raygnn.models.networks import (
    DeepNetwork,
    HeterogeneousNetwork,
    HomogeneousNetwork,
    LightGcnNetwork,
    MlpNetwork,
    Network,
)
from raygnn.models.user.errors import users_code
from raygnn.models.user.network import UserNetwork
from raygnn.models.user.shipping import copied, script_as_imported, unpack
from raygnn.models.weights import load_weights, split_weights
from raygnn.spec.errors import InputError


def build_module(model_config: ModelConfig) -> nn.Module:
    """Construct the torch module that `model_config` describes."""
    if model_config.pickled_code is None:
        return call_maker(resolve_name(model_config.import_path), model_config)  # built in, so no folder is searched
    with users_code():
        made = unpack(model_config.pickled_code)
    return call_maker(made, model_config)


def call_maker(make: Any, model_config: ModelConfig) -> nn.Module:
    """Call `make`, the model's class or factory function, with the config's arguments.

    If the config's `args` is None, `make` is already the module.
    """
    with users_code(), script_as_imported() if getattr(make, "__module__", None) == "__main__" else nullcontext():
        module = make if model_config.args is None else make(**_with_tuples(model_config.args))
    if not isinstance(module, nn.Module):
        raise InputError(f"model.import: {model_config.import_path} made a {type(module).__name__}, not a torch module")
    _mend_sequentials(module)
    return compiled_in_place(module)


def _mend_sequentials(module: nn.Module) -> None:
    """Give its own `forward` to each of PyG's `Sequential`s that would run another one's.

    PyG generates that method, and sets it on the class too. If it cannot import the file that built a later one, as
    for a file in a package, that one silently gets the class's.
    """
    for layer in module.modules():
        if (
            isinstance(layer, Sequential)
            and "forward" not in vars(layer)
            and "_Sequential_" in layer.forward.__module__
        ):
            layer._caller_module = "typing"
            layer._set_jittable_template()


def build_network(model_config: ModelConfig, dims: ModelDims, seed: int) -> Network:
    """Seed torch, construct the module, and wrap it in the `Network` that a trainer calls."""
    torch.default_generator.manual_seed(seed)
    module = build_module(model_config)
    if model_config.built_in is None:
        return UserNetwork(module, dims, model_config.call, model_config.trimming)
    if model_config.is_mlp:
        return MlpNetwork(module, dims)
    if (built_in := model_config.homogeneous) is None:
        return HeterogeneousNetwork(module, dims)
    if isinstance(module, LightGCN):
        return LightGcnNetwork(module, dims)
    return (DeepNetwork if model_config.is_deep else HomogeneousNetwork)(built_in, module, dims)


def load_saved(file: Path, make: Any, model_config: ModelConfig) -> nn.Module:
    """Return the model with the weights in `file`, in evaluation mode.

    `make` is as for `call_maker`. If it is a module, it is copied first.
    """
    with torch.random.fork_rng(devices=[]):
        module = call_maker(copied(make).cpu() if model_config.args is None else make, model_config)
    try:
        load_weights(module, split_weights(safetensors.torch.load_file(file))[0])
    except (RuntimeError, OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{file} does not load into {type(module).__name__}: {error}") from None
    return module.eval()


def _with_tuples(args: dict[str, Any]) -> dict[str, Any]:
    """Restore the tuples in PyG's `metadata` argument, which JSON has turned into lists."""
    match args.get("metadata"):
        case [list(node_types), list(edge_types)]:
            return args | {"metadata": (node_types, list(map(tuple, edge_types)))}
    return args
