"""`Steps` runs a build's steps one after another, saves their outputs, and skips what an earlier attempt saved."""

import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TypeVar

from raygnn.graph.dataflow.pieces import Footer, Outputs, Piece, open_piece, read_footer, write_piece
from raygnn.graph.dataflow.runner import Runner
from raygnn.graph.dataflow.shared import SharedFolder
from raygnn.graph.dataflow.tasks import Task
from raygnn.spec.errors import counted
from raygnn.spec.units import format_span
from raygnn.storage import fingerprints
from raygnn.storage.folders import Folder

_Result = TypeVar("_Result")

DRAFTS = "drafts"
_FOOTERS = ".footers"
PROGRESS_PERIOD_S = 10


class Pieces(list[Piece]):
    """The outputs of one step, with a piece for each task."""

    def __init__(self, key: str, footers: list[Footer], folder: SharedFolder) -> None:
        super().__init__(open_piece(folder, f"{key}/{at}", footer) for at, footer in enumerate(footers))
        self.key, self.footers = key, footers


class Steps:
    """The driver's handle on a build.

    A build that is resumed makes the same calls in the same order, and so finds its pieces again.
    """

    def __init__(self, runner: Runner, work: Folder, scratch: Path, say: Callable[[str], None]) -> None:
        """`work` holds the pieces. `scratch` is for temporary files of the driver's. The caller removes both."""
        self._runner, self._work, self._say, self.scratch = runner, work, say, scratch
        self._drafts = work.location / DRAFTS if isinstance(work.location, Path) else None
        self._earlier = {name for name in work.sizes() if not name.startswith(".")}
        self.folder = self.share(work)
        """The work folder, for a task that writes a file of another kind than a piece. See `new_key`."""
        self._uses, self._scope, self._said_at = Counter[str](), "", time.monotonic()
        self.seconds = Counter[str]()
        """The time that the steps of each name took."""

    @property
    def is_resumed(self) -> bool:
        return bool(self._earlier)

    def share(self, folder: Folder, *, writes: bool = True) -> SharedFolder:
        """Return a folder in a form that tasks can use. One that they write must be beside the work folder."""
        return self._runner.share(folder, self._drafts if writes else None)

    def depend_on(self, choice: object) -> None:
        """Declare a choice that the later steps depend on, and that another attempt may make differently."""
        self._scope = fingerprints.of_value([self._scope, choice])[:8]

    def new_key(self, name: str) -> str:
        """Return an unused name for a folder within `folder`. A resumed build gets the same one."""
        words = re.sub(r"[^a-z0-9]+", "-", name.lower())
        self._uses[words] += 1
        return "-".join(filter(None, (words, str(self._uses[words]), self._scope)))

    def map(self, name: str, tasks: Sequence[Task[_Result]]) -> list[_Result]:
        """Run tasks with small results, and return those. Nothing is saved, so a resumed build runs them again.

        `name` says what they do, as in "fitting the scaling".
        """
        began, results = time.monotonic(), list[_Result]()
        with closing(self._runner.run(name, tasks)) as running:
            for result in running:
                results.append(result)
                if time.monotonic() - self._said_at >= PROGRESS_PERIOD_S:
                    self._report(name, len(results), len(tasks), time.monotonic() - began)
        self.seconds[name] += time.monotonic() - began  # type: ignore[assignment]
        return results

    def run(self, name: str, tasks: Sequence[Task[Outputs]]) -> Pieces:
        """Run tasks and save their outputs. Those that an earlier attempt saved are only checked."""
        key = self.new_key(name)
        if key + _FOOTERS in self._earlier and (saved := read_footer(self.folder, key + _FOOTERS)):
            return Pieces(key, saved["values"]["footers"], self.folder)
        saving = [
            Task(partial(_saved, each.call, self.folder, file, file in self._earlier), each.needs)
            for at, each in enumerate(tasks)
            for file in [f"{key}/{at}"]
        ]
        return Pieces(key, self.map(name, saving), self.folder)

    def drop(self, pieces: Pieces) -> None:
        """Delete a step's large arrays, to free the disk. Only steps that `run` has finished may have read them."""
        if any("offset" in entry for footer in pieces.footers for entry in footer["arrays"].values()):
            write_piece(self.folder, pieces.key + _FOOTERS, {"footers": pieces.footers})
            self._work.delete_tree(pieces.key)

    def _report(self, name: str, done: int, count: int, seconds: float) -> None:
        left = f", about {format_span(seconds * (count - done) / done)} left" if done < count and seconds > 2 else ""
        self._say(f"Building the store: {name}, {done:,} of {counted(count, 'task')} done{left}")
        self._said_at = time.monotonic()


def _saved(call: Callable[[], Outputs], folder: SharedFolder, name: str, exists: bool) -> Footer:
    return (exists and read_footer(folder, name)) or write_piece(folder, name, call())
