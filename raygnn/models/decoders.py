"""What lies between a model's outputs for nodes and a task's predictions."""

import torch
from torch import Tensor, nn

from raygnn.graph.format.manifest import Targets


class Rescale(nn.Module):
    """A model learns numbers of mean 0 and deviation 1, and this gives them the labels' own."""

    mean: Tensor
    scale: Tensor

    def __init__(self, targets: Targets) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(targets.mean), persistent=False)
        self.register_buffer("scale", torch.tensor(targets.scale), persistent=False)

    def forward(self, out: Tensor) -> Tensor:
        return out[:, : len(self.mean)].float() * self.scale + self.mean


class PairMLP(nn.Module):
    """Takes the embeddings of edges' sources and targets, and any features and relations of their own."""

    def __init__(self, targets: Targets, width: int) -> None:
        super().__init__()
        assert targets.edges is not None
        own, relations = sum(group.width for group in targets.edges.features), len(targets.edges.types)
        self.hidden, self.out = nn.Linear(3 * width + own, width), nn.Linear(width, len(targets.classes))
        self.relations = nn.Parameter(torch.zeros(relations, width)) if relations > 1 else None
        self.finish = Rescale(targets) if targets.kind == "number" else nn.Identity()

    def forward(
        self, source: Tensor, target: Tensor, x: Tensor | None = None, relation: Tensor | None = None
    ) -> Tensor:
        h = self.hidden(torch.cat([source, target, source * target, *([] if x is None else [x])], dim=1))
        h = h if self.relations is None or relation is None else h + self.relations.index_select(0, relation)
        return self.finish(self.out(h.relu()))


class Bilinear(nn.Module):
    """A link's score is the product of its ends' embeddings. DistMult weighs each dimension by the relation."""

    def __init__(self, relations: int, width: int, *, distmult: bool) -> None:
        super().__init__()
        self.relations = nn.Parameter(torch.ones(relations, width)) if distmult else None

    def query(self, source: Tensor, relation: Tensor | None = None) -> Tensor:
        if self.relations is None:
            return source
        return source * (self.relations[0] if relation is None else self.relations.index_select(0, relation))

    def forward(self, source: Tensor, target: Tensor, relation: Tensor | None = None) -> Tensor:
        return (self.query(source, relation) * target).sum(dim=-1)


def build_decoder(targets: Targets, name: str, width: int) -> nn.Module:
    if targets.edges is None:
        return Rescale(targets) if targets.kind == "number" else nn.Identity()
    if targets.kind == "link":
        return Bilinear(len(targets.edges.types), width, distmult=name == "distmult")
    return PairMLP(targets, width)


def load_decoder(targets: Targets, name: str, weights: dict[str, Tensor]) -> nn.Module:
    widths = [weights[key].shape[1] for key in ("out.weight", "relations") if key in weights]
    with torch.random.fork_rng(devices=[]):
        decoder = build_decoder(targets, name, max(widths, default=0))
    decoder.load_state_dict(weights)
    return decoder.eval()
