"""The min-cut's steps, on graphs that are cut into many small ranges."""

import subprocess
import sys
import tracemalloc
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.sparse import csr_array

from raygnn.graph.compiled import bounded_spans
from raygnn.graph.dataflow.adjacency import Adjacency, EdgeRange
from raygnn.graph.dataflow.arrays import StoredArray, forget_whole_arrays
from raygnn.graph.dataflow.runner import ThreadRunner
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format import chunks
from raygnn.graph.partition import coarsest, multilevel
from raygnn.graph.partition.cluster import cluster
from raygnn.graph.partition.contract import contract
from raygnn.graph.partition.incremental import place_new_nodes
from raygnn.graph.partition.level import Level, NodeWeights, waves
from raygnn.graph.partition.mincut import by_mincut
from raygnn.graph.partition.structure import Structure, TypedEdges
from raygnn.storage.folders import LocalFolder
from tests.support.steps import PicklingRunner, new_steps


@pytest.fixture(autouse=True)
def small_ranges(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_EDGES", 2000)
    monkeypatch.setattr(multilevel, "SMALL_GRAPH", 4000)


def matrix(source, target, shape):
    return csr_array((np.ones(len(source)), (target, source)), shape=shape)


def communities(seed, nodes=3000, degree=8, size=50):
    """A symmetric graph with self loops and isolated nodes. With an even seed, its ids are sorted by community."""
    random = np.random.default_rng(seed)
    source = random.integers(nodes - 2 * size, size=nodes * degree // 2)
    near = source // size * size + random.integers(size, size=len(source))
    target = np.where(random.random(len(source)) < 0.1, random.permutation(source), near)
    ids = random.permutation(nodes) if seed % 2 else np.arange(nodes)
    return ((half := matrix(ids[source], ids[target], (nodes, nodes))) + half.T).sign()


def adjacency_of(graph):
    degree, source = np.diff(graph.indptr).astype(np.int64), StoredArray.of(graph.indices.astype(np.int32))
    return Adjacency(
        [
            EdgeRange(rows.start, rows.stop, StoredArray.of(degree[rows]), {"source": source.view(first, last)})
            for rows in bounded_spans(graph.indptr, chunks.CHUNK_EDGES)
            for first, last in [graph.indptr[[rows.start, rows.stop]]]
        ]
    )


def counts_of(graph):
    nodes = np.arange(graph.shape[0])
    return np.stack([np.ones_like(nodes), np.diff(graph.indptr), nodes % 7 == 0], axis=1)


def level_of(graph):
    counts = counts_of(graph)
    return Level(adjacency_of(graph), NodeWeights(StoredArray.of(counts), counts.sum(axis=0)), [])


def cut_of(graph, part):
    return np.not_equal(*(part[ends] for ends in graph.nonzero())).sum()


def mincut(steps, graph, parts, symmetric=True):
    edges, seeds = [TypedEdges(0, 0, adjacency_of(graph), symmetric)], StoredArray.of(counts_of(graph)[:, 2])
    (part,) = by_mincut(steps, Structure([SimpleNamespace(count=len(seeds))], edges, 0, lambda: seeds, []), parts)
    return part.read()


@pytest.mark.parametrize("seed", range(4))
def test_clusters_keep_to_the_cap_and_contract_to_the_product_of_matrices(tmp_path, seed):
    graph, steps, fewest = communities(seed), new_steps(tmp_path), [20, 20, 300, 300][seed]
    level, counts = level_of(graph), counts_of(graph)
    for _ in range(2):
        clustering = cluster(steps, level, fewest)
        members = matrix(np.arange(level.nodes), clustering.cluster.read(), (clustering.count, level.nodes))
        level, graph, counts = contract(steps, level, clustering), members @ graph @ members.T, members @ counts
        assert members.sum(axis=1).min() > 0 and level.nodes < 1500
        assert (counts / counts.sum(axis=0)).mean(axis=1).max() <= 1.0001 / fewest
        assert np.array_equal(level.weights.counts.read(), counts)
        source, weight = (
            np.concatenate([span.columns[name].read() for span in level.adjacency.ranges])
            for name in ("source", "weight")
        )
        graph.setdiag(0)
        target = np.repeat(np.arange(level.nodes), level.adjacency.degree.read())
        assert len(source) == graph.count_nonzero() and np.array_equal(graph[target, source], weight)


@pytest.mark.parametrize(("seed", "parts"), [(0, 2), (1, 3), (2, 8), (3, 8)])
def test_ranges_are_balanced_and_cut_about_as_well_as_the_whole_graph(tmp_path, monkeypatch, seed, parts):
    graph = communities(seed)
    part = mincut(new_steps(tmp_path), graph, parts)
    for column in counts_of(graph).T:
        assert np.bincount(part, column).max() <= 1.05 * column.sum() / parts
    monkeypatch.setattr(multilevel, "SMALL_GRAPH", 10**6)
    assert cut_of(graph, part) <= 1.1 * cut_of(graph, mincut(new_steps(tmp_path), graph, parts))


@pytest.mark.parametrize("symmetric", [True, False])
def test_the_result_does_not_depend_on_the_workers(tmp_path, monkeypatch, symmetric):
    monkeypatch.setattr("raygnn.graph.dataflow.runner.SMALL_STEP_BYTES", 0)
    runners = ThreadRunner(), ThreadRunner(3), PicklingRunner()
    first, *others = (mincut(new_steps(tmp_path, each), communities(1), 4, symmetric) for each in runners)
    assert all(np.array_equal(first, each) for each in others)


def test_an_interrupted_cut_resumes_to_the_same_result_and_drops_what_it_has_used(tmp_path, monkeypatch):
    class Interrupted(ThreadRunner):
        def run(self, step, tasks):
            yield from super().run(step, tasks[:1])
            if (step, len(tasks)) not in seen:
                seen.add((step, len(tasks)))
                raise InterruptedError
            yield from super().run(step, tasks[1:])

    graph, seen, part = communities(1, nodes=1000), set(), None
    expected = mincut(new_steps(tmp_path), graph, 2)
    monkeypatch.setattr("raygnn.graph.dataflow.pieces.INLINE_BYTES", 200)
    monkeypatch.setattr("raygnn.graph.dataflow.adjacency.MOST_BUCKETS", 16)
    (work := tmp_path / "work").mkdir()
    while part is None:
        with suppress(InterruptedError):
            part = mincut(Steps(Interrupted(), LocalFolder(work), tmp_path, print), graph, 2)
    assert len(seen) > 5 and np.array_equal(part, expected)
    (result,) = (path for path in work.glob("*/*") if not path.read_bytes().startswith(b'{"values"'))  # only a footer
    assert result.read_bytes().startswith(part.tobytes())


def test_metis_gets_a_bounded_graph_when_coarsening_stalls(tmp_path, monkeypatch):
    random, metis, given = np.random.default_rng(0), coarsest._metis, []
    side = random.permutation(180) % 2
    dense = np.triu(random.random((180, 180)) < np.where(side[:, None] == side, 1, 0.5), 1)
    graph = csr_array((dense | dense.T).astype(float))
    monkeypatch.setattr(coarsest, "_metis", lambda rows, *rest: given.append(len(rows.source)) or metis(rows, *rest))
    part = mincut(new_steps(tmp_path), graph, 2)
    assert 0 < max(given) <= 64 * 180 < graph.nnz / 2
    assert cut_of(graph, part) <= 1.1 * cut_of(graph, side)


def test_node_types_are_partitioned_together(tmp_path):
    random = np.random.default_rng(0)
    user_side, item_side = np.arange(1200) % 2, np.arange(500) // 250
    users = random.integers(1200, size=6000)
    bought = matrix(users, 250 * user_side[users] + random.integers(250, size=6000), (500, 1200))
    nodes, seeds = [SimpleNamespace(count=count) for count in (500, 0, 1200)], StoredArray.full(1200, 1, np.int32)
    graph = Structure(nodes, [TypedEdges(2, 0, adjacency_of(bought), False)], 2, lambda: seeds, [])
    item_part, none, user_part = (each.read() for each in by_mincut(new_steps(tmp_path), graph, 2))
    assert len(none) == 0 and np.array_equal(item_part, item_side ^ item_part[0])
    assert np.array_equal(user_part[users], user_side[users] ^ item_part[0])


@pytest.mark.parametrize("crowded", [False, True])
def test_new_nodes_join_their_neighbours_until_a_partition_is_full(tmp_path, crowded):
    graph, home = communities(0), np.arange(3000) // 50 % 2
    is_new = (np.random.default_rng(0).random(3000) < 0.2) & (np.arange(3000) < 2900)
    if crowded:  # All old nodes with edges are in one partition, which every new node then wants.
        home, is_new = (np.arange(3000) >= 2900).astype(int), (np.arange(3000) % 2 == 0) & (np.arange(3000) < 2900)
    kept, sizes = StoredArray.of(np.where(is_new, -1, home).astype(np.int16)), np.bincount(home[~is_new])
    part, again = (
        place_new_nodes(new_steps(tmp_path, runner), adjacency_of(graph), kept, sizes).read()
        for runner in (ThreadRunner(), PicklingRunner())
    )
    assert np.array_equal(part, again) and np.array_equal(part[~is_new], home[~is_new])
    assert np.bincount(part).max() <= 1.05 * 1500 + 1
    assert crowded or (part == home)[is_new].mean() > 0.95


@pytest.mark.parametrize("ranges", [0, 1, 3, 4, 11, 333])
def test_a_sweep_has_a_few_wide_waves_with_every_range_once(ranges):
    found = waves(range(ranges), 1)
    assert sorted(each for wave in found for each in wave) == list(range(ranges)) and len(found) <= 4
    assert ranges < 4 or all(len(wave) % 2 == 0 for wave in found[:-1])


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["communities", "star"])
def test_tasks_keep_to_the_memory_that_they_declare(tmp_path, monkeypatch, shape):
    class Measuring(ThreadRunner):
        def run(self, step, tasks):
            for each in tasks:
                forget_whole_arrays()
                tracemalloc.start()
                result, peak = each.call(), tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
                assert peak <= each.needs.memory + 500_000, each.call.args[0].func
                yield result

    monkeypatch.setattr(chunks, "CHUNK_EDGES", 200_000)
    monkeypatch.setattr(multilevel, "SMALL_GRAPH", 100_000)
    graph = communities(1, nodes=300_000)
    if shape == "star":
        graph = (half := matrix(np.arange(300_000), np.zeros(300_000, int), graph.shape)) + half.T
    expected = mincut(new_steps(tmp_path), graph, 4, False)  # This also loads the kernels.
    assert np.array_equal(mincut(new_steps(tmp_path, Measuring()), graph, 4, False), expected)


@pytest.mark.slow
def test_precompile_compiles_every_kernel(tmp_path):
    code = (
        "import sys; from raygnn.jobs.precompile import compile_mincut; from tests.support.steps import new_steps;"
        "compile_mincut(new_steps(sys.argv[1]));"
        "modules = [each for name, each in sys.modules.items() if name.startswith('raygnn.graph.partition.')];"
        "kernels = [(k, v) for m in modules for k, v in vars(m).items() if getattr(v, '__module__', 0) == m.__name__];"
        "print([name for name, each in kernels if name != '_score' and len(getattr(each, 'signatures', [0])) != 1])"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "[]\n"


def test_a_mesh_is_cut_nearly_straight(tmp_path):
    ids = np.arange(6400).reshape(80, 80)
    half = matrix(np.append(ids[1:], ids[:, 1:]), np.append(ids[:-1], ids[:, :-1]), (6400, 6400))
    graph = half + half.T
    quadrant = (ids // 3200 * 2 + ids % 80 // 40).ravel()
    assert cut_of(graph, mincut(new_steps(tmp_path), graph, 4)) <= 1.25 * cut_of(graph, quadrant)
