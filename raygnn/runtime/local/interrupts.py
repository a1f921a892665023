"""Defer Ctrl-C and SIGTERM while a worker runs on the main thread, so that they cannot corrupt its state."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]


class Interrupts:
    """Defers the first signal until the call ends or reaches a safe point. A second signal takes effect at once."""

    def __init__(self) -> None:
        self._on_force: list[Callable[[], None]] = []  # one for each of the calls that are running, outermost first
        self._pending: Callable[[], object] | None = None

    @contextmanager
    def deferred(self, on_force: Callable[[], None]) -> Iterator[None]:
        """Defer signals during the block. `on_force` is called if the block is cut short by a second signal."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        numbers = () if self._on_force else (signal.SIGINT, signal.SIGTERM)
        handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
        self._on_force.append(on_force)
        try:
            for number, handler in handlers.items():
                signal.signal(number, self._deferring(handler))
            yield
        finally:
            self._on_force.pop()
            for number, handler in handlers.items():
                signal.signal(number, handler)
            if not self._on_force:
                self.deliver()

    def deliver(self) -> None:
        """Run the handler of a deferred signal, if there is one. The caller must be at a point where it can stop."""
        if threading.current_thread() is threading.main_thread() and (pending := self._pending) is not None:
            self._pending = None
            pending()

    def _deferring(self, handler: _Handler) -> _Handler:
        def defer(number: int, frame: FrameType | None) -> None:
            if self._on_force and self._pending is None:
                self._pending = lambda: handler(number, None)
                return
            self._pending = None
            for on_force in self._on_force:
                on_force()
            handler(number, frame)

        return defer
