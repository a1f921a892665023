"""`NeighborSampler`, which describes a way to sample. The base class is uniform sampling."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, cast

import numpy as np

from raygnn.sampling.hubs import HUB_DEGREE
from raygnn.spec.registry import SAMPLERS, look_up

if TYPE_CHECKING:
    from raygnn.graph.format.schema import EdgeColumns
    from raygnn.sampling.constrained import Choice, Rows


@dataclass(frozen=True)
class NeighborSampler:
    """Chooses up to a fan-out of each node's in-edges, without replacement.

    The driver reads the attributes, so a sampler's module imports Numba only inside `choose`.
    """

    name: str
    hub_degree: int = field(default=HUB_DEGREE, compare=False)
    """A sampler that reads all of a node's edges does so only up to about this in-degree."""
    column: ClassVar[str | None] = None
    """The column of `EdgeColumns` that it samples by. Edge types without that column are sampled uniformly."""
    requires_column: ClassVar[bool] = True
    """Whether a job is refused if no edge type has `column`."""
    bias: ClassVar[str | None] = None
    """Why a sample is unlike the whole neighbourhood, as the end of "Predicting by sampling, since ...".

    A model that was trained on such samples is not given all neighbours to predict with. None if it can be.
    """
    shares_sources: ClassVar[bool] = False
    """Whether random numbers belong to the source nodes, and are the same in all edge types from a node type.

    Such a sampler reads `rows.index.source_ids()`.
    """

    @property
    def runs_on_device(self) -> bool:
        """Whether `training/data/device` draws the same edges."""
        return self == UNIFORM

    def with_hub_degree(self, hub_degree: int) -> NeighborSampler:
        """Return the sampler for this `training.hub_degree`."""
        return replace(self, hub_degree=2**62 if hub_degree < 0 else hub_degree)

    def share_of_sources(self, fan_out: int, degree: float) -> float:
        """Estimate the share of all nodes that a hop can reach however many targets it has, given their mean degree."""
        return 1

    def for_edges(self, columns: EdgeColumns) -> NeighborSampler:
        """Return the sampler for an edge type with these columns."""
        return self if self.column is None or getattr(columns, self.column) else UNIFORM

    def for_weighted_messages(self, *, linearly: bool) -> NeighborSampler:
        """Return the sampler to use if the model multiplies messages by the edges' weights, `linearly` or not."""
        return self

    def choose(self, rows: Rows, weight: np.ndarray, streams: np.ndarray, fan_out: int, key: int) -> Choice:
        """Sample each of `rows`. This runs wherever the partition is mapped.

        `weight` has the partition's edge weights, if any. A `fan_out` of -1 takes every edge. Random numbers must be a
        hash of `key` and the row's entry in `streams`, so that a sample does not depend on the worker or the partition.
        `graph.compiled.mixed` is such a hash. No edge that `rows.hidden` names may be taken.
        """
        from raygnn.sampling import constrained

        return constrained.choose(rows, weight, streams, fan_out, key, constrained.UNIFORM)


UNIFORM = NeighborSampler("uniform")


def sampler_named(name: str) -> NeighborSampler:
    return cast(NeighborSampler, look_up(SAMPLERS, name))


@dataclass(frozen=True)
class EdgeQuery:
    """How to sample one edge type, where the fast uniform kernel will not do."""

    sampler: NeighborSampler = UNIFORM
    hidden: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """Edges that must not be sampled, sorted, as `(target * sources + source) * relations + relation`.

    Without a relation column, `relations` is 1 and `relation` is 0.
    """
    returns_times: bool = False
    """Whether the result includes each sampled edge's time."""
