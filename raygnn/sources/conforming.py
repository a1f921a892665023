"""A new graph for a trained model: its features become the model's columns, and its labels are not read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from raygnn.graph.chunks import FeatureChunk, GraphInput, Labels, NodeSet
from raygnn.graph.manifest import FeatureGroup
from raygnn.sources.source import choose_source
from raygnn.spec.errors import InputError, counted, listing
from raygnn.spec.graph import Graph, UnlabelledGraph


@dataclass(frozen=True)
class Trained:
    """What a model was trained on."""

    groups: list[FeatureGroup]
    classes: list[Any]


class Conforming:
    def __init__(self, graph: Graph, data: Any, trained: Trained) -> None:
        """A file of indices has the width that it had, whichever of them occur in it now."""
        values = dict(graph)
        if graph.nodes is not None:
            widths = (group.width for (name, _), group in _by_name(trained.groups).items() if name == ".json")
            items = [
                (item, next(widths, None) if item.path and item.is_json else None) for item in graph.nodes.features
            ]
            features = [item.model_copy(update={"width": item.width or width}) for item, width in items]
            values["nodes"] = graph.nodes.model_copy(update={"features": features})
        self._source, self._trained = choose_source(UnlabelledGraph.model_construct(**values), data), trained

    def fingerprint(self) -> Any:
        return [self._source.fingerprint(), asdict(self._trained)]

    @contextmanager
    def open(self, scratch: Path) -> Iterator[GraphInput]:
        with self._source.open(scratch) as graph:
            (nodes,), notes = graph.nodes, list(graph.notes)
            labels = Labels.none(nodes, self._trained.classes)
            yield GraphInput([_conformed(nodes, self._trained.groups, notes)], graph.edges, labels, notes)


def check_columns(groups: Sequence[FeatureGroup], trained: Sequence[FeatureGroup]) -> None:
    """Name what differs, apart from the order of the columns and the values of their categories."""
    have, want = _by_name(groups), _by_name(trained)
    differences = []
    if missing := [group.name for name, group in want.items() if name not in have]:
        differences.append(f"it lacks {listing(missing, 8)}")
    if extra := [group.name for name, group in have.items() if name not in want]:
        differences.append(f"it has {listing(extra, 8)}, which the model was not trained on")
    for name, group in have.items():
        if name in want and _kind(group) != _kind(want[name]):
            differences.append(f"{group.name} is {_kind(group)}, and was {_kind(want[name])}")
    if differences:
        raise InputError(
            f"graph: its features are not the model's: {'; '.join(differences[:8])}. Give the features that the "
            f"model was trained on: {listing((group.name for group in trained), 8)}"
        )


def _by_name(groups: Sequence[FeatureGroup]) -> dict[tuple[str, int], FeatureGroup]:
    """A JSON file's group has the file's name, which may change from night to night. Those go by their order."""
    named: dict[tuple[str, int], FeatureGroup] = {}
    for group in groups:
        name = ".json" if group.name.lower().endswith((".json", ".json.gz")) else group.name.lower()
        named[name, sum(other == name for other, _ in named)] = group
    return named


def _kind(group: FeatureGroup) -> str:
    return counted(group.width, "number") if group.categories is None else "a category"


def _conformed(nodes: NodeSet, trained: list[FeatureGroup], notes: list[str]) -> NodeSet:
    check_columns(nodes.groups, trained)
    if nodes.groups == trained:
        return nodes
    want, places = _by_name(trained), list[int]()
    starts = dict(zip(want, np.cumsum([0, *(group.width for group in trained)]).tolist(), strict=False))
    for name, group in _by_name(nodes.groups).items():
        if group.categories is None:
            places += range(starts[name], starts[name] + group.width)
            continue
        known = {value: starts[name] + index for index, value in enumerate(want[name].categories or ())}
        places += [known.get(value, -1) for value in group.categories]
        if new := [repr(value) for value in group.categories if value not in known]:
            notes.append(f"The model has not seen {group.name} be {listing(new, 5)}. That counts as an empty value.")
    kept = np.flatnonzero(np.array(places) >= 0)
    into, width = np.array(places)[kept], sum(group.width for group in trained)
    moving = csr_array((np.ones(len(kept), np.float32), (kept, into)), shape=(nodes.width, width))

    def features() -> Iterator[FeatureChunk]:
        return (csr_array(chunk) @ moving for chunk in nodes.features())

    return replace(nodes, groups=trained, features=features, locate=lambda row, at: nodes.locate(row, places.index(at)))
