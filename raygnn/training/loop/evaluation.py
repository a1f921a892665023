"""Run validation, test and prediction steps on one trainer, without gradients."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from raygnn.fullgraph.exchange import Ring
from raygnn.sampling.schedule.link_filter import LinkFilter, Queries
from raygnn.sampling.schedule.seeds import SeedRows
from raygnn.sampling.schedule.steps import Step, StepRange, node_split, node_type_of
from raygnn.spec.errors import RunError
from raygnn.tasks.heads import TaskHead
from raygnn.tasks.metrics import MetricState
from raygnn.training.loop.new_nodes import NewNodes
from raygnn.training.loop.pair_terms import PairTerms
from raygnn.training.loop.ranking import Ranking
from raygnn.training.loop.steps import Outputs, StepContext, Steps
from raygnn.training.messages import StepReport, TrainerSetup

SaveScores = Callable[[str, np.ndarray, np.ndarray], None]
"""A callback that takes a split, rows of it, and their scores. Any embedding follows the scores in the same row."""
_CHECK_PERIOD_S = 1.0


def ranked_splits(setup: TrainerSetup, step_range: StepRange) -> tuple[str, ...]:
    """Return the splits whose links are ranked among all nodes in this range of steps."""
    objective = setup.objective
    if objective.top_k:
        return ("other",)
    is_due = objective.ranks == "always" or (objective.ranks == "at the end" and step_range.splits)
    return ("val", "test") if is_due and setup.schedule.epochs else ()


class Evaluation:
    """Turns the model's outputs for a step into metric states, and into scores to be saved."""

    def __init__(
        self,
        task: TaskHead,
        setup: TrainerSetup,
        steps: Steps,
        context: StepContext,
        ranked: tuple[str, ...],
        ring: Ring | None,
        device: torch.device,
        new_nodes: NewNodes,
    ) -> None:
        self._task, self._setup, self._steps, self._context = task, setup, steps, context
        self._ranked, self._ring, self._device, self._new_nodes = ranked, ring, device, new_nodes
        self._rankings: dict[int, Ranking] = {}
        self._checked_at = time.monotonic()

    @torch.no_grad()
    def run(self, step: Step, save: SaveScores | None) -> StepReport:
        """Evaluate this trainer's shards of a step. In a ranked split, all trainers must call this together."""
        if step.split not in self._ranked:
            outputs = map(self._new_nodes.put_into, self._steps.outputs(step))
            return StepReport([state for each in outputs for state in self._finish(step, each, save)])
        self._prepare_rankings(step)
        objective, metric_states, shards, parts = self._setup.objective, [], [], []
        vectors = {heads: [self._no_queries] for heads in objective.directions}
        for each in self._steps.outputs(step):
            shards.append(each.seeds)
            if each.seeds.history is not None:
                parts.append(PairTerms.of(self._task.link_decoder, each))
            for heads, found in vectors.items():
                found.append(self._task.query(each.encoded, each.batch, heads=heads))
            if not objective.top_k:
                metric_states += self._finish(step, each, save)
        links, query = _joined(shards), {heads: torch.cat(each) for heads, each in vectors.items()}
        sizes = [len(each.rows) for each in shards]
        terms = PairTerms.joined(parts, sizes) if self._setup.schedule.pair_history else None
        if objective.top_k:
            top = self._top_k(links, query[False], terms)
            if save is not None and len(top):
                save(step.split, links.rows, top)
            return StepReport([])
        inputs, ends = (
            self._ranking_inputs(step, links, query, terms),
            np.cumsum([state.seeds for state in metric_states]),
        )
        for at, (state, end) in enumerate(zip(metric_states, ends, strict=True)):
            own = {name: values[end - state.seeds : end] for name, values in inputs.items()}
            metric_states[at] = replace(state, kept=({**state.kept[0], **own},))
        return StepReport(metric_states)

    def _ranking_inputs(
        self, step: Step, links: SeedRows, query: dict[bool, Tensor], terms: PairTerms | None
    ) -> dict[str, np.ndarray]:
        metrics, left_out = self._setup.objective.ranking, partial(self._filter.of, step.split)
        assert metrics is not None
        ahead = [
            self._ranking(heads).ahead(vectors, *metrics.queries(links, heads=heads), left_out, terms)
            for heads, vectors in query.items()
        ]
        return metrics.inputs(links, ahead)

    def _top_k(self, sources: SeedRows, query: Tensor, terms: PairTerms | None) -> np.ndarray:
        """Return in each row a source's best targets, and then their logits. Minus infinity marks a missing one."""
        assert sources.relation is not None
        queries, k = Queries(sources.node, sources.relation), self._setup.objective.top_k
        nodes, products = self._ranking(False).top(query, queries, k, self._filter.of_top_k, terms)
        logits = self._task.link_decoder.logit(torch.from_numpy(products)).numpy()
        return np.hstack([nodes, np.where(products > -np.inf, logits, -np.inf)])

    def _finish(self, step: Step, each: Outputs, save: SaveScores | None) -> list[MetricState]:
        """Apply the head to one shard and save its scores. Return its metric state, if the split has metrics."""
        metric_states, task = [], self._task
        if (node_type := node_type_of(step.split)) is not None:
            scores = each.encoded[node_type][each.batch.node].float()
        else:
            out = task(each.encoded, each.batch)
            if step.split in ("val", "test") and self._setup.schedule.epochs:
                metric_states.append(task.metric_state(out, each.batch.y, each.seeds.rows))
            scores = task.scores(out)
        if each.embeddings is not None:
            scores = torch.cat([scores, each.embeddings[each.batch.node].float()], dim=1)
        if save is not None:
            if not metric_states and scores.isnan().any():
                raise RunError("The model's outputs are not numbers for some seeds. Scale the features down")
            save(step.split, each.seeds.rows, scores.cpu().numpy())
        return metric_states

    def _prepare_rankings(self, step: Step) -> None:
        """Embed the candidates anew at the first step of a split, and wherever else the schedule says."""
        if self._rankings and not self._setup.schedule.renews_at(step):
            return
        assert self._ring is not None
        self._rankings, key = {}, self._task.link_decoder.key
        for node_type in self._setup.objective.candidate_types:
            candidates = self._steps.candidates(step, node_type)
            global_id = self._context.seeds.nodes(node_split(node_type))
            self._rankings[node_type] = Ranking(candidates, key, global_id, self._ring, self._device, self._check)

    def _ranking(self, heads: bool) -> Ranking:
        return self._rankings[self._setup.manifest.targets.node_types[0 if heads else -1]]

    @cached_property
    def _filter(self) -> LinkFilter:
        context, setup, objective = self._context, self._setup, self._setup.objective
        ranks_own = not objective.top_k and objective.ranking is not None and objective.ranking.both
        files, find_links = context.resources.targets, context.view.known_links
        return LinkFilter(setup.manifest, files, find_links, setup.schedule.offered, ranks_own=ranks_own)

    @cached_property
    def _no_queries(self) -> Tensor:
        """A matrix with no rows, as wide as a query. A trainer may have no seeds in a step."""
        return self._task.link_decoder.key(torch.empty(0, self._task.width, device=self._device))

    def _check(self) -> None:
        """Report progress and check whether the step was given up, at most once a second."""
        if time.monotonic() - self._checked_at > _CHECK_PERIOD_S:
            self._context.check_at_work()
            self._checked_at = time.monotonic()


def _joined(shards: list[SeedRows]) -> SeedRows:
    """Return the links of some shards, without their negatives. A column that they lack is empty."""
    columns = {}
    for name in ("rows", "node", "target", "relation", "time"):
        parts = [values for each in shards if (values := getattr(each, name)) is not None]
        columns[name] = np.concatenate(parts) if parts else np.empty(0, np.int64)
    return SeedRows.of(columns)
