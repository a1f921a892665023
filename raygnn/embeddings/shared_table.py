"""One partition's learned embeddings and their sparse Adam optimiser, as in a parameter server.

Trainers push each shard's gradient, and none finishes a step before all have pushed. The update is applied when its
result is first asked for. Shards are summed in order, so the result does not depend on which trainer took which.

All of the state is in shared memory. The partition's worker maps it and answers other nodes, and trainers on its own
node map it too, so any of them may apply an update, and may be killed while it does. An undo log makes that safe: rows
are saved before they change, and the next process restores them and starts again. The log also lets `align` undo a
whole step, since after a failure the surviving trainers may be one step behind the table.
"""

import math
import mmap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from raygnn.embeddings import kernels
from raygnn.embeddings.settings import BEST, PLANES, Gradients, LearnedSettings
from raygnn.embeddings.shared_memory import SharedMemory
from raygnn.graph.format.manifest import Manifest
from raygnn.spec.errors import CollectiveError

# The header's integers. Each is changed by a single store, which a kill cannot split.
_GENERATION = 0  # whose calls are accepted
_PUSHED_STEP, _PUSHED_BYTES = 1, 2  # the gradients that wait to be applied. A push counts once its bytes do.
_UNDO_STEP = 3  # the step whose update has begun or ended most recently, or 0
_UNDO_ROWS = 4  # and from here, for each node type, how many rows that step has saved
_LINE = 64  # The pushed arrays begin at multiples of this, as do the records that describe them.
_VALUES_AT_ONCE = 2**14  # A block's rows stay in the cache between being saved and being updated.
_Pushed = tuple[np.ndarray, int]
"""One shard's rows of a node type, and where among the pushed floats their gradients begin."""


