"""What tells one job from another."""

from collections.abc import Mapping
from typing import Any


def identity(values: Mapping[str, Any], graph: str, model: str | None) -> dict[str, Any]:
    """What tells one job from another. The input counts by its fingerprint, since submitted jobs move."""
    keys = {"the input graph": graph, "the model's code or weights": model, "seed": values["seed"]}
    keys["graph.partitions"] = values["graph"]["partitions"]
    for section in ("task", "model", "training"):
        keys |= {f"{section}.{key}": value for key, value in values[section].items()}
    # Their files count with the input graph.
    keys["task.labels"], keys["task.negatives"] = None, keys["task.negatives"] | {"hard": None}
    del keys["training.remote_neighbors"]  # It changes the time taken, and nothing else.
    return keys
