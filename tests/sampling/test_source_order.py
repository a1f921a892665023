"""The order in which held-out links are ranked."""

import numpy as np
import pytest

from raygnn.sampling.schedule import source_order


@pytest.mark.parametrize("seed", range(5))
def test_each_link_comes_once_beside_its_sources_others_whatever_the_nodes_numbers(monkeypatch, seed):
    monkeypatch.setattr(source_order, "_WINDOW", 64)
    random = np.random.default_rng(seed)
    source, relation, places = random.integers(9, size=150), random.integers(3, size=150), np.arange(150)
    order = source_order.SourceOrder(source, relation)
    rows = np.concatenate([order.rows(part) for part in np.array_split(places, 7)])
    assert sorted(rows) == list(places)
    for window in np.split(rows, [64, 128]):
        queries = 3 * source[window] + relation[window]
        assert 1 + np.count_nonzero(np.diff(queries)) == len(set(queries))
    assert list(source_order.SourceOrder(random.permutation(9)[source], relation).rows(places)) == list(rows)
