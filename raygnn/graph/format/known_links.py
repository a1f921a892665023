"""A partition's part of `targets/known.npy`. The keys are sorted by source, so that part is one range of bytes."""

import io
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from raygnn.graph.format.manifest import KNOWN_LINKS, Manifest
from raygnn.graph.format.store_files import blocks_of, in_place
from raygnn.storage.folders import Location
from raygnn.storage.locations import open_folder
from raygnn.storage.npy import read_header

_KEY_BYTES = 8


def span_of(store: Location, manifest: Manifest, partition: int) -> range:
    """Return the bytes of the file that have the links whose sources the partition owns."""
    targets = manifest.targets
    assert targets.edges is not None
    keys_of_a_source = 2 * targets.edges.relation_count * manifest.node_types[targets.edges.target_type].count
    sources = manifest.node_types[targets.node_type].offsets[partition : partition + 2]
    try:
        with (
            in_place(store, manifest, [KNOWN_LINKS]).open(KNOWN_LINKS)
            if isinstance(store, Path)
            else open_folder(store).open(manifest.path_of(KNOWN_LINKS))
        ) as file:

            def key_at(place: int) -> int:
                file.seek(place)
                return int.from_bytes(file.read(_KEY_BYTES), "little")

            read_header(file)
            places = range(file.tell(), manifest.files[KNOWN_LINKS], _KEY_BYTES)
            start, stop = (bisect_left(places, each * keys_of_a_source, key=key_at) for each in sources)
            return range(places.start + _KEY_BYTES * start, places.start + _KEY_BYTES * stop)
    except (FileNotFoundError, ValueError):
        for _ in blocks_of(store, manifest, KNOWN_LINKS):  # This says whether the store is damaged, or was replaced.
            pass
        raise


def header_for(span: range) -> bytes:
    """Return the header that makes a `.npy` file of these bytes of keys."""
    header = io.BytesIO()
    shape = (len(span) // _KEY_BYTES,)
    np.lib.format.write_array_header_1_0(header, {"descr": "<i8", "fortran_order": False, "shape": shape})
    return header.getvalue()


def part_of(blocks: Iterable[bytes], span: range) -> Iterator[bytes]:
    """Read all of a file's blocks, and yield the bytes in `span`."""
    start = 0
    for block in blocks:
        yield block[max(0, span.start - start) : max(0, span.stop - start)]
        start += len(block)
