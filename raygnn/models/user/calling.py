"""Works out from its signature how a user's `forward` may be called, and builds the arguments from a `Batch`."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import accumulate, product, takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData

from raygnn.models.batch import Batch
from raygnn.models.compilation import unwrapped, was_wrapped
from raygnn.models.dims import ModelDims
from raygnn.models.traits import Call, Part
from raygnn.spec.errors import InputError

_NAMES: dict[Part, str] = {
    "x": "x h feat feats feature features node_attr node_feat node_feats node_feature node_features",
    "edge_index": "edge_index edge_indices edge_idx",
    "adj_t": "adj_t adj adjacency adj_matrix",
    "edge_attr": "edge_attr edge_attrs edge_feat edge_feats edge_feature edge_features",
    "edge_weight": "edge_weight edge_weights weight weights ew",
    "edge_type": "edge_type edge_types etype etypes relation relations rel_type",
    "node_type": "node_type node_types",
    "batch": "batch",
}
_PARTS = {name: part for part, names in _NAMES.items() for name in names.split()}
_COLUMNS: tuple[Part, ...] = ("edge_attr", "edge_weight", "edge_type", "node_type")
NODE_PARTS: tuple[Part, ...] = ("x", "batch", "node_type")
EMBEDDINGS_ADVICE = (
    "For an embedding of each node, give the nodes no features, and x is a learned one. Or look up a column of x that "
    "has the nodes' numbers"
)
INSTEAD = {
    "y": "Labels never reach the model. Compute a loss of your own in task.loss",
    **dict.fromkeys(("train_mask", "val_mask", "test_mask", "batch_size"), "Return a row for every node"),
    **dict.fromkeys(("n_id", "node_id"), EMBEDDINGS_ADVICE),
    "edge_label_index": "Return an embedding for every node, and task.decoder scores the pairs",
    "pos": "Make the positions columns of x",
    "batch": "Leave it out, since all nodes are of one graph",
    "edge_attr": "List an edge table's features, or give an edge_attr array",
    "edge_weight": "Name an edge table's weight, or give an edge_weight array",
    "edge_type": "Name an edge table's relation, or give an edge_type array",
    "node_type": "Use graph.node_types",
}
"""Advice for error messages, by the name of a PyG attribute that a model asks for and cannot be given."""
_LACKING: dict[Part, str] = {
    "edge_attr": "the graph's edges have no features",
    "edge_weight": "the graph's edges have no weights",
    "edge_type": "the graph has no relations",
    "node_type": "the graph does not name its types",
}
_P = inspect.Parameter


def part_named(name: str) -> Part | None:
    """Return the input that an argument of this name stands for, such as `x` for `features`, or None."""
    return _PARTS.get(name.lower().removesuffix("_dict"))


def takes_relations(model: Any) -> bool:
    """Tell whether a module or its class could use several edge types. A factory function is assumed to."""
    model = unwrapped(model)
    if not hasattr(model, "forward") or (isinstance(model, type) and "metadata" in inspect.signature(model).parameters):
        return True
    given = [each for each in inspect.signature(model.forward).parameters.values() if each.name != "self"]
    required = [each.name for each in given if _is_required(each)]
    takes_data = len(required) == 1 and part_named(required[0]) != "x"
    return takes_data or any(each.name.endswith("_dict") or part_named(each.name) == "edge_type" for each in given)


def takes_relation_column(model: Any) -> bool:
    """Tell whether the signature of a module or its class shows that it takes all edges at once, with `edge_type`."""
    model = unwrapped(model)
    if not hasattr(model, "forward") or (isinstance(model, type) and "metadata" in inspect.signature(model).parameters):
        return False
    given = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in given if _is_required(each) or each.name == "edge_type"]
    return not any(name.endswith("_dict") for name in names) and "edge_type" in map(part_named, names)


def possible_calls(
    module: nn.Module, dims: ModelDims, *, by_type: bool, edge_weight: bool = True, first_release: bool = False
) -> list[Call]:
    """Return the calls that fit the signature, the likeliest first. `edge_weight` is `model.edge_weight`.

    `first_release` is for a model that raygnn 0.1 trained. It saw no optional arguments through `torch.compile`.

    Raises:
        InputError: `forward` needs an argument that raygnn or this graph does not have.
    """
    given = list(inspect.signature(module.forward).parameters.values())
    if given and given[0].kind == _P.VAR_POSITIONAL:
        given[:1] = [_P("input", _P.POSITIONAL_ONLY), _P("edge_index", _P.POSITIONAL_ONLY, default=None)]
    given = [each for each in given if each.kind not in (_P.VAR_POSITIONAL, _P.VAR_KEYWORD)]
    by_type = by_type or (not dims.is_named and any(each.name.endswith("_dict") for each in given[:1]))
    has, parts = [] if first_release and was_wrapped(module) else _columns(dims, by_type), _parts_of(given)

    for each in given:
        part, is_required = parts.get(each.name), _is_required(each)
        if is_required and (part is None or (part in _COLUMNS and part not in has)):
            raise InputError(_cannot_serve(module, each.name, part, dims))
        # An optional argument is filled in only where its name leaves no doubt.
        is_plain = each.name.removesuffix("_dict") == part or (part == "edge_weight" and edge_weight)
        if not is_required and (part == "batch" or (part in _COLUMNS and not (part in has and is_plain))):
            del parts[each.name]
    if not parts:
        raise InputError(f"model: {type(module).__name__}.forward takes no graph. Give it (x, edge_index), or (data)")

    def call(parts: Mapping[str, Part], *in_data: Part) -> Call:
        first = [each.name for each in takewhile(lambda p: p.name in parts and p.kind != _P.KEYWORD_ONLY, given)]
        others = {name: part for name, part in parts.items() if name not in first}
        return Call(tuple(parts[name] for name in first), others, in_data, by_type)

    def with_edges(form: Part) -> Call:
        return call({name: form if part in ("edge_index", "adj_t") else part for name, part in parts.items()})

    calls = [with_edges("edge_index"), with_edges("adj_t")]
    if "adj_t" in parts.values() and "edge_weight" in has and edge_weight and "edge_weight" not in parts.values():
        calls.reverse()  # The matrix holds the weights.
    if len(required := [each.name for each in given if _is_required(each)]) == 1:
        (name,), edges = required, list[Part](["edge_index", "adj_t"])
        as_data = [call({name: "data"}, "x", form, *has) for form in edges if part_named(name) != "x"]
        names_edges = any(part_named(each.name) in edges for each in given)
        calls = [*(calls + as_data if names_edges else as_data + calls), call({name: "x"})]
    return [each for at, each in enumerate(calls) if each not in calls[:at] and _tells_types(each, dims)]


def variants(call: Call, dims: ModelDims) -> Iterator[Call]:
    """Yield the variants of a call to try: with more and more features as integers, and without `rev_` edge types."""
    types = [at for at, width in enumerate(dims.features) if width == dims.widths[at]]
    subsets: list[tuple[int, ...]] = [()]
    for node_type in types if call.by_type and len(types) <= 6 else ():
        subsets += [(*each, node_type) for each in subsets]
    if len(subsets) == 1 and types:
        subsets += [*((each,) for each in types if call.by_type), tuple(types)]
    has_reverses = call.by_type and any(relation.startswith("rev_") for _, relation, _ in dims.edge_types)
    takes_attr, either = "edge_attr" in call.parts, (False, True)
    for x, attr, vectors, without in product(sorted(subsets, key=len), either, either, either):
        has_column = any(dims.widths[each] == 1 for each in x) or (attr and 1 in dims.edge_features)
        if attr <= takes_attr and vectors <= has_column and without <= has_reverses:
            yield replace(call, integer_x=x, integer_attr=attr, as_vectors=vectors, without_reverses=without)


def arguments(call: Call, value_of: Callable[[Part], Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return the positional and keyword arguments for `forward`. `value_of` supplies each input."""

    def given(part: Part) -> Any:
        if part != "data":
            return value_of(part)
        if not call.by_type:
            return Data(**{each: value_of(each) for each in call.in_data})
        data = HeteroData()
        for each in call.in_data:
            data.set_value_dict(each, value_of(each))
        return data

    return list(map(given, call.args)), {name: given(part) for name, part in call.kwargs.items()}


