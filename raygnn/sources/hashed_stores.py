"""Builds a store with `graph.partitioner: hash`: where its pieces wait between attempts, and how they are published.

The runs go in a hidden folder. On a disk the store is put together there too, and in a bucket at its own place.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from raygnn.graph.dimensions import Dimensions
from raygnn.graph.hashed.builder import RECEIPTS, Dealt, HashBuilder
from raygnn.graph.hashed.sorting import Sorter
from raygnn.graph.manifest import MANIFEST, find_manifest, holds_store
from raygnn.graph.purpose import Purpose
from raygnn.graph.rules import with_rules
from raygnn.graph.targets import find_targets
from raygnn.sources.source import Source
from raygnn.spec.errors import Fault, GaveUp, InputError, Interrupted
from raygnn.storage import atomic
from raygnn.storage.folders import UNFINISHED, Folder, holding
from raygnn.storage.lease import LEASE
from raygnn.storage.locks import Hold


@dataclass(frozen=True)
class HashedStore:
    source: Source
    purpose: Purpose
    feature_dtype: str
    fingerprint: str
    sorter: Sorter
    say: Callable[[str], None]

    def build(self, work: Folder, choose: Callable[[Dimensions], tuple[Folder, int, bool]]) -> Folder:
        """`choose` gives the store's place, its partitions, and whether to replace a store that is there."""
        with _resumable(work), holding(work, self.say) as hold, ExitStack() as stack:
            if _mark(work) != self.fingerprint:
                _clear(work)
                work.write(UNFINISHED, self.fingerprint.encode())
            scratch = stack.enter_context(atomic.draft_in(work.drafts)) / "scratch"
            scratch.mkdir()  # An empty draft would never be swept.
            graph = functools.cache(
                lambda: with_rules(*find_targets(stack.enter_context(self.source.open(scratch)), self.purpose))
            )
            builder = HashBuilder(graph, self.feature_dtype, work, scratch, self.say)
            try:
                dealt = builder.deal()
            except InputError:
                _clear(work, remove=True)
                raise
            place, partitions, replace = choose(dealt.dimensions)
            holds = (
                [hold] if isinstance(place.location, Path) else [hold, stack.enter_context(holding(place, self.say))]
            )
            there = find_manifest(place)
            whole = there is not None and (there.fingerprint, there.partitions) == (self.fingerprint, partitions)
            if not whole and (replace or not holds_store(place)):
                self._fill(builder, dealt, place, partitions, replace, holds)
            _clear(work, remove=True)
        return place

    def _fill(
        self, builder: HashBuilder, dealt: Dealt, place: Folder, partitions: int, replace: bool, holds: list[Hold]
    ) -> None:
        store = builder.work / "store" if isinstance(place.location, Path) else place
        if _mark(store) != (mark := f"{self.fingerprint}-{partitions}"):  # Another build has written there since.
            store.delete(RECEIPTS)
            store.write(UNFINISHED, mark.encode())
        store.delete(MANIFEST)
        manifest = builder.fill(dealt, store, partitions, self.sorter, self.fingerprint)
        for hold in holds:
            hold.confirm()
            if hold.lost:
                raise Fault(f"Another process has taken over the build of {place}")
        for name in store.sizes().keys() - manifest.files.keys():
            if not name.startswith("."):
                store.delete(name)
        store.write(MANIFEST, manifest.encode())
        for name in (RECEIPTS, UNFINISHED):
            store.delete(name)
        if isinstance(store.location, Path) and isinstance(place.location, Path):
            atomic.publish(store.location, place.location, replace=replace)


def _mark(folder: Folder) -> str | None:
    try:
        return folder.read(UNFINISHED).decode(errors="replace")
    except FileNotFoundError:
        return None


def _clear(work: Folder, *, remove: bool = False) -> None:
    for name in set(work.names()) - {LEASE}:
        work.delete(name)
    if remove and isinstance(work.location, Path):
        work.location.rmdir()


@contextmanager
def _resumable(work: Folder) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted from None
    except (Fault, OSError) as error:
        cause = str(error).rstrip(".")
        if isinstance(error, OSError):
            cause += ". Make room there" if isinstance(work.location, Path) else ". Check the network and the rights"
        ending = GaveUp(f"Could not finish the store: {cause}. The same command resumes from the pieces in {work}")
        ending.resumable = True
        raise ending from None
