"""The driver's side of learned embeddings. They pass through it only in blocks, between partitions and files."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np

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
_BLOCK_BYTES = 4 * MB
_NO_GENERATION = -1


class LearnedTables:
    """Saves, restores and synchronises the partitions' learned embeddings. Without any, its methods do nothing."""

    def __init__(self, pool: WorkerPool, poll: Callable[[], None]) -> None:
        self._pool, self._poll, setup = pool, poll, pool.factories.setup
        self._manifest, self._widths = setup.manifest, {at: w for at, w in enumerate(setup.learned.widths) if w}
        self._partitions: Sequence[Member] = ()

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

    def snapshot(self, history: History) -> Tables:
        """Have each partition take a snapshot, and return its readers by file name. No step may be running.

        The result can be read, once and on any thread, while training goes on.
        """
        self.keep_as_best(history)
        self._call_all(self._partitions, Partition.take_snapshot)
        return {
            table_file(index, node_type): partial(self._blocks, member, index, node_type, Partition.read_snapshot)
            for index, member in enumerate(self._partitions)
            for node_type in self._widths
        }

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
        for index, member in enumerate(partitions if snapshot.name else ()):
            for node_type in self._widths:
                first = self._manifest.node_types[node_type].offsets[index]
                with checkpoints.table(snapshot.name, table_file(index, node_type)) as table:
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

    def _spans(self, index: int, node_type: int) -> list[tuple[int, int]]:
        """Split a partition's nodes of one type into blocks. A partition without such nodes has one empty block."""
        first, last = self._manifest.node_types[node_type].offsets[index : index + 2]
        step = max(1, _BLOCK_BYTES // (4 * PLANES * self._widths[node_type]))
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
        pool = self._pool

        def check() -> None:
            self._poll()
            for member in members:
                pool.require(member)

        if self.exist:
            calls = [pool.partition(member).call(method, *args, **kwargs) for member in members]
            gather(pool.executor, calls, "answer about learned embeddings", pool.deadlines.starting, check)
