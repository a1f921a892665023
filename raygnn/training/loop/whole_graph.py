"""A trainer's passes over the whole graph: the epochs of `full_graph` training, and layer-wise prediction."""

import functools
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from raygnn.fullgraph.aggregation.base import Gradients
from raygnn.fullgraph.hybrid.dependencies import ONCE
from raygnn.fullgraph.hybrid.splitting import Split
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
from raygnn.training.loop.edge_loss import EdgeLoss
from raygnn.training.loop.passes import PassSteps, check_budget
from raygnn.training.loop.steps import Candidates, Outputs
from raygnn.training.messages import PassReport, TrainerSetup


class WholeGraphSteps(PassSteps):
    """Steps for a model that can be traced into a `Stack` of layers, and sees the graph as one of a single type."""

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
        self._on_edges = setup.manifest.targets.edges is not None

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
            self._graph, self._graph.ids.offsets, stack, group, self._device_ring, workspace
        )
        everything = [np.arange(count := self._graph.nodes * self._on_edges, dtype=id_dtype(count))]
        if step_range.splits:
            wanted = everything if self._on_edges else list(map(self._nodes_of, step_range.steps(setup.schedule)))
            run, split = planner.plan(stack, wanted, ONCE)
            self._keep(run)
            return PassReport(split, planner.costs)

        def plan(stack: Stack, split: str) -> tuple[Pass, Split]:
            wanted = everything if self._on_edges else [context.seeds.nodes(split)]
            run, how = planner.plan(stack, wanted, setup.remote_neighbors)
            run.prepare()
            return run, how

        self._training, split = plan(stack, "train")
        if self._on_edges:
            self._edge_loss = EdgeLoss(self._task, setup, context.seeds, self._graph.ids, workspace, self._send)
            self._tables = [workspace.table(len(self._training.wanted), stack.outputs, False) for _ in range(2)]
        else:
            self._y = self._labels(self._training.wanted, workspace.space)
        if setup.schedule.sizes["val"]:
            self._validation = plan(self._stack(training=False, repeated=True), "val")[0]
        for each in filter(None, (self._training, self._validation)):
            each.exchange_on_device(self._device_ring)
        self._training.use_spare_memory()
        return PassReport(split, planner.costs)

    def stop(self) -> None:
        super().stop()
        self._training = self._validation = self._found = self._device_group = None
        for name in ("_graph", "_planner", "_y", "_edge_loss", "_tables"):
            vars(self).pop(name, None)

    def find_gradient(self, step: Step) -> list[float]:
        """Run forward and backward over the whole graph, all-reduce the gradients, and return the summed loss."""
        assert self._training is not None
        run, schedule, self._found, self._rows = self._training, self._setup.schedule, None, {}
        parameters = [*run.stack.parameters, *(self._edge_loss.parameters if self._on_edges else ())]
        is_small = sum(parameter.numel() for parameter in parameters) <= MOST_PARAMETERS_IN_FLOAT64
        gradients = Gradients(parameters, torch.float64 if is_small else torch.float32, self._device)
        key, seeds = step_key(schedule, step), schedule.size(step)

        def loss(out: Tensor, span: slice) -> Tensor:
            return self._task.loss(self._task.decoder(out), self._y[span].to(out.device)) / seeds

        if self._on_edges:
            out, gradient = self._tables
            with Phase("forward"):
                outputs = SharedRows(self._planner.bounds, run.outputs(key, out), self._group)
                self._edge_loss.backward(step, outputs, gradient, gradients)
            with Phase("backward"):
                run.backward(key, gradient, gradients)
        else:
            run.learn(key, loss, gradients)
        if run.stack.learned_width:  # Before the all-reduce, so that no rank ends the step before all have pushed.
            with Phase("embeddings"):
                self._graph.push(schedule.number(step), self._group.rank, run.nodes, run.learned_gradient)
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
        self._validate()
        if self._on_edges:
            yield from super().outputs(step)
            return
        assert self._found is not None
        (wanted, table), classes = self._found, self._task.width
        nodes, first = self._nodes_of(step), step.index * self._setup.schedule.batch_size
        for span in self._graph.spans(len(nodes), 128 + 32 * table.shape[1]):
            if len(own := span.start + np.flatnonzero(self._planner.owns(nodes[span]))):
                seeds = self._context.seeds.take(step.split, first + own)
                out = table[torch.from_numpy(np.searchsorted(wanted, nodes[own]))].to(self._device)
                batch = seed_batch(seeds, {"node": np.arange(len(own))}, self._send)
                yield Outputs(seeds, batch, {0: out[:, :classes]}, out[:, classes:] if self._setup.embeddings else None)

    def candidates(self, step: Step, node_type: int) -> Candidates:
        self._validate()
        return super().candidates(step, node_type)

    def _validate(self) -> None:
        """Run the validation pass, unless it has run since the last training step."""
        if self._validation is not None and self._found is None and not self._rows:
            self._keep(self._validation)

    def _keep(self, run: Pass) -> None:
        """Run a pass, and keep its outputs for the steps that follow."""
        out, ids, bounds = run.outputs(key=0), self._graph.ids, self._planner.bounds
        if not self._on_edges:
            self._found = run.wanted, out
            return
        own = {node_type: out[positions] for node_type, positions, _ in ids.split(run.wanted)}
        self._rows = {
            at: SharedRows(ids.bounds_of(at, bounds), own.get(at, out[:0]), self._group)
            for at in self._setup.dims.wanted
        }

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
            learned_width=setup.dims.learned[0] * repeated,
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
