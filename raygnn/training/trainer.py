"""One trainer. Its constructor allocates and waits for nobody. It then joins one generation after another."""

from collections import deque
from collections.abc import Callable

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

from raygnn.learning import classification, modules, sage_stack
from raygnn.learning.batch import Batch, EdgeBatch, NodeBatch
from raygnn.learning.metrics import Tally, merged
from raygnn.sampling.kernels import compiling
from raygnn.sampling.schedule import Agenda, Step
from raygnn.sampling.view import GraphView
from raygnn.spec.errors import InputError
from raygnn.training import state
from raygnn.training.devices import keep_freed_memory, return_freed_memory, stop_keeping_freed_memory
from raygnn.training.feeder import StartSampling
from raygnn.training.group import Group
from raygnn.training.messages import (
    MOST_STEPS_QUEUED,
    Check,
    PassReport,
    Rendezvous,
    Standing,
    StepReport,
    TrainerFacts,
    TrainerSetup,
)
from raygnn.training.sampled import SampledSteps
from raygnn.training.steps import Steps, Work
from raygnn.training.whole_graph import Surroundings, WholeGraphSteps

SaveScores = Callable[[str, np.ndarray, np.ndarray], None]
"""Takes a split, rows of it, and their class probabilities, which any embeddings follow in the same row."""
_TRIAL_NODES = 16


