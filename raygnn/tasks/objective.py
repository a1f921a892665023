"""What the trainers are told about the task. It holds plain values, so the driver builds it without torch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from raygnn.graph.format.manifest import Targets
from raygnn.models.config import PickledCode
from raygnn.sampling.schedule.steps import WhenToRank
from raygnn.tasks.base import BaseTask, DecoderConfig
from raygnn.tasks.ranks import RankingMetrics, is_ranking
from raygnn.tasks.registry import task_for

if TYPE_CHECKING:
    from raygnn.spec.task import Task


@dataclass(frozen=True)
class Objective:
    """A task, with the job's choices of decoder, loss and metrics. `heads.TaskHead` is built from it."""

    name: str
    task: BaseTask
    class_weights: list[float] | None = None
    decoder: DecoderConfig = field(default_factory=DecoderConfig)
    loss: str | None = None
    own_loss: PickledCode | None = None
    """The user's loss function, if `loss` names one."""
    has_own_metric: bool = False
    ranks: WhenToRank = "never"
    """When held-out links are ranked among all nodes. That is costly, so it is done every epoch only on request."""
    ranking: RankingMetrics | None = None
    top_k: int = 0
    """How many targets `raygnn predict` is to recommend for each source, or 0."""

    @classmethod
    def of(cls, options: "Task", targets: Targets, own_loss: PickledCode | None = None) -> "Objective":
        task = task_for(options.name, targets)
        ranks: WhenToRank = "never"
        if ranking := RankingMetrics.of(options, targets) if task.ranks_nodes else None:
            ranks = "always" if any(map(is_ranking, options.metric)) else "at the end"
        has_own_metric = any(":" in name for name in options.metric)
        weights, decoder = task.class_weights(options), DecoderConfig(options.decoder, options.temperature)
        return cls(options.name, task, weights, decoder, options.loss, own_loss, has_own_metric, ranks, ranking)

    @property
    def directions(self) -> tuple[bool, ...]:
        """The `Queries.heads` of each way in which a seed is ranked."""
        return (False,) if self.top_k or self.ranking is None else self.ranking.directions

    @property
    def candidate_types(self) -> list[int]:
        """The types whose nodes are all scored for a ranked seed."""
        return list(dict.fromkeys(self.task.targets.node_types[0 if heads else -1] for heads in self.directions))
