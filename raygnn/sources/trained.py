"""The schema of the graph that a model was trained on, and checks that another graph matches it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from raygnn.graph.format.manifest import Manifest, Targets
from raygnn.graph.format.manifest_file import GRAPH_SCHEMA
from raygnn.graph.format.schema import EdgeColumns, EdgeName, FeatureGroup, Rule
from raygnn.spec.errors import InputError, counted, listing
from raygnn.spec.graph import RelationLayout
from raygnn.storage.records import Schema


@dataclass(frozen=True)
class TrainedGraph:
    """The node features, edge types and targets of a model's training graph. It is saved with the model."""

    features: dict[str, list[FeatureGroup]]
    """The feature groups of each node type."""
    edges: list[tuple[EdgeName, EdgeColumns]]
    targets: Targets

    @classmethod
    def of(cls, manifest: Manifest) -> "TrainedGraph":
        edges = [(name, each.columns) for name, each in zip(manifest.edge_names, manifest.edge_types, strict=True)]
        features = {each.name: each.features.groups for each in manifest.node_types}
        return cls(features, edges, replace(manifest.targets, counts={}))

    @property
    def is_timed(self) -> bool:
        return bool(self.targets.time) and any(columns.time for _, columns in self.edges)

    @property
    def target_relations(self) -> list[EdgeName]:
        """As `Manifest.target_relations`."""
        edges, names = self.targets.edges, [name.of_relations(columns.relations) for name, columns in self.edges]
        return [names[at][value] for at, value in map(edges.place, range(edges.relation_count))] if edges else []

    def check_layout(self, layout: RelationLayout) -> None:
        """Raise if a new graph's `graph.relations` contradicts how the model's relations were stored."""
        if layout == "types" and any(columns.relations for _, columns in self.edges):
            raise InputError("graph.relations: the model was trained on a relation column. Remove the key")
        if layout == "column" and any(name.table for name, _ in self.edges):
            raise InputError("graph.relations: the model was trained on a type for each relation. Remove the key")

    def adapt_manifest(self, manifest: Manifest) -> Manifest:
        """Return a store's manifest with the model's classes and label scales.

        Raise if the store's types, features or target differ from the model's.
        """
        have, targets = TrainedGraph.of(manifest), self.targets
        check_types("node", list(have.features), list(self.features), ordered=True)
        check_types("edge", *([str(name) for name, _ in each.edges] for each in (have, self)), ordered=True)
        pairs = [(have.features[name], groups) for name, groups in self.features.items()]
        for (name, columns), (_, wanted) in zip(have.edges, self.edges, strict=True):
            pairs.append((columns.features, wanted.features))
            if columns.relations != wanted.relations:
                raise InputError(
                    f"graph.store: its edges {name} have other relations than when the model was trained. Give the "
                    "tables that the store was made from instead"
                )
            for key in (key for key in ("time", "weight") if getattr(wanted, key) and not getattr(columns, key)):
                raise InputError(f"graph: the edges {name} have no {key}, and the model was trained with one. Name it")
            for key in (key for key in ("time", "weight") if getattr(columns, key) and not getattr(wanted, key)):
                raise InputError(
                    f"graph: the edges {name} have a {key}, and the model was trained without one. Leave it out, or "
                    "list it under graph.ignore"
                )
        for groups, trained in pairs:
            check_columns(groups, trained)
            for (key, group), (wanted_key, wanted_group) in zip(
                *(by_name(g).items() for g in (groups, trained)), strict=True
            ):
                if key != wanted_key or not _is_encoded_alike(group, wanted_group):
                    raise InputError(
                        f"graph.store: its feature {group.name} stands in another place, or has other categories or "
                        "scales, than when the model was trained. Give the tables that the store was made from instead"
                    )
        own = manifest.targets
        if (own.node_type, have.target_relations) != (targets.node_type, self.target_relations):
            raise InputError(
                "graph.store: it was written for another task.target. Give the tables that it was made from"
            )
        if own.edges and targets.edges and list(by_name(own.edges.features)) != list(by_name(targets.edges.features)):
            raise InputError(
                "graph.store: it withholds other columns from its seeds than the model's did. Give the tables that it "
                "was made from"
            )
        edges = own.edges and targets.edges and replace(own.edges, repeats=targets.edges.repeats)
        return replace(manifest, targets=replace(targets, counts=own.counts, time=own.time, edges=edges))


TRAINED_SCHEMA = Schema({TrainedGraph: "features edges targets"}, GRAPH_SCHEMA)


def check_types(kind: str, names: Sequence[str], trained: Sequence[str], *, ordered: bool) -> None:
    """Raise if a graph's node or edge types are not the model's or, with `ordered`, are in another order."""
    if list(names) != list(trained) if ordered else set(names) != set(trained):
        raise InputError(
            f"graph: its {kind} types are {listing(names)}. Give those that the model was trained on"
            f"{', in their order' * ordered}: {listing(trained)}"
        )


def check_columns(groups: Sequence[FeatureGroup], trained: Sequence[FeatureGroup]) -> None:
    """Raise an error that lists how the features differ from the model's. Order and category values may differ."""
    have, want = by_name(groups), by_name(trained)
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


def by_name(groups: Sequence[FeatureGroup]) -> dict[tuple[str, int], FeatureGroup]:
    """Key feature groups by (lower-case name, occurrence), so that those of two graphs can be matched.

    A JSON file's group is named after the file, which may be renamed. So those all get the name `.json`, and are
    matched by their order.
    """
    named: dict[tuple[str, int], FeatureGroup] = {}
    for group in groups:
        name = ".json" if is_json_file(group.name) else group.name.lower()
        named[name, sum(other == name for other, _ in named)] = group
    return named


def is_json_file(name: str) -> bool:
    """Whether a feature group is named after a JSON file."""
    return name.lower().endswith((".json", ".json.gz"))


def _is_encoded_alike(group: FeatureGroup, trained: FeatureGroup) -> bool:
    """Return whether two groups have the same categories and the same fitted rule, up to rounding."""
    ours, theirs = (each.rule or Rule() for each in (group, trained))
    if (group.categories, ours.scale, ours.missing) != (trained.categories, theirs.scale, theirs.missing):
        return False
    if group.encoder != trained.encoder:
        return False
    found, wanted = ([*rule.fill, *rule.shift, *rule.factor] for rule in (ours, theirs))
    return len(found) == len(wanted) and np.allclose(found, wanted, atol=1e-7)


def _kind(group: FeatureGroup) -> str:
    if group.categories is not None:
        return "a category"
    if group.encoder is not None:
        return f"{counted(group.width, 'feature')} by the encoding {group.encoder.kind.replace('hashed', 'category')}"
    return "a date" if group.dates else counted(group.width, "number")
