"""A partition's learned embeddings around a fault."""

import numpy as np
import pytest

from raygnn.spec.errors import CollectiveError
from tests.support.graphs import make_store
from tests.support.ranks import Partitions, setup_for
from tests.support.shops import LINKS, shop


@pytest.fixture
def start(tmp_path):
    store = make_store(tmp_path, data=shop(), task=LINKS)
    return lambda: Partitions(store.path, setup_for(store, task=LINKS, model={"embeddings": 3}))._rows[0]


def push(rows, generation, step, shards=(0, 1, 2)):
    for shard in shards:
        random = np.random.default_rng([step, shard])
        rows.push(
            generation, step, shard, {0: (random.permutation(20)[:9], random.standard_normal((9, 3), np.float32))}
        )


def table(rows, generation, steps):
    return rows.pull(generation, steps, {0: np.arange(24)})[0].tolist()


@pytest.mark.parametrize("fault", ["half pushed", "all pushed", "applied", "applied, and the next one begun"])
def test_a_step_that_survivors_did_not_finish_is_done_again(start, fault):
    calm, rows = start(), start()
    first = table(calm, 1, 0)
    for step in (1, 2, 3):
        push(calm, 1, step)
    push(rows, 1, 1)
    push(rows, 1, 2, [2] if fault == "half pushed" else [2, 0, 1])
    if fault.startswith("applied"):
        table(rows, 1, 2)
        push(rows, 1, 3, [1] * fault.endswith("begun"))
    rows.align(1, 2)
    with pytest.raises(CollectiveError):
        push(rows, 1, 2)
    for step in (2, 3):
        push(rows, 2, step, [1, 2, 0])
    assert table(rows, 2, 3) == table(calm, 1, 3) != first
    assert table(rows, 2, 3)[20:] == first[20:]
