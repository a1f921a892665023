"""Serialises tensors as safetensors. Large ones go straight to a file and back, without a copy in memory."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from raygnn.planning.memory.footprint import LARGE_STATE
from raygnn.training.messages import Packed


def pack(tensors: dict[str, Tensor], file: Path | None, scratch: Path | None) -> Packed:
    """Write `tensors` to `file`, or else return them: if they are large, as a mapped file in the folder `scratch`.

    Where a file cannot be written, the result is bytes.
    """
    tensors = _separate(tensors)
    with suppress(OSError, SafetensorError):
        if file is not None:
            file.touch()
            mode = file.stat().st_mode
            safetensors.torch.save_file(tensors, file)
            file.chmod(mode)  # safetensors may ignore the umask.
            return file
        if scratch is not None and sum(each.nbytes for each in tensors.values()) > LARGE_STATE:
            with tempfile.NamedTemporaryFile(dir=scratch, prefix="raygnn-state-") as temporary:
                safetensors.torch.save_file(tensors, temporary.name)
                return np.asarray(np.memmap(temporary.name, mode="r"))
    return safetensors.torch.save(tensors)


@contextmanager
def unpacked(packed: Packed, scratch: Path | None) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors that `pack` was given, on the CPU. They may be mapped from a file, so copy any that is kept."""
    with ExitStack() as stack:
        if isinstance(packed, np.ndarray) and scratch is not None:
            with suppress(OSError):
                temporary = stack.enter_context(tempfile.NamedTemporaryFile(dir=scratch, prefix="raygnn-state-"))
                Path(temporary.name).write_bytes(packed.data)
                packed = Path(temporary.name)
        yield safetensors.torch.load_file(packed) if isinstance(packed, Path) else safetensors.torch.load(bytes(packed))


def _separate(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous tensors on the CPU. Tied ones become separate copies, since safetensors refuses shared ones."""
    seen, result = set[int](), {}
    for name, value in tensors.items():
        value = value.cpu().contiguous()
        storage = value.untyped_storage()
        is_own = storage.data_ptr() not in seen and storage.nbytes() == value.nbytes
        result[name] = value if is_own else value.clone()
        seen.add(storage.data_ptr() if is_own else 0)
    return result
