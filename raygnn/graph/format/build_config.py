"""The job settings that shape a store: its labels and splits, and for link prediction its edges too."""

from dataclasses import dataclass, field
from typing import Any

from raygnn.graph.format.manifest import Manifest
from raygnn.graph.format.schema import FeatureGroup, find_edge_types, find_node_type
from raygnn.spec.defaults.settings import settings_of
from raygnn.spec.errors import InputError
from raygnn.spec.graph import RelationLayout, Split
from raygnn.spec.task import Task


@dataclass(frozen=True)
class BuildConfig:
    """What a source and the builder need to know about the job that a store is built for."""

    task: Task = field(default_factory=Task)
    split: Split | None = None
    learns: bool = True
    """Whether the job trains. If it only predicts, labels and splits are not read."""
    node_features: dict[str, list[FeatureGroup]] = field(default_factory=dict)
    """The feature groups of an already trained model that the graph must fit, by node type."""
    edge_features: dict[str, list[FeatureGroup]] = field(default_factory=dict)
    """The same for edges, by the name of their table."""
    timed: bool | None = None
    """Whether that trained model's seeds had times. None if there is no such model."""
    withholds: bool = True
    """Whether feature values are checked for label leakage (`graph.withhold`)."""
    relations: RelationLayout = "types"
    relation_columns: frozenset[str] | None = None
    """The edge tables that have a relation column in an already trained model. If given, it overrules `relations`."""

    def fingerprint(self) -> Any:
        """Return the settings that go into the store's fingerprint. The source's own covers the task's tables."""
        return [
            self.task.name,
            self.task.target,
            self.task.transform,
            self.split and settings_of(self.split, without=["table"]),
            *[self.task.history] * (self.task.history != "train"),
        ]


def check_task(task: Task, manifest: Manifest, store: object, *, learns: bool = True) -> None:
    """Refuse a store that was written for another task."""
    targets, names = manifest.targets, [each.name for each in manifest.node_types]
    fits = task.takes(targets.kind) and task.on_edges == (targets.edges is not None)
    fixed = {"name": task.name if fits else targets.task, "transform": targets.transform}
    fixed |= {"history": targets.history} if learns else {}
    differing = [key for key, value in fixed.items() if getattr(task, key) not in (None, value)]
    if task.target is not None and not differing and targets.edges is None:
        fixed["target"] = names[targets.node_type]
        differing += ["target"] * (find_node_type(task.target, names, "task.target") != targets.node_type)
    elif task.target is not None and not differing and targets.edges is not None:
        every, own = [name for each in manifest.relation_names for name in each], manifest.target_relations
        fixed["target"] = own[0].table if len(own) > 1 else str(own[0])
        differing += ["target"] * ([every[at] for at in find_edge_types(task.target, every, "task.target")] != own)
    for key in differing:
        raise InputError(
            f"task.{key}: {store} was written for {fixed[key] or 'none'}, not {getattr(task, key)}. Change the task, "
            "or partition the graph again with it"
        )
