"""Builds a model's `Stack`, and checks it and warms it up on the trial graph before it meets the real one."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from raygnn.fullgraph.aggregation.base import Gradients
from raygnn.fullgraph.edges import Edges
from raygnn.fullgraph.exchange import add_at
from raygnn.fullgraph.hybrid import caching
from raygnn.fullgraph.traced.inputs import Inputs
from raygnn.fullgraph.traced.stack import Stack
from raygnn.fullgraph.traced.tracing import check_learnable
from raygnn.fullgraph.traced.trial_neighbourhoods import TrialNeighbourhoods
from raygnn.fullgraph.workspace import Workspace
from raygnn.graph.format.schema import Features
from raygnn.models.tracing.tracer import NotLayerwise
from raygnn.spec.units import GB, MB
from raygnn.storage.space import Space

_TRIAL_NODES, _TRIAL_DEGREE, _TRIAL_ENTRIES = 23, 3, 4
_TOLERANCE = 1e-3
_MOST_CHANGED = 2**18  # values of one parameter


def make_stack(
    module: nn.Module,
    features: Features,
    device: torch.device,
    *,
    checked: bool,
    training: bool,
    repeated: bool,
    embeddings: bool = False,
    learned_width: int = 0,
) -> Stack:
    """Split `module` into stages.

    If `checked`, raise `NotLayerwise` unless running them node by node on the trial graph matches the whole model.
    """
    graph = TrialNeighbourhoods(_TRIAL_NODES, _TRIAL_DEGREE, features, _TRIAL_ENTRIES)
    workspace = Workspace(device, Space(GB, None), chunk_bytes=1)  # So every chunk is a single node or edge.
    nodes, everything = np.arange(graph.nodes, dtype=np.int32), slice(0, graph.nodes)
    inputs = Inputs(graph, nodes, workspace)
    x, rows = inputs.features(everything), inputs.rows(everything)
    module.train(training)
    build = partial(Stack, module, x, rows, repeated=repeated, embeddings=embeddings, learned_width=learned_width)
    if not checked:
        return build()
    if training:
        check_learnable(module)
    try:
        stack = build()
        drawn = graph.draw(nodes, -1)
        edge_index = torch.from_numpy(np.stack([drawn.source, np.repeat(nodes, drawn.degree)])).long().to(device)
        x = x if isinstance(x, Tensor) else x.to_dense()
        with torch.no_grad(), without_zeros(module):
            whole = stack.run_whole(x, edge_index, rows, key=0) if training else module(x.clone(), edge_index)
            whole = whole.float().cpu().reshape(graph.nodes, -1)
            in_chunks = graph.whole_pass(stack, workspace).outputs(key=0)[:, : stack.classes]
    except NotLayerwise:
        raise
    except Exception as error:
        raise NotLayerwise(f"it fails on part of a graph, with {type(error).__name__}: {error}") from None
    check_agreement(in_chunks, whole)
    return stack


def agree(found: Tensor, expected: Tensor) -> bool:
    """Tell whether two results differ only by rounding."""
    return torch.allclose(found, expected, _TOLERANCE, _TOLERANCE * float(expected.std()) + 1e-6)


def check_agreement(in_chunks: Tensor, whole: Tensor) -> None:
    if not whole.isfinite().all():
        raise NotLayerwise("it cannot be checked, as its result for features between 0 and 1 is not finite")
    if not agree(in_chunks, whole):
        raise NotLayerwise(
            "its result changes when nodes are taken a few at a time. It may look beyond direct neighbours or at "
            "their degrees in one layer, combine all nodes, or draw random numbers other than by dropout"
        )


@contextmanager
def without_zeros(module: nn.Module) -> Iterator[None]:
    """Temporarily add noise to parameters that are near zero, since those would hide whatever they multiply.

    Only the first rows of a large one are changed, so that this takes no second copy of the model.
    """
    wholes = (torch.atleast_1d(each) for each in module.parameters())
    parts = (each[: 1 + _MOST_CHANGED // max(1, each.shape[1:].numel())] for each in wholes)
    saved, random = [(each, each.clone()) for each in parts], torch.Generator().manual_seed(0)
    try:
        for parameter, _ in saved:
            noise = (0.3 * torch.rand(parameter.shape, generator=random)).to(parameter)
            parameter.add_(noise * (parameter.abs() < _TOLERANCE))
        yield
    finally:
        for parameter, value in saved:
            parameter.copy_(value)


def warm_up(stack: Stack, features: Features, device: torch.device, bf16: bool) -> None:
    """Run a small pass to load its kernels and libraries, so that a trainer's memory does not grow by them later."""
    graph = TrialNeighbourhoods(_TRIAL_NODES, _TRIAL_DEGREE, features, _TRIAL_ENTRIES)
    run = graph.whole_pass(stack, Workspace(device, Space(GB, None), MB, bf16=bf16))
    run.prepare()
    if stack.training:
        run.learn(0, lambda out, span: out.sum(), Gradients(stack.parameters, torch.float32, device))
    else:
        run.outputs(0)
    compile_kernels()


def compile_kernels() -> None:
    space, (indptr, source) = Space(GB, None), (np.zeros(2, dtype) for dtype in (np.int64, np.int32))
    edges = Edges(indptr, source[:0], source[:0]).between(0, 1, space).reversed(0, 1, space)
    edges.targets_of(slice(0, 0))
    for rows in (source, indptr):
        add_at(np.zeros((1, 1), np.float32), rows[:0], np.zeros((0, 1), np.float32))
    caching.compile_kernels()
