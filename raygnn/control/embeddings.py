"""The driver's side of learned embeddings.

Partitions write and read a checkpoint in a bucket themselves. Otherwise the tables pass through the driver in blocks.
"""

import errno
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np

from raygnn.control.calls import Future
from raygnn.control.executor import gather
from raygnn.control.membership.pool import WorkerPool
from raygnn.control.workers import Partition
from raygnn.embeddings.settings import PLANES
from raygnn.planning.elastic.membership import Member
from raygnn.runs.checkpoints.files import Checkpoints, Tables, table_file
from raygnn.runs.checkpoints.saver import Snapshot
from raygnn.runs.folder.saved_model import SavedModel
from raygnn.runs.history import History
from raygnn.spec.units import MB
from raygnn.storage.folders import Folder

_Arguments = ParamSpec("_Arguments")
_Block = TypeVar("_Block")
_BLOCK_BYTES, _DOWNLOADED_BYTES = 4 * MB, 16 * MB
_NO_GENERATION = -1
_UPLOAD_POLL_S = 0.05
_Table = tuple[Member, int, int]
"""A partition's worker, that partition's number, and a node type."""


@dataclass(frozen=True)
class _Snapshot:
    """The `Tables` of one checkpoint."""

    files: list[str]
    upload: Callable[[Mapping[str, str], Callable[[], None]], dict[str, str]]
    blocks: Callable[[str], Iterator[np.ndarray]]


