"""Select rows of an `edge_index`: each relation's by `edge_type`, and the true links by `edge_label`."""

import numpy as np

from raygnn.graph.compiled import group_by, id_dtype
from raygnn.graph.format.chunks import MOST_RELATIONS
from raygnn.graph.format.schema import EdgeName
from raygnn.spec.errors import InputError, counted

_IGNORE_TYPES = "or set graph.ignore: [edge_type] to give all edges one type"


def relation_rows(name: EdgeName, edge_type: np.ndarray, edges: int, where: str) -> dict[EdgeName, np.ndarray]:
    """Return the rows of each relation that occurs. Relations are named and sorted by their `edge_type` value."""
    if edge_type.shape not in ((edges,), (edges, 1)) or edge_type.dtype.kind not in "biufU":
        raise InputError(
            f"{where}: edge_type is {edge_type.dtype} of shape {edge_type.shape}. Give a whole number for each of "
            f"the {edges:,} edges, {_IGNORE_TYPES}"
        )
    values = np.unique(edge_type)
    if values.dtype.kind != "U" and (odd := values[~np.isfinite(values) | (values < 0) | (values % 1 != 0)]).size:
        raise InputError(f"{where}: edge_type holds {odd[0]}. Number the relations from 0, {_IGNORE_TYPES}")
    if len(values) > MOST_RELATIONS:
        raise InputError(
            f"{where}: edge_type has {len(values):,} different values, and the limit is {MOST_RELATIONS:,}. "
            f"Merge the rare ones, {_IGNORE_TYPES}"
        )
    relations = [each if isinstance(each, str) else str(int(each)) for each in values.tolist()]
    rows = group_by(np.searchsorted(values, edge_type.reshape(edges)), len(values))
    return {
        EdgeName(name.source, relation, name.target, name.relation): members.astype(id_dtype(edges))
        for relation, members in zip(relations, rows, strict=True)
    }


def gives_labels_away(rows_of_relations: list[np.ndarray], edge_label: np.ndarray) -> bool:
    """Return whether the relation leaks the label, because all edges of each relation have the same one."""
    return all((edge_label[rows] == edge_label[rows[0]]).all() for rows in rows_of_relations)


def find_links(edge_label: np.ndarray, edges: int, where: str, notes: list[str]) -> np.ndarray | None:
    """Return a mask of the true links if `edge_label` is 0 or 1. For other labels, such as ratings, return None."""
    is_flat = edge_label.shape in ((edges,), (edges, 1)) and edge_label.dtype.kind in "biuf"
    values = set(np.unique(edge_label[~np.isnan(edge_label)])[:4].tolist()) if is_flat else set()
    if values - {0} == {-1, 1}:
        raise InputError(
            f"{where}: edge_label holds -1 and 1. If -1 marks pairs that are no links, write 0 for it. If every row "
            "is a link, set graph.ignore: [edge_label]"
        )
    if values != {0, 1}:
        notes += ["Not used: edge_label, since every edge is a link to predict."]
        return None
    is_link = np.asarray(edge_label != 0).reshape(edges)
    notes.append(
        f"Left out for being no links (edge_label is 0): {counted(edges - int(is_link.sum()), 'pair')}. "
        "graph.ignore: [edge_label] makes every row a link."
    )
    return is_link
