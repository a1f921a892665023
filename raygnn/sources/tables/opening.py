"""Opens a job's tables, and decides which of them give a time or a split that the job does not name."""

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
    def __init__(
        self, graph: Graph, build_config: BuildConfig, open_with: Callable[[Labelled, str, Sequence[str]], Table]
    ):
        """`open_with` takes a table's section, its key, and the names of more columns to be read."""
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
            table.say_unused("weight", "(edge_)?weights?")
            if not is_timed:
                table.say_unused("time", EVENT_TIME, ", since the seeds have no times")
        self.split = self._take_split() if build_config.learns and build_config.split is None else None

    def _take_split(self) -> SplitColumns | None:
        """That of the labels' own table comes first."""
        return next(filter(None, (table.take_split() for table in (self.labels, self._own) if table)), None)

    def _take_times(self, build_config: BuildConfig) -> bool:
        """Return whether the seeds have times. Only then do the times of the other tables matter."""
        own, labels, on_edges = self._own, self.labels, build_config.task.on_edges
        if labels and not (own and own.spec.path == labels.spec.path):
            labels.take_time(EVENT_TIME)
            if any(each.spec.time or each.perhaps_times(any_date=True) for each in self.edges.values()):
                labels.ask_about_times()
        if own and on_edges:
            if not build_config.timed:
                own.pass_over_constant_times()
            own.take_time(EVENT_TIME)
            own.ask_about_times()
        elif own and any(table.spec.time or table.named(EVENT_TIME) for table in self.edges.values()):
            own.take_time(TIME)
            for table in (each for each in self.edges.values() if each.spec.time and not labels):
                own.ask_about(own.named(table.time_pattern))
        elif own:
            own.take_time("time|time_?stamp", unless_feature=True)
        if not (build_config.timed or any(each and each.spec.time for each in (own, labels))):
            return False
        for table in self.edges.values():
            table.take_time(EVENT_TIME)
            for seeds in (each for each in (labels, own) if each and each.spec.time):
                table.take_time(seeds.time_pattern)
            table.ask_about_times(any_date=not on_edges)
        untimed = [each.spec for each in self.edges.values() if not each.spec.time]
        for name, nodes in self.nodes.items():
            nodes.take_time(TIME)
            if not on_edges and any(name in (spec.source_type, spec.target_type) for spec in untimed):
                nodes.take_time(EVENT_TIME)
                nodes.ask_about_times()
        return True


def _target_table(edges: dict[str, ImpliedColumns[EdgeTable]], task: Task) -> str | None:
    """Return the name of the table whose edges a task is about, before its relations are read."""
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
    found = file.execute(f"SELECT DISTINCT c{column}::VARCHAR FROM {file.rows([column])} LIMIT {MOST_RELATIONS}")
    return any(wanted in (name, f"{spec.source_type}__{name}__{spec.target_type}") for (name,) in found)
