"""`ScoringModel`: a trained model that samples, gathers and computes as a trainer does, for any seeds."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import safetensors.torch
import torch

from raygnn.jobs.prediction.job import ScoringJob
from raygnn.models.batch import Batch
from raygnn.models.building import build_network
from raygnn.models.dims import ModelDims
from raygnn.models.ops.products import keep_transposed
from raygnn.models.user.network import UserNetwork
from raygnn.models.weights import load_all
from raygnn.runs.predictions.embeddings import read_learned
from raygnn.sampling.neighbors.sampler import Sampler, Shard
from raygnn.sampling.schedule.seeds import SeedRows
from raygnn.sampling.schedule.steps import Schedule, Step, node_split
from raygnn.sampling.view import GraphView
from raygnn.scoring.graph import ScoredGraph
from raygnn.spec.errors import InputError
from raygnn.tasks.heads import build_head
from raygnn.training.data.embeddings import LearnedInputs
from raygnn.training.data.loading import Loader
from raygnn.training.data.staging import Staging
from raygnn.training.loop.steps import Outputs

_CPU = torch.device("cpu")
_PROBES, _PROBE_FAN_OUT, _MOST_EXTRA_HOPS = 32, 2, 8


class ScoringModel:
    """Where `raygnn predict` goes layer by layer, this samples every neighbour, which gives the same outputs."""

    def __init__(self, scoring: ScoringJob, graph: ScoredGraph) -> None:
        setup, self._graph = scoring.job.setup(graph.manifest, 1), graph
        self.setup, self.is_exact = setup, scoring.job.spec.training.is_full_graph
        self._schedule = replace(setup.schedule, context=scoring.context, stored_sum=None)
        self._learned, self._extra_hops = _SavedEmbeddings(scoring, graph, setup.dims), 0
        with self._computing():
            self._network = network = build_network(setup.model_config, setup.dims, setup.schedule.seed).eval()
            network.compile_kernels()
            trial = network(network.trial_graph(_CPU).whole(self._hops))  # This also initialises lazy parameters.
            self.head = build_head(setup.objective, [out.shape[1] for out in trial.values()]).eval()
            try:
                load_all(network.module, self.head.decoder, safetensors.torch.load(scoring.model.weights))
            except RuntimeError as error:
                raise InputError(f"{scoring.model.folder} does not load into the model: {error}") from None
        sparse = {each.features.width for each in graph.manifest.node_types if each.features.layout == "sparse"}
        for weight in () if isinstance(network, UserNetwork) else network.module.parameters():
            if weight.ndim == 2 and weight.shape[1] in sparse:
                keep_transposed(weight)
        self._stored_loader = self._loader(graph.view)
        if self.is_exact and isinstance(network, UserNetwork):
            self._extra_hops = self._count_extra_hops()
        if self.is_exact:
            self._schedule = replace(self._schedule, eval_num_neighbors=[-1] * (self._hops + self._extra_hops))
        self._stored_sampler = self._sampler(graph.view, self._schedule)

    def outputs(self, view: GraphView, seeds: SeedRows, split: str = "other") -> Outputs:
        """Run the model for some seeds of the task, or for the nodes of a `node_split`."""
        sampler = self._stored_sampler if view is self._graph.view else self._sampler(view, self._schedule)
        return self._run(view, sampler.given(Step(split, 0, is_final=not self.is_exact), seeds))

    def inputs(self, view: GraphView, seeds: SeedRows) -> tuple[Shard, Batch]:
        """Return a subgraph on which the plain PyG module gives the seeds' outputs, and its features.

        A module that normalises by degrees needs one more hop for that.
        """
        fan_outs = self._schedule.eval_num_neighbors + [-1] * (self.is_exact and self._network.needs_degrees)
        sampler = self._sampler(view, replace(self._schedule, eval_num_neighbors=fan_outs))
        shard = sampler.given(Step("other", 0, is_final=not self.is_exact), seeds)
        with self._computing():
            return shard, self._batch(view, shard)

    @property
    def _hops(self) -> int:
        return len(self.setup.schedule.eval_num_neighbors)

    def _sampler(self, view: GraphView, schedule: Schedule) -> Sampler:
        ages = schedule.ages and replace(schedule.ages, end=view.manifest.time_range[1])
        return Sampler(view, None, replace(schedule, ages=ages))

    def _loader(self, view: GraphView) -> Loader:
        network, weighted = self._network, self.setup.needs_weighted_degrees
        return Loader(view, 0, degrees=network.needs_degrees, weighted=weighted, indexed=network.takes_indexed_rows)

    def _batch(self, view: GraphView, shard: Shard) -> Batch:
        loader = self._stored_loader if view is self._graph.view else self._loader(view)
        loaded = loader.load(shard, 0, Staging(_CPU))
        return self._learned.complete(loaded.batch, loaded.n_ids)[0]

    def _run(self, view: GraphView, shard: Shard) -> Outputs:
        with self._computing():
            batch = self._batch(view, shard)
            with torch.autocast("cpu", torch.bfloat16, enabled=self.setup.precision == "bf16"):
                encoded = self._network(batch)
        assert batch.seeds is not None
        return Outputs(shard.seeds, batch.seeds, encoded)

    def _count_extra_hops(self) -> int:
        """Return how many more hops than it was trained with change the outputs of a user's model.

        One that normalises by degrees, as `GCNConv` does, needs the edges of its last hop's nodes.
        """
        view, node_type = self._graph.view, self._graph.manifest.targets.node_type
        count = self._graph.manifest.node_types[node_type].count
        nodes = np.unique(np.linspace(0, count - 1, _PROBES).astype(np.int64))

        def outputs(extra: int) -> torch.Tensor:
            fan_outs = [_PROBE_FAN_OUT] * (self._hops + extra)
            sampler = self._sampler(view, replace(self._schedule, eval_num_neighbors=list(fan_outs)))
            step = Step(node_split(node_type), 0)
            shards = (sampler.given(step, SeedRows(node, node)) for node in nodes[:, None])
            return torch.cat([self._run(view, shard).encoded[node_type][:1].float() for shard in shards])

        tolerance, before = 1e-2 if self.setup.precision == "bf16" else 1e-5, outputs(0)
        for extra in range(_MOST_EXTRA_HOPS):
            if torch.allclose(before, before := outputs(extra + 1), tolerance, tolerance):
                return extra
        return _MOST_EXTRA_HOPS

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """Leave the caller's random numbers as they were."""
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield


class _SavedEmbeddings(LearnedInputs):
    """A run's learned embeddings, in memory. A node that the run did not have gets zeros."""

    def __init__(self, scoring: ScoringJob, graph: ScoredGraph, dims: ModelDims) -> None:
        super().__init__(dims, graph.view, None, int)
        self._tables = {}
        for at, width in ((at, width) for at, width in enumerate(dims.learned) if width):
            self._tables[at] = table = np.zeros((graph.manifest.node_types[at].count + 1, width), np.float32)
            for nodes, rows in read_learned(scoring.model.embeddings, graph.store.location, graph.manifest, at, width):
                table[nodes] = rows

    def pull(self, nodes: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        return {at: self._tables[at].take(each, axis=0, mode="clip") for at, each in nodes.items()}
