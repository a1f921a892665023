"""The operations as launches of Triton kernels. Only `selection.py` imports this, since Triton may be absent."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from raygnn.device_ops import kernels
from raygnn.device_ops.hashing import dropout_threshold
from raygnn.device_ops.with_torch import Drawn, TorchOps, transposed
from raygnn.telemetry import metering

_MOST_COLUMNS = 128
# The edges that a row loads at once. A sampled row has few, but the transposed row of a hub has thousands.
_EDGES, _TRANSPOSED_EDGES = 4, 8


class TritonOps(TorchOps):
    """Each operation is one kernel, beside any sort or running sum of torch's. Tensors must be contiguous."""

    def __init__(self, tile: int = 2048) -> None:
        """`tile` is the number of values that one program of a kernel holds at a time."""
        self._tile = tile

    def draw(self, indptr: Tensor, input_ids: Tensor, nodes: Tensor, fan_out: int, key: int, odd: bool) -> Drawn:
        count, slots = len(nodes), next_power_of_2(max(1, fan_out))
        drawn = Drawn(
            indptr.new_empty(count * fan_out),
            indptr.new_empty(count, dtype=torch.int32),
            indptr.new_empty(count, dtype=torch.float32),
        )
        rows, arguments = self._rows(2 * slots), (indptr, input_ids, nodes, *drawn, count, fan_out, key, int(odd))
        self.launch(kernels.draw, (cdiv(count, rows),), *arguments, ROWS=rows, SLOTS=slots)
        return drawn

    def claim(self, neighbours: Tensor, position: Tensor, table: Tensor, known: int, out: Tensor, first: int) -> None:
        self._over_slots(kernels.claim, len(position), neighbours, position, table, out, len(position), known, first)

    def rank(self, source: Tensor, table: Tensor, known: int) -> tuple[Tensor, Tensor]:
        entry, flags = table.new_empty(len(source)), table.new_empty(len(source), dtype=torch.int64)
        self._over_slots(kernels.flag, len(source), source, table, entry, flags, len(source), known)
        return entry, flags.cumsum(0)

    def relabel(
        self, source: Tensor, entry: Tensor, ranks: Tensor, table: Tensor, known: int, edges: int, added: int
    ) -> tuple[Tensor, Tensor]:
        local, new = table.new_empty(edges), source.new_empty(added)
        self._over_slots(kernels.relabel, len(source), source, entry, ranks, table, local, new, len(source), known)
        return local, new

    def mean_and_own(
        self, x: Tensor, index: Tensor | None, indptr: Tensor, source: Tensor, dtype: torch.dtype
    ) -> Tensor:
        targets, width = len(indptr) - 1, x.shape[1]
        out = x.new_empty(targets, 2 * width, dtype=dtype)
        self._over_rows(kernels.mean_and_own, targets, width, x, index, indptr, source, out, targets, EDGES=_EDGES)
        return out

    def mean_and_own_gradient(
        self, gradient: Tensor, indptr: Tensor, source: Tensor, activation: Tensor, scale: float
    ) -> Tensor:
        (sources, width), out = activation.shape, gradient.new_empty(activation.shape)
        tensors = gradient, indptr, *transposed(indptr, source, sources), activation, out
        numbers = sources, len(gradient), scale
        self._over_rows(kernels.mean_and_own_gradient, sources, width, *tensors, *numbers, EDGES=_TRANSPOSED_EDGES)
        return out

    def dropout_mask(self, ids: Tensor, width: int, p: float, key: int) -> Tensor:
        return self._dropout(ids.new_empty(len(ids), width, dtype=torch.float32), ids, p, key, apply=False)

    def relu_dropout_(self, x: Tensor, ids: Tensor, p: float, key: int) -> Tensor:
        return self._dropout(x, ids, p, key, apply=True) if p else x.relu_()

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """Queue a kernel on the current stream."""
        if all(grid):
            kernel[grid](*arguments, **constants)
            metering.count(triton_launches=1)
            if kernel.__name__ not in self.launched:
                self.launched |= {kernel.__name__}

    def _dropout(self, x: Tensor, ids: Tensor, p: float, key: int, *, apply: bool) -> Tensor:
        numbers = len(x), key, dropout_threshold(p), 1 / (1 - p)
        self._over_rows(kernels.dropout, len(x), x.shape[1], x, ids.contiguous(), *numbers, APPLY=apply)
        return x

    def _over_slots(self, kernel: Any, count: int, *arguments: Any) -> None:
        slots = self._rows(4)
        self.launch(kernel, (cdiv(count, slots),), *arguments, SLOTS=slots)

    def _over_rows(self, kernel: Any, count: int, width: int, *arguments: Any, **constants: int) -> None:
        columns = min(_MOST_COLUMNS, next_power_of_2(max(1, width)))
        rows = self._rows(columns * constants.get("EDGES", 1))
        grid = cdiv(count, rows), cdiv(width, columns)
        self.launch(kernel, grid, *arguments, WIDTH=width, ROWS=rows, COLUMNS=columns, **constants)

    def _rows(self, values_in_row: int) -> int:
        return max(1, self._tile // values_in_row)
