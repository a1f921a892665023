"""A step of the reference job on one GPU, beside plain PyG on the same subgraphs. It needs no Ray.

Usage: python -m tests.benchmarks.gpu_step

Threads stand in for the sampler actors. PyG gets its subgraphs ready made, and all features on the GPU.
"""

import queue
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric.nn import GraphSAGE

from raygnn.sampling.schedule.steps import StepRange
from raygnn.spec.units import MB
from raygnn.training.loop.trainer import Trainer
from raygnn.training.messages import Rendezvous
from tests.benchmarks.peers import REFERENCE_NODES
from tests.support.graphs import make_store
from tests.support.ranks import pass_resources, setup_for

SAMPLERS, EPOCHS = 4, 4
MODEL = {"name": "sage", "hidden": 256, "layers": 3, "dropout": 0}
TRAINING = {"epochs": EPOCHS, "batch_size": 2048, "num_neighbors": [15, 10, 5]}
DEVICE = torch.device("cuda", 0)


def milliseconds(run, steps):
    """The mean of a step, in the median epoch. The first is left out."""
    times = []
    for epoch in range(EPOCHS):
        began = time.perf_counter()
        for step in steps(epoch):
            run(step)
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - began) / len(steps(epoch)))
    return median(times[1:])


def ours(store, precision, device_cache):
    setup = setup_for(store, model=MODEL, training=TRAINING | {"precision": precision})
    idle, schedule = queue.SimpleQueue(), setup.schedule
    for _ in range(SAMPLERS):
        idle.put(store.sampler(schedule))

    def sample(step, shard):
        sampler = idle.get()
        sampled = sampler.shard(step, shard)
        idle.put(sampler)
        return sampled

    with ThreadPoolExecutor(SAMPLERS) as pool:
        trainer = Trainer(setup, DEVICE, "127.0.0.1")
        trainer.connect(
            store.view(),
            lambda *shard: pool.submit(sample, *shard).result,
            lambda: None,
            prefetch=2 * SAMPLERS + 1,
            cache_bytes=0,
            device_cache_bytes=device_cache,
            resources=pass_resources(store),
        )
        trainer.join(Rendezvous("", 1, 1, 60), 0)
        trainer.begin(StepRange(range(EPOCHS)))
        figure = milliseconds(trainer.learn, lambda epoch: list(schedule.steps("train", epoch)))
        trainer.leave()
    return figure


def plain_pyg(store):
    schedule = setup_for(store, model=MODEL, training=TRAINING).schedule
    sampler, batches = store.sampler(schedule), []
    x = torch.from_numpy(store.x()[store.input_id()]).to(DEVICE)
    for step in schedule.steps("train", 0):
        shard = sampler.shard(step, 0)
        (nodes,), (edges,) = shard.subgraph.nodes, shard.subgraph.edges
        edge_index = np.stack([edges.source, np.repeat(np.arange(len(edges.degree)), np.diff(edges.indptr))])
        counts = np.diff([0, *nodes.hop_ends]).tolist(), np.diff([0, *edges.indptr[nodes.hop_ends[:-1]]]).tolist()
        batches.append(
            (*(torch.tensor(each).long().to(DEVICE) for each in (nodes.n_id, edge_index, shard.seeds.y)), *counts)
        )
    model = GraphSAGE(x.shape[1], MODEL["hidden"], MODEL["layers"], len(store.manifest.targets.classes)).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def run(batch):
        n_id, edge_index, y, nodes, edges = batch
        optimizer.zero_grad()
        out = model(x[n_id], edge_index, num_sampled_nodes_per_hop=nodes, num_sampled_edges_per_hop=edges)
        F.cross_entropy(out[: len(y)], y).backward()
        optimizer.step()

    return milliseconds(run, lambda epoch: batches)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("There is no CUDA device")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        split = {"train": 0.08192, "val": 0, "test": 0.02}
        store = make_store(Path(folder), synthetic={"nodes": REFERENCE_NODES}, split=split)
        print(f"PyG, without sampling or copies: {plain_pyg(store):.1f} ms a step", flush=True)
        for precision, cache in (("fp32", 0), ("fp32", 256 * MB), ("bf16", 256 * MB)):
            place = "the GPU" if cache else "the host"
            print(f"raygnn in {precision}, features on {place}: {ours(store, precision, cache):.1f} ms", flush=True)
