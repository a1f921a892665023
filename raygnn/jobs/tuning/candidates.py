"""Turns each point of a search space into a job, and refuses the settings that a search may not vary."""

from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any, NoReturn

from raygnn.graph.format.dimensions import Dimensions
from raygnn.graph.format.manifest import Manifest
from raygnn.jobs.job import Job
from raygnn.runtime.ray.tuning.space import Params, Space
from raygnn.spec.errors import GaveUp, InputError, excerpt
from raygnn.spec.job import JobSpec
from raygnn.spec.loading.loader import load_spec
from raygnn.spec.loading.variables import texts_in
from raygnn.storage import fingerprints

_DRAWS = 32
_ONE_GRAPH = "all trials share one graph and one split"
_ONE_METRIC = "it would change what the trials' scores mean"
_FIXED = {
    "graph": _ONE_GRAPH,
    "training.init_from": "the graph is built for that run",
    "training.eval_num_neighbors": _ONE_METRIC,
    "task.negatives.hard": _ONE_GRAPH,
    **{f"task.{key}": _ONE_GRAPH for key in ("name", "target", "labels", "transform", "rev_edge_types")},
    **{f"task.{key}": _ONE_METRIC for key in ("metric", "minimize", "positive", "ranking", "k")},
    **dict.fromkeys(("task.predict", "task.inference"), "a trial makes no final predictions"),
    **dict.fromkeys(
        ("version", "name", "resources", "checkpoints", "callbacks", "tensorboard", "output", "tune"),
        "it does not change a trial's score",
    ),
}
_IN_THE_LOSS = ("task.loss", "task.class_weights", "task.negatives")
_SIZELESS = {
    "seed": True,
    "training": {"lr", "embedding_lr", "weight_decay", "embedding_weight_decay", "patience", "epochs"}
    | {"lr_schedule", "warmup_steps", "clip_grad_norm"},
    "task": {"class_weights"},
}


class _Measured(Exception):
    """Ends a store's build once the graph's dimensions are known."""


