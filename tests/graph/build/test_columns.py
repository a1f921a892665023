"""Grouping, selection and sorting over many blocks, against NumPy on the whole."""

import numpy as np
import pytest

from raygnn.graph.build.columns.grouping import by_key, first_equal, hashed, ranks
from raygnn.graph.build.columns.ordering import select, sorted_distinct
from raygnn.graph.build.columns.scans import blocks_of, column
from raygnn.graph.compiled import mixed
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.format import chunks
from tests.support.steps import new_steps

ROWS = 500
VALUES = np.random.default_rng(0).integers(-100, 100, ROWS)


@pytest.fixture
def steps(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_EDGES", 90)
    return new_steps(tmp_path)


def test_each_row_hears_of_the_first_with_its_key(steps):
    keys = hashed(3, VALUES)
    assert np.array_equal(keys, mixed(3, VALUES))
    blocks = blocks_of({"key": StoredArray.of(keys), "row": StoredArray.arange(ROWS)})
    found = by_key(steps, "grouping", blocks, lambda group: {"first": group["row"][first_equal(group["key"])]})
    _, first, group = np.unique(VALUES, return_index=True, return_inverse=True)
    assert len(found.summaries) > 4 and np.array_equal(column(found.rows, "first").read(), first[group])


@pytest.mark.parametrize(
    "keys",
    [hashed(0, np.arange(ROWS)), hashed(0, VALUES % 3), VALUES.astype(np.uint64), np.zeros(ROWS, np.uint64)],
    ids=["distinct", "three values", "at both ends", "all equal"],
)
def test_selection_breaks_ties_by_row(steps, keys):
    counts = VALUES % 5 > 0
    rows = np.flatnonzero(counts)[np.argsort(keys[counts], kind="stable")]
    wanted = [0, 133, 134, len(rows) - 1]
    found = select(steps, "selecting", StoredArray.of(keys), StoredArray.of(counts), len(rows), wanted)
    assert found == [(keys[row], row) for row in rows[wanted]]


def test_sorting_and_ranking(steps):
    skewed = VALUES**5
    found = sorted_distinct(steps, "sorting", blocks_of({"key": StoredArray.of(skewed)}))
    assert np.array_equal(found.read(), np.unique(skewed))
    order = np.random.default_rng(1).permutation(ROWS)
    assert np.array_equal(ranks(steps, "ranking", StoredArray.of(order**2)).read(), order)
