"""raygnn's exception classes, and helpers for writing error messages."""

import difflib
import re
from collections.abc import Iterable

RESUMABLE = 75  # The exit status of a run that the same command would resume.
_USER = re.compile(r"(\b[a-z][a-z0-9+]{0,15}:/{1,2})(?:[^\s/@]+|[^\s/@]*:(?!\d+/)\S*)@", re.IGNORECASE)
_QUERY = re.compile(r"(\b[a-z][a-z0-9+]{0,15}:/{1,2}[^\s?]*)\?[^\s'\"]+", re.IGNORECASE)
_hidden: dict[str, str] = {}


def hide_in_errors(secret: str, stand_in: str) -> None:
    """Replace `secret` with `stand_in` in every later raygnn error in this process, including those from workers."""
    _hidden[secret] = stand_in


def hidden_in_errors() -> dict[str, str]:
    """Return the arguments of `hide_in_errors` so far, for another process that will write down errors."""
    return dict(_hidden)


def without_secrets(text: str) -> str:
    """Redact the secrets given to `hide_in_errors`, and the user, password and query of every URI in `text`."""
    for secret, stand_in in list(_hidden.items()):
        text = text.replace(secret, stand_in)
    return _QUERY.sub(r"\1?***", _USER.sub(r"\1***@", text))


class _Redacted(Exception):
    """An exception that removes secrets from its message."""

    def __init__(self, *parts: object) -> None:
        super().__init__(*(without_secrets(part) if isinstance(part, str) else part for part in parts))


class InputError(_Redacted, ValueError):
    """A mistake in the job or its data. The message names the place and the remedy. Exit status 2."""


class DamagedStore(InputError):
    """A store's file is missing, or is not what its manifest says."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(problem, remedy)
        self.problem = problem

    def __str__(self) -> str:
        return ". ".join(self.args)


class RunError(_Redacted, RuntimeError):
    """A run that started and could not finish. Exit status 1, or 75 if it is `resumable`."""

    resumable = False
    """Whether the same job, run again, would go on from where this run ended."""


class StoreChanged(RunError):
    """The store that a job opened has been replaced or deleted."""


class StepOutOfOrder(RunError):
    """A step would be skipped or repeated, which is a bug. The run neither retries nor saves after this error."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]}. The run was stopped before it could skip or repeat a step. This is a bug in raygnn: "
            "please report it, with the run's events.jsonl"
        )


class Fault(RunError):
    """A failure of a process, a node or the network. The same work may succeed if it is retried."""


class TimedOut(Fault):
    """A deadline has passed."""


class CollectiveError(Fault):
    """A collective failed because another rank died or hung. That rank's own error, if any, is the one to report."""


class GaveUp(RunError):
    """The run ends because the cluster or a disk has kept failing, not because of a mistake in the job."""


class NoRoom(GaveUp):
    """A full-graph pass, or a snapshot, needs more disk space or device memory than there is."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a run that the same command would resume."""


class Terminated(SystemExit):
    """Raised on SIGTERM, if the program has no handler of its own for it."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the closest of `choices`, or else lists them."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    if close:
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    return f"Choose from: {listing(by_lower_case.values())}."


def alternatives(names: Iterable[str]) -> str:
    """Join names as in `a, b or c`."""
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last


def listing(names: Iterable[object], most: int = 20) -> str:
    """Join the first `most` names with commas, and say how many more there are."""
    items = [str(name) for name in names]
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return (", ".join(items[:most]) or "(nothing)") + rest


def counted(number: int, noun: str) -> str:
    """Return a count with its noun, as in `1 row` or `1,024 rows`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def excerpt(value: object, most: int = 80) -> str:
    """Return the value's text, cut short if it is long."""
    text = str(value)
    return text if len(text) <= most else f"{text[:most]}..."
