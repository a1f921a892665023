"""One layer on one trainer: its tables, its edges and its exchange with the others."""

from itertools import pairwise

import numpy as np
from torch import Tensor

from raygnn.fullgraph.aggregation.attention import AttentionAggregation
from raygnn.fullgraph.aggregation.base import Aggregation, Gradients, Tables, Wave
from raygnn.fullgraph.aggregation.opaque import OpaqueAggregation
from raygnn.fullgraph.aggregation.sums import SumAggregation
from raygnn.fullgraph.edges import Edges
from raygnn.fullgraph.exchange import DeviceExchange, DeviceRing, Exchange, Ring, by_turn
from raygnn.fullgraph.hybrid.dependencies import Dependencies
from raygnn.fullgraph.traced.stack import Stack
from raygnn.fullgraph.workspace import Workspace
from raygnn.planning.memory.whole_graph import EDGE_BYTES
from raygnn.sampling.kernels import derive_key
from raygnn.sampling.neighbourhoods import Neighbourhoods

_AGGREGATIONS: dict[str, type[Aggregation]] = {
    "sum": SumAggregation,
    "attention": AttentionAggregation,
    "opaque": OpaqueAggregation,
}
_MOST_REMOTE_WAVES = 3  # Each wave costs one more sweep over the totals.


def row_widths(stack: Stack, level: int) -> tuple[int, int]:
    """Return how many floats the layer above `level` stores for each source, and for each target."""
    widths, is_sum = stack.widths[level], stack.convolutions[level].aggregation == "sum"
    source = widths.message.width * (1 + (stack.training and widths.message.learns and not is_sum))
    return source, widths.total.width + widths.own.width * (1 + (stack.training and widths.own.learns))


class Layer:
    """Exchanges and aggregates the messages of `level`, for the targets that this trainer computes at `level + 1`."""

    def __init__(
        self,
        stack: Stack,
        level: int,
        dependencies: Dependencies,
        graph: Neighbourhoods,
        input_id: Tensor,
        workspace: Workspace,
        ring: Ring,
        *,
        in_waves: bool,
    ) -> None:
        """`in_waves` overlaps the exchange with the work. Without it, no sum depends on which rows are received."""
        step, widths, space = stack.convolutions[level], stack.widths[level], workspace.space
        self._level, self._turns, self._returns = level, ring.size - 1, stack.training and widths.message.learns
        received, targets = by_turn(ring, dependencies.received[level], -1), dependencies.ends[level + 1]
        sources, row_of = 0, space.zeros(graph.nodes, np.int32)
        for nodes in (dependencies.nodes[: dependencies.ends[level]], *received):
            row_of[nodes] = np.arange(sources, sources := sources + len(nodes), dtype=np.int32)
        sent = [row_of[nodes] for nodes in by_turn(ring, dependencies.sent[level], 1)]
        edges = Edges.read(
            graph,
            dependencies.nodes[:targets],
            dependencies.edges[level + 1],
            row_of,
            space,
            loops=step.loops,
            skips_loops=step.skips_loops,
            places=step.aggregation == "attention" and stack.training and step.layer.dropout > 0,
        )
        del row_of
        size = 4 * int(np.dot(row_widths(stack, level), (sources, targets)))
        size += EDGE_BYTES * (len(edges.source) + len(edges.weight)) + edges.place.nbytes
        bounds = np.cumsum([dependencies.ends[level], *map(len, received)]).tolist()
        waves = [Wave(edges, 0, sources, self._turns)]
        if step.aggregation != "opaque" and sources > bounds[0] and in_waves:
            turns = sorted({round(self._turns * wave / _MOST_REMOTE_WAVES) for wave in range(_MOST_REMOTE_WAVES + 1)})
            spans = zip(pairwise([0, *(bounds[turn] for turn in turns)]), turns, strict=True)
            waves = [Wave(edges.between(*span, space), *span, turn) for span, turn in spans]
        elif step.aggregation != "opaque" and sources == bounds[0]:
            waves = [Wave(edges, 0, sources, 0)]
        del edges

        def make(resident: bool) -> Aggregation:
            def table(rows: int, width: int) -> Tensor:
                return workspace.table(rows, width, resident)

            messages, is_sum = table(sources, widths.message.width), step.aggregation == "sum"
            tables = Tables(
                messages,
                table(targets, widths.own.width),
                table(targets, widths.total.width),
                messages if is_sum else table(sources * self._returns, widths.message.width),
                table(targets * (stack.training and widths.own.learns), widths.own.width),
                resident,
            )
            return _AGGREGATIONS[step.aggregation](step, waves, tables, input_id, workspace, self._returns)

        aggregation = workspace.placed(size + 24 * len(waves) * sources, make)
        self.tables = tables = aggregation.tables
        exchange = Exchange(ring, sent, list(map(len, received)), tables.messages, tables.resident, workspace)
        self._work: tuple[Aggregation, Exchange | DeviceExchange] | None = aggregation, exchange

    def exchange_on_device(self, device_ring: DeviceRing) -> bool:
        """Bypass host memory from now on, if every rank has the room. Tell whether so. This is a collective."""
        if self._work is None:
            return False
        aggregation, exchange = self._work
        assert isinstance(exchange, Exchange)
        direct = exchange.on_device(device_ring)
        self._work = aggregation, direct or exchange
        return direct is not None

    def forward(self, key: int) -> None:
        """Aggregate the messages. Each wave, starting with the trainer's own, is computed while the next arrives."""
        assert self._work is not None
        aggregation, exchange = self._work
        wait = exchange.start(self.tables.messages)
        for index, wave in enumerate(aggregation.waves):
            wait(wave.turn)
            aggregation.forward(index, derive_key(key, "edges", self._level))
        wait(self._turns)

    def backward(self, key: int, gradients: Gradients) -> None:
        """Compute the messages' gradients: first those for other ranks, which are sent while the rest are computed."""
        assert self._work is not None
        (aggregation, exchange), key = self._work, derive_key(key, "edges", self._level)
        local = [index for index, wave in enumerate(aggregation.waves) if wave.turn == 0 and self._returns]
        for index in range(len(local), len(aggregation.waves)):
            aggregation.backward(index, key, gradients)
        if self._returns:
            finish = exchange.start_return(self.tables.message_gradient)
            for index in local:
                aggregation.backward(index, key, gradients)
            finish()

    def release(self) -> None:
        """Free the edges and the messages, and keep only the tables that the next stage reads."""
        self._work = None
        self.tables.messages = self.tables.message_gradient = self.tables.messages.new_empty(0)