def types_given(part: Part, call: Call, dims: ModelDims) -> dict[int, Any]:
    """Return the keys of an input that is a dict by type, by the index of each node type or edge type."""
    if part in NODE_PARTS:
        return dict(enumerate(dims.node_types))
    has: Any = {"edge_attr": dims.edge_features, "edge_weight": dims.edge_weights}.get(part, dims.edge_types)
    is_left_out = [call.without_reverses and relation.startswith("rev_") for _, relation, _ in dims.edge_types]
    return {at: key for at, key in enumerate(dims.edge_types) if has[at] and not is_left_out[at]}


def values_in(batch: Batch, call: Call, dims: ModelDims) -> Callable[[Part], Any]:
    """Return a function that builds any input of `forward` from `batch`, and caches it."""
    counts, device = [nodes.hop_ends[-1] for nodes in batch.nodes], batch.edges[0].source.device

    def numbered(numbers: list[int], lengths: list[int]) -> list[Tensor]:
        return [torch.full((n,), number, device=device) for number, n in zip(numbers, lengths, strict=True)]

    def integers(values: Tensor) -> Tensor:
        return _as_integers(values).squeeze(1) if call.as_vectors else _as_integers(values)

    def of_each_type(part: Part) -> list[Any]:
        match part:
            case "x":
                return [integers(n.dense) if at in call.integer_x else n.dense for at, n in enumerate(batch.nodes)]
            case "batch" | "node_type":
                return numbered([at * (part == "node_type") for at in range(len(counts))], counts)
            case "edge_type":
                numbers = torch.tensor(dims.relations, device=device)
                return [
                    numbers[span].repeat(len(edges.source)) if edges.relation is None else numbers[span][edges.relation]
                    for span, edges in zip(dims.relation_spans, batch.edges, strict=True)
                ]
            case "edge_attr":
                return [integers(e.attr) if call.integer_attr and e.attr is not None else e.attr for e in batch.edges]
            case "edge_weight":
                return [edges.weight for edges in batch.edges]
            case "edge_index":
                return [edges.edge_index for edges in batch.edges]
        return [_adj_t(e.edge_index, e.weight, counts[e.target_type], counts[e.source_type]) for e in batch.edges]

    def by_type(part: Part) -> dict[Any, Tensor]:
        values = of_each_type(part)
        return {key: values[at] for at, key in types_given(part, call, dims).items()}

    def in_one_graph(part: Part) -> Tensor:
        """A function that called itself would be a reference cycle, and keep the batch until the collector ran."""
        if part != "adj_t":
            return joined(part)
        weight = joined("edge_weight") if any(dims.edge_weights) else None
        return _adj_t(joined("edge_index"), weight, sum(counts), sum(counts))

    def joined(part: Part) -> Tensor:
        values, first = of_each_type(part), list(accumulate(counts, initial=0))
        if len(values) == 1 and (len(counts) == 1 or part != "edge_index"):
            return values[0]
        if part == "edge_index":
            ends = zip(values, dims.ends, strict=True)
            return torch.cat([each + each.new_tensor([[first[s]], [first[t]]]) for each, (s, t) in ends], dim=1)
        if part == "edge_weight":
            pairs = zip(values, batch.edges, strict=True)
            values = [torch.ones(len(edges.source), device=device) if each is None else each for each, edges in pairs]
        return torch.cat(values)

    return cache(by_type if call.by_type else in_one_graph)


