"""Give a store new labels or splits. Only its targets are built, and its other files are linked or copied."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from raygnn.graph.build.files import StoreFile, write_files
from raygnn.graph.build.numbering import Numbering
from raygnn.graph.build.targets.files import target_files
from raygnn.graph.build.targets.rows import TargetRows
from raygnn.graph.dataflow.arrays import FileRows, StoredArray
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.manifest import TARGETS, Manifest
from raygnn.graph.format.store_files import LOCK_FILE, OpenStore
from raygnn.storage import atomic
from raygnn.storage.folders import BLOCK_BYTES, Folder
from raygnn.storage.locations import open_folder


def write_relabelled(
    steps: Steps, base: OpenStore, rows: TargetRows, numbered: list[Numbering], store: Folder
) -> Manifest:
    """Write, in `store`, the arrays of `base` with the targets `rows`. Return the manifest of `base`, with those."""
    manifest, shared = base.manifest, steps.share(open_folder(base.location), writes=False)
    targets, files = target_files(steps, rows, numbered)
    kept = [name for name in manifest.files if not name.startswith(f"{TARGETS}/")]
    linked = [name for name in kept if _link(base, name, store)]
    steps.depend_on(linked)
    for name in sorted(set(kept) - set(linked)):
        content = StoredArray([FileRows(shared, manifest.path_of(name), 0, manifest.files[name], 1)], np.uint8)
        files[name] = StoreFile(partial(_blocks, content), len(content))
    sizes, checksums = write_files(steps, store, files)
    sizes |= {name: manifest.files[name] for name in linked}
    checksums |= {name: manifest.checksums[name] for name in kept if name in manifest.checksums}
    files_in_order = dict(sorted(sizes.items()))
    return replace(
        manifest, targets=targets, files=files_in_order, checksums=dict(sorted(checksums.items())), stamps={}
    )


def _link(base: OpenStore, name: str, store: Folder) -> bool:
    """Hard-link a file if both stores are on one disk. The lock file is copied, since each store needs its own."""
    if not isinstance(base.location, Path) or not isinstance(store.location, Path) or name == LOCK_FILE:
        return False
    path = store.location / name
    atomic.make_folder(path.parent)
    path.unlink(missing_ok=True)
    try:
        os.link((base.location / base.manifest.path_of(name)).resolve(), path)
    except OSError:
        return False
    return True


def _blocks(content: StoredArray) -> Iterator[memoryview]:
    return (block.data for block in content.chunks(BLOCK_BYTES))
