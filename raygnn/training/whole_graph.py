"""A trainer's passes over the whole graph: the epochs of `full_graph` training, and layer-wise prediction."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from raygnn.fullgraph.aggregation.base import Gradients
from raygnn.fullgraph.calibration import measure_costs, measure_link, untimed_costs
from raygnn.fullgraph.exchange import all_to_all, talk_over
from raygnn.fullgraph.passes import Pass
from raygnn.fullgraph.stack import Stack
from raygnn.fullgraph.toy import make_stack, warm_up
from raygnn.fullgraph.tracing import NotAStack
from raygnn.fullgraph.workspace import Workspace
from raygnn.learning import classification
from raygnn.planning.costs import Costs, share_out
from raygnn.planning.dependencies import Tracer
from raygnn.planning.splitting import Split
from raygnn.planning.whole_memory import Budget
from raygnn.sampling.kernels import compiling
from raygnn.sampling.sampler import step_key
from raygnn.sampling.schedule import Agenda, Step
from raygnn.sampling.seeds import Seeds
from raygnn.sampling.view import GraphView
from raygnn.sampling.whole import StoredNeighbourhoods
from raygnn.spec.errors import Fault, InputError, NoRoom
from raygnn.storage.local_copy import LocalArrays
from raygnn.storage.space import Space
from raygnn.training.devices import memory_budget
from raygnn.training.group import Group
from raygnn.training.messages import Check, PassReport, TrainerSetup
from raygnn.training.replica import MOST_PARAMETERS_IN_FLOAT64
from raygnn.training.steps import Outputs, Work


@dataclass(frozen=True)
class Surroundings:
    """What a trainer has for its passes during one generation."""

    targets: LocalArrays
    table_bytes: int
    """Of the host's memory."""
    folder: Path | None
    """For the tables beyond that."""


