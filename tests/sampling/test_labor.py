"""LABOR's samples are uniform for each target, and share their sources."""

from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from raygnn.graph.compiled import mixed
from raygnn.sampling.kernels import derive_key
from raygnn.sampling.labor import VARIATE_BITS
from raygnn.sampling.neighbors.subgraphs import SubgraphSampler
from raygnn.sampling.samplers.base import UNIFORM
from raygnn.sampling.samplers.labor import LABOR
from tests.support.graphs import make_store, untidy_graph
from tests.support.samplers import rows_of
from tests.support.shops import shop


def samples(source, fan_out, steps, hidden=()):
    """One row's sampled places in each of `steps` steps. Steps take long, so copies with other sources stand in."""
    copies, span = 250, source.max() + 1
    rows = rows_of([source + span * copy for copy in range(copies)], [np.add(hidden, span * c) for c in range(copies)])
    choices = [
        LABOR.choose(rows, np.empty(0), np.arange(copies), fan_out, derive_key(key)) for key in range(steps // copies)
    ]
    assert all((each.degree == np.isin(source, hidden, invert=True).sum()).all() for each in choices)
    return np.concatenate([each.positions for each in choices]).reshape(steps, fan_out) % len(source)


@pytest.mark.parametrize(
    "source", [range(7), [5, 1, 6, 0, 3, 2, 4], [1, 0, 1, 1, 2, 0, 1], [3] * 7, [0, 0, 1, 2, 2, 2, 3]]
)
def test_every_subset_of_edges_is_equally_likely_even_if_they_are_parallel(source):
    counts = Counter(map(frozenset, samples(np.array(source), 3, 20_000).tolist()))
    assert set(counts) == set(map(frozenset, combinations(range(7), 3)))
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize(
    ("degree", "sources", "fan_out", "hidden"),
    [(90, 90, 40, 0), (300, 50, 10, 5), (600, 600, 4, 0), (600, 20, 4, 2), (600, 600, 4, 590), (4200, 900, 6, 30)],
)
def test_edges_and_their_pairs_are_equally_likely_in_long_rows_and_hubs(degree, sources, fan_out, hidden):
    source, steps = np.random.default_rng(0).permutation(degree) % sources, 10_000
    visible = np.flatnonzero(source >= hidden)
    picks = samples(source, fan_out, steps, np.arange(hidden))
    assert np.isin(picks, visible).all() and (np.diff(np.sort(picks)) > 0).all()
    picks, size = np.searchsorted(visible, picks), len(visible)
    counts, share = np.bincount(picks.ravel(), minlength=size), fan_out / size
    statistic = ((counts - steps * share) ** 2).sum() / (steps * share * (1 - share)) * (size - 1) / size
    assert 1e-3 < stats.chi2.sf(statistic, size - 1) < 1 - 1e-3
    # One pair from each sample: it must be neither close together, nor from one source, more often than by chance.
    one, other = np.random.default_rng(1).permuted(picks, axis=1)[:, :2].T
    assert stats.chisquare(np.bincount((one - other) % size, minlength=size)[1:]).pvalue > 1e-3
    copies = np.bincount(source[visible])
    parallel = int((source[visible[one]] == source[visible[other]]).sum())
    assert stats.binomtest(parallel, steps, (copies * (copies - 1)).sum() / (size * (size - 1))).pvalue > 1e-3


@pytest.mark.parametrize("fan_out", [1, 10, 45])
def test_a_target_keeps_the_sources_with_the_smallest_variates(fan_out):
    random = np.random.default_rng(fan_out)
    sources = [random.permutation(600)[:size] for size in random.integers(fan_out + 1, 500, 200)]
    rows = rows_of(sources)
    variate = mixed(7, np.arange(600)) >> np.uint64(64 - VARIATE_BITS)
    taken = rows.source[LABOR.choose(rows, np.empty(0), np.arange(200), fan_out, 7).positions]
    assert taken.tolist() == [node for row in sources for node in row[np.argsort(variate[row])][:fan_out]]


def test_a_hub_takes_small_variates_without_reading_all_its_edges():
    source = np.arange(100_000)
    picks = LABOR.choose(rows_of([source]), np.empty(0), np.arange(1), 5, 3).positions
    scanned = LABOR.with_hub_degree(-1).choose(rows_of([source]), np.empty(0), np.arange(1), 5, 3).positions
    order = np.argsort(np.argsort(mixed(3, source)))
    assert order[scanned].tolist() == list(range(5))
    assert order[picks].min() > 5 and order[picks].max() < 15_000


def test_subgraphs_are_smaller_and_do_not_depend_on_the_partitioning(tmp_path):
    graph, found = untidy_graph(nodes=1500, edges=45_000), []
    graph["edge_index"][1, :2000] = 5
    whole, split = make_store(tmp_path, graph), make_store(tmp_path, graph, 4, partitioner="hash")
    for store, view in ((whole, {}), (split, {"local": [1]}), (split, {"local": [], "neighbours": [0, 2]})):
        seeds = {0: store.global_id()[:40]}
        subgraph = SubgraphSampler(store.view(**view), LABOR).subgraph(seeds, [5, 5], 1)
        found.append((store.input_id()[subgraph.nodes[0].n_id].tolist(), subgraph.edges[0].source.tolist()))
    assert found[0] == found[1] == found[2]
    uniform = SubgraphSampler(split.view(), UNIFORM).subgraph(seeds, [5, 5], 1)
    assert len(found[0][0]) < 0.6 * len(uniform.nodes[0].n_id)


def test_edge_types_from_one_node_type_share_its_variates(tmp_path):
    data = shop()
    kind = next(each for each in data.edge_types if each[0] != each[2])
    data[kind[0], "again", kind[2]].edge_index = data[kind].edge_index
    data[kind[2]].y = data[kind].edge_index.new_tensor(np.arange(data[kind[2]].num_nodes) % 2)
    store = make_store(tmp_path, None, 2, data=data, task={"target": kind[2]}, undirected=False)
    at = {each.name: index for index, each in enumerate(store.manifest.edge_types)}
    target = store.manifest.edge_types[at["again"]].target_type
    edges = SubgraphSampler(store.view([0]), LABOR).subgraph({target: store.global_id(target)}, [1], 0).edges
    assert edges[at["again"]].degree.max() > 3
    assert edges[at["again"]].source.tolist() == edges[at[kind[1]]].source.tolist()
