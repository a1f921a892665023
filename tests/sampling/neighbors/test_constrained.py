"""Sampling by weight and by time, hidden links, negatives and balanced classes."""

from collections import Counter

import numpy as np
import pytest

from raygnn.sampling.neighbors.subgraphs import SubgraphSampler
from raygnn.sampling.samplers.base import EdgeQuery, sampler_named
from raygnn.sampling.schedule.steps import Step
from tests.support.graphs import make_store, untidy_graph
from tests.support.ranks import setup_for
from tests.support.shops import LINKS, shop, shop_tables


def star(folder, weight):
    edges = {"edge_index": [np.arange(1, len(weight) + 1), np.zeros(len(weight), int)], "edge_weight": weight}
    return make_store(folder, edges | {"y": np.zeros(len(weight) + 1, int)})


def draws(store, fan_out, times, sampling="auto"):
    subgraph_sampler, seeds = SubgraphSampler(store.view(), sampler_named(sampling)), {0: np.zeros(1, np.int32)}
    return [tuple(sorted(subgraph_sampler.subgraph(seeds, [fan_out], key).nodes[0].n_id[1:])) for key in range(times)]


def test_weighted_sampling_matches_sequential_draws_without_replacement(tmp_path):
    store = star(tmp_path, [1.0, 2, 0, 5])
    counts = Counter(draws(store, 2, 3000))
    odds = {
        (1, 2): 1 / 8 * 2 / 7 + 2 / 8 * 1 / 6,
        (1, 4): 1 / 8 * 5 / 7 + 5 / 8 * 1 / 3,
        (2, 4): 2 / 8 * 5 / 6 + 5 / 8 * 2 / 3,
    }
    assert {pair: count / 3000 for pair, count in counts.items()} == pytest.approx(odds, abs=0.03)
    assert (draws(store, 9, 1), draws(store, -1, 1)) == ([(1, 2, 4)], [(1, 2, 3, 4)])


def test_a_hubs_weighted_degree_is_remembered_only_while_it_sees_all_its_edges(tmp_path):
    weight = np.random.default_rng(0).random(5000)
    view, hub = star(tmp_path, weight).view(), np.zeros(1, np.int32)
    for hidden in ([7], [], [], [9, 12]):
        sums = view.start_degrees(hub, 0, EdgeQuery(hidden=np.array(hidden, np.int64)), weighted=True)()
        assert sums[0] == pytest.approx([weight.sum() - sum(weight[node - 1] for node in hidden), 1])


@pytest.mark.parametrize("fan_out", [30, 70])
def test_uniform_sampling_ignores_weights(tmp_path, fan_out):
    samples = draws(star(tmp_path, np.arange(100.0)), fan_out, 600, "uniform")
    assert {len(set(sample)) for sample in samples} == {fan_out}
    np.testing.assert_allclose(np.bincount(np.ravel(samples))[1:] / 600, fan_out / 100, atol=0.08)


