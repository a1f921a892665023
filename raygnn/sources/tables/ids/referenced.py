"""Collect the ids of a node type that has no table from its edges and labels, in order of first appearance.

A shuffle by hash brings each id's mentions together, and a second one sorts the ids by their first mention. The first
also sends all spellings of an id, such as `2` and `2.0`, to one task.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs, Piece
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Block, Needs, task
from raygnn.graph.format import chunks
from raygnn.sources.tables.columns.categories import missing_markers
from raygnn.sources.tables.columns.id_text import (
    FRACTION,
    ROUNDED,
    are_integers,
    cell_text,
    differ,
    in_nfc,
    matches,
    refuse_rounded,
    without_zeros,
)
from raygnn.sources.tables.columns.values import MISSING, is_number
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.ids.node_ids import NodeIds
from raygnn.sources.tables.parts.buckets import MOST_BUCKETS, Bucket, Buckets, pack, scattered, unpack
from raygnn.sources.tables.parts.cells import joined, may_contain
from raygnn.sources.tables.parts.header import Header
from raygnn.sources.tables.parts.index import bucket_of
from raygnn.spec.errors import InputError, counted, excerpt

Use = tuple[Table, list[int]]
"""A table, and its columns that hold node ids."""
EDGES = "the edges"
_COLLECTING, _KEYS_SEEN = "collecting the ids", 1000
_USE_SHIFT = 44
"""A mention's `place` is the number of its use, shifted by this, plus twice its row, plus 1 in a second column."""


