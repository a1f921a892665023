"""CPU prefetching for Numba kernels, which keeps random reads fast once an array outgrows the CPU's cache."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from raygnn.graph.compiled import kernel, read_only

AHEAD = 24  # how many edges ahead to prefetch


def _emit_prefetch(builder: Any, address: Any) -> None:
    flag = cgutils.int32_t
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, flag(0), flag(3), flag(1)])  # to read, into every level, as data


@intrinsic
def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        _emit_prefetch(builder, builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t))

    return types.void(array, index), generate


@intrinsic
def _prefetch_address(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _emit_prefetch(builder, builder.inttoptr(arguments[0], cgutils.voidptr_t))

    return types.void(types.int64), generate


prefetch: Any = _prefetch
"""In a kernel, this starts to load entry `index` of a contiguous `array`, counted flat. It never faults."""
prefetch_address: Any = _prefetch_address
"""The same for an address that is given as an integer."""


def look_up(table: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Return `table[index]`, with prefetching. The indices are not checked, and must be in range."""
    out = np.empty(len(index), table.dtype)
    _look_up(table, read_only(index), out)
    return out


@kernel
def _look_up(table: np.ndarray, index: np.ndarray, out: np.ndarray) -> None:
    for at in range(len(index)):
        prefetch(table, index[min(at + 2 * AHEAD, len(index) - 1)])
        out[at] = table[index[at]]
