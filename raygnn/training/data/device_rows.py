"""A feature cache on a trainer's GPU, for subgraphs that are sampled on the host."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from raygnn.graph.format.manifest import NodeType
from raygnn.sampling.features.cache import CacheSlots
from raygnn.telemetry import metering
from raygnn.training.data.staging import Staging


class DeviceRows:
    """Caches one node type's most used feature rows, local ones too, so that only misses are copied to the GPU."""

    def __init__(self, node_type: NodeType, capacity: int, device: torch.device) -> None:
        dtype, width = getattr(torch, node_type.features.dtype), node_type.features.width
        self.slots = CacheSlots(node_type.count, node_type.count, capacity)
        self._rows = torch.empty(self.slots.capacity, width, dtype=dtype, device=device)

    def gather(self, nodes: np.ndarray, from_host: Callable[[np.ndarray], Tensor], staging: Staging) -> Tensor:
        """Return the features of `nodes`. `from_host` copies missing rows to the GPU. Call it in `staging.loading`."""
        slot = self.slots.find(nodes)
        absent = np.flatnonzero(slot < 0)
        metering.count(device_cache_hits=len(nodes) - len(absent))
        fetched = x = from_host(nodes[absent]).to(self._rows.dtype)
        taken, slots = self.slots.offer(nodes[absent])
        sent = staging.send_all({"slot": np.maximum(slot, 0), "absent": absent, "taken": taken, "slots": slots})
        if len(absent) < len(nodes):
            x = self._rows.index_select(0, sent["slot"]).index_copy_(0, sent["absent"], fetched)
        self._rows.index_copy_(0, sent["slots"], fetched.index_select(0, sent["taken"]))
        return x
