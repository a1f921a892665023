"""The driver's loop, as named states. It hands out steps and reads their reports, and never touches graph data."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import islice
from typing import Any

import ray

from raygnn.planning.roster import Cast, Member, should_regroup
from raygnn.runs.events import EventLog
from raygnn.runs.folder import RunFolder
from raygnn.runs.logbook import Logbook
from raygnn.runs.saver import Saver, Snapshot
from raygnn.runtime.calls import Deadline, answer
from raygnn.runtime.crew import Crew
from raygnn.runtime.generation import Generation
from raygnn.runtime.survivors import Survivors
from raygnn.sampling.schedule import Step
from raygnn.spec.errors import Fault, GaveUp, InputError, RunError, TimedOut, counted

_TENDING_PERIOD_S = 0.1
_LAST_SAVE_PATIENCE_S = 60


class State(Enum):
    WAITING = "for enough actors to be ready"
    FORMING = "a generation, whose trainers all get the same state"
    TRAINING = "one epoch, or what is left of it"
    CONCLUDING = "the last checkpoint and the model"
    PREDICTING = "and the final evaluation"
    DISBANDING = "a generation, after a fault or for a better one"
    FINISHED = "with everything written"


class Controller:
    def __init__(
        self,
        crew: Crew,
        look_around: Callable[[], str | None],
        folder: RunFolder,
        logbook: Logbook,
        saver: Saver,
        model_settings: Mapping[str, Any],
        events: EventLog,
    ) -> None:
        """`look_around` is called often. It returns what keeps the job from getting its minimum, if anything."""
        self.state = State.WAITING
        self._crew, self._look_around, self._log, self._saver = crew, look_around, logbook, saver
        self._folder, self._model_settings = folder, model_settings
        self._events, self._schedule = events, crew.roles.setup.schedule
        self._survivors = Survivors(crew, self._tend)
        self._generation: Generation | None = None
        self._generations, self._concluded = 0, False
        self._fault: Fault | None = None
        self._obstacle: str | None = None
        self._tended_at, self._failures_before = 0.0, 0
        self._best: tuple[int, Cast | str] = -1, ""
        self._better_since: float | None = None
        self._scores_with: object = None

    def run(self) -> None:
        try:
            while self.state is not State.FINISHED:
                self.advance()
        except (KeyboardInterrupt, SystemExit, GaveUp):
            self._save_on_the_way_out()
            raise
        finally:
            self._saver.flush()

    def advance(self) -> None:
        """Make one transition."""
        transitions = {
            State.WAITING: self._wait,
            State.FORMING: self._form,
            State.TRAINING: self._train,
            State.CONCLUDING: self._conclude,
            State.PREDICTING: self._predict,
            State.DISBANDING: self._disband,
        }
        try:
            self.state = transitions[self.state]()
        except Fault as fault:
            self._fault, self.state = fault, State.DISBANDING

    @property
    def generation(self) -> Generation:
        assert self._generation is not None
        return self._generation

    def _wait(self) -> State:
        """The deadline runs only while there is no room for the minimum. A start has a deadline of its own."""
        crew, deadline, told = self._crew, self._crew.deadlines.waiting, False
        if isinstance(crew.cast(), str):
            self._save_from_survivors(crew.deadlines.stepping, self._tend)
            crew.retire(keep=[member for member in crew.members if member.leaving == "moved"])
        end = time.monotonic() + deadline.seconds
        while isinstance(crew.cast(), str):
            crew.tend(_TENDING_PERIOD_S)
            self._tend()
            if self._obstacle is None:
                end = time.monotonic() + deadline.seconds
            elif time.monotonic() > end:
                raise GaveUp(str(deadline.passed(self._obstacle)))
            elif not told:
                self._events.emit("waiting", step=self._log.history.steps, reason=self._obstacle)
                self._events.say(f"Waiting up to {deadline.seconds:g} s for {self._obstacle}")
                told = True
        return State.FORMING

    def _form(self) -> State:
        crew, cast = self._crew, self._crew.cast()
        if isinstance(cast, str):
            return State.WAITING
        self._generations, self._failures_before = self._generations + 1, crew.failures.total
        generation = self._generation = Generation(self._generations, cast, crew, self._tend)
        survivors = self._survivors.most_advanced(self._log.history.steps)
        if survivors is None:
            self._fall_back(generation)
        elif behind := [member for member in cast.trainers if member not in survivors[0]]:
            generation.tell(behind, "adopt", crew.actor(survivors[0][0]).state.remote())
        generation.form()
        if survivors is not None:
            self._log.catch_up(survivors[1].steps, survivors[1].recent)
        self._survivors.reset(cast.trainers)
        crew.last_cast, self._better_since = cast, None
        crew.retire(keep=cast.members)
        self._log.resize(len(cast.trainers))
        if self._concluded:
            return State.PREDICTING
        generation.tell(cast.trainers, "keep_as_best", self._log.history.best_epoch)
        generation.tell(cast.trainers, "begin", self._log.history.agenda(self._schedule))
        return State.TRAINING

    def _fall_back(self, generation: Generation) -> None:
        """No trainer has the state. At the very start, the first one's new weights become everyone's."""
        trainers, saver = generation.cast.trainers, self._saver
        self._survivors.reset(())
        if saver.latest is None:
            saver.latest = Snapshot(self._log.history, generation.tell(trainers[:1], "state")[0])
        snapshot = saver.latest
        self._log.return_to(snapshot.history)
        generation.tell(trainers, "adopt", ray.put(snapshot.state))

    def _train(self) -> State:
        log, generation, schedule = self._log, self.generation, self._schedule
        if log.is_trained():
            return State.CONCLUDING
        epoch, best = len(log.history.epochs), log.history.best_epoch
        steps = islice(schedule.epoch(epoch), log.history.done, None)
        for done in generation.run(steps, until=self._wants_to_regroup, state_after=self._is_checkpoint_due):
            log.commit(done.step, done.stretch)
            self._crew.failures.reached(log.position)
            if done.state is not None:
                fetch = partial(answer, "a trainer", done.state, "send its state", self._crew.deadlines.stepping)
                self._saver.save_later(log.history, fetch)
        if len(log.history.epochs) == epoch:
            return State.DISBANDING
        if log.history.best_epoch != best:
            generation.tell(generation.cast.trainers, "keep_as_best", log.history.best_epoch)
        return State.TRAINING

    def _conclude(self) -> State:
        generation = self.generation
        first = generation.cast.trainers[:1]
        self._saver.save(self._log.history, generation.tell(first, "state")[0])
        self._folder.write_model(generation.tell(first, "best_weights")[0], self._model_settings)
        self._log.conclude()
        self._concluded = True
        return State.PREDICTING

    def _predict(self) -> State:
        log, generation = self._log, self.generation
        trainers, store = generation.cast.trainers, generation.cast.store
        if self._scores_with != store:
            generation.tell([store], "open_predictions", slow=True)
            log.restart_predicting()
            self._scores_with = store
        agenda = log.left_to_predict()
        generation.tell(trainers, "return_to_best")
        generation.tell(trainers, "begin", agenda)
        steps = agenda.steps(self._schedule)
        for done in generation.run(steps, until=self._wants_to_regroup, save_scores_of=log.saved_splits):
            log.commit_prediction(done.step, done.stretch.tally)
            self._crew.failures.reached(log.position)
        if not log.has_predicted():
            return State.DISBANDING
        self._folder.confirm()
        generation.tell([store], "finish_predictions", slow=True)
        return State.FINISHED

    def _disband(self) -> State:
        """If a step has outlasted its deadline, those that are still silent get only a heartbeat's more."""
        crew, fault, self._fault = self._crew, self._fault, None
        self.generation.end()
        deadline = crew.deadlines.stepping
        if isinstance(fault, TimedOut):
            deadline = Deadline(crew.deadlines.heartbeat.seconds, deadline.setting)
            crew.failures.note(fault)
            self._events.say(str(fault))
        self._survivors.call_roll(self.generation.cast.members, deadline)
        if fault is not None and crew.failures.total == self._failures_before:
            self._events.say(f"Trying again, though no actor was lost: {fault}")
            crew.failures.record("a step", fault)
            for member in self._strangers():
                crew.dismiss(member, fault)
        return State.WAITING

    def _strangers(self) -> list[Member]:
        """Trainers on new nodes, in a generation that failed to form although all are alive. The job has others."""
        last, trainers = self._crew.last_cast, self.generation.cast.trainers
        proven = {member.node_id for member in last.trainers} if last else set()
        strangers = [member for member in trainers if member.node_id not in proven]
        return strangers if len(trainers) - len(strangers) >= self._crew.least else []

    def _tend(self) -> None:
        if time.monotonic() - self._tended_at >= _TENDING_PERIOD_S:
            self._folder.verify()
            self._crew.tend()
            self._obstacle = self._look_around()
            self._tended_at = time.monotonic()

    def _wants_to_regroup(self) -> bool:
        crew, cast, now = self._crew, self.generation.cast, time.monotonic()
        if self._best[0] != crew.version:
            self._best = crew.version, crew.cast()
            if all(member.leaving == "drained" for member in crew.members if member in cast.trainers):
                self._saver.hurry()
        if self._best[1] == cast:
            self._better_since = None
            return False
        self._better_since = self._better_since or now
        return should_regroup(cast, self._best[1], crew.members, now - self._better_since)

    def _is_checkpoint_due(self, step: Step) -> bool:
        return self._saver.is_due(self._schedule.number(step) if step.learns else None)

    def _save_from_survivors(self, deadline: Deadline, check: Callable[[], None] | None) -> None:
        """After training, the weights are the best epoch's, and the last checkpoint has been taken."""
        if not self._concluded and (survivors := self._survivors.most_advanced(self._log.history.steps)):
            (holder, *_), standing = survivors
            state = answer(holder.name, self._crew.actor(holder).state.remote(), "send its state", deadline, check)
            self._log.catch_up(standing.steps, standing.recent)
            self._saver.save(self._log.history, state)

    def _save_on_the_way_out(self) -> None:
        if self._generation is not None and not self._concluded:
            deadline = Deadline(_LAST_SAVE_PATIENCE_S, None)
            self._events.say(f"Saving after {counted(self._log.history.steps, 'step')}")
            with suppress(InputError, RunError):
                self._generation.end()
                self._survivors.hear_from_one(self._log.history.steps, deadline)
                self._save_from_survivors(deadline, None)
