"""Outputs for the nodes of `raygnn predict --pairs` that the graph does not have.

Such a node has no edges and no inputs of its own, so all of one type have the same output. Until the model has run,
any node of the graph stands in for it.
"""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from raygnn.models.batch import Batch, EdgeBatch, NodeBatch
from raygnn.models.networks import Encoded, Network
from raygnn.training.loop.steps import Outputs
from raygnn.training.messages import TrainerSetup


class NewNodes:
    """Gives each new node the model's output for a node without edges."""

    def __init__(self, network: Network, setup: TrainerSetup, device: torch.device) -> None:
        self._network, self._setup, self._device = network, setup, device

    def put_into(self, outputs: Outputs) -> Outputs:
        """Return the outputs with those of the new nodes in place of their stand-ins'."""
        if (is_new := outputs.seeds.is_new) is None:
            return outputs
        encoded = {at: torch.cat([rows, self._outputs[at].to(rows)]) for at, rows in outputs.encoded.items()}
        types, batch = self._setup.manifest.targets.node_types, outputs.batch
        assert batch.target is not None
        new_source, new_target = torch.tensor(is_new, device=batch.node.device).unbind(1)
        node = batch.node.masked_fill(new_source, len(encoded[types[0]]) - 1)
        target = batch.target.masked_fill(new_target, len(encoded[types[-1]]) - 1)
        return replace(outputs, batch=replace(batch, node=node, target=target), encoded=encoded)

    @cached_property
    def _outputs(self) -> Encoded:
        """The model's outputs on a graph with one node of each type, and no edges."""
        dims, hops = self._setup.dims, len(self._setup.schedule.eval_num_neighbors)

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=self._device)

        degree = torch.eye(2, device=self._device)[1:] if self._setup.needs_weighted_degrees else zeros(1)
        nodes = [
            NodeBatch(zeros(1, width) + (not features + learned), [1] * (1 + max(1, hops)), zeros(1, dtype=torch.int64))
            for width, features, learned in zip(dims.widths, dims.features, dims.learned, strict=True)
        ]
        edges = [
            EdgeBatch(
                zeros(2, dtype=torch.int32),
                zeros(0, dtype=torch.int32),
                [0] * hops,
                zeros(1),
                *ends,
                attr=zeros(0, dims.edge_features[at]) if dims.edge_features[at] else None,
                weight=zeros(0) if dims.edge_weights[at] else None,
                plain_degree=degree,
                relation=zeros(0, dtype=torch.int64) if dims.edge_relations[at] else None,
            )
            for at, ends in enumerate(dims.ends if hops else [])
        ]
        encoded: Encoded = self._network.eval()(Batch(nodes, edges, None, 0, 0))
        return encoded