def referenced_ids(steps: Steps, edges: Sequence[Use], labels: Sequence[Use], key: str, notes: list[str]) -> NodeIds:
    """`2.0` becomes `2`, except with `match_case` or beside ids such as `2.5`. Markers such as `NULL` are no ids."""
    uses, absent = [*edges, *labels], f"{key} has no table, and no edge names a node of it. Give it one or the other"
    if not uses:
        raise InputError(absent)
    cells = sum(len(file.rows) * len(columns) for file, columns in uses)
    count = min(cells // chunks.nodes_per_task() + 1, MOST_BUCKETS)
    tasks = [
        each
        for use, (file, columns) in enumerate(uses)
        for each in file.rows.tasks(columns, _mentions, columns, use, count, row_bytes=96 * len(columns))
    ]
    mentions = steps.run(_COLLECTING, tasks)
    as_written = all(file.spec.match_case for file, _ in uses) or any(piece["has_fraction"] for piece in mentions)
    words = [*MISSING, *(word.lower() for file, _ in uses for word in file.spec.na_values or ())]
    arguments = len(uses), as_written, words, min(_KEYS_SEEN, 4 * _KEYS_SEEN // count + 50)
    tasks = [task(4 * each.nbytes + 64 * each.rows, _merged, each, *arguments) for each in Buckets(mentions)]
    merged = steps.run(_COLLECTING, tasks)
    steps.drop(mentions)
    _check_spellings(uses, merged, as_written)

    parts = np.array([_place(use, part.first) for use, (file, _) in enumerate(uses) for part in file.rows.parts])
    arguments_ = _markers(uses, merged), len(edges), parts
    firsts = steps.run(
        _COLLECTING, [task(8 * len(each["seen"]), _by_part, each["seen"], *arguments_) for each in merged]
    )
    steps.drop(merged)
    if not sum(piece["ids"] for piece in firsts):
        raise InputError(absent)
    if unlinked := sum(piece["unlinked"] for piece in firsts):
        notes.append(f"No edge names {counted(unlinked, 'id')} of task.labels. Those are nodes without neighbours.")
    are_text = any(not (file.is_text or is_number(file.types[at])) for file, columns in uses for at in columns)
    kind = pa.int64() if not are_text and all(piece["are_integers"] for piece in firsts) else pa.string()
    blocks = [Block(partial(_in_order, each, kind), each.rows, Needs(4 * each.nbytes)) for each in Buckets(firsts)]
    return NodeIds(steps, blocks, EDGES, any(piece["has_zeros"] for piece in firsts))


def _check_spellings(uses: Sequence[Use], merged: Sequence[Piece], as_written: bool) -> None:
    def first(name: str) -> list[tuple[str, str]]:
        found = sorted(example for piece in merged for example in piece[name])[:1]
        return [(uses[place >> _USE_SHIFT][0].place(place % (1 << _USE_SHIFT) // 2), key) for place, key in found]

    for place, key in () if all(file.spec.match_case for file, _ in uses) else first("other_form"):
        raise InputError(
            f"{place}: the id {excerpt(key)!r} is in another Unicode form elsewhere, so it would be two nodes. "
            "Normalise the ids to NFC, or give the tables match_case: true if they differ"
        )
    for place, key in first("whole_elsewhere") if as_written else ():
        raise InputError(
            f"{place}: the id {excerpt(key)!r} is written as a whole number elsewhere, so it would be another node. "
            "Write each id in one way"
        )
    for place, key in () if as_written else first("rounded"):
        refuse_rounded(place, key)


def _markers(uses: Sequence[Use], merged: Sequence[Piece]) -> list[list[str]]:
    """Return, for each use, the texts that mean a missing id there. The first ids show what real ones look like."""
    some = [key for _, key in sorted(example for piece in merged for example in piece["some"])[:_KEYS_SEEN]]
    found, markers = {word for piece in merged for word in piece["words"]}, []
    for file, _ in uses:
        words = {*MISSING, *(word.lower() for word in file.spec.na_values or ())}
        empty, doubtful = missing_markers({*some, *(word for word in found if word.lower() in words)}, file.spec)
        markers.append(sorted(empty | (doubtful & {"None"})))
    return markers


def _place(use: int, row: Any) -> Any:
    return (use << _USE_SHIFT) + 2 * row


def _first_places(keys: pa.Array, places: np.ndarray, uses: int = 1) -> tuple[pa.Array, np.ndarray]:
    """Return each distinct key with its least place, or with `uses`, once for each use that has it."""
    encoded, none = keys.dictionary_encode(), np.iinfo(np.int64).max
    codes, least = encoded.indices.to_numpy().astype(np.int64), np.full(len(encoded.dictionary) * uses, none)
    np.minimum.at(least, codes * uses + (places >> _USE_SHIFT) % uses, places)
    found = np.flatnonzero(least < none)
    return encoded.dictionary if uses == 1 else encoded.dictionary.take(found // uses), least[found]


def _mentions(file: Header, batch: pa.Table, columns: Sequence[int], use: int, buckets: int) -> Outputs:
    keys = pa.concat_arrays([cell_text(batch[f"c{column}"]) for column in columns])
    places = np.concatenate([_place(use, batch["row"].to_numpy()) + at for at in range(len(columns))])
    keys, places = _first_places(keys.drop_null(), places[np.asarray(keys.is_valid())])
    run = scattered(pa.table({"key": keys, "place": places}), bucket_of(in_nfc(without_zeros(keys)), buckets), buckets)
    return {**run, "has_fraction": may_contain(keys, b".") and bool(matches(keys, FRACTION).any())}


def _merged(bucket: Bucket, uses: int, as_written: bool, words: Sequence[str], sample: int) -> Outputs:
    """Keep each key's first mention in each use, and report what the driver needs in order to check the spellings."""
    table = bucket.read()
    keys, places = _first_places(joined(table["key"]), table["place"].to_numpy(), uses)

    def first(texts: pa.Array, where: np.ndarray, count: int = 1) -> list[tuple[int, str]]:
        rows = (rows := np.flatnonzero(where))[np.argsort(places[rows])[:count]]
        return list(zip(places[rows].tolist(), texts.take(rows).to_pylist(), strict=True))

    def also_written(others: pa.Array) -> list[tuple[int, str]]:
        is_changed = differ(keys, others)
        return first(keys, is_changed & np.asarray(pc.is_in(others, keys))) if is_changed.any() else []

    tidy = without_zeros(keys)
    final = keys if as_written else tidy
    return {
        "seen": pack(pa.table({"key": final, "place": places})),
        "other_form": also_written(in_nfc(keys)),
        "whole_elsewhere": also_written(tidy),
        "rounded": first(tidy, matches(tidy, ROUNDED)) if may_contain(tidy, b"~.+") else [],
        "words": final.filter(pc.is_in(pc.utf8_lower(final), pa.array(words))).unique().to_pylist(),
        "some": first(final, np.ones(len(final), bool), sample),
    }


def _by_part(seen: StoredArray, markers: Sequence[list[str]], edge_uses: int, parts: np.ndarray) -> Outputs:
    """Drop the markers, and send each id to the part that first mentions it. `parts` has their first places."""
    table = next(unpack(seen))
    keys, places = joined(table["key"]), table["place"].to_numpy()
    is_kept = np.ones(len(keys), bool)
    for use, words in (each for each in enumerate(markers) if each[1]):
        is_kept &= (places >> _USE_SHIFT != use) | ~np.asarray(pc.is_in(keys, pa.array(words)))
    keys, places = _first_places(keys.filter(is_kept), places[is_kept])
    return {
        **scattered(pa.table({"key": keys, "place": places}), parts.searchsorted(places, "right") - 1, len(parts)),
        "ids": len(keys),
        "unlinked": int(np.count_nonzero(places >> _USE_SHIFT >= edge_uses)),
        "are_integers": are_integers(keys),
        "has_zeros": bool(differ(keys, without_zeros(keys)).any()),
    }


def _in_order(bucket: Bucket, kind: pa.DataType) -> list[pa.Array]:
    table = bucket.read()
    return [joined(table["key"]).take(np.argsort(table["place"].to_numpy())).cast(kind)]
