"""One rank of a job: its model, its optimiser and the steps that it runs."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from raygnn.device_ops.selection import ops_for
from raygnn.embeddings.settings import BEST
from raygnn.models.building import build_network
from raygnn.models.cpu import threads
from raygnn.models.user.network import count_hops, seed_generators
from raygnn.models.weights import copy_all, load_all, weights_of
from raygnn.planning.placement.layout import MemoryTuning
from raygnn.sampling.schedule.seeds import Seeds
from raygnn.sampling.schedule.steps import Step, StepRange
from raygnn.sampling.view import GraphView
from raygnn.spec.errors import Fault, InputError, StepOutOfOrder
from raygnn.tasks.heads import build_head
from raygnn.tasks.metrics import MetricState, merged
from raygnn.telemetry.metering import Meter, Phase
from raygnn.training.data.device_loading import StartSampling
from raygnn.training.data.embeddings import LearnedInputs
from raygnn.training.distributed.group import Group
from raygnn.training.loop import packing, state
from raygnn.training.loop.cuda_meter import CudaMeter
from raygnn.training.loop.evaluation import Evaluation, SaveScores, ranked_splits
from raygnn.training.loop.new_nodes import NewNodes
from raygnn.training.loop.optimization import Optimization
from raygnn.training.loop.passes import PassSteps, check_budget
from raygnn.training.loop.replayed import ReplayedSteps, needs_replay
from raygnn.training.loop.sampled import SampledSteps
from raygnn.training.loop.steps import PassResources, StepContext
from raygnn.training.loop.whole_graph import WholeGraphSteps
from raygnn.training.messages import (
    MOST_STEPS_QUEUED,
    KernelReport,
    Packed,
    PassReport,
    Rendezvous,
    StepReport,
    TrainerFacts,
    TrainerProgress,
    TrainerSetup,
)
from raygnn.training.waits import Check


class Trainer:
    """Holds a replica of the model, and runs the steps that the controller asks for.

    The constructor allocates the model and waits for no other process. The trainer then takes part in one generation
    (process group) after another. In each it is told to `connect` to the graph, `join` the group, `begin` a range of
    steps, `learn` or `evaluate` each of them, and `leave`.
    """

    def __init__(self, setup: TrainerSetup, device: torch.device, own_host: str, scratch: Path | None = None) -> None:
        """`scratch` is a folder on a local disk, through which a large state goes instead of being copied in memory."""
        self._setup, self._device, self._host, self._scratch = setup, device, own_host, scratch
        seed_generators(setup.schedule.seed, device)  # for a module that makes its weights on the GPU
        self.network = build_network(setup.model_config, setup.dims, setup.schedule.seed)
        if setup.is_full_graph:
            check_budget(self.network.module, setup, device)  # before moving the weights can run out of memory
        self.network.to(device)
        if device.type == "cpu":
            self.network.compile_kernels()
        self.task = build_head(setup.objective, self._try_out()).to(device)
        self._width = self.network.hidden_width(device)
        named = self.network.module.named_parameters()
        unreached = [parameter for name, parameter in named if name in setup.model_config.unreached]
        self._optimizer = Optimization(self._trainable(), setup.optimization, unreached)
        self._sampled = None if setup.is_full_graph else SampledSteps(self.network, self.task, setup, device)
        self._passes: PassSteps = (
            ReplayedSteps(self.network, self.task, setup, device)
            if needs_replay(self.network)
            else WholeGraphSteps(self.network.plain, self.task, setup, device)
        )
        if setup.is_full_graph:
            self._passes.get_ready()
        self._evaluation: Evaluation | None = None
        self._meter = (CudaMeter if device.type == "cuda" else Meter)("driver")
        self._is_at_best = False
        self._groups: dict[str, Group] = {}
        self._connection: tuple[GraphView, PassResources] | None = None
        self._steps, self._recent = 0, deque[MetricState](maxlen=MOST_STEPS_QUEUED)
        self._best, self._best_epoch = dict[str, Tensor](), 0

    def facts(self) -> TrainerFacts:
        layers = count_hops(self.network.module)
        parameters = sum(parameter.numel() for parameter in self._optimizer.parameters)
        weights = sum(each.nbytes for each in weights_of(self.network.module, self.task.decoder).values())
        return TrainerFacts(self._device.type, self._setup.precision, layers, parameters, self._width, weights)

    def kernels(self) -> KernelReport:
        ops, on_device = ops_for(self._device), self._sampled is not None and self._sampled.samples_on_device
        return KernelReport("device" if on_device else "host", sorted(ops.unchecked.launched), ops.why_torch)

    def connect(
        self,
        view: GraphView,
        start_sampling: StartSampling,
        check: Check,
        tuning: MemoryTuning,
        resources: PassResources,
    ) -> None:
        """Use the graph, samplers and memory limits of a new generation."""
        self._connection, self._check, self._is_timing = (view, resources), check, False
        if self._sampled is not None:
            self._sampled.connect(view, start_sampling, check, tuning)

    def limit_memory(self, *, prefetch: int, cache_bytes: int) -> None:
        """Change the prefetch depth and the limit of the feature cache. Any thread may call this."""
        if self._sampled is not None:
            self._sampled.limit_memory(prefetch, cache_bytes)

    @property
    def cache_bytes(self) -> int:
        return self._sampled.cache_bytes if self._sampled else 0

    def join(self, rendezvous: Rendezvous, rank: int) -> None:
        """Leave any earlier process group, and join a new one as `rank`."""
        self._leave_groups()
        self._place = rendezvous, rank
        self._group(torch.device("cpu") if self._sampled is None else self._device)

    def leave(self) -> TrainerProgress:
        """Leave the process group and abandon the step in progress. The weights are those of the last complete step."""
        self._leave_groups()
        self._passes.stop()
        self._connection = self._evaluation = None
        if self._sampled is not None:
            self._sampled.stop()
        return TrainerProgress(self._steps, list(self._recent))

    def close(self) -> None:
        """Stop all of the trainer's threads, for a process that keeps running without it."""
        self.leave()
        if self._sampled is not None:
            self._sampled.close()
        threads.shut_down_pools()

    def sums(self, first: int, last: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield blocks of the stored sum for the global ids from `first` up to `last`, each after its first id."""
        assert self._connection is not None and self._sampled is not None
        resources = self._connection[1]

        def check() -> None:
            resources.note_work()
            self._check()

        return self._sampled.sums(first, last, resources.folder, check)

    def obstacle_to_layers(self) -> str | None:
        """Return the reason why the model cannot predict layer by layer, or None if it can."""
        return self._passes.obstacle()

    def begin(self, step_range: StepRange) -> PassReport | None:
        """Prepare for a range of steps. Return a report if that planned a traced pass over the whole graph."""
        assert self._connection is not None
        (view, resources), setup, cpu = self._connection, self._setup, torch.device("cpu")
        try:
            seeds = Seeds(setup.manifest, resources.targets, setup.schedule, view.known_links)
        except OSError as error:
            raise Fault(f"The holder of the node's seeds has ended: {error}") from None
        learned = LearnedInputs(setup.dims, view, resources.learned, lambda: BEST if self._is_at_best else self._steps)
        context, ranked = StepContext(view, resources, seeds, learned, self._check), ranked_splits(setup, step_range)
        steps = self._passes if self._sampled is None or step_range.layerwise else self._sampled
        ring, new_nodes = self._group(cpu) if ranked else None, NewNodes(self.network, setup, self._device)
        self._evaluation = Evaluation(self.task, setup, steps, context, ranked, ring, self._device, new_nodes)
        if isinstance(steps, SampledSteps):
            steps.begin(step_range, context, self._group(self._device), ranked)
            return None
        cached = None if self._sampled is None else self._sampled.release()
        return steps.begin(step_range, context, self._group(cpu), lambda: self._group(self._device), cached)

    def usage(self) -> dict[str, int]:
        return self._passes.usage()

    def learn(self, step: Step) -> StepReport:
        """Run one training step. It is a transaction: the optimiser runs only after every collective has succeeded."""
        schedule, steps = self._setup.schedule, self._sampled or self._passes
        if schedule.number(step) != self._steps + 1:
            raise StepOutOfOrder(f"A trainer was asked for step {schedule.number(step)} after step {self._steps}")
        assert isinstance(steps, SampledSteps | WholeGraphSteps)
        if not self._is_timing:
            self._meter.reset()
        self._is_timing = True
        with self._meter, Phase("other"):
            losses = steps.find_gradient(step)
            with Phase("optimiser"):
                self._optimizer.step(schedule.number(step))
            self._steps += 1
            self._recent.append(merged([MetricState(schedule.size(step)), *(MetricState(0, loss) for loss in losses)]))
        return StepReport([self._recent[-1]], self._meter.take())

    def evaluate(self, step: Step, save_scores: SaveScores | None = None) -> StepReport:
        """Run one step of evaluation or prediction."""
        assert self._evaluation is not None
        report = self._evaluation.run(step, save_scores)
        self._meter.reset()  # The next step's time begins here, as it does for the driver.
        return report

    def keep_as_best(self, epoch: int) -> None:
        """Copy the current weights as the best ones, unless those of `epoch` have been copied already."""
        if epoch != self._best_epoch:
            self._best = {}  # First, so that there are never two copies.
            self._best, self._best_epoch = copy_all(self.network.module, self.task.decoder), epoch

    def start_from(self, weights: bytes) -> None:
        """Load the initial weights of `training.init_from`."""
        try:
            load_all(self.network.module, self.task.decoder, safetensors.torch.load(weights))
        except RuntimeError as error:
            name = type(self.network.module).__name__
            raise InputError(
                f"training.init_from: {name} does not take that run's weights. Give the same model. {error}"
            ) from None

    def take_as_best(self, weights: bytes) -> None:
        """Use these serialised weights as the best ones. `return_to_best` loads them into the model."""
        self._best = safetensors.torch.load(weights)

    def return_to_best(self) -> None:
        """Load the best epoch's weights into the model."""
        load_all(self.network.module, self.task.decoder, self._best)
        self._is_at_best = True
        self._passes.forget_traces()

    def best_weights(self, file: Path | None = None) -> Packed:
        return packing.pack(self._best, file, self._scratch)

    def state(self, file: Path | None = None) -> Packed:
        """Serialise all that another trainer, or a resumed run, needs to continue from this step.

        With a `file`, the state is written there if it has room.
        """
        own = state.TrainerState(TrainerProgress(self._steps, list(self._recent)), self._best, self._best_epoch)
        with self._meter, Phase("checkpoint"):
            tensors = state.tensors_of(self.network.module, self.task.decoder, self._optimizer, own)
            return packing.pack(tensors, file, self._scratch)

    def adopt(self, packed: Packed) -> None:
        """Load what `state` returned, from a peer or from a checkpoint."""
        self._best = {}
        with packing.unpacked(packed, self._scratch) as tensors:
            loaded = state.load(tensors, self.network.module, self.task.decoder, self._optimizer)
        self._steps, self._recent = loaded.progress.steps, deque(loaded.progress.recent, MOST_STEPS_QUEUED)
        self._best, self._best_epoch, self._is_at_best = loaded.best, loaded.best_epoch, False
        self._passes.forget_traces()

    def _group(self, device: torch.device) -> Group:
        """Return the process group for tensors on `device`, creating it on first use.

        Creating one is a collective, so all trainers must call this at the same point. Passes over the whole graph use
        the CPU's group (Gloo), and the device's only for training on tables that fit there.
        """
        if device.type not in self._groups:
            self._groups[device.type] = Group(
                *self._place, self._host, device, self._setup.wait_s, self._check, all_pairs=self._sampled is None
            )
        return self._groups[device.type]

    def _leave_groups(self) -> None:
        while self._groups:
            self._groups.popitem()[1].leave()

    @torch.no_grad()
    def _try_out(self) -> list[int]:
        """Run the model on the trial graph, which initialises lazy parameters. Return the widths of its outputs."""
        batch = self.network.trial_graph(self._device).whole(len(self._setup.schedule.num_neighbors))
        self.network.eval()
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._setup.precision == "bf16"):
            return [out.shape[1] for out in self.network(replace(batch, key=self._setup.schedule.seed)).values()]

    def _trainable(self) -> list[nn.Parameter]:
        trainable = [each for part in (self.network, self.task) for each in part.parameters() if each.requires_grad]
        name = type(self.network.module).__name__
        if not trainable and not any(self._setup.dims.learned):
            raise InputError(f"model: {name} has no parameters to train")
        if any(map(nn.parameter.is_lazy, trainable)):
            raise InputError(f"model: {name} has a lazy layer that forward does not use. Give it its input size")
        for parameter in trainable:
            parameter.data = parameter.data.contiguous()
        return trainable
