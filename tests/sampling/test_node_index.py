"""The table in which a sampler finds the nodes that its subgraph has already."""

import numpy as np
import pytest

from raygnn.sampling.node_index import NodeIndex


@pytest.mark.parametrize("count", [40, 3000, 10**9, pytest.param(2**40, marks=pytest.mark.slow)])
def test_it_numbers_nodes_as_a_dict_does_while_it_grows_and_forgets(count):
    random, index = np.random.default_rng(0), NodeIndex(count)
    pool = np.append(random.integers(count, size=2000), [0, count - 1])
    for sizes in ((0, 3, 60, 900, 4000), (5, 20)):
        expected, known = {}, 0
        for size in sizes:
            nodes = random.choice(pool, size)
            added = [node for node in dict.fromkeys(nodes.tolist()) if node not in expected]
            expected |= {node: known + at for at, node in enumerate(added)}
            found, new = index.relabel(nodes, known)
            assert (found.tolist(), new.tolist()) == ([expected[node] for node in nodes.tolist()], added)
            known += len(added)
            index.forget(new[::3])
            for node in added[::3]:
                del expected[node]
        index.clear()


def test_it_gives_back_the_memory_of_one_large_subgraph():
    index, held = NodeIndex(10**9), []
    for size in (100_000, 100, 100):
        index.relabel(np.arange(size), 0)
        held.append(index.nbytes)
        index.clear()
    assert held[0] <= 32 * 100_000 and held[2] <= 32 * 100
