"""Whole-graph training by real trainers in a real process group, with no Ray, and by plain PyG."""

import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

from raygnn.fullgraph.hybrid.caching import Caching
from raygnn.fullgraph.hybrid.costs import Link
from raygnn.fullgraph.traced import planner
from raygnn.fullgraph.traced.stack import Stack
from raygnn.fullgraph.workspace import Workspace
from raygnn.graph.format.manifest import SPLITS
from raygnn.models.building import build_network
from raygnn.planning.placement.layout import MemoryTuning
from raygnn.sampling.schedule.steps import StepRange
from raygnn.storage import space
from raygnn.training.distributed.group import RendezvousStore
from raygnn.training.loop import passes
from raygnn.training.loop.trainer import Trainer
from raygnn.training.messages import Rendezvous
from tests.support import ranks as any_ranks
from tests.support.graphs import StoreContents
from tests.support.ranks import pass_resources, setup_for, take_device


@dataclass(frozen=True)
class Conditions:
    chunk_bytes: int | None = None
    on_disk: bool = False
    device_room: int | tuple[int, ...] | None = None
    """For all ranks or for each. On a CPU too, which then takes the way of tables on a GPU."""
    most_rows: int | None = None
    """A backward pass over more runs out of memory."""
    row_s: tuple[float, ...] | None = None
    """How much longer each rank really takes for a row."""
    slowness: tuple[float, ...] | None = (1, 1, 1)
    """Each rank's. With this, costs are made up and `hybrid` caches every other dependency."""


@dataclass
class Trained:
    losses: list
    gradients: dict
    """Of the first step."""
    scores: np.ndarray
    """By input id."""
    splits: list = ()
    usage: list = ()


def _under(conditions, rank, patches):
    def workspace(device, room, chunk_bytes, **rest):
        if (given := conditions.device_room) is not None:
            rest["device_room"] = given if isinstance(given, int) else given[rank]
        return Workspace(device, room, conditions.chunk_bytes or chunk_bytes, **rest)

    def costs(stack, graph, ring, workspace):
        unit, levels = conditions.slowness[rank], range(stack.depth + 1)
        times = {"vertex_s": [unit for _ in levels], "edge_s": [unit * (level > 1) for level in levels]}
        return replace(planner.untimed_costs(stack, graph), **times), conditions.slowness[: ring.size]

    patches.enter_context(mock.patch.object(passes, "Workspace", workspace))
    if conditions.slowness:
        patches.enter_context(mock.patch.object(planner, "measure_costs", costs))
        patches.enter_context(mock.patch.object(planner, "measure_link", lambda *_: Link(10, 10)))
        for way in ("greedily", "wholly"):
            patches.enter_context(mock.patch.object(Caching, way, lambda self, level, nodes, present: nodes[::2]))
    if conditions.most_rows:

        def grad(outputs, inputs, *args, plain=torch.autograd.grad, **keys):
            found = plain(outputs, inputs, *args, **keys)
            if len(inputs[0]) > conditions.most_rows:
                raise torch.OutOfMemoryError
            return found

        patches.enter_context(mock.patch.object(torch.autograd, "grad", grad))
    if conditions.row_s:

        def run(stack, level, inputs, rows, key, targets, plain=Stack.run):
            time.sleep(conditions.row_s[rank] * len(rows.degree))
            return plain(stack, level, inputs, rows, key, targets=targets)

        patches.enter_context(mock.patch.object(Stack, "run", run))
    if conditions.on_disk:
        patches.enter_context(mock.patch.object(space, "_SMALL", 0))


def connected_trainer(store, setup, rendezvous, rank, device, table_bytes, folder, host="127.0.0.1"):
    trainer = Trainer(setup, take_device(device), host)
    resources = pass_resources(store, table_bytes, Path(folder))
    view = store.view(store.parts[rank :: max(2, rendezvous.trainers)])
    trainer.connect(view, None, lambda: None, MemoryTuning(0, 1, 1), resources)
    trainer.join(rendezvous, rank)
    return trainer


def _gradients(module):
    found = {
        name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in module.named_parameters()
    }
    return {name: each.cpu().numpy().copy() for name, each in found.items()}


