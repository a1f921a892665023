"""Ray Tune's searchers and schedulers, as a search drives them.

The search calls them itself, and not Tune's controller. So they also serve the local executor, and a resumed search
replays its record to them, with no pickle of their state.
"""

import inspect
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Protocol

from ray.tune import schedulers
from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, MedianStoppingRule, TrialScheduler
from ray.tune.search import SEARCH_ALG_IMPORT, BasicVariantGenerator, Repeater, Searcher

from raygnn.runtime.ray.tuning.space import Params, Space
from raygnn.spec.errors import InputError, listing, suggest
from raygnn.spec.search import Algorithm

_SCHEDULERS = {"asha": ASHAScheduler, "median": MedianStoppingRule, "fifo": FIFOScheduler}
_NOT_SUPPORTED = {
    schedulers.PopulationBasedTraining: "changes a trial's settings as it runs",
    schedulers.PopulationBasedTrainingReplay: "changes a trial's settings as it runs",
    schedulers.HyperBandScheduler: "pauses trials until their bracket is full",
    schedulers.ResourceChangingScheduler: "changes the resources that raygnn has planned",
}
_SEEDS = ("seed", "random_state", "random_state_seed")  # what searchers call theirs
_ITERATION, _SCORE = "training_iteration", "score"
_TIMES = (_ITERATION, "epoch", "time_total_s")


@dataclass(frozen=True)
class Goal:
    """The validation metric that a search is after."""

    metric: str
    minimize: bool

    def result(self, epochs: int, score: float, seconds: float = 0) -> dict[str, Any]:
        """Return a trial's result as Tune's algorithms expect it."""
        return {_SCORE: score, _ITERATION: epochs, "epoch": epochs, "time_total_s": seconds}

    def give_to(self, algorithm: Any, *space: Any) -> bool:
        return bool(algorithm.set_search_properties(_SCORE, "min" if self.minimize else "max", *space))


class Suggestions(Protocol):
    """Chooses each trial's settings."""

    is_exhausted: bool

    def suggest(self, number: int) -> Params | None:
        """Return the settings of a new trial, or None if there are none for now."""

    def recall(self, number: int, params: Params) -> None:
        """Take a trial from the record of the search that is being resumed."""

    def on_result(self, number: int, result: dict[str, Any]) -> None: ...

    def on_end(self, number: int, result: dict[str, Any] | None) -> None:
        """`result` is None for a trial that failed."""


class RandomSearch:
    """Tune's default: random draws, at each point of the grid if there is one."""

    def __init__(self, draws: Iterable[Params]) -> None:
        self._draws, self.is_exhausted = iter(draws), False

    def suggest(self, number: int) -> Params | None:
        params = next(self._draws, None)
        self.is_exhausted = params is None
        return params

    def recall(self, number: int, params: Params) -> None:
        next(self._draws, None)

    def on_result(self, number: int, result: dict[str, Any]) -> None:
        return

    def on_end(self, number: int, result: dict[str, Any] | None) -> None:
        return


class AdaptiveSearch:
    """A `ray.tune.search.Searcher`, which may learn from the trials so far."""

    def __init__(self, searcher: Searcher, space: Space, goal: Goal) -> None:
        self._searcher, self._space, self.is_exhausted = searcher, space, False
        self._recalled: dict[int, Params] = {}  # the trials that the searcher did not suggest again
        name = type(searcher).__name__
        try:
            with _quiet():
                takes_space = goal.give_to(searcher, deepcopy(space.values))
        except (ValueError, TypeError) as error:
            problem = f"{str(error).rstrip('.')}. Change one of the two"
            if keys := space.lists_of_distributions():
                problem = (
                    f"{keys[0]} has a distribution within a list. Give whole lists, as in choice([[5, 5], [9, 5]])"
                )
            raise InputError(f"searcher: {name} cannot search this space: {problem}") from None
        if not takes_space:
            raise InputError(f"searcher: {name} has a space already. Make a new one, without a space, metric or mode")

    def suggest(self, number: int) -> Params | None:
        with _quiet():
            suggested = self._searcher.suggest(str(number))
        self.is_exhausted = suggested == Searcher.FINISHED
        return None if suggested is None or self.is_exhausted else self._space.params(suggested)

    def recall(self, number: int, params: Params) -> None:
        """Ask for a suggestion again, so that a seeded searcher does not start over with the same ones."""
        if (suggested := self.suggest(number)) != params:
            if suggested is not None:
                self.on_end(number, None)
            self._recalled[number] = params

    def on_result(self, number: int, result: dict[str, Any]) -> None:
        if number not in self._recalled:
            with _quiet():
                self._searcher.on_trial_result(str(number), result)

    def on_end(self, number: int, result: dict[str, Any] | None) -> None:
        with _quiet():
            if number not in self._recalled:
                self._searcher.on_trial_complete(str(number), result, error=result is None)
            elif result is not None:
                varied = self._space.varied(self._recalled[number])
                with suppress(NotImplementedError):  # Such a searcher learns only from the new trials.
                    self._searcher.add_evaluated_point(varied, result[_SCORE])


