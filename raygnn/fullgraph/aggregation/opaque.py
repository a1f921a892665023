"""The fallback for a PyG layer that raygnn cannot take apart: call it unchanged on one chunk of targets at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from raygnn.fullgraph.aggregation.base import Aggregation, Gradients
from raygnn.spec.errors import NoRoom
from raygnn.spec.units import format_size

_Result = TypeVar("_Result")
_COPIES = 10  # A layer is assumed to need this many copies of its widest row for each node and each edge.


@dataclass
class OpaqueAggregation(Aggregation):
    """Calls the layer on some targets and all of their neighbours. So there is only one wave, with all the edges."""

    def forward(self, wave: int, key: int) -> None:
        for span, out in self._chunks(_COPIES, lambda span: self._run(span)[2]):
            self.tables.total[span] = out

    @torch.enable_grad()
    def backward(self, wave: int, key: int, gradients: Gradients) -> None:
        tables, parameters = self.tables, [each for each in self.step.layer.parameters() if each.requires_grad]
        tables.message_gradient.zero_()

        def compute(span: slice) -> tuple[Any, ...]:
            nodes, x, out = self._run(span)
            of_x, *others = torch.autograd.grad(
                out, [x, *parameters], tables.total[span].to(x.device), allow_unused=True
            )
            return nodes, of_x.to(nodes.device) if self.returns and of_x is not None else None, others

        for _, (nodes, of_x, others) in self._chunks(2 * _COPIES, compute):
            gradients.add(parameters, others)
            if of_x is not None:
                tables.message_gradient.index_add_(0, nodes, of_x)

    def _run(self, span: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Call the layer for the targets in `span`. Return the chunk's nodes (targets first), its input and output."""
        edges, device, count = self.waves[0].edges, self.workspace.device, span.stop - span.start
        indptr = edges.indptr[span.start : span.stop + 1]
        source = edges.source[indptr[0] : indptr[-1]]
        outside, index = (source < span.start) | (source >= span.stop), source.astype(np.int64) - span.start
        others, among_others = np.unique(source[outside], return_inverse=True)
        index[outside] = count + among_others
        edge_index = torch.from_numpy(np.stack([index, np.repeat(np.arange(count), np.diff(indptr))])).to(device)
        nodes = torch.from_numpy(np.concatenate([np.arange(span.start, span.stop), others])).to(
            self.tables.total.device
        )
        x = self.tables.messages.index_select(0, nodes).to(device).requires_grad_(torch.is_grad_enabled())
        with self.workspace.precision():
            return nodes, x, self.step.layer(x, edge_index, **self.step.arguments)[:count].float()

    def _chunks(self, copies: int, compute: Callable[[slice], _Result]) -> Iterator[tuple[slice, _Result]]:
        edges, tables = self.waves[0].edges, self.tables
        each_bytes = 4 * copies * max(tables.messages.shape[1], tables.total.shape[1], self.step.widest) + 64

        def checked(span: slice) -> _Result:
            size, most = edges.size(span.start, span.stop, each_bytes, each_bytes), self.workspace.most_bytes
            if most is not None and size > most:
                raise NoRoom(
                    f"A node has {size // each_bytes - 1:,} neighbours, for which {type(self.step.layer).__name__} "
                    f"needs about {format_size(size)} at once. Raise resources.device_memory by that, or use GCNConv, "
                    "SAGEConv, GINConv or GATConv, which can take a node's neighbours in parts"
                )
            return compute(span)

        reach = partial(edges.reach, row_bytes=each_bytes, edge_bytes=each_bytes)
        return self.workspace.in_chunks(0, len(tables.total), reach, checked)
