"""Distributed training of PyTorch Geometric models on Ray.

Names are imported on first use, so that actors which only hold or sample the graph stay small.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raygnn.api.fetching import fetch
    from raygnn.api.launching import ActorGroup, ActorSpec, launch
    from raygnn.api.loading import Loader, loader
    from raygnn.api.partitioning import partition
    from raygnn.api.planning import Plan, plan
    from raygnn.api.predicting import predict
    from raygnn.api.reporting import report
    from raygnn.api.running import Running, start
    from raygnn.api.sampling import sample
    from raygnn.api.serving import serve_app
    from raygnn.api.sessions import Session, session
    from raygnn.api.training import train
    from raygnn.api.tuning import Search, tune
    from raygnn.jobs.saved.run import Run, load_run
    from raygnn.models.deep import DeepGNN
    from raygnn.models.lightgcn import LightGCN
    from raygnn.models.mlp import NodeMLP
    from raygnn.models.typed import TypedGNN
    from raygnn.reporting.report import Report
    from raygnn.scoring.scorer import Scorer
    from raygnn.spec.errors import InputError, RunError
    from raygnn.spec.job import JobSpec

__version__ = "0.1.0"
__all__ = [
    "ActorGroup",
    "ActorSpec",
    "DeepGNN",
    "InputError",
    "JobSpec",
    "LightGCN",
    "Loader",
    "NodeMLP",
    "Plan",
    "Report",
    "Run",
    "RunError",
    "Running",
    "Scorer",
    "Search",
    "Session",
    "TypedGNN",
    "fetch",
    "launch",
    "load_run",
    "loader",
    "partition",
    "plan",
    "predict",
    "report",
    "sample",
    "serve_app",
    "session",
    "start",
    "train",
    "tune",
]

_HOMES = {
    "ActorGroup": "api.launching",
    "ActorSpec": "api.launching",
    "DeepGNN": "models.deep",
    "InputError": "spec.errors",
    "JobSpec": "spec.job",
    "LightGCN": "models.lightgcn",
    "Loader": "api.loading",
    "NodeMLP": "models.mlp",
    "Plan": "api.planning",
    "Report": "reporting.report",
    "Run": "jobs.saved.run",
    "RunError": "spec.errors",
    "Running": "api.running",
    "Scorer": "scoring.scorer",
    "Session": "api.sessions",
    "Search": "api.tuning",
    "TypedGNN": "models.typed",
    "fetch": "api.fetching",
    "launch": "api.launching",
    "load_run": "jobs.saved.run",
    "loader": "api.loading",
    "partition": "api.partitioning",
    "plan": "api.planning",
    "predict": "api.predicting",
    "report": "api.reporting",
    "sample": "api.sampling",
    "serve_app": "api.serving",
    "session": "api.sessions",
    "start": "api.running",
    "train": "api.training",
    "tune": "api.tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raygnn' has no attribute {name!r}")
    return getattr(importlib.import_module(f"raygnn.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
