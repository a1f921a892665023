"""Runs any heterogeneous model layer by layer, by calling its own `forward` again for each layer and chunk.

A chunk is some nodes with all their in-edges. Earlier layers are not computed again: they are patched to return the
rows that an earlier stage saved. So the module needs no tracing, and may use dicts, loops and `to_hetero`. Which saved
rows a stage reads is found from autograd's graph, in one run on the trial graph. All others are given as zeros.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raygnn.fullgraph.traced.trial import check_agreement, without_zeros
from raygnn.models.batch import Batch
from raygnn.models.tracing.tracer import NotLayerwise
from raygnn.models.user.network import UserNetwork, autograd_leaves, is_graph_layer

_TRIAL_CHUNKS = 3


@dataclass(frozen=True)
class Table:
    """Identifies a value with a row for each node of a type: its inputs, a layer's output, or its final outputs."""

    node_type: int
    shape: tuple[int, ...]
    call: int | None = None
    """The number of the layer call that returns it. It is None for the inputs, and -1 for the final outputs."""
    key: Any = None
    """Its key, if the layer returns a dict."""

    @property
    def width(self) -> int:
        return int(np.prod(self.shape))


@dataclass(frozen=True)
class Stage:
    """One sweep over the nodes of a type, which computes the tables of one depth from earlier ones."""

    node_type: int
    writes: list[Table]
    reads: list[Table]
    inputs: set[int]
    """The node types whose inputs it reads."""
    is_last: bool


class _Done(BaseException):
    """Ends `forward` once a stage has its layers' outputs."""


class _NoTable(BaseException):
    """Ends `forward` if a layer's output is not a row for each node. It must not be taken for the model's error."""