class Candidates:
    """The jobs of a search. The constructor checks every listed value, and both ends of every range."""

    def __init__(self, base: Job, space: Space, overridden: Collection[str]) -> None:
        self.base, self._space = base, space
        self._jobs: dict[str, Job] = {}
        self._sources: dict[str, str | None] = {}
        for key in space.values:
            if any(_overlap(key, other) for other in overridden):
                raise InputError(f"{space.name}: {key} is also given as an override. Remove one of the two")
            self._refuse_if_fixed(key)
        self._draws = list(islice(space.draws(base.spec.seed), _DRAWS))
        self.samples = self.check(self.spec)
        """Valid settings that, between them, have every listed value and both ends of every range."""
        for key in _FIXED:  # A whole section may be drawn, as in {"task": choice([...])}.
            if any(_value(self.spec(each), key) != _value(base.spec, key) for each in self.samples):
                self._refuse_if_fixed(key)
        if base.module is not None and self.varies("model.import"):
            raise InputError(f"{space.name}: the model is given as an object, so it cannot vary. Use model.import")
        if base.spec.task.holds_out_edges and self.varies("seed"):
            raise InputError(f"{space.name}: seed cannot vary, since it draws the validation's negatives. Remove it")
        self.samples = self.check(self.job)
        # A model that cannot use relations gets a store without them. Then so must the others.
        kinds = {job.graph.ignores("edge_type"): job for job in map(self.job, self.samples)}
        self._with_relations = kinds[False] if len(kinds) > 1 else None
        if self._with_relations is not None:
            self.base, self._jobs = replace(base, spec=self.spec({"graph.ignore": kinds[True].graph.ignore})), {}
        elif len({self.job(each).graph.relations for each in self.samples}) > 1:  # All models take them as types.
            self.base, self._jobs = replace(base, spec=self.spec({"graph.relations": "types"})), {}

    def spec(self, params: Params) -> JobSpec:
        return load_spec(self.base.spec, params, graph_in_memory=self.base.data is not None)

    def job(self, params: Params) -> Job:
        """Return a trial's job. Jobs of one size share their imported code, and what has been tried of it."""
        spec = self.spec(params)
        job = self._jobs.setdefault(size_key(spec), replace(self.base, spec=spec))
        sources = job.source_fingerprint()  # This imports the user's code, so that the copy has it.
        if self._sources.setdefault(_code_key(spec), sources) != sources:
            raise GaveUp("The model's source files were edited during the search. Restore them, and run it again")
        return job.with_spec(spec)

    def varies(self, key: str) -> bool:
        values = [_value(self.spec(each), key) for each in self.samples]
        return any(value != values[0] for value in values)

    def check(self, accept: Callable[[Params], object]) -> list[Params]:
        """Return settings that `accept` does not raise for, with each extreme value in one of them.

        A value is refused if it fails with whatever else is drawn. If only some combinations fail, their trials do.
        """
        found = [self._first_accepted(accept, iter(self._draws), "")]
        for key, values in self._space.extremes().items():
            for value in values:
                combinations = (each | {key: value} for each in (found[0], *self._draws))
                shown = f"{value:.6g}" if isinstance(value, float) else excerpt(value)
                found.append(self._first_accepted(accept, combinations, f"{key} cannot be {shown}. "))
        return found

    def check_metric(self, metric: str) -> None:
        for key in filter(self.varies, _IN_THE_LOSS if metric == "loss" else ()):
            raise InputError(
                f"{self._space.name}: {key} changes the loss, by which trials are compared. Choose another task.metric"
            )

    def check_one_graph(self, manifest: Manifest) -> None:
        """Refuse a graph whose `edge_type` array only some of the models would read. `manifest` is built without it."""
        if self._with_relations is None:
            return

        def stop(graph: Dimensions) -> NoReturn:
            raise _Measured(graph)

        try:
            with closing(self._with_relations.store_request().obtain(stop, lambda _: None)) as store:
                graph = store.manifest.dimensions
        except _Measured as measured:
            graph = measured.args[0]
        if graph.edge_types != manifest.dimensions.edge_types or graph.column_relations:
            raise InputError(
                f"{self._space.name}: only some of its models use the graph's edge_type, and {_ONE_GRAPH}. Search over "
                "the two kinds separately, or set graph.ignore: [edge_type]"
            )

    def _first_accepted(self, accept: Callable[[Params], object], tries: Iterator[Params], blame: str) -> Params:
        errors = []
        for params in tries:
            try:
                accept(params)
                return params
            except InputError as error:
                errors.append(error)
        raise InputError(f"{self._space.name}: {blame}{errors[0]}")

    def _refuse_if_fixed(self, key: str) -> None:
        for why in (why for fixed, why in _FIXED.items() if f"{key}.".startswith(f"{fixed}.")):
            raise InputError(f"{self._space.name}: {key} cannot vary, since {why}. Set it in the job instead")


def size_key(spec: JobSpec) -> str:
    """Return a hash of the settings that may change a job's memory."""
    values = spec.model_dump(include={"model", "training", "task"}, exclude=_SIZELESS)  # type: ignore[arg-type]
    values["model"]["dropout"] = bool(spec.model.dropout)
    return fingerprints.of_value(values, repr)


def _code_key(spec: JobSpec) -> str:
    """Return what decides which source files a job uses. Text among a model's arguments may name a module."""
    paths = spec.model.import_path, spec.task.loss, spec.training.optimizer.import_path
    return repr([*paths, list(texts_in(spec.model.args))])


def _overlap(one: str, other: str) -> bool:
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


def _value(spec: JobSpec, key: str) -> Any:
    value = spec.model_dump(by_alias=True)
    for name in key.split("."):
        value = value[name]
    return value
