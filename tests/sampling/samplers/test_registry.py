"""A sampler that is added to the registry is the one that samples, on local and on remote partitions."""

import numpy as np
import pytest

from raygnn.graph.compiled import ranges
from raygnn.sampling.constrained import Choice
from raygnn.sampling.neighbors.subgraphs import SubgraphSampler
from raygnn.sampling.samplers.base import NeighborSampler, sampler_named
from raygnn.spec.registry import SAMPLERS
from tests.support.graphs import make_store, untidy_graph


class First(NeighborSampler):
    def choose(self, rows, weight, streams, fan_out, key):
        taken = np.minimum(rows.sizes, fan_out)
        return Choice(rows.sizes, taken, ranges(rows.starts, taken), weight)


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_knows_its_name(name):
    assert sampler_named(name).name == name


def test_a_new_sampler_chooses_the_edges(tmp_path):
    store = make_store(tmp_path, untidy_graph(), 3)
    seeds = {0: store.global_id()}
    everything = SubgraphSampler(store.view()).subgraph(seeds, [-1], 0)
    first = SubgraphSampler(store.view(local=[0]), First("first")).subgraph(seeds, [2], 0)

    def neighbours(subgraph):
        edges = subgraph.edges[0]
        return [each.tolist() for each in np.split(subgraph.nodes[0].n_id[edges.source], edges.indptr[1:-1])]

    assert max(map(len, neighbours(everything))) > 4
    assert neighbours(first) == [each[:2] for each in neighbours(everything)]
