"""`raygnn.LightGCN`: the module of `model.name: lightgcn`, and the `Network` that runs it on sampled subgraphs."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import LGConv
from torch_geometric.utils import remove_self_loops

from raygnn.models.batch import Batch
from raygnn.models.networks import BuiltInNetwork, Encoded
from raygnn.models.ops.block import Block
from raygnn.models.ops.convolution import inverse_root
from raygnn.sampling.kernels import derive_key


class LightConv(LGConv):
    """PyG's `LGConv` on the graph without its self loops."""

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return super().forward(x, remove_self_loops(edge_index)[0])


class LightGCN(nn.Module):
    """The mean of the nodes' inputs and of each layer's outputs (He et al., 2020). It has no weights.

    The inputs are learned embeddings. All node types and all edge types are treated as one.
    """

    def __init__(self, num_layers: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.convs = nn.ModuleList(LightConv() for _ in range(num_layers))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Any, edge_index: Any) -> Any:
        """Take and return tensors, or dicts by type as `HeteroData` has them."""
        if isinstance(x, Mapping):
            sizes = [len(rows) for rows in x.values()]
            first = dict(zip(x, accumulate(sizes, initial=0), strict=False))
            edges = [torch.stack([e[0] + first[kind[0]], e[1] + first[kind[2]]]) for kind, e in edge_index.items()]
            out = self.forward(torch.cat(list(x.values())), torch.cat(edges, dim=1))
            return dict(zip(x, out.split(sizes), strict=True))
        total = x
        for conv in self.convs:
            x = conv(x, edge_index)
            x = self.dropout(x) if self.dropout.p else x
            total = total + x
        return total / (len(self.convs) + 1)


class LightGcnNetwork(BuiltInNetwork):
    """Runs `LightGCN`. It normalises by the degrees in the whole graph, and scales each sample's sum up."""

    needs_degrees = True

    def with_embeddings(self, batch: Batch) -> tuple[Encoded, Tensor]:
        x, layers = [nodes.dense for nodes in batch.nodes], len(self.module.convs)
        degrees = [rows.new_zeros(len(rows)) for rows in x]
        for edges in batch.edges:
            assert edges.plain_degree is not None
            degrees[edges.target_type] += edges.plain_degree
        norms = list(map(inverse_root, degrees))
        total = {at: x[at][: batch.nodes[at].hop_ends[0]] for at in self.dims.wanted}
        for depth in range(layers):
            x = self._layer(x, norms, batch, layers - 1 - depth)
            for at, nodes in enumerate(batch.nodes):
                ids = nodes.input_id[: len(x[at])] * len(x) + at
                if dropout := self._dropout(derive_key(batch.key, "nodes", depth), ids):
                    x[at] = x[at] * dropout.mask(slice(None), x[at].shape[1])
            total = {at: rows + x[at][: len(rows)] for at, rows in total.items()}
        out = {at: rows / (layers + 1) for at, rows in total.items()}
        return out, out[self.dims.wanted[0]]

    def _layer(self, x: list[Tensor], norms: list[Tensor], batch: Batch, hops: int) -> list[Tensor]:
        """Return each type's rows for the nodes within `hops` of the seeds."""
        out = [rows.new_zeros(nodes.hop_ends[hops], rows.shape[1]) for rows, nodes in zip(x, batch.nodes, strict=True)]
        for at, edges in enumerate(batch.edges):
            block, source, target = Block.within(hops, batch, at), edges.source_type, edges.target_type
            if not block.edges:
                continue
            of_target = norms[target][: block.targets] * block.sampling_ratio
            weight = norms[source].index_select(0, block.source) * of_target.index_select(0, block.target)
            weight = weight * (block.source != block.target) if source == target else weight
            arrays = block.source.long(), x[source], block.indptr.long()
            out[target] = out[target] + F.embedding_bag(
                *arrays, mode="sum", per_sample_weights=weight, include_last_offset=True
            )
        return out
