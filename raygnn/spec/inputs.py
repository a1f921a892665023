"""List the tables that a job reads, across its `graph` and `task` sections."""

from typing import Any

from raygnn.spec.database import table_key
from raygnn.spec.fields import InMemory
from raygnn.spec.graph import Graph
from raygnn.spec.tables import Files
from raygnn.spec.task import Task


def tables_of(graph: Graph, task: Task) -> list[tuple[str, Files]]:
    """Return every table of the job with its dotted key, such as `graph.edges`."""
    found: list[tuple[str, Any]] = []
    for name, nodes in graph.node_tables.items():
        key = graph.node_key(name)
        found += [(key, nodes), *((f"{key}.features", item) for item in nodes.features if item.path)]
    found += [(graph.edge_key(name), table) for name, table in graph.edge_tables.items()]
    found += [(table_key(name), each) for name, each in (graph.database.tables if graph.database else {}).items()]
    found += [("task.labels", task.labels), ("task.negatives.hard", task.negatives.hard)]
    found += [("graph.split.table", graph.split and graph.split.table)]
    return [(key, table) for key, table in found if table is not None]


def has_tables_in_memory(graph: Graph, task: Task) -> bool:
    return any(isinstance(table.path, InMemory) for _, table in tables_of(graph, task))
