"""The driver's side of learned embeddings. They pass through it only in blocks, between partitions and files."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from raygnn.planning.roster import Member
from raygnn.runs.checkpoints import Checkpoints, Tables
from raygnn.runs.history import History
from raygnn.runs.saved_model import SavedModel
from raygnn.runs.saver import Snapshot
from raygnn.runtime.calls import answer, answers
from raygnn.runtime.crew import Crew
from raygnn.sampling.learned_layout import PLANES
from raygnn.spec.units import MB
from raygnn.storage.folders import Folder

_BLOCK_BYTES = 4 * MB
_NO_GENERATION = -1


class LearnedTables:
    """For a job without learned embeddings, every method does nothing."""

    def __init__(self, crew: Crew, tend: Callable[[], None]) -> None:
        self._crew, self._tend, setup = crew, tend, crew.roles.setup
        self._manifest, self._widths = setup.manifest, {at: w for at, w in enumerate(setup.learned.widths) if w}
        self._holders: Sequence[Member] = ()

    @property
    def exist(self) -> bool:
        return bool(self._widths)

    @property
    def are_intact(self) -> bool:
        return not self.exist or (bool(self._holders) and all(map(self._crew.has, self._holders)))

    def are_with(self, partitions: Sequence[Member]) -> bool:
        return not self.exist or self._holders == partitions

    def align(self, steps: int, generation: int = _NO_GENERATION) -> None:
        self._tell(self._holders, "learned", "align", steps, generation)

    def keep_as_best(self, history: History) -> None:
        self._tell(self._holders, "learned", "keep_as_best", history.steps, history.best_epoch)

    def snapshot(self, history: History) -> Tables:
        """No step may be under way. The result can be read, once and on any thread, while training goes on."""
        self.keep_as_best(history)
        self._tell(self._holders, "take_snapshot")
        return {
            _file(index, node_type): partial(self._blocks, holder, index, node_type, "read_snapshot")
            for index, holder in enumerate(self._holders)
            for node_type in self._widths
        }

    def restore(
        self, partitions: Sequence[Member], snapshot: Snapshot, checkpoints: Checkpoints, init_from: SavedModel | None
    ) -> None:
        """A snapshot that is no checkpoint is the start of the run, where new ids begin as they would in any."""
        self._holders = ()
        self._tell(partitions, "learned", "reset", snapshot.history.best_epoch)
        if init_from is not None and not snapshot.name:
            self.load_best(partitions, init_from.folder)
        for index, holder in enumerate(partitions if snapshot.name else ()):
            for node_type in self._widths:
                first = self._manifest.node_types[node_type].offsets[index]
                with checkpoints.table(snapshot.name, _file(index, node_type)) as table:
                    for start, stop in self._spans(index, node_type):
                        nodes = np.arange(first + start, first + stop)
                        self._tell([holder], "learned", "write", node_type, nodes, np.array(table()[start:stop]))
        self._holders = partitions

    def save_best(self, draft: Path) -> None:
        for node_type in self._widths:
            from raygnn.runs.learned_files import write_learned

            holders = enumerate(self._holders)
            blocks = (
                each for at, holder in holders for each in self._blocks(holder, at, node_type, "read_best", self._tend)
            )
            write_learned(draft, self._crew.roles.store, self._manifest, node_type, blocks)

    def load_best(self, partitions: Sequence[Member], model: Folder) -> dict[str, int]:
        """Return, by node type, how many nodes the model has no embedding for."""
        unknown, planes = {}, 1 + self._crew.roles.setup.learned.learns
        for node_type, width in self._widths.items():
            from raygnn.runs.learned_files import read_learned

            kind = self._manifest.node_types[node_type]
            unknown[kind.name] = kind.count
            for nodes, values in read_learned(model, self._crew.roles.store, self._manifest, node_type, width):
                owner, unknown[kind.name] = (
                    np.searchsorted(kind.offsets, nodes, "right") - 1,
                    unknown[kind.name] - len(nodes),
                )
                for index in np.unique(owner).tolist():
                    own = owner == index
                    self._tell(
                        [partitions[index]],
                        "learned",
                        "write",
                        node_type,
                        nodes[own],
                        values[own, None].repeat(planes, axis=1),
                    )
        self._holders = partitions
        return unknown

    def _spans(self, index: int, node_type: int) -> list[tuple[int, int]]:
        """There is one even for a partition without such nodes."""
        first, last = self._manifest.node_types[node_type].offsets[index : index + 2]
        step = max(1, _BLOCK_BYTES // (4 * PLANES * self._widths[node_type]))
        return [(start, min(start + step, last - first)) for start in range(0, max(1, last - first), step)]

    def _blocks(
        self, holder: Member, index: int, node_type: int, method: str, tend: Callable[[], None] = lambda: None
    ) -> Iterator[Any]:
        def check() -> None:
            tend()
            self._crew.actor(holder)

        for span in self._spans(index, node_type):
            call = self._crew.actor(holder).learned.remote(method, node_type, *span)
            yield answer(holder.name, call, "send learned embeddings", self._crew.deadlines.stepping, check)

    def _tell(self, members: Sequence[Member], method: str, *args: Any) -> None:
        def check() -> None:
            self._tend()
            for member in members:
                self._crew.actor(member)

        if self.exist:
            calls = {member.name: getattr(self._crew.actor(member), method).remote(*args) for member in members}
            answers(calls, "answer about learned embeddings", self._crew.deadlines.starting, check)


def _file(partition: int, node_type: int) -> str:
    return f"learned-{partition}-{node_type}.npy"