@pytest.mark.parametrize("seed", range(6))
def test_timed_subgraphs_hold_only_the_past_whatever_the_partitioning(tmp_path, seed):
    random, graph, sampling = (
        np.random.default_rng(seed),
        untidy_graph(seed=seed),
        ["uniform", "recent", "labor"][seed % 3],
    )
    time = random.integers(50, size=420)
    graph |= {"edge_time": time, "edge_attr": np.arange(420)}
    seeds, before, results = random.integers(90, size=12), random.integers(60, size=12).astype(float), []
    for store in (make_store(tmp_path, graph), make_store(tmp_path, graph, 4, partitioner="hash")):
        subgraph_sampler = SubgraphSampler(store.view(local=[0]), sampler_named(sampling), timed=True)
        subgraph = subgraph_sampler.subgraph({0: store.global_id()[seeds]}, [3, 2], seed, {0: before})
        (nodes,), (edges,) = subgraph.nodes, subgraph.edges
        names, rows = store.input_id()[nodes.n_id], np.split(edges.attr[:, 0].astype(int), edges.indptr[1:-1])
        assert (names[subgraph.seeds[0]] == seeds).all() and (nodes.before[subgraph.seeds[0]] == before).all()
        assert (names[edges.source] == graph["edge_index"][0][np.concatenate(rows)]).all()
        assert (nodes.before[edges.source] == np.repeat(nodes.before[: len(rows)], np.diff(edges.indptr))).all()
        for index, taken in enumerate(rows):
            past = np.flatnonzero((graph["edge_index"][1] == names[index]) & (time < nodes.before[index]))
            count = min(len(past), 3 if index < nodes.hop_ends[0] else 2)
            assert (len(set(taken)), edges.degree[index]) == (count, len(past)) and set(taken) <= set(past)
            assert sampling != "recent" or sorted(time[taken]) == sorted(time[past])[len(past) - count :]
        results.append((names.tolist(), edges.attr.tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize(("sampling", "fan_out"), [("auto", -1), ("labor", 99)])
def test_a_steps_links_are_hidden_from_all_its_shards_in_both_directions(tmp_path, sampling, fan_out):
    store = make_store(tmp_path, None, 3, data=shop(), task=LINKS, undirected=True)
    training = {"batch_size": 30, "num_neighbors": [fan_out] * 3, "shards": 3, "sampling": sampling}
    schedule = setup_for(store, task=LINKS, training=training).schedule
    shards = [store.sampler(schedule, [1]).shard(Step("train", 0, 0), shard) for shard in range(3)]
    links = {pair for each in shards for pair in zip(each.seeds.node, each.seeds.target, strict=True)}
    for index, turn in ((0, 1), (3, -1)):
        seen, kind = set(), store.manifest.edge_types[index]
        for graph in (each.subgraph for each in shards):
            edges, n_id = graph.edges[index], [nodes.n_id for nodes in graph.nodes]
            target = np.repeat(n_id[kind.target_type][: len(edges.degree)], np.diff(edges.indptr))
            seen |= {pair[::turn] for pair in zip(n_id[kind.source_type][edges.source], target, strict=True)}
            assert (edges.degree == np.diff(edges.indptr)).all()
        assert len(links) == 30 and not seen & links and len(seen) == store.manifest.targets.size("train") - 30


def test_negative_sampling(tmp_path):
    graph = shop_tables(tmp_path)
    (tmp_path / "hard.csv").write_text("source,target\nu1,i17\nu1,i16\nu3,i3\n")
    negatives = {"uniform": 3, "in_shard": True, "hard_per_edge": 2}
    store = make_store(
        tmp_path, None, 2, task=LINKS | {"negatives": negatives | {"hard": tmp_path / "hard.csv"}}, **graph
    )
    sampler = store.sampler(setup_for(store, task=LINKS | {"negatives": negatives}).schedule)
    seeds, users = sampler.shard(Step("train", 0, 0), 0).seeds, store.user_ids(0)
    hard = {}
    for node, row in zip(store.input_id(0)[seeds.node], seeds.negative[:, 3:], strict=True):
        hard.setdefault(users[node], set()).update(store.input_id(1)[row[row >= 0]].tolist())
    assert {user: items for user, items in hard.items() if items} == {"u1": {16, 17}, "u3": {3}}
    assert set(seeds.negative[:, :3].ravel()) == set(range(18))
    links = set(zip(seeds.node, seeds.target, strict=True))
    assert seeds.in_shard.tolist() == [[(node, target) not in links for target in seeds.target] for node in seeds.node]

    seeds = sampler.shard(Step("test", 0), 0).seeds
    pairs = set(zip(store.input_id(0)[seeds.node], store.input_id(1)[seeds.negative[:, 0]], strict=True))
    assert not pairs & {link for split in ("train", "val", "test") for link in store.links(split)}


def test_a_rare_class_is_drawn_as_often_as_a_common_one(tmp_path):
    graph = untidy_graph(nodes=900)
    graph["y"] = np.where(np.arange(900) % 30, 0, 2)
    store = make_store(tmp_path, graph, 2)
    schedule = setup_for(store, task={"balance": True}, training={"batch_size": 100}).schedule
    sampler, rows = store.sampler(schedule), []
    for epoch in range(8):
        seeds = [sampler.shard(step, 0).seeds for step in schedule.steps("train", epoch)]
        assert np.bincount(np.concatenate([each.y for each in seeds])).tolist() == [205, 0, 205]
        rows += [row for each in seeds for row in each.rows]
    assert len(set(rows)) > 400
