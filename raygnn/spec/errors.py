"""The kinds of failure that users see, and wording shared by their messages."""

import difflib
from collections.abc import Iterable

RESUMABLE = 75  # the exit status


class InputError(ValueError):
    """A mistake in the job or its data. The message names the place and the remedy. Exit status 2."""


class RunError(RuntimeError):
    """A run that started and could not finish. Exit status 1, or 75 if it is `resumable`."""

    resumable = False
    """Whether the same job, run again, would go on from where this run ended."""


class Fault(RunError):
    """A failure of a process, a node or the network. The same work may succeed when it is asked for again."""


class TimedOut(Fault):
    """A deadline has passed."""


class CollectiveError(Fault):
    """Another trainer is gone or silent. Whatever happened to that one is the better message."""


class GaveUp(RunError):
    """The run ends through no mistake of the job's: the cluster or a disk has failed it for too long."""


class NoRoom(GaveUp):
    """A pass over the whole graph, or a snapshot, needs more disk, or more of a device, than there is."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM, in a run that the same command would resume."""


class Terminated(SystemExit):
    """SIGTERM, in a program that has no handler of its own for it."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the closest of `choices`, or else lists them."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    if close:
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    return f"Choose from: {listing(by_lower_case.values())}."


def listing(names: Iterable[object], most: int = 20) -> str:
    items = [str(name) for name in names]
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return (", ".join(items[:most]) or "(nothing)") + rest


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
