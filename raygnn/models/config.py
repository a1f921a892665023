"""Describes how to build a job's model. This needs no torch, so the driver can make a `ModelConfig` cheaply."""

import pickletools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from raygnn.models.builtin.base import BuiltInModel, heterogeneous_models, model_named
from raygnn.models.dims import ModelDims
from raygnn.models.traits import Call, Trimming
from raygnn.spec.errors import InputError, listing

if TYPE_CHECKING:
    from raygnn.models.code.sources import Sources
    from raygnn.spec.job import Model

TYPED_MODEL = "raygnn:TypedGNN"


@dataclass(frozen=True)
class PickledCode:
    """The user's class, module or function, pickled with its code. It travels to trainers, and is never stored."""

    pickled: bytes = field(repr=False)
    original: Any = field(default=None, repr=False, compare=False)
    """The object that was pickled. It is None in any other process than the one that pickled it."""
    sources: "Sources" = field(default_factory=dict, repr=False, compare=False)
    """The user's source files, for code that the pickle lacks, such as modules that a function imports."""
    isolated: "list[Sources]" = field(default_factory=list, repr=False, compare=False)
    """Sources that were imported by `importing.isolate`, as a run folder's are. The pickle refers to them by name."""

    def mentions(self, word: str) -> bool:
        """Tell whether `word` occurs in the pickled code, the names that it refers to, or the isolated sources."""
        end = max(at or 0 for _, _, at in pickletools.genops(self.pickled))  # Skip the second pickle, of imports.
        texts = [self.pickled[:end], *(file.text for sources in self.isolated for file in sources.values())]
        return any(word.encode() in text for text in texts)

    def __reduce__(self) -> tuple[type["PickledCode"], tuple[Any, ...]]:
        return PickledCode, (self.pickled, None, self.sources, self.isolated)


@dataclass(frozen=True)
class ModelConfig:
    """The class or function that builds a model, and its arguments. `models.building` turns it into a module."""

    import_path: str
    args: dict[str, Any] | None
    """The constructor's arguments, or None for a module that was given as an object."""
    built_in: str | None = None
    pickled_code: PickledCode | None = None
    call: Call | None = None
    """How to call a user's model. It is None for a built-in model, and for one that the driver could not try out."""
    unreached: frozenset[str] = frozenset()
    """The names of the parameters that the loss did not depend on in that trial."""
    trimming: Trimming | None = None
    """For a user's model on sampled subgraphs: how it computes only the rows that are needed, or why it cannot."""

    @property
    def is_typed(self) -> bool:
        """Whether the model is a built-in `TypedGNN`. One that a job imports itself is a user's model."""
        return self.built_in is not None and self.import_path == TYPED_MODEL

    @property
    def homogeneous(self) -> BuiltInModel | None:
        """The built-in model, if the job runs its PyG class and not `TypedGNN`."""
        return None if self.built_in is None or self.is_typed else model_named(self.built_in)

    def first_sum(self, hops: int, *, trains: bool) -> str | None:
        """Return the aggregate of features that is all that the model needs of the last of these `hops`, or None."""
        if self.trimming is None:
            return self.homogeneous.first_sum if self.homogeneous else None
        plans = [self.trimming.evaluation, *[self.trimming.training] * trains]
        kinds = {each.first_sum if each and each.hops == hops else None for each in plans}
        return kinds.pop() if len(kinds) == 1 else None


def built_in_config(model: "Model", layers: int, dims: ModelDims) -> ModelConfig:
    """Choose the class for `model.name`: PyG's own where that covers the graph, and otherwise `TypedGNN`."""
    assert model.name is not None
    built_in = model_named(model.name)
    args: dict[str, Any] = {
        "in_channels": dims.widths[0],
        "hidden_channels": model.hidden,
        "num_layers": layers,
        "out_channels": dims.outputs or model.hidden,
        "dropout": model.dropout,
        **{key: getattr(model, key) for key in built_in.settings},
    }
    if built_in.heterogeneous is None and not dims.is_homogeneous:
        choices = listing(heterogeneous_models())
        raise InputError(
            f"model.name: {model.name} is for graphs of one type. Choose from: {choices}{dims.joining_advice}"
        )
    is_plain_graph = dims.is_homogeneous and not any(dims.edge_features)
    if built_in.pyg_class is not None and (is_plain_graph or built_in.heterogeneous is None):
        return ModelConfig(f"torch_geometric.nn:{built_in.pyg_class}", {**args, **built_in.pyg_args}, model.name)
    args |= {
        "conv": model.name,
        "in_channels": dict(zip(dims.node_types, dims.widths, strict=True)),
        "edge_types": dims.edge_types,
        "edge_channels": dims.edge_features,
        "out_types": [dims.node_types[each] for each in dims.wanted],
    }
    return ModelConfig(TYPED_MODEL, args, model.name)
