"""The job's schema. `docs/reference/job-spec.md` describes every key."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from raygnn.spec.errors import counted
from raygnn.spec.fields import (
    AtMost,
    Budget,
    Count,
    CountOrAuto,
    KeyProblem,
    Listed,
    Number,
    OutputPath,
    Positive,
    Seconds,
    Section,
    Seed,
    SizeOrAuto,
    Whole,
    local_path,
)
from raygnn.spec.graph import Graph
from raygnn.spec.model import NO_MESSAGES, Model
from raygnn.spec.optimizer import LrSchedule, Optimizer
from raygnn.spec.registry import SAMPLERS, look_up
from raygnn.spec.search import Tune
from raygnn.spec.task import Task, check_import_path

SPEC_VERSION = 1
MOST_TRAINERS, MOST_SAMPLERS = 4096, 256

FanOuts = list[int] | dict[str, list[int]]
"""The number of neighbours to sample at each hop, as PyG's `num_neighbors`: one list, or a list for each edge type."""
_TrainerCount = Annotated[Positive, AtMost(MOST_TRAINERS)]
_TIMEOUT = AtMost(10**9)  # 31 years. The system's clocks overflow not far beyond it.
if TYPE_CHECKING:
    _SamplerName = str
else:
    _SamplerName = Literal[*SAMPLERS]


class Training(Section):
    """The `training` section: the mode, batches, neighbour sampling and optimiser settings."""

    mode: Literal["sampled", "full_graph"] = "sampled"
    remote_neighbors: Literal["hybrid", "cache", "communicate"] = "hybrid"
    init_from: OutputPath | None = None
    epochs: Count = 10
    batch_size: Count = 1024
    num_neighbors: FanOuts | None = None
    eval_num_neighbors: FanOuts | None = None
    sampling: _SamplerName = "auto"
    hub_degree: Annotated[Whole, Field(ge=-1, lt=2**31)] = 512
    stored_sum: bool = True
    shards: Annotated[CountOrAuto, AtMost(MOST_TRAINERS)] = "auto"
    shard_by: Literal["auto", "partition", "random"] = "auto"
    optimizer: Optimizer = Field(default_factory=lambda: Optimizer.model_validate({}))
    lr: Annotated[Number, Field(gt=0)] = 0.003
    embedding_lr: Annotated[Number, Field(gt=0)] | None = None
    weight_decay: Annotated[Number, Field(ge=0)] = 0
    embedding_weight_decay: Annotated[Number, Field(ge=0)] = 0
    lr_schedule: LrSchedule = Field(default_factory=LrSchedule)
    warmup_steps: Annotated[Whole, Field(ge=0, lt=2**31)] = 0
    clip_grad_norm: Annotated[Number, Field(gt=0)] | None = None
    patience: Count | None = None
    precision: Literal["fp32", "tf32", "bf16"] = "fp32"

    @property
    def is_full_graph(self) -> bool:
        return self.mode == "full_graph"

    @property
    def obstacle_to_device(self) -> str | None:
        """The setting that rules out sampling on a device whatever the graph, as a clause to follow "since"."""
        if self.is_full_graph:
            return "training.mode is full_graph"
        sampler = look_up(SAMPLERS, self.sampling)
        return (
            None if sampler.runs_on_device or not sampler.requires_column else f"training.sampling is {self.sampling}"
        )

    @property
    def hops(self) -> int:
        """The number of hops that the fan-outs give, or 0 if the job sets no fan-outs."""
        return max(map(len, _lists(self.num_neighbors or self.eval_num_neighbors or [])))

    @field_validator("num_neighbors", "eval_num_neighbors", mode="before")
    @classmethod
    def _check_fan_outs(cls, given: Any) -> Any:
        def is_count(value: Any) -> bool:
            return str(value) == "-1" or (str(value).isdigit() and int(value) < 2**31)

        for hops in () if given is None else _lists(given or None):
            if not (isinstance(hops, list) and 0 < len(hops) <= 64 and all(map(is_count, hops))):
                raise ValueError(
                    "give one number per layer, as in [15, 10], or such a list for each edge type; -1 takes every "
                    "neighbour"
                )
        if isinstance(given, dict):
            return {"__".join(name) if isinstance(name, tuple) else str(name): hops for name, hops in given.items()}
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        known, schedule = self.optimizer.description, self.lr_schedule
        if known and self.weight_decay and not known.has_weight_decay:
            raise KeyProblem("weight_decay", f"{known.torch_name} has none. Remove it")
        for key, is_given in (("lr_schedule", schedule.name != "constant"), ("warmup_steps", self.warmup_steps)):
            if known and is_given and not known.follows_rate:
                raise KeyProblem(key, f"{known.torch_name} reads the learning rate only at its first step. Remove it")
        length, factor = schedule.resolved(self.epochs)
        if schedule.ends and length < self.epochs and factor == 0:
            raise KeyProblem(
                "lr_schedule.epochs",
                f"the learning rate would be 0 after {length} of the {self.epochs} epochs. Raise it, or set "
                "training.lr_schedule.factor above 0",
            )
        return self


