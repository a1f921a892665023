"""The store worker, and the function by which other workers get the store's files onto their node."""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from raygnn.control.calls import Future
from raygnn.control.workers import Store, StoreAccess, StoreFactory
from raygnn.graph.format.known_links import header_for, part_of, span_of
from raygnn.graph.format.manifest import KNOWN_LINKS
from raygnn.graph.format.store_files import blocks_of, in_place
from raygnn.runtime.node.readings import local_folder
from raygnn.runtime.workers.process import Process, Worker
from raygnn.spec.errors import Fault
from raygnn.spec.units import MB
from raygnn.storage.failures import giving_up
from raygnn.storage.local_copy import LocalArrays, LocalCopy

if TYPE_CHECKING:
    from raygnn.runs.predictions.writer import PredictionWriter

BLOCK_BYTES, BLOCKS_IN_FLIGHT = 4 * MB, 3
_WRITING_S = 2.0  # How long one call writes predictions for.
LocalFiles = tuple[LocalArrays, LocalCopy | None]
"""Files that can be mapped on this node, and the copy, if there is one, that must be kept alive for that."""


class StoreWorker(Worker, Store):
    """Runs on the driver's node. It sends the store's files to other nodes, and writes the predictions."""

    def __init__(self, factory: StoreFactory, process: Process) -> None:
        self._factory, self._rows_written = factory, 0
        self._finishing: Iterator[int] | None = None
        self._failure: Exception | None = None
        self._writer: PredictionWriter | None = None
        if factory.output is not None:
            with process.importing():  # Now, while the trainers take longer anyway, and not while they wait.
                import raygnn.runs.predictions.writer  # noqa: F401

    def read(self, name: str, start: int) -> np.ndarray:
        store, manifest = self._factory.store, self._factory.manifest
        size = min(BLOCK_BYTES, manifest.files[name] - start)
        with in_place(Path(store), manifest, [name]).open(name) as file:
            return np.fromfile(file, np.uint8, size, offset=start)

    def known_links(self, partition: int) -> range:
        return span_of(self._factory.store, self._factory.manifest, partition)

    def open_predictions(self, positive: int | None = None) -> None:
        from raygnn.runs.predictions.writer import PredictionWriter

        factory = self._factory
        assert factory.output is not None
        with self._writing():
            self._writer = PredictionWriter(
                factory.store, factory.manifest, factory.task, factory.output, factory.asked, positive
            )

    def add_scores(self, split: str, rows: np.ndarray, scores: np.ndarray) -> None:
        assert self._writer is not None
        with self._writing():
            self._writer.add(split, rows, scores)

    def finish_predictions(self) -> int | None:
        assert self._writer is not None
        self._finishing, until = self._finishing or self._writer.finish(), time.monotonic() + _WRITING_S
        if self._failure is not None:  # The driver may not have waited for the call that raised it.
            raise self._failure
        try:
            with self._writing():
                for rows in self._finishing:
                    self._rows_written += rows
                    if time.monotonic() > until:
                        return self._rows_written
        except Exception as error:
            self._failure = error
            raise
        return None

    def close(self) -> None:
        self._writer = self._finishing = None

    def _writing(self) -> AbstractContextManager[None]:
        return giving_up("Could not write the predictions")


def make_local(
    store: StoreAccess, files: Mapping[str, int], process: Process, partition: int | None = None
) -> LocalFiles:
    """Make some of the store's files mappable on this node, by copying them here if they are elsewhere.

    Of the known links, only those of `partition` are copied.
    """
    if store.is_here:
        return in_place(Path(store.location), store.manifest, files), None
    folder, manifest = local_folder(store.local_dir), store.manifest

    def make() -> LocalCopy:
        spans = {name: range(size) for name, size in files.items()}
        if partition is not None and KNOWN_LINKS in files:
            spans[KNOWN_LINKS] = _span_of_links(store, process, partition)

        def read(name: str, size: int) -> Iterator[bytes | memoryview]:
            if spans[name].start:
                yield header_for(spans[name])
            if isinstance(store.location, Path):
                yield from _stream(store, name, spans[name])
            else:  # All of the file is read, since only that has a checksum.
                with _reading_bucket(store, process):
                    yield from part_of(blocks_of(store.location, manifest, name, BLOCK_BYTES), spans[name])

        return LocalCopy({name: len(span) for name, span in spans.items()}, read, folder)

    names = ((name, manifest.checksums.get(name) or (store.location, manifest.fingerprint)) for name in files)
    copy = make() if process.copies is None else process.copies.get((folder, partition, *names), make)
    return copy.arrays, copy


def _span_of_links(store: StoreAccess, process: Process, partition: int) -> range:
    if isinstance(store.location, Path):
        assert store.server is not None
        return store.server.call(Store.known_links, partition).result("find the known links", store.deadline)
    with _reading_bucket(store, process):
        return span_of(store.location, store.manifest, partition)


def _stream(store: StoreAccess, name: str, span: range) -> Iterator[memoryview]:
    """Yield some bytes of a file of a store on the driver's disk."""
    assert store.server is not None
    calls, starts = deque[tuple[int, Future[np.ndarray]]](), deque(span[::BLOCK_BYTES])
    while starts or calls:
        while starts and len(calls) < BLOCKS_IN_FLIGHT:
            calls.append((start := starts.popleft(), store.server.call(Store.read, name, start)))
        start, call = calls.popleft()
        yield call.result(f"send {name}", store.deadline).data[: span.stop - start]


@contextmanager
def _reading_bucket(store: StoreAccess, process: Process) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Fault(
            f"Node {process.address} could not read {store.location}: {error}. Every node needs credentials of "
            "its own for the store's bucket"
        ) from None
