"""Run a resumable build. Its pieces wait in a hidden work folder until the store is published."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import raygnn
from raygnn.graph.build.estimate import BuildEstimate
from raygnn.graph.build.publishing import StorePublisher
from raygnn.graph.dataflow.arrays import PieceLost
from raygnn.graph.dataflow.runner import Runner, TaskTooLarge
from raygnn.graph.dataflow.steps import DRAFTS, PROGRESS_PERIOD_S, Steps
from raygnn.graph.format.dimensions import Dimensions
from raygnn.graph.format.manifest import BUILDER, Manifest
from raygnn.graph.format.store_files import OpenStore
from raygnn.sources.stores.pipelines import Pipeline
from raygnn.spec.errors import Fault, GaveUp, InputError, Interrupted, listing
from raygnn.spec.units import format_span
from raygnn.storage import atomic
from raygnn.storage.failures import explain
from raygnn.storage.folders import LEASE, UNFINISHED, Folder, WriterLock, locking


@dataclass(frozen=True)
class Build:
    """Builds one store: locks the work folder, runs the steps, publishes the store, and cleans up."""

    pipeline: Pipeline
    fingerprint: str
    runner: Callable[[Callable[[str], None]], AbstractContextManager[Runner]]
    work: Folder
    key: str
    """The setting that chose the folder, for errors."""
    say: Callable[[str], None]

    def run(self, find: Callable[[], OpenStore | None], choose: Callable[[Dimensions], StorePublisher]) -> OpenStore:
        """Build the store, or resume from the pieces in the work folder, and return it open.

        Args:
            find: Returns the store if another process has built it meanwhile.
            choose: Is called once the graph's size is known. It gives the store's folder and number of partitions.
        """
        folders = _folders_to_remove(self.work)
        with _resumable(self.work, self.key), locking(self.work, self.say) as lock:
            try:
                store = find() or self._build(lock, choose)
            except (Fault, OSError, MemoryError):
                raise  # The same command may get further.
            except Exception as error:
                if isinstance(error, TaskTooLarge) and set(self.work.visible_names()) - {DRAFTS}:
                    raise TaskTooLarge(f"{error}. The build then resumes from the pieces in {self.work}") from None
                self._remove(folders)
                raise
            self._remove(folders)
        return store

    def remove_pieces(self) -> None:
        """Remove what this build has left, if it was stopped after it had published its store."""
        work = self.work
        with suppress(OSError):
            if (lock := work.try_lock(self.say)) is not None:
                try:
                    if UNFINISHED not in work.names() or work.read(UNFINISHED) == self._mark:
                        self._remove(_folders_to_remove(work))
                finally:
                    lock.release()

    @property
    def _mark(self) -> bytes:
        return f"{self.fingerprint}-{BUILDER}-{raygnn.__version__}".encode()

    def _build(self, lock: WriterLock, choose: Callable[[Dimensions], StorePublisher]) -> OpenStore:
        work, mark = self.work, self._mark
        with self.runner(self.say) as runner:
            if UNFINISHED in work.names() and work.read(UNFINISHED) == mark:
                self.say(f"Resuming the build from the pieces in {work}")
                work.delete_tree(DRAFTS)
                try:
                    return self._attempt(runner, lock, choose)
                except PieceLost as error:
                    self.say(f"{error}, so the build starts again.")
            _clear(work)
            work.write(UNFINISHED, mark)
            return self._attempt(runner, lock, choose)

    def _attempt(self, runner: Runner, lock: WriterLock, choose: Callable[[Dimensions], StorePublisher]) -> OpenStore:
        work = self.work.location
        free = cache(lambda: shutil.disk_usage(work).free)  # It is first read once the input has been opened.

        def check_disk(estimate: BuildEstimate) -> None:
            """A build that resumes has passed this check, and its pieces have taken some of the room since."""
            is_checked = isinstance(work, Path) and not steps.is_resumed
            if is_checked and (lack := estimate.lack_of_disk(Path(work).parent, free(), self.key)):
                raise InputError(lack)

        def fill(store: Folder) -> Manifest:
            manifest = prepared.write(publisher.partitions, store)
            lock.confirm()
            if lock.lost:
                raise Fault(f"Another process has taken over the build in {self.work}")
            return replace(manifest, fingerprint=self.fingerprint, builder=BUILDER)

        with atomic.draft_in(self.work.drafts) as draft:
            (draft / "scratch").mkdir()  # After a crash, `sweep_drafts` would not remove an empty draft folder.
            steps = Steps(runner, self.work, draft / "scratch", self.say)
            with self.pipeline.prepare(steps, check_disk) as prepared:
                publisher = choose(prepared.dimensions)
                store = publisher.publish(fill)
        if (seconds := steps.seconds.total()) >= PROGRESS_PERIOD_S:
            longest = (f"{name} {format_span(each)}" for name, each in steps.seconds.most_common(4))
            self.say(f"The build's steps took {format_span(seconds)}. The longest: {listing(longest)}.")
        return store

    def _remove(self, folders: list[Path]) -> None:
        with suppress(OSError):
            _clear(self.work)
            for folder in folders:
                folder.rmdir()


def _folders_to_remove(work: Folder) -> list[Path]:
    """Return the local folders to remove after the build: `work`, and its parent if the build will create that too."""
    path = work.location
    return [] if isinstance(path, str) else [path] if path.parent.exists() else [path, path.parent]


def _clear(work: Folder) -> None:
    work.delete(UNFINISHED)  # First, so that what an interruption leaves is not resumed from.
    for name in set(work.names()) - {LEASE}:
        work.delete_tree(name)


@contextmanager
def _resumable(work: Folder, key: str) -> Iterator[None]:
    """Turn an interruption, a fault or an I/O error into an error that says that the build can be resumed."""
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted from None
    except (Fault, OSError) as error:
        cause = explain(error) if isinstance(error, OSError) else str(error).rstrip(".")
        if isinstance(error, OSError) and "://" not in str(error.filename):
            setting = key if isinstance(work.location, Path) else "XDG_CACHE_HOME"
            cause += f". {setting} chooses another folder, and raygnn cache prune removes cached stores"
        failure = GaveUp(f"Could not write the store: {cause}. The same command resumes from the pieces in {work}")
        failure.resumable = True
        raise failure from None
