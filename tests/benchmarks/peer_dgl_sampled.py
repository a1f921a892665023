"""Sampled training in DGL on one machine, with a process for each of two cores. This runs in DGL's own environment.

Usage: peer_dgl_sampled.py ARRAYS SEED MODEL ...

For each model it warms up, and then times one epoch. It prints JSON, with a trainer's mean input rows and first-layer
edges in a step.
"""

import json
import os
import sys
import tempfile
import time
import warnings
from datetime import timedelta
from itertools import islice
from pathlib import Path

import dgl
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from dgl.nn import GATConv, GraphConv

FAN_OUTS = [5, 10, 15]  # DGL lists them from the input layer to the seeds.
TRAINERS, SEEDS_PER_TRAINER, HIDDEN, HEADS, WARM_UP_STEPS = 2, 1024, 256, 4, 2


class Net(torch.nn.Module):
    """As in PyG's `GAT`, the hidden layers concatenate their heads and the last averages them."""

    def __init__(self, name, features, classes):
        super().__init__()
        inputs, outputs = [features, HIDDEN, HIDDEN], [HIDDEN // HEADS if name == "gat" else HIDDEN] * 2 + [classes]
        layer, heads = (GATConv, [HEADS]) if name == "gat" else (GraphConv, [])
        self.convs = torch.nn.ModuleList(
            layer(*size, *heads, allow_zero_in_degree=True) for size in zip(inputs, outputs, strict=True)
        )

    def forward(self, blocks, x):
        for conv, block in zip(self.convs[:-1], blocks[:-1], strict=True):
            x = conv(block, x).flatten(1).relu_()
        x = self.convs[-1](blocks[-1], x)
        return x.mean(1) if x.dim() == 3 else x


def train(name, loader, x, y):
    model = torch.nn.parallel.DistributedDataParallel(Net(name, x.shape[1], int(y.max()) + 1))
    optimizer, epochs = torch.optim.Adam(model.parameters(), 0.003), []
    for most_steps in (WARM_UP_STEPS, None):
        dist.barrier()
        began, sizes = time.perf_counter(), []
        for inputs, outputs, blocks in islice(loader, most_steps):
            optimizer.zero_grad()
            F.cross_entropy(model(blocks, x.index_select(0, inputs)), y[outputs]).backward()
            optimizer.step()
            sizes.append((len(inputs), blocks[0].num_edges()))
        epochs.append({"train_s": time.perf_counter() - began})
    rows, edges = np.mean(sizes, axis=0)
    return {"epochs": epochs, "rows": rows, "edges": edges}


def trainer(rank, meeting, graph, x, y, seeds, seed, names):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[rank % len(cores)]])
    warnings.filterwarnings("ignore", "Dataloader CPU affinity")  # That option needs loader processes.
    dist.init_process_group("gloo", f"file://{meeting}", timedelta(minutes=5), TRAINERS, rank)
    torch.manual_seed(own_seed := TRAINERS * seed + rank)
    dgl.seed(own_seed)
    sampler = dgl.dataloading.NeighborSampler(FAN_OUTS)
    loader = dgl.dataloading.DataLoader(
        graph, seeds[rank::TRAINERS].clone(), sampler, batch_size=SEEDS_PER_TRAINER, shuffle=True
    )
    found = {name: train(name, loader, x, y) for name in names}
    if rank == 0:
        print(json.dumps(found), flush=True)


if __name__ == "__main__":
    edge_index, x, y, seeds = (
        torch.from_numpy(np.load(Path(sys.argv[1]) / f"{name}.npy")) for name in ("edge_index", "x", "y", "train_idx")
    )
    graph = dgl.graph(tuple(edge_index), num_nodes=len(x)).formats("csc")
    graph.create_formats_()
    with tempfile.TemporaryDirectory() as folder:
        arguments = Path(folder, "meeting"), graph, x, y, seeds, int(sys.argv[2]), sys.argv[3:]
        torch.multiprocessing.start_processes(trainer, arguments, TRAINERS, start_method="fork")
