"""The operations as launches of Triton kernels. Only `selection.py` imports this, since Triton may be absent."""

from typing import Any

import torch
from torch import Tensor

from raygnn.device_ops import kernels, sum_kernels
from raygnn.device_ops.hashing import dropout_threshold
from raygnn.device_ops.with_torch import Drawn, TorchOps, transposed
from raygnn.telemetry import metering

_LEAST_COLUMNS, _MOST_COLUMNS = 16, 128


class TritonOps(TorchOps):
    """Each operation is one kernel, beside any sort or running sum of torch's. Tensors must be contiguous."""

    def __init__(self, tile: int = 2048) -> None:
        """`tile` is the number of values that one program of a kernel holds at a time."""
        self._tile = tile

    def draw(
        self, indptr: Tensor, input_ids: Tensor, nodes: Tensor, fan_out: int, key: int | Tensor, odd: bool
    ) -> Drawn:
        count, slots = len(nodes), _next_power_of_2(fan_out)
        drawn = Drawn(
            indptr.new_empty(count * fan_out),
            indptr.new_empty(count, dtype=torch.int32),
            indptr.new_empty(count, dtype=torch.float32),
        )
        keys = _given_or_stored(key)
        rows, arguments = self._rows(2 * slots), (indptr, input_ids, nodes, *drawn, count, fan_out, *keys, int(odd))
        self.launch(kernels.draw, (_cdiv(count, rows),), *arguments, ROWS=rows, SLOTS=slots)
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

    def layer_inputs(
        self,
        x: Tensor,
        index: Tensor | None,
        indptr: Tensor,
        source: Tensor,
        edge_weight: Tensor | None,
        scale: Tensor | None,
        own_weight: Tensor | None,
        root: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        targets, width = indptr.shape[0] - 1, x.shape[1]
        out = x.new_empty(targets, (1 + root) * width, dtype=dtype)
        tensors = x, index, indptr, source, edge_weight, scale, own_weight, out
        self._over_rows(sum_kernels.layer_inputs, targets, width, *tensors, targets, PARTS=1 + root)
        return out

    def layer_inputs_gradient_(
        self,
        out: Tensor,
        gradient: Tensor,
        indptr: Tensor,
        source: Tensor,
        edge_weight: Tensor | None,
        scale: Tensor | None,
        own_weight: Tensor | None,
        activation: Tensor | None,
        factor: float,
    ) -> Tensor:
        (sources, width), (targets, joined) = out.shape, gradient.shape
        tensors = gradient, *transposed(indptr, source, sources), edge_weight, scale, own_weight, activation, out
        numbers, parts = (sources, targets, factor), joined // max(1, width)
        self._over_rows(sum_kernels.layer_inputs_gradient, sources, width, *tensors, *numbers, PARTS=parts)
        return out

    def head_sums(self, x: Tensor, index: Tensor | None, indptr: Tensor, source: Tensor, share: Tensor) -> Tensor:
        out = share.new_empty(indptr.shape[0] - 1, share.shape[1], x.shape[2])
        return self._head_sums(x, index, indptr, source, None, share=share, out=out)

    def head_sums_gradient_(
        self, out: Tensor, gradient: Tensor, indptr: Tensor, source: Tensor, share: Tensor
    ) -> Tensor:
        return self._head_sums(gradient, None, *transposed(indptr, source, out.shape[0]), share=share, out=out)

    def edge_dots(self, x: Tensor, index: Tensor | None, source: Tensor, y: Tensor, target: Tensor) -> Tensor:
        edges, (_, heads, width) = source.shape[0], y.shape
        out, (rows, columns) = y.new_empty(edges, heads), self._tile_shape(width)
        sizes = {"X_HEADS": x.shape[1], "HEADS": heads, "WIDTH": width, "ROWS": rows, "COLUMNS": columns}
        self.launch(sum_kernels.edge_dots, (_cdiv(edges, rows),), x, index, source, y, target, out, edges, **sizes)
        return out

    def dropout_mask(self, ids: Tensor, width: int, p: float, key: int | Tensor) -> Tensor:
        return self._dropout(ids.new_empty(len(ids), width, dtype=torch.float32), ids, p, key, apply=False)

    def relu_dropout_(self, x: Tensor, ids: Tensor, p: float, key: int | Tensor) -> Tensor:
        return self._dropout(x, ids, p, key, apply=True) if p else x.relu_()

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """Queue a kernel on the current stream."""
        if all(grid):
            kernel[grid](*arguments, **constants)
            metering.count(triton_launches=1)
            if kernel.__name__ not in self.launched:
                self.launched |= {kernel.__name__}

    def _dropout(self, x: Tensor, ids: Tensor, p: float, key: int | Tensor, *, apply: bool) -> Tensor:
        numbers = len(x), *_given_or_stored(key), dropout_threshold(p), 1 / (1 - p)
        self._over_rows(kernels.dropout, len(x), x.shape[1], x, ids.contiguous(), *numbers, APPLY=apply)
        return x

    def _over_slots(self, kernel: Any, count: int, *arguments: Any) -> None:
        slots = self._rows(4)
        self.launch(kernel, (_cdiv(count, slots),), *arguments, SLOTS=slots)

    def _head_sums(self, x: Tensor, *edges: Tensor | None, share: Tensor, out: Tensor) -> Tensor:
        count, heads, width = out.shape
        sizes = {"X_HEADS": x.shape[1], "OUT_HEADS": heads, "HEADS": share.shape[1]}
        self._over_rows(sum_kernels.head_sums, count, width, x, *edges, share, out, count, **sizes)
        return out

    def _over_rows(self, kernel: Any, count: int, width: int, *arguments: Any, **constants: int) -> None:
        rows, columns = self._tile_shape(width)
        grid = _cdiv(count, rows), _cdiv(width, columns), constants.get("OUT_HEADS", 1)
        self.launch(kernel, grid, *arguments, WIDTH=width, ROWS=rows, COLUMNS=columns, **constants)

    def _tile_shape(self, width: int) -> tuple[int, int]:
        columns = max(_LEAST_COLUMNS, min(_MOST_COLUMNS, _next_power_of_2(width)))
        return self._rows(columns), columns

    def _rows(self, values_in_row: int) -> int:
        return max(1, self._tile // values_in_row)


def _given_or_stored(key: int | Tensor) -> tuple[int, Tensor | None]:
    return (0, key) if isinstance(key, Tensor) else (key, None)


def _cdiv(count: int, size: int) -> int:
    """Triton's own versions of this and the next function are several times slower to call."""
    return -(-count // size)


def _next_power_of_2(count: int) -> int:
    return 1 << max(0, count - 1).bit_length()
