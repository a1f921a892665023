"""DGL's whole-graph GCN in one process with two threads. Usage: peer_dgl_whole.py ARRAYS HIDDEN EPOCHS"""

import json
import sys
import time
from pathlib import Path

import dgl
import numpy as np
import torch
import torch.nn.functional as F

torch.set_num_threads(2)
edge_index, x, y, train, test = (
    torch.from_numpy(np.load(Path(sys.argv[1]) / f"{name}.npy"))
    for name in ("edge_index", "x", "y", "train_idx", "test_idx")
)
graph = dgl.graph(tuple(edge_index), num_nodes=len(x), idtype=torch.int32).remove_self_loop().add_self_loop()
graph.create_formats_()
hidden = int(sys.argv[2])
first, second = dgl.nn.GraphConv(x.shape[1], hidden), dgl.nn.GraphConv(hidden, int(y.max()) + 1)
optimizer, epochs = torch.optim.Adam([*first.parameters(), *second.parameters()], 0.01), []
for _ in range(int(sys.argv[3])):
    began = time.perf_counter()
    optimizer.zero_grad()
    loss = F.cross_entropy(second(graph, first(graph, x).relu())[train], y[train])
    loss.backward()
    optimizer.step()
    epochs.append({"train_s": time.perf_counter() - began, "loss": loss.item()})
with torch.no_grad():
    accuracy = (second(graph, first(graph, x).relu())[test].argmax(1) == y[test]).float().mean().item()
print(json.dumps({"epochs": epochs, "metrics": {"test": {"accuracy": accuracy}}}))
