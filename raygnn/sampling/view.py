"""The whole graph as one process sees it: some partitions mapped, the others a call away."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from raygnn.graph.compiled import group_by, id_dtype
from raygnn.graph.manifest import Manifest
from raygnn.sampling.partition import Partition
from raygnn.storage.local_copy import LocalArrays

RemoteCall = Callable[[int, str, tuple[Any, ...]], Callable[[], Any]]
"""Starts a method of a remote `Partition`, and returns the function that waits for its answer."""


class GraphView:
    def __init__(
        self,
        manifest: Manifest,
        local: Mapping[int, LocalArrays],
        remote: RemoteCall | None,
        features_on_disk: bool = False,
    ) -> None:
        self.manifest = manifest
        self.local = {index: Partition(manifest, index, arrays, features_on_disk) for index, arrays in local.items()}
        self._remote = remote
        self._remote_bytes = 0

    @classmethod
    def of_store(cls, store: Path, manifest: Manifest) -> "GraphView":
        parts = range(manifest.partitions)
        return cls(manifest, {p: LocalArrays.in_folder(store, manifest.partition_files(p)) for p in parts}, None)

    def by_owner(self, nodes: np.ndarray, node_type: int) -> dict[int, np.ndarray]:
        """Return, for each partition that owns some of `nodes`, their positions."""
        owner = np.searchsorted(self.manifest.node_types[node_type].offsets, nodes, side="right") - 1
        groups = group_by(owner, self.manifest.partitions)
        return {partition: positions for partition, positions in enumerate(groups) if len(positions)}

    def ask(self, nodes: np.ndarray, node_type: int, method: str, *args: Any) -> Iterator[tuple[np.ndarray, Any]]:
        """Put a question to the owners of `nodes`, and yield each one's positions with its answer.

        Remote partitions are asked at once, and work while the local ones answer.
        """
        local, remote = [], []
        for owner, positions in self.by_owner(nodes, node_type).items():
            if owner in self.local:
                local.append((positions, partial(getattr(self.local[owner], method), nodes[positions], *args)))
            else:
                remote.append((positions, self.start(owner, nodes[positions], node_type, method, *args)))
        return ((positions, answer()) for positions, answer in local + remote)

    def start(self, owner: int, nodes: np.ndarray, node_type: int, method: str, *args: Any) -> Callable[[], Any]:
        assert self._remote is not None
        nodes = nodes.astype(id_dtype(self.manifest.node_types[node_type].count), copy=False)
        wait = self._remote(owner, method, (nodes, *args))

        def counting() -> Any:
            answer = wait()
            arrays = vars(answer).values() if is_dataclass(answer) else [answer]
            self._remote_bytes += nodes.nbytes + sum(array.nbytes for array in arrays)
            return answer

        return counting

    def take_remote_bytes(self) -> int:
        """Return the bytes sent to and received from remote partitions since the last call."""
        taken, self._remote_bytes = self._remote_bytes, 0
        return taken