class LearnedTables:
    """Saves, restores and synchronises the partitions' learned embeddings. Without any, its methods do nothing."""

    def __init__(self, pool: WorkerPool, poll: Callable[[], None], say: Callable[[str], None]) -> None:
        self._pool, self._poll, self._say, setup = pool, poll, say, pool.factories.setup
        self._manifest, self._widths = setup.manifest, {at: w for at, w in enumerate(setup.learned.widths) if w}
        self._partitions: Sequence[Member] = ()
        self._without_bucket: set[Member] = set()

    @property
    def exist(self) -> bool:
        return bool(self._widths)

    @property
    def are_intact(self) -> bool:
        """Whether every partition worker that has embeddings is still alive."""
        return not self.exist or (bool(self._partitions) and all(map(self._pool.has, self._partitions)))

    def are_with(self, partitions: Sequence[Member]) -> bool:
        """Tell whether these are the partition workers that have the embeddings now."""
        return not self.exist or self._partitions == partitions

    def align(self, steps: int, generation: int = _NO_GENERATION) -> None:
        self._call_all(self._partitions, Partition.align, steps, generation)

    def keep_as_best(self, history: History) -> None:
        self._call_all(self._partitions, Partition.keep_as_best, history.steps, history.best_epoch)

    def snapshot(self, history: History) -> Tables | None:
        """Have each partition take a snapshot. No step may be running.

        The result can be read, once and on any thread, while training goes on.
        """
        self.keep_as_best(history)
        self._call_all(self._partitions, Partition.take_snapshot)
        tables = self._tables(self._partitions)

        def blocks(file: str) -> Iterator[np.ndarray]:
            return self._blocks(*tables[file], Partition.read_snapshot)

        return _Snapshot(list(tables), partial(self._upload, tables), blocks) if tables else None

    def restore(
        self, partitions: Sequence[Member], snapshot: Snapshot, checkpoints: Checkpoints, init_from: SavedModel | None
    ) -> None:
        """Load a checkpoint's embeddings into `partitions`.

        A snapshot without a name is the start of the run. The embeddings then come from `init_from` if it is given, and
        ids that it lacks are initialised as in any run.
        """
        self._partitions = ()
        self._call_all(partitions, Partition.reset, snapshot.history.best_epoch)
        if init_from is not None and not snapshot.name:
            self.load_best(partitions, init_from.embeddings)
        if snapshot.name and (tables := self._tables(partitions)):
            loaded = self._download(tables, checkpoints.table_uris(snapshot.name))
            for file, (member, index, node_type) in (each for each in tables.items() if each[0] not in loaded):
                first = self._manifest.node_types[node_type].offsets[index]
                with checkpoints.table(snapshot.name, file) as table:
                    for start, stop in self._spans(index, node_type):
                        nodes = np.arange(first + start, first + stop)
                        self._call_all([member], Partition.write, node_type, nodes, np.array(table()[start:stop]))
        self._partitions = partitions

    def save_best(self, draft: Path) -> None:
        """Write the best epoch's embeddings into the model's draft folder."""
        for node_type in self._widths:
            from raygnn.runs.predictions.embeddings import write_learned

            blocks = (
                block
                for index, member in enumerate(self._partitions)
                for block in self._blocks(member, index, node_type, Partition.read_best, self._poll)
            )
            write_learned(draft, self._pool.factories.store, self._manifest, node_type, blocks)

    def load_best(self, partitions: Sequence[Member], model: Folder) -> dict[str, int]:
        """Load a saved model's embeddings. Return, by node type, how many nodes it has no embedding for."""
        unknown, planes = {}, 1 + self._pool.factories.setup.learned.learns
        for node_type, width in self._widths.items():
            from raygnn.runs.predictions.embeddings import read_learned

            kind = self._manifest.node_types[node_type]
            unknown[kind.name] = kind.count
            for nodes, values in read_learned(model, self._pool.factories.store, self._manifest, node_type, width):
                unknown[kind.name] -= len(nodes)
                owner = np.searchsorted(kind.offsets, nodes, "right") - 1
                for index in np.unique(owner).tolist():
                    rows = values[owner == index, None].repeat(planes, axis=1)
                    self._call_all([partitions[index]], Partition.write, node_type, nodes[owner == index], rows)
        self._partitions = partitions
        return unknown

    def _tables(self, partitions: Sequence[Member]) -> dict[str, _Table]:
        return {
            table_file(at, each): (member, at, each) for at, member in enumerate(partitions) for each in self._widths
        }

    def _upload(
        self, tables: Mapping[str, _Table], uris: Mapping[str, str], on_progress: Callable[[], None]
    ) -> dict[str, str]:
        """Do `Tables.upload`, on all partitions at once."""
        pool, clock, checksums = self._pool, self._pool.executor.clock, dict[str, str]()
        wanted: dict[Member, dict[int, str]] = {}
        for file, (member, _, node_type) in tables.items():
            if member not in self._without_bucket:
                wanted.setdefault(member, {})[node_type] = uris[file]
        starts = [pool.partition(member).call(Partition.start_upload, each) for member, each in wanted.items()]
        self._gather(list(wanted), starts)
        sent, moved_at = dict.fromkeys(wanted, 0), clock.now()
        while members := list(sent):
            calls = [pool.partition(member).call(Partition.upload_status) for member in members]
            for member, status in zip(members, self._gather(members, calls), strict=True):
                if status.sent > sent[member]:
                    sent[member], moved_at = status.sent, clock.now()
                    on_progress()
                if status.problem is not None:
                    self._go_without_bucket(member, status.problem)
                if status.problem is not None or status.checksums is not None:
                    checksums |= status.checksums or {}
                    del sent[member]
            if sent and clock.now() - moved_at > (patience_s := pool.deadlines.starting.seconds):
                raise OSError(errno.ETIMEDOUT, f"The partitions' uploads have made no progress for {patience_s:g} s")
            clock.sleep(_UPLOAD_POLL_S * bool(sent))
        return {file: checksums[uri] for file, uri in uris.items() if uri in checksums}

    def _download(self, tables: Mapping[str, _Table], uris: Mapping[str, str]) -> set[str]:
        """Have all partitions read their tables from `uris`, in blocks. Return the files that they could read."""
        pieces = [[(file, span) for span in self._spans(*tables[file][1:], _DOWNLOADED_BYTES)] for file in uris]
        for turn in zip_longest(*pieces):
            members, calls = [], []
            for file, span in filter(None, turn):
                member, _, node_type = tables[file]
                if member not in self._without_bucket:
                    members.append(member)
                    calls.append(self._pool.partition(member).call(Partition.download, node_type, uris[file], *span))
            for member, problem in zip(members, self._gather(members, calls, self._poll), strict=True):
                if problem is not None:
                    self._go_without_bucket(member, problem)
        return {file for file in uris if tables[file][0] not in self._without_bucket}

    def _go_without_bucket(self, member: Member, problem: str) -> None:
        if member not in self._without_bucket:
            self._without_bucket.add(member)
            self._say(
                f"The learned embeddings of {member.name} go through the driver, since it could not use {problem}"
            )

    def _spans(self, index: int, node_type: int, size: int = _BLOCK_BYTES) -> list[tuple[int, int]]:
        """Split a partition's nodes of one type into blocks. A partition without such nodes has one empty block."""
        first, last = self._manifest.node_types[node_type].offsets[index : index + 2]
        step = max(1, size // (4 * PLANES * self._widths[node_type]))
        return [(start, min(start + step, last - first)) for start in range(0, max(1, last - first), step)]

    def _blocks(
        self,
        member: Member,
        index: int,
        node_type: int,
        read: Callable[[Partition, int, int, int], _Block],
        poll: Callable[[], None] = lambda: None,
    ) -> Iterator[_Block]:
        def check() -> None:
            poll()
            self._pool.require(member)

        for start, stop in self._spans(index, node_type):
            call = self._pool.partition(member).call(read, node_type, start, stop)
            yield call.result("send learned embeddings", self._pool.deadlines.stepping, check)

    def _call_all(
        self,
        members: Sequence[Member],
        method: Callable[Concatenate[Partition, _Arguments], None],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> None:
        if self.exist:
            calls = [self._pool.partition(member).call(method, *args, **kwargs) for member in members]
            self._gather(members, calls, self._poll)

    def _gather(
        self, members: Sequence[Member], calls: Sequence[Future[_Block]], poll: Callable[[], None] = lambda: None
    ) -> list[_Block]:
        """Wait for calls to `members`. Only the controller's own thread gives a `poll`."""
        pool = self._pool

        def check() -> None:
            poll()
            for member in members:
                pool.require(member)

        return gather(pool.executor, calls, "answer about learned embeddings", pool.deadlines.starting, check)
