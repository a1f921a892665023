"""Link prediction in plain torch, written from the formulas in the docs."""

import numpy as np
import torch
import torch.nn.functional as F

from raygnn.models.ops.dropout import dropout_mask
from raygnn.sampling.kernels import derive_key
from raygnn.sampling.schedule.seeds import Seeds


class KeyedDropout(torch.nn.Module):
    """Gives a `TypedGNN` of one node type the masks that raygnn draws, in each copy of a graph of so many `nodes`."""

    def __init__(self, nodes):
        super().__init__()
        self.nodes = nodes

    def forward(self, x):
        self.depth += 1
        ids = torch.arange(len(x)) % self.nodes
        return x * dropout_mask(ids, x.shape[1], 0.3, derive_key(self.key, "nodes", self.depth, 0))


def logits(decoder, weights, source, target, relation, temperature=0.1):
    """`source` and `target` broadcast against each other, with the links in their first dimension."""
    if decoder in ("dot", "cosine"):
        return (source * target).sum(-1) if decoder == "dot" else F.cosine_similarity(source, target, -1) / temperature
    vector = weights["relations"][relation][:, None]
    if decoder == "complex":
        source, vector, target = (torch.complex(*each.chunk(2, -1)) for each in (source, vector, target))
        return (source * vector * target.conj()).sum(-1).real
    if decoder == "transe":
        return weights["margin"] - (source + vector - target).norm(dim=-1)
    return (source * vector * target).sum(-1)


def loss_of(name, link, negatives):
    if name == "softmax":
        return -torch.cat([link, negatives], dim=1).log_softmax(1)[:, 0].mean()
    if name == "bpr":
        return -F.logsigmoid(link - negatives).mean()
    return -(F.logsigmoid(link).mean() + F.logsigmoid(-negatives).mean()) / 2


def step_loss(store, seeds, task, h, weights):
    """`h` has the outputs by node type, then by input id."""
    source_type, target_type = store.manifest.targets.node_type, store.manifest.targets.edges.target_type

    def rows(node_type, *parts):
        return h[node_type][store.input_id(node_type)[np.hstack([each for each in parts if each is not None])]]

    def score(source, target):
        return logits(task.get("decoder", "dot"), weights, source, target, seeds.relation.astype(int))

    def of_group(shared):
        return None if shared is None else shared[seeds.group]

    source, target = rows(source_type, seeds.node[:, None]), rows(target_type, seeds.target[:, None])
    negatives = [score(source, rows(target_type, seeds.negative, of_group(seeds.shared)))]
    if task.get("rank") == "both":
        negatives.append(score(rows(source_type, seeds.negative_source, of_group(seeds.shared_source)), target))
    return sum(loss_of(task.get("loss"), score(source, target), each) for each in negatives) / len(negatives)


def whole_steps(store, schedule):
    """Yield all the seeds of each training step."""
    seeds = Seeds(store.manifest, store.seed_arrays(), schedule, store.view(store.parts).known_links)
    for epoch in range(schedule.epochs):
        yield from (seeds.part_of(step, slice(None)) for step in schedule.steps("train", epoch))


def step_all(optimizers, tables):
    """Step each optimiser. The `tables` of learned embeddings get sparse gradients first, as `SparseAdam` needs."""
    for table in tables:
        table.grad = table.grad.to_sparse(1)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def train_plainly(store, setup, task, tables, module, outputs):
    """Train `module` and the `tables` of learned embeddings. `outputs()` gives `h`. Return each step's loss."""
    width = next(iter(outputs().values())).shape[1]
    weights = dict(setup.objective.task.build_decoder(setup.objective.decoder, width).named_parameters())
    dense = [*module.parameters(), *weights.values()]
    optimizers, losses = [torch.optim.SparseAdam(tables, 0.01), *([torch.optim.Adam(dense, 0.01)] if dense else [])], []
    for seeds in whole_steps(store, setup.schedule):
        (loss := step_loss(store, seeds, task, outputs(), weights)).backward()
        step_all(optimizers, tables)
        losses.append(loss.item())
    return losses
