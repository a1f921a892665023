"""Sends messages and their gradients between trainers, in a ring: at turn `t`, rank `r` sends to rank `r + t`.

An `Exchange` passes everything through host memory, so it serves tables on a GPU, in memory and on disk. Where every
rank has a layer's tables on its device, a `DeviceExchange` sends rows from one device to another.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from raygnn.fullgraph.hybrid.dependencies import Collective
from raygnn.fullgraph.workspace import Workspace
from raygnn.graph.compiled import kernel, offsets

_Result = TypeVar("_Result")


class Ring(Protocol):
    """The part of a process group that a pass needs. `training.distributed.group.Group` implements it."""

    rank: int
    size: int

    def start_ring(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], way: int) -> Callable[[int], None]: ...


DeviceRing = Callable[[], Ring]
"""Returns the ring for tensors on the trainers' devices. All ranks must make the first call together."""


class SingleRankRing:
    """A ring of one trainer, which has nothing to exchange."""

    rank, size = 0, 1

    def start_ring(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], way: int) -> Callable[[int], None]:
        return lambda turn: None


def by_turn(ring: Ring, by_rank: Sequence[_Result], way: int) -> list[_Result]:
    """Reorder a list by rank into the order of the ring's turns, leaving this rank out.

    `way` is 1 for the ranks that are sent to, and -1 for those that are received from.
    """
    return [by_rank[(ring.rank + way * turn) % ring.size] for turn in range(1, ring.size)]


