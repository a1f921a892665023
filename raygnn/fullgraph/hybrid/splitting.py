"""The summary of how a whole-graph job's work is split, which the plan and the run's log show."""

from dataclasses import dataclass
from typing import Any

from raygnn.spec.errors import listing


@dataclass(frozen=True)
class Split:
    """How many nodes each trainer owns, how it gets its remote neighbours, and the predicted time of a pass."""

    layers: dict[int, tuple[int, int]]
    """By layer, the numbers of remote inputs that are cached and that are communicated, summed over the trainers.

    A layer whose inputs are constant is left out.
    """
    nodes: list[int]
    """How many each trainer owns."""
    predicted_s: float

    def to_dict(self) -> dict[str, Any]:
        layers = [{"layer": at, "cached": each[0], "communicated": each[1]} for at, each in self.layers.items()]
        return {"layers": layers, "nodes": self.nodes, "predicted_s": self.predicted_s}

    def describe(self, *, on_edges: bool = False) -> list[str]:
        """In a task `on_edges`, a pass is not a whole epoch."""
        lines = [
            f"Remote neighbours of layer {layer}: {cached:,} cached, {communicated:,} communicated"
            for layer, (cached, communicated) in self.layers.items()
            if cached or communicated
        ]
        if max(self.nodes) > 1.2 * min(self.nodes):
            lines.append(f"Nodes for each trainer, by its speed: {listing(f'{count:,}' for count in self.nodes)}")
        what = "a step without its loss" if on_edges else "an epoch"
        return [*lines, f"Predicted time of {what}: {self.predicted_s:.3g} s"]
