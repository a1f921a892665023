"""Guess an edge table's source and target columns (its "ends"), and whether they refer to one node type or two."""

import re
from functools import partial

from raygnn.sources.guessing.tables import GuessedTable
from raygnn.sources.tables.columns.id_text import FRACTION
from raygnn.sources.tables.columns.implied import EVENT_TIME
from raygnn.sources.tables.columns.splits import snake_case
from raygnn.sources.tables.parts.sql import tuples
from raygnn.spec.errors import InputError

_SIDES = r"source|src|from|head|target|dst|dest|destination|to|tail|origin|node"
_DIRECTIONS = rf"{_SIDES}|start|end|left|right|[a-z]|\d+"
_ROLES = (  # Roles between nodes of one type, so `follower` and `followee` are not two types.
    r"follow(er|ee|ed|ing|s)|friend|neighbou?r|sender|receiver|recipient|pay(er|ee)|call(er|ee)|cit(ing|ed|er)"
    r"|parent|child|manager|boss|referr(er|ed)|trust(er|or|ee)|rate[re]|orig|contact|other|peer|ego|alter"
    r"|home|away|winner|loser"
)
_ITEMS = (
    r"item|movie|film|product|book|song|track|artist|article|video|game|ad|business|shop|store|merchant|venue|place"
    r"|isbn|asin|sku|course|recipe|tag"
)
_USERS = r"user|customer|client|account|member|author|student|buyer|seller"
_EVENTS = r"tx|txn|trans(action)?|event|order|rating|review|payment|transfer|call|message|interaction|link|record"
_COLUMNS_SEEN = 32
_FEWEST_EDGES = 20  # With fewer, sources and targets may share no id by chance.
_LEAST_EXPECTED_LOOPS, _ALIKE_RANGES = 5, 0.8


def find_ends(table: GuessedTable) -> tuple[int, int]:
    """Return the source and target columns: those named so, or else the two that most likely hold node ids."""
    file = table.file
    if len(file.names) < 2:
        raise InputError(f"--edges: {file.origin} has one column. Edges need two, of the ids at their ends")
    ends = table.usual("source")[:1] + table.usual("target")[:1]
    if len(ends) < 2 and _is_triples(table):
        table.take("relation", 1)
        ends = [0, 2]
    if len(ends) < 2:
        free = [at for at in table.free if at not in table.named("(edge_?|row_?)?id|index")]
        free = free if len(free) > 1 else list(range(len(file.names)))[-2:]
        ends = sorted(sorted(free[:_COLUMNS_SEEN], key=partial(_likeness_to_an_end, table), reverse=True)[:2])
    table.take("source", ends[0])
    table.take("target", ends[1])
    if table.keys.get("header") is False and ends == [0, 1]:
        del table.keys["source"], table.keys["target"]
    return ends[0], ends[1]


def _likeness_to_an_end(table: GuessedTable, column: int) -> tuple[bool, ...]:
    """Return a sort key: whether a column can hold node ids, whether its name says so, and whether they repeat."""
    name, values = snake_case(table.file.names[column]), table.head(column)
    is_quantity = re.fullmatch(EVENT_TIME, name) or any(re.fullmatch(FRACTION, each or "") for each in values)
    repeats = len(set(values)) < len(values)
    is_of_rows = re.fullmatch(rf"({_EVENTS})_?id", name) and not repeats
    is_named = re.fullmatch(rf"\w+id|(\w+_)?({_SIDES}|{_ROLES}|{_ITEMS}|{_USERS})(_?(\d|name|account))?", name)
    return not (is_quantity or is_of_rows), bool(is_named), bool(is_named and repeats)


def type_names(table: GuessedTable, ends: tuple[int, int], *, are_listed: bool, kind: str) -> tuple[str, str] | None:
    """Return names for the source and target node types, or None if both ends seem to be of one type.

    `are_listed` is whether the node table has the ids of both ends. `kind` is what that table lists, such as `user`.
    """
    kinds = [kind_of(table.file.names[end]) for end in ends]
    are_named = all(kinds) and kinds[0] != kinds[1]
    source, target = (f"c{end}::VARCHAR" for end in ends)
    pairs = f"WITH pairs AS MATERIALIZED (SELECT DISTINCT {source} AS s, {target} AS t FROM whole)"
    found = table.query(
        ends,
        f"{pairs}, both_ends AS (SELECT a.n * b.n AS n FROM (SELECT s, count(*) AS n FROM pairs GROUP BY s) AS a "
        "JOIN (SELECT t, count(*) AS n FROM pairs GROUP BY t) AS b ON s = t) "
        "SELECT count(*), (SELECT count(*) FROM both_ends), "
        "bool_and(try_cast(s AS BIGINT) IS NOT NULL AND try_cast(t AS BIGINT) IS NOT NULL), count_if(s = t)::BIGINT, "
        "(SELECT sum(n) FROM both_ends) / count(*), max(try_cast(s AS BIGINT)), max(try_cast(t AS BIGINT)) FROM pairs",
    )
    ((edges, shared, are_numbers, loops, expected_loops, last_source, last_target),) = tuples(found)
    if not shared:
        are_two = not are_listed and (are_named or edges >= _FEWEST_EDGES)
    elif not are_numbers or (any(kinds) and not are_named):  # Only numeric ids overlap by chance.
        are_two = False
    elif are_named:
        has_items = sum(re.fullmatch(_ITEMS, each) is not None for each in kinds) == 1
        may_be_one = (are_listed and kind not in kinds) or expected_loops >= _LEAST_EXPECTED_LOOPS
        are_two = has_items or bool(loops) or not may_be_one
    else:  # Two separate numberings have different maxima, and give about as many self-loops as chance would.
        low, high = sorted([last_source, last_target])
        is_by_chance = _LEAST_EXPECTED_LOOPS <= expected_loops < 3 * loops < 9 * expected_loops
        are_two = not are_listed and is_by_chance and low < _ALIKE_RANGES * high
    return None if not are_two else (kinds[0], kinds[1]) if are_named else ("source", "target")


def kind_of(column: str) -> str:
    """Return the entity that a column of ids is named after, such as `user` for `fromUserId`, or else ""."""
    words = re.findall(r"[^\W\d_]+|\d+", snake_case(column))
    words = [re.sub(r"(?<=\w{4})id$", "", word) for word in words]
    return "_".join(word for word in words if not re.fullmatch(rf"ids?|idx|key|no|name|{_DIRECTIONS}|{_ROLES}", word))


def _is_triples(table: GuessedTable) -> bool:
    """Tell whether a table of three columns has a relation between its ends, as knowledge graphs do."""
    if len(table.file.names) != 3 or table.taken or len(table.free) != 3:
        return False
    if table.usual("relation") == [1]:
        return True
    heads, middles, tails = (set(table.head(at)) for at in range(3))
    is_text = not any(re.fullmatch(r"[-\d.]*", each or "") for each in middles)
    return is_text and not middles & (heads | tails) and bool(heads & tails)
