"""The driver's loop, as named states. It hands out steps and reads their reports, and never touches graph data.

This much is common to training and to prediction: generations, what follows a fault, and the pass that predicts.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum

import ray

from raygnn.planning.roster import Cast, Member, should_regroup
from raygnn.runs.events import EventLog
from raygnn.runs.holding import HeldFolder
from raygnn.runs.logbook import Logbook
from raygnn.runs.saved_model import SavedModel
from raygnn.runtime.calls import Deadline
from raygnn.runtime.crew import Crew
from raygnn.runtime.generation import Generation
from raygnn.runtime.learned_tables import LearnedTables
from raygnn.runtime.survivors import Survivors
from raygnn.spec.errors import Fault, GaveUp, NoRoom, TimedOut, counted

_TENDING_PERIOD_S = 0.1


class State(Enum):
    WAITING = "for enough actors to be ready"
    FORMING = "a generation, whose trainers all get the same state"
    TRAINING = "one epoch, or what is left of it"
    CONCLUDING = "the last checkpoint and the model"
    PREDICTING = "and the final evaluation"
    DISBANDING = "a generation, after a fault or for a better one"
    FINISHED = "with everything written"


class Controller(ABC):
    def __init__(
        self,
        crew: Crew,
        look_around: Callable[[], str | None],
        folder: HeldFolder,
        logbook: Logbook,
        events: EventLog,
        *,
        layerwise: bool,
    ) -> None:
        """`look_around` is called often. It returns what keeps the job from getting its minimum, if anything.

        With `layerwise`, predictions are exact if the model and the room allow it.
        """
        self.state = State.WAITING
        self._crew, self._look_around, self._folder, self._log = crew, look_around, folder, logbook
        self._events, self._schedule, self.is_layerwise = events, crew.roles.setup.schedule, layerwise
        self._transitions = {
            State.WAITING: self._wait,
            State.FORMING: self._form,
            State.PREDICTING: self._predict,
            State.DISBANDING: self._disband,
        }
        self._survivors, self._learned = Survivors(crew, self._tend), LearnedTables(crew, self._tend)
        self._generation: Generation | None = None
        self._generations = 0
        self._fault: Fault | None = None
        self._obstacle: str | None = None
        self._tended_at, self._failures_before = 0.0, 0
        self._best: tuple[int, Cast | str] = -1, ""
        self._better_since: float | None = None
        self._scores_with: object = None

    def run(self) -> None:
        while self.state is not State.FINISHED:
            self.advance()

    def advance(self) -> None:
        """Make one transition."""
        try:
            self.state = self._transitions[self.state]()
        except Fault as fault:
            self._fault, self.state = fault, State.DISBANDING

    @property
    def generation(self) -> Generation:
        assert self._generation is not None
        return self._generation

    @abstractmethod
    def _equip(self, generation: Generation) -> None:
        """Give every trainer the same state, and form the generation."""

    def _set_off(self) -> State:
        return State.PREDICTING

    def _before_waiting(self) -> None:
        return

    def _on_change(self) -> None:
        return

    def _wait(self) -> State:
        """The deadline runs only while there is no room for the minimum. A start has a deadline of its own."""
        crew, deadline, told = self._crew, self._crew.deadlines.waiting, False
        if isinstance(crew.cast(), str):
            self._before_waiting()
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
        self._equip(generation)
        crew.last_cast, self._better_since = cast, None
        crew.retire(keep=cast.members)
        self._log.resize(len(cast.trainers))
        return self._set_off()

    def _predict(self) -> State:
        log, generation = self._log, self.generation
        trainers, store = generation.cast.trainers, generation.cast.store
        if self._scores_with != store:
            generation.tell([store], "open_predictions", slow=True)
            log.restart_predicting()
            self._scores_with = store
        generation.tell(trainers, "return_to_best")
        obstacles = generation.tell(trainers, "obstacle_to_layers") if self.is_layerwise else []
        if any(obstacles):
            self._sample_instead(f"the model cannot run layer by layer: {next(filter(None, obstacles))}")
        agenda = log.left_to_predict(layerwise=self.is_layerwise)
        try:
            generation.tell(trainers, "begin", agenda, slow=self.is_layerwise)
        except NoRoom as error:
            if self._crew.roles.setup.is_whole:
                raise
            self._sample_instead(f"there is no room to go layer by layer. {error}")
            return State.DISBANDING
        steps = agenda.steps(self._schedule)
        # After a pass the steps only carry its scores away, and a new generation would have to make it again.
        until = (lambda: False) if self.is_layerwise else self._wants_to_regroup
        for done in generation.run(steps, until=until, save_scores_of=log.saved_splits):
            log.commit_prediction(done.step, done.stretch.tally)
            self._crew.failures.reached(log.position)
        if not log.has_predicted():
            return State.DISBANDING
        self._tell_usage("prediction")
        self._folder.confirm()
        generation.tell([store], "finish_predictions", slow=True)
        return State.FINISHED

    def _sample_instead(self, reason: str) -> None:
        """The two ways take a split's seeds in different orders, so what is done so far does not count."""
        self._events.say(f"Predicting by sampling, since {reason}.")
        self.is_layerwise = False
        self._log.restart_predicting()

    def _tell_usage(self, doing: str) -> None:
        usage = self.generation.tell(self.generation.cast.trainers, "usage")
        if self.is_layerwise and all(usage):
            self._events.emit("chunks", during=doing, trainers=usage)
            if halved := sum(each["halvings"] > 0 for each in usage):
                self._events.say(f"Memory ran out on {counted(halved, 'device')}, which went on with smaller chunks.")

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
            self._on_change()
        if self._best[1] == cast:
            self._better_since = None
            return False
        self._better_since = self._better_since or now
        return should_regroup(cast, self._best[1], crew.members, now - self._better_since)


class PredictionController(Controller):
    model: SavedModel
    """Must be set before `run`."""

    def _equip(self, generation: Generation) -> None:
        generation.tell(generation.cast.trainers, "take_as_best", ray.put(self.model.weights))
        if not self._learned.are_with(generation.cast.partitions):
            for name, count in self._learned.load_best(generation.cast.partitions, self.model.folder).items():
                if count and generation.number == 1:
                    self._events.say(
                        f"The model has no embedding for {counted(count, 'new id')} of {name}. Those get zeros."
                    )
        self._learned.align(0, generation.number)
        generation.form()
