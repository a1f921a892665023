"""Makes Ctrl-C show one line instead of a traceback, in a script and in IPython."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any

_RENDER = "_render_traceback_"  # IPython shows the lines that this attribute of an exception returns.


@contextmanager
def brief_interrupts(line: str = "Interrupted.") -> Iterator[None]:
    """Let a `KeyboardInterrupt` through. If nothing catches it, only its message is shown, or else `line`."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.args = interrupt.args or (line,)
        setattr(interrupt, _RENDER, [str(interrupt)].copy)
        if not isinstance(sys.excepthook, _BriefHook):
            sys.excepthook = _BriefHook(sys.excepthook)
        raise


class _BriefHook:
    """A `sys.excepthook` that prints those interrupts as a line, and leaves any other exception to the one before."""

    def __init__(self, before: Callable[..., Any]) -> None:
        self._before = before

    def __call__(self, kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if isinstance(error, KeyboardInterrupt) and hasattr(error, _RENDER):
            print(error, file=sys.stderr)
        else:
            self._before(kind, error, frames)
