"""One trainer's share of a `Replay` over the whole graph."""

from collections.abc import Callable, Collection, Iterator

import numpy as np
import torch

from raygnn.fullgraph.exchange import Ring, all_to_all
from raygnn.fullgraph.hybrid.costs import split_by_speed
from raygnn.fullgraph.replayed.replay import Replay, Stage, Table
from raygnn.fullgraph.shared_rows import SharedRows
from raygnn.fullgraph.workspace import Workspace
from raygnn.graph.compiled import id_dtype, offsets
from raygnn.models.batch import Batch
from raygnn.models.dims import ModelDims
from raygnn.sampling.neighbors.subgraphs import Subgraph, SubgraphSampler
from raygnn.sampling.view import GraphView
from raygnn.spec.errors import NoRoom
from raygnn.spec.units import format_size

Load = Callable[[Subgraph, Collection[int]], Batch]
"""Turns a subgraph into a batch. Its second argument has the node types whose inputs are needed."""
_COPIES = 5  # A layer is assumed to need this many copies of the widest row for each node and each edge.
_NODES_AT_ONCE = 2**16


class ReplayedPass:
    """Runs each stage on this trainer's nodes, a chunk at a time.

    Each chunk fetches saved rows from the other ranks, so all ranks go through the same number of chunks together.
    """

    def __init__(
        self,
        replay: Replay,
        dims: ModelDims,
        view: GraphView,
        load: Load,
        ring: Ring,
        workspace: Workspace,
        copies: int,
    ) -> None:
        """`copies` says how many times the memory of a usual layer the model's layers take."""
        self._replay, self._view, self._load, self._ring, self._workspace = replay, view, load, ring, workspace
        self._bounds = [split_by_speed(each.offsets, [1.0] * ring.size) for each in view.manifest.node_types]
        self._subgraph_sampler, self._tables = SubgraphSampler(view), dict[Table, SharedRows]()
        written = (table.width for stage in replay.stages for table in stage.writes)
        self._row_bytes = 4 * _COPIES * copies * max(*dims.widths, *dims.edge_features, *written) + 64

    @torch.no_grad()
    def outputs(self) -> dict[int, SharedRows]:
        """Run every stage, and return the outputs of each node type that the task needs."""
        stages, outputs = self._replay.stages, dict[int, SharedRows]()
        for number, stage in enumerate(stages):
            self._compute(stage)
            outputs |= {stage.node_type: self._tables[stage.writes[0]]} if stage.is_last else {}
            needed = {table for later in stages[number + 1 :] for table in later.reads}
            self._tables = {table: rows for table, rows in self._tables.items() if table in needed}
        return outputs

    def _compute(self, stage: Stage) -> None:
        workspace, bounds = self._workspace, self._bounds[stage.node_type]
        first, last = bounds[self._ring.rank : self._ring.rank + 2]
        for table in stage.writes:
            self._tables[table] = SharedRows(bounds, workspace.table(last - first, table.width, False), self._ring)
        chunks = list(self._chunks(stage, first, last))
        rounds = int(np.max(all_to_all(self._ring, [np.array([len(chunks)])] * self._ring.size)))
        for start, stop in chunks + [(last, last)] * (rounds - len(chunks)):
            workspace.check()
            seeds = {stage.node_type: np.arange(start, stop, dtype=id_dtype(last))}
            subgraph = self._subgraph_sampler.subgraph(seeds, [0 if stage.is_last else -1], 0)
            saved = {
                t: self._tables[t].fetch(subgraph.nodes[t.node_type].n_id).to(workspace.device) for t in stage.reads
            }
            if start < stop:
                with workspace.precision():
                    found = self._replay.run(stage, self._load(subgraph, stage.inputs), saved)
                for table, rows in zip(stage.writes, found, strict=True):
                    self._tables[table].rows[start - first : stop - first] = rows
                workspace.chunks += 1

    def _chunks(self, stage: Stage, first: int, last: int) -> Iterator[tuple[int, int]]:
        manifest, workspace = self._view.manifest, self._workspace
        into = [
            at
            for at, each in enumerate(manifest.edge_types)
            if each.target_type == stage.node_type and not stage.is_last
        ]
        for low in range(first, last, _NODES_AT_ONCE):
            workspace.check()
            nodes, start = np.arange(low, min(low + _NODES_AT_ONCE, last), dtype=id_dtype(last)), 0
            rows = sum((self._view.draw(nodes, at, 0, 0).degree for at in into), np.ones(len(nodes), np.int64))
            if workspace.most_bytes is not None and rows.max() * self._row_bytes > workspace.most_bytes:
                raise NoRoom(
                    f"A node has {rows.max() - 1:,} neighbours, for which the model needs about "
                    f"{format_size(rows.max() * self._row_bytes)} at once. Raise resources.device_memory by that"
                )
            ends = offsets(rows * self._row_bytes)
            while start < len(nodes):
                stop = max(start + 1, int(np.searchsorted(ends, ends[start] + workspace.chunk_bytes, "right")) - 1)
                yield low + start, low + stop
                start = stop
