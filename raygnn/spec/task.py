"""The `task` section of a job, and the registry of tasks.

`TASKS` describes each task as far as the spec, the readers and the store builder need to know it. They lie below
`raygnn.tasks`, which has the rest: the loss, the metrics, the baseline and the columns of the predictions.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator
from pydantic_core import PydanticKnownError

from raygnn.spec.errors import alternatives
from raygnn.spec.fields import Count, KeyProblem, Listed, Number, Section, Whole
from raygnn.spec.tables import LabelTable, PairTable

LabelType = Literal["class", "multilabel", "number", "link"]
"""The kinds of label that a store can hold. A new task can use any of them without a change to the store."""
LABEL_TYPES: dict[LabelType, str] = {
    "class": "one class for each row",
    "multilabel": "several labels for each row",
    "number": "numbers as labels",
    "link": "links without labels",
}


@dataclass(frozen=True)
class TaskDescription:
    """One entry of the registry of tasks."""

    implementations: Mapping[LabelType, str]
    """A subclass of `raygnn.tasks.base.BaseTask`, as `module:Class`, for each type of label that the task takes.

    Only `class` and `multilabel` can be listed together. The input then decides which of the two it is.
    """
    on_edges: bool = False
    """Whether the seeds, and so the labels, are edges rather than nodes."""
    keys: tuple[str, ...] = ()
    """The keys of the `task` section that only some tasks accept. A key that no task lists is accepted by all."""
    losses: tuple[str, ...] = ()
    """The built-in losses that `task.loss` can name, if there is a choice."""

    @property
    def seed_noun(self) -> str:
        """What messages call one seed."""
        return "link" if "link" in self.implementations else "edge" if self.on_edges else "node"


_CLASSIFICATION: dict[LabelType, str] = {
    "class": "raygnn.tasks.classification:Classification",
    "multilabel": "raygnn.tasks.multilabel:MultiLabel",
}
_CLASS_KEYS = ("class_weights", "balance", "positive")
_REGRESSION: dict[LabelType, str] = {"number": "raygnn.tasks.regression:Regression"}

TASKS = {
    "node_classification": TaskDescription(_CLASSIFICATION, keys=("labels", *_CLASS_KEYS)),
    "node_regression": TaskDescription(_REGRESSION, keys=("labels", "transform")),
    "edge_classification": TaskDescription(_CLASSIFICATION, on_edges=True, keys=_CLASS_KEYS),
    "edge_regression": TaskDescription(_REGRESSION, on_edges=True, keys=("transform",)),
    "link_prediction": TaskDescription(
        {"link": "raygnn.tasks.link_prediction:LinkPrediction"},
        on_edges=True,
        keys=(
            "negatives",
            "decoder",
            "temperature",
            "rev_edge_types",
            "ranking",
            "rank",
            "k",
            "history",
            "pair_history",
        ),
        losses=("bce", "softmax", "bpr"),
    ),
}
"""Every value of `task.name`. Add new tasks at the end: `first_task_for` depends on the order."""


def first_task_for(label_type: LabelType, *, on_edges: bool) -> str:
    """Return the standard task for a type of label. A store records its labels, and not the name of a task."""
    return next(
        name for name, each in TASKS.items() if each.on_edges == on_edges and label_type in each.implementations
    )


def _registered(name: Any) -> Any:
    """Refuse a name that is not in `TASKS`, with the error that pydantic gives for a `Literal`."""
    if not (isinstance(name, str) and name in TASKS):
        raise PydanticKnownError("literal_error", {"expected": ", ".join(map(repr, TASKS))})
    return name


def _list_names(schema: dict[str, Any]) -> None:
    schema["enum"] = list(TASKS)


def check_import_path(path: str, key: str, example: str) -> None:
    """Refuse a value of `key` that is not of the form `module:Name`."""
    module, _, name = path.partition(":")
    if not (module and name) or module.startswith(".") or module.endswith(".py"):
        raise KeyProblem(key, f"write {path!r} as module:Name, like {example}")


class Negatives(Section):
    """`task.negatives`: the non-edges that each link is trained against. A number alone stands for `uniform`."""

    uniform: Annotated[Whole, Field(ge=0, le=10_000)] = 1
    shared: Annotated[Whole, Field(ge=0, le=65_536)] = 0
    group: Annotated[Count, Field(le=65_536)] = 256
    in_shard: bool = False
    hard: PairTable | None = None
    hard_per_edge: Annotated[Count, Field(le=10_000)] = 1

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        if isinstance(given, dict) and str(given.get("shared") or 0) != "0":
            return {"uniform": 0} | given
        return given if isinstance(given, dict | Section) else {"uniform": given}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.shared and self.group != Negatives.model_fields["group"].default:
            raise KeyProblem("group", "is the number of links that share negatives. Set shared too, or remove it")
        return self


class Task(Section):
    """The `task` section: what is predicted, with which loss, and by which metrics. A name alone stands for `name`."""

    name: Annotated[str, BeforeValidator(_registered), Field(json_schema_extra=_list_names)] = "node_classification"
    target: str | None = None
    labels: LabelTable | None = None
    predict: Annotated[list[Literal["all", "train", "val", "test", "embeddings"]], Listed] = ["all"]
    inference: Literal["auto", "layerwise", "sampled"] = "auto"
    positive: bool | int | str | None = None
    metric: Annotated[list[str], Listed] = []
    minimize: bool = False
    loss: str | None = None
    class_weights: Literal["balanced"] | dict[str, float] | None = None
    balance: bool = False
    transform: Literal["log", "log1p"] | None = None
    negatives: Negatives = Field(default_factory=Negatives)
    decoder: Literal["dot", "cosine", "distmult", "transe", "complex"] = "dot"
    temperature: Annotated[Number, Field(ge=1e-4, le=1e4)] = 0.1
    rev_edge_types: Annotated[list[str], Listed] | None = None
    ranking: bool = True
    rank: Literal["targets", "both"] = "targets"
    history: Literal["train", "all"] = "train"
    pair_history: Annotated[Whole, Field(ge=0, le=10_000)] = 0
    k: Annotated[list[Count], Listed] = [10]

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @property
    def description(self) -> TaskDescription:
        return TASKS[self.name]

    @property
    def on_edges(self) -> bool:
        """Whether the seeds are edges rather than nodes."""
        return self.description.on_edges

    @property
    def holds_out_edges(self) -> bool:
        """Whether the edges themselves are predicted, so that those of `val` and `test` are taken out of the graph."""
        return self.takes("link")

    @property
    def has_labels(self) -> bool:
        """Whether labels are read from the input."""
        return not self.takes("link")

    @property
    def has_numeric_labels(self) -> bool:
        """Whether labels are read as numbers, rather than as the names of classes."""
        return self.takes("number")

    def nodes_for(self, seeds: int) -> int:
        """Return how many nodes' outputs a shard of this many training seeds needs, leaving out hard negatives."""
        if not self.accepts("negatives"):
            return seeds * (1 + self.on_edges)
        negatives = self.negatives
        drawn = seeds * negatives.uniform + -(-seeds // negatives.group) * negatives.shared
        return 2 * seeds + drawn * (1 + (self.rank == "both"))

    def takes(self, label_type: LabelType) -> bool:
        return label_type in self.description.implementations

    def accepts(self, key: str) -> bool:
        """Tell whether this task has one of the keys that only some tasks have."""
        return key in self.description.keys

    @field_validator("target", mode="before")
    @classmethod
    def _join_triple(cls, given: Any) -> Any:
        return "__".join(map(str, given)) if isinstance(given, list) else given

    @field_validator("class_weights", mode="before")
    @classmethod
    def _check_weights(cls, given: Any) -> Any:
        if given is None or given == "balanced":
            return given
        if not isinstance(given, dict) or not all(_is_weight(weight) for weight in given.values()):
            raise ValueError("give balanced, or a weight from 0 up for some of the classes, as in {fraud: 20}")
        return {str(name): weight for name, weight in given.items()}

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in dict.fromkeys(key for each in TASKS.values() for key in each.keys):
            default = Task.model_fields[key].get_default(call_default_factory=True)
            if not self.accepts(key) and getattr(self, key) != default:
                names = " and ".join(name for name, each in TASKS.items() if key in each.keys)
                raise KeyProblem(key, f"is for {names}, and this task is {self.name}. Remove it")
        if "embeddings" in self.predict and not self.on_edges:
            raise KeyProblem("predict", "a task on nodes gets its embeddings from raygnn predict --embeddings")
        if self.loss is not None and self.loss not in (losses := self.description.losses):
            choices = f", or choose {alternatives(losses)}" if losses else ""
            check_import_path(self.loss, "loss", f"my.losses:focal{choices}")
        if self.decoder != "cosine" and self.temperature != Task.model_fields["temperature"].default:
            raise KeyProblem("temperature", f"is for the cosine decoder, and this one is {self.decoder}. Remove it")
        if self.pair_history and self.rank == "both":
            raise KeyProblem("pair_history", "reads a source's edges, so sources cannot be ranked. Remove it or rank")
        if self.pair_history and self.decoder == "transe":
            raise KeyProblem("pair_history", "adds to a product, and transe is a distance. Choose another decoder")
        if self.loss is not None and self.class_weights is not None:
            raise KeyProblem("class_weights", "is for the built-in loss. Weigh the classes inside your own")
        if self.balance and self.class_weights == "balanced":
            raise KeyProblem("balance", "with balanced class_weights it would correct twice. Keep one of the two")
        for metric in (each for each in self.metric if ":" in each):
            check_import_path(metric, "metric", "my.metrics:lift")
        if self.minimize and ":" not in "".join(self.metric[:1]):
            raise KeyProblem("minimize", "is for a metric of your own. The built-in ones know their direction")
        return self


def _is_weight(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < float("inf")
