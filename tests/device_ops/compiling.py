"""`python -m tests.device_ops.compiling 80 90` builds the kernels for these GPUs, with no GPU and as a job launches them."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from raygnn.device_ops.with_triton import TritonOps

POINTERS = {
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float32: "*fp32",
    torch.half: "*fp16",
    torch.bfloat16: "*bf16",
}


class Compiling(TritonOps):
    def launch(self, kernel, grid, *arguments, **constants):
        signature, aligned = {}, {}
        for at, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=False)):
            if value is None:
                constants[parameter.name] = None
            elif isinstance(value, torch.Tensor):
                signature[parameter.name], aligned[at,] = POINTERS[value.dtype], [["tt.divisibility", 16]]
            else:
                # Otherwise its value would pick its type, and a later value would compile the kernel again.
                assert parameter.annotation_type and (parameter.do_not_specialize or isinstance(value, float))
                signature[parameter.name] = parameter.annotation_type
        signature = {name: signature.get(name, "constexpr") for name in kernel.arg_names}
        for target in map(int, sys.argv[1:]):
            built = triton.compile(ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", target, 32))
            assert built.asm["cubin"]
            print(f"{kernel.__name__} sm_{target}")


if __name__ == "__main__":
    ops, narrow, wide = Compiling(), torch.zeros(4, dtype=torch.int32), torch.zeros(4, dtype=torch.int64)
    for fan_out in (1, 15):
        ops.draw(wide, wide, narrow, fan_out, 1, False)
    ops.claim(narrow, wide, narrow, 0, narrow, 0)
    ops.relabel(narrow, *ops.rank(narrow, narrow, 0), narrow, 0, 1, 1)
    ops.dropout_mask(wide, 1, 0.5, 1)
    for stored, dtype in ((torch.half, torch.float32), (torch.bfloat16, torch.bfloat16)):
        x = torch.zeros(4, 256, dtype=dtype)
        ops.mean_and_own(torch.zeros(4, 100, dtype=stored), narrow, narrow, narrow, dtype)
        ops.mean_and_own(x, None, narrow, narrow, dtype)
        ops.mean_and_own_gradient(torch.zeros(3, 512, dtype=dtype), narrow, narrow, x, 2.0)
        ops.relu_dropout_(x, wide, 0.5, 1)
