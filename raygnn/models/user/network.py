"""Runs a user's module on a `Batch`."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import HeteroConv, Linear, MessagePassing

from raygnn.models.batch import Batch
from raygnn.models.compilation import compiled, eagerly, take_compiled_calls
from raygnn.models.dims import ModelDims
from raygnn.models.networks import Encoded, Network
from raygnn.models.tracing.debugger import is_debugged
from raygnn.models.traits import Call, Trimming
from raygnn.models.trial_graph import TrialGraph
from raygnn.models.typed import TypedLayer
from raygnn.models.user.calling import EMBEDDINGS_ADVICE, PlainCall, arguments, possible_calls, values_in
from raygnn.models.user.errors import users_code
from raygnn.models.user.stored_sum import reading_stored_sum
from raygnn.models.user.trimming.forward import TrimmedForward
from raygnn.models.user.trimming.layers import compile_kernels_for
from raygnn.sampling.kernels import derive_key
from raygnn.spec.errors import InputError


class UserNetwork(Network):
    """Wraps a user's module as a `Network`. Its results are those on the whole subgraph, as under `NeighborLoader`.

    In a mode for which `trimming` has a plan, `forward` computes only the rows that those results need.
    """

    def __init__(
        self, module: nn.Module, dims: ModelDims, call: Call | None = None, trimming: Trimming | None = None
    ) -> None:
        """`call` says how to call `forward`. By default it is the likeliest call that fits the signature."""
        super().__init__(module, dims)
        self.call = call or possible_calls(module, dims, by_type=dims.is_named)[0]
        plans = {True: trimming.training, False: trimming.evaluation} if trimming else {}
        self._trimmed = {mode: TrimmedForward(module, self.call, dims, plan) for mode, plan in plans.items() if plan}
        self._first_sum = trimming.evaluation.first_sum if trimming and trimming.evaluation else None
        self._compiled = take_compiled_calls(module)
        self._embedding_call: int | None = None
        self._batch_norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm1d)]
        for layer in module.modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                layer.sparse = False  # Adam takes dense gradients.
            # A layer that caches its first graph would apply it to every later subgraph.
            if isinstance(layer, MessagePassing) and getattr(layer, "cached", False):
                layer.cached = False
                for name in vars(layer):
                    if name.startswith("_cached_"):
                        setattr(layer, name, None)

    @property
    def is_plain(self) -> bool:
        """Whether the module takes no more than the float `x` and the `edge_index` of a homogeneous graph."""
        call = self.call
        return self.dims.is_homogeneous and call.parts <= {"x", "edge_index"} and not (call.by_type or call.integer_x)

    @property
    def plain(self) -> nn.Module:
        """The module, adapted to `forward(x, edge_index)` if it `is_plain` and takes those in another form."""
        is_direct = self.call == Call(("x", "edge_index")) or not self.is_plain
        return self.module if is_direct else PlainCall(self.module, self.call)

    @property
    def takes_indexed_rows(self) -> bool:
        return bool(self._trimmed) and self.dims.widths == self.dims.features

    def compile_kernels(self) -> None:
        if self._trimmed:
            super().compile_kernels()
            compile_kernels_for(self.module)

    def trial_graph(self, device: torch.device) -> TrialGraph:
        return TrialGraph(self.dims, device, self.call)

    def replay_token(self) -> object | None:
        self._forget_evaluation()
        trimmed = self._trimmed.get(True)
        program = None if trimmed is None or is_debugged() else trimmed.program()
        return program if program is not None and program.is_library_code else None

    def forward(self, batch: Batch) -> Encoded:
        self._forget_evaluation()
        trimmed = self._trimmed.get(self.module.training)
        if trimmed is None:
            with compiled(self._compiled):
                return _of_seeds(self._call_module(batch), batch)
        self._seed(batch)
        if (out := trimmed(batch)) is not None:
            if is_debugged():  # Breakpoints in `forward` are reached, and the result is as without the debugger.
                with torch.no_grad():
                    self.run(batch)
            return self.by_type(out, batch, hops=0)
        encoded = self.untrimmed(batch)
        if trimmed.obstacle:
            warnings.warn(f"{type(self.module).__name__} ran untrimmed on a trainer: {trimmed.obstacle}", stacklevel=1)
        return encoded

    def untrimmed(self, batch: Batch) -> Encoded:
        """Return the seeds' outputs from the module's own `forward`."""
        return _of_seeds(self.run(batch), batch)

    def with_embeddings(self, batch: Batch) -> tuple[Encoded, Tensor]:
        out, embeddings = self.run_with_embeddings(batch)
        return _of_seeds(out, batch), embeddings[: batch.nodes[self.dims.wanted[0]].hop_ends[0]]

    def run(self, batch: Batch) -> Encoded:
        """Call the module, and return its output for every node of the types that the task needs, not only seeds."""
        with eagerly(), reading_stored_sum(self.module, batch.nodes[0], self._first_sum):
            return self._call_module(batch)

    def arguments(self, batch: Batch) -> tuple[list[Any], dict[str, Any]]:
        """Return the positional and keyword arguments of the module's `forward`."""
        return arguments(self.call, values_in(batch, self.call, self.dims))

    def by_type(self, out: Any, batch: Batch, hops: int) -> Encoded:
        """Check what `forward` returned for the nodes within `hops`, and pick the types that the task needs."""
        counts = [nodes.hop_ends[hops] for nodes in batch.nodes]
        if self._joins_nodes and isinstance(out, Tensor) and out.shape[:1] == (sum(counts),):
            out = dict(zip(self.dims.node_types, out.split(counts), strict=True))
        return {node_type: self._checked(out, node_type, counts[node_type]) for node_type in self.dims.wanted}

    def run_with_embeddings(self, batch: Batch) -> tuple[Encoded, Tensor]:
        """Like `run`, but also return embeddings: the input of the last linear or message-passing layer."""
        call, node_type = self.embedding_call(batch.edges[0].source.device), self.dims.wanted[0]
        with self._recording_layer_inputs() as inputs:
            out = self.run(batch)
        if not -len(inputs) <= call < len(inputs) or _rows(inputs[call]) != len(out[node_type]):
            raise InputError(
                f"{type(self.module).__name__} has no embeddings to write: its last linear or message-passing layer "
                "does not take a row for each node. Predict without them"
            )
        return out, inputs[call].flatten(1)

    def hidden_width(self, device: torch.device) -> int:
        widths = [0]

        def record(layer: nn.Module, args: object, out: Any) -> None:
            outputs = out.values() if isinstance(out, dict) else out[:1] if isinstance(out, tuple) else [out]
            widths.extend(each.shape[1:].numel() for each in outputs if isinstance(each, Tensor))

        with ExitStack() as hooks, torch.no_grad():
            for layer in filter(is_graph_layer, self.module.modules()):
                hooks.enter_context(layer.register_forward_hook(record))
            self.run(self.trial_graph(device).whole(1))
        return max(widths)

    def embedding_call(self, device: torch.device) -> int:
        """Return the index, among the layer calls of a forward pass, of the one whose input is the embeddings.

        A heterogeneous model is run on the trial graph to find it, where a tensor's length tells its node type.
        """
        if self.call.by_type and self._embedding_call is None:
            trial = self.trial_graph(device)
            with self._recording_layer_inputs() as inputs, torch.no_grad():
                self.run(trial.whole(1))
            count = trial.counts[self.dims.wanted[0]]
            self._embedding_call = max((at for at, x in enumerate(inputs) if _rows(x) == count), default=len(inputs))
        return -1 if self._embedding_call is None else self._embedding_call

    def _call_module(self, batch: Batch) -> Encoded:
        args, kwargs = self.arguments(batch)
        self._seed(batch)
        with users_code(), self._allowing_single_rows(min(nodes.hop_ends[-1] for nodes in batch.nodes) <= 1):
            out = self.module(*args, **kwargs)
        return self.by_type(out, batch, hops=-1)

    def _forget_evaluation(self) -> None:
        """Training may change, as through `.data`, what evaluation's trace froze."""
        if self.module.training and False in self._trimmed:
            self._trimmed[False].forget()

    def _seed(self, batch: Batch) -> None:
        if batch.stored_key is None:  # A model that draws from torch's generator is not captured.
            seed_generators(derive_key(batch.key, "shard", batch.shard), batch.edges[0].source.device)

    @property
    def _joins_nodes(self) -> bool:
        return not self.call.by_type and len(self.dims.node_types) > 1

    def _checked(self, returned: Any, node_type: int, rows: int) -> Tensor:
        """Pick one node type's output from what `forward` returned. Raise if it has the wrong shape or no gradient."""
        dims, name, outputs = self.dims, self.dims.node_types[node_type], self.dims.outputs
        out = returned.get(name) if isinstance(returned, dict) else returned if len(dims.wanted) == 1 else None
        out = out[:, None] if isinstance(out, Tensor) and out.dim() == 1 and outputs == 1 else out
        if not isinstance(out, Tensor) or out.dim() != 2 or len(out) != rows or out.shape[1] < (outputs or 1):
            found = f"shape {list(out.shape)}" if isinstance(out, Tensor) else f"a {type(returned).__name__}"
            found += f" without {name!r}" if out is None and isinstance(returned, dict) else ""
            row = f", with a score for each of the {outputs} classes or numbers" if outputs else ""
            wanted = f"a dict that has for {name!r} " if self.call.by_type else ""
            has_extra_rows = isinstance(out, Tensor) and out.dim() == 2 and len(out) > rows
            advice = f". It sees one subgraph at a time. {EMBEDDINGS_ADVICE}" if has_extra_rows else ""
            raise InputError(
                f"model: {type(self.module).__name__}.forward returned {found} for {rows} nodes. It must "
                f"return {wanted}a row for each node{row}{advice}"
            )
        if torch.is_grad_enabled() and self.module.training and not out.requires_grad:
            raise InputError(f"model: {type(self.module).__name__}'s output has no gradient. Is it detached?")
        return out

    @contextmanager
    def _allowing_single_rows(self, may_occur: bool) -> Iterator[None]:
        """Run batch norm in evaluation mode on an input of a single row, which has no batch statistics.

        That happens when a shard has only one node of a type.
        """

        def set_mode(layer: nn.Module, args: tuple[Any, ...]) -> None:
            layer.train(len(args[0]) > 1)

        with ExitStack() as hooks:
            for layer in (each for each in self._batch_norms if each.training and may_occur):
                hooks.callback(layer.train)
                hooks.enter_context(layer.register_forward_pre_hook(set_mode))
            yield

    @contextmanager
    def _recording_layer_inputs(self) -> Iterator[list[Any]]:
        """Record the target node type's input to each outermost linear or message-passing layer that is called."""
        inputs, inside = list[Any](), 0

        def enter(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            nonlocal inside
            x = next(iter([*args, *kwargs.values()]), None)
            if not inside:
                name = self.dims.node_types[self.dims.wanted[0]]
                inputs.append(x[-1] if isinstance(x, tuple) else x.get(name) if isinstance(x, dict) else x)
            inside += 1

        def leave(*_: object) -> None:
            nonlocal inside
            inside -= 1

        with ExitStack() as hooks:
            for layer in self.module.modules():
                if is_graph_layer(layer) or isinstance(layer, Linear | nn.Linear):
                    hooks.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(layer.register_forward_hook(leave))
            yield inputs


def is_graph_layer(layer: nn.Module) -> bool:
    return isinstance(layer, MessagePassing | HeteroConv | TypedLayer)


def count_hops(module: nn.Module) -> int:
    """Estimate from its layers how many hops a module's receptive field has.

    A layer such as APPNP counts as its `K` hops. The copies that `to_hetero` makes for each edge type count once.
    """
    if is_graph_layer(module):
        return int(getattr(module, "K", 1))
    hops = [count_hops(child) for child in module.children()]
    is_by_type = isinstance(module, nn.ModuleDict) and all("__" in name for name in module)
    return max(hops, default=0) if is_by_type else sum(hops)


def autograd_leaves(values: Tensor) -> set[Tensor]:
    """Return the leaf tensors of the autograd graph that `values` depend on."""
    seen, waiting = set[Any](), [values.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def seed_generators(key: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(key)
    if device.type == "cuda":
        torch.cuda.manual_seed(key)


def _of_seeds(out: Encoded, batch: Batch) -> Encoded:
    return {node_type: rows[: batch.nodes[node_type].hop_ends[0]] for node_type, rows in out.items()}


def _rows(x: Any) -> int | None:
    return len(x) if isinstance(x, Tensor) and x.dim() > 1 else None
