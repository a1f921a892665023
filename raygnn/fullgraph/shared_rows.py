"""A row for each node of a type, of which every trainer holds those of one range of global ids."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raygnn.fullgraph.exchange import Ring, all_to_all


@dataclass(frozen=True)
class SharedRows:
    bounds: list[int]
    rows: Tensor
    """This trainer's, on the host."""
    ring: Ring

    @property
    def nodes(self) -> np.ndarray:
        return np.arange(self.bounds[self.ring.rank], self.bounds[self.ring.rank + 1])

    def fetch(self, nodes: np.ndarray) -> Tensor:
        """All trainers must call this together, even those that want nothing."""
        distinct, back = np.unique(nodes.astype(np.int64), return_inverse=True)
        asked = all_to_all(self.ring, np.split(distinct, np.searchsorted(distinct, self.bounds[1:-1])))
        first, table = self.bounds[self.ring.rank], self.rows.numpy()
        found = np.concatenate(all_to_all(self.ring, [table[each - first].ravel() for each in asked]))
        return torch.from_numpy(found.reshape(len(distinct), table.shape[1])[back])
