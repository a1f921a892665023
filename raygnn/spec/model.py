"""The `model` section of a job."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from raygnn.spec.errors import alternatives
from raygnn.spec.fields import (
    AtMost,
    KeyProblem,
    Number,
    Positive,
    Section,
    Whole,
)
from raygnn.spec.registry import MODELS, look_up
from raygnn.spec.task import check_import_path

BUILT_IN_DEFAULTS: dict[str, Any] = {"name": "sage", "hidden": 128, "dropout": 0.5, "heads": 1}
NORMS = ("none", "layer")
DEFAULT_WIDTH = 64  # The width of learned embeddings, and of a user's module's output in a task on edges.
NO_MESSAGES = "is for message passing, and model.layers is 0. Remove it"
_MOST_WIDTH, _MOST_OWN_LAYERS = 2**16, 1024

_Layers = Annotated[Whole, Field(ge=0), AtMost(64)]
_Width = Annotated[Positive, AtMost(_MOST_WIDTH)]
if TYPE_CHECKING:
    _ModelName = str
    _Norm = str
else:
    _ModelName, _Norm = Literal[*MODELS], Literal[*NORMS]


class Model(Section):
    """The `model` section: a built-in model by `name`, or the user's own by `import`."""

    name: _ModelName | None = None
    hidden: _Width | None = None
    layers: _Layers | None = None
    dropout: Annotated[Number, Field(ge=0, lt=1)] | None = None
    heads: _Width | None = None
    bases: Annotated[Positive, AtMost(4096)] | None = None
    norm: _Norm = "none"
    residual: bool = False
    edge_weight: bool = True
    edge_age: bool = False
    trim: bool = True
    embeddings: int | dict[str, int] | None = None
    import_path: str | None = Field(None, alias="import")
    args: dict[str, Any] = {}

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        given = {"import" if ":" in given else "name": given} if isinstance(given, str) else given
        if isinstance(given, dict) and given.get("import") is None:
            # These defaults then depend on the nodes' features and learned embeddings: see `models.config`.
            left_open = ("hidden", "dropout") * _may_output_embeddings(given.get("name"), given.get("layers"))
            defaults = {key: value for key, value in BUILT_IN_DEFAULTS.items() if key not in left_open}
            return defaults | {key: value for key, value in given.items() if value is not None}
        return given

    @property
    def between_layers(self) -> dict[str, Any]:
        """`norm` and `residual`, each only if it is switched on."""
        return {key: value for key in ("norm", "residual") if (value := getattr(self, key)) not in ("none", False)}

    def learned_width(self, node_type: str, features: int) -> int:
        """Return the width of a node type's learned embeddings, or 0 if it has none. `features` is its input width."""
        default = self.hidden if self.hidden and _may_output_embeddings(self.name, self.layers) else DEFAULT_WIDTH
        if isinstance(self.embeddings, dict):
            return self.embeddings.get(node_type, 0 if features else default)
        return 0 if features else default if self.embeddings is None else self.embeddings

    @field_validator("norm", mode="before")
    @classmethod
    def _refuse_batch_norm(cls, given: Any) -> Any:
        if str(given).lower().startswith("batch"):
            raise ValueError(
                "batch norm takes its statistics from the nodes that a shard happens to sample, so training would "
                "depend on the shards and differ from training on the whole graph. Set it to layer, or use batch norm "
                "in a model of your own, with model.import"
            )
        return given

    @field_validator("embeddings", mode="before")
    @classmethod
    def _check_widths(cls, given: Any) -> Any:
        widths = given.values() if isinstance(given, dict) else [] if given is None else [given]
        if not all(str(width).isdigit() and int(width) <= _MOST_WIDTH for width in widths):
            raise ValueError("give a width from 0 to 65,536, or one for each of some node types, as in {user: 32}")
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.bases is not None and self.name not in (models := _models_with("bases")):
            raise KeyProblem("bases", f"only {alternatives(models)} has bases. Remove it")
        if self.import_path is not None:
            check_import_path(self.import_path, "import", "my.models:Net")
            if isinstance(layers := self.args.get("num_layers"), int) and layers > _MOST_OWN_LAYERS:
                raise KeyProblem("args.num_layers", f"may be {_MOST_OWN_LAYERS:,} at most. Lower it")
            for key in [*BUILT_IN_DEFAULTS, *self.between_layers]:
                if getattr(self, key) is not None:
                    raise KeyProblem(key, "is for built-in models. Your own model takes its settings in args")
        elif self.args:
            raise KeyProblem("args", "goes with import. A built-in model takes hidden, layers and dropout")
        elif self.heads != 1 and self.name not in (models := _models_with("heads")):
            raise KeyProblem("heads", f"only {alternatives(models)} has heads, and this model is {self.name}")
        elif self.hidden and self.heads and self.hidden % self.heads:
            raise KeyProblem("heads", f"must divide hidden, which is {self.hidden}")
        if self.layers == 0:
            self._check_without_layers()
        for key in self.between_layers:
            if self.layers == 0:
                raise KeyProblem(key, "is for the layers that pass messages, and model.layers is 0. Remove it")
            if key not in look_up(MODELS, str(self.name)).between_layers:
                models = [name for name in MODELS if key in look_up(MODELS, name).between_layers]
                raise KeyProblem(key, f"is for {alternatives(models)}, and this model is {self.name}. Remove it")
        return self

    def _check_without_layers(self) -> None:
        if self.import_path is not None:
            raise KeyProblem(
                "layers", "0 is for built-in models. To give your own no edges, set 1, and training.num_neighbors: [0]"
            )
        if self.edge_age:
            raise KeyProblem("edge_age", NO_MESSAGES)
        for key, is_given in (("heads", self.heads != 1), ("bases", self.bases is not None)):
            if is_given:
                raise KeyProblem(key, NO_MESSAGES)


def _may_output_embeddings(name: Any, layers: Any) -> bool:
    """Tell whether a built-in model has no layers with weights, and so may be as wide as its learned embeddings."""
    return str(layers) == "0" or (str(name) in MODELS and not look_up(MODELS, name).has_weights)


def _models_with(key: str) -> list[str]:
    """Return the names of the built-in models that take this optional key."""
    return [name for name in MODELS if key in look_up(MODELS, name).settings]
