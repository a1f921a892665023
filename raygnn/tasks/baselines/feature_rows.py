"""Read the features of some seeds as one matrix, and scale them. Only a window of the store is resident at a time."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy import sparse

from raygnn.graph.compiled import offsets
from raygnn.graph.format.manifest import Manifest, node_file, target_file
from raygnn.storage.local_copy import LocalArrays
from raygnn.storage.npy import take_in_windows

Matrix: TypeAlias = "np.ndarray | sparse.csr_array"
_MOST_COLUMNS = 2**14
_MOST_DEVIATIONS = 8.0


def feature_files(manifest: Manifest) -> dict[str, int]:
    """Return the files with the features of the seeds' nodes, and their sizes."""
    names = (
        node_file(partition, node_type, array)
        for node_type in manifest.targets.node_types
        for partition in range(manifest.partitions)
        for array in ("x", "x_indptr", "x_column", "x_value")
        if manifest.node_types[node_type].features.width
    )
    return {name: manifest.files[name] for name in names if name in manifest.files}


class SeedFeatures:
    """A node's features or, for an edge, its source's, its target's, its own, and its relation as one-hot columns."""

    def __init__(self, manifest: Manifest, files: LocalArrays) -> None:
        targets, edges = manifest.targets, manifest.targets.edges
        self._manifest, self._files = manifest, files
        ends = {"node": targets.node_type} | ({"target": edges.target_type} if edges else {})
        self._ends = {array: at for array, at in ends.items() if manifest.node_types[at].features.width}
        self._own = sum(group.width for group in edges.features) if edges else 0
        self._relations = edges.relation_count if edges and edges.relation_count > 1 else 0

    @property
    def exist(self) -> bool:
        return bool(self._ends or self._own)

    @property
    def values_per_row(self) -> int:
        """The mean number of 4-byte values that a row of `read` takes."""
        types = [self._manifest.node_types[at] for at in self._ends.values()]
        sizes = [
            each.features.width if each.features.layout == "dense" else 2 * each.features.entries // each.count
            for each in types
        ]
        return 1 + sum(sizes) + self._own

    def read(self, split: str, rows: np.ndarray) -> Matrix:
        """Return the features of these rows of a split, in float32. The matrix is sparse if a part of it is."""

        def column(array: str) -> np.ndarray:
            return take_in_windows(self._files.map(target_file(split, array)), rows)

        parts = [self._of_nodes(at, column(array)) for array, at in self._ends.items()]
        if self._own:
            parts.append(column("x").astype(np.float32, copy=False))
        if self._relations:
            ones = np.ones(len(rows), np.float32), column("relation"), np.arange(len(rows) + 1)
            one_hot = sparse.csr_array(ones, (len(rows), self._relations))
            parts.append(one_hot.toarray() if self._relations <= self.values_per_row else one_hot)
        if len(parts) == 1:
            return parts[0]
        if all(isinstance(part, np.ndarray) for part in parts):
            return np.hstack(parts)
        return sparse.hstack([sparse.csr_array(part) for part in parts], format="csr")

    def _of_nodes(self, node_type: int, nodes: np.ndarray) -> Matrix:
        described = self._manifest.node_types[node_type]
        owner = np.searchsorted(described.offsets, nodes, "right") - 1
        order = np.argsort(owner, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(owner[order])) + 1)
        asked = [(at := int(owner[group[0]]), nodes[group] - described.offsets[at]) for group in groups]
        if described.features.layout == "sparse":
            parts = [self._sparse_rows(partition, node_type, rows) for partition, rows in asked]
            return sparse.vstack(parts, format="csr")[np.argsort(order)]
        x = np.empty((len(nodes), described.features.width), np.float32)
        for group, (partition, rows) in zip(groups, asked, strict=True):
            found = take_in_windows(self._files.map(node_file(partition, node_type, "x")), rows)
            is_bits = described.features.dtype == "bfloat16"
            x[group] = (found.astype(np.uint32) << 16).view(np.float32) if is_bits else found
        return x

    def _sparse_rows(self, partition: int, node_type: int, rows: np.ndarray) -> sparse.csr_array:
        def take(array: str, places: np.ndarray) -> np.ndarray:
            return take_in_windows(self._files.map(node_file(partition, node_type, array)), places)

        starts, ends = np.split(take("x_indptr", np.append(rows, rows + 1)), 2)
        indptr = offsets(ends - starts)
        places = np.repeat(starts - indptr[:-1], ends - starts) + np.arange(indptr[-1])
        shape = len(rows), self._manifest.node_types[node_type].features.width
        return sparse.csr_array((take("x_value", places), take("x_column", places), indptr), shape)


@dataclass(frozen=True)
class Scaling:
    """Keeps the `columns` that training rows use, and brings their values to about 1.

    A column that is mostly filled is standardised. One that is mostly zero, such as a word's or a category's, is only
    divided by its typical other value, since standardising would make the rarest the largest. Outliers are clipped.
    """

    columns: np.ndarray
    shift: np.ndarray
    factor: np.ndarray

    @classmethod
    def fitted(cls, x: Matrix) -> "Scaling":
        if isinstance(x, np.ndarray):
            filled = np.count_nonzero(x, axis=0)
            columns = _commonest(filled)
            x, filled = _only(x, columns), filled[columns]
            shift = np.where(2 * filled > len(x), x.mean(axis=0, dtype=np.float64), 0).astype(np.float32)
            centred = x - shift
            squares = np.einsum("ij,ij->j", centred, centred, dtype=np.float64)
            filled = np.where(2 * filled > len(x), len(x), filled)
        else:
            filled = np.bincount(x.indices, minlength=x.shape[1])
            columns = _commonest(filled)
            kept, filled = x[:, columns], filled[columns]
            at, values = kept.indices, kept.data
            means = np.bincount(at, values, len(columns)) / filled
            shift = np.where(filled == x.shape[0], means, 0).astype(np.float32)  # A zero cannot be shifted.
            squares = np.bincount(at, np.square(values - shift[at], dtype=np.float64), len(columns))
        spread = np.sqrt(squares / filled)
        return cls(columns, shift, (1 / np.where(spread > 1e-30, spread, np.inf)).astype(np.float32))

    def __call__(self, x: Matrix) -> Matrix:
        x = _only(x, self.columns)
        if isinstance(x, np.ndarray):
            return self._scaled(x, slice(None))
        return sparse.csr_array((self._scaled(x.data, x.indices), x.indices, x.indptr), x.shape)

    def _scaled(self, values: np.ndarray, columns: np.ndarray | slice) -> np.ndarray:
        with np.errstate(over="ignore"):
            values = values - self.shift[columns]
            values *= self.factor[columns]
        return np.asarray(values.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS, out=values))


def _commonest(filled: np.ndarray) -> np.ndarray:
    used = np.flatnonzero(filled)
    return np.sort(used[np.argsort(-filled[used], kind="stable")[:_MOST_COLUMNS]])


def _only(x: Matrix, columns: np.ndarray) -> Matrix:
    if len(columns) == x.shape[1]:
        return x
    return x.take(columns, axis=1) if isinstance(x, np.ndarray) else x[:, columns]
