"""Distributed training of PyTorch Geometric models on Ray.

Names are imported on first use, so that actors which only hold or sample the graph stay small.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raygnn.api.launching import ActorGroup, ActorSpec, launch
    from raygnn.api.partitioning import partition
    from raygnn.api.planning import Plan, plan
    from raygnn.api.predicting import predict
    from raygnn.api.results import Run, load_run
    from raygnn.api.sampling import sample
    from raygnn.api.training import train
    from raygnn.spec.errors import InputError, RunError
    from raygnn.spec.job import JobSpec

__version__ = "0.1.0"
__all__ = [
    "ActorGroup",
    "ActorSpec",
    "InputError",
    "JobSpec",
    "Plan",
    "Run",
    "RunError",
    "launch",
    "load_run",
    "partition",
    "plan",
    "predict",
    "sample",
    "train",
]

_HOMES = {
    "ActorGroup": "api.launching",
    "ActorSpec": "api.launching",
    "InputError": "spec.errors",
    "JobSpec": "spec.job",
    "Plan": "api.planning",
    "Run": "api.results",
    "RunError": "spec.errors",
    "launch": "api.launching",
    "load_run": "api.results",
    "partition": "api.partitioning",
    "plan": "api.planning",
    "predict": "api.predicting",
    "sample": "api.sampling",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raygnn' has no attribute {name!r}")
    return getattr(importlib.import_module(f"raygnn.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
