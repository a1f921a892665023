"""`IdLookup`: replace the ids in a table's columns with the nodes' row numbers, once, and handle unknown ids."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.graph.compiled import id_dtype, offsets
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs, Piece
from raygnn.graph.dataflow.shuffle import sort_by
from raygnn.sources.tables.columns.id_text import ROUNDED, id_text, matches, refuse_rounded
from raygnn.sources.tables.columns.values import MISSING
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.ids.node_ids import FEW, NodeIds
from raygnn.sources.tables.ids.referenced import EDGES
from raygnn.sources.tables.parts.header import Header
from raygnn.sources.tables.parts.index import TextIndex
from raygnn.sources.tables.parts.part import Part
from raygnn.sources.tables.parts.rows import Rows
from raygnn.sources.tables.parts.sql import cursor, query
from raygnn.spec.errors import InputError, counted, excerpt

_NEARLY_ALL, _KEYS_SEEN = 0.95, 1000


@dataclass(frozen=True)
class Grouping:
    """A column by which each part's rows are sorted, and all of its values as text, in that order."""

    column: int
    names: Sequence[str]


@dataclass(frozen=True)
class _End:
    """A column of ids, and the index of the nodes that it refers to."""

    column: int
    index: TextIndex
    as_written: bool

    def texts(self, batch: pa.Table) -> pa.Array:
        return id_text(batch[f"c{self.column}"], as_written=self.as_written)


