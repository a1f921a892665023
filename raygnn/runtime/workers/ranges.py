"""A trainer's loop over a range of steps. It needs no torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from raygnn.control.calls import Future, reported
from raygnn.control.node_agent import NodeAgent
from raygnn.control.workers import GraphAccess
from raygnn.sampling.schedule.steps import Step
from raygnn.spec.errors import Fault, InputError, RunError
from raygnn.tasks.base import MetricInputs
from raygnn.tasks.metrics import MetricState
from raygnn.training.messages import RangeFailed, RangeReport, StepReport
from raygnn.training.waits import CHECK_PERIOD_S


class RangeRunner:
    """Runs the ranges of one generation. Once a step has failed, the ranges behind it fail the same way."""

    def __init__(self, graph: GraphAccess, now: Callable[[], float]) -> None:
        self._graph, self._now = graph, now
        self.failure: InputError | RunError | None = None
        self._noted_at = -math.inf
        self._answer: Future[int] | None = None

    def run(self, first: Step, count: int, run_step: Callable[[Step], StepReport]) -> RangeReport:
        """Run `count` consecutive steps of a split, as `control.workers.Trainer.run` describes."""
        if self.failure is not None:
            raise self.failure
        report, kept = RangeReport(), list[MetricInputs]()
        try:
            for step in first.through(count):
                began, done = self._now(), run_step(step)
                kept += [inputs for state in done.metric_states for inputs in state.kept]
                states = [MetricState(state.seeds, state.loss) for state in done.metric_states]
                report.add(states, self._now() - began, done.usage)
                if step.learns and not math.isfinite(states[0].loss):  # Every rank has the same loss.
                    self.failure = Fault("The trainer has stopped at a loss that is not finite")
                    break
                if count > 1:
                    self._note_work()
        except Exception as error:
            self.failure = reported(error, "A trainer")
            if first.learns and report.seconds and not isinstance(self.failure, Fault):
                raise RangeFailed(self.failure, report) from None
            raise self.failure from None
        return replace(report, kept=_joined(kept))

    def _note_work(self) -> None:
        """Now and then, tell the node agent that steps are finishing, and give up if the generation has ended.

        The answer is read one period later, when it has arrived, so no step waits for it.
        """
        if self._now() - self._noted_at >= CHECK_PERIOD_S:
            if self._answer is not None:
                self._graph.check_answer(self._answer)
            self._answer, self._noted_at = self._graph.agent.call(NodeAgent.note_work), self._now()


def _joined(kept: Sequence[MetricInputs]) -> tuple[MetricInputs, ...]:
    """Join the shards' metric inputs, since the driver unpickles a few large arrays faster than many small ones."""
    return ({name: np.concatenate([each[name] for each in kept]) for name in kept[0]},) if kept else ()
