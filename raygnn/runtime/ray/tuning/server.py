"""A search's own actor, on the driver's node. It gives trials their jobs, and serves that node's disk to others."""

from pathlib import Path

from raygnn.runs.folder.search_folder import trial_name
from raygnn.storage.folders import LocalFolder, Location

BLOCK_BYTES = 4 * 2**20
_INCOMING = ".raygnn-incoming"


class SearchServer:
    """Jobs go through this actor, and not into Tune's configs, which Tune writes to disk with any secret in them."""

    def __init__(self, store: Location, output: Location) -> None:
        self._store, self._output = store, output
        self._jobs: dict[int, bytes] = {}
        self._stopping: set[int] = set()

    def put_job(self, number: int, pickled: bytes) -> None:
        self._jobs[number] = pickled

    def job(self, number: int) -> bytes:
        return self._jobs[number]

    def forget(self, number: int) -> None:
        del self._jobs[number]

    def stop(self, number: int) -> None:
        self._stopping.add(number)

    def should_stop(self, number: int) -> bool:
        return number in self._stopping

    def files(self, number: int) -> dict[str, int]:
        """Return the size of each file in a trial's folder, and drop what an earlier try left half sent."""
        LocalFolder(Path(self._output)).delete_tree(self._incoming(number))
        return LocalFolder(Path(self._output, trial_name(number))).sizes()

    def read(self, number: int | None, name: str, start: int) -> bytes:
        """Return a block of a file in a trial's folder, or with None, in the store."""
        folder = Path(self._store) if number is None else Path(self._output, trial_name(number))
        with (folder / name).open("rb") as file:
            file.seek(start)
            return file.read(BLOCK_BYTES)

    def append(self, number: int, name: str, block: bytes) -> None:
        path = Path(self._output, self._incoming(number), name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(block)

    def commit(self, number: int, gone: list[str]) -> None:
        """Move what was appended into the trial's folder, and delete the files that the trial has removed."""
        output = LocalFolder(Path(self._output))
        run, incoming = output / trial_name(number), output / self._incoming(number)
        # Without result.json it would be no run folder, and a checkpoint counts only once its record is there.
        for name in sorted(incoming.sizes(), key=lambda name: (name != "result.json", name.endswith(".json"))):
            run.take(name, incoming.location / name)
        for name in gone:
            run.delete(name)
        output.delete_tree(self._incoming(number))

    def _incoming(self, number: int) -> str:
        return f"{_INCOMING}-{number}"
