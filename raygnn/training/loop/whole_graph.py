"""A trainer's passes over the whole graph: the epochs of `full_graph` training, and layer-wise prediction."""

import functools
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from raygnn.fullgraph.aggregation.base import Gradients
from raygnn.fullgraph.hybrid.dependencies import ONCE
from raygnn.fullgraph.shared_rows import SharedRows
from raygnn.fullgraph.traced.passes import Pass
from raygnn.fullgraph.traced.planner import PassPlanner
from raygnn.fullgraph.traced.stack import Stack
from raygnn.fullgraph.traced.trial import make_stack, warm_up
from raygnn.fullgraph.workspace import Workspace
from raygnn.graph.compiled import compile_once, id_dtype
from raygnn.models.tracing.tracer import NotLayerwise
from raygnn.models.user.calling import PlainCall
from raygnn.planning.memory.footprint import MOST_PARAMETERS_IN_FLOAT64
from raygnn.planning.memory.whole_graph import Budget
from raygnn.sampling.neighbors.sampler import step_key
from raygnn.sampling.schedule.steps import Step, StepRange
from raygnn.spec.errors import InputError
from raygnn.storage.space import Space
from raygnn.tasks.heads import TaskHead
from raygnn.telemetry.metering import Phase
from raygnn.training.data.embeddings import CompletedNeighbourhoods
from raygnn.training.data.loading import seed_batch
from raygnn.training.distributed.group import Group
from raygnn.training.loop.passes import PassSteps, check_budget
from raygnn.training.loop.steps import Outputs
from raygnn.training.messages import PassReport, TrainerSetup


