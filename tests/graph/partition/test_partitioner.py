import subprocess
import sys

import numpy as np
import pymetis
import pytest
from scipy.sparse import csr_array

from raygnn.graph.format.store import Store
from raygnn.graph.partition import multilevel
from tests.support.graphs import make_store


def metis_cut(store, parts):
    _, source, target = np.array(store.edges()).T
    kept, nodes = source != target, store.manifest.nodes
    graph = csr_array((np.ones(kept.sum()), (source[kept], target[kept])), shape=(nodes, nodes))
    part = np.array(pymetis.part_graph(parts, pymetis.CSRAdjacency(graph.indptr, graph.indices)).vertex_part)
    return (part[source] != part[target]).sum()


def assert_balanced(store, largest_degree=0):
    for name, load in store.manifest.loads().items():
        mean = sum(load) / len(load)
        assert max(load) <= max(1.05 * mean, np.ceil(mean)) + (largest_degree if name == "edges" else 0), name


@pytest.mark.parametrize("seed", range(6))
def test_parts_are_balanced_and_the_cut_is_near_that_of_metis(tmp_path, monkeypatch, seed):
    if seed % 2:
        monkeypatch.setattr(multilevel, "SMALL_GRAPH", 20_000)
    parts = [2, 2, 3, 4, 8, 5][seed]
    graph = {"nodes": 4000, "degree": 14, "features": 1, "communities": 60, "seed": seed}
    store = make_store(tmp_path, partitions=parts, synthetic=graph, split={"train": 0.1})
    assert_balanced(store)
    assert store.manifest.cut <= 1.15 * metis_cut(store, parts)


def shapes():
    nodes, random = np.arange(3000), np.random.default_rng(0)
    yield "ring, with all seeds on one arc", np.stack([nodes, np.roll(nodes, 1)])
    yield "stars", np.stack([nodes // 300 * 300, nodes])
    yield "mostly isolated", random.integers(100, size=(2, 4000))
    yield (
        "a dense and a sparse half",
        np.hstack([random.integers(1500, size=(2, 30_000)), [nodes[1501:], nodes[1500:-1]]]),
    )


@pytest.mark.parametrize("coarsened", [False, True])
@pytest.mark.parametrize("edge_index", [pytest.param(edges, id=name) for name, edges in shapes()])
def test_awkward_shapes_are_balanced_too(tmp_path, monkeypatch, capfd, edge_index, coarsened):
    if coarsened:
        monkeypatch.setattr(multilevel, "SMALL_GRAPH", 1500)
    graph = {"edge_index": edge_index, "x": np.ones((3000, 1)), "y": np.zeros(3000, int), "train_idx": np.arange(200)}
    store = make_store(tmp_path, graph, 4)
    assert_balanced(store, np.bincount(edge_index[1]).max())
    assert Store(store.path, store.manifest).cut < 0.7  # A random split in four cuts 0.75.
    assert capfd.readouterr().out == ""


def test_facebook_is_cut_about_as_well_as_by_metis(tmp_path, real_graphs):
    pairs = np.loadtxt(real_graphs / "facebook/facebook_edges.csv", int, delimiter=",", skiprows=1)
    graph = {"edge_index": pairs, "x": np.ones((22470, 1)), "y": np.zeros(22470, int)}
    store = make_store(tmp_path, graph, 2, undirected=True)
    assert_balanced(store)
    assert store.manifest.cut <= 1.15 * metis_cut(store, 2)


@pytest.mark.slow
def test_memory_does_not_grow_with_edges_or_features(tmp_path, monkeypatch):
    # Otherwise glibc keeps tens of megabytes of freed blocks, as many as the threads' timing happens to leave.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**17))

    def peak_mb(degree, features):
        graph = {"synthetic": {"nodes": 100_000, "degree": degree, "features": features}, "partitions": 2}
        code = (
            f"import raygnn, sys; raygnn.partition(graph={graph}, output=sys.argv[1], overwrite=True);"
            "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
        )
        printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "store"])
        return int(printed.split()[-1]) / 1024  # A slow build prints its progress first.

    assert peak_mb(400, 1600) < peak_mb(50, 100) + 60  # The larger has some 900MB more of input.
