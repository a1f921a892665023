"""`training.optimizer` and `training.lr_schedule`. torch's optimisers are described here, so checks need no torch."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError, field_validator, model_validator

from raygnn.spec.errors import alternatives, excerpt, suggest
from raygnn.spec.fields import Count, KeyProblem, Number, Section, Share, Whole
from raygnn.spec.task import check_import_path

_Finite = Annotated[Number, Field(allow_inf_nan=False)]
_AtLeastZero = Annotated[_Finite, Field(ge=0)]
_AboveZero = Annotated[_Finite, Field(gt=0)]
_Decay = Annotated[_Finite, Field(ge=0, lt=1)]
_ADAM = {"betas": tuple[_Decay, _Decay], "eps": _AboveZero}


@dataclass(frozen=True)
class OptimizerDescription:
    """One of `torch.optim`'s optimisers."""

    torch_name: str
    moments: int
    """How many arrays of the weights' size its state has, at most, with its default arguments."""
    args: Mapping[str, Any]
    """The type of each argument that a job may give."""
    more_moments: tuple[str, ...] = ()
    """The arguments that add one such array, unless they are false or 0."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Where raygnn's differ from torch's."""
    has_weight_decay: bool = True
    follows_rate: bool = True
    """Whether it reads the learning rate at every step."""
    for_other_shapes: str | None = None
    """If it takes only matrices: the optimiser of all other weights."""


OPTIMIZERS = {
    "adam": OptimizerDescription(
        "Adam", 2, _ADAM | {"amsgrad": bool, "decoupled_weight_decay": bool}, ("amsgrad",), {"fused": True}
    ),
    "adamw": OptimizerDescription("AdamW", 2, _ADAM | {"amsgrad": bool}, ("amsgrad",), {"fused": True}),
    "sgd": OptimizerDescription("SGD", 0, {"momentum": _Decay, "dampening": _Decay, "nesterov": bool}, ("momentum",)),
    "rmsprop": OptimizerDescription(
        "RMSprop",
        1,
        {"alpha": _Decay, "eps": _AboveZero, "momentum": _Decay, "centered": bool},
        ("momentum", "centered"),
    ),
    "adagrad": OptimizerDescription(
        "Adagrad", 1, {"lr_decay": _AtLeastZero, "initial_accumulator_value": _AtLeastZero, "eps": _AboveZero}
    ),
    "adadelta": OptimizerDescription("Adadelta", 2, {"rho": _Decay, "eps": _AboveZero}),
    "adafactor": OptimizerDescription(
        "Adafactor",
        1,
        {
            "beta2_decay": Annotated[_Finite, Field(le=0)],
            "eps": tuple[_AtLeastZero | None, _AtLeastZero],
            "d": Annotated[_Finite, Field(ge=1)],
        },
    ),
    "adamax": OptimizerDescription("Adamax", 2, _ADAM),
    "nadam": OptimizerDescription("NAdam", 2, _ADAM | {"momentum_decay": _AtLeastZero, "decoupled_weight_decay": bool}),
    "radam": OptimizerDescription("RAdam", 2, _ADAM | {"decoupled_weight_decay": bool}),
    "asgd": OptimizerDescription("ASGD", 1, {"lambd": _AtLeastZero, "alpha": _AtLeastZero, "t0": _AtLeastZero}),
    "rprop": OptimizerDescription(
        "Rprop",
        2,
        {
            "etas": tuple[Annotated[_Finite, Field(gt=0, lt=1)], Annotated[_Finite, Field(gt=1)]],
            "step_sizes": tuple[_AboveZero, _AboveZero],
        },
        has_weight_decay=False,
        follows_rate=False,
    ),
    "muon": OptimizerDescription(
        "Muon",
        2,
        {
            "momentum": _Decay,
            "nesterov": bool,
            "ns_coefficients": tuple[_Finite, _Finite, _Finite],
            "eps": _AboveZero,
            "ns_steps": Annotated[Whole, Field(ge=1, lt=100)],
            "adjust_lr_fn": Literal["original", "match_rms_adamw"],
        },
        defaults={"adjust_lr_fn": "match_rms_adamw"},
        for_other_shapes="adamw",
    ),
}
_REFUSED = {
    "lbfgs": "LBFGS needs a closure that computes the loss again, and a step here computes it once. Choose adam",
    "sparseadam": "SparseAdam takes only sparse gradients, and the weights' are dense. Choose adam. Learned "
    "embeddings use sparse Adam already",
}
_ELSEWHERE = {"lr": "training.lr", "weight_decay": "training.weight_decay"}
_NOT_THE_JOBS = ("params", "maximize", "foreach", "fused", "capturable", "differentiable")
_OWN_MOMENTS = 3  # The state of a user's optimiser is assumed to be no larger than this.
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?|true|false")


