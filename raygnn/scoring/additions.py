"""`Additions`: the `nodes` and `edges` arguments of one call, and the graph that has them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raygnn.graph.format.schema import find_node_type
from raygnn.sampling.view import GraphView
from raygnn.scoring.graph import ScoredGraph
from raygnn.scoring.new_edges import NewEdges
from raygnn.scoring.new_nodes import NewNodes
from raygnn.scoring.overlay import AddedEdges, Overlay
from raygnn.scoring.rows import Rows
from raygnn.spec.errors import InputError, excerpt, listing


@dataclass(frozen=True)
class Additions:
    graph: ScoredGraph
    nodes: NewNodes
    edges: Mapping[int, AddedEdges]

    @classmethod
    def read(cls, graph: ScoredGraph, nodes: Any, edges: Any) -> "Additions":
        """`nodes` and `edges` are lists of rows, or dicts of such lists by type."""
        new_nodes, types = NewNodes(graph), [each.name for each in graph.manifest.node_types]
        node_rows = {
            find_node_type(name, types, "nodes"): rows
            for name, rows in _by_type(nodes, "nodes", [types[graph.manifest.targets.node_type]]).items()
            if len(rows)
        }
        for node_type, rows in node_rows.items():
            new_nodes.add(node_type, rows)
        edge_rows = _by_type(edges, "edges", graph.edge_tables, ("source", "target"))
        new_edges = NewEdges(graph, new_nodes, edge_rows)
        for node_type, rows in node_rows.items():
            new_edges.add_foreign_keys(node_type, rows)
        for name, rows in edge_rows.items():
            new_edges.add(name, rows)
        return cls(graph, new_nodes, new_edges.by_type())

    def view(self) -> GraphView:
        if not (self.nodes.x or self.edges):
            return self.graph.view
        return Overlay(self.graph.view, self.graph.source_ids, self.nodes.x, self.edges)


def _by_type(given: Any, field: str, defaults: Sequence[str], order: Sequence[str] = ()) -> dict[str, Rows]:
    """Return the rows by the name of their type. A plain list is of the default type, if there is just one."""
    if isinstance(given, Mapping):
        named = {"__".join(name) if isinstance(name, tuple) else str(name): rows for name, rows in given.items()}
        for name in (name for name, rows in named.items() if not hasattr(rows, "__len__") or isinstance(rows, str)):
            raise InputError(f"{field}: expected a list of rows, or such lists by type. {excerpt(name)!r} has none")
        return {name: Rows.of(rows, f"{field}.{excerpt(name)}", order) for name, rows in named.items()}
    if given is None or not len(rows := Rows.of(given, field, order)):
        return {}
    if len(defaults) > 1:
        raise InputError(
            f"{field}: the graph has several types. Give a list for each, by its name: {listing(defaults)}"
        )
    return {defaults[0]: rows}
