"""DGL's partitioning of a folder of arrays in two, balanced as raygnn's is. It runs in DGL's own environment.

Usage: python dgl_partition.py ARRAYS OUTPUT
"""

import sys
from pathlib import Path

import dgl
import numpy as np
import torch


def load(name):
    return torch.from_numpy(np.load(Path(sys.argv[1]) / f"{name}.npy"))


x = load("x")
graph = dgl.graph(tuple(load("edge_index")), num_nodes=len(x))
graph.ndata.update(x=x, y=load("y"))
for split in ("train", "val", "test"):
    graph.ndata[f"{split}_mask"] = torch.zeros(len(x), dtype=torch.bool).index_fill(0, load(f"{split}_idx"), True)
dgl.distributed.partition_graph(
    graph, "reference", 2, sys.argv[2], balance_ntypes=graph.ndata["train_mask"], balance_edges=True
)