def all_to_all(ring: Ring, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Send `arrays[r]` to rank `r`, and return what each rank sent here. All arrays are flat and of one dtype."""
    outgoing = [torch.from_numpy(array) for array in by_turn(ring, arrays, 1)]
    sizes = [torch.zeros(1, dtype=torch.int64) for _ in outgoing]
    ring.start_ring([torch.tensor([len(each)]) for each in outgoing], sizes, 1)(ring.size - 1)
    incoming = [np.empty(int(size), arrays[0].dtype) for size in sizes]
    ring.start_ring(outgoing, list(map(torch.from_numpy, incoming)), 1)(ring.size - 1)
    incoming.insert(0, arrays[ring.rank])
    return [incoming[(ring.rank - rank) % ring.size] for rank in range(ring.size)]


def run_on_ring(ring: Ring, collective: Collective[_Result]) -> _Result:
    """Run this rank's part of a `Collective`, with an all-to-all at each yield, and return its result."""
    try:
        arrays = next(collective)
        while True:
            arrays = collective.send(all_to_all(ring, arrays))
    except StopIteration as end:
        return end.value


@dataclass(frozen=True)
class DeviceExchange:
    """One layer's exchange of messages between the trainers' devices. It has the methods of `Exchange`."""

    ring: Ring
    rows: Tensor
    """The rows of the table of messages that are sent, in the order of the turns."""
    buffer: Tensor
    """Holds those rows on their way out, and their gradients on the way back."""
    sent: list[int]
    """How many rows are sent at each turn. `received` counts those that arrive, at the end of the table."""
    received: list[int]

    def start(self, messages: Tensor) -> Callable[[int], None]:
        torch.index_select(messages, 0, self.rows, out=self.buffer)
        return self.ring.start_ring(self.buffer.split(self.sent), self._received_rows(messages), 1)

    def start_return(self, gradient: Tensor) -> Callable[[], None]:
        parts = self.buffer.split(self.sent)
        wait = self.ring.start_ring(self._received_rows(gradient), parts, -1)

        def finish() -> None:
            wait(self.ring.size - 1)
            # No row is repeated within a turn, so a GPU's atomic additions happen in a fixed order.
            for rows, part in zip(self.rows.split(self.sent), parts, strict=True):
                gradient.index_add_(0, rows, part)

        return finish

    def _received_rows(self, table: Tensor) -> Sequence[Tensor]:
        return table.split([len(table) - sum(self.received), *self.received])[1:]


class Exchange:
    """One layer's exchange of messages. Both sides know the order of the rows, so no node ids are sent."""

    def __init__(
        self,
        ring: Ring,
        sent: Sequence[np.ndarray],
        received: Sequence[int],
        messages: Tensor,
        resident: bool,
        workspace: Workspace,
    ) -> None:
        """For each turn, `sent` lists the rows of `messages` to send, and `received` counts the rows that arrive.

        Received rows are written to the end of `messages`.
        """
        self._ring, self._resident, self._workspace, width = ring, resident, workspace, messages.shape[1]
        self._rows = torch.from_numpy(workspace.space.copy(np.concatenate([np.empty(0, np.int32), *sent])))
        self._sent, self._received = list(map(len, sent)), list(received)
        self.bounds = (len(messages) - sum(received) + offsets(np.array(received, np.int64))).tolist()
        """The row of `messages` at which each turn's rows start, followed by the end of the last."""
        self._buffer = workspace.table(len(self._rows), width, resident=False)
        self._landing = workspace.table(sum(received), width, resident=False) if resident else None

    def start(self, messages: Tensor) -> Callable[[int], None]:
        """Start the exchange. Return a function that waits until all rows up to a given turn are in `messages`."""
        if self._resident:
            for span, rows in self._in_chunks(messages, lambda index, span: messages.index_select(0, index)):
                self._buffer[span] = rows
        else:
            torch.index_select(messages, 0, self._rows, out=self._buffer)
        tail = messages[self.bounds[0] :]
        parts = (tail if self._landing is None else self._landing).split(self._received)
        wait, landed = self._ring.start_ring(self._buffer.split(self._sent), parts, 1), 0

        def finish(turn: int) -> None:
            nonlocal landed
            wait(turn)
            for earlier in range(landed, turn) if self._resident else ():
                messages[self.bounds[earlier] : self.bounds[earlier + 1]] = parts[earlier]
            landed = turn

        return finish

    def start_return(self, gradient: Tensor) -> Callable[[], None]:
        """Start sending the gradients of the received rows back to their senders.

        Return a function that waits for the gradients of the rows sent from here, and adds them to `gradient`.
        """
        tail = gradient[self.bounds[0] :]
        tail = tail if self._landing is None else self._landing.copy_(tail)
        wait = self._ring.start_ring(tail.split(self._received), self._buffer.split(self._sent), -1)

        def finish() -> None:
            wait(self._ring.size - 1)
            if not self._resident:
                add_at(gradient.numpy(), self._rows.numpy(), self._buffer.numpy())
                return
            for _, moved in self._in_chunks(gradient, lambda index, span: (index, self._buffer[span].to(index.device))):
                gradient.index_add_(0, *moved)

        return finish

    def on_device(self, device_ring: DeviceRing) -> DeviceExchange | None:
        """Return the same exchange between devices, if it has any rows and fits on every rank. This is a collective."""
        workspace, rows, width = self._workspace, self._rows.numpy(), self._buffer.shape[1]

        def make(resident: bool) -> tuple[Tensor, Tensor] | None:
            return (workspace.keep(rows, True), workspace.table(len(rows), width, True)) if resident else None

        made = workspace.placed(rows.nbytes + self._buffer.nbytes, make) if self._resident else None
        fits, sends = np.stack(all_to_all(self._ring, [np.array([made is not None, len(rows)])] * self._ring.size)).T
        if made is None or not fits.all() or not sends.any():
            return None
        return DeviceExchange(device_ring(), *made, self._sent, self._received)

    def _in_chunks(self, table: Tensor, work: Callable[[Tensor, slice], _Result]) -> Iterator[tuple[slice, _Result]]:
        return self._workspace.by_size(
            0, len(self._rows), 8 * table.shape[1] + 8, lambda span: work(self._rows[span].to(table.device), span)
        )


@kernel
def add_at(table: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    for index in range(len(rows)):
        row = np.uint64(rows[index])
        for column in range(table.shape[1]):
            table[row, column] += values[index, column]