class Replay:
    """A user's model divided into `stages`, which `run` computes on one chunk at a time."""

    def __init__(self, network: UserNetwork, device: torch.device, *, checked: bool, embeddings: bool) -> None:
        """Find the stages. If `checked`, raise `NotLayerwise` unless they match the module on the trial graph."""
        self._network, self._embeddings, self._trial = network.eval(), embeddings, network.trial_graph(device)
        self._returns: list[Any] = []
        """What each layer call returns: a `Table` or a dict of them."""
        self.stages: list[Stage] = []
        self.classes = 0
        if embeddings:
            network.embedding_call(device)
        try:
            self._discover()
        except _NoTable:
            raise NotLayerwise("one of its layers does not return a row of numbers for each node of a type") from None
        if checked:
            try:
                self._check()
            except NotLayerwise:
                raise
            except Exception as error:
                raise NotLayerwise(f"it fails on part of a graph, with {str(error).strip().splitlines()[-1]}") from None

    def run(self, stage: Stage, batch: Batch, saved: Mapping[Table, Tensor]) -> list[Tensor]:
        """Return the tables that `stage` writes, for the batch's seeds. `saved` has those it reads, for all nodes."""
        found: dict[Table, Tensor] = {}
        computed, counts = {table.call for table in stage.writes}, [nodes.hop_ends[-1] for nodes in batch.nodes]

        def stand_in(table: Table) -> Tensor:
            shape, device = (counts[table.node_type], *table.shape), batch.edges[0].source.device
            return saved[table].view(shape) if table in saved else torch.zeros(shape, device=device)

        def instead(call: int, compute: Callable[[], Any]) -> Any:
            if call not in computed:
                return _map(self._returns[call], stand_in)
            out = compute()
            found.update({t: (out if t.key is None else out[t.key]).clone() for t in stage.writes if t.call == call})
            if len(found) == len(stage.writes):
                raise _Done
            return out

        with suppress(_Done), self._intercepting(instead):
            found[stage.writes[0]] = self._outputs(batch)[stage.node_type]
        seeds = batch.nodes[stage.node_type].hop_ends[0]
        return [found[table][:seeds].reshape(seeds, table.width).float() for table in stage.writes]

    def _outputs(self, batch: Batch) -> dict[int, Tensor]:
        """Return the model's outputs by node type, followed in the same row by the embeddings if those are wanted."""
        out, embeddings = (
            self._network.run_with_embeddings(batch) if self._embeddings else (self._network.run(batch), None)
        )
        self.classes = next(iter(out.values())).shape[1]
        return {
            each: rows if embeddings is None else torch.cat([rows, embeddings], dim=1) for each, rows in out.items()
        }

    @contextmanager
    def _intercepting(self, instead: Callable[[int, Callable[[], Any]], Any]) -> Iterator[None]:
        """Route each call of an outermost graph layer to `instead(number of the call, function that makes it)`."""
        calls, inside = 0, False

        def forward(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal calls, inside
            if inside:
                return plain(*args, **kwargs)
            calls, inside = calls + 1, True
            try:
                return instead(calls - 1, partial(plain, *args, **kwargs))
            finally:
                inside = False

        with ExitStack() as undo:
            for layer in filter(is_graph_layer, self._network.module.modules()):
                own = vars(layer)
                undo.callback(
                    partial(own.update, forward=own["forward"]) if "forward" in own else partial(own.pop, "forward")
                )
                own["forward"] = partial(forward, layer.forward)
            yield

    @torch.enable_grad()
    def _discover(self) -> None:
        """Run the model once, find which tables each layer's output depends on, and group them into stages."""
        batch, leaves, needs = self._trial.whole(1), dict[Tensor, Table](), dict[Table, set[Table]]()
        depths: dict[int | None, int] = {}

        def followed(values: Tensor, table: Table) -> Tensor:
            leaves[leaf := values.detach().requires_grad_()] = table
            return leaf.clone()

        def instead(call: int, compute: Callable[[], Any]) -> Any:
            out = compute()
            parts = out if isinstance(out, dict) else {None: out}
            tables = {key: self._table(values, call, key) for key, values in parts.items() if values is not None}
            needs.update({table: _reached(parts[key], leaves) for key, table in tables.items()})
            depths[call] = 1 + max(
                (depths.get(t.call, 0) for table in tables.values() for t in needs[table]), default=0
            )
            self._returns.append(dict.fromkeys(parts) | tables if isinstance(out, dict) else tables.get(None))
            return _map(self._returns[-1], lambda table: followed(parts[table.key], table))

        inputs = [replace(nodes, x=followed(nodes.dense, Table(at, ()))) for at, nodes in enumerate(batch.nodes)]
        with self._intercepting(instead):
            outputs = self._outputs(replace(batch, nodes=inputs))
        groups: dict[tuple[float, int], list[Table]] = {}
        for node_type, out in outputs.items():
            groups[np.inf, node_type] = [table := Table(node_type, (out.shape[1],), -1)]
            needs[table] = _reached(out, leaves)
        wanted = {each for tables in groups.values() for each in needs[tables[0]]}
        for table in reversed(needs):
            if table in wanted:
                wanted |= needs[table]
                groups.setdefault((depths[table.call], table.node_type), []).append(table)
        for (depth, node_type), writes in sorted(groups.items()):
            read = set().union(*(needs[table] for table in writes))
            types = {table.node_type for table in read if table.call is None}
            types |= set(self._network.call.integer_x)  # Autograd does not follow integers.
            self.stages.append(Stage(node_type, writes, [t for t in needs if t in read], types, depth == np.inf))

    def _table(self, values: Any, call: int, key: Any) -> Table:
        if not (
            isinstance(values, Tensor)
            and values.is_floating_point()
            and values.dim()
            and len(values) in self._trial.counts
        ):
            raise _NoTable
        return Table(self._trial.counts.index(len(values)), tuple(values.shape[1:]), call, key)

    @torch.no_grad()
    def _check(self) -> None:
        trial, tables = self._trial, dict[Table, Tensor]()
        with without_zeros(self._network.module):
            whole = self._outputs(trial.whole(1))
            for stage in self.stages:
                parts = []
                for seeds in np.array_split(np.arange(trial.counts[stage.node_type]), _TRIAL_CHUNKS):
                    batch, n_ids = trial.around(stage.node_type, seeds, with_edges=not stage.is_last)
                    nodes = [replace(each, x=each.dense * (at in stage.inputs)) for at, each in enumerate(batch.nodes)]
                    saved = {table: tables[table][n_ids[table.node_type]] for table in stage.reads}
                    parts.append(self.run(stage, replace(batch, nodes=nodes), saved))
                tables |= {
                    table: torch.cat(rows) for table, rows in zip(stage.writes, zip(*parts, strict=True), strict=True)
                }
                if stage.is_last:
                    check_agreement(tables[stage.writes[0]].cpu(), whole[stage.node_type].float().cpu())


def _map(returned: Any, function: Callable[[Table], Tensor]) -> Any:
    if isinstance(returned, dict):
        return {key: _map(table, function) for key, table in returned.items()}
    return None if returned is None else function(returned)


def _reached(values: Tensor, leaves: Mapping[Tensor, Table]) -> set[Table]:
    return {leaves[leaf] for leaf in autograd_leaves(values) if leaf in leaves}
