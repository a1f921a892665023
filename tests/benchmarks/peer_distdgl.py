"""The reference job in DistDGL. This runs in DGL's own environment.

Usage: peer_distdgl.py partition ARRAYS PARTS
       peer_distdgl.py train EPOCHS SEED RESULT    (as server or client, by the variables of DGL's launcher)

Like raygnn, it validates after every epoch and tests the best epoch's weights, with the fan-outs of training.
With `brief` as EPOCHS it only times one epoch, after a few steps to warm up. DistDGL has no cache to fill, so those
do as well as a whole first epoch.
"""

import copy
import json
import os
import sys
import time
from datetime import timedelta
from itertools import islice
from pathlib import Path

import dgl
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from dgl.nn import SAGEConv

NAME, SPLITS = "reference", ("train", "val", "test")
FAN_OUTS = [5, 10, 15]  # DGL lists them from the input layer to the seeds.
SEEDS_PER_TRAINER, HIDDEN, CLASSES, LR = 1024, 256, 47, 0.003
WARM_UP_STEPS = 3


class Sage(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        sizes = [(features, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, CLASSES)]
        self.convs = torch.nn.ModuleList(SAGEConv(*size, "mean") for size in sizes)

    def forward(self, blocks, x):
        for conv, block in zip(self.convs[:-1], blocks[:-1], strict=True):
            x = conv(block, x).relu_()
        return self.convs[-1](blocks[-1], x)


def partition(arrays, parts):
    def load(name):
        return torch.from_numpy(np.load(Path(arrays) / f"{name}.npy"))

    x = load("x")
    graph = dgl.graph(tuple(load("edge_index")), num_nodes=len(x))
    graph.ndata.update({"x": x, "y": load("y")})
    for split in SPLITS:
        graph.ndata[split] = torch.zeros(len(x), dtype=torch.bool).index_fill_(0, load(f"{split}_idx"), True)
    dgl.distributed.partition_graph(
        graph, NAME, 2, parts, part_method="metis", balance_ntypes=graph.ndata["train"], balance_edges=True
    )


def batches(graph, split):
    """Return a function that goes through this trainer's share of a split once."""
    seeds = dgl.distributed.node_split(graph.ndata[split], graph.get_partition_book(), force_even=True)
    sampler = dgl.dataloading.NeighborSampler(FAN_OUTS)
    loader = dgl.dataloading.DistNodeDataLoader(
        graph, seeds, sampler, batch_size=SEEDS_PER_TRAINER, shuffle=split == "train"
    )
    return lambda: ((blocks, graph.ndata["x"][inputs], graph.ndata["y"][outputs]) for inputs, outputs, blocks in loader)


@torch.no_grad()
def accuracy(model, split):
    counts = torch.zeros(2, dtype=torch.int64)
    for blocks, x, y in split():
        counts += torch.tensor([(model(blocks, x).argmax(1) == y).sum(), len(y)])
    dist.all_reduce(counts)
    return float(counts[0] / counts[1])


def train(epochs, seed, result):
    dgl.distributed.initialize(os.environ["DGL_IP_CONFIG"])  # A server never returns from this.
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    torch.manual_seed(own_seed := 2 * int(seed) + dist.get_rank())
    dgl.seed(own_seed)
    graph = dgl.distributed.DistGraph(NAME)
    training, val, test = (batches(graph, split) for split in SPLITS)
    model = Sage(graph.ndata["x"].shape[1])
    parallel, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.Adam(model.parameters(), LR)

    def epoch(most_steps=None):
        dist.barrier()
        began, inputs = time.perf_counter(), []
        for blocks, x, y in islice(training(), most_steps):
            optimizer.zero_grad()
            F.cross_entropy(parallel(blocks, x), y).backward()
            optimizer.step()
            inputs.append(len(x))
        return {"train_s": time.perf_counter() - began, "steps": len(inputs), "input_nodes": np.mean(inputs)}

    if epochs == "brief":
        found = {"epochs": [epoch(WARM_UP_STEPS), epoch()]}
    else:
        log, best, best_weights = [], -1, None
        for _ in range(int(epochs)):
            log.append(epoch() | {"val": {"accuracy": (score := accuracy(model, val))}})
            print(log[-1], flush=True)
            if score > best:
                best, best_weights = score, copy.deepcopy(model.state_dict())
        model.load_state_dict(best_weights)
        found = {"epochs": log, "metrics": {"test": {"accuracy": accuracy(model, test)}}}
    if dist.get_rank() == 0:
        Path(result).write_text(json.dumps(found))


if __name__ == "__main__":
    {"partition": partition, "train": train}[sys.argv[1]](*sys.argv[2:])
