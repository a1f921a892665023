"""The names that a job can give for its model and its sampler, and the objects that describe them.

An entry is `"module:object"`, like a package's entry point, and is imported when it is first asked for. So the spec
can list and check names without importing the code that computes. CONTRIBUTING.md shows how to add one.
Tasks are registered in `raygnn.spec.task.TASKS`.
"""

from pkgutil import resolve_name
from typing import Any

MODELS = {
    "sage": "raygnn.models.builtin.sage:SAGE",
    "gcn": "raygnn.models.builtin.gcn:GCN",
    "gat": "raygnn.models.builtin.gat:GAT",
    "gatv2": "raygnn.models.builtin.gatv2:GATV2",
    "gin": "raygnn.models.builtin.gin:GIN",
    "hgt": "raygnn.models.builtin.hgt:HGT",
    "rgcn": "raygnn.models.builtin.rgcn:RGCN",
    "compgcn": "raygnn.models.builtin.compgcn:COMPGCN",
    "lightgcn": "raygnn.models.builtin.lightgcn:LIGHTGCN",
}
"""By `model.name`. Each is a `BuiltInModel`."""

SAMPLERS = {
    "auto": "raygnn.sampling.samplers.weighted:AUTO",
    "uniform": "raygnn.sampling.samplers.base:UNIFORM",
    "labor": "raygnn.sampling.samplers.labor:LABOR",
    "weighted": "raygnn.sampling.samplers.weighted:WEIGHTED",
    "recent": "raygnn.sampling.samplers.recent:RECENT",
}
"""By `training.sampling`. Each is a `NeighborSampler`."""


def look_up(registry: dict[str, str], name: str) -> Any:
    """Import and return the object that is registered under `name`."""
    return resolve_name(registry[name])
