"""The trial graph as the layer-wise engine sees it."""

import numpy as np
import pytest

from raygnn.fullgraph.traced.trial import _TRIAL_DEGREE, _TRIAL_NODES
from raygnn.fullgraph.traced.trial_neighbourhoods import TrialNeighbourhoods
from raygnn.graph.format.schema import FeatureGroup, Features


def features(width, layout="dense"):
    return Features([FeatureGroup("x", width)], "float32", layout, 0)


@pytest.mark.parametrize(("nodes", "degree"), [(1024, 1), (1500, 5), (20_000, 16)])
def test_it_has_the_size_and_mean_degree_that_were_asked_for(nodes, degree):
    graph = TrialNeighbourhoods(nodes, degree, features(3), 0)
    drawn = graph.draw(np.arange(nodes, dtype=np.int32), -1)
    assert graph.edges == len(drawn.source) == drawn.degree.sum() == pytest.approx(nodes * degree, rel=0.1)
    assert 0 <= drawn.source.min() <= drawn.source.max() < nodes
    assert np.array_equal(np.concatenate([part for _, _, part in graph.batches(np.arange(nodes))]), drawn.source)
    # Neighbours are spread over the whole graph. Otherwise the timings would be those of a CPU's cache.
    assert np.abs(drawn.source - np.repeat(np.arange(nodes), drawn.degree)).mean() > nodes / 4


@pytest.mark.parametrize("width", [1, 7, 300])
def test_models_are_checked_on_a_self_loop_a_parallel_edge_and_a_node_without_neighbours(width):
    drawn = TrialNeighbourhoods(_TRIAL_NODES, _TRIAL_DEGREE, features(width), 4).draw(np.arange(_TRIAL_NODES), -1)
    target = np.repeat(np.arange(_TRIAL_NODES), drawn.degree)
    assert (drawn.degree.min(), drawn.degree.max()) == (0, 2 * _TRIAL_DEGREE)
    assert (drawn.source == target).any()
    assert len(set(zip(drawn.source, target, strict=True))) < len(target)


@pytest.mark.parametrize(("width", "entries", "expected"), [(100, 7, 7), (3, 4, 3), (5, 0, 1)])
def test_a_sparse_row_has_distinct_columns(width, entries, expected):
    rows = TrialNeighbourhoods(200, 2, features(width, "sparse"), entries).rows(np.arange(200, dtype=np.int32))
    assert set(rows.lengths) == {len(set(row)) for row in rows.column.reshape(200, -1)} == {expected}
    assert 0 <= rows.column.min() <= rows.column.max() < width
