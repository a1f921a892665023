"""The one instruction that Numba lacks and random reads need."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LINE_BYTES = 64


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """In a kernel, start to load the `index`-th item of a contiguous array, counted flat. No index can fault."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        to_read, in_every_level, of_data = (cgutils.int32_t(flag) for flag in (0, 3, 1))
        instruction = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(instruction, [address, to_read, in_every_level, of_data])
        return context.get_dummy_value()

    return types.void(array, types.int64), emit
