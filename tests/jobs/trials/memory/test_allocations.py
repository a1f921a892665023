"""A peak that is extrapolated from two small inputs is that of a call on the whole one."""

import numpy as np
import pytest
import torch

from raygnn.jobs.trials.memory.allocations import Allocations, peak_at

ROWS = 3000


def activations(rows):
    return (torch.ones(rows, 64) + 1).exp()


def in_numpy(rows):
    return np.ones((rows, 64)) + np.ones((rows, 64))


def in_kept_chunks(rows):
    return [torch.ones(min(64, rows - start), 256) for start in range(0, rows, 64)]


def with_scratch(rows):
    return activations(rows), [torch.ones(64, 512).sum() for _ in range(0, rows, 64)]


def between_all_pairs(rows):
    return torch.ones(rows, 8) @ torch.ones(8, rows)


@pytest.mark.parametrize("function", [activations, in_numpy, in_kept_chunks, with_scratch, between_all_pairs])
def test_the_peak_is_extrapolated(function):
    smaller, larger, whole = (Allocations.of(lambda s=s: function(int(s * ROWS)), s) for s in (0.043, 0.19, 1))
    expected, found = peak_at(1, whole, None).growing, peak_at(1, larger, smaller)
    assert expected > 4 * 64 * ROWS
    assert 0.98 * expected <= found.fixed + found.growing <= 1.05 * expected


def test_a_large_gradient_neither_grows_nor_hides_the_activations():
    def step(rows):
        activations(rows)
        return torch.ones(2**18)

    smaller, larger = (Allocations.of(lambda s=s: step(int(s * ROWS)), s) for s in (0.043, 0.19))
    alone = peak_at(1, Allocations.of(lambda: activations(ROWS), 1), None).growing
    found = peak_at(1, larger, smaller)
    assert found.fixed == 2**20 and found.growing == pytest.approx(alone, rel=0.05)