def run_rank(path, setup, rendezvous, rank, device, conditions):
    store, schedule, losses, scores, gradients = StoreContents(path), setup.schedule, [], {}, None

    def save(split, rows, probabilities):
        scores.update(zip(store.seeds(split, "row")[rows].tolist(), probabilities, strict=True))

    with ExitStack() as patches:
        _under(conditions, rank, patches)
        folder = patches.enter_context(tempfile.TemporaryDirectory())
        trainer = connected_trainer(store, setup, rendezvous, rank, device, 0 if conditions.on_disk else 2**32, folder)
        patches.callback(trainer.leave)
        report = trainer.begin(step_range := StepRange(range(schedule.epochs)))
        for step in step_range.steps(schedule):
            if step.learns:
                losses.append(trainer.learn(step).metric_states[0].mean_loss)
                gradients = gradients or _gradients(trainer.network.module)
            else:
                trainer.evaluate(step)
        usage = trainer.usage()
        trainer.begin(step_range := StepRange(splits=SPLITS, layerwise=True))
        for step in step_range.steps(schedule):
            trainer.evaluate(step, save)
    return losses, gradients, scores, report.split, usage


def _run_under(conditions, path, setup, rendezvous, rank, *rest):
    with ExitStack() as patches:
        _under(conditions, rank, patches)
        if conditions.on_disk:
            folder = Path(patches.enter_context(tempfile.TemporaryDirectory()))
            resources = partial(pass_resources, table_bytes=0, folder=folder)
            patches.enter_context(mock.patch.object(any_ranks, "pass_resources", resources))
        return any_ranks.run_rank(path, setup, rendezvous, rank, *rest)


def train_under(conditions, ranks, store, trainers, **keys):
    """As `Ranks.train`, which serves any task and learned embeddings."""
    with mock.patch.object(any_ranks, "run_rank", partial(_run_under, conditions)):
        return ranks.train(store, trainers, **keys)


def whole_setup(store, **keys):
    return setup_for(store, **keys | {"training": {"mode": "full_graph", **keys.get("training", {})}})


def train_whole(ranks, store, trainers=1, conditions=Conditions(), devices=None, **keys):
    setup, rendezvous_store = whole_setup(store, **keys), RendezvousStore("127.0.0.1", one_node=True)
    rendezvous, ranked = Rendezvous(rendezvous_store.place, 1, trainers, 60), enumerate(devices or ["cpu"] * trainers)
    results = ranks.together(run_rank, [(store.path, setup, rendezvous, *each, conditions) for each in ranked])
    losses, gradients, scores, splits, usage = zip(*results, strict=True)
    assert all(each == losses[0] for each in losses)
    scores = {node: row for each in scores for node, row in each.items()}
    return Trained(losses[0], gradients[0], np.stack([scores[node] for node in range(len(scores))]), splits, usage)


def train_with_pyg(store, arrays, **keys):
    """From the same first weights. The model must have no dropout."""
    setup = whole_setup(store, **keys)
    x, edge_index, y, train = (torch.as_tensor(arrays[name]) for name in ("x", "edge_index", "y", "train_idx"))
    module, losses, gradients = (
        build_network(setup.model_config, setup.dims, setup.schedule.seed).module.eval(),
        [],
        None,
    )
    module(x, edge_index)
    optimizer = torch.optim.Adam(module.parameters(), setup.optimization.lr)
    for _ in range(setup.schedule.epochs):
        optimizer.zero_grad()
        loss = F.cross_entropy(module.train()(x, edge_index)[train], y[train])
        loss.backward()
        gradients = gradients or _gradients(module)
        optimizer.step()
        losses.append(loss.item())
    return Trained(losses, gradients, module.eval()(x, edge_index).softmax(dim=1).detach().numpy())


def assert_same(ours, theirs, tolerance=1e-4):
    np.testing.assert_allclose(ours.losses, theirs.losses, atol=tolerance)
    np.testing.assert_allclose(ours.scores, theirs.scores, atol=tolerance)
    assert ours.gradients.keys() == theirs.gradients.keys()
    for name, gradient in theirs.gradients.items():
        np.testing.assert_allclose(ours.gradients[name], gradient, atol=tolerance / 10, rtol=tolerance, err_msg=name)
