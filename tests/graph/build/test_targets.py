"""The targets do not depend on how the work is cut into tasks, or on whether it is interrupted."""

from dataclasses import replace

import pytest

from raygnn.graph.build.rules import with_rules
from raygnn.graph.build.targets.rows import find_targets
from raygnn.graph.dataflow import pieces
from raygnn.graph.dataflow.runner import ThreadRunner
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format import chunks
from raygnn.storage.folders import LocalFolder
from tests.support.seeds import RandomInput, assert_same, outcome
from tests.support.steps import PicklingRunner, new_steps

LINKS, NODES = 12, 28
QUICK = [0, 3, 8, 15, 22, 29, 39, 66, LINKS, NODES]
"""Between them, these seeds have each kind of task and split, mirrors, repeated links and a leak."""


class Recording(ThreadRunner):
    """Keeps the tasks that it is given, and fails at the step `fails_at`."""

    def __init__(self, fails_at=None):
        self.steps, self.fails_at = [], fails_at

    def run(self, step, tasks):
        if len(self.steps) == self.fails_at:
            raise InterruptedError
        self.steps.append(tasks)
        return super().run(step, tasks)


def slow(values):
    return [pytest.param(each, marks=pytest.mark.slow) for each in values]


@pytest.mark.parametrize("seed", [*QUICK, *slow(range(1000, 1030))])
def test_tiny_blocks_give_what_one_block_does(tmp_path, monkeypatch, seed):
    expected = outcome(new_steps(tmp_path), RandomInput(seed, 10**6))
    monkeypatch.setattr(chunks, "CHUNK_EDGES", 90)
    assert_same(outcome(new_steps(tmp_path, PicklingRunner()), RandomInput(seed, 70)), expected, 1e-5)


@pytest.mark.parametrize("fails_at", [7, 19, *slow(range(2, 24, 3))])
def test_a_resumed_build_needs_no_piece_that_was_dropped(tmp_path, monkeypatch, fails_at):
    monkeypatch.setattr(pieces, "INLINE_BYTES", 100)
    expected, work = outcome(new_steps(tmp_path), RandomInput(LINKS, 70)), LocalFolder(tmp_path / "work")
    work.location.mkdir()
    with pytest.raises(InterruptedError):
        outcome(Steps(Recording(fails_at), work, tmp_path, print), RandomInput(LINKS, 70))
    for _ in range(2):
        assert_same(outcome(Steps(ThreadRunner(), work, tmp_path, print), RandomInput(LINKS, 70)), expected, 0)


def test_features_without_rules_are_left_alone(tmp_path):
    given, runner = RandomInput(NODES, 70), Recording()
    graph, rows = find_targets(new_steps(tmp_path), given.graph, given.config)
    nodes = [replace(each, groups=[replace(group, rule=None) for group in each.groups]) for each in graph.nodes]
    scaled, _ = with_rules(new_steps(tmp_path, runner), replace(graph, nodes=nodes, edges=[]), rows)
    assert not runner.steps and scaled.nodes == nodes
