"""A trainer's steps on sampled subgraphs."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from raygnn.device_ops.errors import is_out_of_memory
from raygnn.device_ops.selection import uses_numba
from raygnn.models.batch import Batch
from raygnn.models.networks import Network
from raygnn.models.user.errors import ModelError
from raygnn.planning.placement.layout import MemoryTuning
from raygnn.sampling.features.reader import FeatureReader
from raygnn.sampling.schedule.steps import Step, StepRange, node_split
from raygnn.sampling.stored_sum import SUMS
from raygnn.sampling.view import GraphView
from raygnn.spec.errors import Fault
from raygnn.spec.units import MB
from raygnn.storage.space import Space
from raygnn.tasks.heads import TaskHead
from raygnn.telemetry.metering import Phase
from raygnn.training.data.device_graph import DeviceGraph
from raygnn.training.data.device_loading import DeviceLoader, StartSampling
from raygnn.training.data.devices import memory_budget, return_freed_memory
from raygnn.training.data.feeder import Feeder
from raygnn.training.data.inline_feeder import InlineFeeder
from raygnn.training.data.loading import Loader
from raygnn.training.data.staging import Staging
from raygnn.training.data.stored_sum import SumMaker
from raygnn.training.distributed.group import Group
from raygnn.training.distributed.replica import Replica, average_buffers
from raygnn.training.distributed.running_statistics import RunningStatistics
from raygnn.training.loop.captured_network import CapturedNetwork, capture_network
from raygnn.training.loop.steps import Candidates, Outputs, StepContext
from raygnn.training.messages import TrainerSetup
from raygnn.training.waits import Check

_CANDIDATES_IN_MEMORY = 16 * MB  # Beyond this they go to disk, since the batches still need their memory.
_STAGING_AREAS = 2  # one batch is computed on while the next is loaded


class SampledSteps:
    """Computes this trainer's shards of each step: gradients in training, and outputs in evaluation."""

    def __init__(self, network: Network, task: TaskHead, setup: TrainerSetup, device: torch.device) -> None:
        self._network, self._task, self._setup, self._device = network, task, setup, device
        schedule = setup.schedule
        self._replica = (
            Replica(nn.ModuleList([network, task]), self._loss, schedule.shards, device) if schedule.epochs else None
        )
        self._stagings: list[Staging] = []
        self._loader: Loader | None = None
        self._graph = DeviceGraph(device, needs_edges=setup.graph_on == "device")
        self._feeder: Feeder | InlineFeeder | None = None
        self._captured: CapturedNetwork | None = None
        self._seeds_since_averaging, self._ran_out_of_memory = 0, False
        self._statistics = RunningStatistics(network) if schedule.mixes_shards and schedule.shards > 1 else None

    def connect(
        self,
        view: GraphView,
        start_sampling: StartSampling,
        check: Check,
        tuning: MemoryTuning,
    ) -> None:
        """Use a new generation's graph and samplers. The loader and the device's graph are kept from the one before."""
        self._stop_feeding()
        network, weighted = self._network, self._setup.needs_weighted_degrees
        self._loader = self._loader or Loader(
            view, tuning.cache, degrees=network.needs_degrees, weighted=weighted, indexed=network.takes_indexed_rows
        )
        self._loader.use(view, tuning.cache)
        self._loader.on_device = self._graph.features
        self._loader.reader.threads = 1 if tuning.features_on_disk else tuning.gather_threads
        self._start_sampling, self._tuning, self._prefetch, self._check = start_sampling, tuning, tuning.prefetch, check

    def limit_memory(self, prefetch: int, cache_bytes: int) -> None:
        """Change the prefetch depth and the limit of the feature cache. Any thread may call this."""
        self._prefetch = prefetch
        if isinstance(feeder := self._feeder, Feeder):
            feeder.prefetch = prefetch
        if (loader := self._loader) is not None:
            loader.limit_cache(cache_bytes)

    @property
    def cache_bytes(self) -> int:
        return self._loader.reader.cache_bytes if self._loader else 0

    @property
    def samples_on_device(self) -> bool:
        return self._graph.sampler is not None and bool(self._graph.matched)

    def sums(self, first: int, last: int, folder: Path | None, check: Check) -> Iterator[tuple[int, np.ndarray]]:
        """Yield `SumMaker.blocks`. The features that it fetches stay in the cache, for the steps."""
        assert self._loader is not None
        self._stop_feeding()
        with self._loader.lock:
            maker = SumMaker(self._loader.view, self._loader.reader, self._setup.schedule, folder, check)
        blocks = maker.blocks(first, last)
        while True:
            with self._loader.lock:  # Another thread may shrink the cache, but only between two blocks.
                block = next(blocks, None)
            if block is None:
                return
            yield block

    def begin(self, step_range: StepRange, context: StepContext, group: Group, ranked: Collection[str]) -> None:
        """Start prefetching the batches of `step_range`, and drop any that were fetched before.

        `ranked` names the splits whose links are ranked. Their `candidates` are fetched first.
        """
        assert self._loader is not None
        self._stop_feeding()
        self._group, self._stagings = group, self._stagings or [Staging(self._device) for _ in range(_STAGING_AREAS)]
        self._context, tuning = context, self._tuning
        if self._ran_out_of_memory:  # The error's frames hold the failed step's tensors, and are in reference cycles.
            self._ran_out_of_memory = False
            return_freed_memory()
        self._graph.load(
            context.view,
            context.check_at_work,
            edges=tuning.device_edges and bool(step_range.epochs),
            feature_bytes=tuning.device_cache,
            degrees=self._loader.degrees and not self._loader.weighted,
        )
        loader = DeviceLoader(self._loader, self._graph, self._setup, context.seeds, self._start_sampling)
        if step_range.epochs and not uses_numba(self._device):
            self._capture(loader)

        def steps() -> Iterator[Step]:
            for number, step in enumerate(step_range.steps(self._setup.schedule)):
                if step.split in ranked and (number == 0 or self._setup.schedule.renews_at(step)):
                    for node_type in self._setup.objective.candidate_types:
                        yield from self._candidate_steps(step, node_type)
                yield step

        wanted = ((step, shard) for step in steps() for shard in self._shards(step))
        if self._graph.needs_no_host and step_range.epochs:
            self._feeder = InlineFeeder(wanted, loader, Staging(self._device, side_stream=False))
            return
        self._feeder = Feeder(
            wanted,
            loader.start_sampling,
            loader,
            self._stagings,
            self._prefetch,
            self._setup.step_timeout_s,
            self._check,
        )

    def stop(self) -> None:
        """Stop prefetching, and drop the references to this generation's graph."""
        self._stop_feeding()
        vars(self).pop("_context", None)
        if self._loader is not None:
            self._loader.let_go()

    def release(self) -> FeatureReader | None:
        """Free the caches and buffers, until the next `connect`. Return the features' reader, which has its cache."""
        self._stop_feeding()
        loader, self._loader, self._stagings = self._loader, None, []
        self._graph.release()
        if loader is not None and self._setup.schedule.stored_sum:
            loader.reader.drop_cache(SUMS)
        return None if loader is None else loader.reader

    def close(self) -> None:
        """Free the caches, the buffers and DDP with its threads. No training step can run after this."""
        self.release()
        self._replica = None

    def find_gradient(self, step: Step) -> list[float]:
        """Run forward and backward on this trainer's shards, all-reduce the gradients, and return the losses."""
        with self._surviving_out_of_memory():
            return self._find_gradient(step)

    def _find_gradient(self, step: Step) -> list[float]:
        assert self._feeder is not None and self._replica is not None
        schedule, shards, learned = self._setup.schedule, self._shards(step), self._context.learned
        with Phase("forward"):
            self._network.train()
            self._replica.open(self._group, schedule.size(step))
            if self._statistics:
                self._statistics.open()
        seeds, pushes, embeddings = 0, [], "embeddings" if any(self._setup.dims.learned) else "gather"
        for shard in shards:
            with self._feeder.take(step, shard) as loaded:
                with Phase(embeddings):
                    batch, leaves = learned.complete(loaded.batch, loaded.n_ids)
                self._replica.add(batch, last=shard == shards[-1])
                if self._statistics:
                    self._statistics.add_shard(len(loaded.seeds.rows))
                with Phase(embeddings):
                    pushes += learned.push(schedule.number(step), shard, leaves)
                seeds += len(loaded.seeds.rows)
        if not shards:
            self._replica.add(None, last=True)
        with Phase("allreduce"):
            losses = self._replica.close()
            if any(self._setup.dims.learned):  # No rank may finish before the partitions have every gradient.
                with Phase(embeddings):
                    for wait in pushes:
                        wait()
                self._group.start_sum(torch.zeros(1, device=self._device))()
        self._seeds_since_averaging += seeds
        if step.index == schedule.count("train") - 1 and self._setup.model_config.built_in is None:
            average_buffers(self._network, self._seeds_since_averaging, self._group, self._device)
            self._seeds_since_averaging = 0
        if self._statistics:  # This comes last: nothing may fail once the running statistics have changed.
            self._statistics.close(self._group, schedule.size(step))
        return losses

    def outputs(self, step: Step) -> Iterator[Outputs]:
        assert self._feeder is not None
        self._network.eval()
        for shard in self._shards(step):
            with self._surviving_out_of_memory(), self._feeder.take(step, shard) as loaded:
                batch, embeddings = self._context.learned.complete(loaded.batch, loaded.n_ids)[0], None
                with self._precision():
                    if self._setup.embeddings:
                        encoded, embeddings = self._network.with_embeddings(batch)
                    else:
                        encoded = self._network(batch)
                assert batch.seeds is not None
                yield Outputs(loaded.seeds, batch.seeds, encoded, embeddings)

    def candidates(self, step: Step, node_type: int) -> Candidates:
        """Compute the outputs of this trainer's share of a type's nodes, to rank the links of a step.

        On a temporal graph they are sampled as of the first link that they serve, so that none sees the future.
        """
        resources, schedule = self._context.resources, self._setup.schedule
        steps, filled = list(self._candidate_steps(step, node_type)), 0
        parts = (schedule.slice_of(each, shard) for each in steps for shard in self._shards(each))
        count = sum(part.stop - part.start for part in parts)
        space = Space(_CANDIDATES_IN_MEMORY if resources.folder else resources.table_bytes, resources.folder)
        nodes, rows = np.empty(count, np.int64), torch.from_numpy(space.zeros((count, self._task.width), np.float32))
        for each in (outputs for part in steps for outputs in self.outputs(part)):
            span = slice(filled, filled := filled + len(each.seeds.node))
            nodes[span], rows[span] = each.seeds.node, each.encoded[node_type][each.batch.node]
            resources.note_work()
        return Candidates(nodes, rows)

    @contextmanager
    def _surviving_out_of_memory(self) -> Iterator[None]:
        """If the device runs out of memory, free what it holds of the graph, and have the driver repeat the step."""
        try:
            yield
        except (RuntimeError, ModelError) as error:
            if not is_out_of_memory((isinstance(error, ModelError) and error.__context__) or error):
                raise
            self._stop_feeding()
            if (freed := self._graph.give_back()) is None:
                raise
            self._ran_out_of_memory = True
            if self._replica is not None:
                self._replica.abandon_backward()
            raise Fault(f"A trainer's device ran out of memory, so it no longer holds the graph's {freed}") from None

    def _capture(self, loader: DeviceLoader) -> None:
        """Capture what CUDA graphs can speed up. Every trainer pads its batches like the job's first, and so alike."""
        schedule, budget = self._setup.schedule, memory_budget(self._device, self._setup.device_memory) or 0
        self._graph.capture(schedule, budget)
        if self._graph.needs_no_host and self._network.train().replay_token() is not None:
            first, staging = Step("train", 0, 0), Staging(self._device, side_stream=False)
            with self._surviving_out_of_memory():
                example = loader.load(first, schedule.shards_of(first, 0, 1)[0], staging).batch
            self._captured = capture_network(self._network, example, self._precision, budget)

    def _candidate_steps(self, step: Step, node_type: int) -> Iterator[Step]:
        before = self._context.seeds.time_of_candidates(step)
        steps = self._setup.schedule.steps(node_split(node_type))
        return (replace(each, before=before, is_final=step.is_final) for each in steps)

    def _stop_feeding(self) -> None:
        if self._feeder is not None:
            self._feeder.stop()
        self._feeder = self._captured = None

    def _shards(self, step: Step) -> list[int]:
        return self._setup.schedule.shards_of(step, self._group.rank, self._group.size)

    def _loss(self, batch: Batch) -> Tensor:
        if self._captured is not None and self._captured.takes(batch):
            encoded = self._captured(batch)
        else:
            with self._precision():
                encoded = self._network(batch)
        assert batch.seeds is not None
        return self._task.training_loss(encoded, batch.seeds)

    def _precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._setup.precision == "bf16")
