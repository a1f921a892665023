"""Runs a search's trials through a `ray.tune.Tuner`, in actors that it reuses."""

import logging
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
import ray
from ray import tune
from ray.tune.search import ConcurrencyLimiter, Searcher

from raygnn.control.calls import Deadline
from raygnn.runtime.local.interrupts import Interrupts
from raygnn.runtime.ray import gcs
from raygnn.runtime.ray.actors import guarded_methods
from raygnn.runtime.ray.calls import UNCOUNTED, RayHandle, guarded, on_node
from raygnn.runtime.ray.cluster import environment
from raygnn.runtime.ray.tuning.files import DriversDisk, remove_leftovers
from raygnn.runtime.ray.tuning.messages import Launch, Outcome, Request, Trials
from raygnn.runtime.ray.tuning.server import SearchServer
from raygnn.runtime.ray.tuning.trainable import Report, Trial, TrialSetup
from raygnn.spec.errors import excerpt
from raygnn.spec.search import MOST_TRIALS
from raygnn.storage.folders import Location

_RETRIES, _LAST_SAVE_TIMEOUT_S, _CLEARING_TIMEOUT_S = 2, 60, 30
_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_RESULT_BUFFER_LENGTH": "1",
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output has no silent level.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}
_ServerActor: Any = ray.remote(type("SearchServer", (SearchServer,), guarded_methods(SearchServer)))
_remove_leftovers: Any = ray.remote(num_cpus=0, max_retries=0, **UNCOUNTED)(guarded(remove_leftovers))


@contextmanager
def serving(name: str, home: str, store: Location, output: Location, deadline: Deadline) -> Iterator[DriversDisk]:
    """Keep the search's own actor on the node `home` for the block."""
    actor = _ServerActor.options(name=name, num_cpus=0, **on_node(home), **UNCOUNTED).remote(store, output)
    try:
        yield DriversDisk(RayHandle(name, actor), deadline)
    finally:
        ray.kill(actor)


def run_on_tune(trials: Trials, setup: TrialSetup, on_waiting: Callable[[float], None]) -> None:
    """Run all trials. After an interrupt or an error of the search, those that are running save first.

    `on_waiting` is given the seconds for which no trial has had room to run, and may raise.
    """
    interrupts = Interrupts()
    dispatcher = _Dispatcher(trials, setup.disk, interrupts.deliver, on_waiting)
    trainable = tune.with_parameters(Trial, setup=setup)
    # With any other searcher, Tune would start one actor at a time.
    searcher = ConcurrencyLimiter(_Launches(dispatcher), MOST_TRIALS)
    with _contained() as storage, interrupts.deferred(lambda: None):
        run_config = tune.RunConfig(
            name="search",
            storage_path=storage,
            verbose=0,
            stop=_Ending(dispatcher),
            callbacks=[_Listener(dispatcher)],
            failure_config=tune.FailureConfig(max_failures=_RETRIES),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        )
        tune_config = tune.TuneConfig(
            search_alg=searcher, num_samples=-1, reuse_actors=True, trial_dirname_creator=lambda trial: trial.trial_id
        )
        tune.Tuner(trainable, tune_config=tune_config, run_config=run_config).fit()
    _clear_nodes(setup)
    if dispatcher.error is not None:
        raise dispatcher.error


def _clear_nodes(setup: TrialSetup) -> None:
    """Remove the copies that killed trials have left. A node that fails to do so leaves them to its next search."""
    nodes = [node["NodeID"] for node in gcs.ask(ray.nodes) if node["Alive"]]
    with_copies = [node for node in nodes if node != setup.home or not isinstance(setup.store, Path)]
    tasks = [_remove_leftovers.options(**on_node(node)).remote(setup.local_dir, setup.key) for node in with_copies]
    if tasks:
        for late in ray.wait(tasks, num_returns=len(tasks), timeout=_CLEARING_TIMEOUT_S)[1]:
            ray.cancel(late)