def _lists(fan_outs: Any) -> list[Any]:
    return list(fan_outs.values()) if isinstance(fan_outs, dict) else [fan_outs]


class Checkpointing(Section):
    """The `checkpoints` section: how often to save a checkpoint, and how many to keep."""

    every_s: Seconds = 60
    every_steps: Count | None = None
    keep: Count = 2


class NamedCallback(Section):
    """An item of `callbacks`: the user's class or function by `import`, and its arguments."""

    import_path: str = Field(alias="import")
    args: dict[str, Any] = {}

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        return {"import": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_import_path(self.import_path, "import", "my.hooks:Logger")
        return self


class Trainers(Section):
    """`resources.trainers`: the range within which the number of trainers may vary. One number sets both ends."""

    min: _TrainerCount = 1
    max: _TrainerCount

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
    """The `resources` section: the executor, workers, devices, memory budgets and timeouts."""

    executor: Literal["ray", "local"] = "ray"
    trainers: Trainers | None = None
    cpus_per_trainer: Annotated[CountOrAuto, AtMost(4096)] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    graph_on: Literal["auto", "device", "host"] = "auto"
    samplers: Annotated[CountOrAuto, AtMost(MOST_SAMPLERS)] = "auto"
    prefetch: Annotated[CountOrAuto, AtMost(4096)] = "auto"
    memory_per_node: Budget | None = None
    device_memory: Budget | None = None
    feature_cache: SizeOrAuto = "auto"
    placement: Placement = Field(default_factory=Placement)
    local_dir: str | None = None
    wait_timeout_s: Annotated[Number, Field(ge=0), _TIMEOUT] = 600
    start_timeout_s: Annotated[Seconds, _TIMEOUT] = 1800
    rendezvous_timeout_s: Annotated[Seconds, _TIMEOUT] = 60
    step_timeout_s: Annotated[Seconds, _TIMEOUT] = 600
    heartbeat_timeout_s: Annotated[Number, Field(ge=2), _TIMEOUT] = 10
    max_failures: Annotated[Whole, Field(ge=0)] = 5

    @property
    def limits_queueing(self) -> bool:
        """Whether `wait_timeout_s` also limits a wait for other raygnn jobs, as it does if the user has set it."""
        return "wait_timeout_s" in self.model_fields_set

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
    callbacks: Annotated[list[NamedCallback], Listed] = []
    tensorboard: Annotated[Path, BeforeValidator(lambda given: local_path(given, Path.cwd()))] | None = None
    tune: Tune | None = None
    output: OutputPath | None = None

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        version = given.get("version", SPEC_VERSION) if isinstance(given, dict) else SPEC_VERSION
        if str(version) != str(SPEC_VERSION):
            raise KeyProblem("version", f"this raygnn reads version {SPEC_VERSION}. Upgrade raygnn")
        return given

    @field_validator("callbacks", mode="before")
    @classmethod
    def _no_callbacks(cls, given: Any) -> Any:
        return [] if given is None else given

    @property
    def num_layers(self) -> int:
        """The model's depth: `model.layers`, or else the number of fan-outs, `model.args.num_layers`, or 2."""
        in_args = self.model.args.get("num_layers")
        if self.model.layers is not None:
            return self.model.layers
        return self.training.hops or (in_args if isinstance(in_args, int) else 0) or 2

    @property
    def num_neighbors(self) -> FanOuts:
        return self._with_default(self.training.num_neighbors)

    @property
    def eval_num_neighbors(self) -> FanOuts:
        return self._with_default(self.training.eval_num_neighbors or self.training.num_neighbors)

    def _with_default(self, given: FanOuts | None) -> FanOuts:
        default = ([15, 10] + [5] * self.num_layers)[: self.num_layers]
        return {"default": default} | given if isinstance(given, dict) else given or default

    def to_dict(self) -> dict[str, Any]:
        """Return the spec as plain values that load back to the same job."""
        unset = None if self.resources.limits_queueing else {"resources": {"wait_timeout_s"}}
        return self.model_dump(mode="json", by_alias=True, fallback=repr, exclude=unset)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_layers == 0:
            self._check_without_layers()
        for key in ("num_neighbors", "eval_num_neighbors"):
            for fan_outs in (each for each in _lists(getattr(self, key)) if len(each) != self.num_layers):
                raise KeyProblem(
                    f"training.{key}",
                    f"{fan_outs} has {counted(len(fan_outs), 'fan-out')}, but the model has "
                    f"{counted(self.num_layers, 'layer')}. Give one per layer, or change model.layers",
                )
        if self.training.is_full_graph and self.task.inference == "sampled":
            raise KeyProblem("task.inference", "a full_graph job samples nothing. Remove this key")
        if self.training.is_full_graph and self.task.balance:
            raise KeyProblem("training.mode", "task.balance needs sampled training. Remove this key")
        if self.training.is_full_graph and self.task.negatives.in_shard:
            raise KeyProblem("task.negatives.in_shard", "a full_graph job has no shards. Set negatives.shared instead")
        if self.resources.graph_on == "device" and (obstacle := self.training.obstacle_to_device):
            raise KeyProblem(
                "resources.graph_on", f"device is for uniform and labor sampling, and {obstacle}. Set it to auto"
            )
        graph, task = self.graph, self.task
        for key, is_unused in (
            ("task.labels", task.labels is not None and not (graph.has_tables or graph.store)),
            ("task.negatives.hard", task.negatives.hard is not None and not graph.has_tables),
            ("graph.ignore", graph.store and graph.ignore and task.labels is None),
            ("graph.withhold", graph.store and not graph.withhold and task.labels is None),
        ):
            if is_unused:
                problem = "was fixed when the store was written" if graph.store else "needs a graph of tables"
                raise KeyProblem(key, f"{problem}. Remove it")
        if task.labels and task.labels.query and not graph.database:
            raise KeyProblem("task.labels.query", "reads the tables of graph.database. Give that, or a path instead")
        if graph.database and task.on_edges and task.has_labels:
            raise KeyProblem(
                "task.name", "a database's labels are on its rows, which are nodes. Choose a task on nodes"
            )
        if self.graph.split and self.graph.split.table and (self.task.on_edges or self.task.labels):
            raise KeyProblem("graph.split.table", "is for labels in a node table. Put the column beside the labels")
        if self.graph.keep_partitions and self.training.init_from is None:
            raise KeyProblem("graph.keep_partitions", "keeps those of training.init_from, which is not given")
        if self.training.init_from is not None and self.training.init_from == self.output:
            raise KeyProblem("training.init_from", "is this run's own output. Give each run a folder of its own")
        shards, trainers = self.training.shards, self.resources.trainers
        if shards != "auto" and trainers is not None and trainers.min > shards:
            raise KeyProblem(
                "training.shards",
                f"{trainers.min} trainers cannot share {counted(shards, 'shard')}. "
                "Raise it, or lower resources.trainers",
            )
        return self

    def _check_without_layers(self) -> None:
        training = self.training
        for key, is_given in (
            ("training.num_neighbors", training.num_neighbors is not None),
            ("training.eval_num_neighbors", training.eval_num_neighbors is not None),
            ("training.sampling", training.sampling not in ("auto", "uniform")),
            ("training.mode", training.is_full_graph),
            ("task.inference", self.task.inference == "layerwise"),
            ("resources.graph_on", self.resources.graph_on == "device"),
        ):
            if is_given:
                raise KeyProblem(key, NO_MESSAGES)
