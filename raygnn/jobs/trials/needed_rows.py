"""Finds which rows of each traced operation are needed, and checks that it can compute those without the others.

Each operation runs on two subgraphs of different sizes. The axis whose length differs is the one over nodes or edges.
It then runs again on only the first rows of its inputs, and must give the first rows of its result.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map_only

from raygnn.jobs.trials.reach import has_batch_norm
from raygnn.jobs.trials.subgraphs import HOPS, KeepingAll
from raygnn.models.tracing.tracer import NotLayerwise
from raygnn.models.traits import Method, NeededRows, TrimPlan
from raygnn.models.user.calling import NODE_PARTS
from raygnn.models.user.trimming.evaluation import Evaluation
from raygnn.models.user.trimming.layers import computed, plain_sum, reads_sources_edges
from raygnn.models.user.trimming.program import Operation, Program
from raygnn.models.user.trimming.subgraph import Subgraph, dense, edge_index_of, first_rows

_TOLERANCE = 1e-4  # as a share of the largest value


@torch.no_grad()
def plan_for(program: Program, subgraphs: Sequence[Subgraph]) -> TrimPlan:
    """Return the plan of a program, or raise `NotLayerwise`. Dropout must be replaced, as by `keeping_all`."""
    trial = _Trial(program, subgraphs)
    overwritten = {each.node: trial.run(each) for each in program.operations}
    known, hops = trial.known, dict[fx.Node, int]()
    for node in tree_leaves(dict(program.returned) if isinstance(program.returned, dict) else program.returned):
        if not isinstance(node, fx.Node) or node.name not in known or known[node.name].of_edges:
            raise NotLayerwise("its forward does not return a tensor that depends on its inputs")
        hops[node] = 0
    for operation in reversed(program.operations):
        node = operation.node
        if wanted := [hops[each] for each in (node, *overwritten[node]) if each in hops]:
            hops[node] = max(wanted)
            for earlier, within in program.reads(operation, replace(known[node.name], hops=hops[node]), known):
                hops[earlier] = max(within, hops.get(earlier, 0))
    needed = {node.name: replace(known[node.name], hops=within) for node, within in hops.items()}
    return TrimPlan(program.outline, needed, _first_sum(program, needed))


def are_close(found: Any, expected: Any) -> bool:
    """Tell whether two tensors, or tuples of them, differ only by rounding."""
    return all(
        one.shape == other.shape and (not other.numel() or (one - other).abs().max() <= _TOLERANCE * other.abs().max())
        for one, other in zip(_comparable(found), _comparable(expected), strict=True)
    )


class _Trial:
    """Runs a program's operations in turn on all rows of some subgraphs."""

    def __init__(self, program: Program, subgraphs: Sequence[Subgraph]) -> None:
        self._program, self._subgraphs = program, subgraphs
        self.known = {node.name: NeededRows(part not in NODE_PARTS, at) for node, (part, at) in program.inputs.items()}
        """For each result so far that has rows: what they stand for."""
        self._values = [
            {node: dense(each.input(*place)).clone() for node, place in program.inputs.items()}
            | {node: edge_index_of(each.block(at, HOPS)) for node, at in program.edge_types.items()}
            for each in subgraphs
        ]
        batch = subgraphs[0].batch
        kinds = [NeededRows(False, at) for at in range(len(batch.nodes))]
        kinds += [NeededRows(True, at) for at in range(len(batch.edges))]
        self._by_counts = {tuple(each.count(replace(kind, hops=HOPS)) for each in subgraphs): kind for kind in kinds}

    def run(self, operation: Operation) -> list[fx.Node]:
        """Run and check the next operation. Return the earlier results that it changes in place."""
        node, first = operation.node, self._values[0]
        read = [each for each in node.all_input_nodes if each.name in self.known]
        before = [values | {each: _cloned(values[each]) for each in read} for values in self._values]
        versions = {each: _versions(value) for each, value in first.items() if each.name in self.known}
        results = [self._program.trace.evaluate(node, values.__getitem__) for values in self._values]
        if operation.call is not None and not isinstance(results[0], Tensor):
            raise NotLayerwise(f"{operation.name} returns more than one tensor")
        changed = [each for each, version in versions.items() if _versions(first[each]) != version]
        if written := {storage for each in changed for storage in _storages(first[each])}:
            changed = [each for each in versions if written & _storages(first[each])]  # `x.data` has its own version.
        if not self._program.inputs.keys().isdisjoint(changed):
            raise NotLayerwise(f"{operation.name} changes an input in place")
        for values, result in zip(self._values, results, strict=True):
            values[node] = result
        if (rows := self._rows_of(operation, results, reads_rows=bool(read))) is not None:
            methods = (replace(rows, method=each) for each in self._methods(operation, results[0]))
            if (found := next((each for each in methods if self._agrees(operation, each, before)), None)) is None:
                raise _mixing(operation)
            self.known[node.name] = found
        return changed

    def _rows_of(self, operation: Operation, results: list[Any], *, reads_rows: bool) -> NeededRows | None:
        """Return what the rows of an operation's result stand for, or None if it has none, as a size has."""
        found = set[NeededRows | None]()
        for tensors in zip(*map(_tensors, results), strict=True):
            sizes = list(zip(*(each.shape for each in tensors), strict=True))
            axes = [axis for axis, lengths in enumerate(sizes) if len(set(lengths)) > 1]
            if len(axes) == 1 and sizes[axes[0]] in self._by_counts:
                found.add(replace(self._by_counts[sizes[axes[0]]], axis=axes[0]))
            elif axes or reads_rows:
                raise _mixing(operation)
            if any(each.is_floating_point() and each.isnan().any() for each in tensors):
                raise NotLayerwise("it cannot be checked, as it gives NaN for features between 0 and 1")
        if len(found) > 1:
            raise NotLayerwise(f"{operation.name} returns values for more than the nodes of one type")
        return next(iter(found), None)

    def _methods(self, operation: Operation, result: Any) -> Iterator[Method]:
        """Yield the ways in which an operation may run, the fastest first."""
        call = operation.call
        if call.can_fuse if call else operation.kind == "linear" and result.dim() == 2:
            yield "fused"
        if call is not None:
            yield "bipartite"
        if call is None or not call.is_pair:
            yield "plain"

    def _agrees(self, operation: Operation, rows: NeededRows, before: list[dict[fx.Node, Any]]) -> bool:
        with suppress(Exception):  # Many layers fail if they are given a pair.
            for hops, (subgraph, inputs, values) in enumerate(zip(self._subgraphs, before, self._values, strict=True)):
                evaluation, part = Evaluation(self._program, self.known, subgraph, KeepingAll), replace(rows, hops=hops)
                evaluation.values = inputs | {each: _cloned(inputs[each]) for each in operation.node.all_input_nodes}
                expected = first_rows(values[operation.node], subgraph.count(part), rows.axis)
                if not are_close(computed(evaluation.compute(operation, part)), expected):
                    return False
            return True
        return False


