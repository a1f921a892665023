"""A task's mathematics: from the nodes' outputs to the seeds', their loss, and what is kept and written of them."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raygnn.models.batch import SeedBatch
from raygnn.models.decoders import build_decoder
from raygnn.models.networks import Encoded
from raygnn.models.user.errors import users_code
from raygnn.models.user.shipping import unpack
from raygnn.spec.errors import InputError
from raygnn.tasks.metrics import MetricState
from raygnn.tasks.objective import Objective


class Task(nn.Module):
    weight: Tensor | None

    def __init__(self, objective: Objective, width: int) -> None:
        """`width` is that of the model's outputs."""
        super().__init__()
        self._objective, self._targets, self._classes = objective, objective.targets, len(objective.targets.classes)
        self.width = width
        self.decoder: Any = build_decoder(objective.targets, objective.decoder, width)
        weights = objective.class_weights
        if weights is not None and objective.targets.kind == "class" and objective.targets.edges is None:
            weights = weights + [0.0] * (width - len(weights))
        self.register_buffer("weight", None if weights is None else torch.tensor(weights), persistent=False)
        self._own_loss = [] if objective.own_loss is None else [unpack(objective.own_loss)]

    def forward(self, h: Encoded, seeds: SeedBatch) -> Tensor:
        """Return a row for each seed, in float32."""
        own, edges = h[self._targets.node_type].float().index_select(0, seeds.node), self._targets.edges
        if edges is None:
            return self.decoder(own)
        assert seeds.target is not None
        return self.decoder(own, h[edges.target_type].float().index_select(0, seeds.target), seeds.x, seeds.relation)

    def loss(self, out: Tensor, y: Tensor | None) -> Tensor:
        """Summed over seeds, all of which have labels. A user's function gives each one's loss, or their mean."""
        if not self._own_loss:
            return self._built_in_loss(out, y)
        with users_code("loss"):
            function = (
                self._own_loss[0].to(out.device) if isinstance(self._own_loss[0], nn.Module) else self._own_loss[0]
            )
            loss = function(*self._for_own_loss(out, y))
        if not isinstance(loss, Tensor) or loss.shape[:1] not in ((), (len(out),)):
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise InputError(
                f"task.loss returned {found} for {len(out)} seeds. It must return each one's loss, or their mean"
            )
        return loss.mean() * len(out)

    def metric_state(self, out: Tensor, y: Tensor | None, rows: np.ndarray) -> MetricState:
        """For validation and test seeds. `rows` are their places in their split."""
        kept = {name: values.cpu().numpy() for name, values in self._kept(out, y).items()}
        return MetricState(len(out), float(self.loss(out, y)), ({"rows": rows, **kept},))

    def scores(self, out: Tensor) -> Tensor:
        """What is written as the prediction."""
        raise NotImplementedError

    def _built_in_loss(self, out: Tensor, y: Any) -> Tensor:
        raise NotImplementedError

    def _for_own_loss(self, out: Tensor, y: Any) -> tuple[Tensor, Tensor]:
        return out, y

    def _kept(self, out: Tensor, y: Any) -> dict[str, Tensor]:
        return {"y": y, "scores": self.scores(out)}


class Classes(Task):
    def scores(self, out: Tensor) -> Tensor:
        """A user's module may have more outputs than there are classes. The extra ones are never predicted."""
        return out[:, : self._classes].softmax(dim=1)

    def _built_in_loss(self, out: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(*self._for_own_loss(out, y), self.weight, reduction="sum")

    def _for_own_loss(self, out: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return out, y.long()

    def _kept(self, out: Tensor, y: Tensor) -> dict[str, Tensor]:
        scores = self.scores(out)
        return {"y": y, "predicted": scores.argmax(dim=1).int()} | (
            {"scores": scores} if self._objective.keeps_scores else {}
        )


class SeveralLabels(Task):
    def scores(self, out: Tensor) -> Tensor:
        return out[:, : self._classes].sigmoid()

    def _built_in_loss(self, out: Tensor, y: Tensor) -> Tensor:
        out, y = self._for_own_loss(out, y)
        each = F.binary_cross_entropy_with_logits(out, y.clamp(min=0), pos_weight=self.weight, reduction="none")
        return (each * (y >= 0)).sum() / self._classes

    def _for_own_loss(self, out: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return out[:, : self._classes], y.float()


class Numbers(Task):
    def scores(self, out: Tensor) -> Tensor:
        return out

    def _built_in_loss(self, out: Tensor, y: Tensor) -> Tensor:
        return ((out - y) / out.new_tensor(self._targets.scale)).square().sum() / self._classes

    def _for_own_loss(self, out: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return out.squeeze(1), y.squeeze(1)


class Links(Task):
    """A row has the link's score, and then its negatives'. One that is missing is minus infinity."""

    def forward(self, h: Encoded, seeds: SeedBatch) -> Tensor:
        assert self._targets.edges is not None and seeds.target is not None
        query, candidates = self.query(h, seeds), h[self._targets.edges.target_type].float()
        targets = candidates.index_select(0, seeds.target)
        columns = [(query * targets).sum(dim=1, keepdim=True)]
        if seeds.negative is not None:
            others = candidates.index_select(0, seeds.negative.clamp(min=0).flatten()).view(
                *seeds.negative.shape, query.shape[1]
            )
            columns.append((query[:, None] * others).sum(dim=2).masked_fill(seeds.negative < 0, -torch.inf))
        if seeds.in_shard is not None:
            columns.append((query @ targets.t()).masked_fill(~seeds.in_shard, -torch.inf))
        return torch.cat(columns, dim=1)

    def query(self, h: Encoded, seeds: SeedBatch) -> Tensor:
        """Its product with a node's embedding is the score of the link to that node."""
        return self.decoder.query(h[self._targets.node_type].float().index_select(0, seeds.node), seeds.relation)

    def scores(self, out: Tensor) -> Tensor:
        return out[:, :1]

    def _built_in_loss(self, out: Tensor, y: None) -> Tensor:
        if self._objective.loss == "softmax":
            return (out.logsumexp(dim=1) - out[:, 0]).sum()
        negatives = F.softplus(out[:, 1:]).sum(dim=1) / (out[:, 1:] != -torch.inf).sum(dim=1).clamp(min=1)
        return (F.softplus(-out[:, 0]) + negatives).sum() / 2

    def _for_own_loss(self, out: Tensor, y: None) -> tuple[Tensor, Tensor]:
        return out[:, 0], out[:, 1:]

    def _kept(self, out: Tensor, y: None) -> dict[str, Tensor]:
        return {"scores": out}


def build_task(objective: Objective, widths: list[int]) -> Task:
    """`widths` are those of the model's outputs for the wanted types."""
    if len(set(widths)) > 1:
        raise InputError(
            f"model: it returns {widths[0]} numbers for an edge's source and {widths[1]} for its target. "
            "Make them as many"
        )
    kinds = {"class": Classes, "multilabel": SeveralLabels, "number": Numbers, "link": Links}
    return kinds[objective.targets.kind](objective, widths[0])
