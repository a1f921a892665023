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
from raygnn.models.cpu.threads import chunks, over_rows

DTYPES = (torch.float32, torch.bfloat16)
"""The types of values that can be read by address."""
TERMS_AHEAD = 12
_LINE_BYTES, _MOST_PREFETCHED = 64, 512  # Further into a row, the CPU's own prefetcher takes over.
_NOT_GIVEN = np.empty(0, np.float32)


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
        return total([RowSums.each(self)], len(self), self.width)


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
        reads = terms.address, terms.dtype == torch.bfloat16, self.head_stride * terms.dtype.itemsize, heads, width
        writes = out.data_ptr(), 4 * row_stride, 4 * head_stride
        rows = min(out.shape[0], len(self.indptr) - 1 - first)
        factors = (_NOT_GIVEN if each is None else each.reshape(-1) for each in (self.weight, self.scale))
        over_rows(_add_sums, (self.indptr, *factors, *reads, *writes, first), rows)


def is_for_numba(x: object) -> bool:
    """Tell whether the CPU's kernels can read `x`."""
    if isinstance(x, Tensor):
        return x.dim() == 2 and x.dtype in DTYPES and x.layout == torch.strided and uses_numba(x.device)
    return isinstance(x, RowPointers)


def check_index(index: np.ndarray, rows: int) -> None:
    if len(index) and index.max() >= rows:
        raise IndexError(f"An edge comes from row {index.max()} of a matrix that has {rows}")


def gathered(sums: Sequence[RowSums], rows: slice, width: int) -> Tensor:
    """Return the total of `sums` for a chunk of the targets."""
    out = torch.zeros(rows.stop - rows.start, width, dtype=torch.float32)
    for each in sums:
        each.add_to(out, rows.start)
    return out


def total(sums: Sequence[RowSums], targets: int, width: int) -> Tensor:
    """Return the total of `sums` for all targets. A chunk is zeroed and summed while it is in the CPU's cache."""
    out = torch.empty(targets, width, dtype=torch.float32)
    for rows in chunks(targets):
        part = out[rows].zero_()
        for each in sums:
            each.add_to(part, rows.start)
    return out


def by_source(indptr: np.ndarray, source: np.ndarray, sources: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Transpose edges in CSR form. Return the new `indptr`, and for each edge its target and its former position."""
    bounds, (target, position) = np.zeros(sources + 2, np.int32), np.empty((2, len(source)), np.int32)
    reverse_edges(indptr, source, np.arange(len(source), dtype=np.int32), 0, bounds, target, position)
    return bounds[:-1], target, position


def compile_kernels() -> None:
    index = np.zeros(2, np.int32)
    RowPointers.to(torch.zeros(1, 1, dtype=torch.float32)).select(by_source(index, index[:0], 1)[0]).to_dense()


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
