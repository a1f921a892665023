"""Apply `graph.undirected` and `graph.merge_repeats` to any source, and add the reverse types that a task needs."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.chunks import GraphInput, add_reverses
from raygnn.graph.format.schema import EdgeName, short_names
from raygnn.spec.errors import InputError, listing
from raygnn.spec.graph import Graph

if TYPE_CHECKING:
    from raygnn.sources.source import Source


@dataclass(frozen=True)
class WithDirections:
    """A `Source` that wraps another, and adds reverse edge types if `graph.undirected` is unset."""

    source: "Source"
    spec: Graph
    trained_edges: Collection[EdgeName] | None
    """The edge types of an already trained model, if any. They decide which reverse types are added."""

    @property
    def has_relations(self) -> bool:
        return self.source.has_relations

    def fingerprint(self) -> Any:
        return self.source.fingerprint()

    @contextmanager
    def open(self, steps: Steps) -> Iterator[GraphInput]:
        with self.source.open(steps) as graph:
            spec, names = self.spec, [each.name for each in graph.edges]
            edges = [
                replace(each, given_undirected=spec.undirected, repeats=each.repeats or spec.merge_repeats)
                for each in graph.edges
            ]
            if spec.undirected is None and self.trained_edges is not None:
                missing = set(self.trained_edges) - set(names)
                edges = add_reverses(edges, {name for name in names if name.reversed() in missing})
            elif spec.undirected is None:
                edges = add_reverses(edges, types_to_reverse(graph))
            yield replace(graph, edges=edges)


def types_to_reverse(graph: GraphInput) -> set[EdgeName]:
    """Return the edge types that need a reverse for messages to reach the node types that the task predicts on."""
    labels, names, found = graph.labels, [each.name for each in graph.edges], list[EdgeName]()
    wanted = list(dict.fromkeys([labels.node_type, *(name.target for name in labels.edges)]))
    for node_type in wanted:
        if not any(node_type in (name.source, name.target) for name in names):
            raise InputError(
                f"graph: no edge type has {node_type!r} at either end, so the graph tells the model nothing of it. "
                "Check the edges' source_type and target_type, or set graph.undirected: false to train without edges"
            )
        while True:
            senders = _senders(node_type, [*names, *(name.reversed() for name in found)])
            if not (leaving := [name for name in names if name.source in senders and name.target not in senders]):
                break
            found += leaving
    if found:
        added = dict.fromkeys(name.table or name.relation for name in map(EdgeName.reversed, found))
        graph.notes.append(
            f"Added the reverse edges {listing(added, 5)}, so that messages reach {' and '.join(wanted)}. "
            "graph.undirected: false leaves them out."
        )
    senders = _senders(wanted[0], [*names, *(name.reversed() for name in found)])
    if apart := [short for name, short in zip(names, short_names(names), strict=True) if name.target not in senders]:
        graph.notes.append(f"Not used, since no path joins them to {wanted[0]}: the edges {listing(apart, 5)}.")
    return set(found)


def _senders(node_type: str, names: Sequence[EdgeName]) -> set[str]:
    """Return `node_type` and every node type from which a path leads to it."""
    senders = {node_type}
    while more := {name.source for name in names if name.target in senders} - senders:
        senders |= more
    return senders
