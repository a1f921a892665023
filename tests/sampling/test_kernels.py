from collections import Counter
from math import comb

import numpy as np
import pytest
from scipy import stats

from raygnn.sampling import kernels


def draws(rows, degree, fan_out, key=0, input_id=None):
    input_id = np.arange(rows) if input_id is None else input_id
    return kernels.draw(
        np.arange(degree), np.zeros(rows, np.int64), np.full(rows, degree), input_id, fan_out, key
    ).reshape(rows, -1)


def test_every_subset_of_neighbours_is_equally_likely():
    over_nodes = draws(35_000, 7, 3)
    over_steps = np.concatenate([draws(1, 7, 3, kernels.derive_key(step)) for step in range(7000)])
    for picks in (over_nodes, over_steps):
        counts = Counter(frozenset(row) for row in picks.tolist())
        assert {len(subset) for subset in counts} == {3}
        assert len(counts) == comb(7, 3)
        assert stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize(("degree", "fan_out"), [(16, 15), (1000, 10), (60, 40), (1000, 50)])
def test_every_neighbour_is_equally_likely_and_none_comes_twice(degree, fan_out):
    rows = 20_000
    picks = draws(rows, degree, fan_out)
    assert (np.diff(np.sort(picks), axis=1) > 0).all()
    share, counts = fan_out / degree, np.bincount(picks.ravel(), minlength=degree)
    assert len(counts) == degree
    statistic = ((counts - rows * share) ** 2).sum() / (rows * share * (1 - share)) * (degree - 1) / degree
    assert 1e-3 < stats.chi2.sf(statistic, degree - 1) < 1 - 1e-3


def test_a_draw_depends_on_the_node_and_not_on_its_place():
    assert (draws(3, 50, 5, input_id=np.array([9, 4, 7]))[::-1] == draws(3, 50, 5, input_id=np.array([7, 4, 9]))).all()


def test_rows_and_offsets_beyond_32_bits_are_read(tmp_path):
    """The file is sparse, and only the places that should be drawn are marked."""
    with (tmp_path / "edges").open("wb") as file:
        file.truncate(2**34)
    neighbours = np.memmap(tmp_path / "edges", np.int8, "r+")
    row = np.array([2**33]), np.array([2**33]), np.array([1])
    stream = np.uint64(kernels.mix(np.uint64(0), 1))
    draws = [int(kernels.mix(stream, limit)) >> 11 for limit in range(2**33 - 20, 2**33)]
    picks = [2**33 + int(bits * 2.0**-53 * (2**33 - 19 + index)) for index, bits in enumerate(draws)]
    neighbours[picks] = np.arange(1, 21)
    assert max(picks) > 2**33 + 2**32
    assert kernels.draw(np.asarray(neighbours), *row, 20, 0).tolist() == list(range(1, 21))


@pytest.mark.parametrize("size", [1, 2, 5, 256, 257, 4999])
def test_slices_of_a_shuffle_make_a_permutation(size):
    whole = kernels.shuffled(np.arange(size), size, key=3)
    assert sorted(whole) == list(range(size))
    assert (kernels.shuffled(np.arange(size // 2, size), size, key=3) == whole[size // 2 :]).all()


def test_all_orders_are_equally_likely():
    counts = Counter(tuple(kernels.shuffled(np.arange(4), 4, kernels.derive_key(key))) for key in range(6000))
    assert len(counts) == 24
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3
