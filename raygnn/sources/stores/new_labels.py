"""The labels or the split that a job gives beside `graph.store`, in place of the store's own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.build_config import BuildConfig, check_task
from raygnn.graph.format.chunks import Labels, NodeSet
from raygnn.graph.format.manifest import Manifest, Targets, target_file
from raygnn.graph.format.schema import find_node_type
from raygnn.sources.conforming import conformed_labels
from raygnn.sources.trained import TRAINED_SCHEMA, TrainedGraph
from raygnn.spec.errors import InputError
from raygnn.spec.graph import Graph

if TYPE_CHECKING:
    from raygnn.sources.tables.files.saved_table import ReadDataset


class NewLabels:
    """Reads `task.labels` and `graph.split` for the nodes of a store."""

    def __init__(
        self,
        graph: Graph,
        manifest: Manifest,
        build_config: BuildConfig,
        trained: TrainedGraph | None,
        read_dataset: "ReadDataset | None",
    ) -> None:
        """The labels are adapted to the model `trained`."""
        assert graph.store is not None
        if trained is not None:
            build_config = replace(build_config, timed=bool(trained.targets.time))
        self.store, self.manifest, self._build_config, self._trained = graph.store, manifest, build_config, trained
        task, split = build_config.task, build_config.split
        self._has_labels, self._tables = task.labels is not None, None
        if task.on_edges or manifest.targets.edges is not None:
            what = "holds only the edges of its training split" if manifest.targets.holds_out_edges else "is for edges"
            what = what if manifest.targets.edges else "has labels of nodes"
            raise InputError(
                f"{'task.labels' if task.labels else 'graph.split'}: {self.store} {what}. Remove the key, or "
                "partition the graph again from its input"
            )
        if not self._has_labels:
            check_task(task, manifest, self.store)
            if target_file("train", "y") not in manifest.files:
                raise InputError(f"graph.split: {self.store} has no labels to split. Give some with task.labels")
        if split and split.column and not (split.table or self._has_labels):
            raise InputError(
                f"graph.split: {self.store} has no column {split.column!r}. Name the table that has it with "
                "graph.split.table, or give fractions"
            )
        if self._has_labels or (split and split.table):
            from raygnn.sources.tables.graph import LabelTables

            self._tables = LabelTables(graph, build_config, read_dataset)

    def fingerprint(self) -> Any:
        tables, trained = self._tables and self._tables.fingerprint(), self._trained
        return [self.manifest.fingerprint, self.manifest.builder, tables, trained and TRAINED_SCHEMA.dump(trained)]

    def read(
        self, steps: Steps, nodes: Sequence[NodeSet], own: Callable[[], Labels], notes: list[str]
    ) -> tuple[Labels, BuildConfig]:
        """Return the labels, and the settings with which to split them. `own` reads the store's."""
        build_config = self._build_config
        task, names = build_config.task, [each.name for each in nodes]
        stored = self.manifest.targets.node_type
        labelled = nodes[stored if task.target is None else find_node_type(task.target, names, "task.target")]
        if self._has_labels:
            assert self._tables is not None
            return self._conformed(steps, self._tables.read(steps, labelled, notes)), build_config
        labels = own()
        if self._tables is not None:
            if labels.node is not None:
                raise InputError(
                    f"graph.split.table: a node may have several labels in {self.store}. Give task.labels, with the "
                    "column beside the labels"
                )
            labels = replace(labels, split=self._tables.read(steps, labelled, notes).split)
        # These labels have been transformed, and checked for leaks.
        build_config = replace(build_config, task=task.model_copy(update={"transform": None}), withholds=False)
        return self._conformed(steps, labels), build_config

    def described(self, targets: Targets) -> Targets:
        return targets if self._has_labels else replace(targets, transform=self.manifest.targets.transform)

    def _conformed(self, steps: Steps, labels: Labels) -> Labels:
        if self._trained is None:
            return labels
        return conformed_labels(steps, labels, self._trained.targets, learns=self._build_config.learns)