class Optimizer(Section):
    """`training.optimizer`: one of torch's by `name`, or the user's own by `import`, and its arguments."""

    name: str | None = "adam"
    import_path: str | None = Field(None, alias="import")
    args: dict[str, Any] = {}

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        given = {"import" if ":" in given else "name": given} if isinstance(given, str) else given
        return {"name": None} | given if isinstance(given, dict) and given.get("import") else given

    @property
    def description(self) -> OptimizerDescription | None:
        """None for the user's own."""
        return None if self.name is None else OPTIMIZERS[self.name]

    @property
    def is_default(self) -> bool:
        return self.name == "adam" and not self.args

    @property
    def moments(self) -> int:
        """How many arrays of the weights' size the optimiser's state has, at most."""
        if (known := self.description) is None:
            return _OWN_MOMENTS
        return known.moments + sum(bool(self.args.get(each)) for each in known.more_moments)

    @property
    def temporaries(self) -> int:
        """How many more such arrays a step may allocate. A fused kernel needs none."""
        return 0 if self.description and self.description.defaults.get("fused") else 2

    @field_validator("name")
    @classmethod
    def _check_name(cls, given: str | None) -> str | None:
        name = given and re.sub(r"^torch\.optim\.|[-_]", "", given.lower())
        if name is not None and name not in OPTIMIZERS:
            raise ValueError(_REFUSED.get(name) or f"{given!r} is not known. {suggest(name, OPTIMIZERS)}")
        return name

    @field_validator("args", mode="before")
    @classmethod
    def _read_numbers(cls, given: Any) -> Any:
        try:
            json.dumps(given, allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError("give only finite numbers, text, booleans and lists") from None
        return {key: _as_number(value) for key, value in given.items()} if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.import_path is not None:
            check_import_path(self.import_path, "import", "my.optim:Lion")
        if (self.name is None) == (self.import_path is None):
            raise KeyProblem("name", "give either a name or an import" + ", and remove the other" * bool(self.name))
        for key in self.args.keys() & _ELSEWHERE.keys():
            raise KeyProblem(f"args.{key}", f"is a key of its own. Set {_ELSEWHERE[key]}")
        if (known := self.description) is not None:
            self.args.update({key: _checked(known, key, value) for key, value in self.args.items()})
        has_plain_momentum = self.args.get("momentum") and not self.args.get("dampening")
        if self.name == "sgd" and self.args.get("nesterov") and not has_plain_momentum:
            raise KeyProblem("args.nesterov", "needs a momentum, such as 0.9, and no dampening")
        return self


def _as_number(value: Any) -> Any:
    """Convert text that reads as a number or a boolean, which is how an environment variable arrives."""
    if isinstance(value, list):
        return list(map(_as_number, value))
    return json.loads(value) if isinstance(value, str) and _NUMBER.fullmatch(value) else value


def _checked(known: OptimizerDescription, key: str, value: Any) -> Any:
    """Return the value of one of a torch optimiser's arguments, as its type."""
    if key in _NOT_THE_JOBS:
        raise KeyProblem(f"args.{key}", "is set by raygnn. Remove it")
    if key not in known.args:
        raise KeyProblem(f"args.{key}", f"{known.torch_name} has no such argument. It takes {alternatives(known.args)}")
    try:
        value = TypeAdapter(known.args[key]).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] in ("missing", "too_long", "tuple_type"):
            problem = f"should be a list of {len(known.args[key].__args__)} numbers"
        else:
            problem = first["msg"].split(", unable to")[0].removeprefix("Input ").removeprefix("Value error, ")
            problem = f"item {int(first['loc'][0]) + 1} {problem}" if first["loc"] else problem
        raise KeyProblem(f"args.{key}", f"{problem}, and is {excerpt(value)}") from None
    return list(value) if isinstance(value, tuple) else value


class LrSchedule(Section):
    """`training.lr_schedule`: how the learning rate falls. After `epochs` epochs it has been multiplied by `factor`."""

    name: Literal["constant", "cosine", "linear", "step"] = "constant"
    epochs: Count | None = None
    factor: Share | None = None

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @property
    def ends(self) -> bool:
        """Whether the rate stays where it is after `epochs` epochs, instead of falling again."""
        return self.name in ("cosine", "linear")

    def resolved(self, epochs: int) -> tuple[int, float]:
        """Return `epochs` and `factor`, with their defaults for a job of this many epochs."""
        length, factor = (epochs, 0.0) if self.ends else (-(-epochs // 3), 0.1)
        return self.epochs or length, factor if self.factor is None else self.factor

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in ("epochs", "factor"):
            if self.name == "constant" and getattr(self, key) is not None:
                raise KeyProblem(key, "is for a rate that falls. Set the schedule's name to cosine, linear or step")
        if self.name == "step" and self.factor == 0:
            raise KeyProblem("factor", "0 would end the learning at the first drop. Raise it")
        return self
