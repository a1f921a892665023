"""`Schema`: which tables of a database become node types, with their keys, times and features."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from raygnn.graph.format.build_config import BuildConfig
from raygnn.sources.database.features import FeatureChoice
from raygnn.sources.database.keys import ForeignKey, Keys, foreign_keys, primary_keys
from raygnn.sources.database.leaks import Leaks, Seeds, find_leaks
from raygnn.sources.database.tables import Tables
from raygnn.sources.database.times import Time, event_times, inferred_times, resolve_times
from raygnn.sources.database.workspace import Copy
from raygnn.sources.tables.columns.implied import EVENT_TIME
from raygnn.sources.tables.columns.splits import is_named_split, may_be_split, snake_case
from raygnn.sources.tables.columns.values import is_date, is_number
from raygnn.spec.database import NONE, table_key
from raygnn.spec.errors import InputError, excerpt, listing
from raygnn.spec.tables import Feature

_INHERITED = {"query", "scale", "missing", "na_values", "match_case", "date_order", "decimal"}


@dataclass(frozen=True)
class Schema:
    tables: Tables
    """Only those that become node types."""
    target: str | None
    """The table whose rows are predicted, unless the task is on edges."""
    keys: Keys
    foreign_keys: Sequence[ForeignKey]
    times: Mapping[str, Time]
    features: Mapping[str, list[Feature]]

    def rows(self, table: str) -> str:
        """Return a subquery for the rows that become nodes. A frozen database keeps later rows only as seeds."""
        copy, is_early = self.tables.copies[table], "true" if table == self.target else self.is_early(table)
        if table not in self.times or (is_early == "true" and not self.times[table].lacking):
            return copy.sql
        return f"(FROM {copy.sql} SEMI JOIN (FROM {self.times[table].sql} WHERE {is_early}) USING (row))"

    def is_early(self, table: str) -> str:
        """Return SQL that tells from a row's `time` whether it is still in the database when that is frozen."""
        graph = self.tables.graph
        if not (
            graph.database and graph.database.freeze and graph.split and graph.split.starts and table in self.times
        ):
            return "true"
        return f"{self.times[table].number} <= {graph.split.starts[1]!r}"

    def split_columns(self, table: str) -> list[int]:
        """Return the labelled table's columns that are, or may be, the split."""
        if table != self.target:
            return []
        copy, split = self.tables.copies[table], self.tables.graph.split
        named = copy.index(split.column) if split and split.column else None
        free = [(at, copy.names[at]) for at in self.tables.free_columns(table)]
        found = [
            at
            for at, name in free
            if is_named_split(name) or (may_be_split(name) and self.tables.says_train(table, at))
        ]
        return sorted(found if named is None else {*found, named})

    def spelled_out(self) -> dict[str, dict[str, Any]]:
        """Return `graph.database.tables` with all that was inferred, as a job file would have it."""
        result = {}
        for name, copy in self.tables.copies.items():
            key, time, features = self.keys[name], self.times.get(name), self.features[name]
            written = [item.model_dump(mode="json", exclude_defaults=True) for item in features]
            result[name] = self.tables.specs[name].model_dump(
                mode="json", include=_INHERITED, exclude_defaults=True
            ) | {
                "id": False if key is None else copy.names[key],
                "foreign_keys": dict(x.spelled(self.tables, self.keys) for x in self.foreign_keys if x.table == name),
                "time": time.name if time else False,
                "features": [item["column"] if len(item) == 1 else item for item in written],
            }
        return result


def infer_schema(tables: Tables, build_config: BuildConfig, target: str | None, labels: Copy | None) -> Schema:
    """Settle what the job leaves unset. `labels` is the table `task.labels`, if there is one."""
    keys = primary_keys(tables)
    return schema_with(tables, build_config, target, labels, keys, foreign_keys(tables, keys))