class WholeGraphSteps:
    def __init__(self, module: nn.Module, setup: TrainerSetup, device: torch.device) -> None:
        self._module, self._setup, self._device = module, setup, device
        self._stack = functools.cache(self._make_stack)
        self._training: Pass | None = None
        self._validation: Pass | None = None
        self._found: tuple[np.ndarray, Tensor] | None = None
        self._workspace: Workspace | None = None

    def get_ready(self) -> None:
        """Refuse a model or a budget that will not do, and load all that a pass needs."""
        learns, name = self._setup.schedule.epochs > 0, type(self._module).__name__
        try:
            stacks = [self._stack(training=False, repeated=False)]
            if learns:
                stacks += [self._stack(training=mode, repeated=True) for mode in (False, True)]
        except NotAStack as reason:
            raise InputError(
                f"model: {name} cannot be trained on the whole graph, since {reason}. It must be a stack of PyG "
                "layers, each called as layer(x, edge_index), with work on single nodes between them. Change it, or "
                "set training.mode to sampled"
            ) from None
        if refusal := self._budget().refusal():
            raise InputError(refusal)
        with compiling():
            warm_up(stacks[-1], self._setup.manifest.node_types[0].features, self._device, self._is_bf16)

    def obstacle(self) -> str | None:
        """Say why the model cannot predict layer by layer, if it cannot."""
        try:
            self._stack(training=False, repeated=False)
        except NotAStack as reason:
            return str(reason)
        return None

    def begin(self, agenda: Agenda, view: GraphView, around: Surroundings, group: Group, check: Check) -> PassReport:
        """Plan the epochs' passes, or else plan and make the one that all of the agenda's splits need."""
        self.stop()
        budget, setup = self._budget(), self._setup
        if refusal := budget.refusal():
            raise NoRoom(refusal)
        space = Space(around.table_bytes, around.folder)
        self._workspace = workspace = Workspace(
            self._device,
            space,
            budget.chunk,
            device_room=(budget.tables or 0) * budget.on_gpu,
            bf16=self._is_bf16,
            on_check=check,
        )
        if not budget.on_gpu and budget.tables is not None:
            space.limit, workspace.most_bytes = min(space.limit, budget.tables), 3 * budget.chunk
        try:
            self._seeds = Seeds(around.targets, setup.schedule)
        except OSError as error:
            raise Fault(f"The holder of the node's seeds has ended: {error}") from None
        self._group, self._graph = group, StoredNeighbourhoods(view, budget.batch, workspace.check)
        if agenda.splits:
            return self._predict(agenda, workspace)

        stack = self._stack(training=True, repeated=True)
        costs = self._share_out(stack, workspace)
        crossing = max(costs.message_bytes, default=0) * min(self._graph.nodes, self._graph.edges // group.size)
        costs = replace(costs, link=measure_link(group, crossing, workspace))
        self._training, split = self._plan(stack, costs, [self._seeds.nodes("train")], setup.remote_neighbors)
        self._training.prepare()
        self._y = self._labels(self._training.wanted, space)
        if setup.schedule.sizes["val"]:
            stack = self._stack(training=False, repeated=True)
            forward = replace(untimed_costs(stack, self._graph), link=costs.link)
            if stack.depth == costs.depth:  # The forward pass is about a third of the arithmetic.
                forward = replace(
                    forward, vertex_s=[s / 3 for s in costs.vertex_s], edge_s=[s / 2 for s in costs.edge_s]
                )
            self._validation = self._plan(stack, forward, [self._seeds.nodes("val")], setup.remote_neighbors)[0]
            self._validation.prepare()
        return PassReport(split, costs)

    def stop(self) -> None:
        """Drop the tables, and unmap the node's files, whose holder may be lost."""
        self._training = self._validation = self._found = None
        for name in ("_graph", "_seeds"):
            vars(self).pop(name, None)

    def usage(self) -> dict[str, int]:
        """Since `begin`."""
        if (workspace := self._workspace) is None:
            return {}
        sizes = {"chunk_bytes": workspace.chunk_bytes, "disk_bytes": workspace.space.most_on_disk}
        return {"chunks": workspace.chunks, "halvings": workspace.halvings, **sizes}

    def find_gradient(self, step: Step, work: Work) -> list[float]:
        assert self._training is not None
        parameters, seeds = self._training.stack.parameters, self._setup.schedule.size(step)
        is_small = sum(parameter.numel() for parameter in parameters) <= MOST_PARAMETERS_IN_FLOAT64
        gradients = Gradients(parameters, torch.float64 if is_small else torch.float32)

        def loss(out: Tensor, span: slice) -> Tensor:
            return classification.summed_loss(out, self._y[span].to(out.device).long()) / seeds

        with work.computing():
            self._training.learn(step_key(self._setup.schedule, step), loss, gradients)
        total = gradients.flat.cpu()
        self._group.start_sum(total)()
        gradients.flat.copy_(total)
        for parameter, part in gradients.parts.items():
            parameter.grad = part.view(parameter.shape).to(parameter.dtype)
        work.remote_bytes += self._training.take_sent_bytes()
        return [float(total[-1]) * seeds]

    def outputs(self, step: Step, work: Work) -> Iterator[Outputs]:
        """A step takes its split's seeds in their order, and each trainer those that it owns."""
        if self._validation is not None:
            self._found = None
            self._found = self._validation.wanted, self._validation.outputs(key=0)
            work.remote_bytes += self._validation.take_sent_bytes()
        assert self._found is not None
        (wanted, table), classes = self._found, self._stack(training=False, repeated=False).classes
        nodes, first = self._nodes_of(step), step.index * self._setup.schedule.batch_size
        for span in self._graph.spans(len(nodes), 128 + 32 * table.shape[1]):
            if len(own := span.start + np.flatnonzero(self._owns(nodes[span]))):
                rows, y = self._seeds.rows_and_labels(step.split, first + own)
                out = table[torch.from_numpy(np.searchsorted(wanted, nodes[own]))]
                embeddings = out[:, classes:] if self._setup.embeddings else None
                yield Outputs(rows, torch.from_numpy(y).long(), out[:, :classes], embeddings)

    @property
    def _is_bf16(self) -> bool:
        return self._setup.precision == "bf16"

    def _make_stack(self, *, training: bool, repeated: bool) -> Stack:
        setup = self._setup
        return make_stack(
            self._module,
            setup.manifest.node_types[0].features,
            self._device,
            is_users=setup.recipe.built_in is None,
            training=training,
            repeated=repeated,
            embeddings=setup.embeddings,
        )

    def _budget(self) -> Budget:
        total, parameters = memory_budget(self._device, self._setup.device_memory), self._module.parameters()
        count = sum(parameter.numel() for parameter in parameters)
        return Budget(total, self._device.type == "cuda", torch.get_num_threads(), count, self._setup.manifest.nodes)

    def _predict(self, agenda: Agenda, workspace: Workspace) -> PassReport:
        """A pass that runs once gains nothing from caching."""
        stack = self._stack(training=False, repeated=False)
        costs = self._share_out(stack, workspace)
        seeds = [self._nodes_of(step) for step in agenda.steps(self._setup.schedule)]
        run, split = self._plan(stack, costs, seeds, "communicate")
        self._found = run.wanted, run.outputs(key=0)
        return PassReport(split, costs)

    def _share_out(self, stack: Stack, workspace: Workspace) -> Costs:
        graph, group = self._graph, self._group
        costs = untimed_costs(stack, graph)
        if stack.training or group.size > 1:
            costs = measure_costs(stack, graph, graph.nodes // group.size, workspace)
        levels = costs.depth + 1
        own_s = np.array([costs.computing_s([graph.nodes] * levels, [graph.edges] * levels) + 1e-9])
        seconds = np.concatenate(all_to_all(group, [own_s] * group.size)).tolist()
        self._bounds = share_out(self._setup.manifest.node_types[0].offsets, seconds)
        return costs

    def _plan(self, stack: Stack, costs: Costs, seeds: Sequence[np.ndarray], strategy: str) -> tuple[Pass, Split]:
        assert self._workspace is not None
        graph, group, workspace = self._graph, self._group, self._workspace
        wanted = np.concatenate([np.empty(0, np.int32), *(nodes[self._owns(nodes)] for nodes in seeds)])
        room = workspace.space.limit - workspace.space.used + workspace.device_room
        tracer = Tracer(graph, self._bounds, group.rank, costs, workspace.space, room)
        dependencies, split = talk_over(group, tracer.decide(wanted, strategy))
        return Pass(stack, dependencies, graph, workspace, group), split

    def _labels(self, wanted: np.ndarray, space: Space) -> Tensor:
        nodes = self._seeds.nodes("train")
        own = np.flatnonzero(self._owns(nodes))
        y = space.zeros(len(wanted), np.int32)
        y[np.searchsorted(wanted, nodes[own])] = self._seeds.rows_and_labels("train", own)[1]
        return torch.from_numpy(y)

    def _nodes_of(self, step: Step) -> np.ndarray:
        size = self._setup.schedule.batch_size
        return self._seeds.nodes(step.split)[step.index * size : (step.index + 1) * size]

    def _owns(self, nodes: np.ndarray) -> np.ndarray:
        return (self._bounds[self._group.rank] <= nodes) & (nodes < self._bounds[self._group.rank + 1])
