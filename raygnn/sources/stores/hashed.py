"""Run a resumable build with `graph.partitioner: hash`. Its intermediate files wait in a hidden folder."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from raygnn.graph.build.hashed.builder import HashBuilder
from raygnn.graph.build.hashed.sorting import Sorter
from raygnn.graph.build.publishing import StorePublisher
from raygnn.graph.build.rules import with_rules
from raygnn.graph.build.targets.rows import find_targets
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.dimensions import Dimensions
from raygnn.graph.format.manifest import BUILDER, Manifest
from raygnn.graph.format.store_files import OpenStore
from raygnn.sources.source import Source
from raygnn.spec.errors import Fault, GaveUp, InputError, Interrupted
from raygnn.storage import atomic
from raygnn.storage.failures import explain
from raygnn.storage.folders import LEASE, UNFINISHED, Folder, locking


@dataclass(frozen=True)
class HashedStore:
    """Runs a `HashBuilder` on a source: locks its work folder, publishes the store, and cleans up."""

    source: Source
    build_config: BuildConfig
    feature_dtype: str
    fingerprint: str
    sorter: Sorter
    say: Callable[[str], None]

    def build(self, work: Folder, choose: Callable[[Dimensions], StorePublisher]) -> OpenStore:
        """Build the store, or resume from the intermediate files in `work`, and return it open.

        `choose` is called once the graph's size is known. Its publisher gives the store's folder and number of
        partitions.
        """
        mark = f"{self.fingerprint}-{BUILDER}".encode()
        folders = _folders_to_remove(work)
        with _resumable(work), locking(work, self.say) as lock, ExitStack() as stack:
            if UNFINISHED not in work.names() or work.read(UNFINISHED) != mark:
                _clear(work)
                work.write(UNFINISHED, mark)
            scratch = stack.enter_context(atomic.draft_in(work.drafts)) / "scratch"
            scratch.mkdir()  # After a crash, `sweep_drafts` would not remove an empty draft folder.
            graph = functools.cache(
                lambda: with_rules(*find_targets(stack.enter_context(self.source.open(scratch)), self.build_config))
            )
            builder = HashBuilder(graph, self.feature_dtype, work, scratch, self.say)

            def fill(store: Folder) -> Manifest:
                manifest = builder.fill(shuffled, store, publisher.partitions, self.sorter, self.fingerprint)
                lock.confirm()
                if lock.lost:
                    raise Fault(f"Another process has taken over the build in {work}")
                return manifest

            def remove_pieces() -> None:
                stack.close()
                _clear(work)
                for folder in folders:
                    with suppress(OSError):
                        folder.rmdir()

            try:
                shuffled = builder.shuffle_edges()
            except InputError:
                remove_pieces()
                raise
            publisher = choose(shuffled.dimensions)
            store = publisher.publish(fill)
            with suppress(OSError):
                remove_pieces()
        return store


def _folders_to_remove(work: Folder) -> list[Path]:
    """Return the local folders to remove after the build: `work`, and its parent if the build will create that too."""
    path = work.location
    return [] if isinstance(path, str) else [path] if path.parent.exists() else [path, path.parent]


def _clear(work: Folder) -> None:
    for name in set(work.names()) - {LEASE}:
        work.delete_tree(name)


@contextmanager
def _resumable(work: Folder) -> Iterator[None]:
    """Turn an interruption, a fault or an I/O error into an error that says that the build can be resumed."""
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted from None
    except (Fault, OSError) as error:
        cause = explain(error) if isinstance(error, OSError) else str(error).rstrip(".")
        failure = GaveUp(f"Could not finish the store: {cause}. The same command resumes from the pieces in {work}")
        failure.resumable = True
        raise failure from None
