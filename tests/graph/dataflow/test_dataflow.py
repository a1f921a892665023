"""Stored arrays and the distributed sort, against NumPy."""

import threading

import numpy as np
import pytest

from raygnn.graph.dataflow import pieces, runner
from raygnn.graph.dataflow.adjacency import EdgeRuns, edge_run, sort_edges
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.runner import LIBRARY_BYTES, ThreadRunner
from raygnn.graph.dataflow.tasks import task
from raygnn.spec.errors import InputError
from raygnn.spec.units import MB
from tests.support.steps import PicklingRunner, new_steps


@pytest.fixture
def steps(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "INLINE_BYTES", 64)
    return new_steps(tmp_path, PicklingRunner())


@pytest.mark.parametrize(
    "dtype", [np.int16, np.bool_, [("a", "<i4"), ("b", "<f8", (2,))]], ids=["int", "bool", "record"]
)
def test_a_stored_array_reads_as_the_array_that_it_was(steps, dtype):
    random = np.random.default_rng(0)
    whole = random.integers(9, size=(200, 3)).astype(dtype)
    parts = np.split(whole, [0, 2, 90, 90, 95])
    array = StoredArray.joined([piece["x"] for piece in steps.run("saving", [task(0, dict, {"x": x}) for x in parts])])
    for _ in range(20):
        starts, stops = np.sort(random.integers(210, size=(2, 4)), axis=0)
        expected = np.concatenate([whole[start:stop] for start, stop in zip(starts, stops, strict=True)])
        assert array.select(starts, stops).read().tobytes() == expected.tobytes()
        assert array.map(lambda x: x[:, 1], dtype).select(starts, stops).whole().tobytes() == expected[:, 1].tobytes()


@pytest.mark.parametrize(("targets", "merges"), [(1, True), (40, False), (40, True), (9000, True)])
def test_edges_are_sorted_stably_and_merged_into_the_first(steps, targets, merges):
    random, expected = np.random.default_rng(targets), {}
    source, target = random.integers(30, size=900), targets - 1 - random.zipf(1.5, size=900) % targets
    edges = {"source": source, "target": target, "row": np.arange(900), "weight": np.ones(900)}
    parts = [{name: values[rows] for name, values in edges.items()} for rows in np.split(np.arange(900), [0, 400, 401])]
    runs = steps.run("reading", [task(0, edge_run, part, targets) for part in parts])
    (adjacency,), _ = sort_edges(steps, "sorting", [EdgeRuns(runs, targets, 100 + targets // 5, merges, ["weight"])])
    for row in np.argsort(target, kind="stable"):
        expected.setdefault((target[row], source[row]) if merges else row, [target[row], source[row], row, 0])[3] += 1
    found = [np.repeat(np.arange(targets), adjacency.degree.read())]
    found += [
        np.concatenate([each.columns[name].read() for each in adjacency.ranges]) for name in ("source", "row", "weight")
    ]
    assert np.stack(found, axis=1).tolist() == list(expected.values())
    assert (len(adjacency.ranges) > 1) == (targets > 1)


def test_threads_keep_to_the_memory_and_report_the_first_error(monkeypatch):
    monkeypatch.setattr(runner, "SMALL_STEP_BYTES", 0)
    both = threading.Barrier(2, timeout=30)

    def meet():
        both.wait()
        return threading.current_thread()

    def fail(index):
        meet()
        raise InputError(f"task {index}")

    threads = ThreadRunner(8, LIBRARY_BYTES + 250 * MB)
    assert len(set(threads.run("meeting", [task(100 * MB, meet)] * 8))) == 2
    with pytest.raises(InputError, match="task 0"):
        list(threads.run("failing", [task(100 * MB, fail, index) for index in range(2)]))
