"""A trainer's passes over the whole graph: the epochs of `full_graph` training, and layer-wise prediction."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from raygnn.fullgraph.aggregation.base import Gradients
from raygnn.fullgraph.passes import Pass
from raygnn.fullgraph.sharing import Sharing
from raygnn.fullgraph.stack import Stack
from raygnn.fullgraph.tracing import NotAStack
from raygnn.fullgraph.trial import make_stack, warm_up
from raygnn.fullgraph.workspace import Workspace
from raygnn.learning import classification
from raygnn.planning.whole_memory import Budget
from raygnn.sampling.kernels import compiling
from raygnn.sampling.sampler import step_key
from raygnn.sampling.schedule import Agenda, Step
from raygnn.sampling.seeds import Seeds
from raygnn.sampling.view import GraphView
from raygnn.sampling.whole import StoredNeighbourhoods
from raygnn.spec.errors import Fault, InputError, NoRoom
from raygnn.spec.units import format_size
from raygnn.storage.local_copy import LocalArrays
from raygnn.storage.space import Space
from raygnn.training.devices import memory_budget, return_freed_memory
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
    note_work: Callable[[], object] = lambda: None
    """Is called now and then while a pass gets further, so that it may take as long as it needs."""


class WholeGraphSteps:
    def __init__(self, module: nn.Module, setup: TrainerSetup, device: torch.device) -> None:
        self._module, self._setup, self._device = module, setup, device
        self._stack, self._needs_checking = functools.cache(self._make_stack), setup.recipe.built_in is None
        self._training: Pass | None = None
        self._validation: Pass | None = None
        self._found: tuple[np.ndarray, Tensor] | None = None
        self._workspace: Workspace | None = None

    def check_budget(self) -> None:
        if refusal := self._budget(self._setup.schedule.shards).refusal():
            raise InputError(refusal)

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
        self._needs_checking = False
        self.check_budget()
        with compiling():
            warm_up(stacks[-1], self._setup.manifest.node_types[0].features, self._device, self._is_bf16)

    def forget_traces(self) -> None:
        """Call this when weights are loaded. What a model computes from its buffers alone is a constant in a trace."""
        self._stack.cache_clear()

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
        return_freed_memory()  # The error that ended the last generation may still hold its tables.
        if refusal := self._budget(self._setup.schedule.shards).refusal():
            raise NoRoom(refusal)
        if around.table_bytes < 0:
            raise NoRoom(f"A trainer's node is {format_size(-around.table_bytes)} short of memory for planning it")
        budget, setup = self._budget(group.size), self._setup

        def on_check() -> None:
            around.note_work()
            check()

        space = Space(around.table_bytes, around.folder)
        self._workspace = workspace = Workspace(
            self._device,
            space,
            budget.chunk,
            device_room=(budget.tables or 0) * budget.on_gpu,
            bf16=self._is_bf16,
            on_check=on_check,
        )
        if not budget.on_gpu and budget.tables is not None and budget.free is not None:
            space.limit = min(space.limit, budget.tables)
            workspace.most_bytes = budget.free - space.limit
        try:
            self._seeds = Seeds(around.targets, setup.schedule)
        except OSError as error:
            raise Fault(f"The holder of the node's seeds has ended: {error}") from None
        self._group, self._graph = group, StoredNeighbourhoods(view, budget.batch, workspace.check)
        stack = self._stack(training=not agenda.splits, repeated=not agenda.splits)
        self._sharing = sharing = Sharing(self._graph, setup.manifest.node_types[0].offsets, stack, group, workspace)
        if agenda.splits:  # A pass that runs once gains nothing from caching.
            run, split = sharing.plan(stack, list(map(self._nodes_of, agenda.steps(setup.schedule))), "communicate")
            self._found = run.wanted, run.outputs(key=0)
            return PassReport(split, sharing.costs)

        self._training, split = sharing.plan(stack, [self._seeds.nodes("train")], setup.remote_neighbors)
        self._training.prepare()
        self._y = self._labels(self._training.wanted, space)
        if setup.schedule.sizes["val"]:
            stack = self._stack(training=False, repeated=True)
            self._validation = sharing.plan(stack, [self._seeds.nodes("val")], setup.remote_neighbors)[0]
            self._validation.prepare()
        self._training.use_spare_memory()
        return PassReport(split, sharing.costs)

    def stop(self) -> None:
        """Drop the tables, and unmap the node's files, whose holder may be lost."""
        self._training = self._validation = self._found = None
        for name in ("_graph", "_seeds", "_sharing", "_y"):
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
            if len(own := span.start + np.flatnonzero(self._sharing.owns(nodes[span]))):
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
            checked=self._needs_checking,
            training=training,
            repeated=repeated,
            embeddings=setup.embeddings,
        )

    def _budget(self, trainers: int) -> Budget:
        total, on_gpu = memory_budget(self._device, self._setup.device_memory), self._device.type == "cuda"
        parameters = sum(parameter.numel() for parameter in self._module.parameters() if not is_lazy(parameter))
        return Budget(total, on_gpu, torch.get_num_threads(), parameters, self._setup.manifest.nodes, trainers)

    def _labels(self, wanted: np.ndarray, space: Space) -> Tensor:
        nodes = self._seeds.nodes("train")
        own = np.flatnonzero(self._sharing.owns(nodes))
        y = space.zeros(len(wanted), np.int32)
        y[np.searchsorted(wanted, nodes[own])] = self._seeds.rows_and_labels("train", own)[1]
        return torch.from_numpy(y)

    def _nodes_of(self, step: Step) -> np.ndarray:
        size = self._setup.schedule.batch_size
        return self._seeds.nodes(step.split)[step.index * size : (step.index + 1) * size]
