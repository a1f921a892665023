"""Recognises torch's errors."""

import torch


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise an out-of-memory error. Only CUDA's allocator has an error class of its own."""
    signs = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)
