"""Guess a job for `raygnn init --database`. It spells out all that a run would infer, and what a run would ask."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa

from raygnn.graph.format.build_config import BuildConfig
from raygnn.sources.database.catalog import Catalog
from raygnn.sources.database.keys import foreign_keys, primary_keys
from raygnn.sources.database.schema import connected, schema_with
from raygnn.sources.database.source import DatabaseSource
from raygnn.sources.database.tables import Tables
from raygnn.sources.guessing.columns import MOST_CLASSES_AS_NUMBERS
from raygnn.sources.guessing.database_times import guess_times
from raygnn.sources.guessing.job import Guess
from raygnn.sources.tables.columns.splits import is_named_split
from raygnn.sources.tables.columns.values import is_number
from raygnn.sources.tables.parts.cells import is_text
from raygnn.spec.database import NONE, Database
from raygnn.spec.errors import InputError, listing
from raygnn.spec.graph import Graph
from raygnn.spec.loading.loader import load_section
from raygnn.spec.task import Task


def guess_database_job(path: str, label: str) -> Guess:
    table, dot, column = _table_and_column(path, label)
    if not (table and dot and column):
        raise InputError(f"--label: write {label!r} as TABLE.COLUMN, as in customers.churned")
    values = {"database": {"path": path, "tables": {table: {"label": column}}}, "static": True}
    try:
        with TemporaryDirectory() as scratch:
            source = DatabaseSource(load_section(Graph, values, "--database"), BuildConfig())
            with source.opened(Path(scratch)) as database:
                return _guess(database.tables, str(database.target), path)
    except InputError as error:
        for key in (f"graph.database.tables.{table}.label:", f"graph.database.tables.{table}:"):
            if str(error).startswith(key) and " has no " in str(error):
                raise InputError(str(error).replace(key, "--label:", 1)) from None
        raise


def _table_and_column(path: str, label: str) -> tuple[str, str, str]:
    """Either name may have dots, as that of the file `dbo.Orders.csv` does."""
    names = Catalog.of(load_section(Database, {"path": path}, "--database").path).files
    table = max((name for name in names if label.lower().startswith(f"{name.lower()}.")), key=len, default=None)
    return label.partition(".") if table is None else (table, ".", label[len(table) + 1 :])


def _guess(tables: Tables, target: str, path: str) -> Guess:
    copy, label = tables.copies[target], tables.specs[target].label[0]
    column = copy.find(label, "--label")
    task = "node_regression" if _is_quantity(tables, target, column) else "node_classification"
    keys = primary_keys(tables, lenient=True)
    tables, links = connected(tables, foreign_keys(tables, keys, lenient=True), target)
    excluded = _not_splits(tables, target)
    times = guess_times(tables, links, target)
    specs = {name: spec.model_copy(update={"time": times.get(name, NONE)}) for name, spec in tables.specs.items()}
    schema = schema_with(replace(tables, specs=specs), BuildConfig(Task(name=task)), target, None, keys, links)
    sections = schema.spelled_out()
    labelling = {"label": copy.names[column]}
    if is_text(copy.types[column]) and _has_lists(tables, target, column):
        labelling["label_separator"] = "|"
        tables.notes.append(f"{tables.shown(target, column)} is taken for several labels in a cell, separated by '|'.")
    sections[target] = labelling | sections[target]
    database: dict[str, Any] = {"path": path, "tables": sections}
    unused = sorted(name for name, each in tables.work.stored.items() if name not in sections and not each.is_view)
    database |= {"exclude": [*unused, *excluded]} if unused or excluded else {}
    graph: dict[str, Any] = {"database": database}
    if times and (untimed := list(dict.fromkeys(x.table for x in schema.foreign_keys if x.table not in schema.times))):
        graph["static"] = True
        tables.notes.append(
            f"The rows of {listing(untimed)} have no times, and are taken not to change (graph.static)."
        )
    return Guess(graph, task, tables.notes, [database], is_temporal=bool(times))


def _is_quantity(tables: Tables, table: str, column: int) -> bool:
    copy = tables.copies[table]
    if not is_number(kind := copy.types[column]) or pa.types.is_boolean(kind):
        return False
    distinct, has_fractions = tables.work.first(
        f"SELECT count(DISTINCT c{column}), bool_or(c{column} % 1 <> 0) FROM {copy.sql}"
    )
    return bool(has_fractions or distinct > MOST_CLASSES_AS_NUMBERS)


def _has_lists(tables: Tables, table: str, column: int) -> bool:
    share = tables.work.first(f"SELECT avg(contains(c{column}, '|')::INT) FROM {tables.copies[table].sql}")[0]
    return bool(share and share > 0.05)


def _not_splits(tables: Tables, table: str) -> list[str]:
    """Return the columns that a run would take for the split by their names, though no row of theirs says `train`."""
    copy = tables.copies[table]
    found = [
        tables.shown(table, at)
        for at in tables.free_columns(table)
        if is_named_split(copy.names[at]) and is_text(copy.types[at]) and not tables.says_train(table, at)
    ]
    tables.notes.extend([f"Not used, for being named like a split without being one: {listing(found)}."] * bool(found))
    return found
