"""One call of `tune`: check the space, get the store, run the trials, and finish the best one."""

import json
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from raygnn.control.membership.capacity import Capacity
from raygnn.graph.format.store import describe
from raygnn.graph.format.store_files import OpenStore
from raygnn.jobs.callbacks import named_callbacks
from raygnn.jobs.checks.evaluation import EvaluationSetup
from raygnn.jobs.checks.settings import check_fit
from raygnn.jobs.execution import execute, unwinding_on_sigterm
from raygnn.jobs.identity import identify
from raygnn.jobs.job import Job
from raygnn.jobs.planning import JobPlanning
from raygnn.jobs.tuning import standings
from raygnn.jobs.tuning.candidates import Candidates
from raygnn.jobs.tuning.runners import InThisProcess, OnTune, search_title
from raygnn.jobs.tuning.trials import SearchTrials
from raygnn.planning.nodes import Node
from raygnn.reporting import tensorboard
from raygnn.runs.folder.resuming import Identity
from raygnn.runs.folder.run_folder import check_output, new_run_path, read_result
from raygnn.runs.folder.search_folder import SearchFolder, SearchRecord, TrialRecord, trial_name
from raygnn.runs.scores import closing_lines
from raygnn.runtime.backend import Backend
from raygnn.runtime.ray.tuning import algorithms
from raygnn.runtime.ray.tuning.space import Params, Space
from raygnn.sampling.schedule.steps import Schedule
from raygnn.sources.stores.request import StoreRequest
from raygnn.spec.defaults.first_release import DEFAULTS
from raygnn.spec.errors import GaveUp, InputError, Interrupted, RunError, counted
from raygnn.spec.job import Trainers
from raygnn.spec.loading.variables import as_recorded, as_written
from raygnn.spec.search import MOST_TRIALS, Tune
from raygnn.storage.folders import Location
from raygnn.telemetry.events import Event, EventLog

_TRIALS = 10


@dataclass(frozen=True)
class SearchOptions:
    """The arguments of `tune` that a job's `tune` section cannot hold."""

    space: Any
    searcher: Any
    scheduler: Any
    overridden: Collection[str]
    overwrite: bool


@dataclass(frozen=True)
class SearchResult:
    """A search that has ended, and the job of its best trial."""

    location: Location
    record: SearchRecord
    best_job: Job
    has_trained: bool


