"""GAT's attention, computed in chunks of edges that may end in the middle of a node's neighbours.

This is the online softmax. Each target keeps its highest score so far, and running sums relative to that score. A chunk
that brings a higher score rescales the sums.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raygnn.fullgraph.aggregation.base import Aggregation, Gradients
from raygnn.fullgraph.edges import Edges
from raygnn.fullgraph.workspace import Workspace
from raygnn.models.ops.attention import SLOT_BITS
from raygnn.models.ops.dropout import dropout_mask

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class _Chunk:
    """A range of edges, with the values that attention needs for them.

    `rows` and `source` are on the tables' device, and the rest on the compute device.
    """

    rows: Tensor
    """The distinct targets of the edges."""
    source: Tensor
    """Each edge's row in the table of messages."""
    target: Tensor
    """Each edge's index into `rows`."""
    messages: Tensor
    as_target: Tensor
    """The target's term of the attention score, for each of `rows` and each head."""
    mask: Tensor | None
    """The attention dropout's mask, if there is one."""


class _EdgesOnHost:
    """A wave's edges, read from the host one chunk at a time."""

    def __init__(self, edges: Edges, input_id: Tensor) -> None:
        self._edges, self._input_id = edges, input_id

    def read(self, span: slice) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return a chunk's `rows`, `source` and `target`, and each edge's id for dropout if there is any."""
        edges, ids = self._edges, None
        rows, target = map(torch.from_numpy, edges.targets_of(span))
        if len(edges.place):
            ids = (self._input_id[rows] << SLOT_BITS)[target] + torch.from_numpy(edges.place[span])
        return rows, torch.from_numpy(edges.source[span]), target, ids


class _EdgesOnDevice:
    """A wave's edges, kept on the device, so that reading a chunk neither copies from the host nor waits for it."""

    def __init__(self, edges: Edges, input_id: Tensor, workspace: Workspace) -> None:
        keep, degree = partial(workspace.keep, resident=True), np.diff(edges.indptr)
        rows = np.flatnonzero(degree)
        self._ends = edges.indptr[rows + 1]
        self._rows, self._source, self._place = keep(rows), keep(edges.source), keep(edges.place)
        self._target = keep(np.repeat(np.arange(len(rows), dtype=np.int32), degree[rows]))
        self._first_id = keep(input_id.numpy()[rows] << SLOT_BITS) if len(edges.place) else None

    def read(self, span: slice) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        first, last = np.searchsorted(self._ends, [span.start, span.stop - 1], "right").tolist()
        target = self._target[span].long()
        ids = None if self._first_id is None else self._first_id.index_select(0, target) + self._place[span]
        return self._rows[first : last + 1], self._source[span], target - first, ids


@dataclass
class AttentionAggregation(Aggregation):
    """Sums each target's messages weighted by the exponent of their scores, and sums those weights too."""

    def __post_init__(self) -> None:
        self._heads, self._dropout = self.step.layer.heads, self.step.layer.dropout * self.step.layer.training
        self._top = self.workspace.table(len(self.tables.total), self._heads, self.tables.resident)
        self._edges = [
            _EdgesOnDevice(wave.edges, self.input_id, self.workspace)
            if self.tables.resident
            else _EdgesOnHost(wave.edges, self.input_id)
            for wave in self.waves
        ]

    def forward(self, wave: int, key: int) -> None:
        total, device = self.tables.total, self.workspace.device
        if wave == 0:
            total.zero_()
            self._top.fill_(-torch.inf)

        def compute(chunk: _Chunk) -> tuple[Tensor, Tensor, Tensor]:
            before, score = self._top[chunk.rows].to(device), self._score(chunk)
            top = before.scatter_reduce(0, chunk.target[:, None].expand_as(score), score, "amax")
            earlier = total[chunk.rows].to(device).unflatten(1, (self._heads, -1)) * (before - top).exp()[..., None]
            sums = earlier.index_add_(0, chunk.target, self._weighted(chunk, score, top))
            return chunk.rows, sums.flatten(1).to(total.device), top.to(total.device)

        for rows, sums, top in self._chunks(wave, key, 6, compute):
            total.index_copy_(0, rows, sums)
            self._top.index_copy_(0, rows, top)

    @torch.enable_grad()
    def backward(self, wave: int, key: int, gradients: Gradients) -> None:
        tables, device = self.tables, self.workspace.device
        tables.message_gradient[self.waves[wave].low : self.waves[wave].high] = 0

        def compute(chunk: _Chunk) -> list[Tensor]:
            inputs = chunk.messages.requires_grad_(), chunk.as_target.requires_grad_()
            weighted = self._weighted(chunk, self._score(chunk), self._top[chunk.rows].to(device))
            above = tables.total[chunk.rows].to(device).index_select(0, chunk.target)
            found = torch.autograd.grad(weighted.flatten(1), inputs, above)
            return [chunk.source, chunk.rows, *(each.flatten(1).to(tables.total.device) for each in found)]

        for source, rows, of_messages, of_targets in self._chunks(wave, key, 10, compute):
            tables.message_gradient.index_add_(0, source, of_messages)
            tables.own_gradient[:, : self._heads].index_add_(0, rows, of_targets)

    def _score(self, chunk: _Chunk) -> Tensor:
        score = chunk.messages[..., -1] + chunk.as_target.index_select(0, chunk.target)
        return F.leaky_relu(score, self.step.layer.negative_slope)

    def _weighted(self, chunk: _Chunk, score: Tensor, top: Tensor) -> Tensor:
        weight = (score - top.index_select(0, chunk.target)).exp()
        kept = weight if chunk.mask is None else weight * chunk.mask
        return torch.cat([chunk.messages[..., :-1] * kept[..., None], weight[..., None]], dim=-1)

    def _chunks(self, wave: int, key: int, copies: int, compute: Callable[[_Chunk], _Result]) -> Iterator[_Result]:
        """Yield `compute` of each chunk. It may use as much memory as this many `copies` of the chunk's messages."""
        each_bytes, load = 4 * copies * self.tables.messages.shape[1] + 64, partial(self._load, wave, key)
        count = len(self.waves[wave].edges.source)
        for _, result in self.workspace.by_size(0, count, each_bytes, lambda span: compute(load(span))):
            yield result

    def _load(self, wave: int, key: int, span: slice) -> _Chunk:
        tables, device = self.tables, self.workspace.device
        rows, source, target, ids = self._edges[wave].read(span)
        mask = None if ids is None else dropout_mask(ids.to(device), self._heads, self._dropout, key)
        messages = tables.messages.index_select(0, source).to(device).unflatten(1, (self._heads, -1))
        return _Chunk(rows, source, target.to(device), messages, tables.own[rows, : self._heads].to(device), mask)