class IdLookup:
    """A table's rows whose ids are all known. `ends` pairs each column of ids with the nodes that it refers to.

    `noun` is what messages call a row, such as "edge". The constructor raises `InputError` for an unknown id, unless
    the table has `unknown_ids: drop`.
    """

    def __init__(
        self, file: Table, ends: Sequence[tuple[int, NodeIds]], noun: str, key: str, grouping: Grouping | None = None
    ) -> None:
        self._file, self._nodes, self._noun, self._key = file, [nodes for _, nodes in ends], noun, key
        self._ends = [_End(at, nodes.index, nodes.as_written or bool(file.spec.match_case)) for at, nodes in ends]
        columns = [*(column for column, _ in ends), *([grouping.column] if grouping else [])]
        memory = sum({id(end.index): end.index.nbytes for end in self._ends}.values())
        pieces = file.rows.run("matching the ids", columns, _matched, self._ends, grouping, memory=memory, row_bytes=48)
        if unknown := sum(piece["unknown"] for piece in pieces):
            self._report(unknown, pieces)
        parts = [_with_nodes(part, piece, len(ends)) for part, piece in zip(file.rows.parts, pieces, strict=True)]
        self.rows = replace(file.rows, parts=parts)
        self._bounds = np.stack([piece["bounds"].read() for piece in pieces])
        self._groups = [piece["group"] for piece in pieces if grouping]

    def nodes(self, end: int) -> StoredArray:
        """Return the node that each of `rows` has in one column of ids."""
        return StoredArray.joined([part.attached[f"n{end}"] for part in self.rows.parts]).astype(np.int64)

    def row_numbers(self) -> StoredArray:
        """Return each row's number in the table."""
        return StoredArray.joined(list(map(_row_numbers, self.rows.parts)))

    def groups(self) -> StoredArray:
        """Return each row's index into the names of the grouping, as int16."""
        return StoredArray.joined(self._groups)

    def cuts(self, size: int) -> np.ndarray:
        """Cut all rows, ordered by group and then by part, into runs of about `size`.

        Return a row for each cut, the first and the last included, that says where it is among `rows` in each part.
        """
        bounds, parts = self._bounds, len(self._bounds)
        counts = np.diff(bounds).T
        starts, total = offsets(counts.ravel())[:-1], int(counts.sum())
        cuts = np.linspace(0, total, -(-total // size) + 1).astype(np.int64)
        group = (np.searchsorted(starts, cuts, "right") - 1) // parts
        within = np.clip(cuts[:, None] - starts.reshape(counts.shape)[group], 0, counts[group])
        return np.asarray(offsets(bounds[:, -1])[:-1] + bounds.T[group] + within)

    def spans(self, group: int) -> tuple[np.ndarray, np.ndarray]:
        """Return where a group's rows start among `rows` in each part, and how many there are."""
        bounds = self._bounds
        return offsets(bounds[:, -1])[:-1] + bounds[:, group], bounds[:, group + 1] - bounds[:, group]

    def of_groups(self, groups: Sequence[int]) -> tuple[Rows, np.ndarray, np.ndarray]:
        """Return the rows of some groups, and the starts and stops that put them in order, group after group."""
        starts, stops, rows = self._bounds[:, groups], self._bounds[:, np.add(groups, 1)], self.rows
        if list(groups) != list(range(self._bounds.shape[1] - 1)):
            rows = replace(rows, parts=list(map(Part.select, rows.parts, starts, stops)))
        ends = np.cumsum(stops - starts).reshape(starts.shape)
        starts, stops = (ends - (stops - starts)).T.ravel(), ends.T.ravel()
        starts, stops = starts[starts < stops], stops[starts < stops]
        breaks = np.flatnonzero(starts[1:] != stops[:-1])
        return rows, np.append(starts[:1], starts[breaks + 1]), np.append(stops[breaks], stops[-1:])

    def _report(self, count: int, pieces: Sequence[Piece]) -> None:
        """Refuse `count` rows with unknown ids, or note that they are dropped.

        `unknown_ids: drop` is refused too where it would hide a mistake: ids written differently, or nearly all
        dropped. Dropping nearly all rows is allowed if many remain for the number of nodes, as when a small node table
        selects a subgraph from a large edge table.
        """
        file, noun, rows = self._file, self._noun, len(self._file.rows)
        for row, _, text in (piece["rounded"] for piece in pieces if piece["rounded"]):
            refuse_rounded(file.place(row), text)
        row, end, text = next(piece["first"] for piece in pieces if piece["first"])
        problem = "an id is empty" if text is None else f"{excerpt(text)!r} is not an id in {self._nodes[end].origin}"
        if text is not None and text.lower() in MISSING:
            problem = f"an id is {text!r}, which counts as empty"
            problem += " unless this table has na_values: []" * (self._nodes[end].origin == EDGES)
        first = f"{file.place(row)}: {problem}"
        if getattr(file.spec, "unknown_ids", None) != "drop":
            remedy = _remedy(similar := self._similar_ids(end))
            if not similar and count <= FEW * rows:
                remedy = f"Add the missing nodes, or drop these {noun}s with {self._key}.unknown_ids: drop"
            raise InputError(f"{first} ({counted(count, f'such {noun}')} in all). {remedy}")
        similar = self._similar_ids(end) if count > FEW * rows else None
        if similar or (count > _NEARLY_ALL * rows and rows - count < FEW * min(map(len, self._nodes))):
            raise InputError(
                f"{self._key}.unknown_ids: drop would drop {count:,} of {counted(rows, noun)}. "
                f"The first is at {first}. {_remedy(similar)}"
            )
        file.notes.append(f"Warning: dropped {counted(count, noun)} with unknown ids. The first is at {first}.")

    def _similar_ids(self, at: int) -> tuple[str, str] | None:
        """Return an unknown id and the node id that it resembles, as an example for an error message.

        Return None unless at least half of the unknown ids differ from a node's only by case, leading zeros or a
        prefix.
        """
        end, unknown = self._ends[at], list[str]()
        for least in self._file.rows.map([end.column], _least_unknown, end, memory=end.index.nbytes, row_bytes=64):
            unknown = sorted({*unknown, *least})[:_KEYS_SEEN]
        tasks = [block.task(96 * block.rows, _alike, unknown) for block in self._nodes[at].keys if unknown]
        alike = [pair for pairs in self._file.steps.map("matching the ids", tasks) for pair in pairs]
        return min(alike, default=None) if len(dict(alike)) >= FEW * len(unknown) else None


def _with_nodes(part: Part, piece: Piece, ends: int) -> Part:
    return replace(
        part, taken=piece.get("taken", part.taken), attached={f"n{at}": piece[f"n{at}"] for at in range(ends)}
    )


def _row_numbers(part: Part) -> StoredArray:
    assert isinstance(part.taken, StoredArray)
    return part.taken.map(partial(np.add, np.int64(part.first)), np.int64)


def _matched(file: Header, batch: pa.Table, ends: Sequence[_End], grouping: Grouping | None) -> Outputs:
    """Look the ids up. `taken` has the rows that remain, if some are dropped or they are sorted by `grouping`."""
    texts = [end.texts(batch) for end in ends]
    found = [end.index.find(each).astype(id_dtype(len(end.index))) for end, each in zip(ends, texts, strict=True)]
    columns, lacks = {f"n{at}": each for at, each in enumerate(found)}, np.stack([each < 0 for each in found])
    unknown, examples = np.flatnonzero(lacks.any(axis=0)), dict[str, object](first=None, rounded=None)
    if len(unknown):
        end = lacks[:, unknown].argmax(axis=0)
        wrong = pc.choose(end, *(each.take(unknown) for each in texts))
        for name, rows in (("first", [0]), ("rounded", np.flatnonzero(matches(wrong, ROUNDED))[:1].tolist())):
            for at in rows:
                examples[name] = batch["row"][unknown[at]].as_py(), int(end[at]), wrong[at].as_py()
    if len(unknown) or grouping:
        taken = np.flatnonzero(~lacks.any(axis=0)).astype(np.int32)
        columns = {name: each[taken] for name, each in columns.items()} | {"taken": taken}
    bounds = np.array([0, len(batch) - len(unknown)])
    if grouping:
        names = query(batch.select([f"c{grouping.column}"]), "SELECT #1::VARCHAR FROM part").column(0)
        group = pc.index_in(names, pa.array(grouping.names, pa.string())).to_numpy()
        columns["group"] = group[columns["taken"]].astype(np.int16)
        bounds = sort_by(columns["group"], len(grouping.names), columns)
    return {**columns, **examples, "bounds": bounds, "unknown": len(unknown)}


def _least_unknown(file: Header, batch: pa.Table, end: _End) -> list[str]:
    unknown = (texts := end.texts(batch)).filter(end.index.find(texts) < 0).drop_null().unique()
    return list(unknown.filter(pc.not_equal(unknown, "-1")).sort()[:_KEYS_SEEN].to_pylist())


def _alike(keys: Iterable[pa.Array], unknown: Sequence[str]) -> list[tuple[str, str]]:
    """Return each of the `unknown` ids that resembles a key, with the least such key."""
    stem, padded = r"regexp_replace({}, '^(.*[:_/#.-]|\D*)0*(\d+$)|^.*[:_/#]', '\2')", "ltrim(lower({}), '0')"
    ours, theirs = (padded.format(each) for each in ("id", "key"))
    with cursor() as db:
        db.register("nodes", pa.table({"key": pa.chunked_array(keys, pa.string())}).__arrow_c_stream__())
        return db.execute(
            f"SELECT id, min(key) FROM nodes JOIN (SELECT unnest(?) AS id) ON {stem.format(ours)} = "
            f"{stem.format(theirs)} WHERE ends_with({ours}, {theirs}) OR ends_with({theirs}, {ours}) GROUP BY id",
            [unknown],
        ).fetchall()


def _remedy(similar: tuple[str, str] | None) -> str:
    if similar is None:
        return "Check that the right columns and node types are named, or add the missing nodes"
    unknown, known = map(excerpt, similar)
    return f"This table has {unknown!r} where the nodes have {known!r}. Write the ids alike in both"
