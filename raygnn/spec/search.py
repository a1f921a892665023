"""The `tune` section of a job: the settings that `raygnn tune` searches over, and how."""

from typing import Annotated, Any

from raygnn.spec.fields import AtMost, Positive, Section

MOST_TRIALS = 10_000


class Algorithm(Section):
    """One of Ray Tune's searchers or schedulers, with its constructor's arguments. A name alone stands for `name`."""

    name: str
    args: dict[str, Any] = {}

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given


class Tune(Section):
    """The `tune` section. Only `raygnn tune` reads it, and it does not count towards a run's identity."""

    space: dict[str, Any] = {}
    trials: Annotated[Positive, AtMost(MOST_TRIALS)] | None = None
    searcher: Algorithm | None = None
    scheduler: Algorithm | None = None
    concurrency: Annotated[Positive, AtMost(MOST_TRIALS)] | None = None
