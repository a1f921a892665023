"""`task.pair_history`: describe the earlier edges between a link's source and each of its candidate targets."""

from dataclasses import dataclass

import numpy as np

from raygnn.graph.format.manifest import Manifest
from raygnn.sampling.ages import AGE_WIDTH

WIDTH_PER_TYPE = 2 * AGE_WIDTH


@dataclass(frozen=True)
class PairHistory:
    """The pairs of a seed link's source and a node that have earlier edges, sorted by link and then by node."""

    link: np.ndarray
    """An index into the seeds."""
    node: np.ndarray
    x: np.ndarray
    """For each of `history_types`: `log1p` of the sum of the edges' encoded ages, and the encoded age of the latest."""
    place: np.ndarray
    """Shaped as the links' scores: the index of each scored pair, or the number of pairs if it has no history."""

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in vars(self).values())


def history_types(manifest: Manifest) -> list[int]:
    """Return the edge types with times that lead from the type of the links' targets to that of their sources."""
    ends = manifest.targets.node_types[-1], manifest.targets.node_type
    kinds = enumerate(manifest.edge_types)
    return [at for at, each in kinds if each.columns.time and (each.source_type, each.target_type) == ends]
