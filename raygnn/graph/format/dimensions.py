"""The sizes of a graph, which are known before it is partitioned."""

from collections.abc import Sequence
from dataclasses import dataclass

from raygnn.graph.format.schema import EdgeColumns, Features


@dataclass(frozen=True)
class Dimensions:
    """A graph's counts and widths, from which the planner estimates memory and chooses the number of partitions."""

    nodes: int
    edges: int
    features: int
    """The largest feature width of any node type."""
    classes: int
    row_bytes: float
    """The mean stored size of one node's features."""
    sparse: bool = False
    node_types: tuple[tuple[str, int, int], ...] = ()
    """The name, node count and feature width of each node type."""
    edge_types: int = 1
    edge_features: int = 0
    edge_bytes: float = 0
    """The mean stored size of one edge's time, weight, features and relation."""
    seeds: int = 0
    timed: bool = False
    column_relations: int = 0
    """The number of relations in all relation columns together."""

    @classmethod
    def of(
        cls,
        nodes: Sequence[tuple[str, int, Features]],
        edges: Sequence[tuple[int, EdgeColumns]],
        classes: int,
        seeds: int,
        timed_seeds: bool,
    ) -> "Dimensions":
        """Summarise a graph from each node type's name, count and features, and each edge type's count and columns."""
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
            sum(len(columns.relations) for _, columns in edges),
        )
