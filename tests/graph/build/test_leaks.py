"""Which columns give a label away, and which only look as if they did."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from raygnn.graph.build.targets.leaks import copies, determines

random = np.random.default_rng(0)
ROWS = 30_000
CLASS, NUMBER, NOISE = random.integers(5, size=ROWS), random.normal(size=ROWS), random.normal(size=ROWS)
FLAG, RARE = CLASS % 2, (random.random(ROWS) < 0.001).astype(int)


@pytest.mark.parametrize(
    ("values", "y"),
    [
        (CLASS, CLASS),
        (CLASS * 3 % 5, CLASS),
        (NUMBER, (NUMBER > 1).astype(int)),
        (NUMBER, (np.abs(NUMBER) > 1).astype(int)),
        (np.exp(-NUMBER), NUMBER),
        (NUMBER.round(1), NUMBER),
        (CLASS < 2, CLASS.astype(float)),
        (RARE, RARE),
        (np.where(FLAG, NUMBER, np.nan), FLAG),
        (np.where(NOISE > 1, np.nan, CLASS), CLASS),
        (np.where(NOISE > 3, 0, CLASS), CLASS),
        (FLAG, np.column_stack([RARE, FLAG])),
        (FLAG[:60], np.where(NOISE[:60] > 1, -1, FLAG[:60])),
    ],
)
def test_a_column_that_gives_the_label_away(values, y):
    assert determines(values, y)


@pytest.mark.parametrize(
    ("values", "y"),
    [
        (np.arange(ROWS), CLASS),
        (np.arange(ROWS), RARE),
        (np.arange(ROWS), NUMBER),
        (np.zeros(ROWS), RARE),
        (4 * FLAG + NOISE, FLAG),
        (NUMBER + 0.05 * NOISE, NUMBER),
        (np.repeat(NOISE[:200], 2), np.repeat(FLAG[:200], 2)),
        (np.repeat(NOISE[:200], 2), np.repeat(NUMBER[:200], 2)),
        (FLAG[:12], FLAG[:12]),
        (FLAG[:0], FLAG[:0]),
    ],
)
def test_a_column_that_only_helps_or_fits_by_chance(values, y):
    assert not determines(values, y)


def test_chance_never_passes_in_small_tables():
    for seed in range(600):
        draw = np.random.default_rng(seed)
        rows = int(draw.integers(2, 40))
        x, y = draw.integers(draw.integers(2, 9), size=(rows, 6)), draw.integers(draw.integers(2, 4), size=rows)
        for label in (y, y.astype(float)):
            assert not determines(x[:, 0], label) and not len(copies(x, label))


@pytest.mark.parametrize("layout", [np.asarray, csr_array])
def test_copies_are_found_among_other_columns(layout):
    y, number = CLASS[:400], NUMBER[:400]
    others = np.column_stack([y == 2, y + 0.01 * number, np.eye(400)[:, :50]])
    hot = np.column_stack([number**2, np.eye(5)[y]])
    assert copies(layout(others), y).tolist() == []
    assert copies(layout(np.column_stack([7 - y, others])), y).tolist() == [0]
    assert copies(layout(np.where(number > 1, np.nan, y + 1)[:, None]), y).tolist() == [0]
    assert copies(layout(hot / hot.sum(axis=1, keepdims=True)), y).tolist() == [1, 2, 3, 4, 5]
    assert copies(layout(np.column_stack([number > 0, np.exp(number)])), number).tolist() == [1]
