"""How a trainer reaches each partition's learned embeddings: mapped on its own node, and by calls on the others."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

import numpy as np

from raygnn.embeddings.settings import Gradients
from raygnn.embeddings.shared_table import SharedTable


class LearnedPartitions(Protocol):
    """Pulls from and pushes to each partition's table. Both methods return a function that waits for the answer."""

    def pull(
        self, partition: int, steps: int, nodes: Mapping[int, np.ndarray]
    ) -> Callable[[], dict[int, np.ndarray]]: ...

    def push(self, partition: int, step: int, shard: int, gradients: Gradients) -> Callable[[], None]: ...


class MappedPartitions(LearnedPartitions):
    """Works on the `local` partitions' tables in this process, and passes calls for the others on to `remote`."""

    def __init__(self, local: Mapping[int, SharedTable], generation: int, remote: LearnedPartitions) -> None:
        self._local, self._generation, self._remote = local, generation, remote

    def pull(self, partition: int, steps: int, nodes: Mapping[int, np.ndarray]) -> Callable[[], dict[int, np.ndarray]]:
        if (table := self._local.get(partition)) is None:
            return self._remote.pull(partition, steps, nodes)
        table.try_to_catch_up(self._generation, steps)  # A node's trainers thus update different tables at once.
        return partial(table.pull, self._generation, steps, nodes)

    def push(self, partition: int, step: int, shard: int, gradients: Gradients) -> Callable[[], None]:
        if (table := self._local.get(partition)) is None:
            return self._remote.push(partition, step, shard, gradients)
        table.push(self._generation, step, shard, gradients)
        return lambda: None

    def close(self) -> None:
        for table in self._local.values():
            table.close()
