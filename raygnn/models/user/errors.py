"""Errors in the user's own code, carried from an actor to the driver with only the user's frames."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import raygnn
from raygnn.spec.errors import RunError, Terminated, without_secrets

_OUR_FOLDER = str(Path(raygnn.__file__).parent) + "/"
_Frames = list[tuple[str, int, str, None]]


class ModelError(RunError):
    """An exception from the user's model, loss or metric, with its traceback in a form that can be pickled.

    Source lines are looked up only when it is printed, because only the driver has a notebook's cells.
    """

    def __init__(self, chain: list[tuple[_Frames, str]], what: str) -> None:
        super().__init__(chain, what)

    @property
    def last_line(self) -> str:
        return str(self.args[0][-1][1])

    def __str__(self) -> str:
        parts = [
            "Traceback (most recent call last):\n" + "".join(traceback.format_list(frames)) + last_line
            for frames, last_line in self.args[0]
        ]
        return without_secrets(f"The {self.args[1]} raised an error.\n\n" + "\nwhich led to:\n\n".join(parts).rstrip())


@contextmanager
def users_code(what: str = "model") -> Iterator[None]:
    """Turn an exception from the user's code inside the block into a `ModelError`. `what` names that code."""
    try:
        yield
    except Terminated:
        raise
    except (Exception, SystemExit) as error:
        raise ModelError(_chain(error), what) from None


def _chain(error: BaseException) -> list[tuple[_Frames, str]]:
    """Return the frames and the message of an exception and of its causes, the earliest first."""
    frames = [
        (frame.f_code.co_filename, line, frame.f_code.co_name, None)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not _is_internal(frame.f_code.co_filename)
    ]
    earlier = _chain(error.__cause__) if error.__cause__ not in (None, error) and error.__cause__ else []
    return [*earlier, (frames, "".join(traceback.format_exception_only(error)))]


def _is_internal(file: str) -> bool:
    ends = ("torch/nn/modules/module.py", "/contextlib.py", "/importlib/__init__.py")
    return file.startswith((_OUR_FOLDER, "<frozen importlib")) or file.endswith(ends)
