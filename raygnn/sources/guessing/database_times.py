"""Guess the times of a database's tables for `raygnn init`. In doubt, a seed sees too little, and not the future."""

from collections.abc import Sequence

from raygnn.sources.database.keys import ForeignKey
from raygnn.sources.database.tables import Tables, stem
from raygnn.sources.database.times import NEARLY_ALL, event_times, look_up_times, possible_times
from raygnn.spec.errors import listing

_ENTITIES = stem(
    "account author buyer client company customer driver employee member merchant movie patient person player product "
    "seller student subscriber supplier user vendor"
).split("_")


def guess_times(tables: Tables, links: Sequence[ForeignKey], target: str) -> dict[str, str]:
    """Return each table's `time`, or none at all unless the labelled rows are events."""
    columns = {name: own for name in tables.copies if (own := _own_times(tables, links, name))}
    times = {name: own[0] for name, own in columns.items()}
    while more := _inherited(tables, links, times):
        times |= more
    later = _with_later_rows(tables, links, times, target) if target in times else []
    if target not in times or (later and stem(target).rpartition("_")[2] in _ENTITIES):
        if any(event_times(tables, name) for name in tables.copies) or columns:
            tables.notes.append(
                f"The label is taken to describe each row of {target} today, so the model sees all rows, whatever "
                "their dates. For a forecast, give task.labels with the time as of which each is predicted."
            )
        return {}
    shown = (f"{name}.{time}" if name in columns else f"{name} from {time}" for name, time in times.items())
    tables.notes.append(
        f"Taken for the rows' times: {listing(shown, 50)}. Each row of {target} is predicted from what was known at "
        "its time."
    )
    if others := [f"{name}.{column}" for name, own in columns.items() for column in own[1:]]:
        tables.notes.append(f"Not taken for times, for being later than those: {listing(others, 50)}.")
    if later:
        tables.notes.append(
            f"So it does not see its later rows in {listing(later)}. If the label describes it today, set every time "
            "to false, and graph.static to true."
        )
    return times


def _own_times(tables: Tables, links: Sequence[ForeignKey], table: str) -> list[str]:
    """Return the columns that may be a table's time, and that most rows have, the earliest first."""
    means, copy = dict[str, float](), tables.copies[table]
    for name in (copy.names[at] for at in possible_times(tables, table, links)):
        time = look_up_times(tables, links, {table: name})[table]
        count, mean = tables.work.first(f"SELECT count(*), avg({time.number}) FROM {time.sql}")
        means |= {name: mean} if 2 * count > copy.rows else {}
    return sorted(means, key=means.__getitem__)


def _inherited(tables: Tables, links: Sequence[ForeignKey], times: dict[str, str]) -> dict[str, str]:
    """Give each table that has no time that of the table it refers to whose rows tend to be the latest."""
    found, known = dict[str, str](), look_up_times(tables, links, times)
    for name, copy in (each for each in tables.copies.items() if each[0] not in times):
        ranks = dict[str, tuple[bool, float]]()
        for link in (each for each in links if each.table == name and each.parent in times):
            time = known[link.parent]
            count, mean = tables.work.first(
                f"SELECT count(*), avg({time.number}) FROM {link.sql} JOIN {time.sql} AS p ON parent = p.row"
            )
            is_only = sum((each.table, each.parent) == (name, link.parent) for each in links) == 1
            way = link.parent if is_only and copy.index(link.parent) is None else copy.names[link.columns[0]]
            ranks |= {way: (count >= NEARLY_ALL * copy.rows, mean)} if 2 * count > copy.rows else {}
        found |= {name: max(ranks, key=ranks.__getitem__)} if ranks else {}
    return found


def _with_later_rows(tables: Tables, links: Sequence[ForeignKey], times: dict[str, str], table: str) -> list[str]:
    """Return the tables with rows that refer to a row of `table`, and are later than it."""
    known, found = look_up_times(tables, links, times), dict[str, None]()
    for link in (each for each in links if each.parent == table and each.table in times):
        own, theirs = (
            f"(SELECT row, {known[name].number} AS moment FROM {known[name].sql})" for name in (link.table, table)
        )
        rows = f"{link.sql} AS k JOIN {own} AS t USING (row) JOIN {theirs} AS p ON parent = p.row"
        found |= {link.table: None} if tables.work.first(f"FROM {rows} WHERE t.moment > p.moment LIMIT 1") else {}
    return list(found)
