"""Guess a job's `graph` and `task` from a table of edges and an optional table of nodes."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.sources.guessing.columns import read_label, take_features, take_split, take_time
from raygnn.sources.guessing.ends import find_ends, kind_of, type_names
from raygnn.sources.guessing.tables import GuessedTable, open_table
from raygnn.sources.tables.files.session import local_session
from raygnn.spec.errors import InputError, excerpt, listing, suggest

_COLUMNS_SEEN, _MOST_IDS = 8, 0.9


@dataclass(frozen=True)
class Guess:
    """A guessed job: its `graph` section, its task's name, and notes that explain the guesses to the user."""

    graph: dict[str, Any]
    task: str
    notes: list[str]
    tables: list[dict[str, Any]]
    """The sections of `graph` that have a `path`."""
    is_temporal: bool = False
    """Whether the graph is a database whose rows are predicted as of their own times."""


def guess_job(nodes_path: str | None, edges_path: str, label: str | None) -> Guess:
    with local_session() as session:
        edges = open_table(session, edges_path, "--edges", label)
        ends = find_ends(edges)
        seen = [{text for text in edges.head(end) if text} for end in ends]
        nodes = None if nodes_path is None else open_table(session, nodes_path, "--nodes", label, seen[0] | seen[1])
        tables = [edges] if nodes is None else [nodes, edges]
        notes = [
            f"{each.file.origin} seems to have no header, so its columns are named 0, 1 and so on."
            for each in tables
            if each.keys.get("header") is False
        ]
        labelled, y = _take_label(tables, label)
        graph = _types(nodes, edges, ends, seen, notes)
        graph |= _take_columns(nodes, edges, labelled, y, notes)
    if labelled is None or y is None:
        notes.append("No column is named like a label, so links are predicted. --label names one.")
        task = "link_prediction"
    else:
        task = f"{'edge' if labelled is edges else 'node'}_{'regression' if y.dtype.kind == 'f' else 'classification'}"
    return Guess(graph, task, notes, [each.keys for each in tables])


def _take_label(tables: list[GuessedTable], label: str | None) -> tuple[GuessedTable | None, np.ndarray | None]:
    """Return the table that has the label, preferring the node table, and a sample of its labels."""
    for table in tables:
        columns = table.usual("label") if label is None else table.file.find_any([label])
        if columns and columns[0] in table.taken:
            raise InputError(f"--label: {label!r} holds the ids at one end of the edges. Name another column")
        if columns:
            table.take("label", columns[0])
            return table, read_label(table, columns[0])
    if label is not None:
        names = [excerpt(name) for table in tables for name in table.file.names]
        origins = " or ".join(table.file.origin for table in tables)
        raise InputError(f"--label: there is no column {excerpt(label)!r} in {origins}. {suggest(label, names)}")
    return None, None


def _types(
    nodes: GuessedTable | None, edges: GuessedTable, ends: tuple[int, int], seen: list[set[str]], notes: list[str]
) -> dict[str, Any]:
    """Return `graph`'s keys for the tables: `nodes` and `edges`, or `node_types` and `edge_types` for two types.

    `seen` has a sample of the source ids and one of the target ids.
    """
    shares, kind = [0.0, 0.0], ""
    if nodes is not None:
        nodes.take("id", column := _id_column(nodes, seen[0] | seen[1]))
        listed = nodes.query([column], f"SELECT c{column}::VARCHAR FROM whole").column(0)
        shares = [_share_listed(ids, listed) for ids in seen]
        kind = kind_of(nodes.file.names[column]) or kind_of(Path(nodes.keys["path"]).stem).removesuffix("s")
    types = type_names(edges, ends, are_listed=min(shares) > _MOST_IDS, kind=kind)
    source, target = (excerpt(edges.file.names[end]) for end in ends)
    taken = f"The columns {source!r} and {target!r} of {edges.file.origin} are taken for the edges' ends, and"
    if types is None:
        notes.append(f"{taken} both for ids of one type of node.")
        return ({} if nodes is None else {"nodes": nodes.keys}) | {"edges": edges.keys}
    node_types: dict[str, Any] = {name: {} for name in types}
    notes.append(f"{taken} for ids of two types of node, {types[0]} and {types[1]}.")
    if nodes is not None:
        own = max((0, 1), key=lambda end: (types[end] == kind, shares[end], len(seen[end])))
        node_types[types[own]] = nodes.keys
        notes.append(f"{nodes.file.origin} is taken for the nodes of the type {types[own]}.")
    edges.keys |= {"source_type": types[0], "target_type": types[1]}
    name = re.sub(r"[\W_]+", "_", Path(edges.keys["path"]).name.partition(".")[0]).strip("_")[:64]
    return {"node_types": node_types, "edge_types": {name or "edges": edges.keys}}


def _share_listed(ids: set[str], listed: pa.ChunkedArray) -> float:
    """Return the fraction of `ids` that are in `listed`, the node table's ids."""
    whole = pa.array([each.removesuffix(".0") for each in ids], pa.string())
    return float(pc.mean(pc.is_in(whole, listed.cast(pa.string()).combine_chunks()).cast(pa.int8())).as_py() or 0)


def _id_column(nodes: GuessedTable, ends: set[str]) -> int:
    """Return the node table's id column: one called `id` or `node_id`, or else the best of the first few.

    A column is better if it has no repeated value, and then if it has more of `ends`, a sample of the edges' ids.
    """
    if named := nodes.named(r"(node_?)?id"):
        return named[0]

    def score(at: int) -> tuple[bool, int]:
        values = nodes.head(at)
        return len({*values} - {None}) == len(values), len(ends.intersection(values))

    first = (at for at in range(min(_COLUMNS_SEEN, len(nodes.file.names))) if at not in nodes.taken)
    return max((*nodes.usual("id"), *first), key=score, default=0)


def _take_columns(
    nodes: GuessedTable | None,
    edges: GuessedTable,
    labelled: GuessedTable | None,
    y: np.ndarray | None,
    notes: list[str],
) -> dict[str, Any]:
    """Give the other columns their roles, and return the keys of `graph` that follow from them."""
    seeds, graph = labelled or edges, dict[str, Any]()
    if split := take_split(seeds, notes):
        graph["split"] = split
    for column in edges.usual("relation")[:1]:
        edges.take("relation", column)
    if take_time(seeds, notes, by_values=seeds is edges) and seeds is not edges:
        take_time(edges, notes, by_values=True)
    if nodes is not None:
        take_features(nodes, y if nodes is labelled else None, notes)
    if edges is labelled:
        take_features(edges, y, notes)
    elif edges.free:
        notes.append(
            f"Not used from {edges.file.origin}: {listing(excerpt(edges.file.names[at]) for at in edges.free)}."
        )

    if "relation" in edges.keys:
        edges.keys["reverse"] = True
    elif not re.match(r"#\s*Directed graph(?! \(each unordered)", edges.first_line):  # as SNAP's files begin
        graph["undirected"] = True
    tables = [edges] if nodes is None else [nodes, edges]
    unused = [each.file.names[at] for each in tables for at in each.free]
    return graph | ({"ignore": list(dict.fromkeys(unused))} if unused else {})
