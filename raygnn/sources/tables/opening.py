"""Open a job's tables, and detect the time and split columns that the job does not name."""

from collections.abc import Callable, Sequence
from functools import partial

from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.chunks import MOST_RELATIONS
from raygnn.graph.format.schema import EdgeName
from raygnn.sources.tables.columns.implied import EVENT_TIME, TIME, ImpliedColumns
from raygnn.sources.tables.columns.splits import SplitColumns
from raygnn.sources.tables.files.table import Table
from raygnn.sources.target_types import target_node_type
from raygnn.spec.errors import InputError
from raygnn.spec.graph import Graph
from raygnn.spec.tables import EdgeTable, Labelled, LabelTable, NodeTable
from raygnn.spec.task import Task


class OpenTables:
    """A job's node, edge and label tables, opened, with their implied time and split columns detected.

    `node_type` is the node type that the task predicts, and `target_edges` names the edge table that it predicts.
    Either may be None. `split` is the detected split, if there is one.
    """

    def __init__(
        self, graph: Graph, build_config: BuildConfig, open_with: Callable[[Labelled, str, Sequence[str]], Table]
    ):
        """Open each table with `open_with(section, key, names)`, where `names` are further columns to read."""
        task, node_tables = build_config.task, graph.node_tables
        labelled = [name for name, spec in node_tables.items() if spec.label]
        self.node_type = None if task.on_edges else target_node_type(task, list(node_tables), labelled)
        self.nodes: dict[str, ImpliedColumns[NodeTable]] = {
            name: ImpliedColumns(spec, key, graph, partial(open_with, spec, key))
            for name, spec in node_tables.items()
            if spec.paths
            for key in [graph.node_key(name)]
        }
        self.edges: dict[str, ImpliedColumns[EdgeTable]] = {
            name: ImpliedColumns(spec, key, graph, partial(open_with, spec, key))
            for name, spec in graph.edge_tables.items()
            for key in [graph.edge_key(name)]
        }
        self.labels: ImpliedColumns[LabelTable] | None = None
        if task.labels is not None:
            key = "task.labels"
            self.labels = ImpliedColumns(task.labels, key, graph, partial(open_with, task.labels, key))
        self.target_edges = _target_table(self.edges, task)
        self._own = self.nodes.get(self.node_type) if self.node_type else self.edges.get(self.target_edges or "")
        for name, table in self.edges.items():
            if any(item.withhold for item in table.spec.features) and (
                name != self.target_edges or task.holds_out_edges
            ):
                raise InputError(
                    f"{table.key}.features: withhold keeps a column from the edge whose label is predicted, and "
                    f"{task.name} predicts no labels of these edges. Remove it"
                )
        if task.holds_out_edges and self._own:
            self._own.take_link_label()
        is_timed = build_config.timed is not False and self._take_times(build_config)
        for table in self.edges.values() if build_config.learns else ():
            table.note_unused("weight", "(edge_)?weights?")
            if not is_timed:
                table.note_unused("time", EVENT_TIME, ", since the seeds have no times")
        self.split = self._take_split() if build_config.learns and build_config.split is None else None

    def _take_split(self) -> SplitColumns | None:
        """Detect the split in `task.labels`, or else in the table of the nodes or edges that are predicted."""
        return next(filter(None, (table.take_split() for table in (self.labels, self._own) if table)), None)

    def _take_times(self, build_config: BuildConfig) -> bool:
        """Detect the time columns, and return whether the seeds have times.

        The other tables' times matter only if the seeds have them.
        """
        own, labels, on_edges = self._own, self.labels, build_config.task.on_edges
        if labels and not (own and own.spec.path == labels.spec.path):
            labels.take_time(EVENT_TIME)
            if any(each.spec.time or each.candidate_times(any_date=True) for each in self.edges.values()):
                labels.refuse_ambiguous_times()
        if own and on_edges:
            if not build_config.timed:
                own.skip_constant_times()
            own.take_time(EVENT_TIME)
            own.refuse_ambiguous_times()
        elif own and any(table.spec.time or table.named(EVENT_TIME) for table in self.edges.values()):
            own.take_time(TIME)
            for table in (each for each in self.edges.values() if each.spec.time and not labels):
                own.refuse_candidates(own.named(table.time_pattern))
        elif own:
            own.take_time("time|time_?stamp", unless_feature=True)
        if not (build_config.timed or any(each and each.spec.time for each in (own, labels))):
            return False
        for table in self.edges.values():
            table.take_time(EVENT_TIME)
            for seeds in (each for each in (labels, own) if each and each.spec.time):
                table.take_time(seeds.time_pattern)
            table.refuse_ambiguous_times(any_date=not on_edges)
        untimed = [each.spec for each in self.edges.values() if not each.spec.time]
        for name, nodes in self.nodes.items():
            nodes.take_time(TIME)
            if not on_edges and any(name in (spec.source_type, spec.target_type) for spec in untimed):
                nodes.take_time(EVENT_TIME)
                nodes.refuse_ambiguous_times()
        return True


def _target_table(edges: dict[str, ImpliedColumns[EdgeTable]], task: Task) -> str | None:
    """Return the name of the edge table that the task predicts, before its edge types are known, or None."""
    tables = {name: each.spec for name, each in edges.items()}
    names = {name: EdgeName(str(each.source_type), name, str(each.target_type)) for name, each in tables.items()}
    if task.target is not None and task.on_edges:
        found = [name for name in tables if task.target in (name, str(names[name]))]
        found = found or [name for name, each in tables.items() if each.relation]
        found = [name for name in found if len(found) == 1 or _has_relation(edges[name], task.target)]
    else:
        found = [name for name in tables if names[name] not in [each.reversed() for each in names.values()]]
        found = [name for name in found if tables[name].label and task.has_labels] or found
    return found[0] if task.on_edges and found else None


def _has_relation(table: ImpliedColumns[EdgeTable], wanted: str) -> bool:
    spec, file = table.spec, table.file
    column = file.find(str(spec.relation), f"{table.key}.relation")
    found = file.rows.query([column], f"SELECT DISTINCT c{column}::VARCHAR FROM part LIMIT {MOST_RELATIONS}")
    return any(wanted in (name, f"{spec.source_type}__{name}__{spec.target_type}") for (name,) in found)
