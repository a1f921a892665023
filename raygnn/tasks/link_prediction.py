"""Link prediction: tell the graph's edges from sampled pairs of nodes that have none, the negatives."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from raygnn.graph.format.manifest import Manifest
from raygnn.spec.errors import InputError
from raygnn.tasks.base import Baseline, BaseTask, DecoderConfig, MetricInputs
from raygnn.tasks.measures import AREAS, areas
from raygnn.tasks.ranks import RankingMetrics

if TYPE_CHECKING:
    from torch import Tensor, nn

    from raygnn.models.batch import SeedBatch
    from raygnn.models.networks import Encoded
    from raygnn.sampling.schedule.steps import Schedule
    from raygnn.spec.task import Task
    from raygnn.storage.local_copy import LocalArrays


class LinkPrediction(BaseTask):
    """Scores a pair of nodes by the product of their embeddings. There are no labels, so `y` is None.

    A row of `out` has a link's score, and then the scores of its negatives. A missing negative has minus infinity.
    """

    baseline_name = "popularity"
    metrics_note = "roc_auc and average_precision set each link against one non-link."
    scores_note = "A link's score ranks it among others. It is not the probability of an edge."
    ranks_nodes = True

    @property
    def output_width(self) -> int:
        """The fewest that a row has: the scores of a link and of one negative."""
        return 2

    @property
    def score_width(self) -> int:
        return 1

    def check_options(self, options: "Task", schedule: "Schedule") -> None:
        is_drawn = schedule.uniform_negatives or schedule.shared_negatives
        if not (is_drawn or schedule.hard_negatives or schedule.in_shard_negatives):
            raise InputError(
                "task.negatives: there are none to learn from. Raise uniform, or set shared, in_shard or hard"
            )
        if schedule.corrupts_sources and not is_drawn:
            raise InputError("task.rank: both needs negatives in place of sources too. Raise uniform, or set shared")

    def metric_names(self, options: "Task") -> list[str]:
        ranking = RankingMetrics.of(options, self.targets)
        return [*AREAS, *(ranking.names if ranking else ())]

    def prepare(self, inputs: MetricInputs, positive: int | None) -> MetricInputs:
        """Flatten the scores, with the label true for each link and false for its one negative."""
        is_there = inputs["scores"] != -np.inf
        return {
            **inputs,
            "y": np.broadcast_to([True, False], is_there.shape)[is_there],
            "scores": inputs["scores"][is_there],
        }

    def measure(self, inputs: MetricInputs) -> dict[str, float]:
        """Return the areas. The evaluator adds the ranking metrics, for any task that `ranks_nodes`."""
        return areas(inputs["y"], inputs["scores"])

    def why_undefined(self, split: str) -> str:
        return f"the sources of the {split} links are linked to all or nearly all targets"

    def baseline(
        self, manifest: Manifest, files: "LocalArrays", schedule: "Schedule", *, ranks: RankingMetrics | None
    ) -> Baseline:
        from raygnn.tasks.baselines.link_ranks import link_inputs
        from raygnn.tasks.baselines.popularity import Popularity  # It imports SciPy, which only the driver needs here.

        return partial(link_inputs, Popularity(manifest, files, ranks), manifest, files, schedule, ranks)

    def prediction_columns(self, scores: np.ndarray, positive: int | None) -> dict[str, Any]:
        """`score` is the sigmoid of a link's score. It is in float64, where large scores stay apart for longer."""
        sigmoid = np.exp(-np.logaddexp(0, -scores[:, 0].astype(np.float64)))
        return {"prediction": scores[:, 0] > 0, "score": sigmoid}

    def build_decoder(self, config: DecoderConfig, width: int) -> "nn.Module":
        from raygnn.models.decoders import HistoryMLP, link_decoder

        assert self.targets.edges is not None
        decoder = link_decoder(config.name, config.temperature, self.targets.edges.relation_count, width)
        if config.history_width:
            decoder.history = HistoryMLP(config.history_width, self.targets.edges.relation_count)
        return decoder

    def forward(self, decoder: Any, h: "Encoded", seeds: "SeedBatch") -> "Tensor":
        from raygnn.tasks.link_scores import link_scores

        assert self.targets.edges is not None and seeds.target is not None
        query, keys = self.query(decoder, h, seeds), decoder.key(h[self.targets.edges.target_type].float())
        return link_scores(decoder, query, keys, seeds, seeds.target, seeds.negative, seeds.shared, seeds.in_shard)

    def training_outputs(self, decoder: Any, h: "Encoded", seeds: "SeedBatch") -> "list[Tensor]":
        """Return each link against its negative targets and, with `task.rank: both`, against its negative sources."""
        from raygnn.tasks.link_scores import link_scores

        outputs = [self.forward(decoder, h, seeds)]
        if seeds.negative_source is not None or seeds.shared_source is not None:
            query, keys = self.query(decoder, h, seeds, heads=True), decoder.key(h[self.targets.node_type].float())
            outputs.append(
                link_scores(decoder, query, keys, seeds, seeds.node, seeds.negative_source, seeds.shared_source)
            )
        return outputs

    def query(self, decoder: Any, h: "Encoded", seeds: "SeedBatch", *, heads: bool = False) -> "Tensor":
        if heads:
            assert self.targets.edges is not None and seeds.target is not None
            targets = h[self.targets.edges.target_type].float().index_select(0, seeds.target)
            return decoder.inverse_query(targets, seeds.relation)
        return decoder.query(h[self.targets.node_type].float().index_select(0, seeds.node), seeds.relation)

    def loss(self, out: "Tensor", y: None, weight: "Tensor | None", name: str | None) -> "Tensor":
        """Return the loss that `name` names, by default `bce`. In that, a link weighs as all its negatives."""
        import torch
        import torch.nn.functional as F

        if name == "softmax":
            return F.cross_entropy(out, out.new_zeros(len(out), dtype=torch.int64), reduction="sum")
        count = (out[:, 1:] != -math.inf).sum(dim=1).clamp(min=1)
        if name == "bpr":
            return (F.softplus(out[:, 1:] - out[:, :1]).sum(dim=1) / count).sum()
        return (F.softplus(-out[:, 0]) + F.softplus(out[:, 1:]).sum(dim=1) / count).sum() / 2

    def loss_arguments(self, out: "Tensor", y: None) -> "tuple[Tensor, Tensor]":
        return out[:, 0], out[:, 1:]

    def scores(self, out: "Tensor") -> "Tensor":
        return out[:, :1]

    def metric_inputs(self, out: "Tensor", y: None, *, all_scores: bool) -> "dict[str, Tensor]":
        return {"scores": out}
