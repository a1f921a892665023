"""What `WholeGraphSteps` and `ReplayedSteps` share: a pass's memory budget, and reading its outputs step by step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from raygnn.fullgraph.shared_rows import SharedRows
from raygnn.fullgraph.workspace import Workspace
from raygnn.models.tracing.tracer import NotLayerwise
from raygnn.planning.memory.whole_graph import Budget
from raygnn.sampling.features.reader import FeatureReader
from raygnn.sampling.neighbors.sampler import SeedNodes
from raygnn.sampling.schedule.steps import Step, StepRange
from raygnn.spec.errors import InputError, NoRoom
from raygnn.storage.space import Space
from raygnn.tasks.heads import TaskHead
from raygnn.training.data.devices import memory_budget, return_freed_memory
from raygnn.training.data.loading import seed_batch
from raygnn.training.distributed.group import Group
from raygnn.training.loop.steps import Candidates, Outputs, StepContext
from raygnn.training.messages import PassReport, TrainerSetup


def pass_budget(module: nn.Module, setup: TrainerSetup, device: torch.device, trainers: int) -> Budget:
    """Return the memory budget of this trainer's device for a pass over the whole graph."""
    total, on_gpu = memory_budget(device, setup.device_memory), device.type == "cuda"
    parameters = sum(parameter.numel() for parameter in module.parameters() if not is_lazy(parameter))
    threads, nodes, optimizer = torch.get_num_threads(), setup.manifest.nodes, setup.optimization.optimizer
    copies = optimizer.moments + optimizer.temporaries
    return Budget(total, on_gpu, threads, parameters, nodes, trainers, optimiser_copies=copies)


def check_budget(module: nn.Module, setup: TrainerSetup, device: torch.device) -> None:
    """Raise an `InputError` if the device is too small for a pass over the whole graph."""
    if refusal := pass_budget(module, setup, device, setup.schedule.shards).refusal():
        raise InputError(refusal)


class PassSteps(ABC):
    """The base class for steps that are computed layer by layer over the whole graph, without sampling."""

    def __init__(self, module: nn.Module, task: TaskHead, setup: TrainerSetup, device: torch.device) -> None:
        self._module, self._task, self._setup, self._device = module, task, setup, device
        self._workspace: Workspace | None = None
        self._rows: dict[int, SharedRows] = {}

    @abstractmethod
    def get_ready(self) -> None:
        """Check that the model and the memory budget allow a pass, and load all that a pass needs."""

    @abstractmethod
    def forget_traces(self) -> None:
        """Drop the cached traces of the model. Call this after loading weights.

        A trace holds whatever the model computes from its buffers alone as a constant, which would then be stale.
        """

    @abstractmethod
    def _analyse(self) -> object:
        """Raise `NotLayerwise` if the model cannot predict layer by layer."""

    @abstractmethod
    def _begin(self, step_range: StepRange, workspace: Workspace, budget: Budget) -> PassReport | None: ...

    def obstacle(self) -> str | None:
        """Return the reason why the model cannot predict layer by layer, or None if it can."""
        try:
            self._analyse()
        except NotLayerwise as reason:
            return str(reason)
        return None

    def begin(
        self,
        step_range: StepRange,
        context: StepContext,
        group: Group,
        device_group: Callable[[], Group],
        cached: FeatureReader | None = None,
    ) -> PassReport | None:
        """Plan the passes of `step_range`'s epochs, or plan and run the one pass that its splits share.

        `group` is for tensors on the host. `device_group` joins the one for the device, and all ranks call it together.
        `cached` is the reader of the sampled steps before, whose rows need not be fetched again.
        """
        self.stop()
        return_freed_memory()  # The exception that ended the last generation may still refer to its tables.
        setup, resources = self._setup, context.resources
        if refusal := pass_budget(self._module, setup, self._device, setup.schedule.shards).refusal():
            raise NoRoom(refusal)
        budget = pass_budget(self._module, setup, self._device, group.size)
        budget = replace(budget, shortfall=max(0, -resources.table_bytes))
        space = Space(max(0, resources.table_bytes), resources.folder)
        self._workspace = workspace = Workspace(
            self._device,
            space,
            budget.chunk,
            device_room=(budget.tables or 0) * budget.on_gpu,
            bf16=setup.precision == "bf16",
            on_check=context.check_at_work,
        )
        if not budget.on_gpu and budget.tables is not None and budget.free is not None:
            space.limit = min(space.limit, budget.tables)
            workspace.most_bytes = budget.free - space.limit
        self._context, self._group, self._join_device_group = context, group, device_group
        if cached is not None:
            workspace.keep_cache(cached)
        try:
            return self._begin(step_range, workspace, budget)
        finally:
            workspace.drop_cache()

    def stop(self) -> None:
        """Drop the tables, and unmap the node's files, since the worker that holds them may have died."""
        self._rows = {}
        for name in ("_context", "_join_device_group"):
            vars(self).pop(name, None)
        if self._workspace is not None:
            self._workspace.on_check = lambda: None

    def usage(self) -> dict[str, int]:
        """Return the workspace's counters since `begin`: chunks, their size, its halvings, and where rows went."""
        if (workspace := self._workspace) is None:
            return {}
        sizes = {"chunk_bytes": workspace.chunk_bytes, "disk_bytes": workspace.space.most_on_disk}
        return {
            "chunks": workspace.chunks,
            "halvings": workspace.halvings,
            "device_exchanges": workspace.device_exchanges,
            **sizes,
        }

    def outputs(self, step: Step) -> Iterator[Outputs]:
        """Yield the outputs for this trainer's equal share of a step's seeds, which are not shuffled."""
        positions, width = self._context.seeds.unshuffled(step), self._task.width
        seeds = self._context.seeds.for_step(step, np.array_split(positions, self._group.size)[self._group.rank])
        ends = SeedNodes(seeds, self._setup.manifest.targets, step.split)
        rows = {each: self._rows[each].fetch(nodes).to(self._device) for each, nodes in ends.joined().items()}
        if len(seeds.rows):
            places = ends.places({each: np.arange(len(found)) for each, found in rows.items()})
            embeddings = rows[ends.node_type][:, width:] if self._setup.embeddings else None
            encoded = {each: found[:, :width] for each, found in rows.items()}
            yield Outputs(seeds, seed_batch(seeds, places, self._send), encoded, embeddings)

    def candidates(self, step: Step, node_type: int) -> Candidates:
        shared = self._rows[node_type]
        return Candidates(shared.nodes, shared.rows)

    def _send(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device)
