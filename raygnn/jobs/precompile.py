"""`raygnn precompile`: compile every Numba kernel now, so that the first job does not have to."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch_geometric.nn import GCN

from raygnn.fullgraph.traced import trial
from raygnn.graph.format.schema import FeatureGroup, Features
from raygnn.graph.partition.adjacency import EdgeSorter
from raygnn.graph.partition.coarsen import cluster
from raygnn.graph.partition.level import Level
from raygnn.models.builtin.base import all_models
from raygnn.models.cpu import pointers
from raygnn.models.ops import dropout
from raygnn.sampling import kernels
from raygnn.sampling.samplers.base import sampler_named
from raygnn.sources.stores.request import StoreRequest
from raygnn.spec.loading.loader import load_spec
from raygnn.spec.registry import SAMPLERS
from raygnn.storage.locations import open_folder


def precompile() -> None:
    kernels.compile_all()
    for name in SAMPLERS:
        kernels.compile_sampler(sampler_named(name))
    dropout.compile_dropout()
    pointers.compile_kernels()
    for model in all_models().values():
        model.compile_kernels()
    features, cpu = Features([FeatureGroup("x", 2)], "float32", "dense", 0), torch.device("cpu")
    stack = trial.make_stack(GCN(2, 2, 2), features, cpu, checked=False, training=True, repeated=True)
    trial.warm_up(stack, features, cpu, bf16=False)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for array, values in {"edge_index": [[0, 1], [1, 2]], "x": [0.0, 1.0, 2.0], "y": [0, 1, 0]}.items():
            np.save(folder / array, np.array(values))
        for undirected in (False, True):
            spec = load_spec({"graph": {"arrays": folder, "undirected": undirected}})
            StoreRequest(spec.graph, spec.task).write(open_folder(folder / "store"), 2, print, overwrite=True).close()
        cluster(Level(EdgeSorter(folder, 1, 1).finish("keep"), False, np.ones((1, 3))), cap=1.0)