class PlainCall(nn.Module):
    """Adapts a module that takes only `x` and `edge_index`, but in another form, to `forward(x, edge_index)`."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model, self._call = model, call

    def forward(self, x: Tensor, edge_index: Tensor) -> Any:
        args, kwargs = arguments(self._call, lambda part: x if part == "x" else edge_index)
        return self.model(*args, **kwargs)


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is _P.empty and parameter.kind not in (_P.VAR_POSITIONAL, _P.VAR_KEYWORD)


def _parts_of(given: list[inspect.Parameter]) -> dict[str, Part]:
    """Map each argument of `forward` to an input, by its name.

    Among the first two arguments, those with unknown names get whichever of `x` and `edge_index` is still missing.
    """
    parts: dict[str, Part] = {}
    for at, each in enumerate(given):
        part = part_named(each.name)
        is_open = part in _COLUMNS or _is_required(each) or at < 2 or each.name == part
        if part is not None and is_open and part not in parts.values() and (part, at) != ("batch", 0):
            parts[each.name] = part
    has_edges = {"edge_index", "adj_t"} & set(parts.values())
    unnamed = [each.name for each in given[:2] if each.name not in parts and each.kind != _P.KEYWORD_ONLY]
    missing = list[Part](["x"] * ("x" not in parts.values()) + ["edge_index"] * (not has_edges))  # type: ignore[arg-type]
    return parts | dict(zip(unnamed, missing, strict=False))


def _columns(dims: ModelDims, by_type: bool) -> list[Part]:
    """Return the optional inputs, such as `edge_attr`, that this graph can supply."""
    widths, are_joined = set(dims.edge_features), dims.is_named and not by_type
    has_relations = are_joined or any(dims.edge_relations)
    has = any(widths) and (by_type or len(widths) == 1), any(dims.edge_weights), has_relations, are_joined
    return [part for part, is_there in zip(_COLUMNS, has, strict=True) if is_there]


def _tells_types(call: Call, dims: ModelDims) -> bool:
    """Tell whether a call lets the model distinguish node types: by dicts, or by `edge_type` or `node_type`."""
    return call.by_type or len(dims.node_types) == 1 or bool(call.parts & {"edge_type", "node_type"})


def _cannot_serve(module: nn.Module, name: str, part: Part | None, dims: ModelDims) -> str:
    """Return the error message for a required argument that cannot be supplied."""
    needs = f"model: {type(module).__name__}.forward needs {name}"
    if part is None:
        rename = f"Give that argument a default, or call it one of: {', '.join(_NAMES)}"
        return f"{needs}, which raygnn cannot give. {INSTEAD.get(name, rename)}"
    if part in ("edge_type", "node_type") and dims.is_named:
        return f"{needs}, but the node types differ in their features' width. Take x_dict and edge_index_dict instead"
    if part == "edge_attr" and any(dims.edge_features):
        return f"{needs}, but the edge types differ in their features' width. Give them the same features"
    return f"{needs}, but {_LACKING[part]}. {INSTEAD[part]}, or give {name} the default None"


def _as_integers(values: Tensor) -> Tensor:
    if (inexact := (values != values.round()) | (values.abs() > 2**24 - 1)).any():
        raise InputError(
            f"model: it takes features as integers, but one is {values[inexact][0].item():g}. They must be whole "
            "numbers below 16,777,216. Number the values from 0, or have forward convert the columns that it needs"
        )
    return values.long()


def _adj_t(edge_index: Tensor, weight: Tensor | None, targets: int, sources: int) -> Tensor:
    """Return the transposed adjacency as PyG's `ToSparseTensor(layout=torch.sparse_csr)` does, valued by `weight`."""
    values = torch.ones(edge_index.shape[1], device=edge_index.device) if weight is None else weight
    with warnings.catch_warnings(action="ignore"):  # torch calls its sparse tensors beta.
        matrix = torch.sparse_coo_tensor(edge_index.flip(0), values, (targets, sources), check_invariants=False)
        return matrix.coalesce().to_sparse_csr()
