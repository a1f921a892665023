"""A feature cache on a trainer's GPU."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from raygnn.graph.format.manifest import NodeType
from raygnn.sampling.features.cache import CacheSlots
from raygnn.telemetry import metering
from raygnn.training.data.devices import Staging


class DeviceRows:
    """Caches one node type's most used feature rows, local ones too, so that only misses are copied to the GPU."""

    def __init__(self, node_type: NodeType, size: int, device: torch.device) -> None:
        dtype, width = getattr(torch, node_type.features.dtype), node_type.features.width
        self.slots = CacheSlots(node_type.count, node_type.count, size // (dtype.itemsize * width))
        self._rows = torch.empty(self.slots.capacity, width, dtype=dtype, device=device)

    def gather(self, nodes: np.ndarray, from_host: Callable[[np.ndarray], Tensor], staging: Staging) -> Tensor:
        """Return the features of `nodes`. `from_host` copies missing rows to the GPU. Call it in `staging.copying`."""
        slot, send = self.slots.find(nodes), staging.send
        absent = np.flatnonzero(slot < 0)
        metering.count(device_cache_hits=len(nodes) - len(absent))
        fetched = x = from_host(nodes[absent])
        if len(absent) < len(nodes):
            x = self._rows.index_select(0, send(np.maximum(slot, 0))).float().index_copy_(0, send(absent), fetched)
        taken, slots = self.slots.offer(nodes[absent])
        self._rows.index_copy_(0, send(slots), fetched.index_select(0, send(taken)).to(self._rows.dtype))
        return staging.hand_over(x)
