"""Write a store's files as tasks. Each file is streamed from the build's pieces to its place, by one task."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import xxhash

from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.shared import SharedFolder
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Needs, Task, batches
from raygnn.storage.folders import BLOCK_BYTES, Folder

_TASK_BYTES = 4 * BLOCK_BYTES  # Smaller files share a task.


@dataclass(frozen=True)
class StoreFile:
    """The content of one of the store's files."""

    blocks: Callable[[], Iterable[bytes | memoryview]]
    size: int
    """About how many bytes it has."""
    needs: Needs = field(default_factory=Needs)


def npy_file(array: StoredArray) -> StoreFile:
    return StoreFile(partial(_npy_blocks, array), array.nbytes)


def write_files(steps: Steps, store: Folder, files: Mapping[str, StoreFile]) -> tuple[dict[str, int], dict[str, str]]:
    """Write the files, and return their sizes and their checksums."""
    shared, largest_first = steps.share(store), sorted(files, key=lambda name: -files[name].size)

    def tasks(names: Sequence[str]) -> list[Task[dict[str, tuple[int, str]]]]:
        result = []
        for group in batches(names, [files[name].size for name in names], _TASK_BYTES):
            needs = sum((files[name].needs for name in group), Needs())
            memory = max(files[name].needs.memory for name in group)
            memory += 2 * min(sum(files[name].size for name in group), _TASK_BYTES)
            call = partial(_write, shared, {name: files[name] for name in group})
            result.append(Task(call, replace(needs, memory=memory)))
        return result

    written = {
        name: each for piece in steps.run("writing the files", tasks(largest_first)) for name, each in piece.items()
    }
    if steps.is_resumed:
        sizes = store.sizes()
        steps.map("writing the files", tasks([name for name in files if sizes.get(name) != written[name][0]]))
    return {name: written[name][0] for name in sorted(files)}, {name: written[name][1] for name in sorted(files)}


def _write(store: SharedFolder, files: Mapping[str, StoreFile]) -> dict[str, tuple[int, str]]:
    return {name: _write_one(store, name, file) for name, file in files.items()}


def _write_one(store: SharedFolder, name: str, file: StoreFile) -> tuple[int, str]:
    size, digest = 0, xxhash.xxh3_128()

    def counted() -> Iterator[bytes | memoryview]:
        nonlocal size
        for block in file.blocks():
            size += len(block)
            digest.update(block)
            yield block

    store.write(name, counted(), file.size, sync=True)
    return size, digest.hexdigest()


def _npy_blocks(array: StoredArray) -> Iterator[bytes | memoryview]:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    )
    yield header.getvalue()
    for rows in array.chunks(max(1, BLOCK_BYTES // max(1, array.row_bytes))):
        yield rows.reshape(-1).view(np.uint8).data
