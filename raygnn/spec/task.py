"""The `task` section: what is predicted, and how that is judged."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from raygnn.spec.fields import Count, KeyProblem, Listed, Section, Whole
from raygnn.spec.tables import LabelTable, PairTable

_CLASSIFYING = ("node_classification", "edge_classification")
_ONLY_FOR = {
    "labels": ("node_classification", "node_regression"),
    "class_weights": _CLASSIFYING,
    "balance": _CLASSIFYING,
    "positive": _CLASSIFYING,
    "transform": ("node_regression", "edge_regression"),
    **dict.fromkeys(("negatives", "decoder", "rev_edge_types", "ranking", "k"), ("link_prediction",)),
}


def check_import_path(path: str, key: str, example: str) -> None:
    module, _, name = path.partition(":")
    if not (module and name) or module.startswith(".") or module.endswith(".py"):
        raise KeyProblem(key, f"write {path!r} as module:Name, like {example}")


class Negatives(Section):
    uniform: Annotated[Whole, Field(ge=0, le=10_000)] = 1
    in_shard: bool = False
    hard: PairTable | None = None
    hard_per_edge: Annotated[Count, Field(le=10_000)] = 1

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        return given if isinstance(given, dict | Section) else {"uniform": given}


class Task(Section):
    name: Literal[
        "node_classification", "node_regression", "edge_classification", "edge_regression", "link_prediction"
    ] = "node_classification"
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
    decoder: Literal["dot", "distmult"] = "dot"
    rev_edge_types: Annotated[list[str], Listed] | None = None
    ranking: bool = True
    k: Annotated[list[Count], Listed] = [10]

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @property
    def on_edges(self) -> bool:
        return not self.name.startswith("node")

    @property
    def is_link(self) -> bool:
        return self.name == "link_prediction"

    @property
    def is_regression(self) -> bool:
        return self.name.endswith("regression")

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
        for key, names in _ONLY_FOR.items():
            default = Task.model_fields[key].get_default(call_default_factory=True)
            if self.name not in names and getattr(self, key) != default:
                raise KeyProblem(key, f"is for {' and '.join(names)}, and this task is {self.name}. Remove it")
        if "embeddings" in self.predict and not self.on_edges:
            raise KeyProblem("predict", "a task on nodes gets its embeddings from raygnn predict --embeddings")
        if self.loss is not None and not (self.is_link and self.loss in ("bce", "softmax")):
            check_import_path(self.loss, "loss", "my.losses:focal" + ", or choose bce or softmax" * self.is_link)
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
