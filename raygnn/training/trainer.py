"""One trainer. Its constructor allocates and waits for nobody. It then joins one generation after another."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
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
from raygnn.training.devices import Staging, keep_freed_memory, return_freed_memory, stop_keeping_freed_memory
from raygnn.training.feeder import Feeder, StartSampling
from raygnn.training.group import Group
from raygnn.training.loading import Loader
from raygnn.training.messages import (
    MOST_STEPS_QUEUED,
    Check,
    Rendezvous,
    Standing,
    StepReport,
    TrainerFacts,
    TrainerSetup,
)
from raygnn.training.replica import Replica, average_buffers

SaveScores = Callable[[str, np.ndarray, np.ndarray], None]
"""Takes a split, rows of it, and their class probabilities."""
_STAGING_AREAS = 2  # one batch is computed on while the next is loaded
_TRIAL_NODES = 16


class Trainer:
    def __init__(self, setup: TrainerSetup, device: torch.device, own_host: str) -> None:
        self._setup, self._device, self._host = setup, device, own_host
        self._classes = len(setup.manifest.targets.classes)
        self.network = modules.build_network(setup.recipe, self._classes, setup.schedule.seed)
        self.network.to(device)
        if setup.recipe.built_in == "sage" and device.type == "cpu":
            with compiling():
                sage_stack.compile_kernels()
        self._try_out()
        self._optimizer = torch.optim.Adam(self._trainable(), setup.lr, weight_decay=setup.weight_decay, fused=True)
        self._replica = Replica(self.network, self._loss, setup.schedule.shards, own_host)
        self._stagings = [Staging(device) for _ in range(_STAGING_AREAS)]
        self._loader: Loader | None = None
        self._feeder: Feeder | None = None
        self._group: Group | None = None
        self._steps, self._recent = 0, deque[Tally](maxlen=MOST_STEPS_QUEUED)
        self._best, self._best_epoch = dict[str, Tensor](), 0
        self._seeds_since_averaging = 0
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
    ) -> None:
        self._stop_feeding()
        self._loader = self._loader or Loader(view, cache_bytes, degrees=self.network.needs_degrees)
        self._loader.use(view, cache_bytes)
        self._loader.keep_on_device(device_cache_bytes, self._device)
        self._start_sampling, self._prefetch, self._check = start_sampling, prefetch, check

    def limit_memory(self, *, prefetch: int, cache_bytes: int, keep_freed: bool = True) -> None:
        """Any thread may call this."""
        self._prefetch = prefetch
        if (feeder := self._feeder) is not None:
            feeder.prefetch = prefetch
        if self._loader is not None:
            self._loader.limit_cache(cache_bytes)
        if not keep_freed:
            stop_keeping_freed_memory()
        return_freed_memory()

    @property
    def cache_bytes(self) -> int:
        return self._loader.reader.cache_bytes if self._loader else 0

    def join(self, rendezvous: Rendezvous, rank: int) -> None:
        self._leave_group()
        self._group = Group(rendezvous, rank, self._host, self._device, self._setup.step_timeout_s, self._check)

    def leave(self) -> Standing:
        """Give up the group and the step in progress. The weights are those of the last whole step."""
        self._leave_group()
        self._stop_feeding()
        if self._loader is not None:
            self._loader.let_go()
        return Standing(self._steps, list(self._recent))

    def begin(self, agenda: Agenda) -> None:
        """Start fetching for `agenda`, and drop what was fetched for the one before."""
        assert self._loader is not None
        self._stop_feeding()
        wanted = ((step, shard) for step in agenda.steps(self._setup.schedule) for shard in self._shards(step))
        self._feeder = Feeder(
            wanted,
            self._start_sampling,
            self._loader,
            self._stagings,
            self._prefetch,
            self._setup.step_timeout_s,
            self._check,
        )

    def learn(self, step: Step) -> StepReport:
        """A step is a transaction: the optimiser runs only after every collective has succeeded."""
        assert self._feeder is not None and self._group is not None
        schedule, shards = self._setup.schedule, self._shards(step)
        assert schedule.number(step) == self._steps + 1, "a step was skipped or repeated"
        self.network.train()
        self._replica.open(self._group, schedule.size(step))
        remote_bytes, seeds, self._compute_s = 0, 0, 0.0
        for shard in shards:
            with self._feeder.take(step, shard) as loaded, self._computing():
                self._replica.add(loaded.batch, last=shard == shards[-1])
                remote_bytes, seeds = remote_bytes + loaded.remote_bytes, seeds + len(loaded.rows)
        if not shards:
            self._replica.add(None, last=True)
        losses = self._replica.close()
        self._seeds_since_averaging += seeds
        if step.index == schedule.count("train") - 1 and self._setup.recipe.built_in is None:
            average_buffers(self.network, self._seeds_since_averaging, self._group, self._device)
            self._seeds_since_averaging = 0
        with self._computing():
            self._optimizer.step()
        self._steps += 1
        self._recent.append(merged([Tally(schedule.size(step)), *(Tally(0, loss) for loss in losses)]))
        return StepReport([self._recent[-1]], remote_bytes, self._compute_s)

    @torch.no_grad()
    def evaluate(self, step: Step, save_scores: SaveScores | None = None) -> StepReport:
        assert self._feeder is not None
        self.network.eval()
        tallies, remote_bytes = [], 0
        for shard in self._shards(step):
            with self._feeder.take(step, shard) as loaded:
                with self._precision():
                    out = self.network(loaded.batch)
                tallies.append(classification.tally(out, loaded.batch.y, self._classes))
                remote_bytes += loaded.remote_bytes
                if save_scores is not None:
                    scores = classification.probabilities(out, self._classes)
                    save_scores(step.split, loaded.rows, scores.cpu().numpy())
        return StepReport(tallies, remote_bytes)

    def keep_as_best(self, epoch: int) -> None:
        """Take the weights as those of the best epoch, unless that epoch's are kept already."""
        if epoch != self._best_epoch:
            self._best, self._best_epoch = modules.copy_weights(self.network.module), epoch

    def return_to_best(self) -> None:
        modules.load_weights(self.network.module, self._best)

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

    @contextmanager
    def _computing(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        self._compute_s += time.thread_time() - began

    def _leave_group(self) -> None:
        if self._group is not None:
            self._group.leave()
        self._group = None

    def _stop_feeding(self) -> None:
        if self._feeder is not None:
            self._feeder.stop()
        self._feeder = None

    def _shards(self, step: Step) -> list[int]:
        assert self._group is not None
        return self._setup.schedule.shards_of(step, self._group.rank, self._group.size)

    def _loss(self, batch: Batch) -> Tensor:
        with self._precision():
            out = self.network(batch)
        return classification.summed_loss(out, batch.y)

    def _precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._setup.precision == "bf16")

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
        with self._precision():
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
