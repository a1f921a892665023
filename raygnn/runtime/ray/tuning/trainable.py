"""The actor in which Ray Tune runs one trial after another."""

import pickle
import queue
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import tune

from raygnn.control.calls import reported
from raygnn.graph.format.manifest import Manifest
from raygnn.runs.folder.search_folder import trial_name
from raygnn.runtime.node.readings import local_folder
from raygnn.runtime.ray.dashboard.actor_log import actor_log
from raygnn.runtime.ray.tuning.files import DriversDisk, shared_folder
from raygnn.runtime.ray.tuning.messages import Outcome, Request, TrialJob
from raygnn.runtime.ray.tuning.server import SearchServer
from raygnn.spec.errors import counted
from raygnn.storage.cache_folder import take_users_home
from raygnn.storage.failures import giving_up
from raygnn.storage.folders import Location
from raygnn.storage.locations import open_folder
from raygnn.telemetry.events import Event

_POLL_S = 1


@dataclass(frozen=True)
class TrialSetup:
    """What all trials of a search have in common."""

    key: str
    """Tells this search from any other."""
    disk: DriversDisk
    home: str
    """The id of the driver's node."""
    store: Location
    manifest: Manifest
    output: Location
    local_dir: str | None
    sends_steps: bool
    session: Callable[[], AbstractContextManager[Any]] | None
    """For trials with workers of their own: opens what keeps those alive. Without it, the actor itself trains."""


@dataclass(frozen=True)
class Report:
    """A trial's latest events, or its end. Tune leaves an object as it is, and would flatten a dict."""

    events: list[Event]
    outcome: Outcome | None = None


class Trial(tune.Trainable):
    """Trains on a thread. Each `step` lets it go on to the end of an epoch, unless the search has stopped it.

    Tune never stops a trial itself. So a trial has saved its checkpoint, and released its folder, before it is done.
    """

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        request: Request = config["request"]
        return tune.PlacementGroupFactory([dict(request.resources)], bundle_label_selector=[dict(request.selector)])

    def setup(self, config: dict[str, Any], setup: TrialSetup) -> None:  # type: ignore[override]
        take_users_home()
        self._setup, self._kept = setup, ExitStack()
        self._is_home = ray.get_runtime_context().get_node_id() == setup.home
        self._store: Location | None = None
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._number: int = new_config["number"]
        actor_log().begin(f"trial {self._number}", int(new_config["request"].resources["memory"]))
        self._reports: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self._events: list[Event] = []
        self._turn, self._is_stopped = threading.Semaphore(0), False
        self._thread: threading.Thread | None = None
        return True

    def step(self) -> dict[str, Any]:
        self._poll()
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="raygnn-trial", daemon=True)
            self._thread.start()
        else:
            self._turn.release()
        while True:
            try:
                report = self._reports.get(timeout=_POLL_S)
            except queue.Empty:
                self._poll()
            else:
                return {"report": report, "done": report.outcome is not None}

    def cleanup(self) -> None:
        self._kept.close()

    def _poll(self) -> None:
        disk = self._setup.disk
        self._is_stopped = disk.server.call(SearchServer.should_stop, self._number).result("answer", disk.deadline)

    def _run(self) -> None:
        try:
            with giving_up(f"Node {ray.util.get_node_ip_address()} could not keep a trial's files"):
                outcome = self._train()
        except BaseException as error:
            cause = reported(error, "The trial") if isinstance(error, Exception) else f"It ended with {error!r}"
            outcome = Outcome("lost", error=str(cause))
        actor_log().write(
            f"Trial {self._number} {outcome.status}: {outcome.error or counted(len(outcome.val), 'epoch')}"
        )
        self._reports.put(Report(self._events, outcome))

    def _train(self) -> Outcome:
        setup, disk, scratch = self._setup, self._setup.disk, local_folder(self._setup.local_dir)
        job: TrialJob = pickle.loads(disk.server.call(SearchServer.job, self._number).result("answer", disk.deadline))
        if self._store is None:
            self._store = self._open_store(scratch)
        output: AbstractContextManager[Location]
        if self._is_home or not isinstance(setup.output, Path):
            output = nullcontext((open_folder(setup.output) / trial_name(self._number)).location)
        else:
            output = disk.run_folder(self._number, scratch)
        with output as location:
            return job.run(self._store, location, self._report)

    def _open_store(self, scratch: Path) -> Location:
        """Return where this actor's trials find the store. The actors on a node share one copy."""
        setup = self._setup
        if setup.session is not None:
            self._kept.enter_context(setup.session())
        elif not (self._is_home and isinstance(setup.store, Path)):
            copy = partial(setup.disk.copy_store, setup.store, setup.manifest)
            return self._kept.enter_context(shared_folder(scratch, setup.key, copy))
        return setup.store

    def _report(self, event: Event) -> bool:
        if event["event"] == "epoch":
            events, self._events = [*self._events, event], []
            self._reports.put(Report(events))
            self._turn.acquire()  # Tune calls `step` again, or ends this process.
        elif self._setup.sends_steps:
            self._events.append(event)
        return self._is_stopped
