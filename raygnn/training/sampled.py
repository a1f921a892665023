"""A trainer's steps on sampled subgraphs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from raygnn.learning import classification
from raygnn.learning.batch import Batch
from raygnn.learning.networks import Network
from raygnn.sampling.schedule import Agenda, Step
from raygnn.sampling.view import GraphView
from raygnn.training.devices import Staging
from raygnn.training.feeder import Feeder, StartSampling
from raygnn.training.group import Group
from raygnn.training.loading import Loader
from raygnn.training.messages import Check, TrainerSetup
from raygnn.training.replica import Replica, average_buffers
from raygnn.training.steps import Outputs, Work

_STAGING_AREAS = 2  # one batch is computed on while the next is loaded


class SampledSteps:
    def __init__(self, network: Network, setup: TrainerSetup, device: torch.device, own_host: str) -> None:
        self._network, self._setup, self._device = network, setup, device
        self._replica = Replica(network, self._loss, setup.schedule.shards, own_host) if setup.schedule.epochs else None
        self._stagings: list[Staging] = []
        self._loader: Loader | None = None
        self._feeder: Feeder | None = None
        self._seeds_since_averaging = 0

    def connect(
        self,
        view: GraphView,
        start_sampling: StartSampling,
        check: Check,
        *,
        prefetch: int,
        cache_bytes: int,
        device_cache_bytes: int,
    ) -> None:
        self._stop_feeding()
        self._loader = self._loader or Loader(view, cache_bytes, degrees=self._network.needs_degrees)
        self._loader.use(view, cache_bytes)
        self._loader.keep_on_device(device_cache_bytes, self._device)
        self._start_sampling, self._prefetch, self._check = start_sampling, prefetch, check

    def limit_memory(self, prefetch: int, cache_bytes: int) -> None:
        """Any thread may call this."""
        self._prefetch = prefetch
        if (feeder := self._feeder) is not None:
            feeder.prefetch = prefetch
        if (loader := self._loader) is not None:
            loader.limit_cache(cache_bytes)

    @property
    def cache_bytes(self) -> int:
        return self._loader.reader.cache_bytes if self._loader else 0

    def begin(self, agenda: Agenda, group: Group) -> None:
        """Start fetching for `agenda`, and drop what was fetched for the one before."""
        assert self._loader is not None
        self._stop_feeding()
        self._group, self._stagings = group, self._stagings or [Staging(self._device) for _ in range(_STAGING_AREAS)]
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

    def stop(self) -> None:
        self._stop_feeding()
        if self._loader is not None:
            self._loader.let_go()

    def release(self) -> None:
        """Give up caches and buffers, until the next `connect`."""
        self._stop_feeding()
        self._loader, self._stagings = None, []

    def find_gradient(self, step: Step, work: Work) -> list[float]:
        assert self._feeder is not None and self._replica is not None
        schedule, shards, seeds = self._setup.schedule, self._shards(step), 0
        self._network.train()
        self._replica.open(self._group, schedule.size(step))
        for shard in shards:
            with self._feeder.take(step, shard) as loaded, work.computing():
                self._replica.add(loaded.batch, last=shard == shards[-1])
                work.remote_bytes, seeds = work.remote_bytes + loaded.remote_bytes, seeds + len(loaded.rows)
        if not shards:
            self._replica.add(None, last=True)
        losses = self._replica.close()
        self._seeds_since_averaging += seeds
        if step.index == schedule.count("train") - 1 and self._setup.recipe.built_in is None:
            average_buffers(self._network, self._seeds_since_averaging, self._group, self._device)
            self._seeds_since_averaging = 0
        return losses

    def outputs(self, step: Step, work: Work) -> Iterator[Outputs]:
        assert self._feeder is not None
        self._network.eval()
        for shard in self._shards(step):
            with self._feeder.take(step, shard) as loaded:
                with self._precision():
                    if self._setup.embeddings:
                        out, embeddings = self._network.with_embeddings(loaded.batch)
                    else:
                        out, embeddings = self._network(loaded.batch), None
                work.remote_bytes += loaded.remote_bytes
                yield Outputs(loaded.rows, loaded.batch.y, out, embeddings)

    def _stop_feeding(self) -> None:
        if self._feeder is not None:
            self._feeder.stop()
        self._feeder = None

    def _shards(self, step: Step) -> list[int]:
        return self._setup.schedule.shards_of(step, self._group.rank, self._group.size)

    def _loss(self, batch: Batch) -> Tensor:
        with self._precision():
            out = self._network(batch)
        return classification.summed_loss(out, batch.y)

    def _precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._setup.precision == "bf16")