class WholeGraphSteps(PassSteps):
    """Steps for a model on a homogeneous graph that can be traced into a `Stack` of layers."""

    def __init__(self, module: nn.Module, task: TaskHead, setup: TrainerSetup, device: torch.device) -> None:
        super().__init__(module, task, setup, device)
        self._stack = functools.cache(self._make_stack)
        # Layers that a built-in model splits itself are known to be exact. Any others are first tried on a small graph.
        built_in = setup.model_config.homogeneous
        self._needs_checking = built_in is None or not all(map(built_in.layerwise, cast(Any, module).convs))
        self._features = setup.dims.inputs(setup.manifest.node_types[0].features)
        self._training: Pass | None = None
        self._validation: Pass | None = None
        self._found: tuple[np.ndarray, Tensor] | None = None
        self._device_group: Group | None = None

    def get_ready(self) -> None:
        learns = self._setup.schedule.epochs > 0
        name = type(self._module.model if isinstance(self._module, PlainCall) else self._module).__name__
        try:
            stacks = [self._stack(training=False, repeated=False)]
            if learns:
                stacks += [self._stack(training=mode, repeated=True) for mode in (False, True)]
        except NotLayerwise as reason:
            raise InputError(
                f"model: {name} cannot be trained on the whole graph, since {reason}. It must be a stack of PyG "
                "layers, each called as layer(x, edge_index), with work on single nodes between them. Change it, or "
                "set training.mode to sampled"
            ) from None
        self._needs_checking = False
        check_budget(self._module, self._setup, self._device)
        compile_once(lambda: warm_up(stacks[-1], self._features, self._device, self._setup.precision == "bf16"))

    def forget_traces(self) -> None:
        self._stack.cache_clear()

    def _analyse(self) -> Stack:
        return self._stack(training=False, repeated=False)

    def _begin(self, step_range: StepRange, workspace: Workspace, budget: Budget) -> PassReport:
        setup, context, group = self._setup, self._context, self._group
        reading = budget.batch, workspace.check, setup.needs_weighted_degrees, workspace.cached
        self._graph = CompletedNeighbourhoods(context.view, setup.dims, context.learned, *reading)
        stack = self._stack(training=not step_range.splits, repeated=not step_range.splits)
        self._planner = planner = PassPlanner(
            self._graph, setup.manifest.node_types[0].offsets, stack, group, self._device_ring, workspace
        )
        if step_range.splits:
            on_edges, count = setup.manifest.targets.edges is not None, self._graph.nodes
            wanted = (
                [np.arange(count, dtype=id_dtype(count))]
                if on_edges
                else map(self._nodes_of, step_range.steps(setup.schedule))
            )
            run, split = planner.plan(stack, list(wanted), ONCE)
            self._found = run.wanted, run.outputs(key=0)
            self._rows = {0: SharedRows(planner.bounds, self._found[1], group)} if on_edges else {}
            return PassReport(split, planner.costs)

        self._training, split = planner.plan(stack, [self._context.seeds.nodes("train")], setup.remote_neighbors)
        self._training.prepare()
        self._y = self._labels(self._training.wanted, workspace.space)
        if setup.schedule.sizes["val"]:
            stack = self._stack(training=False, repeated=True)
            self._validation = planner.plan(stack, [self._context.seeds.nodes("val")], setup.remote_neighbors)[0]
            self._validation.prepare()
        for each in filter(None, (self._training, self._validation)):
            each.exchange_on_device(self._device_ring)
        self._training.use_spare_memory()
        return PassReport(split, planner.costs)

    def stop(self) -> None:
        super().stop()
        self._training = self._validation = self._found = self._device_group = None
        for name in ("_graph", "_planner", "_y"):
            vars(self).pop(name, None)

    def find_gradient(self, step: Step) -> list[float]:
        """Run forward and backward over the whole graph, all-reduce the gradients, and return the summed loss."""
        assert self._training is not None
        parameters, seeds = self._training.stack.parameters, self._setup.schedule.size(step)
        is_small = sum(parameter.numel() for parameter in parameters) <= MOST_PARAMETERS_IN_FLOAT64
        gradients = Gradients(parameters, torch.float64 if is_small else torch.float32)

        def loss(out: Tensor, span: slice) -> Tensor:
            return self._task.loss(self._task.decoder(out), self._y[span].to(out.device)) / seeds

        self._training.learn(step_key(self._setup.schedule, step), loss, gradients)
        with Phase("allreduce"):
            if self._device_group is not None:
                self._device_group.start_sum(gradients.flat)()
            elif self._group.size > 1:
                on_host = gradients.flat.cpu()
                self._group.start_sum(on_host)()
                gradients.flat.copy_(on_host)
            for parameter, part in gradients.parts.items():
                parameter.grad = part.view(parameter.shape).to(parameter.dtype)
        return [float(gradients.flat[-1]) * seeds]

    def outputs(self, step: Step) -> Iterator[Outputs]:
        """Yield the outputs for the step's nodes that this trainer owns, or for an equal share of the step's edges."""
        if self._rows:
            yield from super().outputs(step)
            return
        if self._validation is not None:
            self._found = None
            self._found = self._validation.wanted, self._validation.outputs(key=0)
        assert self._found is not None
        (wanted, table), classes = self._found, self._task.width
        nodes, first = self._nodes_of(step), step.index * self._setup.schedule.batch_size
        for span in self._graph.spans(len(nodes), 128 + 32 * table.shape[1]):
            if len(own := span.start + np.flatnonzero(self._planner.owns(nodes[span]))):
                seeds = self._context.seeds.take(step.split, first + own)
                out = table[torch.from_numpy(np.searchsorted(wanted, nodes[own]))].to(self._device)
                batch = seed_batch(seeds, {"node": np.arange(len(own))}, self._send)
                yield Outputs(seeds, batch, {0: out[:, :classes]}, out[:, classes:] if self._setup.embeddings else None)

    def _device_ring(self) -> Group:
        """Return the group for tensors on the device. Once the ranks have joined it, it sums their gradients too."""
        self._device_group = self._join_device_group()
        return self._device_group

    def _make_stack(self, *, training: bool, repeated: bool) -> Stack:
        setup = self._setup
        return make_stack(
            self._module,
            self._features,
            self._device,
            checked=self._needs_checking,
            training=training,
            repeated=repeated,
            embeddings=setup.embeddings,
        )

    def _labels(self, wanted: np.ndarray, space: Space) -> Tensor:
        """Return the training labels of this trainer's nodes, in the order of `wanted`."""
        nodes = self._context.seeds.nodes("train")
        own = np.flatnonzero(self._planner.owns(nodes))
        labels = self._context.seeds.take("train", own).y
        assert labels is not None
        y = space.zeros((len(wanted), *labels.shape[1:]), labels.dtype)
        y[np.searchsorted(wanted, nodes[own])] = labels
        return torch.from_numpy(y)

    def _nodes_of(self, step: Step) -> np.ndarray:
        size = self._setup.schedule.batch_size
        return self._context.seeds.nodes(step.split, slice(step.index * size, (step.index + 1) * size))
