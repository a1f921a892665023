"""`raygnn precompile`: compile every Numba kernel now, so that the first job does not have to."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch_geometric.nn import GCN

from raygnn.embeddings.kernels import compile_kernels as compile_embeddings
from raygnn.fullgraph.traced import trial
from raygnn.graph.build.columns.grouping import first_equal, hashed
from raygnn.graph.dataflow.adjacency import Adjacency, EdgeRange
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.runner import ThreadRunner
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.schema import FeatureGroup, Features
from raygnn.graph.partition import incremental, multilevel
from raygnn.graph.partition.level import Level, NodeWeights
from raygnn.models.builtin.base import all_models
from raygnn.models.cpu import pointers, ranking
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
    compile_embeddings()
    dropout.compile_dropout()
    pointers.compile_kernels()
    ranking.compile_kernels()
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
        (folder / "edges.csv").write_text("source,target\n" + "".join(f"n{at},n{at + 1}\n" for at in range(30)))
        spec = load_spec({"graph": {"edges": folder / "edges.csv"}, "task": "link_prediction"})
        StoreRequest(spec.graph, spec.task).write(open_folder(folder / "store"), 1, print, overwrite=True).close()
        (folder / "work").mkdir()
        compile_mincut(Steps(ThreadRunner(), open_folder(folder / "work"), folder, print))
    first_equal(hashed(0, np.arange(2)))


def compile_mincut(steps: Steps) -> None:
    """Partition a ring with chords and some isolated nodes as if it were large, and place all its nodes as new ones."""
    degree, ring = np.repeat([4, 0], [400, 320]), np.arange(400)
    chords = np.random.default_rng(0).permutation(ring)
    neighbours = np.stack([np.roll(ring, 1), np.roll(ring, -1), chords, np.argsort(chords)], axis=1)
    source = StoredArray.of(neighbours.astype(np.int32).ravel())
    adjacency = Adjacency([EdgeRange(0, len(degree), StoredArray.of(degree), {"source": source})])
    weights = NodeWeights(StoredArray.of(np.ones((len(degree), 3), np.int32)), np.full(3, len(degree)))
    multilevel.partition(steps, Level(adjacency, weights, []), 2, small=0)
    incremental.place_new_nodes(steps, adjacency, StoredArray.full(len(degree), -1, np.int16), np.zeros(2, np.int64))
