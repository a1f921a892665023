"""What a step of a build on Ray does once its builders are gone. The cluster is a stand-in."""

from types import SimpleNamespace

import pytest

from raygnn.control.sharing.holdings import job_of
from raygnn.graph.dataflow.runner import ThreadRunner
from raygnn.graph.dataflow.tasks import task
from raygnn.runtime.ray.build import runner
from raygnn.spec.errors import TimedOut
from raygnn.spec.job import Resources


def step_without_builders(monkeypatch, nodes):
    monkeypatch.setattr(runner, "START_PATIENCE_S", 0)
    pool = SimpleNamespace(
        home="head",
        nodes=[SimpleNamespace(id=each) for each in nodes],
        slots=[],
        check_room=lambda *_: None,
        working=lambda *_: [],
        is_held_by_jobs=lambda: False,
    )
    on_ray = runner.RayRunner("unused", Resources().model_copy(update={"start_timeout_s": 0.2}), ThreadRunner(), print)
    return runner._Step(on_ray, pool, "negating", [task(1, int.__neg__, each) for each in (1, 2)])


def test_the_driver_finishes_a_step_if_the_placement_allows_its_node(monkeypatch):
    assert list(step_without_builders(monkeypatch, ["head"]).results()) == [-1, -2]


def test_the_wait_for_a_node_ends_although_a_later_task_is_done(monkeypatch):
    step = step_without_builders(monkeypatch, [])
    step._waiting, step._outcomes = [0], {1: -2}
    with pytest.raises(TimedOut, match="a node with a free CPU"):
        list(step.results())


def test_a_builder_counts_as_a_job_that_others_queue_behind():
    assert job_of("raygnn-0a1b2c builder 3") == "raygnn-0a1b2c"