def schema_with(
    tables: Tables,
    build_config: BuildConfig,
    target: str | None,
    labels: Copy | None,
    keys: Keys,
    links: Sequence[ForeignKey],
) -> Schema:
    """Do the rest of `infer_schema`, once the keys are known."""
    tables, links = connected(tables, links, target)
    label_time = None if labels is None else _label_time(tables, build_config, labels)
    names = {name: spec.time for name, spec in tables.specs.items() if spec.time is not None}
    is_temporal = label_time is not None or _has_timed_seeds(tables, target)
    names |= inferred_times(tables, links) if is_temporal else {}
    schema = Schema(tables, target, keys, links, resolve_times(tables, links, names), {})
    leaks = Leaks(set(), set())
    if target is not None and build_config.learns and build_config.withholds:
        leaks = find_leaks(tables, links, schema.times, _seeds(schema, build_config, labels, label_time))
        schema = _without_leaking_keys(schema, leaks)
    if build_config.learns and not tables.graph.static:
        _check_times(schema, is_temporal)
    named = build_config.task.labels.label_columns if build_config.task.labels else []
    return replace(schema, features=_features(schema, leaks, named, is_temporal))


def connected(tables: Tables, links: Sequence[ForeignKey], target: str | None) -> tuple[Tables, list[ForeignKey]]:
    """Keep the tables that foreign keys join to `target`, or without one to any other table."""
    reached = {each.table for each in links} if target is None else {target}
    while (
        more := {x for each in links if reached & {each.table, each.parent} for x in (each.table, each.parent)}
        - reached
    ):
        reached |= more
    if not (links := [each for each in links if each.table in reached]):
        found = (f"{name} ({listing(map(excerpt, copy.names), 6)})" for name, copy in tables.copies.items())
        raise InputError(
            f"graph.database: no foreign key joins {target or 'any table'} to a table, so there are no edges. Name "
            f"them under {table_key('TABLE', 'foreign_keys')}, as in {{customer: customers}}. The tables that have "
            f"rows, with their headers, are {listing(found, 5)}"
        )
    if apart := [name for name in tables.copies if name not in reached]:
        tables.notes.append(f"Not used, since no foreign key joins them to the rest: the tables {listing(apart, 50)}.")
    copies = {name: copy for name, copy in tables.copies.items() if name in reached}
    return replace(tables, copies=copies, specs={name: tables.specs[name] for name in copies}), links


def _label_time(tables: Tables, build_config: BuildConfig, labels: Copy) -> int | None:
    """Return the time column of `task.labels`, as the reader of tables will choose it."""
    assert build_config.task.labels is not None
    if (given := build_config.task.labels.time) is not None:
        return labels.find(given, "task.labels.time")
    names = [name for name in labels.names if re.fullmatch(EVENT_TIME, snake_case(name))]
    return next((labels.index(name) for name in names if not tables.graph.ignores(name)), None)


def _has_timed_seeds(tables: Tables, target: str | None) -> bool:
    """Tell whether the rows that are predicted have times, or in a task on edges whether any rows do."""
    for name, spec in tables.specs.items():
        is_open = spec.time is None and not tables.graph.static
        if target in (name, None) and (spec.time or (is_open and event_times(tables, name))):
            return True
    return False


def _check_times(schema: Schema, is_temporal: bool) -> None:
    """Refuse a database in which a seed may see rows from after its label."""
    tables, static = schema.tables, "set graph.static: true"
    for name in () if is_temporal else (name for name, spec in tables.specs.items() if spec.time != NONE):
        if (
            own := [schema.times[name].name]
            if name in schema.times
            else [tables.copies[name].names[at] for at in event_times(tables, name)]
        ):
            raise InputError(
                f"graph.database: {name} has times, in {own[0]!r}, and the labels have none, so a seed would see rows "
                f"from after its label. Give the labels a time, or if all rows are known when you predict, {static}"
            )
    for link in (each for each in schema.foreign_keys if is_temporal and each.table not in schema.times):
        timed = [
            each.parent for each in schema.foreign_keys if each.table == link.table and each.parent in schema.times
        ]
        example = f", or the row that it takes its time from, as in time: {timed[0]}" if timed else ""
        raise InputError(
            f"{table_key(link.table, 'time')}: its rows have no time, so every seed would see them all, even later "
            f"ones. Name its column{example}. If the tables without a time do not change, {static}"
        )


