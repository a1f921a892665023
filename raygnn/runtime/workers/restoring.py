"""Returns a trainer's process to the state that it had before it built a model."""

import gc
import os
import random
import sys
import weakref
from pathlib import Path
from types import FunctionType

import numpy as np
import torch
from torch_geometric.nn import Sequential

from raygnn.models.code import importing
from raygnn.models.code.definitions import is_generated, is_user_module
from raygnn.training.data import devices
from raygnn.training.precision import MATMUL_BACKENDS


class ProcessState:
    """A snapshot of the process-wide state that a model's code can change."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._modules, self._settings = device, set(sys.modules), _torch_settings()
        self._environment, self._path, self._folder = dict(os.environ), list(sys.path), Path.cwd()
        self._forward = Sequential.forward  # Each new object puts its own on the class, and with it its caller's code.

    def restore(self) -> str | None:
        """Undo what a run has changed, once its trainer is gone. Return what could not be undone, if anything.

        A library can be patched in too many ways to undo. But a patch or a hook keeps one of the user's functions
        alive, and so is noticed.
        """
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update(self._environment)
        os.chdir(self._folder)
        sys.path[:] = self._path
        Sequential.forward = self._forward
        random.seed()
        np.random.seed()
        functions = self._unload_users_code()
        devices.reset(self._device)
        if changed := [name for name, value in _torch_settings().items() if value != self._settings[name]]:
            return f"the model's code has changed {changed[0]}"
        if alive := [function for each in functions if (function := each()) is not None]:
            return f"a library still refers to {alive[0].__qualname__} of the model's code"
        return None

    def _unload_users_code(self) -> "list[weakref.ref[FunctionType]]":
        """Remove the user's modules, and those that PyG generated for them. Return references to their functions."""
        new = sys.modules.keys() - self._modules
        own = {name for name in new if is_user_module(name)}
        names, script = own | {"__main__"}, vars(sys.modules["__main__"])
        functions = [
            weakref.ref(each)
            for each in gc.get_objects()
            if type(each) is FunctionType
            and each.__globals__ is not script
            and each.__globals__.get("__name__") in names
        ]
        for name in own | set(filter(is_generated, new)):
            del sys.modules[name]
        importing.stop_serving()
        return functions


def _torch_settings() -> dict[str, object]:
    backends = torch.backends
    return {
        "torch's default dtype": torch.get_default_dtype(),
        "torch's default device": torch.get_default_device(),
        "torch's use of deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "torch's detection of anomalies": torch.is_anomaly_enabled(),
        "torch's gradient mode": torch.is_grad_enabled(),
        "the precision of float32 products": [backend.fp32_precision for backend in MATMUL_BACKENDS],
        "torch.backends": (backends.mkldnn.enabled, backends.cudnn.enabled, backends.cudnn.benchmark),
    }