@dataclass(eq=False)
class _Trial:
    """What a scheduler reads of a trial."""

    trial_id: str
    config: Params
    status: str = Trial.RUNNING
    last_result: dict[str, Any] = field(default_factory=dict)


class Stopping:
    """A `TrialScheduler`, of whose decisions only that to stop a trial counts. This object is its controller."""

    def __init__(self, scheduler: TrialScheduler, goal: Goal) -> None:
        self._scheduler: Any = scheduler
        self._trials: dict[int, _Trial] = {}
        if not goal.give_to(scheduler):
            raise InputError(
                f"scheduler: this {type(scheduler).__name__} has a metric or a mode. Make a new one without them, "
                "since task.metric decides"
            )

    def get_trials(self) -> list[_Trial]:
        return list(self._trials.values())

    def get_live_trials(self) -> list[_Trial]:
        return [trial for trial in self._trials.values() if trial.status == Trial.RUNNING]

    def add(self, number: int, params: Params) -> None:
        self._trials[number] = _Trial(str(number), params)
        self._scheduler.on_trial_add(self, self._trials[number])

    def should_stop(self, number: int, result: dict[str, Any]) -> bool:
        (trial := self._trials[number]).last_result = result
        return bool(self._scheduler.on_trial_result(self, trial, result) == TrialScheduler.STOP)

    def on_end(self, number: int, result: dict[str, Any] | None) -> None:
        trial = self._trials[number]
        if result is None:
            self._scheduler.on_trial_error(self, trial)
        else:
            self._scheduler.on_trial_complete(self, trial, result)
        trial.status = Trial.ERROR if result is None else Trial.TERMINATED


def searcher_of(given: Any, seed: int) -> Searcher | None:
    """Return the searcher that a job file or the caller gives, or None for random search."""
    if given is None or given == Algorithm(name="random"):
        return None
    if isinstance(given, Algorithm):
        if given.name not in SEARCH_ALG_IMPORT:
            raise InputError(f"tune.searcher: {given.name!r} is not known. {suggest(given.name, SEARCH_ALG_IMPORT)}")
        kind = SEARCH_ALG_IMPORT[given.name]()
        seeds = {name: seed % 2**32 for name in _SEEDS if name in inspect.signature(kind).parameters}
        given = _made("tune.searcher", kind, seeds | given.args)
    if isinstance(given, BasicVariantGenerator):
        raise InputError("searcher: random search is the default, seeded by the job, with no arguments. Leave it out")
    if isinstance(given, Repeater):
        raise InputError("searcher: a trial's result follows from its settings, so a Repeater adds nothing. Remove it")
    if not isinstance(given, Searcher):
        raise InputError(f"searcher is a {type(given).__name__}. Give a name, or an object such as OptunaSearch()")
    return given


def scheduler_of(given: Any, epochs: int) -> TrialScheduler:
    """Return the scheduler that a job file or the caller gives. `epochs` is the most that a trial has."""
    given = Algorithm(name="asha") if given is None else given
    if isinstance(given, Algorithm):
        if given.name not in _SCHEDULERS:
            raise InputError(f"tune.scheduler: {given.name!r} is not supported. Choose from: {listing(_SCHEDULERS)}")
        _check_scheduler_args(given.args)
        grace = {"time_attr": _ITERATION, "grace_period": -(-epochs // 4)}
        usual = {"asha": grace | {"max_t": epochs, "reduction_factor": 2}, "median": grace, "fifo": {}}
        given = _made("tune.scheduler", _SCHEDULERS[given.name], usual[given.name] | given.args)
    for why in (why for kind, why in _NOT_SUPPORTED.items() if isinstance(given, kind)):
        raise InputError(f"scheduler: {type(given).__name__} {why}, which a run cannot do. Use ASHAScheduler")
    if not isinstance(given, TrialScheduler):
        raise InputError(f"scheduler is a {type(given).__name__}. Give a name, or an object such as ASHAScheduler()")
    return given


def _check_scheduler_args(args: Mapping[str, Any]) -> None:
    """Refuse what Tune's constructors accept, and would later ignore or fail on."""
    for key, value in args.items():
        if key == "time_attr" and value not in _TIMES:
            raise InputError(f"tune.scheduler.args.time_attr: {value!r} is not known. Choose from: {listing(_TIMES)}")
        if key not in ("time_attr", "metric", "mode") and not isinstance(value, Real):
            raise InputError(f"tune.scheduler.args.{key}: is {value!r}. Give a number, or true or false")


def _made(key: str, kind: Callable[..., Any], args: Mapping[str, Any]) -> Any:
    try:
        return kind(**args)
    except (AssertionError, ImportError, TypeError, ValueError) as error:  # Tune asserts that a library is installed.
        raise InputError(f"{key}: {error}") from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back what a searcher's library logs below a warning, and Optuna's warnings about lists as choices."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.INFO))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Choices for a categorical distribution")
            yield
    finally:
        logging.disable(before)