def _mixing(operation: Operation) -> NotLayerwise:
    if operation.module is not None and has_batch_norm(operation.module):
        return NotLayerwise(f"{operation.name} normalises across nodes")
    if operation.call is not None:
        return NotLayerwise(f"{operation.name} depends on more than each node's in-edges and their sources' values")
    return NotLayerwise(f"{operation.name} depends on all of the subgraph's nodes or edges")


def _first_sum(program: Program, needed: dict[str, NeededRows]) -> Any:
    """Return `TrimPlan.first_sum`."""
    last, found = max(each.hops for each in needed.values()), set[str | None]()
    for operation in (each for each in program.operations if each.node.name in needed):
        rows, call = needed[operation.node.name], operation.call
        reads_x = call is not None and program.inputs.get(call.source) == ("x", 0)
        if call is not None and rows.hops == last - 1:
            is_plain = rows.method == "fused" and reads_x and not call.others
            found.add(plain_sum(operation.module) if is_plain and not any(program.edge_types.values()) else None)
        elif reads_x or (rows.hops == last - 2 and reads_sources_edges(operation.module)):
            found.add(None)  # It sums `x` over other edges, or counts those of the last hop in its degrees.
    return found.pop() if len(found) == 1 else None


def _tensors(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


def _versions(value: Any) -> list[int]:
    return [each._version for each in _tensors(value)]


def _storages(value: Any) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in _tensors(value)}


def _cloned(value: Any) -> Any:
    """Copy tensors, but not parameters, which may be large."""
    if not _tensors(value) or isinstance(value, torch.nn.Parameter):
        return value
    return tree_map_only(Tensor, Tensor.clone, value)


def _comparable(value: Any) -> list[Tensor]:
    """Return a result's tensors as floats, with numbers in place of infinities, such as a mask's before a softmax."""
    return [each.detach().double().nan_to_num(torch.nan, 1, -1) for each in _tensors(value)]
