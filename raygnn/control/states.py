"""Moves a trainer's state to the driver and to other trainers.

A state is four times the size of the weights, and pages of Ray's object store stay in memory once they are written. So
a large state goes through a file on the driver's node, and through the object store only to or from other nodes.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from raygnn.control.calls import Deadline
from raygnn.control.generation import Generation
from raygnn.control.membership.pool import WorkerPool
from raygnn.control.workers import Trainer
from raygnn.planning.elastic.membership import Member
from raygnn.runs.checkpoints.states import SavedState, StateFile
from raygnn.storage.atomic import draft_in
from raygnn.training.messages import Packed
from raygnn.training.waits import Check


class StateTransfer:
    """Gets and sets the state of a job's trainers."""

    def __init__(self, pool: WorkerPool, drafts: Path | None) -> None:
        """`drafts` is a folder on the driver's disk for large states, or None if the job's are small."""
        self._pool, self._drafts, self._numbers = pool, drafts, itertools.count()
        self._cleanup = ExitStack()
        self._folder: Path | None = None

    def close(self) -> None:
        """Delete the files of all states."""
        self._cleanup.close()

    def fills_object_store(self, trainer: Member) -> bool:
        """Tell whether this trainer's state is large, and has to come through the object store."""
        return self._drafts is not None and not self._is_home(trainer)

    def ask(
        self,
        trainer: Member,
        deadline: Deadline,
        check: Check | None = None,
        method: Callable[[Trainer, Path | None], Packed] = Trainer.state,
    ) -> Callable[[], SavedState]:
        """Ask for a trainer's state as it will be after its queued calls. Call the result once, to wait for it."""
        path = self._new_path()
        file = None if path is None else StateFile.temporary(path)
        calls = [self._pool.trainer(trainer).call(method, path if self._is_home(trainer) else None)]

        def fetch() -> SavedState:
            packed = calls.pop().result("send its state", deadline, check)  # Dropping the future frees the object.
            if isinstance(packed, bytes):
                return packed
            if isinstance(packed, np.ndarray) and not _written(packed, path):
                return packed.tobytes()
            assert file is not None
            return file

        return fetch

    def give(self, state: SavedState, trainers: Sequence[Member], generation: Generation) -> None:
        """Have `trainers` adopt a state that the driver holds."""
        share, doing = self._pool.executor.share, "take the saved state"
        if isinstance(state, bytes):
            generation.wait(generation.call(trainers, Trainer.adopt, share(state)), doing)
            return
        with state.folder.fetched([state.name]) as folder:
            path = (folder / state.name).absolute()
            calls = generation.call(filter(self._is_home, trainers), Trainer.adopt, path)
            if away := [each for each in trainers if not self._is_home(each)]:
                calls += generation.call(away, Trainer.adopt, share(np.asarray(np.memmap(path, mode="r"))))
            generation.wait(calls, doing)

    def pass_on(self, holder: Member, trainers: Sequence[Member], generation: Generation) -> None:
        """Have `trainers` adopt the state of the trainer `holder`."""
        if self._drafts is not None and self._is_home(holder):
            self.give(self.ask(holder, self._pool.deadlines.stepping, generation.check)(), trainers, generation)
        else:
            state = self._pool.trainer(holder).call(Trainer.state, None)
            generation.wait(generation.call(trainers, Trainer.adopt, state.as_argument()), "take a peer's state")

    def _is_home(self, trainer: Member) -> bool:
        return trainer.node_id == self._pool.executor.home

    def _new_path(self) -> Path | None:
        """Return a name for a large state's file. Without room for files, states go through memory as small ones do."""
        if self._drafts is None:
            return None
        try:
            self._folder = self._folder or self._cleanup.enter_context(draft_in(self._drafts)).absolute()
        except OSError:
            return None
        return self._folder / f"state-{next(self._numbers)}"


def _written(packed: np.ndarray, path: Path | None) -> bool:
    try:
        return path is not None and path.write_bytes(packed.data) > 0
    except OSError:
        return False
