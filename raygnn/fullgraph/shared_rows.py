"""A table that is sharded over the trainers by node id."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raygnn.fullgraph.exchange import Ring, add_at, all_to_all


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
        distinct, back = np.unique(nodes, return_inverse=True)
        table = self.rows.numpy()
        found = np.concatenate(all_to_all(self.ring, [table[each].ravel() for each in self._asked_for(distinct)]))
        return torch.from_numpy(found.reshape(len(distinct), table.shape[1])[back])

    def add(self, nodes: np.ndarray, values: Tensor) -> None:
        """Add `values` to the rows of any nodes, which are in ascending order. This is a collective too."""
        parts = np.split(values.numpy(), np.searchsorted(nodes, self.bounds[1:-1]))
        asked, table = self._asked_for(nodes), self.rows.numpy()
        for rows, part in zip(asked, all_to_all(self.ring, [each.ravel() for each in parts]), strict=True):
            add_at(table, rows, part.reshape(len(rows), table.shape[1]))

    def _asked_for(self, nodes: np.ndarray) -> list[np.ndarray]:
        """Send ascending node ids to their owners. Return the rows of this trainer that each rank has named."""
        asked = all_to_all(self.ring, np.split(nodes.astype(np.int64), np.searchsorted(nodes, self.bounds[1:-1])))
        return [each - self.bounds[self.ring.rank] for each in asked]
