"""Reads rows where they lie in host memory, by their addresses, and sums them over edges.

An address is valid only while its array lives, so whatever holds addresses also holds their `owners`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from raygnn.device_ops.selection import uses_numba
from raygnn.graph.compiled import kernel, reverse_edges
from raygnn.graph.prefetch import look_up, prefetch_address
from raygnn.models.cpu.threads import over_rows

DTYPES = (torch.float32, torch.bfloat16)
"""The types of values that can be read by address."""
TERMS_AHEAD = 12
_LINE_BYTES, _MOST_PREFETCHED = 64, 512  # Further into a row, the CPU's own prefetcher takes over.
_NOT_GIVEN = np.empty(0, np.float32)
_MOST_SUMS = 3  # of neighbours, of the diagonal and of the root
_BLOCK_VALUES = 4096  # They fit in the first level of the cache.
_Sums = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, bool]


@dataclass(frozen=True)
class RowPointers:
    """A dense matrix in host memory, given by the address of each row. Its rows may lie in several arrays."""

    address: np.ndarray
    width: int
    dtype: torch.dtype
    owners: object

    @classmethod
    def to(cls, *parts: Tensor) -> "RowPointers":
        """Point to the rows of these matrices, one after another."""
        parts = tuple(each.detach() if each.stride(1) == 1 else each.detach().contiguous() for each in parts)
        assert len({(each.dtype, each.shape[1]) for each in parts}) == 1 and parts[0].dtype in DTYPES
        starts = [each.data_ptr() + np.arange(len(each)) * (each.stride(0) * each.itemsize) for each in parts]
        return cls(np.concatenate(starts), parts[0].shape[1], parts[0].dtype, parts)

    def __len__(self) -> int:
        return len(self.address)

    def __getitem__(self, rows: slice) -> "RowPointers":
        return replace(self, address=self.address[rows])

    def select(self, index: np.ndarray) -> "RowPointers":
        check_index(index, len(self))
        return replace(self, address=look_up(self.address, index))

    def columns(self, start: int, width: int) -> "RowPointers":
        return replace(self, address=self.address + start * self.dtype.itemsize, width=width)

    def to_dense(self) -> Tensor:
        """Copy the rows to a float32 matrix."""
        return Total([RowSums.each(self)]).of(slice(0, len(self)), torch.float32)


@dataclass(frozen=True)
class RowSums:
    """A weighted sum of rows for each target, in CSR form: the product of a sparse matrix and a dense one."""

    indptr: np.ndarray
    terms: RowPointers
    weight: np.ndarray | None = None
    """Each term's weight, or with attention one for each head."""
    scale: np.ndarray | None = None
    """A factor for each target."""
    head_stride: int = 0
    """How many values further on each head reads than the one before. With 0, all heads read the same values."""

    @classmethod
    def each(cls, rows: RowPointers, scale: np.ndarray | None = None) -> "RowSums":
        """Return the sums whose only term is the target's own row."""
        return cls(np.arange(len(rows) + 1, dtype=np.int32), rows, scale=scale)

    def add_to(self, out: Tensor, first: int) -> None:
        """Add the sums of the targets from `first` on to `out`, of shape `[targets, width]` or `[.., heads, width]`.

        `out` is float32, and any of its strides but the last may be arbitrary. Rows past the last target get nothing.
        """
        out = out if out.dim() == 3 else out[:, None]
        terms, (_, heads, width), (row_stride, head_stride, _) = self.terms, out.shape, out.stride()
        assert (heads - 1) * self.head_stride + width == terms.width and out.dtype == torch.float32
        assert self.weight is None or self.weight.size >= heads * len(terms), "The kernel checks no bounds"
        reads = self.head_stride * terms.dtype.itemsize, heads, width
        writes = out.data_ptr(), 4 * row_stride, 4 * head_stride
        rows = min(out.shape[0], len(self.indptr) - 1 - first)
        over_rows(_add_sums, (*self.for_kernels(), *reads, *writes, first), rows)

    def for_kernels(self) -> _Sums:
        weight, scale = (_NOT_GIVEN if each is None else each.reshape(-1) for each in (self.weight, self.scale))
        return self.indptr, weight, scale, self.terms.address, self.terms.dtype == torch.bfloat16


class Total:
    """The total of a few `RowSums` without heads. A few rows at a time are summed in float32, gated and rounded."""

    def __init__(self, sums: Sequence[RowSums]) -> None:
        self._owners, self.width = sums, sums[0].terms.width
        assert len(sums) <= _MOST_SUMS and all(each.terms.width == self.width for each in sums)
        assert all(each.weight is None or each.weight.size >= len(each.terms) for each in sums), "No bounds are checked"
        nothing = [RowSums.each(sums[0].terms[:0])] * (_MOST_SUMS - len(sums))  # Numba compiles for each length.
        self._sums = tuple(each.for_kernels() for each in (*sums, *nothing))

    def of(self, rows: slice, dtype: torch.dtype, gate: Tensor | None = None) -> Tensor:
        """Return the totals of some targets."""
        out = torch.empty(rows.stop - rows.start, self.width, dtype=dtype)
        self.write(out, rows.start, gate)
        return out

    def write(self, out: Tensor, first: int, gate: Tensor | None = None) -> None:
        """Fill `out` with the totals of the targets from `first` on, but with 0 wherever `gate` is 0 or less.

        With a ReLU's result as the gate, that is the ReLU's backward pass.
        """
        assert out.dtype in DTYPES and out.shape[1] == self.width and (out.stride(1) == 1 or self.width < 2)
        assert gate is None or (gate.shape == out.shape and gate.dtype == out.dtype and gate.is_contiguous())
        writes = out.data_ptr(), out.stride(0) * out.itemsize, out.dtype == torch.bfloat16
        gates = 0 if gate is None else gate.data_ptr()
        over_rows(_write_totals, (self._sums, self.width, *writes, gates, first), out.shape[0])