def _seeds(schema: Schema, build_config: BuildConfig, labels: Copy | None, label_time: int | None) -> Seeds:
    """Return the labelled rows. If the splits are given as times, those are only the training rows."""
    table, listed, split = str(schema.target), build_config.task.labels, build_config.split
    copy, time = schema.tables.copies[table], schema.times.get(table)
    source = copy if labels is None or listed is None else labels
    names = listed.label_columns if listed else schema.tables.specs[table].label
    y = f"[{', '.join(f't.c{at}::VARCHAR' for at in map(source.index, names) if at is not None)}]::VARCHAR[]"
    rows = f"SELECT row, {y} AS y FROM {copy.sql} AS t"
    if listed is not None:
        own, key = source.find(listed.id, "task.labels.id"), schema.keys[table]
        equal = f"t.c{own}::VARCHAR = {'(p.row + 1)' if key is None else f'p.c{key}'}::VARCHAR"
        kind = pa.null() if label_time is None else source.types[label_time]
        moment = f"epoch(t.c{label_time})" if is_date(kind) else f"t.c{label_time}" if is_number(kind) else "NULL"
        rows = f"SELECT p.row, {y} AS y, {moment} AS moment FROM {source.sql} AS t JOIN {copy.sql} AS p ON {equal}"
    if label_time is None:
        rows = f"SELECT row, y, {time.number if time else 'NULL'} AS moment FROM ({rows})"
        rows += f" JOIN {time.sql} USING (row)" if time else ""
    is_training = f"moment IS NULL OR moment < {split.starts[0]!r}" if split and split.starts else "true"
    return Seeds(table, f"(FROM ({rows}) WHERE {is_training})", build_config.task.has_numeric_labels)


def _without_leaking_keys(schema: Schema, leaks: Leaks) -> Schema:
    """Drop the foreign keys that give the label away, unless the job lists them."""
    tables = schema.tables
    leaking = [
        each
        for each in schema.foreign_keys
        if tables.specs[each.table].foreign_keys is None
        and (
            each in leaks.foreign_keys
            or (each.parent != schema.target and (each.table, each.columns[0]) in leaks.columns)
        )
    ]
    if not leaking:
        return schema
    names = (tables.shown(each.table, each.columns[0]) for each in leaking)
    tables.notes.append(f"Not used, for giving the label away: the foreign keys {listing(names, 50)}.")
    leaks.columns.update((each.table, at) for each in leaking for at in each.columns)
    tables, links = connected(tables, [each for each in schema.foreign_keys if each not in leaking], schema.target)
    times = {name: time for name, time in schema.times.items() if name in tables.copies}
    return replace(schema, tables=tables, foreign_keys=links, times=times)


def _features(schema: Schema, leaks: Leaks, labels: Iterable[str], is_temporal: bool) -> dict[str, list[Feature]]:
    """Return every table's features. `labels` name the columns of `task.labels`, which no guessed feature may share."""
    tables, features, leaking = schema.tables, {}, []
    choice = FeatureChoice(tables, schema.times, is_temporal=is_temporal)
    for name, copy in tables.copies.items():
        if (given := tables.specs[name].features) is not None:
            features[name] = [each for item in given for each in _single_columns(item, copy, name)]
            continue
        taken = {schema.keys[name], *(at for each in schema.foreign_keys if each.table == name for at in each.columns)}
        taken |= {*schema.split_columns(name), schema.times[name].column if name in schema.times else None}
        free = [at for at in tables.free_columns(name) if at not in taken]
        own = {at for table, at in leaks.columns if table == name} | {
            copy.index(x) for x in labels if name == schema.target
        }
        leaking += [tables.shown(name, at) for at in free if at in own]
        features[name] = choice.features(name, [at for at in free if at not in own], schema.rows(name))
    tables.notes.extend([f"Not used, for giving the label away: {listing(leaking, 50)}."] * bool(leaking))
    tables.notes.extend(choice.notes())
    return features


def _single_columns(item: Feature, copy: Copy, table: str) -> list[Feature]:
    """Return a feature for each column of a range `FIRST..LAST`, or else the feature itself."""
    name, key = str(item.column), table_key(table, "features")
    first, last = (name, name) if ".." not in name or copy.index(name) is not None else name.split("..", 1)
    start, stop = copy.find(first, key) if first else 0, copy.find(last, key) if last else len(copy.names) - 1
    if start > stop:
        raise InputError(f"{key}: in {copy.origin}, {first!r} comes after {last!r}. Turn the range round")
    return [item.model_copy(update={"column": each}) for each in copy.names[start : stop + 1]]