class Trainer:
    def __init__(self, setup: TrainerSetup, device: torch.device, own_host: str) -> None:
        self._setup, self._device, self._host = setup, device, own_host
        self._classes = len(setup.manifest.targets.classes)
        self.network = modules.build_network(setup.recipe, self._classes, setup.schedule.seed)
        self._whole = WholeGraphSteps(self.network.module, setup, device)
        if setup.is_whole:
            self._whole.check_budget()  # before the device refuses the weights
        self.network.to(device)
        if setup.recipe.built_in == "sage" and device.type == "cpu":
            with compiling():
                sage_stack.compile_kernels()
        self._try_out()
        self._optimizer = torch.optim.Adam(self._trainable(), setup.lr, weight_decay=setup.weight_decay, fused=True)
        self._sampled = None if setup.is_whole else SampledSteps(self.network, setup, device, own_host)
        if setup.is_whole:
            self._whole.get_ready()
        self._way: Steps = self._whole
        self._groups: dict[str, Group] = {}
        self._connection: tuple[GraphView, Surroundings] | None = None
        self._steps, self._recent = 0, deque[Tally](maxlen=MOST_STEPS_QUEUED)
        self._best, self._best_epoch = dict[str, Tensor](), 0
        # In this order, so that what the model needed only while it was built is not kept.
        return_freed_memory()
        keep_freed_memory()

    def facts(self) -> TrainerFacts:
        layers = sum(isinstance(layer, MessagePassing) for layer in self.network.modules())
        sizes = [parameter.shape for parameter in self._optimizer.param_groups[0]["params"]]
        width = max((shape[0] for shape in sizes if len(shape) == 2), default=1)
        return TrainerFacts(
            self._device.type, self._setup.precision, layers, sum(shape.numel() for shape in sizes), width
        )

    def connect(
        self,
        view: GraphView,
        start_sampling: StartSampling,
        check: Check,
        *,
        prefetch: int,
        cache_bytes: int,
        device_cache_bytes: int = 0,
        around: Surroundings | None = None,
    ) -> None:
        self._connection, self._check = (view, around) if around else None, check
        if self._sampled is not None:
            sizes = {"prefetch": prefetch, "cache_bytes": cache_bytes, "device_cache_bytes": device_cache_bytes}
            self._sampled.connect(view, start_sampling, check, **sizes)

    def limit_memory(self, *, prefetch: int, cache_bytes: int, keep_freed: bool = True) -> None:
        """Any thread may call this."""
        if self._sampled is not None:
            self._sampled.limit_memory(prefetch, cache_bytes)
        if not keep_freed:
            stop_keeping_freed_memory()
        return_freed_memory()

    @property
    def cache_bytes(self) -> int:
        return self._sampled.cache_bytes if self._sampled else 0

    def join(self, rendezvous: Rendezvous, rank: int) -> None:
        self._leave_groups()
        self._place = rendezvous, rank
        self._group(torch.device("cpu") if self._sampled is None else self._device)

    def leave(self) -> Standing:
        """Give up the group and the step in progress. The weights are those of the last whole step."""
        self._leave_groups()
        self._whole.stop()
        self._connection = None
        if self._sampled is not None:
            self._sampled.stop()
        return Standing(self._steps, list(self._recent))

    def obstacle_to_layers(self) -> str | None:
        return self._whole.obstacle()

    def begin(self, agenda: Agenda) -> PassReport | None:
        if self._sampled is not None and not agenda.layerwise:
            self._way = self._sampled
            self._sampled.begin(agenda, self._group(self._device))
            return None
        assert self._connection is not None
        if self._sampled is not None:
            self._sampled.release()
        self._way = self._whole
        return self._whole.begin(agenda, *self._connection, self._group(torch.device("cpu")), self._check)

    def usage(self) -> dict[str, int]:
        return self._whole.usage()

    def learn(self, step: Step) -> StepReport:
        """A step is a transaction: the optimiser runs only after every collective has succeeded."""
        schedule, work = self._setup.schedule, Work()
        assert schedule.number(step) == self._steps + 1, "a step was skipped or repeated"
        losses = self._way.find_gradient(step, work)
        with work.computing():
            self._optimizer.step()
        self._steps += 1
        self._recent.append(merged([Tally(schedule.size(step)), *(Tally(0, loss) for loss in losses)]))
        return StepReport([self._recent[-1]], work.remote_bytes, work.compute_s)

    @torch.no_grad()
    def evaluate(self, step: Step, save_scores: SaveScores | None = None) -> StepReport:
        tallies, work = [], Work()
        for each in self._way.outputs(step, work):
            tallies.append(classification.tally(each.out, each.y, self._classes))
            if save_scores is not None:
                scores = classification.probabilities(each.out, self._classes)
                scores = scores if each.embeddings is None else torch.cat([scores, each.embeddings.float()], dim=1)
                save_scores(step.split, each.rows, scores.cpu().numpy())
        return StepReport(tallies, work.remote_bytes)

    def keep_as_best(self, epoch: int) -> None:
        """Take the weights as those of the best epoch, unless that epoch's are kept already."""
        if epoch != self._best_epoch:
            self._best, self._best_epoch = modules.copy_weights(self.network.module), epoch

    def take_as_best(self, weights: bytes) -> None:
        self._best = safetensors.torch.load(weights)

    def return_to_best(self) -> None:
        modules.load_weights(self.network.module, self._best)
        self._whole.forget_traces()

    def best_weights(self) -> bytes:
        return modules.to_bytes(self._best)

    def state(self) -> bytes:
        """All that another trainer, or a later run, needs to go on from here."""
        standing = Standing(self._steps, list(self._recent))
        return state.pack(self.network.module, self._optimizer, state.Kept(standing, self._best, self._best_epoch))

    def adopt(self, packed: bytes) -> None:
        kept = state.unpack(packed, self.network.module, self._optimizer)
        self._steps, self._recent = kept.standing.steps, deque(kept.standing.recent, MOST_STEPS_QUEUED)
        self._best, self._best_epoch = kept.best, kept.best_epoch
        self._whole.forget_traces()

    def _group(self, device: torch.device) -> Group:
        """Passes over the whole graph use Gloo on any device. All trainers come here at the same point."""
        if device.type not in self._groups:
            self._groups[device.type] = Group(*self._place, self._host, device, self._setup.wait_s, self._check)
        return self._groups[device.type]

    def _leave_groups(self) -> None:
        while self._groups:
            self._groups.popitem()[1].leave()

    @torch.no_grad()
    def _try_out(self) -> None:
        """Run the model on a small ring. That makes lazy parameters real, and finds a model that cannot run."""
        hops, device = len(self._setup.schedule.num_neighbors), self._device
        node = torch.arange(_TRIAL_NODES + 1, dtype=torch.int32, device=device)
        ones = torch.ones(_TRIAL_NODES, device=device)
        x = torch.zeros(_TRIAL_NODES, self._setup.manifest.node_types[0].features.width, device=device)
        ring = EdgeBatch(node, node[1:] % _TRIAL_NODES, [_TRIAL_NODES] * hops, ones, node[:-1].long(), ones)
        batch = Batch([NodeBatch(x, [_TRIAL_NODES] * (hops + 1))], [ring], ones.long(), self._setup.schedule.seed, 0)
        self.network.eval()
        with torch.autocast(device.type, torch.bfloat16, enabled=self._setup.precision == "bf16"):
            self.network(batch)

    def _trainable(self) -> list[nn.Parameter]:
        trainable = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        name = type(self.network.module).__name__
        if not trainable:
            raise InputError(f"model: {name} has no parameters to train")
        if any(map(nn.parameter.is_lazy, trainable)):
            raise InputError(f"model: {name} has a lazy layer that forward does not use. Give it its input size")
        for parameter in trainable:
            parameter.data = parameter.data.contiguous()
        return trainable
