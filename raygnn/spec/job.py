"""The job's schema. `docs/job-spec.md` describes every key."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from raygnn.spec.errors import counted
from raygnn.spec.fields import (
    Budget,
    Count,
    CountOrAuto,
    KeyProblem,
    Listed,
    Number,
    OutputPath,
    Seconds,
    Section,
    Seed,
    SizeOrAuto,
    Whole,
)
from raygnn.spec.graph import Graph

SPEC_VERSION = 1
_BUILT_IN_DEFAULTS = {"name": "sage", "hidden": 128, "dropout": 0.5, "heads": 1}
_Layers = Annotated[Count, Field(le=64)]


class Task(Section):
    name: Literal["node_classification"] = "node_classification"
    predict: Annotated[list[Literal["all", "train", "val", "test"]], Listed] = ["all"]
    inference: Literal["layerwise", "sampled"] = "layerwise"

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given


class Model(Section):
    """A built-in model by `name`, or the user's own by `import`."""

    name: Literal["sage", "gcn", "gat", "gin"] | None = None
    hidden: Count | None = None
    layers: _Layers | None = None
    dropout: Annotated[Number, Field(ge=0, lt=1)] | None = None
    heads: Count | None = None
    import_path: str | None = Field(None, alias="import")
    args: dict[str, Any] = {}

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        given = {"import" if ":" in given else "name": given} if isinstance(given, str) else given
        if isinstance(given, dict) and given.get("import") is None:
            return _BUILT_IN_DEFAULTS | {key: value for key, value in given.items() if value is not None}
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.import_path is not None:
            module, _, name = self.import_path.partition(":")
            if not (module and name) or module.startswith(".") or module.endswith(".py"):
                raise KeyProblem("import", f"write {self.import_path!r} as module:Name, like my.models:Net")
            for key in _BUILT_IN_DEFAULTS:
                if getattr(self, key) is not None:
                    raise KeyProblem(key, "is for built-in models. Your own model takes its settings in args")
        elif self.args:
            raise KeyProblem("args", "goes with import. A built-in model takes hidden, layers and dropout")
        elif self.heads != 1 and self.name != "gat":
            raise KeyProblem("heads", f"only gat has heads, and this model is {self.name}")
        elif self.hidden and self.heads and self.hidden % self.heads:
            raise KeyProblem("heads", f"must divide hidden, which is {self.hidden}")
        return self


class Training(Section):
    mode: Literal["sampled", "full_graph"] = "sampled"
    remote_neighbors: Literal["hybrid", "cache", "communicate"] = "hybrid"
    epochs: Count = 10
    batch_size: Count = 1024
    num_neighbors: list[Whole] | None = None
    eval_num_neighbors: list[Whole] | None = None
    shards: CountOrAuto = "auto"
    lr: Annotated[Number, Field(gt=0)] = 0.003
    weight_decay: Annotated[Number, Field(ge=0)] = 0
    patience: Count | None = None
    precision: Literal["fp32", "bf16"] = "fp32"

    @property
    def is_whole(self) -> bool:
        return self.mode == "full_graph"

    @field_validator("num_neighbors", "eval_num_neighbors")
    @classmethod
    def _check_fan_outs(cls, fan_outs: list[int] | None) -> list[int] | None:
        if fan_outs is not None and not (0 < len(fan_outs) <= 64 and all(-1 <= n < 2**31 for n in fan_outs)):
            raise ValueError("give one number per layer, as in [15, 10]; -1 takes every neighbour")
        return fan_outs


class Checkpointing(Section):
    every_s: Seconds = 60
    every_steps: Count | None = None
    keep: Count = 2


class Trainers(Section):
    min: Count = 1
    max: Count

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        return given if isinstance(given, dict | Section) else {"min": given, "max": given}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min > self.max:
            raise KeyProblem("min", f"is more than max, which is {self.max}")
        return self


class Placement(Section):
    """A Ray label selector for each role. Samplers share their trainer's node, so both selectors apply to it."""

    partitions: dict[str, str] = {}
    samplers: dict[str, str] = {}
    trainers: dict[str, str] = {}


class Resources(Section):
    trainers: Trainers | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    samplers: CountOrAuto = "auto"
    prefetch: CountOrAuto = "auto"
    memory_per_node: Budget | None = None
    device_memory: Budget | None = None
    feature_cache: SizeOrAuto = "auto"
    placement: Placement = Field(default_factory=Placement)
    local_dir: str | None = None
    wait_timeout_s: Annotated[Number, Field(ge=0)] = 600
    start_timeout_s: Seconds = 1800
    rendezvous_timeout_s: Seconds = 60
    step_timeout_s: Seconds = 600
    heartbeat_timeout_s: Annotated[Number, Field(ge=2)] = 10
    max_failures: Annotated[Whole, Field(ge=0)] = 5

    @field_validator("trainers", mode="before")
    @classmethod
    def _auto_trainers(cls, given: Any) -> Any:
        return None if given == "auto" else given

    @field_validator("local_dir")
    @classmethod
    def _check_local_dir(cls, folder: str | None) -> str | None:
        if folder is not None and not folder.startswith(("/", "~/")):
            raise ValueError("every node uses this folder, so give it from / or ~/")
        return folder


class JobSpec(Section):
    """A whole job. Its fields are the top-level keys of a job file."""

    version: Whole = SPEC_VERSION
    name: Annotated[str, Field(min_length=1, max_length=200)] = "raygnn"
    seed: Seed = 0
    graph: Graph
    task: Task = Field(default_factory=Task)
    model: Model = Field(default_factory=lambda: Model.model_validate({}))
    training: Training = Field(default_factory=Training)
    resources: Resources = Field(default_factory=Resources)
    checkpoints: Checkpointing = Field(default_factory=Checkpointing)
    output: OutputPath | None = None

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        version = given.get("version", SPEC_VERSION) if isinstance(given, dict) else SPEC_VERSION
        if str(version) != str(SPEC_VERSION):
            raise KeyProblem("version", f"this raygnn reads version {SPEC_VERSION}. Upgrade raygnn")
        return given

    @property
    def num_layers(self) -> int:
        listed = self.training.num_neighbors or self.training.eval_num_neighbors
        in_args = self.model.args.get("num_layers")
        return self.model.layers or (in_args if isinstance(in_args, int) else 0) or len(listed or ()) or 2

    @property
    def num_neighbors(self) -> list[int]:
        return self.training.num_neighbors or ([15, 10] + [5] * self.num_layers)[: self.num_layers]

    @property
    def eval_num_neighbors(self) -> list[int]:
        return self.training.eval_num_neighbors or self.num_neighbors

    def to_dict(self) -> dict[str, Any]:
        """Return the spec as plain values that load back to the same job."""
        return self.model_dump(mode="json", by_alias=True, fallback=repr)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in ("num_neighbors", "eval_num_neighbors"):
            fan_outs = getattr(self, key)
            if len(fan_outs) != self.num_layers:
                raise KeyProblem(
                    f"training.{key}",
                    f"{fan_outs} has {counted(len(fan_outs), 'fan-out')}, but the model has "
                    f"{counted(self.num_layers, 'layer')}. Give one per layer, or change model.layers",
                )
        if self.training.is_whole and self.task.inference == "sampled":
            raise KeyProblem("task.inference", "a full_graph job samples nothing. Remove this key")
        shards, trainers = self.training.shards, self.resources.trainers
        if shards != "auto" and trainers is not None and trainers.min > shards:
            raise KeyProblem(
                "training.shards",
                f"{trainers.min} trainers cannot share {counted(shards, 'shard')}. "
                "Raise it, or lower resources.trainers",
            )
        return self
