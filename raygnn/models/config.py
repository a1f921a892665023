"""Describes how to build a job's model. This needs no torch, so the driver can make a `ModelConfig` cheaply."""

import pickletools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from raygnn.models.builtin.base import BuiltInModel, all_models, heterogeneous_models, model_named
from raygnn.models.dims import ModelDims
from raygnn.models.traits import Call, Trimming
from raygnn.spec.errors import InputError, alternatives, listing
from raygnn.spec.model import BUILT_IN_DEFAULTS, Model

if TYPE_CHECKING:
    from raygnn.models.code.sources import Sources

TYPED_MODEL, MLP_MODEL = "raygnn:TypedGNN", "raygnn:NodeMLP"
DEEP_MODEL = "raygnn:DeepGNN"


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
    def is_mlp(self) -> bool:
        """Whether the model is the built-in `NodeMLP`, which passes no messages."""
        return self.built_in is not None and self.import_path == MLP_MODEL

    @property
    def is_deep(self) -> bool:
        """Whether the model is a built-in `DeepGNN`: the layers of a PyG class, with a norm or residual connections."""
        return self.built_in is not None and self.import_path == DEEP_MODEL

    @property
    def homogeneous(self) -> BuiltInModel | None:
        """The built-in model, if it sees the graph as one of a single type, and so is not run as `TypedGNN`."""
        return None if self.built_in is None or self.is_typed or self.is_mlp else model_named(self.built_in)

    def first_sum(self, hops: int, *, trains: bool) -> str | None:
        """Return the aggregate of features that is all that the model needs of the last of these `hops`, or None."""
        if self.trimming is None:
            return self.homogeneous.first_sum if self.homogeneous else None
        plans = [self.trimming.evaluation, *[self.trimming.training] * trains]
        kinds = {each.first_sum if each and each.hops == hops else None for each in plans}
        return kinds.pop() if len(kinds) == 1 else None


def built_in_config(model: Model, layers: int, dims: ModelDims) -> ModelConfig:
    """Choose the class for `model.name`: PyG's own where that covers the graph, and otherwise `TypedGNN`."""
    assert model.name is not None
    if layers == 0:
        return _without_layers(model, dims)
    built_in = model_named(model.name)
    if own := built_in.own_class(model, layers, dims):
        return ModelConfig(*own, model.name)
    args: dict[str, Any] = {
        "in_channels": dims.widths[0],
        "hidden_channels": model.hidden,
        "num_layers": layers,
        "out_channels": dims.outputs or model.hidden,
        "dropout": model.dropout,
        **{key: getattr(model, key) for key in built_in.settings},
        **model.between_layers,
    }
    if built_in.heterogeneous is None and not dims.is_homogeneous:
        choices = listing(heterogeneous_models())
        raise InputError(
            f"model.name: {model.name} is for graphs of one type. Choose from: {choices}{dims.joining_advice}"
        )
    if any(dims.edge_relations) and not built_in.takes_relation_column:
        choices = alternatives([name for name, each in all_models().items() if each.takes_relation_column])
        raise InputError(
            f"model.name: {model.name} needs an edge type for each relation, and the store has them as a column. "
            f"Build it with graph.relations: types, or choose {choices}"
        )
    is_plain_graph = dims.is_homogeneous and not any(dims.edge_features)
    if built_in.pyg_class is not None and (is_plain_graph or built_in.heterogeneous is None):
        if model.norm != "none" and layers == 1:
            raise InputError(
                f"model.norm: follows each hidden layer, and {model.name} with 1 layer has none. Remove it, or add a "
                "layer"
            )
        if model.between_layers:
            return ModelConfig(DEEP_MODEL, {"conv": model.name, **args}, model.name)
        return ModelConfig(f"torch_geometric.nn:{built_in.pyg_class}", {**args, **built_in.pyg_args}, model.name)
    args |= {
        "conv": model.name,
        "in_channels": dict(zip(dims.node_types, dims.widths, strict=True)),
        "edge_types": dims.edge_types,
        "edge_channels": dims.edge_features,
        "out_types": [dims.node_types[each] for each in dims.wanted],
    }
    if any(dims.edge_relations):
        args |= {"edge_relations": dims.edge_relations, "relation_numbers": dims.relation_numbers}
    return ModelConfig(TYPED_MODEL, args, model.name)


def _without_layers(model: Model, dims: ModelDims) -> ModelConfig:
    """Describe a `NodeMLP`. In a task on edges, a type that has only learned embeddings outputs them as they are."""
    widths = {dims.node_types[at]: dims.widths[at] for at in dims.wanted}
    for name, width in model.embeddings.items() if isinstance(model.embeddings, dict) else ():
        if width and name not in widths:
            raise InputError(f"model.embeddings: with model.layers 0, {name!r} does not affect the task. Remove it")
    is_embedding = [dims.outputs is None and dims.learned[at] and not dims.features[at] for at in dims.wanted]
    embedded = {name: width for (name, width), is_one in zip(widths.items(), is_embedding, strict=True) if is_one}
    if len(set(embedded.values())) > 1:
        raise InputError(
            f"model.embeddings: with model.layers 0, those of {' and '.join(embedded)} are compared with each other. "
            "Give them one width"
        )
    hidden = model.hidden or BUILT_IN_DEFAULTS["hidden"]
    outputs = dims.outputs or max(embedded.values(), default=hidden)
    if embedded == widths and model.hidden not in (None, outputs):
        raise InputError(
            f"model.hidden: with model.layers 0 and no features, a node's output is its learned embedding, of width "
            f"{outputs}. Remove this key, and set the width with model.embeddings"
        )
    default_dropout = 0.0 if embedded else BUILT_IN_DEFAULTS["dropout"]
    args = {
        "in_channels": widths,
        "hidden_channels": outputs if embedded == widths else hidden,
        "out_channels": outputs,
        "dropout": default_dropout if model.dropout is None else model.dropout,
        "embedding_types": list(embedded),
    }
    return ModelConfig(MLP_MODEL, args, model.name)
