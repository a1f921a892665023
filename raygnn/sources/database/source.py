"""`DatabaseSource`: the `Source` for `graph.database`."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb

from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.chunks import GraphInput
from raygnn.sources.database.catalog import KEY, Catalog, StoredTable
from raygnn.sources.database.expansion import Expansion
from raygnn.sources.database.queries import Query
from raygnn.sources.database.schema import Schema, infer_schema
from raygnn.sources.database.sql import connect
from raygnn.sources.database.tables import Tables
from raygnn.sources.database.workspace import Copy, Workspace
from raygnn.sources.tables.columns.text import text_digests
from raygnn.sources.tables.files.saved_table import ReadDataset
from raygnn.sources.tables.files.session import Inputs, NamedFile, find_inputs, fingerprint_of, local_session
from raygnn.sources.tables.graph import read_graph
from raygnn.sources.target_types import target_node_type
from raygnn.spec.database import Database, DatabaseTable, table_key
from raygnn.spec.defaults.settings import settings_of
from raygnn.spec.errors import InputError, excerpt, listing, suggest
from raygnn.spec.graph import Graph
from raygnn.spec.inputs import tables_of
from raygnn.spec.loading.loader import load_section


@dataclass(frozen=True)
class OpenDatabase:
    tables: Tables
    target: str | None
    labels: Copy | None
    """The table `task.labels`, if the job has one."""


class DatabaseSource:
    """A graph given as a database. The constructor finds its files and checks its queries."""

    has_relations = False

    def __init__(self, graph: Graph, build_config: BuildConfig, read_dataset: ReadDataset | None = None) -> None:
        assert graph.database is not None
        self._graph, self._database, self._build_config = graph, graph.database, build_config
        self._specs = _with_trained(graph.database, list(build_config.node_features))
        for name, spec in self._specs.items():
            if spec.query:
                Query.parse(spec.query, table_key(name, "query"))
        labels = build_config.task.labels
        self._label_query = Query.parse(labels.query, "task.labels.query") if labels and labels.query else None
        self._catalog = Catalog.of(graph.database.path)
        self._sections = {key: table for key, table in tables_of(graph, build_config.task) if table.path is not None}
        self._inputs = {key: find_inputs(table, f"{key}.path", read_dataset) for key, table in self._sections.items()}

    def fingerprint(self) -> Any:
        database, graph, unmoved = self._database, self._graph, ["path", "model"]
        labels = self._build_config.task.labels
        features = [item for spec in self._specs.values() for item in spec.features or ()]
        return [
            {name: fingerprint_of(files) for name, files in self._catalog.files.items()},
            {key: (settings_of(x, unmoved), fingerprint_of(self._inputs[key])) for key, x in self._sections.items()},
            {name: settings_of(spec, unmoved) for name, spec in self._specs.items()},
            text_digests(features, self._build_config),
            settings_of(labels, unmoved) if labels and labels.query else None,
            [database.exclude, database.freeze and graph.split and graph.split.starts, graph.static],
        ]

    @contextmanager
    def open(self, steps: Steps) -> Iterator[GraphInput]:
        build_config, task = self._build_config, self._build_config.task
        with TemporaryDirectory(dir=steps.scratch) as scratch:
            with self.opened(Path(scratch)) as database:
                schema = infer_schema(database.tables, build_config, database.target, database.labels)
                expansion = Expansion(schema)
                graph, inputs = expansion.graph(), dict[Any, Inputs](expansion.files)
                if task.labels and database.labels and self._label_query:
                    copy = database.labels
                    path = database.tables.work.saved(f"SELECT * EXCLUDE (row) FROM {copy.sql}", copy.names)
                    inputs[path] = NamedFile(path, copy.origin)
                    task = task.model_copy(update={"labels": task.labels.model_copy(update={"path": path})})
            given = {id(table.path): self._inputs[key] for key, table in self._sections.items()}
            task = task if task.on_edges else task.model_copy(update={"target": database.target})
            read = read_graph(
                graph,
                replace(build_config, task=task),
                steps,
                lambda table: given[id(table.path)] if id(table.path) in given else inputs[table.path],
            )
            notes = [*schema.tables.notes, *read.notes, *self._what_is_seen(schema)]
            starts = self._graph.split.starts if self._database.freeze and self._graph.split else None
            labels = replace(read.labels, frozen_at=(starts or [])[1:])
            yield replace(read, labels=labels, notes=notes, conventions={"database": schema.spelled_out()})

    @contextmanager
    def opened(self, scratch: Path) -> Iterator[OpenDatabase]:
        """Copy the tables to `scratch`, and run the queries."""
        with (
            _as_os_errors(),
            self._catalog.open(scratch) as stored,
            connect(scratch, readable=[scratch]) as db,
            local_session(scratch) as session,
        ):
            stored, specs = self._named_tables(stored)
            work = Workspace(
                db, scratch, session, str(self._catalog.place), stored, specs, self._database.query_timeout_s
            )
            yield self._copied(work, self._in_use(stored, specs, session.notes), specs)

    def _named_tables(
        self, stored: Mapping[str, StoredTable]
    ) -> tuple[dict[str, StoredTable], dict[str, DatabaseTable]]:
        """Add the tables that have a `path`, and give the job's sections the stored tables' own names."""
        stored, specs, names = dict(stored), {}, {name.lower(): name for name in stored}
        for given, spec in self._specs.items():
            name = given if given in self._build_config.node_features else names.get(given.lower(), given)
            if name != (own := names.get(given.lower(), name)):
                stored[name] = stored.pop(own)
            if spec.path is not None:
                inputs = self._inputs[table_key(given)]
                if not isinstance(inputs, list):
                    raise InputError(f"{table_key(given, 'path')}: a database's tables are files. Save it as one")
                stored = {key: each for key, each in stored.items() if each.files != inputs} | {
                    name: StoredTable(inputs)
                }
            elif name not in stored and not spec.query:
                raise InputError(
                    f"{table_key(given)}: {self._catalog.place} has no such table. {suggest(given, stored)}"
                )
            specs[name] = spec
        return stored, specs

    def _in_use(
        self, stored: Mapping[str, StoredTable], specs: Mapping[str, DatabaseTable], notes: list[str]
    ) -> list[str]:
        """Return the tables that may become node types. The file of `task.labels` never does."""
        if self._database.trained and self._build_config.node_features:
            return list(self._build_config.node_features)
        listed = [each for key, each in self._inputs.items() if not key.startswith(KEY) and isinstance(each, list)]
        others = {str(file) for files in listed for file in files}
        names = [x for x, each in stored.items() if not each.is_view and others.isdisjoint(map(str, each.files))]
        if skipped := [name for name in self._catalog.others if not name.endswith((".yaml", ".yml", ".schema.json"))]:
            notes.append(f"Not taken for tables, by their names: {listing(skipped, 8)}.")
        return sorted(name for name in {*names, *specs} if not self._database.excludes(name))

    def _copied(self, work: Workspace, names: list[str], given: Mapping[str, DatabaseTable]) -> OpenDatabase:
        task, notes = self._build_config.task, work.session.notes
        copies = {name: work.table(name) for name in names}
        self._check_exclusions(work, copies)
        specs = {name: given.get(name, DatabaseTable.model_construct()) for name in names}
        labelled = [name for name, spec in specs.items() if spec.label]
        target = None if task.on_edges else target_node_type(task, names, labelled)
        if target and not (specs[target].label or task.labels) and copies[target].index("label") is not None:
            specs[target] = specs[target].model_copy(update={"label": ["label"]})
        for name, spec in specs.items() if self._build_config.learns else ():
            for label in spec.label:
                copies[name].find(label, table_key(name, "label"))
        if target and self._build_config.learns and not (specs[target].label or task.labels):
            raise InputError(
                f"{table_key(target, 'label')}: is missing. Name the column to predict, or give task.labels"
            )
        if empty := [name for name, copy in copies.items() if not copy.rows and name not in given and name != target]:
            notes.append(f"Not used, for having no rows: the tables {listing(empty, 50)}.")
        labels = None
        if task.labels and self._label_query:
            labels = work.result(self._label_query, task.labels)
        elif task.labels:
            labels = work.copy_of(self._inputs["task.labels"], task.labels, "task.labels")
        copies = {name: copy for name, copy in copies.items() if name not in empty}
        return OpenDatabase(Tables(work, self._graph, copies, {x: specs[x] for x in copies}, notes), target, labels)

    def _check_exclusions(self, work: Workspace, copies: Mapping[str, Copy]) -> None:
        known = [*work.stored, *work.specs, *(f"{name}.{column}" for name, x in copies.items() for column in x.names)]
        for entry in self._database.exclude if self._build_config.learns else ():
            if entry.strip().lower() not in map(str.lower, known):
                raise InputError(f"{KEY}.exclude: there is no table or TABLE.COLUMN {entry!r}. {suggest(entry, known)}")

    def _what_is_seen(self, schema: Schema) -> list[str]:
        """Say which of the two kinds of test a score is from."""
        split = self._graph.split
        if self._database.freeze and split:
            if not schema.times:
                raise InputError(f"{KEY}.freeze: no table has a time. Give the tables theirs, or remove this key")
            return [
                f"The database is frozen at {split.test_from}: no seed sees a later row. Test scores are those of a "
                "forecast made then for the whole period."
            ]
        return [
            "The database is not frozen: a test seed sees all rows up to its own time. Test scores are those of a "
            "model whose data is kept up to date. graph.database.freeze changes that."
        ] * bool(schema.times and self._build_config.learns)


def _with_trained(database: Database, node_types: list[str]) -> dict[str, DatabaseTable]:
    """Return the job's sections for its tables. For a trained model, they default to what was settled for it."""
    specs = dict(database.tables)
    for name, values in database.trained.items() if node_types else ():
        own = next((specs.pop(each) for each in list(specs) if each.lower() == name.lower()), None)
        given = {key: value for key, value in own or () if value != DatabaseTable.model_fields[key].default}
        values = {key: value for key, value in values.items() if key != "query" or "path" not in given}
        specs[name] = load_section(DatabaseTable, values, table_key(name)).model_copy(update=given)
    return specs


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """DuckDB works in a bounded memory, and spills to the disk."""
    try:
        yield
    except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
        code = errno.ENOMEM if isinstance(error, duckdb.OutOfMemoryException) else errno.EIO
        raise OSError(code, excerpt(str(error).splitlines()[0], 300)) from None