class SearchExecution:
    """One run of a search. The constructor checks all that needs no graph."""

    def __init__(self, job: Job, options: SearchOptions, backend: Backend, events: EventLog) -> None:
        spec, self._options, self._backend, self._events = job.spec, options, backend, events
        self._tune = tune = spec.tune or Tune()
        if options.space is not None:
            self._space = Space(options.space, "space")
        elif tune.space:
            self._space = Space.from_file(as_written(tune.space))
        else:
            raise InputError(
                "tune.space is missing. Add the settings to search over, as in "
                "tune: {space: {training.lr: {loguniform: [0.001, 0.1]}}}"
            )
        self._count = tune.trials or self._space.grid_size or _TRIALS
        if self._count > MOST_TRIALS:
            raise InputError(
                f"{self._space.name}: its grid has {self._count:,} points, and a search may have {MOST_TRIALS:,} "
                "trials. List fewer values, or draw from them with choice"
            )
        # Trials side by side use a cluster better than the trainers of one trial do.
        resources = spec.resources.model_copy(update={"trainers": spec.resources.trainers or Trainers(max=1)})
        base = replace(job, spec=spec.model_copy(update={"resources": resources, "tune": None}))
        self._candidates = candidates = Candidates(base, self._space, options.overridden)
        epochs = max(candidates.spec(each).training.epochs for each in candidates.samples)
        self._searcher = algorithms.searcher_of(options.searcher or tune.searcher, spec.seed)
        self._draws = [] if self._searcher else list(islice(self._space.draws(spec.seed), self._count))
        self._count = len(self._draws) or self._count  # A small space may have fewer.
        self._scheduler = algorithms.scheduler_of(options.scheduler or tune.scheduler, epochs)
        list(named_callbacks(spec, job.folders))
        if spec.tensorboard is not None:
            tensorboard.check_installed()
            check_output(spec.tensorboard, "tensorboard")
        self._folder = SearchFolder(spec.output or new_run_path(f"{spec.name}-search"), events)
        self._has_output = spec.output is not None

    def run(self) -> SearchResult:
        say, folder = self._events.say, self._folder
        try:
            with unwinding_on_sigterm(), folder, ExitStack() as stack:
                request = self._job(self._candidates.samples[0]).store_request()
                identity = self._identity(request)
                record = self._resumed(identity)
                if record is not None and self._is_finished(record):
                    say("This search has already finished here. Raise tune.trials to go on, or pass --overwrite.")
                    has_trained = False
                else:
                    record = self._run_trials(request, identity, record, stack)
                    has_trained = self._finish_best(record)
        except KeyboardInterrupt:
            how = "the same call" if self._has_output else f"the same call with output={folder.location}"
            message = f"Interrupted. The trials so far are kept, and {how} resumes the search."
            raise (Interrupted if self._has_output else KeyboardInterrupt)(message) from None
        except GaveUp as error:
            error.resumable = self._has_output
            raise
        assert record.best is not None
        best = record.trials[record.best - 1]
        say("\n".join(["", *standings.table(record), ""]))
        say(f"Trial {best.number} is the best: {standings.settings(best.params)}")
        for line in closing_lines(read_result(folder.trial(best.number))):
            say(line)
        say(f"The best run is in {folder.trial(best.number)}")
        return SearchResult(folder.location, record, self._best_job(best, record), has_trained)

    def _job(self, params: Params) -> Job:
        return self._candidates.job(params)

    def _identity(self, request: StoreRequest) -> Identity:
        """Return the identity of the first job that the space gives, with the search's own settings."""
        identity = identify(self._job(self._candidates.samples[0]), request)
        own = {
            "the space": self._space.description(),
            "tune.searcher": type(self._searcher).__name__ if self._searcher else "random",
            "tune.scheduler": type(self._scheduler).__name__,
            "resources.trainers": self._candidates.base.spec.to_dict()["resources"]["trainers"]["max"],
        }
        for key in ("searcher", "scheduler"):
            if getattr(self._options, key) is None and (named := getattr(self._tune, key)) and named.args:
                plain = json.dumps(as_recorded(named.args), default=lambda value: type(value).__name__)
                own[f"tune.{key}.args"] = json.loads(plain)
        return replace(identity, keys={**own, **identity.keys})

    def _resumed(self, identity: Identity) -> SearchRecord | None:
        """Return the record of the search to go on with, if any. Raise if the folder has another's results."""
        if (earlier := self._folder.earlier) is None:
            return None
        changes = identity.changes_from(Identity(earlier.identity))
        has_results = any(trial.has_score or trial.status == "unfinished" for trial in earlier.trials)
        if not has_results or (self._options.overwrite and (changes or earlier.best is not None)):
            return None
        if changes:
            differences = ["the space"] if "the space" in changes else changes.values()
            raise InputError(
                f"output: {self._folder.location} holds another search, which differs in {', '.join(differences)}. "
                "Choose another output, or pass --overwrite (overwrite=True in Python)"
            )
        for trial in (trial for trial in earlier.trials if trial.status == "lost"):
            trial.status, trial.error, earlier.best = "unfinished", None, None
        return earlier

    def _is_finished(self, record: SearchRecord) -> bool:
        ended = sum(trial.status != "unfinished" for trial in record.trials)
        has_best = record.best is not None and self._folder.has_run(record.best)
        return has_best and ended >= max(self._count, len(record.trials))

    def _run_trials(
        self, request: StoreRequest, identity: Identity, record: SearchRecord | None, stack: ExitStack
    ) -> SearchRecord:
        """Run the trials that are left. The connection and the store stay on `stack`, for the best trial's run."""
        candidates, folder, say = self._candidates, self._folder, self._events.say
        spec, name = self._backend.limit(candidates.base.spec, say), search_title(candidates.base)
        executor = stack.enter_context(self._backend.connect(name, self._events))
        if executor.kept is not None:  # A session's idle workers hold what the trials need.
            executor.kept.drop()
        with closing(Capacity(executor, name, spec, self._events)) as capacity:
            request.partitions = record.partitions if record else request.partitions
            store = stack.enter_context(closing(self._obtain(request, capacity)))
            if record is None:
                candidates.check_one_graph(store.manifest)
            goal = self._check_on(store)
            deciders = self._suggestions(goal), algorithms.Stopping(self._scheduler, goal)
            ended = sum(trial.status != "unfinished" for trial in (record.trials if record else ()))
            runner = self._runner(name, store, capacity, self._count - ended)
            if record is None:
                if folder.earlier is not None:
                    folder.remove_trials(folder.earlier)
                record = SearchRecord(dict(identity.keys), store.manifest.partitions, goal.metric, goal.minimize)
            else:
                say(f"Resuming the search after {counted(ended, 'trial')}")
            folder.save(record)
            say(f"The search's folder is {folder.location}")
            trials = SearchTrials(record, folder, deciders, self._count, runner.launch, say, spec.tensorboard)
            with closing(trials):
                if not trials.is_exhausted:
                    runner.run(trials, folder)
        if len(record.trials) < (self._tune.trials or 0):
            say(f"The search ends after {counted(len(record.trials), 'trial')}, since it has no new settings to try.")
        return record

    def _obtain(self, request: StoreRequest, capacity: Capacity) -> OpenStore:
        """Build or open the store. The planner chooses the number of partitions if the job does not."""
        job = self._job(self._candidates.samples[0])
        planner = JobPlanning(job, self._backend.limit(job.spec, lambda _: None)).planner

        def with_limits(nodes: list[Node]) -> list[Node]:
            planner.check_trainer_limits(nodes)
            return nodes

        nodes = capacity.when_enough(with_limits)
        return request.obtain(lambda graph: request.partitions or planner.partitions(nodes, graph), self._events.say)

    def _suggestions(self, goal: algorithms.Goal) -> algorithms.Suggestions:
        if self._searcher is None:
            return algorithms.RandomSearch(self._draws)
        return algorithms.AdaptiveSearch(self._searcher, self._space, goal)

    def _runner(self, name: str, store: OpenStore, capacity: Capacity, left: int) -> OnTune | InThisProcess:
        concurrency = self._tune.concurrency
        if capacity.executor.has_processes:
            most = max(1, min(left, concurrency or left))
            return OnTune(name, self._candidates, store, capacity, most, self._events.say)
        if concurrency not in (None, 1):
            self._events.say("The local executor runs one trial at a time, so tune.concurrency has no effect.")
        return InThisProcess(self._candidates, store)

    def _check_on(self, store: OpenStore) -> algorithms.Goal:
        """Refuse values that do not suit the graph, and return the metric by which trials are compared."""
        candidates, manifest, say = self._candidates, store.manifest, self._events.say

        def check(params: Params) -> None:
            check_fit(job := self._job(params), manifest)
            job.fitted(manifest).check_code(manifest, trainers.max if (trainers := job.spec.resources.trainers) else 1)

        say(f"The graph has {describe(manifest)}")
        job = self._job(candidates.check(check)[0]).fitted(manifest)
        if job.warm_start is not None:
            job.warm_start.check_graph(job.spec.graph, store.location, manifest)
        if not manifest.targets.size("val"):
            raise InputError("graph.split: trials are compared on the validation split, and there is none. Add one")
        schedule = Schedule.of(job.spec, manifest, 1)
        evaluation = EvaluationSetup.of(job, store.location, manifest, schedule, DEFAULTS, is_final=False)
        evaluation.check()
        for note in (*manifest.notes, *evaluation.notes()):
            say(note)
        evaluator, metric = evaluation.evaluator, evaluation.evaluator.names[0]
        is_defined = metric in {*evaluation.baselines.metrics["val"], *evaluator.own}
        goal = algorithms.Goal(metric, evaluator.minimize) if is_defined else algorithms.Goal("loss", True)
        candidates.check_metric(goal.metric)
        return goal

    def _best_job(self, trial: TrialRecord, record: SearchRecord) -> Job:
        job, board = self._job(trial.params), self._candidates.base.spec.tensorboard
        changes = {
            "output": self._folder.trial(trial.number),
            "tensorboard": board and board / trial_name(trial.number),
        }
        return job.with_spec(job.spec.model_copy(update=changes))

    def _finish_best(self, record: SearchRecord) -> bool:
        """Resume the best trial as an ordinary run, for its final pass. Tell whether that had not been done yet."""
        for trial in (trial for trial in standings.ranked(record) if trial.has_score):
            is_early, seen = trial.status == "stopped" and trial.stop is None, set[str]()
            doing = "Training it to the end" if is_early else "Making its final pass"
            self._events.say(f"Trial {trial.number} leads. {doing}")
            try:
                path = execute(
                    self._best_job(trial, record), False, EventLog(partial(self._pass_on, seen)), stop=trial.stop
                )
            except RunError as error:
                if not is_early or isinstance(error, GaveUp) or "trained" in seen:
                    raise
                trial.status, trial.error = "failed", str(error)  # Its loss may have grown without bound.
                self._folder.save(record)
                self._events.say(standings.ending(record, trial))
                continue
            trial.status, trial.val = "finished", [each["val"] for each in read_result(path)["epochs"]]
            record.best = trial.number
            self._folder.save(record)
            return "run_ended" in seen
        cause, count = Counter(str(trial.error) for trial in record.trials).most_common(1)[0]
        first = next(trial for trial in record.trials if trial.error == cause)
        others = f", like {counted(count - 1, 'other')}" * (count > 1)
        kind = GaveUp if any(trial.status == "lost" for trial in record.trials) else RunError
        raise kind(f"Every trial failed. Trial {first.number} ({standings.settings(first.params)}){others}: {cause}")

    def _pass_on(self, seen: set[str], event: Event) -> None:
        seen.add(event["event"])
        if event["event"] == "note" and event["text"].startswith(("Waiting", "Warning")):
            self._events.say(event["text"])
