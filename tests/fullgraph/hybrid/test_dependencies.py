"""The choice between caching and communicating, on seeded random graphs."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from raygnn.fullgraph.hybrid.costs import Costs, Link, split_by_speed
from raygnn.fullgraph.hybrid.dependencies import ONCE, DependencyFinder, run_in_process
from raygnn.sampling.features.reader import FeatureReader
from raygnn.sampling.neighbourhoods import StoredNeighbourhoods
from raygnn.storage.space import Space
from tests.support.graphs import make_store, untidy_graph


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("graph"), untidy_graph(nodes=400, edges=1100), 3)


def costs_with(byte_s, depth=3):
    return Costs(
        [1.0] * (depth + 1), [0.0] + [1.0] * depth, [40] * (depth + 1), [4] * depth, [2] * depth, Link(*[byte_s] * 2)
    )


def decide(store, wanted, bounds, costs, strategy, room=2**40, graphs=None):
    graphs = graphs or [StoredNeighbourhoods(store.view(), 2048, lambda: None)] * len(bounds)
    talks = [
        DependencyFinder(graphs[rank], bounds, rank, costs, Space(2**40, None), room).decide(
            wanted[(low <= wanted) & (wanted < high)], strategy
        )
        for rank, (low, high) in enumerate(pairwise(bounds))
    ]
    found = run_in_process(talks)
    return [each[0] for each in found], found[0][1]


@pytest.mark.parametrize("seed", range(12))
def test_each_rank_has_just_what_its_rows_need(store, seed):
    random, global_id = np.random.default_rng(seed), store.global_id()
    sources = [{node} for node in range(400)]
    for _, source, target in store.edges():
        sources[global_id[target]].add(global_id[source])
    bounds = [0, *sorted(random.integers(401, size=random.integers(1, 5)).tolist()), 400]
    wanted, costs = random.choice(400, random.integers(1, 200), replace=False), costs_with(10 ** random.uniform(-1, 1))
    ranks, _ = decide(store, wanted, bounds, costs, ("hybrid", "cache", "communicate")[seed % 3])

    assert sorted(np.concatenate([each.nodes[: each.ends[-1]] for each in ranks])) == sorted(wanted)
    for rank, each in enumerate(ranks):
        for level in range(3):
            computed, received = set(each.nodes[: each.ends[level]]), set(np.concatenate(each.received[level]))
            needed = set().union(*(sources[node] for node in each.nodes[: each.ends[level + 1]]))
            sent = set(np.concatenate(each.sent[level]))
            assert computed.isdisjoint(received)
            assert sent <= computed
            assert computed | received == needed | sent
            for peer, other in enumerate(ranks):
                assert each.received[level][peer].tolist() == other.sent[level][rank].tolist()


def test_hybrid_follows_the_link_and_is_never_predicted_slower(store):
    wanted, bounds, shares = np.arange(400), store.manifest.node_types[0].offsets, []
    for byte_s in (0.001, 0.5, 1000):
        hybrid, *pure = (
            decide(store, wanted, bounds, costs_with(byte_s), strategy)[1]
            for strategy in ("hybrid", "cache", "communicate")
        )
        assert hybrid.predicted_s <= min(each.predicted_s for each in pure)
        cached, communicated = np.sum(list(hybrid.layers.values()), axis=0)
        shares.append(cached / (cached + communicated))
    assert 0 == shares[0] < shares[1] < shares[2] == 1


def test_caching_stops_where_memory_does(store):
    wanted, bounds, costs = np.arange(400), store.manifest.node_types[0].offsets, costs_with(1000)
    least, most = (
        max(each.size(costs) for each in decide(store, wanted, bounds, costs, strategy)[0])
        for strategy in ("communicate", "cache")
    )
    ranks, split = decide(store, wanted, bounds, costs, "hybrid", room=(least + most) // 2)
    assert max(each.size(costs) for each in ranks) <= (least + most) // 2
    assert np.sum(list(split.layers.values()), axis=0).all()


@pytest.mark.parametrize(
    ("cached", "has_edges", "work", "received"),
    [
        (True, True, [0, 0, 1, 9], [False, False, False]),
        (True, False, [0, 0, 1, 9], [False, True, True]),
        (True, True, [0, 1, 0, 0], [False, True, True]),  # Three trainers would each compute nearly all of level 1.
        (False, False, [0, 0, 1, 9], [True, True, True]),
    ],
)
def test_a_single_pass_computes_the_rows_whose_inputs_it_has(store, cached, has_edges, work, received):
    nodes, graphs = np.arange(400), []
    for rank in range(3):
        view = store.view([rank], neighbours=store.parts if has_edges else ())
        reader = FeatureReader(view, 2**20 * cached)
        reader.as_matrix(nodes, 0)
        graphs.append(StoredNeighbourhoods(view, 2048, lambda: None, reader=reader))
    costs = replace(costs_with(0), vertex_s=work, edge_s=[0] * 4)
    ranks, _ = decide(store, nodes, store.manifest.node_types[0].offsets, costs, ONCE, graphs=graphs)
    assert [any(len(rows) for each in ranks for rows in each.received[level]) for level in range(3)] == received


def test_a_single_pass_on_one_machine_computes_no_row_twice(store):
    ranks, _ = decide(store, np.arange(400), store.manifest.node_types[0].offsets, costs_with(0), ONCE)
    assert sum(each.ends[0] for each in ranks) == 400


def test_like_trainers_keep_to_partitions_and_faster_ones_take_more():
    assert split_by_speed([0, 90, 200, 310, 400], [1.0, 1.3]) == [0, 200, 400]
    assert split_by_speed([0, 100, 200, 300, 400], [1.0, 3.0]) == [0, 300, 400]
