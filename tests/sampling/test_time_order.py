"""The order in which links with times share their negatives."""

import numpy as np
import pytest

from raygnn.sampling.schedule.time_order import TimeOrder


@pytest.mark.parametrize(("links", "length"), [(103, 8), (96, 8), (5, 8), (50, 1)])
def test_an_epoch_takes_each_link_once_in_runs_that_follow_each_other_in_time(links, length):
    time = np.random.default_rng(0).permutation(links)
    epochs = [TimeOrder(time).rows_in_runs(np.arange(links), length, key) for key in (1, 2**62 + 2)]
    for rows in epochs:
        assert sorted(rows) == list(range(links))
        assert all((np.diff(time[rows[first : first + length]]) == 1).all() for first in range(0, links, length))
    assert np.array_equal(*epochs) == (links < length)
