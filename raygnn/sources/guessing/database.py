"""Guess a job for `raygnn init --database`. It spells out all that a run would infer, and what a run would ask."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa

from raygnn.graph.format.build_config import BuildConfig
from raygnn.sources.database.keys import ForeignKey, foreign_keys, primary_keys
from raygnn.sources.database.schema import connected, schema_with
from raygnn.sources.database.source import DatabaseSource
from raygnn.sources.database.tables import Tables
from raygnn.sources.database.times import event_times, possible_times, resolve_times
from raygnn.sources.guessing.columns import MOST_CLASSES_AS_NUMBERS
from raygnn.sources.guessing.job import Guess
from raygnn.sources.tables.columns.values import is_number
from raygnn.spec.database import NONE
from raygnn.spec.errors import InputError, listing
from raygnn.spec.graph import Graph
from raygnn.spec.loading.loader import load_section
from raygnn.spec.task import Task

_MOST_ROWS_OF_A_LOOKUP = 1000  # such as a table of countries


def guess_database_job(path: str, label: str) -> Guess:
    table, dot, column = label.partition(".")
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


def _guess(tables: Tables, target: str, path: str) -> Guess:
    copy, label = tables.copies[target], tables.specs[target].label[0]
    column = copy.find(label, "--label")
    task = "node_regression" if _is_quantity(tables, target, column) else "node_classification"
    keys = primary_keys(tables, lenient=True)
    tables, links = connected(tables, foreign_keys(tables, keys, lenient=True), target)
    times = _times(tables, links, target)
    specs = {name: spec.model_copy(update={"time": times.get(name, NONE)}) for name, spec in tables.specs.items()}
    schema = schema_with(replace(tables, specs=specs), BuildConfig(Task(name=task)), target, None, keys, links)
    sections = schema.spelled_out()
    sections[target] = {"label": copy.names[column], **sections[target]}
    database: dict[str, Any] = {"path": path, "tables": sections}
    if unused := sorted(name for name, each in tables.work.stored.items() if name not in sections and not each.is_view):
        database["exclude"] = unused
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


def _times(tables: Tables, links: Sequence[ForeignKey], target: str) -> dict[str, str]:
    """Return each table's `time`, or none at all unless the labelled rows are events."""
    times = dict[str, str]()
    for name, copy in tables.copies.items():
        full = [
            at
            for at in possible_times(tables, name, links)
            if tables.work.first(f"SELECT count(c{at}) FROM {copy.sql}") == (copy.rows,)
        ]
        times |= {name: copy.names[full[0]]} if full else {}
    while more := _inherited(tables, links, times):
        times |= more
    if target in times and not _is_entity(tables, links, times, target):
        shown = (
            f"{name}.{time}" if tables.copies[name].index(time.partition(".")[0]) is not None else f"{name} from {time}"
            for name, time in times.items()
        )
        tables.notes.append(
            f"Taken for the rows' times: {listing(shown, 50)}. Each row of {target} is predicted from what was known "
            "at its time."
        )
        return times
    if any(event_times(tables, name) for name in tables.copies):
        tables.notes.append(
            f"The label is taken to describe each row of {target} today, so the model sees all rows, whatever their "
            "dates. For a forecast, give task.labels with the time as of which each is predicted."
        )
    return {}


def _inherited(tables: Tables, links: Sequence[ForeignKey], times: dict[str, str]) -> dict[str, str]:
    """Give each table that has no time that of the table it refers to whose rows tend to be the latest."""
    found, known = dict[str, str](), resolve_times(tables, links, times)
    for name in (name for name in tables.copies if name not in times):
        means = dict[str, float]()
        for link in (each for each in links if each.table == name and each.parent in times):
            time = known[link.parent]
            count, mean = tables.work.first(
                f"SELECT count(*), avg({time.number}) FROM {link.sql} JOIN {time.sql} AS p ON parent = p.row"
            )
            is_only = sum((each.table, each.parent) == (name, link.parent) for each in links) == 1
            way = (
                link.parent
                if is_only and tables.copies[name].index(link.parent) is None
                else tables.copies[name].names[link.columns[0]]
            )
            means |= {way: mean} if count == tables.copies[name].rows else {}
        found |= {name: max(means, key=means.__getitem__)} if means else {}
    return found


def _is_entity(tables: Tables, links: Sequence[ForeignKey], times: dict[str, str], table: str) -> bool:
    """Tell a table such as `customers` from one of events: it refers only to lookups, and has later history."""
    parents = [each.parent for each in links if each.table == table != each.parent]
    rows = tables.copies[table].rows
    if any(each in times or tables.copies[each].rows > min(_MOST_ROWS_OF_A_LOOKUP, rows / 4) for each in parents):
        return False
    known, later = resolve_times(tables, links, times), 0
    for link in (each for each in links if each.parent == table and each.table in times):
        own, theirs = (
            f"(SELECT row, {known[name].number} AS moment FROM {known[name].sql})" for name in (link.table, table)
        )
        later += tables.work.first(
            f"SELECT count(*) FROM {link.sql} AS k JOIN {own} AS t USING (row) JOIN {theirs} AS p ON parent = p.row "
            "WHERE t.moment > p.moment"
        )[0]
    return later >= rows
