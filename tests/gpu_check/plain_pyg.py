"""Epochs of the reference model in a plain PyG loop, with its features and subgraphs on the device beforehand.

Usage: python -m tests.gpu_check.plain_pyg STORE DEVICE

PyG cannot sample without pyg-lib, which PyPI lacks. So raygnn samples one epoch ahead of time, and the figure is the
least that a loop over `NeighborLoader` could take.
"""

import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric.nn import GraphSAGE

from tests.gpu_check.epochs import EPOCHS, MODEL, TRAINING
from tests.gpu_check.runner import report
from tests.support.graphs import StoreContents
from tests.support.ranks import setup_for


def batches(store, device):
    """Yield each step's node ids, edges and labels, and its numbers of nodes and of edges by hop."""
    schedule = setup_for(store, model=MODEL, training=TRAINING).schedule
    sampler = store.sampler(schedule)
    for step in schedule.steps("train", 0):
        shard = sampler.shard(step, 0)
        (nodes,), (edges,) = shard.subgraph.nodes, shard.subgraph.edges
        edge_index = np.stack([edges.source, np.repeat(np.arange(len(edges.degree)), np.diff(edges.indptr))])
        counts = np.diff([0, *nodes.hop_ends]).tolist(), np.diff([0, *edges.indptr[nodes.hop_ends[:-1]]]).tolist()
        yield *(torch.tensor(each).to(device).long() for each in (nodes.n_id, edge_index, shard.seeds.y)), *counts


def main(store, device):
    x, ready = torch.from_numpy(store.x()[store.input_id()]).to(device), list(batches(store, device))
    classes = len(store.manifest.targets.classes)
    model = GraphSAGE(x.shape[1], MODEL["hidden"], MODEL["layers"], classes, MODEL["dropout"]).to(device)
    optimizer, times = torch.optim.Adam(model.parameters(), TRAINING["lr"], fused=True), []
    for _ in range(EPOCHS):
        began = time.perf_counter()
        for n_id, edge_index, y, nodes, edges in ready:
            optimizer.zero_grad()
            out = model(x[n_id], edge_index, num_sampled_nodes_per_hop=nodes, num_sampled_edges_per_hop=edges)
            (loss := F.cross_entropy(out[: len(y)], y)).backward()
            optimizer.step()
        last_loss = loss.item()  # This waits for the device.
        times.append(round(time.perf_counter() - began, 4))
        if len(times) > 1:
            report(epoch_s=median(times[1:]), epochs_s=times[1:], last_loss=last_loss, includes_sampling=False)


if __name__ == "__main__":
    main(StoreContents(Path(sys.argv[1])), sys.argv[2])
