"""`training.sampling: weighted` and `auto`: an edge's chance of being sampled follows its weight."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from raygnn.sampling.samplers.base import UNIFORM, NeighborSampler

if TYPE_CHECKING:
    from raygnn.sampling.constrained import Choice, Rows


class Weighted(NeighborSampler):
    column = "weight"
    bias: ClassVar[str | None] = "training draws neighbours by their weights"
    corrects_weights: ClassVar[bool] = False

    def for_weighted_messages(self, *, linearly: bool) -> NeighborSampler:
        return IMPORTANCE.with_hub_degree(self.hub_degree) if linearly else self

    def choose(self, rows: Rows, weight: np.ndarray, streams: np.ndarray, fan_out: int, key: int) -> Choice:
        from raygnn.sampling import weight_trees

        return weight_trees.choose(rows, weight, streams, fan_out, key, self.hub_degree, self.corrects_weights)


class Auto(Weighted):
    """The default: by weight where edges have weights, unless that would make a weight count twice."""

    requires_column = False

    def for_weighted_messages(self, *, linearly: bool) -> NeighborSampler:
        return super().for_weighted_messages(linearly=True) if linearly else UNIFORM


class Importance(Weighted):
    """Importance sampling, for a model that is linear in the edges' weights.

    The sampled edges' weights are divided by their chances, so a weighted sum over the sample is unbiased. Jobs do not
    name this sampler: it takes the place of the other two.
    """

    bias = None
    corrects_weights = True


WEIGHTED, AUTO, IMPORTANCE = Weighted("weighted"), Auto("auto"), Importance("importance")
