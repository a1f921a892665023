"""Read one node type: its times, and its features from the node table and from separate files."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from raygnn.graph.format.chunks import NodeSet, Times
from raygnn.graph.format.schema import FeatureGroup
from raygnn.sources.tables.columns.splits import is_left_out, is_named_split
from raygnn.sources.tables.columns.times import save_times
from raygnn.sources.tables.features import FeaturePart, Keyed, check_one_entry_per_node, feature_blocks, table_features
from raygnn.sources.tables.files.session import Inputs, TableSession
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.ids.listed import listed_ids
from raygnn.sources.tables.ids.node_ids import NodeIds
from raygnn.sources.tables.json_features import is_json_table, json_features
from raygnn.spec.errors import InputError, excerpt, listing
from raygnn.spec.tables import Feature, Files, NodeTable
from raygnn.storage.inputs.files import one_file


@dataclass(frozen=True)
class NonFeatureColumns:
    """The names of a node type's columns that must not become features, such as the label and the split."""

    skipped: list[str]
    """The columns to leave out when a whole file is used as features."""
    ignores: Callable[[str], bool]
    labels: Sequence[str] = ()
    """The label columns. Naming one as a feature is an error, unless the feature has `withhold: false`."""
    splits: Sequence[str] = ()
    """The columns that were detected as the split, without the job naming them."""
    has_listed_labels: bool = False
    """Whether the labels come from a separate table, `task.labels`."""
    lacks_split: bool = False
    """Whether the job trains, and no split was either given or detected."""


@dataclass(frozen=True)
class NodeReader:
    """Builds the `NodeSet` of one node type. `file` is its node table, or None if its ids come from the edges."""

    spec: NodeTable
    key: str
    file: Table | None
    session: TableSession
    inputs: Callable[[Files], Inputs]
    not_features: NonFeatureColumns
    trained: list[FeatureGroup]
    """The feature groups of an already trained model, or none."""
    withhold: dict[str, bool] = field(default_factory=dict)
    """The value for `Labels.withhold`: False for each feature read so far that is exempt from the leak checks."""

    @cached_property
    def own_features(self) -> dict[int, list[int]]:
        """The node table's columns for each entry of `features` that names some, by the entry's position."""
        file, items = self.file, enumerate(self.spec.features)
        return {at: self._columns(file, item, [item.column], "") for at, item in items if file and item.column}

    def node_set(self, name: str, ids: NodeIds) -> NodeSet:
        parts = self._feature_parts(ids)
        groups = [group for part in parts for group in part.groups]

        def locate(node: int, column: int) -> str:
            for part in parts:
                for group in part.groups:
                    if column < group.width:
                        name = f"value {column} of " * (group.width > 1) + excerpt(group.name)
                        return f"{part.place(node)}: {name}"
                    column -= group.width
            raise AssertionError(column)

        return NodeSet(name, len(ids), groups, feature_blocks(parts, len(ids)), locate, ids.blocks, self._times())

    def _columns(self, file: Table, item: Feature, names: Sequence[str], key: str) -> list[int]:
        """Return the indices of the feature columns `names`, and refuse a label among them.

        A range skips the split's columns. A column that is named by itself is always used, and is exempt from the leak
        checks.
        """
        columns, labels = [], [label.lower() for label in self.not_features.labels]
        for name in names:
            for column in file.find_all(name, f"{self.key}.features{key}"):
                own = file.names[column]
                is_named = own.lower() == name.strip().lower() and not own.isdecimal()
                if own.lower() in labels and item.withhold is not False:
                    raise InputError(
                        f"{self.key}.features: the label {excerpt(own)!r} cannot also be a feature. "
                        + ("Remove it" if is_named else f"Change {name!r} so that it leaves that column out")
                        + ". If it only shares the name, give it withhold: false" * self.not_features.has_listed_labels
                    )
                if is_named or item.withhold is False:
                    self.withhold[own] = False
                if is_named or ".." not in name or not self._is_left_out_as_split(file, own):
                    columns.append(column)
        return columns

    def _is_left_out_as_split(self, file: Table, name: str) -> bool:
        others = self.not_features
        if others.lacks_split and file is not self.file and is_named_split(name) and not others.ignores(name):
            raise InputError(
                f"{self.key}.features: {file.origin} has the column {excerpt(name)!r}, which looks like a split. Move "
                "it to the labels' table, give graph.split, or list it under graph.ignore to keep it as a feature"
            )
        return is_left_out(name, others.splits, self.trained)

    def _times(self) -> Times | None:
        if self.file is None or self.spec.time is None:
            return None
        return save_times(self.file, self.file.find(self.spec.time, f"{self.key}.time"), self.file.rows)

    def _feature_parts(self, nodes: NodeIds) -> list[FeaturePart]:
        """Return a part for each feature file, and for each run of the node table's columns, in the job's order."""
        key, parts = f"{self.key}.features", list[FeaturePart]()
        for _, run in itertools.groupby(enumerate(self.spec.features), lambda each: each[1].path and id(each[1])):
            items = dict(run)
            first = next(iter(items.values()))
            if first.path is None:
                assert self.file is not None
                columns = [(column, item) for at, item in items.items() for column in self.own_features[at]]
                parts += [table_features(self.file, columns, self.spec, self.trained)] if columns else []
            elif first.is_json and not is_json_table(self.inputs(first)):
                parts.append(json_features(first, one_file(first.path, key), key, self.session, nodes, self.spec))
            else:
                parts.append(self._keyed_table(first, nodes))
            if first.path and first.withhold is False:
                self.withhold.update({group.name: False for group in parts[-1].groups})
        return parts

    def _keyed_table(self, item: Feature, nodes: NodeIds) -> FeaturePart:
        """Open a separate table of features, which is joined to the nodes by id."""
        key, notes, id_name = f"{self.key}.features", self.session.notes, item.id or self.spec.id
        file = self.session.open(
            item, self.inputs(item), [id_name, *(item.columns or ())], key, all_columns=not item.columns
        )
        ids = file.find_ids(id_name, f"{key}: id")
        columns = self._columns(file, item, item.columns or (), ": columns")
        if not item.columns:
            # The label, the split, the time and an index that pandas saved are not features.
            named = [*self.spec.label_columns, *self.not_features.skipped, self.spec.time or ""]
            named = [name for name in named if not any(map(str.isdecimal, name.split("..")))]
            skipped = {
                *(file.names[at].lower() for at in file.find_any(named)),
                *map(str.lower, named),
                "unnamed: 0",
                "",
            }
            columns = [
                index
                for index in file.find_all("..", key)
                if index != ids
                and (name := file.names[index]).lower() not in skipped
                and not self._is_left_out_as_split(file, name)
            ]
            notes.append(f"Features from {file.origin}: {listing((excerpt(file.names[at]) for at in columns), 8)}.")
        if not columns:
            raise InputError(f"{key}: {file.origin} has no column of features beside its ids")
        entries, form = listed_ids(file, ids, self.spec.duplicates, self.key)
        check_one_entry_per_node(nodes, entries, notes)
        items = [(column, item) for column in columns]
        return table_features(file, items, self.spec, self.trained, Keyed(ids, form.keys, nodes.index))
