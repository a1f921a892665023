"""What is known of a graph before it is partitioned."""

from collections.abc import Sequence
from dataclasses import dataclass

from raygnn.graph.format.schema import EdgeColumns, Features


@dataclass(frozen=True)
class Dimensions:
    nodes: int
    edges: int
    features: int
    classes: int
    row_bytes: float
    """Of a node's features as they are stored, on average."""
    sparse: bool = False
    node_types: tuple[tuple[str, int, int], ...] = ()
    """Each one's name, count and width."""
    edge_types: int = 1
    edge_features: int = 0
    edge_bytes: float = 0
    """Of an edge's time, weight and features, on average."""
    seeds: int = 0
    timed: bool = False

    @classmethod
    def of(
        cls,
        nodes: Sequence[tuple[str, int, Features]],
        edges: Sequence[tuple[int, EdgeColumns]],
        classes: int,
        seeds: int,
        timed_seeds: bool,
    ) -> "Dimensions":
        """`nodes` has each type's name, count and features, and `edges` its count and columns."""
        count, total = sum(n for _, n, _ in nodes), sum(n for n, _ in edges)
        stored = sum(8 * (n + x.entries) if x.layout == "sparse" else x.value_bytes * n * x.width for _, n, x in nodes)
        layouts = {x.layout for _, _, x in nodes if x.width}
        return cls(
            count,
            total,
            max(x.width for _, _, x in nodes),
            classes,
            stored / count,
            layouts == {"sparse"},
            tuple((name, n, x.width) for name, n, x in nodes),
            len(edges),
            max(columns.width for _, columns in edges),
            sum(n * columns.row_bytes for n, columns in edges) / max(1, total),
            seeds,
            timed_seeds and any(columns.time for _, columns in edges),
        )