class SharedTable:
    """One process's mapping of a partition's embeddings. `tables` has an array (nodes, planes, width) by node type.

    The planes are the best epoch's embedding, the current one, and Adam's two moments. Prediction has only the first.
    """

    def __init__(
        self,
        manifest: Manifest,
        index: int,
        settings: LearnedSettings,
        path: Path | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """Map the table that has this `path`, or else create one. `check` is called during a long wait for the lock."""
        kernels.compile_kernels()
        offsets = {at: manifest.node_types[at].offsets for at, width in enumerate(settings.widths) if width}
        self._settings, self._check, self._memory, self._end = settings, check, SharedMemory(path), 0
        self.path, self.first = self._memory.path, {at: each[index] for at, each in offsets.items()}
        self._header = self._next_array((_UNDO_ROWS + len(settings.widths),), np.int64)
        self.tables: dict[int, np.ndarray] = {}
        self._undo: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        for at, each in offsets.items():
            nodes, width = each[index + 1] - each[index], settings.widths[at]
            self.tables[at] = self._next_array((nodes, PLANES if settings.learns else 1, width), np.float32)
            if settings.learns:  # There is room for every row, but only as many take memory as one step touches.
                saved = self._next_array((nodes, PLANES - 1, width), np.float32)
                self._undo[at] = self._next_array((nodes,), np.int64), saved
        self._pushed = np.empty(0, np.uint8)

    def forget_steps(self) -> None:
        """Drop the pushed gradients and the undo log, and refuse all pulls and pushes until the next `align`."""
        with self._locked():
            self._header[:] = 0
            self._header[_GENERATION] = -1

    def align(self, steps: int, generation: int) -> None:
        """Go to the state after `steps` steps, undoing one if need be, and accept calls only from `generation`."""
        with self._locked():
            self._header[_GENERATION] = generation
            self._apply_pushed(steps)
            self._header[_PUSHED_BYTES] = 0
            if self._header[_UNDO_STEP] > steps:
                assert self._header[_UNDO_STEP] == steps + 1
                self._roll_back()

    def catch_up(self, steps: int) -> None:
        """Apply the pushed gradients, unless their step comes after `steps`."""
        with self._locked():
            self._apply_pushed(steps)

    def try_to_catch_up(self, generation: int, steps: int) -> None:
        """Apply what a pull would, unless another process is at work on the table."""
        if self._memory.try_lock():
            try:
                self._check_generation(generation)
                self._apply_pushed(steps)
            finally:
                self._memory.unlock()

    def pull(self, generation: int, steps: int, nodes: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        """Return the embeddings of `nodes` after `steps` steps, or the best epoch's if `steps` is `BEST`."""
        with self._locked():
            self._check_generation(generation)
            self._apply_pushed(steps)
        # Reading needs no lock: the next update waits for this trainer to finish its step.
        found = {at: np.empty((len(ids), self._settings.widths[at]), np.float32) for at, ids in nodes.items()}
        for at, ids in nodes.items():
            kernels.gather(self.tables[at], 0 if steps == BEST else 1, self._rows(at, ids), found[at])
        return found

    def push(self, generation: int, step: int, shard: int, gradients: Gradients) -> None:
        """Store one shard's gradients, to be applied with the rest of their step."""
        with self._locked():
            self._check_generation(generation)
            self._apply_pushed(step - 1)
            end = int(self._header[_PUSHED_BYTES])
            for at, (ids, values) in gradients.items():
                rows_at, values_at, next_at = self._layout(end, at, len(ids))
                pushed = self._pushed_up_to(next_at)
                pushed[end:].view(np.int64)[:3] = shard, at, len(ids)
                pushed[rows_at:].view(np.int64)[: len(ids)] = self._rows(at, ids)
                pushed[values_at:].view(np.float32)[: values.size].reshape(values.shape)[:] = values
                end = next_at
            self._header[_PUSHED_STEP] = step
            self._header[_PUSHED_BYTES] = end

    def close(self) -> None:
        """Unmap the table. Its memory is freed when no process has it."""
        self._header = self._pushed = np.empty(0, np.uint8)
        self.tables, self._undo = {}, {}
        self._memory.close()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._memory.lock(self._check)
        try:
            yield
        finally:
            self._memory.unlock()

    def _check_generation(self, generation: int) -> None:
        if generation != self._header[_GENERATION]:
            raise CollectiveError("The step was given up, since an actor was lost")

    def _rows(self, node_type: int, ids: np.ndarray) -> np.ndarray:
        rows = np.subtract(ids, self.first[node_type], dtype=np.int64)
        assert not len(rows) or 0 <= rows.min() <= rows.max() < len(self.tables[node_type])  # Kernels do not check.
        return rows

    def _next_array(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        start, self._end = self._end, self._end + _rounded_up(max(1, size), mmap.ALLOCATIONGRANULARITY)
        return self._memory.map(start, self._end - start)[:size].view(dtype).reshape(shape)

    def _pushed_up_to(self, size: int) -> np.ndarray:
        """Return at least `size` bytes of the pushes, which come last in the memory so that they can grow."""
        if size > len(self._pushed):
            self._pushed = self._memory.map(self._end, _rounded_up(2 * size, mmap.ALLOCATIONGRANULARITY))
        return self._pushed

    def _layout(self, start: int, node_type: int, rows: int) -> tuple[int, int, int]:
        """For the record of a push at byte `start`, return where its rows, its gradients and the next record begin."""
        values_at = start + _LINE + _rounded_up(8 * rows, _LINE)
        return start + _LINE, values_at, values_at + _rounded_up(4 * rows * self._settings.widths[node_type], _LINE)

    def _apply_pushed(self, steps: int) -> None:
        header = self._header
        step, size = int(header[_PUSHED_STEP]), int(header[_PUSHED_BYTES])
        if not size or step > steps:
            return
        if header[_UNDO_STEP] == step:  # The process that began this update was killed.
            self._roll_back()
        header[_UNDO_STEP] = 0
        header[_UNDO_ROWS:] = 0
        header[_UNDO_STEP] = step
        for node_type, parts in self._read_pushes(size).items():
            self._update(node_type, step, parts)
        header[_PUSHED_BYTES] = 0

    def _read_pushes(self, size: int) -> dict[int, list[_Pushed]]:
        """Return the pushes by node type, in the order of their shards."""
        pushed, start, found = self._pushed_up_to(size), 0, dict[int, dict[int, _Pushed]]()
        while start < size:
            shard, node_type, rows = pushed[start:].view(np.int64)[:3].tolist()
            rows_at, values_at, start = self._layout(start, node_type, rows)
            found.setdefault(node_type, {})[shard] = pushed[rows_at:].view(np.int64)[:rows], values_at // 4
        return {node_type: [parts[shard] for shard in sorted(parts)] for node_type, parts in found.items()}

    def _update(self, node_type: int, step: int, parts: list[_Pushed]) -> None:
        """Update the rows whose summed gradient is not zero, a block at a time."""
        settings, table, (undo_rows, undo_values) = self._settings, self.tables[node_type], self._undo[node_type]
        width, values, (first, second) = table.shape[2], self._pushed.view(np.float32), kernels.BETAS
        rows = np.concatenate([each for each, _ in parts])
        starts = np.concatenate([start + width * np.arange(len(each)) for each, start in parts])
        order = _stable_order(rows)
        rows, starts = rows[order], starts[order]
        rate = np.float32(settings.lr * settings.rates.at(step) * (1 - second**step) ** 0.5 / (1 - first**step))
        sums, at, done = np.empty((max(1, _VALUES_AT_ONCE // width), width), np.float32), 0, 0
        while at < len(rows):
            at, count = kernels.sum_gradients(rows, starts, values, at, undo_rows[done:], sums)
            block = undo_rows[done : done + count]
            if settings.clip_norm is not None:
                kernels.clip_rows(sums[:count], float(settings.clip_norm))
            kernels.save_rows(table, block, undo_values[done:])
            self._header[_UNDO_ROWS + node_type] = done = done + count
            kernels.adam(table, block, sums, rate, np.float32(settings.weight_decay))

    def _roll_back(self) -> None:
        """Restore the rows in the undo log. If this is cut short, it can be done again."""
        for node_type, (rows, values) in self._undo.items():
            count = self._header[_UNDO_ROWS + node_type]
            self.tables[node_type][rows[:count], 1:] = values[:count]
        self._header[_UNDO_STEP] = 0


def _stable_order(rows: np.ndarray) -> np.ndarray:
    """Return a stable `argsort`. NumPy sorts plain integers several times faster, so the positions ride along."""
    bits = len(rows).bit_length()
    keys = rows << bits | np.arange(len(rows))
    keys.sort()
    return np.asarray(keys & ((1 << bits) - 1))


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
