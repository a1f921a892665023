"""Save and restore the global state that a trainer changes, for when it runs in the user's own process."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from raygnn.training.precision import full_float32


@contextmanager
def borrowed(device: str) -> Iterator[None]:
    """Give the block torch's default modes, and afterwards restore the caller's modes and random generators."""
    on_gpu = device != "cpu" and torch.cuda.is_available()
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed()  # PyG's Sequential names its code by this generator, and would reuse another model's.
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(devices=[0] if on_gpu else []))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(full_float32())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in ("cpu", "cuda") if on_gpu else ("cpu",):
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(_as_outermost_autocast())
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if on_gpu:
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())
            stack.callback(torch.cuda.set_per_process_memory_fraction, torch.cuda.get_per_process_memory_fraction(0), 0)
        yield


@contextmanager
def _as_outermost_autocast() -> Iterator[None]:
    """Let an autocast in the block count as the outermost one.

    torch caches the weights' bf16 copies until the outermost autocast ends, even if that one is disabled. Inside
    another, every step would compute with the first step's weights.
    """
    depth = torch.autocast_increment_nesting()
    for _ in range(depth):
        torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        for _ in range(depth - 1):
            torch.autocast_increment_nesting()
