"""What a model is given and must return, type by type. It needs no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from raygnn.graph.format.manifest import Manifest
from raygnn.graph.format.schema import FeatureGroup, Features, find_node_type
from raygnn.spec.graph import EDGE_TYPE, NODE_TYPE

if TYPE_CHECKING:
    from raygnn.spec.job import Model


@dataclass(frozen=True)
class ModelDims:
    node_types: list[str]
    features: list[int]
    learned: list[int]
    """The widths of what follows each type's features."""
    edge_types: list[tuple[str, str, str]]
    edge_features: list[int]
    edge_weights: list[bool]
    wanted: list[int]
    """The node types whose outputs the task needs."""
    outputs: int | None
    """None for a task on edges, which takes embeddings of any width."""

    @classmethod
    def of(cls, manifest: Manifest, model: "Model", outputs: int) -> "ModelDims":
        """`outputs` is the task's `output_width`."""
        names, targets = [each.name for each in manifest.node_types], manifest.targets
        for name in model.embeddings if isinstance(model.embeddings, dict) else ():
            find_node_type(name, names, "model.embeddings")
        return cls(
            names,
            [each.features.width for each in manifest.node_types],
            [model.learned_width(each.name, each.features.width) for each in manifest.node_types],
            [name.triple for name in manifest.edge_names],
            [each.columns.width for each in manifest.edge_types],
            [each.columns.weight for each in manifest.edge_types],
            targets.node_types,
            None if targets.edges else outputs,
        )

    @classmethod
    def plain(cls) -> "ModelDims":
        """Return one that stands in for a graph that has not been read."""
        return cls([NODE_TYPE], [16], [0], [(NODE_TYPE, EDGE_TYPE, NODE_TYPE)], [0], [False], [0], 2)

    @property
    def widths(self) -> list[int]:
        """A type with neither features nor learned embeddings has a constant 1."""
        return [max(1, features + learned) for features, learned in zip(self.features, self.learned, strict=True)]

    @property
    def is_homogeneous(self) -> bool:
        return len(self.node_types) == len(self.edge_types) == 1

    @property
    def is_named(self) -> bool:
        return self.edge_types != [(NODE_TYPE, EDGE_TYPE, NODE_TYPE)] or not self.is_homogeneous

    @property
    def ends(self) -> list[tuple[int, int]]:
        return [(self.node_types.index(source), self.node_types.index(target)) for source, _, target in self.edge_types]

    @property
    def relations(self) -> list[int]:
        """Each edge type's value in `edge_type`: its own name if all are numbers, and otherwise its place."""
        names = [relation for _, relation, _ in self.edge_types]
        return list(map(int, names)) if all(map(str.isdecimal, names)) else list(range(len(names)))

    @property
    def joining_advice(self) -> str:
        """For an error's end, if the edge types look like those of an `edge_type` array."""
        is_numbered = len(self.node_types) == 1 and all(each[1].isdecimal() for each in self.edge_types)
        return ". Or build the store without its relations, as graph.ignore: [edge_type] does" * is_numbered

    def inputs(self, stored: Features | None = None) -> Features:
        """Of a graph of one type."""
        if stored is not None and stored.width == self.widths[0]:
            return stored
        return Features([FeatureGroup("x", self.widths[0])], "float32", "dense", 0)
