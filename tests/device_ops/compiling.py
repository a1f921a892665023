"""`python -m tests.device_ops.compiling 80 90` builds the kernels for these GPUs as a job would, but with no GPU."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from raygnn.device_ops.with_triton import TritonOps


class Compiling(TritonOps):
    """Binds the arguments as Triton's launcher does, and builds each variant that they call for."""

    def __init__(self):
        super().__init__()
        self.variants = set()

    def launch(self, kernel, grid, *arguments, **constants):
        for capability in map(int, sys.argv[1:]):
            backend = make_backend(target := GPUTarget("cuda", capability, 32))
            bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **constants)
            _, *source = kernel._pack_args(backend, constants, *bound)
            if (variant := (kernel.__name__, capability, str(bound[1]))) not in self.variants:
                self.variants.add(variant)
                assert triton.compile(ASTSource(kernel, *source), target).asm["cubin"]
                print(f"{kernel.__name__} sm_{capability}")


if __name__ == "__main__":
    ops, narrow, wide = Compiling(), torch.zeros(4, dtype=torch.int32), torch.zeros(4, dtype=torch.int64)
    ops.draw(wide, wide, narrow, 1, 1, False)
    ops.draw(wide, wide, narrow, 15, 1, False)
    before = len(ops.variants)
    ops.draw(wide, wide, narrow[:1], 16, 2**62, True)
    assert len(ops.variants) == before, "A step with other counts and keys would compile the kernel again"
    ops.draw(wide, wide, narrow, 15, wide[1], False)
    ops.claim(narrow, wide, narrow, 0, narrow, 0)
    ops.relabel(narrow, *ops.rank(narrow, narrow, 0), narrow, 0, 1, 1)
    ops.dropout_mask(wide, 1, 0.5, 1)
    ops.dropout_mask(wide, 1, 0.5, wide[1])
    real = torch.zeros(4)
    for stored, dtype in ((torch.half, torch.float32), (torch.bfloat16, torch.bfloat16)):
        x = torch.zeros(4, 256, dtype=dtype)
        ops.layer_inputs(torch.zeros(4, 100, dtype=stored), narrow, narrow, narrow, None, real, None, True, dtype)
        ops.layer_inputs_gradient_(x, torch.zeros(3, 512, dtype=dtype), narrow, narrow, None, real, None, x, 2.0)
        ops.relu_dropout_(x, wide, 0.5, 1)
    ops.layer_inputs(x, None, narrow, narrow, real, real, real, False, dtype)
    ops.layer_inputs_gradient_(x, x, narrow, narrow, real, real, real, None, 1.0)
    shared, by_head, share = torch.zeros(4, 1, 200), torch.zeros(4, 4, 200), torch.zeros(4, 4)
    ops.head_sums(shared, narrow, narrow, narrow, share)
    ops.head_sums_gradient_(shared, by_head, narrow, narrow, share)
    ops.edge_dots(by_head, None, narrow, by_head, narrow)