def is_for_numba(x: object) -> bool:
    """Tell whether the CPU's kernels can read `x`."""
    if isinstance(x, Tensor):
        return x.dim() == 2 and x.dtype in DTYPES and x.layout == torch.strided and uses_numba(x.device)
    return isinstance(x, RowPointers)


def check_index(index: np.ndarray, rows: int) -> None:
    if len(index) and index.max() >= rows:
        raise IndexError(f"An edge comes from row {index.max()} of a matrix that has {rows}")


def by_source(indptr: np.ndarray, source: np.ndarray, sources: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Transpose edges in CSR form. Return the new `indptr`, and for each edge its target and its former position."""
    bounds, (target, position) = np.zeros(sources + 2, np.int32), np.empty((2, len(source)), np.int32)
    reverse_edges(indptr, source, np.arange(len(source), dtype=np.int32), 0, bounds, target, position)
    return bounds[:-1], target, position


def compile_kernels() -> None:
    index = np.zeros(2, np.int32)
    rows = RowPointers.to(torch.zeros(1, 1, dtype=torch.float32)).select(by_source(index, index[:0], 1)[0])
    RowSums.each(rows).add_to(rows.to_dense(), 0)


def _pointer_to(value_type: Any) -> Any:
    def cast(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(value_type)(types.int64), generate

    return intrinsic(cast)


floats_at, halves_at = _pointer_to(types.float32), _pointer_to(types.uint16)
"""In a kernel, these turn an address into a pointer that can be indexed."""


@kernel
def widened(bfloat16: np.uint16) -> np.float32:
    """Return the float32 whose upper half is these bits."""
    return np.uint32(np.uint32(bfloat16) << np.uint32(16)).view(np.float32)


@kernel
def _narrowed(value: np.float32) -> np.uint16:
    """Return the bits of the nearest bfloat16, with ties to even, as torch does."""
    bits = np.float32(value).view(np.uint32)
    nearest = np.uint32(bits + np.uint32(0x7FFF) + np.uint32(np.uint32(bits >> np.uint32(16)) & np.uint32(1)))
    return np.uint16(nearest >> np.uint32(16)) if value == value else np.uint16(0x7FC0)


@kernel
def prefetch_row(address: int, size: int) -> None:
    for offset in range(0, min(size, _MOST_PREFETCHED) + _LINE_BYTES - 1, _LINE_BYTES):
        prefetch_address(address + offset)


@kernel
def _add_sums(
    indptr: np.ndarray,
    weight: np.ndarray,
    scale: np.ndarray,
    address: np.ndarray,
    is_bfloat16: bool,
    head_bytes: int,
    heads: int,
    width: int,
    out: int,
    out_row_bytes: int,
    out_head_bytes: int,
    first: int,
    low: int,
    high: int,
) -> None:
    """Do `RowSums.add_to` for rows `low` to `high` of the matrix at the address `out`."""
    row_bytes = (heads - 1) * head_bytes + width * (2 if is_bfloat16 else 4)
    for row in range(low, high):
        factor = scale[first + row] if len(scale) else np.float32(1)
        for term in range(indptr[first + row], indptr[first + row + 1]):
            prefetch_row(address[min(term + TERMS_AHEAD, len(address) - 1)], row_bytes)
            for head in range(heads):
                share = factor * weight[term * heads + head] if len(weight) else factor
                into, start = floats_at(out + row * out_row_bytes + head * out_head_bytes), address[term]
                if is_bfloat16:
                    halves = halves_at(start + head * head_bytes)
                    for column in range(width):
                        into[column] += share * widened(halves[column])
                else:
                    floats = floats_at(start + head * head_bytes)
                    for column in range(width):
                        into[column] += share * floats[column]


@kernel
def _write_totals(
    sums: tuple[_Sums, ...],
    width: int,
    out: int,
    row_bytes: int,
    is_bfloat16: bool,
    gates: int,
    first: int,
    low: int,
    high: int,
) -> None:
    """Do `Total.write` for rows `low` to `high` of the matrix at the address `out`. Without a gate, `gates` is 0."""
    block = np.empty((1 + _BLOCK_VALUES // (width + 1), width), np.float32)
    block_address: Any = np.int64(block.ctypes.data)
    for start in range(low, high, len(block)):
        count, target = min(len(block), high - start), first + start
        into, stride = (block_address, 4 * width) if is_bfloat16 else (out + start * row_bytes, row_bytes)
        for row in range(count):
            for column in range(width):
                floats_at(into + row * stride)[column] = 0
        for indptr, weight, scale, address, reads_bfloat16 in sums:
            rows = min(count, len(indptr) - 1 - target)
            _add_sums(indptr, weight, scale, address, reads_bfloat16, 0, 1, width, into, stride, 0, target, 0, rows)
        for row in range(start, start + count):
            if is_bfloat16:
                _narrow_row(block[row - start], out + row * row_bytes, gates and gates + 2 * row * width)
            elif gates:
                values, gate = floats_at(out + row * row_bytes), floats_at(gates + 4 * row * width)
                for column in range(width):
                    values[column] = np.float32(0) if gate[column] <= 0 else values[column]


@kernel
def _narrow_row(values: np.ndarray, out: int, gate: int) -> None:
    for column in range(len(values)):
        is_closed = gate != 0 and widened(halves_at(gate)[column]) <= 0
        halves_at(out)[column] = _narrowed(values[column]) * np.uint16(not is_closed)
