"""One generation's process group: Gloo on CPUs and NCCL on GPUs, listening on the node's own address only.

The trainer never blocks inside the backend. Gloo cannot be aborted, and would wait out its timeout for a node that has
vanished. So the trainer polls, and abandons the group if the controller has replaced it.
"""

import os
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import IO, Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from raygnn.spec.errors import CollectiveError, Fault, TimedOut
from raygnn.storage.local_copy import path_for_others
from raygnn.storage.threads import in_background
from raygnn.telemetry import metering
from raygnn.training.distributed import nccl
from raygnn.training.messages import Rendezvous
from raygnn.training.waits import CHECK_PERIOD_S, Check

_file_stores: dict[tuple[int, int], tuple[dist.Store, IO[bytes]]] = {}


class RendezvousStore:
    """The `torch.distributed` store at which trainers of every generation meet. It lives as long as this object."""

    def __init__(self, host: str, *, one_node: bool) -> None:
        self.place: str | tuple[str, int]
        if one_node and sys.platform == "linux":
            # A file needs no open port, and spares the reverse DNS look-ups that `TCPStore` makes.
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self.place = path_for_others(self._file).as_posix()
            return
        # Left to itself, `TCPStore` would listen on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self.place = host, listener.getsockname()[1]
        self._server = dist.TCPStore(
            *self.place, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )


class Group:
    """This rank's connection to the other trainers. `check` is called during every wait, and raises to cancel it."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        rank: int,
        own_host: str,
        device: torch.device,
        timeout_s: float,
        check: Check,
        *,
        all_pairs: bool = False,
    ) -> None:
        """On GPUs, `start_ring` needs `all_pairs`, which takes GPU memory for a connection to every other rank."""
        self.rank, self.size = rank, rendezvous.trainers
        self._cuda, self._timeout_s, self._check = device.type == "cuda", timeout_s, check
        self._backend: Any = None
        if self.size == 1:
            return
        if (interface := _interface_of(own_host)) is not None:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if self._cuda:
            nccl.configure(interface, rendezvous.timeout_s)
        given_up = threading.Event()

        def connect() -> Any:
            store = _generations_store(rendezvous, device)
            if self._cuda:
                return nccl.connect(store, rendezvous, rank, device, timeout_s, given_up, all_pairs=all_pairs)
            return dist.ProcessGroupGloo(store, rank, self.size, timedelta(seconds=rendezvous.timeout_s))

        connected = in_background(connect, "raygnn-join")
        try:
            self._wait(partial(_is_done, connected), rendezvous.timeout_s)
            self._backend = connected.result()
        except CollectiveError:
            raise
        except (RuntimeError, OSError) as error:
            raise CollectiveError(
                f"A trainer could not join the others at {rendezvous.place}: {error}. Check that the nodes can "
                "reach each other on any TCP port, or raise resources.rendezvous_timeout_s"
            ) from None
        finally:
            if self._cuda and self._backend is None:
                given_up.set()
                connected.add_done_callback(_abort_unused)

    def start_sum(self, tensor: Tensor) -> Callable[[], None]:
        """Start an in-place all-reduce of `tensor`. Return a function that waits for it, and raises any error."""
        if self._backend is None:
            return lambda: None
        options: Any = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=self._timeout_s)
        failure, done = None, threading.Event()
        try:
            work = self._backend.allreduce([tensor], options)
            if not self._cuda:
                work.get_future().add_done_callback(lambda _: done.set())
        except RuntimeError as error:
            failure = str(error)

        def finish() -> None:
            # What a ring sends on to the next rank. The backend does not tell what it really sent.
            sent = 2 * tensor.nbytes * (self.size - 1) // self.size
            metering.count_call("gradients", (self.rank + 1) % self.size, sent)
            with _failing_as("An all-reduce"):
                if failure is not None:
                    raise RuntimeError(failure)
                self._wait(partial(nccl.completes, work) if self._cuda else done.wait, self._timeout_s)
                work.wait()

        return finish

    def start_ring(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], way: int) -> Callable[[int], None]:
        """Start a ring exchange, and return a function that waits for a given turn.

        At turn `t`, from 1, `outgoing[t - 1]` goes to rank `rank + t * way`, and `incoming[t - 1]` comes from rank
        `rank - t * way`.
        """
        for turn, sent in enumerate(outgoing, 1):
            metering.count_call("messages", (self.rank + turn * way) % self.size, sent.nbytes)
        return (self._start_all_turns if self._cuda and outgoing else self._start_turns)(outgoing, incoming, way)

    def _start_all_turns(
        self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], way: int
    ) -> Callable[[int], None]:
        """NCCL makes all turns at once, in one all-to-all."""

        def by_rank(tensors: Sequence[Tensor], sign: int) -> list[Tensor]:
            by_turn = [tensors[0][:0], *tensors]
            return [by_turn[sign * way * (rank - self.rank) % self.size] for rank in range(self.size)]

        with _failing_as("An exchange"):
            pending = [self._backend.alltoall(by_rank(incoming, -1), by_rank(outgoing, 1))]

        def finish(turn: int) -> None:
            if turn and pending:
                with metering.Phase("exchange"), _failing_as("An exchange"):
                    self._wait(partial(nccl.completes, pending[0]), self._timeout_s)
                    pending.pop().wait()

        return finish

    def _start_turns(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], way: int) -> Callable[[int], None]:
        """Gloo can only block for sends and receives, so they run in a thread."""
        backend, timeout = self._backend, timedelta(seconds=self._timeout_s)
        turns: list[Future[None]] = [Future() for _ in outgoing]

        def go_round() -> None:
            try:
                for turn, (sent, received, done) in enumerate(zip(outgoing, incoming, turns, strict=True), 1):
                    works = [
                        move([tensor], (self.rank + sign * turn * way) % self.size, 0)
                        for move, tensor, sign in ((backend.recv, received, -1), (backend.send, sent, 1))
                        if tensor.numel()
                    ]
                    for work in works:
                        work.wait(timeout)
                    done.set_result(None)
            except RuntimeError as error:
                for done in (each for each in turns if not each.done()):
                    done.set_exception(CollectiveError(f"An exchange between the trainers failed: {error}"))

        def finish(turn: int) -> None:
            for done in turns[:turn][-1:]:
                with metering.Phase("exchange"):
                    self._wait(partial(_is_done, done), self._timeout_s)
                done.result()

        if turns:
            threading.Thread(target=go_round, name="raygnn-ring", daemon=True).start()
        return finish

    def leave(self) -> None:
        """Abandon the group at once. Gloo's destructor waits for work in progress, so another thread runs it."""
        if self._backend is None:
            return
        held, self._backend = [self._backend], None
        if self._cuda:
            try:
                held[0].abort()
            except RuntimeError as error:
                raise CollectiveError(f"Its NCCL communicator could not be aborted: {error}") from None
        threading.Thread(target=held.clear, name="raygnn-old-group", daemon=True).start()

    def _wait(self, is_done: Callable[[float], bool], timeout_s: float) -> None:
        end = time.monotonic() + timeout_s
        while not is_done(CHECK_PERIOD_S):
            self._check()
            if time.monotonic() > end:
                raise TimedOut(f"Waited {timeout_s:g} s for the other trainers")


