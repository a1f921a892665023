"""*Conventions*: the `graph` settings that decide how input is interpreted, such as `undirected` and `na_values`.

They are saved with a model, and a later graph for that model inherits them, so that both are read alike.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from raygnn.graph.format.manifest import Manifest
from raygnn.graph.format.schema import FEATURE_DTYPES
from raygnn.spec.errors import InputError
from raygnn.spec.fields import Section
from raygnn.spec.graph import EDGE_TYPE, NODE_TYPE, Graph
from raygnn.spec.tables import EdgeTable, Feature, NodeTable

Conventions = dict[str, Any]
"""Keys of the `graph` section as JSON values. A table's keys are under `nodes` or `edges`, by type.

`database` has `graph.database.tables`, with all that was inferred.
"""

_Table = TypeVar("_Table", NodeTable, EdgeTable)
_OF_CELLS = "na_values", "match_case", "date_order"
_KEYS: dict[type[Section], tuple[str, ...]] = {
    Graph: ("undirected", "merge_repeats", "ignore", "withhold", "feature_dtype"),
    NodeTable: (*_OF_CELLS, "time"),
    EdgeTable: (*_OF_CELLS, "time", "weight", "reverse"),
    Feature: (*_OF_CELLS, "separator", "encoding"),
}
_BINDING = "merge_repeats", "feature_dtype", "match_case", "separator"
"""The keys that a later graph must not change, since that would change the model's input.

Changes to the other keys are caught by checking the resulting store.
"""


def conventions_of(graph: Graph, manifest: Manifest | None) -> Conventions:
    """Return the conventions of a job's graph. For `graph.store` they come from the store's manifest."""
    found = {} if graph.store else _values(graph)
    for kind, tables in (("nodes", graph.node_tables), ("edges", graph.edge_tables)):
        found[kind] = {
            name: _values(table) | {"features": {key: _values(item) for key, item in _features(table)}}
            for name, table in tables.items()
        }
    if graph.split is not None and graph.split.table is None:
        found["split"] = graph.split.model_dump(mode="json")
    if manifest is not None:
        found |= manifest.conventions if graph.store else {}
        found |= {key: value for key, value in manifest.conventions.items() if key == "database"}
        found["both_ways"] = any(each.reverse == at for at, each in enumerate(manifest.edge_types))
        found["feature_dtype"] = feature_dtype_of(manifest) or found.get("feature_dtype", "fp32")
    return found


def feature_dtype_of(manifest: Manifest) -> str | None:
    """Return the `graph.feature_dtype` that a store was built with, or None if it has no dense features."""
    stored = {
        kind.features.dtype for kind in manifest.node_types if kind.features.width and kind.features.layout == "dense"
    }
    return next((key for key, dtype in FEATURE_DTYPES.items() if dtype in stored), None)


def with_conventions(graph: Graph, trained: Conventions) -> Graph:
    """Fill in the keys that `graph` leaves unset from `trained`, and refuse keys that contradict it."""
    if graph.store is not None:
        return graph
    changes = _inherited(graph, trained, "graph")
    changes["ignore"] = list(dict.fromkeys([*trained.get("ignore", ()), *graph.ignore]))
    is_open = graph.undirected is None and trained.get("undirected") is None
    if is_open and trained.get("both_ways") and not (graph.ogb or graph.synthetic):  # These add reverses themselves.
        changes["undirected"] = True
    if graph.database is not None:
        changes |= {"database": graph.database.for_model(trained.get("database", {})), "undirected": None}
    nodes, edges = trained.get("nodes", {}), trained.get("edges", {})
    if graph.nodes is not None:
        changes["nodes"] = _table(graph.nodes, nodes.get(NODE_TYPE, {}), "graph.nodes")
    if graph.edges is not None:
        changes["edges"] = _table(graph.edges, edges.get(EDGE_TYPE, {}), "graph.edges")
    for key, known in (("node_types", nodes), ("edge_types", edges)):
        if tables := getattr(graph, key):
            changes[key] = {name: _table(t, known.get(name, {}), f"graph.{key}.{name}") for name, t in tables.items()}
    return graph.model_copy(update=changes)


def _table(table: _Table, trained: Mapping[str, Any], key: str) -> _Table:
    if trained.get("reverse") and "reverse" in table.model_fields_set and not getattr(table, "reverse", True):
        raise InputError(f"{key}.reverse is false, and the model was trained with the reverse edges. Remove the key")
    known = trained.get("features", {})
    features = [
        item.model_copy(update=_inherited(item, known.get(name, {}), f"{key}.features: {name}"))
        for name, item in _features(table)
    ]
    return table.model_copy(update=_inherited(table, trained, key) | {"features": features})


def _inherited(section: Section, trained: Mapping[str, Any], place: str) -> dict[str, Any]:
    changes = {}
    for key, value in _values(section).items():
        if key not in trained or value == trained[key]:
            continue
        if key not in section.model_fields_set or value is None:
            changes[key] = trained[key]
        elif key in _BINDING:
            was = "without it" if trained[key] is None else f"with {_shown(trained[key])}"
            raise InputError(f"{place}.{key} is {_shown(value)}, and the model was trained {was}. Remove the key")
    return changes


def _values(section: Section) -> dict[str, Any]:
    return {key: getattr(section, key) for key in _KEYS[type(section)]}


def _features(table: NodeTable | EdgeTable) -> Iterator[tuple[str, Feature]]:
    """Yield each feature with its key: a column's name, or a file's position, since file names may change."""
    files = 0
    for item in table.features:
        files += item.column is None
        yield (f"file {files}" if item.column is None else item.column.strip().lower()), item


def _shown(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else repr(value)
