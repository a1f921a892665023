"""Decoders: the modules that turn a model's outputs for nodes into a task's outputs. Each task picks its own."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raygnn.graph.format.manifest import TargetEdges
from raygnn.spec.errors import InputError

_LEAST_SQUARE = 1e-12  # The square root has no gradient at 0.
_HISTORY_HIDDEN = 64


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


class HistoryMLP(nn.Sequential):
    """`task.pair_history`: turns rows of `PairHistory.x` into what they add to a link's logit, for each relation."""

    def __init__(self, width: int, relations: int) -> None:
        super().__init__(nn.Linear(width, _HISTORY_HIDDEN), nn.ReLU(), nn.Linear(_HISTORY_HIDDEN, relations))


class LinkDecoder(nn.Module):
    """Scores a link by the dot product of its ends' embeddings, and is the base class of the other link decoders.

    Every score is `logit(query(source) · key(target))`, and also `logit(inverse_query(target) · key(source))`, with an
    increasing `logit`. So one matrix product scores or ranks many candidates for either end.
    """

    history: HistoryMLP
    """Only a job with `task.pair_history` has it. `forward` leaves its term out."""

    def query(self, source: Tensor, relation: Tensor | None = None) -> Tensor:
        return source

    def inverse_query(self, target: Tensor, relation: Tensor | None = None) -> Tensor:
        return self.query(target, relation)

    def key(self, nodes: Tensor) -> Tensor:
        return nodes

    def logit(self, products: Tensor) -> Tensor:
        return products

    def forward(self, source: Tensor, target: Tensor, relation: Tensor | None = None) -> Tensor:
        return self.logit((self.query(source, relation) * self.key(target)).sum(dim=-1))


class Cosine(LinkDecoder):
    """The cosine of the angle between the embeddings, divided by a temperature."""

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature

    def query(self, source: Tensor, relation: Tensor | None = None) -> Tensor:
        return self.key(source) / self.temperature

    def key(self, nodes: Tensor) -> Tensor:
        return F.normalize(nodes, dim=-1)


class _Relational(LinkDecoder):
    """A decoder that learns a vector for each relation."""

    def __init__(self, initial: Tensor, relations: int) -> None:
        super().__init__()
        self.relations = nn.Parameter(initial.repeat(relations, 1))

    def _vectors(self, relation: Tensor | None) -> Tensor:
        return self.relations[0] if relation is None else self.relations.index_select(0, relation)


class DistMult(_Relational):
    """The dot product, with a weight for each relation and dimension (Yang et al., 2015)."""

    def __init__(self, relations: int, width: int) -> None:
        super().__init__(torch.ones(width), relations)

    def query(self, source: Tensor, relation: Tensor | None = None) -> Tensor:
        return source * self._vectors(relation)


class ComplEx(_Relational):
    """The real part of the sum of source x relation x conjugate target (Trouillon et al., 2016).

    A vector's first half has the real parts, and its second half the imaginary ones.
    """

    def __init__(self, relations: int, width: int) -> None:
        if width % 2:
            raise InputError(f"task.decoder: complex needs an even width, and the model returns {width}. Make it even")
        super().__init__((torch.arange(width) < width // 2).float(), relations)

    def query(self, source: Tensor, relation: Tensor | None = None) -> Tensor:
        (a, b), (c, d) = source.chunk(2, dim=-1), self._vectors(relation).chunk(2, dim=-1)
        return torch.cat([a * c - b * d, a * d + b * c], dim=-1)

    def inverse_query(self, target: Tensor, relation: Tensor | None = None) -> Tensor:
        (a, b), (c, d) = target.chunk(2, dim=-1), self._vectors(relation).chunk(2, dim=-1)
        return torch.cat([a * c + b * d, b * c - a * d], dim=-1)


class TransE(_Relational):
    """A learned margin, less the Euclidean distance from source + relation to the target (Bordes et al., 2013).

    Queries and keys have two more columns, for the squared norms, so that their product is minus the squared distance.
    """

    def __init__(self, relations: int, width: int) -> None:
        super().__init__(torch.zeros(width), relations)
        self.margin = nn.Parameter(torch.ones(()))

    def query(self, source: Tensor, relation: Tensor | None = None) -> Tensor:
        return self._near(source + self._vectors(relation))

    def inverse_query(self, target: Tensor, relation: Tensor | None = None) -> Tensor:
        return self._near(target - self._vectors(relation))

    def key(self, nodes: Tensor) -> Tensor:
        square = nodes.square().sum(dim=-1, keepdim=True)
        return torch.cat([nodes, square, torch.ones_like(square)], dim=-1)

    def logit(self, products: Tensor) -> Tensor:
        return self.margin.to(products) - products.neg().clamp(min=_LEAST_SQUARE).sqrt()

    def _near(self, point: Tensor) -> Tensor:
        square = point.square().sum(dim=-1, keepdim=True)
        return torch.cat([2 * point, -torch.ones_like(square), -square], dim=-1)


def link_decoder(name: str, temperature: float, relations: int, width: int) -> LinkDecoder:
    """Build the decoder that `task.decoder` names, for embeddings of `width`."""
    if name in (relational := {"distmult": DistMult, "complex": ComplEx, "transe": TransE}):
        return relational[name](relations, width)
    return Cosine(temperature) if name == "cosine" else LinkDecoder()


def label_decoder(edges: TargetEdges | None, width: int, outputs: int, finish: nn.Module | None = None) -> nn.Module:
    """Return the decoder for a task with labels: on nodes just `finish`, if any, and on edges an MLP before it."""
    finish = nn.Identity() if finish is None else finish
    return finish if edges is None else PairMLP(edges, width, outputs, finish)
