"""The widths of a model's inputs and outputs, for each node type and edge type. This module needs no torch."""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from raygnn.graph.format.manifest import Manifest
from raygnn.graph.format.schema import FeatureGroup, Features, find_node_type
from raygnn.sampling.ages import AGE_WIDTH
from raygnn.spec.graph import EDGE_TYPE, NODE_TYPE

if TYPE_CHECKING:
    from raygnn.spec.model import Model


@dataclass(frozen=True)
class ModelDims:
    """The graph's types and widths as a model sees them. model.json stores this under the key `wiring`."""

    node_types: list[str]
    features: list[int]
    learned: list[int]
    """For each node type, the width of the learned embeddings that are appended to its features."""
    edge_types: list[tuple[str, str, str]]
    edge_features: list[int]
    edge_weights: list[bool]
    wanted: list[int]
    """The node types whose outputs the task needs."""
    outputs: int | None
    """The width of the output, or None for a task on edges, which takes embeddings of any width."""
    edge_relations: list[int] = field(default_factory=list)
    """For each edge type, the number of relations in its relation column, or 0 if it has none."""
    relation_numbers: list[int] = field(default_factory=list)
    """If some type has a relation column and all relations are named by numbers: those, type after type."""

    def __post_init__(self) -> None:
        if len(self.edge_relations) != len(self.edge_types):
            object.__setattr__(self, "edge_relations", [0] * len(self.edge_types))

    @classmethod
    def of(cls, manifest: Manifest, model: "Model", outputs: int) -> "ModelDims":
        """`outputs` is the task's `output_width`."""
        names, targets = [each.name for each in manifest.node_types], manifest.targets
        for name in model.embeddings if isinstance(model.embeddings, dict) else ():
            find_node_type(name, names, "model.embeddings")
        counts = [len(each.columns.relations) for each in manifest.edge_types]
        relations = [name for each in manifest.edge_types for name in each.columns.relations or [each.name]]
        return cls(
            names,
            [each.features.width for each in manifest.node_types],
            [  # Without layers, only the task's own types affect it.
                model.learned_width(each.name, each.features.width) * (model.layers != 0 or at in targets.node_types)
                for at, each in enumerate(manifest.node_types)
            ],
            [name.triple for name in manifest.edge_names],
            [
                each.columns.width + AGE_WIDTH * bool(model.edge_age and each.columns.time)
                for each in manifest.edge_types
            ],
            [each.columns.weight for each in manifest.edge_types],
            targets.node_types,
            None if targets.edges else outputs,
            counts,
            list(map(int, relations)) if any(counts) and all(map(str.isdecimal, relations)) else [],
        )

    @classmethod
    def plain(cls) -> "ModelDims":
        """Return placeholder dimensions of a homogeneous graph, for use before the real graph has been read."""
        return cls([NODE_TYPE], [16], [0], [(NODE_TYPE, EDGE_TYPE, NODE_TYPE)], [0], [False], [0], 2)

    @property
    def widths(self) -> list[int]:
        """Each node type's input width. A type with neither features nor learned embeddings gets a constant 1."""
        return [max(1, features + learned) for features, learned in zip(self.features, self.learned, strict=True)]

    @property
    def is_homogeneous(self) -> bool:
        return len(self.node_types) == len(self.edge_types) == 1 and not any(self.edge_relations)

    @property
    def is_named(self) -> bool:
        """Whether the graph names its types. If not, it has only the default node type and edge type."""
        return self.edge_types != [(NODE_TYPE, EDGE_TYPE, NODE_TYPE)] or not self.is_homogeneous

    @property
    def ends(self) -> list[tuple[int, int]]:
        """The indices of each edge type's source and target node types."""
        return [(self.node_types.index(source), self.node_types.index(target)) for source, _, target in self.edge_types]

    @property
    def relations(self) -> list[int]:
        """Each relation's value in `edge_type`: its name if all names are numbers, and otherwise its index.

        An edge type without a relation column is one relation.
        """
        if any(self.edge_relations):
            return self.relation_numbers or list(range(self.relation_spans[-1].stop))
        names = [relation for _, relation, _ in self.edge_types]
        return list(map(int, names)) if all(map(str.isdecimal, names)) else list(range(len(names)))

    @property
    def relation_spans(self) -> list[slice]:
        """Each edge type's part of `relations`."""
        return [slice(*each) for each in pairwise(accumulate((max(1, n) for n in self.edge_relations), initial=0))]

    @property
    def joining_advice(self) -> str:
        """A sentence to end an error with if the edge types seem to come from an `edge_type` array, or else ""."""
        is_numbered = bool(self.relation_numbers) or all(each[1].isdecimal() for each in self.edge_types)
        is_numbered &= len(self.node_types) == 1
        return ". Or build the store without its relations, as graph.ignore: [edge_type] does" * is_numbered

    def inputs(self, stored: Features | None = None) -> Features:
        """Describe the input features on a homogeneous graph: `stored` if that has the full width, or else dense."""
        if stored is not None and stored.width == self.widths[0]:
            return stored
        return Features([FeatureGroup("x", self.widths[0])], "float32", "dense", 0)
