"""Run validation, test and prediction steps on one trainer, without gradients."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from raygnn.fullgraph.exchange import Ring
from raygnn.sampling.schedule.steps import Step, StepRange, node_type_of
from raygnn.spec.errors import RunError
from raygnn.tasks.heads import TaskHead
from raygnn.tasks.metrics import MetricState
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
    ) -> None:
        self._task, self._setup, self._steps, self._context = task, setup, steps, context
        self._ranked, self._ring, self._device = ranked, ring, device
        self._ranking: Ranking | None = None
        self._checked_at = time.monotonic()

    @torch.no_grad()
    def run(self, step: Step, save: SaveScores | None) -> StepReport:
        """Evaluate this trainer's shards of a step. In a ranked split, all trainers must call this together."""
        metric_states, top_k = [], self._setup.objective.top_k
        ranking = self._ranking_for(step) if step.split in self._ranked else None
        links: list[tuple[Outputs, Tensor]] = []
        for each in self._steps.outputs(step):
            if ranking is not None:
                links.append((each, self._task.query(each.encoded, each.batch)))
            if not (ranking and top_k):
                metric_states += self._finish(step, each, save)
        if ranking is not None:
            query = torch.cat([torch.empty(0, self._task.width, device=self._device), *(query for _, query in links)])

            def joined(name: str) -> np.ndarray:
                return np.concatenate([np.empty(0, np.int64), *(getattr(each.seeds, name) for each, _ in links)])

            if top_k:
                top = ranking.top(query, joined("node"), joined("relation"), top_k)
                if save is not None and len(top):
                    save(step.split, joined("rows"), top)
            else:
                ranks = ranking.ranks(query, joined("node"), joined("relation"), joined("target"))
                parts = np.split(ranks, np.cumsum([state.seeds for state in metric_states]))
                metric_states = [
                    replace(state, kept=({**state.kept[0], "rank": part},))
                    for state, part in zip(metric_states, parts, strict=False)
                ]
        return StepReport(metric_states)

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

    def _ranking_for(self, step: Step) -> Ranking:
        """Return the ranking, whose candidates are embedded anew at the first step of a split."""
        if self._ranking is None or step.index == 0:
            assert self._ring is not None
            self._ranking, is_loop = None, len(self._setup.manifest.targets.node_types) == 1
            self._ranking = Ranking(self._steps.candidates(step), self._context.seeds, self._ring, is_loop, self._check)
        return self._ranking

    def _check(self) -> None:
        """Report progress and check whether the step was given up, at most once a second."""
        if time.monotonic() - self._checked_at > _CHECK_PERIOD_S:
            self._context.check_at_work()
            self._checked_at = time.monotonic()
