"""The update of a trainer's weights: clipping, the step's learning rate, and the optimiser with its state."""

import inspect
import json
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from raygnn.models.user.errors import users_code
from raygnn.models.user.shipping import unpack
from raygnn.spec.errors import InputError
from raygnn.spec.optimizer import OPTIMIZERS, OptimizerDescription
from raygnn.training.optimizer_settings import OptimizerSettings

_VALUES = "values/json"  # all of an optimiser's state that is no tensor, as the bytes of JSON


class Optimization:
    """Steps the `parameters` by their `grad`. The rate follows from the step's number, and so needs no state."""

    def __init__(
        self, parameters: Sequence[nn.Parameter], settings: OptimizerSettings, unreached: Sequence[nn.Parameter] = ()
    ) -> None:
        """The loss may not depend on those that are `unreached`. DDP then gives them zeros, where torch gives None."""
        self.parameters, self._settings = list(parameters), settings
        is_default = settings.optimizer.is_default
        self._unreached = () if is_default and not settings.weight_decay else unreached  # Zeros would change nothing.
        if not is_default and not any(each.numel() for each in parameters):
            raise InputError(
                "training.optimizer: this model learns only embeddings, which always use sparse Adam. Remove the key"
            )
        if settings.weight_decay and not any(each.numel() for each in parameters):
            raise InputError(
                "training.weight_decay: this model learns only embeddings. Set training.embedding_weight_decay instead"
            )
        self._optimizers = self._build([each for each in parameters if is_default or each.numel()])
        self._rates = [group.get("lr", settings.lr) for group in self._groups]

    def step(self, number: int) -> None:
        """Apply the step with this number, counting from 1."""
        for parameter in self._unreached:
            if parameter.grad is not None and not parameter.grad.any():
                parameter.grad = None  # Plain PyTorch applies no weight decay to an unused parameter.
        if self._settings.clip_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters, self._settings.clip_norm)
        with self._running_its_code():
            if self._settings.rates.varies:  # Otherwise an optimiser may set its own rate.
                for group, rate in zip(self._groups, self._rates, strict=True):
                    group["lr"] = rate * self._settings.rates.at(number)
            for optimizer in self._optimizers:
                optimizer.step()

    def state(self) -> dict[str, Tensor]:
        """Return the state as tensors named `INDEX/NAME`, which are not copies. The index counts the parameters."""
        tensors, values, groups, first = dict[str, Tensor](), dict[str, Any](), list[dict[str, Any]](), 0
        for optimizer in self._optimizers:
            saved = optimizer.state_dict()
            for at, entries in saved["state"].items():
                for name, value in entries.items():
                    (tensors if isinstance(value, Tensor) else values)[f"{first + at}/{name}"] = value
            groups += map(_plain_values, saved["param_groups"])
            first += _count_parameters(optimizer)
        if values or self._settings.own is not None:  # Some optimisers keep running figures in their groups.
            text = json.dumps({"state": values, "groups": groups})
            tensors[_VALUES] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        return tensors

    def load(self, tensors: dict[str, Tensor]) -> None:
        """Load what `state` returned. Nothing refers to `tensors` afterwards."""
        for optimizer in self._optimizers:
            optimizer.state.clear()  # First, so that there are never two states.
        rest = json.loads(tensors[_VALUES].numpy().tobytes()) if _VALUES in tensors else {"state": {}, "groups": []}
        entries, groups, first = dict[int, dict[str, Any]](), iter(rest["groups"]), 0
        for key, value in (rest["state"] | tensors).items():
            if key != _VALUES:
                at, _, name = key.partition("/")
                entries.setdefault(int(at), {})[name] = value.clone() if isinstance(value, Tensor) else value
        for optimizer in self._optimizers:
            saved, count = optimizer.state_dict(), _count_parameters(optimizer)
            saved["state"] = {at - first: each for at, each in entries.items() if first <= at < first + count}
            for group in saved["param_groups"]:
                now = _plain_values(group)
                group.update({name: value for name, value in next(groups, {}).items() if value != now.get(name)})
            with self._running_its_code():
                optimizer.load_state_dict(saved)
            first += count

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _running_its_code(self) -> AbstractContextManager[None]:
        return nullcontext() if self._settings.own is None else users_code("optimiser")

    def _build(self, parameters: list[nn.Parameter]) -> list[torch.optim.Optimizer]:
        settings, chosen = self._settings, self._settings.optimizer
        args = {name: tuple(value) if isinstance(value, list) else value for name, value in chosen.args.items()}
        if (known := chosen.description) is None:
            return [self._build_own(parameters, args)]
        if known.for_other_shapes is None:
            return [_from_torch(known, parameters, settings, args)]
        matrices, others = ([each for each in parameters if (each.dim() == 2) == wanted] for wanted in (True, False))
        parts = (known, matrices, args), (OPTIMIZERS[known.for_other_shapes], others, dict[str, Any]())
        return [_from_torch(kind, own, settings, given) for kind, own, given in parts if own]

    def _build_own(self, parameters: list[nn.Parameter], args: dict[str, Any]) -> torch.optim.Optimizer:
        settings = self._settings
        assert settings.own is not None
        decay = {"weight_decay": settings.weight_decay} if settings.weight_decay else {}
        with users_code("optimiser"):
            make = unpack(settings.own)
            if not decay and "weight_decay" in inspect.signature(make).parameters:
                decay = {"weight_decay": 0.0}  # Its default may be other than the job's 0.
            optimizer = make(parameters, lr=settings.lr, **decay, **args)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(
                f"training.optimizer: {settings.optimizer.import_path} made a {type(optimizer).__name__}. Name a "
                "subclass of torch.optim.Optimizer, or a function that returns one"
            )
        return optimizer


def _from_torch(
    known: OptimizerDescription, parameters: list[nn.Parameter], settings: OptimizerSettings, args: dict[str, Any]
) -> torch.optim.Optimizer:
    decay = {"weight_decay": settings.weight_decay} if known.has_weight_decay else {}
    make: type[torch.optim.Optimizer] = getattr(torch.optim, known.torch_name)
    return make([{"params": parameters}], **{"lr": settings.lr, **decay, **known.defaults, **args})


def _count_parameters(optimizer: torch.optim.Optimizer) -> int:
    return sum(len(group["params"]) for group in optimizer.param_groups)


def _plain_values(group: dict[str, Any]) -> dict[str, Any]:
    """Return those of a parameter group's settings that JSON can hold, as JSON gives them back."""
    values = {}
    for name in group.keys() - {"params"}:
        with suppress(TypeError):
            values[name] = json.loads(json.dumps(group[name]))
    return dict(sorted(values.items()))