class _Dispatcher:
    """Passes between Tune's hooks and the search. It keeps any error back, so that Tune ends its actors in order."""

    def __init__(
        self, trials: Trials, disk: DriversDisk, deliver_signal: Callable[[], None], on_waiting: Callable[[float], None]
    ) -> None:
        self._on_waiting = on_waiting
        self._trials, self._disk, self._deliver_signal = trials, disk, deliver_signal
        self._held: Launch | None = None
        self._live: dict[int, Request] = {}
        self._running: set[int] = set()
        self._active_at, self._ends_at = time.monotonic(), float("inf")
        self.error: BaseException | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Tune pickles its hooks, for a `Tuner.restore` that is never called. Leave the search out of that."""
        return object, ()

    def __deepcopy__(self, memo: Any) -> "_Dispatcher":
        return self

    def suggest(self) -> Any:
        with self._guarded():
            if self.error is None and (launch := self._admitted()) is not None:
                self._call(SearchServer.put_job, launch.number, cloudpickle.dumps(launch.job))
                self._live[launch.number] = launch.request
                return {"number": launch.number, "request": launch.request}
        is_over = self.error is not None or (self._held is None and self._trials.is_exhausted)
        return Searcher.FINISHED if is_over else None

    def on_start(self, number: int) -> None:
        self._running.add(number)
        with self._guarded():
            if self.error is None:
                self._trials.on_start(number)

    def on_report(self, number: int, report: Report) -> None:
        with self._guarded():
            if self._trials.on_events(number, report.events):
                self._call(SearchServer.stop, number)
        if report.outcome is not None:
            self.on_end(number, report.outcome)

    def on_retry(self, number: int) -> None:
        self._running.discard(number)

    def on_end(self, number: int, outcome: Outcome) -> None:
        self._running.discard(number)
        del self._live[number]
        with self._guarded():
            if self.error is None or outcome.status == "finished":
                self._trials.on_end(number, outcome)
            self._call(SearchServer.forget, number)

    def poll(self) -> None:
        with self._guarded():
            self._deliver_signal()
            if self._running or not self._live or self.error is not None:
                self._active_at = time.monotonic()
            else:
                self._on_waiting(time.monotonic() - self._active_at)

    def is_over(self) -> bool:
        return self.error is not None and (not self._running or time.monotonic() > self._ends_at)

    def _admitted(self) -> Launch | None:
        """Return the next trial if there is room for it. A searcher is asked as late as possible, to know most."""
        used = sum(1 / request.at_once for request in self._live.values())
        if self._held is None and used < 1 - 1e-9:
            self._held = self._trials.next_launch()
        if self._held is None or used + 1 / self._held.request.at_once > 1 + 1e-9:
            return None
        launch, self._held = self._held, None
        return launch

    def _call(self, method: Callable[..., None], *args: Any) -> None:
        self._disk.server.call(method, *args).result("answer", self._disk.deadline)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.error is not None:  # Such as a second Ctrl-C: nothing more is waited for.
                self._ends_at = 0
                return
            self.error, self._ends_at = error, time.monotonic() + _LAST_SAVE_TIMEOUT_S
            for number in self._live:
                self._disk.server.call(SearchServer.stop, number)


class _Launches(Searcher):
    def __init__(self, dispatcher: _Dispatcher) -> None:
        super().__init__()
        self._dispatcher = dispatcher

    def suggest(self, trial_id: str) -> Any:
        return self._dispatcher.suggest()

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        return


class _Listener(tune.Callback):
    def __init__(self, dispatcher: _Dispatcher) -> None:
        self._dispatcher = dispatcher

    def on_step_begin(self, iteration: int, trials: Any, **info: Any) -> None:
        self._dispatcher.poll()

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._dispatcher.on_start(trial.config["number"])

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: Any, **info: Any) -> None:
        self._dispatcher.on_report(trial.config["number"], result.pop("report"))

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._dispatcher.on_retry(trial.config["number"])

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        lines = [line for line in str(trial.get_pickled_error() or trial.get_error()).splitlines() if line.strip()]
        cause = f"Its actor was lost {_RETRIES + 1} times. {excerpt(lines[-1].strip(), 600)}"
        self._dispatcher.on_end(trial.config["number"], Outcome("lost", error=cause))


class _Ending(tune.Stopper):
    def __init__(self, dispatcher: _Dispatcher) -> None:
        self._dispatcher = dispatcher

    def __call__(self, trial_id: str, result: Any) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._dispatcher.is_over()


@contextmanager
def _contained() -> Iterator[str]:
    """Keep Tune from printing, and from leaving a signal handler or files. Yield a temporary folder for those."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("ray.tune", "ray.air", "ray.train")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGUSR1, signal.getsignal(signal.SIGUSR1) or signal.SIG_DFL)
        stack.enter_context(environment(_SETTINGS))
        yield stack.enter_context(tempfile.TemporaryDirectory(prefix="raygnn-tune-", ignore_cleanup_errors=True))
