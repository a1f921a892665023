"""Samples with pyg-lib, in its own environment.

Usage: peer_pyg_lib.py ARRAYS

For each line of JSON on its input, seeds and fan-outs, it prints one of seconds, nodes and edges.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pyg_lib
import torch

if __name__ == "__main__":
    torch.set_num_threads(1)
    arrays = Path(sys.argv[1])
    # The edges are sorted and symmetric, so their compressed rows are their compressed columns too.
    owner, neighbour = np.load(arrays / "edge_index.npy")
    indptr = np.searchsorted(owner, np.arange(len(np.load(arrays / "y.npy")) + 1))
    graph = torch.from_numpy(indptr), torch.from_numpy(neighbour)
    for seeds, fan_outs in map(json.loads, sys.stdin):
        seeds = torch.tensor(seeds)
        began = time.perf_counter()
        source, _, n_id, *_ = pyg_lib.sampler.neighbor_sample(
            *graph, seeds, fan_outs, csc=True, replace=False, return_edge_id=False
        )
        print(json.dumps([time.perf_counter() - began, len(n_id), len(source)]), flush=True)
