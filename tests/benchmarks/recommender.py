"""Gowalla: the recall of `jobs/gowalla.yaml`, and its epoch against the same model's in plain torch. No Ray.

Usage: python -m tests.benchmarks.recommender [epoch] [score]

The graph is looked for in RAYGNN_TEST_DATA. Without arguments, both parts run.
"""

import os
import time
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F

import raygnn
from raygnn.spec.loading.loader import load_spec
from tests.benchmarks.example_jobs import run_parts
from tests.benchmarks.harness import epoch_s, in_turn
from tests.support.examples import JOBS
from tests.support.scored import LOCAL

JOB, LEAST_RECALL, MOST_MINUTES = JOBS / "gowalla.yaml", 0.18, 30
ROUNDS, EPOCHS = 2, 3


class SymmetricProduct(torch.autograd.Function):
    """Multiplies by a symmetric sparse matrix. torch's own backward pass would transpose the matrix at each step."""

    @staticmethod
    def forward(context, matrix, x):
        context.matrix = matrix
        return matrix @ x

    @staticmethod
    def backward(context, gradient):
        return None, context.matrix @ gradient


def plain_torch(seed):
    """Train the job's model, with its sizes, on as many links as the job does."""
    spec, table = load_spec(JOB), pd.read_parquet(Path(os.environ["GOWALLA_DIR"], "visits.parquet"))
    torch.manual_seed(seed)
    users, places = table.user.max() + 1, table.item.max() + 1
    table = table[table.split == "train"].sample(frac=1 - spec.graph.split.val, random_state=seed)
    user, place = torch.tensor(table.user.values).long(), users + torch.tensor(table.item.values).long()
    edges, shape = torch.stack([torch.cat([user, place]), torch.cat([place, user])]), (users + places,) * 2
    weight = edges[0].bincount().float().rsqrt()[edges].prod(dim=0)
    matrix = torch.sparse_coo_tensor(edges, weight, shape, check_invariants=True).to_sparse_csr()
    x = torch.nn.Parameter(torch.randn(shape[0], spec.model.embeddings) / 10)
    optimizer = torch.optim.Adam([x], spec.training.lr, weight_decay=spec.training.embedding_weight_decay, fused=True)
    group, shared, epochs = 256, spec.task.negatives.shared, []
    for _ in range(EPOCHS):
        began = time.monotonic()
        for links in torch.randperm(len(user))[: len(user) // group * group].split(spec.training.batch_size):
            h = total = x
            for _ in range(spec.model.layers):
                h = SymmetricProduct.apply(matrix, h)
                total = total + h
            others = torch.randint(users, shape[0], (len(links) // group * shared,))
            rows = (total / (spec.model.layers + 1)).index_select(0, torch.cat([user[links], place[links], others]))
            query, true, false = rows.split([len(links), len(links), len(others)])
            negative = torch.bmm(query.unflatten(0, (-1, group)), false.unflatten(0, (-1, shared)).mT).flatten(0, 1)
            scores = torch.cat([(query * true).sum(dim=1, keepdim=True), negative], dim=1)
            optimizer.zero_grad()
            F.cross_entropy(scores, torch.zeros_like(links)).backward()
            optimizer.step()
        epochs.append({"train_s": time.monotonic() - began})
    return {"epochs": epochs}


def epoch(goals, folder):
    def ours(seed):
        short = {"seed": seed, "training": {"epochs": EPOCHS}, "task": {"predict": []}}
        return raygnn.train(JOB, **short, output=folder / f"epochs-{seed}", resources=LOCAL).result

    runs = in_turn({"raygnn": ours, "plain torch": plain_torch}, ROUNDS)
    our_s, plain_s = (epoch_s(*each) for each in runs.values())
    goals.check(
        our_s <= plain_s,
        f"An epoch takes {our_s:.1f} s, {our_s / plain_s:.2f} times plain torch's {plain_s:.1f} s, goal at most 1",
    )


def score(goals, folder):
    began = time.monotonic()
    run = raygnn.train(JOB, output=folder / "run", resources=LOCAL)
    minutes, test = (time.monotonic() - began) / 60, run.metrics["test"]
    goals.check(
        test["source_recall@20"] >= LEAST_RECALL,
        f"Recall@20 is {test['source_recall@20']:.4f} on {run.result['split_sizes']['test']:,} test visits, goal "
        f"{LEAST_RECALL} (NDCG@20 {test['ndcg@20']:.4f}; validation {run.metrics['val']['source_recall@20']:.4f})",
    )
    goals.check(minutes <= MOST_MINUTES, f"The job took {minutes:.1f} minutes, goal at most {MOST_MINUTES}")


PARTS = {"epoch": epoch, "score": score}

if __name__ == "__main__":
    run_parts(PARTS)
