"""Computes rows of the stored sum: each node's aggregate of its neighbours' features, over all its in-edges.

A row is summed in float32 in the store's order of edges, so its bits depend neither on the partitioning nor on who
computes it.
"""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from raygnn.graph.compiled import id_dtype
from raygnn.models.cpu import pointers
from raygnn.models.cpu.pointers import RowPointers, RowSums
from raygnn.sampling.features.reader import FeatureReader
from raygnn.sampling.neighbourhoods import StoredNeighbourhoods
from raygnn.sampling.node_index import NodeIndex
from raygnn.sampling.partition import SampledNeighbors
from raygnn.sampling.schedule.steps import Schedule
from raygnn.sampling.view import GraphView
from raygnn.spec.errors import NoRoom
from raygnn.spec.units import MB
from raygnn.training.waits import Check

_BLOCK_BYTES = 4 * MB  # of the rows that are yielded, and of the edges that are read at a time
_GATHERED_BYTES = 16 * MB  # of the neighbours' rows, if all of them have to be copied
_SHARE_OF_DISK = 1 / 16  # of what is free. A node's other trainers take as much.


class SumMaker:
    """Computes `Schedule.stored_sum` for any nodes, in a few tens of megabytes whatever their degrees."""

    def __init__(
        self, view: GraphView, reader: FeatureReader, schedule: Schedule, folder: Path | None, check: Check
    ) -> None:
        """`reader` is the trainer's. If its cache is too small, remote rows are kept in a file in `folder` instead."""
        self._view, self._kind, self._features = view, schedule.stored_sum, view.manifest.node_types[0].features
        self._reader = reader if reader.caches[0].slots.holds_all else _with_cache_on_disk(view, folder) or reader
        self._graph = StoredNeighbourhoods(view, _BLOCK_BYTES, check, schedule.weighs_messages)
        self._index_of = NodeIndex(self._graph.nodes)
        self._known_norm = np.full(self._graph.nodes * (self._kind == "normalized"), np.nan, np.float32)

    def blocks(self, first: int, last: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the rows of the global ids from `first` up to `last`, in blocks, each with the id of its first row."""
        for span in self._graph.spans(last - first, 4 * self._features.width):
            nodes = np.arange(first + span.start, first + span.stop, dtype=id_dtype(self._graph.nodes))
            out = torch.zeros(len(nodes), self._features.width, dtype=torch.float32)
            for start, indptr, drawn in self._graph.drawn_batches(nodes):
                rows = slice(start, start + len(indptr) - 1)
                self._fill(out[rows], nodes[rows], indptr, drawn)
            yield int(nodes[0]), out.numpy()

    def _fill(self, out: torch.Tensor, nodes: np.ndarray, indptr: np.ndarray, drawn: SampledNeighbors) -> None:
        if self._kind != "normalized":
            self._add(out, indptr, drawn.source, None)
            if self._kind == "mean":
                out.numpy()[:] /= np.maximum(drawn.degree, 1).astype(np.float32)[:, None]
            return
        # As in PyG's `gcn_norm`, one self loop takes the place of any that the node has.
        weight = self._norm(drawn.source) * (drawn.source != np.repeat(nodes, drawn.degree))
        own = loop = self._norm(nodes)
        if self._graph.weighted:
            assert drawn.weight is not None
            weight, loop = weight * drawn.weight, own * self._view.start_degrees(nodes, 0, weighted=True)()[:, 1]
        self._add(out, indptr, drawn.source, weight)
        self._add(out, np.arange(len(nodes) + 1), nodes, loop)
        out.numpy()[:] *= own[:, None]

    def _add(self, out: torch.Tensor, indptr: np.ndarray, source: np.ndarray, weight: np.ndarray | None) -> None:
        """Add a CSR matrix times the features to `out`. A hub's edges are taken in several pieces."""
        step = max(1, _GATHERED_BYTES // (4 * self._features.width + 64))
        for start in range(0, len(source), step):
            edges = slice(start, min(start + step, len(source)))
            index, distinct = self._index_of.relabel(source[edges], 0)
            self._index_of.clear()
            bounds = (indptr.clip(edges.start, edges.stop) - start).astype(np.int32)
            RowSums(bounds, self._rows(distinct).select(index), None if weight is None else weight[edges]).add_to(
                out, 0
            )

    def _rows(self, nodes: np.ndarray) -> RowPointers:
        dtype = getattr(torch, self._features.dtype)
        if dtype not in pointers.DTYPES or self._view.features_on_disk:
            return RowPointers.to(torch.from_numpy(self._reader.as_matrix(nodes, 0)))
        address, owners = self._reader.locate(nodes, 0)
        return RowPointers(address, self._features.width, dtype, owners)

    def _norm(self, nodes: np.ndarray) -> np.ndarray:
        """Return GCN's `1 / sqrt(degree)`, or 0 where all weights are. A node's degree is asked for only once."""
        if len(new := np.unique(nodes[np.isnan(self._known_norm[nodes])])):
            degree = self._graph.degrees_with_loop(new)
            self._known_norm[new] = np.divide(1, np.sqrt(degree), out=np.zeros_like(degree), where=degree > 0)
        return np.asarray(self._known_norm[nodes])


def _with_cache_on_disk(view: GraphView, folder: Path | None) -> FeatureReader | None:
    """Return a reader that keeps remote rows on disk, so as to fetch each once, or None if there is no disk for it."""
    if folder is not None:
        with suppress(NoRoom, OSError):
            folder.mkdir(parents=True, exist_ok=True)
            return FeatureReader.caching_in(folder, view, int(_SHARE_OF_DISK * shutil.disk_usage(folder).free))
    return None
