"""A table that is sharded over the trainers by node id."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raygnn.fullgraph.exchange import Ring, all_to_all


@dataclass(frozen=True)
class SharedRows:
    """A row for each node of one type. Rank `r` has those of the global ids from `bounds[r]` up to `bounds[r + 1]`."""

    bounds: list[int]
    rows: Tensor
    """This trainer's rows, in host memory."""
    ring: Ring

    @property
    def nodes(self) -> np.ndarray:
        return np.arange(self.bounds[self.ring.rank], self.bounds[self.ring.rank + 1])

    def fetch(self, nodes: np.ndarray) -> Tensor:
        """Return the rows of any nodes. This is a collective: every rank must call it, even one that needs no rows."""
        distinct, back = np.unique(nodes.astype(np.int64), return_inverse=True)
        asked = all_to_all(self.ring, np.split(distinct, np.searchsorted(distinct, self.bounds[1:-1])))
        first, table = self.bounds[self.ring.rank], self.rows.numpy()
        found = np.concatenate(all_to_all(self.ring, [table[each - first].ravel() for each in asked]))
        return torch.from_numpy(found.reshape(len(distinct), table.shape[1])[back])