@contextmanager
def _failing_as(operation: str) -> Iterator[None]:
    """Turn an error of the backend into a `CollectiveError`."""
    try:
        yield
    except Fault:
        raise
    except RuntimeError as error:
        raise CollectiveError(f"{operation} between the trainers failed: {error}") from None


def _abort_unused(connected: "Future[Any]") -> None:
    """Abort an NCCL backend that became ready just as the trainer gave up waiting for it."""
    if connected.exception() is None:
        with suppress(RuntimeError):
            connected.result().abort()


def _generations_store(rendezvous: Rendezvous, device: torch.device) -> dist.Store:
    place, timeout = rendezvous.place, timedelta(seconds=rendezvous.timeout_s)
    shared = _file_store(place) if isinstance(place, str) else dist.TCPStore(*place, timeout=timeout)
    shared.set_timeout(timeout)
    return dist.PrefixStore(f"{rendezvous.generation}/{device.type}", shared)


def _file_store(place: str) -> dist.Store:
    """Return the `FileStore` at `place`. This process keeps the store, and its file open, until it exits.

    A `FileStore` opens its path for every use, and ends the process if it cannot do so when it is destroyed.
    """
    file = Path(place).open("r+b")  # noqa: SIM115
    status = os.fstat(file.fileno())
    if (key := (status.st_dev, status.st_ino)) in _file_stores:
        file.close()
    else:
        _file_stores[key] = dist.FileStore(str(path_for_others(file)), -1), file
    return _file_stores[key][0]


def _is_done(future: "Future[Any]", seconds: float) -> bool:
    return bool(wait([future], seconds).done)


def _interface_of(host: str) -> str | None:
    """Return the network interface with this address. Gloo and NCCL would guess one that other nodes may not reach."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(each.address == host for each in addresses)), None)
