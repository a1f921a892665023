"""Sampling from an edge type with a relation column."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pytest

from raygnn.graph.format.pairs import PairCoding
from raygnn.sampling.hubs import SORTED_DEGREE
from raygnn.sampling.samplers.base import EdgeQuery, sampler_named
from tests.support.graphs import make_store
from tests.support.ranks import setup_for
from tests.support.triples import both_stores, graph_of, triples


def sampled(store, graph):
    """Return the edges as (source, relation, target) by input ids, each with the time limits under which it is seen."""
    ids, found = store.input_id()[graph.nodes[0].n_id], defaultdict(set)
    before = np.zeros(len(ids)) if graph.nodes[0].before is None else graph.nodes[0].before
    for edges, names in zip(graph.edges, store.manifest.relation_names, strict=True):
        target = np.repeat(np.arange(len(edges.degree)), np.diff(edges.indptr))
        relation = np.zeros(len(target), int) if edges.relation is None else edges.relation
        for source, at, row in zip(edges.source, relation, target, strict=True):
            found[ids[source], names[at].relation, ids[row]].add(before[row])
    return found


@pytest.mark.parametrize("keys", [{}, pytest.param({"time": "at"}, marks=pytest.mark.slow)])
def test_all_neighbours_are_those_of_types_without_the_steps_links(tmp_path, keys):
    found = []
    for store in both_stores(tmp_path, graph_of(triples(relations=6), reverse=True, **keys)):
        training = {"batch_size": 60, "num_neighbors": [-1, -1]}
        schedule = setup_for(store, task="link_prediction", training=training).schedule
        shard = store.sampler(schedule, local=[0]).shard(next(iter(schedule.steps("train", 0))), 0)
        found.append(sampled(store, shard.subgraph))
    assert found[0] == found[1] and len(found[0]) > 300
    ids, names = store.input_id(), [name.relation for name in store.manifest.target_relations]
    links = list(
        zip(ids[shard.seeds.node], np.array(names)[shard.seeds.relation], ids[shard.seeds.target], strict=True)
    )
    if not keys:
        assert not any(found[0][s, r, t] or found[0][t, f"rev_{r}", s] for s, r, t in links)
        assert any(found[0][s, other, t] for s, _, t in links for other in names)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Every source has an edge of each of three relations into node 0. Those of `b` are by far the heaviest."""
    sources = np.arange(1, SORTED_DEGREE // 3 + 20)
    table = pd.DataFrame({"source": sources.repeat(3), "target": 0, "kind": np.tile(list("abc"), len(sources))})
    table = table.assign(mass=np.where(table.kind == "b", 1e6, 1), at=np.arange(len(table)))
    graph = graph_of(table, "column", weight="mass", time="at") | {"split": {"train": 1.0}}
    return make_store(tmp_path_factory.mktemp("hub"), task="link_prediction", **graph)


@pytest.mark.parametrize("name", ["uniform", "weighted", "recent", "labor"])
def test_every_sampler_hides_only_the_named_relation_of_a_pair(hub, name):
    view, nodes = hub.view(), hub.manifest.nodes
    target = hub.global_id()[[hub.user_ids().index(0 if 0 in hub.user_ids() else "0")]]
    sources = np.setdiff1d(np.arange(nodes), target)
    hidden = PairCoding(nodes, 3).key(target, 1, sources)
    query = EdgeQuery(sampler_named(name).with_hub_degree(64), hidden)
    drawn = view.draw(target, 0, 30, 7, query)
    assert set(drawn.relation) == {0, 2} and len(drawn.source) == 30 and (drawn.weight == 1).all()
    assert drawn.degree == view.start_degrees(target, 0, query, weighted=False)() == 2 * len(sources)
    assert view.start_degrees(target, 0, query, weighted=True)()[0, 0] == 2 * len(sources)
