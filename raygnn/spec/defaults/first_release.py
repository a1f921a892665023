"""The defaults of raygnn 0.1, as explicit keys. A run that began with them also resumes and predicts with them."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from raygnn.spec.fields import Section
from raygnn.spec.graph import Graph
from raygnn.spec.job import JobSpec, Training
from raygnn.spec.model import Model
from raygnn.spec.tables import EdgeTable, Feature, LabelTable, NodeTable, PairTable, SplitTable
from raygnn.spec.task import Task

DEFAULTS = 2
"""The revision of the defaults, which a run records. Those of raygnn 0.1 are revision 1."""

_Section = TypeVar("_Section", bound=Section)
_CELLS = {"na_values": [], "match_case": True}
_FIRST: dict[type[Section], dict[str, Any]] = {
    Graph: {"undirected": False, "merge_repeats": "first", "ignore": ["*"], "withhold": False, "relations": "types"},
    NodeTable: _CELLS | {"scale": "none"},
    EdgeTable: _CELLS | {"scale": "none"},
    **dict.fromkeys((LabelTable, SplitTable, PairTable), _CELLS),
    Task: {"inference": "layerwise"},
    Model: {"edge_weight": False, "trim": False},
    Training: {"shard_by": "partition", "hub_degree": -1, "stored_sum": False},
}


def with_first_defaults(spec: JobSpec) -> JobSpec:
    """Return a copy of the job in which each unset key has the value that gives raygnn 0.1's behaviour."""

    def filled(section: Section) -> dict[str, Any]:
        given = {key for key in section.model_fields_set if getattr(section, key) is not None}
        return {key: value for key, value in _first_values(section).items() if key not in given}

    return _updated(spec, filled)


def without_first_defaults(spec: JobSpec) -> JobSpec:
    """Return the job as it would have been written for raygnn 0.1, without the keys that only ask for its defaults."""

    def cleared(section: Section) -> dict[str, Any]:
        keys = (key for key, value in _first_values(section).items() if getattr(section, key) == value)
        return {key: type(section).model_fields[key].default for key in keys if not isinstance(section, Graph)}

    return _updated(spec, cleared)


def _first_values(section: Section) -> dict[str, Any]:
    """Return the values that give raygnn 0.1's behaviour, for the keys of one section whose defaults differ now."""
    if isinstance(section, Graph) and section.store:
        return {}
    if isinstance(section, Feature) and section.path:
        return {"scale": "none"} if section.is_json else _CELLS
    if isinstance(section, Task) and section.accepts("rev_edge_types"):
        return _FIRST[Task] | {"rev_edge_types": []}
    return _FIRST.get(type(section), {})


def _updated(section: _Section, changes: Callable[[Section], Mapping[str, Any]]) -> _Section:
    """Return a copy of `section` with the keys from `changes(section)` set, and likewise for every nested section."""
    inner: dict[str, Any] = {}
    for key, value in section:
        if isinstance(value, Section):
            inner[key] = _updated(value, changes)
        elif key in ("node_types", "edge_types") and value:
            inner[key] = {name: _updated(table, changes) for name, table in value.items()}
        elif key == "features" and isinstance(value, list):
            inner[key] = [_updated(feature, changes) for feature in value]
    return section.model_copy(update={**inner, **changes(section)})
