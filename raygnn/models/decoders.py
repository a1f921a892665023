"""Decoders: the modules that turn a model's outputs for nodes into a task's outputs. Each task picks its own."""

import torch
from torch import Tensor, nn

from raygnn.graph.format.manifest import TargetEdges


class Rescale(nn.Module):
    """Scales outputs to the labels' mean and standard deviation, so that the model learns standardised numbers."""

    mean: Tensor
    scale: Tensor

    def __init__(self, mean: list[float], scale: list[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean), persistent=False)
        self.register_buffer("scale", torch.tensor(scale), persistent=False)

    def forward(self, out: Tensor) -> Tensor:
        return out[:, : len(self.mean)].float() * self.scale + self.mean


class PairMLP(nn.Module):
    """An MLP that predicts an edge's label from its two ends' embeddings, its own features and its relation."""

    def __init__(self, edges: TargetEdges, width: int, outputs: int, finish: nn.Module) -> None:
        """`width` is that of the embeddings. `finish` is applied to the MLP's outputs."""
        super().__init__()
        own, relations = sum(group.width for group in edges.features), edges.relation_count
        self.hidden, self.out = nn.Linear(3 * width + own, width), nn.Linear(width, outputs)
        self.relations = nn.Parameter(torch.zeros(relations, width)) if relations > 1 else None
        self.finish = finish

    def forward(
        self, source: Tensor, target: Tensor, x: Tensor | None = None, relation: Tensor | None = None
    ) -> Tensor:
        h = self.hidden(torch.cat([source, target, source * target, *([] if x is None else [x])], dim=1))
        h = h if self.relations is None or relation is None else h + self.relations.index_select(0, relation)
        return self.finish(self.out(h.relu()))


class Bilinear(nn.Module):
    """Scores a link by the dot product of its ends' embeddings. DistMult weighs each dimension by the relation."""

    def __init__(self, relations: int, width: int, *, distmult: bool) -> None:
        super().__init__()
        self.relations = nn.Parameter(torch.ones(relations, width)) if distmult else None

    def query(self, source: Tensor, relation: Tensor | None = None) -> Tensor:
        """Return the vector whose dot product with a target's embedding is the score."""
        if self.relations is None:
            return source
        return source * (self.relations[0] if relation is None else self.relations.index_select(0, relation))

    def forward(self, source: Tensor, target: Tensor, relation: Tensor | None = None) -> Tensor:
        return (self.query(source, relation) * target).sum(dim=-1)


def label_decoder(edges: TargetEdges | None, width: int, outputs: int, finish: nn.Module | None = None) -> nn.Module:
    """Return the decoder for a task with labels: on nodes just `finish`, if any, and on edges an MLP before it."""
    finish = nn.Identity() if finish is None else finish
    return finish if edges is None else PairMLP(edges, width, outputs, finish)
