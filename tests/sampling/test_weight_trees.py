"""Hubs that are sampled by weight from a tree get what a scan would give them, in distribution."""

from collections import Counter
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from scipy import stats

from raygnn.sampling import constrained
from raygnn.sampling.samplers.weighted import IMPORTANCE, WEIGHTED
from raygnn.spec.defaults.first_release import with_first_defaults
from raygnn.spec.loading.loader import load_spec
from tests.support.samplers import rows_of


def draw(weight, fan_out, times, hidden=(), size=None, sampler=WEIGHTED):
    """Sample one hub `times` times. Its sources are its places, and only its first `size` edges are early enough."""
    weight = np.asarray(weight, np.float32)
    rows = rows_of([np.arange(len(weight))], [hidden], weight).only(np.zeros(times, int))
    rows = rows if size is None else replace(rows, sizes=np.full(times, size))
    return sampler.choose(rows, weight, np.arange(times), fan_out, 11)


def assert_follows(counts, odds):
    """Outcomes that are expected under five times count as one."""
    times = counts.total()
    assert set(counts) <= set(odds)
    common = [each for each in odds if odds[each] * times >= 5]
    found, expected = [counts[each] for each in common], [odds[each] * times for each in common]
    assert times - sum(found) <= stats.poisson.isf(1e-4, max(1e-9, times - sum(expected)))
    assert stats.chisquare(found, np.multiply(expected, sum(found) / sum(expected))).pvalue > 1e-3


@pytest.mark.parametrize(
    "values",
    [[1, 2, 3, 5, 8, 1], [1e30, 1e-30, 2e-30, 3e-30, 1e10, 1e-30], [3e38, 3e38, 1e-40, 2e-40, 3e-40, 1e-40]],
    ids=["even", "skewed", "extreme"],
)
@pytest.mark.parametrize("degree", [700, 5000])
def test_draws_have_the_exact_probabilities_among_zero_hidden_and_late_edges(values, degree):
    size = degree - 55
    places, hidden = [0, 15, 16, 300, 511, size - 1], [17, 299, 512, size + 5]
    weight = np.zeros(degree, np.float32)
    weight[places], weight[hidden], weight[size:] = values, 1e35, 1e35
    choice, exact = draw(weight, 3, 20_000, hidden, size), weight.astype(float)
    odds = {
        order: np.prod(
            [exact[each] / exact[list(set(places) - set(order[:at]))].sum() for at, each in enumerate(order)]
        )
        for order in permutations(places, 3)
    }
    assert_follows(Counter(map(tuple, choice.positions.reshape(-1, 3).tolist())), odds)
    assert set(choice.degree) == {size - sum(each < size for each in hidden)}


def test_every_edge_of_a_hub_has_its_chance():
    weight = np.random.default_rng(0).pareto(1.5, 1077).astype(np.float32)
    first, second = draw(weight, 2, 60_000).positions.reshape(-1, 2).T
    share = weight.astype(float) / weight.sum(dtype=float)
    assert_follows(Counter(first.tolist()), dict(enumerate(share)))
    odds = share / (1 - share)
    assert_follows(Counter(second.tolist()), dict(enumerate(share * (odds.sum() - odds))))


def test_a_hub_with_few_positive_weights_gives_only_those():
    weight = np.zeros(900)
    assert draw(weight, 4, 3).taken.tolist() == [0] * 3
    weight[[5, 899]] = 1, 1e-20
    assert draw(weight, 4, 3).positions.tolist() == [5, 899] * 3
    assert draw(weight, 4, 1, sampler=IMPORTANCE).weight == pytest.approx(weight[[5, 899]] * 2 / 900)


def test_corrected_weights_of_a_hub_are_unbiased():
    random = np.random.default_rng(0)
    weight, message = random.pareto(1.2, 800).astype(np.float32), random.random(800) + np.arange(800) / 400
    choice = draw(weight, 5, 20_000, hidden=[3], sampler=IMPORTANCE)
    means = (choice.weight * message[choice.positions]).reshape(-1, 5).mean(axis=1)
    assert stats.ttest_1samp(means, np.delete(weight * message, 3).mean()).pvalue > 1e-3


def test_later_edges_and_other_rows_do_not_change_a_sample():
    random = np.random.default_rng(0)
    sizes = [3, 2000, 40, 0, 777]
    weight = random.random(sum(sizes)).astype(np.float32)
    rows = rows_of([np.arange(size) for size in sizes], weight=weight)
    together = WEIGHTED.choose(replace(rows, sizes=np.minimum(sizes, 700)), weight, np.arange(5), 6, 1)
    for row, positions in enumerate(np.split(together.positions, np.cumsum(together.taken)[:-1])):
        if own := weight[rows.starts[row] :][: min(sizes[row], 700)].tolist():
            own = np.float32(own)
            alone = WEIGHTED.choose(rows_of([np.arange(len(own))], weight=own), own, np.array([row]), 6, 1)
            assert (positions - rows.starts[row]).tolist() == alone.positions.tolist()
    assert together.weight.tolist() == weight[together.positions].tolist()


def test_a_run_of_the_first_release_still_scans_its_hubs():
    weight = np.random.default_rng(0).random(3000).astype(np.float32)
    rows, streams = rows_of([np.arange(3000)], weight=weight), np.arange(1)
    scanned = constrained.choose(rows, weight, streams, 8, 1, constrained.WEIGHTED).positions.tolist()
    spec = with_first_defaults(load_spec({"graph": {"synthetic": {"nodes": 100}}}))
    earlier = WEIGHTED.with_hub_degree(spec.training.hub_degree)
    for sampler in (earlier, earlier.for_weighted_messages(linearly=True)):
        assert sampler.choose(rows, weight, streams, 8, 1).positions.tolist() == scanned
    assert WEIGHTED.choose(rows, weight, streams, 8, 1).positions.tolist() != scanned
