"""`Header`: what a task knows of a table besides its own rows."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pyarrow as pa

from raygnn.spec.errors import InputError
from raygnn.spec.tables import Files

_Answer = TypeVar("_Answer")
_PLACE = "\ue000row {}\ue001"
_QUESTIONS: dict[str, Callable[..., Any]] = {}


class Unanswered(Exception):
    """A task needs a fact about the whole table that the driver has not yet found. The arguments are the question."""


@dataclass(eq=False)
class Header:
    """A table's settings, its columns' names and types, and the facts that have been found about all of its rows.

    On the driver it is the open `Table`. Tasks get a `detached` copy.
    """

    spec: Files
    origin: str
    names: list[str]
    types: list[pa.DataType]
    is_text: bool
    answers: dict[tuple[Any, ...], Any] = field(default_factory=dict)

    def detached(self) -> "Header":
        """Return a copy without the table's data, which may be in memory, and without its session."""
        spec = without_data(self.spec)
        return Header(spec, self.origin, self.names, self.types, self.is_text, dict(self.answers))

    def place(self, row: int) -> str:
        """Name a row for an error message. In a task this is a marker, which `naming_places` replaces."""
        return _PLACE.format(row)

    @contextmanager
    def naming_places(self) -> Iterator[None]:
        """Give the file and line in place of each marker, in an error that a task raises."""
        try:
            yield
        except InputError as error:
            message, count = re.subn(_PLACE.format(r"(\d+)"), lambda row: self.place(int(row[1])), str(error))
            if count:
                raise InputError(message) from None
            raise

    def require(self, columns: Sequence[int]) -> None:
        """Raise `InputError` unless the columns can be read."""

    def answer(self, question: tuple[Any, ...]) -> Any:
        """Return the result of a `once_per_table` function, given its name and its further arguments."""
        if question not in self.answers:
            if type(self) is Header:
                raise Unanswered(*question)
            self.answers[question] = _QUESTIONS[question[0]](self, *question[1:])
        return self.answers[question]


def without_data(spec: Files) -> Files:
    """Return a table's settings in a form that is small to send. Its path, or a feature's, may be a table in memory."""
    return spec.model_copy(update={"path": None} | ({"features": []} if hasattr(spec, "features") else {}))


def once_per_table(ask: Callable[..., _Answer]) -> Callable[..., _Answer]:
    """Decorate a function that scans the `Table` that is its first argument, so that it runs once, on the driver.

    A task may call it with its `Header`. If the answer is not yet known, `Rows.run` finds it and runs the task again.
    """
    _QUESTIONS[name := ask.__name__] = ask
    return lambda file, *arguments: file.answer((name, *arguments))
