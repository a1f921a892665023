"""The loss of a `full_graph` step on links or labelled edges, and its gradient for the outputs of all nodes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from raygnn.fullgraph.aggregation.base import Gradients
from raygnn.fullgraph.exchange import add_at
from raygnn.fullgraph.shared_rows import SharedRows
from raygnn.fullgraph.workspace import Workspace
from raygnn.sampling.joined_ids import JoinedIds
from raygnn.sampling.neighbors.sampler import SeedNodes
from raygnn.sampling.schedule.seeds import SeedRows, Seeds
from raygnn.sampling.schedule.steps import Step
from raygnn.tasks.heads import TaskHead
from raygnn.training.data.loading import seed_batch
from raygnn.training.messages import TrainerSetup

_COPIES = 4  # of a row or a score, in the forward and the backward pass


class EdgeLoss:
    """Computes this trainer's equal share of each step's loss, in chunks. All ranks must make the same calls."""

    def __init__(
        self,
        task: TaskHead,
        setup: TrainerSetup,
        seeds: Seeds,
        ids: JoinedIds,
        workspace: Workspace,
        send: Callable[[np.ndarray], Tensor],
    ) -> None:
        self._task, self._seeds, self._ids, self._workspace, self._send = task, seeds, ids, workspace, send
        self._schedule, self._targets = setup.schedule, setup.manifest.targets
        self.parameters: Sequence[nn.Parameter] = [each for each in task.parameters() if each.requires_grad]

    def backward(self, step: Step, outputs: SharedRows, result: Tensor, gradients: Gradients) -> None:
        """Fill `result` with the gradient of this trainer's `outputs`, whose rows go by joined id.

        The loss and the decoder's gradient are added to `gradients`.
        """
        size, ring = self._schedule.size(step), outputs.ring
        seeds = self._seeds.part_of(step, slice(ring.rank * size // ring.size, (ring.rank + 1) * size // ring.size))
        ends = SeedNodes(seeds, self._targets, step.split)
        joined = {node_type: self._ids.join(node_type, nodes) for node_type, nodes in ends.joined().items()}
        result.zero_()
        if ring.size == 1:
            self._add(step, replace(seeds, **ends.places(joined)), outputs.rows, result, gradients)
            return
        distinct = np.unique(np.concatenate(list(joined.values())))
        places = ends.places({node_type: np.searchsorted(distinct, nodes) for node_type, nodes in joined.items()})
        rows = outputs.fetch(distinct)
        gradient = self._workspace.table(len(rows), rows.shape[1], resident=False)
        self._add(step, replace(seeds, **places), rows, gradient, gradients)
        replace(outputs, rows=result).add(distinct, gradient)

    def _add(self, step: Step, seeds: SeedRows, table: Tensor, result: Tensor, gradients: Gradients) -> None:
        """Add the gradient of `table` to `result`. In place of nodes, `seeds` has their rows in both."""
        schedule, device = self._schedule, self._workspace.device
        group = schedule.group_size if schedule.shared_negatives else 1
        scores = (1 + schedule.corrupts_sources) * schedule.shared_negatives
        each_bytes = 4 * _COPIES * (scores + table.shape[1] * schedule.nodes_for(1024) // 1024)

        def reach(start: int, size: int) -> int:
            """End with a group, unless not even one fits."""
            stop = start + size // each_bytes
            if seeds.group is None or stop - start < group or stop >= len(seeds.rows):
                return stop
            return int(np.searchsorted(seeds.group, seeds.group[stop]))

        @torch.enable_grad()
        def compute(span: slice) -> tuple[Tensor, list[np.ndarray], Sequence[Tensor | None]]:
            ends = SeedNodes(part := seeds.between(span), self._targets, step.split)
            rows = ends.joined()
            h = {
                at: table.index_select(0, torch.from_numpy(each)).to(device).requires_grad_()
                for at, each in rows.items()
            }
            places = ends.places({at: np.arange(len(each)) for at, each in rows.items()})
            loss = self._task.training_loss(h, seed_batch(part, places, self._send)) / schedule.size(step)
            found = torch.autograd.grad(loss, [*h.values(), *self.parameters], allow_unused=True)
            return loss.detach(), list(rows.values()), found

        for _, (loss, rows, found) in self._workspace.in_chunks(0, len(seeds.rows), reach, compute):
            gradients.flat[-1:].add_(loss)
            gradients.add(self.parameters, found[len(rows) :])
            for places, gradient in zip(rows, found, strict=False):
                if gradient is not None:
                    add_at(result.numpy(), places, gradient.cpu().contiguous().numpy())
